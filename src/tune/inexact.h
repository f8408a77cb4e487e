/* The tuner's bench on a device whose schedules differ in their last bits, as a GPU's do. Outputs
 * are held against those of the back end's reference schedule by value. */
#ifndef FPJIT_TUNE_INEXACT_H
#define FPJIT_TUNE_INEXACT_H

#include "tune/bench.h"

/* For a bench that has its ports. It runs the reference. */
fpjit_status inexact_start(tune_bench *bench, const compilation *job, fpjit_error *error);
void inexact_free(tune_bench *bench);

fpjit_status inexact_check(tune_bench *bench, const fpjit_kernel *kernel, fpjit_error *error);
fpjit_status inexact_run(const tune_bench *bench, const fpjit_kernel *kernel,
                         const fpjit_arguments *arguments, double *seconds, fpjit_error *error);

#endif
