/* fpjit_emit: the stages of a compilation, for any target. */
#include "base/float_mode.h"
#include "codegen/cpu/emit.h"
#include "runtime/context.h"
#include "runtime/kernel.h"
#include "runtime/process.h"

#include <stdlib.h>
#include <string.h>

typedef struct inspection {
    const fpjit_graph *graph;
    kernel_request request;
    const cpu_target *target;
    fpjit_stage stage;
    arena memory;
    char **output;
    size_t length;
} inspection;

static fpjit_status export_text(inspection *job, const text *out, fpjit_error *error)
{
    job->length = out->length;
    return text_export(out->data, out->length, job->output, error);
}

static fpjit_status export_compiled(inspection *job, const text *source, fpjit_error *error)
{
    const llvm_module *llvm = NULL;
    TRY(process_llvm(&llvm, error));
    llvm_job work = {source->data, source->length, job->target->triple, job->target->llvm_cpu,
                     job->stage == FPJIT_STAGE_ASM};
    llvm_output compiled = {0};
    llvm_message message;
    if (!llvm->compile(&work, &compiled, &message))
        return FAIL(error, FPJIT_ERROR_COMPILER, "LLVM failed: %s", message.text);
    fpjit_status status =
        export_text(job, &(text){.data = compiled.data, .length = compiled.length}, error);
    free(compiled.data);
    return status;
}

static fpjit_status inspect(void *argument, fpjit_error *error)
{
    inspection *job = argument;
    plan_request wanted = {job->request.layouts, job->request.has_long_rows};
    plan fused = plan_fuse(job->graph, wanted, &job->memory);
    cpu_program program = cpu_program_build(&fused, job->target, &job->memory, &job->memory);
    text out = {.memory = &job->memory};
    switch (job->stage) {
    case FPJIT_STAGE_GRAPH:
        graph_print(job->graph, &out);
        plan_print(&fused, &out);
        return export_text(job, &out, error);
    case FPJIT_STAGE_LANES:
        cpu_program_print_lanes(&program, &out);
        return export_text(job, &out, error);
    case FPJIT_STAGE_SOURCE:
        out = cpu_emit(&program, &job->memory).code;
        return export_text(job, &out, error);
    case FPJIT_STAGE_ASM:
    case FPJIT_STAGE_OBJECT:
        out = cpu_emit(&program, &job->memory).code;
        return export_compiled(job, &out, error);
    }
    return FAIL(error, FPJIT_ERROR_ARGUMENT, "%d is not an fpjit_stage", (int)job->stage);
}

fpjit_status fpjit_emit(fpjit_context *context, const fpjit_graph *graph,
                        const fpjit_emit_options *options, char **output, size_t *length,
                        fpjit_error *error)
{
    REQUIRE(output, error);
    *output = NULL;
    REQUIRE(context, error);
    fpjit_emit_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_emit_options", error));
    inspection job = {
        .graph = graph, .target = context->target, .stage = o.stage, .output = output};
    TRY(kernel_request_read(graph, o.prepare, &job.request, error));
    if (o.target && strcmp(o.target, "cpu") != 0)
        TRY(cpu_target_find(o.target, &job.target, error));

    library_float_mode host = library_float_mode_enter();
    fpjit_status status = arena_guard(inspect, &job, error);
    library_float_mode_leave(&host);
    arena_free(&job.memory);
    if (length)
        *length = job.length;
    return status;
}
