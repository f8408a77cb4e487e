/* Values to codes. A magnitude is rounded as if the exponent had no upper limit, to a code that
 * grows with it. Overflow, sign and NaN are then settled on that code. */
#include "ir/arithmetic.h"

#include "base/numbers.h"
#include "ir/native.h"

#include <math.h>
#include <stdlib.h>

typedef struct encoding {
    lane_program *l;
    const format *f;
    carrier from;
    cast_input input;
    lane_type code_type; /* i8 where sign and NaN are settled on bytes; else i32. */
    lane magnitude;
    lane negative, is_nan, is_infinite; /* As wide as the code. */
} encoding;

lane lane_magnitude(lane_program *l, lane value)
{
    return lane_with(l, LANE_AND, lane_bits(l, value),
                     carrier_of(lane_type_of(l, value)).magnitude_mask);
}

lane lane_is_special(lane_program *l, lane value)
{
    return lane_above(l, lane_magnitude(l, value), carrier_of(lane_type_of(l, value)).infinity - 1);
}

lane lane_normalized(lane_program *l, lane magnitude)
{
    /* No format reaches f64's subnormals, so those may stay as they are. */
    if (lane_type_of(l, magnitude) == TYPE_I64)
        return magnitude;
    lane as_count = lane_bits(l, lane_convert(l, magnitude, TYPE_F32));
    return lane_select(l, lane_with(l, LANE_LESS, magnitude, 1 << 23),
                       lane_with(l, LANE_SUB, as_count, 149 << 23), magnitude);
}

static lane integer(const encoding *e, int64_t value)
{
    return lane_integer(e->l, e->from.integer, value);
}

static lane code_constant(const encoding *e, uint64_t code)
{
    return lane_integer(e->l, e->code_type, (int64_t)code);
}

/* A byte with the same sign. */
static lane saturated_byte(lane_program *l, lane word)
{
    lane half = lane_emit(l, LANE_SATURATE, TYPE_I16, word, 0, 0);
    return lane_emit(l, LANE_SATURATE, TYPE_I8, half, 0, 0);
}

/* Carries a condition on values over to lanes as wide as the code. */
static lane for_codes(const encoding *e, lane condition)
{
    lane_program *l = e->l;
    if (e->code_type == TYPE_I32)
        return condition;
    lane mask =
        lane_select(l, condition, lane_integer(l, TYPE_I32, -1), lane_integer(l, TYPE_I32, 0));
    return lane_with(l, LANE_LESS, saturated_byte(l, mask), 0);
}

/* From a count that is known to fit. */
static lane as_code(const encoding *e, lane count)
{
    count = lane_convert(e->l, count, TYPE_I32);
    if (e->code_type == TYPE_I32)
        return count;
    return lane_emit(e->l, LANE_SATURATE_UNSIGNED, TYPE_I8,
                     lane_emit(e->l, LANE_SATURATE, TYPE_I16, count, 0, 0), 0, 0);
}

static lane mask_below(const encoding *e, lane shift)
{
    return lane_with(e->l, LANE_SUB, lane_binary(e->l, LANE_SHL, integer(e, 1), shift), 1);
}

/* Adding half the dropped bits' range, less one unless the tie goes up, then dropping them. */
static lane shift_to_nearest(const encoding *e, lane bits, lane shift, lane tie_goes_up)
{
    lane_program *l = e->l;
    if (lane_is(l, shift, 0))
        return bits;
    lane twice = lane_binary(l, LANE_ADD, mask_below(e, shift), tie_goes_up);
    lane sum = lane_binary(l, LANE_ADD, bits, lane_with(l, LANE_SHR, twice, 1));
    return lane_binary(l, LANE_SHR, sum, shift);
}

static lane shift_to_even(const encoding *e, lane bits, lane shift)
{
    lane odd = lane_with(e->l, LANE_AND, lane_binary(e->l, LANE_SHR, bits, shift), 1);
    return shift_to_nearest(e, bits, shift, odd);
}

