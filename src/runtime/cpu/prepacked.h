/* Prepacked planes on the CPU: strips that are already transposed, as codegen/cpu/gemm.h lays them
 * out, after one line whose first byte says whether any entry is NaN or infinite. */
#ifndef FPJIT_RUNTIME_CPU_PREPACKED_H
#define FPJIT_RUNTIME_CPU_PREPACKED_H

#include "runtime/cpu/copies.h"

/* These two are the back end's prepack_calls. The view's rows are whole strips. */
int64_t prepacked_view(const spec *type, part which, extent lines, view *strips);
fpjit_status prepacked_make(fpjit_tensor *lines, fpjit_tensor *made, fpjit_error *error);

/* A view's strips lie along whichever axis has a stride. */
static inline int64_t prepacked_strip_bytes(const view *strips)
{
    return (strips->strides.rows + strips->strides.columns) / 8;
}

/* As view_gather. */
void prepacked_gather(const view *from, window piece, tile_buffer to);

#endif
