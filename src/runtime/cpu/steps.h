/* The CPU's runs: a program's steps in turn, for each member of a batch. */
#ifndef FPJIT_RUNTIME_CPU_STEPS_H
#define FPJIT_RUNTIME_CPU_STEPS_H

#include "runtime/cpu/state.h"
#include "runtime/run.h"

/* The back end's own three. */
workspace_needs steps_measure(const fpjit_kernel *kernel, const extent *shapes, int64_t members);
fpjit_status steps_run(const bound_run *bound, fpjit_error *error);
fpjit_status steps_call(fpjit_context *context, bound_run *bound, fpjit_error *error);

#endif
