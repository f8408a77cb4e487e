/* CUDA as a back end: from passes to a module on a GPU. */
#include "base/numbers.h"
#include "codegen/cuda/emit.h"
#include "codegen/cuda/slabs.h"
#include "runtime/bundle.h"
#include "runtime/context.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/probe.h"
#include "runtime/tensor.h"

static fpjit_status open_compiler(compilation *job, fpjit_error *error)
{
    cuda_kernel *own = cuda_state(job->kernel);
    TRY(nvrtc_open(own->gpu ? own->gpu->driver->version : 0, &own->nvrtc, error));
    job->compiler_number = nvrtc_number(own->nvrtc);
    cuda_target_limit(&own->target, job->compiler_number);
    job->compiler = own->nvrtc->version;
    job->compiler_options = nvrtc_options;
    return FPJIT_OK;
}

/* A cubin also runs on later GPUs of its generation, unless it has its architecture's own
 * instructions, or takes more shared memory than they have. */
static bool runs_on(const cuda_target *target, const cuda_target *device)
{
    return target->capability == device->capability ||
           (!strchr(target->name, 'a') && target->capability < device->capability &&
            target->capability / 10 == device->capability / 10 &&
            target->shared_bytes <= device->shared_bytes);
}

static fpjit_status take_bundled_target(const bundle *kernels, cuda_kernel *own, fpjit_error *error)
{
    const bundle_target *best = NULL;
    for (const bundle_target *t = kernels->targets;
         t < kernels->targets + kernels->header.target_count; t++) {
        cuda_target target;
        if (!cuda_target_is_meant(t->name) ||
            cuda_target_parse(t->name, &target, NULL) != FPJIT_OK ||
            !runs_on(&target, &own->gpu->target) || (best && strcmp(t->name, best->name) < 0))
            continue;
        best = t;
        own->target = target;
    }
    if (!best)
        return bundle_refuse_target(kernels, own->gpu->target.name, error);
    cuda_target_limit(&own->target, best->compiler_number);
    if (best->compiler_number / 100 > own->gpu->driver->version / 1000)
        return FAIL(error, FPJIT_ERROR_DEVICE,
                    "the bundle's cubins need a driver for CUDA %d, but this one runs CUDA %d",
                    best->compiler_number / 100, own->gpu->driver->version / 1000);
    return FPJIT_OK;
}

static fpjit_status open_device(compilation *job, fpjit_error *error)
{
    cuda_kernel *own = cuda_state(job->kernel);
    TRY(gpu_open(job->kernel->device.index, &own->gpu, error));
    own->target = own->gpu->target;
    /* A probe is small, yet its thread blocks must take several tiles each. */
    own->multiprocessors = job->is_vetting ? 1 : own->gpu->multiprocessors;
    job->target_name = own->target.name;
    job->device_model = own->gpu->name;
    /* The compiler limits the schedules. If there is none, whatever needs it will say so. */
    if (job->context->bundle)
        TRY(take_bundled_target(job->context->bundle, own, error));
    else
        open_compiler(job, NULL);
    verdicts_recall(job);
    return FPJIT_OK;
}

static fpjit_status open_target(compilation *job, const char *name, fpjit_error *error)
{
    job->target_name = name;
    return cuda_target_parse(name, &cuda_state(job->kernel)->target, error);
}

static fpjit_status join_context(fpjit_context *context, const fpjit_context_options *options,
                                 fpjit_error *error)
{
    (void)context;
    return gpu_open(options->device.index, &(gpu *){NULL}, error);
}

static unit_limit limits(const compilation *job)
{
    return (unit_limit){cuda_allows_unit, &cuda_state(job->kernel)->target};
}

static void generate(compilation *job)
{
    cuda_kernel *own = cuda_state(job->kernel);
    fpjit_kernel *kernel = job->kernel;
    own->program = cuda_program_build(&kernel->passes, job->schedules, &job->accesses, &own->target,
                                      &kernel->memory, &job->scratch);
    own->program.is_batched = kernel->takes_batches;
    job->source = cuda_emit(&own->program, &job->scratch);
    for (int i = 0; i < own->program.step_count; i++) {
        const cuda_step *step = &own->program.steps[i];
        job->contract = DIGEST_EXTEND_BY(
            frame_digest(job->contract, &step->frame), step->shared_bytes, step->schedule.threads,
            step->schedule.region.rows, step->schedule.region.columns, step->joined_columns);
        for (int k = 0; k < step->plane_count; k++)
            job->contract = DIGEST_EXTEND_BY(job->contract, step->planes[k].plane);
    }
}