/* Past this many bits, dropping more changes no rounding: all that is left is below a half. */
static lane useful_shift(const encoding *e, lane shift)
{
    return lane_with(e->l, LANE_SMIN, shift, e->from.mantissa_bits + 2);
}

static lane stochastic_carry(const encoding *e, lane dropped, lane drop, int least_drop)
{
    lane_program *l = e->l;
    int random_bits = e->f->random_bits;
    lane excess = lane_with(l, LANE_SUB, drop, random_bits);
    if (least_drop < random_bits) {
        lane lack = lane_with(l, LANE_SMAX, lane_binary(l, LANE_SUB, integer(e, 0), excess), 0);
        dropped = lane_binary(l, LANE_SHL, dropped, lack);
        excess = lane_with(l, LANE_SMAX, excess, 0);
    }
    lane place = shift_to_even(e, dropped, useful_shift(e, excess));
    lane draw = lane_convert(l, lane_draw(l, random_bits, &e->input), e->from.integer);
    return lane_with(l, LANE_SHR, lane_binary(l, LANE_ADD, place, draw), random_bits);
}

/* Drops `drop` low bits of a magnitude, in the format's rounding mode. */
static lane round_off(const encoding *e, lane bits, lane drop, int least_drop)
{
    lane_program *l = e->l;
    lane shift = useful_shift(e, drop);
    lane mask = mask_below(e, shift);
    lane kept = lane_binary(l, LANE_SHR, bits, shift);
    lane dropped = lane_binary(l, LANE_AND, bits, mask);
    lane zero = integer(e, 0), one = integer(e, 1);
    lane increment = zero;
    switch (e->f->round) {
    case ROUND_EVEN:
        return shift_to_even(e, bits, shift);
    case ROUND_AWAY:
        return shift_to_nearest(e, bits, shift, one);
    case ROUND_HALF_UP:
        return shift_to_nearest(e, bits, shift, lane_select(l, e->negative, zero, one));
    case ROUND_HALF_ZERO:
        return shift_to_nearest(e, bits, shift, zero);
    case ROUND_ODD:
        return lane_binary(l, LANE_OR, kept, lane_binary(l, LANE_UMIN, dropped, one));
    case ROUND_STOCHASTIC:
        return lane_binary(l, LANE_ADD, kept, stochastic_carry(e, dropped, drop, least_drop));
    case ROUND_ZERO:
        break;
    case ROUND_UP:
        increment = lane_select(l, e->negative, zero, mask);
        break;
    case ROUND_DOWN:
        increment = lane_select(l, e->negative, mask, zero);
        break;
    }
    return lane_binary(l, LANE_SHR, lane_binary(l, LANE_ADD, bits, increment), shift);
}

/* Rounds to a float with this precision and least normal exponent, in any mode. Taking whole
 * exponents off the magnitude's bits leaves the code with extra low bits; below the least normal
 * it leaves the significand, of which more must be dropped. */
static lane round_by_shifting(const encoding *e, int mantissa_bits, int least_exponent)
{
    lane_program *l = e->l;
    int width = e->from.mantissa_bits;
    int least_field = least_exponent + e->from.bias;
    bool among_subnormals = least_field < 1;

    lane bits = among_subnormals ? lane_normalized(l, e->magnitude) : e->magnitude;
    lane field = lane_with(l, LANE_SMIN, lane_with(l, LANE_SAR, bits, width), least_field);
    if (!among_subnormals)
        field = least_field == 1 ? integer(e, 1) : lane_with(l, LANE_SMAX, field, 1);
    lane surplus = lane_with(l, LANE_SHL, lane_with(l, LANE_SUB, field, 1), width);
    bits = lane_binary(l, LANE_SUB, bits, surplus);
    if (among_subnormals)
        bits = lane_select(l, lane_with(l, LANE_EQUAL, e->magnitude, 0), integer(e, 0), bits);

    lane drop = lane_binary(l, LANE_SUB, integer(e, width - mantissa_bits + least_field), field);
    return round_off(e, bits, drop, width - mantissa_bits);
}

