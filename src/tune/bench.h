/* The tuner's own tensors, on which it runs, checks and times kernels of one graph. */
#ifndef FPJIT_TUNE_BENCH_H
#define FPJIT_TUNE_BENCH_H

#include "base/digest.h"
#include "runtime/back_end.h"

enum { MOST_COPIES = 8 };

typedef struct inexact_bench inexact_bench;

typedef struct tune_bench {
    fpjit_context *context;
    fpjit_device device;
    int input_count, output_count;
    fpjit_spec specs[2 * MOST_PORTS];
    extent shapes[MOST_NODES];
    /* Runs take turns among copies of the inputs, so that weights come from memory, as a model's
     * do. */
    fpjit_tensor inputs[MOST_COPIES][MOST_PORTS], outputs[MOST_PORTS];
    int copies, turn;
    void *workspace;
    size_t workspace_bytes;
    bool has_expected;
    digest expected;
    inexact_bench *inexact; /* NULL if all schedules give the same bits. */
} tune_bench;

/* For a job that has its passes. Free the bench whether this fails or not. */
fpjit_status tune_bench_create(const compilation *job, bool wants_cold_inputs, tune_bench **bench,
                               fpjit_error *error);
void tune_bench_free(tune_bench *bench);

/* Runs the kernel once. The first one's outputs are those that all others must give. */
fpjit_status tune_bench_check(tune_bench *bench, const fpjit_kernel *kernel, fpjit_error *error);
/* Of one run of a kernel that has been checked. */
fpjit_status tune_bench_time(tune_bench *bench, const fpjit_kernel *kernel, double *seconds,
                             fpjit_error *error);
/* Of a loop that only reads the inputs, from where runs find them. 0 on a device with streams. */
double tune_bench_time_reading(tune_bench *bench);

#endif
