/* The rows of entries that the words of a strip decode to. */
#include "codegen/cpu/emit.h"

#include "base/numbers.h"

#include <stddef.h>

#define ARGUMENT(w, type, field) argument_at(w, type, offsetof(tile_arguments, field))

strip_reader strip_reader_open(writer *w, const cpu_target *target, const gemm_work *gemm,
                               int columns)
{
    strip_reader r = {.w = w,
                      .target = target,
                      .gemm = gemm,
                      .columns = columns,
                      .ahead = variable(w, LLVM_POINTER),
                      .ahead_offset = variable(w, LLVM_I64),
                      .ahead_bytes = ARGUMENT(w, LLVM_I64, ahead_bytes),
                      .ahead_pitch = ARGUMENT(w, LLVM_I64, ahead_pitch),
                      .strip_bytes = ARGUMENT(w, LLVM_I64, strip_bytes),
                      .first_k = ARGUMENT(w, LLVM_I64, first_k)};
    store(w, ARGUMENT(w, LLVM_POINTER, ahead), r.ahead);
    store(w, ARGUMENT(w, LLVM_I64, ahead_offset), r.ahead_offset);
    for (size_t i = 0; i < (size_t)gemm->strips->grid_count; i++)
        r.grids[i] =
            argument_at(w, LLVM_POINTER, offsetof(tile_arguments, grids) + i * sizeof(uintptr_t));
    return r;
}

/* As many bytes of a later strip as these codes have, in the order of memory. */
static void prefetch_codes(const strip_reader *r)
{
    writer *w = r->w;
    int64_t bytes = (int64_t)r->columns * r->codes * r->gemm->strips->code_bits / 8;
    operand row = load(w, LLVM_POINTER, r->ahead), offset = load(w, LLVM_I64, r->ahead_offset);
    for (int64_t line = 0; line < bytes; line += CACHE_LINE)
        prefetch(w, advance_by(w, advance(w, row, offset), line));
    offset = binary_with(w, "add", offset, bytes);
    int ends_row = branch_begin(w, compare(w, "sge", offset, r->ahead_bytes));
    store(w, binary(w, "sub", offset, r->ahead_bytes), r->ahead_offset);
    store(w, advance(w, row, r->ahead_pitch), r->ahead);
    branch_else(w, ends_row);
    store(w, offset, r->ahead_offset);
    branch_end(w, ends_row);
}

void strip_seek(strip_reader *r, operand entry, int codes, const lane_program *body)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    r->codes = codes;
    r->body = body;
    prefetch_codes(r);
    operand k = binary_with(w, "mul", entry, r->gemm->entry_codes);
    r->k = binary(w, "add", r->first_k, k);
    r->first_word =
        advance(w, named(w, LLVM_POINTER, "%b"),
                binary_with(w, "mul", k,
                            (strips->prepacked ? PREPACKED_COLUMNS : cpu_target_step(r->target)) *
                                strips->code_bits / 8));
    memset(r->entries, 0, sizeof r->entries);
    memset(r->words, 0, sizeof r->words);
    memset(r->values, 0, sizeof r->values);
}

/* Sixteen columns of a row of prepacked words, as they lie. */
static operand load_prepacked(const strip_reader *r, int row, int first)
{
    writer *w = r->w;
    operand strip =
        first < PREPACKED_COLUMNS ? r->first_word : advance(w, r->first_word, r->strip_bytes);
    return load(
        w, integers(16, 16),
        advance_by(w, strip, 2 * ((int64_t)row * PREPACKED_COLUMNS + first % PREPACKED_COLUMNS)));
}

/* Shuffles them to what the transposition would have left. The usual orders need none, or one. */
static operand prepacked_word(const strip_reader *r, int index)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    operand parts[2 * MOST_VECTORS] = {0};
    int picks[MOST_LANES * MOST_VECTORS] = {0};
    if (strips->word_bits == 16) {
        for (int i = 0; i < r->columns; i++)
            picks[i] = prepacked_place(strips->prepacked, strip_column_at(r->target, strips, i));
        for (int first = 0; first < r->columns; first += 16)
            parts[first / 16] = load_prepacked(r, index, first);
        operand row = concatenate(w, parts, r->columns / 16);
        return shuffle(w, row, row, picks, r->columns);
    }
    for (int first = 0; first < r->columns; first += 8) {
        for (int i = 0; i < 16; i++)
            picks[i] = i % 2 * 16 + prepacked_place(strips->prepacked, first % 16 + i / 2);
        parts[first / 8] =
            regroup(w,
                    shuffle(w, load_prepacked(r, 2 * index, first & -16),
                            load_prepacked(r, 2 * index + 1, first & -16), picks, 16),
                    32);
    }
    return concatenate(w, parts, r->columns / 8);
}