static lane round_to_power(const encoding *e)
{
    int width = e->from.mantissa_bits;
    lane bits = lane_with(e->l, LANE_SUB, lane_normalized(e->l, e->magnitude),
                          (int64_t)(e->from.bias - e->f->bias) << width);
    return round_off(e, lane_with(e->l, LANE_SMAX, bits, 0), integer(e, width), width);
}

/* A stochastic one keeps its random bits below the format's last. */
static bool can_round_by_adding(const encoding *e, uint64_t limit)
{
    const format *f = e->f;
    int top_exponent = (int)max64((int64_t)(limit >> f->mantissa_bits), 1) - f->bias;
    int spare_bits = e->from.mantissa_bits - f->mantissa_bits;
    bool has_room = f->round == ROUND_STOCHASTIC
                        ? f->random_bits < spare_bits
                        : f->round == ROUND_EVEN && f->exponent_bits < spare_bits;
    return has_room && f->kind == FORMAT_FLOAT && f->bias <= e->from.bias &&
           top_exponent + spare_bits <= e->from.bias;
}

static lane clamped_magnitude(const encoding *e, uint64_t limit)
{
    lane top = lane_real(e->l, e->from.real, format_magnitude(e->f, limit));
    return lane_binary(e->l, LANE_SMIN, e->magnitude, lane_bits(e->l, top));
}

static int64_t least_normal_bits(const encoding *e)
{
    return (int64_t)(1 - e->f->bias + e->from.bias) << e->from.mantissa_bits;
}

/* The power of two at which the format's spacing for this magnitude starts. */
static lane binade_of(const encoding *e, lane magnitude)
{
    return lane_with(e->l, LANE_SMAX, lane_with(e->l, LANE_AND, magnitude, e->from.infinity),
                     least_normal_bits(e));
}

/* Rounds to nearest even with one float addition. The addend's last place is the format's spacing
 * at this magnitude, and its low bits are the code where that spacing starts, so the sum's low
 * bits are the result. Subnormals and ties need nothing more. */
static lane round_by_adding(const encoding *e, uint64_t limit)
{
    lane_program *l = e->l;
    int width = e->from.mantissa_bits;
    int drop = width - e->f->mantissa_bits;
    lane magnitude = clamped_magnitude(e, limit), power = binade_of(e, magnitude);
    lane addend =
        lane_with(l, LANE_ADD, power, ((int64_t)drop << width) - (least_normal_bits(e) >> drop));
    addend = lane_binary(l, LANE_ADD, addend, lane_with(l, LANE_SHR, power, drop));
    lane sum = lane_binary(l, LANE_FADD, lane_from_bits(l, magnitude), lane_from_bits(l, addend));
    return lane_with(l, LANE_AND, lane_convert(l, lane_bits(l, sum), TYPE_I32),
                     (int64_t)low_bits(64 - __builtin_clzll(limit)));
}

/* The same addition in fewer steps, ending in a byte. The sum's high half is its exponent, at bit
 * 7. Its low half counts steps of the spacing, from a negative start that cancels the exponent of
 * the least normal. One dot product joins the two. The start is even only if there is a mantissa.
 */
static lane round_to_byte(const encoding *e, uint64_t limit)
{
    lane_program *l = e->l;
    int precision = e->f->mantissa_bits, drop = 23 - precision;
    lane magnitude = e->input.is_bounded ? e->magnitude : clamped_magnitude(e, limit);
    int64_t start = -(((least_normal_bits(e) >> 23) + drop) << precision);
    lane factor = lane_integer(l, TYPE_I32, (int64_t)(127 + drop) << 23 | (start & 0xffff));
    lane sum = lane_emit(l, LANE_FMA, TYPE_F32, lane_from_bits(l, binade_of(e, magnitude)),
                         lane_from_bits(l, factor), lane_from_bits(l, magnitude));

    lane code = lane_with(l, LANE_DOT_HALVES, lane_bits(l, sum), 1 << 16 | 1 << (7 - precision));
    code = lane_with(l, LANE_SHR, lane_emit(l, LANE_SATURATE, TYPE_I16, code, 0, 0), 7 - precision);
    code = lane_emit(l, LANE_SATURATE_UNSIGNED, TYPE_I8, code, 0, 0);
    return e->input.is_bounded ? lane_with(l, LANE_UMIN, code, (int64_t)limit) : code;
}

