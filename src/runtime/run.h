/* A run whose arguments have passed every check, as a back end gets it. */
#ifndef FPJIT_RUNTIME_RUN_H
#define FPJIT_RUNTIME_RUN_H

#include "ir/lane.h"
#include "runtime/back_end.h"
#include "runtime/tensor.h"

enum { WORKSPACE_ALIGNMENT = 64, MOST_WORDS = WORD_PARAMETERS + PARAMETER_WORDS * MOST_PORTS };

typedef struct bound_run {
    const fpjit_kernel *kernel;
    fpjit_arguments arguments;
    fpjit_batch batch; /* With no batch, its count is 1 and it has no windows. */
    uint32_t draws;    /* That each member of a batch takes. */
    workspace_needs needs;
    extent shapes[MOST_NODES];          /* Of the caller's graph. */
    bound_tensor ports[2 * MOST_PORTS]; /* The inputs, then the outputs. */
    bound_plane planes[MOST_PORT_PLANES];
    uint32_t words[MOST_WORDS];
} bound_run;

/* Checks all but the workspace's size. Tensors must be on the kernel's device, or if `takes_host`
 * in the host's memory. */
fpjit_status run_bind(const fpjit_kernel *kernel, const fpjit_arguments *arguments, bool takes_host,
                      bound_run *run, fpjit_error *error);
/* The rest of fpjit_call. */
fpjit_status run_call(fpjit_context *context, bound_run *run, fpjit_error *error);
fpjit_status run_check_workspace(const bound_run *run, fpjit_error *error);
/* Puts the port's name before the message, if the status is a failure. */
fpjit_status run_blame_port(const fpjit_kernel *kernel, int storage_index, fpjit_status status,
                            fpjit_error *error);

/* Lays out a stored value at `base + used`, and returns the new `used`. Rows of codes that are
 * longer than `row_step` bytes are padded to a multiple of it. */
int64_t storage_place(const storage *s, const extent *shapes, int64_t row_step, uintptr_t base,
                      int64_t used, view planes[PARTS]);

#endif
