/* No tensor-core skeleton is trusted before it has given the tiled kernel's result on the GPU at
 * hand. A variant is a skeleton with one kind of instruction, and each is probed once. */
#ifndef FPJIT_RUNTIME_CUDA_PROBE_H
#define FPJIT_RUNTIME_CUDA_PROBE_H

#include "codegen/cuda/mma.h"
#include "runtime/kernel.h"

/* An error with `has_failed` set is the skeleton's own, and would come again. */
fpjit_status probe_skeleton(fpjit_context *context, fpjit_device device, const mma_layout *wanted,
                            bool *has_failed, fpjit_error *error);

/* Exports what probing the variants of that kernel will run. */
fpjit_status probes_export(const compilation *job, fpjit_error *error);

/* Tells the job's target of the variants that failed, in this process or in the disk cache. */
void verdicts_recall(compilation *job);
/* Probes those of the kernel's variants that have no verdict, and fails unless all have passed. */
fpjit_status verdicts_require(fpjit_context *context, const fpjit_kernel *kernel,
                              fpjit_error *error);

#endif
