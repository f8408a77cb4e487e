/* What the methods share: finding a layer's tensors, and reading its config. */
#include "files/layouts/layout.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>

enum { LARGEST_BLOCK = 1 << 30 };

const named_tensor *layer_find(const stored_layer *l, const char *ending)
{
    const named_tensor *t =
        ending ? tensor_file_find_in(l->file, l->codes->name, l->stem_length, ending) : NULL;
    return t && t->dtype && !t->is_quantized ? t : NULL;
}

const named_tensor *layer_take(stored_layer *l, const char *ending)
{
    const named_tensor *t = layer_find(l, ending);
    if (t && !t->is_absorbed) {
        l->file->tensors[t - l->file->tensors].is_absorbed = true;
        l->stored_bytes += t->entry.bytes;
    }
    return t;
}

bool layer_read(stored_layer *l, const char *ending, const char *type, void *to, size_t bytes,
                fpjit_error *error)
{
    const named_tensor *t = layer_take(l, ending);
    if (!t || strcmp(t->dtype->name, type) != 0 || t->entry.bytes != bytes)
        return REFUSE(error, "it needs '%.*s%s', with %zu bytes of %s%s", (int)l->stem_length,
                      l->codes->name, ending, bytes, type, shard_advice(l->file));
    return tensor_file_read(l->file, t->entry.data, bytes, to, error);
}

bool layer_drop_zeros(stored_layer *l, const char *ending, fpjit_error *error)
{
    const named_tensor *t = layer_take(l, ending);
    if (!t)
        return true;
    uint8_t *bytes = calloc(t->entry.bytes + 1, 1);
    bool done = bytes ? tensor_file_read(l->file, t->entry.data, t->entry.bytes, bytes, error)
                      : REFUSE_MEMORY(error);
    for (size_t i = 0; done && i < t->entry.bytes; i++)
        done = !bytes[i] || REFUSE(error, "by its config '%.120s' is zero, but it is not", t->name);
    free(bytes);
    return done;
}

bool layer_set_shape(stored_layer *l, const shape *by_outputs, fpjit_error *error)
{
    shape *s = &l->shape;
    *s = *by_outputs;
    bool is_sound = s->rank >= 2;
    for (int i = 0; i < s->rank; i++)
        is_sound &= s->sizes[i] > 0;
    if (!is_sound)
        return REFUSE(error, "its shape is not that of a matrix with some values, or of a stack");
    if (l->is_turned) {
        s->sizes[s->rank - 1] = by_outputs->sizes[s->rank - 2];
        s->sizes[s->rank - 2] = by_outputs->sizes[s->rank - 1];
    }
    return true;
}

bool layer_set_integers(stored_layer *l, int64_t bits, bool is_signed, fpjit_error *error)
{
    static const char *const names[] = {"uint2", "uint3", "uint4", "uint5",
                                        "uint6", "uint7", "uint8"};
    if (bits < 2 || bits > 8)
        return REFUSE(error, "its config has integers of %" PRId64 " bits, not of 2 to 8", bits);
    l->bits = (int)bits;
    l->element = names[bits - 2] + is_signed;
    return true;
}

bool layer_set_group(stored_layer *l, int64_t group, fpjit_error *error)
{
    l->block_rows = 1;
    l->block_columns = group == -1 ? FPJIT_WHOLE : group;
    return group == -1 || (group > 0 && group <= LARGEST_BLOCK) ||
           REFUSE(
               error,
               "its config has no size of a group: that must be -1, or a whole number from 1 to %d",
               LARGEST_BLOCK);
}

bool read_block(const json_t *sides, int64_t *rows, int64_t *columns, fpjit_error *error)
{
    *rows = json_integer_value(json_array_get(sides, 0));
    *columns = json_integer_value(json_array_get(sides, 1));
    if (json_is_string(sides)) {
        char *end = NULL;
        *rows = strtoll(json_string_value(sides), &end, 10);
        *columns = *end == 'x' ? strtoll(end + 1, NULL, 10) : 0;
    }
    return (json_array_size(sides) <= 2 && *rows > 0 && *rows <= LARGEST_BLOCK && *columns > 0 &&
            *columns <= LARGEST_BLOCK) ||
           REFUSE(error, "its config's block is not two positive sizes");
}

void layer_declare(stored_layer *l, part p, const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(l->declarations[p], sizeof l->declarations[p], pattern, arguments);
    va_end(arguments);
}

const char *layer_scale_spec(const stored_layer *l, const named_tensor *scales)
{
    return strcmp(scales->dtype->name, "U8") == 0 ? l->byte_scales : scales->dtype->spec;
}

int64_t config_integer(const json_t *config, const char *key, int64_t otherwise)
{
    const json_t *value = json_object_get(config, key);
    double number = json_number_value(value);
    bool is_whole = number > -1e15 && number < 1e15 && number == (double)(int64_t)number;
    return !value || json_is_null(value) ? otherwise : is_whole ? (int64_t)number : 0;
}

const char *config_text(const json_t *config, const char *key, const char *otherwise)
{
    const json_t *value = json_object_get(config, key);
    return !value || json_is_null(value) ? otherwise
           : json_is_string(value)       ? json_string_value(value)
                                         : "?";
}
