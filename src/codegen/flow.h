/* The pass IR, which is the same for every device.
 *
 * A flow says what happens at the positions of one matrix. It is a list of ops, each of which comes
 * after those whose results it takes. An op has a result for each of its blocks, and takes results
 * whose blocks are multiples of its own. How positions are shared among threads, and where results
 * wait, is the back end's business. */
#ifndef FPJIT_CODEGEN_FLOW_H
#define FPJIT_CODEGEN_FLOW_H

#include "codegen/lower.h"

typedef enum flow_op_kind {
    FLOW_LOAD,   /* A code for each block, or a table of them, from a plane. */
    FLOW_ADD_UP, /* The sum in pairs of a block of f32s in a plane, for each position. */
    FLOW_MAP,    /* A lane program on each block. */
    FLOW_REDUCE, /* Combines each block's keys into one, which its lane program makes a code. */
    FLOW_MERGE,  /* Combines the keys of each part of a block, and merges them into a plane. */
    FLOW_ROTATE, /* The butterflies of a rotation. */
    FLOW_STORE   /* A code for each block, to a plane. */
} flow_op_kind;

/* One of an op's results. Only a map has more than one: one for each store of its lanes. */
typedef struct flow_value {
    int op, result;
} flow_value;

typedef enum combiner {
    BY_MAXIMUM,
    BY_TOTAL, /* As f64, in any order. */
    BY_PAIRS  /* As f32: neighbours, level by level. It is never merged. */
} combiner;

/* What a sum in pairs takes. */
typedef struct summed_blocks {
    frame terms;
    extent block; /* Of terms. */
    bool flipped; /* Their order is down the columns. */
    int parts;    /* If over 1, a block's sum stops at so many subtrees, side by side. */
} summed_blocks;

typedef struct flow_op {
    flow_op_kind kind;
    extent block;
    bool is_on_grid;    /* Of a map. It works on a grid, even if the blocks are 1 x 1. */
    flow_value *inputs; /* By the slots that a lane program loads. */
    int input_count;
    lane_program *body;
    plane_use use;  /* A reduction has only the bits, which are its keys'. */
    extent entries; /* Of a load of tables: what each block has in the plane. Else 0. */
    combiner combines;
    summed_blocks summed;
    int rotation;
} flow_op;

/* One pass, and what a device wants of its lane programs. */
typedef struct flow_context {
    const pass_list *passes;
    int pass_index;
    lane_traits traits, grid_traits;
    arena *memory;
} flow_context;

typedef struct flow {
    const char *purpose;
    peeled domain;
    frame frame;     /* Of its positions. */
    bool is_on_grid; /* They are a grid's entries, and a piece may start at any of them. */
    extent unit;     /* Pieces of this shape hold whole blocks and whole rotations. */
    flow_op *ops;
    int op_count;

    const flow_context *context; /* The rest is for building it. */
    struct known_grid *grids;
    struct known_rotation *rotations;
    int grid_count, rotation_count;
} flow;

static inline bool flow_op_has_plane(const flow_op *op)
{
    return op->kind == FLOW_LOAD || op->kind == FLOW_ADD_UP || op->kind == FLOW_MERGE ||
           op->kind == FLOW_STORE;
}

static inline flow_value flow_last(const flow *f)
{
    return (flow_value){f->op_count - 1};
}

/* Of a map's result. */
int flow_value_bits(const flow *f, flow_value of);

/* A pass's flow over its elements, and then the small ones that finish its grids. Ends in NULL. */
flow **flows_of_pass(const flow_context *c);

/* These are for the pass's product. They store nothing: the last op has the result. An operand is
 * decoded the way that it lies in memory, so its flow's domain may be flipped. */
flow *flow_of_operand(const flow_context *c, int side);
/* With a column for each of the operand's runs along K, or else a row. */
flow *flow_of_run_grid(const flow_context *c, run_grid which, int64_t run, bool along_k);
extern const char *const run_grid_purposes[RUN_GRIDS];
flow *flow_of_first_sums(const flow_context *c);

/* Either may be NULL. */
void flow_print(const flow *f, text *out);
void flow_print_lanes(const char *purpose, const lane_program *body, text *out);

/* ---- Building ---- */

typedef struct map_builder {
    lowering low; /* First, so that the hooks find the builder. */
    flow *owner;
    flow_op made;
} map_builder;

/* Returns the map on the new flow's positions: one for each such block of the domain. */
map_builder *flow_begin(const flow_context *c, const char *purpose, peeled domain,
                        extent domain_block);
/* A position for each of an operand's runs along K, and each of its rows of A or columns of B. */
map_builder *flow_begin_on_runs(const flow_context *c, const char *purpose, int side, int64_t run,
                                bool along_k);
map_builder *grid_map_begin(flow *f, extent block);
void map_add_result(map_builder *m, lane value);
/* With one last result, unless that is 0. The map is then its flow's last op. */
flow *map_end(map_builder *m, lane value);

flow_value flow_grid(flow *f, const grid *source);
/* A sum whose terms are stored. */
lane map_add_up(map_builder *m, fpjit_value sum);
/* For a reduction whose blocks do not lie whole in a unit. */
void flow_merge(flow *f, fpjit_value reduction, bool flipped, int keys_plane);
void flow_store(flow *f, flow_value codes, plane_use to);

#endif
