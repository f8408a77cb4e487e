#include "runtime/cpu/prepacked.h"

#include "base/numbers.h"
#include "codegen/cpu/program.h"
#include "runtime/tensor.h"

#include <math.h>

enum { GROUP_QUADS = MOST_GROUP_CODES / 4 };

int64_t prepacked_view(const spec *type, part which, extent lines, view *strips)
{
    strip_order order = prepacked_order(type, which, false);
    if (!order)
        return -1;
    int bits = spec_part_bits(type, which);
    int64_t word_bits = 8 * (int64_t)order_word_bytes(order),
            entries = divide_up(round_up(lines.columns, MOST_GROUP_CODES),
                                spec_part_block(type, which).columns);
    /* Where entries may straddle words, the kernel reads the word after the last. */
    bool needs_spare = order == WORDS_OF_32 && word_bits % bits != 0;
    int64_t words = divide_up(saturating_multiply(entries, bits), word_bits) + needs_spare;
    int64_t bytes =
        dense_view((extent){round_up(lines.rows, FPJIT_PREPACKED_LINES) / PREPACKED_COLUMNS,
                            saturating_multiply(PREPACKED_COLUMNS, words)},
                   (int)word_bits, strips);
    /* With no stride along its rows, nothing can take it for a plain plane. */
    *strips = (view){CACHE_LINE,
                     {strips->strides.rows, 0},
                     bits,
                     .strips = (uint8_t)order,
                     .odd_strips = bytes / 2};
    return saturating_add(bytes, CACHE_LINE);
}

static uint8_t *word_of(const view *strips, int64_t line, int64_t word)
{
    line += strips->first_line;
    int64_t strip = line / PREPACKED_COLUMNS;
    return (uint8_t *)strips->address + strip / 2 * prepacked_strip_bytes(strips) +
           strip % 2 * strips->odd_strips +
           (word * PREPACKED_COLUMNS + line % PREPACKED_COLUMNS) * order_word_bytes(strips->strips);
}

/* ---- Groups of 32 entries, which fill `bits` words of 32 bits in any order ---- */

typedef struct group {
    uint32_t words[32 + 2]; /* With room to read and write 64 bits at any entry. */
} group;

static uint64_t bits_at(const group *g, int first, int count)
{
    uint64_t window_bits = 0;
    memcpy(&window_bits, (const uint8_t *)g->words + first / 8, sizeof window_bits);
    return window_bits >> first % 8 & low_bits(count);
}

static uint32_t in_each_byte(int bits)
{
    return (uint32_t)low_bits(bits) * 0x1010101;
}

static void to_byte_lanes(group *g, int bits)
{
    uint32_t lanes[8 + 1] = {0};
    for (int quad = 0; quad < GROUP_QUADS; quad++) {
        uint32_t four = (uint32_t)bits_at(g, 4 * quad * bits, 4 * bits);
        four = (four & (uint32_t)low_bits(2 * bits)) | four >> 2 * bits << 16;
        four = ((four & 0xff00ff) & in_each_byte(bits)) |
               (four >> bits << 8 & 0xff00ff00 & in_each_byte(bits));
        int word = quad * bits / 8, shift = quad * bits % 8;
        lanes[word] |= (four & in_each_byte(8 - shift)) << shift;
        lanes[word + 1] |= four >> (8 - shift) & in_each_byte(shift);
    }
    memcpy(g->words, lanes, sizeof lanes);
}

static void from_byte_lanes(group *g, int bits)
{
    uint32_t stream[8 + 1] = {0};
    for (int quad = 0; quad < GROUP_QUADS; quad++) {
        int word = quad * bits / 8, shift = quad * bits % 8;
        uint32_t four = (g->words[word] >> shift & in_each_byte(8 - shift)) |
                        (g->words[word + 1] & in_each_byte(shift)) << (8 - shift);
        four &= in_each_byte(bits);
        four = (four & 0xff00ff) | (four & 0xff00ff00) >> (8 - bits);
        uint64_t placed = (uint64_t)((four & 0xffff) | four >> 16 << 2 * bits)
                          << 4 * quad * bits % 32;
        stream[4 * quad * bits / 32] |= (uint32_t)placed;
        stream[4 * quad * bits / 32 + 1] |= (uint32_t)(placed >> 32);
    }
    memcpy(g->words, stream, sizeof stream);
}

