/* fpjit info: a format's range, precision and special codes. */
#include "cli/cli.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { WIDEST_LISTED = 16 };

static const char *nan_policy_name(fpjit_nan_policy policy)
{
    switch (policy) {
    case FPJIT_NAN_IEEE:
        return "ieee";
    case FPJIT_NAN_FN:
        return "fn";
    case FPJIT_NAN_FNUZ:
        return "fnuz";
    case FPJIT_NAN_P3109:
        return "p3109";
    case FPJIT_NAN_DEFAULT:
    case FPJIT_NAN_NONE:
        break;
    }
    return "none";
}

short_text block_text(int64_t rows, int64_t columns)
{
    short_text out;
    if (rows == FPJIT_WHOLE)
        snprintf(out.text, sizeof out.text, "%s", columns == 1 ? "col" : "tensor");
    else if (columns == FPJIT_WHOLE)
        snprintf(out.text, sizeof out.text, "row");
    else
        snprintf(out.text, sizeof out.text, "%" PRId64 "x%" PRId64, rows, columns);
    return out;
}

/* The value of every code, from malloc. */
static double *decode_all(invocation *call, const fpjit_spec_info *info)
{
    if (info->bits > WIDEST_LISTED) {
        error_write(&call->error, FPJIT_ERROR_ARGUMENT,
                    "--values lists formats of up to %d bits, and this has %d", WIDEST_LISTED,
                    info->bits);
        return NULL;
    }
    int64_t count = INT64_C(1) << info->bits;
    uint64_t *codes = calloc((size_t)count, sizeof *codes);
    double *values = calloc((size_t)count, sizeof *values);
    for (int64_t i = 0; codes && i < count; i++)
        codes[i] = (uint64_t)i;
    fpjit_tensor q = {
        .size = sizeof q, .rows = 1, .columns = count, .codes = plane_of_words(codes, count)};
    fpjit_tensor y = {
        .size = sizeof y, .rows = 1, .columns = count, .codes = {values, q.codes.bytes}};
    q.spec = call_spec(call, info->element, NULL);
    y.spec = call_spec(call, "f64", NULL);
    bool done = codes && values
                    ? call_context(call) &&
                          fpjit_dequantize(call->context, &q, &y, NULL, &call->error) == FPJIT_OK
                    : REFUSE_MEMORY(&call->error);
    free(codes);
    if (done)
        return values;
    free(values);
    return NULL;
}

static json_t *optional_code(bool exists, uint64_t code, int bits)
{
    return exists ? json_string(code_text(code, bits).text) : json_null();
}

static json_t *info_json(const fpjit_spec *spec, const fpjit_spec_info *info, const double *values)
{
    if (info->definition)
        return json_pack("{s:s, s:s, s:f, s:o, s:s, s:b}", "spec", fpjit_spec_text(spec), "name",
                         fpjit_spec_name(spec), "bits_per_value", info->bits_per_value, "planes",
                         planes_json(spec), "kernel", info->form, "read_only", info->is_read_only);
    json_t *report =
        json_pack("{s:s, s:i, s:f, s:b, s:b, s:i, s:i, s:i, s:s, s:f, s:f, s:f, s:o, s:o, s:o, "
                  "s:b, s:s?, s:s?}",
                  "spec", fpjit_spec_text(spec), "bits", info->bits, "bits_per_value",
                  info->bits_per_value, "integer", info->is_integer, "signed", info->is_signed,
                  "exponent_bits", info->exponent_bits, "mantissa_bits", info->mantissa_bits,
                  "bias", info->bias, "nan", nan_policy_name(info->nan), "largest", info->largest,
                  "lowest", info->lowest, "least_positive", info->least_positive, "least_normal",
                  info->least_normal > 0 ? json_real(info->least_normal) : json_null(), "nan_code",
                  optional_code(info->has_nan, info->nan_code, info->bits), "infinity_code",
                  optional_code(info->has_infinity, info->infinity_code, info->bits),
                  "negative_zero", info->has_negative_zero, "block",
                  info->scale ? block_text(info->block_rows, info->block_columns).text : NULL,
                  "scale", info->scale);
    json_t *rotation = info->rotate_rows * info->rotate_columns > 1
                           ? json_sprintf("%dx%d", info->rotate_rows, info->rotate_columns)
                           : json_null();
    json_object_update_new(
        report, json_pack("{s:o, s:s?, s:s?, s:o}", "table_size",
                          info->table_size ? json_integer(info->table_size) : json_null(), "zeros",
                          info->has_zeros ? info->zero : NULL, "tensor_scale",
                          info->has_tensor_scale ? "f32" : NULL, "rotate", rotation));
    json_object_set_new(report, "planes", planes_json(spec));
    if (!values)
        return report;
    json_t *list = json_array();
    for (int i = 0; i < 1 << info->bits; i++)
        json_array_append_new(list, json_number(values[i]));
    json_object_set_new(report, "values", list);
    return report;
}

