/* Graph values as lane IR. How lanes reach memory is the caller's business, through `hooks`. */
#ifndef FPJIT_CODEGEN_LOWER_H
#define FPJIT_CODEGEN_LOWER_H

#include "codegen/passes.h"
#include "codegen/summation.h"
#include "ir/arithmetic.h"
#include "ir/definition.h"

/* Planes are matrices in memory. The first three belong to a GEMM's thread: a panel or its totals,
 * and the scales and zero points that it chooses for A. Then each storage has one for each part. */
enum { NO_PLANE = -1, PLANE_GEMM, PLANE_GEMM_SCALES, PLANE_GEMM_ZEROS, PLANE_STORAGES };

static inline int plane_of_part(int storage_index, part which)
{
    return PLANE_STORAGES + PARTS * storage_index + (int)which;
}

static inline int plane_of_codes(int storage_index)
{
    return plane_of_part(storage_index, PART_CODES);
}

static inline int storage_of_plane(int plane)
{
    return (plane - PLANE_STORAGES) / PARTS;
}

static inline part part_of_plane(int plane)
{
    return (part)((plane - PLANE_STORAGES) % PARTS);
}

/* A plane as a lane program sees it. */
typedef struct plane_use {
    int plane;
    bool flipped;        /* The program's rows are the plane's columns. */
    bool crosses_memory; /* The program's rows do not run the way the plane is stored. */
    int bits;            /* That a code takes in memory. */
} plane_use;

static inline int plane_of_value(const pass_list *p, fpjit_value stored)
{
    return plane_of_part(p->storage_of[stored], stored_part(p, stored));
}

typedef enum grid_kind {
    GRID_STORED,  /* Codes in a plane. */
    GRID_CHOSEN,  /* A reduction that this pass does. */
    GRID_FORMULA, /* A value that this pass works out from other grids. */
    GRID_VALUE    /* The values of a tensor of any spec, such as a bias. It has no codes. */
} grid_kind;

/* A matrix with one entry for each block of the program's positions. */
typedef struct grid {
    grid_kind kind;
    int plane;
    fpjit_value value;
    bool flipped;
    extent block;
    format entry;
    int tensor_plane; /* Of the tensor scale that multiplies its entries, or 0. */
} grid;

typedef struct lowering lowering;

typedef struct lower_hooks {
    lane (*load)(lowering *low, plane_use use);
    /* Each position gets its block's entry. Only scales have forms other than themselves. */
    lane (*spread)(lowering *low, const grid *source, scale_form form);
    /* The butterflies of a rotation along the lanes, on a tensor's f32 values. */
    lane (*butterflies)(lowering *low, fpjit_value tensor, bool flipped, int length);
    /* The value at an index into the table of each position's block. */
    lane (*look_up)(lowering *low, peeled tables, extent block, lane index);
    /* If set, it stands in for lane_decode. */
    lane (*decode)(lowering *low, const format *f, lane code);
} lower_hooks;

struct lowering {
    const pass_list *passes;
    int pass_index;
    lane_program *l;
    const lower_hooks *hooks;
    lane *codes, *values; /* For each node, plain and flipped. */
};

static inline const node *node_at(const lowering *low, fpjit_value value)
{
    return &low->passes->graph->nodes[value];
}

lowering lowering_start(const pass_list *p, int pass_index, const lower_hooks *hooks,
                        lane_traits traits, arena *memory);

lane lower_code(lowering *low, fpjit_value value, bool flipped);
lane lower_value(lowering *low, fpjit_value value, bool flipped);
/* The value in that type. A number is rounded to it only once. */
lane lower_value_as(lowering *low, fpjit_value value, bool flipped, lane_type type);
/* The value before its scale. */
lane lower_element(lowering *low, fpjit_value value, bool flipped);
/* An integer's code as an i32, less its zero point. */
lane lower_steps(lowering *low, fpjit_value value, bool flipped);

/* For a storage's plane. */
plane_use plane_use_of(const pass_list *p, int plane, bool flipped);
/* Loads a code, without whatever else its container holds. */
lane lower_load(lowering *low, plane_use use, const format *f);

bool grid_equal(const grid *a, const grid *b);
/* The codes of a value that has an entry for each such block. */
grid lower_grid(const lowering *low, fpjit_value value, bool flipped, extent block);
/* For a part that the value's type has, other than its codes. */
grid lower_part(const lowering *low, fpjit_value value, bool flipped, part which);
/* The same for what a pass stores. Returns false if that has no such part. */
bool lower_result_part(const lowering *low, const pass_result *result, part which, grid *source);
/* Whether only this pass's visit to the elements can give it. */
bool grid_needs_elements(const lowering *low, const grid *source);

/* These are for programs with a position for each block. All but the second give codes. */
lane lower_grid_code(lowering *low, const grid *source);
lane lower_grid_form(lowering *low, const grid *source, lane code, scale_form form);
lane lower_reduction(lowering *low, fpjit_value value, bool flipped);
lane lower_merged_result(lowering *low, const pass_result *reduction);
lane lower_formula(lowering *low, const node *n, bool flipped);

/* What a panel holds of an operand. */
lane lower_panel(lowering *low, const node *gemm, int side, bool flipped);

/* What applies to the sum of a run along K. A scale is what one unit of an integer operand is
 * worth. A zero is the i32 that turns a panel's entry into the operand's integer. */
typedef enum run_grid { A_SCALES, B_SCALES, A_ZEROS, B_ZEROS, B_REMAINDERS, RUN_GRIDS } run_grid;

static inline int run_grid_side(run_grid which)
{
    return which == A_SCALES || which == A_ZEROS ? GEMM_A : GEMM_B;
}

/* With a position for each of the operand's runs, or with one for each block if `by_blocks`. */
lane lower_run_grid(lowering *low, const node *gemm, run_grid which, bool flipped, bool by_blocks);
/* The sum with which a result starts, if it starts from C. */
lane lower_gemm_start(lowering *low, const node *gemm);
/* The code of a GEMM's result, from the total in PLANE_GEMM. */
lane lower_gemm_result(lowering *low, const node *gemm);

/* The two programs of SUM_MODELLED. All slots are 32 bits, and each stores to its first. A step's
 * factors come in pairs: A's, then B's. */
enum { STEP_SUM, STEP_K, STEP_FACTORS };
enum { PROMOTION_TOTAL, PROMOTION_SUM, PROMOTION_SCALES };
/* If the factors are in range, it is NULL unless that makes it faster. */
lane_program *lower_gemm_step(const fpjit_graph *graph, const node *gemm, bool are_in_range,
                              lane_traits traits, arena *memory);
lane_program *lower_gemm_promotion(const gemm_numerics *numerics, lane_traits traits,
                                   arena *memory);

#endif
