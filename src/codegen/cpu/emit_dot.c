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
            int lanes = bits / operands[i].type.bits;
            parts[i] = slice(w, operands[i], r * lanes, lanes);
        }
        results[r] = call_intrinsic(w, op->intrinsic, type, parts, count);
    }
    return concatenate(w, results, registers);
}

/* Hides a sum from LLVM, which would regroup a chain of integer additions and run out of registers.
 */
static operand kept_in_order(writer *w, const cpu_target *target, operand sum)
{
    int lanes = cpu_target_native_bits(target) / sum.type.bits, registers = sum.type.lanes / lanes;
    operand parts[MOST_REGISTERS] = {0};
    for (int r = 0; r < registers; r++)
        parts[r] = hide(w, slice(w, sum, r * lanes, lanes));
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
    return sum.name ? kept_in_order(w, target, binary(w, "add", sum, products)) : products;
}

operand dot_widen(writer *w, const cpu_target *target, operand short_sums)
{
    return sum_of_pairs(w, target, short_sums, constant(w, short_sums.type, 1));
}

operand look_up_bytes(writer *w, const cpu_target *target, const uint32_t *table, int byte,
                      operand indexes)
{
    indexes = regroup(w, indexes, 8);
    int entries[MOST_SHUFFLED] = {0};
    for (int i = 0; i < indexes.type.lanes; i++)
        entries[i] = (int)(table[i % 16] >> 8 * byte & 255);
    return call_native(w, target, PICK_BYTES,
                       (operand[]){constant_lanes(w, indexes.type, entries), indexes}, 2);
}

int most_permuted_words(const cpu_target *target)
{
    enum { MOST_TABLE_REGISTERS = 4 };
    return cpu_instruction_for(target, PICK_WORDS)
               ? MOST_TABLE_REGISTERS * cpu_target_native_bits(target) / 32
               : 0;
}

operand permute_words(writer *w, const cpu_target *target, operand table, operand indexes)
{
    int count = table.type.lanes, half = count / 2, picks[MOST_LANES] = {0};
    if (count > cpu_target_native_bits(target) / 32) {
        operand top_bit = binary_with(w, "shl", indexes, 32 - __builtin_ctz((unsigned)count));
        operand is_upper = compare(w, "slt", top_bit, constant(w, indexes.type, 0));
        operand upper = permute_words(w, target, slice(w, table, half, half), indexes);
        return choose(w, is_upper, upper,
                      permute_words(w, target, slice(w, table, 0, half), indexes));
    }
    for (int i = 0; i < indexes.type.lanes; i++)
        picks[i] = i % count;
    return call_native(w, target, PICK_WORDS,
                       (operand[]){shuffle(w, table, table, picks, indexes.type.lanes), indexes},
                       2);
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
