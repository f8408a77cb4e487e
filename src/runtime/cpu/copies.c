#include "runtime/cpu/copies.h"

#include "base/numbers.h"
#include "runtime/cpu/prepacked.h"

#include <assert.h>

static uint8_t *entry_at(const view *v, window piece, int64_t row)
{
    return (uint8_t *)view_address(v, (extent){piece.first.rows + row, piece.first.columns});
}

static inline void copy_each(uint8_t *to, int64_t to_stride, const uint8_t *from,
                             int64_t from_stride, int64_t count, size_t bytes)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_stride, from + i * from_stride, bytes);
}

static void copy_strided(uint8_t *to, int64_t to_stride, const uint8_t *from, int64_t from_stride,
                         int64_t count, int bits)
{
    /* A constant size makes each copy one move, and a constant stride a vector of them. */
    if (bits == 32 && from_stride == 0 && to_stride == 4)
        copy_each(to, 4, memcpy(&(uint32_t){0}, from, 4), 0, count, 4);
    else if (bits == 8)
        copy_each(to, to_stride, from, from_stride, count, 1);
    else if (bits == 16)
        copy_each(to, to_stride, from, from_stride, count, 2);
    else if (bits == 32)
        copy_each(to, to_stride, from, from_stride, count, 4);
    else
        copy_each(to, to_stride, from, from_stride, count, (size_t)bits / 8);
}

/* For a packed grid, whose pieces start at any bit. */
static void unpack_row(const view *from, extent first, int64_t count, uint8_t *to, int to_bits)
{
    for (int64_t i = 0; i < count; i++) {
        int64_t bit = first.rows * from->strides.rows + (first.columns + i) * from->strides.columns;
        int skipped = (int)(bit & 7);
        uint64_t code = 0;
        memcpy(&code, (const uint8_t *)from->address + (bit >> 3),
               (size_t)(skipped + from->bits + 7) / 8);
        code = (code >> skipped) & low_bits(from->bits);
        memcpy(to + i * to_bits / 8, &code, (size_t)to_bits / 8);
    }
}

/* For a packed piece that starts inside a byte. */
static void shift_row(const uint8_t *from, int skipped, int64_t bits, uint8_t *to)
{
    for (int64_t i = 0; 8 * i < bits; i++)
        to[i] = (uint8_t)(from[i] >> skipped |
                          (8 * i + 8 < skipped + bits ? from[i + 1] << (8 - skipped) : 0));
}

void view_gather(const view *from, window piece, tile_buffer to)
{
    if (from->strips) {
        prepacked_gather(from, piece, to);
        return;
    }
    int64_t count = piece.size.columns, bytes = divide_up(count * to.bits, 8);
    int skipped = (int)(piece.first.columns * from->strides.columns & 7);
    for (int64_t row = 0; row < piece.size.rows; row++) {
        uint8_t *line = to.data + row * to.pitch;
        if (from->bits != to.bits)
            unpack_row(from, (extent){piece.first.rows + row, piece.first.columns}, count, line,
                       to.bits);
        else if (skipped)
            shift_row(entry_at(from, piece, row), skipped, count * to.bits, line);
        else if (from->strides.columns == to.bits)
            memcpy(line, entry_at(from, piece, row), (size_t)bytes);
        else
            copy_strided(line, to.bits / 8, entry_at(from, piece, row), from->strides.columns / 8,
                         count, to.bits);
        memset(line + bytes, 0, (size_t)(to.pitch - bytes));
    }
}

void view_gather_tables(const view *from, window blocks, extent entries, tile_buffer to)
{
    window piece = {extent_product(blocks.first, entries), extent_product(blocks.size, entries)};
    if (entries.rows == 1) {
        view_gather(from, piece, to);
        return;
    }
    view turned = view_flipped(*from, true);
    int64_t table_bytes = entries.rows * to.bits / 8;
    for (int64_t row = 0; row < blocks.size.rows; row++)
        for (int64_t i = 0; i < blocks.size.columns; i++)
            view_gather(
                &turned,
                (window){{piece.first.columns + i, piece.first.rows + row * entries.rows},
                         {1, entries.rows}},
                (tile_buffer){to.data + row * to.pitch + i * table_bytes, table_bytes, to.bits});
}

void view_scatter(const view *to, window piece, tile_buffer from)
{
    assert(to->bits == from.bits);
    int64_t count = piece.size.columns, bytes = divide_up(count * from.bits, 8);
    int last_bits = (int)(count * from.bits % 8);
    for (int64_t row = 0; row < piece.size.rows; row++) {
        uint8_t *line = from.data + row * from.pitch;
        if (last_bits)
            line[bytes - 1] &= (uint8_t)low_bits(last_bits);
        if (to->strides.columns == from.bits)
            memcpy(entry_at(to, piece, row), line, (size_t)bytes);
        else
            copy_strided(entry_at(to, piece, row), to->strides.columns / 8, line, from.bits / 8,
                         count, from.bits);
    }
}

#define RAISE_ATOMICALLY(type, place, source)                                                   \
    do {                                                                                        \
        type key = 0, known = __atomic_load_n((type *)(place), __ATOMIC_RELAXED);               \
        memcpy(&key, source, sizeof key);                                                       \
        while (key > known && !__atomic_compare_exchange_n((type *)(place), &known, key, true,  \
                                                           __ATOMIC_RELAXED, __ATOMIC_RELAXED)) \
            continue;                                                                           \
    } while (0)

static void add_atomically(void *place, const uint8_t *source)
{
    double term = 0;
    memcpy(&term, source, sizeof term);
    uint64_t known = __atomic_load_n((uint64_t *)place, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n((uint64_t *)place, &known,
                                        bits_of_double(double_of_bits(known) + term), true,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

void view_merge(const view *to, window piece, tile_buffer from, bool sums)
{
    for (int64_t row = 0; row < piece.size.rows; row++) {
        for (int64_t i = 0; i < piece.size.columns; i++) {
            void *place = entry_at(to, piece, row) + i * to->strides.columns / 8;
            const uint8_t *source = from.data + row * from.pitch + i * from.bits / 8;
            if (sums)
                add_atomically(place, source);
            else if (from.bits == 64)
                RAISE_ATOMICALLY(uint64_t, place, source);
            else
                RAISE_ATOMICALLY(uint32_t, place, source);
        }
    }
}
