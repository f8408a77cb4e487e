/* fpjit convert: the same values in another layout. */
#include "cli/rewrite.h"

static bool run_convert(invocation *call)
{
    tensor_file input = {0};
    destination to;
    size_t bytes = 0;
    bool done = open_input(call, call->operands[0], call->operands[1], OUTPUT_QUANTIZED, &input) &&
                read_destination(call, &input, &to) &&
                checkpoint_convert(&input, &to, &bytes, &call->error);
    size_t quantized = 0;
    for (size_t i = 0; i < input.count; i++)
        quantized += input.tensors[i].is_quantized || input.tensors[i].storage;
    if (done && option_value(call, "json"))
        done = print_json(call, json_pack("{s:I, s:I, s:I}", "quantized", (json_int_t)quantized,
                                          "bytes_in", (json_int_t)tensor_file_bytes(&input),
                                          "bytes_out", (json_int_t)bytes));
    else if (done)
        printf("quantized tensors: %zu; %zu bytes in, %zu bytes out\n", quantized,
               tensor_file_bytes(&input), bytes);
    tensor_file_close(&input);
    return done;
}

const command convert_command = {"convert",
                                 "IN OUT --layout NAME",
                                 "write a checkpoint in another layout, with the very same values",
                                 2,
                                 2,
                                 {LAYOUT_OPTION, ACTIVATIONS_OPTION, SHARD_OPTION, JSON_OPTION},
                                 run_convert};
