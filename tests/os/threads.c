/* Many threads on one context must get what one gets alone. It is a program of its own, since
 * Criterion cannot run under ThreadSanitizer. Usage: fpjit-threads DEVICE CACHE_DIRECTORY */
#include "support/support.h"

#include "base/digest.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 8, ROUNDS = 3, ROWS = 96, COLUMNS = 1024 };

#define PRODUCT "%a = input f32\n%b = input f32\n%c = gemm %a, %b.T\noutput %c"

/* What all threads share. */
static struct {
    fpjit_context *context;
    fpjit_spec *f32, *nvfp4;
    fpjit_graph *graph;
    fpjit_kernel *kernel;
    fpjit_tensor x;
    size_t job_count;
    pthread_barrier_t start;
} all;

#define MUST(call)                                             \
    do {                                                       \
        fpjit_error error;                                     \
        if ((call) != FPJIT_OK) {                              \
            fprintf(stderr, "%s: %s\n", #call, error.message); \
            abort();                                           \
        }                                                      \
    } while (0)

static fpjit_tensor allocate(const fpjit_spec *type, int64_t rows, int64_t columns)
{
    fpjit_tensor t;
    MUST(fpjit_tensor_allocate(&t, sizeof t, type, rows, columns, &error));
    return t;
}

static uint64_t digest_and_free(fpjit_tensor *t)
{
    uint64_t found = digest_extend((digest){0}, t->codes.data, t->codes.bytes).low;
    fpjit_tensor_free(t);
    return found;
}

/* Threads meet on the same new kernel, and on different ones. */
static uint64_t cast_to_a_new_format(int round)
{
    char written[40];
    fpjit_spec *type = NULL;
    snprintf(written, sizeof written, "e3m2:bias=%d,block=32", round);
    MUST(fpjit_spec_parse(written, &type, &error));
    fpjit_tensor q = allocate(type, ROWS, COLUMNS);
    fpjit_spec_free(type);
    MUST(fpjit_quantize(all.context, &all.x, &q, NULL, &error));
    return digest_and_free(&q);
}

static uint64_t multiply_by_prepacked_codes(int round)
{
    fpjit_tensor q = allocate(all.nvfp4, ROWS, COLUMNS), y = allocate(all.f32, ROWS, ROWS), b;
    fpjit_prepacked *prepacked = NULL;
    MUST(fpjit_quantize(all.context, &all.x, &q, NULL, &error));
    q.transposed = true;
    MUST(fpjit_prepack(all.context, &q, NULL, &prepacked, &error));
    MUST(fpjit_prepacked_tensor(prepacked, &b, sizeof b, &error));
    MUST(fpjit_matmul(all.context, &all.x, round % 2 ? &b : &q, &y, NULL, &error));
    fpjit_prepacked_free(prepacked);
    fpjit_tensor_free(&q);
    return digest_and_free(&y);
}

static uint64_t call_a_shared_kernel_or_graph(int round)
{
    fpjit_kernel *own = NULL;
    fpjit_tensor inputs[] = {all.x, all.x}, y = allocate(all.f32, ROWS, ROWS);
    fpjit_arguments arguments = {sizeof arguments, inputs, &y, 2, 1};
    MUST(fpjit_prepare(all.context, all.graph, NULL, &own, &error));
    MUST(fpjit_call(all.context, round % 2 ? own : all.kernel, &arguments, &error));
    fpjit_kernel_free(own);
    return digest_and_free(&y);
}

static uint64_t measure_and_scale(int round)
{
    fpjit_loss losses[2] = {{sizeof *losses}};
    const fpjit_spec *specs[] = {all.nvfp4, all.f32};
    int best = 0;
    MUST(fpjit_measure(all.context, &all.x, specs, 2, NULL, losses, &error));
    fpjit_spec *e4m3 = NULL;
    MUST(fpjit_spec_parse("e4m3", &e4m3, &error));
    MUST(fpjit_best_log2_scale(all.context, &all.x, e4m3, NULL, &best, &error));
    fpjit_spec_free(e4m3);
    return losses[0].flushed * 100 + (uint64_t)(best + 31 + round);
}

/* No schedule changes a bit on the CPU, so the others' results must hold through this. */
static uint64_t tune_and_clear(int round)
{
    fpjit_tensor inputs[] = {all.x, all.x};
    fpjit_prepare_options shapes = {sizeof shapes, .inputs = inputs, .input_count = 2};
    fpjit_tune_options options = {sizeof options, &shapes, 0.2};
    fpjit_context_info info = {.size = sizeof info};
    char *table = NULL;
    if (round == 0)
        MUST(fpjit_tune(all.context, all.graph, &options, &error));
    MUST(fpjit_tuning_export(all.context, &table, &error));
    MUST(fpjit_tuning_clear(all.context, &error));
    MUST(fpjit_tuning_import(all.context, table, strlen(table), NULL, &error));
    MUST(fpjit_cache_clear(all.context, &error));
    MUST(fpjit_context_describe(all.context, &info, &error));
    fpjit_free(table);
    return (uint64_t)info.threads;
}

static void keep_product(void *results, int64_t index, int thread)
{
    (void)thread;
    ((uint64_t *)results)[index] = call_a_shared_kernel_or_graph((int)index);
}

static uint64_t call_from_tasks(int round)
{
    uint64_t results[ROUNDS];
    MUST(fpjit_run_tasks(all.context, ROUNDS, keep_product, results, &error));
    return results[round];
}

static uint64_t (*const jobs[])(int round) = {
    cast_to_a_new_format,          measure_and_scale, multiply_by_prepacked_codes,
    call_a_shared_kernel_or_graph, tune_and_clear,    call_from_tasks};

/* The products are too large to emulate. */
enum { JOBS_ON_A_GPU = 2 };

typedef struct worker {
    pthread_t thread;
    size_t first_job;
    uint64_t results[ROUNDS][COUNT_OF(jobs)];
} worker;

static void do_all_jobs(worker *w)
{
    for (int round = 0; round < ROUNDS; round++)
        for (size_t i = 0; i < all.job_count; i++) {
            size_t job = (w->first_job + i) % all.job_count;
            w->results[round][job] = jobs[job](round);
        }
}

static void *start_together(void *w)
{
    pthread_barrier_wait(&all.start);
    do_all_jobs(w);
    return NULL;
}

static void open_context(const fpjit_context_options *options)
{
    MUST(fpjit_context_create(options, &all.context, &error));
    MUST(fpjit_cache_clear(all.context, &error));
    MUST(fpjit_tuning_clear(all.context, &error));
    MUST(fpjit_prepare(all.context, all.graph, NULL, &all.kernel, &error));
}

static void close_context(void)
{
    fpjit_kernel_free(all.kernel);
    fpjit_context_free(all.context);
}

static int count_threads_that_differ(const fpjit_context_options *options)
{
    worker alone = {0}, workers[THREADS];
    open_context(options);
    pthread_barrier_init(&all.start, NULL, THREADS);
    for (size_t i = 0; i < THREADS; i++) {
        workers[i] = (worker){.first_job = i / 2};
        if (pthread_create(&workers[i].thread, NULL, start_together, &workers[i]) != 0)
            abort();
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    close_context();

    open_context(options);
    do_all_jobs(&alone);
    close_context();
    int count = 0;
    for (size_t i = 0; i < THREADS; i++)
        count += memcmp(workers[i].results, alone.results, sizeof alone.results) != 0;
    return count;
}

int main(int count, char **words)
{
    if (count != 3) {
        fputs("usage: fpjit-threads DEVICE CACHE_DIRECTORY\n", stderr);
        return 2;
    }
    fpjit_context_options options = {sizeof options, .threads = 3, .cache_directory = words[2]};
    MUST(fpjit_device_parse(words[1], &options.device, &error));
    MUST(fpjit_spec_parse("f32", &all.f32, &error));
    MUST(fpjit_spec_parse("nvfp4", &all.nvfp4, &error));
    all.job_count = options.device.kind == FPJIT_CPU ? COUNT_OF(jobs) : JOBS_ON_A_GPU;
    all.graph = must_parse_graph(PRODUCT);
    all.x = allocate(all.f32, ROWS, COLUMNS);
    dice d = {1};
    for (int i = 0; i < ROWS * COLUMNS; i++)
        ((float *)all.x.codes.data)[i] = (float)roll_normal(&d);

    int differing = count_threads_that_differ(&options);
    printf("%d of %d threads got other results than one alone\n", differing, THREADS);
    fpjit_spec_free(all.f32);
    fpjit_spec_free(all.nvfp4);
    fpjit_graph_free(all.graph);
    fpjit_tensor_free(&all.x);
    return differing != 0;
}
