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

/* Of the values below the largest, the one that is nearest to it. */
static double second_largest(const reference_format *r, double largest)
{
    if (!r->f.table)
        return reference_decode(r, r->largest_code - 1);
    double found = -INFINITY;
    for (int code = 0; code < r->f.table->count; code++) {
        double value = reference_decode(r, (uint64_t)code);
        found = value < largest && value > found ? value : found;
    }
    return found;
}

int reference_count_peaks(const spec *type)
{
    if (!type->searches)
        return type->peak_count ? type->peak_count : 1;
    return type->scale.mantissa_bits == 0 ? 3 : type->rule == RULE_MINMAX ? 9 : 17;
}

static double peak_of(const reference_spec *r, int peak)
{
    const spec *type = &r->type;
    bool has_range = type->rule == RULE_MINMAX;
    double largest = has_range ? ldexp(1, type->element.bits) - 1
                               : reference_decode(&r->element, r->element.largest_code);
    double first = type->peak_count ? type->peaks[0] : largest, ratio = peak == 1 ? 0.5 : 2;
    if (peak == 0 || !type->searches)
        return peak ? type->peaks[peak] : first;
    if (type->scale.mantissa_bits) {
        double step = has_range ? 1 / largest : 1 - second_largest(&r->element, largest) / largest;
        double length =
            fmax(fmin((double)type->block.rows * (double)type->block.columns, 1024), 16);
        double low = fmax(1 - 1.25 * step, 0.5);
        double high = 1 + (logb(length) - 2.5) / ldexp(1, type->element.bits - 1);
        ratio = low + (high - low) * (peak - 1) / (reference_count_peaks(type) - 2);
    }
    return (float)fmax(fmin(first * ratio, FLT_MAX), FLT_TRUE_MIN);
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
        return rounded(rounded(of.high - of.low, wide) / peak, wide);
    case RULE_ABSMAX:
    case RULE_MSE:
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

/* How many steps of the scale the block reaches on one side of 0. NaN if that has no answer. */
static double steps_reached(const reference_spec *r, const double *values, int64_t count,
                            double scale, double side, bool wide)
{
    double reach = 0;
    for (int64_t i = 0; i < count && !isnan(reach); i++)
        reach = side * values[i] <= reach ? reach : side * values[i];
    double steps = nearbyint(rounded((isnan(reach) ? 0 : reach) / scale, wide));
    return isnan(steps) ? steps : fmax(fmin(steps, ldexp(1, r->element.f.bits) - 1), 0);
}

uint64_t reference_zero(const reference_spec *r, const double *values, int64_t count, double scale,
                        int candidate, bool wide)
{
    double lowest = -(double)r->element.sign_code, largest = (double)r->element.largest_code;
    double down = steps_reached(r, values, count, scale, -1, wide),
           up = steps_reached(r, values, count, scale, 1, wide);
    if (r->type.rule != RULE_MINMAX)
        return 0;
    double low = isnan(down) ? 0 : lowest + down,
           high = isnan(up) ? largest + lowest : largest - up;
    const double zeros[] = {low, high, floor((low + high) / 2)};
    return reference_encode(&r->zero, zeros[candidate], 0);
}

double reference_tensor_scale(const reference_spec *r, const double *values, int64_t count,
                              bool wide)
{
    range of = range_of(values, count);
    double peak = peak_of(r, 0), largest = fmax(of.high, -of.low);
    for (int i = 1; i < reference_count_peaks(&r->type); i++)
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
