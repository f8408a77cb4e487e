/* Groups a flow's ops into the phases, vector loops and buffers of one loop nest. */
#ifndef FPJIT_CODEGEN_CPU_NEST_BUILDER_H
#define FPJIT_CODEGEN_CPU_NEST_BUILDER_H

#include "codegen/cpu/program.h"

/* What all loop nests of one pass are built from. Flows and lane programs go to the flows' memory,
 * and what a run needs to `memory`. */
typedef struct pass_builder {
    flow_context flows;
    const cpu_target *target;
    arena *memory;
} pass_builder;

/* `panel_access` says how the flow stores to PLANE_GEMM, if it does. */
loop_nest *nest_build(const pass_builder *b, const flow *f, access_kind panel_access);

/* For the pass's product. It numbers its functions on from the count. */
gemm_work *gemm_build(const pass_builder *b, const gemm_schedule *schedule, int *function_count);
strip_work *strips_build(const pass_builder *b, const gemm_work *gemm);
/* Whether the flow that fills a grid's panel should have its lanes along K. */
bool grid_panel_is_along_k(const pass_builder *b, const gemm_work *gemm, int side, int64_t run);
grid_panel grid_panel_build(const pass_builder *b, flow *entries, int64_t run, bool along_k);

/* Lowers a grid of prepacked B to one lane program on its planes, for so many columns at a time. */
typedef struct grid_builder {
    lowering low; /* First, so that the hooks find the builder. */
    strip_work *strips;
    prepacked_plane planes[PARTS];
    bool needs_panel;
} grid_builder;

grid_builder *grid_in_registers(const pass_builder *b, strip_work *strips, int columns);
/* NULL if the entry needs more than the planes in strips. */
lane_program *grid_finish(grid_builder *g, lane entry);

#endif
