#include "products.h"

#include <stdio.h>
#include <stdlib.h>

placed place_values(const char *written, extent shape, const double *values)
{
    matrix m = matrix_quantize(values, shape, &spec_named(written)->value, 0);
    placed p = place_matrix(&m, NULL);
    matrix_free(&m);
    return p;
}

placed place_normal(dice *d, const char *written, extent shape)
{
    double *values = must_allocate((size_t)(shape.rows * shape.columns), sizeof *values);
    for (int64_t i = 0; i < shape.rows * shape.columns; i++)
        values[i] = (float)roll_normal(d);
    placed p = place_values(written, shape, values);
    free(values);
    return p;
}

fpjit_tensor turned(fpjit_tensor t)
{
    t.transposed = !t.transposed;
    return t;
}

double entry_of(const placed *p, int64_t index)
{
    double *values = tensor_values(&p->tensor), entry = values[index];
    free(values);
    return entry;
}

placed product_of(fpjit_context *context, fpjit_tensor a, fpjit_tensor b, const char *to,
                  fpjit_matmul_options options)
{
    placed c = place_empty(&spec_named(to)->value,
                           (extent){tensor_shape(&a).rows, tensor_shape(&b).columns}, NULL);
    fpjit_error error;
    OK(fpjit_matmul(context, &a, &b, &c.tensor, &options, &error));
    return c;
}

double *decoded_product(fpjit_tensor a, fpjit_tensor b)
{
    int64_t rows = tensor_shape(&a).rows, depth = tensor_shape(&a).columns,
            columns = tensor_shape(&b).columns;
    double *x = tensor_values(&a), *y = tensor_values(&b);
    double *sums = must_allocate((size_t)(rows * columns), sizeof *sums);
    for (int64_t i = 0; i < rows * columns; i++)
        for (int64_t k = 0; k < depth; k++)
            sums[i] += x[i / columns * depth + k] * y[k * columns + i % columns];
    free(x);
    free(y);
    return sums;
}

example *example_create(fpjit_context *context, const char *a, const char *b, const char *keys,
                        extent shape, int64_t depth)
{
    char program[400];
    snprintf(program, sizeof program,
             "%%a = input %s\n%%b = input %s\n%%c = gemm %%a, %%b.T%s\noutput %%c", a, b, keys);
    example *e = must_allocate(1, sizeof *e);
    *e = (example){must_parse_graph(program),
                   {tensor_on(a, shape.rows, depth, NULL, NULL),
                    tensor_on(b, shape.columns, depth, NULL, NULL)},
                   {sizeof e->options, context_device(context), e->inputs, .input_count = 2}};
    return e;
}

void example_free(example *e)
{
    fpjit_graph_free(e->graph);
    free(e);
}

schedule_text example_schedule(fpjit_context *context, const example *e, size_t product)
{
    fpjit_kernel *kernel = NULL;
    fpjit_error error;
    OK(fpjit_prepare(context, e->graph, &e->options, &kernel, &error));
    schedule_text found;
    cr_assert(fpjit_kernel_schedule(kernel, product));
    snprintf(found.text, sizeof found.text, "%s", fpjit_kernel_schedule(kernel, product));
    fpjit_kernel_free(kernel);
    return found;
}

bool is_on_cpu(fpjit_context *context)
{
    return context_device(context).kind == FPJIT_CPU;
}

const char *skeleton_on(fpjit_context *context, const char *name)
{
    return is_on_cpu(context) ? name : NULL;
}
