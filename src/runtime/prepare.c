/* From a graph to a loaded kernel, through the memory cache, the disk cache and the compiler. */
#include "base/float_mode.h"
#include "codegen/cpu/emit.h"
#include "runtime/context.h"
#include "runtime/kernel.h"
#include "runtime/process.h"
#include "runtime/tensor.h"

#include <stdlib.h>
#include <string.h>

typedef struct preparation {
    fpjit_context *context;
    const fpjit_graph *graph;
    const kernel_request *request;
    fpjit_kernel *kernel;
    arena scratch;
    cpu_source source;
} preparation;

static fpjit_status read_examples(const fpjit_graph *graph, fpjit_port port,
                                  const fpjit_tensor *examples, size_t count,
                                  kernel_request *request, fpjit_error *error)
{
    if (!examples && count == 0)
        return FPJIT_OK;
    TRY(tensors_check_count(graph, port, examples, count, error));
    size_t first = port == FPJIT_PORT_OUTPUT ? graph->port_counts[FPJIT_PORT_INPUT] : 0;
    for (size_t i = 0; i < count; i++) {
        fpjit_tensor example;
        TRY(tensors_read(examples, i, &example, error));
        const node *n = &graph->nodes[graph_port(graph, port, i)];
        request->layouts[first + i] = tensor_layout(&example, &n->type.element);
        bool across = request->layouts[first + i].flipped != example.transposed;
        if ((across ? example.rows : example.columns) > LONGEST_FUSED_BLOCK)
            request->has_long_rows = true;
    }
    return FPJIT_OK;
}

fpjit_status kernel_request_read(const fpjit_graph *graph, const fpjit_prepare_options *options,
                                 kernel_request *request, fpjit_error *error)
{
    TRY(fpjit_graph_check(graph, error));
    fpjit_prepare_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_prepare_options", error));
    TRY(device_check(o.device, error));
    *request = (kernel_request){0};
    TRY(read_examples(graph, FPJIT_PORT_INPUT, o.inputs, o.input_count, request, error));
    return read_examples(graph, FPJIT_PORT_OUTPUT, o.outputs, o.output_count, request, error);
}

static fpjit_status generate_source(void *argument, fpjit_error *error)
{
    (void)error;
    preparation *job = argument;
    fpjit_kernel *kernel = job->kernel;
    kernel->graph = *job->graph;
    kernel->graph.nodes = memcpy(ARENA_NEW(&kernel->memory, node, job->graph->count),
                                 job->graph->nodes, job->graph->count * sizeof(node));
    for (fpjit_value v = 1; v < kernel->graph.count; v++)
        kernel->needs_seed = kernel->needs_seed || node_is_stochastic(&kernel->graph.nodes[v]);

    plan_request wanted = {job->request->layouts, job->request->has_long_rows};
    kernel->plan = plan_fuse(&kernel->graph, wanted, &kernel->memory);
    kernel->program =
        cpu_program_build(&kernel->plan, job->context->target, &kernel->memory, &job->scratch);
    job->source = cpu_emit(&kernel->program, &job->scratch);
    return FPJIT_OK;
}

static bool load_object(const preparation *job, llvm_output object, llvm_message *message)
{
    fpjit_kernel *kernel = job->kernel;
    kernel->functions = kernel->llvm->load(object.data, object.length, job->source.symbol, message);
    kernel->code_bytes = object.length;
    return kernel->functions != NULL;
}

static bool load_from_disk(const preparation *job, digest key)
{
    fpjit_context *context = job->context;
    if (!context->disk.directory)
        return false;
    llvm_output object = {0};
    llvm_message message;
    fpjit_error reason = {0};
    bool loaded = disk_cache_read(&context->disk, key, &object.data, &object.length, &reason) &&
                  load_object(job, object, &message);
    free(object.data);
    if (reason.status != FPJIT_OK)
        context_log(context, "%s", reason.message);
    return loaded;
}

