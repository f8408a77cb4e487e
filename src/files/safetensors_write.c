#include "files/tensor_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An entry of the header: one plane of a tensor. */
typedef struct entry {
    json_t *description;
    fpjit_plane *plane;
    int alignment;
    size_t offset;
} entry;

typedef struct header_builder {
    json_t *header, *manifest;
    json_t *definitions; /* The index of each in the list that the file gets. */
    entry *entries;
    size_t count;
    fpjit_plane nothing;
} header_builder;

static bool add_entry(header_builder *b, const char *name, const dtype *type, const shape *s,
                      fpjit_plane *plane)
{
    json_t *description = json_pack("{s:s, s:o}", "dtype", type->name, "shape", shape_json(s));
    b->entries[b->count++] = (entry){description, plane, (type->bits + 7) / 8, 0};
    return json_object_set_new(b->header, name, description) == 0;
}

static const dtype *dtype_of_part(const named_tensor *t, part p, int bits)
{
    bool is_written = spec_info(t->spec).definition;
    if (is_written ? bits != 16 && bits != 32 : p == PART_CODES)
        return dtype_named("U8");
    if (p == PART_TENSOR_SCALE && !is_written)
        return dtype_named("F32");
    char name[16];
    bool is_signed = p == PART_ZEROS && !is_written && spec_info(t->spec).is_signed;
    snprintf(name, sizeof name, "%c%d", is_signed ? 'I' : 'U', bits);
    return dtype_named(name);
}

static bool add_part(header_builder *b, named_tensor *t, part p, json_t *record)
{
    part_grid grid = part_grid_of(t, p);
    if (grid.bits == 0)
        return true;
    const dtype *type = dtype_of_part(t, p, grid.bits);
    const char *key = plane_info(t->spec, p).name;
    grid.columns = (grid.columns * grid.bits + 7) / type->bits;
    /* The user may have a tensor of the usual name. */
    char *name = NULL;
    if (asprintf(&name, "%s.%s", t->name, key) < 0)
        return false;
    for (int number = 2; json_object_get(b->header, name); number++) {
        free(name);
        if (asprintf(&name, "%s.%s%d", t->name, key, number) < 0)
            return false;
    }
    bool added =
        add_entry(b, name, type, &(shape){2, {grid.rows, grid.columns}}, part_plane(&t->view, p)) &&
        json_object_set_new(record, key, json_string(name)) == 0;
    free(name);
    return added;
}

/* Returns the record's object for its planes, whose names could be any key. */
static json_t *add_definition(header_builder *b, const char *definition, json_t *record)
{
    if (!json_object_get(b->definitions, definition))
        json_object_set_new(b->definitions, definition,
                            json_integer((json_int_t)json_object_size(b->definitions)));
    bool added =
        json_object_set(record, "format", json_object_get(b->definitions, definition)) == 0 &&
        json_object_set_new(record, "planes", json_object()) == 0;
    return added ? json_object_get(record, "planes") : NULL;
}

static bool add_tensor(header_builder *b, named_tensor *t)
{
    const dtype *plain = t->spec ? dtype_of_spec(t->spec) : t->dtype;
    if (!t->spec || (plain && !t->is_quantized))
        return add_entry(b, t->name, plain, &t->shape, &t->view.codes);

    json_t *record =
        json_pack("{s:s, s:o}", "spec", fpjit_spec_name(t->spec), "shape", shape_json(&t->shape));
    bool added = json_object_set_new(b->manifest, t->name, record) == 0;
    if (plain)
        return added && add_entry(b, t->name, plain, &t->shape, &t->view.codes);
    if (added && t->columns)
        added = json_object_set_new(record, "columns", json_integer(t->columns)) == 0;
    /* Under the name itself, other loaders meet a shape that fits no model. With nothing there,
     * some would fill the layer with random numbers and go on. */
    added = added && add_entry(b, t->name, dtype_named("U8"), &(shape){1, {0}}, &b->nothing);
    const char *definition = spec_info(t->spec).definition;
    json_t *planes = added && definition ? add_definition(b, definition, record) : record;
    for (part p = 0; added && p < PART_COUNT; p++)
        added = planes && add_part(b, t, p, planes);
    return added;
}

/* Takes the reference. */
static bool set_as_text(json_t *metadata, const char *key, json_t *value)
{
    char *text = value ? json_dumps(value, JSON_COMPACT) : NULL;
    bool added = text && json_object_set_new(metadata, key, json_string(text)) == 0;
    free(text);
    json_decref(value);
    return added;
}

static json_t *keys_of(json_t *object)
{
    json_t *keys = json_array();
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        json_array_append_new(keys, json_string(json_object_iter_key(at)));
    return keys;
}

