/* The two facts of a model's config.json that tensors' names and shapes may not show. */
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
