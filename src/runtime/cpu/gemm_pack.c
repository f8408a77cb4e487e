/* Fills a thread's panels. Generated code decodes; this only moves what that wrote. */
#include "runtime/cpu/gemm.h"

#include "base/numbers.h"

typedef uint32_t four_entries __attribute__((vector_size(16), may_alias));

/* Whether all of these f32s are zero, or within so many binades of 1. */
static bool are_within(const void *floats, int64_t count, uint32_t binades)
{
    uint32_t least = (127 - binades) << 23, span = 2 * binades << 23;
    four_entries outside = {0};
    for (int64_t i = 0; i < count; i += 4) {
        four_entries sizes = ((const four_entries *)floats)[i / 4] & INT32_MAX;
        sizes &= (four_entries)((four_entries){0, 1, 2, 3} < (uint32_t)min64(count - i, 4));
        outside |= (four_entries)((sizes != 0) & (sizes - least >= span));
    }
    return !(outside[0] | outside[1] | outside[2] | outside[3]);
}

static view view_of_panel(const panel *p, extent first, bool has_slack)
{
    view own = {.strides = {p->strides.rows * p->bits, p->strides.columns * p->bits},
                .bits = p->bits,
                .has_slack = has_slack};
    own.address = (uintptr_t)p->data - view_address(&own, first);
    return own;
}

void panel_nest(panel *p, window area, bool flipped)
{
    p->walker.own_planes = p->planes;
    p->planes[PLANE_GEMM] = view_of_panel(p, area.first, true);
    walker_cover(&p->walker,
                 (window){extent_flipped(area.first, flipped), extent_flipped(area.size, flipped)});
}

static void pack_grid(const gemm_thread *t, panel *p, const grid_panel *g, int side, int64_t first,
                      int64_t lines)
{
    if (!g->loop_nest)
        return;
    int64_t first_run = divide_down(t->first_k, g->run);
    int64_t runs = divide_up(t->end_k, g->run) - first_run;
    if (g->entries)
        panel_nest(
            p,
            (window){{first / g->lines, first_run * g->entries},
                     {divide_up(first + lines, g->lines) - first / g->lines, runs * g->entries}},
            false);
    else
        panel_nest(p, (window){{first_run, first}, {runs, lines}},
                   g->loop_nest->domain.flipped == (side == GEMM_B));
}

static void pack_run_grids(gemm_thread *t, int side, int64_t first, int64_t lines)
{
    for (run_grid which = 0; which < RUN_GRIDS; which++)
        if (run_grid_side(which) == side)
            pack_grid(t, &t->run_grids[which], &t->layout->work->run_grids[which], side, first,
                      lines);
}

/* ---- Segments ---- */

static int64_t place_in_run(int64_t k, int64_t run)
{
    return k - round_down(k, run);
}

/* From k to the end of the slice, or to where a sum must settle. */
static segment cut_segment(const gemm_thread *t, int64_t k, int64_t slice_end)
{
    const gemm_numerics *n = &t->layout->work->numerics;
    segment made = {.continues = true};
    int64_t left = t->layout->depth - k;
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        int64_t run = n->runs[side],
                between_promotions = n->summation == SUM_MODELLED ? n->promote : run;
        int64_t row_bytes = t->run_grids[A_SCALES + side].strides.rows * n->total_bits / 8;
        made.scales[side] =
            (int32_t)((divide_down(k, run) - divide_down(t->first_k, run)) * row_bytes);
        made.continues = made.continues && place_in_run(k, between_promotions) != 0;
        left = min64(left, between_promotions - place_in_run(k, between_promotions));
    }
    made.continues = made.continues || n->starts_from_c;
    made.promotes = left <= slice_end - k;
    made.first_k = (int32_t)(k - t->first_k);
    made.end_k = made.first_k + (int32_t)min64(left, slice_end - k);
    return made;
}

