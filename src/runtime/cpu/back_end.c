/* The CPU as a back end: LLVM, and runs on the pool.
 *
 * The workspace holds the views of all planes, then the stored values, then each thread's scratch.
 */
#include "base/numbers.h"
#include "codegen/cpu/emit.h"
#include "codegen/cpu/gemm.h"
#include "os/process.h"
#include "runtime/context.h"
#include "runtime/cpu/memory.h"
#include "runtime/cpu/nest.h"
#include "runtime/cpu/prepacked.h"
#include "runtime/run.h"

static fpjit_status choose_target(const char *asked, const cpu_target **target, fpjit_error *error)
{
    const char *name = asked ? asked : process_setting("FPJIT_CPU");
    if (!name) {
        *target = cpu_target_best();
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
    TRY(choose_target(options->cpu, &context->target, error));
    context->target_name = context->target->name;
    return FPJIT_OK;
}

static void take_target(compilation *job, const cpu_target *target)
{
    cpu_state(job->kernel)->target = target;
    job->target_name = target->name;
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

static fpjit_status open_compiler(compilation *job, fpjit_error *error)
{
    cpu_kernel *own = cpu_state(job->kernel);
    TRY(process_llvm(&own->llvm, error));
    job->compiler = own->llvm->version;
    job->compiler_options = own->llvm->options;
    return FPJIT_OK;
}

static unit_limit limits(const compilation *job)
{
    enum { LONGEST_PACKED_BLOCK = 256 };
    return (unit_limit){cpu_allows_unit, cpu_state(job->kernel)->target, LONGEST_PACKED_BLOCK};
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
}

static void print_lanes(const fpjit_kernel *kernel, text *out)
{
    cpu_program_print_lanes(&cpu_state(kernel)->program, out);
}

static fpjit_status compile(const compilation *job, bool as_text, object_code *code,
                            fpjit_error *error)
{
    cpu_kernel *own = cpu_state(job->kernel);
    llvm_job work = {job->source.data, job->source.length, own->target->triple,
                     own->target->llvm_cpu, as_text};
    llvm_output made = {0};
    llvm_message message;
    bool compiled = own->llvm->compile(&work, &made, &message);
    *code = (object_code){made.data, made.length};
    return compiled ? FPJIT_OK : FAIL(error, FPJIT_ERROR_COMPILER, "LLVM failed: %s", message.text);
}

static fpjit_status load_code(const compilation *job, object_code code, fpjit_error *error)
{
    cpu_kernel *own = cpu_state(job->kernel);
    fpjit_kernel *kernel = job->kernel;
    TRY(pool_start(kernel->threads, error));
    llvm_message message;
    own->functions = own->llvm->load(code.data, code.length, own->symbol, &message);
    return own->functions ? FPJIT_OK
                          : FAIL(error, FPJIT_ERROR_COMPILER, "LLVM failed: %s", message.text);
}

static void unload(fpjit_kernel *kernel)
{
    cpu_kernel *own = cpu_state(kernel);
    if (own->functions)
        own->llvm->unload(own->functions);
    pool_release(kernel->threads);
}

/* With `planes` NULL, it only measures. */
static int64_t place_stored_values(const pass_list *p, const extent *shapes, view *planes)
{
    int64_t used = round_up(plane_of_codes(p->storage_count) * (int64_t)sizeof(view), CACHE_LINE);
    for (int i = p->input_count + p->output_count; i < p->storage_count; i++) {
        const storage *s = &p->storages[i];
        view unused[PARTS], *placed = planes ? planes + plane_of_codes(i) : unused;
        int64_t start = used;
        used = storage_place(s, shapes, 1, (uintptr_t)planes, used, placed);
        if (planes && s->holds_keys)
            memset((char *)planes + start, 0, (size_t)(used - start));
    }
    return used;
}

static step_needs largest_needs(const fpjit_kernel *kernel, const extent *shapes)
{
    step_needs largest = {0, 1};
    for (int i = 0; i < cpu_state(kernel)->program.step_count; i++) {
        const cpu_step *step = &cpu_state(kernel)->program.steps[i];
        step_needs needs = step->gemm ? gemm_needs(kernel, step, shapes)
                                      : nest_needs(kernel, step->loop_nest, shapes);
        largest = (step_needs){max64(largest.bytes, needs.bytes),
                               (int)max64(largest.threads, needs.threads)};
    }
    return largest;
}

static workspace_needs measure(const fpjit_kernel *kernel, const extent *shapes)
{
    int64_t stored = place_stored_values(&kernel->passes, shapes, NULL);
    if (stored >= LARGEST_PLANE_BYTES)
        return (workspace_needs){stored};
    step_needs needs = largest_needs(kernel, shapes);
    /* The last line lets the start be aligned. */
    return (workspace_needs){
        saturating_add(saturating_multiply(needs.threads, needs.bytes), stored + CACHE_LINE),
        needs.bytes, needs.threads};
}

static fpjit_status run(const bound_run *bound, fpjit_error *error)
{
    (void)error;
    const fpjit_kernel *kernel = bound->kernel;
    char *workspace = bound->arguments.workspace;
    char *start = workspace + (-(uintptr_t)workspace & (CACHE_LINE - 1));
    view *planes = (view *)start;
    for (int i = 0; i < kernel->passes.input_count + kernel->passes.output_count; i++) {
        for (part which = PART_CODES; (int)which < bound->ports[i].count; which++)
            if (spec_has_part(&kernel->passes.storages[i].type, which))
                planes[plane_of_part(i, which)] = bound->ports[i].planes[which].view;
    }
    char *scratch = start + place_stored_values(&kernel->passes, bound->shapes, planes);

    execution shared = {kernel,       bound->shapes, planes,
                        bound->words, scratch,       bound->needs.thread_bytes};
    for (int i = 0; i < cpu_state(kernel)->program.step_count; i++) {
        const cpu_step *step = &cpu_state(kernel)->program.steps[i];
        if (step->gemm)
            gemm_run(&shared, step);
        else
            nest_run(&shared, step->loop_nest);
    }
    return FPJIT_OK;
}

static fpjit_status call(fpjit_context *context, bound_run *bound, fpjit_error *error)
{
    if (bound->arguments.workspace)
        return run(bound, error);
    size_t bytes = (size_t)bound->needs.bytes;
    spare_workspace workspace = context_take_workspace(context, bytes);
    if (!workspace.memory)
        return FAIL(error, FPJIT_ERROR_MEMORY, "out of memory for a workspace of %zu bytes", bytes);
    bound->arguments.workspace = workspace.memory;
    fpjit_status status = run(bound, error);
    context_return_workspace(context, workspace);
    return status;
}

static const prepack_calls strips = {.view = prepacked_view, .rearrange = prepacked_make};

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
    .load = load_code,
    .unload = unload,
    .measure = measure,
    .run = run,
    .call = call,
};
