/* Strips of B: their transposition as bare words, and the rows of entries that those decode to. */
#include "codegen/cpu/emit.h"

#include "base/numbers.h"

#include <stddef.h>

/* In each 128 bits: the lower or upper halves of two vectors, interleaved. */
static operand interleave(writer *w, operand a, operand b, bool upper)
{
    int picks[MOST_SHUFFLED] = {0}, span = 128 / a.type.bits;
    for (int i = 0; i < a.type.lanes; i++)
        picks[i] = i % 2 * a.type.lanes + i / span * span + upper * span / 2 + i % span / 2;
    return shuffle(w, a, b, picks, a.type.lanes);
}

/* ---- Transposition ---- */

/* Interleaving takes alternate fours of words to two vectors. This order makes up for it. */
static int column_at(const cpu_target *target, const strip_work *strips, int place)
{
    int within = place % (2 * target->lanes);
    if (strips->decoding != DECODE_HALVES)
        return place;
    return place - within + within / 4 % 2 * target->lanes + within / 8 * 4 + within % 4;
}

static void transpose_squares(writer *w, operand *rows, int count)
{
    for (int span = 1; span < count; span *= 2) {
        operand mixed[8] = {0};
        for (int i = 0; i < count; i++)
            mixed[i] = interleave(w, rows[i / 2], rows[i / 2 + count / 2], i % 2);
        memcpy(rows, mixed, (size_t)count * sizeof *rows);
    }
}

/* Variables: the largest magnitude's code with its sign set, and the least code as a signed byte.
 */
typedef struct byte_scan {
    const format *format;
    operand largest, least;
} byte_scan;

static void scan_bytes(writer *w, const byte_scan *scan, operand words)
{
    operand bytes = regroup(w, words, 8),
            raised = binary_with(w, "or", bytes, scan->format->is_signed ? 0x80 : 0);
    store(w, intrinsic(w, "umax", (operand[]){load(w, bytes.type, scan->largest), raised}, 2),
          scan->largest);
    store(w, intrinsic(w, "smin", (operand[]){load(w, bytes.type, scan->least), bytes}, 2),
          scan->least);
}

static void report_scan(writer *w, const byte_scan *scan)
{
    const format *f = scan->format;
    llvm_type bytes = integers(STRIP_CHUNK_BYTES, 8);
    operand found =
        compare(w, "ugt", load(w, bytes, scan->largest),
                constant(w, bytes, (int64_t)format_largest_code(f) | (f->is_signed ? 0x80 : 0)));
    if (f->is_signed && !format_has_negative_zero(f))
        found = binary(w, "or", found,
                       compare(w, "eq", load(w, bytes, scan->least), constant(w, bytes, 0x80)));
    operand mask = convert(w, "bitcast", found, integers(0, STRIP_CHUNK_BYTES));
    int any = branch_begin(w, compare(w, "ne", mask, constant(w, mask.type, 0)));
    store(w, constant(w, integers(0, 8), 1), named(w, LLVM_POINTER, "%has_special"));
    branch_else(w, any);
    branch_end(w, any);
}

static void transpose_short_words(writer *w, const operand *from, operand to, int64_t row_bytes,
                                  const byte_scan *scan)
{
    operand rows[8] = {0};
    for (int i = 0; i < 8; i++) {
        rows[i] = load(w, integers(16, 16), from[i]);
        if (scan->format)
            scan_bytes(w, scan, rows[i]);
    }
    transpose_squares(w, rows, 8);
    for (int i = 0; i < 16; i++)
        store(w, slice(w, rows[i % 8], i / 8 * 8, 8), advance_by(w, to, i * row_bytes));
}

static void transpose_long_words(writer *w, const operand *from, operand to, int64_t row_bytes)
{
    for (int64_t half = 0; half < 2; half++) {
        operand rows[4] = {0};
        for (int i = 0; i < 4; i++)
            rows[i] = concatenate(
                w,
                (operand[]){load(w, integers(4, 32), advance_by(w, from[i], 16 * half)),
                            load(w, integers(4, 32), advance_by(w, from[i + 4], 16 * half))},
                2);
        transpose_squares(w, rows, 4);
        for (int i = 0; i < 4; i++)
            store(w, rows[i], advance_by(w, to, (4 * half + i) * row_bytes));
    }
}

