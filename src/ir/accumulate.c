/* One step of a bit-defined accumulator. Sums and factors are f32 values. */
#include "ir/arithmetic.h"

#include "base/numbers.h"

#include <float.h>
#include <math.h>

enum { NO_EXPONENT = -2000, LEAST_EXPONENT = -300 };

static int precision_of(const format *f)
{
    return f->table ? 24 : f->kind == FORMAT_INTEGER ? f->bits : f->mantissa_bits + 1;
}

static double largest_product(const format *a, const format *b)
{
    return fmax(format_largest(a), -format_lowest(a)) * fmax(format_largest(b), -format_lowest(b));
}

static bool products_fit_f32(const format *a, const format *b)
{
    return precision_of(a) + precision_of(b) <= 24 && largest_product(a, b) <= 0x1p100 &&
           format_least_positive(a) * format_least_positive(b) >= 0x1p-80;
}

static lane multiply_in(lane_program *l, lane_type type, lane a, lane b)
{
    return lane_binary(l, LANE_FMUL, lane_convert(l, a, type), lane_convert(l, b, type));
}

/* Knuth's two-sum. The error is NaN if the sum is not finite. */
static lane error_of_sum(lane_program *l, lane x, lane y, lane sum)
{
    lane from_y = lane_binary(l, LANE_FSUB, sum, x);
    lane lost_of_x = lane_binary(l, LANE_FSUB, x, lane_binary(l, LANE_FSUB, sum, from_y));
    return lane_binary(l, LANE_FADD, lost_of_x, lane_binary(l, LANE_FSUB, y, from_y));
}

/* Rounded to odd, a sum rounds on to any precision at least two bits shorter as the exact one
 * would. Of the error, only the sign counts. */
static lane to_odd(lane_program *l, lane sum, lane error)
{
    lane_type type = lane_type_of(l, sum);
    lane is_inexact = lane_binary(l, LANE_FLESS, lane_real(l, type, 0),
                                  lane_from_bits(l, lane_magnitude(l, error)));
    lane went_past =
        lane_with(l, LANE_SHR, lane_binary(l, LANE_XOR, lane_bits(l, sum), lane_bits(l, error)),
                  lane_type_bits(type) - 1);
    lane odd = lane_with(l, LANE_OR, lane_binary(l, LANE_SUB, lane_bits(l, sum), went_past), 1);
    return lane_select(l, is_inexact, lane_from_bits(l, odd), sum);
}

static lane add_to_odd(lane_program *l, lane x, lane y)
{
    lane sum = lane_binary(l, LANE_FADD, x, y);
    return to_odd(l, sum, error_of_sum(l, x, y, sum));
}

/* Boldo and Muller's exact error of a fused multiply-add, for factors that cannot underflow. */
static lane multiply_add_to_odd(lane_program *l, lane a, lane b, lane c)
{
    lane result = lane_multiply_add(l, a, b, c), high = lane_binary(l, LANE_FMUL, a, b);
    lane low = lane_multiply_add(
        l, a, b, lane_from_bits(l, lane_with(l, LANE_XOR, lane_bits(l, high), INT32_MIN)));
    lane rest = lane_binary(l, LANE_FADD, c, low), near = lane_binary(l, LANE_FADD, high, rest);
    lane gap = lane_binary(l, LANE_FADD, lane_binary(l, LANE_FSUB, near, result),
                           error_of_sum(l, high, rest, near));
    return to_odd(l, result, lane_binary(l, LANE_FADD, gap, error_of_sum(l, c, low, rest)));
}

lane lane_multiply_add(lane_program *l, lane a, lane b, lane c)
{
    if (l->traits.has_fma)
        return lane_emit(l, LANE_FMA, TYPE_F32, a, b, c);
    return lane_convert(
        l, add_to_odd(l, multiply_in(l, TYPE_F64, a, b), lane_convert(l, c, TYPE_F64)), TYPE_F32);
}

static bool is_plain_f32(const format *f)
{
    return memcmp(f, &spec_f32.element, sizeof *f) == 0;
}

static bool rounds_from_f32(const format *f)
{
    return precision_of(f) + 2 + (f->round == ROUND_STOCHASTIC ? f->random_bits : 0) <= 24;
}

/* A stochastic cast first rounds to nearest, rbits below its last place. That may be f32's own. */
static bool rounds_first_to_f32(const format *f)
{
    return f->kind == FORMAT_FLOAT && f->round == ROUND_STOCHASTIC && f->bias == 127 &&
           f->mantissa_bits + f->random_bits == 23 && format_largest(f) < 0x1.fffp127;
}

bool accumulating_is_faster_in_range(const format *f, const known_value pair[2], lane_traits traits)
{
    if (rounds_first_to_f32(f))
        return traits.has_fma;
    return traits.has_fma && rounds_from_f32(f) &&
           !(pair[0].is_unscaled && pair[1].is_unscaled &&
             products_fit_f32(pair[0].format, pair[1].format));
}

static lane exact_sum(lane_program *l, const format *f, const known_value pair[2], lane sum,
                      bool are_in_range)
{
    const format *a = pair[0].format, *b = pair[1].format;
    if (are_in_range && rounds_first_to_f32(f))
        return lane_multiply_add(l, pair[0].value, pair[1].value, sum);
    if (are_in_range && precision_of(a) + precision_of(b) > 24)
        return multiply_add_to_odd(l, pair[0].value, pair[1].value, sum);
    bool in_f32 = are_in_range || (rounds_from_f32(f) && pair[0].is_unscaled &&
                                   pair[1].is_unscaled && products_fit_f32(a, b));
    lane_type type = in_f32 ? TYPE_F32 : TYPE_F64;
    return add_to_odd(l, multiply_in(l, type, pair[0].value, pair[1].value),
                      lane_convert(l, sum, type));
}