static operand word_at(strip_reader *r, int index)
{
    int bits = r->gemm->strips->word_bits;
    int64_t offset = (int64_t)index * cpu_target_step(r->target) * bits / 8;
    if (!r->words[index].name)
        r->words[index] =
            r->gemm->strips->prepacked
                ? prepacked_word(r, index)
                : load(r->w, integers(r->columns, bits), advance_by(r->w, r->first_word, offset));
    return r->words[index];
}

/* So many codes from this one on, in the low bits of each lane. */
static operand codes_at(strip_reader *r, int code, int count)
{
    writer *w = r->w;
    int word_bits = r->gemm->strips->word_bits, bits = count * r->gemm->strips->code_bits;
    int first = code * r->gemm->strips->code_bits, shift = first % word_bits;
    operand field = binary_with(w, "lshr", word_at(r, first / word_bits), shift);
    if (shift + bits > word_bits)
        field = binary(w, "or", field,
                       binary_with(w, "shl", word_at(r, first / word_bits + 1), word_bits - shift));
    return binary_with(w, "and", field, (int64_t)low_bits(bits));
}

/* The low or the high nibble of each byte. */
static operand nibbles_at(strip_reader *r, int word, bool high)
{
    return binary_with(r->w, "and", binary_with(r->w, "lshr", word_at(r, word), high ? 4 : 0),
                       0x0f0f0f0f);
}

static operand grid_row(const strip_reader *r, int index, operand k)
{
    const grid_panel *g = &r->gemm->strips->grids[index];
    int64_t entries = g->entries ? g->entries : r->gemm->blocking.panel_columns;
    operand row = advance(r->w, r->grids[index],
                          binary_with(r->w, "mul", block_index(r->w, k, g->run), 4 * entries));
    return g->entries ? row : load(r->w, integers(r->columns, 32), row);
}

operand strip_read_scales(const strip_reader *r, operand entry)
{
    return grid_row(r, r->gemm->strips->grid_count - 1, binary(r->w, "add", r->first_k, entry));
}

static operand load_grid(strip_reader *r, int index, int code)
{
    int64_t run = r->gemm->strips->grids[index].run;
    bool starts_no_run =
        run == FPJIT_WHOLE || run % r->codes == 0 || (r->codes % run == 0 && code % run != 0);
    if (!r->entries[index].name || !starts_no_run)
        r->entries[index] = grid_row(r, index, binary_with(r->w, "add", r->k, code));
    return r->entries[index];
}

/* One byte of each index's entry, in the table that its column has at this code. */
static operand look_up(strip_reader *r, operand indexes, int byte, int code)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    operand found = look_up_bytes(w, r->target, strips->tables[0], byte, indexes);
    int picks[MOST_LANES * MOST_VECTORS] = {0};
    for (int i = 0; i < r->columns; i++)
        picks[i] = strip_column_at(r->target, strips, i);
    for (int i = 1; i < strips->table_count; i++) {
        operand selectors = load_grid(r, 0, code - code % SELECTOR_RUN);
        operand is_chosen = compare(
            w, "eq", selectors,
            constant(w, selectors.type, bits_of_float((float)(strips->least_selector + i))));
        operand mask = convert(w, "sext", is_chosen, integers(r->columns, strips->word_bits));
        mask = regroup(w, shuffle(w, mask, mask, picks, r->columns), 8);
        found = choose(w, compare(w, "slt", mask, constant(w, mask.type, 0)),
                       look_up_bytes(w, r->target, strips->tables[i], byte, indexes), found);
    }
    return found;
}

/* Two bytes of the table's entry for each of two codes: the first's in the low half of a lane. */
static operand look_up_halves(strip_reader *r, operand indexes, int byte, int code)
{
    writer *w = r->w;
    operand low = look_up(r, indexes, byte, code), high = look_up(r, indexes, byte + 1, code);
    operand parts[MOST_VECTORS] = {0};
    int bytes = 4 * r->target->lanes;
    for (int v = 0; v < r->columns / r->target->lanes; v++)
        parts[v] = regroup(w,
                           interleave(w, slice(w, low, v / 2 * bytes, bytes),
                                      slice(w, high, v / 2 * bytes, bytes), v % 2),
                           32);
    return concatenate(w, parts, r->columns / r->target->lanes);
}

