/* Casts to and from a table of values. Encoding is a binary search among thresholds, on integers
 * that sort like the floats, so each threshold settles its own ties and zeros. */
#include "ir/arithmetic.h"

#include "base/numbers.h"

#include <math.h>

static lane look_up_values(lane_program *l, const format *f, lane index, int shift)
{
    uint64_t entries[LARGEST_TABLE];
    for (int i = 0; i < 1 << f->bits; i++)
        entries[i] =
            i + shift < f->table->count ? bits_of_float(f->table->values[i + shift]) : UINT32_MAX;
    return lane_from_bits(l, lane_lookup(l, TYPE_I32, entries, 1 << f->bits, index));
}

lane lane_decode_table(lane_program *l, const format *f, lane code)
{
    return look_up_values(l, f, code, 0);
}

/* Of a number that the type holds exactly. */
static int64_t key_of(double number, lane_type type)
{
    int64_t bits = type == TYPE_F64 ? (int64_t)bits_of_double(fabs(number))
                                    : bits_of_float((float)fabs(number));
    return signbit(number) ? -1 - bits : bits;
}

/* The key of the least number that is above high + low, or also equal to it. Both zeros count as
 * equal to 0. `low` is less than half a unit in the last place of `high`. */
static int64_t first_key_from(double high, double low, bool includes, lane_type type)
{
    double nearest = type == TYPE_F64 ? high : (float)high, excess = (nearest - high) - low;
    if (excess > 0 || (excess == 0 && includes))
        return nearest == 0 ? -1 : key_of(nearest, type);
    return nearest == 0 ? 1 : key_of(nearest, type) + 1;
}

/* The key of the least input that gets this code or a higher one. */
static int64_t threshold(const format *f, rounding mode, int code, lane_type type)
{
    double below = f->table->values[code - 1], above = f->table->values[code];
    /* Values that are far apart have a midpoint that takes two doubles. */
    double middle = (below + above) / 2;
    double rest = fabs(below) > fabs(above) ? above / 2 - (middle - below / 2)
                                            : below / 2 - (middle - above / 2);
    switch (mode) {
    case ROUND_EVEN:
        return first_key_from(middle, rest, code % 2 == 0, type);
    case ROUND_AWAY:
        return middle == 0 ? 0 : first_key_from(middle, rest, middle > 0, type);
    case ROUND_HALF_UP:
        return first_key_from(middle, rest, true, type);
    case ROUND_UP:
        return first_key_from(below, 0, false, type);
    case ROUND_ODD:
        return threshold(f, code % 2 ? ROUND_UP : ROUND_DOWN, code, type);
    case ROUND_DOWN:
    case ROUND_ZERO:
    case ROUND_STOCHASTIC:
        break;
    }
    return first_key_from(above, 0, true, type);
}

/* Each step finds one more bit of the code. */
static lane search(lane_program *l, const format *f, lane value)
{
    carrier from = carrier_of(lane_type_of(l, value));
    lane key = lane_sortable(l, lane_bits(l, value)), code = lane_integer(l, TYPE_I32, 0);
    for (int found = 0; found < f->bits; found++) {
        uint64_t limits[LARGEST_TABLE / 2];
        for (int start = 0; start < 1 << found; start++) {
            int next = (2 * start + 1) << (f->bits - 1 - found);
            limits[start] =
                (uint64_t)(next < f->table->count ? threshold(f, f->round, next, from.real) - 1
                                                  : from.magnitude_mask);
        }
        lane is_past =
            lane_binary(l, LANE_LESS, lane_lookup(l, from.integer, limits, 1 << found, code), key);
        code = lane_binary(l, LANE_ADD, code, code);
        code = lane_select(l, is_past, lane_with(l, LANE_ADD, code, 1), code);
    }
    return code;
}

/* Whether a stochastic cast takes the neighbour that lies away from zero. */
static lane goes_far(lane_program *l, const format *f, lane x, lane near, lane far,
                     const cast_input *input)
{
    lane place = lane_binary(l, LANE_FDIV, lane_binary(l, LANE_FSUB, x, near),
                             lane_binary(l, LANE_FSUB, far, near));
    /* After this addition the low bits count steps of 2^-R, rounded to even. */
    lane sum =
        lane_binary(l, LANE_FADD, place, lane_real(l, TYPE_F64, ldexp(1, 52 - f->random_bits)));
    lane steps = lane_convert(l, lane_bits(l, sum), TYPE_I32);
    return lane_above(l, lane_binary(l, LANE_ADD, steps, lane_draw(l, f->random_bits, input)),
                      (int64_t)low_bits(f->random_bits));
}

/* These two modes depend on the input's sign, which may change between two neighbours. */
static lane takes_upper(lane_program *l, const format *f, cast_input input, lane lower_code)
{
    lane_type type = f->round == ROUND_STOCHASTIC ? TYPE_F64 : lane_type_of(l, input.value);
    lane x = lane_convert(l, input.value, type);
    lane lower = lane_convert(l, look_up_values(l, f, lower_code, 0), type);
    lane is_between = lane_binary(l, LANE_AND, lane_binary(l, LANE_FLESS, lower, x),
                                  lane_with(l, LANE_LESS, lower_code, f->table->count - 1));
    lane goes_up = lane_with(l, LANE_LESS, lane_bits(l, input.value), 0);
    if (f->round == ROUND_STOCHASTIC) {
        lane upper = lane_convert(l, look_up_values(l, f, lower_code, 1), type);
        lane far = goes_far(l, f, x, lane_select(l, goes_up, upper, lower),
                            lane_select(l, goes_up, lower, upper), &input);
        goes_up = lane_binary(l, LANE_XOR, goes_up, far);
    }
    return lane_binary(l, LANE_AND, is_between, goes_up);
}

lane lane_encode_table(lane_program *l, const format *f, cast_input input)
{
    lane code = search(l, f, input.value);
    if (f->round == ROUND_ZERO || f->round == ROUND_STOCHASTIC)
        code =
            lane_select(l, takes_upper(l, f, input, code), lane_with(l, LANE_ADD, code, 1), code);
    if (!input.is_finite)
        code = lane_select(l, lane_is_nan(l, input.value),
                           lane_integer(l, TYPE_I32, f->table->count - 1), code);
    return input.clears ? lane_select(l, input.clears, lane_integer(l, TYPE_I32, 0), code) : code;
}
