/* A loop nest's geometry, and its division among threads. */
#include "runtime/cpu/nest.h"

#include <assert.h>

enum {
    TILE_ELEMENTS = 8192,    /* Spreads the cost of the calls, and is still near when read again. */
    SQUARE_TILE_SIDE = 64,   /* For loop nests that transpose. */
    REGION_ELEMENTS = 32768, /* Fits the L2 cache, for blocks of many rows. */
    FEWEST_MERGED_ROWS = 32, /* Spreads the cost of merging a region's keys. */
    THREAD_ELEMENTS = 65536, /* Less than this is not worth waking a thread. */
    CLAIM_ELEMENTS = 1 << 19, /* Long runs keep the hardware's prefetcher ahead. */
    CLAIMS_PER_THREAD = 4
};

/* The multiple of `unit` nearest below `wanted`, but at least one, and no more than is needed. */
static int64_t fit_units(int64_t wanted, int64_t unit, int64_t length)
{
    if (unit == FPJIT_WHOLE)
        return length;
    return min64(max64(round_down(wanted, unit), unit), round_up(length, unit));
}

static int64_t least_rows(const loop_nest *s, extent area)
{
    return min64(max64(s->unit.rows, s->merges ? FEWEST_MERGED_ROWS : 1), area.rows);
}

static int64_t widest_tile(const loop_nest *s)
{
    return max64(s->transposes ? SQUARE_TILE_SIDE : TILE_ELEMENTS, s->rotation);
}

walker walker_measure(const loop_nest *s, extent whole, extent area)
{
    extent tile, region;
    int64_t step = s->step, fewest = least_rows(s, area), widest = widest_tile(s);

    int64_t columns = min64(widest, divide_down(REGION_ELEMENTS, fewest));
    region.columns = fit_units(columns, s->unit.columns, area.columns);
    tile.columns = min64(widest, round_up(min64(region.columns, area.columns), step));
    tile.rows = divide_down(TILE_ELEMENTS, tile.columns);
    int64_t rows = max64(fewest, divide_down(TILE_ELEMENTS, round_up(region.columns, step)));
    region.rows = fit_units(rows, s->unit.rows, area.rows);
    tile.rows = s->transposes
                    ? min64(max64(round_down(tile.rows, step), step), round_up(area.rows, step))
                    : min64(tile.rows, region.rows);
    /* With every field named, GCC does not clear the whole of it first. */
    return (walker){NULL, s, whole, area, tile, region, NULL, NULL, NULL};
}

/* How many blocks a span can touch, wherever it starts. */
static int64_t blocks_touched(int64_t length, int64_t block, int64_t start_unit)
{
    if (block == 1 || block == FPJIT_WHOLE)
        return block == 1 ? length : 1;
    return divide_up(length, block) + (start_unit != FPJIT_WHOLE && start_unit % block != 0);
}

/* The last vector that spreads or folds a row may read past its end. */
static int64_t overrun_bytes(const loop_nest *s, const buffer *b)
{
    return b->spans_region ? 2 * s->step * b->entry_bits / 8 : 0;
}

static int64_t head_bytes(const loop_nest *s)
{
    return s->buffer_count * (int64_t)sizeof(buffer_place) + (int64_t)sizeof(loop_arguments) +
           s->most_slots * (int64_t)sizeof(slot_argument);
}

/* The most that walker_measure can give a tile or a region. Their sides never peak together. */
typedef struct scope_limit {
    extent sides;
    int64_t elements;
} scope_limit;

static scope_limit limit_of_tile(const loop_nest *s, extent area, int64_t widest)
{
    int64_t step = s->step, unit = s->transposes ? step : s->unit.rows;
    int64_t rows = unit == FPJIT_WHOLE ? area.rows : round_up(area.rows, unit);
    return (scope_limit){
        {min64(rows, TILE_ELEMENTS / step), min64(widest, round_up(area.columns, step))},
        max64(TILE_ELEMENTS, s->transposes ? step * widest : 0)};
}

static scope_limit limit_of_region(const loop_nest *s, extent area, int64_t widest)
{
    int64_t step = s->step, rows = least_rows(s, area);
    int64_t unit = min64(s->unit.columns, area.columns);
    return (scope_limit){{min64(area.rows, max64(rows, TILE_ELEMENTS / step)),
                          round_up(min64(area.columns, max64(widest, unit)), step)},
                         max64(REGION_ELEMENTS, rows * unit) + rows * step};
}

static int64_t buffer_bound(const buffer *b, scope_limit scope)
{
    extent granule = extent_flipped(b->granule, b->flipped);
    /* Blocks that are cut at either end, and the padding. */
    extent spare = {granule.rows - 1 + 2L * (b->block.rows != 1),
                    granule.columns - 1 + 2L * (b->block.columns != 1)};
    extent most = {divide_down(scope.sides.rows, b->block.rows),
                   divide_down(scope.sides.columns, b->block.columns)};
    int64_t inner = divide_down(divide_down(scope.elements, b->block.rows), b->block.columns);
    int64_t entries = min64(inner, most.rows * most.columns) + most.rows * spare.columns +
                      most.columns * spare.rows + spare.rows * spare.columns;
    return entries * b->entry_bits / 8;
}

int64_t walker_bound(const loop_nest *s, extent area)
{
    scope_limit tile = limit_of_tile(s, area, widest_tile(s)),
                region = limit_of_region(s, area, widest_tile(s));
    int64_t used = head_bytes(s);
    for (const buffer *b = s->buffers; b < s->buffers + s->buffer_count; b++)
        used += CACHE_LINE + buffer_bound(b, b->spans_region ? region : tile) + overrun_bytes(s, b);
    return round_up(used, CACHE_LINE);
}

