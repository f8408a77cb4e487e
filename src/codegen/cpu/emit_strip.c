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
                      .planes = plane_reader_open(w, target, gemm, columns),
                      .ahead = variable(w, LLVM_POINTER),
                      .ahead_offset = variable(w, LLVM_I64),
                      .ahead_bytes = ARGUMENT(w, LLVM_I64, ahead_bytes),
                      .ahead_pitch = ARGUMENT(w, LLVM_I64, ahead_pitch),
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
        prefetch(w, advance_by(w, advance(w, row, offset), line), false);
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
    operand k = binary_with(w, "mul", entry, r->gemm->entry_codes);
    r->k = binary(w, "add", r->first_k, k);
    if (strips->prepacked) {
        planes_prefetch(&r->planes, r->k, codes);
        r->first_word = binary_with(w, "mul", r->k, PREPACKED_COLUMNS * strips->code_bits / 8);
    } else {
        prefetch_codes(r);
        r->first_word =
            binary_with(w, "mul", k, cpu_target_step(r->target) * strips->code_bits / 8);
    }
    r->known = ARENA_NEW(w->out->memory, __typeof__(*r->known), 1);
}

/* ---- Words ---- */

static operand stored_words(const strip_reader *r, int row)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    int64_t row_bytes = strips->prepacked ? PREPACKED_COLUMNS * order_word_bytes(strips->prepacked)
                                          : cpu_target_step(r->target) * strips->word_bits / 8;
    operand offset = binary_with(w, "add", r->first_word, row * row_bytes);
    return strips->prepacked ? plane_words(&r->planes, part_of_plane(strips->plane), offset)
                             : load(w, integers(r->columns, strips->word_bits),
                                    advance(w, named(w, LLVM_POINTER, "%b"), offset));
}

/* Prepacked words may be twice as wide as the decoding wants, or half. */
static operand fitted_words(const strip_reader *r, int index)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    int picks[2 * MOST_LANES * MOST_VECTORS] = {0};
    if (strips->prepacked == BYTE_LANES && strips->word_bits == 16) {
        operand halves = regroup(w, stored_words(r, index / 2), 16);
        for (int i = 0; i < r->columns; i++)
            picks[i] = 2 * i + index % 2;
        return shuffle(w, halves, halves, picks, r->columns);
    }
    if (strips->prepacked != WORDS_OF_16 || strips->word_bits == 16)
        return stored_words(r, index);
    for (int i = 0; i < 2 * r->columns; i++)
        picks[i] = i % 2 * r->columns + i / 2;
    operand low = stored_words(r, 2 * index), high = stored_words(r, 2 * index + 1);
    return regroup(w, shuffle(w, low, high, picks, 2 * r->columns), 32);
}

static operand word_at(strip_reader *r, int index)
{
    if (!r->known->words[index].name)
        r->known->words[index] = fitted_words(r, index);
    return r->known->words[index];
}

/* Each byte has `mask`'s bits from the first, and its other bits from the second. */
static operand merge_bytes(writer *w, operand first, operand second, int64_t mask)
{
    operand differences = binary_with(w, "and", binary(w, "xor", first, second), mask);
    return binary(w, "xor", second, differences);
}

/* In BYTE_LANES. With 16-bit words, it has two of the quad's codes: the `half`-th. */
static byte_field lane_field(strip_reader *r, int quad, int half)
{
    writer *w = r->w;
    int bits = r->gemm->strips->code_bits, parts = 32 / r->gemm->strips->word_bits;
    int index = quad * bits / 8 * parts + half, shift = quad * bits % 8;
    if (shift + bits <= 8)
        return (byte_field){word_at(r, index), shift, bits};
    operand low = binary_with(w, "lshr", word_at(r, index), shift);
    operand high = binary_with(w, "shl", word_at(r, index + parts), 8 - shift);
    return (byte_field){merge_bytes(w, low, high, (int64_t)low_bits(8 - shift) * 0x1010101), 0,
                        bits};
}

