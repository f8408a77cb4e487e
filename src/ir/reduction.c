/* Block reductions, and elementwise arithmetic, which shares their ordering. */
#include "ir/arithmetic.h"

#include <assert.h>

lane lane_sortable(lane_program *l, lane bits)
{
    lane sign = lane_with(l, LANE_SAR, bits, lane_type_bits(lane_type_of(l, bits)) - 1);
    return lane_binary(l, LANE_XOR, bits, lane_with(l, LANE_SHR, sign, 1));
}

/* The mask that takes a sortable integer to the key of a minimum or a maximum. */
static int64_t key_mask(graph_op op, lane_type type)
{
    int64_t magnitude = carrier_of(type).magnitude_mask;
    return op == OP_BLOCK_MIN ? magnitude : ~magnitude;
}

static lane zero_unless_finite(lane_program *l, lane bits, lane value)
{
    return lane_select(l, lane_is_special(l, value), lane_integer(l, lane_type_of(l, bits), 0),
                       bits);
}

lane lane_reduction_key(lane_program *l, const node *reduction, lane value)
{
    graph_op op = reduction->op;
    if (reduction->number == FINITE_ONLY)
        value = lane_from_bits(l, zero_unless_finite(l, lane_bits(l, value), value));
    /* As integers, magnitudes put NaN above infinity, so neither can be lost. */
    if (op == OP_SCALE || op == OP_BLOCK_AMAX)
        return lane_magnitude(l, value);
    if (op == OP_TENSOR_SCALE)
        return zero_unless_finite(l, lane_magnitude(l, value), value);
    if (op == OP_BLOCK_SUM)
        return lane_bits(l, lane_convert(l, lane_elementwise(l, OP_ABS, value, 0), TYPE_F64));
    if (op == OP_BLOCK_SQUARES) {
        value = lane_convert(l, value, TYPE_F64);
        return lane_bits(l, lane_binary(l, LANE_FMUL, value, value));
    }
    lane key = lane_with(l, LANE_XOR, lane_sortable(l, lane_bits(l, value)),
                         key_mask(op, lane_type_of(l, value)));
    return lane_select(l, lane_is_nan(l, value), lane_integer(l, lane_type_of(l, key), -1), key);
}

lane lane_reduction_result(lane_program *l, const node *reduction, lane key)
{
    if (reduction->op == OP_SCALE)
        return lane_choose_scale(l, &reduction->target, key, 0);
    if (reduction->op == OP_TENSOR_SCALE)
        return lane_choose_tensor_scale(l, &reduction->target, key);
    if (reduction->op == OP_BLOCK_AMAX || reduction_sums(reduction))
        return key;
    int64_t mask = key_mask(reduction->op, lane_type_of(l, key));
    /* No value has the key 0: it is left only by an empty tensor, whose result is 0. */
    if (block_is_tensor(reduction->target.block))
        key = lane_select(l, lane_with(l, LANE_EQUAL, key, 0),
                          lane_integer(l, lane_type_of(l, key), mask), key);
    /* The key of NaN, all ones, comes back as a NaN. */
    return lane_sortable(l, lane_with(l, LANE_XOR, key, mask));
}

static lane extremum(lane_program *l, lane_op pick, lane x, lane y)
{
    lane picked =
        lane_binary(l, pick, lane_sortable(l, lane_bits(l, x)), lane_sortable(l, lane_bits(l, y)));
    return lane_from_bits(l, lane_select(l, lane_binary(l, LANE_UNORDERED, x, y),
                                         lane_integer(l, lane_type_of(l, picked), -1),
                                         lane_sortable(l, picked)));
}

lane lane_elementwise(lane_program *l, graph_op op, lane x, lane y)
{
    static const lane_op binary_ops[] = {
        [OP_ADD] = LANE_FADD, [OP_SUB] = LANE_FSUB, [OP_MUL] = LANE_FMUL,
        [OP_DIV] = LANE_FDIV, [OP_MIN] = LANE_SMIN, [OP_MAX] = LANE_SMAX};
    if (op == OP_ABS)
        return lane_from_bits(l, lane_magnitude(l, x));
    if (op == OP_NEG)
        return lane_from_bits(l, lane_with(l, LANE_XOR, lane_bits(l, x),
                                           ~carrier_of(lane_type_of(l, x)).magnitude_mask));
    assert(graph_ops[op].class == CLASS_BINARY);
    if (op == OP_MIN || op == OP_MAX)
        return extremum(l, binary_ops[op], x, y);
    return lane_binary(l, binary_ops[op], x, y);
}
