/* The rest of a model's folder: its tokenizer, its templates, its code and its licence. */
#include "files/names.h"
#include "files/writing/writer.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DEEPEST_FOLDER = 8 };

typedef struct copying {
    const destination *to;
    char left_out[300];
} copying;

static bool holds_weights(const char *name)
{
    static const char *const endings[] = {
        ".safetensors", ".bin",     ".pt", ".pth",    ".ckpt", ".gguf",      ".onnx",
        ".h5",          ".msgpack", ".ot", ".tflite", ".npz",  ".index.json"};
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++)
        if (path_ends_in(name, endings[i]))
            return true;
    return false;
}

/* Hidden files are a tool's own, and may hold a token. */
static int is_shown(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static int is_weights(const struct dirent *entry)
{
    return is_shown(entry) && holds_weights(entry->d_name);
}

static void free_listing(struct dirent **entries, int count)
{
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free((void *)entries);
}

/* Such a folder is the model in another form, or a step of its training. */
static bool is_another_model(const char *path)
{
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_weights, NULL);
    free_listing(entries, count);
    return count > 0;
}

static bool copy_file(const char *from, const struct stat *facts, const char *to,
                      fpjit_error *error)
{
    int source = open(from, O_RDONLY | O_CLOEXEC);
    if (source < 0)
        return REFUSE_SYSTEM(error, errno, "cannot read %s", from);
    output_file out;
    tensor_file whole = {.contents = {NULL, (size_t)facts->st_size}, .descriptor = source};
    bool done = output_create(&out, to, whole.contents.bytes, error) &&
                (tensor_file_read(&whole, NULL, whole.contents.bytes, out.contents.data, error) ||
                 REFUSE_IN(error, "%s", from));
    /* What only its owner could read stays so. */
    if (done && !(facts->st_mode & (S_IRGRP | S_IROTH)))
        fchmod(out.descriptor, S_IRUSR | S_IWUSR);
    done = done && output_commit(&out, error);
    output_close(&out);
    close(source);
    return done;
}

static void leave_out(copying *c, const char *name, const char *ending)
{
    size_t length = strlen(c->left_out);
    snprintf(c->left_out + length, sizeof c->left_out - length, "%s%s%s", length ? ", " : "", name,
             ending);
}

static bool is_input(const tensor_file *input, const char *name)
{
    for (size_t i = 0; i < input->shard_count; i++)
        if (strcmp(file_name_of(input->shards[i].path), name) == 0)
            return true;
    return is_index_name(name) || strcmp(file_name_of(input->path), name) == 0;
}

static bool copy_folder(copying *c, const char *from, const char *to, int depth,
                        fpjit_error *error);

static bool copy_entry(copying *c, const char *from, const char *to, int depth, fpjit_error *error)
{
    const char *name = file_name_of(from);
    struct stat facts, link;
    if (depth == 0 && (is_input(c->to->like, name) ||
                       is_any(name, WORDS("config.json", "hf_quant_config.json", "recipe.yaml",
                                          "quantize_config.json", "quant_config.json"))))
        return true;
    if (stat(from, &facts) != 0 || lstat(from, &link) != 0)
        return REFUSE_SYSTEM(error, errno, "cannot read %s", from);
    if (S_ISREG(facts.st_mode) && (depth > 0 || !holds_weights(name)))
        return copy_file(from, &facts, to, error);
    /* sentence-transformers keeps its further modules in folders such as 2_Dense. */
    bool is_module = isdigit((unsigned char)*name) && strchr(name, '_');
    if (!S_ISDIR(link.st_mode) || depth == DEEPEST_FOLDER ||
        (!is_module && is_another_model(from))) {
        leave_out(c, name, S_ISDIR(facts.st_mode) ? "/" : "");
        return true;
    }
    return (mkdir(to, (facts.st_mode & 0777) | S_IRWXU) == 0 ||
            REFUSE_SYSTEM(error, errno, "cannot create %s", to)) &&
           copy_folder(c, from, to, depth + 1, error);
}

static bool copy_folder(copying *c, const char *from, const char *to, int depth, fpjit_error *error)
{
    struct dirent **entries = NULL;
    int count = scandir(from, &entries, is_shown, alphasort);
    bool done = count >= 0 || REFUSE_SYSTEM(error, errno, "cannot list %s", from);
    for (int i = 0; done && i < count; i++) {
        char *source = path_beside(from, entries[i]->d_name);
        char *target = path_beside(to, entries[i]->d_name);
        done = source && target ? are_same_file(source, c->to->path) ||
                                      copy_entry(c, source, target, depth, error)
                                : REFUSE_MEMORY(error);
        free(source);
        free(target);
    }
    free_listing(entries, count);
    return done;
}

bool folder_copy_others(const destination *to, const char *folder, fpjit_error *error)
{
    copying c = {to};
    char *home = path_beside(to->like->path, ".");
    bool done = home ? copy_folder(&c, home, folder, 0, error) : REFUSE_MEMORY(error);
    free(home);
    if (done && *c.left_out)
        destination_note(to, "other weights, and links to folders, are not copied: %s", c.left_out);
    return done;
}
