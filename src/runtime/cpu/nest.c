/* A loop nest's geometry, and its division among threads. */
#include "runtime/cpu/nest.h"

#include "base/numbers.h"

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

walker walker_measure(const loop_nest *s, extent whole, extent area)
{
    extent tile, region;
    int64_t step = s->step;
    int64_t least_rows = max64(s->unit.rows, s->merges ? FEWEST_MERGED_ROWS : 1);
    least_rows = min64(least_rows, area.rows);
    int64_t widest = max64(s->transposes ? SQUARE_TILE_SIDE : TILE_ELEMENTS, s->rotation);

    int64_t columns = min64(widest, divide_down(REGION_ELEMENTS, least_rows));
    region.columns = fit_units(columns, s->unit.columns, area.columns);
    tile.columns = min64(widest, round_up(min64(region.columns, area.columns), step));
    tile.rows = divide_down(TILE_ELEMENTS, tile.columns);
    int64_t rows = max64(least_rows, divide_down(TILE_ELEMENTS, round_up(region.columns, step)));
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

int64_t walker_place(walker *w, char *scratch)
{
    const loop_nest *s = w->loop_nest;
    int64_t places_bytes = s->buffer_count * (int64_t)sizeof(buffer_place);
    int64_t used = places_bytes + (int64_t)sizeof(loop_arguments) +
                   s->most_slots * (int64_t)sizeof(slot_argument);
    if (scratch) {
        w->places = (buffer_place *)scratch;
        w->arguments = (loop_arguments *)(scratch + places_bytes);
    }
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
        if (scratch)
            w->places[i] = (buffer_place){(uint8_t *)scratch + used, pitch, bytes, false};
        /* The last vector that spreads or folds a row may read past its end. */
        used += bytes + (b->spans_region ? 2 * s->step * b->entry_bits / 8 : 0);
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

static int threads_for(const fpjit_kernel *kernel, extent whole)
{
    int64_t worthwhile = whole.rows * whole.columns / THREAD_ELEMENTS;
    return (int)max64(1, min64(worthwhile, pool_threads(kernel->threads)));
}

step_needs nest_needs(const fpjit_kernel *kernel, const loop_nest *s, const extent *shapes)
{
    extent whole = frame_shape(&s->frame, shapes);
    if (whole.rows == 0 || whole.columns == 0)
        return (step_needs){0, 1};
    walker w = walker_measure(s, whole, whole);
    int64_t bytes = walker_place(&w, NULL);
    if (blocks_allow_joining(s, whole)) {
        w = walker_measure(s, joined(whole), joined(whole));
        bytes = max64(bytes, walker_place(&w, NULL));
    }
    return (step_needs){bytes, threads_for(kernel, whole)};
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
    walker_place(&w, w.run->scratch + thread * w.run->scratch_bytes);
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

    int threads = (int)min64(threads_for(run->kernel, whole), shared.region_count);
    shared.claim = shared.region_count;
    if (threads > 1)
        shared.claim = min64(divide_up(CLAIM_ELEMENTS, region.rows * region.columns),
                             divide_up(shared.region_count, (int64_t)CLAIMS_PER_THREAD * threads));
    pool_run(run->kernel->threads, threads, nest_task, &shared);
}
