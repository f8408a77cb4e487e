/* How a GEMM is divided among threads, and what each keeps in its scratch memory. */
#include "runtime/cpu/gemm.h"

#include <assert.h>

/* A thread that is awake pays its way with a few microseconds of work. */
enum { THREAD_PRODUCTS = 1 << 18, MODELLED_COST = 16 };

static int64_t block_side(int64_t length, int64_t pieces, int64_t unit)
{
    return round_up(divide_up(length, pieces), unit);
}

/* Large blocks pack less, and a multiple of the thread count keeps every thread busy to the end. */
static void choose_blocks(gemm_layout *g, extent unit)
{
    gemm_split split = g->work->blocking.split;
    extent fewest = extent_grid(g->result, g->work->blocking.most_totals);
    double least_cost = 0;
    for (int64_t more = 0; more < (split == SPLIT_COLUMNS ? 1 : g->threads); more++) {
        int64_t down = fewest.rows + more;
        int64_t across =
            max64(fewest.columns, split == SPLIT_ROWS ? 1 : divide_up(g->threads, down));
        for (int extra = 0; extra < (split == SPLIT_ROWS ? 1 : min64(g->threads, 4)); extra++) {
            extent block = {block_side(g->result.rows, down, unit.rows),
                            block_side(g->result.columns, across + extra, unit.columns)};
            extent blocks = extent_grid(g->result, block);
            double rows = (double)min64(block.rows, g->result.rows);
            double columns = (double)min64(block.columns, g->result.columns);
            /* Packing an element costs about as much as 16 products. */
            double cost = (double)divide_up(blocks.rows * blocks.columns, g->threads) *
                          (rows * columns + 16 * (rows + columns));
            if (least_cost == 0 || cost < least_cost) {
                least_cost = cost;
                g->block = block;
                g->blocks = blocks;
            }
        }
    }
    g->threads = (int)min64(g->threads, g->blocks.rows * g->blocks.columns);
}

static gemm_layout layout_of(const cpu_step *step, const extent *shapes)
{
    return (gemm_layout){.work = step->gemm,
                         .result = frame_shape(&step->loop_nest->frame, shapes),
                         .depth = frame_shape(&step->gemm->a, shapes).columns,
                         .step = step->loop_nest->step,
                         .strip_columns =
                             max64(step->loop_nest->step, step->gemm->blocking.tile_columns)};
}

static int64_t work_of(const gemm_layout *g)
{
    /* Decoding B costs as much as a few more rows would. */
    int64_t rows = g->work->numerics.summation == SUM_MODELLED ? g->result.rows * MODELLED_COST
                                                               : g->result.rows + 4;
    return saturating_multiply(saturating_multiply(rows, g->result.columns), g->depth + 1) /
           (THREAD_PRODUCTS / THREAD_WORK);
}

static extent block_unit(const gemm_layout *g, const loop_nest *s)
{
    return (extent){least_common_multiple(s->unit.rows, g->step),
                    least_common_multiple(s->unit.columns, g->strip_columns)};
}

static void set_block(gemm_layout *g, extent block)
{
    g->block = (extent){min64(block.rows, g->result.rows), min64(block.columns, g->result.columns)};
    /* The extra line keeps a register tile's rows out of each other's cache sets. */
    g->pitch = round_up(g->block.columns, g->strip_columns) + CACHE_LINE / 4;
}

gemm_layout gemm_lay_out(const cpu_step *step, const extent *shapes, int threads)
{
    gemm_layout g = layout_of(step, shapes);
    if (extent_is_empty(g.result))
        return g;
    g.threads = threads_for(work_of(&g), threads);
    choose_blocks(&g, block_unit(&g, step->loop_nest));
    set_block(&g, g.block);
    return g;
}

static char *take(gemm_thread *t, int64_t bytes)
{
    char *start = t->scratch ? t->scratch + t->used : NULL;
    t->used += round_up(bytes, CACHE_LINE);
    return start;
}

/* `area` is the most that the loop nest covers at once. */
static void place_nest(gemm_thread *t, panel *p, const loop_nest *s, extent area, bool flipped)
{
    if (!s)
        return;
    area = extent_flipped(area, flipped);
    if (!t->run) {
        t->used += walker_bound(s, area);
        return;
    }
    p->walker = walker_measure(s, frame_shape(&s->frame, t->shapes), area);
    p->walker.run = t->run;
    t->used += walker_place(&p->walker, take(t, 0));
}

static void take_panel(gemm_thread *t, panel *p, int64_t entries, extent strides, int bits)
{
    p->data = take(t, entries * bits / 8);
    p->strides = strides;
    p->bits = bits;
}