static int cut_segments(const gemm_thread *t)
{
    const gemm_work *work = t->layout->work;
    int count = 0, slices = 0, a_entries = 0;
    for (int64_t slice = t->first_k; slice < t->end_k; slice += work->blocking.slice) {
        int64_t end = min64(slice + work->blocking.slice, t->end_k);
        t->slice_starts[slices++] = count;
        for (int64_t k = slice; k < end; k = t->first_k + t->segments[count++].end_k) {
            segment made = cut_segment(t, k, end);
            int64_t first = round_down(made.first_k, work->alignment);
            made.length = (int32_t)divide_down(round_up(made.end_k, work->alignment) - first,
                                               work->entry_codes);
            made.b_first = (int32_t)divide_down(first - (slice - t->first_k), work->entry_codes);
            made.a_first = a_entries + entries_are_offset(&work->numerics, GEMM_B);
            a_entries = made.a_first + made.length;
            t->segments[count] = made;
        }
    }
    t->slice_starts[slices] = count;
    return count;
}

/* ---- A ---- */

/* Of each eight, the even ones go first. */
static inline void part_bytes(uint32_t *entries, int count)
{
    typedef uint64_t two_eights __attribute__((vector_size(16)));
    for (int i = 0; i < count; i += 4) {
        size_t bytes = i + 4 <= count ? 16 : 8;
        two_eights x = {0};
        memcpy(&x, entries + i, bytes);
        two_eights moved = (x ^ x >> 8) & 0x0000ff000000ff00;
        x ^= moved | moved << 8;
        moved = (x ^ x >> 16) & 0x00000000ffff0000;
        x ^= moved | moved << 16;
        memcpy(entries + i, &x, bytes);
    }
}

/* Of signed bytes, modulo 2^32. */
static inline uint32_t sum_of_bytes(const uint32_t *entries, int count)
{
    typedef uint16_t eight_halves __attribute__((vector_size(16)));
    enum { MOST_IN_16_BITS = 64 };
    uint32_t sum = -(uint32_t)count * 4 * 128;
    int i = 0;
    while (i + 4 <= count) {
        eight_halves sums = {0}, raised;
        for (int end = (int)min64(count, i + MOST_IN_16_BITS); i + 4 <= end; i += 4) {
            memcpy(&raised, entries + i, sizeof raised);
            raised ^= 0x8080;
            sums += (raised & 255) + (raised >> 8);
        }
        uint64_t halves[2];
        memcpy(halves, &sums, sizeof halves);
        sum += (uint32_t)((halves[0] + halves[1]) * 0x1000100010001 >> 48);
    }
    for (; i < count; i++) {
        uint32_t raised = entries[i] ^ 0x80808080;
        sum += ((raised & 0x00ff00ff) + (raised >> 8 & 0x00ff00ff)) * 0x10001 >> 16;
    }
    return sum;
}

static inline void finish_entries(const gemm_work *work, uint32_t *entries, int count)
{
    const gemm_numerics *n = &work->numerics;
    uint32_t multiple = n->keeps_zeros[GEMM_B] ? 1 : -(uint32_t)n->offsets[GEMM_B];
    if (multiple)
        entries[-1] = multiple * sum_of_bytes(entries, count);
    if (work->strips && work->strips->parts_nibbles)
        part_bytes(entries, count);
}

static void arrange_row(const gemm_thread *t, const char *codes, char *row, int segment_count)
{
    const gemm_work *work = t->layout->work;
    int64_t code_bytes = 4 / work->entry_codes;
    for (const segment *s = t->segments; s < t->segments + segment_count; s++) {
        uint32_t *entries = (uint32_t *)row + s->a_first;
        const char *from = codes + s->first_k * code_bytes;
        size_t bytes = (size_t)((s->end_k - s->first_k) * code_bytes),
               room = (size_t)s->length * sizeof *entries;
        /* Constant sizes leave the usual blocks no loop and no call. */
        if (bytes == room && bytes == 32) {
            finish_entries(work, memcpy(entries, from, 32), 8);
        } else if (bytes == room && bytes == 16) {
            finish_entries(work, memcpy(entries, from, 16), 4);
        } else {
            memset(entries, 0, bytes < room ? room : 0);
            memcpy((char *)entries + place_in_run(s->first_k, work->alignment) * code_bytes, from,
                   bytes);
            finish_entries(work, entries, s->length);
        }
    }
}

