/* Block reductions. */
#include "ir/arithmetic.h"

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

lane lane_reduction_key(lane_program *l, const node *reduction, lane value)
{
    graph_op op = reduction->op;
    /* As integers, magnitudes put NaN above infinity, so neither can be lost. */
    if (op == OP_SCALE || op == OP_BLOCK_AMAX)
        return lane_magnitude(l, value);
    if (op == OP_TENSOR_SCALE)
        return lane_select(l, lane_is_special(l, value),
                           lane_integer(l, carrier_of(lane_type_of(l, value)).integer, 0),
                           lane_magnitude(l, value));
    if (op == OP_BLOCK_SUM || op == OP_TOTAL)
        return lane_bits(l, lane_convert(l, value, op == OP_TOTAL ? TYPE_F64 : TYPE_F32));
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
    if (reduction->op == OP_BLOCK_AMAX || reduction->op == OP_TOTAL)
        return key;
    /* Whether a device added a missing entry then makes no difference. */
    if (reduction->op == OP_BLOCK_SUM)
        return lane_bits(
            l, lane_binary(l, LANE_FADD, lane_from_bits(l, key), lane_real(l, TYPE_F32, 0)));
    int64_t mask = key_mask(reduction->op, lane_type_of(l, key));
    /* No value has the key 0: it is left only by an empty tensor, whose result is 0. */
    if (block_is_tensor(reduction->target.block))
        key = lane_select(l, lane_with(l, LANE_EQUAL, key, 0),
                          lane_integer(l, lane_type_of(l, key), mask), key);
    /* The key of NaN, all ones, comes back as a NaN. */
    return lane_sortable(l, lane_with(l, LANE_XOR, key, mask));
}