/* The addition rounds to 2^-R of the spacing, and the draw's carry then passes to the code. */
static lane round_by_adding_draw(const encoding *e, uint64_t limit)
{
    lane_program *l = e->l;
    int width = e->from.mantissa_bits, drop = width - e->f->mantissa_bits,
        random_bits = e->f->random_bits;
    lane magnitude = clamped_magnitude(e, limit), power = binade_of(e, magnitude);
    lane addend = lane_with(l, LANE_ADD, power, (int64_t)(drop - random_bits) << width);
    lane sum = lane_bits(
        l, lane_binary(l, LANE_FADD, lane_from_bits(l, magnitude), lane_from_bits(l, addend)));
    lane draw = lane_convert(l, lane_draw(l, random_bits, &e->input), e->from.integer);
    lane steps = lane_with(l, LANE_SHR,
                           lane_binary(l, LANE_ADD, lane_binary(l, LANE_SUB, sum, addend), draw),
                           random_bits);
    lane start = lane_with(l, LANE_SHR, lane_with(l, LANE_SUB, power, least_normal_bits(e)), drop);
    return as_code(e, lane_binary(l, LANE_ADD, start, steps));
}

/* Whether the magnitude rounds to more than this code. On a tie, an odd code goes up. */
static lane rounds_above(const encoding *e, uint64_t code)
{
    double middle = (format_magnitude(e->f, code) + format_magnitude(e->f, code + 1)) / 2;
    return lane_above(e->l, e->magnitude, bits_of_float((float)middle) - (int64_t)(code & 1));
}

/* The hardware may go on to higher codes than the format, or stop one short of it. */
static lane round_natively(const encoding *e, const native_format *way, lane value, uint64_t limit)
{
    lane code = lane_to_native(e->l, way, e->f, value);
    if (limit <= way->top_code)
        return code;
    return lane_select(e->l, rounds_above(e, way->top_code), lane_with(e->l, LANE_ADD, code, 1),
                       code);
}

/* The midpoint that rounds_above compares with must be a normal f32. */
static const native_format *rounder_for(const encoding *e, uint64_t limit)
{
    if (e->from.bits != 32 || !isnormal((float)format_largest(e->f) / 2))
        return NULL;
    return native_rounder(e->l->traits, e->f, limit);
}

/* A bf16 that was rounded to odd has two bits to spare below five of a mantissa. */
static bool can_round_in_pairs(const encoding *e, uint64_t limit)
{
    const format *f = e->f;
    return e->l->traits.has_pairs && e->from.bits == 32 && f->kind == FORMAT_FLOAT &&
           f->round == ROUND_EVEN && f->bits < 8 && limit < 128 && f->mantissa_bits >= 1 &&
           f->mantissa_bits <= 5 && abs(f->bias) < 100 && format_magnitude(f, limit) < 0x1p100;
}

/* From the low bits: the mantissa's width (3), the code's less one (3), whether it takes the sign
 * (2), the exponent field of the least normal value (8), and the limit's magnitude as a bf16. */
static lane small_form(const encoding *e, uint64_t limit, bool takes_sign)
{
    const format *f = e->f;
    return integer(e, f->mantissa_bits | (f->bits - 1) << 3 | takes_sign << 6 |
                          least_normal_bits(e) >> 23 << 8 |
                          bits_of_float((float)format_magnitude(f, limit)));
}

static lane round_in_pairs(const encoding *e, uint64_t limit, bool takes_sign, lane clears)
{
    lane mask = lane_select(e->l, clears, integer(e, 0), integer(e, -1));
    return lane_emit(e->l, LANE_TO_SMALL, TYPE_I32, e->input.value, mask,
                     small_form(e, limit, takes_sign));
}

