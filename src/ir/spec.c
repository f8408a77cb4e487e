/* The facts of a format: defaults, special codes and range. */
#include "ir/spec.h"

#include "base/numbers.h"

#include <math.h>

_Static_assert(sizeof(format) == 48 && sizeof(spec) == 184, "specs must have no padding");

#define AS_NAME(name, spelling) [name] = (spelling),
const char *const rounding_names[] = {ROUNDINGS(AS_NAME) NULL};
const char *const overflow_names[] = {OVERFLOWS(AS_NAME) NULL};
const char *const nan_policy_names[] = {NAN_POLICIES(AS_NAME) NULL};
const char *const scale_rule_names[] = {SCALE_RULES(AS_NAME) NULL};

#define IEEE_FORMAT(x, y)          \
    {.kind = FORMAT_FLOAT,         \
     .bits = 1 + (x) + (y),        \
     .exponent_bits = (x),         \
     .mantissa_bits = (y),         \
     .bias = (1 << ((x) - 1)) - 1, \
     .nan = NAN_IEEE,              \
     .round = ROUND_EVEN,          \
     .overflow = OVERFLOW_IEEE,    \
     .is_signed = true}

const spec spec_f32 = {.element = IEEE_FORMAT(8, 23)};
const spec spec_f64 = {.element = IEEE_FORMAT(11, 52)};
const format format_e8m0 = {.kind = FORMAT_POWER,
                            .bits = 8,
                            .exponent_bits = 8,
                            .bias = 127,
                            .nan = NAN_FN,
                            .overflow = OVERFLOW_CLAMP};

rounding format_default_rounding(const format *f)
{
    return f->kind == FORMAT_HIF8 ? ROUND_AWAY : ROUND_EVEN;
}

nan_policy format_default_nan(const format *f)
{
    if (!f->is_signed || (f->exponent_bits == 4 && f->mantissa_bits == 3))
        return NAN_FN;
    return f->bits >= 8 && f->exponent_bits >= 2 && f->mantissa_bits >= 1 ? NAN_IEEE : NAN_NONE;
}

int format_default_bias(const format *f)
{
    if (f->kind != FORMAT_FLOAT && f->kind != FORMAT_POWER)
        return 0;
    int half = 1 << (f->exponent_bits - 1);
    return f->nan == NAN_FNUZ || f->nan == NAN_P3109 ? half : half - 1;
}

overflow format_default_overflow(const format *f, bool scaled)
{
    if (f->kind == FORMAT_INTEGER || f->kind == FORMAT_TABLE)
        return format_has_nan(f) || format_has_infinity(f) ? OVERFLOW_CLAMP : OVERFLOW_SATURATE;
    return !scaled && format_has_infinity(f) ? OVERFLOW_IEEE : OVERFLOW_CLAMP;
}

scale_rule format_default_rule(const format *scale)
{
    return scale->mantissa_bits == 0 ? RULE_FLOOR : RULE_ABSMAX;
}

void spec_hold(const spec *type)
{
    interned_retain(type->element.table);
    interned_retain(type->written);
}

void spec_drop(const spec *type)
{
    interned_release(type->element.table);
    interned_release(type->written);
}

spec spec_with_supplied(spec type, bool zeros, bool tensor_scale)
{
    type.has_zeros = type.has_zeros || (type.scaled && zeros);
    if (type.scaled && tensor_scale && !type.has_tensor_scale)
        type.has_tensor_scale = TENSOR_SCALE_SUPPLIED;
    return type;
}

spec spec_of_format(const format *f)
{
    return (spec){.element = *f};
}

spec spec_of_integers(int bits, bool is_signed)
{
    return (spec){.element = {.kind = FORMAT_INTEGER,
                              .bits = bits,
                              .overflow = OVERFLOW_SATURATE,
                              .is_signed = is_signed}};
}

spec spec_transposed(const spec *type)
{
    spec flipped = *type;
    flipped.block = extent_flipped(type->block, true);
    flipped.rotates_down = type->rotation && !type->rotates_down;
    flipped.is_turned = type->written && !type->is_turned;
    return flipped;
}

bool spec_equal(const spec *a, const spec *b)
{
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): its floats are never NaN or -0.
    return memcmp(a, b, sizeof *a) == 0;
}

