/* The passes as GPU work: a list of steps, each one launch of one generated kernel.
 *
 * A step is a flow: moves that say what one thread does with its patch of the matrix. Each move is
 * a lane program or a call into templates/, where patches, cells, runs and tables are defined. A
 * move comes after those whose results it takes. The flow is the same under any schedule. */
#ifndef FPJIT_CODEGEN_CUDA_PROGRAM_H
#define FPJIT_CODEGEN_CUDA_PROGRAM_H

#include "codegen/cuda/target.h"
#include "codegen/lower.h"

enum {
    WARP_LANES = 32,
    GEMM_THREADS = 256,
    PANEL_RUN = 8, /* So many codes are whole bytes at any width. */
    TABLE_BYTES = 16 << 10,
    MOST_STEP_PLANES = 512 /* From CUDA 12.1 on, a kernel's argument may be this large. */
};

typedef enum move_kind {
    MOVE_LOAD,        /* A code for each block, from a plane. */
    MOVE_LOAD_TOTALS, /* Of the step's GEMM. */
    MOVE_MAP,         /* A lane program on each block. */
    MOVE_REDUCE,      /* The largest key of each block, which its lane program makes a code. */
    MOVE_MERGE,       /* The largest key of each part of a block, merged into a plane. */
    MOVE_ROTATE,      /* The butterflies of a rotation. */
    MOVE_STORE        /* A code for each block, to a plane. */
} move_kind;

/* One of a move's results. Only a map has more than one: one for each store of its lanes. */
typedef struct outlet {
    int move, result;
} outlet;

typedef struct move {
    move_kind kind;
    extent block;
    int bits;       /* Of a code in memory, or of a key. */
    outlet *inputs; /* By the slots that a lane program loads. */
    int input_count;
    lane_program *body;
    int slot;     /* The plane's place among the step's. */
    bool across;  /* The plane's rows in memory are the flow's columns. */
    bool in_runs; /* Otherwise it is used an entry at a time. */
    bool sums;    /* Its keys are added as f64. */
    int rotation;
    layout hints;
} move;

static inline bool move_has_plane(const move *m)
{
    return m->kind == MOVE_LOAD || m->kind == MOVE_MERGE || m->kind == MOVE_STORE;
}

typedef struct flow {
    move *moves;
    int move_count;
} flow;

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
    int depth;                     /* Of a panel. */
    flow panels[2], run_scales[2]; /* The result of each is its last move's. */
    bool is_along_k[2];
    flow start; /* These three are for SUM_MODELLED. */
    lane_program *step, *promotion;
} cuda_gemm;

typedef struct step_plane {
    int plane;
    int64_t block_columns; /* How many of the step's columns share an entry. Set if rows join. */
} step_plane;

typedef struct cuda_step {
    peeled domain;
    extent domain_block; /* The step has one position for each such block of the domain. */
    extent unit;
    flow flow; /* Its lane programs are gone after compilation. */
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

typedef struct cuda_program {
    cuda_target target;
    cuda_step *steps;
    int step_count;
    int word_count;
} cuda_program;

extern const schedule_space cuda_schedules;

/* Whether a region of whole units and multiples of `least` fits the tile, and its tables theirs. */
bool cuda_tile_holds_unit(const pass *p, extent least, extent tile);
bool cuda_allows_unit(const void *target, const fpjit_graph *graph, const pass *p);
/* Lane programs go to `scratch`, which may be freed once the code is generated. */
cuda_program cuda_program_build(const pass_list *p, const fusion_request *request,
                                const cuda_target *target, arena *memory, arena *scratch);

/* ---- A kernel's first argument: the sizes, the step's planes, then the run's words ---- */

typedef struct launch_sizes {
    extent shape;
    int64_t depth, tail_columns;
} launch_sizes;

typedef struct launch_plane {
    uint64_t address;
    extent strides;
} launch_plane;

#define STEP_NAME "fpjit_step_%d"

#endif
