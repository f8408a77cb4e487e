/* NVIDIA's Model Optimizer. Its config names one algorithm, or one for each module. */
#include "files/layouts/layout.h"

static const packing packings[] = {
    {{{"", " U8 F8_E4M3 I8 "},
      {"_scale", SCALE_DTYPES},
      [PART_TENSOR_SCALE] = {"_scale_2", " F32 "}}},
    {{{NULL}}},
};

static const struct {
    const char *name, *element, *dtype;
    int64_t block_rows, block_columns;
    const char *activations; /* "" for none, and NULL if they need stored scales. */
} algorithms[] = {
    {"NVFP4", "e2m1", "U8", 1, 16},
    {"W4A16_NVFP4", "e2m1", "U8", 1, 16, .activations = ""},
    {"FP8", "e4m3", "F8_E4M3", FPJIT_WHOLE, FPJIT_WHOLE},
    {"FP8_PER_CHANNEL_PER_TOKEN", "e4m3", "F8_E4M3", 1, FPJIT_WHOLE,
     .activations = "e4m3:block=row"},
    {"FP8_PB_WO", "e4m3", "F8_E4M3", 128, 128, .activations = ""},
    {"MXFP8", "e4m3", "F8_E4M3", 1, 32, .activations = "mxfp8"},
    {"W8A16", "int8", "I8", 1, FPJIT_WHOLE, .activations = ""},
};

/* An entry may be for a module's parent, as for all of a layer's experts. */
static const json_t *entry_of(const stored_layer *l)
{
    const json_t *entries = json_object_get(l->config, "quantized_layers"), *found = NULL;
    for (size_t length = strlen(l->module); entries && !found && length > 0; length--)
        if (l->module[length] == '.' || !l->module[length])
            found = json_object_getn(entries, l->module, length);
    return found ? found : l->config;
}

static bool describe(stored_layer *l, fpjit_error *error)
{
    const json_t *entry = entry_of(l);
    const char *name = config_text(entry, "quant_algo", "");
    size_t i = 0, count = sizeof algorithms / sizeof *algorithms;
    while (i < count && strcasecmp(name, algorithms[i].name) != 0)
        i++;
    if (i == count)
        return REFUSE(error, "its config's algorithm is '%.40s', which fpjit cannot read", name);
    if (strcmp(l->codes->dtype->name, algorithms[i].dtype) != 0)
        return REFUSE(error, "its config has %s, but its codes are %s", name,
                      l->codes->dtype->name);
    l->element = algorithms[i].element;
    l->has_tensor_scale = strcmp(l->element, "e2m1") == 0;
    l->bits = l->has_tensor_scale ? 4 : 8;
    l->byte_scales = l->has_tensor_scale ? "e4m3" : "e8m0";
    l->block_rows = algorithms[i].block_rows;
    l->block_columns = algorithms[i].block_columns;
    const char *activations = entry == l->config ? algorithms[i].activations : NULL;
    l->file->activations = activations && *activations ? activations : NULL;
    l->file->rounds_more |= !activations || *config_text(l->config, "kv_cache_quant_algo", "");
    return !l->has_tensor_scale ||
           layer_set_group(l, config_integer(entry, "group_size", 16), error);
}

const method modelopt_method = {WORDS("modelopt", "modelopt_fp4", "modelopt_fp8"), packings,
                                WORDS("weight_scale", "weight_scale_2"), NULL, describe};
