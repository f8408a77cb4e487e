/* Division by a block's scale. What depends on the scale alone is worked out once a block. */
#include "ir/arithmetic.h"

#include "base/numbers.h"

#include <float.h>

bool scale_has_exact_reciprocal(const format *scale)
{
    return scale->mantissa_bits == 0 && format_least_positive(scale) >= 0x1p-127;
}

/* The power of two that takes a scale of 2^-127 or more into [1, 2). */
static lane normalizer_of(lane_program *l, lane scale)
{
    lane power = lane_with(l, LANE_AND, lane_bits(l, scale), carrier_of(TYPE_F32).infinity);
    lane inverse = lane_binary(l, LANE_SUB, lane_integer(l, TYPE_I32, 254 << 23), power);
    return lane_from_bits(l, lane_with(l, LANE_SMAX, inverse, 1 << 22));
}

static lane reciprocal_of(lane_program *l, lane value)
{
    return lane_binary(l, LANE_FDIV, lane_real(l, lane_type_of(l, value), 1), value);
}

/* The codes of powers mirror around that of 1, and NaN's wraps round to itself. */
static lane reciprocal_of_power(lane_program *l, const format *f, lane code)
{
    lane mirrored = lane_binary(l, LANE_SUB, lane_integer(l, TYPE_I32, 2 * (int64_t)f->bias), code);
    return lane_decode(l, f, lane_with(l, LANE_AND, mirrored, (int64_t)low_bits(f->bits)));
}

/* The product stops at f32's largest value. */
static lane divisor_of(lane_program *l, lane scale, lane tensor_scale)
{
    if (!tensor_scale)
        return scale;
    lane product = lane_binary(l, LANE_FMUL, scale, tensor_scale),
         largest = lane_real(l, TYPE_F32, FLT_MAX);
    return lane_select(l, lane_binary(l, LANE_FLESS, largest, product), largest, product);
}

lane lane_scale_form(lane_program *l, const format *f, lane code, lane tensor_scale,
                     scale_form form)
{
    lane scale = lane_decode(l, f, code), divisor = divisor_of(l, scale, tensor_scale);
    switch (form) {
    case SCALE_ITSELF:
        break;
    case SCALE_CODE:
        return lane_from_bits(l, code);
    case SCALE_RECIPROCAL:
        if (tensor_scale)
            return lane_binary(l, LANE_FDIV, reciprocal_of(l, tensor_scale), scale);
        return f->kind == FORMAT_POWER ? reciprocal_of_power(l, f, code) : reciprocal_of(l, scale);
    case SCALE_MINUS_NORMALIZER:
        return lane_negated(l, normalizer_of(l, divisor));
    case SCALE_NORMALIZED:
        return lane_binary(l, LANE_FMUL, divisor, normalizer_of(l, divisor));
    case SCALE_MINUS_NORMALIZED_RECIPROCAL:
        return lane_negated(
            l, reciprocal_of(l, lane_scale_form(l, f, code, tensor_scale, SCALE_NORMALIZED)));
    }
    return divisor;
}

/* A quotient below 2^-100 may be off in its last bits. These roundings cannot tell. */
static bool ignores_tiny_errors(const format *f)
{
    return !f->table && f->kind != FORMAT_POSIT && f->round != ROUND_UP && f->round != ROUND_DOWN &&
           f->round != ROUND_ODD && format_least_positive(f) >= 0x1p-64;
}

/* Nothing overflows if a scale that saturates is at least 1, and any other fits its block. */
bool scale_allows_correcting(const spec *target, const format *element)
{
    return format_largest(&target->scale) >= 1 && scale_peaks_are_in_range(target) &&
           ignores_tiny_errors(element);
}

/* The product with the rounded reciprocal, corrected once by its remainder, is the rounded quotient
 * (Brisebarre, Muller and Raina, 2004). The signs are arranged so that zeros keep theirs. */
lane lane_divide_by_correcting(lane_program *l, lane x, lane minus_normalizer, lane normalized,
                               lane minus_reciprocal)
{
    lane minus_x = lane_binary(l, LANE_FMUL, x, minus_normalizer);
    lane estimate = lane_binary(l, LANE_FMUL, minus_x, minus_reciprocal);
    lane excess = lane_emit(l, LANE_FMA, TYPE_F32, estimate, normalized, minus_x);
    return lane_emit(l, LANE_FMA, TYPE_F32, excess, minus_reciprocal, estimate);
}
