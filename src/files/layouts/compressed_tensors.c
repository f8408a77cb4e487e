/* compressed-tensors, which llm-compressor writes and vLLM reads. Each group of its config has a
 * scheme and the modules that it is for. */
#include "files/layouts/layout.h"

#include <ctype.h>
#include <inttypes.h>

#define SCALES {"_scale", SCALE_DTYPES}

const packing compressed_packings[] = {
    [PACKED_FLOATS] =
        {{{"_packed", " U8 "}, SCALES, [PART_TENSOR_SCALE] = {"_global_scale", " F32 "}}},
    [PACKED_INTEGERS] = {{{"_packed", " I32 ", .is_offset = true},
                          SCALES,
                          {"_zero_point", " I32 ", .runs_down = true, .has_turned_words = true,
                           .is_narrow = true, .is_offset = true}},
                         .groups = "_g_idx"},
    [UNPACKED] = {{{"", " F8_E4M3 I8 "}, SCALES, {"_zero_point", " I8 "}}, .groups = "_g_idx"},
    [TILES] = {{{"_packed", " U8 ", .is_shaped = true},
                {"_codebook", " F8_E4M3 ", .is_shaped = true},
                {"_scale", " U8 ", .is_shaped = true}}},
    {{{NULL}}},
};

/* ---- Activations ---- */

static const struct {
    const char *spec, *type, *strategy;
    int bits, group;
    bool has_powers_of_two;
} dynamic_roundings[] = {
    {"e4m3:block=row", "float", "token", .bits = 8},
    {"e4m3:block=tensor", "float", "tensor", .bits = 8},
    {"e4m3:block=128", "float", "group", .bits = 8, .group = 128},
    {"int8:block=row", "int", "token", .bits = 8},
    {"mxfp8", "float", "group", .bits = 8, .group = 32, .has_powers_of_two = true},
    {"mxfp4", "float", "group", .bits = 4, .group = 32, .has_powers_of_two = true},
};

enum { DYNAMIC_ROUNDINGS = sizeof dynamic_roundings / sizeof *dynamic_roundings };

json_t *compressed_activations(const char *spec)
{
    named_tensor wanted = {0};
    json_t *found = NULL;
    fpjit_spec_parse(spec, &wanted.spec, NULL);
    for (int i = 0; wanted.spec && !found && i < DYNAMIC_ROUNDINGS; i++) {
        int group = dynamic_roundings[i].group;
        if (tensor_decodes_as(&wanted, dynamic_roundings[i].spec))
            found =
                json_pack("{s:i, s:s, s:b, s:s, s:b, s:o*, s:s*}", "num_bits",
                          dynamic_roundings[i].bits, "type", dynamic_roundings[i].type, "symmetric",
                          true, "strategy", dynamic_roundings[i].strategy, "dynamic", true,
                          "group_size", group ? json_integer(group) : NULL, "scale_dtype",
                          dynamic_roundings[i].has_powers_of_two ? "torch.uint8" : NULL);
    }
    fpjit_spec_free(wanted.spec);
    return found;
}

/* "" for none, and NULL for one that needs stored scales or has no spec. */
static const char *activations_of(const json_t *group)
{
    const json_t *a = json_object_get(group, "input_activations");
    if (json_object_size(json_object_get(group, "output_activations")))
        return NULL;
    if (json_object_size(a) == 0)
        return "";
    for (int i = 0; i < DYNAMIC_ROUNDINGS; i++)
        if (json_is_true(json_object_get(a, "dynamic")) &&
            !json_is_false(json_object_get(a, "symmetric")) &&
            config_integer(a, "num_bits", 8) == dynamic_roundings[i].bits &&
            config_integer(a, "group_size", 0) == dynamic_roundings[i].group &&
            !strcasecmp(config_text(a, "type", "int"), dynamic_roundings[i].type) &&
            !strcasecmp(config_text(a, "strategy", "tensor"), dynamic_roundings[i].strategy))
            return dynamic_roundings[i].spec;
    return NULL;
}

/* ---- Which group a module is in ---- */

/* The notes map names, patterns and classes to groups, or to null for what is ignored. */
static bool note_targets(stored_layer *all, const json_t *targets, json_t *group,
                         fpjit_error *error)
{
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *target = json_string_value(json_array_get(targets, i));
        if (!target)
            return REFUSE(error, "a target of its config is not a string");
        bool is_class = isupper((unsigned char)*target) && !strchr(target, '.');
        const char *kind = strncmp(target, "re:", 3) == 0 ? "patterns"
                           : is_class                     ? "classes"
                                                          : "names";
        if (!json_object_get(all->notes, kind))
            json_object_set_new(all->notes, kind, json_object());
        if (json_object_set(json_object_get(all->notes, kind), target, group) != 0)
            return REFUSE_MEMORY(error);
    }
    return true;
}

