/* An output is built in a file with no name, which vanishes however the process ends, and is
 * renamed into place once it is on disk. A file system that lacks those gets a hidden name. */
#include "files/tensor_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { MOST_OPEN_OUTPUTS = 1024, SMALLEST_EARLY_WRITE = 1 << 16 };

static _Atomic(const char *) temporary_paths[MOST_OPEN_OUTPUTS];
static atomic_uint outputs_so_far;

static void track(const char *old, const char *fresh)
{
    for (int i = 0; i < MOST_OPEN_OUTPUTS; i++) {
        const char *expected = old;
        if (atomic_compare_exchange_strong(&temporary_paths[i], &expected, fresh))
            return;
    }
}

void outputs_abandon(void)
{
    for (int i = 0; i < MOST_OPEN_OUTPUTS; i++) {
        const char *path = temporary_paths[i];
        if (path)
            unlink(path);
    }
}

bool path_ends_in(const char *path, const char *ending)
{
    size_t length = strlen(path), wanted = strlen(ending);
    return length >= wanted && strcasecmp(path + length - wanted, ending) == 0;
}

bool path_is_npy(const char *path)
{
    return path_ends_in(path, ".npy");
}

/* An absolute path with no link before its last part. A link there is itself replaced: in a hub's
 * cache, many models share the file that it points to. */
char *path_resolve(const char *path)
{
    char *resolved = NULL, *copy = strdup(path);
    char *directory = copy ? realpath(dirname(copy), NULL) : NULL;
    if (directory && asprintf(&resolved, "%s/%s", directory, file_name_of(path)) < 0)
        resolved = NULL;
    free(directory);
    free(copy);
    return resolved;
}

/* Such as /dev/stdout, which leads to an ordinary file if the output is redirected. */
static bool is_link_to_a_descriptor(const char *path)
{
    char target[sizeof "/proc/"] = "";
    return readlink(path, target, sizeof target - 1) > 0 && strcmp(target, "/proc/") == 0;
}

/* In a host that closed a standard stream, whatever is printed there would land in the file. */
static int above_standard_streams(int descriptor)
{
    if (descriptor < 0 || descriptor > STDERR_FILENO)
        return descriptor;
    int moved = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(descriptor);
    return moved;
}

bool paths_lead_together(const char *first, const char *second)
{
    char *a = path_resolve(first), *b = path_resolve(second);
    bool are_same = a && b && strcmp(a, b) == 0;
    free(a);
    free(b);
    return are_same;
}

static bool open_temporary(output_file *out, fpjit_error *error)
{
    char *copy = strdup(out->path);
    const char *directory = copy ? dirname(copy) : NULL;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (!copy || asprintf(&out->temporary_path, "%s/.fpjit-%d-%ld-%u.partial", directory,
                          (int)getpid(), now.tv_nsec, outputs_so_far++) < 0) {
        out->temporary_path = NULL;
        free(copy);
        return REFUSE_MEMORY(error);
    }
    track(NULL, out->temporary_path);

    /* Only /proc can give a name to a file that has none. */
    out->descriptor = access("/proc/self/fd", X_OK) == 0
                          ? open(directory, O_TMPFILE | O_RDWR | O_CLOEXEC, 0666)
                          : -1;
    out->is_nameless = out->descriptor >= 0;
    if (!out->is_nameless)
        out->descriptor = open(out->temporary_path, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
    out->descriptor = above_standard_streams(out->descriptor);
    bool opened = out->descriptor >= 0 ||
                  REFUSE_SYSTEM(error, errno, "cannot create a file in %s", directory);
    free(copy);
    return opened;
}

static bool create(output_file *out, const char *path, size_t bytes, fpjit_error *error)
{
    struct stat old;
    bool exists = stat(path, &old) == 0;
    if (!*path || path[strlen(path) - 1] == '/' || (exists && !S_ISREG(old.st_mode)) ||
        is_link_to_a_descriptor(path))
        return REFUSE(error, "the output must be an ordinary file");
    exists = lstat(path, &old) == 0 && S_ISREG(old.st_mode);
    if (exists && access(path, W_OK) != 0)
        return REFUSE_SYSTEM(error, errno, "cannot replace it");
    out->path = path_resolve(path);
    if (!out->path)
        return REFUSE_SYSTEM(error, errno, "cannot create it");
    if (!open_temporary(out, error))
        return false;
    if (exists)
        fchmod(out->descriptor, old.st_mode & 0777);
    if (bytes == 0)
        return true;

    /* With the space reserved, a full disk is an error now and not a fault in a kernel. */
    int failure = posix_fallocate(out->descriptor, 0, (off_t)bytes);
    if (failure)
        return REFUSE_SYSTEM(error, failure, "cannot make room for %zu bytes", bytes);
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, out->descriptor, 0);
    /* Some FUSE mounts refuse a shared mapping. The output is then built in memory. */
    out->is_in_memory = data == MAP_FAILED && errno == ENODEV;
    if (out->is_in_memory)
        data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return REFUSE_SYSTEM(error, errno, "cannot map it");
    out->contents = (mapping){data, bytes};
    return true;
}

