/* Every file is reached through a descriptor of the directory that was checked, so nobody can swap
 * the directory afterwards. Only files with our own names are ever removed. */
#include "os/disk_cache.h"

#include "base/numbers.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define ENTRY_MAGIC "fpjit-o1"
#define ENTRY_SUFFIX ".fpk"
#define NOTE_SUFFIX ".tuned"
#define PARTIAL_SUFFIX ".tmp"

enum {
    KEY_DIGITS = 32,
    NAME_CAPACITY = 96,
    LARGEST_OBJECT = 64 << 20,
    LARGEST_NOTE = 64 << 10,
    ABANDONED_SECONDS = 3600,
    SCANS_PER_CAP = 128
};

typedef struct entry_header {
    char magic[8];
    uint64_t length;
    digest checksum; /* Of the key and the object, so an entry under another name is refused. */
} entry_header;

typedef struct listed_file {
    char name[NAME_CAPACITY];
    uint64_t bytes;
    struct timespec used;
    bool is_partial;
} listed_file;

typedef struct listing {
    listed_file *files;
    size_t count;
    uint64_t bytes;
} listing;

static bool is_private(const struct stat *facts)
{
    return facts->st_uid == geteuid() && !(facts->st_mode & (S_IWGRP | S_IWOTH));
}

static void make_directories(const char *directory)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/", directory);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
}

static fpjit_status directory_open(const disk_cache *cache, int *directory, fpjit_error *error)
{
    if (!cache->directory)
        return FAIL(
            error, FPJIT_ERROR_SYSTEM,
            "the disk cache is off, or none of FPJIT_CACHE_DIR, XDG_CACHE_HOME and HOME is set");
    int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC;
    *directory = open(cache->directory, flags);
    if (*directory < 0 && errno == ENOENT) {
        make_directories(cache->directory);
        *directory = open(cache->directory, flags);
    }
    if (*directory < 0)
        return FAIL(error, FPJIT_ERROR_SYSTEM, "cannot open or create the cache directory %s: %s",
                    cache->directory, strerror(errno));
    struct stat facts;
    if (fstat(*directory, &facts) == 0 && is_private(&facts))
        return FPJIT_OK;
    close(*directory);
    return FAIL(error, FPJIT_ERROR_SYSTEM,
                "the cache directory %s is not used, because another user owns it or can write to "
                "it; `chmod 700` it or set FPJIT_CACHE_DIR",
                cache->directory);
}

/* O_NONBLOCK, or a pipe of that name would hang us. */
static int file_open(int directory, const char *name)
{
    return openat(directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
}

static char *entry_read(int file, digest key, size_t *length)
{
    struct stat facts;
    entry_header header;
    if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode) || !is_private(&facts) ||
        read(file, &header, sizeof header) != sizeof header ||
        memcmp(header.magic, ENTRY_MAGIC, sizeof header.magic) != 0 || header.length == 0 ||
        header.length > LARGEST_OBJECT || header.length + sizeof header != (uint64_t)facts.st_size)
        return NULL;
    *length = header.length;
    char *object = malloc(*length);
    if (object && read(file, object, *length) == (ssize_t)*length &&
        digest_equal(header.checksum, digest_extend(key, object, *length)))
        return object;
    free(object);
    return NULL;
}

bool disk_cache_read(const disk_cache *cache, digest key, char **object, size_t *length,
                     fpjit_error *reason)
{
    int directory = -1;
    *object = NULL;
    if (directory_open(cache, &directory, reason) != FPJIT_OK)
        return false;
    char name[NAME_CAPACITY];
    snprintf(name, sizeof name, "%s" ENTRY_SUFFIX, digest_spell(key).digits);
    int file = file_open(directory, name);
    close(directory);
    if (file < 0)
        return false;
    *object = entry_read(file, key, length);
    if (*object)
        futimens(file, NULL);
    else
        error_write(reason, FPJIT_ERROR_SYSTEM, "the cache entry %s is damaged or foreign", name);
    close(file);
    return *object != NULL;
}

