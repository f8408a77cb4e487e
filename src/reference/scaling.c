/* The scale rules, scaled casts and rotations. */
#include "reference/reference.h"

#include <float.h>
#include <math.h>

/* A double has over twice f32's precision, so rounding its result gives the f32 operation's. */
static double rounded(double result, bool wide)
{
    return wide ? result : (float)result;
}

reference_spec reference_spec_of(const spec *type)
{
    reference_spec r = {.element = reference_format_of(&type->element), .type = *type};
    if (type->scaled) {
        r.scale = reference_format_of(&type->scale);
        r.scale.f.overflow = OVERFLOW_SATURATE;
        r.zero = reference_format_of(&(format){.kind = FORMAT_INTEGER,
                                               .bits = type->element.bits > 8 ? 16 : 8,
                                               .is_signed = type->element.is_signed});
    }
    return r;
}

double reference_divisor(const reference_spec *r, reference_block by)
{
    double product = rounded(by.scale * by.tensor_scale, false);
    return r->type.has_tensor_scale && product > FLT_MAX ? FLT_MAX : product;
}

uint64_t reference_encode_scaled(const reference_spec *r, reference_block by, double x, bool wide,
                                 uint32_t random)
{
    double reciprocal = rounded(rounded(1 / by.tensor_scale, false) / by.scale, false);
    double quotient =
        rounded(r->type.uses_reciprocal ? x * reciprocal : x / reference_divisor(r, by), wide);
    if (isinf(quotient) && isfinite(x))
        quotient = copysign(DBL_MAX, quotient);
    return reference_encode_from(&r->element, quotient, by.zero, random);
}

double reference_decode_scaled(const reference_spec *r, reference_block by, uint64_t code,
                               bool wide)
{
    double value = reference_decode(&r->element, code);
    if (by.zero != 0)
        value = rounded(value - ldexp(by.zero, -r->element.f.bias), false);
    return rounded(value * reference_divisor(r, by), wide);
}

static double peak_of(const reference_spec *r, int peak)
{
    return r->type.peak_count ? r->type.peaks[peak]
                              : reference_decode(&r->element, r->element.largest_code);
}

typedef struct range {
    double low, high; /* Of the finite values, and of 0. */
    bool has_special;
} range;

static range range_of(const double *values, int64_t count)
{
    range found = {0};
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(values[i]))
            found.has_special = true;
        else if (values[i] < found.low)
            found.low = values[i];
        else if (values[i] > found.high)
            found.high = values[i];
    }
    return found;
}

static double scale_by_rule(const reference_spec *r, range of, double peak, double tensor_scale,
                            bool wide)
{
    double largest = fmax(of.high, -of.low) + 0.0;
    double power = largest == 0 ? 0 : fmin(ldexp(1, ilogb(largest) - ilogb(peak)), 0x1p500);
    double mantissa = largest == 0 ? 1 : ldexp(largest, -ilogb(largest));
    switch (r->type.rule) {
    case RULE_FLOOR:
        return power;
    case RULE_FIT:
        return largest <= peak * power ? power : 2 * power;
    case RULE_CEIL:
        return mantissa > 1 ? 2 * power : power;
    case RULE_EVEN:
        return mantissa >= 2 - ldexp(1, -1 - r->element.f.mantissa_bits) ? 2 * power : power;
    case RULE_MINMAX:
        return rounded(rounded(of.high - of.low, wide) / (ldexp(1, r->element.f.bits) - 1), wide);
    case RULE_ABSMAX:
        break;
    }
    return rounded(rounded(fabs(largest) / peak, wide) / tensor_scale, wide);
}

uint64_t reference_scale(const reference_spec *r, const double *values, int64_t count, int peak,
                         double tensor_scale, bool wide)
{
    range of = range_of(values, count);
    double scale = scale_by_rule(r, of, peak_of(r, peak), tensor_scale, wide);
    if (of.has_special || isnan(scale))
        return r->scale.nan_code;
    uint64_t least_code = r->scale.f.flushes_subnormals ? UINT64_C(1) << r->scale.f.mantissa_bits
                                                        : r->scale.f.kind != FORMAT_POWER;
    double least = fmax(fmax(reference_decode(&r->scale, least_code), 0x1p-127), r->type.min_scale);
    return reference_encode(&r->scale, fmax(scale, least), 0);
}

uint64_t reference_zero(const reference_spec *r, const double *values, int64_t count, double scale,
                        bool wide)
{
    double low = 0;
    for (int64_t i = 0; i < count && !isnan(low); i++)
        low = values[i] >= low ? low : values[i];
    double steps = nearbyint(rounded((isnan(low) ? 0 : low) / scale, wide)),
           lowest = -(double)r->element.sign_code;
    if (r->type.rule != RULE_MINMAX || isnan(steps))
        return 0;
    return reference_encode(&r->zero,
                            fmax(fmin(lowest - steps, (double)r->element.largest_code), lowest), 0);
}

double reference_tensor_scale(const reference_spec *r, const double *values, int64_t count,
                              bool wide)
{
    range of = range_of(values, count);
    double peak = peak_of(r, 0), largest = fmax(of.high, -of.low);
    for (int i = 1; i < r->type.peak_count; i++)
        peak = fmin(peak, peak_of(r, i));
    double reach = rounded(peak * reference_decode(&r->scale, r->scale.largest_code), false);
    return largest == 0
               ? 1
               : rounded(fmin(fmax(rounded(largest / reach, wide), 0x1p-100), FLT_MAX), false);
}

void reference_rotate(double *values, int length, int64_t stride)
{
    for (int span = 1; span < length; span *= 2) {
        for (int i = 0; i < length; i++) {
            if (i & span)
                continue;
            float a = (float)values[i * stride], b = (float)values[(i + span) * stride];
            values[i * stride] = a + b;
            values[(i + span) * stride] = a - b;
        }
    }
    for (int i = 0; i < length; i++)
        values[i * stride] = (float)values[i * stride] * (float)sqrt(1.0 / length);
}
