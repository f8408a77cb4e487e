/* Finds a checkpoint's method in its config, and then each of its layers. */
#include "files/layouts/layout.h"
#include "files/roles.h"

#include <stdlib.h>

static const method *const methods[] = {&compressed_tensors_method,
                                        &modelopt_method,
                                        &fp8_method,
                                        &gpt_oss_method,
                                        &gptq_method,
                                        &bitsandbytes_method,
                                        &mlx_method,
                                        &packed_model_method,
                                        NULL};

/* Where configs lie, in the order in which they count. */
static const struct {
    const char *file, *inner, *key;
    const char *method; /* If the config does not name one. */
} places[] = {
    {"config.json", .key = "quantization", .method = "mlx"},
    {"config.json", .key = "quantization_config"},
    {"config.json", .inner = "text_config", .key = "quantization_config"},
    {"config.json", .key = "compression_config", .method = "compressed-tensors"},
    {"hf_quant_config.json", .key = "quantization", .method = "modelopt"},
    {"quantize_config.json", .method = "gptq"},
    {"quant_config.json", .method = "awq"},
};

/* The caller owns `config`, which stays NULL if there is none. */
static bool find_config(const tensor_file *file, json_t **config, const char **name,
                        fpjit_error *error)
{
    json_t *whole = NULL;
    bool done = true;
    for (size_t i = 0; done && !*config && i < sizeof places / sizeof *places; i++) {
        if (i == 0 || strcmp(places[i].file, places[i - 1].file) != 0) {
            json_decref(whole);
            done = json_beside(file, places[i].file, &whole, error);
        }
        json_t *found = places[i].inner ? json_object_get(whole, places[i].inner) : whole;
        found = places[i].key ? json_object_get(found, places[i].key) : found;
        if (json_object_size(found) == 0)
            continue;
        *config = json_incref(found);
        /* Early configs of these two have no name. */
        const char *usual = json_object_get(found, "load_in_8bit") ? "bitsandbytes"
                            : json_object_get(found, "quant_algo") ? "modelopt"
                                                                   : places[i].method;
        *name = config_text(found, "quant_method", usual ? usual : "");
    }
    json_decref(whole);
    return done;
}

static bool may_be_codes(const named_tensor *t, const plane_rule *rule)
{
    char word[24];
    snprintf(word, sizeof word, " %s ", t->dtype ? t->dtype->name : "?");
    size_t length = strlen(t->name), ending = strlen(rule->ending);
    return !t->is_quantized && !t->is_absorbed && length >= ending &&
           strcmp(t->name + length - ending, rule->ending) == 0 &&
           (!rule->dtypes || strstr(rule->dtypes, word));
}

static bool read_layer(const method *m, stored_layer *l, const model_config *model,
                       fpjit_error *error)
{
    const char *leaf = l->packing.weight ? l->packing.weight : "";
    l->name = tensor_file_keep(
        l->file, json_sprintf("%.*s%s", (int)l->stem_length, l->codes->name, leaf), error);
    if (!l->name)
        return false;
    const named_tensor *other = tensor_file_find(l->file, l->name);
    if (other && other != l->codes)
        return REFUSE(error, "the file has both '%.120s' and its codes, '%.120s'", l->name,
                      l->codes->name);
    size_t length = strlen(l->name) - (path_ends_in(l->name, ".weight") ? strlen(".weight") : 0);
    char *module = strndup(l->name, length);
    l->module = module;
    l->is_turned = l->packing.turns_conv1d && is_conv1d(model, l->name);
    bool done = module ? m->describe(l, error) && layer_attach(l, error) : REFUSE_MEMORY(error);
    free(module);
    return done || REFUSE_IN(error, "tensor '%s'", l->name);
}