/* The spare rows are for whole transpositions, and for the end of a strip's last group. */
static void place_grid(gemm_thread *t, panel *p, const grid_panel *g, int side, extent area,
                       int64_t pitch)
{
    if (!g->run || g->body) {
        take_panel(t, p, 0, (extent){pitch, 1}, 0);
        return;
    }
    area.rows = divide_up(area.rows, g->run) + 1;
    if (g->entries) {
        extent tables = {divide_up(round_up(area.columns, t->layout->strip_columns), g->lines) + 1,
                         area.rows * g->entries};
        take_panel(t, p, tables.rows * g->pitch, (extent){g->pitch, 1}, g->bits);
        place_nest(t, p, g->loop_nest, tables, false);
        return;
    }
    int64_t rows =
        area.rows + (g->run == FPJIT_WHOLE ? 0 : t->layout->strip_columns + MOST_GROUP_CODES);
    take_panel(t, p, rows * pitch, (extent){pitch, 1}, g->bits);
    place_nest(t, p, g->loop_nest, area,
               g->loop_nest && g->loop_nest->domain.flipped == (side == GEMM_B));
}

static void place_a(gemm_thread *t, int64_t rows, int64_t depth)
{
    const gemm_work *work = t->layout->work;
    const loop_nest *s = work->pack[GEMM_A];
    int bits = work->numerics.sum_bits;
    panel *codes = &t->operands[GEMM_A];
    take_panel(t, codes, rows * work->a_pitch, (extent){work->a_pitch, 1}, bits);
    t->a = codes->data;
    t->a_pairs = work->blocking.takes_bf16 ? take(t, 4 * rows * work->a_pitch) : NULL;
    t->ones = NULL;
    if (entries_are_offset(&work->numerics, GEMM_A)) {
        t->ones = take(t, 4 * (int64_t)work->a_pitch);
        t->ones_codes = take(t, depth);
    }
    extent area = {t->layout->block.rows, depth};
    if (work->numerics.dot) {
        area.rows = min64(area.rows, ARRANGED_ROWS);
        rows = min64(rows, ARRANGED_ROWS);
        int64_t pitch = round_up(depth, s->step) + CACHE_LINE;
        take_panel(t, codes, rows * pitch, (extent){pitch, 1}, bits / work->entry_codes);
    }
    place_nest(t, codes, s, area, s->domain.flipped);
}

int64_t gemm_staged_pitch(const gemm_work *work)
{
    return round_up(work->blocking.slice * work->strips->code_bits / 8, STRIP_CHUNK_BYTES);
}

static void place_b(gemm_thread *t, int64_t depth, int64_t columns)
{
    const gemm_work *work = t->layout->work;
    const gemm_blocking *b = &work->blocking;
    const loop_nest *s = work->pack[GEMM_B];
    int bits = work->numerics.sum_bits;
    panel *codes = &t->operands[GEMM_B];
    if (b->feed == FEED_ROWS) {
        take_panel(t, codes, 0, (extent){0, 1}, bits);
        place_nest(t, codes, s, (extent){depth, columns}, false);
        return;
    }
    /* Pieces of B start on whole column panels, so a column is a slice's entries on from the last.
     */
    int64_t entries = b->feed == FEED_REGISTERS ? 0 : b->slice / (s ? 1 : work->entry_codes);
    t->b_column_bytes = entries * bits / 8;
    take_panel(t, codes, entries * round_up(columns, t->layout->strip_columns),
               (extent){b->tile_columns, entries}, bits);
    place_nest(t, codes, s, (extent){min64(b->slice, depth), columns}, s && s->domain.flipped);
    t->words = NULL;
    if (!work->strips)
        return;
    if (!work->strips->prepacked) {
        t->words = take(t, t->layout->strip_columns * gemm_staged_pitch(work));
        t->staged = take(t, t->layout->strip_columns * gemm_staged_pitch(work));
    }
    for (int i = 0; i < work->strips->grid_count; i++)
        place_grid(t, &t->grids[i], &work->strips->grids[i], GEMM_B, (extent){depth, columns},
                   b->panel_columns);
}

static int64_t tiled_rows(const gemm_layout *g)
{
    return round_up(g->block.rows, g->work->blocking.tile_rows);
}

/* A transposing loop nest writes whole squares, and any may read whole steps of A's grids. */
static int64_t padded_rows(const gemm_layout *g)
{
    return round_up(tiled_rows(g), g->step);
}

