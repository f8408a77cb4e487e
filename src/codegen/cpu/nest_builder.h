/* Turns lane programs into the phases, vector loops and buffers of one loop nest. */
#ifndef FPJIT_CODEGEN_CPU_NEST_BUILDER_H
#define FPJIT_CODEGEN_CPU_NEST_BUILDER_H

#include "codegen/cpu/program.h"

typedef struct loop_builder loop_builder;

typedef struct nest_builder {
    const pass_list *passes;
    int pass_index;
    const cpu_target *target;
    arena *memory, *scratch;
    loop_nest *loop_nest;
    phase *prologue; /* Decodes stored grids before anything is written over them. */
    loop_builder **grids;
    int grid_count;
} nest_builder;

struct loop_builder {
    lowering low; /* First, so that the hooks find the builder. */
    nest_builder *owner;
    phase *phase;
    vector_loop *vector_loop;
    vector_loop **after; /* Vector loops that carry its results across to memory. */
    int after_count;
    grid source; /* The rest is for a vector loop that computes a grid. */
    lane code;
    int buffers[SCALE_FORMS]; /* Each is one more than the buffer of that form, or 0. */
};

void nest_begin(nest_builder *b, peeled domain, extent domain_block, extent unit);
loop_nest *nest_end(nest_builder *b);

/* A vector loop with a phase of its own, over every position of the loop nest. */
loop_builder *elements_begin(nest_builder *b);
void elements_store(loop_builder *s, plane_use use, access_kind access, lane value);
void elements_end(loop_builder *s);

/* The vector loop that has a grid's code, or a reduction's, for each block of a region. */
loop_builder *nest_grid(nest_builder *b, const grid *source);
loop_builder *nest_reduce(nest_builder *b, fpjit_value reduction, bool flipped);
void grid_store(loop_builder *s, int plane, bool flipped, int bits);
void grid_store_value(loop_builder *s, plane_use use, lane value);
/* For those results whose blocks do not fit a region: takes all their keys in one vector loop, and
 * merges each region's into their planes. */
void nest_reduce_partly(nest_builder *b, const pass_result *results, int count);

/* For the product of the builder's pass. It numbers its functions on from the count. */
gemm_work *gemm_build(nest_builder *b, int *function_count);
strip_work *strips_build(nest_builder *b, const gemm_work *gemm);
/* `along_k` gets whether its lanes run along K. */
loop_builder *grid_panel_begin(nest_builder *b, const gemm_work *gemm, int side, int64_t run,
                               bool *along_k);
grid_panel grid_panel_end(loop_builder *s, int64_t run, bool along_k, lane entry);

#endif
