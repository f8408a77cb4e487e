/* Products of few rows, and of floats that are summed as integers, keep the default's promises. On
 * a CPU each is computed by both skeletons, which must agree to the bit. */
#include "products.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 2, COLUMNS = 70, DEPTH = 608 };

static const char *const pairs[][2] = {
    {"f32", "mxfp4"},   {"f32", "mxfp8"},    {"bf16", "e5m2"},   {"f32", "mxfp6"},
    {"mxfp4", "mxfp4"}, {"mxint8", "mxfp4"}, {"mxfp6", "mxfp6"}, {"mxfp6_e3m2", "mxfp4"}};

/* Of a and b's transpose, from malloc. It frees the operands. */
static double *agreed_product(fpjit_context *context, placed a, placed b, const char *subject)
{
    placed wide = product_of(context, a.tensor, turned(b.tensor), "f32",
                             MATMUL_OPTIONS(.schedule = skeleton_on(context, "wide")));
    if (is_on_cpu(context)) {
        placed narrow = product_of(context, a.tensor, turned(b.tensor), "f32",
                                   MATMUL_OPTIONS(.schedule = "narrow"));
        verdict result = tensor_compare(&narrow.tensor, &wide.tensor);
        cr_expect_null(result, "%s, %s by %s on %s: %s", subject, fpjit_spec_text(a.tensor.spec),
                       fpjit_spec_text(b.tensor.spec), context_facts(context).cpu, result);
        placed_free(&narrow);
    }
    double *values = tensor_values(&wide.tensor);
    placed_free(&wide);
    placed_free(&a);
    placed_free(&b);
    return values;
}

static placed place_small_integers(dice *d, const char *written, int64_t rows)
{
    static double values[COLUMNS * DEPTH];
    for (int64_t i = 0; i < rows * DEPTH; i++)
        values[i] = roll(d, -4, 4);
    return place_values(written, (extent){rows, DEPTH}, values);
}

static void expect_exact(fpjit_context *context, placed a, placed b, const char *subject)
{
    double *exact = decoded_product(a.tensor, turned(b.tensor));
    int64_t count = a.tensor.rows * b.tensor.rows;
    const char *weights = fpjit_spec_text(b.tensor.spec);
    double *found = agreed_product(context, a, b, subject);
    for (int64_t i = 0; i < count; i++)
        cr_assert(found[i] == exact[i], "%s in %s on %s: %a is not %a", subject, weights,
                  context_facts(context).cpu, found[i], exact[i]);
    free(exact);
    free(found);
}

static void check_exact_cases(fpjit_context *context, const char *target, int unused)
{
    (void)target, (void)unused;
    static const double lone[][2] = {
        {0x1.8p126, 0x1p-10}, {0x1p-100, 0x1p125}, {0x1p-70, 0x1.8p-70}};
    dice d = {1};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        placed a = place_small_integers(&d, pairs[i][0], ROWS);
        expect_exact(context, a, place_small_integers(&d, pairs[i][1], COLUMNS), "small integers");
        for (size_t j = 0; j < COUNT_OF(lone) && spec_named(pairs[i][1])->value.scaled; j++) {
            double x[ROWS * DEPTH] = {[300] = lone[j][0]}, y[DEPTH] = {[300] = lone[j][1]};
            expect_exact(context, place_values(pairs[i][0], (extent){ROWS, DEPTH}, x),
                         place_values(pairs[i][1], (extent){1, DEPTH}, y), "a lone product");
        }
    }
}

Test(narrow, small_integers_and_lone_products_are_exact)
{
    on_each_target(check_exact_cases, 0);
}

