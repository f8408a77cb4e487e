/* The loops around the micro-kernel: blocks of the result, panels of K, pieces of B's columns,
 * slices of K, and register tiles. Then the pass's loop nest runs on the block's totals. */
#include "runtime/cpu/gemm.h"

#include "base/numbers.h"
#include "runtime/cpu/prepacked.h"

/* One piece of B over one slice, and the block's rows that meet it. */
typedef struct slice_product {
    const gemm_thread *thread;
    window block;
    window piece; /* K is down its rows. */
    int function;
    const char *a;
    tile_arguments arguments;
} slice_product;

static inline void prefetch_lines(uintptr_t start, int64_t bytes)
{
    for (uintptr_t line = start; line < start + (uintptr_t)bytes; line += CACHE_LINE)
        __builtin_prefetch((const void *)line);
}

/* `column` is counted in the piece. */
static inline void multiply_tile(slice_product *at, int64_t row, int64_t column, const char *b)
{
    const gemm_thread *t = at->thread;
    const gemm_work *work = t->layout->work;
    int64_t sum_bytes = work->numerics.sum_bits / 8, total_bytes = work->numerics.total_bits / 8;
    int64_t entry =
        row * at->arguments.pitch + at->piece.first.columns - at->block.first.columns + column;
    for (run_grid which = 0; which < RUN_GRIDS; which++)
        at->arguments.run_grids[which] =
            (uintptr_t)t->run_grids[which].data +
            (uintptr_t)((run_grid_side(which) == GEMM_A ? row : column) * t->run_grids[which].bits /
                        8);
    at->arguments.column_sums = (uintptr_t)t->column_sums + (uintptr_t)(4 * column);
    at->arguments.first = (extent){at->block.first.rows + row, at->piece.first.columns + column};
    cpu_function_at(t->run->kernel, at->function)
        .tile(&at->arguments, at->a + row * work->a_pitch * sum_bytes, b,
              t->sums + entry * sum_bytes, t->totals.data + entry * total_bytes);
}

/* Before each tile, it prefetches the next one's totals and a share of the next rows of A. */
static void multiply_panel(slice_product *at)
{
    const gemm_thread *t = at->thread;
    const gemm_work *work = t->layout->work;
    const gemm_blocking b = work->blocking;
    const segment *first = at->arguments.segments, *last = first + at->arguments.segment_count - 1;
    int64_t columns = at->piece.size.columns, sum_bytes = work->numerics.sum_bits / 8,
            total_bytes = work->numerics.total_bits / 8;
    int64_t a_bytes = (last->a_first + last->length - first->a_first) * sum_bytes;
    int64_t a_share = round_up(divide_up(a_bytes, divide_up(columns, b.tile_columns)), CACHE_LINE);
    bool prefetches = columns > t->layout->strip_columns;

    for (int64_t row = 0; row < at->block.size.rows; row += b.tile_rows) {
        uintptr_t next_a =
            (uintptr_t)(at->a + ((row + b.tile_rows) * work->a_pitch + first->a_first) * sum_bytes);
        for (int64_t column = 0; column < columns;
             column += b.tile_columns, next_a += (uintptr_t)a_share) {
            int64_t next = row * at->arguments.pitch + at->piece.first.columns -
                           at->block.first.columns +
                           (column + b.tile_columns < columns ? column + b.tile_columns
                                                              : b.tile_rows * at->arguments.pitch);
            for (int64_t i = 0; prefetches && i < b.tile_rows; i++) {
                prefetch_lines((uintptr_t)t->totals.data +
                                   (uintptr_t)((next + i * at->arguments.pitch) * total_bytes),
                               b.tile_columns * total_bytes);
                prefetch_lines(next_a + (uintptr_t)(i * work->a_pitch * sum_bytes), a_share);
            }
            multiply_tile(at, row, column, t->operands[GEMM_B].data + column * t->b_column_bytes);
        }
    }
}

static void sum_columns(slice_product *at)
{
    const gemm_thread *t = at->thread;
    const gemm_work *work = t->layout->work;
    at->function = work->summing_function;
    for (int64_t column = 0; column < at->piece.size.columns; column += work->blocking.tile_columns)
        multiply_tile(at, 0, column, t->operands[GEMM_B].data + column * t->b_column_bytes);
    at->function = work->function;
}

