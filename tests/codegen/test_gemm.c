/* What the default GEMM promises beyond its bound, which the conformance tests hold it to. */
#include "harness.h"

#include <math.h>

static fpjit_tensor filled(fpjit_context *context, const char *written, int64_t rows,
                           int64_t columns, double value)
{
    fpjit_tensor x = tensor_on("f64", rows, columns, NULL, NULL),
                 t = tensor_new(written, rows, columns);
    x.codes = (fpjit_plane){&value, sizeof value, 0, FPJIT_LAYOUT_STRIDED};
    fpjit_error error;
    OK(fpjit_quantize(context, &x, &t, NULL, &error));
    return t;
}

/* Frees the operands. */
static double dot(fpjit_context *context, fpjit_tensor a, fpjit_tensor b, const char *to)
{
    uint64_t code = 0;
    fpjit_tensor c = tensor_on(to, 1, 1, &code, NULL);
    b.transposed = true;
    fpjit_error error;
    OK(fpjit_matmul(context, &a, &b, &c, NULL, &error));
    fpjit_tensor_free(&a);
    fpjit_tensor_free(&b);
    reference_format r = reference_format_of(&c.spec->value.element);
    return reference_decode(&r, code);
}

static double dot_of(fpjit_context *context, const char *a, double x, const char *b, double y,
                     int64_t depth, const char *to)
{
    return dot(context, filled(context, a, 1, depth, x), filled(context, b, 1, depth, y), to);
}

static void check_known_sums(fpjit_context *context, const char *target, int unused)
{
    (void)target, (void)unused;
    cr_expect_eq(dot_of(context, "uint8", 255, "int8", 127, 2, "f32"), 64770);
    cr_expect_eq(dot_of(context, "e5m2", 1. / 32, "e5m2", 3, 8192, "f32"), 768);
    cr_expect_eq(dot_of(context, "mxfp4", 1, "mxfp4", 1, 96, "f32"), 96);
    cr_expect_eq(dot_of(context, "f64", 1 + 0x1p-40, "bf16", 2, 3, "f64"), 6 + 0x3p-39);
    /* Far past the integers that f32 holds: exact, then saturated, and never wrapped. */
    cr_expect_eq(dot_of(context, "uint8", 255, "uint8", 255, 33001, "int32"), 255. * 255 * 33001);
    cr_expect_eq(dot_of(context, "uint8", 255, "int8", -128, 70000, "int32"), INT32_MIN);
    cr_expect_eq(dot_of(context, "int8", -128, "int8", -128, 300001, "f64"), 16384. * 300001);
    cr_expect_eq(dot_of(context, "int16", 32767, "int16", -32767, 1001, "f64"),
                 -32767. * 32767 * 1001);
    cr_expect_eq(dot_of(context, "int13", -4096, "int13", -4096, 999, "f64"), 0x1p24 * 999);
    cr_expect_eq(dot_of(context, "int16", -32768, "uint8", 255, 777, "f64"), -32768. * 255 * 777);
    cr_expect_eq(dot_of(context, "int32", 16777217, "int4", 3, 5, "int32"), 16777217. * 15);
}

Test(gemm, known_sums)
{
    on_each_target(check_known_sums, 0);
}

static double quantized_dot(fpjit_context *context, const char *written, const float *x,
                            const float *y, int depth)
{
    fpjit_tensor operands[2];
    for (int side = 0; side < 2; side++) {
        fpjit_tensor source = tensor_on("f32", 1, depth, side ? y : x, NULL);
        operands[side] = tensor_new(written, 1, depth);
        fpjit_error error;
        OK(fpjit_quantize(context, &source, &operands[side], NULL, &error));
    }
    return dot(context, operands[0], operands[1], "f32");
}

/* A tiny first run is followed by runs whose second half undoes the first. Any rounding inside
 * those would swamp it. */
static void check_runs(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    static const struct {
        const char *written;
        int run, tiny;
    } cases[] = {{"int8:block=row", 3000, 0},
                 {"int8:block=32", 32, 32},
                 {"mxint8", 32, 32},
                 {"mxint8:block=300", 300, 300},
                 {"int8:block=1500", 1500, 1500},
                 {"int16:block=100", 100, 100}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        dice d = {i};
        int run = cases[i].run, depth = 3000 / run * run;
        float x[3000] = {0}, y[3000] = {0};
        for (int k = 0; k < depth; k++) {
            bool undoes = k >= cases[i].tiny && k % run >= run / 2;
            double size = k < cases[i].tiny ? 0x1p-12 : 1;
            x[k] = undoes ? -x[k - run / 2] : (float)(size * (1 + 0.9 * roll_uniform(&d)));
            y[k] = undoes ? y[k - run / 2] : (float)(size * (1 + 0.9 * roll_uniform(&d)));
        }
        double whole = quantized_dot(context, cases[i].written, x, y, depth);
        double first_run = quantized_dot(context, cases[i].written, x, y, cases[i].tiny);
        cr_expect(whole == first_run && (whole > 0) == (cases[i].tiny > 0), "%s on %s",
                  cases[i].written, target);
    }
}

Test(gemm, integers_add_exactly_over_each_run_of_scales)
{
    on_each_target(check_runs, 0);
}

