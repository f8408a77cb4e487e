/* fpjit cast: numbers from the command line, as one row of f64. */
#include "cli/cli.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct cast_row {
    int count;
    const fpjit_spec *spec;
    double *inputs, *values, *scales;
    uint64_t *codes, *scale_codes, *zeros;
    float tensor_scale;
    fpjit_spec_info info;
} cast_row;

bool decode_to_f64(fpjit_context *context, const fpjit_tensor *q, const fpjit_tensor *y,
                   fpjit_error *error)
{
    fpjit_spec *own = NULL;
    bool done = fpjit_spec_parse(spec_is_wide(q->spec) ? "f64" : "f32", &own, error) == FPJIT_OK &&
                fpjit_simulate(context, q, own, y, NULL, error) == FPJIT_OK;
    fpjit_spec_free(own);
    return done;
}

static bool decode_scales(invocation *call, const cast_row *row, fpjit_plane codes, fpjit_tensor y)
{
    fpjit_tensor grid = {sizeof grid, call_spec(call, row->info.scale, NULL), 1,
                         1 + (row->count - 1) / row->info.block_columns, codes};
    y.columns = grid.columns;
    y.codes.data = row->scales;
    return grid.spec && decode_to_f64(call->worker, &grid, &y, &call->error);
}

static bool compute(invocation *call, cast_row *row)
{
    const fpjit_spec *spec = row->spec = call_spec(call, call->operands[0], &row->info);
    uint64_t seed = 0;
    fpjit_cast_options options = {.size = sizeof options};
    if (!spec || !option_seed(call, row->info.is_stochastic, &seed, &options.seed))
        return false;
    for (int i = 0; i < row->count; i++)
        if (!parse_number(call, call->operands[i + 1], &row->inputs[i]))
            return false;

    fpjit_tensor x = {
        .size = sizeof x, .spec = call_spec(call, "f64", NULL), .rows = 1, .columns = row->count};
    fpjit_tensor y = x, q = x;
    x.codes = (fpjit_plane){.data = row->inputs, .bytes = (size_t)row->count * sizeof(double)};
    y.codes = (fpjit_plane){.data = row->values, .bytes = x.codes.bytes};
    if (!check_rotation_fits(spec, 1, row->count, &call->error) || !call_worker(call))
        return false;
    if (row->info.definition)
        return cast_written(call, &x, spec, &y, &options);
    q.spec = spec;
    q.codes = plane_of_words(row->codes, row->count);
    if (row->info.scale)
        q.scales = plane_of_words(row->scale_codes, row->count);
    if (row->info.has_zeros)
        q.zeros = plane_of_words(row->zeros, row->count);
    if (row->info.has_tensor_scale)
        q.tensor_scale = (fpjit_plane){.data = &row->tensor_scale, .bytes = sizeof(float)};
    return fpjit_quantize(call->worker, &x, &q, &options, &call->error) == FPJIT_OK &&
           decode_to_f64(call->worker, &q, &y, &call->error) &&
           (!row->info.scale || decode_scales(call, row, q.scales, y));
}

static int64_t zero_point(const cast_row *row, int i)
{
    uint64_t word = row->zeros[i / row->info.block_columns];
    uint64_t sign = row->info.is_signed ? UINT64_C(1) << (8 * row->info.zero_bytes - 1) : 0;
    return (int64_t)(word ^ sign) - (int64_t)sign;
}

static double scale_of(const cast_row *row, int i)
{
    return row->scales[i / row->info.block_columns];
}

static short_text scale_text(const cast_row *row, int i)
{
    return code_text(row->scale_codes[i / row->info.block_columns], 8 * row->info.scale_bytes);
}

static json_t *number_json(const cast_row *row, int i)
{
    const fpjit_spec_info *info = &row->info;
    return json_pack("{s:o, s:s, s:o, s:o*, s:o*, s:o*}", "input", json_number(row->inputs[i]),
                     "code", code_text(row->codes[i], info->bits).text, "value",
                     json_number(row->values[i]), "scale_code",
                     info->scale ? json_string(scale_text(row, i).text) : NULL, "scale",
                     info->scale ? json_number(scale_of(row, i)) : NULL, "zero_point",
                     info->has_zeros ? json_integer(zero_point(row, i)) : NULL);
}

static void print_number(const cast_row *row, int i)
{
    printf("%s\t%s\t%s", number_text(row->inputs[i], false).text,
           code_text(row->codes[i], row->info.bits).text, number_text(row->values[i], false).text);
    if (row->info.scale)
        printf("\tscale %s = %s", scale_text(row, i).text,
               number_text(scale_of(row, i), true).text);
    if (row->info.has_zeros)
        printf("\tzero point %" PRId64, zero_point(row, i));
    if (row->info.has_tensor_scale)
        printf("\ttensor scale %s", number_text(row->tensor_scale, true).text);
    putchar('\n');
}

static bool report(invocation *call, const cast_row *row)
{
    json_t *list = option_value(call, "json") ? json_array() : NULL;
    for (int i = 0; i < row->count; i++) {
        if (list)
            json_array_append_new(list, number_json(row, i));
        else
            print_number(row, i);
    }
    return !list ||
           print_json(
               call, json_pack("{s:s, s:o, s:o*}", "spec", fpjit_spec_text(row->spec), "numbers",
                               list, "tensor_scale",
                               row->info.has_tensor_scale ? json_number(row->tensor_scale) : NULL));
}

static bool run_cast(invocation *call)
{
    size_t count = (size_t)call->operand_count - 1;
    void *arrays = calloc(6 * count, sizeof(double));
    if (!arrays)
        return REFUSE_MEMORY(&call->error);
    double *numbers = arrays;
    uint64_t *codes = (uint64_t *)arrays + 3 * count;
    cast_row row = {.count = (int)count,
                    .inputs = numbers,
                    .values = numbers + count,
                    .scales = numbers + 2 * count,
                    .codes = codes,
                    .scale_codes = codes + count,
                    .zeros = codes + 2 * count};
    bool done = compute(call, &row) && (row.info.definition || report(call, &row));
    free(arrays);
    return done;
}

const command cast_command = {"cast",
                              "SPEC NUMBER...",
                              "a line for each number: input, code in hex, value",
                              2,
                              -1,
                              {DEVICE_OPTION, SEED_OPTION, JSON_OPTION},
                              run_cast};
