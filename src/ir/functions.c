/* exp, log2, tanh and erf on f32. They only add, multiply and divide, with no fused step, so every
 * device gives the same bits. */
#include "ir/arithmetic.h"

#include "base/numbers.h"
#include "ir/polynomials.h"

#include <math.h>

static lane real(lane_program *l, float number)
{
    return lane_real(l, TYPE_F32, number);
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

static lane is_less(lane_program *l, lane a, lane b)
{
    return lane_binary(l, LANE_FLESS, a, b);
}

static lane polynomial(lane_program *l, const float *terms, size_t count, lane x)
{
    lane sum = real(l, terms[--count]);
    while (count > 0)
        sum = plus(l, times(l, sum, x), real(l, terms[--count]));
    return sum;
}

#define POLYNOMIAL(l, terms, x) polynomial(l, terms, COUNT_OF(terms), x)

/* The power comes in two halves, so that each is normal. */
lane lane_exp(lane_program *l, lane x)
{
    x = lane_extremum(l, true, lane_extremum(l, false, x, real(l, EXP_MOST)), real(l, EXP_LEAST));
    lane shifter = real(l, 0x1.8p23F), sum = plus(l, times(l, x, real(l, LOG2_E)), shifter);
    lane whole = minus(l, sum, shifter);
    lane rest = minus(l, minus(l, x, times(l, whole, real(l, LN2_HIGH))),
                      times(l, whole, real(l, LN2_LOW)));
    lane near_one = times(l, POLYNOMIAL(l, exp_terms, rest), times(l, rest, rest));
    near_one = plus(l, plus(l, near_one, rest), real(l, 1));

    lane exponent = lane_binary(l, LANE_SUB, lane_bits(l, sum), lane_bits(l, shifter));
    lane half = lane_with(l, LANE_SAR, exponent, 1);
    return times(l, times(l, near_one, lane_power_of_two(l, half)),
                 lane_power_of_two(l, lane_binary(l, LANE_SUB, exponent, half)));
}

lane lane_finish_logarithm(lane_program *l, lane magnitude, lane ordinary)
{
    lane value = lane_from_bits(l, magnitude);
    return lane_select(l, lane_with(l, LANE_EQUAL, magnitude, 0), real(l, -INFINITY),
                       lane_select(l, lane_is_special(l, value), value, ordinary));
}

lane lane_log2(lane_program *l, lane x)
{
    lane magnitude = lane_magnitude(l, x), bits = lane_normalized(l, magnitude);
    lane exponent =
        lane_with(l, LANE_SAR, lane_with(l, LANE_SUB, bits, bits_of_float(SQRT_HALF)), 23);
    lane f = minus(
        l, lane_from_bits(l, lane_binary(l, LANE_SUB, bits, lane_with(l, LANE_SHL, exponent, 23))),
        real(l, 1));
    lane square = times(l, f, f);
    lane rest = minus(l, times(l, times(l, POLYNOMIAL(l, log_terms, f), f), square),
                      times(l, square, real(l, 0.5F)));
    lane sum = plus(l, times(l, rest, real(l, LOG2_E_LESS_1)), times(l, f, real(l, LOG2_E_LESS_1)));
    sum = plus(l, plus(l, plus(l, sum, rest), f), lane_convert(l, exponent, TYPE_F32));
    return lane_select(l, is_less(l, x, real(l, 0)), real(l, NAN),
                       lane_finish_logarithm(l, magnitude, sum));
}

static lane odd_function(lane_program *l, lane x, float split, lane small, lane large)
{
    lane size = lane_from_bits(l, lane_magnitude(l, x));
    lane result = lane_magnitude(l, lane_select(l, is_less(l, size, real(l, split)), small, large));
    return lane_from_bits(
        l, lane_binary(l, LANE_OR, result, lane_with(l, LANE_AND, lane_bits(l, x), INT32_MIN)));
}

lane lane_tanh(lane_program *l, lane x)
{
    lane a = lane_from_bits(l, lane_magnitude(l, x)), square = times(l, a, a);
    lane small = plus(l, times(l, times(l, POLYNOMIAL(l, tanh_terms, square), square), a), a);
    lane gap =
        lane_binary(l, LANE_FDIV, real(l, 2), plus(l, lane_exp(l, plus(l, a, a)), real(l, 1)));
    return odd_function(l, x, TANH_SPLIT, small, minus(l, real(l, 1), gap));
}

lane lane_erf(lane_program *l, lane x)
{
    lane a = lane_extremum(l, false, lane_from_bits(l, lane_magnitude(l, x)), real(l, ERF_END));
    lane small = plus(l, times(l, POLYNOMIAL(l, erf_terms, times(l, a, a)), a), a);
    lane power = plus(l, times(l, POLYNOMIAL(l, erfc_terms, a), a), a);
    return odd_function(l, x, ERF_SPLIT, small,
                        minus(l, real(l, 1), lane_exp(l, lane_negated(l, power))));
}