static void place_run_grids(gemm_thread *t, int side, extent area, int64_t pitch)
{
    for (run_grid which = 0; which < RUN_GRIDS; which++)
        if (run_grid_side(which) == side)
            place_grid(t, &t->run_grids[which], &t->layout->work->run_grids[which], side, area,
                       pitch);
}

/* All that is A's comes first, so that it lies in the same place for products that share it. With
 * no run, it only finds a bound. */
static void place_scratch(gemm_thread *t, const cpu_step *step)
{
    const gemm_layout *g = t->layout;
    const gemm_work *work = g->work;
    const gemm_numerics *n = &work->numerics;
    const gemm_blocking *b = &work->blocking;
    int64_t depth = max64(1, min64(b->depth, g->depth)),
            columns = min64(b->panel_columns, g->block.columns);
    int64_t slices = divide_up(depth, b->slice);
    int64_t segments = slices + divide_up(depth, n->runs[GEMM_A]) +
                       divide_up(depth, n->runs[GEMM_B]) + divide_up(depth, n->promote);
    t->used = 0;
    place_a(t, work->pack[GEMM_A]->transposes ? padded_rows(g) : tiled_rows(g), depth);
    place_run_grids(t, GEMM_A, (extent){depth, g->block.rows}, padded_rows(g));
    t->segments = (segment *)take(t, segments * (int64_t)sizeof(segment));
    t->slice_starts = (int *)take(t, (slices + 1) * (int64_t)sizeof(int));

    place_b(t, depth, columns);
    place_run_grids(t, GEMM_B, (extent){depth, columns}, b->panel_columns);
    t->column_sums = take(t, work->summing_function ? 4 * segments * b->panel_columns : 0);
    take_panel(t, &t->totals, 0, (extent){g->pitch, 1}, n->total_bits);
    take_panel(t, &t->start, 0, (extent){g->pitch, 1}, n->total_bits);
    place_nest(t, &t->totals, step->loop_nest, g->block, false);
    place_nest(t, &t->start, work->start, g->block, false);
}

/* ---- What has an entry for each result of a block ---- */

static int64_t waiting_sum_bytes(const gemm_layout *g)
{
    return g->work->carries && g->work->promotes ? g->work->numerics.sum_bits / 8 : 0;
}

static int64_t earlier_bytes(const gemm_layout *g)
{
    return g->depth > g->work->stretch ? sizeof(double) : 0;
}

static int64_t entry_bytes(const gemm_layout *g)
{
    return g->work->numerics.total_bits / 8 + waiting_sum_bytes(g) + earlier_bytes(g);
}

int64_t gemm_block_bytes(const gemm_layout *g)
{
    return extent_is_empty(g->result) ? 0 : padded_rows(g) * g->pitch * entry_bytes(g);
}

void gemm_place_thread(gemm_thread *t, const cpu_step *step, int thread, int64_t block_bytes)
{
    const gemm_layout *g = t->layout;
    t->scratch = t->run->scratch + thread * t->run->scratch_bytes;
    place_scratch(t, step);
    assert(t->used <= t->run->scratch_bytes);
    int64_t entries = padded_rows(g) * g->pitch;
    t->totals.data = t->start.data = t->run->totals + thread * block_bytes;
    char *next = t->totals.data + entries * t->totals.bits / 8;
    t->sums = waiting_sum_bytes(g) ? next : t->totals.data;
    t->earlier = earlier_bytes(g) ? (double *)(next + entries * waiting_sum_bytes(g)) : NULL;
}

step_needs gemm_needs(const cpu_step *step, const extent *shapes, int threads)
{
    gemm_layout g = layout_of(step, shapes);
    if (extent_is_empty(g.result))
        return (step_needs){0};
    extent unit = block_unit(&g, step->loop_nest), most = g.work->blocking.most_totals;
    set_block(&g, (extent){round_up(most.rows, unit.rows), round_up(most.columns, unit.columns)});
    gemm_thread t;
    gemm_thread_start(&t, NULL);
    t.layout = &g;
    place_scratch(&t, step);

    /* Blocks in use at once cover the result no more than twice each way, but for their padding. */
    int64_t work = work_of(&g), entries = padded_rows(&g) * g.pitch;
    int64_t padding =
        (MOST_TILE_ROWS + g.strip_columns + CACHE_LINE / 4) * (padded_rows(&g) + g.pitch);
    int64_t used = threads_for(work, threads);
    int64_t all = min64(used * entries, 4 * g.result.rows * g.result.columns + used * padding);
    return (step_needs){t.used, entries * entry_bytes(&g), all * entry_bytes(&g), work};
}
