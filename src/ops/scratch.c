#include "ops/scratch.h"

#include "base/numbers.h"
#include "runtime/context.h"
#include "runtime/tensor.h"

#include <assert.h>
#include <stdlib.h>

scratch *scratch_create(fpjit_context *context, const fpjit_tensor *x, fpjit_stream stream)
{
    scratch *s = calloc(1, sizeof *s);
    if (s) {
        s->context = context;
        s->device = x->device.kind == FPJIT_CPU ? context->device : x->device;
        s->stream = stream;
    }
    return s;
}

fpjit_status scratch_finish(scratch *s, fpjit_status status, fpjit_error *error)
{
    fpjit_status waited =
        fpjit_synchronize(s->device, s->stream, status == FPJIT_OK ? error : NULL);
    for (int i = 0; i < s->count; i++)
        fpjit_tensor_free(&s->tensors[i]);
    free(s);
    return status == FPJIT_OK ? waited : status;
}

static fpjit_status add(scratch *s, spec type, extent shape, bool is_sheet, fpjit_tensor *out,
                        fpjit_error *error)
{
    assert(s->count < MOST_SCRATCH_TENSORS);
    fpjit_tensor *made = &s->tensors[s->count];
    s->specs[s->count].value = type;
    TRY(fpjit_tensor_describe(made, sizeof *made, &s->specs[s->count], shape.rows, shape.columns,
                              error));
    int64_t bytes = container_bits(type.element.bits) / 8;
    if (is_sheet)
        made->codes = (fpjit_plane){.bytes = (size_t)(shape.rows * shape.columns * bytes),
                                    .layout = FPJIT_LAYOUT_STRIDED,
                                    shape.columns * bytes,
                                    bytes};
    made->device = s->device;
    TRY(tensor_allocate_planes(made, error));
    s->count++;
    *out = *made;
    return FPJIT_OK;
}

fpjit_status scratch_dense(scratch *s, spec type, extent shape, fpjit_tensor *out,
                           fpjit_error *error)
{
    return add(s, type, shape, false, out, error);
}

fpjit_status scratch_sheet(scratch *s, format entry, extent shape, fpjit_tensor *out,
                           fpjit_error *error)
{
    return add(s, spec_of_format(&entry), shape, true, out, error);
}

fpjit_tensor sheet_window(fpjit_tensor sheet, extent first, extent shape)
{
    fpjit_plane *codes = &sheet.codes;
    codes->offset +=
        (size_t)(first.rows * codes->row_stride + first.columns * codes->column_stride);
    sheet.rows = shape.rows;
    sheet.columns = shape.columns;
    return sheet;
}

fpjit_status scratch_copy(scratch *s, const fpjit_tensor *from, const fpjit_tensor *to,
                          fpjit_error *error)
{
    call c;
    call_begin(&c, NULL, s->stream);
    c.outputs[c.arguments.output_count++] = *to;
    fpjit_graph_output(c.graph, "q", call_input(&c, from, "x"));
    return call_finish(&c, s->context, error);
}