/* Whether a finite overflow goes past the largest value, to infinity or NaN. */
static lane overflow_goes_past(const encoding *e)
{
    if (e->f->overflow != OVERFLOW_IEEE || !format_has_nan(e->f))
        return lane_bool(e->l, false);
    switch (e->f->round) {
    case ROUND_EVEN:
    case ROUND_AWAY:
    case ROUND_HALF_UP:
    case ROUND_HALF_ZERO:
    case ROUND_STOCHASTIC:
        break;
    case ROUND_ZERO:
    case ROUND_ODD:
        return lane_bool(e->l, false);
    case ROUND_UP:
        return lane_not(e->l, e->negative);
    case ROUND_DOWN:
        return e->negative;
    }
    return lane_bool(e->l, true);
}

/* The magnitude's code, or one more than the largest for an overflow that goes past. */
static lane round_magnitude(const encoding *e, lane goes_past)
{
    lane_program *l = e->l;
    const format *f = e->f;
    uint64_t largest = format_largest_code(f);
    uint64_t limit = largest + !lane_is(l, goes_past, false);
    const native_format *way = rounder_for(e, limit);
    lane code = 0;
    if (way) {
        code = round_natively(e, way, lane_from_bits(l, e->magnitude), limit);
        code = lane_with(l, LANE_UMIN, code, (int64_t)limit);
    } else if (can_round_in_pairs(e, limit)) {
        code = round_in_pairs(e, limit, false, lane_bool(l, false));
    } else if (f->round == ROUND_STOCHASTIC && can_round_by_adding(e, limit)) {
        code = round_by_adding_draw(e, limit);
    } else if (e->code_type == TYPE_I8 && f->mantissa_bits > 0) {
        code = round_to_byte(e, limit);
    } else if (can_round_by_adding(e, limit)) {
        code = as_code(e, round_by_adding(e, limit));
    } else {
        code = f->kind == FORMAT_POWER ? round_to_power(e)
                                       : round_by_shifting(e, f->mantissa_bits, 1 - f->bias);
        lane top = lane_select(l, goes_past, integer(e, (int64_t)largest + 1),
                               integer(e, (int64_t)largest));
        code = lane_convert(l, lane_binary(l, LANE_UMIN, code, top), TYPE_I32);
    }
    if (!f->flushes_subnormals)
        return code;
    lane field = lane_with(l, LANE_AND, code, ~(int64_t)low_bits(f->mantissa_bits));
    return lane_select(l, lane_with(l, LANE_EQUAL, field, 0), code_constant(e, 0), code);
}

static lane attach_sign(const encoding *e, lane code)
{
    lane_program *l = e->l;
    lane sign = lane_select(l, e->negative, code_constant(e, UINT64_C(1) << (e->f->bits - 1)),
                            code_constant(e, 0));
    if (!format_has_negative_zero(e->f))
        sign = lane_select(l, lane_with(l, LANE_EQUAL, code, 0), code_constant(e, 0), sign);
    return lane_binary(l, LANE_OR, code, sign);
}

static lane code_for_nan(const encoding *e)
{
    return code_constant(e,
                         format_has_nan(e->f) ? format_nan_code(e->f) : format_largest_code(e->f));
}

static lane nan_or_infinite(const encoding *e)
{
    if (e->input.dividend || e->input.is_finite)
        return lane_binary(e->l, LANE_OR, e->is_nan, e->is_infinite);
    return for_codes(e, lane_is_special(e->l, e->input.value));
}

/* A format with the hardware's own codes gets its sign from the conversion too. Returns 0 for any
 * other. */
