/* Codes that no config describes. Nothing says how their scales apply, so they are never decoded,
 * and no part of their layer is rounded. They are told by having more beside them than a bias. */
#include "files/gguf/gguf.h"
#include "files/names.h"

#include <stdlib.h>
#include <string.h>

static bool is_narrow_float(const named_tensor *t)
{
    return t->dtype && t->dtype->is_float && t->dtype->bits <= 8;
}

static bool is_named_like_scales(const char *name)
{
    return has_any(name, WORDS("scale", "scaling", "absmax", "quant_map"));
}

static bool may_hold_codes(const named_tensor *t)
{
    const char *leaf = leaf_of(t->name);
    if (t->is_quantized || !t->dtype || strcmp(t->dtype->name, "BOOL") == 0)
        return false;
    /* bitsandbytes may keep its bytes in a column of any type. */
    if (t->dtype->is_float)
        return is_narrow_float(t) ||
               (strcmp(leaf, "weight") == 0 && t->shape.rank == 2 && t->shape.sizes[1] == 1);
    return t->dtype->bits <= 32 && !has_any(leaf, WORDS("bias", "mask", "position", "_ids")) &&
           (t->dtype->bits <= 8 || t->shape.rank >= 2 || has_any(leaf, WORDS("weight", "codes")));
}

/* The length of its layer's name, with the dot. A weight may have tensors under its own name. */
static size_t layer_length(const char *name)
{
    const char *weight = strstr(name, ".weight.");
    if (weight)
        return (size_t)(weight - name) + 1;
    return strncmp(name, "weight.", 7) == 0 ? 0 : (size_t)(leaf_of(name) - name);
}

/* Integers beside a weight of ordinary floats, such as a pruning mask, are not that layer's codes.
 */
static bool speaks_for_layer(const tensor_file *file, const named_tensor *codes)
{
    size_t length = layer_length(codes->name);
    if (is_narrow_float(codes) || strcasestr(codes->name + length, "weight"))
        return true;
    const named_tensor *weight = tensor_file_find_in(file, codes->name, length, "weight");
    return length && !(weight && tensor_is_real(weight) && !may_hold_codes(weight));
}

typedef struct search {
    tensor_file *file;
    json_t *layers; /* For each layer that has codes, the index of the first. */
} search;

static named_tensor *codes_of_layer(const search *s, const char *name, size_t length)
{
    const json_t *index = json_object_getn(s->layers, name, length);
    return index ? &s->file->tensors[json_integer_value(index)] : NULL;
}

/* Such as `w` for `w_scale` and `w.absmax`. */
static named_tensor *codes_with_start_of(const search *s, const char *name)
{
    for (const char *end = name + strcspn(name, "._"); *end; end += 1 + strcspn(end + 1, "._")) {
        const named_tensor *t = tensor_file_find_in(s->file, name, (size_t)(end - name), "");
        if (t && may_hold_codes(t))
            return &s->file->tensors[t - s->file->tensors];
    }
    return NULL;
}

static named_tensor *codes_served_by(const search *s, const named_tensor *t)
{
    const char *name = t->name;
    named_tensor *codes = codes_with_start_of(s, name);
    size_t length = layer_length(name);
    if (codes || strcmp(name + length, "bias") == 0 || path_ends_in(name, "_bias"))
        return codes;
    codes = codes_of_layer(s, name, length);
    if (codes && codes != t && !is_narrow_float(codes))
        return codes;
    /* A model may be all FP8, with no scales. Some tools keep them in a module of their own. */
    if (codes && length && codes->shape.rank >= 2 && t->dtype != codes->dtype)
        return codes;
    for (size_t end = length + 1; end-- > 0;) {
        codes = end == 0 || name[end - 1] == '.' ? codes_of_layer(s, name, end) : NULL;
        if (codes && codes != t && is_narrow_float(codes) && is_named_like_scales(name + end) &&
            !(t->dtype == codes->dtype && end < length))
            return codes;
    }
    return NULL;
}

static void pair(const search *s, named_tensor *t)
{
    const char *name = t->name;
    named_tensor *codes = t->is_quantized ? NULL : codes_served_by(s, t);
    if (!codes)
        return;
    if (t->foreign != FOREIGN_CODES) {
        t->foreign = FOREIGN_COMPANION;
        t->partner = codes->name;
    }
    bool is_own = strncmp(name, codes->name, strlen(codes->name)) == 0;
    if (codes->foreign != FOREIGN_CODES || (is_own && is_named_like_scales(name)))
        codes->partner = name;
    codes->foreign = FOREIGN_CODES;
}

/* Scales that serve a whole layer serve all of its narrow floats. */
static void spread_over_layer(const search *s, named_tensor *t)
{
    if (t->foreign || t->is_quantized || !is_narrow_float(t))
        return;
    const named_tensor *first = codes_of_layer(s, t->name, layer_length(t->name));
    if (first->foreign == FOREIGN_CODES || s->file->is_one_shard) {
        t->foreign = FOREIGN_CODES;
        t->partner = first->partner;
    }
}

bool foreign_layers_find(tensor_file *file, fpjit_error *error)
{
    if (tensor_file_is_gguf(file))
        return true;
    for (size_t i = 0; i < file->count; i++)
        file->tensors[i].foreign = NOT_FOREIGN;
    search s = {file, json_object()};
    bool done = s.layers != NULL;
    for (size_t i = 0; done && i < file->count; i++) {
        const named_tensor *t = file->by_name.tensors[i];
        size_t length = layer_length(t->name);
        if (may_hold_codes(t) && speaks_for_layer(file, t) && !codes_of_layer(&s, t->name, length))
            done = json_object_setn_new_nocheck(s.layers, t->name, length,
                                                json_integer(t - file->tensors)) == 0;
    }
    for (size_t i = 0; done && i < file->count; i++)
        pair(&s, &file->tensors[file->by_name.tensors[i] - file->tensors]);
    for (size_t i = 0; done && i < file->count; i++)
        spread_over_layer(&s, &file->tensors[i]);
    json_decref(s.layers);
    return done || REFUSE_MEMORY(error);
}

bool lacks_its_scales(const named_tensor *t)
{
    return t->foreign == FOREIGN_CODES && is_narrow_float(t);
}

bool check_decodable(const named_tensor *t, fpjit_error *error)
{
    if (t->foreign && t->storage)
        return REFUSE_AS(error, FPJIT_ERROR_UNSUPPORTED, "it is %s, which fpjit cannot decode",
                         t->storage->blocks->name);
    if (!lacks_its_scales(t))
        return true;
    if (!t->partner)
        return REFUSE(error,
                      "it is %s, and any scales of it may be in another shard; give the folder "
                      "of the whole checkpoint",
                      t->dtype->name);
    return REFUSE(error,
                  "it is %s, and '%.100s' looks like its scales. No config beside the file says "
                  "how they apply, and fpjit will not read the codes without them",
                  t->dtype->name, t->partner);
}
