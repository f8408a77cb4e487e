#include "model.h"

/* The graph keeps its first error, which fpjit_prepare reports. */
static fpjit_graph *build_graph(const fpjit_tensor *inputs)
{
    fpjit_graph *g = fpjit_graph_create();
    fpjit_value x = fpjit_graph_input(g, "x", inputs[X].spec);
    fpjit_value up = fpjit_graph_input(g, "up", inputs[UP].spec);
    fpjit_value down = fpjit_graph_input(g, "down", inputs[DOWN].spec);
    fpjit_value wide = fpjit_graph_gemm(g, x, fpjit_graph_transpose(g, up), NULL);
    fpjit_value hidden = fpjit_graph_binary(g, FPJIT_MAX, wide, fpjit_graph_constant(g, 0));
    fpjit_graph_output(g, "y", fpjit_graph_gemm(g, hidden, fpjit_graph_transpose(g, down), NULL));
    return g;
}

static fpjit_status prepare(model *m, fpjit_context *context, fpjit_error *error)
{
    /* The examples' shapes choose the schedules. */
    fpjit_prepare_options options = {sizeof options, .inputs = m->inputs, .input_count = INPUTS};
    fpjit_graph *graph = build_graph(m->inputs);
    fpjit_status status = fpjit_prepare(context, graph, &options, &m->kernel, error);
    fpjit_graph_free(graph);
    return status;
}

fpjit_status model_load(model *m, fpjit_context *context, const char *path, int64_t rows,
                        fpjit_error *error)
{
    *m = (model){.arguments = {sizeof m->arguments, m->inputs, &m->output, INPUTS, 1}};
    fpjit_file_entry up = {sizeof up}, down = {sizeof down};
    if (fpjit_spec_parse("f32", &m->f32, error) || fpjit_file_open(path, NULL, &m->file, error) ||
        fpjit_file_entry_named(m->file, "up", &up, error) ||
        fpjit_file_entry_named(m->file, "down", &down, error))
        return error->status;
    m->inputs[UP] = *up.tensor;
    m->inputs[DOWN] = *down.tensor;
    fpjit_arguments *a = &m->arguments;
    if (fpjit_tensor_allocate(&m->inputs[X], sizeof m->inputs[X], m->f32, rows, up.tensor->columns,
                              error) ||
        fpjit_tensor_allocate(&m->output, sizeof m->output, m->f32, rows, down.tensor->rows,
                              error) ||
        prepare(m, context, error) ||
        fpjit_kernel_workspace(m->kernel, a, &a->workspace_bytes, error))
        return error->status;
    return fpjit_memory_allocate(m->output.device, a->workspace_bytes, &a->workspace, error);
}

fpjit_status model_run(const model *m, fpjit_error *error)
{
    return fpjit_run(m->kernel, &m->arguments, error);
}

void model_free(model *m)
{
    fpjit_memory_free(m->output.device, m->arguments.workspace);
    fpjit_tensor_free(&m->inputs[X]);
    fpjit_tensor_free(&m->output);
    fpjit_kernel_free(m->kernel);
    fpjit_file_close(m->file);
    fpjit_spec_free(m->f32);
}