static void print_lanes(const fpjit_kernel *kernel, text *out)
{
    cuda_program_print_lanes(&cuda_state(kernel)->program, out);
}

static fpjit_status compile(const compilation *job, bool as_text, object_code *code,
                            fpjit_error *error)
{
    cuda_kernel *own = cuda_state(job->kernel);
    const cuda_program *program = &own->program;
    for (int i = 0; i < program->step_count; i++)
        if (program->steps[i].plane_count > MOST_STEP_PLANES)
            return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                        "one pass of this graph uses %d planes of codes and scales, but a GPU "
                        "kernel takes %d at most",
                        program->steps[i].plane_count, MOST_STEP_PLANES);
    cubin_facts facts;
    TRY(nvrtc_compile(own->nvrtc, job->source.data, &own->target, as_text, code, &facts, error));
    context_log(job->context, "code for %s: %ld registers, %ld bytes spilled%s%s", own->target.name,
                facts.registers, facts.spilled_bytes, facts.slowdown[0] ? ", " : "",
                facts.slowdown);
    return FPJIT_OK;
}

static fpjit_status load_code(const compilation *job, object_code code, fpjit_error *error)
{
    cuda_kernel *own = cuda_state(job->kernel);
    return module_load(own->gpu, &own->program, code.data, &own->module, error);
}

static void unload(fpjit_kernel *kernel)
{
    if (cuda_state(kernel)->module)
        module_retire(cuda_state(kernel)->module);
}

static fpjit_status call(fpjit_context *context, struct bound_run *run, fpjit_error *error)
{
    (void)context;
    return staged_run(run, error);
}

/* The view's rows are whole rows of slabs, or whole strips. */
static int64_t slab_view(const spec *type, part which, extent lines, view *rows)
{
    int bits = storage_part_bits(&(storage){.type = *type}, which);
    if (which == PART_CODES ? !spec_has_codes(type) || bits > WIDEST_HELD_CODE
                            : !slabs_have_strips(type, which))
        return -1;
    int64_t entries = which == PART_CODES ? round_up(lines.columns, SLAB_TERMS)
                                          : spec_part_shape(type, which, lines).columns;
    int64_t bytes =
        dense_view((extent){divide_up(lines.rows, SLAB_LINES), SLAB_LINES * entries}, bits, rows);
    rows->strides.columns = 0;
    return bytes;
}

static bool slabs_apply(const compilation *job, const spec *type)
{
    return slabs_suit(&cuda_state(job->kernel)->target, type);
}

static fpjit_status writes_slabs(int index, const spec *type, bool *writes, fpjit_error *error)
{
    gpu *found = NULL;
    TRY(gpu_open(index, &found, error));
    *writes = slabs_suit(&found->target, type);
    return FPJIT_OK;
}

static const prepack_calls slabs = {.view = slab_view,
                                    .lines_a_row = SLAB_LINES,
                                    .applies = slabs_apply,
                                    .is_written = writes_slabs};
static const memory_calls gpu_memory = {.allocate = gpu_allocate,
                                        .free = gpu_free,
                                        .copy = gpu_copy,
                                        .write = gpu_write,
                                        .clear = gpu_clear};

const back_end cuda_back_end = {
    .memory = &gpu_memory,
    .streams = &gpu_streams,
    .prepacking = &slabs,
    .schedules = &cuda_schedules,
    .reference_schedule = "tiled",
    .takes_access_hints = true,
    .state_bytes = sizeof(cuda_kernel),
    .join_context = join_context,
    .open_device = open_device,
    .open_target = open_target,
    .open_compiler = open_compiler,
    .limits = limits,
    .generate = generate,
    .print_lanes = print_lanes,
    .compile = compile,
    .load = load_code,
    .vet = verdicts_require,
    .export_vetting = probes_export,
    .unload = unload,
    .measure = launch_measure,
    .run = launch_run,
    .call = call,
};
