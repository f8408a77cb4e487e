/* Posits and HiFloat8, whose mantissas shrink as their exponents grow. */
#include "ir/arithmetic.h"

#include "base/numbers.h"

#include <math.h>

enum { WIDTH = 23, BIAS = 127 };

static lane integer(lane_program *l, int64_t value)
{
    return lane_integer(l, TYPE_I32, value);
}

/* The bits of a magnitude as an f32, between two limits. An f64 is rounded to odd, which leaves
 * later roundings as they would have been. */
static lane clamped_bits(lane_program *l, lane value, double least, double most)
{
    lane_type type = lane_type_of(l, value);
    lane bits = lane_binary(l, LANE_SMAX, lane_magnitude(l, value),
                            lane_bits(l, lane_real(l, type, least)));
    bits = lane_binary(l, LANE_SMIN, bits, lane_bits(l, lane_real(l, type, most)));
    if (type == TYPE_F32)
        return bits;
    lane is_inexact =
        lane_with(l, LANE_UMIN, lane_with(l, LANE_AND, bits, (int64_t)low_bits(52 - WIDTH)), 1);
    bits = lane_with(l, LANE_SUB, lane_with(l, LANE_SHR, bits, 52 - WIDTH),
                     (int64_t)(1023 - BIAS) << WIDTH);
    return lane_convert(l, lane_binary(l, LANE_OR, bits, is_inexact), TYPE_I32);
}

static lane is_negative(lane_program *l, lane value)
{
    return lane_with(l, LANE_LESS, lane_bits(l, value), 0);
}

static lane is_infinite(lane_program *l, cast_input input)
{
    lane judged = input.dividend ? input.dividend : input.value;
    return lane_with(l, LANE_EQUAL, lane_magnitude(l, judged),
                     carrier_of(lane_type_of(l, judged)).infinity);
}

static lane finish_code(lane_program *l, const format *f, cast_input input, lane is_nan, lane code)
{
    if (!input.is_finite)
        code = lane_select(l, is_nan, integer(l, (int64_t)format_nan_code(f)), code);
    return input.clears ? lane_select(l, input.clears, integer(l, 0), code) : code;
}

/* ---- Posits: a sign, a run of equal bits and its end, an exponent, and a mantissa ---- */

lane lane_decode_posit(lane_program *l, const format *f, lane code)
{
    lane word = lane_with(l, LANE_SHL, code, 32 - f->bits);
    lane fields = lane_with(
        l, LANE_SHL, lane_binary(l, LANE_SMAX, word, lane_binary(l, LANE_SUB, integer(l, 0), word)),
        1);
    lane ones = lane_with(l, LANE_SAR, fields, 31);
    /* The conversion finds the bit that ends the run. */
    lane after_run = lane_with(
        l, LANE_OR, lane_with(l, LANE_SHR, lane_binary(l, LANE_XOR, fields, ones), 16), 1);
    lane run = lane_binary(
        l, LANE_SUB, integer(l, BIAS + 15),
        lane_with(l, LANE_SHR, lane_bits(l, lane_convert(l, after_run, TYPE_F32)), WIDTH));
    lane regime = lane_binary(l, LANE_XOR, lane_binary(l, LANE_SUB, integer(l, 0), run), ones);
    lane rest = lane_binary(l, LANE_SHL, fields, lane_with(l, LANE_ADD, run, 1));
    lane bits = lane_binary(l, LANE_ADD, lane_with(l, LANE_SHL, regime, WIDTH + f->exponent_bits),
                            lane_with(l, LANE_SHR, rest, 32 - WIDTH - f->exponent_bits));
    bits = lane_binary(l, LANE_OR, lane_with(l, LANE_ADD, bits, BIAS << WIDTH),
                       lane_with(l, LANE_AND, word, INT32_MIN));
    lane zero_or_nan = lane_with(l, LANE_SAR, word, 31);
    return lane_from_bits(l,
                          lane_select(l, lane_with(l, LANE_EQUAL, fields, 0), zero_or_nan, bits));
}

