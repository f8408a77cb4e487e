/* The loops around the micro-kernel. A thread takes a tile of the result and keeps its totals
 * until all of K is done, so threads never split K. For each panel of K it packs its rows of A
 * once, and B in pieces that stay in the L2 cache. Then the pass's sweep runs on the totals. */
#include "runtime/cpu/sweep.h"

#include "base/numbers.h"

enum { THREAD_PRODUCTS = 1 << 21, DEEPEST_PANEL = 512 };

typedef struct gemm_layout {
    const gemm_work *work;
    extent result, tile, tiles;
    int64_t depth;
    int64_t pitch; /* Of the totals, in entries. */
    int threads;
} gemm_layout;

/* A sweep, and the plane in the thread's scratch that it fills or reads. */
typedef struct panel {
    sweeper sweeper;
    char *data;
    extent strides; /* In entries. */
    int bits;
} panel;

typedef struct gemm_thread {
    const gemm_layout *layout;
    const execution *run; /* NULL while measuring. */
    const extent *shapes;
    char *scratch;
    int64_t used;
    panel operands[2], run_scales[2], totals;
    char *sums; /* Where a sum waits for the next panel of K. */
} gemm_thread;

static int64_t tile_side(int64_t length, int64_t pieces, int64_t unit)
{
    return round_up(divide_up(length, pieces), unit);
}

/* Large tiles pack less, and a multiple of the thread count keeps every thread busy to the end. */
static void choose_tiles(gemm_layout *g, extent unit)
{
    extent fewest = extent_grid(g->result, g->work->schedule.most_totals);
    double least_cost = 0;
    for (int64_t down = fewest.rows; down < fewest.rows + g->threads; down++) {
        int64_t across = max64(fewest.columns, divide_up(g->threads, down));
        for (int extra = 0; extra < min64(g->threads, 4); extra++) {
            extent tile = {tile_side(g->result.rows, down, unit.rows),
                           tile_side(g->result.columns, across + extra, unit.columns)};
            extent tiles = extent_grid(g->result, tile);
            double rows = (double)min64(tile.rows, g->result.rows);
            double columns = (double)min64(tile.columns, g->result.columns);
            /* Packing an element costs about as much as 16 products. */
            double cost = (double)divide_up(tiles.rows * tiles.columns, g->threads) *
                          (rows * columns + 16 * (rows + columns));
            if (least_cost == 0 || cost < least_cost) {
                least_cost = cost;
                g->tile = tile;
                g->tiles = tiles;
            }
        }
    }
    g->threads = (int)min64(g->threads, g->tiles.rows * g->tiles.columns);
}

static gemm_layout lay_out(const fpjit_kernel *kernel, const cpu_step *step, const extent *shapes)
{
    const node *n = step->gemm->node;
    gemm_layout g = {.work = step->gemm,
                     .result = sweep_shape(step->sweep, shapes),
                     .depth = shapes[n->operands[GEMM_A]].columns};
    if (g.result.rows == 0 || g.result.columns == 0)
        return g;
    /* Even one row of A costs a whole register tile, and B's packing besides. */
    int64_t products = saturating_multiply((g.result.rows + 16) * g.result.columns, g.depth + 1);
    g.threads = (int)max64(1, min64(products / THREAD_PRODUCTS, pool_threads(kernel->cpu.threads)));
    choose_tiles(&g, (extent){least_common_multiple(step->sweep->unit.rows, step->sweep->step),
                              step->sweep->unit.columns});
    g.tile = (extent){min64(g.tile.rows, g.result.rows), min64(g.tile.columns, g.result.columns)};
    /* The extra line keeps a register tile's rows out of each other's cache sets. */
    g.pitch = round_up(g.tile.columns, step->sweep->step) + CACHE_LINE / 4;
    return g;
}

