/* How a GEMM adds up on a target. It depends on the operands' specs and the target's instructions
 * alone, and so settles every bit of the result before a schedule is chosen. */
#ifndef FPJIT_CODEGEN_SUMMATION_H
#define FPJIT_CODEGEN_SUMMATION_H

#include "codegen/schedule.h"
#include "ir/lane.h"

/* Integers add exactly over each run of constant scales. */
typedef enum summation {
    SUM_VALUES,      /* Decoded values, in k order. */
    SUM_INTEGERS,    /* Bare integers; scales are constant along K and apply to the f64 total. */
    SUM_VALUE_RUNS,  /* Integers times powers of two, which leave each run's sum exact. */
    SUM_SCALED_RUNS, /* Bare integers; each run's sum is scaled as it is added to the total. */
    SUM_MODELLED     /* By the lane programs of a bit-defined accumulator. */
} summation;

typedef struct gemm_numerics {
    summation summation;
    int sum_bits, total_bits; /* Of floats, unless the sum is of dot products. */
    int64_t runs[2];          /* Lengths along K of each side's blocks. */
    int64_t exact_terms;      /* How many integer products a 32-bit sum holds exactly. */
    int64_t longest_run;      /* That can be added exactly at all. */
    int64_t promote;          /* Or FPJIT_WHOLE. */
    bool scales_runs;         /* Each side's scale applies to a sum as that joins the total. */
    bool starts_from_c;       /* If alpha and beta turn out to be 1. */
    int group;                /* Neighbours along K that one step takes. */
    dot_kind dot;
    /* Added to each side's integers, to bring them into the instruction's range. */
    int offsets[2];
    /* That side's panel keeps its zero points in. Sums of the other side then take them out. */
    bool keeps_zeros[2];
    bool has_remainders; /* B's, which apply with the sum of A's run. */
    int chain;           /* Of DOT_SHORT_QUADS: how many steps 16 bits hold. */
} gemm_numerics;

/* Whether an operand's type leaves out the remainders of a written format. */
bool operand_has_remainders(const fpjit_graph *graph, fpjit_value operand);
gemm_numerics gemm_numerics_of(const fpjit_graph *graph, const node *gemm, lane_traits traits);

/* `instruction` names the dot product, if it has one. */
schedule_text summation_describe(const gemm_numerics *n, const char *instruction);

/* Whether one side's entries are off by an amount that the other side's sums must take out. */
static inline bool entries_are_offset(const gemm_numerics *numerics, int side)
{
    return numerics->offsets[side] || numerics->keeps_zeros[side];
}

/* Whether sums are exact only over some terms, and must then join a wider total. */
static inline bool sums_are_narrower(const gemm_numerics *numerics)
{
    return numerics->sum_bits < numerics->total_bits;
}

static inline bool sums_are_promoted(const gemm_numerics *numerics)
{
    return sums_are_narrower(numerics) || numerics->summation == SUM_VALUE_RUNS ||
           numerics->scales_runs || numerics->promote != FPJIT_WHOLE;
}

#endif