static bool describe_file(int directory, const char *name, const char *suffix, listed_file *file)
{
    size_t length = strlen(name);
    if (strspn(name, "0123456789abcdef") != KEY_DIGITS || length >= NAME_CAPACITY)
        return false;
    file->is_partial = strcmp(name + length - strlen(PARTIAL_SUFFIX), PARTIAL_SUFFIX) == 0;
    struct stat facts;
    if ((!file->is_partial && strcmp(name + KEY_DIGITS, suffix) != 0) ||
        fstatat(directory, name, &facts, AT_SYMLINK_NOFOLLOW) != 0)
        return false;
    memcpy(file->name, name, length + 1);
    file->bytes = (uint64_t)facts.st_size;
    file->used = facts.st_mtim;
    return true;
}

static fpjit_status list_files(int directory, const char *suffix, listing *list, fpjit_error *error)
{
    *list = (listing){0};
    int copy = fcntl(directory, F_DUPFD_CLOEXEC, 0);
    DIR *stream = copy < 0 ? NULL : fdopendir(copy);
    if (!stream) {
        error_write(error, FPJIT_ERROR_SYSTEM, "cannot list the cache: %s", strerror(errno));
        if (copy >= 0)
            close(copy);
        return FPJIT_ERROR_SYSTEM;
    }
    fpjit_status status = FPJIT_OK;
    size_t capacity = 0;
    for (struct dirent *found = readdir(stream); found; found = readdir(stream)) {
        if (list->count == capacity) {
            capacity = 2 * capacity + 64;
            listed_file *larger = realloc(list->files, capacity * sizeof *larger);
            if (!larger) {
                status = FAIL_MEMORY(error);
                break;
            }
            list->files = larger;
        }
        if (describe_file(directory, found->d_name, suffix, &list->files[list->count]))
            list->bytes += list->files[list->count++].bytes;
    }
    closedir(stream);
    return status;
}

static int least_recent_first(const void *left, const void *right)
{
    struct timespec a = ((const listed_file *)left)->used, b = ((const listed_file *)right)->used;
    return a.tv_sec != b.tv_sec ? (a.tv_sec > b.tv_sec) - (a.tv_sec < b.tv_sec)
                                : (a.tv_nsec > b.tv_nsec) - (a.tv_nsec < b.tv_nsec);
}

static void trim(int directory, uint64_t kept_bytes)
{
    listing list;
    if (list_files(directory, ENTRY_SUFFIX, &list, NULL) == FPJIT_OK && list.count > 0) {
        qsort(list.files, list.count, sizeof *list.files, least_recent_first);
        for (size_t i = 0; i < list.count; i++) {
            const listed_file *file = &list.files[i];
            bool goes = file->is_partial ? time(NULL) - file->used.tv_sec > ABANDONED_SECONDS
                                         : list.bytes > kept_bytes;
            if (goes && (unlinkat(directory, file->name, 0) == 0 || errno == ENOENT))
                list.bytes -= file->bytes;
        }
    }
    free(list.files);
}

