/* What the tests of the CUDA runtime share. */
#ifndef FPJIT_TESTS_GPU_RIG_H
#define FPJIT_TESTS_GPU_RIG_H

#include "gpu/more_driver.h"
#include "harness.h"
#include "runtime/cuda/gpu.h"

static const fpjit_device the_host = {FPJIT_CPU}, first_gpu = {FPJIT_CUDA, 0},
                          second_gpu = {FPJIT_CUDA, 1};

#define CU(call) cr_assert_eq(call, CUDA_SUCCESS, #call)

/* A cast of seeded values on a GPU, and what the CPU makes of them. */
typedef struct job {
    fpjit_tensor x, q, expected;
} job;

job job_create(fpjit_device device, const char *written, int64_t rows, int64_t columns);
/* Gives x other values, where it is. */
void job_refill(job *j, uint64_t seed);
fpjit_status job_start(fpjit_context *context, const job *j, fpjit_stream stream,
                       fpjit_error *error);
bool job_is_right(const job *j, fpjit_stream stream);
void job_free(job *j);

/* The share of an all-positive e4m3 product with K = 4096 that wgmma loses. */
double loss_on_positive_fp8(fpjit_context *context, const char *model);

/* Loads the test driver, before the library does. */
test_driver_controls *test_driver_open(void);

#endif
