/* What a pass would have to do to compute one value, and what keeps it from doing so. */
#ifndef FPJIT_CODEGEN_SURVEY_H
#define FPJIT_CODEGEN_SURVEY_H

#include "codegen/passes.h"

/* A reduction that is done on the way. Both blocks are of the pass's positions. */
typedef struct chosen_reduction {
    fpjit_value value;
    bool flipped;
    extent block, keys;
} chosen_reduction;

/* All that one value needs and is not in memory, as seen from the pass's domain. */
typedef struct cone {
    const pass_list *passes;
    int pass_index;
    int64_t longest_packed_block;
    const bool *ends_chain;
    fpjit_value domain;
    extent block; /* If the value is a grid over the domain. Else 0. */
    uint8_t *seen;
    chosen_reduction *reductions;
    peeled *rotations; /* Outermost first. One is flipped if its runs lie down the columns. */
    int reduction_count, rotation_count;
    peeled gemm;
    bool has_lead, lead_flipped; /* The direction in which the first tensor is read. */
    fpjit_value blamed;          /* The first value that would have to be stored. */
} cone;

/* Both start the cone afresh. */
void survey_elements(cone *c, fpjit_value value);
void survey_grid_over(cone *c, fpjit_value grid, fpjit_value domain, extent block);

#endif