static void check_noise(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    enum { NAN_COLUMN = 17, LONG_DEPTH = 4096, FEW_COLUMNS = 33 };
    static double x[ROWS][LONG_DEPTH], y[FEW_COLUMNS][LONG_DEPTH];
    dice d = {2};
    for (int i = 0; i < FEW_COLUMNS * LONG_DEPTH; i++) {
        x[i / LONG_DEPTH % ROWS][i % LONG_DEPTH] = (float)roll_normal(&d);
        y[i / LONG_DEPTH][i % LONG_DEPTH] = (float)roll_normal(&d);
    }
    x[1][300] = y[NAN_COLUMN][LONG_DEPTH - 1] = NAN;
    for (size_t i = 0; i < COUNT_OF(pairs); i += is_on_cpu(context) ? 1 : 4) {
        placed a = place_values(pairs[i][0], (extent){ROWS, LONG_DEPTH}, *x),
               b = place_values(pairs[i][1], (extent){FEW_COLUMNS, LONG_DEPTH}, *y);
        double *exact = decoded_product(a.tensor, turned(b.tensor)), signal = 0, noise = 0;
        double *found = agreed_product(context, a, b, "normal data");
        for (int j = 0; j < ROWS * FEW_COLUMNS; j++) {
            cr_assert_eq(isnan(found[j]) != 0, j >= FEW_COLUMNS || j == NAN_COLUMN, "%s on %s",
                         pairs[i][1], target);
            signal += isnan(found[j]) ? 0 : exact[j] * exact[j];
            noise += isnan(found[j]) ? 0 : (found[j] - exact[j]) * (found[j] - exact[j]);
        }
        cr_expect_lt(sqrt(noise / signal), 1e-5, "%s on %s", pairs[i][1], target);
        free(exact);
        free(found);
    }
}

Test(narrow, the_error_is_small_and_a_nan_reaches_only_its_outputs)
{
    on_each_target(check_noise, 0);
}

static void check_special_codes(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    static const struct {
        const char *written;
        uint8_t code;
    } cases[] = {{"e4m3", 0x7f},           {"mxfp8", 0xff},      {"e4m3fnuz", 0x80},
                 {"e5m2", 0x7c},           {"e5m2", 0xfd},       {"mxfp8_e5m2", 0xfc},
                 {"e3m4:block=row", 0x70}, {"binary8p4se", 0x7f}};
    dice d = {3};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        placed a = place_normal(&d, "f32", (extent){ROWS, DEPTH}),
               b = place_normal(&d, cases[i].written, (extent){COLUMNS, DEPTH});
        uint8_t(*codes)[DEPTH] = b.tensor.codes.data;
        codes[0][0] = codes[37][515] = codes[COLUMNS - 1][DEPTH - 1] = cases[i].code;
        double *exact = decoded_product(a.tensor, turned(b.tensor));
        double *found = agreed_product(context, a, b, "a special code");
        for (int j = 0; j < ROWS * COLUMNS; j++)
            cr_assert(isfinite(exact[j]) ? fabs(found[j] - exact[j]) < 1e-3
                      : isnan(exact[j])  ? isnan(found[j])
                                         : found[j] == exact[j],
                      "%s on %s: %a is not %a", cases[i].written, target, found[j], exact[j]);
        cr_expect_not(isfinite(exact[37]));
        free(exact);
        free(found);
    }
}

Test(narrow, a_nan_or_an_infinity_among_8_bit_weights)
{
    on_each_target(check_special_codes, 0);
}

static placed place_shifted(dice *d, const char *written, int64_t rows, int binades)
{
    static double values[COLUMNS * DEPTH];
    for (int64_t i = 0; i < rows * DEPTH; i++)
        values[i] = (float)ldexp(2 * roll_uniform(d) - 1, binades - (int)(i / 32 % 3) * 9);
    return place_values(written, (extent){rows, DEPTH}, values);
}

