/* The benchmarks. A figure is a ratio of medians, taken in turns in one process. */
#ifndef FPJIT_BENCH_BENCH_H
#define FPJIT_BENCH_BENCH_H

#include "support/support.h"

typedef struct contender {
    void (*run)(void *argument);
    void *argument;
    double rest_seconds; /* Afterwards, so that its threads stop spinning. */
    double median_seconds;
} contender;

void race(contender *contenders, int count, int rounds);
double fastest_of(const contender *contenders, int count);
double median_of(double *samples, int count);

/* Rows whose label does not match this extended regular expression are passed over. */
void select_rows(const char *pattern);
bool is_selected(const char *label);
/* It appears only if a row follows. */
void print_heading(const char *title, const char *yardstick, bool has_threads);
/* `target` is the least ratio that must be reached, or 0 if there is none. A GPU has 0 threads. */
void print_ratio(const char *label, int threads, double our_seconds, double their_seconds,
                 double target);
void print_time(const char *label, double seconds, double limit_seconds);
/* Ends the run if no row was printed. */
void print_totals(void);
/* Ends the run if a result is wrong, or a call failed. */
void insist(verdict result, const char *label);
void insist_ok(fpjit_status status, const fpjit_error *error);

/* Dense, with normally distributed values. */
fpjit_tensor random_tensor(fpjit_context *context, const char *written, int64_t rows,
                           int64_t columns);
fpjit_tensor blank_tensor(const char *written, int64_t rows, int64_t columns);

/* A loop that only reads one tensor's bytes and writes the other's. */
typedef struct traffic {
    const fpjit_tensor *from, *to;
    int threads;
    bool bypasses_cache, prefetches;
} traffic;

enum { TRAFFIC_VARIANTS = 4 };
void traffic_run(void *argument);
/* The same by memcpy, for tensors of one size. */
void memcpy_run(void *argument);

/* A loop that only reads every plane of some tensors, as 1, 2, 4 or 8 streams in each thread. */
typedef struct reading {
    const fpjit_tensor *tensors;
    int count, threads, streams;
} reading;

enum { READING_VARIANTS = 4 };
void reading_run(void *argument);

typedef struct cast_call {
    fpjit_context *context;
    const fpjit_tensor *from, *to;
    const fpjit_spec *through; /* For a round trip. */
} cast_call;

void cast_call_run(void *argument);
/* Runs it again, and holds the result against the reference. */
void cast_call_check(cast_call *c, const char *label);
/* Prints the median of so many times to prepare a program. */
void bench_prepare(const char *label, const char *program, const char *cache_directory, int count,
                   double limit);

void bench_written(int threads);
void bench_written_compiles(void);
void bench_casts(int threads);
void bench_latency(void);
void bench_tuner(int threads);

#endif
