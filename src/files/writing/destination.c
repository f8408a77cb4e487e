/* What a path and a layout's name ask for, and whether that can hold a tensor. */
#include "files/layouts/layout.h"
#include "files/writing/writer.h"

#include <stdarg.h>
#include <sys/stat.h>

void destination_note(const destination *to, const char *pattern, ...)
{
    char message[640];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(message, sizeof message, pattern, arguments);
    va_end(arguments);
    if (to->note)
        to->note(to->user, message);
}

static container container_of(const destination *to)
{
    struct stat facts;
    if (path_ends_in(to->path, "/") || (stat(to->path, &facts) == 0 && S_ISDIR(facts.st_mode)))
        return INTO_FOLDER;
    if (path_ends_in(to->path, ".gguf"))
        return INTO_GGUF;
    if (path_is_npy(to->path))
        return INTO_NPY;
    return to->layout && !path_ends_in(to->path, ".safetensors") ? INTO_FOLDER : INTO_SAFETENSORS;
}

bool check_layout_name(const char *name, fpjit_error *error)
{
    return is_any(name, WORDS(LAYOUT_OWN, LAYOUT_COMPRESSED, LAYOUT_GGUF)) ||
           REFUSE(error,
                  "fpjit writes the layouts " LAYOUT_OWN ", " LAYOUT_COMPRESSED " and " LAYOUT_GGUF
                  ", but not '%.60s'",
                  name);
}

static bool check_layout(const destination *to, fpjit_error *error)
{
    bool is_gguf = to->container == INTO_GGUF,
         from_gguf = to->like && tensor_file_is_gguf(to->like);
    if (to->layout && !check_layout_name(to->layout, error))
        return false;
    if (to->layout && is_gguf != !strcasecmp(to->layout, LAYOUT_GGUF))
        return REFUSE(error, "the layout " LAYOUT_GGUF " goes with a name that ends in .gguf, and "
                             "no other layout does");
    if (to->is_compressed && to->container != INTO_FOLDER)
        return REFUSE(error, LAYOUT_COMPRESSED " needs its config, and so a folder, not %s",
                      to->path);
    if (is_gguf && !from_gguf)
        return REFUSE(error, "a GGUF file takes its metadata and its tensors' names from another "
                             "GGUF file; llama.cpp's convert_hf_to_gguf.py makes the first");
    if (to->container == INTO_FOLDER && from_gguf)
        return REFUSE(error, "a GGUF file has neither the config nor the names that a model's "
                             "folder needs; write a .gguf or a .safetensors file");
    return to->container == INTO_FOLDER || (!to->activations && !to->shard_bytes) ||
           REFUSE(error, "only a folder has shards, and a config for its activations");
}

static bool check_activations(const destination *to, fpjit_error *error)
{
    fpjit_spec *spec = NULL;
    bool done = !fpjit_spec_parse(to->activations, &spec, error) &&
                (!spec_info(spec).is_stochastic ||
                 REFUSE(error, "a config has no seed for activations that round stochastically"));
    fpjit_spec_free(spec);
    json_t *arguments = done && to->is_compressed ? compressed_activations(to->activations) : NULL;
    done = done && (!to->is_compressed || arguments ||
                    REFUSE(error,
                           "activations in " LAYOUT_COMPRESSED " can be e4m3:block=row, "
                           "e4m3:block=128, e4m3:block=tensor, int8:block=row, mxfp8 or mxfp4, but "
                           "not %.120s",
                           to->activations));
    json_decref(arguments);
    return done;
}

bool destination_settle(destination *to, fpjit_error *error)
{
    to->container = container_of(to);
    to->is_compressed = to->layout && !strcasecmp(to->layout, LAYOUT_COMPRESSED);
    if (!check_layout(to, error))
        return false;
    if (to->container != INTO_FOLDER)
        return true;
    if (to->like && to->like->is_one_shard)
        return REFUSE(error, "%s is one shard, and a folder needs all; give the input's folder",
                      to->like->path);
    if (!to->activations && to->like && to->like->rounds_more)
        destination_note(to, "the input also rounds activations or the KV cache in a way that the "
                             "output does not record, so any scales for that are left out");
    if (!to->activations && to->like)
        to->activations = to->like->activations;
    if (to->activations && !strcmp(to->activations, "none"))
        to->activations = NULL;
    return (!to->activations || check_activations(to, error)) && folder_check(to, error);
}

bool destination_drops(const destination *to, const named_tensor *t)
{
    return to->container == INTO_FOLDER && to->like && to->like->layout &&
           is_any(leaf_of(t->name),
                  WORDS("input_scale", "input_zero_point", "input_global_scale", "output_scale",
                        "output_zero_point", "activation_scale", "q_scale", "k_scale", "v_scale",
                        "kv_scale", "prob_scale", "k_zero_point", "v_zero_point"));
}

bool destination_holds(const destination *to, const named_tensor *t, fpjit_error *error)
{
    if (to->container == INTO_GGUF)
        return gguf_holds(t, error);
    if (to->container == INTO_FOLDER && t->foreign)
        return REFUSE(error, "it is part of a layer whose codes no config describes, so the "
                             "folder would not load");
    return !to->is_compressed || !t->is_quantized || dtype_of_spec(t->spec) ||
           compressed_holds(to, t, error);
}
