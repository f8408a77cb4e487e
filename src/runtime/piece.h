/* Pieces of a tensor that are tensors themselves: slices, and the matrices of a batch. */
#ifndef FPJIT_RUNTIME_PIECE_H
#define FPJIT_RUNTIME_PIECE_H

#include "runtime/tensor.h"

fpjit_status batch_read(const fpjit_batch *given, fpjit_batch *ours, fpjit_error *error);

/* Of each matrix, as the tensor is seen. */
extent window_shape(const fpjit_window *window, const fpjit_tensor *tensor);
/* From the start of one matrix's codes to the next, in bytes. */
int64_t window_code_step(const fpjit_window *window, const fpjit_tensor *tensor);

/* Narrows a bound tensor to its first matrix, and gives each plane its step. `in_product` says that
 * the kernel may read prepacked lines in whole strips. */
fpjit_status window_bind(const fpjit_window *window, const fpjit_tensor *tensor, int64_t count,
                         bool writes, bool in_product, bound_tensor *bound, fpjit_error *error);

/* The plane of the matrix that is so many steps on. */
static inline view plane_of_matrix(const bound_plane *plane, int64_t steps)
{
    view moved = plane->view;
    int64_t whole = steps / plane->step.every;
    moved.address += (uintptr_t)(whole * plane->step.bytes);
    moved.first_line = (uint8_t)((steps - whole * plane->step.every) * plane->step.lines);
    return moved;
}

#endif
