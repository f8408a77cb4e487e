/* The public handle of a spec. */
#include "ir/spec.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "ir/definition.h"

#include <stdio.h>
#include <stdlib.h>

static const fpjit_nan_policy public_nan_policies[] = {[NAN_NONE] = FPJIT_NAN_NONE,
                                                       [NAN_IEEE] = FPJIT_NAN_IEEE,
                                                       [NAN_FN] = FPJIT_NAN_FN,
                                                       [NAN_FNUZ] = FPJIT_NAN_FNUZ,
                                                       [NAN_P3109] = FPJIT_NAN_P3109};

/* The strings that follow a handle. With no handle, they are only measured. */
typedef struct strings {
    char *start;
    size_t used;
} strings;

static const char *add_string(strings *s, const char *first, const char *second)
{
    char *at = s->start ? s->start + s->used : NULL;
    if (at)
        stpcpy(stpcpy(at, first), second);
    s->used += strlen(first) + strlen(second) + 1;
    return at;
}

/* A caller may supply a tensor scale, and zero points for integers. */
static bool may_have_part(const spec *type, part which)
{
    spec fullest = spec_with_supplied(*type, type->element.kind == FORMAT_INTEGER, true);
    return spec_has_part(&fullest, which);
}

static const format *described_element(const spec *type)
{
    return type->written ? &type->written->form.found.element : &type->element;
}

static void spell_all(fpjit_spec *made, strings *s)
{
    const spec *type = &made->value;
    spec_text name = spec_spell(type);
    made->canonical = made->name = add_string(s, name.text, "");
    made->element =
        add_string(s, spec_spell(&(spec){.element = *described_element(type)}).text, "");
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (may_have_part(type, which))
            made->entries[which] = add_string(
                s, spec_spell(&(spec){.element = spec_part_format(type, which)}).text, "");
    if (!type->written)
        return;
    made->definition = add_string(s, type->written->text, name.text + strlen(type->written->name));
    made->form = add_string(s, definition_describe(type->written).text, "");
    if (!type->written->is_shipped)
        made->canonical = made->definition;
}

fpjit_status spec_export(const spec *type, fpjit_spec **handle, fpjit_error *error)
{
    strings measured = {0};
    spell_all(&(fpjit_spec){*type}, &measured);
    fpjit_spec *made = calloc(1, sizeof *made + measured.used);
    if (!made)
        return FAIL_MEMORY(error);
    made->value = *type;
    made->references = 1;
    spec_hold(type);
    spell_all(made, &(strings){(char *)(made + 1)});
    *handle = made;
    return FPJIT_OK;
}

static fpjit_status export_parsed(fpjit_status status, const spec *type, fpjit_spec **handle,
                                  fpjit_error *error)
{
    if (status == FPJIT_OK)
        status = spec_export(type, handle, error);
    spec_drop(type);
    return status;
}

fpjit_status fpjit_spec_parse(const char *source, fpjit_spec **spec_out, fpjit_error *error)
{
    REQUIRE(spec_out, error);
    *spec_out = NULL;
    if (!source)
        return FAIL_ARGUMENT(error, "text is NULL");
    spec type;
    TRY(spec_parse(source, strlen(source), &type, error));
    return export_parsed(FPJIT_OK, &type, spec_out, error);
}

fpjit_status fpjit_spec_define(const char *source, size_t length, fpjit_spec **spec_out,
                               fpjit_error *error)
{
    REQUIRE(spec_out, error);
    *spec_out = NULL;
    if (!source)
        return FAIL_ARGUMENT(error, "text is NULL");
    spec type = {0};
    return export_parsed(spec_define(source, length, &type, error), &type, spec_out, error);
}

fpjit_status fpjit_spec_transpose(const fpjit_spec *handle, fpjit_spec **transposed,
                                  fpjit_error *error)
{
    REQUIRE(transposed, error);
    *transposed = NULL;
    if (!handle)
        return FAIL_ARGUMENT(error, "spec is NULL");
    spec type = spec_transposed(&handle->value);
    return spec_export(&type, transposed, error);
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

fpjit_spec *fpjit_spec_retain(const fpjit_spec *handle)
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
    spec_drop(&handle->value);
    free(handle);
}

const char *fpjit_spec_text(const fpjit_spec *handle)
{
    return handle ? handle->canonical : NULL;
}