/* The two scales are far apart, so applying either alone to the sum would leave f32's range. */
static void check_lone_products(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    static const char *const specs[] = {"mxint8",
                                        "mxint8:block=3",
                                        "int8:block=32,rule=floor",
                                        "int8:block=5,rule=fit",
                                        "int8:block=row,rule=fit",
                                        "mxfp8"};
    static const float factors[][2] = {
        {0x1.8p126F, 0x1p-10F}, {0x1p-100F, 0x1p125F}, {0x1p-70F, 0x1.8p-70F}};
    for (size_t i = 0; i < COUNT_OF(specs) * COUNT_OF(factors); i++) {
        const float *pair = factors[i % COUNT_OF(factors)];
        float x[64] = {[40] = pair[0]}, y[64] = {[40] = pair[1]};
        const char *written = specs[i / COUNT_OF(factors)];
        cr_expect_eq(quantized_dot(context, written, x, y, 64), (double)pair[0] * pair[1],
                     "%s on %s", written, target);
    }
}

Test(gemm, a_lone_product_of_power_of_two_scales_is_exact)
{
    on_each_target(check_lone_products, 0);
}

Test(gemm, refuses_integer_sums_that_could_not_be_exact)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    int32_t wide[2] = {1, 2}, result = 0;
    fpjit_tensor a = tensor_on("int32", 1, 1, wide, NULL),
                 c = tensor_on("int32", 1, 1, &result, NULL);
    fpjit_error error;
    FAILS(fpjit_matmul(context, &a, &a, &c, NULL, &error), FPJIT_ERROR_UNSUPPORTED,
          "cast an operand to f64");
    fpjit_context_free(context);
}

Test(gemm, scalars_bias_and_empty_shapes)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    float result[4] = {NAN, NAN, INFINITY, NAN};
    fpjit_tensor a = tensor_on("f32", 2, 1, (float[]){1, 2}, NULL),
                 b = tensor_on("f32", 1, 2, (float[]){3, 4}, NULL);
    fpjit_tensor c = tensor_on("f32", 2, 2, result, NULL),
                 bias = tensor_on("f32", 1, 2, (float[]){100, 200}, NULL);
    fpjit_matmul_options options = {.size = sizeof options, .alpha = &(float){2}, .bias = &bias};
    fpjit_error error;
    OK(fpjit_matmul(context, &a, &b, &c, &options, &error));
    cr_expect(result[0] == 106 && result[1] == 208 && result[2] == 112 && result[3] == 216);

    static const char *const specs[] = {"f32", "mxfp4", "int8:block=tensor"};
    options.beta = 0.5F;
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        float expected = result[3] / 2 + 200;
        a = tensor_on(specs[i], 2, 0, NULL, &(float){1});
        b = tensor_on(specs[i], 0, 2, NULL, &(float){1});
        OK(fpjit_matmul(context, &a, &b, &c, &options, &error));
        cr_expect_eq(result[3], expected);
    }
    a = tensor_on("f32", 0, 1, NULL, NULL);
    c = tensor_on("f32", 0, 2, NULL, NULL);
    OK(fpjit_matmul(context, &a, &bias, &c, &options, &error));
    fpjit_context_free(context);
}

Test(gemm, adds_to_a_scaled_result_in_place)
{
    enum { SIDE = 200 };
    fpjit_context *context = must_create_context(tested_device(), 2);
    fpjit_tensor a = filled(context, "e4m3", SIDE, 4, 2), b = filled(context, "e4m3", 4, SIDE, 4);
    fpjit_tensor c = filled(context, "mxfp6", SIDE, SIDE, 8),
                 expected = filled(context, "mxfp6", SIDE, SIDE, 56);
    fpjit_error error;
    OK(fpjit_matmul(context, &a, &b, &c,
                    &(fpjit_matmul_options){.size = sizeof(fpjit_matmul_options), .beta = 3},
                    &error));
    cr_expect_arr_eq(c.codes.data, expected.codes.data, c.codes.bytes);
    cr_expect_arr_eq(c.scales.data, expected.scales.data, c.scales.bytes);
    fpjit_tensor *tensors[] = {&a, &b, &c, &expected};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        fpjit_tensor_free(tensors[i]);
    fpjit_context_free(context);
}

static fpjit_tensor product_on(int threads, const fpjit_tensor *a, const fpjit_tensor *b)
{
    fpjit_context *context = must_create_context(tested_device(), threads);
    fpjit_tensor c = tensor_new("f32", a->rows, b->columns);
    fpjit_error error;
    OK(fpjit_matmul(context, a, b, &c, NULL, &error));
    fpjit_context_free(context);
    return c;
}

Test(gemm, threads_change_no_bit_and_a_nan_reaches_only_its_outputs)
{
    enum { M = 131, K = 4096, N = 277, NAN_ROW = 130, NAN_COLUMN = 17 };
    dice d = {1};
    fpjit_tensor a = tensor_normal(&d, M, K), b = tensor_normal(&d, K, N);
    float *x = a.codes.data, *y = b.codes.data;
    x[NAN_ROW * K + 300] = y[(K - 1) * N + NAN_COLUMN] = NAN;
    fpjit_tensor alone = product_on(1, &a, &b);
    for (int threads = 2; threads < 12; threads += 3) {
        fpjit_tensor shared = product_on(threads, &a, &b);
        cr_expect_arr_eq(shared.codes.data, alone.codes.data, alone.codes.bytes);
        fpjit_tensor_free(&shared);
    }

    double signal = 0, noise = 0;
    for (int i = 0; i < M * N; i++) {
        double exact = 0, found = ((float *)alone.codes.data)[i];
        for (int k = 0; k < K; k++)
            exact += (double)x[i / N * K + k] * y[k * N + i % N];
        cr_assert_eq(isnan(found) != 0, i / N == NAN_ROW || i % N == NAN_COLUMN);
        signal += isnan(found) ? 0 : exact * exact;
        noise += isnan(found) ? 0 : (found - exact) * (found - exact);
    }
    cr_expect_lt(sqrt(noise / signal), 1e-5);
    fpjit_tensor_free(&a);
    fpjit_tensor_free(&b);
    fpjit_tensor_free(&alone);
}