static char *take(gemm_thread *t, int64_t bytes)
{
    char *start = t->scratch ? t->scratch + t->used : NULL;
    t->used += round_up(bytes, CACHE_LINE);
    return start;
}

/* `area` is the most that the sweep covers at once, in the sweep's own orientation. */
static panel place_panel(gemm_thread *t, const sweep *s, extent area, extent strides,
                         int64_t entries, int bits)
{
    panel p = {sweeper_plan(s, sweep_shape(s, t->shapes), area), take(t, entries * bits / 8),
               strides, bits};
    p.sweeper.run = t->run;
    t->used += sweeper_place(&p.sweeper, take(t, 0));
    return p;
}

/* With no scratch, it only measures. */
static void place_thread(gemm_thread *t, const cpu_step *step)
{
    const gemm_layout *g = t->layout;
    const gemm_work *work = g->work;
    const gemm_schedule *s = &work->schedule;
    int bits = work->numerics.sum_bits;
    int64_t rows = round_up(round_up(g->tile.rows, s->tile_rows), step->sweep->step);
    int64_t depth = max64(1, min64(s->depth, g->depth));
    int64_t widths[2] = {g->tile.rows, min64(s->panel_columns, g->tile.columns)};

    const sweep *a = work->pack[GEMM_A], *b = work->pack[GEMM_B];
    t->operands[GEMM_A] =
        place_panel(t, a, extent_flipped((extent){widths[GEMM_A], depth}, a->domain.flipped),
                    (extent){s->a_pitch, 1}, rows * s->a_pitch, bits);
    /* Pieces of B start on whole column panels, so a column is `depth` entries on from the last. */
    t->operands[GEMM_B] = place_panel(
        t, b, extent_flipped((extent){depth, widths[GEMM_B]}, b->domain.flipped),
        (extent){s->tile_columns, s->depth}, (int64_t)s->depth * s->panel_columns, bits);
    if (work->numerics.in_pairs) {
        t->operands[GEMM_A].strides.rows *= 2;
        t->operands[GEMM_A].bits = 16;
    }
    for (int side = GEMM_A; side <= GEMM_B && work->run_scales[side]; side++) {
        int64_t runs = divide_up(depth, work->numerics.runs[side]) + 1;
        int64_t pitch = side == GEMM_A ? rows : s->panel_columns;
        t->run_scales[side] =
            place_panel(t, work->run_scales[side], (extent){runs, widths[side]}, (extent){pitch, 1},
                        runs * pitch, work->numerics.total_bits);
    }
    t->totals = place_panel(t, step->sweep, g->tile, (extent){g->pitch, 1}, rows * g->pitch,
                            work->numerics.total_bits);
    t->sums = work->carries && work->settles ? take(t, rows * g->pitch * bits / 8) : t->totals.data;
}

step_needs gemm_needs(const fpjit_kernel *kernel, const cpu_step *step, const extent *shapes)
{
    gemm_layout g = lay_out(kernel, step, shapes);
    gemm_thread t = {.layout = &g, .shapes = shapes};
    if (g.threads)
        place_thread(&t, step);
    return (step_needs){t.used, g.threads};
}

/* Runs the sweep on an area of the panel's matrix, whose first entry is then the panel's. */
static void sweep_panel(panel *p, window area, bool flipped)
{
    view own = {.strides = {p->strides.rows * p->bits, p->strides.columns * p->bits},
                .bits = p->bits,
                .has_slack = true};
    own.address = (uintptr_t)p->data - view_address(&own, area.first);
    p->sweeper.own_plane = own;
    sweeper_cover(&p->sweeper, (window){extent_flipped(area.first, flipped),
                                        extent_flipped(area.size, flipped)});
}

/* Each two rows of a column panel of B become one, in place. A last odd row is paired with zeros,
 * which also cancel whatever follows the end of A's rows. */