const char *fpjit_spec_name(const fpjit_spec *handle)
{
    return handle ? handle->name : NULL;
}

fpjit_status fpjit_spec_plane(const fpjit_spec *handle, size_t index, fpjit_plane_info *info,
                              fpjit_error *error)
{
    static const char *const names[BUILT_IN_PARTS] = {"codes", "scales", "zeros", "tensor_scale"};
    if (!handle)
        return FAIL_ARGUMENT(error, "spec is NULL");
    const spec *type = &handle->value;
    part which = (part)index;
    fpjit_plane_info ours = {0};
    if (index < PARTS && handle->entries[index]) {
        extent block = spec_part_block(type, which), entries = spec_part_entries(type, which);
        ours = (fpjit_plane_info){0,
                                  type->written ? spec_part_name(type, which) : names[which],
                                  handle->entries[which],
                                  block.rows,
                                  block.columns,
                                  (int)entries.rows,
                                  (int)entries.columns,
                                  spec_part_bits(type, which)};
    }
    return sized_write(info, &ours, sizeof ours, "fpjit_plane_info", error);
}

static double bits_per_value(const spec *type)
{
    double bits = 0;
    for (part which = PART_CODES; (int)which < PARTS; which++) {
        extent block =
            spec_has_part(type, which) ? spec_part_block(type, which) : (extent){FPJIT_WHOLE};
        if (max64(block.rows, block.columns) == FPJIT_WHOLE)
            continue;
        extent entries = spec_part_entries(type, which);
        bits += (double)(spec_part_bits(type, which) * entries.rows * entries.columns) /
                (double)(block.rows * block.columns);
    }
    return bits;
}

static uint64_t infinity_code(const format *f)
{
    if (f->table)
        return (uint64_t)max64(f->table->infinity_codes[0], 0);
    return format_has_infinity(f) ? format_largest_code(f) + 1 : 0;
}

static void describe_range(const spec *type, const format *f, fpjit_spec_info *info)
{
    float_mode host = float_mode_enter();
    info->bits_per_value = bits_per_value(type);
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
    const format *f = described_element(type);
    const char *zero = type->scaled ? handle->entries[PART_ZEROS] : NULL;
    extent period =
        extent_flipped(type->written ? type->written->period : (extent){0}, type->is_turned);
    extent encoded =
        extent_flipped(type->written ? type->written->encoder_unit : (extent){0}, type->is_turned);
    fpjit_spec_info ours = {
        .bits = f->bits,
        .exponent_bits = f->exponent_bits,
        .mantissa_bits = f->mantissa_bits,
        .bias = f->bias,
        .nan = public_nan_policies[f->nan],
        .is_integer = f->kind == FORMAT_INTEGER,
        .is_stochastic = spec_is_stochastic(type),
        .has_nan = format_has_nan(f),
        .has_infinity = format_has_infinity(f),
        .has_zero = f->kind != FORMAT_POWER && !f->table,
        .has_negative_zero = format_has_negative_zero(f),
        .nan_code = format_nan_code(f),
        .infinity_code = infinity_code(f),
        .largest_code = format_largest_code(f),
        .block_rows = type->block.rows,
        .block_columns = type->block.columns,
        .scale_bytes = type->scaled ? container_bits(type->scale.bits) / 8 : 0,
        .element = handle->element,
        .scale = type->scaled ? handle->entries[PART_SCALES] : NULL,
        .table_size = f->table ? f->table->count : 0,
        .table = f->table ? f->table->values : NULL,
        .has_zeros = type->has_zeros,
        .has_tensor_scale = type->has_tensor_scale,
        .zero = zero,
        .zero_bytes = zero ? container_bits(f->bits) / 8 : 0,
        .rotate_rows = type->rotates_down ? type->rotation : 1,
        .rotate_columns = type->rotation && !type->rotates_down ? type->rotation : 1,
        .definition = handle->definition,
        .form = handle->form,
        .is_transposed = type->is_turned != 0,
        .is_read_only = type->written && !type->written->encoder,
        .period_rows = period.rows,
        .period_columns = period.columns,
        .encoded_rows = encoded.rows,
        .encoded_columns = encoded.columns,
    };
    describe_range(type, f, &ours);
    return sized_write(info, &ours, sizeof ours, "fpjit_spec_info", error);
}
