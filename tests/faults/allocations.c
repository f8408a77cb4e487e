/* Fails each of the libraries' allocations in turn. Each time, the job must give what it gives with
 * no failure, or FPJIT_ERROR_MEMORY, and leak nothing. The linker sends the libraries' calls here.
 *
 * usage: fpjit-allocations JOB, in a directory that it may write to */
#include "jobs.h"

#include "base/digest.h"

#include <dirent.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_LIVE = 4096 };

static long countdown = -1;
static void *live[MOST_LIVE];
static digest results;

static bool fails_now(void)
{
    if (countdown-- != 0)
        return false;
    errno = ENOMEM;
    return true;
}

static void *replace_live(const void *old, void *fresh)
{
    for (int i = 0; i < MOST_LIVE; i++) {
        if (live[i] == old) {
            live[i] = fresh;
            break;
        }
    }
    return fresh;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names.
#define WRAPPED(result, name, ...)     \
    result __real_##name(__VA_ARGS__); \
    result __wrap_##name(__VA_ARGS__); \
    result __wrap_##name(__VA_ARGS__)

WRAPPED(void *, malloc, size_t bytes)
{
    return fails_now() ? NULL : replace_live(NULL, __real_malloc(bytes));
}

WRAPPED(void *, calloc, size_t count, size_t bytes)
{
    return fails_now() ? NULL : replace_live(NULL, __real_calloc(count, bytes));
}

WRAPPED(void *, realloc, void *old, size_t bytes)
{
    void *fresh = fails_now() ? NULL : __real_realloc(old, bytes);
    return fresh ? replace_live(old, fresh) : NULL;
}

WRAPPED(void *, strdup, const char *text)
{
    return fails_now() ? NULL : replace_live(NULL, __real_strdup(text));
}

WRAPPED(int, posix_memalign, void **memory, size_t alignment, size_t bytes)
{
    int failure = fails_now() ? ENOMEM : __real_posix_memalign(memory, alignment, bytes);
    if (!failure)
        replace_live(NULL, *memory);
    return failure;
}

WRAPPED(void *, strndup, const char *text, size_t most)
{
    return fails_now() ? NULL : replace_live(NULL, __real_strndup(text, most));
}

int __wrap_asprintf(char **text, const char *pattern, ...) __attribute__((format(printf, 2, 3)));
int __wrap_asprintf(char **text, const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    int length = fails_now() ? -1 : vasprintf(text, pattern, arguments);
    va_end(arguments);
    if (length >= 0)
        replace_live(NULL, *text);
    return length;
}

WRAPPED(void *, realpath, const char *path, char *buffer)
{
    return buffer        ? __real_realpath(path, buffer)
           : fails_now() ? NULL
                         : replace_live(NULL, __real_realpath(path, NULL));
}

WRAPPED(int, scandir, const char *path, void *entries, void *filter, void *order)
{
    return fails_now() ? -1 : __real_scandir(path, entries, filter, order);
}

WRAPPED(FILE *, fopen, const char *path, const char *mode)
{
    return fails_now() ? NULL : __real_fopen(path, mode);
}

WRAPPED(FILE *, fdopen, int descriptor, const char *mode)
{
    return fails_now() ? NULL : __real_fdopen(descriptor, mode);
}

WRAPPED(FILE *, fopencookie, void *cookie, const char *mode, cookie_io_functions_t functions)
{
    return fails_now() ? NULL : __real_fopencookie(cookie, mode, functions);
}

WRAPPED(void, free, void *memory)
{
    replace_live(memory, NULL);
    __real_free(memory);
}
// NOLINTEND(bugprone-reserved-identifier)

void note_bytes(const void *data, size_t bytes)
{
    results = digest_extend(results, data, bytes);
}

void note_text(const char *text)
{
    results = digest_extend_string(results, text ? text : "");
}

/* NULL if all is well. The first run sets what is expected. */
static const char *try_job(allocating_job *job, fpjit_error *error)
{
    static digest expected;
    static int runs;
    memset((void *)live, 0, sizeof live);
    results = (digest){0};
    bool done = job(error);
    if (runs++ == 0)
        expected = results;
    for (int i = 0; i < MOST_LIVE; i++)
        if (live[i])
            return "memory leaked";
    if (done)
        return digest_equal(results, expected) ? NULL : "the result is wrong";
    return error->status == FPJIT_ERROR_MEMORY && countdown < 0 ? NULL : error->message;
}

static int fail_each_allocation(allocating_job *job)
{
    fpjit_error error;
    const char *fault = try_job(job, &error);
    if (fault) {
        fprintf(stderr, "with no failure: %s\n", fault);
        return 1;
    }
    long failed = 0, faults = 0;
    for (countdown = -1; countdown < 0; failed++) {
        countdown = failed;
        fault = try_job(job, &error);
        if (fault)
            fprintf(stderr, "allocation %ld: %s\n", failed, fault);
        faults += fault != NULL;
    }
    printf("%ld allocations failed in turn, with %ld faults\n", failed - 1, faults);
    return faults > 0 || failed < 50;
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        allocating_job *job;
    } jobs[] = {{"core", core_job}, {"files", files_job}, {"sweep", sweep_job}};
    for (size_t i = 0; argc == 2 && i < sizeof jobs / sizeof *jobs; i++)
        if (strcmp(argv[1], jobs[i].name) == 0)
            return fail_each_allocation(jobs[i].job);
    fputs("usage: fpjit-allocations core|files|sweep\n", stderr);
    return 2;
}