static void pair_rows(const gemm_thread *t, extent size)
{
    typedef uint32_t words __attribute__((vector_size(16), may_alias));
    const gemm_schedule *s = &t->layout->work->schedule;
    int64_t width = s->tile_columns / 4;
    for (int64_t column = 0; column < size.columns; column += s->tile_columns) {
        words *rows = (words *)t->operands[GEMM_B].data + column * s->depth / 4;
        if (size.rows % 2)
            memset(rows + size.rows * width, 0, (size_t)width * sizeof *rows);
        for (int64_t k = 0; k < size.rows; k += 2)
            for (int64_t i = 0; i < width; i++)
                rows[k / 2 * width + i] = rows[k * width + i] | rows[(k + 1) * width + i] << 16;
    }
}

/* `area` has K down its rows, on either side. */
static void pack(gemm_thread *t, int side, window area)
{
    const gemm_work *work = t->layout->work;
    window own = {extent_flipped(area.first, side == GEMM_A),
                  extent_flipped(area.size, side == GEMM_A)};
    sweep_panel(&t->operands[side], own, work->pack[side]->domain.flipped);
    if (side == GEMM_B && work->numerics.in_pairs)
        pair_rows(t, area.size);
    if (!work->run_scales[side])
        return;
    int64_t run = work->numerics.runs[side], end = divide_up(area.first.rows + area.size.rows, run);
    area.first.rows /= run;
    area.size.rows = end - area.first.rows;
    sweep_panel(&t->run_scales[side], area, false);
}

static int cut_segments(const gemm_thread *t, int64_t first, int64_t end, segment *segments)
{
    const gemm_numerics *n = &t->layout->work->numerics;
    if (n->summation == SUM_VALUES || n->summation == SUM_INTEGERS) {
        bool settles = t->layout->work->settles;
        segments[0] = (segment){(int32_t)(end - first), {0, 0}, first > 0 && !settles, settles};
        return 1;
    }
    int count = 0;
    for (int64_t k = first; k < end; k += segments[count++].length) {
        segment *at = &segments[count];
        int64_t left = t->layout->depth - k;
        at->continues = true;
        for (int side = GEMM_A; side <= GEMM_B; side++) {
            int64_t run = n->runs[side],
                    pitch = t->run_scales[side].strides.rows * n->total_bits / 8;
            at->scales[side] = (int32_t)((k / run - first / run) * pitch);
            at->continues = at->continues && k % run != 0;
            left = min64(left, run - k % run);
        }
        at->length = (int32_t)min64(left, end - k);
        at->settles = left <= end - k;
    }
    return count;
}

static inline void prefetch_lines(uintptr_t start, int64_t bytes)
{
    for (uintptr_t line = start; line < start + (uintptr_t)bytes; line += CACHE_LINE)
        __builtin_prefetch((const void *)line);
}

/* All register tiles that one packed piece of B meets. Before each, it prefetches the next tile's
 * totals and a share of the next rows of A. */
static void multiply_panels(const gemm_thread *t, int64_t rows, int64_t first_column,
                            int64_t columns, tile_arguments *arguments)
{
    const gemm_work *work = t->layout->work;
    const gemm_schedule s = work->schedule;
    tile_function *multiply = t->run->kernel->cpu.functions[work->function].tile;
    int64_t pitch = arguments->pitch, sum_bytes = work->numerics.sum_bits / 8,
            total_bytes = t->totals.bits / 8;
    int64_t a_bytes = (int64_t)s.tile_rows * s.a_pitch * sum_bytes;
    int64_t a_share = round_up(divide_up(a_bytes, divide_up(columns, s.tile_columns)), CACHE_LINE);

    for (int64_t row = 0; row < rows; row += s.tile_rows) {
        const char *a = t->operands[GEMM_A].data + row * s.a_pitch * sum_bytes;
        uintptr_t next_a = (uintptr_t)(a + a_bytes);
        arguments->scales[GEMM_A] =
            (uintptr_t)t->run_scales[GEMM_A].data + (uintptr_t)(row * total_bytes);
        for (int64_t column = 0; column < columns; column += s.tile_columns) {
            int64_t entry = row * pitch + first_column + column;
            int64_t next = column + s.tile_columns < columns ? entry + s.tile_columns
                                                             : entry - column + s.tile_rows * pitch;
            for (int i = 0; i < s.tile_rows; i++)
                prefetch_lines((uintptr_t)t->totals.data +
                                   (uintptr_t)((next + i * pitch) * total_bytes),
                               s.tile_columns * total_bytes);
            prefetch_lines(next_a, a_share);
            next_a += (uintptr_t)a_share;

            arguments->scales[GEMM_B] =
                (uintptr_t)t->run_scales[GEMM_B].data + (uintptr_t)(column * total_bytes);
            multiply(arguments, a, t->operands[GEMM_B].data + column * s.depth * sum_bytes,
                     t->sums + entry * sum_bytes, t->totals.data + entry * total_bytes);
        }
    }
}

