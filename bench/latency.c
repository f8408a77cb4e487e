/* How long it takes to get a kernel, and to start one. */
#include "bench.h"

#include "os/process.h"

#include <stdlib.h>
#include <unistd.h>

enum { SAMPLES = 15, CALLS = 20000, TINY = 32 };

static double time_prepare(const fpjit_graph *graph, const char *cache_directory)
{
    fpjit_context_options options = {.size = sizeof options,
                                     .cache_directory = cache_directory,
                                     .no_disk_cache = !cache_directory};
    fpjit_context *context = NULL;
    fpjit_kernel *kernel = NULL;
    fpjit_error error;
    insist_ok(fpjit_context_create(&options, &context, &error), &error);
    double start = monotonic_seconds();
    insist_ok(fpjit_prepare(context, graph, NULL, &kernel, &error), &error);
    double seconds = monotonic_seconds() - start;
    fpjit_kernel_free(kernel);
    fpjit_context_free(context);
    return seconds;
}

void bench_prepare(const char *label, const char *program, const char *cache_directory, int count,
                   double limit)
{
    if (!is_selected(label))
        return;
    fpjit_graph *graph = must_parse_graph(program);
    double samples[SAMPLES];
    for (int i = 0; i < count; i++)
        samples[i] = time_prepare(graph, cache_directory);
    print_time(label, median_of(samples, count), limit);
    fpjit_graph_free(graph);
}

#define CAST(from, to) "%x = input " from "\n%q = cast %x to " to "\noutput %q"
#define GEMM(a, b) "%a = input " a "\n%b = input " b "\n%c = gemm %a, %b.T\noutput %c"

static void bench_disk_hit(void)
{
    char directory[] = "/tmp/fpjit-bench-XXXXXX";
    insist(mkdtemp(directory) ? NULL : "cannot be made", directory);
    bench_prepare("prepare from the disk cache", CAST("f32", "mxfp4"), directory, SAMPLES, 2e-3);
    fpjit_context *context = NULL;
    fpjit_error error;
    fpjit_context_options options = {.size = sizeof options, .cache_directory = directory};
    insist_ok(fpjit_context_create(&options, &context, &error), &error);
    insist_ok(fpjit_cache_clear(context, &error), &error);
    fpjit_context_free(context);
    rmdir(directory);
}

typedef struct tiny_cast {
    fpjit_context *context;
    fpjit_graph *graph;
    fpjit_kernel *kernel;
    fpjit_arguments arguments;
} tiny_cast;

static void prepare_often(void *argument)
{
    tiny_cast *t = argument;
    fpjit_error error;
    for (int i = 0; i < CALLS; i++) {
        fpjit_kernel_free(t->kernel);
        insist_ok(fpjit_prepare(t->context, t->graph, NULL, &t->kernel, &error), &error);
    }
}

static void launch_often(void *argument)
{
    const tiny_cast *t = argument;
    fpjit_error error;
    for (int i = 0; i < CALLS; i++)
        insist_ok(fpjit_run(t->kernel, &t->arguments, &error), &error);
}

static void bench_warm_calls(void)
{
    static char workspace[1 << 16];
    tiny_cast t = {must_create_context(NULL, 0), must_parse_graph(CAST("f32", "e4m3"))};
    fpjit_tensor x = random_tensor(t.context, "f32", 1, TINY), q = blank_tensor("e4m3", 1, TINY);
    t.arguments = (fpjit_arguments){.size = sizeof t.arguments,
                                    .inputs = &x,
                                    .outputs = &q,
                                    .input_count = 1,
                                    .output_count = 1,
                                    .workspace = workspace,
                                    .workspace_bytes = sizeof workspace};
    contender calls[] = {{prepare_often, &t}, {launch_often, &t}};
    race(calls, 2, SAMPLES);
    print_time("prepare from memory", calls[0].median_seconds / (double)CALLS, 2e-6);
    print_time("launch a cast of 32 values", calls[1].median_seconds / (double)CALLS, 0.3e-6);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
    fpjit_kernel_free(t.kernel);
    fpjit_graph_free(t.graph);
    fpjit_context_free(t.context);
}

void bench_latency(void)
{
    bench_prepare("compile the process's first cast, opening LLVM", CAST("f32", "e4m3"), NULL, 1,
                  40e-3);
    bench_prepare("compile f32 to e4m3", CAST("f32", "e4m3"), NULL, SAMPLES, 40e-3);
    bench_prepare("compile f32 to e3m1:bias=5,nan=fnuz", CAST("f32", "e3m1:bias=5,nan=fnuz"), NULL,
                  SAMPLES, 40e-3);
    bench_prepare("compile bf16 to mxfp4", CAST("bf16", "mxfp4"), NULL, SAMPLES, 40e-3);
    bench_prepare("compile f32 to mxfp6:round=stochastic", CAST("f32", "mxfp6:round=stochastic"),
                  NULL, SAMPLES, 40e-3);
    bench_prepare("compile mxfp4 to f32", CAST("mxfp4", "f32"), NULL, SAMPLES, 40e-3);
    bench_prepare("compile f32 x f32.T", GEMM("f32", "f32"), NULL, SAMPLES, 200e-3);
    bench_prepare("compile mxfp6 x mxfp4.T", GEMM("mxfp6", "mxfp4"), NULL, SAMPLES, 200e-3);
    bench_written_compiles();
    bench_disk_hit();
    if (is_selected("prepare from memory") || is_selected("launch a cast"))
        bench_warm_calls();
}