/* Eight rows at a time: at a pitch that is a power of two, more would not share the L1 cache. */
void emit_transposing_function(writer *w, const cpu_target *target, const strip_work *strips)
{
    function_begin(
        w, strips->transposing,
        "ptr noalias %codes, i64 %pitch, i64 %chunks, ptr noalias %words, ptr %has_special");
    llvm_type bytes = integers(STRIP_CHUNK_BYTES, 8);
    byte_scan scan = {strips->scanned, variable(w, bytes), variable(w, bytes)};
    store(w, constant(w, bytes, 0), scan.largest);
    store(w, constant(w, bytes, 0), scan.least);
    int64_t word_bytes = strips->word_bits / 8, row_bytes = cpu_target_step(target) * word_bytes;
    for (int first = 0; first < cpu_target_step(target); first += 8) {
        operand starts[8] = {0}, from[8] = {0};
        for (int i = 0; i < 8; i++)
            starts[i] = advance(w, named(w, LLVM_POINTER, "%codes"),
                                binary_with(w, "mul", named(w, LLVM_I64, "%pitch"),
                                            column_at(target, strips, first + i)));
        loop chunks = loop_begin(w, constant(w, LLVM_I64, 0), named(w, LLVM_I64, "%chunks"));
        operand offset = binary_with(w, "mul", chunks.index, STRIP_CHUNK_BYTES);
        for (int i = 0; i < 8; i++)
            from[i] = advance(w, starts[i], offset);
        operand to = advance(w, advance_by(w, named(w, LLVM_POINTER, "%words"), first * word_bytes),
                             binary_with(w, "mul", offset, cpu_target_step(target)));
        if (word_bytes == 2)
            transpose_short_words(w, from, to, row_bytes, &scan);
        else
            transpose_long_words(w, from, to, row_bytes);
        loop_end(w, chunks, 1);
    }
    if (scan.format)
        report_scan(w, &scan);
    function_end(w);
}

/* ---- Decoding ---- */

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
                      .first_k = ARGUMENT(w, LLVM_I64, first_k)};
    store(w, ARGUMENT(w, LLVM_POINTER, ahead), r.ahead);
    store(w, ARGUMENT(w, LLVM_I64, ahead_offset), r.ahead_offset);
    for (size_t i = 0; i < MOST_STRIP_GRIDS; i++)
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
                binary_with(w, "mul", k, cpu_target_step(r->target) * strips->code_bits / 8));
    memset(r->words, 0, sizeof r->words);
    memset(r->values, 0, sizeof r->values);
}

static operand word_at(strip_reader *r, int index)
{
    int bits = r->gemm->strips->word_bits;
    if (!r->words[index].name)
        r->words[index] = load(r->w, integers(r->columns, bits),
                               advance_by(r->w, r->first_word,
                                          (int64_t)index * cpu_target_step(r->target) * bits / 8));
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

/* Two bytes of the table's entry for each of two codes: the first's in the low half of a lane. */
static operand look_up_halves(const strip_reader *r, operand indexes, int byte)
{
    writer *w = r->w;
    const uint32_t *table = r->gemm->strips->table;
    operand low = look_up_bytes(w, r->target, table, byte, indexes),
            high = look_up_bytes(w, r->target, table, byte + 1, indexes);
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
    operand high = look_up_halves(r, indexes, 2);
    operand first = binary_with(w, "shl", high, 16),
            second = binary_with(w, "and", high, 0xffff0000);
    for (size_t i = 0; i < COUNT_OF(strips->table); i++)
        has_low_halves = has_low_halves || strips->table[i] & 0xffff;
    if (has_low_halves) {
        operand low = look_up_halves(r, indexes, 0);
        first = binary(w, "or", first, binary_with(w, "and", low, 0xffff));
        second = binary(w, "or", second, binary_with(w, "lshr", low, 16));
    }
    r->values[code] = first;
    r->values[code + 1 + in_nibbles] = second;
}

static operand load_grid(const strip_reader *r, int index, int code)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    int64_t run = strips->grids[index].run;
    int shared = run == FPJIT_WHOLE || run % r->codes == 0 ? 0
                 : r->codes % run == 0                     ? (int)round_down(code, run)
                                                           : code;
    operand row = block_index(w, binary_with(w, "add", r->k, shared), run);
    return load(w, integers(r->columns, 32),
                advance(w, r->grids[index],
                        binary_with(w, "mul", row, 4 * (int64_t)r->gemm->blocking.panel_columns)));
}

static operand decode_by_lanes(strip_reader *r, int code)
{
    const strip_work *strips = r->gemm->strips;
    if (strips->decoding == DECODE_HALVES && !r->values[code].name)
        decode_two(r, code);
    operand inputs[1 + MOST_STRIP_GRIDS] = {
        strips->decoding == DECODE_HALVES ? r->values[code] : codes_at(r, code, 1)};
    for (int i = 0; i < strips->grid_count; i++)
        inputs[1 + i] = load_grid(r, i, code);
    step_emitter e = {
        .w = r->w, .lanes = r->target->lanes, .vectors = r->columns / r->target->lanes};
    return emit_function_of(&e, r->body, inputs);
}

static operand decode_quad(strip_reader *r, int entry)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    int bits = strips->code_bits;
    if (!strips->has_table)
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
    return regroup(w, look_up_bytes(w, r->target, strips->table, 0, bytes), 32);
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
