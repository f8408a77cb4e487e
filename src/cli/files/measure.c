#include "cli/files/measure.h"

#include "cli/files/tensor_file.h"

#include <math.h>

enum { PIECE_VALUES = 1 << 16 };

typedef struct measured {
    fpjit_tensor tensor;
    fpjit_spec_info info;
    fpjit_tensor decoded;
} measured;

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

/* The piece must start at a block's edge, or stay within one block, on each axis. */
static bool decode_piece(fpjit_context *context, measured *m, int64_t row, int64_t column,
                         int64_t rows, int64_t columns, fpjit_error *error)
{
    fpjit_tensor piece = m->tensor;
    move_plane(&piece.codes, piece.columns, m->info.bits, row, column);
    if (m->info.scale)
        move_plane(&piece.scales, (piece.columns - 1) / m->info.block_columns + 1,
                   8 * m->info.scale_bytes, row / m->info.block_rows,
                   column / m->info.block_columns);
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
            piece.were_not_finite += isfinite(original[i]) ? 0U : 1U;
            piece.became_not_finite += isfinite(original[i]) ? 1U : 0U;
            continue;
        }
        piece.signal += original[i] * original[i];
        piece.noise += difference * difference;
        piece.largest = difference > piece.largest ? difference : piece.largest;
    }
    error_sums_add(sums, &piece);
}

/* Pieces of a long row start on a byte and at the edge of a block of both tensors. */
static int64_t piece_width(const measured pair[2])
{
    int64_t columns = pair[0].tensor.columns, unit = 8;
    for (int i = 0; i < 2; i++)
        if (pair[i].info.scale && pair[i].info.block_columns < columns && unit < columns)
            unit = pair[i].info.block_columns <= columns / unit ? unit * pair[i].info.block_columns
                                                                : columns;
    return least_of(columns, (PIECE_VALUES + unit - 1) / unit * unit);
}

static bool measure_pieces(fpjit_context *context, measured pair[2], error_sums *sums,
                           fpjit_error *error)
{
    int64_t rows = pair[0].tensor.rows, columns = pair[0].tensor.columns;
    int64_t width = pair[0].decoded.columns, most_rows = pair[0].decoded.rows;
    for (int64_t row = 0, height = 0; row < rows; row += height) {
        height = least_of(most_rows, rows - row);
        for (int i = 0; i < 2; i++)
            if (pair[i].info.block_rows > 1)
                height = least_of(height, pair[i].info.block_rows - row % pair[i].info.block_rows);
        for (int64_t column = 0; column < columns; column += width) {
            int64_t length = least_of(width, columns - column);
            if (!decode_piece(context, &pair[0], row, column, height, length, error) ||
                !decode_piece(context, &pair[1], row, column, height, length, error))
                return false;
            add_piece(pair[0].decoded.codes.data, pair[1].decoded.codes.data, height * length,
                      sums);
        }
    }
    return true;
}

bool measure_error(fpjit_context *context, const fpjit_tensor *original,
                   const fpjit_tensor *rounded, error_sums *sums, fpjit_error *error)
{
    if (original->rows == 0 || original->columns == 0)
        return true;
    measured pair[2] = {{.tensor = *original, .info.size = sizeof(fpjit_spec_info)},
                        {.tensor = *rounded, .info.size = sizeof(fpjit_spec_info)}};
    fpjit_spec *f64 = NULL;
    bool done = fpjit_spec_parse("f64", &f64, error) == FPJIT_OK;
    for (int i = 0; done && i < 2; i++)
        done = fpjit_spec_describe(pair[i].tensor.spec, &pair[i].info, error) == FPJIT_OK;
    int64_t width = piece_width(pair),
            height = least_of(original->rows, (PIECE_VALUES + width - 1) / width);
    for (int i = 0; done && i < 2; i++)
        done = fpjit_tensor_allocate(&pair[i].decoded, sizeof(fpjit_tensor), f64, height, width,
                                     error) == FPJIT_OK;
    done = done && measure_pieces(context, pair, sums, error);
    fpjit_tensor_free(&pair[0].decoded);
    fpjit_tensor_free(&pair[1].decoded);
    fpjit_spec_free(f64);
    return done;
}

void error_sums_add(error_sums *total, const error_sums *part)
{
    total->values += part->values;
    total->were_not_finite += part->were_not_finite;
    total->became_not_finite += part->became_not_finite;
    total->signal += part->signal;
    total->noise += part->noise;
    total->largest = fmax(total->largest, part->largest);
}

double error_rms(const error_sums *sums)
{
    uint64_t counted = sums->values - sums->were_not_finite - sums->became_not_finite;
    return counted ? sqrt(sums->noise / (double)counted) : NAN;
}

double error_sqnr(const error_sums *sums)
{
    if (isnan(error_rms(sums)))
        return NAN;
    return sums->noise == 0 ? INFINITY : 10 * log10(sums->signal / sums->noise);
}