static lane encode_as_twin(const encoding *e)
{
    lane_program *l = e->l;
    const format *f = e->f;
    const native_format *way = native_twin(l->traits, f);
    uint64_t largest = format_largest_code(f);
    bool goes_past = lane_is(l, overflow_goes_past(e), true);
    if (!way || !rounder_for(e, largest) || f->flushes_subnormals ||
        largest + goes_past < way->top_code)
        return 0;

    lane code = round_natively(e, way, e->input.value, largest + goes_past);
    lane becomes_nan = e->is_nan;
    if (format_has_infinity(f) && f->overflow == OVERFLOW_CLAMP)
        code = lane_select(l, e->is_infinite, lane_with(l, LANE_ADD, code, 1), code);
    else if (!format_has_infinity(f) && format_has_nan(f) && f->overflow != OVERFLOW_SATURATE)
        becomes_nan = goes_past ? rounds_above(e, largest) : nan_or_infinite(e);
    return lane_select(l, becomes_nan, code_for_nan(e), code);
}

static lane encode_float(const encoding *e)
{
    lane twin = encode_as_twin(e);
    if (twin)
        return twin;
    lane_program *l = e->l;
    const format *f = e->f;
    uint64_t largest = format_largest_code(f);
    lane goes_past = overflow_goes_past(e);
    lane code = round_magnitude(e, goes_past);

    bool infinity_goes_past = f->overflow != OVERFLOW_SATURATE && format_has_nan(f);
    lane becomes_nan = e->is_nan;
    if (format_has_infinity(f)) {
        if (infinity_goes_past && !lane_is(l, goes_past, true))
            code = lane_select(l, e->is_infinite, code_constant(e, largest + 1), code);
    } else if (infinity_goes_past) {
        becomes_nan = nan_or_infinite(e);
        if (!lane_is(l, goes_past, false))
            becomes_nan = lane_binary(l, LANE_OR, becomes_nan,
                                      lane_with(l, LANE_EQUAL, code, (int64_t)largest + 1));
    }

    if (f->is_signed) {
        code = attach_sign(e, code);
    } else {
        lane is_zero = lane_with(l, LANE_EQUAL, f->kind == FORMAT_POWER ? e->magnitude : code, 0);
        lane past =
            infinity_goes_past ? lane_binary(l, LANE_OR, goes_past, e->is_infinite) : goes_past;
        lane below_is_nan = lane_binary(l, LANE_OR, e->is_nan,
                                        lane_binary(l, LANE_AND, past, lane_not(l, is_zero)));
        becomes_nan = lane_select(l, e->negative, below_is_nan, becomes_nan);
        code = lane_select(l, e->negative, code_constant(e, 0), code);
    }
    return lane_select(l, becomes_nan, code_for_nan(e), code);
}

/* NaN becomes the lowest. */
static lane clamped_value(const encoding *e, int64_t lowest, int64_t largest)
{
    lane_program *l = e->l;
    lane low = lane_real(l, e->from.real, ldexp((double)lowest, -e->f->bias));
    lane high = lane_real(l, e->from.real, ldexp((double)largest, -e->f->bias));
    lane value = e->input.value;
    value = lane_select(l, lane_binary(l, LANE_FLESS, low, value), value, low);
    return lane_select(l, lane_binary(l, LANE_FLESS, value, high), value, high);
}

static bool can_count_by_adding(const encoding *e)
{
    return e->f->round == ROUND_EVEN && e->from.mantissa_bits - e->f->bias <= e->from.bias;
}

static lane counting_addend(const encoding *e)
{
    return lane_real(e->l, e->from.real, ldexp(1.5, e->from.mantissa_bits - e->f->bias));
}

/* Adding 1.5 * 2^n leaves the two's complement in the sum's low bits. */
static lane integer_by_adding(const encoding *e, int64_t lowest, int64_t largest)
{
    return lane_bits(
        e->l, lane_binary(e->l, LANE_FADD, clamped_value(e, lowest, largest), counting_addend(e)));
}

/* A conversion cuts toward zero. Adding the f32 just under a half first takes a tie away from zero,
 * and nothing less. */