/* The standard rounds the string of bits, and not the value. */
lane lane_encode_posit(lane_program *l, const format *f, cast_input input)
{
    lane bits = clamped_bits(l, input.value, format_least_positive(f), format_largest(f));
    bits = lane_with(l, LANE_SUB, bits, BIAS << WIDTH);
    lane regime = lane_with(l, LANE_SAR, bits, WIDTH + f->exponent_bits);
    lane rest =
        lane_with(l, LANE_SHR, lane_with(l, LANE_SHL, bits, 32 - WIDTH - f->exponent_bits), 2);
    lane start = lane_select(l, lane_with(l, LANE_LESS, bits, 0), integer(l, 1 << 30),
                             integer(l, INT32_MIN));
    lane word = lane_binary(l, LANE_OR, start, rest);
    lane more = lane_binary(l, LANE_XOR, regime, lane_with(l, LANE_SAR, regime, 31));

    lane fields = lane_with(l, LANE_SHR, lane_binary(l, LANE_SAR, word, more), 1);
    lane lost =
        lane_binary(l, LANE_AND, word,
                    lane_with(l, LANE_SUB, lane_binary(l, LANE_SHL, integer(l, 2), more), 1));
    fields = lane_binary(l, LANE_OR, fields, lane_with(l, LANE_UMIN, lost, 1));
    int drop = 32 - f->bits;
    lane is_odd = lane_with(l, LANE_AND, lane_with(l, LANE_SHR, fields, drop), 1);
    lane code = lane_with(l, LANE_SHR,
                          lane_binary(l, LANE_ADD, fields,
                                      lane_with(l, LANE_ADD, is_odd, (int64_t)low_bits(drop - 1))),
                          drop);

    code = lane_select(l, is_negative(l, input.value),
                       lane_binary(l, LANE_SUB, integer(l, INT64_C(1) << f->bits), code), code);
    code = lane_select(l, lane_with(l, LANE_EQUAL, lane_magnitude(l, input.value), 0),
                       integer(l, 0), code);
    lane is_nan = lane_is_nan(l, input.value);
    if (f->overflow != OVERFLOW_SATURATE)
        is_nan = lane_binary(l, LANE_OR, is_nan, is_infinite(l, input));
    return finish_code(l, f, input, is_nan, code);
}

/* ---- HiFloat8. ir/table.c has its layout ---- */

enum { HIF8_LEAST_NORMAL = -15, HIF8_LEAST = -22, HIF8_SIGN = 0x80 };

/* The four bits after the sign fix where eight codes start, and how their low bits divide. */
lane lane_decode_hif8(lane_program *l, const format *f, lane code)
{
    uint64_t starts[16], shifts[16];
    for (size_t top = 0; top < COUNT_OF(starts); top++) {
        starts[top] = bits_of_float(top ? f->table->values[8 * top] : 0x1p-23F);
        shifts[top] = WIDTH - (top == 0 ? 0 : top < 8 ? 3 : top < 12 ? 2 : 1);
    }
    lane top = lane_with(l, LANE_AND, lane_with(l, LANE_SHR, code, 3), 15);
    lane steps = lane_binary(l, LANE_SHL, lane_with(l, LANE_AND, code, 7),
                             lane_lookup(l, TYPE_I32, shifts, 16, top));
    lane exponent = lane_with(l, LANE_AND, steps, ~(int64_t)low_bits(WIDTH));
    lane falls = lane_with(l, LANE_EQUAL, lane_with(l, LANE_AND, code, 0x50), 0x50);
    steps = lane_select(
        l, falls, lane_binary(l, LANE_SUB, steps, lane_with(l, LANE_SHL, exponent, 1)), steps);
    lane bits = lane_binary(l, LANE_ADD, lane_lookup(l, TYPE_I32, starts, 16, top), steps);

    lane magnitude = lane_with(l, LANE_AND, code, HIF8_SIGN - 1),
         word = lane_with(l, LANE_SHL, code, 24);
    bits = lane_select(l, lane_with(l, LANE_EQUAL, magnitude, HIF8_INFINITY),
                       integer(l, carrier_of(TYPE_F32).infinity), bits);
    bits = lane_binary(l, LANE_OR, bits, lane_with(l, LANE_AND, word, INT32_MIN));
    return lane_from_bits(l, lane_select(l, lane_with(l, LANE_EQUAL, magnitude, 0),
                                         lane_with(l, LANE_SAR, word, 31), bits));
}