lane lane_accumulate(lane_program *l, const format *f, const known_value pair[2], lane sum,
                     lane step, bool are_in_range)
{
    if (is_plain_f32(f))
        return lane_multiply_add(l, pair[0].value, pair[1].value, sum);
    return lane_decode(
        l, f,
        lane_encode(l, f,
                    (cast_input){.value = exact_sum(l, f, pair, sum, are_in_range), .step = step}));
}

/* ---- The fused accumulator ---- */

static lane exponent_of(lane_program *l, known_value x)
{
    int least = 1 - x.format->bias;
    lane magnitude = lane_magnitude(l, x.value);
    lane field =
        lane_with(l, LANE_SAR, least < -126 ? lane_normalized(l, magnitude) : magnitude, 23);
    return lane_select(l, lane_with(l, LANE_EQUAL, magnitude, 0),
                       lane_integer(l, TYPE_I32, NO_EXPONENT),
                       lane_with(l, LANE_SMAX, lane_with(l, LANE_SUB, field, 127), least));
}

static lane power_of_two(lane_program *l, lane_type type, lane exponent)
{
    carrier to = carrier_of(type);
    lane field = lane_with(l, LANE_ADD, lane_with(l, LANE_SMIN, exponent, to.bias), to.bias);
    return lane_from_bits(
        l, lane_with(l, LANE_SHL, lane_convert(l, field, to.integer), to.mantissa_bits));
}

static lane cut_to_integer(lane_program *l, lane_type type, lane x)
{
    return lane_emit(l, LANE_TO_INTEGER, type, x, 0, 0);
}

/* Toward zero, to so many fraction bits and to a multiple of 2^-149. */
static lane cut_to_f32(lane_program *l, lane x, int fraction_bits)
{
    lane cut = lane_with(l, LANE_AND, lane_bits(l, x), ~(int64_t)low_bits(52 - fraction_bits));
    lane size = lane_from_bits(l, lane_magnitude(l, cut));
    lane rounded = lane_bits(l, lane_convert(l, lane_from_bits(l, cut), TYPE_F32));
    lane subnormal = cut_to_integer(
        l, TYPE_I32, lane_binary(l, LANE_FMUL, size, lane_real(l, TYPE_F64, 0x1p149)));
    subnormal = lane_binary(l, LANE_OR, subnormal, lane_with(l, LANE_AND, rounded, INT32_MIN));
    return lane_from_bits(
        l, lane_select(l, lane_binary(l, LANE_FLESS, size, lane_real(l, TYPE_F64, FLT_MIN)),
                       subnormal, rounded));
}

/* Terms are counted in steps of 2^(top - bits), and each is below 2^(bits + 2) of them. */
static lane add_cut_terms(lane_program *l, const accumulator *a, const lane *products, lane sum,
                          lane top)
{
    lane_type counts = a->bits <= 28 ? TYPE_I32 : TYPE_I64;
    int safe_terms = counts == TYPE_I32 ? 1 << (29 - a->bits) : LARGEST_GROUP;
    lane shift = lane_binary(l, LANE_SUB, lane_integer(l, TYPE_I32, a->bits), top);
    /* In f32 this stops short only where every product is zero. */
    lane to_steps = power_of_two(l, lane_type_of(l, products[0]), shift);

    lane own =
        cut_to_integer(l, counts, multiply_in(l, TYPE_F64, sum, power_of_two(l, TYPE_F64, shift)));
    lane total = lane_convert(l, own, TYPE_F64);
    for (int first = 0; first < a->group; first += safe_terms) {
        lane steps = lane_integer(l, counts, 0);
        for (int i = first; i < min64(first + safe_terms, a->group); i++)
            steps = lane_binary(
                l, LANE_ADD, steps,
                cut_to_integer(l, counts, lane_binary(l, LANE_FMUL, products[i], to_steps)));
        total = lane_binary(l, LANE_FADD, total, lane_convert(l, steps, TYPE_F64));
    }
    return lane_binary(l, LANE_FMUL, total,
                       power_of_two(l, TYPE_F64, lane_with(l, LANE_SUB, top, a->bits)));
}

lane lane_accumulate_fused(lane_program *l, const accumulator *a, const known_value (*pairs)[2],
                           lane sum)
{
    bool in_f32 = products_fit_f32(pairs[0][0].format, pairs[0][1].format);
    lane_type type = in_f32 ? TYPE_F32 : TYPE_F64;
    lane products[LARGEST_GROUP] = {0}, rough = lane_real(l, type, 0);
    lane top = lane_with(l, LANE_SMAX, exponent_of(l, (known_value){sum, &spec_f32.element}),
                         LEAST_EXPONENT);
    for (int i = 0; i < a->group; i++) {
        top = lane_binary(
            l, LANE_SMAX, top,
            lane_binary(l, LANE_ADD, exponent_of(l, pairs[i][0]), exponent_of(l, pairs[i][1])));
        products[i] = multiply_in(l, type, pairs[i][0].value, pairs[i][1].value);
        rough = lane_binary(l, LANE_FADD, rough, products[i]);
    }
    lane finite = cut_to_f32(l, add_cut_terms(l, a, products, sum, top), (int)min64(a->bits, 23));

    /* In f64 the rough sum cannot overflow, so it is infinite or NaN just as IEEE 754 has it. */
    rough =
        lane_binary(l, LANE_FADD, lane_convert(l, rough, TYPE_F64), lane_convert(l, sum, TYPE_F64));
    lane is_finite = lane_binary(l, LANE_FLESS, lane_from_bits(l, lane_magnitude(l, rough)),
                                 lane_real(l, TYPE_F64, INFINITY));
    return lane_select(l, is_finite, finite, lane_convert(l, rough, TYPE_F32));
}
