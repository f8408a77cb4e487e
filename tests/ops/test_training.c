/* The best power-of-two scale and the gradient estimator, with the cases of PopXL and MS-AMP. */
#include "fixture.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

TestSuite(training, .init = set_up, .fini = clean_up);

static placed place_values(const char *written, const double *values, extent shape)
{
    matrix m = matrix_quantize(values, shape, &spec_named(written)->value, 0);
    placed p = place_matrix(&m, NULL);
    matrix_free(&m);
    return p;
}

/* ---- The best scale ---- */

static int best_scale(const char *from, const char *to, const double *values, int count)
{
    placed at_home = place_values(from, values, (extent){1, count});
    fpjit_tensor x;
    int log2_scale = 99;
    OK(fpjit_tensor_clone(context_device(context), &x, sizeof x, &at_home.tensor, NULL, &error));
    OK(fpjit_best_log2_scale(context, &x, spec_named(to), NULL, &log2_scale, &error));
    fpjit_tensor_free(&x);
    placed_free(&at_home);
    return log2_scale;
}

Test(training, the_best_scale_brings_values_into_range)
{
    enum { COUNT = 1000 };
    double large[COUNT], small[COUNT];
    dice d = {1};
    for (int i = 0; i < COUNT; i++) {
        large[i] = 32 * (1 + roll_uniform(&d));
        small[i] = 0x1p-6 * (1 + roll_uniform(&d));
    }
    for (int i = 0; i < 2; i++) {
        const char *from = i ? "f16" : "f32";
        cr_expect_eq(best_scale(from, "float8_143", (double[]){0.00098, 240}, 2), 0);
        cr_expect_eq(best_scale(from, "float8_152", (double[]){0x1p-17, 57344}, 2), 0);
        cr_expect_lt(best_scale(from, "float8_143", large, COUNT), 0);
        cr_expect_gt(best_scale(from, "float8_143", small, COUNT), 0);
    }
}

Test(training, the_best_scale_is_the_middle_of_equals_and_counts_only_finite_values)
{
    /* e2m1 holds 0.5, 1, 2 and 4, so 1 is exact for n from -1 to 2. */
    cr_expect_eq(best_scale("f32", "e2m1", (double[]){1}, 1), 1);
    cr_expect_eq(best_scale("f32", "e2m1", (double[]){NAN, 16, INFINITY, -INFINITY}, 4), -3);
    cr_expect_eq(best_scale("f32", "e2m1", (double[]){0, NAN}, 2), 0);
    cr_expect_eq(best_scale("f32", "e2m1", (double[]){0}, 0), 0);
    cr_expect_eq(best_scale("f32", "e2m1", (double[]){0x1p40}, 1), -31);
    cr_expect_eq(best_scale("f32", "e2m1", (double[]){0x1p-32}, 1), 31);
    /* A value that would overflow is clamped, and so has an error like any other. */
    cr_expect_eq(best_scale("f32", "e5m2", (double[]){0x1p50}, 1), -31);
}

static int search_best_scale(format f, const double *values, int count)
{
    f.overflow = f.kind == FORMAT_FLOAT ? OVERFLOW_CLAMP : OVERFLOW_SATURATE;
    reference_format r = reference_format_of(&f);
    double errors[63] = {0}, least = INFINITY;
    for (int n = -31; n <= 31; n++) {
        for (int i = 0; i < count; i++) {
            double rounded = reference_decode(&r, reference_encode(&r, ldexp(values[i], n), 0));
            errors[n + 31] += pow(values[i] - ldexp(rounded, -n), 2);
        }
        least = fmin(least, errors[n + 31]);
    }
    int best[63] = {0}, found = 0;
    for (int n = -31; n <= 31; n++)
        if (errors[n + 31] <= least * (1 + 1e-6))
            best[found++] = n;
    return best[found / 2];
}

Test(training, the_best_scale_is_that_of_a_plain_search)
{
    enum { COUNT = 777 };
    dice d = {2};
    for (int i = 0; i < 10; i++) {
        spec type = i % 5 ? roll_format(&d, (format_wish){3, 12, i % 7, -1, false, false})
                          : roll_table(&d, ROUND_EVEN);
        double values[COUNT], size = ldexp(1, roll(&d, -12, 12));
        for (int k = 0; k < COUNT; k++)
            values[k] = (float)(size * roll_normal(&d));
        spec_text written = spec_spell(&type);
        cr_expect_eq(best_scale(i % 2 ? "f32" : "f64", written.text, values, COUNT),
                     search_best_scale(type.element, values, COUNT), "%s", written.text);
    }
}

