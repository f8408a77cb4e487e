/* The public handle of a spec. */
#include "ir/spec.h"

#include "base/float_mode.h"
#include "base/numbers.h"

#include <stdio.h>
#include <stdlib.h>

static const fpjit_nan_policy public_nan_policies[] = {[NAN_NONE] = FPJIT_NAN_NONE,
                                                       [NAN_IEEE] = FPJIT_NAN_IEEE,
                                                       [NAN_FN] = FPJIT_NAN_FN,
                                                       [NAN_FNUZ] = FPJIT_NAN_FNUZ,
                                                       [NAN_P3109] = FPJIT_NAN_P3109};

fpjit_status spec_export(const spec *type, fpjit_spec **handle, fpjit_error *error)
{
    spec element = spec_of_format(&type->element), scale = spec_of_format(&type->scale);
    spec zero = {.element = spec_part_format(type, PART_ZEROS)};
    bool may_have_zeros = type->scaled && type->element.kind == FORMAT_INTEGER;
    const spec *spelled[] = {type, &element, type->scaled ? &scale : NULL,
                             may_have_zeros ? &zero : NULL};
    spec_text texts[COUNT_OF(spelled)];
    size_t bytes = sizeof **handle;
    for (size_t i = 0; i < COUNT_OF(spelled); i++) {
        if (spelled[i])
            texts[i] = spec_spell(spelled[i]);
        bytes += spelled[i] ? strlen(texts[i].text) + 1 : 0;
    }
    fpjit_spec *made = calloc(1, bytes);
    if (!made)
        return FAIL_MEMORY(error);
    made->value = *type;
    made->references = 1;
    table_retain(type->element.table);
    const char **places[] = {&made->canonical, &made->element, &made->scale, &made->zero};
    char *next = (char *)(made + 1);
    for (size_t i = 0; i < COUNT_OF(spelled); i++) {
        if (!spelled[i])
            continue;
        *places[i] = next;
        next = mempcpy(next, texts[i].text, strlen(texts[i].text) + 1);
    }
    *handle = made;
    return FPJIT_OK;
}

fpjit_status fpjit_spec_parse(const char *text, fpjit_spec **spec_out, fpjit_error *error)
{
    REQUIRE(spec_out, error);
    *spec_out = NULL;
    REQUIRE(text, error);
    spec type;
    TRY(spec_parse(text, strlen(text), &type, error));
    fpjit_status status = spec_export(&type, spec_out, error);
    table_release(type.element.table);
    return status;
}

fpjit_status fpjit_spec_from_format(const fpjit_float_format *fields, fpjit_spec **spec_out,
                                    fpjit_error *error)
{
    REQUIRE(spec_out, error);
    *spec_out = NULL;
    REQUIRE(fields, error);
    fpjit_float_format f;
    TRY(sized_read(&f, sizeof f, fields, "fpjit_float_format", error));
    if (f.exponent_bits < 0 || f.mantissa_bits < 0 ||
        (f.exponent_bits == 8 && f.mantissa_bits == 0 && !f.is_unsigned && !f.nan))
        return FAIL(error, FPJIT_ERROR_SPEC,
                    "no %s float with that NaN policy has %d exponent bits and %d mantissa bits",
                    f.is_unsigned ? "unsigned" : "signed", f.exponent_bits, f.mantissa_bits);
    if (f.bias != 0 && !f.has_bias)
        return FAIL_ARGUMENT(error, "bias is %d, but has_bias is not set", f.bias);

    char bias[32] = "", nan[32] = "";
    if (f.has_bias)
        snprintf(bias, sizeof bias, ",bias=%d", f.bias);
    for (size_t i = 0; i < COUNT_OF(public_nan_policies); i++)
        if (public_nan_policies[i] == f.nan)
            snprintf(nan, sizeof nan, ",nan=%s", nan_policy_names[i]);
    if (f.nan != FPJIT_NAN_DEFAULT && !nan[0])
        return FAIL_ARGUMENT(error, "%d is not an fpjit_nan_policy", (int)f.nan);

    const char *keys = f.keys ? f.keys : "";
    char *source = NULL;
    if (asprintf(&source, "%se%dm%d%s%s%s%s", f.is_unsigned ? "u" : "", f.exponent_bits,
                 f.mantissa_bits, bias, nan, *keys ? "," : "", keys) < 0)
        return FAIL_MEMORY(error);
    char *first_comma = strchr(source, ',');
    if (first_comma)
        *first_comma = ':';
    fpjit_status status = fpjit_spec_parse(source, spec_out, error);
    free(source);
    return status;
}