/* A sum of floats has one segment in each slice. */
static void multiply_pairs(slice_product at)
{
    segment halved = *at.arguments.segments;
    halved.length = (halved.length + 1) / 2;
    halved.a_first /= 2;
    at.arguments.segments = &halved;
    at.function = at.thread->layout->work->bf16_function;
    at.a = at.thread->a_pairs;
    multiply_panel(&at);
}

/* ---- Strips ---- */

static void aim_at_prepacked(slice_product *at)
{
    const gemm_thread *t = at->thread;
    const gemm_work *work = t->layout->work;
    const strip_work *strips = work->strips;
    const view *planes = t->run->planes + plane_of_codes(storage_of_plane(strips->plane));
    tile_arguments *arguments = &at->arguments;
    for (int i = 0; i < PARTS; i++) {
        if (!strips->planes[i].bits)
            continue;
        arguments->planes[i].address = planes[i].address;
        arguments->planes[i].strip_bytes = prepacked_strip_bytes(&planes[i]);
        arguments->planes[i].odd_strips = planes[i].odd_strips;
    }
}

/* Points at the words and grids of a column of the piece. Each call prefetches its share of the
 * strip that will next start at the panel's first k. */
static const char *aim_at_strip(slice_product *at, int64_t column)
{
    const gemm_thread *t = at->thread;
    const gemm_work *work = t->layout->work;
    const strip_work *strips = work->strips;
    tile_arguments *arguments = &at->arguments;
    for (int i = 0; i < strips->grid_count; i++) {
        const grid_panel *g = &strips->grids[i];
        if (g->body)
            continue;
        int64_t first_run = divide_down(t->first_k, g->run), first = at->piece.first.columns;
        int64_t entry =
            g->entries ? (divide_down(first + column, g->lines) - divide_down(first, g->lines)) *
                                 g->pitch -
                             first_run * g->entries
                       : column - first_run * t->grids[i].strides.rows;
        arguments->grids[i] = (uintptr_t)t->grids[i].data + (uintptr_t)(4 * entry);
    }

    arguments->first.columns = at->piece.first.columns + column;
    if (strips->prepacked)
        return NULL;
    view codes = view_flipped(t->run->planes[strips->plane], strips->plane_flipped);
    int64_t width = t->layout->strip_columns, within = column & (width - 1);
    int64_t lead =
        work->blocking.slice < t->end_k - t->first_k ? work->blocking.panel_columns : width;
    int64_t passed = ((at->piece.first.rows - t->first_k) * width + at->piece.size.rows * within) *
                     strips->code_bits / 8;
    arguments->ahead_bytes = max64(1, divide_up((t->end_k - t->first_k) * strips->code_bits, 8));
    arguments->ahead_pitch = codes.strides.columns / 8;
    arguments->ahead_offset = passed % arguments->ahead_bytes;
    arguments->ahead =
        view_address(&codes, (extent){t->first_k, at->piece.first.columns + column - within + lead +
                                                      passed / arguments->ahead_bytes});
    return t->words + within * strips->word_bits / 8;
}

static void decode_strip(slice_product *at, int64_t first_column, int64_t end_column)
{
    const gemm_thread *t = at->thread;
    const gemm_work *work = t->layout->work;
    const fpjit_kernel *kernel = t->run->kernel;
    const segment *segments = at->arguments.segments;
    at->arguments.segments = &(segment){(int32_t)divide_up(at->piece.size.rows, work->entry_codes)};
    for (int64_t column = first_column; column < end_column;
         column += 2 * (int64_t)cpu_state(kernel)->program.target->lanes) {
        int64_t within = column % work->blocking.tile_columns;
        const char *words = aim_at_strip(at, column);
        cpu_function_at(kernel, work->strips->decoding_function)
            .tile(&at->arguments, NULL, words,
                  t->operands[GEMM_B].data + (column - within) * t->b_column_bytes + 4 * within,
                  NULL);
    }
    at->arguments.segments = segments;
}

static void multiply_strip(slice_product *at, int64_t first_column, int64_t end_column)
{
    const gemm_blocking *b = &at->thread->layout->work->blocking;
    for (int64_t column = first_column; column < end_column; column += b->tile_columns) {
        const char *words = aim_at_strip(at, column);
        for (int64_t row = 0; row < at->block.size.rows; row += b->tile_rows)
            multiply_tile(at, row, column, words);
    }
}

