/* Codes to values. No operand of a multiplication is subnormal unless the value is, because some
 * CPUs take a hundred cycles over one. */
#include "ir/arithmetic.h"

#include "base/numbers.h"
#include "ir/native.h"

#include <math.h>
#include <stdlib.h>

enum { WIDTH = 23, BIAS = 127 };

lane lane_decode_integer(lane_program *l, const format *f, lane code)
{
    int spare_bits = f->is_signed ? 32 - f->bits : 0;
    return lane_with(l, LANE_SAR, lane_with(l, LANE_SHL, code, spare_bits), spare_bits);
}

lane lane_integer_value(lane_program *l, const format *f, lane steps)
{
    lane count = lane_convert(l, steps, format_is_wide(f) ? TYPE_F64 : TYPE_F32);
    return lane_binary(l, LANE_FMUL, count,
                       lane_real(l, lane_type_of(l, count), ldexp(1, -f->bias)));
}

lane lane_power_of_two(lane_program *l, lane exponent)
{
    return lane_from_bits(l, lane_with(l, LANE_SHL, lane_with(l, LANE_ADD, exponent, BIAS), WIDTH));
}

/* Reads every code as normal, giving n. A subnormal code is really worth 2n less the least normal,
 * and that is below n for exactly those codes. */
static lane magnitude_by_rebiasing(lane_program *l, const format *f, lane fields)
{
    lane normal = lane_with(l, LANE_ADD, fields, (int64_t)(BIAS - f->bias) << WIDTH);
    lane twice = lane_binary(l, LANE_FADD, lane_from_bits(l, normal), lane_from_bits(l, normal));
    lane subnormal =
        lane_binary(l, LANE_FSUB, twice, lane_real(l, TYPE_F32, ldexp(1, 1 - f->bias)));
    return lane_binary(l, LANE_SMIN, normal, lane_bits(l, subnormal));
}

/* For formats at the ends of f32's range. The power comes in two halves, each a normal f32. */
static lane magnitude_by_multiplying(lane_program *l, const format *f, lane fields)
{
    lane field = lane_with(l, LANE_SMAX, lane_with(l, LANE_SHR, fields, WIDTH), 1);
    lane surplus = lane_with(l, LANE_SHL, lane_with(l, LANE_SUB, field, 1), WIDTH);
    lane significand =
        lane_with(l, LANE_SHR, lane_binary(l, LANE_SUB, fields, surplus), WIDTH - f->mantissa_bits);
    lane exponent = lane_with(l, LANE_SUB, field, f->bias + f->mantissa_bits);
    lane half = lane_with(l, LANE_SAR, exponent, 1);
    lane value = lane_convert(l, significand, TYPE_F32);
    value = lane_binary(l, LANE_FMUL, value, lane_power_of_two(l, half));
    value = lane_binary(l, LANE_FMUL, value,
                        lane_power_of_two(l, lane_binary(l, LANE_SUB, exponent, half)));
    return lane_bits(l, value);
}

/* A code moved into the word of a wider float, with its fields where that has its own. */
typedef struct placed_code {
    lane code;
    lane word;   /* With copies of the sign above the fields. */
    lane fields; /* Without. */
    int shift;
} placed_code;

static placed_code place_code(lane_program *l, const format *f, lane code, int exponent_bits)
{
    int word_bits = lane_type_bits(lane_type_of(l, code)), width = word_bits - 1 - exponent_bits;
    placed_code p = {.code = code, .shift = width - f->mantissa_bits};
    p.word = f->is_signed
                 ? lane_with(l, LANE_SAR, lane_with(l, LANE_SHL, code, word_bits - f->bits),
                             exponent_bits - f->exponent_bits)
                 : lane_with(l, LANE_SHL, code, p.shift);
    p.fields = lane_with(l, LANE_AND, p.word, (int64_t)low_bits(width + f->exponent_bits));
    return p;
}

