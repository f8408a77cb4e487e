/* MLX. Its config has the settings of all layers, and under a module's name any of its own. */
#include "files/layouts/layout.h"

#include <inttypes.h>

static const packing packings[] = {
    {{{"weight", " U32 "}, {"scales", SCALE_DTYPES}, {"biases", FLOAT_DTYPES}}, .weight = "weight"},
    {{{NULL}}},
};

static bool describe(stored_layer *l, fpjit_error *error)
{
    const json_t *own = json_object_get(l->config, l->module);
    if (json_is_false(own))
        return REFUSE(error, "it holds codes, but its config says to leave it out");
    own = json_is_object(own) ? own : l->config;
    const char *mode = config_text(own, "mode", "affine");
    if (!layer_set_integers(l, config_integer(own, "bits", 4), false, error) ||
        !layer_set_group(l, config_integer(own, "group_size", 64), error))
        return false;
    if (layer_find(l, "global_scale"))
        return REFUSE(error, "it has a global scale, which fpjit cannot read in MLX's layout");
    if (is_any(mode, WORDS("mxfp4", "nvfp4", "mxfp8"))) {
        l->element = strchr(mode, '8') ? "e4m3" : "e2m1";
        l->byte_scales = *mode == 'n' ? "e4m3" : "e8m0";
        return l->bits == mode[4] - '0' ||
               REFUSE(error, "its config has %s of %d bits", mode, l->bits);
    }
    const named_tensor *scales = layer_find(l, "scales"), *biases = layer_find(l, "biases");
    if (strcmp(mode, "affine") != 0 || scales->dtype->bits < 16 || !scales->dtype->is_float)
        return REFUSE(error,
                      "its config's mode is '%.40s' and its scales are %s, which fpjit "
                      "cannot read",
                      mode, scales->dtype->name);
    l->format = "mlx_affine";
    layer_declare(l, 0, "%s", l->element);
    layer_declare(l, 1, "%s per %" PRId64, scales->dtype->spec, l->block_columns);
    layer_declare(l, 2, "%s per %" PRId64,
                  (biases && biases->dtype->is_float ? biases : scales)->dtype->spec,
                  l->block_columns);
    return true;
}

const method mlx_method = {WORDS("mlx"), packings, WORDS(".scales"), NULL, describe};
