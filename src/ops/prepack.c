/* fpjit_prepack: a copy of some weights that lies as a device's narrow products read it. */
#include "ops/one_line.h"
#include "runtime/back_end.h"
#include "runtime/context.h"
#include "runtime/tensor.h"

#include <stdlib.h>

struct fpjit_prepacked {
    fpjit_tensor tensor;
    fpjit_spec *spec;
};

static fpjit_status allocate_lines(fpjit_prepacked *made, const spec *type, extent shape,
                                   fpjit_device device, bool is_written, fpjit_stream stream,
                                   fpjit_error *error)
{
    fpjit_tensor *t = &made->tensor;
    TRY(spec_export(type, &made->spec, error));
    TRY(fpjit_tensor_describe(t, sizeof *t, made->spec, shape.rows, shape.columns, error));
    t->device = device;
    const back_end *owner = back_end_of(device);
    if (is_written)
        t->codes = (fpjit_plane){
            .bytes = (size_t)owner->prepacking->view(type, PART_CODES, shape, &(view){0}),
            .layout = FPJIT_LAYOUT_PREPACKED,
            .column_stride = BLANK_CODES};
    TRY(tensor_allocate_planes(t, error));
    return is_written && t->codes.bytes
               ? owner->memory->clear(device.index, t->codes.data, t->codes.bytes, stream, error)
               : FPJIT_OK;
}

static fpjit_status copy_weights(fpjit_context *context, const fpjit_tensor *b, fpjit_stream stream,
                                 fpjit_prepacked *made, fpjit_error *error)
{
    fpjit_tensor lines;
    TRY(tensor_read_named(b, "b", &lines, error));
    lines.transposed = !lines.transposed;
    spec type = tensor_type(&lines);
    fpjit_device device = lines.device.kind == FPJIT_CPU ? context->device : lines.device;
    const prepack_calls *prepacking = back_end_of(device)->prepacking;
    bool is_written = false;
    if (prepacking->is_written && prepacking->view(&type, PART_CODES, (extent){0}, &(view){0}) >= 0)
        TRY(prepacking->is_written(device.index, &type, &is_written, error));
    TRY(allocate_lines(made, &type, tensor_shape(&lines), device, is_written, stream, error));

    call c;
    call_begin(&c, NULL, stream);
    c.outputs[c.arguments.output_count++] = made->tensor;
    fpjit_graph_output(c.graph, "prepacked", call_input(&c, &lines, "b"));
    TRY(call_finish(&c, context, error));
    made->tensor.transposed = true;
    made->tensor.codes.column_stride = 0;
    if (prepacking->rearrange && lines.rows > 0 && lines.columns > 0)
        return prepacking->rearrange(&made->tensor, error);
    return fpjit_synchronize(device, stream, error);
}

fpjit_status fpjit_prepack(fpjit_context *context, const fpjit_tensor *b,
                           const fpjit_prepack_options *options, fpjit_prepacked **prepacked,
                           fpjit_error *error)
{
    REQUIRE(prepacked, error);
    *prepacked = NULL;
    REQUIRE(context, error);
    fpjit_prepack_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_prepack_options", error));
    fpjit_prepacked *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_MEMORY(error);
    fpjit_status status = copy_weights(context, b, o.stream, made, error);
    if (status == FPJIT_OK)
        *prepacked = made;
    else
        fpjit_prepacked_free(made);
    return status;
}

fpjit_status fpjit_prepacked_tensor(const fpjit_prepacked *prepacked, fpjit_tensor *tensor,
                                    size_t tensor_size, fpjit_error *error)
{
    REQUIRE(prepacked, error);
    REQUIRE(tensor, error);
    fpjit_tensor seen = prepacked->tensor;
    seen.allocation = NULL;
    return tensor_write(tensor, tensor_size, &seen, error);
}

void fpjit_prepacked_free(fpjit_prepacked *prepacked)
{
    if (!prepacked)
        return;
    fpjit_tensor_free(&prepacked->tensor);
    fpjit_spec_free(prepacked->spec);
    free(prepacked);
}
