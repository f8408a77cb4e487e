/* The differentiable gradient estimator (arXiv 2501.17116). It works in f64, where the distance
 * from a midpoint is exact and short series are enough. */
#include "ir/arithmetic.h"

#include <math.h>

enum { LOGARITHM_TERMS = 6, EXPONENTIAL_TERMS = 9 };

static lane real(lane_program *l, double number)
{
    return lane_real(l, TYPE_F64, number);
}

static lane plus(lane_program *l, lane a, lane b)
{
    return lane_binary(l, LANE_FADD, a, b);
}

static lane minus(lane_program *l, lane a, lane b)
{
    return lane_binary(l, LANE_FSUB, a, b);
}

static lane times(lane_program *l, lane a, lane b)
{
    return lane_binary(l, LANE_FMUL, a, b);
}

static lane over(lane_program *l, lane a, lane b)
{
    return lane_binary(l, LANE_FDIV, a, b);
}

static lane lesser(lane_program *l, lane a, lane b)
{
    return lane_select(l, lane_binary(l, LANE_FLESS, a, b), a, b);
}

/* For a positive, normal x: its exponent, and the series of atanh for a mantissa near 1. */
static lane log2_of(lane_program *l, lane x)
{
    lane offset = lane_binary(l, LANE_SUB, lane_bits(l, x), lane_bits(l, real(l, M_SQRT1_2)));
    lane exponent = lane_with(l, LANE_SAR, offset, 52);
    lane mantissa = lane_from_bits(
        l, lane_binary(l, LANE_SUB, lane_bits(l, x), lane_with(l, LANE_SHL, exponent, 52)));
    lane ratio = over(l, minus(l, mantissa, real(l, 1)), plus(l, mantissa, real(l, 1)));
    lane series = real(l, 0);
    for (int term = LOGARITHM_TERMS - 1; term >= 0; term--)
        series = plus(l, times(l, series, times(l, ratio, ratio)),
                      real(l, 2 * M_LOG2E / (2 * term + 1)));
    return plus(l, lane_convert(l, lane_convert(l, exponent, TYPE_I32), TYPE_F64),
                times(l, series, ratio));
}

/* Adding 1.5 * 2^52 leaves the nearest integer in the low bits. */
static lane exp2_of(lane_program *l, lane x)
{
    x = lesser(l, x, real(l, 1000));
    x = lane_select(l, lane_binary(l, LANE_FLESS, x, real(l, -1000)), real(l, -1000), x);
    lane sum = plus(l, x, real(l, 0x1.8p52));
    lane rest = times(l, minus(l, x, minus(l, sum, real(l, 0x1.8p52))), real(l, M_LN2));
    lane series = real(l, 1);
    for (int term = EXPONENTIAL_TERMS - 1; term > 0; term--)
        series = plus(l, times(l, series, times(l, rest, real(l, 1.0 / term))), real(l, 1));
    return lane_from_bits(l, lane_binary(l, LANE_ADD, lane_bits(l, series),
                                         lane_with(l, LANE_SHL, lane_bits(l, sum), 52)));
}

static lane neighbour(lane_program *l, format f, rounding mode, lane x)
{
    f.round = mode;
    f.random_bits = 0;
    f.overflow = OVERFLOW_SATURATE;
    f.flushes_subnormals = false;
    lane code = lane_encode(l, &f, (cast_input){.value = x, .is_finite = true});
    return lane_convert(l, lane_decode(l, &f, code), TYPE_F64);
}

lane lane_estimate_gradient(lane_program *l, const format *f, lane x, lane k, lane limit)
{
    lane low = neighbour(l, *f, ROUND_DOWN, x), high = neighbour(l, *f, ROUND_UP, x);
    x = lane_convert(l, x, TYPE_F64);
    lane distance = over(l, minus(l, minus(l, x, low), minus(l, high, x)), minus(l, high, low));
    /* One of the format's own values lies at the end of an interval. */
    distance = lane_select(l, lane_binary(l, LANE_FLESS, low, high),
                           lane_elementwise(l, OP_ABS, distance, 0), real(l, 1));

    lane root = over(l, real(l, 1), lane_convert(l, k, TYPE_F64));
    lane logarithm = lane_select(l, lane_binary(l, LANE_FLESS, distance, real(l, 0x1p-1022)),
                                 real(l, -1e100), log2_of(l, distance));
    lane slope = times(l, exp2_of(l, times(l, logarithm, minus(l, root, real(l, 1)))), root);
    slope = lesser(l, slope, lane_convert(l, limit, TYPE_F64));

    lane is_outside =
        lane_binary(l, LANE_OR, lane_binary(l, LANE_FLESS, x, real(l, format_lowest(f))),
                    lane_binary(l, LANE_FLESS, real(l, format_largest(f)), x));
    slope = lane_select(l, is_outside, real(l, 0), lane_select(l, lane_is_nan(l, x), x, slope));
    return lane_convert(l, slope, TYPE_F32);
}