bool format_same_codes(const format *a, const format *b)
{
    return a->kind == b->kind && a->bits == b->bits && a->exponent_bits == b->exponent_bits &&
           a->is_signed == b->is_signed && a->bias == b->bias && a->nan == b->nan &&
           a->table == b->table;
}

bool spec_same_storage(const spec *a, const spec *b)
{
    return format_same_codes(&a->element, &b->element) && extent_equal(a->block, b->block) &&
           format_same_codes(&a->scale, &b->scale) && a->has_zeros == b->has_zeros &&
           !a->has_tensor_scale == !b->has_tensor_scale && a->rotation == b->rotation &&
           a->rotates_down == b->rotates_down && a->written == b->written &&
           a->is_turned == b->is_turned;
}

bool format_is_wide(const format *f)
{
    return f->bits == 64 || (f->kind == FORMAT_INTEGER && f->bits == 32);
}

bool format_has_nan(const format *f)
{
    return f->nan != NAN_NONE;
}

bool format_has_free_nans(const format *f)
{
    static const format all[] = {IEEE_FORMAT(5, 10), IEEE_FORMAT(8, 7), IEEE_FORMAT(8, 23),
                                 IEEE_FORMAT(11, 52)};
    bool has = false;
    for (size_t i = 0; i < COUNT_OF(all); i++)
        has = has || format_same_codes(f, &all[i]);
    return has;
}

bool format_has_infinity(const format *f)
{
    if (f->table)
        return f->table->infinity_codes[0] >= 0 || f->table->infinity_codes[1] >= 0;
    return f->nan == NAN_IEEE || f->nan == NAN_P3109;
}

bool format_has_negative_zero(const format *f)
{
    return f->kind == FORMAT_FLOAT && f->is_signed && f->nan != NAN_FNUZ && f->nan != NAN_P3109;
}

bool format_values_have_one_code(const format *f)
{
    return !format_has_nan(f) && !f->flushes_subnormals &&
           (!f->table || f->table->ranks == 1 << f->bits);
}

uint64_t format_largest_code(const format *f)
{
    if (f->table)
        return f->table->codes[f->table->ranks - 1];
    uint64_t top = low_bits(f->bits - f->is_signed);
    uint64_t special = 0;
    switch (f->nan) {
    case NAN_NONE:
    case NAN_FNUZ:
        break;
    case NAN_IEEE:
        special = UINT64_C(1) << f->mantissa_bits;
        break;
    case NAN_FN:
        special = 1;
        break;
    case NAN_P3109:
        special = f->is_signed ? 1 : 2;
        break;
    }
    return top > special ? top - special : 0;
}

uint64_t format_nan_code(const format *f)
{
    if (f->table)
        return (uint64_t)max64(f->table->nan_code, 0);
    uint64_t top = low_bits(f->bits - f->is_signed);
    switch (f->nan) {
    case NAN_NONE:
        break;
    case NAN_IEEE:
        return format_largest_code(f) + 1 + (UINT64_C(1) << (f->mantissa_bits - 1));
    case NAN_FN:
        return top;
    case NAN_FNUZ:
    case NAN_P3109:
        return f->is_signed ? top + 1 : top;
    }
    return 0;
}

static double posit_magnitude(const format *f, uint64_t code)
{
    int left = f->bits - 1, run = 0;
    if (code == 0 || code >> left)
        return code ? ldexp(1, left << f->exponent_bits) : 0;
    uint64_t first = code >> (left - 1);
    for (; left > 0 && (code >> (left - 1) & 1) == first; left--)
        run++;
    left -= left > 0;
    double fields = ldexp((double)(code & low_bits(left)), f->exponent_bits - left);
    return ldexp(1 + fields - floor(fields),
                 (first ? run - 1 : -run) * (1 << f->exponent_bits) + (int)fields);
}

double format_magnitude(const format *f, uint64_t code)
{
    if (f->table)
        return f->table->values[code];
    if (f->kind == FORMAT_INTEGER)
        return ldexp((double)code, -f->bias);
    if (f->kind == FORMAT_POSIT)
        return posit_magnitude(f, code);
    if (f->kind == FORMAT_POWER)
        return ldexp(1, (int)code - f->bias);
    int field = (int)(code >> f->mantissa_bits);
    uint64_t significand = code & low_bits(f->mantissa_bits);
    if (field)
        significand |= UINT64_C(1) << f->mantissa_bits;
    return ldexp((double)significand, (field ? field : 1) - f->bias - f->mantissa_bits);
}

