/* Turns lane programs into the phases, stages and buffers of one sweep. */
#ifndef FPJIT_CODEGEN_CPU_SWEEP_BUILDER_H
#define FPJIT_CODEGEN_CPU_SWEEP_BUILDER_H

#include "codegen/cpu/program.h"

typedef struct stage_builder stage_builder;

typedef struct sweep_builder {
    const plan *plan;
    int pass_index;
    const cpu_target *target;
    arena *memory, *scratch;
    sweep *sweep;
    phase *prologue; /* Decodes stored grids before anything is written over them. */
    stage_builder **grids;
    int grid_count;
} sweep_builder;

struct stage_builder {
    lowering low; /* First, so that the hooks find the builder. */
    sweep_builder *owner;
    phase *phase;
    stage *stage;
    stage **after; /* Stages that carry its results across to memory. */
    int after_count;
    grid source; /* The rest is for a stage that computes a grid. */
    lane code;
    int buffers[SCALE_FORMS]; /* Each is one more than the buffer of that form, or 0. */
};

void sweep_begin(sweep_builder *b, peeled domain, extent domain_block, extent unit);
sweep *sweep_end(sweep_builder *b);

/* A stage with a phase of its own, over every position of the sweep. */
stage_builder *elements_begin(sweep_builder *b);
void elements_store(stage_builder *s, plane_use use, access_kind access, lane value);
void elements_end(stage_builder *s);

/* The stage that has a grid's code, or a reduction's, for each block of a region. */
stage_builder *sweep_grid(sweep_builder *b, const grid *source);
stage_builder *sweep_reduce(sweep_builder *b, fpjit_value reduction, bool flipped);
void grid_store(stage_builder *s, int plane, bool flipped, int bits);
void grid_store_value(stage_builder *s, plane_use use, lane value);
/* For those results whose blocks do not fit a region: takes all their keys in one stage, and merges
 * each region's into their planes. */
void sweep_reduce_partly(sweep_builder *b, const pass_result *results, int count);

/* For the product of the builder's pass. It numbers its functions on from the count. */
gemm_work *gemm_build(sweep_builder *b, int *function_count);
strip_work *strips_build(sweep_builder *b, const gemm_work *gemm);
/* `along_k` gets whether its lanes run along K. */
stage_builder *grid_panel_begin(sweep_builder *b, const gemm_work *gemm, int side, int64_t run,
                                bool *along_k);
grid_panel grid_panel_end(stage_builder *s, int64_t run, bool along_k, lane entry);

#endif
