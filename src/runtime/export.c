/* Compiles kernels for the context's export targets, and keeps them. */
#include "runtime/export.h"

#include "base/float_mode.h"
#include "os/process.h"
#include "runtime/back_end.h"
#include "runtime/context.h"
#include "runtime/tensor.h"

#include <stdio.h>
#include <stdlib.h>

/* The job's kernel is the caller's to free. */
static fpjit_status open_target(compilation *job, const char *name, fpjit_error *error)
{
    const back_end *owner = back_end_of_target(name);
    if (!owner)
        return FAIL_ARGUMENT(
            error, "'%s' is a device; name an instruction set, or a GPU's target such as sm_90a",
            name);
    TRY(compilation_begin(job, owner, error));
    return owner->open_target(job, name, error);
}

static uint32_t find_target(const exporter *e, const char *name)
{
    uint32_t index = 0;
    while (index < e->target_count && strcmp(e->targets[index].name, name) != 0)
        index++;
    return index;
}

static fpjit_status add_target(exporter *e, const char *start, size_t length, fpjit_error *error)
{
    bundle_target made = {0};
    snprintf(made.name, sizeof made.name, "%.*s", (int)length, start);
    compilation job = {0};
    fpjit_status status = open_target(&job, made.name, error);
    fpjit_kernel_free(job.kernel);
    if (status != FPJIT_OK || find_target(e, made.name) < e->target_count)
        return status;
    if (e->target_count == MOST_BUNDLE_TARGETS)
        return FAIL_ARGUMENT(error, "a bundle has at most %d targets", MOST_BUNDLE_TARGETS);
    e->targets[e->target_count++] = made;
    return FPJIT_OK;
}

fpjit_status exporter_create(const char *targets, exporter **made, fpjit_error *error)
{
    *made = calloc(1, sizeof **made);
    if (!*made)
        return FAIL_MEMORY(error);
    for (const char *at = targets; *(at += strspn(at, ", ")); at += strcspn(at, ", "))
        TRY(add_target(*made, at, strcspn(at, ", "), error));
    return (*made)->target_count ? FPJIT_OK
                                 : FAIL_ARGUMENT(error, "no target is named to export for");
}

void exporter_free(exporter *e)
{
    if (!e)
        return;
    for (exported_kernel *k = e->kernels, *next = NULL; k; k = next) {
        next = k->next;
        free(k);
    }
    for (exported_program *p = e->programs, *next = NULL; p; p = next) {
        next = p->next;
        free(p);
    }
    free(e);
}

fpjit_status exporter_require(const fpjit_context *context, const char *name, fpjit_error *error)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    REQUIRE(context, error);
    REQUIRE(name, error);
    if (!context->exporter)
        return FAIL_ARGUMENT(error, "the context has no export_targets");
    if (!*name || name[strspn(name, letters)] || strlen(name) >= NAME_BYTES)
        return FAIL_ARGUMENT(error,
                             "the name '%.80s' must be 1 to %d letters, digits and underscores",
                             name, NAME_BYTES - 1);
    return FPJIT_OK;
}

/* ---- Kernels ---- */

/* The newest comes first, so that it wins if the same request was tuned in between. */
static fpjit_status keep(const compilation *job, bundle_entry entry, object_code code,
                         fpjit_error *error)
{
    const fpjit_kernel *kernel = job->kernel;
    entry.code = bundle_code_key(job, &entry);
    entry.code_bytes = code.length;
    entry.schedule_bytes = 1;
    for (size_t i = 0; i < kernel->product_count; i++)
        entry.schedule_bytes += (uint32_t)strlen(kernel->products[i].schedule.text) + 1;
    exported_kernel *made = calloc(1, sizeof *made + entry.schedule_bytes + code.length);
    if (!made)
        return FAIL_MEMORY(error);
    char *at = made->rest;
    for (size_t i = 0; i < kernel->product_count; i++)
        at = stpcpy(stpcpy(at, kernel->products[i].schedule.text), "\n");
    memcpy(at + 1, code.data, code.length);

    exporter *e = job->context->exporter;
    entry.target = find_target(e, job->target_name);
    made->entry = entry;
    process_lock();
    e->targets[entry.target].compiler_number = job->compiler_number;
    made->next = e->kernels;
    e->kernels = made;
    process_unlock();
    return FPJIT_OK;
}

static fpjit_status compile_for(compilation *job, const char *target, object_code *code,
                                fpjit_error *error)
{
    bundle_entry entry;
    TRY(open_target(job, target, error));
    TRY(bundle_describe_job(job, &entry, error));
    TRY(compilation_make_code(job, code, error));
    const back_end *owner = job->kernel->back_end;
    if (owner->export_vetting && !job->is_vetting)
        TRY(owner->export_vetting(job, error));
    return keep(job, entry, *code, error);
}

fpjit_status export_job(compilation job, const char *target, fpjit_error *error)
{
    job.is_exported = true;
    object_code code = {0};
    library_float_mode host = library_float_mode_enter();
    fpjit_status status = compile_for(&job, target, &code, error);
    library_float_mode_leave(&host);
    free(code.data);
    arena_free(&job.scratch);
    fpjit_kernel_free(job.kernel);
    if (status != FPJIT_OK)
        error_prefix(error, "exporting for %s", target);
    return status;
}