static bool prepare(stored_layer *all, fpjit_error *error)
{
    const json_t *config = all->config, *sparsity = json_object_get(config, "sparsity_config");
    if (strcmp(config_text(sparsity, "format", "dense"), "dense") != 0)
        return REFUSE(error, "its weights are stored sparse, as '%.40s', which fpjit cannot read",
                      config_text(sparsity, "format", ""));
    if (json_object_size(json_object_get(config, "transform_config")))
        return REFUSE(error, "its config has transforms, without which its weights mean nothing, "
                             "and fpjit cannot apply them");
    json_t *groups = json_object_get(config, "config_groups");
    const char *common = NULL;
    all->has_no_layers = true;
    bool differs = json_object_size(json_object_get(config, "kv_cache_scheme"));
    for (void *at = json_object_iter(groups); at; at = json_object_iter_next(groups, at)) {
        json_t *group = json_object_iter_value(at);
        if (!json_is_object(group))
            return REFUSE(error, "its config's group '%.60s' does not spell out its scheme",
                          json_object_iter_key(at));
        all->has_no_layers &= !json_is_object(json_object_get(group, "weights"));
        const char *own = activations_of(group);
        differs |= !own || (common && strcmp(common, own) != 0);
        common = own;
        if (!note_targets(all, json_object_get(group, "targets"), group, error))
            return false;
    }
    all->file->activations = differs || !common || !*common ? NULL : common;
    all->file->rounds_more = differs;
    return note_targets(all, json_object_get(config, "ignore"), json_null(), error);
}

/* A name comes before the patterns, which are sorted, and those before a class. A file does not
 * say what class a module has, but only linear layers and embeddings are compressed. */
static bool find_group(stored_layer *l, const json_t **group, fpjit_error *error)
{
    *group = json_object_get(json_object_get(l->notes, "names"), l->module);
    json_t *all = json_object_get(l->notes, "patterns");
    const char *first = *group ? "" : NULL;
    for (void *at = json_object_iter(all); at && !json_is_null(*group);
         at = json_object_iter_next(all, at)) {
        const char *pattern = json_object_iter_key(at);
        bool matches = false;
        if (!pattern_matches(l->patterns, pattern + strlen("re:"), l->module, &matches, error))
            return false;
        if (matches &&
            (!first || json_is_null(json_object_iter_value(at)) || strcmp(pattern, first) < 0)) {
            first = pattern;
            *group = json_object_iter_value(at);
        }
    }
    json_t *classes = json_object_get(l->notes, "classes");
    if (!*group && strcasestr(leaf_of(l->module), "emb"))
        *group = json_object_get(classes, "Embedding");
    if (!*group)
        *group = json_object_get(classes, "Linear");
    if (!*group && json_object_size(classes) == 1)
        *group = json_object_iter_value(json_object_iter(classes));
    return json_is_object(json_object_get(*group, "weights")) ||
           REFUSE(error, "it holds codes, but its config %s",
                  json_is_null(*group) ? "says to ignore it" : "has no scheme for it");
}

/* ---- A scheme ---- */

static bool take_strategy(stored_layer *l, const json_t *weights, fpjit_error *error)
{
    int64_t group = config_integer(weights, "group_size", 0);
    const char *strategy = config_text(weights, "strategy", group ? "group" : "tensor");
    if (!strcasecmp(strategy, "block"))
        return read_block(json_object_get(weights, "block_structure"), &l->block_rows,
                          &l->block_columns, error);
    if (is_any(strategy, WORDS("group", "tensor_group", "channel")))
        return layer_set_group(l, strcasecmp(strategy, "channel") ? group : -1, error);
    l->block_rows = l->block_columns = FPJIT_WHOLE;
    return !strcasecmp(strategy, "tensor") ||
           REFUSE(error, "its config's strategy '%.40s' is unknown", strategy);
}

static bool describe_tiles(stored_layer *l, const json_t *weights, fpjit_error *error)
{
    int64_t high = l->block_rows, wide = l->block_columns, rows = high, columns = wide;
    const json_t *inner = json_object_get(weights, "sub_block_structure");
    inner = inner ? inner : json_object_get(weights, "scale_block_structure");
    if (inner && !json_is_null(inner) && !read_block(inner, &rows, &columns, error))
        return false;
    shape s = l->codes->shape;
    if (config_integer(weights, "num_bits", 0) != 3 || high > 1024 || wide > 1024 || wide % 8 ||
        high % rows || wide % columns || s.rank < 3 || s.sizes[s.rank - 1] != high * wide * 3 / 8)
        return REFUSE(error, "its codes are not the tiles of 3-bit indexes that LUT-B has");
    s.rank--;
    s.sizes[s.rank - 2] *= high;
    s.sizes[s.rank - 1] *= wide;
    l->packing = compressed_packings[TILES];
    l->format = "lut_b";
    layer_declare(l, 1, "e4m3[8] per %" PRId64 "x%" PRId64, high, wide);
    layer_declare(l, 2, "e8m0 per %" PRId64 "x%" PRId64, rows, columns);
    l->tile_rows[0] = high;
    l->tile_bytes[0] = wide * 3 / 8;
    l->tile_rows[2] = high / rows;
    l->tile_bytes[2] = wide / columns;
    return layer_set_shape(l, &s, error);
}

