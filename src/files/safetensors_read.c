/* A safetensors file is the length of a JSON header in 8 bytes, the header, and the data. */
#include "files/tensor_file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The file packs all rows into one stream, where a kernel wants each to start on a byte. */
static bool pad_rows(tensor_file *file, named_tensor *t, fpjit_error *error)
{
    int64_t row_bits = t->view.columns * t->dtype->bits, row_bytes = (row_bits + 7) / 8;
    size_t stream_bytes = t->view.codes.bytes, bytes = (size_t)(t->view.rows * row_bytes);
    uint8_t *rows = tensor_file_scratch(file, bytes + stream_bytes, error);
    if (!rows || !tensor_file_read(file, t->view.codes.data, stream_bytes, rows + bytes, error))
        return false;
    const uint8_t *stream = rows + bytes;
    for (int64_t row = 0; row < t->view.rows; row++) {
        for (int64_t i = 0; i < row_bytes; i++) {
            size_t at = (size_t)(row * row_bits / 8 + i);
            unsigned pair =
                stream[at] | (at + 1 < stream_bytes ? (unsigned)stream[at + 1] << 8 : 0);
            rows[row * row_bytes + i] = (uint8_t)(pair >> (row * row_bits % 8));
        }
    }
    t->view.codes = (fpjit_plane){.data = rows, .bytes = bytes};
    return true;
}

static bool read_entry(tensor_file *file, json_t *entry, mapping data, named_tensor *t,
                       fpjit_error *error)
{
    const char *type = NULL;
    json_t *sizes = NULL;
    json_int_t start = 0, end = 0;
    json_error_t reason;
    if (json_unpack_ex(entry, &reason, 0, "{s:s, s:o, s:[II!]}", "dtype", &type, "shape", &sizes,
                       "data_offsets", &start, &end) != 0)
        return REFUSE(error, "its entry in the header is damaged: %s", reason.text);
    t->dtype = dtype_named(type);
    if (!t->dtype)
        return REFUSE(error, "its dtype '%.40s' is unknown", type);
    int64_t rows = 0, columns = 0;
    if (!shape_read(sizes, &t->shape, error) || !shape_fold(&t->shape, &rows, &columns, error))
        return false;

    int64_t bits = rows * columns * t->dtype->bits;
    if (start < 0 || end < start || bits % 8 != 0 || end - start != bits / 8)
        return REFUSE(error,
                      "its offsets, %lld to %lld, disagree with its shape, which needs %.17g bytes",
                      start, end, (double)bits / 8);
    if ((uint64_t)end > data.bytes)
        return REFUSE(error,
                      "its offsets pass the end of the file: it ends at %lld, and the data at %zu. "
                      "Was the file cut short?",
                      end, data.bytes);
    t->entry = (fpjit_plane){data.data + start, (size_t)(end - start)};
    return tensor_attach(file, t, t->dtype->spec, t->entry.data, t->entry.bytes, error);
}

/* ---- Tensors that fpjit quantized ---- */

static named_tensor *indexed(const tensor_file *file, const json_t *positions, const char *name)
{
    const json_t *position = json_object_get(positions, name);
    return position ? &file->tensors[json_integer_value(position)] : NULL;
}

static bool take_plane(named_tensor *t, part p, const named_tensor *holder, fpjit_error *error)
{
    fpjit_plane *plane = part_plane(&t->view, p);
    if (holder->view.codes.bytes != plane->bytes)
        return REFUSE(error, "its spec and shape need %zu bytes of %s, but the file has %zu",
                      plane->bytes, plane_info(t->spec, p).name, holder->view.codes.bytes);
    int64_t rows = part_grid_of(t, p).rows;
    if (p == PART_CODES && holder->view.rows != rows)
        return REFUSE(error, "its shape needs %" PRId64 " rows of %s, but the file has %" PRId64,
                      rows, plane_info(t->spec, p).name, holder->view.rows);
    *plane = holder->view.codes;
    return true;
}

