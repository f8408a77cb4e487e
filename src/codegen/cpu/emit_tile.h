/* Between the files that emit the GEMM micro-kernel. */
#ifndef FPJIT_CODEGEN_CPU_EMIT_TILE_H
#define FPJIT_CODEGEN_CPU_EMIT_TILE_H

#include "codegen/cpu/emit.h"

typedef struct tile_emitter {
    writer *w;
    const cpu_target *target;
    const gemm_work *gemm;
    int rows;
    bool sums_columns; /* After those rows comes one of ones. */
    bool takes_bf16;
    llvm_type row_type; /* A whole row of the tile, which LLVM splits into registers. */
    int64_t entry_bytes;
    operand arguments, pitch, segments, segment;
    operand first_k, first_of_a;        /* Of the slice. */
    operand first;                      /* The segment's first entry of B. */
    operand column;                     /* Of the row's first, in the tile. */
    operand a, ones;                    /* Where A's entry would be that goes with B's first. */
    operand sums[MOST_TILE_ROWS + 1];   /* Variables. */
    operand chains[MOST_TILE_ROWS + 1]; /* The 16-bit sums of DOT_SHORT_QUADS. */
    plane_reader planes;
    strip_reader strips;
} tile_emitter;

operand tile_needs_exact(const tile_emitter *t);
/* The segment's sums as they are before its entry `first`. */
void tile_start_sums(const tile_emitter *t, operand first);
/* The k-th of `count` in one turn of a loop. A is first multiplied by 2^rebias. */
void tile_add_outer_product(tile_emitter *t, operand index, int k, int count, operand right,
                            int rebias);
/* `place` counts the segment among those of its group. */
void tile_add_in_registers(tile_emitter *t, operand first, operand length, int place);

#endif