static void visit_strips(slice_product *at, void (*visit)(slice_product *, int64_t, int64_t))
{
    const strip_work *strips = at->thread->layout->work->strips;
    int64_t width = at->thread->layout->strip_columns;
    for (int64_t column = 0; column < at->piece.size.columns; column += width) {
        int64_t end = min64(column + width, at->piece.size.columns);
        window strip = {{at->piece.first.rows, at->piece.first.columns + column},
                        {at->piece.size.rows, end - column}};
        bool has_special =
            strips->prepacked
                ? strips->scanned && at->thread->run->planes[strips->plane].has_special
                : gemm_transpose_strip(at->thread, strip);
        at->arguments.needs_exact = has_special || at->thread->a_is_extreme;
        visit(at, column, end);
    }
}

/* ---- Blocks ---- */

/* All of B's rows go to the same rows of sums. */
static void add_rows(gemm_thread *t, window block, window piece)
{
    const gemm_work *work = t->layout->work;
    panel *sums = &t->operands[GEMM_B];
    sums->walker.arguments->sums_pitch = 4 * t->layout->pitch;
    for (int64_t row = 0; row < block.size.rows; row += work->blocking.tile_rows) {
        sums->data =
            t->sums + 4 * (row * t->layout->pitch + piece.first.columns - block.first.columns);
        sums->walker.arguments->left =
            (uintptr_t)t->a + (uintptr_t)(4 * (row * work->a_pitch - t->first_k));
        panel_nest(sums, piece, false);
    }
}

static void pack_slice(gemm_thread *t, slice_product *at)
{
    if (t->layout->work->blocking.feed == FEED_NEST)
        gemm_pack_b(t, at->piece);
    else
        visit_strips(at, decode_strip);
}

static void multiply_slice(gemm_thread *t, slice_product *at)
{
    const gemm_work *work = t->layout->work;
    pack_slice(t, at);
    if (t->takes_bf16) {
        if (gemm_pair_b(t, at->piece.size)) {
            multiply_pairs(*at);
            return;
        }
        t->takes_bf16 = false;
        pack_slice(t, at);
    }
    if (work->step)
        gemm_pad_b(t, at->piece.size);
    if (work->in_range_step)
        at->arguments.needs_exact = !gemm_factors_are_in_range(t, at->block.size.rows, at->piece);
    if (work->summing_function)
        sum_columns(at);
    multiply_panel(at);
}

static void multiply_piece(gemm_thread *t, slice_product *at, int64_t first_column, int64_t columns)
{
    const gemm_blocking *b = &t->layout->work->blocking;
    if (b->feed == FEED_ROWS) {
        add_rows(t, at->block,
                 (window){{t->first_k, first_column}, {t->end_k - t->first_k, columns}});
        return;
    }
    gemm_pack_grids(t, first_column, columns);
    const int *starts = t->slice_starts;
    for (int64_t k = t->first_k; k < t->end_k; k += b->slice, starts++) {
        at->piece = (window){{k, first_column}, {min64(b->slice, t->end_k - k), columns}};
        at->arguments.segments = t->segments + starts[0];
        at->arguments.segment_count = starts[1] - starts[0];
        at->arguments.first_k = k;
        if (b->feed == FEED_REGISTERS)
            visit_strips(at, multiply_strip);
        else
            multiply_slice(t, at);
    }
}

static void multiply_depth(gemm_thread *t, window block)
{
    const gemm_work *work = t->layout->work;
    gemm_pack_a(t, block.first.rows, block.size.rows);
    t->takes_bf16 = t->takes_bf16 && !t->a_is_extreme;
    slice_product at = {t,
                        block,
                        .function = work->function,
                        t->a,
                        {.pitch = t->layout->pitch,
                         .needs_exact = t->a_is_extreme,
                         .ones = (uintptr_t)t->ones,
                         .whole_columns = t->layout->result.columns,
                         .words = t->run->words}};
    bool is_prepacked = work->strips && work->strips->prepacked;
    if (is_prepacked)
        aim_at_prepacked(&at);
    /* Pieces of one strip go in the order of memory. */
    int64_t width = work->blocking.panel_columns;
    int64_t stride = is_prepacked && width == PREPACKED_COLUMNS ? 2 * width : width;
    for (int64_t first = 0; first < stride; first += width)
        for (int64_t column = first; column < block.size.columns; column += stride)
            multiply_piece(t, &at, block.first.columns + column,
                           min64(width, block.size.columns - column));
}

/* After the last stretch, the totals get the sum of all. */
static void end_stretch(const gemm_thread *t, extent size)
{
    bool is_first = t->end_k == t->layout->work->stretch, is_last = t->end_k == t->layout->depth;
    for (int64_t row = 0; row < size.rows; row++) {
        float *totals = (float *)t->totals.data + row * t->layout->pitch;
        double *earlier = t->earlier + row * t->layout->pitch;
        for (int64_t i = 0; i < size.columns; i++) {
            earlier[i] = is_first ? totals[i] : earlier[i] + totals[i];
            totals[i] = is_last ? (float)earlier[i] : 0;
        }
    }
}