/* The tensor that holds a part is folded into its owner, and loses its name. */
static bool read_part(const tensor_file *file, json_t *positions, const json_t *record,
                      named_tensor *t, part p, fpjit_error *error)
{
    const char *key = plane_info(t->spec, p).name;
    const json_t *named = key ? json_object_get(record, key) : NULL;
    if (!(parts_allowed(t->spec) & PART_BIT(p)))
        return !named || REFUSE(error, "it has %s, but its spec %s", key,
                                spec_info(t->spec).scale ? "is no integer" : "has no block");
    if (!named && !(parts_needed(t->spec) & PART_BIT(p)))
        return true;
    const char *name = json_string_value(named);
    named_tensor *holder = name ? indexed(file, positions, name) : NULL;
    if (!holder)
        return REFUSE(error, "the file has no %s for it", key);
    if (!take_plane(t, p, holder, error))
        return false;
    json_object_del(positions, name);
    holder->name = NULL;
    return true;
}

/* A written format comes from the file's own definition, whatever its name means here. */
static bool find_definition(const json_t *definitions, const json_t *index, const char **spec,
                            fpjit_error *error)
{
    *spec = json_is_integer(index)
                ? json_string_value(json_array_get(definitions, (size_t)json_integer_value(index)))
                : NULL;
    return *spec || REFUSE(error, "its format is not among the file's " DEFINITIONS_KEY);
}

static bool read_quantized(tensor_file *file, json_t *positions, const char *name, json_t *record,
                           const json_t *definitions, fpjit_error *error)
{
    const char *spec = NULL;
    json_t *sizes = NULL;
    json_int_t columns = 0;
    json_error_t reason;
    if (json_unpack_ex(record, &reason, 0, "{s:s, s:o, s?I}", "spec", &spec, "shape", &sizes,
                       "columns", &columns) != 0)
        return REFUSE(error, "its entry in " MANIFEST_KEY " is damaged: %s", reason.text);
    named_tensor *t = indexed(file, positions, name);
    if (!t)
        return REFUSE(error, "it is listed in " MANIFEST_KEY ", but the file has no codes for it");
    json_object_del(positions, name);

    const json_t *format = json_object_get(record, "format");
    if (format && !find_definition(definitions, format, &spec, error))
        return false;
    named_tensor holder = *t;
    t->columns = columns;
    if (!shape_read(sizes, &t->shape, error) || !tensor_attach(file, t, spec, NULL, 0, error))
        return false;
    bool is_written = spec_info(t->spec).definition;
    record = is_written ? json_object_get(record, "planes") : record;
    for (part p = PART_SCALES; p <= PART_TENSOR_SCALE; p++)
        t->parts |= json_object_get(record, plane_info(NULL, p).name) ? PART_BIT(p) : 0;
    t->parts &= parts_allowed(t->spec);
    if (!tensor_measure(t, error))
        return false;
    t->is_quantized = true;
    /* Codes that the record does not name are under the tensor's own name. */
    bool are_apart = is_written || json_object_get(record, "codes");
    if (!are_apart && !take_plane(t, PART_CODES, &holder, error))
        return false;
    for (part p = are_apart ? PART_CODES : PART_SCALES; p < PART_COUNT; p++)
        if (!read_part(file, positions, record, t, p, error))
            return false;
    return true;
}

static bool apply_manifest(tensor_file *file, json_t *manifest, const json_t *definitions,
                           fpjit_error *error)
{
    json_t *positions = json_object();
    bool done = true;
    for (size_t i = 0; done && i < file->count; i++)
        done = json_object_set_new(positions, file->tensors[i].name, json_integer((json_int_t)i)) ==
                   0 ||
               REFUSE_MEMORY(error);
    for (void *at = json_object_iter(manifest); done && at;
         at = json_object_iter_next(manifest, at))
        done = read_quantized(file, positions, json_object_iter_key(at), json_object_iter_value(at),
                              definitions, error) ||
               REFUSE_IN(error, "tensor '%s'", json_object_iter_key(at));
    json_decref(positions);

    size_t kept = 0;
    for (size_t i = 0; i < file->count; i++) {
        if (file->tensors[i].name)
            file->tensors[kept++] = file->tensors[i];
        else
            fpjit_spec_free(file->tensors[i].spec);
    }
    file->count = kept;
    return done;
}

/* The safetensors library takes only strings, so any other value becomes its JSON text. */
static bool spell_values(json_t *metadata)
{
    bool done = metadata != NULL;
    for (void *at = json_object_iter(metadata); done && at;
         at = json_object_iter_next(metadata, at)) {
        if (json_is_string(json_object_iter_value(at)))
            continue;
        char *text = json_dumps(json_object_iter_value(at), JSON_COMPACT | JSON_ENCODE_ANY);
        done = text && json_object_iter_set_new(metadata, at, json_string(text)) == 0;
        free(text);
    }
    return done;
}

