/* Products whose K is long enough for one f32 total to lose its terms. */
#include "products.h"

#include <math.h>
#include <stdlib.h>

static fpjit_error error;

static fpjit_tensor uniform(fpjit_context *context, const char *written, extent shape, double least)
{
    dice d = {1};
    fpjit_tensor x = tensor_new("f32", shape.rows, shape.columns),
                 t = tensor_new(written, shape.rows, shape.columns);
    for (int64_t i = 0; i < shape.rows * shape.columns; i++)
        ((float *)x.codes.data)[i] = (float)(least + (1 - least) * roll_uniform(&d));
    OK(fpjit_quantize(context, &x, &t, NULL, &error));
    fpjit_tensor_free(&x);
    return t;
}

static double error_of_square(fpjit_context *context, const char *written, int64_t depth,
                              double least)
{
    fpjit_tensor x = uniform(context, written, (extent){1, depth}, least),
                 values = tensor_new("f32", 1, depth);
    OK(fpjit_dequantize(context, &x, &values, NULL, &error));
    double exact = 0;
    for (const float *at = values.codes.data; at < (float *)values.codes.data + depth; at++)
        exact += (double)*at * *at;
    placed c = product_of(context, x, turned(x), "f32", MATMUL_OPTIONS());
    double found = entry_of(&c, 0);
    placed_free(&c);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&values);
    return fabs(found / exact - 1);
}

Test(long_sums, keep_their_last_terms)
{
    fpjit_context *context = must_create_context(NULL, 2);
    cr_expect_eq(error_of_square(context, "f32", 1 << 25, 1), 0);
    static const char *const specs[] = {"f32", "bf16", "mxfp8", "mxfp4", "int8:block=16"};
    for (size_t i = 0; i < COUNT_OF(specs); i++)
        cr_expect_lt(error_of_square(context, specs[i], 10000000, 0), 2e-5, "%s", specs[i]);
    fpjit_context_free(context);
}

/* Depths of 384 and 768 do not divide a stretch, and nor do blocks of 96. */
static void check_schedules(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    enum { K = 2 * 18432 + 96 * 7 };
    static const char *const pairs[][2] = {{"f32", "mxfp4"},
                                           {"mxint8", "mxfp4"},
                                           {"int8:block=96", "uint4:block=96,rule=minmax"},
                                           {"bf16", "e3m2:block=1000"}};
    static const char *const schedules[] = {NULL, "wide:depth=384,slice=384",
                                            "wide:depth=16384,slice=64", "narrow:depth=768"};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        fpjit_tensor a = uniform(context, pairs[i][0], (extent){3, K}, -0.5),
                     b = turned(uniform(context, pairs[i][1], (extent){35, K}, -0.5));
        double *exact = decoded_product(a, b);
        placed first = product_of(context, a, b, "f32", MATMUL_OPTIONS());
        cr_expect_float_eq(entry_of(&first, 104) / exact[104], 1, 2e-5);
        for (size_t j = 1; j < COUNT_OF(schedules); j++) {
            placed c = product_of(context, a, b, "f32", MATMUL_OPTIONS(.schedule = schedules[j]));
            cr_expect_null(tensor_compare(&c.tensor, &first.tensor), "%s by %s on %s", pairs[i][1],
                           schedules[j], target);
            placed_free(&c);
        }
        free(exact);
        placed_free(&first);
        fpjit_tensor_free(&a);
        fpjit_tensor_free(&b);
    }
}

Test(long_sums, have_the_same_bits_under_every_schedule)
{
    on_each_target(check_schedules, 0);
}
