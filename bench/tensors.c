#include "bench.h"

fpjit_tensor blank_tensor(const char *written, int64_t rows, int64_t columns)
{
    fpjit_tensor t;
    fpjit_error error;
    insist_ok(fpjit_tensor_allocate(&t, sizeof t, spec_named(written), rows, columns, &error),
              &error);
    return t;
}

fpjit_tensor random_tensor(fpjit_context *context, const char *written, int64_t rows,
                           int64_t columns)
{
    static dice d = {1};
    fpjit_tensor x = blank_tensor("f32", rows, columns), t = blank_tensor(written, rows, columns);
    const spec *type = &t.spec->value;
    bool is_bare_integer = type->element.kind == FORMAT_INTEGER && !type->scaled;
    double size = is_bare_integer ? format_largest(&type->element) / 3 : 1;
    for (int64_t i = 0; i < rows * columns; i++)
        ((float *)x.codes.data)[i] = (float)(size * roll_normal(&d));
    fpjit_error error;
    insist_ok(fpjit_quantize(context, &x, &t, NULL, &error), &error);
    fpjit_tensor_free(&x);
    return t;
}
