/* A model's folder. Its shards are written with no names. At the end they and the small files go
 * into a hidden folder, which is renamed. */
#include "files/writing/writer.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* With no slash or link at its end, and in a folder that exists. From malloc. */
static char *target_of(const destination *to, fpjit_error *error)
{
    char *found = realpath(to->path, NULL);
    if (found)
        return found;
    size_t length = strlen(to->path);
    while (length > 1 && to->path[length - 1] == '/')
        length--;
    char *bare = errno == ENOENT ? strndup(to->path, length) : NULL;
    found = bare ? path_resolve(bare) : NULL;
    if (!found)
        error_of_system(error, errno, "cannot create %s", to->path);
    free(bare);
    return found;
}

static char *path_in_parent(const destination *to, const char *name, fpjit_error *error)
{
    char *target = target_of(to, error), *path = NULL;
    if (target &&
        asprintf(&path, "%.*s%s", (int)(file_name_of(target) - target), target, name) < 0) {
        error_write(error, FPJIT_ERROR_MEMORY, "out of memory");
        path = NULL;
    }
    free(target);
    return path;
}

char *folder_waiting_path(const destination *to, fpjit_error *error)
{
    return path_in_parent(to, ".fpjit-shard.safetensors", error);
}

bool folder_check(const destination *to, fpjit_error *error)
{
    DIR *listing = opendir(to->path);
    if (!listing && errno != ENOENT)
        return REFUSE_SYSTEM(error, errno, "cannot make %s a folder", to->path);
    int count = 0;
    while (listing && count <= 2 && readdir(listing))
        count++;
    if (listing)
        closedir(listing);
    if (count > 2)
        return REFUSE(error, "the folder %s is not empty; remove it first, or choose another name",
                      to->path);
    char *path = folder_waiting_path(to, error);
    bool done = path && check_can_create(path, error);
    free(path);
    return done;
}

static void name_shard(const writer *w, size_t index, char *name, size_t room)
{
    snprintf(name, room,
             w->file_count == 1 ? "model.safetensors" : "model-%05zu-of-%05zu.safetensors",
             index + 1, w->file_count);
}

static bool print_index(FILE *stream, const void *argument, fpjit_error *error)
{
    const writer *w = argument;
    json_t *homes = json_object();
    uint64_t total = 0;
    for (size_t i = 0; i < w->file_count; i++) {
        mapping contents = w->files[i].contents;
        uint64_t length = 0;
        memcpy(&length, contents.data, sizeof length);
        total += contents.bytes - length - sizeof length;
        char name[64];
        name_shard(w, i, name, sizeof name);
        json_t *header =
            json_loadb((char *)contents.data + sizeof length, length, JSON_ALLOW_NUL, NULL);
        json_object_del(header, "__metadata__");
        for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at))
            json_object_set_new(homes, json_object_iter_key(at), json_string(name));
        json_decref(header);
    }
    json_t *index = json_pack("{s:{s:I}, s:o}", "metadata", "total_size", (json_int_t)total,
                              "weight_map", homes);
    json_dumpf(index, stream, JSON_INDENT(2) | JSON_SORT_KEYS);
    fputc('\n', stream);
    bool done = json_had_memory(index || REFUSE_MEMORY(error), error);
    json_decref(index);
    return done;
}

static bool print_into(const char *folder, const char *name, text_printer *print, const writer *w,
                       fpjit_error *error)
{
    char *path = path_beside(folder, name);
    bool done = path ? output_print(path, print, w, error) : REFUSE_MEMORY(error);
    free(path);
    return done;
}

static bool fill(writer *w, const char *folder, fpjit_error *error)
{
    for (size_t i = 0; i < w->file_count; i++) {
        char name[64];
        name_shard(w, i, name, sizeof name);
        char *path = path_beside(folder, name);
        if (!path)
            return REFUSE_MEMORY(error);
        free(w->files[i].path);
        w->files[i].path = path;
        if (!output_commit(&w->files[i], error))
            return false;
    }
    json_t *old = NULL;
    if (w->to.like && !json_beside(w->to.like, "config.json", &old, error))
        return false;
    json_decref(old);
    return (w->file_count == 1 ||
            print_into(folder, "model.safetensors.index.json", print_index, w, error)) &&
           (!(old || w->config) || print_into(folder, "config.json", print_config, w, error)) &&
           (!old || folder_copy_others(&w->to, folder, error));
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *where)
{
    (void)facts, (void)kind, (void)where;
    return remove(path);
}

static bool assemble(writer *w, char *hidden, const char *target, fpjit_error *error)
{
    if (!mkdtemp(hidden))
        return REFUSE_SYSTEM(error, errno, "cannot create %s", w->to.path);
    /* The inner folder gets the usual permissions, or those of the empty one that it replaces. */
    char *folder = path_beside(hidden, "model");
    struct stat old;
    bool done =
        (folder || REFUSE_MEMORY(error)) &&
        (mkdir(folder, 0777) == 0 || REFUSE_SYSTEM(error, errno, "cannot create %s", target)) &&
        fill(w, folder, error);
    if (done && ((stat(target, &old) == 0 && chmod(folder, old.st_mode & 07777) != 0) ||
                 rename(folder, target) != 0 || !sync_directory_of(target)))
        done = REFUSE_SYSTEM(error, errno, "cannot write %s", w->to.path);
    int number = errno;
    nftw(hidden, remove_entry, 16,
         FTW_DEPTH | FTW_PHYS); // NOLINT(concurrency-mt-unsafe): no chdir.
    errno = number;
    free(folder);
    return done;
}

bool folder_commit(writer *w, fpjit_error *error)
{
    /* The long wait for the disk comes first, while a signal still leaves nothing behind. */
    for (size_t i = 0; i < w->file_count; i++)
        if (!output_sync(&w->files[i], error))
            return false;
    char *target = target_of(&w->to, error);
    char *hidden = target ? path_in_parent(&w->to, ".fpjit-XXXXXX", error) : NULL;
    sigset_t stops, before;
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    sigaddset(&stops, SIGHUP);
    pthread_sigmask(SIG_BLOCK, &stops, &before);
    bool done = hidden && assemble(w, hidden, target, error);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    free(target);
    free(hidden);
    return done;
}