/* So many codes from this one on, in the low bits of each lane. The other bits may be anything. */
static operand codes_at(strip_reader *r, int code, int count)
{
    writer *w = r->w;
    int word_bits = r->gemm->strips->word_bits, bits = count * r->gemm->strips->code_bits;
    if (r->gemm->strips->prepacked == BYTE_LANES) {
        byte_field quad = lane_field(r, code / 4, code % 4 * 8 / word_bits);
        return binary_with(w, "lshr", quad.bytes, quad.shift + code * 8 % word_bits);
    }
    int first = code * r->gemm->strips->code_bits, shift = first % word_bits;
    operand field = binary_with(w, "lshr", word_at(r, first / word_bits), shift);
    if (shift + bits > word_bits)
        field = binary(w, "or", field,
                       binary_with(w, "shl", word_at(r, first / word_bits + 1), word_bits - shift));
    return field;
}

/* ---- Quads: four codes, one in each byte of a lane ---- */

static int code_in_quad(const strip_work *strips, int quad, int byte)
{
    return strips->parts_nibbles ? quad / 2 * 8 + 2 * byte + quad % 2 : 4 * quad + byte;
}

static int quad_of_code(const strip_work *strips, int code)
{
    return strips->parts_nibbles ? code / 8 * 2 + code % 2 : code / 4;
}

static byte_field quad_at(strip_reader *r, int quad)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    int bits = strips->code_bits;
    if (strips->prepacked == BYTE_LANES || bits == 8)
        return lane_field(r, quad, 0);
    if (strips->parts_nibbles)
        return (byte_field){word_at(r, quad / 2), quad % 2 * 4, bits};
    if (cpu_instruction_for(r->target, SHIFT_TO_BYTES)) {
        int first = 4 * quad * bits % 32, starts[MOST_SHUFFLED] = {0};
        bool is_in_word = first + 4 * bits <= 32;
        operand words =
            regroup(w, is_in_word ? word_at(r, 4 * quad * bits / 32) : codes_at(r, 4 * quad, 4), 8);
        for (int i = 0; i < words.type.lanes; i++)
            starts[i] = i / 4 % 2 * 32 + (is_in_word ? first : 0) + i % 4 * bits;
        operand operands[] = {constant_lanes(w, words.type, starts), words};
        return (byte_field){regroup(w, call_native(w, r->target, SHIFT_TO_BYTES, operands, 2), 32),
                            0, bits};
    }
    operand bytes = codes_at(r, 4 * quad, 4);
    bytes = merge_bytes(w, bytes, binary_with(w, "shl", bytes, 16 - 2 * bits), 0xffff);
    return (byte_field){merge_bytes(w, bytes, binary_with(w, "shl", bytes, 8 - bits), 0xff00ff), 0,
                        bits};
}

/* ---- Grids ---- */

static operand grid_row(const strip_reader *r, int index, operand k, int code, int turn)
{
    writer *w = r->w;
    const grid_panel *g = &r->gemm->strips->grids[index];
    if (g->body)
        return plane_grid(&r->planes, g, k, code, turn);
    int64_t entries = g->entries ? g->entries : r->gemm->blocking.panel_columns;
    operand run = block_index(w, binary_with(w, "add", k, code), g->run);
    operand row = advance(w, r->grids[index], binary_with(w, "mul", run, 4 * entries));
    return g->entries ? row : load(w, integers(r->columns, 32), row);
}

operand strip_read_scales(const strip_reader *r, operand entry)
{
    return grid_row(r, r->gemm->strips->grid_count - 1, binary(r->w, "add", r->first_k, entry), 0,
                    1);
}

/* The first of the turn's codes that is sure to have the same entry as this one. */
static int run_start(const strip_reader *r, int index, int code)
{
    int64_t run = r->gemm->strips->grids[index].run;
    return run == FPJIT_WHOLE ? 0 : code - code % (int)min64(run & -run, r->codes);
}

static operand load_grid(strip_reader *r, int index, int code)
{
    int first = run_start(r, index, code);
    operand *known = &r->known->entries[index][first];
    if (!known->name)
        *known = grid_row(r, index, r->k, first, r->codes);
    return *known;
}

/* ---- Tables ---- */

