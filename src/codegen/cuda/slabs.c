#include "codegen/cuda/slabs.h"

#include "base/numbers.h"
#include "codegen/passes.h"

extent definition_choice_block(const definition *written)
{
    fpjit_value selector = written->form.nodes[FACTOR_SELECTOR];
    return selector ? written->decoder->nodes[selector].grain : (extent){FPJIT_WHOLE, FPJIT_WHOLE};
}

static bool has_held_elements(const spec *lines)
{
    const definition *d = lines->written;
    return !d->form.offsets &&
           d->decoder->nodes[d->form.nodes[FACTOR_CODES]].number == PART_CODES &&
           (d->form.codes_are_elements ||
            (d->form.has_element_tables &&
             block_has_whole_steps(extent_flipped(definition_choice_block(d), lines->is_turned))));
}

bool slabs_suit(const cuda_target *target, const spec *lines)
{
    const factoring *form = lines->written ? &lines->written->form : NULL;
    spec seen = !form ? *lines : lines->is_turned ? spec_transposed(&form->type) : form->type;
    return target->capability >= FIRST_WITH_MMA && (!form || has_held_elements(lines)) &&
           spec_has_codes(lines) && spec_part_bits(lines, PART_CODES) <= WIDEST_HELD_CODE &&
           (!seen.scaled || block_has_whole_steps(seen.block));
}

bool slabs_have_strips(const spec *lines, part which)
{
    int bits = storage_part_bits(&(storage){.type = *lines}, which);
    extent block = spec_part_block(lines, which);
    return block.rows == 1 && block.columns != FPJIT_WHOLE && block_has_whole_steps(block) &&
           extent_equal(spec_part_entries(lines, which), one_by_one) &&
           bits == container_bits(bits) && bits <= 32;
}
