/* The public calls that read a file. */
#include "files/storage.h"
#include "fpjit_files.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

struct fpjit_file {
    tensor_file contents;
    char *metadata;
    json_t *settings;
    pthread_mutex_t lock; /* For the two contexts, and for loading. */
    fpjit_context *context, *own_context;
};

fpjit_status fpjit_file_open(const char *path, const fpjit_open_options *options, fpjit_file **file,
                             fpjit_error *error)
{
    REQUIRE(file, error);
    *file = NULL;
    REQUIRE(path, error);
    fpjit_open_options given;
    TRY(sized_read(&given, sizeof given, options, "fpjit_open_options", error));
    fpjit_file *opened = calloc(1, sizeof *opened);
    if (!opened)
        return FAIL_MEMORY(error);

    pthread_mutex_init(&opened->lock, NULL);
    opened->context = given.context;
    fpjit_error cause;
    const char *raw_spec = given.raw_spec ? fpjit_spec_text(given.raw_spec) : NULL;
    if ((given.is_raw ? tensor_file_open_raw : tensor_file_open)(&opened->contents, path, raw_spec,
                                                                 &cause)) {
        const json_t *metadata = opened->contents.metadata;
        bool has_settings =
            given.is_raw || model_settings_read(&opened->contents, &opened->settings, &cause);
        opened->contents.path = NULL;
        opened->metadata = metadata ? json_dumps(metadata, JSON_COMPACT) : strdup("{}");
        if (json_had_memory(has_settings && (opened->metadata || REFUSE_MEMORY(&cause)), &cause)) {
            *file = opened;
            return FPJIT_OK;
        }
    }
    if (cause.status == FPJIT_ERROR_ARGUMENT || cause.status == FPJIT_ERROR_SHAPE)
        cause.status = FPJIT_ERROR_FILE;
    int number = errno;
    fpjit_file_close(opened);
    errno = number;
    return error_hand_over(&cause, error);
}

void fpjit_file_close(fpjit_file *file)
{
    if (!file)
        return;
    tensor_file_close(&file->contents);
    fpjit_context_free(file->own_context);
    pthread_mutex_destroy(&file->lock);
    free(file->metadata);
    json_decref(file->settings);
    free(file);
}

fpjit_status fpjit_file_describe(const fpjit_file *file, fpjit_file_info *info, fpjit_error *error)
{
    REQUIRE(file, error);
    fpjit_file_info ours = {.entry_count = file->contents.count,
                            .metadata = file->metadata,
                            .layout = file->contents.layout};
    return sized_write(info, &ours, sizeof ours, "fpjit_file_info", error);
}

const char *fpjit_file_setting(const fpjit_file *file, const char *name)
{
    return file && name ? json_string_value(json_object_get(file->settings, name)) : NULL;
}

/* A file is const to its callers, who cannot tell when its tensors are loaded. */
static bool find_context(fpjit_file *file, const named_tensor *t, bool loads,
                         fpjit_context **context, fpjit_error *error)
{
    if (!tensor_is_scattered(t))
        return true;
    pthread_mutex_lock(&file->lock);
    if (!file->context && fpjit_context_create(NULL, &file->own_context, error) == FPJIT_OK)
        file->context = file->own_context;
    *context = file->context;
    named_tensor *own = &file->contents.tensors[t - file->contents.tensors];
    bool done = *context && (!loads || tensor_file_load(&file->contents, own, *context, error));
    pthread_mutex_unlock(&file->lock);
    return done;
}

static fpjit_status describe_entry(const fpjit_file *file, const named_tensor *t, bool loads,
                                   fpjit_file_entry *entry, fpjit_error *error)
{
    fpjit_error cause;
    fpjit_context *context = NULL;
    if (t->storage && !file->contents.is_raw && !check_decodable(t, &cause)) {
        error_prefix(&cause, "tensor '%s'", t->name);
        return error_hand_over(&cause, error);
    }
    if (loads && !find_context((fpjit_file *)file, t, true, &context, &cause))
        return error_hand_over(&cause, error);
    fpjit_file_entry ours = {.name = t->name,
                             .rank = t->shape.rank,
                             .shape = t->shape.sizes,
                             .dtype = t->dtype && !t->is_quantized ? t->dtype->name : NULL,
                             .tensor = &t->view,
                             .foreign_scales = lacks_its_scales(t) ? t->partner : NULL};
    return sized_write(entry, &ours, sizeof ours, "fpjit_file_entry", error);
}

static fpjit_status check_index(const fpjit_file *file, size_t index, fpjit_error *error)
{
    REQUIRE(file, error);
    if (index >= file->contents.count)
        return FAIL_ARGUMENT(error, "there is no entry %zu: the file has %zu", index,
                             file->contents.count);
    return FPJIT_OK;
}

fpjit_status fpjit_file_entry_at(const fpjit_file *file, size_t index, fpjit_file_entry *entry,
                                 fpjit_error *error)
{
    TRY(check_index(file, index, error));
    return describe_entry(file, &file->contents.tensors[index], true, entry, error);
}

fpjit_status fpjit_file_peek(const fpjit_file *file, size_t index, fpjit_file_entry *entry,
                             fpjit_error *error)
{
    TRY(check_index(file, index, error));
    return describe_entry(file, &file->contents.tensors[index], false, entry, error);
}

fpjit_status fpjit_file_copy(const fpjit_file *file, size_t index, const fpjit_tensor *to,
                             fpjit_error *error)
{
    TRY(check_index(file, index, error));
    REQUIRE(to, error);
    fpjit_tensor given;
    TRY(sized_read(&given, sizeof given, to, "fpjit_tensor", error));
    const named_tensor *t = &file->contents.tensors[index];
    fpjit_tensor target = {sizeof target, t->spec};
    for (part p = 0; p < PART_COUNT; p++) {
        const fpjit_plane *plane = part_plane(&given, p), *own = part_plane(&t->view, p);
        if (own->bytes && (!plane->data || plane->bytes < own->bytes || plane->offset ||
                           plane->layout != own->layout || given.device.kind != FPJIT_CPU))
            return FAIL(error, FPJIT_ERROR_BUFFER,
                        "plane %d of '%.120s' needs %zu bytes of the host's memory, laid out as in "
                        "its entry",
                        (int)p, t->name, own->bytes);
        *part_plane(&target, p) = (fpjit_plane){plane->data, own->bytes};
    }
    fpjit_error cause;
    fpjit_context *context = NULL;
    return find_context((fpjit_file *)file, t, false, &context, &cause) &&
                   tensor_file_copy(&file->contents, t, context, &target, &cause)
               ? FPJIT_OK
               : error_hand_over(&cause, error);
}

fpjit_status fpjit_file_entry_named(const fpjit_file *file, const char *name,
                                    fpjit_file_entry *entry, fpjit_error *error)
{
    REQUIRE(file, error);
    REQUIRE(name, error);
    const named_tensor *t = tensor_file_find(&file->contents, name);
    if (!t)
        return FAIL(error, FPJIT_ERROR_NOT_FOUND, "the file has no tensor named '%.120s'", name);
    return describe_entry(file, t, true, entry, error);
}

fpjit_status fpjit_file_read(const fpjit_file *file, const void *from, size_t bytes, void *to,
                             fpjit_error *error)
{
    REQUIRE(file, error);
    if (bytes == 0)
        return FPJIT_OK;
    REQUIRE(from, error);
    REQUIRE(to, error);
    fpjit_error cause;
    return tensor_file_read(&file->contents, from, bytes, to, &cause)
               ? FPJIT_OK
               : error_hand_over(&cause, error);
}
