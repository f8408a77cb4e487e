/* Runs a graph through the public API, with every buffer at a guard page. For a GPU each is copied,
 * gaps and all, to the end of an allocation of its own. */
#include "support/support.h"

#include <stdlib.h>

typedef struct trial_state {
    placed inputs[MOST_PORTS], outputs[MOST_PORTS];
    fpjit_tensor input_tensors[MOST_PORTS], output_tensors[MOST_PORTS];
    fpjit_kernel *kernel;
    fpjit_prepacked *prepacked;
    guarded workspace;
    fpjit_device device;
    bool keeps_alignment; /* Otherwise the copies are aligned. */
    struct copied {
        void *allocation, *data, *home;
        size_t bytes;
    } copies[2 * PARTS * MOST_PORTS + 1];
    int copy_count;
} trial_state;

static verdict place_ports(const trial *t, dice *d, trial_state *s)
{
    extent shapes[MOST_NODES];
    for (size_t i = 0; i < t->graph->port_counts[FPJIT_PORT_INPUT]; i++) {
        s->inputs[i] = place_matrix(&t->inputs[i], d);
        s->input_tensors[i] = s->inputs[i].tensor;
        shapes[graph_port(t->graph, FPJIT_PORT_INPUT, i)] = t->inputs[i].shape;
    }
    fpjit_error error;
    if (graph_shapes(t->graph, shapes, &error) != FPJIT_OK)
        return failure("shapes: %s", error.message);
    for (size_t i = 0; i < t->graph->port_counts[FPJIT_PORT_OUTPUT]; i++) {
        fpjit_value port = graph_port(t->graph, FPJIT_PORT_OUTPUT, i);
        s->outputs[i] = place_empty(&t->graph->nodes[port].type, shapes[port], d);
        s->output_tensors[i] = s->outputs[i].tensor;
    }
    return NULL;
}

static verdict move_to_device(trial_state *s, void **data, size_t bytes)
{
    if (s->device.kind == FPJIT_CPU || bytes == 0)
        return NULL;
    size_t shift = s->keeps_alignment ? (uintptr_t)*data % 64 : 0;
    struct copied *copy = &s->copies[s->copy_count++];
    fpjit_error error;
    if (fpjit_memory_allocate(s->device, shift + bytes, &copy->allocation, &error) != FPJIT_OK)
        return failure("allocation: %s", error.message);
    *copy = (struct copied){copy->allocation, (char *)copy->allocation + shift, *data, bytes};
    *data = copy->data;
    return fpjit_memory_copy(s->device, copy->data, (fpjit_device){FPJIT_CPU}, copy->home, bytes,
                             NULL, &error) == FPJIT_OK
               ? NULL
               : failure("upload: %s", error.message);
}

static verdict move_tensors(trial_state *s, fpjit_tensor *tensors, size_t count)
{
    for (fpjit_tensor *t = tensors; t < tensors + count; t++) {
        t->device = s->device;
        for (part which = PART_CODES; (int)which < PARTS; which++)
            CHECK(move_to_device(s, &tensor_plane(t, which)->data, tensor_plane(t, which)->bytes));
    }
    return NULL;
}

static verdict bring_home(const trial_state *s)
{
    fpjit_error error;
    for (const struct copied *copy = s->copies; copy < s->copies + s->copy_count; copy++)
        if (fpjit_memory_copy((fpjit_device){FPJIT_CPU}, copy->home, s->device, copy->data,
                              copy->bytes, NULL, &error) != FPJIT_OK)
            return failure("download: %s", error.message);
    return NULL;
}