/* A fused accumulator takes whole groups, and ignores zeros. */
static size_t missing_from_group(const gemm_work *work, int64_t depth)
{
    return work->numerics.dot ? 0 : (size_t)(round_up(depth, work->numerics.group) - depth);
}

static bool a_is_extreme(const gemm_thread *t, int64_t rows)
{
    const gemm_work *work = t->layout->work;
    const panel *scales = &t->run_grids[A_SCALES];
    int64_t run = work->numerics.runs[GEMM_A];
    if (scales_need_care(&work->numerics))
        for (int64_t i = divide_up(t->end_k, run) - divide_down(t->first_k, run); i-- > 0;)
            if (!are_within(scales->data + 4 * i * scales->strides.rows, rows, FIRST_SCALE_BINADES))
                return true;
    for (int64_t row = 0; row < rows && work->strips && work->strips->rescales; row++)
        if (!are_within(t->a + 4 * row * work->a_pitch, t->end_k - t->first_k, RESCALING_BINADES))
            return true;
    return false;
}

void gemm_pack_a(gemm_thread *t, int64_t first_row, int64_t rows)
{
    const gemm_work *work = t->layout->work;
    int64_t depth = t->end_k - t->first_k, entry_bytes = work->numerics.sum_bits / 8,
            row_bytes = work->a_pitch * entry_bytes;
    window area = {{first_row, t->first_k}, {rows, depth}};
    if (extent_equal(t->packed.first, area.first) && extent_equal(t->packed.size, area.size))
        return;
    t->packed = area;
    int segment_count = cut_segments(t);
    panel *codes = &t->operands[GEMM_A];
    extent first_run = {divide_down(t->first_k, work->numerics.runs[GEMM_A]), first_row};
    codes->planes[PLANE_GEMM_SCALES] = view_of_panel(&t->run_grids[A_SCALES], first_run, false);
    codes->planes[PLANE_GEMM_ZEROS] = view_of_panel(&t->run_grids[A_ZEROS], first_run, false);
    for (int64_t done = 0, count = 0; done < rows; done += count) {
        count = work->numerics.dot ? min64(rows - done, ARRANGED_ROWS) : rows;
        panel_nest(codes, (window){{first_row + done, t->first_k}, {count, depth}},
                   work->pack[GEMM_A]->domain.flipped);
        for (int64_t row = done; row < done + count && work->numerics.group > 1; row++) {
            if (work->numerics.dot)
                arrange_row(t, codes->data + (row - done) * codes->strides.rows * codes->bits / 8,
                            t->a + row * row_bytes, segment_count);
            else
                memset(t->a + row * row_bytes + depth * entry_bytes, 0,
                       missing_from_group(work, depth) * sizeof(float));
        }
    }
    if (entries_are_offset(&work->numerics, GEMM_A))
        arrange_row(t, memset(t->ones_codes, 1, (size_t)depth), t->ones, segment_count);
    pack_run_grids(t, GEMM_A, first_row, rows);
    /* The spare rows' results are dropped, but stray subnormals in them would be slow. */
    int64_t tiled_rows = round_up(rows, work->blocking.tile_rows);
    memset(t->a + rows * row_bytes, 0, (size_t)((tiled_rows - rows) * row_bytes));
    t->a_is_extreme =
        work->blocking.takes_bf16 ? !gemm_pair_a(t, tiled_rows) : a_is_extreme(t, rows);
}

/* ---- B ---- */

void gemm_pack_grids(gemm_thread *t, int64_t first_column, int64_t columns)
{
    const gemm_work *work = t->layout->work;
    if (!work->has_panels_of_b_grids)
        return;
    pack_run_grids(t, GEMM_B, first_column, columns);
    for (int i = 0; work->strips && i < work->strips->grid_count; i++)
        pack_grid(t, &t->grids[i], &work->strips->grids[i], GEMM_B, first_column, columns);
}

/* Neighbouring rows of a column panel become one, in place. What follows the last meets A's zeros.
 */