/* What a code's selector adds to its index, in every byte. */
static operand selector_at(strip_reader *r, int code)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    operand *known = &r->known->selectors[run_start(r, 0, code)];
    if (known->name)
        return *known;
    operand chosen = load_grid(r, 0, code);
    int64_t step = INT64_C(0x1010101) << strips->code_bits;
    return *known = strips_have_two_tables(strips)
                        ? binary_with(w, "and", chosen, step)
                        : binary_with(w, "mul", binary_with(w, "and", chosen, 3), step);
}

static byte_field indexes_at(strip_reader *r, int quad)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    byte_field *known = &r->known->indexes[quad];
    if (known->bytes.name)
        return *known;
    *known = quad_at(r, quad);
    if (!strips_have_selector(strips))
        return *known;
    operand chosen = selector_at(r, code_in_quad(strips, quad, 0));
    for (int byte = 1; byte < 4; byte++)
        if (run_start(r, 0, code_in_quad(strips, quad, byte)) >
            code_in_quad(strips, quad, byte - 1))
            chosen = merge_bytes(w, chosen, selector_at(r, code_in_quad(strips, quad, byte)),
                                 (int64_t)low_bits(8 * byte));
    operand codes = binary_with(w, "and", binary_with(w, "lshr", known->bytes, known->shift),
                                (int64_t)low_bits(known->bits) * 0x1010101);
    return *known = (byte_field){binary(w, "or", codes, chosen), 0,
                                 32 - __builtin_clz((unsigned)strips->table_length - 1)};
}

static operand look_up(const strip_reader *r, byte_field indexes, int byte)
{
    const strip_work *strips = r->gemm->strips;
    return look_up_bytes(r->w, r->target, strips->table, strips->table_length, byte, indexes);
}

/* Where a lookup holds just one of two tables, the lanes that choose the second take its result. */
static bool blends_tables(const strip_reader *r)
{
    const strip_work *strips = r->gemm->strips;
    return strips->code_bits == 4 && strips_have_two_tables(strips) &&
           strips->grids[0].run % 8 == 0 && r->codes % 8 == 0 &&
           !cpu_instruction_for(r->target, PERMUTE_BYTES);
}

static operand blend_tables(strip_reader *r, int quad)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    int half = strips->table_length / 2;
    operand signs = regroup(w, load_grid(r, 0, code_in_quad(strips, quad, 0)), 8);
    signs = r->target->features & X86_V3 ? in_each_register(w, r->target, hide, signs) : signs;
    byte_field codes = quad_at(r, quad);
    return choose(w, compare(w, "slt", signs, constant(w, signs.type, 0)),
                  look_up_bytes(w, r->target, strips->table + half, half, 0, codes),
                  look_up_bytes(w, r->target, strips->table, half, 0, codes));
}

/* In each four columns, so many codes of each come first, and then the next. Interleaving two
 * lookups then leaves each column in its own lane. */
static byte_field arranged(const strip_reader *r, byte_field indexes, int together)
{
    int picks[MOST_SHUFFLED] = {0};
    operand bytes = regroup(r->w, indexes.bytes, 8);
    for (int i = 0; i < bytes.type.lanes; i++)
        picks[i] =
            i / 16 * 16 + i / together % 4 * 4 + i % 16 / (4 * together) * together + i % together;
    indexes.bytes = shuffle(r->w, bytes, bytes, picks, bytes.type.lanes);
    return indexes;
}

/* Two neighbouring bytes of each entry, for the first half of the indexes and for the second. */
static void look_up_halves(const strip_reader *r, byte_field indexes, int byte, operand halves[2])
{
    operand low = look_up(r, indexes, byte), high = look_up(r, indexes, byte + 1);
    for (int i = 0; i < 2; i++)
        halves[i] = regroup(r->w, interleave(r->w, low, high, i), 16);
}

static void decode_by_bytes(strip_reader *r, int quad)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    bool has_low_halves = false;
    for (int i = 0; i < strips->table_length; i++)
        has_low_halves = has_low_halves || strips->table[i] & 0xffff;
    byte_field indexes = arranged(r, indexes_at(r, quad), has_low_halves ? 1 : 2);
    operand high[2], low[2];
    look_up_halves(r, indexes, 2, high);
    if (has_low_halves)
        look_up_halves(r, indexes, 0, low);
    for (int i = 0; i < 4; i++)
        r->known->values[code_in_quad(strips, quad, i)] =
            has_low_halves ? regroup(w, interleave(w, low[i / 2], high[i / 2], i % 2), 32)
            : i % 2        ? binary_with(w, "and", regroup(w, high[i / 2], 32), 0xffff0000)
                           : binary_with(w, "shl", regroup(w, high[i / 2], 32), 16);
}

