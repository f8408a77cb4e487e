/* The loops around the micro-kernel. A thread takes a tile of the result and keeps its totals
 * until all of K is done, so threads never split K. For each panel of K it packs its rows of A
 * once, and B in pieces that stay in the L2 cache. Then the pass's sweep runs on the totals. */
#include "runtime/sweep.h"

#include "base/numbers.h"

enum { THREAD_PRODUCTS = 1 << 21, DEEPEST_PANEL = 1024 };

typedef struct gemm_layout {
    const gemm_work *work;
    extent result, tile, tiles;
    int64_t depth;
    int64_t pitch; /* Of the totals, in entries. */
    int threads;
} gemm_layout;

typedef struct gemm_thread {
    const gemm_layout *layout;
    const cpu_function *functions;
    sweeper pack_a, pack_b, finish;
    char *a, *b, *totals, *sums;
} gemm_thread;

/* A stretch of K with constant scales, inside one panel. */
typedef struct segment {
    int32_t length;
    bool continues, settles;
} segment;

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
    g.threads = (int)max64(1, min64(products / THREAD_PRODUCTS, pool_threads(kernel->threads)));
    choose_tiles(&g, (extent){least_common_multiple(step->sweep->unit.rows, step->sweep->step),
                              step->sweep->unit.columns});
    g.tile = (extent){min64(g.tile.rows, g.result.rows), min64(g.tile.columns, g.result.columns)};
    /* The extra line keeps a register tile's rows out of each other's cache sets. */
    g.pitch = round_up(g.tile.columns, step->sweep->step) + CACHE_LINE / 4;
    return g;
}

static char *take(char *scratch, int64_t *used, int64_t bytes)
{
    char *start = scratch ? scratch + *used : NULL;
    *used += round_up(bytes, CACHE_LINE);
    return start;
}

static sweeper plan_sweeper(const sweep *s, const extent *shapes, extent area, char *scratch,
                            int64_t *used)
{
    sweeper w = sweeper_plan(s, sweep_shape(s, shapes), extent_flipped(area, s->domain.flipped));
    *used += sweeper_place(&w, scratch ? scratch + *used : NULL);
    return w;
}

/* Returns the size of the scratch. With NULL, it only measures. */
static int64_t place_thread(gemm_thread *t, const cpu_step *step, const extent *shapes, char *scratch)
{
    const gemm_layout *g = t->layout;
    const gemm_work *work = g->work;
    const gemm_schedule *s = &work->schedule;
    int64_t sum_bytes = work->numerics.sum_bits / 8;
    int64_t rows = max64(round_up(g->tile.rows, s->tile_rows), round_up(g->tile.rows, step->sweep->step));
    int64_t depth = max64(1, min64(s->depth, g->depth));
    bool in_runs = work->numerics.summation == SUM_INTEGER_RUNS;

    int64_t used = 0;
    t->a = take(scratch, &used, rows * s->a_pitch * sum_bytes);
    t->b = take(scratch, &used, gemm_b_scales_offset(s) * sum_bytes * (1 + in_runs));
    t->sums = t->totals = take(scratch, &used, rows * g->pitch * work->numerics.total_bits / 8);
    if (work->carry >= 0 && work->settle >= 0)
        t->sums = take(scratch, &used, rows * g->pitch * sum_bytes);

    t->pack_a = plan_sweeper(work->pack_a, shapes, (extent){g->tile.rows, depth}, scratch, &used);
    t->pack_b = plan_sweeper(work->pack_b, shapes,
                             (extent){depth, min64(s->panel_columns, g->tile.columns)}, scratch, &used);
    t->finish = sweeper_plan(step->sweep, g->result, g->tile);
    return used + sweeper_place(&t->finish, scratch ? scratch + used : NULL);
}

step_needs gemm_needs(const fpjit_kernel *kernel, const cpu_step *step, const extent *shapes)
{
    gemm_layout g = lay_out(kernel, step, shapes);
    gemm_thread t = {.layout = &g};
    return g.threads ? (step_needs){place_thread(&t, step, shapes, NULL), g.threads}
                     : (step_needs){0, 1};
}

/* A thread's own plane, placed so that the area's first entry is at `data`. */
static void aim(sweeper *w, int plane, const char *data, extent entry_strides, int bits, window area)
{
    view own = {.strides = {entry_strides.rows * bits, entry_strides.columns * bits},
                .bits = bits,
                .has_slack = true};
    own.address = (uintptr_t)data - view_address(&own, area.first);
    w->own_planes[plane] = own;
}

static void pack(sweeper *w, const char *panel, int64_t scales_offset, extent entry_strides, int bits,
                 window area)
{
    aim(w, PLANE_GEMM, panel, entry_strides, bits, area);
    aim(w, PLANE_GEMM_SCALES, panel + scales_offset * bits / 8, entry_strides, bits, area);
    bool flipped = w->sweep->domain.flipped;
    sweeper_cover(w, (window){extent_flipped(area.first, flipped), extent_flipped(area.size, flipped)});
}

