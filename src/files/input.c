/* Opens a file of tensors, and says what it is when it is something else. */
#include "files/gguf/gguf.h"

#include "base/utf8.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <unistd.h>

static bool starts_with(const mapping *contents, const char *magic)
{
    return contents->bytes >= strlen(magic) && memcmp(contents->data, magic, strlen(magic)) == 0;
}

/* A header of any possible length has zeros in the top bytes of that length, and then a brace. */
static bool looks_like_safetensors(const mapping *contents)
{
    return contents->bytes > 8 && memcmp(contents->data + 4, "\0\0\0\0{", 5) == 0;
}

/* Text in UTF-16 counts, so that its reader can say what is wrong. */
static bool looks_like_json(const mapping *contents)
{
    size_t skipped = utf8_mark_length((const char *)contents->data, contents->bytes);
    while (skipped < contents->bytes && isspace(contents->data[skipped]))
        skipped++;
    mapping rest = {contents->data + skipped, contents->bytes - skipped};
    return starts_with(&rest, "{") || starts_with(&rest, "\xff\xfe");
}

static const char *describe_impostor(const mapping *contents)
{
    static const struct {
        const char *magic, *description;
    } impostors[] = {
        {"version https://git-lfs", "a Git LFS pointer, not the weights; run `git lfs pull`"},
        {"PK\x03\x04",
         "a zip archive, such as a PyTorch pickle or an .npz; save it as .safetensors or .npy"},
        {"\x80\x02", "a Python pickle; save it as .safetensors or .npy"},
        {"\x80\x03", "a Python pickle; save it as .safetensors or .npy"},
        {"\x80\x04", "a Python pickle; save it as .safetensors or .npy"},
        {"\x80\x05", "a Python pickle; save it as .safetensors or .npy"},
        {"\x1f\x8b", "compressed with gzip; unpack it first"},
        {"<!", "a web page, as a failed download leaves"},
        {"<html", "a web page, as a failed download leaves"},
    };
    for (size_t i = 0; i < sizeof impostors / sizeof *impostors; i++)
        if (starts_with(contents, impostors[i].magic))
            return impostors[i].description;
    return NULL;
}

static bool map_contents(tensor_file *file, int descriptor, fpjit_error *error)
{
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return REFUSE_SYSTEM(error, errno, "cannot open it");
    if (!S_ISREG(facts.st_mode))
        return REFUSE(error, "it is %s; give a .safetensors, .gguf or .npy file",
                      S_ISDIR(facts.st_mode) ? "a directory" : "a pipe or a device");
    if (facts.st_size == 0)
        return REFUSE(error, "the file is empty");
    /* Some FUSE mounts refuse a shared mapping. */
    void *data = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED)
        return REFUSE_SYSTEM(error, errno, "cannot map it");
    file->contents = (mapping){data, (size_t)facts.st_size};
    file->descriptor = descriptor;
    return true;
}

/* llama.cpp writes a large model in numbered parts, of which the first has the metadata. */
static bool read_all_parts(tensor_file *file, shard_name own, fpjit_error *error)
{
    enum { MOST_PARTS = 9999 };
    if (own.count > MOST_PARTS)
        return REFUSE(error, "by its name it is one of %llu parts, and the limit is %d", own.count,
                      MOST_PARTS);
    const char **names = (const char **)calloc(own.count, sizeof *names);
    bool done = names || REFUSE_MEMORY(error);
    for (size_t i = 0; done && i < own.count; i++) {
        json_t *name = json_sprintf("%.*s-%05zu-of-%05llu%s", (int)own.stem_length, own.name, i + 1,
                                    own.count, own.ending);
        done = (names[i] = tensor_file_keep(file, name, error));
    }
    done = done && checkpoint_read_shards(file, names, own.count, error);
    free((void *)names);
    return done;
}

static bool check_is_whole(const tensor_file *file, fpjit_error *error)
{
    const char *count = json_string_value(json_object_get(file->metadata, "split.tensors.count"));
    return !count || strtoull(count, NULL, 10) == file->count ||
           REFUSE(error,
                  "it has %zu of its model's %.20s tensors; keep all parts in one folder, under "
                  "names like model-00001-of-00002.gguf",
                  file->count, count);
}

static bool read_contents(tensor_file *file, const char *raw_spec, bool is_shard,
                          fpjit_error *error)
{
    struct stat facts;
    if (!is_shard && stat(file->path, &facts) == 0 && S_ISDIR(facts.st_mode))
        return checkpoint_read_folder(file, error);
    int descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return REFUSE_SYSTEM(error, errno, "cannot open it");
    if (!map_contents(file, descriptor, error)) {
        close(descriptor);
        return false;
    }
    uint8_t first[4096];
    mapping start = {first, MIN(sizeof first, file->contents.bytes)};
    if (!tensor_file_read(file, file->contents.data, start.bytes, first, error))
        return false;
    if (!is_shard && starts_with(&start, "\x93NUMPY"))
        return npy_read(file, raw_spec, error);
    shard_name own = shard_name_parse(file_name_of(file->path));
    if (starts_with(&start, "GGUF"))
        return !is_shard && own.count > 1 ? read_all_parts(file, own, error)
                                          : gguf_read(file, error);
    if (looks_like_safetensors(&start))
        return safetensors_read(file, error) && (is_shard || find_own_checkpoint(file, error));
    if (!is_shard && looks_like_json(&start))
        return checkpoint_read_index(file, file->path, error);
    const char *impostor = describe_impostor(&start);
    return impostor ? REFUSE(error, "it is %s", impostor) : safetensors_read(file, error);
}

