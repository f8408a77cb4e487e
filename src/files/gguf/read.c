/* Reads a GGUF file's header. Every count is held against a limit and against the file's size. */
#include "files/gguf/gguf.h"
#include "files/spell.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

enum {
    MOST_TENSORS = 1 << 18,
    MOST_PAIRS = 1 << 16,
    LONGEST_NAME = 65535,
    MOST_AXES = 4,
    DEEPEST_ARRAY = 4,
    LARGEST_ALIGNMENT = 1 << 20
};

/* The file's `pairs` holds the header as far as it was read. */
typedef struct cursor {
    tensor_file *file;
    size_t at;
    fpjit_error *error;
} cursor;

/* The result holds until the next call. */
static const uint8_t *take(cursor *c, uint64_t bytes)
{
    mapping *held = &c->file->pairs, whole = c->file->contents;
    if (bytes > whole.bytes - c->at || bytes > LONGEST_HEADER - c->at) {
        error_write(c->error, FPJIT_ERROR_FILE, "its header %s",
                    bytes > whole.bytes - c->at
                        ? "passes the end of the file. Was the file cut short?"
                        : "is longer than the limit of 100 MB");
        return NULL;
    }
    if (c->at + bytes > held->bytes) {
        size_t wanted = MIN(whole.bytes, 2 * (c->at + bytes) + 4096);
        uint8_t *larger = realloc(held->data, wanted);
        held->data = larger ? larger : held->data;
        if (!(larger ? tensor_file_read(c->file, whole.data + held->bytes, wanted - held->bytes,
                                        larger + held->bytes, c->error)
                     : REFUSE_MEMORY(c->error)))
            return NULL;
        held->bytes = wanted;
    }
    c->at += bytes;
    return held->data + c->at - bytes;
}

static bool take_number(cursor *c, size_t bytes, uint64_t *number)
{
    const uint8_t *at = take(c, bytes);
    *number = 0;
    return at && memcpy(number, at, bytes);
}

static const char *take_string(cursor *c, uint64_t *length)
{
    return take_number(c, sizeof *length, length) ? (const char *)take(c, *length) : NULL;
}

/* It lasts as long as the file. */
static const char *take_name(cursor *c)
{
    uint64_t length = 0;
    const char *text = take_string(c, &length);
    if (!text)
        return NULL;
    json_t *name =
        length <= LONGEST_NAME && !memchr(text, 0, length) ? json_stringn(text, length) : NULL;
    if (!name)
        error_write(c->error, FPJIT_ERROR_FILE,
                    "the name before byte %zu is not UTF-8 text of up to %d bytes", c->at,
                    LONGEST_NAME);
    return name ? tensor_file_keep(c->file, name, c->error) : NULL;
}

/* ---- Metadata ---- */

static json_t *string_value(const char *text, size_t length)
{
    json_t *value = json_stringn(text, length);
    char *terminated = value ? NULL : strndup(text, length);
    value = terminated ? json_text(terminated) : value;
    free(terminated);
    return value;
}