/* A constant size makes each copy one move. */
static inline void copy_word(void *to, const void *from, int bytes)
{
    if (bytes == 4)
        memcpy(to, from, 4);
    else if (bytes == 2)
        memcpy(to, from, 2);
    else
        memcpy(to, from, 1);
}

static inline void move_group_of(const view *strips, int64_t line, int64_t number, group *g,
                                 bool writes, int bits)
{
    int size = order_word_bytes(strips->strips), count = 4 * bits / size;
    int64_t first = number * count, pitch = (int64_t)PREPACKED_COLUMNS * size;
    uint8_t *words = word_of(strips, line, first), *own = (uint8_t *)g->words;
    count = (int)min64(count, divide_down(prepacked_strip_bytes(strips), pitch) - first);
    if (writes && strips->strips == BYTE_LANES && bits < 8)
        to_byte_lanes(g, bits);
    for (int i = 0; i < count; i++, words += pitch, own += size)
        copy_word(writes ? words : own, writes ? own : words, size);
    if (!writes && strips->strips == BYTE_LANES && bits < 8)
        from_byte_lanes(g, bits);
}

/* Between a line of the strips and a plain stream of bits. The commonest width gets its own code.
 */
static void move_group(const view *strips, int64_t line, int64_t number, group *g, bool writes)
{
    if (strips->bits == 4)
        move_group_of(strips, line, number, g, writes, 4);
    else
        move_group_of(strips, line, number, g, writes, strips->bits);
}

/* ---- Making ---- */

/* Only the narrow kernel for bytes asks. */
static bool holds_special(const format *f, const bound_plane *codes)
{
    bool is_special[256] = {false}, has_any = false, found = false;
    for (uint64_t code = 0; code < COUNT_OF(is_special) && f->bits == 8; code++)
        has_any |= is_special[code] = !isfinite(format_value(f, code));
    for (int64_t row = 0; row < codes->shape.rows && has_any && !found; row++)
        for (int64_t i = 0; i < codes->shape.columns; i++)
            found |= is_special[((const uint8_t *)view_address(&codes->view, (extent){row}))[i]];
    return found;
}

/* Nibbles 0 to 3 go to the low halves of the four bytes, and the rest to the high halves. */
static inline uint32_t nibbles_to_byte_lanes(uint32_t word)
{
    uint32_t moved = (word ^ word >> 8) & 0x0000ff00;
    word ^= moved | moved << 8;
    moved = (word ^ word >> 4) & 0x00f000f0;
    return word ^ (moved | moved << 4);
}

static inline void scatter_words(uint8_t *to, const uint8_t *from, int64_t bytes, int size,
                                 bool has_nibbles)
{
    for (const uint8_t *end = from + bytes; from < end;
         from += size, to += (int64_t)PREPACKED_COLUMNS * size) {
        uint32_t word = 0;
        memcpy(&word, from, (size_t)size);
        word = has_nibbles ? nibbles_to_byte_lanes(word) : word;
        memcpy(to, &word, (size_t)size);
    }
}

/* Whole groups, where each word stands by itself. Returns how many bytes that was. */
static int64_t fill_words(const view *strips, int64_t line, const uint8_t *from, int64_t bytes)
{
    uint8_t *to = word_of(strips, line, 0);
    bool has_lanes = strips->strips == BYTE_LANES && strips->bits < 8;
    if (has_lanes && strips->bits != 4)
        return 0;
    if (has_lanes)
        scatter_words(to, from, bytes, 4, true);
    else if (strips->strips == WORDS_OF_8)
        scatter_words(to, from, bytes, 1, false);
    else if (strips->strips == WORDS_OF_16)
        scatter_words(to, from, bytes, 2, false);
    else
        scatter_words(to, from, bytes, 4, false);
    return bytes;
}

static void fill_strips(const view *strips, const bound_plane *rows)
{
    int64_t bits = rows->shape.columns * strips->bits, group_bytes = 4 * (int64_t)strips->bits;
    for (int64_t line = 0; line < rows->shape.rows; line++) {
        const uint8_t *from = (const uint8_t *)view_address(&rows->view, (extent){line});
        int64_t done = fill_words(strips, line, from, round_down(bits / 8, group_bytes));
        for (; 8 * done < bits; done += group_bytes) {
            int64_t left = min64(bits - 8 * done, 8 * group_bytes);
            group g = {0};
            memcpy(g.words, from + done, (size_t)divide_up(left, 8));
            g.words[left / 32] &= (uint32_t)low_bits((int)(left % 32));
            move_group(strips, line, done / group_bytes, &g, true);
        }
    }
}