static operand decode_by_words(strip_reader *r, int code)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    int entries[LARGEST_TABLE] = {0},
        length = 1 << (32 - __builtin_clz((unsigned)strips->table_length - 1));
    for (int i = 0; i < strips->table_length; i++)
        entries[i] = (int)strips->table[i];
    int byte = strips->parts_nibbles ? code % 8 / 2 : code % 4;
    operand indexes = strips_have_selector(strips)
                          ? binary_with(w, "lshr", indexes_at(r, quad_of_code(strips, code)).bytes,
                                        8 * (int64_t)byte)
                          : codes_at(r, code, 1);
    return permute_words(w, r->target, constant_lanes(w, integers(length, 32), entries), indexes);
}

/* ---- Entries ---- */

static operand code_or_value(strip_reader *r, int code)
{
    const strip_work *strips = r->gemm->strips;
    if (strips->decoding == DECODE_BY_LANES)
        return binary_with(r->w, "and", codes_at(r, code, 1), (int64_t)low_bits(strips->code_bits));
    if (strips->decoding == DECODE_BY_WORDS)
        return decode_by_words(r, code);
    if (!r->known->values[code].name)
        decode_by_bytes(r, quad_of_code(strips, code));
    return r->known->values[code];
}

static operand run_body(strip_reader *r, int code)
{
    const strip_work *strips = r->gemm->strips;
    operand inputs[1 + MOST_STRIP_GRIDS] = {code_or_value(r, code)};
    for (int i = strips_have_selector(strips); i < strips->grid_count; i++)
        inputs[1 + i] = load_grid(r, i, code);
    step_emitter e = {.w = r->w,
                      .lanes = r->target->lanes,
                      .vectors = r->columns / r->target->lanes,
                      .target = r->target,
                      .gemm = r->gemm};
    return emit_function_of(&e, r->body, inputs);
}

static operand decode_entry(strip_reader *r, int entry)
{
    writer *w = r->w;
    const strip_work *strips = r->gemm->strips;
    bool is_pair = r->gemm->entry_codes == 2;
    if (strips->table_length && !is_pair)
        return blends_tables(r) ? blend_tables(r, entry) : look_up(r, indexes_at(r, entry), 0);
    operand *known = r->known->values;
    if (strips->table_length) {
        if (!known[entry].name)
            look_up_halves(r, arranged(r, indexes_at(r, entry / 2), 2), 0, known + (entry & ~1));
        return known[entry];
    }
    if (is_pair && strips->codes_are_signed && strips->code_bits == 8) {
        operand bytes = regroup(w, arranged(r, indexes_at(r, entry / 2), 2).bytes, 8);
        return binary_with(
            w, "ashr", regroup(w, interleave(w, constant(w, bytes.type, 0), bytes, entry % 2), 16),
            8);
    }
    /* With its sign bit flipped, a code counts from the lowest integer. */
    int sign = strips->codes_are_signed << (strips->code_bits - 1);
    operand counts = field_value(w, r->target, indexes_at(r, entry >> is_pair), sign);
    if (is_pair)
        counts = regroup(w,
                         interleave(w, arranged(r, (byte_field){counts}, 2).bytes,
                                    constant(w, counts.type, 0), entry % 2),
                         16);
    return binary_with(w, "add", counts, strips->least_entry);
}

operand strip_read(strip_reader *r, int entry)
{
    if (r->gemm->strips->decoding == DECODE_ENTRIES)
        return regroup(r->w, decode_entry(r, entry), 32);
    int codes = r->gemm->entry_codes;
    operand joined = run_body(r, entry * codes);
    for (int i = 1; i < codes; i++)
        joined = binary(
            r->w, "or", joined,
            binary_with(r->w, "shl", run_body(r, entry * codes + i), 32 / codes * (int64_t)i));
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
