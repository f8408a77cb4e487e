/* fpjit_emit: the stages of a compilation, for any target. */
#include "base/float_mode.h"
#include "runtime/context.h"
#include "runtime/device.h"
#include "runtime/kernel.h"

#include <stdlib.h>
#include <string.h>

typedef struct inspection {
    compilation job;
    fpjit_kernel kernel; /* It is never loaded. */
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
        at->kernel.back_end->compile(&at->job, at->stage == FPJIT_STAGE_ASM, &code, error);
    if (status == FPJIT_OK)
        status = export_text(at, &(text){.data = code.data, .length = code.length}, error);
    free(code.data);
    return status;
}

static fpjit_status inspect(void *argument, fpjit_error *error)
{
    inspection *at = argument;
    if (at->stage == FPJIT_STAGE_ASM || at->stage == FPJIT_STAGE_OBJECT)
        TRY(at->kernel.back_end->open_compiler(&at->job, error));
    TRY(compilation_generate(&at->job, error));
    text out = {.memory = &at->job.scratch};
    switch (at->stage) {
    case FPJIT_STAGE_GRAPH:
        graph_print(at->job.graph, &out);
        plan_print(&at->kernel.plan, &out);
        return export_text(at, &out, error);
    case FPJIT_STAGE_LANES:
        at->kernel.back_end->print_lanes(&at->kernel, &out);
        return export_text(at, &out, error);
    case FPJIT_STAGE_SOURCE:
        return export_text(at, &at->job.source, error);
    case FPJIT_STAGE_ASM:
    case FPJIT_STAGE_OBJECT:
        return export_compiled(at, error);
    }
    return FAIL(error, FPJIT_ERROR_ARGUMENT, "%d is not an fpjit_stage", (int)at->stage);
}

static fpjit_status choose_target(inspection *at, const char *name, fpjit_device device,
                                  fpjit_error *error)
{
    at->kernel.back_end = &cuda_back_end;
    at->job.target_name = name;
    if (name && cuda_target_is_meant(name))
        return cuda_target_parse(name, &at->job.cuda, error);
    if (name && strncmp(name, "cuda", 4) == 0)
        TRY(fpjit_device_parse(name, &device, error));
    else if (name)
        device = (fpjit_device){FPJIT_CPU};
    TRY(device_check(device, error));
    at->kernel.device = device;
    if (device.kind == FPJIT_CUDA)
        return cuda_back_end.open_device(&at->job, error);
    at->kernel.back_end = &cpu_back_end;
    at->job.cpu = at->job.context->target;
    if (name && strcmp(name, "cpu") != 0)
        TRY(cpu_target_find(name, &at->job.cpu, error));
    at->job.target_name = at->job.cpu->name;
    at->job.device_model = host_model();
    return FPJIT_OK;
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
    inspection at = {.job = {.context = context, .graph = graph, .kernel = &at.kernel},
                     .stage = o.stage,
                     .output = output};
    TRY(choose_target(&at, o.target, prepare.device, error));
    TRY(request_read(&at.job, &prepare, at.kernel.back_end == &cuda_back_end, error));

    library_float_mode host = library_float_mode_enter();
    fpjit_status status = arena_guard(inspect, &at, error);
    library_float_mode_leave(&host);
    arena_free(&at.job.scratch);
    arena_free(&at.kernel.memory);
    if (length)
        *length = at.length;
    return status;
}
