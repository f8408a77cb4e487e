#include "cli/run.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PORT_KINDS = 3 };

typedef struct program_run {
    fpjit_graph *graph;
    fpjit_kernel *kernel;
    run_ports of[PORT_KINDS];
    double *parameters;
} program_run;

static bool list_ports(invocation *call, const fpjit_graph *graph, fpjit_port kind, run_ports *list)
{
    size_t count = fpjit_graph_port_count(graph, kind);
    list->ports = calloc(count + 1, sizeof *list->ports);
    list->views = calloc(count + 1, sizeof *list->views);
    if (!list->ports || !list->views)
        return REFUSE_MEMORY(&call->error);
    for (; list->count < count; list->count++) {
        run_port *port = &list->ports[list->count];
        port->name = fpjit_graph_port_name(graph, kind, list->count);
        if (fpjit_graph_port_spec(graph, kind, list->count, &port->spec, &call->error) != FPJIT_OK)
            return false;
    }
    return true;
}

/* An output may have an input's name. Then the name is given twice, and the input comes first. */
static bool bind_argument(invocation *call, program_run *run, const char *word)
{
    static const fpjit_port order[PORT_KINDS] = {FPJIT_PORT_INPUT, FPJIT_PORT_PARAMETER,
                                                 FPJIT_PORT_OUTPUT};
    const char *name = word + (*word == '%');
    size_t length = strcspn(name, "=");
    if (!name[length] || !name[length + 1])
        return MISUSE(call, "expected NAME=FILE or NAME=NUMBER, not '%s'", word);
    char known[200] = "";
    bool is_known = false;
    for (int k = 0; k < PORT_KINDS; k++) {
        const run_ports *list = &run->of[order[k]];
        for (run_port *port = list->ports; port < list->ports + list->count; port++) {
            snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s",
                     *known ? ", " : "", port->name);
            if (strlen(port->name) != length || memcmp(port->name, name, length) != 0)
                continue;
            is_known = true;
            if (!port->argument) {
                port->argument = name + length + 1;
                return true;
            }
        }
    }
    return is_known ? MISUSE(call, "'%.*s' is given twice", (int)length, name)
                    : MISUSE(call, "the program has no '%.*s'; its names are %s", (int)length, name,
                             known);
}

/* Splits FILE:TENSOR at the first colon that ends the name of a file. */
static const char *cut_tensor_name(char *path)
{
    if (access(path, F_OK) == 0)
        return NULL;
    for (char *colon = strchr(path, ':'); colon; colon = strchr(colon + 1, ':')) {
        *colon = '\0';
        if (access(path, F_OK) == 0)
            return colon + 1;
        *colon = ':';
    }
    return NULL;
}

static bool open_port(invocation *call, run_port *port)
{
    fpjit_error *error = &call->error;
    port->path = strdup(port->argument);
    if (!port->path)
        return REFUSE_MEMORY(error);
    const char *named = cut_tensor_name(port->path);
    /* An input with no scales asks for another tool's tensors as they are stored. */
    if (!(spec_is_plain(port->spec) ? tensor_file_open_raw : tensor_file_open)(
            &port->file, port->path, fpjit_spec_text(port->spec), error))
        return false;
    const named_tensor *t = !named && port->file.count == 1
                                ? port->file.tensors
                                : tensor_file_find(&port->file, named ? named : port->name);
    if (!t)
        return REFUSE(error, "%s has no tensor named '%.120s'; choose one with %s=FILE:TENSOR",
                      port->path, named ? named : port->name, port->name);
    if (!t->spec)
        return REFUSE(error, "no kernel reads a tensor of %s", t->dtype->name);
    if (!load_input(call, &port->file, t))
        return false;
    port->tensor = *t;
    if (t->columns)
        port->tensor.shape = (shape){2, {t->view.rows, t->view.columns}};
    if (!t->dtype && !t->is_quantized)
        print_note("%.200s does not say what its format is, and is read as %.200s", port->path,
                   fpjit_spec_name(port->spec));
    if (lacks_its_scales(t) && t->partner)
        print_note("'%.200s' is read as bare codes: its scales, '%.200s', apply only if the "
                   "program applies them",
                   t->name, t->partner);
    return true;
}

