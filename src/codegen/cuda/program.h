/* The passes as GPU work: a list of steps, each one launch of one generated kernel.
 *
 * A step runs one flow, in which each thread has a patch of the matrix. Each op is a lane program
 * or a call into templates/, where patches, cells, runs and tables are defined. */
#ifndef FPJIT_CODEGEN_CUDA_PROGRAM_H
#define FPJIT_CODEGEN_CUDA_PROGRAM_H

#include "codegen/cuda/target.h"
#include "codegen/flow.h"
#include "codegen/hints.h"

enum {
    WARP_LANES = 32,
    GEMM_THREADS = 256,
    PANEL_RUN = 8, /* So many codes are whole bytes at any width. */
    TABLE_BYTES = 16 << 10,
    MOST_STEP_PLANES = 512 /* From CUDA 12.1 on, a kernel's argument may be this large. */
};

/* How an op reaches a plane in device memory. */
typedef struct plane_access {
    int slot;     /* The plane's place among the step's. */
    bool in_runs; /* Otherwise it is used an entry at a time. */
    bool is_prepacked;
    port_alignment alignment;
} plane_access;

/* A flow, with an access for each op. Both are gone after compilation. */
typedef struct cuda_flow {
    const flow *flow;
    const plane_access *accesses;
} cuda_flow;

typedef struct cuda_schedule {
    extent patch;
    int lanes_across, warps_across, threads;
    extent region; /* Its columns may be FPJIT_WHOLE. */
} cuda_schedule;

typedef struct mma_gemm mma_gemm;

typedef struct cuda_gemm {
    const node *node;
    /* A thread block's totals, of which a region takes multiples of `least`. They end at the start
     * of its working bytes in shared memory, with `pitch` to a row. */
    extent tile, least;
    int threads, pitch, working_bytes;
    mma_gemm *mma; /* NULL for the tiled skeleton, which the rest is for. */
    gemm_numerics numerics;
    int depth; /* Of a panel. */
    cuda_flow panels[2], run_scales[2];
    bool is_along_k[2];
    cuda_flow start; /* These three are for SUM_MODELLED. */
    lane_program *step, *promotion;
} cuda_gemm;

typedef struct step_plane {
    int plane;
    int64_t block_columns; /* How many of the step's columns share an entry. Set if rows join. */
} step_plane;

typedef struct cuda_step {
    cuda_flow work;
    frame frame;
    frame terms; /* Of its product's A, or of what it adds up. */
    cuda_gemm *gemm;
    step_plane *planes;
    int plane_count;
    cuda_schedule schedule;
    int shared_bytes;
    /* If not 0, gapless planes whose rows are multiples of `join_unit` may be taken as rows of
     * this length instead. Short and ragged rows then cost nothing. */
    int64_t joined_columns, join_unit;
    bool expects_joining; /* So the hints' rows may be less aligned than the accesses. */
} cuda_step;

/* Of a thread block. Those of its schedule come first, and any others only feed a product. */
int step_threads(const cuda_step *step);

typedef struct cuda_program {
    cuda_target target;
    cuda_step *steps;
    int step_count;
    int word_count;
    bool is_batched;
} cuda_program;

extern const schedule_space cuda_schedules;

/* Whether a region of whole units and multiples of `least` fits the tile, and its tables theirs. */
bool cuda_tile_holds_unit(const pass *p, extent least, extent tile);
bool cuda_allows_unit(const void *target, const fpjit_graph *graph, const pass *p);
/* Flows go to `scratch`, which may be freed once the code is generated. */
cuda_program cuda_program_build(const pass_list *p, const gemm_schedule *schedules,
                                const access_hints *hints, const cuda_target *target, arena *memory,
                                arena *scratch);

typedef struct step_builder {
    flow_context flows;
    const cuda_target *target;
    const access_hints *hints;
    arena *memory;
    cuda_step step;
} step_builder;

/* Gives the flow's planes their places in the step. The flags say whether patches are long enough
 * for runs: along their rows, and across. */
cuda_flow step_add_flow(step_builder *b, const flow *f, bool runs_along, bool runs_across);

/* ---- A kernel's first argument: the sizes, the step's planes, then the run's words ---- */

typedef struct launch_sizes {
    extent shape;
    int64_t depth, tail_columns;
    extent terms;
} launch_sizes;

typedef struct launch_plane {
    uint64_t address;
    extent strides;
} launch_plane;

/* ---- In a batch, the second argument: the members, then a move for each plane ---- */

/* The grid's z has `layers` for each member from the first. */
typedef struct launch_members {
    uint32_t first, layers, draws, unused;
} launch_members;

/* As runtime/tensor.h's plane_step. */
typedef struct launch_move {
    uint64_t indexes;
    int64_t bytes;
    uint32_t every, lines, last_index, unused;
} launch_move;

/* ---- A narrow kernel's last argument, as templates/narrow.cu describes it ---- */

typedef struct launch_stripes {
    uint64_t counters, totals, mark;
    uint32_t length;
} launch_stripes;

#define STEP_NAME "fpjit_step_%d"
#define ZEROS_NAME "fpjit_zeros"

#endif