static verdict execute(fpjit_context *context, const trial *t, trial_state *s)
{
    fpjit_arguments arguments = {.size = sizeof arguments,
                                 .inputs = s->input_tensors,
                                 .outputs = s->output_tensors,
                                 .input_count = t->graph->port_counts[FPJIT_PORT_INPUT],
                                 .output_count = t->graph->port_counts[FPJIT_PORT_OUTPUT],
                                 .parameters = t->parameters,
                                 .parameter_count = t->graph->port_counts[FPJIT_PORT_PARAMETER],
                                 .seed = &t->seed};
    fpjit_prepare_options options = {.size = sizeof options,
                                     .device = s->device,
                                     .inputs = arguments.inputs,
                                     .outputs = arguments.outputs,
                                     .input_count = arguments.input_count,
                                     .output_count = arguments.output_count,
                                     .schedule = t->schedule,
                                     .allows_any_prepacked = true};
    CHECK(move_tensors(s, s->input_tensors, arguments.input_count));
    CHECK(move_tensors(s, s->output_tensors, arguments.output_count));
    fpjit_error error;
    fpjit_tensor *last = &s->input_tensors[arguments.input_count - 1];
    if (t->prepacks &&
        (fpjit_prepack(context, last, NULL, &s->prepacked, &error) != FPJIT_OK ||
         fpjit_prepacked_tensor(s->prepacked, last, sizeof *last, &error) != FPJIT_OK))
        return failure("prepack: %s", error.message);
    if (fpjit_prepare(context, t->graph, &options, &s->kernel, &error) != FPJIT_OK ||
        fpjit_kernel_workspace(s->kernel, &arguments, &arguments.workspace_bytes, &error) !=
            FPJIT_OK)
        return failure("prepare: %s", error.message);
    s->workspace = guarded_create(arguments.workspace_bytes, false);
    /* NaN in any float, so that whatever is read before it is written shows. */
    arguments.workspace = memset(s->workspace.data, 0xff, arguments.workspace_bytes);
    CHECK(move_to_device(s, &arguments.workspace, arguments.workspace_bytes));
    if (fpjit_run(s->kernel, &arguments, &error) != FPJIT_OK)
        return failure("run: %s", error.message);
    CHECK(bring_home(s));
    for (size_t i = 0; i < arguments.output_count; i++)
        CHECK(placed_check_gaps(&s->outputs[i]));
    return NULL;
}

verdict trial_run(fpjit_context *context, const trial *t, dice *d, matrix *outputs)
{
    trial_state *s = must_allocate(1, sizeof *s);
    s->device = context_device(context);
    s->keeps_alignment = d != NULL;
    verdict result = place_ports(t, d, s);
    if (!result)
        result = execute(context, t, s);
    for (size_t i = 0; !result && i < t->graph->port_counts[FPJIT_PORT_OUTPUT]; i++)
        outputs[i] = placed_read(&s->outputs[i]);
    for (int i = 0; i < MOST_PORTS; i++) {
        placed_free(&s->inputs[i]);
        placed_free(&s->outputs[i]);
    }
    for (int i = 0; i < s->copy_count; i++)
        fpjit_memory_free(s->device, s->copies[i].allocation);
    guarded_free(&s->workspace);
    fpjit_kernel_free(s->kernel);
    fpjit_prepacked_free(s->prepacked);
    free(s);
    return result;
}

/* A twin of the graph outputs its products. It is planned differently,
 * so it also shows that fusion changes no bit of them. */
static verdict run_products(fpjit_context *context, const trial *t, matrix *products)
{
    fpjit_graph *twin = fpjit_graph_create();
    fpjit_value renamed[MOST_NODES] = {0};
    for (fpjit_value v = 1; v < t->graph->count; v++) {
        node n = t->graph->nodes[v];
        if (n.op == OP_OUTPUT)
            continue;
        memset(n.name, 0, sizeof n.name);
        for (int i = 0; i < MOST_OPERANDS; i++)
            n.operands[i] = renamed[n.operands[i]];
        n.like = renamed[n.like];
        renamed[v] = graph_add(twin, n, NULL);
        if (n.op == OP_GEMM)
            fpjit_graph_output(twin, NULL, renamed[v]);
    }
    trial twin_trial = *t;
    twin_trial.graph = twin;
    verdict result = fpjit_graph_port_count(twin, FPJIT_PORT_OUTPUT)
                         ? trial_run(context, &twin_trial, NULL, products)
                         : NULL;
    fpjit_graph_free(twin);
    return result;
}

static verdict compare_outputs(const fpjit_graph *graph, const matrix *outputs,
                               const matrix *values)
{
    for (size_t i = 0; i < graph->port_counts[FPJIT_PORT_OUTPUT]; i++) {
        fpjit_value port = graph_port(graph, FPJIT_PORT_OUTPUT, i);
        verdict result = matrix_compare(&outputs[i], &values[port]);
        if (result)
            return failure("output %s: %s", graph->nodes[port].name, result);
    }
    return NULL;
}

verdict trial_check(fpjit_context *context, const trial *t, dice *d)
{
    size_t count = t->graph->count + 2 * MOST_PORTS;
    matrix *all = must_allocate(count, sizeof *all);
    matrix *outputs = all, *products = outputs + MOST_PORTS, *values = products + MOST_PORTS;
    verdict result = trial_run(context, t, d, outputs);
    result = result ? result : run_products(context, t, products);
    result = result ? result : interpret(t, products, values);
    result = result ? result : compare_outputs(t->graph, outputs, values);
    for (size_t i = 0; i < count; i++)
        matrix_free(&all[i]);
    free(all);

    char *program = NULL;
    if (result && fpjit_graph_print(t->graph, &program, NULL) == FPJIT_OK)
        result = failure("%s\n%s", result, program);
    fpjit_free(program);
    return result;
}
