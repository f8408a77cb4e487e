/* One kernel on each matrix of some stacks. */
#ifndef FPJIT_OPS_BATCH_H
#define FPJIT_OPS_BATCH_H

#include "runtime/tensor.h"

enum { MOST_STACKS = 4 };

/* A tensor as matrices, one below the other as they are stored. A stack of one serves every run. */
typedef struct stack {
    const char *name;
    int64_t count;
    fpjit_tensor first;
    int64_t steps[PARTS]; /* In bytes, from one matrix to the next. */
    bound_tensor whole;
    bound_plane planes[PARTS];
} stack;

/* It checks all of the tensor's memory, so that no run is refused after another has written. */
fpjit_status stack_open(const fpjit_tensor *tensor, const char *name, int64_t count, bool writes,
                        stack *s, fpjit_error *error);
/* One stored scale may serve a whole stack, but none can be chosen for it. */
fpjit_status stack_check_blocks(const spec *type, int64_t rows, int64_t count, bool chooses,
                                fpjit_error *error);
fpjit_status stacks_check_apart(const stack *written, const stack *read, fpjit_error *error);

/* `arguments` are those of the first run. Draws go on from one result to the next. */
fpjit_status batch_run(fpjit_context *context, const fpjit_kernel *kernel,
                       const fpjit_arguments *arguments, const stack *const *inputs,
                       const stack *output, fpjit_error *error);

#endif
