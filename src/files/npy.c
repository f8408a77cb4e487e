/* A .npy file is a magic string, a version, the length of a header, the header as a Python dict,
 * and the data. */
#include "files/tensor_file.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

enum { MAGIC_BYTES = 6, HEADER_ALIGNMENT = 64 };

typedef struct npy_header {
    char type[16]; /* Without the byte order. */
    bool big_endian, fortran_order;
    shape shape;
    size_t data_start;
} npy_header;

static const char *skip_spaces(const char *at)
{
    while (isspace((unsigned char)*at))
        at++;
    return at;
}

static const char *value_of(const char *dict, const char *key)
{
    const char *at = strstr(dict, key);
    if (!at || (at[strlen(key)] != '\'' && at[strlen(key)] != '"'))
        return NULL;
    at = skip_spaces(at + strlen(key) + 1);
    return *at == ':' ? skip_spaces(at + 1) : NULL;
}

static bool parse_shape(const char *at, shape *out)
{
    if (*at++ != '(')
        return false;
    for (at = skip_spaces(at); *at != ')'; at = skip_spaces(at + (*at == ','))) {
        if (!isdigit((unsigned char)*at) || out->rank == MOST_DIMENSIONS)
            return false;
        char *end = NULL;
        out->sizes[out->rank++] = strtoll(at, &end, 10);
        /* Python 2 wrote an L after large integers. */
        at = skip_spaces(end + (*end == 'L'));
        if (*at != ',' && *at != ')')
            return false;
    }
    return true;
}

static bool parse_dict(const char *dict, npy_header *header, fpjit_error *error)
{
    const char *type = value_of(dict, "descr"), *order = value_of(dict, "fortran_order");
    const char *sizes = value_of(dict, "shape");
    if (type && *type == '[')
        return REFUSE(error, "it is a structured array; save one field of it");
    if (!type || (*type != '\'' && *type != '"'))
        return REFUSE(error, "its header is damaged: it has no descr");
    if (!order || (strncmp(order, "True", 4) != 0 && strncmp(order, "False", 5) != 0))
        return REFUSE(error, "its header is damaged: it has no fortran_order");
    if (!sizes || !parse_shape(sizes, &header->shape))
        return REFUSE(error, "its header is damaged: it has no valid shape");
    header->fortran_order = *order == 'T';
    header->big_endian = *++type == '>';
    type += *type && strchr("<>|=", *type);
    snprintf(header->type, sizeof header->type, "%.*s", (int)strcspn(type, "'\""), type);
    return true;
}

