/* The instructions that generic LLVM IR cannot ask for: dot products and small tables. Each takes
 * vectors of any number of registers. */
#include "codegen/cpu/emit.h"

#include "base/numbers.h"

enum { MOST_REGISTERS = 16, MOST_NATIVE_OPERANDS = 3 };

operand call_native(writer *w, const cpu_target *target, cpu_operation operation,
                    const operand *operands, int count)
{
    const cpu_instruction *op = cpu_instruction_for(target, operation);
    int bits = op->register_bits, registers = operands[0].type.lanes * operands[0].type.bits / bits;
    llvm_type type = integers(bits / op->result_bits, op->result_bits);
    operand results[MOST_REGISTERS] = {0};
    for (int r = 0; r < registers; r++) {
        operand parts[MOST_NATIVE_OPERANDS];
        for (int i = 0; i < count; i++) {
            int lanes = operands[i].type.lanes / registers;
            parts[i] = lanes ? slice(w, operands[i], r * lanes, lanes) : operands[i];
        }
        results[r] = call_intrinsic(w, op->intrinsic, type, parts, count);
    }
    return concatenate(w, results, registers);
}

operand in_each_register(writer *w, const cpu_target *target, operand (*step)(writer *, operand),
                         operand sum)
{
    int lanes = cpu_target_native_bits(target) / sum.type.bits, registers = sum.type.lanes / lanes;
    operand parts[MOST_REGISTERS] = {0};
    for (int r = 0; r < registers; r++)
        parts[r] = step(w, slice(w, sum, r * lanes, lanes));
    return concatenate(w, parts, registers);
}

operand sum_of_pairs(writer *w, const cpu_target *target, operand x, operand y)
{
    return call_native(w, target, MULTIPLY_PAIRS, (operand[]){regroup(w, x, 16), regroup(w, y, 16)},
                       2);
}

/* What vpdpbusd does, in AVX2: the even bytes and the odd ones, each as a pair. */
static operand emulate_mixed_quads(writer *w, const cpu_target *target, operand a, operand b)
{
    a = regroup(w, a, 16);
    b = regroup(w, b, 16);
    operand even = sum_of_pairs(w, target, binary_with(w, "ashr", binary_with(w, "shl", a, 8), 8),
                                binary_with(w, "and", b, 255));
    return binary(
        w, "add", even,
        sum_of_pairs(w, target, binary_with(w, "ashr", a, 8), binary_with(w, "lshr", b, 8)));
}

operand dot_add(writer *w, const cpu_target *target, dot_kind kind, operand a, operand b,
                operand sum)
{
    if (kind == DOT_SIGNED_QUADS)
        return call_native(w, target, ADD_SIGNED_QUADS,
                           (operand[]){sum, regroup(w, b, 8), regroup(w, a, 8)}, 3);
    if (cpu_instruction_for(target, ADD_MIXED_QUADS))
        return call_native(w, target, kind == DOT_PAIRS ? ADD_PAIRS : ADD_MIXED_QUADS,
                           (operand[]){sum, b, a}, 3);
    operand products = kind == DOT_PAIRS ? sum_of_pairs(w, target, a, b)
                       : kind == DOT_MIXED_QUADS
                           ? emulate_mixed_quads(w, target, a, b)
                           : call_native(w, target, MULTIPLY_BYTES,
                                         (operand[]){regroup(w, b, 8), regroup(w, a, 8)}, 2);
    /* LLVM would regroup a chain of integer additions, and run out of registers. */
    return sum.name ? in_each_register(w, target, hide, binary(w, "add", sum, products)) : products;
}

operand dot_widen(writer *w, const cpu_target *target, operand short_sums)
{
    return sum_of_pairs(w, target, short_sums, constant(w, short_sums.type, 1));
}

static operand as_bf16(writer *w, operand pairs)
{
    return convert(w, "bitcast", pairs,
                   (llvm_type){2 * pairs.type.lanes, 16, true, .is_bf16 = true});
}