static bool find_layer(const method *m, stored_layer l, const model_config *model,
                       fpjit_error *error)
{
    for (const packing *p = m->packings; p->planes[0].ending; p++) {
        if (!may_be_codes(l.codes, &p->planes[0]))
            continue;
        l.packing = *p;
        l.stem_length = strlen(l.codes->name) - strlen(p->planes[0].ending);
        if (layer_find(&l, p->planes[1].ending))
            return read_layer(m, &l, model, error);
    }
    return true;
}

static bool check_is_no_part(const method *m, const tensor_file *file, const named_tensor *t,
                             fpjit_error *error)
{
    for (const char *const *ending = m->scales; !t->is_quantized && *ending; ending++)
        if (path_ends_in(t->name, *ending))
            return REFUSE(
                error,
                "'%.120s' is part of a layer, but the rest of it is not as the config describes%s",
                t->name, shard_advice(file));
    for (const packing *p = m->packings; p->planes[0].ending; p++) {
        const plane_rule *codes = p->planes;
        /* Masks and tables of indexes are integers too. */
        if (may_be_codes(t, codes) && codes->dtypes && t->shape.rank >= 2 &&
            (*codes->ending || path_ends_in(t->name, "weight") || t->dtype->is_float))
            return REFUSE(error, "'%.120s' holds codes, but their scales, '%.*s%s', are missing%s",
                          t->name, (int)(strlen(t->name) - strlen(codes->ending)), t->name,
                          p->planes[1].ending, shard_advice(file));
    }
    return true;
}

static bool check_leftovers(const method *m, const tensor_file *file, bool has_layers,
                            fpjit_error *error)
{
    for (const named_tensor *t = file->tensors; t < file->tensors + file->count; t++)
        if (!check_is_no_part(m, file, t, error))
            return false;
    return has_layers || !file->is_model ||
           REFUSE(error, "no tensor holds such codes as its config describes");
}

static bool read_layers(const method *m, tensor_file *file, const json_t *config,
                        fpjit_error *error)
{
    patterns *cache = NULL;
    stored_layer all = {file, config, json_object(), &cache};
    model_config model;
    bool done = (all.notes || REFUSE_MEMORY(error)) && model_config_read(file, &model, error) &&
                (!m->prepare || m->prepare(&all, error));
    /* A layer gets its name once all are found, so that the index stays sorted. */
    bool has_layers = all.has_no_layers;
    for (size_t i = 0; done && i < file->count; i++) {
        all.codes = &file->tensors[i];
        done = find_layer(m, all, &model, error);
        has_layers |= file->tensors[i].is_quantized;
    }
    json_decref(all.notes);
    patterns_free(cache);
    size_t kept = 0;
    for (named_tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        t->name = t->later_name ? t->later_name : t->name;
        if (t->is_absorbed)
            fpjit_spec_free(t->spec);
        else
            file->tensors[kept++] = *t;
    }
    file->count = kept;
    return done && check_leftovers(m, file, has_layers, error) && tensor_file_index(file, error);
}

static bool has_foreign_layers(const tensor_file *file)
{
    for (size_t i = 0; i < file->count; i++)
        if (file->tensors[i].foreign)
            return true;
    return false;
}

bool layers_read(tensor_file *file, fpjit_error *error)
{
    /* Any other file may only lie beside the model that the config is about. */
    if (!file->is_model && !file->is_one_shard && !has_foreign_layers(file))
        return true;
    json_t *config = NULL;
    const char *name = NULL;
    if (!find_config(file, &config, &name, error))
        return false;
    if (!config)
        return true;
    const method *const *m = methods;
    while (*m && !is_any(name, (*m)->names))
        m++;
    file->layout = tensor_file_keep(file, json_string(name), error);
    bool done = file->layout &&
                (*m ? read_layers(*m, file, config, error)
                    : REFUSE_AS(error, FPJIT_ERROR_UNSUPPORTED,
                                "its config names the method '%.60s', which fpjit cannot read. It "
                                "reads compressed-tensors, modelopt, fp8, mxfp4, gptq, awq, "
                                "auto-round, bitsandbytes and MLX's",
                                name));
    json_decref(config);
    return done;
}
