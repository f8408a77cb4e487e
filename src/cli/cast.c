/* fpjit cast: numbers from the command line, as one row of f64. */
#include "cli/cli.h"
#include "cli/files/measure.h"

#include <stdlib.h>

typedef struct cast_row {
    int count;
    double *inputs, *values;
    uint64_t *codes, *scale_codes;
    fpjit_spec_info info;
} cast_row;

static bool compute(invocation *call, cast_row *row)
{
    const fpjit_spec *spec = call_spec(call, call->operands[0], &row->info);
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
    q.spec = spec;
    q.codes = plane_of_words(row->codes, row->count);
    q.scales = plane_of_words(row->scale_codes, row->count);
    return call_worker(call) &&
           fpjit_quantize(call->worker, &x, &q, &options, &call->error) == FPJIT_OK &&
           decode_to_f64(call->worker, &q, &y, &call->error);
}

static bool report(invocation *call, const cast_row *row)
{
    const fpjit_spec_info *info = &row->info;
    json_t *list = option_value(call, "json") ? json_array() : NULL;
    for (int i = 0; i < row->count; i++) {
        short_text code = code_text(row->codes[i], info->bits);
        short_text scale = code_text(info->scale ? row->scale_codes[i / info->block_columns] : 0,
                                     8 * info->scale_bytes);
        if (list) {
            json_array_append_new(list, json_pack("{s:o, s:s, s:o, s:s*}", "input",
                                                  json_number(row->inputs[i]), "code", code.text,
                                                  "value", json_number(row->values[i]),
                                                  "scale_code", info->scale ? scale.text : NULL));
            continue;
        }
        printf("%s\t%s\t%s", number_text(row->inputs[i], false).text, code.text,
               number_text(row->values[i], false).text);
        printf("%s%s\n", info->scale ? "\tscale " : "", info->scale ? scale.text : "");
    }
    return !list || print_json(call, list);
}

static bool run_cast(invocation *call)
{
    size_t count = (size_t)call->operand_count - 1;
    cast_row row = {.count = (int)count,
                    .inputs = calloc(count, sizeof(double)),
                    .values = calloc(count, sizeof(double)),
                    .codes = calloc(count, sizeof(uint64_t)),
                    .scale_codes = calloc(count, sizeof(uint64_t))};
    bool done = row.inputs && row.values && row.codes && row.scale_codes
                    ? compute(call, &row) && report(call, &row)
                    : NO_MEMORY(&call->error);
    free(row.inputs);
    free(row.values);
    free(row.codes);
    free(row.scale_codes);
    return done;
}

const command cast_command = {"cast",
                              "SPEC NUMBER...",
                              "a line for each number: input, code in hex, value",
                              2,
                              -1,
                              {DEVICE_OPTION, SEED_OPTION, JSON_OPTION},
                              run_cast};
