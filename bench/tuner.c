/* Holds a 10-second tune against the heuristic, and against a search that tries many schedules. */
#include "product.h"

#include "os/process.h"

#include <stdio.h>
#include <stdlib.h>

enum { SEARCHED = 200, FINALISTS = 8, SIFTING_ROUNDS = 3, FINAL_ROUNDS = 15, PAIRED_ROUNDS = 61 };

/* A schedule's time as a multiple of the heuristic's, which takes turns with it. */
typedef struct scored {
    const char *schedule;
    double relative_time;
} scored;

static int fastest_first(const void *a, const void *b)
{
    double x = ((const scored *)a)->relative_time, y = ((const scored *)b)->relative_time;
    return (x > y) - (x < y);
}

static double time_run(product_entry *entry)
{
    double start = monotonic_seconds();
    product_run(entry);
    return monotonic_seconds() - start;
}

/* The median of the ratios of their times. Each goes first in turn. */
static double paired_median(product_entry *entry, product_entry *base, int rounds, double *seconds)
{
    double ratios[PAIRED_ROUNDS], times[PAIRED_ROUNDS];
    product_run(entry);
    for (int i = 0; i < rounds; i++) {
        double before = i % 2 ? time_run(base) : 0;
        times[i] = time_run(entry);
        ratios[i] = times[i] / (i % 2 ? before : time_run(base));
    }
    *seconds = median_of(times, rounds);
    return median_of(ratios, rounds);
}

/* The heuristic's comes first, and the rest are in a seeded random order. */
static scored *list_schedules(const product *p, char **listing, int *count)
{
    fpjit_prepare_options options = product_options(p);
    fpjit_error error;
    insist_ok(fpjit_schedules(p->context, p->graph, &options, 0, listing, &error), &error);
    scored *all = must_allocate(strlen(*listing), sizeof *all);
    dice d = {2026};
    char *rest = NULL;
    *count = 0;
    for (char *line = strtok_r(*listing, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest)) {
        int place = *count ? roll(&d, 1, *count) : 0;
        all[(*count)++] = all[place];
        all[place] = (scored){line};
    }
    return all;
}

/* No schedule may change a bit of the result. */
static void check_result(product_entry *entry, const fpjit_tensor *expected)
{
    const fpjit_plane *result = &entry->work->c.codes;
    memset(result->data, 0xff, result->bytes);
    product_run(entry);
    if (memcmp(result->data, expected->codes.data, result->bytes) != 0)
        insist("its result is not the heuristic's", fpjit_kernel_schedule(entry->kernel, 0));
}

static void rank(scored *schedules, int count, product_entry *heuristic,
                 const fpjit_tensor *expected, int rounds)
{
    for (int i = 0; i < count; i++) {
        product_entry entry = product_prepare(heuristic->work, schedules[i].schedule);
        double unused = 0;
        check_result(&entry, expected);
        schedules[i].relative_time = paired_median(&entry, heuristic, rounds, &unused);
        fpjit_kernel_free(entry.kernel);
    }
    qsort(schedules, (size_t)count, sizeof *schedules, fastest_first);
}

static void compare(product_entry *tuned, product_entry *other, const char *label, int threads,
                    double target)
{
    const char *schedule = fpjit_kernel_schedule(other->kernel, 0);
    double seconds = 0, ratio = paired_median(tuned, other, PAIRED_ROUNDS, &seconds);
    /* Between two runs of one schedule there is only noise to measure. */
    bool is_same = strcmp(fpjit_kernel_schedule(tuned->kernel, 0), schedule) == 0;
    print_ratio(label, threads, seconds, is_same ? seconds : seconds / ratio, target);
    printf("        %s\n", is_same ? "the same schedule" : schedule);
}

static void bench_shape(const product *p, const char *label, int threads, bool searches_widely)
{
    char *listing = NULL, line[100];
    int count = 0;
    scored *schedules = list_schedules(p, &listing, &count);
    insist(count >= SEARCHED || !searches_widely ? NULL
                                                 : failure("only %d schedules are legal", count),
           label);
    product_entry heuristic = product_prepare(p, schedules[0].schedule);
    product_run(&heuristic);
    fpjit_tensor expected = {.size = sizeof expected};
    fpjit_error error;
    insist_ok(fpjit_tensor_clone(p->c.device, &expected, sizeof expected, &p->c, NULL, &error),
              &error);

    /* It goes first, so that its budget pays for its own compilations. */
    fpjit_prepare_options options = product_options(p);
    insist_ok(fpjit_tune(p->context, p->graph,
                         &(fpjit_tune_options){sizeof(fpjit_tune_options), &options, 10}, &error),
              &error);
    product_entry tuned = product_prepare(p, NULL);
    check_result(&tuned, &expected);
    print_heading(label, "other ms", true);
    compare(&heuristic, &tuned, "    the heuristic, beside the tuned one", threads, 0.95);
    if (searches_widely) {
        rank(schedules, SEARCHED, &heuristic, &expected, SIFTING_ROUNDS);
        rank(schedules, FINALISTS, &heuristic, &expected, FINAL_ROUNDS);
        product_entry best = product_prepare(p, schedules[0].schedule);
        snprintf(line, sizeof line, "    tuned, beside the best of %d of %d schedules", SEARCHED,
                 count);
        compare(&tuned, &best, line, threads, 0.95);
        fpjit_kernel_free(best.kernel);
    }

    fpjit_kernel_free(heuristic.kernel);
    fpjit_kernel_free(tuned.kernel);
    fpjit_tensor_free(&expected);
    free(schedules);
    fpjit_free(listing);
}

void bench_tuner(int threads)
{
    static const struct {
        product_size size;
        product_kind kind;
        bool prepacks;
    } shapes[] = {{{1024, 1024, 1024}, {"bf16", "e4m3.T"}},
                  {{16, 4096, 4096}, {"f32", "mxfp4.T"}},
                  {{2048, 2048, 2048}, {"int8:block=row", "int8:block=row.T"}},
                  {{512, 2048, 2048}, {"mxfp4", "mxfp4.T"}},
                  {{1, 4096, 4096}, {"f32", "mxfp4.T", "int8:block=32"}, true},
                  {{1, 960, 2560}, {"f32", "nf4.T"}, true},
                  {{8, 1536, 576}, {"f32", "q4_k.T", "int8:block=32"}, true},
                  {{32, 2560, 960}, {"f32", "nvfp4.T"}, true},
                  {{256, 2560, 960}, {"f32", "q4_0.T", "int8:block=32"}, true},
                  {{97, 1031, 2053}, {"e3m1:bias=5", "f16"}}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        product_size size = shapes[i].size;
        char label[100];
        snprintf(label, sizeof label, "tune %dx%dx%d, %s x %s", (int)size.m, (int)size.n,
                 (int)size.k, shapes[i].kind.a, shapes[i].kind.b);
        /* Those with hundreds of schedules, whose runs are short. */
        bool searches_widely = !shapes[i].prepacks && size.m * size.n * size.k <= INT64_C(1) << 30;
        if (!is_selected(label))
            continue;
        product p = product_create(must_create_context(NULL, threads), &shapes[i].kind, size);
        product prepacked = shapes[i].prepacks ? product_prepack(&p, false) : p;
        bench_shape(&prepacked, label, threads, searches_widely);
        if (shapes[i].prepacks)
            product_free_prepacked(&prepacked);
        fpjit_context_free(p.context);
        product_free(&p);
    }
}
