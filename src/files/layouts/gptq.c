/* GPTQ and AWQ, and auto-round, which writes either. Their tensors have the same names, with a
 * column for each output, and differ in how codes fill a word. */
#include "files/layouts/layout.h"

#define AWQ_ORDER "04152637"

static const packing packings[] = {
    {{{"qweight", " I32 ", .has_turned_words = true},
      {"scales", FLOAT_DTYPES, .runs_down = true},
      {"qzeros", " I32 ", .runs_down = true, .is_narrow = true}},
     .weight = "weight",
     .groups = "g_idx",
     .turns_conv1d = true},
    {{{NULL}}},
};

/* A module's own settings: by name in auto-round, and by the first pattern in GPTQModel. */
static bool find_settings(stored_layer *l, const json_t **own, fpjit_error *error)
{
    json_t *by_name = json_object_get(l->config, "extra_config");
    json_t *all = by_name ? by_name : json_object_get(l->config, "dynamic");
    *own = json_object_get(all, l->module);
    for (void *at = json_object_iter(all); at && !*own; at = json_object_iter_next(all, at)) {
        const char *key = json_object_iter_key(at);
        bool has_sign = !by_name && (*key == '+' || *key == '-') && key[1] == ':', matches = false;
        if ((!by_name || strpbrk(key, "*\\")) &&
            !pattern_matches(l->patterns, key + (has_sign ? 2 : 0), l->module, &matches, error))
            return false;
        if (matches && has_sign && *key == '-')
            return REFUSE(error, "it holds codes, but its config says to leave it out");
        *own = matches ? json_object_iter_value(at) : NULL;
    }
    return true;
}

static bool describe_awq(stored_layer *l, fpjit_error *error)
{
    const char *version = config_text(l->config, "version", "gemm");
    if (l->bits != 4 || strcasecmp(version, "gemm") != 0)
        return REFUSE(error, "its config has AWQ's '%.20s' of %d bits, and fpjit reads 'gemm' of 4",
                      version, l->bits);
    plane_rule *planes = l->packing.planes;
    planes[PART_CODES] = (plane_rule){"qweight", " I32 ", AWQ_ORDER, .runs_down = true};
    planes[PART_ZEROS].order = AWQ_ORDER;
    l->has_zeros =
        !json_is_false(json_object_get(l->config, "zero_point")) || layer_find(l, "qzeros");
    planes[PART_CODES].is_offset = !l->has_zeros;
    return layer_set_integers(l, 4, !l->has_zeros, error);
}

static bool describe(stored_layer *l, fpjit_error *error)
{
    const json_t *config = l->config, *own = NULL;
    if (!find_settings(l, &own, error))
        return false;
    int64_t bits = config_integer(config, "bits", config_integer(config, "w_bit", 4));
    int64_t group =
        config_integer(config, "group_size", config_integer(config, "q_group_size", 128));
    if (!layer_set_integers(l, config_integer(own, "bits", bits), false, error) ||
        !layer_set_group(l, config_integer(own, "group_size", group), error))
        return false;

    bool is_auto_round = has_any(l->file->layout, WORDS("round"));
    const char *format =
        is_auto_round
            ? config_text(config, "packing_format", config_text(config, "backend", "gptq"))
            : config_text(config, "checkpoint_format", config_text(config, "format", "gptq"));
    if (!strcasecmp(l->file->layout, "awq") || (is_auto_round && strstr(format, "awq"))) {
        l->config = is_auto_round ? NULL : config;
        return describe_awq(l, error);
    }
    if (json_is_true(json_object_get(config, "is_marlin_format")))
        format = "marlin";
    if (is_auto_round ? strcmp(config_text(config, "data_type", "int"), "int") != 0
                      : !is_any(format, WORDS("gptq", "gptq_v2")))
        return REFUSE(error, "its config's format is '%.40s', which fpjit cannot read", format);
    l->has_zeros = true;
    l->packing.planes[PART_ZEROS].is_less_one = strstr(format, "gptq") && !strstr(format, "v2");
    return true;
}

const method gptq_method = {WORDS("gptq", "awq", "auto-round", "intel/auto-round"), packings,
                            WORDS(".scales"), NULL, describe};
