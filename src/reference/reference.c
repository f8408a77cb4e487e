#include "reference/reference.h"

#include <math.h>
#include <string.h>

/* For -1022 <= exponent <= 1023. ldexp would take most of the time of a full verification. */
static double two_to(int exponent)
{
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double power = 0;
    memcpy(&power, &bits, sizeof power);
    return power;
}

static double decode_integer(const format *f, uint64_t code)
{
    double count = (double)code;
    if (f->is_signed && count >= two_to(f->bits - 1))
        count -= two_to(f->bits);
    return count * two_to(-f->bias);
}

static double decode_float(const format *f, uint64_t code)
{
    uint64_t mantissas = UINT64_C(1) << f->mantissa_bits;
    uint64_t exponents = UINT64_C(1) << f->exponent_bits;
    uint64_t magnitudes = mantissas * exponents;
    uint64_t magnitude = code % magnitudes, m = code % mantissas, e = magnitude / mantissas;
    double sign = code >= magnitudes ? -1 : 1;
    switch (f->nan) {
    case NAN_NONE:
        break;
    case NAN_IEEE:
        if (e == exponents - 1)
            return m ? NAN : sign * INFINITY;
        break;
    case NAN_FN:
        if (magnitude == magnitudes - 1)
            return NAN;
        break;
    case NAN_FNUZ:
        if (code == magnitudes)
            return NAN;
        break;
    case NAN_P3109:
        if (code == (f->is_signed ? magnitudes : magnitudes - 1))
            return NAN;
        if (magnitude == magnitudes - (f->is_signed ? 1 : 2))
            return sign * INFINITY;
        break;
    }
    if (e == 0)
        return sign * (double)m * two_to(1 - f->bias - f->mantissa_bits);
    return sign * (double)(mantissas + m) * two_to((int)e - f->bias - f->mantissa_bits);
}

/* Reads the bits one by one, as the standard does. Those past the end count as 0. */
static double decode_posit(int bits, int es, uint64_t code)
{
    uint64_t half = UINT64_C(1) << (bits - 1);
    if (code % half == 0)
        return code ? NAN : 0;
    if (code > half)
        return -decode_posit(bits, es, 2 * half - code);
    uint64_t bit = half / 2;
    bool is_large = code & bit;
    int exponent = is_large ? -1 : 0;
    for (; bit && (bool)(code & bit) == is_large; bit /= 2)
        exponent += is_large ? 1 : -1;
    for (int i = 0; i < es; i++) {
        bit /= 2;
        exponent = 2 * exponent + (bool)(code & bit);
    }
    return (bit ? 1 + (double)(code % bit) / (double)bit : 1) * two_to(exponent);
}

double reference_decode(const reference_format *r, uint64_t code)
{
    if (r->f.bits == 64) {
        double value = 0;
        memcpy(&value, &code, sizeof value);
        return value;
    }
    switch (r->f.kind) {
    case FORMAT_INTEGER:
        return decode_integer(&r->f, code);
    case FORMAT_POSIT:
        return decode_posit(r->f.bits, r->f.exponent_bits, code);
    case FORMAT_TABLE:
    case FORMAT_HIF8:
        return code < (uint64_t)r->f.table->count ? r->f.table->values[code] : NAN;
    case FORMAT_POWER:
        return code == 255 ? NAN : two_to((int)code - 127);
    case FORMAT_FLOAT:
        break;
    }
    return decode_float(&r->f, code);
}

/* The first code whose value is this very one, or -1. */
static int find_code(const value_table *table, double value)
{
    for (int code = 0; code < table->count; code++) {
        double own = table->values[code];
        if (isnan(value) ? isnan(own) : own == value && !signbit(own) == !signbit(value))
            return code;
    }
    return -1;
}

static reference_format with_table_codes(reference_format r)
{
    double largest = 0;
    for (int code = 0; code < r.f.table->count; code++)
        if (isfinite(r.f.table->values[code]))
            largest = fmax(largest, r.f.table->values[code]);
    r.largest_code = (uint64_t)find_code(r.f.table, largest);
    r.has_nan = find_code(r.f.table, NAN) >= 0;
    r.nan_code = r.has_nan ? (uint64_t)find_code(r.f.table, NAN) : 0;
    return r;
}

