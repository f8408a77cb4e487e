/* gpt-oss's experts in MXFP4. The model multiplies by them with a row for each input. */
#include "files/layouts/layout.h"

static const packing packings[] = {
    {{{"_blocks", " U8 ", .is_shaped = true}, {"_scales", " U8 "}}},
    {{{NULL}}},
};

static bool describe(stored_layer *l, fpjit_error *error)
{
    shape s = l->codes->shape;
    if (s.rank < 3 || s.sizes[s.rank - 1] != 16)
        return REFUSE(error, "'%.120s' does not end in blocks of 16 bytes", l->codes->name);
    s.rank--;
    s.sizes[s.rank - 1] *= 32;
    l->element = "e2m1";
    l->bits = 4;
    l->byte_scales = "e8m0";
    l->is_turned = true;
    return layer_set_group(l, 32, error) && layer_set_shape(l, &s, error);
}

const method gpt_oss_method = {WORDS("mxfp4"), packings, WORDS("proj_scales"), NULL, describe};
