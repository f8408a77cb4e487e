/* What a compilation takes from the caller's example tensors. */
#include "base/numbers.h"
#include "runtime/back_end.h"
#include "runtime/tensor.h"

static uint8_t alignment_of(uint64_t bytes)
{
    return (uint8_t)(bytes & -bytes) % WIDEST_ACCESS;
}

static port_alignment find_alignment(const fpjit_tensor *example, const storage *s)
{
    const fpjit_plane *codes = &example->codes;
    bool across = s->layout.flipped != example->transposed;
    extent shape = extent_flipped((extent){example->rows, example->columns}, across);
    int64_t row_bits = saturating_multiply(shape.columns, storage_code_bits(s));
    int64_t stride = codes->layout == FPJIT_LAYOUT_DENSE ? divide_up(row_bits, 8)
                     : across                            ? codes->column_stride
                                                         : codes->row_stride;
    port_alignment found = {0};
    /* The copy of a tensor in the host's memory is aligned. */
    if (example->device.kind != FPJIT_CPU)
        found.of_start = alignment_of((uintptr_t)codes->data + codes->offset);
    if (shape.rows != 1) {
        found.of_rows = alignment_of((uint64_t)stride);
        found.has_gaps = row_bits % 8 != 0 || stride != row_bits / 8;
    }
    return found;
}

static fpjit_status read_examples(compilation *job, const back_end *chosen, fpjit_port port,
                                  const fpjit_tensor *examples, size_t count, int64_t *longest_row,
                                  fpjit_error *error)
{
    const fpjit_graph *graph = job->graph;
    if (!examples && count == 0)
        return FPJIT_OK;
    TRY(tensors_check_count(graph, port, examples, count, error));
    size_t first = port == FPJIT_PORT_OUTPUT ? graph->port_counts[FPJIT_PORT_INPUT] : 0;
    for (size_t i = 0; i < count; i++) {
        fpjit_tensor example;
        fpjit_status status = tensors_read(examples, i, &example, error);
        if (status == FPJIT_OK && example.device.kind == FPJIT_CUDA && !chosen->streams)
            status =
                FAIL_ARGUMENT(error, "it is on a GPU, but the device in the options is the CPU");
        if (status != FPJIT_OK) {
            error_prefix(error, "%s", fpjit_graph_port_name(graph, port, i));
            return status;
        }
        const spec *type = &graph->nodes[graph_port(graph, port, i)].type;
        layout found = job->request.layouts[first + i] = tensor_layout(&example, type);
        if (port == FPJIT_PORT_INPUT)
            job->hints.input_shapes[i] = tensor_shape(&example);
        if (chosen->takes_access_hints)
            job->accesses.ports[first + i] =
                find_alignment(&example, &(storage){.type = *type, .layout = found});
        bool across = found.flipped != example.transposed;
        *longest_row = max64(*longest_row, across ? example.rows : example.columns);
    }
    return FPJIT_OK;
}

fpjit_status request_read(compilation *job, const fpjit_prepare_options *options,
                          const back_end *chosen, fpjit_error *error)
{
    TRY(fpjit_graph_check(job->graph, error));
    int64_t longest_row = 0;
    job->hints.schedule = options->schedule;
    TRY(read_examples(job, chosen, FPJIT_PORT_INPUT, options->inputs, options->input_count,
                      &longest_row, error));
    TRY(read_examples(job, chosen, FPJIT_PORT_OUTPUT, options->outputs, options->output_count,
                      &longest_row, error));
    job->request.has_long_rows = longest_row > LONGEST_FUSED_BLOCK;
    job->accesses.has_short_rows = longest_row > 0 && longest_row <= LONGEST_SHORT_ROW;
    return FPJIT_OK;
}

void hints_apply(const product_hints *hints, const fpjit_graph *graph, extent *shapes)
{
    for (fpjit_value v = 1; v < graph->count; v++)
        if (graph->nodes[v].op == OP_INPUT)
            shapes[v] = hints->input_shapes[graph->nodes[v].number];
    if (graph_shapes(graph, shapes, NULL) != FPJIT_OK)
        memset(shapes, 0, graph->count * sizeof *shapes);
}
