/* Which weights, and which of their planes, get the order of templates/prepacked.cu. Specs here
 * have a row for each line. */
#ifndef FPJIT_CODEGEN_CUDA_SLABS_H
#define FPJIT_CODEGEN_CUDA_SLABS_H

#include "codegen/cuda/target.h"
#include "ir/definition.h"

enum { SLAB_LINES = 32, SLAB_TERMS = 128, WIDEST_HELD_CODE = 8, HELD_STEP = 16 };

/* Whether what such a block shares stays the same over each step of the instruction. */
static inline bool block_has_whole_steps(extent block)
{
    return block.columns == FPJIT_WHOLE || block.columns % HELD_STEP == 0;
}

/* Of the elements that share a table, in the definition's own direction. */
extent definition_choice_block(const definition *written);
/* Slabs would only slow down weights that the narrow skeleton can never take. */
bool slabs_suit(const cuda_target *target, const spec *lines);
/* Whether a plane other than the codes goes in strips, if those go in slabs. */
bool slabs_have_strips(const spec *lines, part which);

#endif
