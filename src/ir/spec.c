/* The facts of a format: defaults, special codes and range. */
#include "ir/spec.h"

#include "base/numbers.h"

#include <math.h>

_Static_assert(sizeof(format) == 48 && sizeof(spec) == 168, "specs must have no padding");

#define AS_NAME(name, spelling) [name] = (spelling),
const char *const rounding_names[] = {ROUNDINGS(AS_NAME) NULL};
const char *const overflow_names[] = {OVERFLOWS(AS_NAME) NULL};
const char *const nan_policy_names[] = {NAN_POLICIES(AS_NAME) NULL};
const char *const scale_rule_names[] = {SCALE_RULES(AS_NAME) NULL};

const char *const part_names[PARTS] = {"codes", "scales", "zero points", "tensor scale"};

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

nan_policy format_default_nan(const format *f)
{
    if (!f->is_signed || (f->exponent_bits == 4 && f->mantissa_bits == 3))
        return NAN_FN;
    return f->bits >= 8 && f->exponent_bits >= 2 && f->mantissa_bits >= 1 ? NAN_IEEE : NAN_NONE;
}

int format_default_bias(const format *f)
{
    if (f->kind == FORMAT_INTEGER || f->kind == FORMAT_TABLE)
        return 0;
    int half = 1 << (f->exponent_bits - 1);
    return f->nan == NAN_FNUZ || f->nan == NAN_P3109 ? half : half - 1;
}

overflow format_default_overflow(const format *f, bool scaled)
{
    if (f->kind == FORMAT_INTEGER || f->kind == FORMAT_TABLE)
        return OVERFLOW_SATURATE;
    return !scaled && format_has_infinity(f) ? OVERFLOW_IEEE : OVERFLOW_CLAMP;
}

scale_rule format_default_rule(const format *scale)
{
    return scale->mantissa_bits == 0 ? RULE_FLOOR : RULE_ABSMAX;
}

format spec_part_format(const spec *type, part which)
{
    switch (which) {
    case PART_CODES:
        break;
    case PART_SCALES:
        return type->scale;
    case PART_ZEROS:
        return (format){.kind = FORMAT_INTEGER,
                        .bits = container_bits(type->element.bits),
                        .overflow = OVERFLOW_SATURATE,
                        .is_signed = type->element.is_signed};
    case PART_TENSOR_SCALE:
        return spec_f32.element;
    }
    return type->element;
}

extent spec_part_block(const spec *type, part which)
{
    return which == PART_CODES          ? (extent){1, 1}
           : which == PART_TENSOR_SCALE ? (extent){FPJIT_WHOLE, FPJIT_WHOLE}
                                        : type->block;
}

double spec_peak(const spec *type)
{
    return type->peak_count ? type->peaks[0] : format_largest(&type->element);
}

double spec_least_peak(const spec *type)
{
    double least = spec_peak(type);
    for (int i = 1; i < type->peak_count; i++)
        least = fmin(least, type->peaks[i]);
    return least;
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

spec spec_transposed(const spec *type)
{
    spec flipped = *type;
    flipped.block = extent_flipped(type->block, true);
    flipped.rotates_down = type->rotation && !type->rotates_down;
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
           a->rotates_down == b->rotates_down;
}

bool format_is_wide(const format *f)
{
    return f->bits == 64 || (f->kind == FORMAT_INTEGER && f->bits == 32);
}

bool format_has_nan(const format *f)
{
    return f->nan != NAN_NONE;
}

bool format_has_infinity(const format *f)
{
    return f->nan == NAN_IEEE || f->nan == NAN_P3109;
}

bool format_has_negative_zero(const format *f)
{
    return f->kind == FORMAT_FLOAT && f->is_signed && f->nan != NAN_FNUZ && f->nan != NAN_P3109;
}

uint64_t format_largest_code(const format *f)
{
    if (f->table)
        return (uint64_t)f->table->count - 1;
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

double format_magnitude(const format *f, uint64_t code)
{
    if (f->table)
        return f->table->values[code];
    if (f->kind == FORMAT_INTEGER)
        return ldexp((double)code, -f->bias);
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
    return f->is_signed ? -format_magnitude(f, format_largest_code(f) + (f->kind == FORMAT_INTEGER))
                        : format_magnitude(f, 0);
}

double format_least_positive(const format *f)
{
    uint64_t code = 0;
    while (format_magnitude(f, code) <= 0)
        code++;
    return format_magnitude(f, code);
}

extent extent_grid(extent shape, extent block)
{
    if (block_is_tensor(block))
        return (extent){1, 1};
    return (extent){divide_up(shape.rows, block.rows), divide_up(shape.columns, block.columns)};
}