static json_t *take_scalar(cursor *c, uint64_t type)
{
    static const char kinds[] = "uiuiuifb--uif";
    static const size_t widths[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    uint64_t bits = 0;
    if (type == GGUF_STRING) {
        const char *text = take_string(c, &bits);
        return text ? string_value(text, bits) : NULL;
    }
    if (type >= sizeof widths / sizeof *widths) {
        error_write(c->error, FPJIT_ERROR_FILE, "%" PRIu64 " is no type of a value", type);
        return NULL;
    }
    if (!take_number(c, widths[type], &bits))
        return NULL;
    union {
        uint64_t bits;
        float narrow;
        double wide;
    } number = {bits};
    int spare = 64 - 8 * (int)widths[type];
    if (kinds[type] == 'f')
        return json_number(spare ? number.narrow : number.wide);
    if (kinds[type] == 'i')
        return json_integer((int64_t)(bits << spare) >> spare);
    return kinds[type] == 'b' ? json_boolean(bits)
           : bits > INT64_MAX ? json_sprintf("%" PRIu64, bits)
                              : json_integer((json_int_t)bits);
}

typedef struct typed_value {
    cursor *cursor;
    uint64_t type;
    int depth;
} typed_value;

/* Whether JSON has it between quotes as it is, as with nearly all tokens. */
static bool needs_no_escape(const char *text, size_t length)
{
    size_t at = 0;
    for (size_t step = 1; step && at < length && text[at] != '"' && text[at] != '\\'; at += step) {
        unsigned char letter[4] = {0};
        memcpy(letter, text + at, MIN(sizeof letter, length - at));
        step = harmless_length(letter);
    }
    return at == length;
}

static bool print_plain_string(FILE *stream, cursor *c)
{
    size_t start = c->at;
    uint64_t length = 0;
    const char *text = take_string(c, &length);
    if (!text || !needs_no_escape(text, length)) {
        c->at = start;
        return false;
    }
    fputc_unlocked('"', stream);
    fwrite_unlocked(text, 1, length, stream);
    fputc_unlocked('"', stream);
    return true;
}

/* As JSON text. A vocabulary never becomes a tree, which would take many times its bytes. */
static bool print_value(FILE *stream, const void *argument, fpjit_error *error)
{
    const typed_value *value = argument;
    cursor *c = value->cursor;
    if (value->type == GGUF_STRING && print_plain_string(stream, c))
        return true;
    if (value->type != GGUF_ARRAY) {
        json_t *scalar = take_scalar(c, value->type);
        size_t digits = value->type == 6 ? JSON_REAL_PRECISION(9) : 0;
        bool done = scalar && json_dumpf(scalar, stream, JSON_ENCODE_ANY | digits) == 0;
        json_decref(scalar);
        return done || (error->status == FPJIT_OK && REFUSE_MEMORY(error));
    }
    typed_value item = {c, .depth = value->depth + 1};
    uint64_t count = 0;
    if (value->depth == DEEPEST_ARRAY)
        return REFUSE(error, "its arrays nest more than %d deep", DEEPEST_ARRAY);
    if (!take_number(c, 4, &item.type) || !take_number(c, sizeof count, &count))
        return false;
    if (count > c->file->contents.bytes - c->at)
        return REFUSE(error, "its %" PRIu64 " items pass the end of the file", count);
    fputc('[', stream);
    for (uint64_t i = 0; i < count; i++) {
        if (i > 0)
            fputc_unlocked(',', stream);
        if (!print_value(stream, &item, error))
            return false;
    }
    return fputc(']', stream) != EOF || REFUSE_MEMORY(error);
}

static bool take_pair(cursor *c)
{
    tensor_file *file = c->file;
    size_t start = c->at;
    const char *key = take_name(c);
    typed_value value = {c};
    if (!key || !take_number(c, 4, &value.type))
        return false;
    if (json_object_get(file->metadata, key))
        return REFUSE(c->error, "it has the key '%.120s' twice", key);
    char *text = NULL;
    c->error->status = FPJIT_OK;
    json_t *own = value.type == GGUF_STRING ? take_scalar(c, value.type)
                  : print_to_memory(&text, print_value, &value, c->error) ? json_string(text)
                                                                          : NULL;
    free(text);
    if (c->error->status != FPJIT_OK)
        return REFUSE_IN(c->error, "the value of '%.120s'", key);
    return (json_object_set_new(file->metadata, key, own) == 0 &&
            json_object_set_new(file->header, key,
                                json_pack("[II]", (json_int_t)start, (json_int_t)c->at)) == 0) ||
           REFUSE_MEMORY(c->error);
}

static bool find_alignment(tensor_file *file, fpjit_error *error)
{
    const char *text = json_string_value(json_object_get(file->metadata, "general.alignment"));
    size_t wanted = text ? strtoull(text, NULL, 10) : GGUF_USUAL_ALIGNMENT;
    file->alignment = wanted;
    return (wanted && wanted <= LARGEST_ALIGNMENT && !(wanted & (wanted - 1))) ||
           REFUSE(error, "its alignment, %.40s, is not a power of two up to %d", text,
                  LARGEST_ALIGNMENT);
}

/* ---- Tensors ---- */

/* The entry's `offset` gets its place in the data. */
static bool take_tensor(cursor *c, named_tensor *t)
{
    uint64_t axes = 0, number = 0, offset = 0;
    if (!take_number(c, 4, &axes))
        return false;
    if (axes > MOST_AXES)
        return REFUSE(c->error, "it has %" PRIu64 " axes, and the limit is %d", axes, MOST_AXES);
    /* The file lists the fastest axis first. */
    t->shape.rank = (int)axes;
    for (uint64_t size = 0; axes > 0; t->shape.sizes[--axes] = (int64_t)size)
        if (!take_number(c, sizeof size, &size) ||
            (size > INT64_MAX && !REFUSE(c->error, "its shape is too large")))
            return false;
    int64_t rows = 0, columns = 0;
    if (!take_number(c, 4, &number) || !take_number(c, sizeof offset, &offset) ||
        !shape_fold(&t->shape, &rows, &columns, c->error))
        return false;
    const ggml_type *type = ggml_type_numbered((uint32_t)number);
    if (!type)
        return REFUSE(c->error, "its type, %" PRIu64 ", is unknown", number);
    if (columns % type->values)
        return REFUSE(c->error, "rows of %" PRId64 " values are not whole blocks of %s", columns,
                      type->name);
    t->entry =
        (fpjit_plane){.bytes = (size_t)(rows * columns / type->values * type->bytes), offset};
    t->dtype = dtype_named(type->dtype ? type->dtype : "U8");
    if (type->dtype)
        return true;
    t->storage = malloc(sizeof *t->storage + sizeof *t->storage->planes);
    if (t->storage)
        *t->storage = (tensor_storage){type, 1, rows, columns, .stored_bytes = t->entry.bytes};
    return t->storage || REFUSE_MEMORY(c->error);
}

/* Blocks that are not to be decoded are a tensor of their bytes. */
static bool place_tensor(tensor_file *file, named_tensor *t, mapping data, fpjit_error *error)
{
    size_t offset = t->entry.offset, bytes = t->entry.bytes;
    if (bytes && (offset > data.bytes || bytes > data.bytes - offset))
        return REFUSE(error, "its data passes the end of the file. Was the file cut short?");
    if (offset % file->alignment)
        return REFUSE(error, "its data is not aligned to %zu bytes", file->alignment);
    t->entry = (fpjit_plane){data.data + (bytes ? offset : 0), bytes};
    if (!t->storage)
        return tensor_attach(file, t, t->dtype->spec, t->entry.data, bytes, error);
    const ggml_type *type = t->storage->blocks;
    t->storage->planes[0].bytes = (mapping){t->entry.data, bytes};
    if (file->is_raw || !type->spec) {
        t->shape.rank += t->shape.rank == 0;
        t->shape.sizes[t->shape.rank - 1] = t->storage->columns / type->values * type->bytes;
        t->foreign = FOREIGN_CODES;
        return tensor_attach(file, t, NULL, t->entry.data, bytes, error);
    }
    t->is_quantized = true;
    t->dtype = NULL;
    return tensor_file_spec(file, type->spec, &t->spec, error) && tensor_measure(t, error);
}

static bool take_counts(cursor *c, uint64_t *tensors, uint64_t *pairs)
{
    uint64_t version = 0;
    if (!take(c, strlen("GGUF")) || !take_number(c, 4, &version))
        return false;
    if (version != 2 && version != 3)
        return version && version % (1 << 24) == 0
                   ? REFUSE(c->error, "it is a big-endian GGUF file, which is not read")
                   : REFUSE(c->error, "it is GGUF of version %" PRIu64 ", and fpjit reads 2 and 3",
                            version);
    if (!take_number(c, sizeof *tensors, tensors) || !take_number(c, sizeof *pairs, pairs))
        return false;
    if (*tensors > MOST_TENSORS || *pairs > MOST_PAIRS)
        return REFUSE(c->error,
                      "it claims %" PRIu64 " tensors and %" PRIu64
                      " keys, and the limits are %d and %d",
                      *tensors, *pairs, MOST_TENSORS, MOST_PAIRS);
    return true;
}

bool gguf_read(tensor_file *file, fpjit_error *error)
{
    enum { LEAST_TENSOR_BYTES = 24 };
    cursor c = {file, 0, error};
    uint64_t tensors = 0, pairs = 0;
    file->layout = LAYOUT_GGUF;
    if (!take_counts(&c, &tensors, &pairs))
        return false;
    file->metadata = json_object();
    file->header = json_object();
    file->tensors =
        calloc(MIN(tensors, file->contents.bytes / LEAST_TENSOR_BYTES) + 1, sizeof *file->tensors);
    if (!file->metadata || !file->header || !file->tensors)
        return REFUSE_MEMORY(error);
    for (uint64_t i = 0; i < pairs; i++)
        if (!take_pair(&c))
            return false;
    if (!find_alignment(file, error))
        return false;
    while (file->count < tensors) {
        named_tensor *t = &file->tensors[file->count++];
        t->name = take_name(&c);
        if (!t->name || !take_tensor(&c, t))
            return t->name && REFUSE_IN(error, "tensor '%s'", t->name);
    }
    size_t start = MIN(c.at + -c.at % file->alignment, file->contents.bytes);
    mapping data = {file->contents.data + start, file->contents.bytes - start};
    for (named_tensor *t = file->tensors; t < file->tensors + file->count; t++)
        if (!place_tensor(file, t, data, error))
            return REFUSE_IN(error, "tensor '%s'", t->name);
    return check_no_overlap(file, error);
}
