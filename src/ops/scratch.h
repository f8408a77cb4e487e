/* Tensors that a call of several kernels keeps between them, on one device. */
#ifndef FPJIT_OPS_SCRATCH_H
#define FPJIT_OPS_SCRATCH_H

#include "ops/one_line.h"

enum { MOST_SCRATCH_TENSORS = 12 };

typedef struct scratch {
    fpjit_context *context;
    fpjit_device device;
    fpjit_stream stream;
    int count;
    fpjit_spec specs[MOST_SCRATCH_TENSORS];
    fpjit_tensor tensors[MOST_SCRATCH_TENSORS];
} scratch;

/* It is on x's GPU, or else on the context's device. NULL if memory runs out. */
scratch *scratch_create(fpjit_context *context, const fpjit_tensor *x, fpjit_stream stream);
/* It waits for the stream first. Returns the status, or a fault that the wait brings to light. */
fpjit_status scratch_finish(scratch *s, fpjit_status status, fpjit_error *error);

/* The view lasts as long as the scratch, which does not hold the spec's table or definition. */
fpjit_status scratch_dense(scratch *s, spec type, extent shape, fpjit_tensor *out,
                           fpjit_error *error);
/* The same for a sheet: an unscaled tensor whose entries have whole bytes, so that it can be cut.
 */
fpjit_status scratch_sheet(scratch *s, format entry, extent shape, fpjit_tensor *out,
                           fpjit_error *error);
fpjit_tensor sheet_window(fpjit_tensor sheet, extent first, extent shape);

/* Of the same spec, code for code. */
fpjit_status scratch_copy(scratch *s, const fpjit_tensor *from, const fpjit_tensor *to,
                          fpjit_error *error);

#endif