static lane integer_by_cutting(const encoding *e, int64_t lowest, int64_t largest)
{
    lane_program *l = e->l;
    lane steps = lane_binary(l, LANE_FMUL, clamped_value(e, lowest, largest),
                             lane_real(l, TYPE_F32, ldexp(1, e->f->bias)));
    if (e->f->round == ROUND_AWAY) {
        lane sign = lane_with(l, LANE_AND, lane_bits(l, steps), lowest < 0 ? INT32_MIN : 0);
        steps =
            lane_binary(l, LANE_FADD, steps,
                        lane_from_bits(l, lane_with(l, LANE_OR, sign, bits_of_float(0.5F) - 1)));
    }
    return lane_to_integer(l, steps);
}

/* An integer is a float whose values are all subnormal. */
static lane integer_by_shifting(const encoding *e, int bits, int64_t lowest, int64_t largest)
{
    lane_program *l = e->l;
    lane count = round_by_shifting(e, bits, bits - e->f->bias);
    lane top = lane_select(l, e->negative, integer(e, -lowest), integer(e, largest));
    count = lane_binary(l, LANE_UMIN, count, top);
    /* Only the wider count before a zero point can reach past the largest f32. */
    if (bits > e->f->bits && bits - 1 - e->f->bias > e->from.bias)
        count =
            lane_select(l, lane_with(l, LANE_EQUAL, e->magnitude, e->from.infinity), top, count);
    return lane_select(l, e->negative, lane_binary(l, LANE_SUB, integer(e, 0), count), count);
}

/* The low `bits` bits are the rounded count of steps, saturated. */
static lane count_steps(const encoding *e, int bits, int64_t lowest, int64_t largest)
{
    if ((e->f->round == ROUND_ZERO || e->f->round == ROUND_AWAY) && e->from.bits == 32 &&
        abs(e->f->bias) < 100)
        return integer_by_cutting(e, lowest, largest);
    return lane_convert(e->l,
                        can_count_by_adding(e) ? integer_by_adding(e, lowest, largest)
                                               : integer_by_shifting(e, bits, lowest, largest),
                        TYPE_I32);
}

static lane encode_integer(const encoding *e)
{
    /* No zero point can bring a count of this many bits back into range. */
    static const format wide = {.kind = FORMAT_INTEGER, .bits = 19, .is_signed = true};
    lane_program *l = e->l;
    const format *f = e->f;
    int64_t largest = (int64_t)format_largest_code(f), reach = (int64_t)format_largest_code(&wide);
    int64_t lowest = f->is_signed ? -largest - 1 : 0;
    lane steps = e->input.zero ? count_steps(e, wide.bits, -reach, reach)
                               : count_steps(e, f->bits, lowest, largest);
    if (lowest < 0 || e->input.zero || !can_count_by_adding(e))
        steps = lane_select(l, e->is_nan, code_constant(e, 0), steps);
    if (e->input.zero) {
        steps = lane_binary(l, LANE_ADD, lane_decode_integer(l, &wide, steps), e->input.zero);
        steps = lane_with(l, LANE_SMIN, lane_with(l, LANE_SMAX, steps, lowest), largest);
    }
    return lane_with(l, LANE_AND, steps, (int64_t)low_bits(f->bits));
}

static encoding encoding_of(lane_program *l, const format *f, cast_input input, bool allows_bytes)
{
    encoding e = {.l = l, .f = f, .from = carrier_of(lane_type_of(l, input.value)), .input = input};
    bool on_bytes = allows_bytes && l->traits.has_packed_bytes && !l->traits.has_short_steps &&
                    e.from.bits == 32 && f->bits <= 8 &&
                    can_round_by_adding(&e, format_largest_code(f) + 1);
    e.code_type = on_bytes ? TYPE_I8 : TYPE_I32;
    e.magnitude = lane_magnitude(l, input.value);
    lane bits = lane_bits(l, input.value);
    e.negative = lane_with(l, LANE_LESS, on_bytes ? saturated_byte(l, bits) : bits, 0);
    e.is_nan = e.is_infinite = lane_bool(l, false);
    if (!input.is_finite) {
        lane judged = input.dividend ? lane_magnitude(l, input.dividend) : e.magnitude;
        e.is_nan = for_codes(&e, lane_is_nan(l, input.value));
        e.is_infinite = for_codes(&e, lane_with(l, LANE_EQUAL, judged, e.from.infinity));
    }
    return e;
}

