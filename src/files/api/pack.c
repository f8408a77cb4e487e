/* No kernel does this copy: a cast would give every NaN one code, and some types have no spec. */
#include "files/api/pack.h"

#include <inttypes.h>
#include <string.h>

/* Entry (i, j) starts at bit origin + i * down + j * along of `data`. */
typedef struct bit_matrix {
    uint8_t *data;
    int64_t origin, down, along;
} bit_matrix;

static int container_bits(int bits)
{
    return bits <= 8 ? 8 : bits <= 16 ? 16 : bits <= 32 ? 32 : 64;
}

/* Widens the span of bits that is touched by `count` steps of `stride` bytes. */
static bool add_reach(int64_t count, int64_t stride, int64_t *step, int64_t *first, int64_t *end)
{
    int64_t reach = 0;
    *step = 0;
    if (count == 1)
        return true;
    if (__builtin_mul_overflow(stride, 8, step) || __builtin_mul_overflow(*step, count - 1, &reach))
        return false;
    int64_t *side = reach < 0 ? first : end;
    return !__builtin_add_overflow(*side, reach, side);
}

static bool bind(const fpjit_plane *plane, part_grid grid, bit_matrix *m, fpjit_error *error)
{
    bool is_strided = plane->layout == FPJIT_LAYOUT_STRIDED;
    bool is_dense = plane->layout == FPJIT_LAYOUT_DENSE;
    if (!is_strided && ((!is_dense && plane->layout != FPJIT_LAYOUT_ROWS) || plane->column_stride ||
                        (is_dense && plane->row_stride)))
        return REFUSE(error, "their layout is unknown, or does not go with their strides");
    if (!plane->data)
        return REFUSE_AS(error, FPJIT_ERROR_BUFFER, "their data is NULL");

    *m = (bit_matrix){.data = plane->data, .along = grid.bits};
    int64_t row_bits = grid.columns * grid.bits;
    int64_t first = 0, end = is_strided ? container_bits(grid.bits) : row_bits;
    int64_t row_stride = is_dense ? (row_bits + 7) / 8 : plane->row_stride;
    if (!add_reach(grid.rows, row_stride, &m->down, &first, &end) ||
        (is_strided && !add_reach(grid.columns, plane->column_stride, &m->along, &first, &end)) ||
        plane->offset > plane->bytes || (uint64_t)-(first / 8) > plane->offset ||
        ((uint64_t)end + 7) / 8 > plane->bytes - plane->offset)
        return REFUSE_AS(error, FPJIT_ERROR_BUFFER,
                         "%" PRId64 "x%" PRId64 " of them reach outside their buffer of %zu bytes",
                         grid.rows, grid.columns, plane->bytes);
    m->origin = 8 * (int64_t)plane->offset;
    return true;
}

/* Entries that do not start on a byte have at most 32 bits, so each fits one word. */
static void copy_entry(const uint8_t *from, int64_t from_bit, uint8_t *to, int64_t to_bit, int bits)
{
    uint64_t entry = 0;
    for (int64_t i = (from_bit + bits - 1) / 8; i >= from_bit / 8; i--)
        entry = entry << 8 | from[i];
    entry = (entry >> from_bit % 8 & UINT64_MAX >> (64 - bits)) << to_bit % 8;
    for (int64_t i = to_bit / 8; entry; i++, entry >>= 8)
        to[i] |= (uint8_t)entry;
}

static void copy_matrix(const bit_matrix *from, const bit_matrix *to, part_grid grid)
{
    /* Whole bytes of a row go at once, and never its padding, which need not be zero. */
    int64_t whole = from->along == grid.bits && to->down % 8 == 0 ? grid.columns / 8 * 8 : 0;
    for (int64_t row = 0; row < grid.rows; row++) {
        int64_t source = from->origin + row * from->down, target = row * to->down;
        int64_t column = source % 8 == 0 ? whole : 0;
        memcpy(to->data + target / 8, from->data + source / 8, (size_t)(column * grid.bits / 8));
        for (; column < grid.columns; column++)
            copy_entry(from->data, source + column * from->along, to->data,
                       target + column * grid.bits, grid.bits);
    }
}

bool tensor_pack(const fpjit_tensor *source, const named_tensor *result, fpjit_error *error)
{
    for (part p = 0; p < PART_COUNT; p++) {
        part_grid grid = part_grid_of(result, p);
        if (part_plane(&result->view, p)->bytes == 0)
            continue;
        part_grid stored = grid;
        if (source->transposed)
            stored = (part_grid){grid.columns, grid.rows, grid.bits};
        bit_matrix from = {0};
        if (!bind(part_plane(source, p), stored, &from, error))
            return REFUSE_IN(error, "the %s", plane_info(source->spec, p).name);
        if (source->transposed)
            from = (bit_matrix){from.data, from.origin, from.along, from.down};

        /* Safetensors' own narrow types are one stream, with no padding after a row. */
        int64_t row_bits = grid.columns * grid.bits;
        bit_matrix to = {part_plane(&result->view, p)->data, 0,
                         result->is_quantized ? (row_bits + 7) / 8 * 8 : row_bits, grid.bits};
        copy_matrix(&from, &to, grid);
    }
    return true;
}
