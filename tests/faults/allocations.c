/* Fails each of the library's allocations in turn. Each time, the job must give the right result or
 * FPJIT_ERROR_MEMORY, and leak nothing. The linker sends the library's calls here.
 *
 * usage: fpjit-allocations CACHE_DIRECTORY */
#include "fpjit.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_LIVE = 4096 };

static long countdown = -1;
static void *live[MOST_LIVE];

static bool fails_now(void)
{
    if (countdown-- != 0)
        return false;
    errno = ENOMEM;
    return true;
}

static void *replace_live(const void *old, void *fresh)
{
    for (int i = 0; i < MOST_LIVE; i++) {
        if (live[i] == old) {
            live[i] = fresh;
            break;
        }
    }
    return fresh;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names.
#define WRAPPED(result, name, ...)     \
    result __real_##name(__VA_ARGS__); \
    result __wrap_##name(__VA_ARGS__); \
    result __wrap_##name(__VA_ARGS__)

WRAPPED(void *, malloc, size_t bytes)
{
    return fails_now() ? NULL : replace_live(NULL, __real_malloc(bytes));
}

WRAPPED(void *, calloc, size_t count, size_t bytes)
{
    return fails_now() ? NULL : replace_live(NULL, __real_calloc(count, bytes));
}

WRAPPED(void *, realloc, void *old, size_t bytes)
{
    void *fresh = fails_now() ? NULL : __real_realloc(old, bytes);
    return fresh ? replace_live(old, fresh) : NULL;
}

WRAPPED(void *, strdup, const char *text)
{
    return fails_now() ? NULL : replace_live(NULL, __real_strdup(text));
}

WRAPPED(int, posix_memalign, void **memory, size_t alignment, size_t bytes)
{
    int failure = fails_now() ? ENOMEM : __real_posix_memalign(memory, alignment, bytes);
    if (!failure)
        replace_live(NULL, *memory);
    return failure;
}

WRAPPED(void, free, void *memory)
{
    replace_live(memory, NULL);
    __real_free(memory);
}
// NOLINTEND(bugprone-reserved-identifier)

typedef struct job {
    fpjit_context *context;
    fpjit_spec *f32, *mxfp4, *e4m3;
    fpjit_tensor q, cast;
    fpjit_prepacked *prepacked;
    fpjit_graph *graph;
    fpjit_scaling *state, *restored;
    char *emitted;
    char *texts[4];
    float product;
    fpjit_loss loss;
} job;

static bool do_job(job *j, const char *cache, fpjit_error *e)
{
    static const char program[] = "%a = input f32\n%b = input mxfp4\n%c = gemm %a, %b.T\noutput %c";
    static const char table[] =
        "fpjit-tuning 1\ntarget=x86-64-v3 model=m threads=1 a=f32 a_along=k "
        "b=e4m3 b_along=k acc=default promote=0 shape=1x1x1 schedule=narrow\n";
    static const float values[] = {1, 2, 3, 5};
    fpjit_context_options options = {sizeof options, .threads = 1, .cache_directory = cache};
    if (fpjit_context_create(&options, &j->context, e) || fpjit_spec_parse("f32", &j->f32, e) ||
        fpjit_spec_parse("mxfp4", &j->mxfp4, e) ||
        fpjit_spec_parse("e4m3:block=tensor", &j->e4m3, e))
        return false;
    fpjit_tensor x = {sizeof x, j->f32, 1, 4, {(void *)values, sizeof values}}, b;
    fpjit_tensor y = {sizeof y, j->f32, 1, 1, {&j->product, sizeof j->product}};
    if (fpjit_tensor_allocate(&j->q, sizeof j->q, j->mxfp4, 1, 4, e) ||
        fpjit_quantize(j->context, &x, &j->q, NULL, e))
        return false;
    j->q.transposed = true;
    j->loss.size = sizeof j->loss;
    size_t length = 0;
    return !(fpjit_prepack(j->context, &j->q, NULL, &j->prepacked, e) ||
             fpjit_prepacked_tensor(j->prepacked, &b, sizeof b, e) ||
             fpjit_matmul(j->context, &x, &b, &y, NULL, e) ||
             fpjit_measure(j->context, &x, &(const fpjit_spec *){j->mxfp4}, 1, NULL, &j->loss, e) ||
             fpjit_graph_parse(program, sizeof program - 1, &j->graph, e) ||
             fpjit_graph_print(j->graph, &j->texts[0], e) ||
             fpjit_emit(j->context, j->graph, NULL, &j->emitted, &length, e) ||
             fpjit_schedules(j->context, j->graph, NULL, 0, &j->texts[1], e) ||
             fpjit_tuning_import(j->context, table, sizeof table - 1, NULL, e) ||
             fpjit_tuning_export(j->context, &j->texts[2], e) ||
             fpjit_tensor_allocate(&j->cast, sizeof j->cast, j->e4m3, 1, 4, e) ||
             fpjit_scaling_create(j->e4m3, NULL, &j->state, e) ||
             fpjit_scaling_quantize(j->context, j->state, &x, &j->cast, NULL, e) ||
             fpjit_scaling_save(j->state, &j->texts[3], e) ||
             fpjit_scaling_restore(j->texts[3], strlen(j->texts[3]), &j->restored, e));
}

static void free_job(job *j)
{
    for (int i = 0; i < 4; i++)
        fpjit_free(j->texts[i]);
    fpjit_free(j->emitted);
    fpjit_scaling_free(j->state);
    fpjit_scaling_free(j->restored);
    fpjit_graph_free(j->graph);
    fpjit_prepacked_free(j->prepacked);
    fpjit_tensor_free(&j->q);
    fpjit_tensor_free(&j->cast);
    fpjit_spec_free(j->f32);
    fpjit_spec_free(j->mxfp4);
    fpjit_spec_free(j->e4m3);
    fpjit_context_free(j->context);
}

/* NULL if all is well. */
static const char *try_job(const char *cache, fpjit_error *error)
{
    memset((void *)live, 0, sizeof live);
    job j = {0};
    bool done = do_job(&j, cache, error);
    free_job(&j);
    for (int i = 0; i < MOST_LIVE; i++)
        if (live[i])
            return "memory leaked";
    if (done)
        return j.product == 34 && j.loss.noise == 1 ? NULL : "the result is wrong";
    return error->status == FPJIT_ERROR_MEMORY && countdown < 0 ? NULL : error->message;
}

int main(int argc, char **argv)
{
    fpjit_error error;
    const char *fault = argc == 2 ? try_job(argv[1], &error) : "usage: fpjit-allocations DIRECTORY";
    if (fault) {
        fprintf(stderr, "with no failure: %s\n", fault);
        return 1;
    }
    long failed = 0, faults = 0;
    for (countdown = -1; countdown < 0; failed++) {
        countdown = failed;
        fault = try_job(argv[1], &error);
        if (fault)
            fprintf(stderr, "allocation %ld: %s\n", failed, fault);
        faults += fault != NULL;
    }
    printf("%ld allocations failed in turn, with %ld faults\n", failed - 1, faults);
    return faults > 0 || failed < 50;
}
