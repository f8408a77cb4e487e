/* Writes a GGUF file with the metadata of another, byte for byte but for what it says of types. */
#include "files/gguf/gguf.h"
#include "files/names.h"
#include "files/writing/writer.h"

#include <inttypes.h>
#include <stdlib.h>

#define FILE_TYPE_KEY "general.file_type"
#define BLOCKS_VERSION_KEY "general.quantization_version"

/* llama.cpp's own limits. */
enum { MOST_AXES = 4, LONGEST_NAME = 63, BLOCKS_VERSION = 2 };

bool gguf_holds(const named_tensor *t, fpjit_error *error)
{
    const ggml_type *type = ggml_type_of(t);
    int64_t columns = t->shape.rank ? t->shape.sizes[t->shape.rank - 1] : 1;
    if (t->shape.rank > MOST_AXES || strlen(t->name) > LONGEST_NAME)
        return REFUSE(error, "GGUF takes up to %d axes, and names of up to %d bytes", MOST_AXES,
                      LONGEST_NAME);
    if (!t->spec)
        return type || REFUSE(error, "GGUF has no type for %s", t->dtype->name);
    const char *nearest = ggml_nearest(spec_info(t->spec).bits_per_value, columns);
    if (!type)
        return REFUSE(error, "GGUF has no type for %.200s; the nearest that it has is %s",
                      fpjit_spec_name(t->spec), nearest);
    return (columns % type->values == 0 && !t->columns) ||
           REFUSE(error,
                  "GGUF needs whole blocks of %d for %.200s, and its rows have %" PRId64
                  " values; the nearest that fits is %s",
                  type->values, fpjit_spec_name(t->spec), columns, nearest);
}

/* With no memory, it only counts. */
typedef struct header {
    uint8_t *memory;
    size_t length;
} header;

static void put(header *h, const void *data, size_t bytes)
{
    if (h->memory)
        memcpy(h->memory + h->length, data, bytes);
    h->length += bytes;
}

static void put_number(header *h, uint64_t number, size_t bytes)
{
    put(h, &number, bytes);
}

static void put_string(header *h, const char *text, size_t length)
{
    put_number(h, length, 8);
    put(h, text, length);
}

static void put_key(header *h, const char *key, uint32_t type)
{
    put_string(h, key, strlen(key));
    put_number(h, type, 4);
}

/* The type of most weights names the file, unless the tensors keep the types that they had. */
static const ggml_type *main_type(const writer *w)
{
    enum { NUMBERS = 64 };
    uint64_t values[NUMBERS] = {0};
    const ggml_type *most = NULL;
    bool is_changed = false;
    for (const named_tensor *t = w->tensors; t < w->tensors + w->count; t++) {
        const ggml_type *type = ggml_type_of(t);
        const named_tensor *old = tensor_file_find(w->to.like, t->name);
        is_changed |= !old || ggml_type_of(old) != type;
        if (t->shape.rank < 2 || (!type->spec && !type->dtype))
            continue;
        values[type->number] += (uint64_t)(t->view.rows * t->view.columns);
        bool is_better =
            !most || (!!type->spec == !!most->spec ? values[type->number] > values[most->number]
                                                   : !!type->spec);
        most = is_better ? type : most;
    }
    return is_changed ? most : NULL;
}

static const tensor_file *first_part(const writer *w)
{
    return w->to.like->shards ? w->to.like->shards : w->to.like;
}

static uint64_t put_pairs(const writer *w, const ggml_type *chief, header *h)
{
    const tensor_file *old = first_part(w);
    json_t *given = (json_t *)w->to.metadata;
    uint64_t count = json_object_size(given) + (chief ? 2 : 0);
    for (void *at = json_object_iter(old->header); at;
         at = json_object_iter_next(old->header, at)) {
        const char *key = json_object_iter_key(at);
        if (strncmp(key, "split.", strlen("split.")) == 0 || json_object_get(given, key) ||
            (chief && is_any(key, WORDS(FILE_TYPE_KEY, BLOCKS_VERSION_KEY))))
            continue;
        json_int_t start = 0, end = 0;
        json_unpack(json_object_iter_value(at), "[II]", &start, &end);
        put(h, old->pairs.data + start, (size_t)(end - start));
        count++;
    }
    for (void *at = json_object_iter(given); at; at = json_object_iter_next(given, at)) {
        const json_t *value = json_object_iter_value(at);
        put_key(h, json_object_iter_key(at), GGUF_STRING);
        put_string(h, json_string_value(value), json_string_length(value));
    }
    if (chief) {
        put_key(h, BLOCKS_VERSION_KEY, GGUF_UINT32);
        put_number(h, BLOCKS_VERSION, 4);
        put_key(h, FILE_TYPE_KEY, GGUF_UINT32);
        put_number(h, chief->file_type, 4);
    }
    return count;
}