fpjit_spec *spec_retain(const fpjit_spec *handle)
{
    fpjit_spec *shared = (fpjit_spec *)handle;
    if (!shared || shared->references == 0)
        return NULL;
    shared->references++;
    return shared;
}

void fpjit_spec_free(fpjit_spec *handle)
{
    if (!handle || --handle->references > 0)
        return;
    table_release(handle->value.element.table);
    free(handle);
}

const char *fpjit_spec_text(const fpjit_spec *handle)
{
    return handle ? handle->canonical : NULL;
}

static void describe_range(const format *f, fpjit_spec_info *info)
{
    float_mode host = float_mode_enter();
    info->largest = format_largest(f);
    info->lowest = format_lowest(f);
    info->least_positive = format_least_positive(f);
    if (f->kind == FORMAT_POWER)
        info->least_normal = info->least_positive;
    else if (f->kind == FORMAT_FLOAT && info->largest_code >> f->mantissa_bits)
        info->least_normal = format_magnitude(f, UINT64_C(1) << f->mantissa_bits);
    info->is_signed = info->lowest < 0;
    for (int i = 0; i < info->table_size; i++) {
        info->has_zero = info->has_zero || info->table[i] == 0;
        info->has_negative_zero =
            info->has_negative_zero || bits_of_float(info->table[i]) == 1U << 31;
    }
    float_mode_leave(host);
}

fpjit_status fpjit_spec_describe(const fpjit_spec *handle, fpjit_spec_info *info,
                                 fpjit_error *error)
{
    if (!handle)
        return FAIL_ARGUMENT(error, "spec is NULL");
    const spec *type = &handle->value;
    const format *f = &type->element;
    fpjit_spec_info ours = {
        .bits = f->bits,
        .exponent_bits = f->exponent_bits,
        .mantissa_bits = f->mantissa_bits,
        .bias = f->bias,
        .nan = public_nan_policies[f->nan],
        .is_integer = f->kind == FORMAT_INTEGER,
        .is_stochastic = f->round == ROUND_STOCHASTIC,
        .has_nan = format_has_nan(f),
        .has_infinity = format_has_infinity(f),
        .has_zero = f->kind != FORMAT_POWER && !f->table,
        .has_negative_zero = format_has_negative_zero(f),
        .nan_code = format_nan_code(f),
        .infinity_code = format_has_infinity(f) ? format_largest_code(f) + 1 : 0,
        .largest_code = format_largest_code(f),
        .block_rows = type->block.rows,
        .block_columns = type->block.columns,
        .scale_bytes = type->scaled ? container_bits(type->scale.bits) / 8 : 0,
        .element = handle->element,
        .scale = handle->scale,
        .table_size = f->table ? f->table->count : 0,
        .table = f->table ? f->table->values : NULL,
        .has_zeros = type->has_zeros,
        .has_tensor_scale = type->has_tensor_scale,
        .zero = handle->zero,
        .zero_bytes = handle->zero ? container_bits(f->bits) / 8 : 0,
        .rotate_rows = type->rotates_down ? type->rotation : 1,
        .rotate_columns = type->rotation && !type->rotates_down ? type->rotation : 1,
    };
    describe_range(f, &ours);
    return sized_write(info, &ours, sizeof ours, "fpjit_spec_info", error);
}
