/* Element types and shapes, as files name them. */
#include "files/tensor_file.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const dtype dtypes[] = {
    {"F64", "f8", "f64", 64, true},
    {"F32", "f4", "f32", 32, true},
    {"F16", "f2", "f16", 16, true},
    {"BF16", NULL, "bf16", 16, true},
    {"F8_E4M3", NULL, "e4m3", 8, true},
    {"F8_E5M2", NULL, "e5m2", 8, true},
    {"F8_E4M3FNUZ", NULL, "e4m3fnuz", 8, true},
    {"F8_E5M2FNUZ", NULL, "e5m2fnuz", 8, true},
    {"F8_E8M0", NULL, "e8m0", 8, true},
    {"F6_E2M3", NULL, "e2m3", 6, true},
    {"F6_E3M2", NULL, "e3m2", 6, true},
    {"F4", NULL, "e2m1", 4, true},
    {"I8", "i1", "int8", 8, false},
    {"U8", "u1", "uint8", 8, false},
    {"I16", "i2", "int16", 16, false},
    {"U16", "u2", "uint16", 16, false},
    {"I32", "i4", "int32", 32, false},
    {"U32", "u4", NULL, 32, false},
    {"I64", "i8", NULL, 64, false},
    {"U64", "u8", NULL, 64, false},
    {"BOOL", "b1", NULL, 8, false},
    {"C64", "c8", NULL, 64, false},
    {NULL, NULL, NULL, 0, false},
};

const dtype *dtype_named(const char *name)
{
    for (const dtype *d = dtypes; d->name; d++)
        if (strcmp(d->name, name) == 0)
            return d;
    return NULL;
}

const dtype *dtype_of_numpy(const char *numpy)
{
    for (const dtype *d = dtypes; d->name; d++)
        if (d->numpy && strcmp(d->numpy, numpy) == 0)
            return d;
    return NULL;
}

const dtype *dtype_of_spec(const fpjit_spec *spec)
{
    /* Keys that only steer rounding leave the codes' meaning alone. */
    const char *text = fpjit_spec_text(spec);
    if (!spec_is_plain(spec) || strstr(text, "bias=") || strstr(text, "nan="))
        return NULL;
    size_t length = strcspn(text, ":");
    for (const dtype *d = dtypes; d->name; d++)
        if (d->spec && (!d->is_float || d->bits >= 16) && strlen(d->spec) == length &&
            memcmp(d->spec, text, length) == 0)
            return d;
    return NULL;
}

fpjit_spec_info spec_info(const fpjit_spec *spec)
{
    fpjit_spec_info info = {.size = sizeof info};
    fpjit_spec_describe(spec, &info, NULL);
    return info;
}

bool spec_is_plain(const fpjit_spec *spec)
{
    fpjit_spec_info info = spec_info(spec);
    return !info.scale && !info.definition && info.rotate_rows * info.rotate_columns == 1;
}

bool spec_is_wide(const fpjit_spec *spec)
{
    fpjit_spec_info info = spec_info(spec);
    return info.bits >= (info.is_integer ? 32 : 64);
}

bool shape_fold(const shape *s, int64_t *rows, int64_t *columns, fpjit_error *error)
{
    int64_t nonzero = 1;
    *rows = *columns = 1;
    for (int i = 0; i < s->rank; i++) {
        if (__builtin_mul_overflow(nonzero, s->sizes[i] ? s->sizes[i] : 1, &nonzero) ||
            nonzero > INT64_C(1) << 53)
            return REFUSE(error, "its shape is too large");
        *rows *= *columns;
        *columns = s->sizes[i];
    }
    return true;
}

json_t *shape_json(const shape *s)
{
    json_t *sizes = json_array();
    for (int i = 0; i < s->rank; i++)
        json_array_append_new(sizes, json_integer(s->sizes[i]));
    return sizes;
}

