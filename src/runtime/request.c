/* What a compilation takes from the caller's example tensors. */
#include "base/numbers.h"
#include "runtime/back_end.h"
#include "runtime/piece.h"

static uint8_t alignment_of(uint64_t bytes)
{
    return (uint8_t)(bytes & -bytes) % WIDEST_ACCESS;
}

static port_alignment find_alignment(const fpjit_tensor *example, const fpjit_window *window,
                                     const storage *s)
{
    const fpjit_plane *codes = &example->codes;
    bool across = s->layout.flipped != example->transposed;
    extent shape = extent_flipped((extent){example->rows, example->columns}, across);
    int64_t row_bits = saturating_multiply(shape.columns, storage_code_bits(s));
    int64_t stride = codes->layout == FPJIT_LAYOUT_DENSE ? divide_up(row_bits, 8)
                     : across                            ? codes->column_stride
                                                         : codes->row_stride;
    shape = extent_flipped(window_shape(window, example), s->layout.flipped);
    row_bits = saturating_multiply(shape.columns, storage_code_bits(s));
    /* The copy of a tensor in the host's memory is aligned. */
    uint64_t start = example->device.kind == FPJIT_CPU ? 0 : (uintptr_t)codes->data + codes->offset;
    if (!s->layout.prepacked && example->spec)
        start |= (uint64_t)window_code_step(window, example);
    port_alignment found = {alignment_of(start)};
    if (shape.rows != 1) {
        found.of_rows = alignment_of((uint64_t)stride);
        found.has_gaps = row_bits % 8 != 0 || stride != row_bits / 8;
    }
    return found;
}

static fpjit_status read_examples(compilation *job, const back_end *chosen, fpjit_port port,
                                  const fpjit_tensor *examples, size_t count,
                                  const fpjit_window *windows, int64_t *longest_row,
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
        fpjit_window window = windows ? windows[i] : (fpjit_window){0};
        if (status == FPJIT_OK)
            status = shape_check(window_shape(&window, &example), error);
        if (status == FPJIT_OK && example.device.kind == FPJIT_CUDA && !chosen->streams)
            status =
                FAIL_ARGUMENT(error, "it is on a GPU, but the device in the options is the CPU");
        if (status != FPJIT_OK) {
            error_prefix(error, "%s", fpjit_graph_port_name(graph, port, i));
            return status;
        }
        const spec *type = &graph->nodes[graph_port(graph, port, i)].type;
        layout found = job->request.layouts[first + i] = tensor_layout(&example, type);
        extent shape = window_shape(&window, &example);
        if (port == FPJIT_PORT_INPUT)
            job->hints.input_shapes[i] = shape;
        if (chosen->takes_access_hints)
            job->accesses.ports[first + i] =
                find_alignment(&example, &window, &(storage){.type = *type, .layout = found});
        *longest_row = max64(*longest_row, extent_flipped(shape, found.flipped).columns);
    }
    return FPJIT_OK;
}

fpjit_status request_read(compilation *job, const fpjit_prepare_options *options,
                          const back_end *chosen, fpjit_error *error)
{
    TRY(fpjit_graph_check(job->graph, error));
    int64_t longest_row = 0;
    job->hints.schedule = options->schedule;
    fpjit_batch batch = {0};
    if (options->batch)
        TRY(batch_read(options->batch, &batch, error));
    job->request.is_batched = options->batch != NULL;
    TRY(read_examples(job, chosen, FPJIT_PORT_INPUT, options->inputs, options->input_count,
                      batch.inputs, &longest_row, error));
    TRY(read_examples(job, chosen, FPJIT_PORT_OUTPUT, options->outputs, options->output_count,
                      batch.outputs, &longest_row, error));
    job->request.has_long_rows = longest_row > LONGEST_FUSED_BLOCK;
    job->accesses.has_short_rows = longest_row > 0 && longest_row <= LONGEST_SHORT_ROW;
    return FPJIT_OK;
}

static fpjit_status follow_hints(const product_hints *hints, const fpjit_graph *graph,
                                 extent *shapes, fpjit_error *error)
{
    for (fpjit_value v = 1; v < graph->count; v++)
        if (graph->nodes[v].op == OP_INPUT)
            shapes[v] = hints->input_shapes[graph->nodes[v].number];
    return graph_shapes(graph, shapes, error);
}

void hints_apply(const product_hints *hints, const fpjit_graph *graph, extent *shapes)
{
    if (follow_hints(hints, graph, shapes, NULL) != FPJIT_OK)
        memset(shapes, 0, graph->count * sizeof *shapes);
}

fpjit_status request_check_shapes(const compilation *job, fpjit_error *error)
{
    for (size_t i = 0; i < job->graph->port_counts[FPJIT_PORT_INPUT]; i++)
        if (extent_is_empty(job->hints.input_shapes[i]))
            return FPJIT_OK;
    extent shapes[MOST_NODES];
    return follow_hints(&job->hints, job->graph, shapes, error);
}

/* ---- Prepacked examples ---- */

static bool is_operand(const fpjit_graph *graph, size_t input, int side, bool flipped)
{
    for (const node *n = graph->nodes; n < graph->nodes + graph->count; n++) {
        peeled operand = graph_peel(graph, n->op == OP_GEMM ? n->operands[side] : 0);
        if (operand.value == graph_port(graph, FPJIT_PORT_INPUT, input) &&
            operand.flipped == flipped)
            return true;
    }
    return false;
}

bool graph_multiplies_by(const fpjit_graph *graph, size_t input, bool flipped)
{
    return is_operand(graph, input, GEMM_B, flipped);
}

static fpjit_status check_prepacked(const compilation *job, const fpjit_tensor *examples, size_t i,
                                    fpjit_error *error)
{
    const fpjit_graph *graph = job->graph;
    const spec *type = &graph->nodes[graph_port(graph, FPJIT_PORT_INPUT, i)].type;
    bool is_k_by_n = job->request.layouts[i].flipped;
    fpjit_tensor example;
    TRY(tensors_read(examples, i, &example, error));
    if (!graph_multiplies_by(graph, i, !is_k_by_n)) {
        if (graph_multiplies_by(graph, i, is_k_by_n))
            return FAIL_ARGUMENT(
                error, "it was prepacked as B, but the product takes the transpose of that; "
                       "prepack the K x N matrix, flip `transposed` in the view, or set "
                       "allows_any_prepacked");
        if (is_operand(graph, i, GEMM_A, false) || is_operand(graph, i, GEMM_A, true))
            return FAIL_ARGUMENT(error,
                                 "it is prepacked, which serves only a product's second operand");
    }
    return !example.spec || tensor_has_type(&example, type)
               ? FPJIT_OK
               : tensor_refuse_type(&example, type, error);
}

fpjit_status request_check_prepacked(const compilation *job, const fpjit_prepare_options *options,
                                     fpjit_error *error)
{
    bool has_any = false;
    for (size_t i = 0; i < options->input_count; i++) {
        if (!job->request.layouts[i].prepacked)
            continue;
        has_any = true;
        fpjit_status status = check_prepacked(job, options->inputs, i, error);
        if (status != FPJIT_OK) {
            error_prefix(error, "input '%s'",
                         fpjit_graph_port_name(job->graph, FPJIT_PORT_INPUT, i));
            return status;
        }
    }
    return has_any ? request_check_shapes(job, error) : FPJIT_OK;
}