static lane exponent_of(lane_program *l, lane bits)
{
    return lane_with(l, LANE_SUB, lane_with(l, LANE_SHR, bits, WIDTH), BIAS);
}

static lane absolute(lane_program *l, lane a)
{
    return lane_binary(l, LANE_SMAX, a, lane_binary(l, LANE_SUB, integer(l, 0), a));
}

/* How many of an f32's mantissa bits do not fit beside an exponent of this magnitude. */
static lane dropped_bits(lane_program *l, lane size)
{
    lane dropped = integer(l, WIDTH - 3);
    for (int most = 3; most <= -HIF8_LEAST_NORMAL; most = 2 * most + 1)
        dropped = lane_binary(
            l, LANE_SUB, dropped,
            lane_with(l, LANE_SAR, lane_binary(l, LANE_SUB, integer(l, most), size), 31));
    return dropped;
}

lane lane_encode_hif8(lane_program *l, const format *f, cast_input input)
{
    uint64_t powers[16] = {0};
    for (int code = 0; code < HIF8_SIGN; code++) {
        int exponent = 0;
        if (frexpf(f->table->values[code], &exponent) == 0.5F && exponent > 0)
            powers[exponent - 1] = (uint64_t)code;
    }
    /* Infinity has the code that would follow the largest value. */
    double largest = format_largest(f), least = ldexp(1, HIF8_LEAST);
    lane bits =
        clamped_bits(l, input.value, least, f->overflow == OVERFLOW_IEEE ? 1.5 * largest : largest);
    lane dropped = dropped_bits(l, absolute(l, exponent_of(l, bits)));
    lane half = lane_binary(l, LANE_SHL, integer(l, 1), lane_with(l, LANE_SUB, dropped, 1));
    bits = lane_binary(l, LANE_ADD, bits, half);

    /* After a carry the mantissa is zero, however long it is. */
    lane exponent = exponent_of(l, bits), size = absolute(l, exponent);
    lane code = lane_binary(
        l, LANE_OR, lane_lookup(l, TYPE_I32, powers, 16, lane_with(l, LANE_AND, size, 15)),
        lane_binary(l, LANE_SHR, lane_with(l, LANE_AND, bits, (int64_t)low_bits(WIDTH)), dropped));
    lane falls = lane_with(l, LANE_SMIN, lane_with(l, LANE_SHL, size, 3), 16);
    code = lane_select(l, lane_with(l, LANE_LESS, exponent, 0),
                       lane_binary(l, LANE_OR, code, falls), code);
    code = lane_select(l, lane_with(l, LANE_LESS, exponent, HIF8_LEAST_NORMAL),
                       lane_with(l, LANE_SUB, exponent, HIF8_LEAST - 1), code);
    if (f->overflow == OVERFLOW_CLAMP && !input.is_finite)
        code = lane_select(l, is_infinite(l, input), integer(l, HIF8_INFINITY), code);

    code =
        lane_select(l, is_negative(l, input.value), lane_with(l, LANE_OR, code, HIF8_SIGN), code);
    lane is_zero = lane_binary(l, LANE_LESS, lane_magnitude(l, input.value),
                               lane_bits(l, lane_real(l, lane_type_of(l, input.value), least / 2)));
    return finish_code(l, f, input, lane_is_nan(l, input.value),
                       lane_select(l, is_zero, integer(l, 0), code));
}
