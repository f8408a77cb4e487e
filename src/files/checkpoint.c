/* A sharded checkpoint, read as one file. */
#include "files/tensor_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static int by_name(const void *a, const void *b)
{
    return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

/* `homes` gets the name of each tensor's shard. The checkpoint now owns their specs. */
static bool adopt_tensors(tensor_file *file, const tensor_file *shard, const char *name,
                          json_t *homes, fpjit_error *error)
{
    named_tensor *all = realloc(file->tensors, (file->count + shard->count + 1) * sizeof *all);
    if (!all)
        return REFUSE_MEMORY(error);
    file->tensors = all;
    for (named_tensor *t = shard->tensors; t < shard->tensors + shard->count; t++) {
        const char *other = json_string_value(json_object_get(homes, t->name));
        if (other)
            return REFUSE(error, "'%.120s' is in both %.120s and %.120s; give one file or an index",
                          t->name, other, name);
        if (json_object_set_new(homes, t->name, json_string_nocheck(name)) != 0)
            return REFUSE_MEMORY(error);
        all[file->count++] = *t;
        t->spec = NULL;
        t->storage = NULL;
    }
    if (shard != file->shards && !shard->layout != !file->layout)
        return REFUSE(error, "only some of its shards are GGUF files");
    file->layout = shard->layout;
    if (shard->metadata && !file->metadata)
        file->metadata = json_object();
    return !shard->metadata || json_object_update_missing(file->metadata, shard->metadata) == 0 ||
           REFUSE_MEMORY(error);
}

/* Sorts the names, which may repeat. */
static bool open_shards(tensor_file *file, const char **names, size_t count, json_t *homes,
                        fpjit_error *error)
{
    qsort((void *)names, count, sizeof *names, by_name);
    size_t distinct = 0;
    for (size_t i = 0; i < count; i++)
        if (i == 0 || strcmp(names[i], names[distinct - 1]) != 0)
            names[distinct++] = names[i];
    file->shards = calloc(distinct + 1, sizeof *file->shards);
    if (!file->shards || !homes)
        return REFUSE_MEMORY(error);
    for (size_t i = 0; i < distinct; i++) {
        char *path = path_beside(file->path, names[i]);
        if (!path)
            return REFUSE_MEMORY(error);
        tensor_file *shard = &file->shards[file->shard_count++];
        if (!shard_open(shard, path, file->is_raw, error))
            return REFUSE_IN(error, "the shard %s", names[i]);
        if (!adopt_tensors(file, shard, names[i], homes, error))
            return false;
    }
    return true;
}

static bool stays_in_folder(const char *name)
{
    return name[0] && name[0] != '/' && strncmp(name, "../", 3) != 0 && !strstr(name, "/../");
}

/* An index also lists the planes of quantized tensors. */
static bool stores(const tensor_file *file, const char *name)
{
    for (size_t i = 0; i < file->shard_count; i++)
        if (json_object_get(file->shards[i].header, name))
            return true;
    return false;
}

static bool open_mapped(tensor_file *file, json_t *map, const char **names, json_t *homes,
                        fpjit_error *error)
{
    size_t count = 0;
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at)) {
        const char *name = json_string_value(json_object_iter_value(at));
        if (!name || !stays_in_folder(name))
            return REFUSE(error,
                          "the shard of '%.120s' must be the name of a file beside the index",
                          json_object_iter_key(at));
        names[count++] = name;
    }
    if (!open_shards(file, names, count, homes, error))
        return false;
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at))
        if (!json_object_get(homes, json_object_iter_key(at)) &&
            !stores(file, json_object_iter_key(at)))
            return REFUSE(error, "the index puts '%.120s' in %.120s, which has no such tensor",
                          json_object_iter_key(at), json_string_value(json_object_iter_value(at)));
    return true;
}

bool checkpoint_read_index(tensor_file *file, const char *path, fpjit_error *error)
{
    json_t *index = json_file_read(path, error), *map = json_object_get(index, "weight_map");
    if (!index)
        return false;
    const char **names = (const char **)calloc(json_object_size(map) + 1, sizeof *names);
    json_t *homes = json_object();
    bool done = json_object_size(map) == 0
                    ? REFUSE(error, "it is JSON, but not the index of a sharded checkpoint, whose "
                                    "\"weight_map\" names the file of each tensor")
                : names ? open_mapped(file, map, names, homes, error)
                        : REFUSE_MEMORY(error);
    int number = errno;
    json_decref(homes);
    free((void *)names);
    json_decref(index);
    errno = number;
    return done;
}

bool checkpoint_read_shards(tensor_file *file, const char **names, size_t count, fpjit_error *error)
{
    json_t *homes = json_object();
    bool done = open_shards(file, names, count, homes, error);
    json_decref(homes);
    return done;
}