bool tensor_is_real(const named_tensor *t)
{
    return t->is_quantized || !t->dtype || t->dtype->is_float;
}

bool tensor_measure(named_tensor *t, fpjit_error *error)
{
    int64_t rows = 0, columns = 0;
    if (!shape_fold(&t->shape, &rows, &columns, error))
        return false;
    if (t->columns) {
        int64_t row = 1;
        for (int axis = t->shape.rank - 1; axis >= 0 && row != t->columns; axis--)
            row *= t->shape.sizes[axis];
        if (row != t->columns)
            return REFUSE_AS(error, FPJIT_ERROR_SHAPE,
                             "the last dimensions of its shape make no row of %" PRId64 " values",
                             t->columns);
        rows = rows * columns / row;
        columns = row;
    }
    if (!t->spec) {
        t->view = (fpjit_tensor){.size = sizeof t->view, .rows = rows, .columns = columns};
        t->view.codes.bytes = (size_t)(rows * columns * t->dtype->bits / 8);
        return true;
    }
    if (fpjit_tensor_describe(&t->view, sizeof t->view, t->spec, rows, columns, error) != FPJIT_OK)
        return false;
    for (part p = PART_SCALES; p < PART_COUNT; p++) {
        part_grid grid = part_grid_of(t, p);
        part_plane(&t->view, p)->bytes = (size_t)(grid.rows * ((grid.columns * grid.bits + 7) / 8));
    }
    return true;
}

bool tensor_file_spec(tensor_file *file, const char *text, fpjit_spec **spec, fpjit_error *error)
{
    for (size_t i = 0; i < KNOWN_SPECS; i++)
        if (file->known_specs[i].text && strcmp(file->known_specs[i].text, text) == 0)
            return (*spec = fpjit_spec_retain(file->known_specs[i].spec)) != NULL;
    if (fpjit_spec_parse(text, spec, error) != FPJIT_OK)
        return false;
    struct known_spec *oldest = &file->known_specs[file->specs_so_far++ % KNOWN_SPECS];
    free(oldest->text);
    fpjit_spec_free(oldest->spec);
    *oldest = (struct known_spec){strdup(text), fpjit_spec_retain(*spec)};
    return oldest->text || REFUSE_MEMORY(error);
}

bool tensor_attach(tensor_file *file, named_tensor *t, const char *spec, void *data, size_t bytes,
                   fpjit_error *error)
{
    fpjit_spec_free(t->spec);
    t->spec = NULL;
    if ((spec && !tensor_file_spec(file, spec, &t->spec, error)) || !tensor_measure(t, error))
        return false;
    t->view.codes.data = data;
    t->view.codes.bytes = bytes;
    return true;
}

bool check_rotation_fits(const fpjit_spec *spec, int64_t rows, int64_t columns, fpjit_error *error)
{
    fpjit_spec_info info = spec_info(spec);
    bool is_down = info.rotate_rows > 1;
    int run = is_down ? info.rotate_rows : info.rotate_columns;
    int64_t length = is_down ? rows : columns;
    return run <= 1 || length % run == 0 ||
           REFUSE(error,
                  "the spec rotates runs of %d, which does not divide a %s of %" PRId64 " values",
                  run, is_down ? "column" : "row", length);
}

bool shape_read(const json_t *sizes, shape *out, fpjit_error *error)
{
    if (!json_is_array(sizes) || json_array_size(sizes) > MOST_DIMENSIONS)
        return REFUSE(error, "its shape is not a list of up to %d sizes", MOST_DIMENSIONS);
    out->rank = (int)json_array_size(sizes);
    for (int i = 0; i < out->rank; i++) {
        const json_t *size = json_array_get(sizes, (size_t)i);
        out->sizes[i] = json_integer_value(size);
        if (!json_is_integer(size) || out->sizes[i] < 0)
            return REFUSE(error, "size %d of its shape is negative or not a whole number", i + 1);
    }
    return true;
}