int64_t walker_place(walker *w, char *scratch)
{
    const loop_nest *s = w->loop_nest;
    int64_t used = head_bytes(s);
    w->places = (buffer_place *)scratch;
    w->arguments = (loop_arguments *)(w->places + s->buffer_count);
    for (int i = 0; i < s->buffer_count; i++) {
        const buffer *b = &s->buffers[i];
        extent scope = w->tile;
        if (b->spans_region)
            scope = (extent){min64(w->region.rows, w->area.rows),
                             round_up(min64(w->region.columns, w->area.columns), s->step)};
        extent entries = {blocks_touched(scope.rows, b->block.rows, s->unit.rows),
                          blocks_touched(scope.columns, b->block.columns, s->unit.columns)};
        entries = extent_flipped(entries, b->flipped);
        int64_t pitch = round_up(entries.columns, b->granule.columns) * b->entry_bits / 8;
        int64_t bytes = round_up(entries.rows, b->granule.rows) * pitch;

        used = round_up(used, CACHE_LINE);
        w->places[i] = (buffer_place){(uint8_t *)scratch + used, pitch, bytes, false};
        used += bytes + overrun_bytes(s, b);
    }
    return round_up(used, CACHE_LINE);
}

/* Whether the loop nest gives the same result as if its matrix were one long row. That spares
 * narrow matrices a ragged end in every row. */
static bool blocks_allow_joining(const loop_nest *s, extent whole)
{
    if (!s->may_join_rows || whole.rows == 1 || whole.columns % TILE_ELEMENTS == 0)
        return false;
    for (int i = 0; i < s->buffer_count; i++) {
        extent block = s->buffers[i].block;
        bool is_tensor = block.rows == FPJIT_WHOLE && block.columns == FPJIT_WHOLE;
        if (!is_tensor && (block.rows != 1 || whole.columns % block.columns != 0))
            return false;
    }
    return true;
}

static bool planes_allow_joining(const execution *run, const loop_nest *s, extent whole)
{
    for (int p = 0; p < s->phase_count; p++) {
        for (int k = 0; k < s->phases[p]->loop_count; k++) {
            const vector_loop *at = s->phases[p]->vector_loops[k];
            for (int i = 0; i < at->slot_count; i++) {
                if (at->slots[i].plane == NO_PLANE || at->block.rows == FPJIT_WHOLE)
                    continue;
                extent strides = extent_flipped(run->planes[at->slots[i].plane].strides,
                                                at->slots[i].plane_flipped);
                if (strides.rows != divide_down(whole.columns, at->block.columns) * strides.columns)
                    return false;
            }
        }
    }
    return true;
}

static extent joined(extent whole)
{
    return (extent){1, whole.rows * whole.columns};
}

static int64_t work_of(extent whole)
{
    return whole.rows * whole.columns / (THREAD_ELEMENTS / THREAD_WORK);
}

step_needs nest_needs(const loop_nest *s, const extent *shapes)
{
    extent whole = frame_shape(&s->frame, shapes);
    if (whole.rows == 0 || whole.columns == 0)
        return (step_needs){0};
    int64_t bytes = walker_bound(s, whole);
    if (s->may_join_rows && whole.rows > 1)
        bytes = max64(bytes, walker_bound(s, joined(whole)));
    return (step_needs){bytes, .work = work_of(whole)};
}

typedef struct shared_nest {
    walker measured;
    int64_t regions_across, region_count, claim;
    _Atomic int64_t next;
} shared_nest;

static void nest_task(void *argument, int thread)
{
    shared_nest *shared = argument;
    walker w = shared->measured;
    int64_t used = walker_place(&w, w.run->scratch + thread * w.run->scratch_bytes);
    assert(used <= w.run->scratch_bytes);
    for (;;) {
        int64_t first =
            atomic_fetch_add_explicit(&shared->next, shared->claim, memory_order_relaxed);
        int64_t end = min64(first + shared->claim, shared->region_count);
        extent at = {divide_down(first, shared->regions_across), 0};
        at.columns = first - at.rows * shared->regions_across;
        for (int64_t i = first; i < end; i++) {
            extent start = {at.rows * w.region.rows, at.columns * w.region.columns};
            extent size = {min64(w.region.rows, w.whole.rows - start.rows),
                           min64(w.region.columns, w.whole.columns - start.columns)};
            walker_run_region(&w, (window){start, size});
            if (++at.columns == shared->regions_across)
                at = (extent){at.rows + 1, 0};
        }
        if (end == shared->region_count)
            break;
    }
    finish_stores();
}

void nest_run(const execution *run, const loop_nest *s)
{
    extent whole = frame_shape(&s->frame, run->shapes);
    if (whole.rows == 0 || whole.columns == 0)
        return;
    if (blocks_allow_joining(s, whole) && planes_allow_joining(run, s, whole))
        whole = joined(whole);

    shared_nest shared = {.measured = walker_measure(s, whole, whole)};
    shared.measured.run = run;
    extent region = shared.measured.region, regions = extent_grid(whole, region);
    shared.regions_across = regions.columns;
    shared.region_count = regions.rows * regions.columns;

    int threads = (int)min64(threads_for(work_of(whole), run->threads), shared.region_count);
    shared.claim = shared.region_count;
    if (threads > 1)
        shared.claim = min64(divide_up(CLAIM_ELEMENTS, region.rows * region.columns),
                             divide_up(shared.region_count, (int64_t)CLAIMS_PER_THREAD * threads));
    pool_run(run->kernel->threads, threads, nest_task, &shared);
}
