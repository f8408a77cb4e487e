/* What a model's config says, which its tensors' names and shapes may not show. */
#include "files/tensor_file.h"

#include <stdlib.h>

bool model_config_read(const tensor_file *file, model_config *config, fpjit_error *error)
{
    json_t *whole = NULL;
    bool done = json_beside(file, "config.json", &whole, error);

    /* A model of several parts has a config for its language model. */
    const json_t *inner = json_object_get(whole, "text_config");
    inner = inner ? inner : json_object_get(whole, "decoder");
    inner = json_object_get(inner, "model_type") ? inner : whole;
    const char *type = json_string_value(json_object_get(inner, "model_type"));
    snprintf(config->type, sizeof config->type, "%s", type ? type : "");
    const json_t *size = json_object_get(inner, "vocab_size");
    config->vocabulary =
        json_is_string(size) ? strtod(json_string_value(size), NULL) : json_number_value(size);
    json_decref(whole);
    return done;
}

static bool add_settings(json_t *settings, const char *prefix, json_t *object)
{
    const char *key = NULL;
    json_t *value = NULL;
    bool done = true;
    json_object_foreach(object, key, value)
    {
        if (!done || json_is_null(value))
            continue;
        json_t *name = json_sprintf("%s%s%s", prefix, *prefix ? "." : "", key);
        char *text =
            json_is_string(value) ? NULL : json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT);
        done = name &&
               json_object_set_new(settings, json_string_value(name),
                                   json_is_string(value) ? json_incref(value)
                                                         : json_string(text)) == 0 &&
               add_settings(settings, json_string_value(name), value);
        free(text);
        json_decref(name);
    }
    return done;
}

bool model_settings_read(const tensor_file *file, json_t **settings, fpjit_error *error)
{
    bool is_gguf = file->pairs.data;
    *settings = is_gguf ? json_incref(file->metadata) : json_object();
    if (is_gguf || !file->is_model)
        return true;
    json_t *whole = NULL;
    bool done = json_beside(file, "config.json", &whole, error) &&
                (add_settings(*settings, "", whole) || REFUSE_MEMORY(error));
    json_decref(whole);
    return done;
}