/* The special codes are found by decoding, so their rules stand in one place. */
reference_format reference_format_of(const format *f)
{
    reference_format r = {.f = *f};
    if (f->table)
        return with_table_codes(r);
    uint64_t magnitudes = UINT64_C(1) << (f->bits - f->is_signed);
    r.sign_code = f->is_signed ? magnitudes : 0;
    for (uint64_t step = magnitudes / 2; step > 0; step /= 2)
        if (isfinite(reference_decode(&r, r.largest_code + step)))
            r.largest_code += step;
    if (f->kind == FORMAT_INTEGER)
        return r;

    r.infinity_code = r.largest_code + 1;
    r.has_infinity = r.infinity_code < magnitudes && isinf(reference_decode(&r, r.infinity_code));
    r.has_negative_zero = f->is_signed && reference_decode(&r, r.sign_code) == 0;
    r.has_nan = f->nan != NAN_NONE;
    if (f->nan == NAN_IEEE)
        r.nan_code = r.infinity_code + (UINT64_C(1) << f->mantissa_bits) / 2;
    else if (r.has_nan)
        r.nan_code = isnan(reference_decode(&r, r.sign_code)) ? r.sign_code : magnitudes - 1;
    return r;
}

static uint32_t scramble(uint32_t word)
{
    word = (word ^ word / 65536) * 2146121005U;
    word = (word ^ word / 32768) * 2221713035U;
    return word ^ word / 65536;
}

uint32_t reference_random(uint64_t seed, uint64_t index)
{
    uint64_t key = seed + 11400714819323198485U;
    key = (key ^ key >> 30) * 13787848793156543929U;
    key = (key ^ key >> 27) * 10723151780598845931U;
    key ^= key >> 31;
    uint32_t first = scramble((uint32_t)index + (uint32_t)key);
    return first + scramble(first ^ ((uint32_t)(index >> 32) + (uint32_t)(key >> 32)));
}

/* `place` is where the magnitude lies between its two neighbours, from 0 up to 1. */
static bool takes_far_neighbour(const format *f, bool negative, uint64_t near_code, double place,
                                uint32_t random)
{
    if (place == 0)
        return false;
    switch (f->round) {
    case ROUND_EVEN:
        return place > 0.5 || (place == 0.5 && near_code % 2 == 1);
    case ROUND_AWAY:
        return place >= 0.5;
    case ROUND_HALF_UP:
        return place > 0.5 || (place == 0.5 && !negative);
    case ROUND_HALF_ZERO:
        return place > 0.5;
    case ROUND_ZERO:
        return false;
    case ROUND_UP:
        return !negative;
    case ROUND_DOWN:
        return negative;
    case ROUND_ODD:
        return near_code % 2 == 0;
    case ROUND_STOCHASTIC:
        break;
    }
    double range = two_to(f->random_bits);
    return nearbyint(place * range) + (double)(random >> (32 - f->random_bits)) >= range;
}

/* The code of the rounded magnitude, in a format whose codes go on for ever. */
static uint64_t round_magnitude(const format *f, double x, uint32_t random)
{
    /* Outside this range all magnitudes round alike, and inside it the scaling below is exact. */
    double magnitude = fabs(x) > 0x1p200 ? 0x1p200 : fabs(x) < 0x1p-300 ? 0x1p-300 : fabs(x);
    if (x == 0 || (f->kind == FORMAT_POWER && magnitude < 0x1p-127))
        return 0;

    int spacing = -f->bias;
    int64_t codes_below = 0;
    if (f->kind != FORMAT_INTEGER) {
        int least = f->kind == FORMAT_POWER ? -127 : 1 - f->bias;
        int exponent = ilogb(magnitude) > least ? ilogb(magnitude) : least;
        spacing = exponent - f->mantissa_bits;
        codes_below = ((int64_t)(exponent - least) << f->mantissa_bits) - (f->kind == FORMAT_POWER);
    }
    double steps = magnitude * two_to(-spacing);
    if (steps > 0x1p40)
        return UINT64_C(1) << 40;
    int64_t whole = (int64_t)steps;
    uint64_t code = (uint64_t)(codes_below + whole);
    code += takes_far_neighbour(f, x < 0, code, steps - (double)whole, random);
    return f->flushes_subnormals && code < UINT64_C(1) << f->mantissa_bits ? 0 : code;
}

static uint64_t encode_integer(const reference_format *r, double x, double zero, uint32_t random)
{
    double count = isnan(x) ? 0 : copysign((double)round_magnitude(&r->f, x, random), x);
    count = fmax(fmin(count + zero, (double)r->largest_code), -(double)r->sign_code);
    return (uint64_t)(count < 0 ? count + 2 * (double)r->sign_code : count);
}

/* The sign of (x - a) - (b - x), which doubles may be too short to show directly. */
static int side_of_midpoint(double x, double a, double b)
{
    double large = fabs(a) > fabs(b) ? a : b, small = fabs(a) > fabs(b) ? b : a;
    long double rest = 2.0L * x - large;
    if (fabs(x) < 0x1p-8 * fabs(large))
        return (2.0L * x > (long double)large + small) - (2.0L * x < (long double)large + small);
    return (rest > small) - (rest < small);
}

/* The finite value that lies nearest below x, or above it. NaN if there is none. Of the two zeros,
 * it is the one with x's sign. */
