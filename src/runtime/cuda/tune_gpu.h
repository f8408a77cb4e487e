/* What the tuner's bench does differently on a GPU. There schedules differ in their last bits, so
 * outputs are held against the tiled kernel's by value. */
#ifndef FPJIT_RUNTIME_CUDA_TUNE_GPU_H
#define FPJIT_RUNTIME_CUDA_TUNE_GPU_H

#include "runtime/tune_bench.h"

/* For a bench that has its ports. It prepacks those that the job's are, and runs the tiled kernel.
 */
fpjit_status tune_gpu_start(tune_bench *bench, const compilation *job, fpjit_error *error);
void tune_gpu_free(tune_bench *bench);

fpjit_status tune_gpu_check(tune_bench *bench, const fpjit_kernel *kernel, fpjit_error *error);
fpjit_status tune_gpu_run(const tune_bench *bench, const fpjit_kernel *kernel,
                          const fpjit_arguments *arguments, double *seconds, fpjit_error *error);

#endif
