/* Block reductions, the scale rules, and elementwise arithmetic, which shares their ordering. */
#include "ir/arithmetic.h"

#include "base/numbers.h"

#include <assert.h>
#include <math.h>

/* Turns a float's bits into a signed integer that sorts like the float, with -0 below +0, and
 * back again. */
static lane sortable(lane_program *l, lane bits)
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

lane lane_reduction_key(lane_program *l, graph_op op, lane value)
{
    /* As integers, magnitudes put NaN above infinity, so neither can be lost. */
    if (op == OP_SCALE || op == OP_BLOCK_AMAX)
        return lane_magnitude(l, value);
    lane key = lane_with(l, LANE_XOR, sortable(l, lane_bits(l, value)),
                         key_mask(op, lane_type_of(l, value)));
    return lane_select(l, lane_is_nan(l, value), lane_integer(l, lane_type_of(l, key), -1), key);
}

/* The scale's exponent, biased as in f32: 0 stands for 2^-127 or less, and 255 for 2^128 or more.
 */
static lane power_of_two_field(lane_program *l, const spec *target, lane largest)
{
    carrier from = carrier_of(lane_type_of(l, largest));
    int peak_exponent = 0;
    double peak_fraction = 2 * frexp(format_largest(&target->element), &peak_exponent) - 1;

    /* Under a peak of 2 or more, every subnormal maximum gets the least scale anyway. */
    lane bits = peak_exponent > 1 ? largest : lane_normalized(l, largest);
    /* This carries into the exponent exactly when the mantissa is above the peak's. */
    if (target->rule == RULE_FIT)
        bits = lane_binary(l, LANE_ADD, lane_with(l, LANE_SMIN, bits, from.infinity),
                           lane_integer(l, from.integer,
                                        (int64_t)low_bits(from.mantissa_bits) -
                                            (int64_t)ldexp(peak_fraction, from.mantissa_bits)));
    lane field = lane_convert(l, lane_with(l, LANE_SAR, bits, from.mantissa_bits), TYPE_I32);
    field = lane_with(l, LANE_ADD, field, 127 - from.bias - (peak_exponent - 1));
    return lane_with(l, LANE_SMIN, lane_with(l, LANE_SMAX, field, 0), 255);
}

static lane encode_scale(lane_program *l, format stored, lane scale)
{
    stored.overflow = OVERFLOW_SATURATE;
    double least =
        stored.flushes_subnormals ? ldexp(1, 1 - stored.bias) : format_least_positive(&stored);
    lane floor_bits = lane_bits(l, lane_real(l, lane_type_of(l, scale), fmax(least, 0x1p-127)));
    lane raised = lane_binary(l, LANE_SMAX, lane_magnitude(l, scale), floor_bits);
    return lane_encode(l, &stored,
                       (cast_input){.value = lane_from_bits(l, raised), .is_finite = true});
}

static lane scale_by_rule(lane_program *l, const spec *target, lane largest)
{
    switch (target->rule) {
    case RULE_FLOOR:
    case RULE_FIT:
        break;
    case RULE_ABSMAX: {
        lane value = lane_from_bits(l, largest);
        lane peak = lane_real(l, lane_type_of(l, value), format_largest(&target->element));
        return encode_scale(l, target->scale, lane_binary(l, LANE_FDIV, value, peak));
    }
    }
    lane field = power_of_two_field(l, target, largest);
    if (target->scale.kind == FORMAT_POWER)
        return lane_with(l, LANE_SMIN, field, (int64_t)format_largest_code(&target->scale));
    return encode_scale(l, target->scale, lane_from_bits(l, lane_with(l, LANE_SHL, field, 23)));
}

static lane choose_scale(lane_program *l, const spec *target, lane largest)
{
    lane is_special = lane_above(l, largest, carrier_of(lane_type_of(l, largest)).infinity - 1);
    return lane_select(l, is_special,
                       lane_integer(l, TYPE_I32, (int64_t)format_nan_code(&target->scale)),
                       scale_by_rule(l, target, largest));
}

lane lane_reduction_result(lane_program *l, const node *reduction, lane key)
{
    if (reduction->op == OP_SCALE)
        return choose_scale(l, &reduction->target, key);
    if (reduction->op == OP_BLOCK_AMAX)
        return key;
    /* The key of NaN, all ones, comes back as a NaN. */
    return sortable(l, lane_with(l, LANE_XOR, key, key_mask(reduction->op, lane_type_of(l, key))));
}

bool scale_bounds_quotients(const spec *target)
{
    return format_largest(&target->scale) >= 0x1p32 && format_largest(&target->element) <= 0x1p96;
}

static lane extremum(lane_program *l, lane_op pick, lane x, lane y)
{
    lane picked = lane_binary(l, pick, sortable(l, lane_bits(l, x)), sortable(l, lane_bits(l, y)));
    return lane_from_bits(l, lane_select(l, lane_binary(l, LANE_UNORDERED, x, y),
                                         lane_integer(l, lane_type_of(l, picked), -1),
                                         sortable(l, picked)));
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
