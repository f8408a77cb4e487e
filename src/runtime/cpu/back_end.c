/* The CPU as a back end: LLVM, and runs on the pool.
 *
 * The workspace holds the views of all planes, then the stored values, then each thread's scratch.
 */
#include "base/numbers.h"
#include "codegen/cpu/emit.h"
#include "runtime/context.h"
#include "runtime/cpu/sweep.h"
#include "runtime/process.h"
#include "runtime/run.h"

static fpjit_status open_device(compilation *job, fpjit_error *error)
{
    job->cpu = job->context->target;
    job->target_name = job->cpu->name;
    job->device_model = host_model();
    job->kernel->cpu.threads = pool_retain(job->context->threads);
    return pool_start(job->context->threads, error);
}

static fpjit_status open_compiler(compilation *job, fpjit_error *error)
{
    TRY(process_llvm(&job->kernel->cpu.llvm, error));
    job->compiler = job->kernel->cpu.llvm->version;
    job->compiler_options = job->kernel->cpu.llvm->options;
    return FPJIT_OK;
}

static unit_limit limits(const compilation *job)
{
    enum { LONGEST_PACKED_BLOCK = 256 };
    return (unit_limit){cpu_allows_unit, job->cpu, LONGEST_PACKED_BLOCK};
}

static void generate(compilation *job)
{
    fpjit_kernel *kernel = job->kernel;
    kernel->cpu.program =
        cpu_program_build(&kernel->plan, job->cpu, &kernel->memory, &job->scratch);
    cpu_source source = cpu_emit(&kernel->cpu.program, &job->scratch);
    job->source = source.code;
    job->symbol = source.symbol;
}

static void print_lanes(const fpjit_kernel *kernel, text *out)
{
    cpu_program_print_lanes(&kernel->cpu.program, out);
}

static fpjit_status compile(const compilation *job, bool as_text, object_code *code,
                            fpjit_error *error)
{
    llvm_job work = {job->source.data, job->source.length, job->cpu->triple, job->cpu->llvm_cpu,
                     as_text};
    llvm_output made = {0};
    llvm_message message;
    bool compiled = job->kernel->cpu.llvm->compile(&work, &made, &message);
    *code = (object_code){made.data, made.length};
    return compiled ? FPJIT_OK : FAIL(error, FPJIT_ERROR_COMPILER, "LLVM failed: %s", message.text);
}

static fpjit_status load_code(const compilation *job, object_code code, fpjit_error *error)
{
    fpjit_kernel *kernel = job->kernel;
    llvm_message message;
    kernel->cpu.functions = kernel->cpu.llvm->load(code.data, code.length, job->symbol, &message);
    return kernel->cpu.functions
               ? FPJIT_OK
               : FAIL(error, FPJIT_ERROR_COMPILER, "LLVM failed: %s", message.text);
}

static void unload(fpjit_kernel *kernel)
{
    if (kernel->cpu.functions)
        kernel->cpu.llvm->unload(kernel->cpu.functions);
    pool_release(kernel->cpu.threads);
}

/* With `planes` NULL, it only measures. */
static int64_t place_stored_values(const plan *p, const extent *shapes, view *planes)
{
    int64_t used = round_up(plane_of_codes(p->storage_count) * (int64_t)sizeof(view), CACHE_LINE);
    for (int i = p->input_count + p->output_count; i < p->storage_count; i++) {
        const storage *s = &p->storages[i];
        view unused[PARTS], *placed = planes ? planes + plane_of_codes(i) : unused;
        int64_t start = used;
        used = storage_place(s, shapes[s->value], 1, (uintptr_t)planes, used, placed);
        if (planes && s->holds_keys)
            memset((char *)planes + start, 0, (size_t)(used - start));
    }
    return used;
}

static step_needs largest_needs(const fpjit_kernel *kernel, const extent *shapes)
{
    step_needs largest = {0, 1};
    for (int i = 0; i < kernel->cpu.program.step_count; i++) {
        const cpu_step *step = &kernel->cpu.program.steps[i];
        step_needs needs = step->gemm ? gemm_needs(kernel, step, shapes)
                                      : sweep_needs(kernel, step->sweep, shapes);
        largest = (step_needs){max64(largest.bytes, needs.bytes),
                               (int)max64(largest.threads, needs.threads)};
    }
    return largest;
}

static workspace_needs measure(const fpjit_kernel *kernel, const extent *shapes)
{
    int64_t stored = place_stored_values(&kernel->plan, shapes, NULL);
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
    for (int i = 0; i < kernel->plan.input_count + kernel->plan.output_count; i++) {
        for (part which = PART_CODES; (int)which < PARTS; which++)
            if (spec_has_part(&kernel->plan.storages[i].type, which))
                planes[plane_of_part(i, which)] = bound->ports[i].planes[which].view;
    }
    char *scratch = start + place_stored_values(&kernel->plan, bound->shapes, planes);

    execution shared = {kernel,       bound->shapes, planes,
                        bound->words, scratch,       bound->needs.thread_bytes};
    for (int i = 0; i < kernel->cpu.program.step_count; i++) {
        const cpu_step *step = &kernel->cpu.program.steps[i];
        if (step->gemm)
            gemm_run(&shared, step);
        else
            sweep_run(&shared, step->sweep);
    }
    return FPJIT_OK;
}

const back_end cpu_back_end = {open_device, open_compiler, limits,  &cpu_schedules,
                               generate,    print_lanes,   compile, load_code,
                               unload,      measure,       run};
