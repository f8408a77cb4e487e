/* The tuner's winners: in the context, and a file each in its cache directory. cache/README.md
 * gives the format. */
#ifndef FPJIT_RUNTIME_TUNING_H
#define FPJIT_RUNTIME_TUNING_H

#include "runtime/kernel.h"

/* An entry's line up to its schedule, in the job's scratch memory. */
const char *tuning_key(compilation *job, const gemm_case *product);
/* False if the product has no entry, or its schedule is not legal in this version. */
bool tuning_recall(compilation *job, const gemm_case *product, gemm_schedule *found);
fpjit_status tuning_record(fpjit_context *context, const char *key, const char *schedule,
                           fpjit_error *error);
/* Only those in the context. */
void tuning_forget(fpjit_context *context);

#endif