/* Decodes this code and a later one, which share a lookup. */
static void decode_two(strip_reader *r, int code)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    bool in_nibbles = strips->code_bits == 4, has_low_halves = false;
    operand indexes = in_nibbles ? nibbles_at(r, code / 4, code % 2)
                                 : binary(w, "or", codes_at(r, code, 1),
                                          binary_with(w, "shl", codes_at(r, code + 1, 1), 8));
    operand high = look_up_halves(r, indexes, 2, code);
    operand first = binary_with(w, "shl", high, 16),
            second = binary_with(w, "and", high, 0xffff0000);
    for (int table = 0; table < strips->table_count; table++)
        for (size_t i = 0; i < COUNT_OF(strips->tables[0]); i++)
            has_low_halves = has_low_halves || strips->tables[table][i] & 0xffff;
    if (has_low_halves) {
        operand low = look_up_halves(r, indexes, 0, code);
        first = binary(w, "or", first, binary_with(w, "and", low, 0xffff));
        second = binary(w, "or", second, binary_with(w, "lshr", low, 16));
    }
    r->values[code] = first;
    r->values[code + 1 + in_nibbles] = second;
}

static operand decode_by_lanes(strip_reader *r, int code)
{
    const strip_work *strips = r->gemm->strips;
    if (strips->decoding == DECODE_HALVES && !r->values[code].name)
        decode_two(r, code);
    operand inputs[1 + MOST_STRIP_GRIDS] = {
        strips->decoding == DECODE_HALVES ? r->values[code] : codes_at(r, code, 1)};
    for (int i = strips->table_count > 1; i < strips->grid_count; i++)
        inputs[1 + i] = load_grid(r, i, code);
    step_emitter e = {.w = r->w,
                      .lanes = r->target->lanes,
                      .vectors = r->columns / r->target->lanes,
                      .target = r->target,
                      .gemm = r->gemm};
    return emit_function_of(&e, r->body, inputs);
}

static operand decode_quad(strip_reader *r, int entry)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    int bits = strips->code_bits;
    if (!strips->table_count)
        return regroup(
            w, binary_with(w, "add", regroup(w, word_at(r, entry), 8), r->gemm->numerics.offset),
            32);
    operand bytes =
        strips->parts_nibbles ? nibbles_at(r, entry / 2, entry % 2) : codes_at(r, 4 * entry, 4);
    for (int half = 2; half > 0 && !strips->parts_nibbles; half--) {
        bytes = binary(w, "or", bytes, binary_with(w, "shl", bytes, (int64_t)half * (8 - bits)));
        bytes = binary_with(w, "and", bytes,
                            (int64_t)low_bits(half * bits) * (half == 2 ? 0x10001 : 0x1010101));
    }
    return regroup(w, look_up(r, bytes, 0, 4 * entry), 32);
}

operand strip_read(strip_reader *r, int entry)
{
    if (r->gemm->strips->decoding == DECODE_QUADS)
        return decode_quad(r, entry);
    int codes = r->gemm->entry_codes;
    operand joined = decode_by_lanes(r, entry * codes);
    for (int i = 1; i < codes; i++)
        joined = binary(r->w, "or", joined,
                        binary_with(r->w, "shl", decode_by_lanes(r, entry * codes + i),
                                    32 / codes * (int64_t)i));
    return joined;
}

/* Two vectors of a strip's columns, over the one segment that the arguments have. */
void emit_decoding_function(writer *w, const cpu_target *target, const gemm_work *gemm)
{
    function_begin(w, gemm->strips->decoding_function, TILE_PARAMETERS);
    int columns = 2 * target->lanes, codes = (int)max64(gemm->strips->group, 8),
        entries = codes / gemm->entry_codes;
    int64_t width = gemm->blocking.tile_columns,
            panel_bytes = 4 * width * gemm->blocking.slice / gemm->entry_codes;
    strip_reader r = strip_reader_open(w, target, gemm, columns);
    operand length = resize(w, load(w, integers(0, 32), ARGUMENT(w, LLVM_POINTER, segments)), 64);
    loop groups = loop_begin(w, constant(w, LLVM_I64, 0), length);
    strip_seek(&r, groups.index, codes, gemm->strips->body);
    operand rows =
        advance(w, named(w, LLVM_POINTER, "%sums"), binary_with(w, "mul", groups.index, 4 * width));
    for (int i = 0; i < entries; i++) {
        operand row = strip_read(&r, i);
        for (int first = 0; first < columns; first += (int)width)
            store(w, slice(w, row, first, (int)min64(width, columns)),
                  advance_by(w, rows, first / width * panel_bytes + 4 * width * i));
    }
    loop_end(w, groups, entries);
    function_end(w);
}
