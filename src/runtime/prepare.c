/* From a graph to a loaded kernel, through the memory cache and then a bundle, or else the disk
 * cache and the compiler. */
#include "base/float_mode.h"
#include "os/process.h"
#include "runtime/back_end.h"
#include "runtime/bundle.h"
#include "runtime/context.h"
#include "runtime/device.h"
#include "runtime/export.h"

#include <stdlib.h>

/* Code that is exported is for some other machine. */
static fpjit_status load_code(const compilation *job, object_code code, fpjit_error *error)
{
    job->kernel->code_bytes = code.length;
    return job->is_exported ? FPJIT_OK : job->kernel->back_end->load(job, code, error);
}

static bool load_from_disk(const compilation *job, digest key, object_code *code)
{
    fpjit_context *context = job->context;
    if (!context->disk.directory)
        return false;
    fpjit_error reason = {0};
    if (disk_cache_read(&context->disk, key, &code->data, &code->length, &reason) &&
        load_code(job, *code, &reason) == FPJIT_OK)
        return true;
    free(code->data);
    *code = (object_code){0};
    if (reason.status != FPJIT_OK)
        context_log(context, "%s", reason.message);
    return false;
}

/* The cache only saves time: no failure of it may fail a compilation. */
static fpjit_status compile_and_publish(const compilation *job, digest key, object_code *code,
                                        fpjit_error *error)
{
    fpjit_context *context = job->context;
    TRY(job->kernel->back_end->compile(job, false, code, error));
    TRY(load_code(job, *code, error));
    fpjit_error reason;
    if (context->disk.directory &&
        !disk_cache_publish(&context->disk, key, code->data, code->length, &reason))
        context_log(context, "%s", reason.message);
    return FPJIT_OK;
}

static void count_found(const compilation *job, uint64_t *count, const char *how, digest key,
                        double start)
{
    double seconds = monotonic_seconds() - start;
    process_lock();
    ++*count;
    job->context->counts.compile_seconds += seconds;
    process_unlock();
    context_log(job->context, "%s %s for %s in %.1f ms", how, digest_spell(key).digits,
                job->target_name, 1e3 * seconds);
}

fpjit_status compilation_make_code(compilation *job, object_code *code, fpjit_error *error)
{
    fpjit_context_info *counts = &job->context->counts;
    double start = monotonic_seconds();
    TRY(job->kernel->back_end->open_compiler(job, error));
    TRY(compilation_write_source(job, error));

    /* The source names its target. */
    digest key = digest_extend((digest){0}, job->source.data, job->source.length);
    key = digest_extend_string(key, job->compiler);
    key = digest_extend_string(key, job->compiler_options);
    if (load_from_disk(job, key, code)) {
        count_found(job, &counts->disk_hits, "disk cache hit", key, start);
        return FPJIT_OK;
    }
    TRY(compile_and_publish(job, key, code, error));
    count_found(job, &counts->compiles, "compiled", key, start);
    return FPJIT_OK;
}

static fpjit_status load_from_bundle(compilation *job, object_code *code, fpjit_error *error)
{
    double start = monotonic_seconds();
    TRY(bundle_find_code(job->context->bundle, job, code, error));
    TRY(load_code(job, *code, error));
    count_found(job, &job->context->counts.bundle_hits, "bundle hit", job->contract, start);
    return FPJIT_OK;
}

fpjit_status compilation_begin(compilation *job, const back_end *chosen, fpjit_error *error)
{
    job->kernel = calloc(1, sizeof *job->kernel + chosen->state_bytes);
    if (!job->kernel)
        return FAIL_MEMORY(error);
    job->kernel->references = 1;
    job->kernel->back_end = chosen;
    return FPJIT_OK;
}

fpjit_status compilation_open(compilation *job, fpjit_device device, fpjit_error *error)
{
    TRY(compilation_begin(job, back_end_of(device), error));
    job->kernel->device = device;
    return job->kernel->back_end->open_device(job, error);
}

fpjit_status kernel_compile(compilation job, fpjit_device device, fpjit_kernel **kernel,
                            fpjit_error *error)
{
    job.scratch = (arena){0};
    library_float_mode host = library_float_mode_enter();
    fpjit_status status = compilation_open(&job, device, error);
    object_code code = {0};
    if (status == FPJIT_OK)
        status =
            (job.context->bundle ? load_from_bundle : compilation_make_code)(&job, &code, error);
    free(code.data);
    library_float_mode_leave(&host);
    arena_free(&job.scratch);
    if (status != FPJIT_OK) {
        fpjit_kernel_free(job.kernel);
        return status;
    }
    *kernel = job.kernel;
    return FPJIT_OK;
}