bool output_create(output_file *out, const char *path, size_t bytes, fpjit_error *error)
{
    *out = (output_file){.descriptor = -1};
    if (create(out, path, bytes, error))
        return true;
    error_prefix(error, "%s", path);
    return false;
}

static bool write_contents(const output_file *out)
{
    if (!out->is_in_memory)
        return !out->contents.data || msync(out->contents.data, out->contents.bytes, MS_SYNC) == 0;
    for (size_t done = 0; done < out->contents.bytes;) {
        ssize_t count =
            write(out->descriptor, out->contents.data + done, out->contents.bytes - done);
        if (count < 0 && errno != EINTR)
            return false;
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

/* The new name is on disk only once its directory is. Some directories may not be read or synced.
 */
bool sync_directory_of(const char *path)
{
    char *copy = strdup(path);
    int directory = copy ? open(dirname(copy), O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    bool done = directory < 0 ? errno == EACCES : fsync(directory) == 0 || errno == EINVAL;
    int number = errno;
    if (directory >= 0)
        close(directory);
    free(copy);
    errno = number;
    return done;
}

void output_release(const output_file *out, const fpjit_tensor *tensor)
{
    mapping_release(out->contents, tensor);
    /* The disk then works while the next tensor is made. */
    for (part p = 0; p < PART_COUNT && !out->is_in_memory; p++) {
        const fpjit_plane *plane = part_plane(tensor, p);
        size_t start = (uintptr_t)plane->data - (uintptr_t)out->contents.data;
        if (start < out->contents.bytes && plane->bytes >= SMALLEST_EARLY_WRITE)
            sync_file_range(out->descriptor, (off_t)start, (off_t)plane->bytes,
                            SYNC_FILE_RANGE_WRITE);
    }
}

bool output_sync(output_file *out, fpjit_error *error)
{
    out->is_synced = out->is_synced || (write_contents(out) && fsync(out->descriptor) == 0);
    return out->is_synced || REFUSE_SYSTEM(error, errno, "cannot write %s", out->path);
}

bool output_commit(output_file *out, fpjit_error *error)
{
    if (!output_sync(out, error))
        return false;
    char self[64];
    snprintf(self, sizeof self, "/proc/self/fd/%d", out->descriptor);
    if ((out->is_nameless &&
         linkat(AT_FDCWD, self, AT_FDCWD, out->temporary_path, AT_SYMLINK_FOLLOW) != 0) ||
        rename(out->temporary_path, out->path) != 0 || !sync_directory_of(out->path))
        return REFUSE_SYSTEM(error, errno, "cannot write %s", out->path);
    return true;
}

void output_close(output_file *out)
{
    if (!out->path)
        return;
    if (out->contents.data)
        munmap(out->contents.data, out->contents.bytes);
    if (out->temporary_path && out->descriptor >= 0) {
        close(out->descriptor);
        unlink(out->temporary_path);
    }
    track(out->temporary_path, NULL);
    free(out->temporary_path);
    free(out->path);
    *out = (output_file){0};
}

bool check_can_create(const char *path, fpjit_error *error)
{
    output_file out;
    bool can = output_create(&out, path, 0, error);
    output_close(&out);
    return can;
}

static bool print_into(const output_file *out, text_printer *print, const void *argument,
                       fpjit_error *error)
{
    int descriptor = fcntl(out->descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    FILE *stream = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (!stream) {
        int number = errno;
        if (descriptor >= 0)
            close(descriptor);
        return REFUSE_SYSTEM(error, number, "cannot write %s", out->path);
    }
    bool printed = print(stream, argument, error), is_whole = !ferror(stream);
    is_whole = fclose(stream) == 0 && is_whole;
    return printed && (is_whole || REFUSE_SYSTEM(error, errno, "cannot write %s", out->path));
}

bool output_print(const char *path, text_printer *print, const void *argument, fpjit_error *error)
{
    output_file out;
    bool done = output_create(&out, path, 0, error) && print_into(&out, print, argument, error) &&
                output_commit(&out, error);
    int number = errno;
    output_close(&out);
    errno = number;
    return done;
}
