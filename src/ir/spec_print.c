/* The canonical spelling of a spec: its keys in one order, and none that has its default. */
#include "ir/spec.h"

#include "base/numbers.h"
#include "ir/definition.h"
#include "ir/number_text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

PRINTF_LIKE(2, 3) static void add_key(spec_text *out, const char *pattern, ...)
{
    size_t length = strlen(out->text);
    out->text[length] = strchr(out->text, ':') ? ',' : ':';
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(out->text + length + 1, sizeof out->text - length - 1, pattern, arguments);
    va_end(arguments);
}

static void add_numbers(spec_text *out, const char *key, const float *numbers, int count)
{
    add_key(out, "%s=%s", key, count > 1 ? "(" : "");
    size_t length = strlen(out->text);
    for (int i = 0; i < count; i++)
        length += (size_t)snprintf(out->text + length, sizeof out->text - length, "%s%s",
                                   number_spell(numbers[i]).text,
                                   i + 1 < count ? ","
                                   : count > 1   ? ")"
                                                 : "");
}

static spec_text spell_name(const format *f)
{
    static const struct {
        int exponent_bits, mantissa_bits;
        const char *name;
    } famous[] = {{11, 52, "f64"}, {8, 23, "f32"}, {8, 10, "tf32"}, {8, 7, "bf16"}, {5, 10, "f16"}};

    spec_text out = {"table"};
    if (f->kind == FORMAT_HIF8)
        return (spec_text){"hif8"};
    if (f->kind == FORMAT_POSIT) {
        snprintf(out.text, sizeof out.text, "posit%d", f->bits);
        if (f->exponent_bits != DEFAULT_POSIT_ES)
            add_key(&out, "es=%d", f->exponent_bits);
        return out;
    }
    if (f->table) {
        add_numbers(&out, "values", f->table->values, f->table->count);
        return out;
    }
    const char *sign = f->is_signed || f->kind == FORMAT_POWER ? "" : "u";
    if (f->kind == FORMAT_INTEGER)
        snprintf(out.text, sizeof out.text, "%sint%d", sign, f->bits);
    else
        snprintf(out.text, sizeof out.text, "%se%dm%d", sign, f->exponent_bits, f->mantissa_bits);

    if (!f->is_signed || f->nan != NAN_IEEE || f->bias != format_default_bias(f))
        return out;
    for (size_t i = 0; i < COUNT_OF(famous); i++)
        if (famous[i].exponent_bits == f->exponent_bits &&
            famous[i].mantissa_bits == f->mantissa_bits)
            snprintf(out.text, sizeof out.text, "%s", famous[i].name);
    return out;
}

static spec_text spell_format(const format *f, bool scaled)
{
    spec_text out = spell_name(f);
    if (f->bias != format_default_bias(f))
        add_key(&out, "bias=%d", f->bias);
    /* Only its nan key tells an ordinary e8m0 or ue8m0 from OCP's. */
    bool like_power = f->exponent_bits == 8 && f->mantissa_bits == 0;
    if (f->kind == FORMAT_FLOAT && (like_power || f->nan != format_default_nan(f)))
        add_key(&out, "nan=%s", nan_policy_names[f->nan]);
    if (f->round != format_default_rounding(f))
        add_key(&out, "round=%s", rounding_names[f->round]);
    if (f->round == ROUND_STOCHASTIC && f->random_bits != DEFAULT_RANDOM_BITS)
        add_key(&out, "rbits=%d", f->random_bits);
    if (f->overflow != format_default_overflow(f, scaled))
        add_key(&out, "overflow=%s", overflow_names[f->overflow]);
    if (f->flushes_subnormals)
        add_key(&out, "subnormals=no");
    return out;
}

spec_text block_spell(extent block)
{
    spec_text out = {0};
    if (block.rows == FPJIT_WHOLE)
        snprintf(out.text, sizeof out.text, "%s", block.columns == 1 ? "col" : "tensor");
    else if (block.columns == FPJIT_WHOLE)
        snprintf(out.text, sizeof out.text, "row");
    else if (block.rows == 1)
        snprintf(out.text, sizeof out.text, "%" PRId64, block.columns);
    else
        snprintf(out.text, sizeof out.text, "%" PRId64 "x%" PRId64, block.rows, block.columns);
    return out;
}

static void add_scaling(spec_text *out, const spec *type)
{
    add_key(out, "block=%s", block_spell(type->block).text);
    spec_text scale = spell_format(&type->scale, false);
    if (strchr(scale.text, ':'))
        add_key(out, "scale=(%s)", scale.text);
    else if (strcmp(scale.text, "f32") != 0)
        add_key(out, "scale=%s", scale.text);
    if (type->searches || type->rule != format_default_rule(&type->scale))
        add_key(out, "rule=%s", scale_rule_names[type->searches ? RULE_MSE : type->rule]);
    if (type->has_zeros && type->rule != RULE_MINMAX)
        add_key(out, "zeros=supplied");
    else if (type->searches && type->has_zeros != format_needs_zeros(&type->element))
        add_key(out, "zeros=%s", type->has_zeros ? "yes" : "no");
    if (type->has_tensor_scale)
        add_key(out, "tensor_scale=%s",
                type->has_tensor_scale == TENSOR_SCALE_SUPPLIED ? "supplied" : "yes");
    if (type->peak_count)
        add_numbers(out, "peak", type->peaks, type->peak_count);
    if (bits_of_float(type->min_scale))
        add_numbers(out, "min_scale", &type->min_scale, 1);
    if (type->uses_reciprocal)
        add_key(out, "reciprocal=yes");
}

spec_text spec_spell(const spec *type)
{
    spec_text out = spell_format(&type->element, type->scaled);
    if (type->written)
        snprintf(out.text, sizeof out.text, "%s", type->written->name);
    if (type->is_turned)
        add_key(&out, "transposed=yes");
    if (type->scaled)
        add_scaling(&out, type);
    if (type->rotation)
        add_key(&out, "rotate=%d%s", type->rotation, type->rotates_down ? "x1" : "");
    return out;
}
