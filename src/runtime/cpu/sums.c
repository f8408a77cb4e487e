/* The terms come in order. A stack has one sum for each set bit of their count so far, so a term
 * meets its neighbour as a binary counter carries. Several blocks go side by side. */
#include "runtime/cpu/sums.h"

#include "base/numbers.h"

enum { ABREAST = 16, LEVELS = 55 };

typedef float sums __attribute__((vector_size(4 * ABREAST)));

/* Some blocks in a line, seen so that their terms run along the rows. */
typedef struct batch {
    view terms;
    extent shape, block;
    extent first, step; /* Of terms: where the first block starts, and on to the next. */
    int count;
} batch;

static void read_terms(const batch *b, extent within, sums *read)
{
    extent at = {b->first.rows + within.rows, b->first.columns + within.columns};
    int64_t room = b->step.rows
                       ? divide_up(max64(b->shape.rows - at.rows, 0), b->step.rows)
                       : divide_up(max64(b->shape.columns - at.columns, 0), b->step.columns);
    int64_t count =
        at.rows < b->shape.rows && at.columns < b->shape.columns ? min64(room, b->count) : 0;
    int64_t stride =
        (b->step.rows * b->terms.strides.rows + b->step.columns * b->terms.strides.columns) / 8;
    const char *from = (const char *)view_address(&b->terms, at);
    if (count == ABREAST && stride == sizeof(float)) {
        memcpy(read, from, sizeof *read);
        return;
    }
    *read = (sums){0};
    for (int64_t i = 0; i < count; i++)
        memcpy((float *)read + i, from + i * stride, sizeof(float));
}

/* Of the terms from `first` up to `end` in each block. */
static void add_up(const batch *b, int64_t first, int64_t end, sums *total)
{
    sums stack[LEVELS], sum;
    extent within = {first / b->block.columns, first % b->block.columns};
    for (int64_t done = 0; done < end - first; done++) {
        read_terms(b, within, &sum);
        int level = 0;
        for (; done >> level & 1; level++)
            sum += stack[level];
        stack[level] = sum;
        if (++within.columns == b->block.columns)
            within = (extent){within.rows + 1, 0};
    }
    *total = (sums){0};
    for (int level = 0; end > first && (end - first) >> level; level++)
        if ((end - first) >> level & 1)
            *total += stack[level];
}

static int64_t whole_side(int64_t side, int64_t length)
{
    return side == FPJIT_WHOLE ? max64(length, 1) : side;
}

/* Terms past the last of the matrix change nothing. */
static int64_t count_terms(const batch *b)
{
    int64_t rows = min64(b->block.rows, b->shape.rows - b->first.rows);
    return rows <= 0 ? 0
                     : (rows - 1) * b->block.columns +
                           min64(b->block.columns, b->shape.columns - b->first.columns);
}

static void add_up_parts(batch b, int parts, window piece, tile_buffer to)
{
    b.step = (extent){0, 1};
    b.count = 1;
    int64_t count = count_terms(&b), length = 1;
    while (length * parts < count)
        length *= 2;
    for (int64_t i = 0; i < piece.size.columns; i++) {
        int64_t first = (piece.first.columns + i) * length;
        sums total;
        add_up(&b, first, min64(first + length, count), &total);
        memcpy(to.data + 4 * i, &total, sizeof(float));
    }
}

void view_add_up(const view *terms, extent shape, const summed_blocks *summed, window piece,
                 tile_buffer to)
{
    bool flip = summed->flipped, goes_down = piece.size.rows > piece.size.columns;
    extent block = {whole_side(summed->block.rows, shape.rows),
                    whole_side(summed->block.columns, shape.columns)};
    batch b = {view_flipped(*terms, flip), extent_flipped(shape, flip),
               extent_flipped(block, flip)};
    if (summed->parts > 1) {
        add_up_parts(b, summed->parts, piece, to);
        return;
    }
    b.step = extent_flipped(goes_down ? (extent){block.rows, 0} : (extent){0, block.columns}, flip);
    extent lines = extent_flipped(piece.size, goes_down);
    for (int64_t line = 0; line < lines.rows; line++) {
        for (int64_t done = 0; done < lines.columns; done += ABREAST) {
            extent at = extent_flipped((extent){line, done}, goes_down);
            b.first = extent_flipped(
                extent_product(
                    (extent){piece.first.rows + at.rows, piece.first.columns + at.columns}, block),
                flip);
            b.count = (int)min64(lines.columns - done, ABREAST);
            sums total;
            add_up(&b, 0, count_terms(&b), &total);
            for (int64_t i = 0; i < b.count; i++)
                memcpy(to.data + at.rows * to.pitch + 4 * at.columns +
                           i * (goes_down ? to.pitch : 4),
                       (float *)&total + i, sizeof(float));
        }
    }
}
