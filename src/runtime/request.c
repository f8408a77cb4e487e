/* What a compilation takes from the caller's example tensors. */
#include "base/numbers.h"
#include "runtime/kernel.h"
#include "runtime/tensor.h"

static uint8_t alignment_of(uint64_t bytes)
{
    return (uint8_t)(bytes & -bytes) % WIDEST_ACCESS;
}

static void add_alignments(const fpjit_tensor *example, const storage *s, layout *hints)
{
    const fpjit_plane *codes = &example->codes;
    bool across = hints->flipped != example->transposed;
    extent shape = extent_flipped((extent){example->rows, example->columns}, across);
    int64_t row_bits = saturating_multiply(shape.columns, storage_code_bits(s));
    int64_t stride = codes->layout == FPJIT_LAYOUT_DENSE ? divide_up(row_bits, 8)
                     : across                            ? codes->column_stride
                                                         : codes->row_stride;
    /* The copy of a tensor in the host's memory is aligned. */
    if (example->device.kind != FPJIT_CPU)
        hints->start_alignment = alignment_of((uintptr_t)codes->data + codes->offset);
    if (shape.rows == 1)
        return;
    hints->row_alignment = alignment_of((uint64_t)stride);
    hints->has_gaps = row_bits % 8 != 0 || stride != row_bits / 8;
}

typedef struct request_reader {
    const fpjit_graph *graph;
    bool for_gpu;
    fusion_request *request;
    product_hints *hints;
    int64_t longest_row;
} request_reader;

static fpjit_status read_examples(request_reader *reader, fpjit_port port,
                                  const fpjit_tensor *examples, size_t count, fpjit_error *error)
{
    const fpjit_graph *graph = reader->graph;
    if (!examples && count == 0)
        return FPJIT_OK;
    TRY(tensors_check_count(graph, port, examples, count, error));
    layout *hints = reader->request->layouts;
    if (port == FPJIT_PORT_OUTPUT)
        hints += graph->port_counts[FPJIT_PORT_INPUT];
    for (size_t i = 0; i < count; i++) {
        fpjit_tensor example;
        fpjit_status status = tensors_read(examples, i, &example, error);
        if (status == FPJIT_OK && example.device.kind == FPJIT_CUDA && !reader->for_gpu)
            status = FAIL(error, FPJIT_ERROR_ARGUMENT,
                          "it is on a GPU, but the device in the options is the CPU");
        if (status != FPJIT_OK) {
            error_prefix(error, "%s", fpjit_graph_port_name(graph, port, i));
            return status;
        }
        const spec *type = &graph->nodes[graph_port(graph, port, i)].type;
        hints[i] = tensor_layout(&example, &type->element);
        if (port == FPJIT_PORT_INPUT)
            reader->hints->input_shapes[i] = tensor_shape(&example);
        if (reader->for_gpu)
            add_alignments(&example, &(storage){.type = *type, .layout = hints[i]}, &hints[i]);
        bool across = hints[i].flipped != example.transposed;
        reader->longest_row = max64(reader->longest_row, across ? example.rows : example.columns);
    }
    return FPJIT_OK;
}

fpjit_status request_read(compilation *job, const fpjit_prepare_options *options, bool for_gpu,
                          fpjit_error *error)
{
    TRY(fpjit_graph_check(job->graph, error));
    fusion_request *request = &job->request;
    request_reader reader = {job->graph, for_gpu, request, &job->hints};
    job->hints.schedule = options->schedule;
    TRY(read_examples(&reader, FPJIT_PORT_INPUT, options->inputs, options->input_count, error));
    TRY(read_examples(&reader, FPJIT_PORT_OUTPUT, options->outputs, options->output_count, error));
    request->has_long_rows = reader.longest_row > LONGEST_FUSED_BLOCK;
    request->has_short_rows =
        for_gpu && reader.longest_row > 0 && reader.longest_row <= LONGEST_SHORT_ROW;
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