operand add_bf16_pairs(writer *w, const cpu_target *target, operand a, operand b, operand sum)
{
    operand results[MOST_REGISTERS] = {0};
    int lanes = target->lanes, registers = sum.type.lanes / lanes;
    for (int r = 0; r < registers; r++) {
        operand parts[] = {slice(w, sum, r * lanes, lanes),
                           as_bf16(w, slice(w, b, r * lanes, lanes)),
                           as_bf16(w, slice(w, a, r * lanes, lanes))};
        results[r] = call_intrinsic(w, cpu_instruction_for(target, ADD_BF16_PAIRS)->intrinsic,
                                    parts[0].type, parts, 3);
    }
    return concatenate(w, results, registers);
}

static operand shifted_down(writer *w, byte_field field)
{
    return regroup(w, binary_with(w, "lshr", regroup(w, field.bytes, 32), field.shift), 8);
}

operand field_value(writer *w, const cpu_target *target, byte_field field, int flipped)
{
    if ((field.shift == 0 && (flipped == 0 || field.bits == 8)) ||
        !cpu_instruction_for(target, MAP_BITS))
        return binary_with(
            w, "xor", binary_with(w, "and", shifted_down(w, field), (int64_t)low_bits(field.bits)),
            flipped);
    /* The last byte of the matrix makes the result's lowest bit. */
    uint64_t matrix = 0;
    for (int bit = 0; bit < field.bits; bit++)
        matrix |= UINT64_C(1) << (field.shift + bit) << 8 * (7 - bit);
    operand bytes = regroup(w, field.bytes, 8);
    operand matrices = constant(w, integers(bytes.type.lanes / 8, 64), (int64_t)matrix);
    return call_native(
        w, target, MAP_BITS,
        (operand[]){bytes, regroup(w, matrices, 8), constant(w, integers(0, 8), flipped)}, 3);
}

typedef struct byte_table {
    const uint32_t *entries;
    int length, byte;
    int period; /* A power of two, after which the entries repeat. */
} byte_table;

/* Its entries from `first` on, over and over in each `span` bytes. */
static operand table_bytes(writer *w, llvm_type type, const byte_table *t, int first, int span)
{
    int bytes[MOST_SHUFFLED] = {0};
    for (int i = 0; i < type.lanes; i++)
        bytes[i] =
            (int)(t->entries[(first + i % span) % t->period % t->length] >> 8 * t->byte & 255);
    return constant_lanes(w, type, bytes);
}

/* Among `count` entries, a power of two. The higher bits of an index choose among lookups. */
static operand pick_among(writer *w, const cpu_target *target, const byte_table *t, int first,
                          int count, operand indexes)
{
    bool permutes = cpu_instruction_for(target, PERMUTE_BYTES);
    int span = permutes ? 64 : 16, half = count / 2;
    if (count <= span) {
        /* x86 ignores the next three bits, where Arm gives 0. */
        indexes = target->features & NEON ? binary_with(w, "and", indexes, 15) : indexes;
        return call_native(w, target, permutes ? PERMUTE_BYTES : PICK_BYTES,
                           (operand[]){table_bytes(w, indexes.type, t, first, span), indexes}, 2);
    }
    if (permutes && half == span)
        return call_native(w, target, PERMUTE_BYTES_OF_TWO,
                           (operand[]){table_bytes(w, indexes.type, t, first, span), indexes,
                                       table_bytes(w, indexes.type, t, first + span, span)},
                           3);
    operand lower = pick_among(w, target, t, first, half, indexes);
    if (first + half >= t->length)
        return lower;
    operand signs = regroup(
        w, binary_with(w, "shl", regroup(w, indexes, 32), 7 - __builtin_ctz((unsigned)half)), 8);
    return choose(w, compare(w, "slt", signs, constant(w, signs.type, 0)),
                  pick_among(w, target, t, first + half, half, indexes), lower);
}