static bool read_header(const tensor_file *file, npy_header *header, fpjit_error *error)
{
    const mapping *contents = &file->contents;
    uint8_t first[MAGIC_BYTES + 6] = {[MAGIC_BYTES] = 1};
    if (!tensor_file_read(file, contents->data, MIN(sizeof first, contents->bytes), first, error))
        return false;
    int version = first[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return REFUSE(error, "it is .npy version %d, and only versions 1 to 3 are known", version);
    size_t length_bytes = version == 1 ? 2 : 4, start = MAGIC_BYTES + 2 + length_bytes;
    uint32_t length = 0;
    memcpy(&length, first + start - length_bytes, length_bytes);
    header->data_start = start + length;
    if (header->data_start > contents->bytes)
        return REFUSE(error, "its header passes the end of the file. Was the file cut short?");
    char *dict = calloc((size_t)length + 1, 1);
    bool parsed = dict ? tensor_file_read(file, contents->data + start, length, dict, error) &&
                             parse_dict(dict, header, error)
                       : REFUSE_MEMORY(error);
    free(dict);
    return parsed;
}

/* Copies the elements into C order and little-endian words. */
static bool rearrange(const tensor_file *file, const npy_header *header, uint8_t *to, size_t count,
                      size_t size, fpjit_error *error)
{
    /* The axes here are in the file's order, with the fastest first. */
    const shape *s = &header->shape;
    size_t sizes[MOST_DIMENSIONS] = {0}, strides[MOST_DIMENSIONS] = {0};
    size_t indexes[MOST_DIMENSIONS] = {0}, stride = size;
    for (int i = s->rank - 1; i >= 0; i--) {
        int axis = header->fortran_order ? i : s->rank - 1 - i;
        sizes[axis] = (size_t)s->sizes[i];
        strides[axis] = stride;
        stride *= sizes[axis];
    }
    size_t word = header->type[0] == 'c' ? size / 2 : size;
    size_t mirror = header->big_endian ? word - 1 : 0;
    const uint8_t *data = file->contents.data + header->data_start;
    uint8_t piece[1 << 14];
    for (size_t at = 0, target = 0; at < count * size; at += size) {
        if (at % sizeof piece == 0 &&
            !tensor_file_read(file, data + at, MIN(sizeof piece, count * size - at), piece, error))
            return false;
        for (size_t byte = 0; byte < size; byte++)
            to[target + byte] = piece[at % sizeof piece + (byte ^ mirror)];
        for (int axis = 0; axis < s->rank; axis++) {
            target += strides[axis];
            if (++indexes[axis] < sizes[axis])
                break;
            target -= strides[axis] * indexes[axis];
            indexes[axis] = 0;
        }
    }
    return true;
}

/* NumPy saves the types of ml_dtypes as bare bytes, one or two for each element. */
static bool attach_raw(tensor_file *file, named_tensor *t, const npy_header *header,
                       const char *spec, uint8_t *data, size_t bytes, fpjit_error *error)
{
    if (!spec)
        return REFUSE_AS(
            error, FPJIT_ERROR_SPEC,
            "its type is '%s', which does not say what the bytes mean (ml_dtypes arrays are "
            "saved so). Name the format, such as %s",
            header->type, header->type[1] == '2' ? "bfloat16" : "float8_e4m3fn");
    if (!tensor_attach(file, t, spec, data, bytes, error))
        return false;
    fpjit_spec_info info = spec_info(t->spec);
    int size = header->type[1] - '0';
    if (info.scale || info.definition || (info.bits + 7) / 8 != size)
        return REFUSE(error,
                      "its type '%s' holds unscaled codes of up to %d bits, so it cannot be %s",
                      header->type, 8 * size, fpjit_spec_name(t->spec));
    t->view.codes.layout = FPJIT_LAYOUT_STRIDED;
    t->view.codes.row_stride = t->view.columns * size;
    t->view.codes.column_stride = size;
    return true;
}

bool npy_read(tensor_file *file, const char *raw_spec, fpjit_error *error)
{
    npy_header header = {0};
    int64_t rows = 0, columns = 0;
    if (!read_header(file, &header, error) || !shape_fold(&header.shape, &rows, &columns, error))
        return false;
    const dtype *type = dtype_of_numpy(header.type);
    bool is_raw = strcmp(header.type, "V1") == 0 || strcmp(header.type, "V2") == 0 ||
                  strcmp(header.type, "f1") == 0;
    if (!type && !is_raw)
        return REFUSE(
            error, "its type '%s' is not one that is read; save it as float16, float32 or float64",
            header.type);

    size_t size = (size_t)(type ? type->bits / 8 : header.type[1] - '0'),
           count = (size_t)(rows * columns);
    size_t present = file->contents.bytes - header.data_start;
    if (present != count * size)
        return REFUSE(error, "its shape needs %zu bytes of data, but the file has %zu. %s",
                      count * size, present,
                      present < count * size ? "Was the file cut short?"
                                             : "Does it hold several arrays?");
    uint8_t *data = file->contents.data + header.data_start;
    if (count && (header.big_endian || (header.fortran_order && header.shape.rank > 1))) {
        uint8_t *copy = tensor_file_scratch(file, present, error);
        if (!copy || !rearrange(file, &header, copy, count, size, error))
            return false;
        data = copy;
    }

    named_tensor *t = file->tensors = calloc(1, sizeof *t);
    if (!t)
        return REFUSE_MEMORY(error);
    file->count = 1;
    file->lacks_raw_spec = is_raw && !raw_spec;
    *t = (named_tensor){.name = "array", .shape = header.shape, .dtype = type};
    t->entry = (fpjit_plane){.data = data, .bytes = present};
    return type ? tensor_attach(file, t, type->spec, data, present, error)
                : attach_raw(file, t, &header, raw_spec, data, present, error);
}

bool npy_create(output_file *out, const char *path, named_tensor *t, fpjit_error *error)
{
    const dtype *type = t->spec ? dtype_of_spec(t->spec) : t->dtype;
    if (!type || !type->numpy)
        return REFUSE(error, "%s: NumPy has no type for %s; write a .safetensors file", path,
                      type ? type->name : fpjit_spec_name(t->spec));
    if (!tensor_measure(t, error))
        return false;

    char header[2048] = "\x93NUMPY\x01";
    int start = MAGIC_BYTES + 4, length = start;
    length += snprintf(header + length, sizeof header - (size_t)length,
                       "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                       type->bits > 8 ? '<' : '|', type->numpy);
    for (int i = 0; i < t->shape.rank; i++)
        length += snprintf(header + length, sizeof header - (size_t)length, "%" PRId64 ", ",
                           t->shape.sizes[i]);
    length += snprintf(header + length, sizeof header - (size_t)length, "), }");
    while ((length + 1) % HEADER_ALIGNMENT != 0)
        header[length++] = ' ';
    header[length++] = '\n';
    uint16_t dict_length = (uint16_t)(length - start);
    memcpy(header + start - sizeof dict_length, &dict_length, sizeof dict_length);

    if (!output_create(out, path, (size_t)length + t->view.codes.bytes, error))
        return false;
    memcpy(out->contents.data, header, (size_t)length);
    t->view.codes.data = out->contents.data + length;
    return true;
}
