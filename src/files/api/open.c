/* The public calls that read a file. */
#include "files/tensor_file.h"
#include "fpjit_files.h"

#include <errno.h>
#include <stdlib.h>

struct fpjit_file {
    tensor_file contents;
    char *metadata;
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

    fpjit_error cause;
    const char *raw_spec = given.raw_spec ? fpjit_spec_text(given.raw_spec) : NULL;
    if (tensor_file_open(&opened->contents, path, raw_spec, &cause)) {
        const json_t *metadata = opened->contents.metadata;
        opened->contents.path = NULL;
        opened->metadata = metadata ? json_dumps(metadata, JSON_COMPACT) : strdup("{}");
        if (json_had_memory(opened->metadata || REFUSE_MEMORY(&cause), &cause)) {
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
    free(file->metadata);
    free(file);
}

fpjit_status fpjit_file_describe(const fpjit_file *file, fpjit_file_info *info, fpjit_error *error)
{
    REQUIRE(file, error);
    fpjit_file_info ours = {.entry_count = file->contents.count, .metadata = file->metadata};
    return sized_write(info, &ours, sizeof ours, "fpjit_file_info", error);
}

static fpjit_status describe_entry(const named_tensor *t, fpjit_file_entry *entry,
                                   fpjit_error *error)
{
    fpjit_file_entry ours = {.name = t->name,
                             .rank = t->shape.rank,
                             .shape = t->shape.sizes,
                             .dtype = t->dtype && !t->is_quantized ? t->dtype->name : NULL,
                             .tensor = &t->view,
                             .foreign_scales = lacks_its_scales(t) ? t->partner : NULL};
    return sized_write(entry, &ours, sizeof ours, "fpjit_file_entry", error);
}

fpjit_status fpjit_file_entry_at(const fpjit_file *file, size_t index, fpjit_file_entry *entry,
                                 fpjit_error *error)
{
    REQUIRE(file, error);
    if (index >= file->contents.count)
        return FAIL_ARGUMENT(error, "there is no entry %zu: the file has %zu", index,
                             file->contents.count);
    return describe_entry(&file->contents.tensors[index], entry, error);
}

fpjit_status fpjit_file_entry_named(const fpjit_file *file, const char *name,
                                    fpjit_file_entry *entry, fpjit_error *error)
{
    REQUIRE(file, error);
    REQUIRE(name, error);
    const named_tensor *t = tensor_file_find(&file->contents, name);
    if (!t)
        return FAIL(error, FPJIT_ERROR_NOT_FOUND, "the file has no tensor named '%.120s'", name);
    return describe_entry(t, entry, error);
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
