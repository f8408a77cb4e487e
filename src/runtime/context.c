#include "runtime/context.h"

#include "os/process.h"
#include "runtime/back_end.h"
#include "runtime/device.h"
#include "runtime/export.h"
#include "runtime/tuning.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_CACHE_BYTES = 256 << 20, LARGEST_SPARE_PER_THREAD = 32 << 20 };

static void log_to_stderr(void *unused, const char *message)
{
    (void)unused;
    fprintf(stderr, "fpjit: %s\n", message);
}

static fpjit_status choose_threads(int asked, int *threads, fpjit_error *error)
{
    const char *word = asked ? NULL : process_setting("FPJIT_THREADS");
    char *end = NULL;
    long count = word ? strtol(word, &end, 10) : asked ? asked : usable_cores();
    bool in_range = count >= 1 && count <= MOST_THREADS;
    if (word && (!in_range || end[strspn(end, " \t\r")]))
        return FAIL_ARGUMENT(error, "FPJIT_THREADS must be from 1 to %d, not '%.40s'", MOST_THREADS,
                             word);
    if (!in_range)
        return FAIL_ARGUMENT(error, "threads must be from 1 to %d, not %d", MOST_THREADS, asked);
    *threads = (int)count;
    return FPJIT_OK;
}

static fpjit_status choose_directory(const char *asked, char **directory, fpjit_error *error)
{
    const char *base = asked && *asked ? asked : process_setting("FPJIT_CACHE_DIR"), *below = "";
    const char *shared = process_setting("XDG_CACHE_HOME");
    if (!base && shared && shared[0] == '/') {
        base = shared;
        below = "/fpjit";
    } else if (!base) {
        base = process_setting("HOME");
        below = "/.cache/fpjit";
    }
    if (!base)
        return FPJIT_OK;
    /* An absolute path, so that the cache stays put when the host changes directory. */
    char *here = base[0] == '/' ? NULL : realpath(".", NULL);
    if (base[0] != '/' && !here && errno == ENOMEM)
        return FAIL_MEMORY(error);
    int length = asprintf(directory, "%s%s%s%s", here ? here : "", here ? "/" : "", base, below);
    free(here);
    if (length >= 0)
        return FPJIT_OK;
    *directory = NULL;
    return FAIL_MEMORY(error);
}

static fpjit_status choose_bundle(fpjit_context *context, const fpjit_context_options *o,
                                  fpjit_error *error)
{
    bool is_in_memory = o->bundle || o->bundle_bytes;
    if (is_in_memory + (o->bundle_path != NULL) + (o->export_targets != NULL) > 1)
        return FAIL_ARGUMENT(error, "give only one of bundle, bundle_path and export_targets");
    if (is_in_memory && !o->bundle)
        return FAIL_ARGUMENT(error, "bundle is NULL, but bundle_bytes is not 0");
    return is_in_memory        ? bundle_open(o->bundle, o->bundle_bytes, &context->bundle, error)
           : o->bundle_path    ? bundle_read(o->bundle_path, &context->bundle, error)
           : o->export_targets ? exporter_create(o->export_targets, &context->exporter, error)
                               : FPJIT_OK;
}

static fpjit_status configure(fpjit_context *context, const fpjit_context_options *o,
                              fpjit_error *error)
{
    int threads = 0;
    if (o->parallel_for == fpjit_parallel_for_ranges && !o->user)
        return FAIL_ARGUMENT(
            error,
            "fpjit_parallel_for_ranges needs the address of a pointer to the loop in `user`");
    TRY(choose_threads(o->threads, &threads, error));
    TRY(choose_bundle(context, o, error));
    TRY(back_end_of((fpjit_device){FPJIT_CPU})->join_context(context, o, error));
    TRY(device_check(o->device, error));
    context->device = o->device;
    if (o->device.kind != FPJIT_CPU)
        TRY(back_end_of(o->device)->join_context(context, o, error));
    if (!o->no_disk_cache)
        TRY(choose_directory(o->cache_directory, &context->disk.directory, error));
    context->disk.cap_bytes = o->cache_bytes ? o->cache_bytes : DEFAULT_CACHE_BYTES;

    const char *logs = process_setting("FPJIT_LOG");
    context->log = o->log ? o->log : logs && strcmp(logs, "0") != 0 ? log_to_stderr : NULL;
    context->user = o->user;
    context->threads = pool_create(threads, o->parallel_for, o->user);
    return context->threads ? FPJIT_OK : FAIL_MEMORY(error);
}

