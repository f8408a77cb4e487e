/* What the tensor cores get of each operand, so that a product keeps its accumulator's promise.
 *
 * A tile holds each element exactly. A scale is either folded into it, where the product is exact
 * too, or applied when a run's sum promotes into the total. It all follows from the specs. */
#ifndef FPJIT_CODEGEN_CUDA_MMA_NUMERICS_H
#define FPJIT_CODEGEN_CUDA_MMA_NUMERICS_H

#include "codegen/cuda/slabs.h"
#include "ir/graph.h"

#define MMA_TYPES(X)                            \
    /* name, word, bits, mantissa bits, bias */ \
    X(MMA_F16, "f16", 16, 10, 15)               \
    X(MMA_BF16, "bf16", 16, 7, 127)             \
    X(MMA_E4M3, "e4m3", 8, 3, 7)                \
    X(MMA_E5M2, "e5m2", 8, 2, 15)               \
    X(MMA_S8, "s8", 8, 0, 0)                    \
    X(MMA_U8, "u8", 8, 0, 0)

typedef enum mma_type { MMA_TYPES(AS_ENUMERATOR) } mma_type;

typedef struct mma_type_facts {
    const char *word;
    int bits, mantissa_bits, bias;
} mma_type_facts;

extern const mma_type_facts mma_types[];

/* The exponent of the type's least positive value. */
static inline int mma_least_exponent(mma_type type)
{
    return 1 - mma_types[type].bias - mma_types[type].mantissa_bits;
}

typedef enum mma_skeleton { MMA_SYNC, MMA_NARROW, MMA_WARPGROUPS } mma_skeleton;

enum { MMA_SKELETONS = MMA_WARPGROUPS + 1 };

typedef struct mma_side {
    const spec *stored;
    bool has_codes; /* Otherwise a written format's decoder works out the elements. */
    /* If set, that decoder only looks codes up, in a table that each such block may choose. */
    const struct definition *tabulated;
    extent choice_block;
    mma_type type;
    int shift;          /* The tile holds 2^-shift times what it stands for. */
    double reach;       /* The largest magnitude in a tile of bf16. */
    double gain;        /* What a promotion sum is multiplied by, besides the scale. */
    bool rounds_values; /* It holds whole decoded values, rounded. Only under acc=fast. */
    bool folds_scales;  /* Without the tensor scale. */
    double safe_scale;  /* If not 0, a smaller one may give a product that the type lacks. */
    bool may_overflow;  /* Its values may overflow a sum that waits for the other side's scale. */
    bool defers_scales; /* With folded ones, only the tensor scale is left for this. */
    bool defers_zeros;  /* Otherwise the tile holds elements less their zero points. */
    extent block;       /* Of its scales, as lines x terms. */
    int64_t run;        /* The terms over which what promotes stays the same, or FPJIT_WHOLE. */
} mma_side;

typedef struct mma_numerics {
    mma_side sides[2];
    int bits; /* Of an element in a tile. */
    bool sums_integers;
    int total_bits;
    int64_t most_terms; /* That one sum may have, or FPJIT_WHOLE. */
} mma_numerics;

/* Fails, with the reason, for a product that the tensor cores cannot take. */
fpjit_status mma_numerics_of(const fpjit_graph *graph, const node *gemm, const cuda_target *target,
                             mma_skeleton kind, mma_numerics *numerics, fpjit_error *error);

/* Whether some of its lines may have to be worked out again from their values. */
static inline bool mma_side_may_be_redone(const mma_side *side)
{
    return side->safe_scale > 0 || side->may_overflow;
}

/* Whether the operand's codes are the very ones that its tile holds. */
bool mma_side_keeps_codes(const mma_side *side);

static inline bool mma_promotes_sums(const mma_numerics *n)
{
    return n->most_terms != FPJIT_WHOLE || n->sides[GEMM_A].run != FPJIT_WHOLE ||
           n->sides[GEMM_B].run != FPJIT_WHOLE;
}

#endif
