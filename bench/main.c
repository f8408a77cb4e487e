/*     fpjit-bench OPENBLAS_LIBRARY [FILTER] */
#include "bench.h"

#include "runtime/pool.h"
#include "runtime/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char *filter = "";
static int met, missed;

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median_of(double *samples, int count)
{
    qsort(samples, (size_t)count, sizeof *samples, ascending);
    return samples[count / 2];
}

void race(contender *contenders, int count, int rounds)
{
    double *samples = must_allocate((size_t)count * (size_t)rounds, sizeof *samples);
    /* Round -1 compiles, and warms up. */
    for (int round = -1; round < rounds; round++) {
        for (int i = 0; i < count; i++) {
            double start = monotonic_seconds();
            contenders[i].run(contenders[i].argument);
            if (round >= 0)
                samples[i * rounds + round] = monotonic_seconds() - start;
            if (contenders[i].rest_seconds > 0)
                usleep((useconds_t)(1e6 * contenders[i].rest_seconds));
        }
    }
    for (int i = 0; i < count; i++)
        contenders[i].median_seconds = median_of(samples + (ptrdiff_t)i * rounds, rounds);
    free(samples);
}

bool is_selected(const char *label)
{
    return strstr(label, filter) != NULL;
}

void print_heading(const char *title, const char *yardstick)
{
    printf("\n%-58s %7s %10s %10s %6s  %s\n", title, "threads", "fpjit ms", yardstick, "ratio",
           "must reach");
}

static const char *judge(bool is_met)
{
    met += is_met;
    missed += !is_met;
    return is_met ? "met" : "MISSED";
}

void print_ratio(const char *label, int threads, double our_seconds, double their_seconds,
                 double target)
{
    double ratio = their_seconds / our_seconds;
    printf("%-58s %7d %10.2f %10.2f %6.2f", label, threads, 1e3 * our_seconds, 1e3 * their_seconds,
           ratio);
    if (target > 0)
        printf("  %.2f %s", target, judge(ratio >= target));
    printf("\n");
    fflush(stdout);
}

void print_time(const char *label, double seconds, double limit_seconds)
{
    bool is_short = limit_seconds < 1e-3;
    double scale = is_short ? 1e6 : 1e3;
    const char *unit = is_short ? "us" : "ms";
    printf("%-58s %10.2f %s  at most %g %s %s\n", label, scale * seconds, unit,
           scale * limit_seconds, unit, judge(seconds <= limit_seconds));
    fflush(stdout);
}

void insist(verdict result, const char *label)
{
    if (!result)
        return;
    fprintf(stderr, "%s: %s\n", label, result);
    exit(1);
}

void insist_ok(fpjit_status status, const fpjit_error *error)
{
    insist(status == FPJIT_OK ? NULL : error->message, "fpjit-bench");
}

fpjit_tensor blank_tensor(const char *written, int64_t rows, int64_t columns)
{
    fpjit_tensor t;
    fpjit_error error;
    insist_ok(fpjit_tensor_allocate(&t, sizeof t, spec_named(written), rows, columns, &error),
              &error);
    return t;
}

fpjit_tensor random_tensor(fpjit_context *context, const char *written, int64_t rows,
                           int64_t columns)
{
    static dice d = {1};
    fpjit_tensor x = blank_tensor("f32", rows, columns), t = blank_tensor(written, rows, columns);
    const spec *type = &t.spec->value;
    bool is_bare_integer = type->element.kind == FORMAT_INTEGER && !type->scaled;
    double size = is_bare_integer ? format_largest(&type->element) / 3 : 1;
    for (int64_t i = 0; i < rows * columns; i++)
        ((float *)x.codes.data)[i] = (float)(size * roll_normal(&d));
    fpjit_error error;
    insist_ok(fpjit_quantize(context, &x, &t, NULL, &error), &error);
    fpjit_tensor_free(&x);
    return t;
}

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3) {
        fprintf(stderr, "usage: fpjit-bench OPENBLAS_LIBRARY [FILTER]\n");
        return 2;
    }
    filter = argc == 3 ? argv[2] : "";
    bench_latency();
    int cores = usable_cores();
    for (int threads = 1; threads <= cores; threads = threads < cores ? cores : cores + 1) {
        bench_casts(threads);
        bench_gemm(argv[1], threads);
    }
    printf("\ntargets met: %d, missed: %d\n", met, missed);
    return 0;
}