static void fill_plane(const spec *type, part which, const bound_plane *rows, fpjit_tensor *made)
{
    const fpjit_plane *plane = tensor_plane(made, which);
    view own;
    if (plane->layout != FPJIT_LAYOUT_PREPACKED) {
        dense_view(rows->shape, rows->view.bits, &own);
        view_gather(&rows->view, (window){.size = rows->shape},
                    (tile_buffer){plane->data, own.strides.rows / 8, own.bits});
        return;
    }
    format f = spec_part_format(type, which);
    *(char *)plane->data = (char)holds_special(&f, rows);
    prepacked_view(type, which, tensor_shape(made), &own);
    own.address += (uintptr_t)plane->data;
    fill_strips(&own, rows);
}

fpjit_status prepacked_make(fpjit_tensor *lines, fpjit_tensor *made, fpjit_error *error)
{
    const spec *type = &made->spec->value;
    bound_plane planes[PARTS];
    bound_tensor bound = {planes};
    fpjit_status status = tensor_bind(lines, &(storage){.type = *type}, false, &bound, error);
    if (status != FPJIT_OK) {
        error_prefix(error, "b");
        return status;
    }
    for (part which = PART_CODES; (int)which < bound.count && !extent_is_empty(tensor_shape(made));
         which++) {
        int64_t bytes = prepacked_view(type, which, tensor_shape(made), &(view){0});
        if (bytes >= 0)
            *tensor_plane(made, which) =
                (fpjit_plane){.bytes = (size_t)bytes, .layout = FPJIT_LAYOUT_PREPACKED};
    }
    TRY(tensor_allocate_planes(made, error));
    for (part which = PART_CODES; (int)which < bound.count; which++)
        if (!plane_is_empty(&planes[which]))
            fill_plane(type, which, &planes[which], made);
    return FPJIT_OK;
}

/* ---- Reading ---- */

/* Entries of one line, `step` bits apart in `to`, which is clear. */
static void gather_line(const view *from, int64_t line, int64_t first, int64_t count, uint8_t *to,
                        int64_t step)
{
    group g = {0};
    int bits = from->bits;
    for (int64_t done = 0, taken = 0; done < count; done += taken) {
        int skipped = (int)((first + done) % MOST_GROUP_CODES);
        taken = min64(MOST_GROUP_CODES - skipped, count - done);
        move_group(from, line, (first + done) / MOST_GROUP_CODES, &g, false);
        if (step == bits && first % 8 == 0) {
            memcpy(to + done * bits / 8, (const char *)g.words + skipped * bits / 8,
                   (size_t)divide_up(taken * bits, 8));
            continue;
        }
        for (int i = 0; i < taken; i++) {
            int64_t place = (done + i) * step;
            uint64_t entry = bits_at(&g, (skipped + i) * bits, bits) << place % 8;
            for (uint8_t *at = to + place / 8; entry; entry >>= 8)
                *at++ |= (uint8_t)entry;
        }
    }
}

void prepacked_gather(const view *from, window piece, tile_buffer to)
{
    memset(to.data, 0, (size_t)(piece.size.rows * to.pitch));
    if (from->strides.columns == 0) {
        for (int64_t row = 0; row < piece.size.rows; row++)
            gather_line(from, piece.first.rows + row, piece.first.columns, piece.size.columns,
                        to.data + row * to.pitch, to.bits);
    } else if (to.bits == from->bits && to.bits == 8 * order_word_bytes(from->strips)) {
        for (int64_t row = 0; row < piece.size.rows; row++) {
            for (int64_t i = 0, count = 0; i < piece.size.columns; i += count) {
                int64_t line = piece.first.columns + i;
                count = min64(PREPACKED_COLUMNS - (line + from->first_line) % PREPACKED_COLUMNS,
                              piece.size.columns - i);
                memcpy(to.data + row * to.pitch + i * to.bits / 8,
                       word_of(from, line, piece.first.rows + row), (size_t)(count * to.bits / 8));
            }
        }
    } else {
        /* Across its lines, a plane is read into whole bytes. */
        for (int64_t i = 0; i < piece.size.columns; i++)
            gather_line(from, piece.first.columns + i, piece.first.rows, piece.size.rows,
                        to.data + i * to.bits / 8, 8 * to.pitch);
    }
}
