/* Sums in pairs that generated code does not do. */
#ifndef FPJIT_RUNTIME_CPU_SUMS_H
#define FPJIT_RUNTIME_CPU_SUMS_H

#include "codegen/flow.h"
#include "runtime/cpu/copies.h"

/* From f32 terms of that shape, for a piece of the grid of sums. */
void view_add_up(const view *terms, extent shape, const summed_blocks *summed, window piece,
                 tile_buffer to);

#endif
