/* fpjit_prepack: a copy of some weights that lies as a device's narrow products read it. */
#include "ops/one_line.h"
#include "runtime/back_end.h"
#include "runtime/context.h"
#include "runtime/device.h"
#include "runtime/tensor.h"

#include <stdlib.h>

struct fpjit_prepacked {
    fpjit_tensor tensor;
    fpjit_spec *spec;
};

static fpjit_status describe_lines(fpjit_prepacked *made, const fpjit_tensor *lines,
                                   fpjit_device device, fpjit_error *error)
{
    spec type = tensor_type(lines);
    extent shape = tensor_shape(lines);
    TRY(spec_export(&type, &made->spec, error));
    TRY(fpjit_tensor_describe(&made->tensor, sizeof made->tensor, made->spec, shape.rows,
                              shape.columns, error));
    made->tensor.device = device;
    return FPJIT_OK;
}

static fpjit_status copy_lines(fpjit_context *context, const fpjit_tensor *from,
                               const fpjit_tensor *to, fpjit_stream stream, fpjit_error *error)
{
    call c;
    call_begin(&c, NULL, stream);
    c.outputs[c.arguments.output_count++] = *to;
    fpjit_graph_output(c.graph, "prepacked", call_input(&c, from, "b"));
    return call_finish(&c, context, error);
}

static fpjit_status write_by_kernel(fpjit_context *context, const fpjit_tensor *lines,
                                    fpjit_tensor *made, fpjit_stream stream, fpjit_error *error)
{
    const back_end *owner = back_end_of(made->device);
    const spec *type = &made->spec->value;
    bool is_written = false;
    TRY(owner->prepacking->is_written(made->device.index, type, &is_written, error));
    for (part which = PART_CODES; is_written && (int)which < spec_count_parts(type); which++) {
        int64_t bytes = spec_has_part(type, which)
                            ? owner->prepacking->view(type, which, tensor_shape(made), &(view){0})
                            : -1;
        if (bytes >= 0)
            *tensor_plane(made, which) = (fpjit_plane){.bytes = (size_t)bytes,
                                                       .layout = FPJIT_LAYOUT_PREPACKED,
                                                       .column_stride = BLANK_CODES};
    }
    TRY(tensor_allocate_planes(made, error));
    if (is_written && made->codes.bytes)
        TRY(owner->memory->clear(made->device.index, made->codes.data, made->codes.bytes, stream,
                                 error));
    TRY(copy_lines(context, lines, made, stream, error));
    for (part which = PART_CODES; (int)which < PARTS; which++)
        tensor_plane(made, which)->column_stride = 0;
    return fpjit_synchronize(made->device, stream, error);
}

static bool is_in_rows(const fpjit_tensor *lines)
{
    bool is = !lines->transposed;
    for (size_t i = 0; i < PARTS; i++)
        is = is && fpjit_tensor_plane(lines, i)->layout <= FPJIT_LAYOUT_ROWS;
    return is;
}

/* Weights as checkpoints have them need no kernel, and no copy on the way. */
static fpjit_status write_on_host(fpjit_context *context, fpjit_tensor *lines, fpjit_tensor *made,
                                  fpjit_error *error)
{
    const prepack_calls *prepacking = back_end_of(made->device)->prepacking;
    if (is_in_rows(lines))
        return prepacking->rearrange(lines, made, error);
    fpjit_tensor dense = *made;
    TRY(tensor_allocate_planes(&dense, error));
    fpjit_status status = copy_lines(context, lines, &dense, NULL, error);
    if (status == FPJIT_OK)
        status = prepacking->rearrange(&dense, made, error);
    fpjit_tensor_free(&dense);
    return status;
}

static fpjit_status copy_weights(fpjit_context *context, const fpjit_tensor *b, fpjit_stream stream,
                                 fpjit_prepacked *made, fpjit_error *error)
{
    fpjit_tensor lines;
    TRY(tensor_read_named(b, "b", &lines, error));
    lines.transposed = !lines.transposed;
    fpjit_device device = lines.device.kind == FPJIT_CPU ? context->device : lines.device;
    TRY(device_check(device, error));
    TRY(describe_lines(made, &lines, device, error));
    TRY(back_end_of(device)->prepacking->rearrange
            ? write_on_host(context, &lines, &made->tensor, error)
            : write_by_kernel(context, &lines, &made->tensor, stream, error));
    made->tensor.transposed = true;
    return FPJIT_OK;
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