/* The quick loop moves powers of two between the factors and the sums, which must lose nothing. */
static void check_far_ranges(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    static const char *const weights[] = {"mxfp4", "mxfp8",          "mxfp6",
                                          "e4m3",  "e4m3:block=128", "nvfp4"};
    static const int binades[][2] = {{127, -15},  {-10, 127}, {-125, 127}, {127, -125}, {39, 80},
                                     {-21, -100}, {-130, 0},  {39, -120},  {-21, 120},  {64, 64}};
    dice d = {4};
    for (size_t i = 0; i < (is_on_cpu(context) ? COUNT_OF(weights) : 1) * COUNT_OF(binades); i++) {
        const int *shifts = binades[i % COUNT_OF(binades)];
        const char *written = weights[i / COUNT_OF(binades)];
        placed a = place_shifted(&d, "f32", ROWS, shifts[0]),
               b = place_shifted(&d, written, 33, shifts[1]);
        char subject[60];
        snprintf(subject, sizeof subject, "2^%d by 2^%d", shifts[0], shifts[1]);
        double *exact = decoded_product(a.tensor, turned(b.tensor));
        double *found = agreed_product(context, a, b, subject), size = 0;
        for (int j = 0; j < ROWS * 33; j++)
            size = fmax(size, fabs(exact[j]));
        for (int j = 0; j < ROWS * 33 && size < 0x1p126; j++)
            cr_assert(fabs(found[j] - exact[j]) <= 1e-5 * size + 0x1p-139, "%s in %s on %s",
                      subject, written, target);
        free(exact);
        free(found);
    }
}

Test(narrow, activations_and_scales_at_the_ends_of_f32s_range)
{
    on_each_target(check_far_ranges, 0);
}

/* In the formats that have one, ones would be a NaN. */
static void check_padding(fpjit_context *context, const char *target, int unused)
{
    (void)target, (void)unused;
    enum { ODD_DEPTH = 97 };
    static const char *const specs[][2] = {{"f32", "e2m1:nan=ieee"},
                                           {"f32", "e3m2:nan=fn"},
                                           {"mxfp4", "mxfp4"},
                                           {"int8", "int3"},
                                           {"int4", "int4"}};
    dice d = {5};
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        placed sides[2];
        for (int side = 0; side < 2; side++) {
            double values[COLUMNS * ODD_DEPTH];
            for (int j = 0; j < COLUMNS * ODD_DEPTH; j++)
                values[j] = roll(&d, -2, 2);
            int rows = side ? COLUMNS : ROWS;
            sides[side] = place_values(specs[i][side], (extent){rows, ODD_DEPTH}, values);
            int bits = ODD_DEPTH * sides[side].tensor.spec->value.element.bits;
            for (int row = 1; row <= rows && bits % 8; row++)
                sides[side].planes[PART_CODES].data[row * (bits / 8 + 1) - 1] |=
                    (uint8_t)(0xff << bits % 8);
        }
        expect_exact(context, sides[0], sides[1], "ones as padding");
    }
}

Test(narrow, a_rows_padding_bits_count_for_nothing)
{
    on_each_target(check_padding, 0);
}

static void check_bytes_after_scales(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    uint8_t ones[48], scales[16];
    memset(ones, 0x22, sizeof ones);
    memset(memset(scales, 0xff, sizeof scales), 127, 3);
    fpjit_tensor a = tensor_on("mxfp4", 1, 96, ones, scales);
    a.scales.bytes = sizeof scales;
    double *sum = agreed_product(context, (placed){a}, (placed){a}, "ones");
    cr_expect_eq(*sum, 96, "%s", target);
    free(sum);
}

Test(narrow, bytes_after_the_scales_count_for_nothing)
{
    on_each_target(check_bytes_after_scales, 0);
}

Test(narrow, a_row_has_the_same_bits_among_any_number_of_others)
{
    if (strcmp(tested_device(), "cpu") != 0)
        cr_skip_test("only the CPU promises this");
    fpjit_context *context = must_create_context(NULL, 2);
    dice d = {6};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        placed a = place_normal(&d, pairs[i][0], (extent){67, DEPTH}),
               b = place_normal(&d, pairs[i][1], (extent){COLUMNS, DEPTH});
        placed all = product_of(context, a.tensor, turned(b.tensor), "f32", MATMUL_OPTIONS());
        for (a.tensor.rows = 1; a.tensor.rows < 67; a.tensor.rows *= 9) {
            placed few = product_of(context, a.tensor, turned(b.tensor), "f32", MATMUL_OPTIONS());
            cr_expect_arr_eq(few.tensor.codes.data, all.tensor.codes.data, few.tensor.codes.bytes);
            placed_free(&few);
        }
        placed_free(&all);
        placed_free(&a);
        placed_free(&b);
    }
    fpjit_context_free(context);
}
