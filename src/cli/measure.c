#include "cli/measure.h"

#include "files/tensor_file.h"

#include <math.h>

enum { PIECE_VALUES = 1 << 16 };

typedef struct measured {
    fpjit_tensor tensor;
    fpjit_spec_info info;
    fpjit_tensor decoded;
} measured;

/* Where one axis may be cut. A block of 0 is an unscaled tensor's. */
typedef struct axis {
    int64_t length, unit;
    int64_t blocks[2];
} axis;

static int64_t most_of(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static int64_t least_of(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

bool decode_to_f64(fpjit_context *context, const fpjit_tensor *q, const fpjit_tensor *y,
                   fpjit_error *error)
{
    fpjit_spec *own = NULL;
    bool done = fpjit_spec_parse(spec_is_wide(q->spec) ? "f64" : "f32", &own, error) == FPJIT_OK &&
                fpjit_simulate(context, q, own, y, NULL, error) == FPJIT_OK;
    fpjit_spec_free(own);
    return done;
}

static void move_plane(fpjit_plane *plane, int64_t columns, int bits, int64_t row, int64_t column)
{
    if (plane->layout == FPJIT_LAYOUT_DENSE) {
        plane->layout = FPJIT_LAYOUT_ROWS;
        plane->row_stride = (columns * bits + 7) / 8;
    }
    int64_t along =
        plane->layout == FPJIT_LAYOUT_STRIDED ? column * plane->column_stride : column * bits / 8;
    plane->offset += (size_t)(row * plane->row_stride + along);
}

/* On each axis, the piece must hold whole rotated runs, and start at a block's edge or stay within
 * one block. */
static bool decode_piece(fpjit_context *context, measured *m, int64_t row, int64_t column,
                         int64_t rows, int64_t columns, fpjit_error *error)
{
    fpjit_tensor piece = m->tensor;
    const fpjit_spec_info *info = &m->info;
    move_plane(&piece.codes, piece.columns, info->bits, row, column);
    if (info->scale) {
        int64_t blocks = (piece.columns - 1) / info->block_columns + 1;
        int64_t down = row / info->block_rows, along = column / info->block_columns;
        move_plane(&piece.scales, blocks, 8 * info->scale_bytes, down, along);
        if (piece.zeros.data)
            move_plane(&piece.zeros, blocks, 8 * info->zero_bytes, down, along);
    }
    piece.rows = m->decoded.rows = rows;
    piece.columns = m->decoded.columns = columns;
    return decode_to_f64(context, &piece, &m->decoded, error);
}

static void add_piece(const double *original, const double *rounded, int64_t count,
                      error_sums *sums)
{
    error_sums piece = {.values = (uint64_t)count};
    for (int64_t i = 0; i < count; i++) {
        double difference = fabs(original[i] - rounded[i]);
        if (!isfinite(difference)) {
            if (!isfinite(original[i])) {
                piece.were_not_finite++;
                continue;
            }
            piece.became_not_finite++;
            difference = INFINITY;
        }
        piece.signal += original[i] * original[i];
        piece.noise += difference * difference;
        piece.largest = difference > piece.largest ? difference : piece.largest;
    }
    error_sums_add(sums, &piece);
}

static int64_t common_divisor(int64_t a, int64_t b)
{
    return b ? common_divisor(b, a % b) : a;
}

/* Every cut is at a multiple of the unit. That starts as `grain`, and grows until each block is a
 * multiple of it or divides it. */
static axis axis_plan(int64_t length, int64_t grain, int64_t first_block, int64_t second_block)
{
    axis a = {length, grain, {first_block, second_block}};
    for (int turn = 0; turn < 4; turn++) {
        int64_t block = a.blocks[turn % 2];
        if (block == 0 || block >= length || block % a.unit == 0)
            continue;
        int64_t factor = block / common_divisor(block, a.unit);
        a.unit = factor <= length / a.unit ? a.unit * factor : length;
        if (a.unit == length)
            break;
    }
    return a;
}

/* Of a piece that spans about `wanted` positions. */
static int64_t axis_extent(const axis *a, int64_t wanted)
{
    return least_of(a->length, (wanted + a->unit - 1) / a->unit * a->unit);
}

static int64_t axis_step(const axis *a, int64_t start, int64_t extent)
{
    int64_t step = least_of(extent, a->length - start);
    for (int i = 0; i < 2; i++)
        if (a->blocks[i] && start % a->blocks[i])
            step = least_of(step, a->blocks[i] - start % a->blocks[i]);
    return step;
}

static bool measure_pieces(fpjit_context *context, measured pair[2], const axis *down,
                           const axis *along, error_sums *sums, fpjit_error *error)
{
    int64_t most_rows = pair[0].decoded.rows, most_columns = pair[0].decoded.columns;
    for (int64_t row = 0, height = 0; row < down->length; row += height) {
        height = axis_step(down, row, most_rows);
        for (int64_t column = 0, width = 0; column < along->length; column += width) {
            width = axis_step(along, column, most_columns);
            if (!decode_piece(context, &pair[0], row, column, height, width, error) ||
                !decode_piece(context, &pair[1], row, column, height, width, error))
                return false;
            add_piece(pair[0].decoded.codes.data, pair[1].decoded.codes.data, height * width, sums);
        }
    }
    return true;
}

bool measure_error(fpjit_context *context, const fpjit_tensor *original,
                   const fpjit_tensor *rounded, error_sums *sums, fpjit_error *error)
{
    if (original->rows == 0 || original->columns == 0)
        return true;
    measured pair[2] = {{*original, spec_info(original->spec)},
                        {*rounded, spec_info(rounded->spec)}};
    const fpjit_spec_info *a = &pair[0].info, *b = &pair[1].info;
    /* Runs are powers of two, so the longest is a multiple of all. Eight codes fill whole bytes. */
    axis down = axis_plan(original->rows, most_of(a->rotate_rows, b->rotate_rows), a->block_rows,
                          b->block_rows);
    axis along =
        axis_plan(original->columns, most_of(8, most_of(a->rotate_columns, b->rotate_columns)),
                  a->block_columns, b->block_columns);
    int64_t width = axis_extent(&along, 1 + (PIECE_VALUES - 1) / down.unit);
    int64_t height = axis_extent(&down, 1 + (PIECE_VALUES - 1) / width);

    fpjit_spec *f64 = NULL;
    bool done = fpjit_spec_parse("f64", &f64, error) == FPJIT_OK;
    for (int i = 0; done && i < 2; i++)
        done = fpjit_tensor_allocate(&pair[i].decoded, sizeof(fpjit_tensor), f64, height, width,
                                     error) == FPJIT_OK;
    done = done && measure_pieces(context, pair, &down, &along, sums, error);
    fpjit_tensor_free(&pair[0].decoded);
    fpjit_tensor_free(&pair[1].decoded);
    fpjit_spec_free(f64);
    return done;
}

void error_sums_add(error_sums *total, const error_sums *more)
{
    total->values += more->values;
    total->were_not_finite += more->were_not_finite;
    total->became_not_finite += more->became_not_finite;
    total->signal += more->signal;
    total->noise += more->noise;
    total->largest = fmax(total->largest, more->largest);
}

double error_rms(const error_sums *sums)
{
    uint64_t counted = sums->values - sums->were_not_finite;
    return counted ? sqrt(sums->noise / (double)counted) : NAN;
}

double error_sqnr(const error_sums *sums)
{
    if (isnan(error_rms(sums)))
        return NAN;
    return sums->noise == 0 ? INFINITY : 10 * log10(sums->signal / sums->noise);
}