fpjit_status kernel_build(compilation job, fpjit_device device, fpjit_kernel **kernel,
                          fpjit_error *error)
{
    fpjit_kernel *made = NULL;
    TRY(kernel_compile(job, device, &made, error));
    library_float_mode host = library_float_mode_enter();
    fpjit_status status =
        made->back_end->vet ? made->back_end->vet(job.context, made, error) : FPJIT_OK;
    library_float_mode_leave(&host);
    if (status == FPJIT_OK)
        *kernel = made;
    else
        fpjit_kernel_free(made);
    return status;
}

fpjit_status kernel_obtain(const compilation *job, fpjit_device device, digest key,
                           fpjit_kernel **kernel, fpjit_error *error)
{
    *kernel = context_recall(job->context, key);
    if (*kernel) {
        context_log(job->context, "memory cache hit");
        return FPJIT_OK;
    }
    TRY(export_prepared(job, back_end_of(device), error));
    TRY(kernel_build(*job, device, kernel, error));
    context_remember(job->context, key, *kernel);
    return FPJIT_OK;
}

/* A product's schedule follows from its sizes' buckets, the pinned text and what has been tuned.
 * It is not inlined, so that its large frame is gone while LLVM runs. */
__attribute__((noinline)) static digest extend_by_products(digest key, const compilation *job)
{
    const fpjit_graph *graph = job->graph;
    extent shapes[MOST_NODES];
    bool has_shapes = false;
    for (const node *n = graph->nodes; n < graph->nodes + graph->count; n++) {
        if (n->op != OP_GEMM)
            continue;
        if (!has_shapes)
            hints_apply(&job->hints, graph, shapes);
        has_shapes = true;
        extent a = shapes[n->operands[GEMM_A]];
        int64_t facts[] = {size_bucket(a.rows), size_bucket(a.columns),
                           size_bucket(shapes[n->operands[GEMM_B]].columns),
                           job->context->tuning_changes};
        key = digest_extend(key, facts, sizeof facts);
    }
    return job->hints.schedule ? digest_extend_string(key, job->hints.schedule) : key;
}

fpjit_status fpjit_prepare(fpjit_context *context, const fpjit_graph *graph,
                           const fpjit_prepare_options *options, fpjit_kernel **kernel,
                           fpjit_error *error)
{
    REQUIRE(kernel, error);
    *kernel = NULL;
    REQUIRE(context, error);
    fpjit_prepare_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_prepare_options", error));
    TRY(device_check(o.device, error));
    compilation job = {.context = context, .graph = graph};
    TRY(request_read(&job, &o, back_end_of(o.device), error));
    if (!o.allows_any_prepacked)
        TRY(request_check_prepacked(&job, &o, error));

    digest key = {(uint64_t)o.device.kind, (uint64_t)o.device.index};
    key = digest_extend(key, graph->nodes + 1, (graph->count - 1) * sizeof(node));
    key = digest_extend(key, &job.request, sizeof job.request);
    if (back_end_of(o.device)->takes_access_hints)
        key = digest_extend(key, &job.accesses, sizeof job.accesses);
    return kernel_obtain(&job, o.device, extend_by_products(key, &job), kernel, error);
}

void fpjit_kernel_free(fpjit_kernel *kernel)
{
    if (!kernel || --kernel->references > 0)
        return;
    kernel->back_end->unload(kernel);
    fpjit_graph_free(kernel->graph);
    fpjit_graph_free(kernel->expanded);
    arena_free(&kernel->memory);
    free(kernel);
}

fpjit_status fpjit_kernel_describe(const fpjit_kernel *kernel, fpjit_kernel_info *info,
                                   fpjit_error *error)
{
    REQUIRE(kernel, error);
    fpjit_kernel_info ours = {.passes = kernel->trips,
                              .code_bytes = kernel->code_bytes,
                              .needs_seed = kernel->needs_seed,
                              .device = kernel->device};
    return sized_write(info, &ours, sizeof ours, "fpjit_kernel_info", error);
}

const char *fpjit_kernel_schedule(const fpjit_kernel *kernel, size_t product)
{
    return kernel && product < kernel->product_count ? kernel->products[product].schedule.text
                                                     : NULL;
}

const char *fpjit_kernel_arithmetic(const fpjit_kernel *kernel, size_t product)
{
    return kernel && product < kernel->product_count ? kernel->products[product].arithmetic.text
                                                     : NULL;
}
