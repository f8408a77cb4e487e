/* The CPU as a back end: its targets, LLVM and the loader. */
#include "codegen/cpu/emit.h"
#include "codegen/cpu/gemm.h"
#include "os/process.h"
#include "runtime/bundle.h"
#include "runtime/context.h"
#include "runtime/cpu/memory.h"
#include "runtime/cpu/prepacked.h"
#include "runtime/cpu/steps.h"

/* If the bundle has none that runs here, it may still serve a GPU. */
static const cpu_target *best_target(const bundle *kernels)
{
    bool runs_here = false;
    const cpu_target *found = cpu_target_best();
    for (size_t i = 0; kernels && fpjit_cpu_name(i, &runs_here); i++)
        if (runs_here && bundle_find_target(kernels, fpjit_cpu_name(i, NULL)) &&
            cpu_target_find(fpjit_cpu_name(i, NULL), &found, NULL) == FPJIT_OK)
            break;
    return found;
}

static fpjit_status choose_target(const char *asked, const bundle *kernels,
                                  const cpu_target **target, fpjit_error *error)
{
    const char *name = asked ? asked : process_setting("FPJIT_CPU");
    if (!name) {
        *target = best_target(kernels);
        return FPJIT_OK;
    }
    fpjit_status status = cpu_target_find(name, target, error);
    if (status == FPJIT_OK && !cpu_target_runs_here(*target))
        status = FAIL(error, FPJIT_ERROR_UNSUPPORTED, "this CPU cannot run %s; its best is %s",
                      name, cpu_target_best()->name);
    if (status != FPJIT_OK && !asked)
        error_prefix(error, "FPJIT_CPU");
    return status;
}

static fpjit_status join_context(fpjit_context *context, const fpjit_context_options *options,
                                 fpjit_error *error)
{
    TRY(choose_target(options->cpu, context->bundle, &context->target, error));
    context->target_name = context->target->name;
    return FPJIT_OK;
}

static void take_target(compilation *job, const cpu_target *target)
{
    cpu_state(job->kernel)->target = target;
    job->target_name = target->name;
    job->architecture = target->triple;
    job->device_model = host_cpu_get()->model;
}

static fpjit_status open_target(compilation *job, const char *name, fpjit_error *error)
{
    const cpu_target *target = NULL;
    TRY(cpu_target_find(name, &target, error));
    take_target(job, target);
    return FPJIT_OK;
}

static fpjit_status open_device(compilation *job, fpjit_error *error)
{
    (void)error;
    take_target(job, job->context->target);
    job->kernel->threads = pool_retain(job->context->threads);
    return FPJIT_OK;
}

/* LLVM itself stays shut until something is missing from the caches. */
static fpjit_status open_compiler(compilation *job, fpjit_error *error)
{
    (void)error;
    job->compiler = process_llvm_version;
    job->compiler_options = LLVM_PASSES;
    return FPJIT_OK;
}

static unit_limit limits(const compilation *job)
{
    enum { LONGEST_PACKED_BLOCK = 256 };
    return (unit_limit){cpu_allows_unit, cpu_state(job->kernel)->target, LONGEST_PACKED_BLOCK};
}

static void add_to_contract(void *argument, const cpu_step *step, vector_loop *at)
{
    digest *key = argument;
    *key = DIGEST_EXTEND_BY(frame_digest(*key, &step->loop_nest->frame), at->function, at->vectors,
                            at->flipped, at->block.rows, at->block.columns);
    for (const slot *s = at->slots; s < at->slots + at->slot_count; s++)
        *key = DIGEST_EXTEND_BY(*key, s->access, s->bits, s->combines, s->buffer, s->plane,
                                s->terms, s->writes, s->block.rows, s->block.columns);
}

static void generate(compilation *job)
{
    cpu_kernel *own = cpu_state(job->kernel);
    fpjit_kernel *kernel = job->kernel;
    own->program = cpu_program_build(&kernel->passes, job->schedules, own->target, &kernel->memory,
                                     &job->scratch);
    cpu_source source = cpu_emit(&own->program, &job->scratch);
    job->source = source.code;
    own->symbol = source.symbol;
    cpu_program_visit(&own->program, add_to_contract, &job->contract);
    for (int i = 0; i < own->program.step_count; i++)
        kernel->trips -=
            own->program.steps[i].gemm && own->program.steps[i].gemm->shares_a_with_next;
}

static void write_data(compilation *job, const char *name, object_code data)
{
    job->source =
        cpu_emit_data(cpu_state(job->kernel)->target, name, data.data, data.length, &job->scratch);
}

static void print_lanes(const fpjit_kernel *kernel, text *out)
{
    cpu_program_print_lanes(&cpu_state(kernel)->program, out);
}

static fpjit_status compile(const compilation *job, bool as_text, object_code *code,
                            fpjit_error *error)
{
    cpu_kernel *own = cpu_state(job->kernel);
    const llvm_module *llvm = NULL;
    TRY(process_llvm(&llvm, error));
    llvm_job work = {job->source.data, job->source.length, own->target->triple,
                     own->target->llvm_cpu, as_text};
    llvm_output made = {0};
    llvm_message message;
    bool compiled = llvm->compile(&work, &made, &message);
    *code = (object_code){made.data, made.length};
    return compiled ? FPJIT_OK : FAIL(error, FPJIT_ERROR_COMPILER, "LLVM failed: %s", message.text);
}

static fpjit_status load_code(const compilation *job, object_code code, fpjit_error *error)
{
    cpu_kernel *own = cpu_state(job->kernel);
    fpjit_kernel *kernel = job->kernel;
    TRY(pool_start(kernel->threads, error));
    return object_load(code.data, code.length, job->context->bundle ? NULL : own->symbol,
                       (size_t)own->program.function_count, &own->object, error);
}

static void unload(fpjit_kernel *kernel)
{
    object_unload(&cpu_state(kernel)->object);
    pool_release(kernel->threads);
}

static bool is_prepacked(const compilation *job, const spec *type)
{
    (void)job;
    bool is = false;
    for (part which = PART_CODES; (int)which < spec_count_parts(type); which++)
        is = is || prepacked_order(type, which, false);
    return is;
}

static const prepack_calls strips = {.view = prepacked_view,
                                     .lines_a_row = FPJIT_PREPACKED_LINES,
                                     .applies = is_prepacked,
                                     .rearrange = prepacked_make};

const back_end cpu_back_end = {
    .memory = &host_memory,
    .prepacking = &strips,
    .schedules = &cpu_schedules,
    .state_bytes = sizeof(cpu_kernel),
    .join_context = join_context,
    .open_device = open_device,
    .open_target = open_target,
    .open_compiler = open_compiler,
    .limits = limits,
    .generate = generate,
    .print_lanes = print_lanes,
    .compile = compile,
    .write_data = write_data,
    .load = load_code,
    .unload = unload,
    .measure = steps_measure,
    .run = steps_run,
    .call = steps_call,
};
