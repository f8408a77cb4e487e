/* The GPU's benchmarks. Contenders take turns on the default stream, each from a cold L2 cache, and
 * are timed by events. */
#ifndef FPJIT_BENCH_GPU_GPU_BENCH_H
#define FPJIT_BENCH_GPU_GPU_BENCH_H

#include "../bench.h"
#include "runtime/cuda/gpu.h"
#include "runtime/device.h"
#include "tune/stopwatch.h"

typedef enum bench_task { TIME, WRITE_CUBIN, DESCRIBE } bench_task;

typedef struct bench_rig {
    bench_task task;
    const char *wanted, *table; /* The row's label, or NULL to list them all; the winner's file. */
    fpjit_context *context;     /* On the CPU, which checks the results. */
    const cuda_driver *driver;
    stopwatch watch;
    int rounds;
    int shrinkage; /* Divides each size. It is 1, but for a trial on the test driver. */
} bench_rig;

static const fpjit_device the_gpu = {FPJIT_CUDA};

void insist_cuda(CUresult result, const char *call);
#define INSIST_CUDA(call) insist_cuda(call, #call)

bool is_wanted(const bench_rig *rig, const char *label);
void write_table(const bench_rig *rig);
void gpu_race(const bench_rig *rig, contender *contenders, int count);

fpjit_tensor gpu_blank(const char *written, int64_t rows, int64_t columns);
/* Normally distributed values, which repeat after some hundreds of rows. */
fpjit_tensor gpu_random(const bench_rig *rig, const char *written, int64_t rows, int64_t columns);
fpjit_tensor brought_home(const fpjit_tensor *t);

/* A product of M x K by N x K, or with no `b` a cast of M x K. */
typedef struct inspected {
    const char *a, *b, *to, *accumulator;
    int64_t m, k, n;
    bool is_prepacked, transposes;
    double target, bits; /* For each of b's values, or for each that a cast reads and writes. */
} inspected;

double bits_per_value(const char *written, extent shape);
void inspect_row(const bench_rig *rig, const inspected *row);

void bench_gpu_casts(const bench_rig *rig);
/* Returns whether every schedule that it tried gave the right result. */
bool bench_gpu_gemm(const bench_rig *rig);

#endif