static bool add_metadata(header_builder *b, const json_t *given)
{
    json_t *metadata = given ? json_deep_copy(given) : json_object();
    bool added = metadata != NULL;
    bool has_definitions = json_object_size(b->definitions) > 0;
    if (added && json_object_size(b->manifest))
        added =
            json_object_set_new(metadata, VERSION_KEY,
                                json_string(has_definitions ? FORMAT_VERSION_WITH_DEFINITIONS
                                                            : FORMAT_VERSION)) == 0 &&
            set_as_text(metadata, MANIFEST_KEY, json_incref(b->manifest)) &&
            (!has_definitions || set_as_text(metadata, DEFINITIONS_KEY, keys_of(b->definitions)));
    if (added && json_object_size(metadata))
        added = json_object_set(b->header, "__metadata__", metadata) == 0;
    json_decref(metadata);
    return added;
}

/* Wider types go first, so that each is aligned with no gaps, which the format forbids. */
static bool assign_offsets(header_builder *b, size_t *total)
{
    *total = 0;
    for (int alignment = 8; alignment > 0; alignment /= 2) {
        for (entry *e = b->entries; e < b->entries + b->count; e++) {
            if (e->alignment != alignment)
                continue;
            e->offset = *total;
            *total += e->plane->bytes;
            if (json_object_set_new(e->description, "data_offsets",
                                    json_pack("[II]", (json_int_t)e->offset, (json_int_t)*total)) !=
                0)
                return false;
        }
    }
    return true;
}

static bool create(header_builder *b, output_file *out, const char *path, size_t data_bytes,
                   fpjit_error *error)
{
    size_t length = json_dumpb(b->header, NULL, 0, JSON_COMPACT);
    uint64_t padded = (length + 7) / 8 * 8;
    if (length == 0)
        return REFUSE_MEMORY(error);
    if (padded > LONGEST_HEADER)
        return REFUSE(error,
                      "%s: its header would be %zu bytes long, and the limit is 100 MB; write "
                      "fewer tensors or less metadata to each file",
                      path, (size_t)padded);
    if (!output_create(out, path, sizeof padded + padded + data_bytes, error))
        return false;
    char *header = (char *)out->contents.data + sizeof padded;
    memcpy(out->contents.data, &padded, sizeof padded);
    memset(header, ' ', padded);
    if (json_dumpb(b->header, header, length, JSON_COMPACT) != length)
        return REFUSE_MEMORY(error);
    for (entry *e = b->entries; e < b->entries + b->count; e++)
        e->plane->data = header + padded + e->offset;
    return true;
}

/* The users' names are taken first, so that no name for a part can displace one. */
static bool reserve_name(json_t *header, const char *name, fpjit_error *error)
{
    if (strcmp(name, "__metadata__") == 0)
        return REFUSE(error, "safetensors keeps that name for itself");
    if (json_object_get(header, name))
        return REFUSE(error, "two tensors have that name");
    return json_object_set_new(header, name, json_null()) == 0 ||
           REFUSE(error, "its name is not UTF-8");
}

/* A name that promises something else would mislead every reader but ours. */
static bool check_path(const char *path, fpjit_error *error)
{
    static const char *const endings[] = {".pt",  ".pth",  ".bin",  ".ckpt", ".pkl",
                                          ".npz", ".gguf", ".onnx", ".h5",   ".json",
                                          ".csv", ".txt",  ".gz",   ".zip"};
    const char *name = file_name_of(path);
    bool misleads =
        strcmp(path, "-") == 0 || strcasestr(name, ".safetensors:") || strcasestr(name, ".npy:");
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++)
        misleads = misleads || path_ends_in(name, endings[i]);
    return !misleads ||
           REFUSE(error, "'%.300s' would be a safetensors file; end its name in .safetensors",
                  path);
}

bool safetensors_create(output_file *out, const char *path, named_tensor *tensors, size_t count,
                        const json_t *metadata, fpjit_error *error)
{
    if (!check_path(path, error))
        return false;
    header_builder b = {json_object(), json_object(), json_object(),
                        calloc((PART_COUNT + 1) * count + 1, sizeof(entry))};
    bool created = (b.header && b.manifest && b.definitions && b.entries) || REFUSE_MEMORY(error);
    for (size_t i = 0; created && i < count; i++)
        created = (reserve_name(b.header, tensors[i].name, error) &&
                   tensor_measure(&tensors[i], error)) ||
                  REFUSE_IN(error, "tensor '%s'", tensors[i].name);
    for (size_t i = 0; created && i < count; i++)
        created = add_tensor(&b, &tensors[i]) || REFUSE_MEMORY(error);
    size_t data_bytes = 0;
    if (created)
        created = add_metadata(&b, metadata) && assign_offsets(&b, &data_bytes)
                      ? create(&b, out, path, data_bytes, error)
                      : REFUSE_MEMORY(error);
    json_decref(b.header);
    json_decref(b.manifest);
    json_decref(b.definitions);
    free(b.entries);
    return created;
}