/* Gives a finite magnitude its sign, and replaces the special codes. */
static lane finish_word(lane_program *l, const format *f, placed_code p, lane bits,
                        int64_t infinity)
{
    lane_type type = lane_type_of(l, bits);
    uint64_t last_number = format_largest_code(f) + format_has_infinity(f);
    if (format_has_infinity(f))
        bits = lane_select(l, lane_with(l, LANE_EQUAL, p.fields, (int64_t)last_number << p.shift),
                           lane_integer(l, type, infinity), bits);
    if (f->is_signed)
        bits =
            lane_binary(l, LANE_OR, bits,
                        lane_with(l, LANE_AND, p.word, INT64_C(1) << (lane_type_bits(type) - 1)));

    lane is_nan = lane_bool(l, false);
    if (f->is_signed && !format_has_negative_zero(f))
        is_nan = lane_with(l, LANE_EQUAL, p.code, (int64_t)format_nan_code(f));
    else if (format_has_nan(f))
        is_nan = lane_above(l, p.fields, (int64_t)last_number << p.shift);
    /* All ones is a NaN, and the cheapest: the comparison's own result. */
    return lane_select(l, is_nan, lane_integer(l, type, -1), bits);
}

bool format_fits_half(const format *f)
{
    return (f->exponent_bits < 5 || (f->exponent_bits == 5 && f->nan == NAN_IEEE)) &&
           f->mantissa_bits <= 10 && abs(15 - f->bias) < BIAS;
}

/* The hardware deals with subnormals, and a multiplication with the bias. */
static lane decode_as_half(lane_program *l, const format *f, lane code)
{
    placed_code p = place_code(l, f, lane_convert(l, code, TYPE_I16), 5);
    lane half = f->exponent_bits == 5 ? p.word : finish_word(l, f, p, p.fields, 0x7c00);
    lane value = lane_emit(l, LANE_FROM_HALF, TYPE_F32, half, 0, 0);
    return lane_bits(
        l, lane_binary(l, LANE_FMUL, value, lane_real(l, TYPE_F32, ldexp(1, 15 - f->bias))));
}

static lane decode_float(lane_program *l, const format *f, lane code)
{
    /* Wider ones need no more than a shift, or the conversion from f16. */
    const native_format *way = f->bits <= 8 ? native_twin(l->traits, f) : NULL;
    if (way)
        return lane_bits(l, lane_from_native(l, way, f, code));
    if (l->traits.has_halves && format_fits_half(f))
        return decode_as_half(l, f, code);
    placed_code p = place_code(l, f, code, 8);
    if (f->exponent_bits == 8 && f->bias == BIAS && f->nan == NAN_IEEE)
        return p.word;

    lane magnitude = p.fields;
    if (f->bias < BIAS && 1 - f->bias <= BIAS)
        magnitude = magnitude_by_rebiasing(l, f, p.fields);
    else if (f->bias != BIAS)
        magnitude = magnitude_by_multiplying(l, f, p.fields);
    return finish_word(l, f, p, magnitude, carrier_of(TYPE_F32).infinity);
}

static lane decode_power(lane_program *l, const format *f, lane code)
{
    lane bits = lane_with(l, LANE_SMAX, lane_with(l, LANE_SHL, code, WIDTH), 1 << (WIDTH - 1));
    return lane_select(l, lane_with(l, LANE_EQUAL, code, (int64_t)format_nan_code(f)),
                       lane_integer(l, TYPE_I32, -1), bits);
}

lane lane_decode(lane_program *l, const format *f, lane code)
{
    switch (f->kind) {
    case FORMAT_INTEGER:
        return lane_integer_value(l, f, lane_decode_integer(l, f, code));
    case FORMAT_TABLE:
        return lane_decode_table(l, f, code);
    case FORMAT_HIF8:
        return lane_decode_hif8(l, f, code);
    case FORMAT_POSIT:
        return lane_decode_posit(l, f, code);
    case FORMAT_POWER:
        return lane_from_bits(l, decode_power(l, f, code));
    case FORMAT_FLOAT:
        break;
    }
    return lane_from_bits(l, f->bits == 64 ? code : decode_float(l, f, code));
}