double format_value(const format *f, uint64_t code)
{
    uint64_t sign = (uint64_t)f->is_signed << (f->bits - 1), largest = format_largest_code(f);
    if (f->kind == FORMAT_INTEGER)
        return ldexp((double)(code & ~sign) - (double)(code & sign), -f->bias);
    if (f->table)
        return code < (uint64_t)f->table->count ? f->table->values[code] : NAN;
    if (f->kind == FORMAT_POSIT && code > sign)
        return -posit_magnitude(f, 2 * sign - code);
    if ((code & ~sign) > largest + format_has_infinity(f) ||
        (sign && code == sign && !format_has_negative_zero(f)))
        return NAN;
    double magnitude = (code & ~sign) > largest ? INFINITY : format_magnitude(f, code & ~sign);
    return code & sign ? -magnitude : magnitude;
}

double format_largest(const format *f)
{
    return format_magnitude(f, format_largest_code(f));
}

double format_lowest(const format *f)
{
    if (f->table)
        return table_ranked(f->table, 0);
    return f->is_signed ? -format_magnitude(f, format_largest_code(f) + (f->kind == FORMAT_INTEGER))
                        : format_magnitude(f, 0);
}

double format_least_positive(const format *f)
{
    for (int rank = 0;; rank++) {
        double value = format_magnitude(f, f->table ? f->table->codes[rank] : (uint64_t)rank);
        if (value > 0)
            return value;
    }
}

static double table_unit(const value_table *table, double reach)
{
    double unit = exp2(logb(reach));
    for (int i = 0; i < table->count; i++)
        while (fmod(table->values[i], unit) != 0)
            unit /= 2;
    return unit;
}

/* A supplied zero point may be anything that its container holds. */
static integer_range range_of_integers(const spec *type)
{
    const format *f = &type->element;
    int64_t largest = (int64_t)format_largest_code(f);
    integer_range range = {f->is_signed ? -largest - 1 : 0, largest, ldexp(1, -f->bias)};
    if (type->has_zeros) {
        int64_t largest_zero = (int64_t)low_bits(container_bits(f->bits) - f->is_signed);
        range.lowest -= largest_zero;
        range.largest += f->is_signed ? largest_zero + 1 : 0;
    }
    return range;
}

integer_range integer_range_of(const spec *type)
{
    const format *f = &type->element;
    if (f->kind == FORMAT_INTEGER)
        return range_of_integers(type);
    if (format_has_nan(f) || format_has_infinity(f) ||
        (f->table && f->table->count != 1 << f->bits))
        return (integer_range){0};
    double reach = fmax(format_largest(f), -format_lowest(f));
    double unit = f->table ? table_unit(f->table, reach) : format_least_positive(f);
    /* The unit joins the scale, and must not take a power of two out of f32's range. */
    unit = type->scaled ? fmin(unit, 1) : unit;
    if (reach / unit > INT16_MAX || (type->scaled && unit < 0x1p-22))
        return (integer_range){0};
    return (integer_range){(int64_t)(format_lowest(f) / unit), (int64_t)(format_largest(f) / unit),
                           unit};
}

extent extent_product(extent a, extent b)
{
    return (extent){saturating_multiply(a.rows, b.rows), saturating_multiply(a.columns, b.columns)};
}

static bool side_nests_in(int64_t fine, int64_t coarse)
{
    return coarse == FPJIT_WHOLE || coarse % fine == 0;
}

bool block_nests_in(extent fine, extent coarse)
{
    return side_nests_in(fine.rows, coarse.rows) && side_nests_in(fine.columns, coarse.columns);
}

extent block_ratio(extent coarse, extent fine)
{
    if (extent_equal(coarse, fine))
        return one_by_one;
    return (extent){coarse.rows == FPJIT_WHOLE ? FPJIT_WHOLE : coarse.rows / fine.rows,
                    coarse.columns == FPJIT_WHOLE ? FPJIT_WHOLE : coarse.columns / fine.columns};
}

extent extent_grid(extent shape, extent block)
{
    if (block_is_tensor(block))
        return (extent){1, 1};
    return (extent){divide_up(shape.rows, block.rows), divide_up(shape.columns, block.columns)};
}