static bool describe_floats(stored_layer *l, int64_t bits, fpjit_error *error)
{
    l->element = bits == 4 ? "e2m1" : bits == 6 ? "e2m3" : "e4m3";
    l->bits = (int)bits;
    l->has_tensor_scale = l->tensor_scale_divides = bits == 4 && l->block_columns == 16;
    const char *wanted = bits == 8 ? "F8_E4M3" : "U8";
    if ((bits != 4 && bits != 6 && bits != 8) || strcmp(l->codes->dtype->name, wanted) != 0)
        return REFUSE(error, "its config has floats of %" PRId64 " bits, but its codes are %s",
                      bits, l->codes->dtype->name);
    if (!l->has_tensor_scale && layer_find(l, "_global_scale"))
        return REFUSE(error, "it has a global scale, but its config is not NVFP4's");
    return layer_drop_zeros(l, "_zero_point", error);
}

static bool take_stored_shape(stored_layer *l, fpjit_error *error)
{
    const named_tensor *sizes = layer_find(l, "_shape");
    shape s = l->codes->shape;
    if (!sizes || s.rank < 2)
        return true;
    /* A stack may have the sides of each matrix, or its own shape. Both end in a row's length. */
    size_t width = (size_t)sizes->dtype->bits / 8;
    if (sizes->dtype->is_float || width < 4 || sizes->entry.bytes < width)
        return REFUSE(error, "'%.120s' is not a list of sizes", sizes->name);
    layer_take(l, "_shape");
    s.sizes[s.rank - 1] = 0;
    return tensor_file_read(l->file, (uint8_t *)sizes->entry.data + sizes->entry.bytes - width,
                            width, &s.sizes[s.rank - 1], error) &&
           layer_set_shape(l, &s, error);
}

static bool describe_integers(stored_layer *l, const json_t *weights, int64_t bits,
                              fpjit_error *error)
{
    l->has_zeros = json_is_false(json_object_get(weights, "symmetric"));
    if (strcmp(l->codes->dtype->name, "I8") == 0)
        return layer_set_integers(l, 8, true, error) &&
               (l->has_zeros || layer_drop_zeros(l, "_zero_point", error));
    if (strcmp(l->codes->dtype->name, "I32") != 0)
        return REFUSE(error, "its config has integers, but its codes are %s",
                      l->codes->dtype->name);
    const named_tensor *zeros = layer_find(l, "_zero_point");
    bool are_packed = l->has_zeros && zeros && zeros->dtype->bits == 32;
    if (!are_packed)
        l->packing.planes[PART_ZEROS] = compressed_packings[UNPACKED].planes[PART_ZEROS];
    /* Codes and zero points with the same offset are those of an unsigned integer. */
    return layer_set_integers(l, bits, !are_packed, error) && take_stored_shape(l, error) &&
           (l->has_zeros || layer_drop_zeros(l, "_zero_point", error));
}

static bool describe(stored_layer *l, fpjit_error *error)
{
    const json_t *group = NULL;
    if (!find_group(l, &group, error))
        return false;
    const json_t *weights = json_object_get(group, "weights");
    const char *format = config_text(group, "format", config_text(l->config, "format", ""));
    if (!is_any(format,
                WORDS("int-quantized", "float-quantized", "naive-quantized", "pack-quantized",
                      "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized",
                      "mxfp8-quantized", "lut-b", "mixed-precision")))
        return REFUSE(error, "its config's format is '%.40s', which fpjit cannot read", format);
    const char *type = config_text(weights, "type", "int");
    int64_t bits = config_integer(weights, "num_bits", 8);
    l->byte_scales = "e8m0";
    if (!take_strategy(l, weights, error))
        return false;
    if (!strcasecmp(type, "int"))
        return describe_integers(l, weights, bits, error);
    if (json_is_false(json_object_get(weights, "symmetric")))
        return REFUSE(error, "its config has zero points for codes that are no integers");
    return !strcasecmp(type, "float") ? describe_floats(l, bits, error)
           : !strcasecmp(type, "codebook")
               ? describe_tiles(l, weights, error)
               : REFUSE(error, "its config's type '%.40s' is unknown", type);
}

const method compressed_tensors_method = {
    WORDS("compressed-tensors", "compressed_tensors", "sparseml"), compressed_packings,
    WORDS("weight_scale"), prepare, describe};
