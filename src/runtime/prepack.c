/* fpjit_prepack: a copy of some weights that lies as a device's narrow products read it. That is
 * a line for each column of B: in strips on the CPU, and in slabs on a GPU with tensor cores. */
#include "base/numbers.h"
#include "codegen/cpu/gemm.h"
#include "codegen/cuda/core_numerics.h"
#include "runtime/context.h"
#include "runtime/cpu/prepacked.h"
#include "runtime/cuda/gpu.h"
#include "runtime/one_line.h"
#include "runtime/tensor.h"

#include <stdlib.h>

struct fpjit_prepacked {
    fpjit_tensor tensor;
    fpjit_spec *spec;
};

/* Slabs would only slow down weights that the narrow skeleton can never take. */
static fpjit_status suits_slabs(fpjit_device device, const spec *type, bool *suits,
                                fpjit_error *error)
{
    gpu *found = NULL;
    if (device.kind == FPJIT_CUDA)
        TRY(gpu_open(device.index, &found, error));
    *suits = found && found->target.capability >= FIRST_WITH_CORES &&
             type->element.bits <= WIDEST_PREPACKED_CODE &&
             (!type->scaled || type->block.columns == FPJIT_WHOLE || type->block.columns % 16 == 0);
    return FPJIT_OK;
}

static fpjit_status allocate_lines(fpjit_prepacked *made, const spec *type, extent shape,
                                   fpjit_device device, bool in_slabs, fpjit_stream stream,
                                   fpjit_error *error)
{
    fpjit_tensor *t = &made->tensor;
    TRY(spec_export(type, &made->spec, error));
    TRY(fpjit_tensor_describe(t, sizeof *t, made->spec, shape.rows, shape.columns, error));
    t->device = device;
    view unused;
    if (in_slabs)
        t->codes = (fpjit_plane){.bytes = (size_t)slab_view(shape, type->element.bits, &unused),
                                 .layout = FPJIT_LAYOUT_PREPACKED,
                                 .column_stride = BLANK_SLABS};
    TRY(tensor_allocate_planes(t, error));
    return in_slabs && t->codes.bytes
               ? gpu_clear(device.index, t->codes.data, t->codes.bytes, stream, error)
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
    bool in_slabs = false;
    TRY(suits_slabs(device, &type, &in_slabs, error));
    TRY(allocate_lines(made, &type, tensor_shape(&lines), device, in_slabs, stream, error));

    call c;
    call_begin(&c, NULL, stream);
    c.outputs[c.arguments.output_count++] = made->tensor;
    fpjit_graph_output(c.graph, "prepacked", call_input(&c, &lines, "b"));
    TRY(call_finish(&c, context, error));
    made->tensor.transposed = true;
    made->tensor.codes.column_stride = 0;
    if (device.kind == FPJIT_CPU && type.element.bits <= WIDEST_PREPACKED_WORD &&
        made->tensor.codes.bytes)
        return prepacked_make(&made->tensor, error);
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
