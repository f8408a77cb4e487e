#include "bench.h"

/* Large blocks from malloc, and so from NumPy, start this far into a cache line. */
enum { MALLOC_OFFSET = 16, NORMALS = (1 << 22) + 7 };

fpjit_tensor blank_tensor(const char *written, int64_t rows, int64_t columns)
{
    fpjit_tensor t, exact;
    fpjit_error error;
    int64_t spare_rows = divide_up(8 * (int64_t)MALLOC_OFFSET, columns);
    insist_ok(fpjit_tensor_allocate(&t, sizeof t, spec_named(written), rows + spare_rows, columns,
                                    &error),
              &error);
    insist_ok(fpjit_tensor_describe(&exact, sizeof exact, t.spec, rows, columns, &error), &error);
    t.rows = rows;
    for (size_t i = 0; i < FPJIT_MOST_PLANES; i++)
        fpjit_tensor_plane(&t, i)->bytes = fpjit_tensor_plane(&exact, i)->bytes;
    t.codes.data = (char *)t.codes.data + MALLOC_OFFSET;
    return t;
}

/* Drawing them takes longer than most benchmarks, so they come round again. */
static float next_normal(void)
{
    static dice d = {1};
    static float drawn[NORMALS];
    static int64_t count;
    if (count < NORMALS)
        drawn[count] = (float)roll_normal(&d);
    return drawn[count++ % NORMALS];
}

fpjit_tensor random_tensor(fpjit_context *context, const char *written, int64_t rows,
                           int64_t columns)
{
    fpjit_tensor x = blank_tensor("f32", rows, columns), t = blank_tensor(written, rows, columns);
    const spec *type = &t.spec->value;
    bool is_bare_integer = type->element.kind == FORMAT_INTEGER && !type->scaled;
    float size = is_bare_integer ? (float)format_largest(&type->element) / 3 : 1;
    for (int64_t i = 0; i < rows * columns; i++)
        ((float *)x.codes.data)[i] = size * next_normal();
    fpjit_error error;
    insist_ok(fpjit_quantize(context, &x, &t, NULL, &error), &error);
    fpjit_tensor_free(&x);
    return t;
}
