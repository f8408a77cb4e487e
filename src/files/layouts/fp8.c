/* FP8 with a scale for each block, as DeepSeek's, or for each row or tensor. Whatever its name, a
 * scale multiplies. Bytes of I8 hold two FP4 codes each. */
#include "files/layouts/layout.h"

#define CODES " F8_E4M3 F8_E5M2 F8_E4M3FNUZ I8 "

static const packing packings[] = {
    {{{"", CODES}, {"_scale_inv", SCALE_DTYPES}}},
    {{{"", CODES}, {"_scale", SCALE_DTYPES}}},
    {{{"weight", CODES}, {"scale", SCALE_DTYPES}}, .weight = "weight"},
    {{{NULL}}},
};

static bool describe(stored_layer *l, fpjit_error *error)
{
    const json_t *block = json_object_get(l->config, "weight_block_size");
    bool is_by_row = strcmp(l->file->layout, "fbgemm_fp8") == 0;
    l->element = l->codes->dtype->spec;
    l->bits = 8;
    l->byte_scales = "e8m0";
    l->block_rows = is_by_row ? 1 : FPJIT_WHOLE;
    l->block_columns = FPJIT_WHOLE;
    if (block && !json_is_null(block) &&
        !read_block(block, &l->block_rows, &l->block_columns, error))
        return false;

    tensor_file *file = l->file;
    file->rounds_more =
        strcmp(config_text(l->config, "activation_scheme", "dynamic"), "dynamic") != 0;
    file->activations = file->rounds_more         ? NULL
                        : l->block_columns == 128 ? "e4m3:block=128"
                                                  : "e4m3:block=row";
    if (l->codes->dtype->is_float)
        return true;
    l->element = "e2m1";
    l->bits = 4;
    return layer_set_group(l, 32, error);
}

const method fp8_method = {WORDS("fp8", "fbgemm_fp8"), packings,
                           WORDS("_scale_inv", "weight_scale"), NULL, describe};