static void print_code(const fpjit_spec_info *info)
{
    printf("code            %d bit%s: ", info->bits, info->bits == 1 ? "" : "s");
    if (info->table_size)
        printf("an index into a table of %d values\n", info->table_size);
    else if (strncmp(info->element, "posit", strlen("posit")) == 0)
        printf("a posit with up to %d exponent bits\n", info->exponent_bits);
    else if (info->is_integer)
        printf("%s integer, times 2^%d\n", info->is_signed ? "a signed" : "an unsigned",
               -info->bias);
    else
        printf("%d sign, %d exponent, %d mantissa; bias %d, nan=%s\n", info->is_signed,
               info->exponent_bits, info->mantissa_bits, info->bias, nan_policy_name(info->nan));
}

static void print_scaling(const fpjit_spec_info *info)
{
    bool is_block = info->block_rows != FPJIT_WHOLE && info->block_columns != FPJIT_WHOLE;
    if (info->scale)
        printf("scales          %s, one for each %s%s\n", info->scale,
               block_text(info->block_rows, info->block_columns).text, is_block ? " block" : "");
    if (info->has_zeros)
        printf("zero points     %s, one for each scale\n", info->zero);
    if (info->has_tensor_scale)
        printf("tensor scale    f32, which multiplies every scale\n");
    if (info->rotate_rows * info->rotate_columns > 1)
        printf("rotation        Hadamard, on runs of %d along a %s\n",
               info->rotate_rows * info->rotate_columns, info->rotate_rows > 1 ? "column" : "row");
}

static void print_info(const fpjit_spec *spec, const fpjit_spec_info *info)
{
    bool is_f32 = !spec_is_wide(spec);
    printf("spec            %s\n", fpjit_spec_name(spec));
    if (info->definition) {
        print_written_info(spec, info);
        return;
    }
    print_code(info);
    print_scaling(info);
    printf("bits per value  %g\n", info->bits_per_value);
    printf("range           %s to %s\n", number_text(info->lowest, is_f32).text,
           number_text(info->largest, is_f32).text);
    if (info->least_normal > 0)
        printf("least normal    %s\n", number_text(info->least_normal, is_f32).text);
    printf("least positive  %s\n", number_text(info->least_positive, is_f32).text);
    if (info->least_normal > 0)
        printf("precision       %d bits; the step after a power of two is %s of it\n",
               info->mantissa_bits + 1, number_text(ldexp(1, -info->mantissa_bits), true).text);
    printf("zero            %s\n", !info->has_zero           ? "none"
                                   : info->has_negative_zero ? "+0 and -0"
                                                             : "one, unsigned");
    printf("NaN             %s\n",
           info->has_nan ? code_text(info->nan_code, info->bits).text : "none");
    printf("infinity        %s\n",
           info->has_infinity ? code_text(info->infinity_code, info->bits).text : "none");
}

/* A spec wins over a folder of that name, which "./" then reaches. */
static bool names_a_checkpoint(const char *word)
{
    fpjit_spec *spec = NULL;
    bool is_spec = *word == '@' || fpjit_spec_parse(word, &spec, NULL) == FPJIT_OK;
    fpjit_spec_free(spec);
    return !is_spec &&
           (access(word, F_OK) == 0 || path_is_npy(word) || path_ends_in(word, ".gguf") ||
            path_ends_in(word, ".safetensors") || path_ends_in(word, "/"));
}

static bool run_info(invocation *call)
{
    if (option_value(call, "list"))
        return call->operand_count || call->option_count > 1 + (option_value(call, "json") != NULL)
                   ? MISUSE(call, "--list takes no spec, and no option but --json")
                   : list_formats(call);
    if (call->operand_count == 0)
        return MISUSE(call, "info needs SPEC, FILE or --list");
    if (names_a_checkpoint(call->operands[0]))
        return print_checkpoint(call);
    fpjit_spec_info info;
    const fpjit_spec *spec = call_spec(call, call->operands[0], &info);
    if (spec && option_value(call, "source"))
        return call->option_count > 1 ? MISUSE(call, "--source takes no other option")
                                      : print_source(call, spec);
    if (spec && info.definition && option_value(call, "values"))
        return REFUSE(
            &call->error,
            "a written format's values depend on all its planes, so --values cannot list them");
    if (!spec || !plot_format(call, spec))
        return false;
    double *values = option_value(call, "values") ? decode_all(call, &info) : NULL;
    if (!values && option_value(call, "values"))
        return false;

    bool done = true;
    if (option_value(call, "json")) {
        done = print_json(call, info_json(spec, &info, values));
    } else {
        print_info(spec, &info);
        for (int i = 0; values && i < 1 << info.bits; i++)
            printf("%s%s  %s\n", i ? "" : "\n", code_text((uint64_t)i, info.bits).text,
                   number_text(values[i], false).text);
    }
    free(values);
    return done;
}

const command info_command = {
    "info",
    "SPEC | FILE",
    "a format's range, precision and bits, or a checkpoint's tensors",
    0,
    1,
    {{"list", NULL, "name the written formats that ship"},
     {"source", NULL, "print the definition of one of those"},
     {"values", NULL, "also list the value of every code"},
     {"plot", "FILE", "also draw its values and relative error, as .svg"},
     {"over", "FILE", "draw them over the histogram of a tensor from this file"},
     {"tensor", "NAME", "which tensor, if the file has several"},
     FROM_OPTION,
     JSON_OPTION},
    run_info};
