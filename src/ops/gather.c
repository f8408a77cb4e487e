/* fpjit_gather: a cast, in a batch with a member for each row. */
#include "ops/one_line.h"
#include "runtime/tensor.h"

fpjit_status fpjit_gather(fpjit_context *context, const fpjit_tensor *table, const int32_t *indexes,
                          const fpjit_tensor *y, const fpjit_cast_options *options,
                          fpjit_error *error)
{
    fpjit_cast_options o;
    TRY(read_plain_options(options, &o, error));
    call c;
    call_begin(&c, o.seed, o.stream);
    call_output(&c, y, "y", call_input(&c, table, "table"));
    fpjit_window from = {.rows = 1, .row_step = 1, .indexes = indexes},
                 to = {.rows = 1, .row_step = 1};
    fpjit_batch batch = {sizeof batch, tensor_shape(c.outputs).rows, &from, &to};
    if (batch.count > 0 && !indexes)
        graph_refuse(c.graph, FPJIT_ERROR_ARGUMENT, "indexes is NULL");
    c.arguments.batch = &batch;
    return call_finish(&c, context, error);
}