static double table_neighbour(const value_table *table, double x, double side)
{
    double found = NAN;
    for (int code = 0; code < table->count; code++) {
        double value = table->values[code];
        bool is_nearer =
            !(side * value >= side * found) || (value == found && !signbit(value) == !signbit(x));
        if (isfinite(value) && side * value >= side * x && is_nearer)
            found = value;
    }
    return found;
}

static uint64_t encode_table(const reference_format *r, double x, uint32_t random)
{
    const value_table *table = r->f.table;
    if (isnan(x))
        return r->has_nan ? r->nan_code : r->largest_code;
    /* HiFloat8's infinity stands where 1.5 times its largest value would. */
    if (r->f.overflow == OVERFLOW_IEEE && fabs(x) >= 1.25 * table->values[r->largest_code])
        x = copysign(INFINITY, x);
    if (isinf(x) && r->f.overflow != OVERFLOW_SATURATE && (find_code(table, x) >= 0 || r->has_nan))
        return find_code(table, x) >= 0 ? (uint64_t)find_code(table, x) : r->nan_code;

    bool negative = signbit(x);
    double near = table_neighbour(table, x, negative ? 1 : -1),
           far = table_neighbour(table, x, negative ? -1 : 1);
    if (!(near != far) || isnan(near) || isnan(far))
        return (uint64_t)find_code(table, isnan(near) ? far : near);
    double place = (x - near) / (far - near);
    if (r->f.round != ROUND_STOCHASTIC)
        place = 0.5 + 0.25 * side_of_midpoint(x, near, far) * (negative ? -1 : 1);
    /* A tie at zero has no side that is nearer to zero, and takes the negative one. */
    if (r->f.round == ROUND_HALF_ZERO && x == 0 && place == 0.5)
        return (uint64_t)find_code(table, fmin(near, far));
    int near_code = find_code(table, near), far_code = find_code(table, far);
    bool is_odd = near_code % 2 == far_code % 2 ? near_code > far_code : near_code % 2;
    return (uint64_t)(takes_far_neighbour(&r->f, negative, is_odd, place, random) ? far_code
                                                                                  : near_code);
}

/* A posit with one more bit has its values where this one's rounding changes. */
static uint64_t encode_posit(const reference_format *r, double x)
{
    if (isnan(x) || (isinf(x) && r->f.overflow != OVERFLOW_SATURATE))
        return r->nan_code;
    uint64_t code = 0;
    for (uint64_t step = r->sign_code / 2; step > 0; step /= 2)
        code += reference_decode(r, code + step) <= fabs(x) ? step : 0;
    double boundary = decode_posit(r->f.bits + 1, r->f.exponent_bits, 2 * code + 1);
    if (code < r->largest_code && x != 0)
        code += code == 0 || fabs(x) > boundary || (fabs(x) == boundary && code % 2);
    return x < 0 ? 2 * r->sign_code - code : code;
}

static bool overflow_gives_largest(const format *f, bool negative, bool infinite)
{
    switch (f->overflow) {
    case OVERFLOW_SATURATE:
        return true;
    case OVERFLOW_CLAMP:
        return !infinite;
    case OVERFLOW_IEEE:
        break;
    }
    return !infinite && (f->round == ROUND_ODD || f->round == ROUND_ZERO ||
                         f->round == (negative ? ROUND_UP : ROUND_DOWN));
}

static uint64_t encode_float(const reference_format *r, double x, uint32_t random)
{
    if (isnan(x))
        return r->has_nan ? r->nan_code : r->largest_code;
    bool negative = signbit(x);
    uint64_t code = round_magnitude(&r->f, x, random);
    bool to_largest = !r->has_nan || overflow_gives_largest(&r->f, negative, isinf(x));

    if (negative && !r->f.is_signed) {
        bool rounds_to_zero = r->f.kind == FORMAT_POWER ? x == 0 : code == 0;
        return rounds_to_zero || to_largest ? 0 : r->nan_code;
    }
    if (code > r->largest_code) {
        if (!to_largest && !r->has_infinity)
            return r->nan_code;
        code = to_largest ? r->largest_code : r->infinity_code;
    }
    return negative && (code != 0 || r->has_negative_zero) ? r->sign_code + code : code;
}

uint64_t reference_encode_from(const reference_format *r, double x, double zero, uint32_t random)
{
    if (r->f.bits == 64) {
        uint64_t code = 0;
        memcpy(&code, &x, sizeof code);
        return code;
    }
    if (r->f.table)
        return encode_table(r, x, random);
    if (r->f.kind == FORMAT_POSIT)
        return encode_posit(r, x);
    return r->f.kind == FORMAT_INTEGER ? encode_integer(r, x, zero, random)
                                       : encode_float(r, x, random);
}

uint64_t reference_encode(const reference_format *r, double x, uint32_t random)
{
    return reference_encode_from(r, x, 0, random);
}
