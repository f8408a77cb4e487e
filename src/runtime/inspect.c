/* fpjit_emit: the stages of a compilation, for any target. */
#include "base/float_mode.h"
#include "runtime/back_end.h"
#include "runtime/context.h"
#include "runtime/device.h"

#include <stdlib.h>

typedef struct inspection {
    compilation job; /* Its kernel is never loaded. */
    fpjit_stage stage;
    char **output;
    size_t length;
} inspection;

static fpjit_status export_text(inspection *at, const text *out, fpjit_error *error)
{
    at->length = out->length;
    return text_export(out->data, out->length, at->output, error);
}

static fpjit_status export_compiled(inspection *at, fpjit_error *error)
{
    object_code code = {0};
    fpjit_status status =
        at->job.kernel->back_end->compile(&at->job, at->stage == FPJIT_STAGE_ASM, &code, error);
    if (status == FPJIT_OK)
        status = export_text(at, &(text){.data = code.data, .length = code.length}, error);
    free(code.data);
    return status;
}

static fpjit_status inspect(void *argument, fpjit_error *error)
{
    inspection *at = argument;
    if (at->stage == FPJIT_STAGE_ASM || at->stage == FPJIT_STAGE_OBJECT)
        TRY(at->job.kernel->back_end->open_compiler(&at->job, error));
    TRY(compilation_generate(&at->job, error));
    text out = {.memory = &at->job.scratch};
    switch (at->stage) {
    case FPJIT_STAGE_GRAPH:
        graph_print(at->job.graph, &out);
        passes_print(&at->job.kernel->passes, at->job.schedules, &out);
        return export_text(at, &out, error);
    case FPJIT_STAGE_LANES:
        at->job.kernel->back_end->print_lanes(at->job.kernel, &out);
        return export_text(at, &out, error);
    case FPJIT_STAGE_SOURCE:
        return export_text(at, &at->job.source, error);
    case FPJIT_STAGE_ASM:
    case FPJIT_STAGE_OBJECT:
        return export_compiled(at, error);
    }
    return FAIL_ARGUMENT(error, "%d is not an fpjit_stage", (int)at->stage);
}

static fpjit_status choose_target(compilation *job, const char *name, fpjit_device device,
                                  fpjit_error *error)
{
    const back_end *named = name ? back_end_of_target(name) : NULL;
    if (named) {
        TRY(compilation_begin(job, named, error));
        return named->open_target(job, name, error);
    }
    if (name)
        TRY(fpjit_device_parse(name, &device, error));
    TRY(device_check(device, error));
    return compilation_open(job, device, error);
}

fpjit_status fpjit_emit(fpjit_context *context, const fpjit_graph *graph,
                        const fpjit_emit_options *options, char **output, size_t *length,
                        fpjit_error *error)
{
    REQUIRE(output, error);
    *output = NULL;
    REQUIRE(context, error);
    fpjit_emit_options o;
    fpjit_prepare_options prepare;
    TRY(sized_read(&o, sizeof o, options, "fpjit_emit_options", error));
    TRY(sized_read(&prepare, sizeof prepare, o.prepare, "fpjit_prepare_options", error));
    inspection at = {
        .job = {.context = context, .graph = graph}, .stage = o.stage, .output = output};
    library_float_mode host = library_float_mode_enter();
    fpjit_status status = choose_target(&at.job, o.target, prepare.device, error);
    if (status == FPJIT_OK)
        status = request_read(&at.job, &prepare, at.job.kernel->back_end, error);
    if (status == FPJIT_OK)
        status = compilation_guard(&at.job, inspect, &at, error);
    library_float_mode_leave(&host);
    arena_free(&at.job.scratch);
    fpjit_kernel_free(at.job.kernel);
    if (length)
        *length = at.length;
    return status;
}