static size_t aligned(const writer *w, size_t bytes)
{
    return bytes + -bytes % first_part(w)->alignment;
}

/* Each stored tensor has its place in the data as its offset. */
static void put_header(const writer *w, const ggml_type *chief, header *h)
{
    put(h, "GGUF", 4);
    put_number(h, 3, 4);
    put_number(h, w->count, 8);
    put_number(h, put_pairs(w, chief, &(header){0}), 8);
    put_pairs(w, chief, h);
    for (size_t i = 0; i < w->count; i++) {
        const named_tensor *t = &w->tensors[i], *stored = &w->stored[i * MOST_STORED];
        const ggml_type *type = ggml_type_of(t);
        shape s = t->shape;
        if (!t->spec && t->storage)
            s.sizes[s.rank - 1] = t->storage->columns;
        put_string(h, t->name, strlen(t->name));
        put_number(h, (uint64_t)s.rank, 4);
        for (int axis = s.rank; axis-- > 0;)
            put_number(h, (uint64_t)s.sizes[axis], 8);
        put_number(h, type->number, 4);
        put_number(h, stored->entry.offset, 8);
    }
}

/* A new key must be a string, and so may only replace one. */
static bool check_metadata(writer *w, fpjit_error *error)
{
    const tensor_file *old = first_part(w);
    json_t *given = (json_t *)w->to.metadata;
    w->to.metadata = w->config = json_object();
    for (void *at = json_object_iter(given); at; at = json_object_iter_next(given, at)) {
        const char *key = json_object_iter_key(at);
        if (json_equal(json_object_iter_value(at), json_object_get(w->to.like->metadata, key)))
            continue;
        const json_t *start = json_array_get(json_object_get(old->header, key), 0);
        if ((start &&
             old->pairs.data[(size_t)json_integer_value(start) + 8 + strlen(key)] != GGUF_STRING) ||
            is_any(key, WORDS(FILE_TYPE_KEY, BLOCKS_VERSION_KEY, "general.alignment")))
            return REFUSE(error, "the metadata's '%.120s' is no string in GGUF, and cannot be set",
                          key);
        if (json_object_set(w->config, key, json_object_iter_value(at)) != 0)
            return REFUSE_MEMORY(error);
    }
    return w->config || REFUSE_MEMORY(error);
}

bool gguf_create(writer *w, fpjit_error *error)
{
    w->stored = calloc(w->count * MOST_STORED + 1, sizeof *w->stored);
    if (!(w->stored ? check_metadata(w, error) : REFUSE_MEMORY(error)))
        return false;
    size_t data_bytes = 0;
    for (size_t i = 0; i < w->count; i++) {
        size_t bytes = tensor_bytes(&w->tensors[i].view);
        w->stored[i * MOST_STORED].entry = (fpjit_plane){NULL, bytes, data_bytes};
        data_bytes = aligned(w, data_bytes + bytes);
    }
    const ggml_type *chief = main_type(w);
    header h = {0};
    put_header(w, chief, &h);
    size_t start = aligned(w, h.length);
    if (!output_create(&w->files[w->file_count++], w->to.path, start + data_bytes, error))
        return false;
    put_header(w, chief, &(header){w->files->contents.data});
    for (named_tensor *t = w->stored; t < w->stored + w->count * MOST_STORED; t += MOST_STORED)
        t->view.codes =
            (fpjit_plane){w->files->contents.data + start + t->entry.offset, t->entry.bytes};
    return true;
}

bool gguf_store(writer *w, size_t index, fpjit_error *error)
{
    const named_tensor *t = &w->tensors[index];
    return ggml_scatter(ggml_type_of(t), t, w->to.context,
                        w->stored[index * MOST_STORED].view.codes.data, error);
}