static bool read_inputs(invocation *call, program_run *run)
{
    run_ports *inputs = &run->of[FPJIT_PORT_INPUT], *numbers = &run->of[FPJIT_PORT_PARAMETER];
    const run_ports *outputs = &run->of[FPJIT_PORT_OUTPUT];
    for (size_t i = 0; i < inputs->count; i++) {
        run_port *port = &inputs->ports[i];
        if (!port->argument)
            return MISUSE(call, "the input '%s' needs a file: %s=FILE", port->name, port->name);
        if (!open_port(call, port))
            return REFUSE_IN(&call->error, "input '%s'", port->name);
        inputs->views[i] = port->tensor.view;
        for (const run_port *out = outputs->ports; out < outputs->ports + outputs->count; out++)
            if (out->argument &&
                (!check_output_is_harmless(out->argument, OUTPUT_OTHER, &port->file,
                                           &call->error) ||
                 !check_not_same_file(out->argument, call->operands[0], &call->error)))
                return false;
    }
    run->parameters = calloc(numbers->count + 1, sizeof *run->parameters);
    if (!run->parameters)
        return REFUSE_MEMORY(&call->error);
    for (size_t i = 0; i < numbers->count; i++) {
        const run_port *port = &numbers->ports[i];
        if (!port->argument)
            return MISUSE(call, "the parameter '%s' needs a number: %s=NUMBER", port->name,
                          port->name);
        if (!parse_number(call, port->argument, &run->parameters[i]))
            return false;
    }
    return true;
}

static bool execute(invocation *call, program_run *run)
{
    run_ports *inputs = &run->of[FPJIT_PORT_INPUT], *outputs = &run->of[FPJIT_PORT_OUTPUT];
    if (!call_worker(call))
        return false;
    fpjit_prepare_options options = {.size = sizeof options,
                                     .device = call->device,
                                     .inputs = inputs->views,
                                     .input_count = inputs->count,
                                     .schedule = option_value(call, "schedule")};
    fpjit_arguments arguments = {.size = sizeof arguments,
                                 .inputs = inputs->views,
                                 .input_count = inputs->count,
                                 .outputs = outputs->views,
                                 .output_count = outputs->count,
                                 .parameters_f64 = run->parameters,
                                 .parameter_count = run->of[FPJIT_PORT_PARAMETER].count};
    fpjit_kernel_info info = {.size = sizeof info};
    uint64_t seed = 0;
    fpjit_error *error = &call->error;
    if (fpjit_prepare(call->worker, run->graph, &options, &run->kernel, error) != FPJIT_OK ||
        fpjit_kernel_describe(run->kernel, &info, error) != FPJIT_OK ||
        !option_seed(call, info.needs_seed, &seed, &arguments.seed) ||
        !outputs_shape(call, run->kernel, inputs, outputs) || !outputs_create(call, outputs))
        return false;
    fpjit_status status = fpjit_call(call->worker, run->kernel, &arguments, error);
    /* All else was checked above, so this is an input of another spec. */
    if (status == FPJIT_ERROR_ARGUMENT)
        return REFUSE_WITH_ADVICE(error, "; `fpjit quantize IN OUT --to SPEC` converts a file");
    return status == FPJIT_OK && outputs_finish(call, outputs);
}

static void free_ports(run_ports *list)
{
    for (run_port *port = list->ports; port < list->ports + list->count; port++) {
        output_close(&port->output);
        tensor_file_close(&port->file);
        fpjit_tensor_free(&port->computed);
        fpjit_spec_free(port->spec);
        free(port->path);
    }
    free(list->ports);
    free(list->views);
}

static bool run_program(invocation *call)
{
    program_run run = {.graph = read_program(call, call->operands[0])};
    bool done = run.graph != NULL;
    for (int kind = 0; done && kind < PORT_KINDS; kind++)
        done = list_ports(call, run.graph, (fpjit_port)kind, &run.of[kind]);
    for (int i = 1; done && i < call->operand_count; i++)
        done = bind_argument(call, &run, call->operands[i]);
    done = done && read_inputs(call, &run) && execute(call, &run);

    for (int kind = 0; kind < PORT_KINDS; kind++)
        free_ports(&run.of[kind]);
    free(run.parameters);
    fpjit_kernel_free(run.kernel);
    fpjit_graph_free(run.graph);
    return done;
}

const command run_command = {"run",
                             "PROGRAM NAME=FILE...",
                             "run IR text on files; prints the outputs that have none",
                             1,
                             -1,
                             {DEVICE_OPTION, SCHEDULE_OPTION, SEED_OPTION, JSON_OPTION},
                             run_program};