Test(training, the_best_scale_takes_any_spec_and_layout)
{
    static const char *const sources[] = {"bf16", "mxfp6", "uint4:block=col,rule=minmax",
                                          "f16:rotate=8"};
    const fpjit_spec *type = spec_named("e3m1");
    dice d = {5};
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        extent shape = i ? (extent){9, 40} : (extent){70, 1001};
        matrix x = matrix_random(&d, &spec_named(sources[i])->value, shape, false);
        placed p = place_matrix(&x, &d);
        double *values = matrix_values(&x, false);
        int found = 99;
        OK(fpjit_best_log2_scale(context, &p.tensor, type, NULL, &found, &error));
        cr_expect_eq(
            found,
            search_best_scale(type->value.element, values, (int)(shape.rows * shape.columns)), "%s",
            sources[i]);
        free(values);
        placed_free(&p);
        matrix_free(&x);
    }
}

static void expect_round_trip(const char *from, const char *to, extent shape, float scale, dice *d)
{
    double values[36];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = roll_uniform(d);
    placed x = place_values(from, values, shape);
    fpjit_tensor q = tensor_new(to, shape.rows, shape.columns),
                 y = tensor_new(from, shape.rows, shape.columns),
                 scales = tensor_on("f32", 1, 1, &scale, NULL);
    fpjit_cast_options options = {.size = sizeof options, .scales = &scales};
    OK(fpjit_quantize(context, &x.tensor, &q, &options, &error));
    OK(fpjit_dequantize(context, &q, &y, NULL, &error));
    double *found = tensor_values(&y);
    for (int64_t i = 0; i < shape.rows * shape.columns; i++)
        cr_expect(fabs(found[i] - values[i]) <= 0.06 + 0.1 * values[i], "%s through %s", from, to);
    free(found);
    placed_free(&x);
    fpjit_tensor_free(&q);
    fpjit_tensor_free(&y);
}

Test(training, a_round_trip_under_a_log2_scale_stays_close)
{
    static const char *const sources[] = {"f16", "f32", "f64"};
    static const char *const formats[] = {"float8_143:block=tensor", "float8_152:block=tensor"};
    static const extent shapes[] = {{1, 1}, {1, 16}, {1, 5}, {3, 4}, {36, 1}};
    dice d = {3};
    for (size_t i = 0; i < COUNT_OF(sources) * COUNT_OF(formats); i++)
        for (size_t k = 0; k < COUNT_OF(shapes); k++)
            for (int n = -1; n <= 1; n++)
                expect_round_trip(sources[i / 2], formats[i % 2], shapes[k], ldexpf(1, -n), &d);
}

/* ---- The gradient estimator ---- */

/* From malloc. */
static double *estimate(const char *from, const fpjit_spec *type, const char *to,
                        const double *values, int count, float k, float limit)
{
    placed x = place_values(from, values, (extent){1, count});
    fpjit_tensor y = tensor_new(to, 1, count);
    fpjit_dge_options options = {sizeof options, k, limit};
    OK(fpjit_dge(context, &x.tensor, type, &y, &options, &error));
    double *slopes = tensor_values(&y);
    placed_free(&x);
    fpjit_tensor_free(&y);
    return slopes;
}

Test(training, the_estimator_for_fp4_is_that_of_ms_amp)
{
    enum { COUNT = 10 };
    static const double inputs[COUNT] = {0.31640625, 0.94921875, 1.578125, 2.203125, 2.84375,
                                         3.46875,    4.09375,    4.75,     5.375,    6};
    static const double results[COUNT] = {0.5781, 0.2402, 0.2695, 0.3027, 0.2695,
                                          1.8359, 0.2168, 0.6055, 0.4375, 0.2002};
    double both_signs[2 * COUNT];
    for (int i = 0; i < 2 * COUNT; i++)
        both_signs[i] = i % 2 ? -inputs[i / 2] : inputs[i / 2];
    double *slopes = estimate("bf16", spec_named("e2m1"), "bf16", both_signs, 2 * COUNT, 0, 0);
    for (int i = 0; i < 2 * COUNT; i++)
        cr_expect(fabs(slopes[i] - results[i / 2]) <= 0.00005, "%g at %g", slopes[i],
                  both_signs[i]);
    free(slopes);
}

Test(training, the_estimator_at_midpoints_and_outside_the_range)
{
    enum { COUNT = 8 };
    static const double inputs[COUNT] = {2.5, 0, -6, 6.001, -7, INFINITY, -INFINITY, NAN};
    static const struct {
        float k, limit;
        double slopes[COUNT];
    } cases[] = {{4, 0, {3, 0.25, 0.25, 0, 0, 0, 0, NAN}},
                 {4, INFINITY, {INFINITY, 0.25, 0.25, 0, 0, 0, 0, NAN}},
                 {1, 0, {1, 1, 1, 0, 0, 0, 0, NAN}},
                 {0.5F, 1.5F, {0, 1.5, 1.5, 0, 0, 0, 0, NAN}}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        double *slopes =
            estimate("f32", spec_named("e2m1"), "f32", inputs, COUNT, cases[i].k, cases[i].limit);
        expect_numbers(slopes, cases[i].slopes, COUNT, "the slopes");
        free(slopes);
    }
    free(estimate("f32", spec_named("e2m1"), "f32", inputs, 0, 0, 0));
}

