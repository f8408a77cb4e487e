/* The public calls that write a checkpoint. */
#include "files/api/pack.h"
#include "files/roles.h"
#include "files/writing/writer.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

typedef struct saving {
    fpjit_tensor *sources;
    named_tensor *results; /* One for each source. They own their specs. */
    size_t count;
    json_t *metadata;
    tensor_file like;
    fpjit_context *own_context;
    destination to;
    writer writer;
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

static bool find_destination(saving *s, const char *path, const char *like, bool reads_tensors,
                             const fpjit_save_options *o, fpjit_error *error)
{
    /* Of a model that is only an example, its config need not be one that fpjit can read. */
    if (like && !tensor_file_open(&s->like, like, NULL, error)) {
        tensor_file_close(&s->like);
        if (reads_tensors || error->status != FPJIT_ERROR_UNSUPPORTED ||
            !tensor_file_open_raw(&s->like, like, NULL, error))
            return false;
    }
    s->to = (destination){path,
                          o->layout,
                          like ? &s->like : NULL,
                          s->metadata,
                          o->activations,
                          .shard_bytes = o->shard_bytes,
                          .context = o->context,
                          o->note,
                          o->user};
    if (!destination_settle(&s->to, error))
        return false;
    if (like && !reads_tensors && s->to.container != INTO_FOLDER && s->to.container != INTO_GGUF)
        return REFUSE(error, "only a folder or a GGUF file can be like another checkpoint");
    if (s->to.context || !(reads_tensors || like || s->to.is_compressed))
        return true;
    bool done = !fpjit_context_create(NULL, &s->own_context, error);
    s->to.context = s->own_context;
    return done;
}

/* Roles tell another tool's layout which tensors are linear layers. */
static bool assign_roles(saving *s, fpjit_error *error)
{
    tensor_file all = {s->like.path, .tensors = s->results, .count = s->count};
    bool done = tensor_file_index(&all, error) && check_names_differ(all.by_name, error) &&
                roles_assign(&all, error);
    free((void *)all.by_name.tensors);
    return done;
}

static bool create(saving *s, fpjit_error *error)
{
    if (s->to.container == INTO_NPY &&
        (s->count != 1 || s->results->is_quantized || json_object_size(s->metadata)))
        return REFUSE(error,
                      "%s: a .npy file holds one ordinary tensor and no metadata; write a "
                      ".safetensors file",
                      s->to.path);
    for (size_t i = 0; i < s->count;) {
        if (!destination_drops(&s->to, &s->results[i])) {
            i++;
            continue;
        }
        fpjit_spec_free(s->results[i].spec);
        memmove(s->results + i, s->results + i + 1, (--s->count - i) * sizeof *s->results);
        memmove(s->sources + i, s->sources + i + 1, (s->count - i) * sizeof *s->sources);
    }
    bool is_plain_file = s->to.container == INTO_SAFETENSORS || s->to.container == INTO_NPY;
    return (is_plain_file || assign_roles(s, error)) &&
           writer_open(&s->writer, &s->to, s->results, s->count, error);
}

static fpjit_status finish(saving *s, bool done, const fpjit_error *cause, fpjit_error *error)
{
    int number = errno;
    writer_close(&s->writer);
    tensor_file_close(&s->like);
    fpjit_context_free(s->own_context);
    for (size_t i = 0; i < s->count; i++)
        fpjit_spec_free(s->results[i].spec);
    free(s->sources);
    free(s->results);
    json_decref(s->metadata);
    errno = number;
    return done ? FPJIT_OK : error_hand_over(cause, error);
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
                take_entries(&s, entries, count, &cause) &&
                find_destination(&s, path, given.like, false, &given, &cause) && create(&s, &cause);
    done = json_had_memory(done, &cause);
    for (size_t i = 0; done && i < s.count; i++)
        done = writer_begin(&s.writer, i, &cause) &&
               (write_tensor(&s.sources[i], &s.results[i], given.stream, &cause) ||
                REFUSE_IN(&cause, "tensor '%s'", s.results[i].name)) &&
               writer_finish(&s.writer, i, &cause);
    done = json_had_memory(done, &cause) && writer_commit(&s.writer, &cause);
    return finish(&s, done, &cause, error);
}

fpjit_status fpjit_file_convert(const char *input, const char *output,
                                const fpjit_save_options *options, fpjit_error *error)
{
    REQUIRE(input, error);
    REQUIRE(output, error);
    fpjit_save_options given;
    TRY(sized_read(&given, sizeof given, options, "fpjit_save_options", error));
    if (given.like)
        return FAIL_ARGUMENT(error, "a conversion is like its input, and takes no `like`");

    saving s = {0};
    fpjit_error cause;
    size_t bytes = 0;
    bool done = read_metadata(&s, given.metadata, &cause) &&
                find_destination(&s, output, input, true, &given, &cause) &&
                check_output_is_harmless(output, OUTPUT_QUANTIZED, &s.like, &cause) &&
                (!s.like.metadata || json_object_update_missing(s.metadata, s.like.metadata) == 0 ||
                 REFUSE_MEMORY(&cause)) &&
                checkpoint_convert(&s.like, &s.to, &bytes, &cause);
    return finish(&s, json_had_memory(done, &cause), &cause, error);
}

fpjit_status fpjit_layout_check(const char *layout, const fpjit_spec *spec, int64_t rows,
                                int64_t columns, fpjit_error *error)
{
    REQUIRE(layout, error);
    REQUIRE(spec, error);
    if (rows < 0 || columns < 0)
        return FAIL(error, FPJIT_ERROR_SHAPE, "a size is negative");
    destination to = {.layout = layout,
                      .container = strcasecmp(layout, LAYOUT_GGUF) ? INTO_FOLDER : INTO_GGUF,
                      .is_compressed = !strcasecmp(layout, LAYOUT_COMPRESSED)};
    named_tensor t = {
        "layer.weight", {2, {rows, columns}}, .is_quantized = true, (fpjit_spec *)spec};
    fpjit_error cause;
    return check_layout_name(layout, &cause) && tensor_measure(&t, &cause) &&
                   destination_holds(&to, &t, &cause)
               ? FPJIT_OK
               : error_hand_over(&cause, error);
}
