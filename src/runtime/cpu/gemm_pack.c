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
        for (int64_t past = count - i; past < 4; past++)
            sizes[past] = 0;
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
        int64_t row_bytes = t->run_scales[side].strides.rows * n->total_bits / 8;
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
            made.a_first = a_entries + segments_have_head(&work->numerics);
            a_entries = made.a_first + made.length;
            t->segments[count] = made;
        }
    }
    t->slice_starts[slices] = count;
    return count;
}

/* ---- A ---- */

static uint64_t even_bytes(uint64_t bytes)
{
    bytes &= 0x00ff00ff00ff00ff;
    bytes = (bytes | bytes >> 8) & 0x0000ffff0000ffff;
    return (uint32_t)(bytes | bytes >> 16);
}

static void part_bytes(uint32_t *entries, int count)
{
    for (int i = 0; i < count; i += 2) {
        uint64_t eight = entries[i] | (uint64_t)entries[i + 1] << 32;
        entries[i] = (uint32_t)even_bytes(eight);
        entries[i + 1] = (uint32_t)even_bytes(eight >> 8);
    }
}

/* Of signed bytes, modulo 2^32. */
static uint32_t sum_of_bytes(const uint32_t *entries, int count)
{
    uint32_t sum = 0;
    for (int i = 0; i < count; i++) {
        uint32_t raised = entries[i] ^ 0x80808080;
        sum += (((raised & 0x00ff00ff) + (raised >> 8 & 0x00ff00ff)) * 0x10001 >> 16) - 4 * 128;
    }
    return sum;
}

static void arrange_row(const gemm_thread *t, int64_t row, int segment_count)
{
    const gemm_work *work = t->layout->work;
    const panel *codes = &t->operands[GEMM_A];
    int64_t code_bytes = codes->bits / 8;
    const char *from = codes->data + row % ARRANGED_ROWS * codes->strides.rows * code_bytes;
    for (const segment *s = t->segments; s < t->segments + segment_count; s++) {
        uint32_t *entries = (uint32_t *)t->a + row * work->a_pitch + s->a_first;
        size_t bytes = (size_t)((s->end_k - s->first_k) * code_bytes),
               room = (size_t)s->length * sizeof *entries;
        if (bytes < room)
            memset(entries, 0, room);
        memcpy((char *)entries + place_in_run(s->first_k, work->alignment) * code_bytes,
               from + s->first_k * code_bytes, bytes);
        if (work->strips && work->strips->parts_nibbles)
            part_bytes(entries, s->length);
        if (work->numerics.has_remainders)
            entries[-1] = bits_of_float((float)(int32_t)sum_of_bytes(entries, s->length));
        else if (work->numerics.offset)
            entries[-1] = -(uint32_t)work->numerics.offset * sum_of_bytes(entries, s->length);
    }
}

/* A fused accumulator takes whole groups, and ignores zeros. */
static size_t missing_from_group(const gemm_work *work, int64_t depth)
{
    return work->numerics.dot ? 0 : (size_t)(round_up(depth, work->numerics.group) - depth);
}

void gemm_pack_a(gemm_thread *t, int64_t first_row, int64_t rows)
{
    const gemm_work *work = t->layout->work;
    int segment_count = cut_segments(t);
    int64_t depth = t->end_k - t->first_k, entry_bytes = work->numerics.sum_bits / 8,
            row_bytes = work->a_pitch * entry_bytes;
    t->operands[GEMM_A].planes[PLANE_GEMM_SCALES] = view_of_panel(
        &t->run_scales[GEMM_A],
        (extent){divide_down(t->first_k, work->numerics.runs[GEMM_A]), first_row}, false);
    for (int64_t done = 0, count = 0; done < rows; done += count) {
        count = work->numerics.dot ? min64(rows - done, ARRANGED_ROWS) : rows;
        panel_nest(&t->operands[GEMM_A], (window){{first_row + done, t->first_k}, {count, depth}},
                   work->pack[GEMM_A]->domain.flipped);
        for (int64_t row = done; row < done + count && work->numerics.group > 1; row++) {
            if (work->numerics.dot)
                arrange_row(t, row, segment_count);
            else
                memset(t->a + row * row_bytes + depth * entry_bytes, 0,
                       missing_from_group(work, depth) * sizeof(float));
        }
    }
    pack_grid(t, &t->run_scales[GEMM_A], &work->run_scales[GEMM_A], GEMM_A, first_row, rows);
    t->a_is_extreme = false;
    for (int64_t row = 0; row < rows && work->strips && work->strips->rescales; row++)
        t->a_is_extreme =
            t->a_is_extreme || !are_within(t->a + row * row_bytes, depth, RESCALING_BINADES);
    /* The spare rows' results are dropped, but stray subnormals in them would be slow. */
    memset(t->a + rows * row_bytes, 0,
           (size_t)((round_up(rows, work->blocking.tile_rows) - rows) * row_bytes));
}

/* ---- B ---- */

void gemm_pack_grids(gemm_thread *t, int64_t first_column, int64_t columns)
{
    const gemm_work *work = t->layout->work;
    pack_grid(t, &t->run_scales[GEMM_B], &work->run_scales[GEMM_B], GEMM_B, first_column, columns);
    for (int i = 0; i < 2; i++)
        pack_grid(t, &t->offsets[i], &work->offsets[i], GEMM_B, first_column, columns);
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
        cpu_state(t->run->kernel)->functions[work->strips->transposing].transposing;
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