/* Products that share their A go in one queue of blocks, which threads take in order. */
typedef struct progress {
    _Atomic int64_t next, finished;
} progress;

/* A later product may read an earlier one's results, or write over its operands. Every earlier
 * block has been taken by a thread that is running, so this wait ends. */
static void await_earlier_products(const gemm_thread *t)
{
    for (int64_t spins = 0; t->progress->finished < t->blocks_before; spins++)
        thread_relax(spins);
}

static void compute_block(gemm_thread *t, window block)
{
    const gemm_layout *g = t->layout;
    const gemm_blocking *b = &g->work->blocking;
    if (g->depth == 0 || g->work->promotes || g->work->start || b->feed == FEED_ROWS)
        memset(t->totals.data, 0,
               (size_t)(round_up(block.size.rows, b->tile_rows) * g->pitch * t->totals.bits / 8));
    if (g->work->start)
        panel_nest(&t->start, block, false);

    t->takes_bf16 = b->takes_bf16;
    for (t->first_k = 0; t->first_k < g->depth; t->first_k = t->end_k) {
        int64_t stretch_end = min64(round_up(t->first_k + 1, g->work->stretch), g->depth);
        t->end_k = min64(t->first_k + b->depth, stretch_end);
        multiply_depth(t, block);
        if (t->earlier && t->end_k == stretch_end)
            end_stretch(t, block.size);
    }
    await_earlier_products(t);
    panel_nest(&t->totals, block, false);
}

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): what threads write has its own line.
typedef struct shared_gemm {
    const execution *run;
    const cpu_step *steps;
    gemm_layout layouts[MOST_SHARING_PRODUCTS];
    int count;
    int64_t block_bytes; /* The most of any, since threads may be at different products. */
    _Alignas(CACHE_LINE) progress progress;
} shared_gemm;

static int64_t count_blocks(const gemm_layout *g)
{
    return g->blocks.rows * g->blocks.columns;
}

/* A's panel stays valid if it lies as it did. */
static void begin_product(gemm_thread *t, const shared_gemm *shared, int index, int thread)
{
    const gemm_layout *before = t->layout;
    const segment *segments = t->segments;
    t->layout = &shared->layouts[index];
    gemm_place_thread(t, &shared->steps[index], thread, shared->block_bytes);
    if (!before || before->block.rows != t->layout->block.rows || segments != t->segments)
        t->packed = (window){0};
}

static void gemm_task(void *argument, int thread)
{
    shared_gemm *shared = argument;
    gemm_thread t;
    gemm_thread_start(&t, shared->run);
    t.progress = &shared->progress;
    int64_t number = shared->progress.next++;
    for (int index = 0; index < shared->count; index++) {
        const gemm_layout *g = &shared->layouts[index];
        int64_t end = t.blocks_before + count_blocks(g);
        if (number < end)
            begin_product(&t, shared, index, thread);
        for (; number < end; number = shared->progress.next++) {
            int64_t i = number - t.blocks_before;
            extent first = {i / g->blocks.columns * g->block.rows,
                            i % g->blocks.columns * g->block.columns};
            compute_block(&t,
                          (window){first,
                                   {min64(g->block.rows, g->result.rows - first.rows),
                                    min64(g->block.columns, g->result.columns - first.columns)}});
            if (index + 1 == shared->count)
                continue;
            finish_stores();
            shared->progress.finished++;
        }
        t.blocks_before = end;
    }
    finish_stores();
}

int gemm_run(const execution *run, const cpu_step *step)
{
    shared_gemm shared;
    shared.run = run;
    shared.steps = step;
    shared.count = 0;
    shared.block_bytes = 0;
    shared.progress = (progress){0};
    int threads = 0;
    for (bool has_more = true; has_more; has_more = step++->gemm->shares_a_with_next) {
        gemm_layout *g = &shared.layouts[shared.count++];
        *g = gemm_lay_out(step, run->shapes, run->threads);
        threads = (int)max64(threads, g->threads);
        shared.block_bytes = max64(shared.block_bytes, gemm_block_bytes(g));
    }
    if (threads)
        pool_run(run->kernel->threads, threads, gemm_task, &shared);
    return shared.count;
}