static bool file_write(int directory, digest key, const char *suffix, const struct iovec pieces[2])
{
    static atomic_uint serial;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char name[NAME_CAPACITY], partial[NAME_CAPACITY];
    snprintf(name, sizeof name, "%s%s", digest_spell(key).digits, suffix);
    snprintf(partial, sizeof partial, "%s%s.%d-%u-%ld" PARTIAL_SUFFIX, digest_spell(key).digits,
             suffix, (int)getpid(), serial++, now.tv_nsec);

    int file = openat(directory, partial, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (file < 0)
        return false;
    errno = ENOSPC; /* A short write sets none. */
    bool written = writev(file, pieces, 2) == (ssize_t)(pieces[0].iov_len + pieces[1].iov_len);
    /* If the file is gone, someone has cleared its kind, which counts as after this write. */
    written = close(file) == 0 && written &&
              (renameat(directory, partial, directory, name) == 0 || errno == ENOENT);
    int failure = errno;
    if (!written)
        unlinkat(directory, partial, 0);
    errno = failure;
    return written;
}

static fpjit_status refuse_writing(const disk_cache *cache, fpjit_error *error)
{
    return FAIL(error, FPJIT_ERROR_SYSTEM, "cannot write to the cache directory %s: %s",
                cache->directory, strerror(errno));
}

bool disk_cache_publish(const disk_cache *cache, digest key, const char *object, size_t length,
                        fpjit_error *reason)
{
    int directory = -1;
    if (directory_open(cache, &directory, reason) != FPJIT_OK)
        return false;
    entry_header header = {.length = length, .checksum = digest_extend(key, object, length)};
    memcpy(header.magic, ENTRY_MAGIC, sizeof header.magic);
    bool written = file_write(directory, key, ENTRY_SUFFIX,
                              (struct iovec[]){{&header, sizeof header}, {(void *)object, length}});
    if (!written)
        refuse_writing(cache, reason);
    /* Listing a large cache costs more than a compile, so the key picks which writers do it. */
    uint64_t writers_per_scan = cache->cap_bytes / SCANS_PER_CAP / (length + sizeof(entry_header));
    if (writers_per_scan < 2 || key.low % writers_per_scan == 0)
        trim(directory, cache->cap_bytes - cache->cap_bytes / 8);
    close(directory);
    return written;
}

fpjit_status disk_cache_measure(const disk_cache *cache, fpjit_cache_info *info, fpjit_error *error)
{
    int directory = -1;
    TRY(directory_open(cache, &directory, error));
    listing list;
    fpjit_status status = list_files(directory, ENTRY_SUFFIX, &list, error);
    *info = (fpjit_cache_info){.bytes = list.bytes, .cap_bytes = cache->cap_bytes};
    for (size_t i = 0; i < list.count; i++)
        info->entries += !list.files[i].is_partial;
    free(list.files);
    close(directory);
    return status;
}

/* True of a partial one too. */
static bool is_note(const char *ending)
{
    return strncmp(ending, NOTE_SUFFIX, strlen(NOTE_SUFFIX)) == 0;
}

static fpjit_status remove_files(const disk_cache *cache, const char *suffix, fpjit_error *error)
{
    int directory = -1;
    TRY(directory_open(cache, &directory, error));
    listing list;
    fpjit_status status = list_files(directory, suffix, &list, error);
    for (size_t i = 0; i < list.count; i++)
        if (is_note(list.files[i].name + KEY_DIGITS) == is_note(suffix) &&
            unlinkat(directory, list.files[i].name, 0) != 0 && errno != ENOENT)
            status = FAIL(error, FPJIT_ERROR_SYSTEM, "cannot remove %s from %s: %s",
                          list.files[i].name, cache->directory, strerror(errno));
    free(list.files);
    close(directory);
    return status;
}

fpjit_status disk_cache_clear(const disk_cache *cache, fpjit_error *error)
{
    return remove_files(cache, ENTRY_SUFFIX, error);
}

fpjit_status disk_notes_clear(const disk_cache *cache, fpjit_error *error)
{
    return remove_files(cache, NOTE_SUFFIX, error);
}

fpjit_status disk_note_write(const disk_cache *cache, digest key, const char *note,
                             fpjit_error *error)
{
    int directory = -1;
    TRY(directory_open(cache, &directory, error));
    fpjit_status status = FPJIT_OK;
    if (!file_write(directory, key, NOTE_SUFFIX,
                    (struct iovec[]){{(void *)note, strlen(note)}, {0}}))
        status = refuse_writing(cache, error);
    close(directory);
    return status;
}

static void note_read(int directory, const char *name, note_visitor *visit, void *argument)
{
    int file = file_open(directory, name);
    if (file < 0)
        return;
    struct stat facts;
    char *note = fstat(file, &facts) == 0 && S_ISREG(facts.st_mode) && is_private(&facts)
                     ? malloc(LARGEST_NOTE)
                     : NULL;
    ssize_t length = note ? read(file, note, LARGEST_NOTE) : -1;
    close(file);
    if (length >= 0)
        visit(argument, note, (size_t)length);
    free(note);
}

fpjit_status disk_notes_visit(const disk_cache *cache, const digest *key, note_visitor *visit,
                              void *argument, fpjit_error *error)
{
    int directory = -1;
    TRY(directory_open(cache, &directory, error));
    listing list = {0};
    fpjit_status status = key ? FPJIT_OK : list_files(directory, NOTE_SUFFIX, &list, error);
    for (size_t i = 0; i < list.count; i++)
        if (!list.files[i].is_partial)
            note_read(directory, list.files[i].name, visit, argument);
    if (key) {
        char name[NAME_CAPACITY];
        snprintf(name, sizeof name, "%s" NOTE_SUFFIX, digest_spell(*key).digits);
        note_read(directory, name, visit, argument);
    }
    free(list.files);
    close(directory);
    return status;
}