static bool open_as(tensor_file *file, const char *raw_spec, fpjit_error *error)
{
    bool opened = read_contents(file, raw_spec, false, error) && tensor_file_index(file, error);
    file->is_model = file->shards || is_model_name(file_name_of(file->path));
    if (opened && file->layout)
        opened = check_names_differ(file->by_name, error) && check_is_whole(file, error);
    else if (opened && !file->is_raw)
        opened = layers_read(file, error);
    return json_had_memory(opened, error) || REFUSE_IN(error, "%s", file->path);
}

bool tensor_file_open(tensor_file *file, const char *path, const char *raw_spec, fpjit_error *error)
{
    *file = (tensor_file){.path = path};
    return open_as(file, raw_spec, error);
}

bool tensor_file_open_raw(tensor_file *file, const char *path, const char *raw_spec,
                          fpjit_error *error)
{
    *file = (tensor_file){.path = path, .is_raw = true};
    return open_as(file, raw_spec, error);
}

bool shard_open(tensor_file *file, const char *path, bool is_raw, fpjit_error *error)
{
    *file = (tensor_file){.path = path, .is_raw = is_raw};
    return read_contents(file, NULL, true, error);
}

const char *tensor_file_keep(tensor_file *file, json_t *text, fpjit_error *error)
{
    file->strings = file->strings ? file->strings : json_array();
    if (json_array_append_new(file->strings, text) == 0)
        return json_string_value(text);
    error_write(error, FPJIT_ERROR_MEMORY, "out of memory");
    return NULL;
}

const char *shard_advice(const tensor_file *file)
{
    return file->is_one_shard ? " in this shard; give the folder of the whole checkpoint" : "";
}

void tensor_file_close(tensor_file *file)
{
    for (size_t i = 0; i < file->shard_count; i++) {
        free((void *)file->shards[i].path);
        tensor_file_close(&file->shards[i]);
    }
    for (named_tensor *t = file->tensors; t && t < file->tensors + file->count; t++) {
        fpjit_spec_free(t->spec);
        free(t->storage ? t->storage->loaded : NULL);
        free(t->storage);
    }
    for (size_t i = 0; i < file->copy_count; i++)
        munmap(file->copies[i].data, file->copies[i].bytes);
    if (file->contents.data) {
        munmap(file->contents.data, file->contents.bytes);
        close(file->descriptor);
    }
    for (size_t i = 0; i < KNOWN_SPECS; i++) {
        free(file->known_specs[i].text);
        fpjit_spec_free(file->known_specs[i].spec);
    }
    free(file->tensors);
    free((void *)file->by_name.tensors);
    json_decref(file->shard_index);
    free(file->copies);
    free(file->shards);
    free(file->index_path);
    json_decref(file->metadata);
    json_decref(file->header);
    json_decref(file->strings);
    free(file->pairs.data);
    *file = (tensor_file){0};
}

size_t tensor_file_bytes(const tensor_file *file)
{
    if (!file->shards)
        return file->contents.bytes;
    size_t bytes = 0;
    for (size_t i = 0; i < file->shard_count; i++)
        bytes += file->shards[i].contents.bytes;
    return bytes;
}

bool name_matches(const char *pattern, const char *name)
{
    return strcmp(pattern, name) == 0 || fnmatch(pattern, name, 0) == 0;
}

bool tensor_file_has_match(const tensor_file *file, const char *pattern)
{
    for (size_t i = 0; i < file->count; i++)
        if (name_matches(pattern, file->tensors[i].name))
            return true;
    return false;
}

/* tmpfile() passes over TMPDIR. */
static int open_nameless(const char *folder)
{
    char *path = NULL;
    if (asprintf(&path, "%s/fpjit-XXXXXX", folder) < 0)
        return -1;
    int descriptor = mkostemp(path, O_CLOEXEC);
    if (descriptor >= 0)
        unlink(path);
    free(path);
    return descriptor;
}

uint8_t *tensor_file_scratch(tensor_file *file, size_t bytes, fpjit_error *error)
{
    mapping *copies = realloc(file->copies, (file->copy_count + 1) * sizeof *copies);
    if (copies)
        file->copies = copies;
    const char *folder = secure_getenv("TMPDIR");
    folder = folder && *folder ? folder : P_tmpdir;
    int backing = copies ? open_nameless(folder) : -1;
    int failure = backing >= 0 ? posix_fallocate(backing, 0, (off_t)bytes) : errno;
    void *data = MAP_FAILED;
    if (backing >= 0 && !failure)
        data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, backing, 0);
    if (data == MAP_FAILED)
        error_of_system(error, failure ? failure : errno,
                        "cannot make a temporary copy of %zu bytes in %s", bytes, folder);
    else
        file->copies[file->copy_count++] = (mapping){data, bytes};
    if (backing >= 0)
        close(backing);
    return data == MAP_FAILED ? NULL : data;
}