static int cut_segments(const gemm_layout *g, int64_t first, int64_t end, segment *segments)
{
    const gemm_numerics *n = &g->work->numerics;
    if (n->summation != SUM_INTEGER_RUNS) {
        bool settles = g->work->settle >= 0;
        segments[0] = (segment){(int32_t)(end - first), first > 0 && !settles, settles};
        return 1;
    }
    int count = 0;
    for (int64_t k = first; k < end; k += segments[count++].length) {
        int64_t left = min64(min64(n->run_a - k % n->run_a, n->run_b - k % n->run_b), g->depth - k);
        segments[count] = (segment){(int32_t)min64(left, end - k),
                                    k % n->run_a != 0 && k % n->run_b != 0, left <= end - k};
    }
    return count;
}

static inline void prefetch_lines(const char *start, int64_t bytes)
{
    for (int64_t i = 0; i < bytes; i += CACHE_LINE)
        __builtin_prefetch(start + i);
}

/* All register tiles that one packed piece of B meets. */
static void multiply_panels(const gemm_thread *t, int64_t rows, int64_t first_column, int64_t columns,
                            const segment *segments, int segment_count)
{
    const gemm_work *work = t->layout->work;
    const gemm_schedule *s = &work->schedule;
    int64_t pitch = t->layout->pitch;
    int64_t sum_bytes = work->numerics.sum_bits / 8, total_bytes = work->numerics.total_bits / 8;
    int64_t a_bytes = (int64_t)s->tile_rows * s->a_pitch * sum_bytes;
    int64_t a_share = round_up(divide_up(a_bytes, divide_up(columns, s->tile_columns)), CACHE_LINE);

    for (int64_t row = 0; row < rows; row += s->tile_rows) {
        const char *a = t->a + row * s->a_pitch * sum_bytes, *next_a = a + a_bytes;
        for (int64_t column = 0; column < columns; column += s->tile_columns, next_a += a_share) {
            int64_t entry = row * pitch + first_column + column;
            int64_t next = column + s->tile_columns < columns ? entry + s->tile_columns
                                                              : entry - column + s->tile_rows * pitch;
            for (int i = 0; i < s->tile_rows; i++)
                prefetch_lines(t->totals + (next + i * pitch) * total_bytes, s->tile_columns * total_bytes);
            prefetch_lines(next_a, a_share);

            const char *left = a, *right = t->b + column * s->depth * sum_bytes;
            char *sums = t->sums + entry * sum_bytes, *totals = t->totals + entry * total_bytes;
            for (int i = 0; i < segment_count; i++) {
                segment at = segments[i];
                t->functions[at.settles ? work->settle : work->carry].tile(
                    at.length, left, right, at.continues ? sums : NULL, at.settles ? totals : sums, pitch);
                left += at.length * sum_bytes;
                right += at.length * sum_bytes * s->tile_columns;
            }
        }
    }
}

static void compute_tile(gemm_thread *t, window tile)
{
    const gemm_layout *g = t->layout;
    const gemm_schedule *s = &g->work->schedule;
    int bits = g->work->numerics.sum_bits, total_bits = g->work->numerics.total_bits;
    int64_t rows = tile.size.rows, padded_rows = round_up(rows, s->tile_rows);
    if (g->depth == 0 || g->work->settle >= 0)
        memset(t->totals, 0, (size_t)(padded_rows * g->pitch * total_bits / 8));

    segment segments[DEEPEST_PANEL];
    for (int64_t k = 0; k < g->depth; k += s->depth) {
        int64_t depth = min64(s->depth, g->depth - k);
        int segment_count = cut_segments(g, k, k + depth, segments);
        pack(&t->pack_a, t->a, gemm_a_scales_offset(s), (extent){s->a_pitch, 1}, bits,
             (window){{tile.first.rows, k}, {rows, depth}});
        /* The spare rows' results are dropped, but stray subnormals in them would be slow. */
        memset(t->a + rows * s->a_pitch * bits / 8, 0, (size_t)((padded_rows - rows) * s->a_pitch * bits / 8));

        for (int64_t column = 0; column < tile.size.columns; column += s->panel_columns) {
            int64_t columns = min64(s->panel_columns, tile.size.columns - column);
            /* Pieces start on whole panels, so a column is `depth` entries on from the last. */
            pack(&t->pack_b, t->b, gemm_b_scales_offset(s), (extent){s->tile_columns, s->depth}, bits,
                 (window){{k, tile.first.columns + column}, {depth, columns}});
            multiply_panels(t, rows, column, columns, segments, segment_count);
        }
    }
    aim(&t->finish, PLANE_GEMM, t->totals, (extent){g->pitch, 1}, total_bits, tile);
    sweeper_cover(&t->finish, tile);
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
    gemm_thread t = {.layout = g, .functions = run->kernel->functions};
    place_thread(&t, shared->step, run->shapes, run->scratch + thread * run->scratch_bytes);
    t.pack_a.run = t.pack_b.run = t.finish.run = run;

    for (int64_t i = shared->next++; i < g->tiles.rows * g->tiles.columns; i = shared->next++) {
        extent first = {i / g->tiles.columns * g->tile.rows, i % g->tiles.columns * g->tile.columns};
        compute_tile(&t, (window){first,
                                  {min64(g->tile.rows, g->result.rows - first.rows),
                                   min64(g->tile.columns, g->result.columns - first.columns)}});
    }
    finish_stores();
}

void gemm_run(const execution *run, const cpu_step *step)
{
    shared_gemm shared = {.run = run, .step = step, .layout = lay_out(run->kernel, step, run->shapes)};
    if (shared.layout.threads)
        pool_run(run->kernel->threads, shared.layout.threads, gemm_task, &shared);
}
