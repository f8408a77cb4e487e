/* What an output may not replace. A shell pattern that matches two files makes the second an
 * output, so a name on a command line is no proof that its file may go. */
#include "files/tensor_file.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define ADVICE "choose another name"

bool are_same_file(const char *first, const char *second)
{
    struct stat a, b;
    return stat(first, &a) == 0 && stat(second, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

bool check_not_same_file(const char *output_path, const char *input_path, fpjit_error *error)
{
    return !are_same_file(output_path, input_path) ||
           REFUSE(error, "the output %s is the same file as the input %s; " ADVICE, output_path,
                  input_path);
}

static bool check_not_read(const char *path, const tensor_file *input, fpjit_error *error)
{
    for (size_t i = 0; i < input->shard_count; i++)
        if (!check_not_same_file(path, input->shards[i].path, error))
            return false;
    return (!input->index_path || check_not_same_file(path, input->index_path, error)) &&
           check_not_same_file(path, input->path, error);
}

static int is_index(const struct dirent *entry)
{
    return is_index_name(entry->d_name);
}

static bool check_in_no_index(const char *path, const char *folder, fpjit_error *error)
{
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_index, alphasort);
    bool done = count >= 0 || errno != ENOMEM || REFUSE_MEMORY(error);
    for (int i = 0; i < count; i++) {
        fpjit_error reason = {0};
        char *index_path = done ? path_beside(folder, entries[i]->d_name) : NULL;
        json_t *index = index_path ? json_file_read(index_path, &reason) : NULL;
        if (done && (!index_path || reason.status == FPJIT_ERROR_MEMORY))
            done = REFUSE_MEMORY(error);
        if (index_has_shard(index, file_name_of(path)))
            done = REFUSE(error, "the output %s is a shard of the checkpoint in %s; " ADVICE, path,
                          index_path);
        json_decref(index);
        free(index_path);
        free(entries[i]);
    }
    free((void *)entries);
    return done;
}

static bool check_outside_checkpoint(const char *path, const tensor_file *input, fpjit_error *error)
{
    const char *name = file_name_of(path);
    const char *first = input->shard_count ? input->shards[0].path : input->path;
    if (shards_belong_together(shard_name_parse(name), shard_name_parse(file_name_of(first))))
        return REFUSE(error, "the output %s is a shard of the input's checkpoint; " ADVICE, path);
    if (is_model_name(name) && (input->shard_count || input->is_one_shard))
        return REFUSE(error,
                      "loaders would take the output %s for the model in its folder, in place of "
                      "the input; " ADVICE,
                      path);
    return strcmp(name, "config.json") != 0 ||
           REFUSE(error, "the output %s is the config of the input's checkpoint; " ADVICE, path);
}

/* NULL if a command of this kind may have written it. A file that cannot be read is of no use. */
static const char *describe_old_tensors(const char *path, output_kind kind, fpjit_error *reason)
{
    tensor_file old;
    bool is_sound = shard_open(&old, path, false, reason), is_quantized = false;
    for (size_t i = 0; is_sound && i < old.count; i++)
        is_quantized |= old.tensors[i].is_quantized;
    tensor_file_close(&old);
    if (!is_sound || (kind == OUTPUT_QUANTIZED && is_quantized))
        return NULL;
    if (is_model_name(file_name_of(path)))
        return "the model of that folder";
    if (kind == OUTPUT_QUANTIZED)
        return "a file that fpjit did not quantize";
    return kind == OUTPUT_DECODED && is_quantized ? "a quantized file" : NULL;
}

static const char *describe_old_json(const char *path, fpjit_error *reason)
{
    json_t *old = json_file_read(path, reason);
    bool is_ours = !old || json_object_get(old, "candidates") || json_object_get(old, "fpjit_plan");
    json_decref(old);
    return is_ours ? NULL : "JSON that no sweep wrote";
}

static bool check_replaces_its_kind(const char *path, output_kind kind, fpjit_error *error)
{
    /* Nothing is lost with a link. */
    struct stat facts;
    if (lstat(path, &facts) != 0 || !S_ISREG(facts.st_mode))
        return true;
    fpjit_error reason = {0};
    const char *old = path_ends_in(path, ".json") ? describe_old_json(path, &reason)
                                                  : describe_old_tensors(path, kind, &reason);
    if (reason.status == FPJIT_ERROR_MEMORY)
        return REFUSE_MEMORY(error);
    return !old ||
           REFUSE(error,
                  "the output %s lies beside the input, and is %s; remove it first, or " ADVICE,
                  path, old);
}

bool check_output_is_harmless(const char *path, output_kind kind, const tensor_file *input,
                              fpjit_error *error)
{
    /* A folder must be new or empty. */
    struct stat facts;
    if (!input->path || path_ends_in(path, "/") ||
        (stat(path, &facts) == 0 && S_ISDIR(facts.st_mode)))
        return true;
    if (!check_not_read(path, input, error))
        return false;
    char *folder = path_beside(path, "."), *home = path_beside(input->path, ".");
    bool done = (folder && home) || REFUSE_MEMORY(error);
    if (done && are_same_file(folder, home))
        done = check_outside_checkpoint(path, input, error) &&
               check_in_no_index(path, folder, error) && check_replaces_its_kind(path, kind, error);
    free(folder);
    free(home);
    return done;
}
