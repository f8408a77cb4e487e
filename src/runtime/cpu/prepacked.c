#include "runtime/cpu/prepacked.h"

#include "base/numbers.h"
#include "codegen/cpu/program.h"
#include "runtime/tensor.h"

#include <math.h>

enum { ROW_BYTES = 2 * PREPACKED_COLUMNS, WIDEST_STEP = 64 };

int64_t prepacked_view(extent shape, const format *f, view *strips)
{
    extent padded = {round_up(shape.rows, WIDEST_STEP) / PREPACKED_COLUMNS,
                     PREPACKED_COLUMNS * round_up(shape.columns, MOST_GROUP_CODES)};
    int64_t bytes = dense_view(padded, f->bits, strips);
    /* With no stride along its rows, nothing can take it for a plain plane. */
    *strips = (view){
        CACHE_LINE, {strips->strides.rows, 0}, f->bits, .strips = (uint8_t)prepacked_order(f)};
    return saturating_add(bytes, CACHE_LINE);
}

/* A view's strips lie along whichever axis has a stride. */
static int64_t strip_bytes(const view *strips)
{
    return (strips->strides.rows + strips->strides.columns) / 8;
}

const char *prepacked_words(const view *strips, int64_t line, int64_t k)
{
    return (const char *)strips->address + line / PREPACKED_COLUMNS * strip_bytes(strips) +
           k * strips->bits / 16 * ROW_BYTES + 2 * (line % PREPACKED_COLUMNS);
}

static char *first_word_of(const view *strips, int64_t line)
{
    int within = (int)(line % PREPACKED_COLUMNS);
    return (char *)prepacked_words(strips, line - within + prepacked_place(strips->strips, within),
                                   0);
}

bool prepacked_has_special(const view *strips)
{
    return *((const char *)strips->address - CACHE_LINE);
}

/* Only the narrow kernel for bytes asks. */
static bool holds_special(const format *f, const fpjit_plane *codes)
{
    bool seen[256] = {false}, found = false;
    for (size_t i = 0; i < codes->bytes && f->bits == 8; i++)
        seen[((const uint8_t *)codes->data)[i]] = true;
    for (uint64_t code = 0; code < COUNT_OF(seen); code++)
        found = found || (seen[code] && !isfinite(format_value(f, code)));
    return found;
}

fpjit_status prepacked_make(fpjit_tensor *lines, fpjit_error *error)
{
    const format codes = spec_part_format(&lines->spec->value, PART_CODES), *f = &codes;
    view strips;
    fpjit_plane made = {
        .bytes = (size_t)prepacked_view((extent){lines->rows, lines->columns}, f, &strips),
        .layout = FPJIT_LAYOUT_PREPACKED};
    TRY(fpjit_memory_allocate(lines->device, made.bytes, &made.data, error));
    *(char *)memset(made.data, 0, made.bytes) = (char)holds_special(f, &lines->codes);
    strips.address += (uintptr_t)made.data;

    int64_t bytes = divide_up(lines->columns * f->bits, 8);
    for (int64_t line = 0; line < lines->rows && bytes; line++) {
        const char *from = (const char *)lines->codes.data + line * bytes;
        char *to = first_word_of(&strips, line);
        for (int64_t word = 0; word < bytes / 2; word++)
            memcpy(to + word * ROW_BYTES, from + 2 * word, 2);
        if (bytes % 2)
            to[bytes / 2 * ROW_BYTES] = from[bytes - 1];
    }
    tensor_replace_codes(lines, made);
    return FPJIT_OK;
}

static uint32_t code_at(const view *strips, int64_t line, int64_t k)
{
    const char *word = first_word_of(strips, line) + k * strips->bits / 16 * ROW_BYTES;
    int skipped = (int)(k * strips->bits % 16);
    uint16_t low = 0, high = 0;
    memcpy(&low, word, 2);
    if (skipped + strips->bits > 16)
        memcpy(&high, word + ROW_BYTES, 2);
    return (low | (uint32_t)high << 16) >> skipped & (uint32_t)low_bits(strips->bits);
}

void prepacked_gather(const view *from, window piece, tile_buffer to)
{
    bool across = from->strides.columns != 0;
    for (int64_t row = 0; row < piece.size.rows; row++) {
        uint8_t *line = memset(to.data + row * to.pitch, 0, (size_t)to.pitch);
        if (!across && to.bits == from->bits && piece.first.columns * from->bits % 16 == 0) {
            const char *words = first_word_of(from, piece.first.rows + row) +
                                piece.first.columns * from->bits / 16 * ROW_BYTES;
            for (int64_t i = 0; i < divide_up(piece.size.columns * to.bits, 16); i++)
                memcpy(line + 2 * i, words + i * ROW_BYTES, 2);
            continue;
        }
        /* As a grid, it is read into whole bytes, from any place and either way. */
        for (int64_t i = 0; i < piece.size.columns; i++) {
            extent at =
                extent_flipped((extent){piece.first.rows + row, piece.first.columns + i}, across);
            uint32_t code = code_at(from, at.rows, at.columns);
            memcpy(line + i * to.bits / 8, &code, (size_t)to.bits / 8);
        }
    }
}
