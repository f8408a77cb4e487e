/* A product on the tensor cores, as the skeletons' templates need it. The instruction's first
 * operand is called x, and its second y. */
#ifndef FPJIT_CODEGEN_CUDA_MMA_H
#define FPJIT_CODEGEN_CUDA_MMA_H

#include "codegen/cuda/mma_numerics.h"
#include "codegen/cuda/program.h"

enum { TILE_ROW_BYTES = 128, WGMMA_MULTIPLIERS = 256, WGMMA_LINES = 128 /* Of x, at least. */ };

/* A schedule's settings. */
typedef struct mma_shape {
    mma_skeleton kind;
    extent tile;
    extent warps; /* That multiply: down x, and across y. */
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
    const char *templates[2], *function;
    const char *argument; /* The type of the kernel's last one, if it has one of its own. */
} mma_skeleton_row;

extern const mma_skeleton_row mma_skeletons[MMA_SKELETONS];

typedef enum table_role { TABLE_SCALES, TABLE_ZEROS, TABLE_FOLDS, TABLE_CHOICES } table_role;
enum { TABLE_ROLES = TABLE_CHOICES + 1 };
extern const char *const mma_table_names[TABLE_ROLES];

/* A word for each of `lines`, which so many of the operand's share, and each of `slots` blocks
 * along K. With no slots, there is none. */
typedef struct mma_table {
    int lines, sharing, slots, offset;
    int64_t run;
} mma_table;

typedef enum mma_route {
    ROUTE_DIRECT,    /* Copied into its tile as it is. */
    ROUTE_STAGED,    /* Copied into a ring, and decoded from there. */
    ROUTE_REGISTERS, /* Loaded one tile ahead: it is computed, wide, or has no room for a ring. */
    ROUTE_HELD,      /* Copied as it is, and decoded into fragments by the threads that multiply. */
    ROUTE_SLABS      /* The same, if it is prepacked. */
} mma_route;

static inline bool route_is_held(mma_route route)
{
    return route == ROUTE_HELD || route == ROUTE_SLABS;
}

/* How an operand gets to the tensor cores. Places are offsets in shared memory. */
typedef struct mma_supply {
    mma_route route;
    const storage *source; /* NULL if it is computed. */
    bool is_along_k;       /* Whether a row of its tile is a line. */
    bool turns;            /* Its rows in memory are its tile's columns. */
    extent patch;          /* That a thread takes at a time. */
    int lines, pitch;      /* The second is in bytes, for ROUTE_HELD. */
    int tiles, tile_bytes, ring, ring_bytes;
    mma_table tables[TABLE_ROLES];
} mma_supply;

typedef struct mma_layout {
    mma_shape shape;
    mma_numerics numerics;
    mma_supply supplies[2];
    int x;         /* The side that is x. */
    int depth;     /* Of a tile. */
    int interval;  /* Sums promote only at multiples of this. 0 if it is no multiple of a step. */
    int wave;      /* The lines of y that a thread has sums for at one time. */
    extent least;  /* What a region's sides are multiples of. */
    int slices;    /* The regions of a tile, one below the other. */
    int pitch;     /* Of the totals. */
    int registers; /* Of a thread's sums and totals. */
    int multipliers, multiplier_registers, feeder_registers;
    bool parks_totals, keeps_last_sums, checks_scales, polls_scales;
    int polls, last_poll, tally, mbarriers, shared_bytes;
} mma_layout;

static inline bool mma_takes_off_zeros(const mma_numerics *n)
{
    return n->sides[GEMM_A].defers_zeros || n->sides[GEMM_B].defers_zeros;
}

static inline bool mma_has_x_in_registers(const mma_layout *made)
{
    return made->shape.kind != MMA_WARPGROUPS || made->supplies[made->x].route == ROUTE_HELD ||
           made->numerics.sides[!made->x].defers_zeros;
}

/* A number below 32 for the skeleton and its kind of instruction: on f16, bf16, FP8 or integers,
 * and with x in registers or not. */
static inline int mma_variant(const mma_layout *made)
{
    const mma_numerics *n = &made->numerics;
    return 4 * ((int)made->shape.kind + !mma_has_x_in_registers(made)) +
           (n->bits == 8 ? 2 + n->sums_integers : n->sides[GEMM_A].type == MMA_BF16);
}

/* NULL unless the step has a product on the tensor cores. */
const mma_layout *step_layout(const cuda_step *step);

/* How many thread blocks of a narrow kernel a multiprocessor is sure to hold. */
int mma_resident_blocks(const mma_layout *made, int shared_bytes, const cuda_target *target);

/* False for the tiled skeleton. */
bool mma_shape_of(const gemm_schedule *s, mma_shape *shape);
/* Fails, with the limit, if the shape does not suit the product. */
fpjit_status mma_layout_of(const gemm_case *product, const mma_shape *shape, mma_layout *layout,
                           fpjit_error *error);

/* Two codes to two elements of a tile, with one instruction for both at each step. Its stores are
 * below, and then a multiplier and an addend for each fused operation on the pair. */
enum { PAIR_CODES, PAIR_FOLD, PAIR_MINUS_ZERO, PAIR_CHOICE, PAIR_PLACE };
enum { PAIR_FIRST, PAIR_SECOND, PAIR_DOUBTS, PAIR_STEPS };

typedef struct pair_decoder {
    lane_program *body;
    const char *native; /* If set, the hardware converts the first store from this format. */
    bool by_values;     /* The first two stores are f32s. Otherwise the first is the pair. */
    /* If set, it gives the f32 of one entry of a table, in which the codes are first looked up. */
    lane_program *entry;
    /* A fold is usual if its magnitude's code is in this range. The last two steps may then be one.
     */
    uint32_t least_fold, end_fold;
    bool merges_fold;
    int highest_place; /* At which it takes codes, in their halves. */
} pair_decoder;

/* The value times 2^-shift. */
lane mma_shifted(lane_program *l, lane value, int shift);
/* A held side is decoded by whole warps. */
pair_decoder pair_decoder_build(const mma_side *side, bool is_held, lane_traits traits,
                                arena *memory);
/* Of a tabulated side, or of its elements. */
int mma_code_bits(const mma_side *side);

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