static inline void join_rows(four_entries *rows, int64_t count, int64_t width, int codes)
{
    for (int64_t k = 0; k < count; k += codes) {
        for (int64_t i = 0; i < width; i++) {
            four_entries joined = rows[k * width + i];
            for (int next = 1; next < codes; next++)
                joined |= rows[(k + next) * width + i] << (32 / codes * next);
            rows[k / codes * width + i] = joined;
        }
    }
}

static four_entries *column_panel(const gemm_thread *t, int64_t column)
{
    return (four_entries *)(t->operands[GEMM_B].data + column * t->b_column_bytes);
}

void gemm_pack_b(gemm_thread *t, window area)
{
    const gemm_work *work = t->layout->work;
    int64_t width = work->blocking.tile_columns / 4;
    panel_nest(&t->operands[GEMM_B], area, work->pack[GEMM_B]->domain.flipped);
    for (int64_t column = 0; column < area.size.columns && work->numerics.dot;
         column += 4 * width) {
        if (work->entry_codes == 4)
            join_rows(column_panel(t, column), area.size.rows, width, 4);
        else
            join_rows(column_panel(t, column), area.size.rows, width, 2);
    }
}

void gemm_pad_b(const gemm_thread *t, extent size)
{
    int64_t width = t->layout->work->blocking.tile_columns / 4;
    size_t bytes =
        missing_from_group(t->layout->work, size.rows) * (size_t)width * sizeof(four_entries);
    for (int64_t column = 0; column < size.columns && bytes; column += 4 * width)
        memset(column_panel(t, column) + size.rows * width, 0, bytes);
}

/* Whole chunks of whole strips are read where they lie, and the rest through a copy. */
bool gemm_transpose_strip(const gemm_thread *t, window area)
{
    const gemm_work *work = t->layout->work;
    transposing_function *transpose =
        cpu_function_at(t->run->kernel, work->strips->transposing).transposing;
    view codes = view_flipped(t->run->planes[work->strips->plane], !work->strips->plane_flipped);
    window piece = {extent_flipped(area.first, true), extent_flipped(area.size, true)};
    int64_t bytes = divide_up(area.size.rows * codes.bits, 8), done = 0;
    bool has_special = false;
    if (codes.strides.columns == codes.bits && area.size.columns == t->layout->strip_columns) {
        codes = (view){view_address(&codes, piece.first), {codes.strides.rows, 8}, 8};
        done = round_down(bytes, STRIP_CHUNK_BYTES);
        transpose((const void *)codes.address, codes.strides.rows / 8, done / STRIP_CHUNK_BYTES,
                  t->words, &has_special);
        piece = (window){{0, done}, {area.size.columns, bytes - done}};
    }
    if (done == bytes)
        return has_special;
    int64_t pitch = round_up(bytes - done, STRIP_CHUNK_BYTES);
    view_gather(&codes, piece, (tile_buffer){(uint8_t *)t->staged, pitch, codes.bits});
    transpose(t->staged, pitch, pitch / STRIP_CHUNK_BYTES,
              t->words + done * t->layout->strip_columns, &has_special);
    return has_special;
}

bool gemm_factors_are_in_range(const gemm_thread *t, int64_t rows, window piece)
{
    const gemm_work *work = t->layout->work;
    int64_t width = work->blocking.tile_columns;
    bool all_are = true;
    for (int64_t row = 0; row < rows && all_are; row++)
        all_are = are_within((const uint32_t *)t->a + row * work->a_pitch +
                                 (piece.first.rows - t->first_k),
                             piece.size.rows, IN_RANGE_BINADES);
    for (int64_t column = 0; column < piece.size.columns; column += width) {
        const uint32_t *entries =
            (const uint32_t *)(t->operands[GEMM_B].data + column * t->b_column_bytes);
        for (int64_t k = 0; k < piece.size.rows && all_are; k++)
            all_are = are_within(entries + k * width, min64(width, piece.size.columns - column),
                                 IN_RANGE_BINADES);
    }
    return all_are;
}
