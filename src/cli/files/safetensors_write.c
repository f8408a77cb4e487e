#include "cli/files/tensor_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An entry of the header: a tensor's codes, or its scales. */
typedef struct entry {
    json_t *description;
    fpjit_plane *plane;
    int alignment;
    size_t offset;
} entry;

typedef struct header_builder {
    json_t *header, *manifest;
    entry *entries;
    size_t count;
} header_builder;

static bool add_entry(header_builder *b, const char *name, const dtype *type, const shape *s,
                      fpjit_plane *plane)
{
    json_t *description = json_pack("{s:s, s:o}", "dtype", type->name, "shape", shape_json(s));
    b->entries[b->count++] = (entry){description, plane, (type->bits + 7) / 8, 0};
    return json_object_set_new(b->header, name, description) == 0;
}

static int64_t blocks_in(int64_t length, int64_t block)
{
    return length ? (length - 1) / block + 1 : 0;
}

static bool add_scales(header_builder *b, named_tensor *t, const fpjit_spec_info *info,
                       json_t *record)
{
    /* The user may have a tensor of the usual name. */
    char *name = NULL;
    if (asprintf(&name, "%s.scales", t->name) < 0)
        return false;
    for (int number = 2; json_object_get(b->header, name); number++) {
        free(name);
        if (asprintf(&name, "%s.scales%d", t->name, number) < 0)
            return false;
    }
    shape grid = {2,
                  {blocks_in(t->view.rows, info->block_rows),
                   blocks_in(t->view.columns, info->block_columns)}};
    const char *type = info->scale_bytes == 1 ? "U8" : info->scale_bytes == 2 ? "U16" : "U32";
    bool added = add_entry(b, name, dtype_named(type), &grid, &t->view.scales) &&
                 json_object_set_new(record, "scales", json_string(name)) == 0;
    free(name);
    return added;
}

static bool add_tensor(header_builder *b, named_tensor *t)
{
    const dtype *plain = t->spec ? dtype_of_spec(t->spec) : t->dtype;
    if (!t->spec || (plain && !t->is_quantized))
        return add_entry(b, t->name, plain, &t->shape, &t->view.codes);

    fpjit_spec_info info = {.size = sizeof info};
    fpjit_spec_describe(t->spec, &info, NULL);
    json_t *record =
        json_pack("{s:s, s:o}", "spec", fpjit_spec_text(t->spec), "shape", shape_json(&t->shape));
    shape rows = {2, {t->view.rows, (t->view.columns * info.bits + 7) / 8}};
    return json_object_set_new(b->manifest, t->name, record) == 0 &&
           add_entry(b, t->name, plain ? plain : dtype_named("U8"), plain ? &t->shape : &rows,
                     &t->view.codes) &&
           (!info.scale || add_scales(b, t, &info, record));
}

static bool add_metadata(header_builder *b, const json_t *given, bool is_quantized)
{
    json_t *metadata = given ? json_deep_copy(given) : json_object();
    bool added = metadata != NULL;
    if (added && (is_quantized || json_object_size(b->manifest))) {
        char *manifest = json_dumps(b->manifest, JSON_COMPACT);
        added = manifest &&
                json_object_set_new(metadata, VERSION_KEY, json_string(FORMAT_VERSION)) == 0 &&
                json_object_set_new(metadata, MANIFEST_KEY, json_string(manifest)) == 0;
        free(manifest);
    }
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
        return NO_MEMORY(error);
    if (!output_create(out, path, sizeof padded + padded + data_bytes, error))
        return false;
    char *header = (char *)out->contents.data + sizeof padded;
    memcpy(out->contents.data, &padded, sizeof padded);
    memset(header, ' ', padded);
    if (json_dumpb(b->header, header, length, JSON_COMPACT) != length)
        return NO_MEMORY(error);
    for (entry *e = b->entries; e < b->entries + b->count; e++)
        e->plane->data = header + padded + e->offset;
    return true;
}

bool safetensors_create(output_file *out, const char *path, named_tensor *tensors, size_t count,
                        const json_t *metadata, bool is_quantized, fpjit_error *error)
{
    for (size_t i = 0; i < count; i++)
        if (!tensor_measure(&tensors[i], error))
            return problem_in(error, "tensor '%s'", tensors[i].name);

    header_builder b = {json_object(), json_object(), calloc(2 * count + 1, sizeof(entry)), 0};
    bool built = b.header && b.manifest && b.entries;
    /* The users' names are taken first, so that no name for scales can displace one. */
    for (size_t i = 0; built && i < count; i++)
        built = json_object_set_new(b.header, tensors[i].name, json_null()) == 0;
    for (size_t i = 0; built && i < count; i++)
        built = add_tensor(&b, &tensors[i]);
    size_t data_bytes = 0;
    built = built && add_metadata(&b, metadata, is_quantized) && assign_offsets(&b, &data_bytes);

    bool created = built ? create(&b, out, path, data_bytes, error) : NO_MEMORY(error);
    json_decref(b.header);
    json_decref(b.manifest);
    free(b.entries);
    return created;
}
