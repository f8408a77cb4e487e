/*     fpjit-gpu-bench [LABEL TABLE | LABEL --cubin | LABEL --describe]
 *
 * With no arguments it lists the rows. Each is measured by a process of its own, since a fault in a
 * kernel ruins the GPU's context. A product is tuned first, and its winner goes to the file TABLE.
 * The two options are for inspect.c. */
#include "gpu_bench.h"

#include "os/process.h"

#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 15, DISTINCT_ROWS = 509, COMPILE_ROUNDS = 5 };

bool is_wanted(const bench_rig *rig, const char *label)
{
    if (!rig->wanted)
        puts(label);
    return rig->wanted && strcmp(label, rig->wanted) == 0;
}

static fpjit_status run_contender(void *argument, fpjit_error *error)
{
    (void)error;
    const contender *c = argument;
    c->run(c->argument);
    return FPJIT_OK;
}

void gpu_race(const bench_rig *rig, contender *contenders, int count)
{
    double *samples = must_allocate((size_t)count * ROUNDS, sizeof *samples);
    /* Round -1 compiles, and warms up. */
    for (int round = -1; round < rig->rounds; round++) {
        for (int i = 0; i < count; i++) {
            fpjit_error error;
            double *sample = &samples[(int64_t)i * ROUNDS + max64(round, 0)];
            insist_ok(stopwatch_time(&rig->watch, run_contender, &contenders[i], sample, &error),
                      &error);
        }
    }
    for (int i = 0; i < count; i++)
        contenders[i].median_seconds = median_of(samples + (ptrdiff_t)i * ROUNDS, rig->rounds);
    free(samples);
}

void insist_cuda(CUresult result, const char *call)
{
    insist(result == CUDA_SUCCESS ? NULL : failure("CUDA error %d", result), call);
}

fpjit_tensor gpu_blank(const char *written, int64_t rows, int64_t columns)
{
    fpjit_tensor t;
    fpjit_error error;
    insist_ok(
        fpjit_tensor_allocate_on(the_gpu, &t, sizeof t, spec_named(written), rows, columns, &error),
        &error);
    return t;
}

fpjit_tensor gpu_random(const bench_rig *rig, const char *written, int64_t rows, int64_t columns)
{
    fpjit_tensor some = random_tensor(rig->context, "f32", min64(rows, DISTINCT_ROWS), columns);
    fpjit_tensor all = gpu_blank("f32", rows, columns), t = gpu_blank(written, rows, columns);
    fpjit_error error;
    for (size_t done = 0; done < all.codes.bytes; done += some.codes.bytes)
        insist_ok(fpjit_memory_copy(
                      the_gpu, (char *)all.codes.data + done, the_host, some.codes.data,
                      (size_t)min64((int64_t)some.codes.bytes, (int64_t)(all.codes.bytes - done)),
                      NULL, &error),
                  &error);
    insist_ok(fpjit_quantize(rig->context, &all, &t, NULL, &error), &error);
    insist_ok(fpjit_synchronize(the_gpu, NULL, &error), &error);
    fpjit_tensor_free(&some);
    fpjit_tensor_free(&all);
    return t;
}

fpjit_tensor brought_home(const fpjit_tensor *t)
{
    fpjit_tensor copy;
    fpjit_error error;
    insist_ok(fpjit_tensor_clone(the_host, &copy, sizeof copy, t, NULL, &error), &error);
    return copy;
}

static void time_compile(const bench_rig *rig, const char *label, const char *program, double limit)
{
    if (!is_wanted(rig, label))
        return;
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_prepare_options options = {.size = sizeof options, .device = the_gpu};
    double samples[COMPILE_ROUNDS];
    int rounds = (int)min64(COMPILE_ROUNDS, rig->rounds);
    /* Round -1 checks the skeleton, which happens once for a GPU. */
    for (int i = -1; i < rounds; i++) {
        fpjit_context *context = must_create_context(NULL, 1);
        fpjit_kernel *kernel = NULL;
        fpjit_error error;
        double start = monotonic_seconds();
        insist_ok(fpjit_prepare(context, graph, &options, &kernel, &error), &error);
        samples[max64(i, 0)] = monotonic_seconds() - start;
        fpjit_kernel_free(kernel);
        fpjit_context_free(context);
    }
    print_time(label, median_of(samples, rounds), limit);
    fpjit_graph_free(graph);
}

void write_table(const bench_rig *rig)
{
    const char *path = rig->table;
    char *table = NULL;
    fpjit_error error;
    insist_ok(fpjit_tuning_export(rig->context, &table, &error), &error);
    FILE *file = fopen(path, "w");
    insist(file && fputs(table, file) >= 0 && fclose(file) == 0 ? NULL : "it cannot be written",
           path);
    fpjit_free(table);
}

static void open_rig(bench_rig *rig)
{
    gpu *device = NULL;
    fpjit_error error;
    insist_ok(gpu_open(0, &device, &error), &error);
    bool is_emulated = strstr(device->name, "Emulated") != NULL;
    rig->driver = device->driver;
    rig->rounds = is_emulated ? 1 : ROUNDS;
    rig->shrinkage = is_emulated ? 64 : 1;
    printf("%s, %s%s\n", device->name, device->target.name,
           is_emulated ? ": a trial at small sizes, whose times mean nothing" : "");
    INSIST_CUDA(rig->driver->cuCtxPushCurrent(device->context));
    insist_ok(stopwatch_open(rig->context, (fpjit_device){FPJIT_CUDA}, &rig->watch, &error),
              &error);
}

int main(int argc, char **argv)
{
    insist(argc == 1 || argc == 3 ? NULL : "fpjit-gpu-bench [LABEL TABLE]", "usage");
    bench_rig rig = {0};
    /* So that a row which is stopped leaves what it has printed. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc == 3) {
        bench_task task = strcmp(argv[2], "--cubin") == 0      ? WRITE_CUBIN
                          : strcmp(argv[2], "--describe") == 0 ? DESCRIBE
                                                               : TIME;
        rig = (bench_rig){task, argv[1], argv[2], must_create_context(NULL, 0)};
        if (task == TIME)
            open_rig(&rig);
    }
    bool all_were_right = bench_gpu_gemm(&rig);
    bench_gpu_casts(&rig);
    print_heading("Compiling", "", false);
    time_compile(&rig, "compile a cast, f32 to e4m3",
                 "%x = input f32\n%q = cast %x to e4m3\noutput %q", 0.15);
    time_compile(&rig, "compile a cast, bf16 to mxfp4",
                 "%x = input bf16\n%q = cast %x to mxfp4\noutput %q", 0.15);
    time_compile(&rig, "compile a gemm, bf16 x mxfp4",
                 "%a = input bf16\n%b = input mxfp4\n%c = gemm %a, %b.T to bf16\noutput %c", 1);
    stopwatch_close(&rig.watch);
    fpjit_context_free(rig.context);
    return !all_were_right;
}