static void expect_accurate(const spec *type, bool from_f64, dice *d)
{
    enum { COUNT = 2000 };
    const format *f = &type->element;
    float k = (float)(0.5 + 12 * roll_uniform(d)), limit = 1e6F;
    double inputs[COUNT], expected[COUNT];
    for (int i = 0; i < COUNT; i++) {
        uint64_t intervals = format_largest_code(f);
        uint64_t code = i < 100 ? (intervals - 1) * (uint64_t)(i % 2) : roll_bits(d) % intervals;
        double low = format_magnitude(f, code), high = format_magnitude(f, code + 1);
        /* The slope is steepest, and hardest to get right, near the midpoint. */
        double x =
            low + (high - low) * (0.5 + ldexp(roll_uniform(d) - 0.5, i % 3 ? 0 : -roll(d, 0, 40)));
        x = from_f64 ? x : (float)x;
        long double distance =
            fabsl(((long double)x - low) - ((long double)high - x)) / ((long double)high - low);
        expected[i] = fmin(pow((double)distance, 1.0 / k - 1) / k, limit);
        inputs[i] = f->is_signed && roll(d, 0, 1) ? -x : x;
    }
    double *slopes =
        estimate(from_f64 ? "f64" : "f32", spec_handle(type), "f32", inputs, COUNT, k, limit);
    for (int i = 0; i < COUNT; i++)
        cr_assert(fabs(slopes[i] - expected[i]) <= 1e-5 * expected[i], "%s at %a: %g, not %g",
                  spec_spell(type).text, inputs[i], slopes[i], expected[i]);
    free(slopes);
}

Test(training, the_estimator_keeps_the_last_bit_of_a_double_below_a_midpoint)
{
    double x = 0.5 - 0x1p-54;
    double *slope = estimate("f64", spec_named("int8"), "f32", &x, 1, 0.5F, INFINITY);
    cr_expect(fabs(*slope / 0x1p-52 - 1) <= 1e-5, "%a", *slope);
    free(slope);
}

Test(training, the_estimator_is_accurate_on_any_format)
{
    dice d = {4};
    for (int i = 0; i < 32; i++) {
        spec type =
            i % 8 == 7
                ? roll_table(&d, i / 8)
                : roll_format(&d, (format_wish){2, i % 4 ? 10 : 32, -1, -1, false, i % 3 == 0});
        expect_accurate(&type, i % 5 == 0, &d);
    }
    expect_accurate(&spec_named("e8m0")->value, false, &d);
}

Test(training, errors_name_the_cause)
{
    static const char *const specs[] = {"mxfp4", "e2m1:rotate=2", "f64"};
    float numbers[2] = {1, 2};
    int n = 0;
    fpjit_tensor x = tensor_on("f32", 1, 2, numbers, NULL),
                 shorter = tensor_on("f32", 1, 1, numbers, NULL);
    const fpjit_spec *fp4 = spec_named("e2m1");
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        FAILS(fpjit_best_log2_scale(context, &x, spec_named(specs[i]), NULL, &n, &error),
              FPJIT_ERROR_SPEC, "no block and no rotation");
        FAILS(fpjit_dge(context, &x, spec_named(specs[i]), &x, NULL, &error), FPJIT_ERROR_SPEC,
              "no block and no rotation");
    }
    fpjit_cast_options scaled = {.size = sizeof scaled, .scales = &shorter};
    FAILS(fpjit_best_log2_scale(context, &x, fp4, &scaled, &n, &error), FPJIT_ERROR_ARGUMENT,
          "only the seed and the stream");
    FAILS(fpjit_best_log2_scale(context, &x, spec_named("e2m1:round=stochastic"), NULL, &n, &error),
          FPJIT_ERROR_ARGUMENT, "needs a seed");
    FAILS(fpjit_best_log2_scale(context, NULL, fp4, NULL, &n, &error), FPJIT_ERROR_ARGUMENT,
          "x is NULL");
    FAILS(fpjit_dge(context, &x, fp4, &shorter, NULL, &error), FPJIT_ERROR_SHAPE, "output 'y'");
    fpjit_dge_options options[] = {
        {sizeof *options, -1}, {sizeof *options, INFINITY}, {sizeof *options, 5, NAN}};
    for (size_t i = 0; i < COUNT_OF(options); i++)
        FAILS(fpjit_dge(context, &x, fp4, &x, &options[i], &error), FPJIT_ERROR_ARGUMENT,
              "must be a positive number");
}