static void compute_tile(gemm_thread *t, window tile)
{
    const gemm_layout *g = t->layout;
    const gemm_schedule *s = &g->work->schedule;
    int64_t rows = tile.size.rows, spare_rows = round_up(rows, s->tile_rows) - rows;
    int64_t a_row_bytes = s->a_pitch * g->work->numerics.sum_bits / 8;
    if (g->depth == 0 || g->work->settles)
        memset(t->totals.data, 0, (size_t)((rows + spare_rows) * g->pitch * t->totals.bits / 8));

    segment segments[DEEPEST_PANEL];
    for (int64_t k = 0; k < g->depth; k += s->depth) {
        int64_t depth = min64(s->depth, g->depth - k);
        tile_arguments arguments = {segments, cut_segments(t, k, k + depth, segments), g->pitch};
        for (int i = 0; g->work->numerics.in_pairs && i < arguments.segment_count; i++)
            segments[i].length = (segments[i].length + 1) / 2;
        pack(t, GEMM_A, (window){{k, tile.first.rows}, {depth, rows}});
        /* The spare rows' results are dropped, but stray subnormals in them would be slow. */
        memset(t->operands[GEMM_A].data + rows * a_row_bytes, 0,
               (size_t)(spare_rows * a_row_bytes));

        for (int64_t column = 0; column < tile.size.columns; column += s->panel_columns) {
            int64_t columns = min64(s->panel_columns, tile.size.columns - column);
            pack(t, GEMM_B, (window){{k, tile.first.columns + column}, {depth, columns}});
            multiply_panels(t, rows, column, columns, &arguments);
        }
    }
    sweep_panel(&t->totals, tile, false);
}

typedef struct shared_gemm {
    const execution *run;
    const cpu_step *step;
    gemm_layout layout;
    _Atomic int64_t next;
} shared_gemm;

static void gemm_task(void *argument, int thread)
{
    shared_gemm *shared = argument;
    const execution *run = shared->run;
    const gemm_layout *g = &shared->layout;
    gemm_thread t = {g, run, run->shapes, run->scratch + thread * run->scratch_bytes};
    place_thread(&t, shared->step);

    for (int64_t i = shared->next++; i < g->tiles.rows * g->tiles.columns; i = shared->next++) {
        extent first = {i / g->tiles.columns * g->tile.rows,
                        i % g->tiles.columns * g->tile.columns};
        compute_tile(&t, (window){first,
                                  {min64(g->tile.rows, g->result.rows - first.rows),
                                   min64(g->tile.columns, g->result.columns - first.columns)}});
    }
    finish_stores();
}

void gemm_run(const execution *run, const cpu_step *step)
{
    shared_gemm shared = {
        .run = run, .step = step, .layout = lay_out(run->kernel, step, run->shapes)};
    if (shared.layout.threads)
        pool_run(run->kernel->cpu.threads, shared.layout.threads, gemm_task, &shared);
}