static lane encode_narrow_format(lane_program *l, const format *f, cast_input input)
{
    encoding e = encoding_of(l, f, input, true);
    /* With no special codes, the pair's own sign and mask leave only NaN to be settled. */
    if (f->kind == FORMAT_FLOAT && f->is_signed && !format_has_nan(f) && !f->flushes_subnormals &&
        can_round_in_pairs(&e, format_largest_code(f)) &&
        !rounder_for(&e, format_largest_code(f))) {
        lane clears = input.clears ? input.clears : lane_bool(l, false);
        lane code = round_in_pairs(&e, format_largest_code(f), true, clears);
        return lane_select(l, lane_binary(l, LANE_AND, e.is_nan, lane_not(l, clears)),
                           code_for_nan(&e), code);
    }
    lane code = f->kind == FORMAT_INTEGER ? encode_integer(&e) : encode_float(&e);
    if (input.clears)
        code = lane_select(l, for_codes(&e, input.clears), code_constant(&e, 0), code);
    return lane_convert(l, code, TYPE_I32);
}

/* The addition that rounds is taken back. With no NaN and no infinity, nothing else can happen. */
static lane round_float_in_place(const encoding *e)
{
    lane_program *l = e->l;
    uint64_t largest = format_largest_code(e->f);
    lane magnitude = clamped_magnitude(e, largest);
    lane addend = lane_from_bits(l, lane_with(l, LANE_ADD, binade_of(e, magnitude),
                                              (int64_t)(23 - e->f->mantissa_bits) << 23));
    lane sum = lane_binary(l, LANE_FADD, lane_from_bits(l, magnitude), addend);
    lane sign = lane_with(l, LANE_AND, lane_bits(l, e->input.value), INT32_MIN);
    sign = lane_select(l, e->is_nan, integer(e, 0), sign);
    return lane_from_bits(
        l, lane_binary(l, LANE_OR, lane_bits(l, lane_binary(l, LANE_FSUB, sum, addend)), sign));
}

lane lane_round(lane_program *l, const format *f, cast_input input)
{
    if (f->round != ROUND_EVEN || lane_type_of(l, input.value) != TYPE_F32 || input.zero ||
        f->bits > 16)
        return 0;
    encoding e = encoding_of(l, f, input, false);
    int64_t largest = (int64_t)format_largest_code(f);
    lane zero = lane_real(l, TYPE_F32, 0), value = 0;
    if (f->kind == FORMAT_INTEGER && can_count_by_adding(&e)) {
        value = lane_from_bits(l, integer_by_adding(&e, f->is_signed ? -largest - 1 : 0, largest));
        value = lane_binary(l, LANE_FSUB, value, counting_addend(&e));
        value = f->is_signed ? lane_select(l, e.is_nan, zero, value) : value;
    } else if (f->kind == FORMAT_FLOAT && f->is_signed && !format_has_nan(f) &&
               !f->flushes_subnormals && f->mantissa_bits > 0 &&
               can_round_by_adding(&e, (uint64_t)largest)) {
        value = round_float_in_place(&e);
    }
    return value && input.clears ? lane_select(l, input.clears, zero, value) : value;
}

lane lane_encode(lane_program *l, const format *f, cast_input input)
{
    if (f->kind == FORMAT_TABLE)
        return lane_encode_table(l, f, input);
    if (f->kind == FORMAT_HIF8)
        return lane_encode_hif8(l, f, input);
    if (f->kind == FORMAT_POSIT)
        return lane_encode_posit(l, f, input);
    if (format_is_wide(f))
        input.value = lane_convert(l, input.value, TYPE_F64);
    if (f->bits == 64)
        return lane_bits(l, input.value);
    if (memcmp(f, &spec_f32.element, sizeof *f) == 0 && !input.clears)
        return lane_bits(l, lane_convert(l, input.value, TYPE_F32));
    return encode_narrow_format(l, f, input);
}
