/* Where the outputs of fpjit run go. A .safetensors file takes the codes, and may take several
 * outputs. A .npy file and the terminal get decoded values where NumPy lacks the format. */
#include "cli/run.h"

#include <stdlib.h>
#include <string.h>

enum { SHOWN_EDGE = 4 };

static bool share_file(const run_port *a, const run_port *b)
{
    return a->argument && b->argument && strcmp(a->argument, b->argument) == 0;
}

static bool create_safetensors(invocation *call, run_ports *outputs, run_port *first)
{
    named_tensor *group = calloc(outputs->count, sizeof *group);
    if (!group)
        return REFUSE_MEMORY(&call->error);
    size_t count = 0;
    for (size_t i = 0; i < outputs->count; i++)
        if (share_file(&outputs->ports[i], first))
            group[count++] = outputs->ports[i].tensor;
    bool created =
        safetensors_create(&first->output, first->argument, group, count, NULL, &call->error);
    for (size_t i = outputs->count; i-- > 0;)
        if (share_file(&outputs->ports[i], first))
            outputs->views[i] = group[--count].view;
    free(group);
    return created;
}

static bool compute_apart(invocation *call, run_port *port, fpjit_tensor *view)
{
    const fpjit_tensor *size = &port->tensor.view;
    if (!tensor_measure(&port->tensor, &call->error) ||
        fpjit_tensor_allocate(&port->computed, sizeof port->computed, port->spec, size->rows,
                              size->columns, &call->error) != FPJIT_OK)
        return false;
    *view = port->computed;
    return true;
}

static bool create_npy(invocation *call, run_port *port, fpjit_spec *f32, fpjit_tensor *view)
{
    const dtype *type = dtype_of_spec(port->spec);
    if (!type || !type->numpy) {
        if (!compute_apart(call, port, view))
            return false;
        port->tensor.spec = f32;
    }
    if (!npy_create(&port->output, port->argument, &port->tensor, &call->error))
        return false;
    if (!port->computed.spec)
        *view = port->tensor.view;
    return true;
}

bool outputs_create(invocation *call, run_ports *outputs)
{
    fpjit_spec *f32 = call_spec(call, "f32", NULL);
    for (run_port *port = outputs->ports; port < outputs->ports + outputs->count; port++) {
        port->tensor.name = port->name;
        port->tensor.spec = port->spec;
    }
    bool done = f32 != NULL;
    for (size_t i = 0; done && i < outputs->count; i++) {
        run_port *port = &outputs->ports[i];
        const run_port *first = outputs->ports;
        while (first < port && !share_file(first, port))
            first++;
        if (!port->argument)
            done = compute_apart(call, port, &outputs->views[i]);
        else if (!path_is_npy(port->argument))
            done = first < port || create_safetensors(call, outputs, port);
        else if (first < port)
            done = MISUSE(call, "a .npy file holds one tensor, but '%s' and '%s' both go to %s",
                          first->name, port->name, port->argument);
        else
            done = create_npy(call, port, f32, &outputs->views[i]);
        /* An output's own path has its links resolved. */
        for (const run_port *other = outputs->ports; done && other < port; other++)
            if (other->output.path && port->output.path &&
                strcmp(other->output.path, port->output.path) == 0)
                done = MISUSE(call, "%s and %s are the same file; spell them alike",
                              other->argument, port->argument);
    }
    return done;
}

static int64_t next_shown(int64_t index, int64_t count)
{
    return index + 1 == SHOWN_EDGE && count > 2 * (int64_t)SHOWN_EDGE ? count - SHOWN_EDGE
                                                                      : index + 1;
}

static void print_values(const fpjit_tensor *decoded, bool is_f32)
{
    const double *values = decoded->codes.data;
    for (int64_t row = 0; row < decoded->rows && decoded->columns;
         row = next_shown(row, decoded->rows)) {
        for (int64_t i = 0; i < decoded->columns; i = next_shown(i, decoded->columns))
            printf(" %13s%s", number_text(values[row * decoded->columns + i], is_f32).text,
                   next_shown(i, decoded->columns) > i + 1 ? " ..." : "");
        printf("\n%s", next_shown(row, decoded->rows) > row + 1 ? "           ...\n" : "");
    }
}

static bool report_output(invocation *call, const run_port *port, const fpjit_spec *f64,
                          json_t *list)
{
    fpjit_tensor decoded = {0};
    const fpjit_tensor *codes = &port->computed;
    bool done =
        port->argument || (fpjit_tensor_allocate(&decoded, sizeof decoded, f64, codes->rows,
                                                 codes->columns, &call->error) == FPJIT_OK &&
                           decode_to_f64(call->context, codes, &decoded, &call->error));
    if (done && list) {
        json_t *values = port->argument ? NULL : json_array();
        for (int64_t i = 0; i < decoded.rows * decoded.columns; i++)
            json_array_append_new(values, json_number(((const double *)decoded.codes.data)[i]));
        json_array_append_new(list, json_pack("{s:s, s:s, s:o, s:o, s:o*}", "name", port->name,
                                              "spec", fpjit_spec_text(port->spec), "shape",
                                              shape_json(&port->tensor.shape), "file",
                                              json_text(port->argument), "values", values));
    } else if (done) {
        printf("%s: %s %s%s", port->name, shape_text(&port->tensor.shape).text,
               fpjit_spec_name(port->spec),
               !port->argument ? ""
               : codes->spec   ? ", decoded to f32 in "
                               : ", in ");
        print_text(stdout, port->argument ? port->argument : "");
        putchar('\n');
        print_values(&decoded, !spec_is_wide(port->spec));
    }
    fpjit_tensor_free(&decoded);
    return done;
}

bool outputs_finish(invocation *call, run_ports *outputs)
{
    run_port *end = outputs->ports + outputs->count;
    for (run_port *port = outputs->ports; port < end; port++)
        if (port->argument && port->computed.spec &&
            fpjit_dequantize(call->context, &port->computed, &port->tensor.view, NULL,
                             &call->error) != FPJIT_OK)
            return false;
    for (run_port *port = outputs->ports; port < end; port++)
        if (port->output.path && !output_commit(&port->output, &call->error))
            return false;

    const fpjit_spec *f64 = call_spec(call, "f64", NULL);
    json_t *list = option_value(call, "json") ? json_array() : NULL;
    bool done = f64 != NULL;
    for (run_port *port = outputs->ports; done && port < end; port++)
        done = report_output(call, port, f64, list);
    if (done && list)
        return print_json(call, json_pack("{s:o}", "outputs", list));
    json_decref(list);
    return done;
}
