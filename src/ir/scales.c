/* The scale rules: from a block's extremes to its scale and zero point. */
#include "ir/arithmetic.h"

#include "base/numbers.h"

#include <float.h>
#include <math.h>

static lane is_special(lane_program *l, lane magnitude)
{
    return lane_above(l, magnitude, carrier_of(lane_type_of(l, magnitude)).infinity - 1);
}

/* What makes a mantissa carry into the exponent exactly when the rule doubles the scale. */
static int64_t carry_for(const spec *target, double peak_fraction, carrier from)
{
    switch (target->rule) {
    case RULE_FLOOR:
    case RULE_ABSMAX:
    case RULE_MINMAX:
    case RULE_MSE:
        break;
    case RULE_FIT:
        return (int64_t)low_bits(from.mantissa_bits) -
               (int64_t)ldexp(peak_fraction, from.mantissa_bits);
    case RULE_CEIL:
        return (int64_t)low_bits(from.mantissa_bits);
    case RULE_EVEN:
        return (int64_t)ldexp(1, from.mantissa_bits - 1 - target->element.mantissa_bits);
    }
    return 0;
}

/* The scale's exponent, biased as in f32: 0 stands for 2^-127 or less, and 255 for
 * 2^128 or more. */
static lane power_of_two_field(lane_program *l, const spec *target, lane largest)
{
    carrier from = carrier_of(lane_type_of(l, largest));
    int peak_exponent = 0;
    double peak_fraction = 2 * frexp(spec_peak(target), &peak_exponent) - 1;

    /* Under a peak of 2 or more, every subnormal maximum gets the least scale anyway. */
    lane bits = peak_exponent > 1 ? largest : lane_normalized(l, largest);
    int64_t carry = carry_for(target, peak_fraction, from);
    if (carry)
        bits = lane_with(l, LANE_ADD, lane_with(l, LANE_SMIN, bits, from.infinity), carry);
    lane field = lane_convert(l, lane_with(l, LANE_SAR, bits, from.mantissa_bits), TYPE_I32);
    field = lane_with(l, LANE_ADD, field, 127 - from.bias - (peak_exponent - 1));
    return lane_with(l, LANE_SMIN, lane_with(l, LANE_SMAX, field, 0), 255);
}

/* For a value that is not NaN. */
static lane clamped(lane_program *l, lane value, double least, double most)
{
    lane_type type = lane_type_of(l, value);
    lane bits =
        lane_binary(l, LANE_SMAX, lane_bits(l, value), lane_bits(l, lane_real(l, type, least)));
    return lane_from_bits(
        l, isinf(most) ? bits
                       : lane_binary(l, LANE_SMIN, bits, lane_bits(l, lane_real(l, type, most))));
}

static lane encode_scale(lane_program *l, const spec *target, lane scale)
{
    format stored = target->scale;
    stored.overflow = OVERFLOW_SATURATE;
    double least =
        stored.flushes_subnormals ? ldexp(1, 1 - stored.bias) : format_least_positive(&stored);
    lane raised = clamped(l, scale, fmax(fmax(least, 0x1p-127), target->min_scale), INFINITY);
    return lane_encode(l, &stored, (cast_input){.value = raised, .is_finite = true});
}

static lane or_nan_scale(lane_program *l, const spec *target, lane is_nan, lane code)
{
    return lane_select(l, is_nan,
                       lane_integer(l, TYPE_I32, (int64_t)format_nan_code(&target->scale)), code);
}

static lane divided_by(lane_program *l, lane value, double divisor)
{
    return lane_binary(l, LANE_FDIV, value, lane_real(l, lane_type_of(l, value), divisor));
}

lane lane_choose_scale(lane_program *l, const spec *target, lane largest, lane tensor_scale)
{
    lane is_nan = is_special(l, largest);
    if (target->rule == RULE_ABSMAX) {
        lane scale = divided_by(l, lane_from_bits(l, largest), spec_peak(target));
        if (tensor_scale) {
            scale = lane_binary(l, LANE_FDIV, scale,
                                lane_convert(l, tensor_scale, lane_type_of(l, scale)));
            is_nan = lane_binary(l, LANE_OR, is_nan, lane_is_nan(l, scale));
        }
        return or_nan_scale(l, target, is_nan, encode_scale(l, target, scale));
    }
    lane field = power_of_two_field(l, target, largest);
    lane code = target->scale.kind == FORMAT_POWER && target->min_scale == 0
                    ? lane_with(l, LANE_SMIN, field, (int64_t)format_largest_code(&target->scale))
                    : encode_scale(l, target, lane_from_bits(l, lane_with(l, LANE_SHL, field, 23)));
    return or_nan_scale(l, target, is_nan, code);
}

/* The range is widened to hold 0. */
static lane with_zero(lane_program *l, lane extreme, bool is_maximum)
{
    lane zero = lane_real(l, lane_type_of(l, extreme), 0);
    return lane_select(
        l, lane_binary(l, LANE_FLESS, is_maximum ? zero : extreme, is_maximum ? extreme : zero),
        extreme, zero);
}

lane lane_choose_range_scale(lane_program *l, const spec *target, lane least, lane most)
{
    lane is_nan = lane_binary(l, LANE_OR, lane_is_special(l, least), lane_is_special(l, most));
    lane range = lane_binary(l, LANE_FSUB, with_zero(l, most, true), with_zero(l, least, false));
    lane scale = divided_by(l, range, spec_peak(target));
    return or_nan_scale(l, target, is_nan, encode_scale(l, target, scale));
}

lane lane_choose_zero(lane_program *l, const spec *target, lane least, lane scale)
{
    lane zero = lane_integer(l, TYPE_I32, 0);
    if (target->rule != RULE_MINMAX)
        return zero;
    const format *f = &target->element;
    lane steps = lane_binary(l, LANE_FDIV, with_zero(l, least, false),
                             lane_convert(l, scale, lane_type_of(l, least)));
    format counter = {.kind = FORMAT_INTEGER, .bits = f->bits, .overflow = OVERFLOW_SATURATE};
    lane count = lane_encode(l, &counter, (cast_input){.value = lane_negated(l, steps)});
    lane point = lane_with(l, LANE_ADD, count, (int64_t)format_lowest(f));
    point = lane_with(l, LANE_AND, point, (int64_t)low_bits(container_bits(f->bits)));
    return lane_select(l, lane_is_nan(l, steps), zero, point);
}

lane lane_choose_tensor_scale(lane_program *l, const spec *target, lane largest)
{
    float reach = (float)spec_least_peak(target) * (float)format_largest(&target->scale);
    lane scale = clamped(l, divided_by(l, lane_from_bits(l, largest), reach), 0x1p-100, FLT_MAX);
    return lane_bits(l, lane_select(l, lane_with(l, LANE_EQUAL, largest, 0),
                                    lane_real(l, TYPE_F32, 1), lane_convert(l, scale, TYPE_F32)));
}

bool scale_peaks_are_in_range(const spec *target)
{
    peak_list peaks = spec_peaks(target);
    bool is_in_range = true;
    for (int i = 0; i < peaks.count; i++)
        is_in_range = is_in_range && peaks.values[i] <= 0x1p96;
    return is_in_range;
}

bool scale_bounds_quotients(const spec *target)
{
    return format_largest(&target->scale) >= 0x1p32 && scale_peaks_are_in_range(target);
}