/* The cache only saves time: no failure of it may fail a compilation. */
static fpjit_status compile_and_publish(const preparation *job, digest key, fpjit_error *error)
{
    fpjit_context *context = job->context;
    llvm_job work = {job->source.code.data, job->source.code.length, context->target->triple,
                     context->target->llvm_cpu, false};
    llvm_output object = {0};
    llvm_message message;
    bool loaded =
        job->kernel->llvm->compile(&work, &object, &message) && load_object(job, object, &message);
    fpjit_error reason;
    if (loaded && context->disk.directory &&
        !disk_cache_publish(&context->disk, key, object.data, object.length, &reason))
        context_log(context, "%s", reason.message);
    free(object.data);
    return loaded ? FPJIT_OK : FAIL(error, FPJIT_ERROR_COMPILER, "LLVM failed: %s", message.text);
}

static fpjit_status obtain_code(preparation *job, fpjit_error *error)
{
    fpjit_context *context = job->context;
    double start = monotonic_seconds();
    TRY(process_llvm(&job->kernel->llvm, error));
    TRY(arena_guard(generate_source, job, error));

    /* The source names its target and CPU. */
    digest key = digest_extend((digest){0}, job->source.code.data, job->source.code.length);
    key = digest_extend_string(key, job->kernel->llvm->version);
    key = digest_extend_string(key, job->kernel->llvm->options);
    bool from_disk = load_from_disk(job, key);
    if (!from_disk)
        TRY(compile_and_publish(job, key, error));

    double seconds = monotonic_seconds() - start;
    process_lock();
    context->counts.disk_hits += from_disk;
    context->counts.compiles += !from_disk;
    context->counts.compile_seconds += seconds;
    process_unlock();
    context_log(context, "%s %s for %s in %.1f ms", from_disk ? "disk cache hit" : "compiled",
                digest_spell(key).digits, context->target->name, 1e3 * seconds);
    return FPJIT_OK;
}

static fpjit_status kernel_build(fpjit_context *context, const fpjit_graph *graph,
                                 const kernel_request *request, fpjit_kernel **kernel,
                                 fpjit_error *error)
{
    TRY(pool_start(context->threads, error));
    preparation job = {.context = context, .graph = graph, .request = request};
    job.kernel = calloc(1, sizeof *job.kernel);
    if (!job.kernel)
        return FAIL_MEMORY(error);
    job.kernel->references = 1;
    job.kernel->threads = pool_retain(context->threads);

    library_float_mode host = library_float_mode_enter();
    fpjit_status status = obtain_code(&job, error);
    library_float_mode_leave(&host);
    arena_free(&job.scratch);
    if (status == FPJIT_OK)
        *kernel = job.kernel;
    else
        fpjit_kernel_free(job.kernel);
    return status;
}

fpjit_status fpjit_prepare(fpjit_context *context, const fpjit_graph *graph,
                           const fpjit_prepare_options *options, fpjit_kernel **kernel,
                           fpjit_error *error)
{
    REQUIRE(kernel, error);
    *kernel = NULL;
    REQUIRE(context, error);
    kernel_request request;
    TRY(kernel_request_read(graph, options, &request, error));

    digest key = digest_extend((digest){0}, graph->nodes + 1, (graph->count - 1) * sizeof(node));
    key = digest_extend(key, &request, sizeof request);
    *kernel = context_recall(context, key);
    if (*kernel) {
        context_log(context, "memory cache hit");
        return FPJIT_OK;
    }
    TRY(kernel_build(context, graph, &request, kernel, error));
    context_remember(context, key, *kernel);
    return FPJIT_OK;
}

void fpjit_kernel_free(fpjit_kernel *kernel)
{
    if (!kernel || --kernel->references > 0)
        return;
    if (kernel->functions)
        kernel->llvm->unload(kernel->functions);
    pool_release(kernel->threads);
    arena_free(&kernel->memory);
    free(kernel);
}

fpjit_status fpjit_kernel_describe(const fpjit_kernel *kernel, fpjit_kernel_info *info,
                                   fpjit_error *error)
{
    REQUIRE(kernel, error);
    fpjit_kernel_info ours = {.passes = plan_count_passes(&kernel->plan),
                              .code_bytes = kernel->code_bytes,
                              .needs_seed = kernel->needs_seed};
    return sized_write(info, &ours, sizeof ours, "fpjit_kernel_info", error);
}
