/* CUDA as a back end: from a plan to a module on a GPU. */
#include "codegen/cuda/emit.h"
#include "runtime/context.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/probe.h"

static fpjit_status open_compiler(compilation *job, fpjit_error *error)
{
    TRY(nvrtc_open(job->gpu ? job->gpu->driver->version : 0, &job->nvrtc, error));
    cuda_target_limit(&job->cuda, nvrtc_number(job->nvrtc));
    job->compiler = job->nvrtc->version;
    job->compiler_options = nvrtc_options;
    return FPJIT_OK;
}

static fpjit_status open_device(compilation *job, fpjit_error *error)
{
    TRY(gpu_open(job->kernel->device.index, &job->gpu, error));
    job->cuda = job->gpu->target;
    job->target_name = job->cuda.name;
    job->device_model = job->gpu->name;
    /* The compiler limits the schedules. If there is none, whatever needs it will say so. */
    open_compiler(job, NULL);
    verdicts_recall(job);
    return FPJIT_OK;
}

static unit_limit limits(const compilation *job)
{
    return (unit_limit){cuda_allows_unit, &job->cuda};
}

static void generate(compilation *job)
{
    fpjit_kernel *kernel = job->kernel;
    kernel->cuda.program = cuda_program_build(&kernel->plan, &job->request, &job->cuda,
                                              &kernel->memory, &job->scratch);
    job->source = cuda_emit(&kernel->cuda.program, &job->scratch);
}

static void print_lanes(const fpjit_kernel *kernel, text *out)
{
    cuda_program_print_lanes(&kernel->cuda.program, out);
}

static fpjit_status compile(const compilation *job, bool as_text, object_code *code,
                            fpjit_error *error)
{
    const cuda_program *program = &job->kernel->cuda.program;
    for (int i = 0; i < program->step_count; i++)
        if (program->steps[i].plane_count > MOST_STEP_PLANES)
            return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                        "one pass of this graph uses %d planes of codes and scales, but a GPU "
                        "kernel takes %d at most",
                        program->steps[i].plane_count, MOST_STEP_PLANES);
    cubin_facts facts;
    TRY(nvrtc_compile(job->nvrtc, job->source.data, &job->cuda, as_text, code, &facts, error));
    context_log(job->context, "code for %s: %ld registers, %ld bytes spilled%s%s", job->cuda.name,
                facts.registers, facts.spilled_bytes, facts.slowdown[0] ? ", " : "",
                facts.slowdown);
    return FPJIT_OK;
}

static fpjit_status load_code(const compilation *job, object_code code, fpjit_error *error)
{
    TRY(verdicts_require(job, error));
    return module_load(job->gpu, &job->kernel->cuda.program, code.data, &job->kernel->cuda.module,
                       error);
}

static void unload(fpjit_kernel *kernel)
{
    if (kernel->cuda.module)
        module_retire(kernel->cuda.module);
}

const back_end cuda_back_end = {open_device, open_compiler,  limits,    &cuda_schedules,
                                generate,    print_lanes,    compile,   load_code,
                                unload,      launch_measure, launch_run};
