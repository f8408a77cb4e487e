/* Runs the short programs that rearrange and rescale planes. */
#include "files/storage.h"

enum { MOST_INPUTS = 2 };

bool run_program(fpjit_context *context, const char *text, fpjit_tensor *inputs, size_t count,
                 fpjit_tensor *output, const float *parameter, fpjit_error *error)
{
    fpjit_graph *graph = NULL;
    fpjit_kernel *kernel = NULL;
    fpjit_spec *specs[MOST_INPUTS + 1] = {0};
    bool done = !fpjit_graph_parse(text, strlen(text), &graph, error) &&
                !fpjit_graph_port_spec(graph, FPJIT_PORT_OUTPUT, 0, &specs[MOST_INPUTS], error);
    output->spec = specs[MOST_INPUTS];
    for (size_t i = 0; done && i < count; i++) {
        done = !fpjit_graph_port_spec(graph, FPJIT_PORT_INPUT, i, &specs[i], error);
        inputs[i].spec = specs[i];
    }
    fpjit_prepare_options hints = {sizeof hints, .inputs = inputs, output, count, 1};
    fpjit_arguments arguments = {sizeof arguments, inputs,     output, count, 1,
                                 parameter,        !!parameter};
    done = done && !fpjit_prepare(context, graph, &hints, &kernel, error) &&
           !fpjit_call(context, kernel, &arguments, error);
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
    for (int i = 0; i <= MOST_INPUTS; i++)
        fpjit_spec_free(specs[i]);
    return done;
}