static json_t *parse_entry(const json_t *metadata, const char *key)
{
    const char *text = json_string_value(json_object_get(metadata, key));
    return text ? json_loads(text, JSON_REJECT_DUPLICATES, NULL) : NULL;
}

static bool read_metadata(tensor_file *file, fpjit_error *error)
{
    json_t *metadata = json_object_get(file->header, "__metadata__");
    if (!metadata || json_is_null(metadata))
        return true;
    if (!json_is_object(metadata))
        return REFUSE(error, "its __metadata__ is not a JSON object");
    file->metadata = json_copy(metadata);
    json_object_del(file->metadata, VERSION_KEY);
    json_object_del(file->metadata, MANIFEST_KEY);
    json_object_del(file->metadata, DEFINITIONS_KEY);
    if (!spell_values(file->metadata))
        return REFUSE_MEMORY(error);
    if (!json_object_get(metadata, VERSION_KEY) && !json_object_get(metadata, MANIFEST_KEY))
        return true;

    const char *version = json_string_value(json_object_get(metadata, VERSION_KEY));
    if (!version || (strcmp(version, "1") != 0 && strcmp(version, FORMAT_VERSION) != 0 &&
                     strcmp(version, FORMAT_VERSION_WITH_DEFINITIONS) != 0))
        return REFUSE(error,
                      "its format version is '%.20s', and this fpjit reads 1 "
                      "to " FORMAT_VERSION_WITH_DEFINITIONS,
                      version ? version : "missing");
    json_t *manifest = parse_entry(metadata, MANIFEST_KEY),
           *definitions = parse_entry(metadata, DEFINITIONS_KEY);
    bool done = json_is_object(manifest)
                    ? apply_manifest(file, manifest, definitions, error)
                    : REFUSE(error, "its " MANIFEST_KEY " is missing or damaged");
    json_decref(manifest);
    json_decref(definitions);
    return done;
}

static bool read_header(tensor_file *file, mapping *data, fpjit_error *error)
{
    uint64_t length = 0;
    if (file->contents.bytes < sizeof length + 2)
        return REFUSE(error, "it is too short to be a .safetensors or .npy file");
    if (!tensor_file_read(file, file->contents.data, sizeof length, &length, error))
        return false;
    if (length > LONGEST_HEADER)
        return REFUSE(error,
                      "it is not a .safetensors or .npy file: its header would be %" PRIu64
                      " bytes long, and the limit is 100 MB",
                      length);
    if (length > file->contents.bytes - sizeof length)
        return REFUSE(error,
                      "its header of %" PRIu64
                      " bytes passes the end of the file. Was the file cut short?",
                      length);
    json_error_t reason;
    char *text = malloc(length + 1);
    bool has_text =
        text ? tensor_file_read(file, file->contents.data + sizeof length, length, text, error)
             : REFUSE_MEMORY(error);
    if (has_text)
        file->header = json_loadb(text, length, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &reason);
    free(text);
    if (!has_text)
        return false;
    if (!json_is_object(file->header))
        return REFUSE(error, "its header is not a JSON object: %s",
                      file->header ? "it is a list" : reason.text);
    *data = (mapping){file->contents.data + sizeof length + length,
                      file->contents.bytes - sizeof length - length};
    return true;
}

bool safetensors_read(tensor_file *file, fpjit_error *error)
{
    mapping data;
    if (!read_header(file, &data, error))
        return false;
    file->tensors = calloc(json_object_size(file->header) + 1, sizeof *file->tensors);
    if (!file->tensors)
        return REFUSE_MEMORY(error);
    for (void *at = json_object_iter(file->header); at;
         at = json_object_iter_next(file->header, at)) {
        const char *name = json_object_iter_key(at);
        if (strcmp(name, "__metadata__") == 0)
            continue;
        named_tensor *t = &file->tensors[file->count++];
        t->name = name;
        if (!read_entry(file, json_object_iter_value(at), data, t, error))
            return REFUSE_IN(error, "tensor '%s'", name);
    }
    if (!check_no_overlap(file, error) || !read_metadata(file, error))
        return false;
    for (named_tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        t->entry = t->view.codes;
        bool is_ragged =
            !t->is_quantized && t->view.rows > 0 && t->view.columns * t->dtype->bits % 8 != 0;
        if (is_ragged && !pad_rows(file, t, error))
            return false;
    }
    return true;
}