operand look_up_bytes(writer *w, const cpu_target *target, const uint32_t *table, int length,
                      int byte, byte_field indexes)
{
    byte_table t = {table, length, byte, 1 << indexes.bits};
    /* A permutation ignores an index's top bits, and a table that repeats ignores the rest. */
    return pick_among(w, target, &t, 0, t.period,
                      cpu_instruction_for(target, PERMUTE_BYTES)
                          ? shifted_down(w, indexes)
                          : field_value(w, target, indexes, 0));
}

int most_permuted_words(const cpu_target *target)
{
    enum { MOST_TABLE_REGISTERS = 4 };
    return cpu_instruction_for(target, PICK_WORDS)
               ? MOST_TABLE_REGISTERS * cpu_target_native_bits(target) / 32
               : 0;
}

static operand repeated(writer *w, operand table, int lanes)
{
    int picks[MOST_LANES * MOST_VECTORS] = {0};
    for (int i = 0; i < lanes; i++)
        picks[i] = i % table.type.lanes;
    return shuffle(w, table, table, picks, lanes);
}

operand permute_words(writer *w, const cpu_target *target, operand table, operand indexes)
{
    int count = table.type.lanes, half = count / 2;
    int lanes = cpu_target_native_bits(target) / 32;
    if (half == lanes && cpu_instruction_for(target, PICK_WORDS_OF_TWO))
        return call_native(
            w, target, PICK_WORDS_OF_TWO,
            (operand[]){repeated(w, slice(w, table, 0, half), indexes.type.lanes), indexes,
                        repeated(w, slice(w, table, half, half), indexes.type.lanes)},
            3);
    if (count > lanes) {
        operand top_bit = binary_with(w, "shl", indexes, 32 - __builtin_ctz((unsigned)count));
        operand is_upper = compare(w, "slt", top_bit, constant(w, indexes.type, 0));
        operand upper = permute_words(w, target, slice(w, table, half, half), indexes);
        return choose(w, is_upper, upper,
                      permute_words(w, target, slice(w, table, 0, half), indexes));
    }
    return call_native(w, target, PICK_WORDS,
                       (operand[]){repeated(w, table, indexes.type.lanes), indexes}, 2);
}

operand look_up_in(writer *w, const cpu_target *target, table_row tables, operand indexes)
{
    int lanes = indexes.type.lanes, padded = 1 << (32 - __builtin_clz((unsigned)tables.count - 1));
    int count = (int)divide_up(lanes, tables.lanes);
    operand places = tables.places.name ? tables.places : lane_numbers(w, indexes.type);
    operand numbers = binary_with(w, "udiv", places, min64(tables.lanes, INT32_MAX));
    if (!tables.places.name && count * padded <= most_permuted_words(target)) {
        operand parts[MOST_LANES];
        for (int i = 0; i < count; i++)
            parts[i] = resize(w,
                              load(w, integers(padded, tables.bits),
                                   advance_by(w, tables.first, i * tables.pitch)),
                              32);
        return permute_words(w, target, concatenate(w, parts, count),
                             binary(w, "add", indexes, binary_with(w, "mul", numbers, padded)));
    }
    operand offsets = binary(w, "add", binary_with(w, "mul", numbers, tables.pitch),
                             binary_with(w, "mul", indexes, tables.bits / 8));
    operand result = named(w, integers(lanes, tables.bits), "poison");
    for (int i = 0; i < lanes; i++) {
        operand offset =
            write_value(w, integers(0, 32), "extractelement %s, i32 %d", offsets.typed, i);
        operand entry =
            load(w, integers(0, tables.bits), advance(w, tables.first, resize(w, offset, 64)));
        result = write_value(w, result.type, "insertelement %s, %s, i32 %d", result.typed,
                             entry.typed, i);
    }
    return resize(w, result, 32);
}
