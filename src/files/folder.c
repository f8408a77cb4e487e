/* Which files of a folder are the model. Folders also hold adapters, other precisions and stale
 * shards, so this follows the order in which transformers and diffusers look. */
#include "files/names.h"
#include "files/tensor_file.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define INDEX_ENDING ".index.json"

static const char *const model_names[] = {"model.safetensors",
                                          "diffusion_pytorch_model.safetensors", NULL};

bool is_model_name(const char *name)
{
    return is_any(name, model_names);
}

const char *file_name_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *path_beside(const char *path, const char *name)
{
    struct stat facts;
    bool is_folder = stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
    int length = (int)(is_folder ? strlen(path) : (size_t)(file_name_of(path) - path));
    const char *slash = length && path[length - 1] != '/' ? "/" : "";
    char *joined = NULL;
    return asprintf(&joined, "%.*s%s%s", length, path, slash, name) < 0 ? NULL : joined;
}

/* ---- Numbered shards ---- */

shard_name shard_name_parse(const char *name)
{
    for (const char *of = strstr(name, "-of-"); of; of = strstr(of + 1, "-of-")) {
        const char *digits = of;
        while (digits > name && isdigit((unsigned char)digits[-1]))
            digits--;
        if (digits == of || !isdigit((unsigned char)of[4]))
            continue;
        char *ending = NULL;
        unsigned long long count = strtoull(of + 4, &ending, 10);
        size_t stem = (size_t)(digits - name) - (digits > name && strchr("-_.", digits[-1]));
        return (shard_name){name, stem, count, ending};
    }
    return (shard_name){name};
}

bool shards_belong_together(shard_name a, shard_name b)
{
    return a.ending && b.ending && a.count == b.count && a.stem_length == b.stem_length &&
           strncmp(a.name, b.name, a.stem_length) == 0 && strcmp(a.ending, b.ending) == 0;
}

bool index_has_shard(const json_t *index, const char *name)
{
    json_t *homes = json_object_get(index, "weight_map");
    for (void *at = json_object_iter(homes); at; at = json_object_iter_next(homes, at)) {
        const char *home = json_string_value(json_object_iter_value(at));
        if (home && strcmp(home, name) == 0)
            return true;
    }
    return false;
}

bool find_own_checkpoint(tensor_file *file, fpjit_error *error)
{
    shard_name own = shard_name_parse(file_name_of(file->path));
    char name[NAME_MAX + 1] = "model.safetensors" INDEX_ENDING;
    if (own.ending)
        snprintf(name, sizeof name, "%.*s.safetensors" INDEX_ENDING, (int)own.stem_length,
                 own.name);
    char *path = path_beside(file->path, name);
    if (!path)
        return REFUSE_MEMORY(error);
    /* An index that cannot be read is no fault of this file. */
    fpjit_error reason = {0};
    json_t *index = access(path, R_OK) == 0 ? json_file_read(path, &reason) : NULL;
    free(path);
    if (index_has_shard(index, own.name))
        file->shard_index = json_incref(index);
    file->is_one_shard = file->shard_index
                             ? json_object_size(json_object_get(index, "weight_map")) > file->count
                             : own.count > 1;
    json_decref(index);
    return reason.status != FPJIT_ERROR_MEMORY || REFUSE_MEMORY(error);
}

/* ---- The folder ---- */

typedef struct listing {
    const char **names;
    size_t count;
} listing;

typedef bool name_test(const char *name);

/* Leaves only the names that pass, unless none does. Returns whether some did. */
static bool narrow(listing *l, name_test *passes)
{
    size_t kept = 0;
    for (size_t i = 0; i < l->count; i++)
        if (passes(l->names[i]))
            l->names[kept++] = l->names[i];
    l->count = kept ? kept : l->count;
    return kept > 0;
}

bool is_index_name(const char *name)
{
    return path_ends_in(name, ".safetensors" INDEX_ENDING);
}

static bool is_usual_index(const char *name)
{
    return strcmp(name, "model.safetensors" INDEX_ENDING) == 0 ||
           strcmp(name, "diffusion_pytorch_model.safetensors" INDEX_ENDING) == 0;
}

static bool is_numbered(const char *name)
{
    return shard_name_parse(name).ending != NULL;
}

static bool is_usual_shard(const char *name)
{
    shard_name shard = shard_name_parse(name);
    return shard.ending && strcmp(shard.ending, ".safetensors") == 0 &&
           strncmp(name, "model-", 6) == 0 && shard.stem_length == strlen("model");
}

static bool is_no_gguf(const char *name)
{
    return !path_ends_in(name, ".gguf");
}

static bool is_no_adapter(const char *name)
{
    return !has_any(name, WORDS("adapter", "lora"));
}

/* With no index, only the names can show that a shard is missing. Some tools count from 0. */
static bool check_none_missing(const listing *l, fpjit_error *error)
{
    shard_name first = shard_name_parse(l->names[0]);
    return l->count >= first.count ||
           REFUSE(error, "%.120s is one of %llu shards, but the directory has only %zu of them",
                  first.name, first.count, l->count);
}

static bool read_listed(tensor_file *file, listing l, fpjit_error *error)
{
    if (l.count == 0)
        return REFUSE(error, "it is a directory with no .safetensors or .gguf file");
    narrow(&l, is_no_adapter);
    narrow(&l, is_no_gguf);
    name_test *const preferences[] = {is_model_name, is_usual_index, is_index_name, is_usual_shard,
                                      is_numbered};
    for (size_t i = 0; i < sizeof preferences / sizeof *preferences; i++)
        if (narrow(&l, preferences[i]))
            break;
    for (size_t i = 1; i < l.count; i++)
        if (is_index_name(l.names[0]) ||
            !shards_belong_together(shard_name_parse(l.names[0]), shard_name_parse(l.names[i])))
            return REFUSE(error, "both %.120s and %.120s could be the model; give one of them",
                          l.names[0], l.names[i]);
    if (!is_index_name(l.names[0]))
        return check_none_missing(&l, error) &&
               checkpoint_read_shards(file, l.names, l.count, error);
    file->index_path = path_beside(file->path, l.names[0]);
    if (!file->index_path)
        return REFUSE_MEMORY(error);
    return checkpoint_read_index(file, file->index_path, error) ||
           REFUSE_IN(error, "%s", l.names[0]);
}

/* Hidden files include those that macOS leaves beside each copy. */
static int may_be_the_model(const struct dirent *entry)
{
    return entry->d_name[0] != '.' &&
           (is_index_name(entry->d_name) || path_ends_in(entry->d_name, ".safetensors") ||
            !is_no_gguf(entry->d_name));
}

bool checkpoint_read_folder(tensor_file *file, fpjit_error *error)
{
    struct dirent **entries = NULL;
    int count = scandir(file->path, &entries, may_be_the_model, alphasort);
    if (count < 0)
        return REFUSE_SYSTEM(error, errno, "cannot list it");
    listing all = {(const char **)calloc((size_t)count + 1, sizeof *all.names), (size_t)count};
    for (int i = 0; all.names && i < count; i++)
        all.names[i] = entries[i]->d_name;
    bool done = all.names ? read_listed(file, all, error) : REFUSE_MEMORY(error);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free((void *)entries);
    free((void *)all.names);
    return done;
}
