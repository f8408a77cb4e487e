/* The public call that writes a file. */
#include "files/api/pack.h"
#include "files/roles.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

typedef struct saving {
    fpjit_tensor *sources;
    named_tensor *results; /* One for each source. They own their specs. */
    size_t count;
    json_t *metadata;
    output_file output;
} saving;

static bool read_metadata(saving *s, const char *text, fpjit_error *error)
{
    json_error_t reason;
    s->metadata = json_loads(text ? text : "{}", JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &reason);
    if (!json_is_object(s->metadata))
        return REFUSE(error, "the metadata is not a JSON object: %s",
                      s->metadata ? "it is a list" : reason.text);
    for (void *at = json_object_iter(s->metadata); at;
         at = json_object_iter_next(s->metadata, at)) {
        const char *key = json_object_iter_key(at);
        if (!json_is_string(json_object_iter_value(at)))
            return REFUSE(error, "the metadata's '%.120s' is not a string", key);
        if (strcmp(key, VERSION_KEY) == 0 || strcmp(key, MANIFEST_KEY) == 0 ||
            strcmp(key, DEFINITIONS_KEY) == 0)
            return REFUSE(error, "the metadata's '%s' is kept for the file format", key);
    }
    return true;
}

static bool check_shape(const fpjit_tensor *source, named_tensor *result, fpjit_error *error)
{
    int64_t rows = 0, columns = 0;
    int64_t has_rows = source->transposed ? source->columns : source->rows;
    int64_t has_columns = source->transposed ? source->rows : source->columns;
    if (!shape_fold(&result->shape, &rows, &columns, error))
        return false;
    int64_t values = 0;
    if (!result->dtype && columns != has_columns && has_columns > 0 && has_rows > 0 &&
        !__builtin_mul_overflow(has_rows, has_columns, &values) && values == rows * columns)
        result->columns = has_columns;
    else if (rows != has_rows || columns != has_columns)
        return REFUSE_AS(error, FPJIT_ERROR_SHAPE,
                         "its shape folds to %" PRId64 "x%" PRId64 ", but the tensor is %" PRId64
                         "x%" PRId64,
                         rows, columns, has_rows, has_columns);
    return true;
}

/* Keys that only steer rounding leave the codes' meaning alone, so the values are compared. */
static bool check_dtype_fits(const dtype *type, const fpjit_spec *spec, fpjit_error *error)
{
    fpjit_spec *plain = NULL;
    if (type->spec && fpjit_spec_parse(type->spec, &plain, error) != FPJIT_OK)
        return false;
    fpjit_spec_info a = spec_info(spec), b = plain ? spec_info(plain) : (fpjit_spec_info){0};
    fpjit_spec_free(plain);
    if (!spec_is_plain(spec) || a.table_size || a.bits != b.bits ||
        a.exponent_bits != b.exponent_bits || a.nan != b.nan || a.largest != b.largest ||
        a.lowest != b.lowest)
        return REFUSE(error, "%s cannot hold %s; with no dtype, the file records the spec",
                      type->name, fpjit_spec_name(spec));
    return true;
}

/* A transposed view is stored as the matrix that it stands for, whose blocks are transposed too. */
static bool take_spec(const fpjit_tensor *source, fpjit_spec **spec, fpjit_error *error)
{
    return (source->transposed
                ? fpjit_spec_transpose(source->spec, spec, error)
                : fpjit_spec_parse(fpjit_spec_text(source->spec), spec, error)) == FPJIT_OK;
}

static bool take_entry(fpjit_tensor *source, named_tensor *result, fpjit_error *error)
{
    *source = result->view;
    result->view = (fpjit_tensor){0};
    if (!source->size)
        return REFUSE(error, "its tensor is NULL");
    if (!check_shape(source, result, error))
        return false;
    part_set allowed = source->spec ? parts_allowed(source->spec) : PART_BIT(PART_CODES);
    for (part p = PART_SCALES; p < PART_COUNT; p++)
        if (part_plane(source, p)->data && !(allowed & PART_BIT(p)))
            return REFUSE(error, "it has a plane for its %s, which its spec has no use for",
                          plane_info(NULL, p).name ? plane_info(NULL, p).name : "written format");
    if (result->is_quantized) {
        result->parts = parts_carried(source);
        return source->spec ? take_spec(source, &result->spec, error)
                            : REFUSE(error, "it has neither a dtype nor a spec");
    }
    if (source->rows * source->columns * result->dtype->bits % 8 != 0)
        return REFUSE(error, "as %s it does not fill whole bytes; save it with no dtype",
                      result->dtype->name);
    return !source->spec || check_dtype_fits(result->dtype, source->spec, error);
}

static bool take_entries(saving *s, const fpjit_file_entry *entries, size_t count,
                         fpjit_error *error)
{
    s->sources = calloc(count + 1, sizeof *s->sources);
    s->results = calloc(count + 1, sizeof *s->results);
    if (!s->sources || !s->results)
        return REFUSE_MEMORY(error);
    s->count = count;
    for (size_t i = 0; i < count; i++) {
        if (!tensor_of_entry(entries, i, &s->results[i], error))
            return false;
        if (!take_entry(&s->sources[i], &s->results[i], error))
            return REFUSE_IN(error, "tensor '%s'", s->results[i].name);
    }
    return true;
}

static bool create(saving *s, const char *path, fpjit_error *error)
{
    if (!path_is_npy(path))
        return safetensors_create(&s->output, path, s->results, s->count, s->metadata, error);
    if (s->count != 1 || s->results->is_quantized || json_object_size(s->metadata))
        return REFUSE(error,
                      "%s: a .npy file holds one ordinary tensor and no metadata; write a "
                      ".safetensors file",
                      path);
    return npy_create(&s->output, path, s->results, error);
}

static bool write_tensor(const fpjit_tensor *source, const named_tensor *result,
                         fpjit_stream stream, fpjit_error *error)
{
    if (source->device.kind == FPJIT_CPU)
        return tensor_pack(source, result, error);
    fpjit_tensor copy = {0};
    bool done = fpjit_tensor_clone((fpjit_device){FPJIT_CPU}, &copy, sizeof copy, source, stream,
                                   error) == FPJIT_OK &&
                tensor_pack(&copy, result, error);
    fpjit_tensor_free(&copy);
    return done;
}

fpjit_status fpjit_file_save(const char *path, const fpjit_file_entry *entries, size_t count,
                             const fpjit_save_options *options, fpjit_error *error)
{
    REQUIRE(path, error);
    if (count)
        REQUIRE(entries, error);
    fpjit_save_options given;
    TRY(sized_read(&given, sizeof given, options, "fpjit_save_options", error));

    saving s = {0};
    fpjit_error cause;
    bool done = read_metadata(&s, given.metadata, &cause) &&
                take_entries(&s, entries, count, &cause) && create(&s, path, &cause);
    done = json_had_memory(done, &cause);
    for (size_t i = 0; done && i < s.count; i++)
        done = write_tensor(&s.sources[i], &s.results[i], given.stream, &cause) ||
               REFUSE_IN(&cause, "tensor '%s'", s.results[i].name);
    done = done && output_commit(&s.output, &cause);

    int number = errno;
    output_close(&s.output);
    for (size_t i = 0; i < s.count; i++)
        fpjit_spec_free(s.results[i].spec);
    free(s.sources);
    free(s.results);
    json_decref(s.metadata);
    errno = number;
    return done ? FPJIT_OK : error_hand_over(&cause, error);
}
