/* Builds flows: the lowering's hooks, as moves. */
#ifndef FPJIT_CODEGEN_CUDA_FLOW_H
#define FPJIT_CODEGEN_CUDA_FLOW_H

#include "codegen/cuda/program.h"

typedef struct known_grid known_grid;

typedef struct flow_builder {
    const pass_list *passes;
    int pass_index;
    lane_traits traits;
    arena *memory, *scratch;
    cuda_step *step;
    flow *flow;
    bool has_runs[2]; /* Whether patches are long enough for runs: along their rows, and across. */
    known_grid *grids;
    int grid_count;
} flow_builder;

typedef struct map_builder {
    lowering low; /* First, so that the hooks find the builder. */
    flow_builder *owner;
    move made;
} map_builder;

void flow_begin(flow_builder *b, flow *made, bool runs_along, bool runs_across);

map_builder *map_begin(flow_builder *b, extent block);
/* Returns the number of the result. */
int map_result(map_builder *m, lane value);
/* Returns the number of the move. */
int map_end(map_builder *m);

outlet flow_grid(flow_builder *b, const grid *source);
/* The codes of a reduction whose blocks lie whole in a region. */
outlet flow_reduce(flow_builder *b, fpjit_value reduction, bool flipped);
/* For those that do not: merges each region's keys into a plane. */
void flow_merge(flow_builder *b, fpjit_value reduction, bool flipped, int keys_plane);
void flow_store(flow_builder *b, outlet codes, int plane, bool flipped);

#endif
