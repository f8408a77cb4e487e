/*     fpjit-bench OPENBLAS_LIBRARY [FILTER] */
#include "bench.h"

#include "runtime/pool.h"
#include "runtime/process.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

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

int main(int argc, char **argv)
{
    if (argc < 2 || argc > 3) {
        fprintf(stderr, "usage: fpjit-bench OPENBLAS_LIBRARY [FILTER]\n");
        return 2;
    }
    select_rows(argc == 3 ? argv[2] : "");
    bench_latency();
    int cores = usable_cores();
    for (int threads = 1; threads <= cores; threads = threads < cores ? cores : cores + 1) {
        bench_casts(threads);
        bench_gemm(argv[1], threads);
    }
    print_totals();
    return 0;
}