fpjit_status export_prepared(const compilation *job, const back_end *owner, fpjit_error *error)
{
    const exporter *e = job->context->exporter;
    for (uint32_t i = 0; e && i < e->target_count; i++)
        if (back_end_of_target(e->targets[i].name) == owner)
            TRY(export_job(*job, e->targets[i].name, error));
    return FPJIT_OK;
}

fpjit_status export_prepacking(fpjit_context *context, const char *target, const spec *lines,
                               bool flipped, bool is_prepacked, fpjit_error *error)
{
    bool is_written = back_end_of_target(target)->prepacking->is_written;
    if (!is_written && !flipped)
        return FPJIT_OK;
    fpjit_graph *graph = fpjit_graph_create();
    fpjit_graph_output(graph, NULL, graph_add(graph, (node){.op = OP_INPUT, .type = *lines}, NULL));
    compilation job = {
        .context = context,
        .graph = graph,
        .request.layouts = {{.flipped = flipped}, {.prepacked = is_written && is_prepacked}}};
    fpjit_status status = fpjit_graph_check(graph, error);
    if (status == FPJIT_OK)
        status = export_job(job, target, error);
    fpjit_graph_free(graph);
    return status;
}

/* ---- Programs ---- */

/* The graph says which way round such weights will be, and the target whether they get an order of
 * their own. */
static fpjit_status settle_prepacked(compilation *job, const char *target, size_t input,
                                     fpjit_error *error)
{
    const fpjit_graph *graph = job->graph;
    const node *port = &graph->nodes[graph_port(graph, FPJIT_PORT_INPUT, input)];
    bool flipped = !graph_multiplies_by(graph, input, true);
    if (flipped && !graph_multiplies_by(graph, input, false))
        return FAIL_ARGUMENT(error,
                             "input '%s' is to be prepacked, but it is no product's second operand",
                             port->name);
    spec lines = flipped ? spec_transposed(&port->type) : port->type;
    compilation opened = {0};
    fpjit_status status = open_target(&opened, target, error);
    bool applies =
        status == FPJIT_OK && opened.kernel->back_end->prepacking->applies(&opened, &lines);
    fpjit_kernel_free(opened.kernel);
    TRY(status);
    job->request.layouts[input] = (layout){.flipped = flipped, .prepacked = applies};
    /* Weights that are K x N to the graph may be stored either way. */
    if (flipped)
        TRY(export_prepacking(job->context, target, &lines, true, applies, error));
    return export_prepacking(job->context, target, &lines, false, applies, error);
}

static fpjit_status export_graph(fpjit_context *context, const fpjit_graph *graph,
                                 const fpjit_prepare_options *options, fpjit_error *error)
{
    const exporter *e = context->exporter;
    for (const bundle_target *t = e->targets; t < e->targets + e->target_count; t++) {
        compilation job = {.context = context, .graph = graph};
        TRY(request_read(&job, options, back_end_of_target(t->name), error));
        if (options->input_count)
            TRY(request_check_shapes(&job, error));
        for (size_t i = 0; i < options->input_count; i++)
            if (job.request.layouts[i].prepacked)
                TRY(settle_prepacked(&job, t->name, i, error));
        TRY(export_job(job, t->name, error));
    }
    return FPJIT_OK;
}

/* One program may be exported for several shapes and layouts. */
static fpjit_status keep_program(exporter *e, const char *name, const char *source, size_t length,
                                 fpjit_error *error)
{
    exported_program *made = calloc(1, sizeof *made + length), **place = &e->programs;
    if (!made)
        return FAIL_MEMORY(error);
    memcpy(made->name, name, strlen(name) + 1);
    memcpy(made->text, source, made->length = length);
    process_lock();
    while (*place && strcmp((*place)->name, name) != 0)
        place = &(*place)->next;
    const exported_program *known = *place;
    if (!known)
        *place = made;
    process_unlock();
    if (!known)
        return FPJIT_OK;
    free(made);
    return known->length == length && memcmp(known->text, source, length) == 0
               ? FPJIT_OK
               : FAIL_ARGUMENT(error, "another program is already exported as '%s'", name);
}

fpjit_status fpjit_export_program(fpjit_context *context, const char *name, const char *source,
                                  size_t length, const fpjit_prepare_options *options,
                                  fpjit_error *error)
{
    TRY(exporter_require(context, name, error));
    if (strcmp(name, "bundle") == 0 || strcmp(name, "bundle_bytes") == 0)
        return FAIL_ARGUMENT(error, "the header needs the name '%s' for the bundle itself", name);
    fpjit_prepare_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_prepare_options", error));
    fpjit_graph *graph = NULL;
    TRY(fpjit_graph_parse(source, length, &graph, error));
    fpjit_status status = export_graph(context, graph, &o, error);
    fpjit_graph_free(graph);
    return status == FPJIT_OK ? keep_program(context->exporter, name, source, length, error)
                              : status;
}
