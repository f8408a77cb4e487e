/* The bit-defined accumulators, one result at a time. */
#include "reference/reference.h"

#include <float.h>
#include <math.h>

/* Of the two doubles around x + y, the odd one. No format can tell it from the exact sum. */
static double sum_to_odd(double x, double y)
{
    double larger = fabs(x) < fabs(y) ? y : x, smaller = fabs(x) < fabs(y) ? x : y;
    double sum = larger + smaller, lost = smaller - (sum - larger);
    if (!isfinite(sum) || lost == 0)
        return sum;
    int exponent = 0;
    bool is_odd = fmod(ldexp(frexp(sum, &exponent), DBL_MANT_DIG), 2) != 0;
    return is_odd ? sum : nextafter(sum, lost > 0 ? INFINITY : -INFINITY);
}

double reference_accumulate(const reference_format *r, double c, double a, double b, uint64_t seed,
                            uint64_t index, int64_t k)
{
    uint64_t high = (uint32_t)((uint64_t)(k + 1) * 2654435769U);
    return reference_decode(
        r, reference_encode(r, sum_to_odd(c, a * b), reference_random(seed, index + (high << 32))));
}

static int exponent_in(const format *f, double x)
{
    return ilogb(x) > 1 - f->bias ? ilogb(x) : 1 - f->bias;
}

static double cut_to_multiple(double x, int exponent)
{
    return ldexp(trunc(ldexp(x, -exponent)), exponent);
}

double reference_accumulate_fused(int bits, double c, const format *formats[2], const double *a,
                                  const double *b, int count)
{
    double plain = c;
    for (int i = 0; i < count; i++)
        plain += a[i] * b[i];
    if (!isfinite(plain))
        return plain;

    int top = c != 0 ? exponent_in(&spec_f32.element, c) : -1000;
    for (int i = 0; i < count; i++) {
        int exponent =
            a[i] * b[i] != 0 ? exponent_in(formats[0], a[i]) + exponent_in(formats[1], b[i]) : top;
        top = exponent > top ? exponent : top;
    }
    double sum = 0 + cut_to_multiple(c, top - bits);
    for (int i = 0; i < count; i++)
        sum += cut_to_multiple(a[i] * b[i], top - bits);
    if (sum == 0)
        return 0;
    sum = cut_to_multiple(cut_to_multiple(sum, ilogb(sum) - (bits < 23 ? bits : 23)), -149);
    return fabs(sum) > FLT_MAX ? copysign(INFINITY, sum) : sum;
}