fpjit_status fpjit_context_create(const fpjit_context_options *options, fpjit_context **context,
                                  fpjit_error *error)
{
    REQUIRE(context, error);
    *context = NULL;
    fpjit_context_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_context_options", error));
    fpjit_context *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_MEMORY(error);
    fpjit_status status = configure(made, &o, error);
    if (status == FPJIT_OK)
        *context = made;
    else
        fpjit_context_free(made);
    return status;
}

void fpjit_context_free(fpjit_context *context)
{
    if (!context)
        return;
    for (int i = 0; i < context->kernel_count; i++)
        fpjit_kernel_free(context->kernels[i].kernel);
    tuning_forget(context);
    bundle_close(context->bundle);
    exporter_free(context->exporter);
    pool_release(context->threads);
    free(context->spare.memory);
    free(context->disk.directory);
    free(context);
}

fpjit_status fpjit_context_describe(fpjit_context *context, fpjit_context_info *info,
                                    fpjit_error *error)
{
    REQUIRE(context, error);
    process_lock();
    fpjit_context_info ours = context->counts;
    process_unlock();
    ours.threads = pool_threads(context->threads);
    ours.cpu = context->target_name;
    ours.device = context->device;
    ours.cache_directory = context->disk.directory;
    return sized_write(info, &ours, sizeof ours, "fpjit_context_info", error);
}

fpjit_status fpjit_cache_describe(fpjit_context *context, fpjit_cache_info *info,
                                  fpjit_error *error)
{
    REQUIRE(context, error);
    fpjit_cache_info ours;
    TRY(disk_cache_measure(&context->disk, &ours, error));
    return sized_write(info, &ours, sizeof ours, "fpjit_cache_info", error);
}

fpjit_status fpjit_cache_clear(fpjit_context *context, fpjit_error *error)
{
    REQUIRE(context, error);
    return disk_cache_clear(&context->disk, error);
}

void context_log(const fpjit_context *context, const char *pattern, ...)
{
    if (!context->log)
        return;
    char message[640];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(message, sizeof message, pattern, arguments);
    va_end(arguments);
    context->log(context->user, message);
}

static remembered_kernel *find_kernel(fpjit_context *context, digest key)
{
    for (int i = 0; i < context->kernel_count; i++)
        if (digest_equal(context->kernels[i].key, key))
            return &context->kernels[i];
    return NULL;
}

fpjit_kernel *context_recall(fpjit_context *context, digest key)
{
    process_lock();
    remembered_kernel *found = find_kernel(context, key);
    fpjit_kernel *kernel = found ? kernel_retain(found->kernel) : NULL;
    if (found) {
        found->last_use = ++context->uses;
        context->counts.memory_hits++;
    }
    process_unlock();
    return kernel;
}

void context_remember(fpjit_context *context, digest key, fpjit_kernel *kernel)
{
    process_lock();
    /* Another thread may have compiled the same kernel meanwhile. */
    remembered_kernel *place = find_kernel(context, key);
    if (!place && context->kernel_count < REMEMBERED_KERNELS)
        place = &context->kernels[context->kernel_count++];
    if (!place) {
        place = context->kernels;
        for (int i = 1; i < context->kernel_count; i++)
            if (context->kernels[i].last_use < place->last_use)
                place = &context->kernels[i];
    }
    fpjit_kernel *displaced = place->kernel;
    *place = (remembered_kernel){key, kernel_retain(kernel), ++context->uses};
    process_unlock();
    fpjit_kernel_free(displaced);
}

static spare_workspace swap_spare(fpjit_context *context, spare_workspace other)
{
    process_lock();
    spare_workspace old = context->spare;
    context->spare = other;
    process_unlock();
    return old;
}

spare_workspace context_take_workspace(fpjit_context *context, size_t bytes)
{
    spare_workspace spare = swap_spare(context, (spare_workspace){0});
    if (spare.bytes >= bytes)
        return spare;
    free(spare.memory);
    return (spare_workspace){malloc(bytes), bytes};
}

void context_return_workspace(fpjit_context *context, spare_workspace workspace)
{
    if (workspace.bytes <=
        (size_t)LARGEST_SPARE_PER_THREAD * (size_t)pool_threads(context->threads))
        workspace = swap_spare(context, workspace);
    free(workspace.memory);
}
