#include "peers.h"

#include "os/pool.h"
#include "os/process.h"

#include <getopt.h>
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

double fastest_of(const contender *contenders, int count)
{
    double fastest = contenders[0].median_seconds;
    for (int i = 1; i < count; i++)
        fastest = contenders[i].median_seconds < fastest ? contenders[i].median_seconds : fastest;
    return fastest;
}

typedef struct settings {
    const char *openblas, *mkl, *ggml, *onednn, *schedule;
    int least_threads, most_threads;
    bool tunes;
} settings;

static bool read_settings(int argc, char **argv, settings *s)
{
    static const struct option options[] = {
        {"openblas", required_argument, NULL, 'o'}, {"mkl", required_argument, NULL, 'm'},
        {"ggml", required_argument, NULL, 'g'},     {"onednn", required_argument, NULL, 'd'},
        {"schedule", required_argument, NULL, 's'}, {"tuner", no_argument, NULL, 'u'},
        {"threads", required_argument, NULL, 't'},  {0}};
    *s = (settings){.least_threads = 1, .most_threads = usable_cores()};
    for (int letter = 0; (letter = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (letter == 'o')
            s->openblas = optarg;
        else if (letter == 'm')
            s->mkl = optarg;
        else if (letter == 'g')
            s->ggml = optarg;
        else if (letter == 'd')
            s->onednn = optarg;
        else if (letter == 's')
            s->schedule = optarg;
        else if (letter == 'u')
            s->tunes = true;
        else if (letter == 't')
            s->least_threads = s->most_threads = (int)strtol(optarg, NULL, 10);
        else
            return false;
    }
    if (optind < argc)
        select_rows(argv[optind++]);
    return optind == argc && s->least_threads > 0 && (s->openblas || s->tunes);
}

static peers open_peers(const settings *s)
{
    /* First, or it would bind to MKL's OpenMP, and ignore the threads that it is given. */
    if (s->onednn)
        onednn_open(s->onednn);
    peers others = {{blas_open_openblas(s->openblas)}, 1};
    if (s->mkl)
        others.blas[others.blas_count++] = blas_open_mkl(s->mkl);
    for (int i = 0; i < others.blas_count; i++)
        printf("%s\n", others.blas[i].version);
    if (s->ggml)
        printf("ggml %s\n", ggml_open(s->ggml));
    printf("%s%s%s\n", s->mkl ? "" : "no MKL\n", s->ggml ? "" : "no ggml\n",
           s->onednn ? "" : "no oneDNN\n");
    return others;
}

static void bench_kernels(const settings *s)
{
    peers others = open_peers(s);
    bench_latency();
    for (int threads = s->least_threads;; threads = s->most_threads) {
        bench_casts(threads);
        bench_gemm(&others, s->schedule, threads);
        bench_shapes(&others, s->schedule, threads);
        bench_random_formats(threads);
        bench_written(threads);
        if (threads == s->most_threads)
            return;
    }
}

int main(int argc, char **argv)
{
    settings s;
    if (!read_settings(argc, argv, &s)) {
        fprintf(stderr,
                "usage: fpjit-bench --openblas LIBRARY [--mkl LIBRARY] [--ggml LIBRARY]\n"
                "                   [--onednn LIBRARY] [--schedule TEXT] [--threads N] [FILTER]\n"
                "       fpjit-bench --tuner [--threads N] [FILTER]\n");
        return 2;
    }
    if (s.tunes)
        bench_tuner(s.most_threads);
    else
        bench_kernels(&s);
    print_totals();
    return 0;
}
