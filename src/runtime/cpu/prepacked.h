/* Prepacked codes on the CPU: strips that are already transposed, as codegen/cpu/gemm.h lays them
 * out, after one line whose first byte says whether any code is NaN or infinite. */
#ifndef FPJIT_RUNTIME_CPU_PREPACKED_H
#define FPJIT_RUNTIME_CPU_PREPACKED_H

#include "runtime/cpu/copies.h"

/* For lines along K, from address 0. The view's rows are whole strips. Returns the size in bytes.
 */
int64_t prepacked_view(extent shape, const format *f, view *strips);
/* Replaces a tensor's dense codes, which came from fpjit_memory_allocate. */
fpjit_status prepacked_make(fpjit_tensor *lines, fpjit_error *error);

/* The line's word in the strip's row for this k, which must start a word. */
const char *prepacked_words(const view *strips, int64_t line, int64_t k);
bool prepacked_has_special(const view *strips);
/* As view_gather. */
void prepacked_gather(const view *from, window piece, tile_buffer to);

#endif
