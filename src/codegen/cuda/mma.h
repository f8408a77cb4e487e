/* A product on the tensor cores, as templates/feed.cu, sums.cu, mma.cu and wgmma.cu need it. */
#ifndef FPJIT_CODEGEN_CUDA_MMA_H
#define FPJIT_CODEGEN_CUDA_MMA_H

#include "codegen/cuda/mma_numerics.h"
#include "codegen/cuda/program.h"

enum { TILE_ROW_BYTES = 128, WGMMA_MULTIPLIERS = 256 };

/* A schedule's settings. */
typedef struct mma_shape {
    mma_skeleton kind;
    extent tile;
    extent warps; /* That multiply one share of K. */
    int stages, split;
    int threads, feeders;
} mma_shape;

/* All that sets one tensor-core skeleton apart, but for its layout and its numerics. Each has a
 * tile, a number of stages, and a last knob of its own. */
typedef struct mma_skeleton_row {
    skeleton skeleton; /* First, so that a schedule leads to its row. */
    const char *needs; /* The GPUs that have its instruction. */
    extent least_tile;
    const setting *usual_tiles; /* Largest first, and then zeros. */
    setting (*usual_last)(const gemm_case *product, extent tile);
    void (*read_last)(setting last, mma_shape *shape);
    fpjit_status (*check_last)(const mma_shape *shape, fpjit_error *error);
    const char *template, *call;
    bool takes_tensor_maps;
    const char *probe_schedule;
} mma_skeleton_row;

extern const mma_skeleton_row mma_skeletons[MMA_SKELETONS];

typedef enum table_role { TABLE_SCALES, TABLE_ZEROS, TABLE_FOLDS } table_role;
enum { TABLE_ROLES = TABLE_FOLDS + 1 };
extern const char *const mma_table_names[TABLE_ROLES];

/* A word for each of `lines` and each of `slots` blocks along K. With no slots, there is none. */
typedef struct mma_table {
    int lines, slots, offset;
    int64_t run;
} mma_table;

typedef enum mma_route {
    ROUTE_DIRECT,    /* Copied into its tile as it is. */
    ROUTE_STAGED,    /* Copied into a ring, and decoded from there. */
    ROUTE_REGISTERS, /* Loaded one tile ahead: it is computed, wide, or has no room for a ring. */
    ROUTE_SLABS      /* Prepacked, and decoded into fragments. */
} mma_route;

/* How an operand gets to the tensor cores. Places are offsets in shared memory. */
typedef struct mma_supply {
    mma_route route;
    const storage *source; /* NULL if it is computed. */
    bool is_along_k;       /* Whether a row of its tile is a line. */
    bool turns;            /* Its rows in memory are its tile's columns. */
    extent patch;          /* That a thread takes at a time. */
    int lines;
    int tiles, tile_bytes, ring, ring_bytes;
    mma_table tables[TABLE_ROLES];
} mma_supply;

typedef struct mma_layout {
    mma_shape shape;
    mma_numerics numerics;
    mma_supply supplies[2];
    int depth;     /* Of a tile, with all its shares. */
    int interval;  /* Sums promote only at multiples of this. 0 if it is no multiple of a step. */
    extent least;  /* What a region's sides are multiples of. */
    int pitch;     /* Of the totals. */
    int registers; /* Of a thread's sums and totals. */
    bool parks_totals, checks_scales;
    int polls, last_poll, mbarriers, shared_bytes;
} mma_layout;

/* A number below 32 for the skeleton and its kind of instruction: f16, bf16, FP8 or integers. */
static inline int mma_variant(const mma_layout *made)
{
    const mma_numerics *n = &made->numerics;
    return 4 * (int)made->shape.kind +
           (n->bits == 8 ? 2 + n->sums_integers : n->sides[GEMM_A].type == MMA_BF16);
}

/* False for the tiled skeleton. */
bool mma_shape_of(const gemm_schedule *s, mma_shape *shape);
/* Fails, with the limit, if the shape does not suit the product. */
fpjit_status mma_layout_of(const gemm_case *product, const mma_shape *shape, mma_layout *layout,
                           fpjit_error *error);

/* Two codes to two elements of a tile, with one instruction for both at each step. Its stores are
 * below, and then a multiplier and an addend for each fused operation on the pair. */
enum { PAIR_CODES, PAIR_FOLD, PAIR_MINUS_ZERO };
enum { PAIR_FIRST, PAIR_SECOND, PAIR_DOUBTS, PAIR_STEPS };

typedef struct pair_decoder {
    lane_program *body;
    const char *native; /* If set, the hardware converts the first store from this format. */
    bool by_values;     /* The first two stores are f32s. Otherwise the first is the pair. */
} pair_decoder;

/* The value times 2^-shift. */
lane mma_shifted(lane_program *l, lane value, int shift);
pair_decoder pair_decoder_build(const mma_side *side, lane_traits traits, arena *memory);

/* Each flow's results are its last op's. Those of a panel are an element, or what its pair
 * decoder loads. If the operand is stored, the first op of its panel loads the codes. */
typedef struct mma_flows {
    cuda_flow panel, tables[TABLE_ROLES];
    cuda_flow values; /* For a side that may underflow. */
    pair_decoder pairs;
} mma_flows;

struct mma_gemm {
    mma_layout layout;
    mma_flows flows[2];
    int slots[2]; /* Of each stored operand's codes, among the step's planes. */
};

/* NULL for the tiled skeleton. */
mma_gemm *mma_gemm_build(step_builder *b, const node *gemm, const gemm_schedule *schedule);

#endif
