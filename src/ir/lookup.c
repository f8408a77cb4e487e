/* Casts to and from a table of values. Encoding is a binary search among thresholds, on integers
 * that sort like the floats, so each threshold settles its own ties and zeros. */
#include "ir/arithmetic.h"

#include "base/numbers.h"

#include <math.h>

static int rank_bits(const format *f)
{
    return 32 - __builtin_clz((unsigned)f->table->ranks - 1);
}

lane lane_decode_table(lane_program *l, const format *f, lane code)
{
    uint64_t entries[LARGEST_TABLE];
    for (int i = 0; i < 1 << f->bits; i++)
        entries[i] = i < f->table->count ? bits_of_float(f->table->values[i]) : UINT32_MAX;
    return lane_from_bits(l, lane_lookup(l, TYPE_I32, entries, 1 << f->bits, code));
}

static lane value_of_rank(lane_program *l, const format *f, lane rank, int shift)
{
    uint64_t entries[LARGEST_TABLE];
    for (int i = 0; i < 1 << rank_bits(f); i++)
        entries[i] = i + shift < f->table->ranks ? bits_of_float(table_ranked(f->table, i + shift))
                                                 : UINT32_MAX;
    return lane_from_bits(l, lane_lookup(l, TYPE_I32, entries, 1 << rank_bits(f), rank));
}

static lane code_of_rank(lane_program *l, const format *f, lane rank)
{
    uint64_t entries[LARGEST_TABLE] = {0};
    bool is_sorted = true;
    for (int i = 0; i < f->table->ranks; i++) {
        entries[i] = f->table->codes[i];
        is_sorted = is_sorted && f->table->codes[i] == i;
    }
    return is_sorted ? rank : lane_lookup(l, TYPE_I32, entries, 1 << rank_bits(f), rank);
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

/* Between two codes that are both even or both odd, the lower one counts as the even one. */
static bool has_even_code(const value_table *table, int rank, int neighbour)
{
    int own = table->codes[rank], other = table->codes[neighbour];
    return (own ^ other) & 1 ? own % 2 == 0 : own < other;
}

/* The key of the least input that gets the value of this rank or a higher one. */
static int64_t threshold(const format *f, rounding mode, int rank, lane_type type)
{
    double below = table_ranked(f->table, rank - 1), above = table_ranked(f->table, rank);
    bool is_even = has_even_code(f->table, rank, rank - 1);
    if (below == above)
        return key_of(0, type);
    /* Values that are far apart have a midpoint that takes two doubles. */
    double middle = (below + above) / 2;
    double rest = fabs(below) > fabs(above) ? above / 2 - (middle - below / 2)
                                            : below / 2 - (middle - above / 2);
    switch (mode) {
    case ROUND_EVEN:
        return first_key_from(middle, rest, is_even, type);
    case ROUND_AWAY:
        return middle == 0 ? 0 : first_key_from(middle, rest, middle > 0, type);
    case ROUND_HALF_UP:
        return first_key_from(middle, rest, true, type);
    case ROUND_HALF_ZERO:
        return first_key_from(middle, rest, middle < 0, type);
    case ROUND_UP:
        return first_key_from(below, 0, false, type);
    case ROUND_ODD:
        return threshold(f, is_even ? ROUND_DOWN : ROUND_UP, rank, type);
    case ROUND_DOWN:
    case ROUND_ZERO:
    case ROUND_STOCHASTIC:
        break;
    }
    return first_key_from(above, 0, true, type);
}

/* Each step finds one more bit of the rank. */
static lane search(lane_program *l, const format *f, lane value)
{
    carrier from = carrier_of(lane_type_of(l, value));
    lane key = lane_sortable(l, lane_bits(l, value)), rank = lane_integer(l, TYPE_I32, 0);
    for (int found = 0; found < rank_bits(f); found++) {
        uint64_t limits[LARGEST_TABLE / 2];
        for (int start = 0; start < 1 << found; start++) {
            int next = (2 * start + 1) << (rank_bits(f) - 1 - found);
            limits[start] =
                (uint64_t)(next < f->table->ranks ? threshold(f, f->round, next, from.real) - 1
                                                  : from.magnitude_mask);
        }
        lane is_past =
            lane_binary(l, LANE_LESS, lane_lookup(l, from.integer, limits, 1 << found, rank), key);
        rank = lane_binary(l, LANE_ADD, rank, rank);
        rank = lane_select(l, is_past, lane_with(l, LANE_ADD, rank, 1), rank);
    }
    return rank;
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
static lane takes_upper(lane_program *l, const format *f, cast_input input, lane lower_rank)
{
    lane_type type = f->round == ROUND_STOCHASTIC ? TYPE_F64 : lane_type_of(l, input.value);
    lane x = lane_convert(l, input.value, type);
    lane lower = lane_convert(l, value_of_rank(l, f, lower_rank, 0), type);
    lane is_between = lane_binary(l, LANE_AND, lane_binary(l, LANE_FLESS, lower, x),
                                  lane_with(l, LANE_LESS, lower_rank, f->table->ranks - 1));
    lane goes_up = lane_with(l, LANE_LESS, lane_bits(l, input.value), 0);
    if (f->round == ROUND_STOCHASTIC) {
        lane upper = lane_convert(l, value_of_rank(l, f, lower_rank, 1), type);
        lane far = goes_far(l, f, x, lane_select(l, goes_up, upper, lower),
                            lane_select(l, goes_up, lower, upper), &input);
        goes_up = lane_binary(l, LANE_XOR, goes_up, far);
    }
    return lane_binary(l, LANE_AND, is_between, goes_up);
}

/* An infinity takes its own code, or else NaN's, as in a float. */
static lane keep_specials(lane_program *l, const format *f, cast_input input, lane code)
{
    const value_table *table = f->table;
    lane judged = input.dividend ? input.dividend : input.value;
    lane is_infinite = lane_with(l, LANE_EQUAL, lane_magnitude(l, judged),
                                 carrier_of(lane_type_of(l, judged)).infinity);
    lane is_negative = lane_with(l, LANE_LESS, lane_bits(l, input.value), 0), by_sign[2];
    for (int sign = 0; sign < 2; sign++) {
        int own = table->infinity_codes[sign] < 0 ? table->nan_code : table->infinity_codes[sign];
        by_sign[sign] =
            own < 0 || f->overflow == OVERFLOW_SATURATE ? code : lane_integer(l, TYPE_I32, own);
    }
    code = lane_select(l, is_infinite, lane_select(l, is_negative, by_sign[1], by_sign[0]), code);
    uint64_t for_nan = format_has_nan(f) ? format_nan_code(f) : format_largest_code(f);
    return lane_select(l, lane_is_nan(l, input.value), lane_integer(l, TYPE_I32, (int64_t)for_nan),
                       code);
}

lane lane_encode_table(lane_program *l, const format *f, cast_input input)
{
    lane rank = search(l, f, input.value);
    if (f->round == ROUND_ZERO || f->round == ROUND_STOCHASTIC)
        rank =
            lane_select(l, takes_upper(l, f, input, rank), lane_with(l, LANE_ADD, rank, 1), rank);
    lane code = code_of_rank(l, f, rank);
    if (!input.is_finite)
        code = keep_specials(l, f, input, code);
    return input.clears ? lane_select(l, input.clears, lane_integer(l, TYPE_I32, 0), code) : code;
}
