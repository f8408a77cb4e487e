/* Tables, scale rules and rotations, on results that were worked out by hand or published. */
#include "harness.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { LONGEST_CASE = 8 };

typedef struct recipe_case {
    const char *to;
    int count;
    float input[LONGEST_CASE];
    double values[LONGEST_CASE], scales[3], zeros[3], tensor_scale;
} recipe_case;

static void expect_part(const matrix *m, part which, const double *expected, const char *subject)
{
    if (!m->parts[which])
        return;
    format stored = spec_part_format(&m->type, which);
    reference_format r = reference_format_of(&stored);
    double found[LONGEST_CASE] = {0};
    size_t count = (size_t)matrix_part_shape(m, which).columns;
    for (size_t i = 0; i < count; i++)
        found[i] = reference_decode(&r, m->parts[which][i]);
    char label[200];
    snprintf(label, sizeof label, "the %s of %s", part_names[which], subject);
    expect_numbers(found, expected, count, label);
}

static void check_case(fpjit_context *context, const recipe_case *c)
{
    double values[LONGEST_CASE] = {0};
    fpjit_tensor x = tensor_on("f32", 1, c->count, c->input, NULL),
                 q = tensor_new(c->to, 1, c->count),
                 y = tensor_on("f64", 1, c->count, values, NULL);
    fpjit_error error;
    OK(fpjit_quantize(context, &x, &q, NULL, &error));
    OK(fpjit_dequantize(context, &q, &y, NULL, &error));
    expect_numbers(values, c->values, (size_t)c->count, c->to);
    matrix stored = tensor_matrix(&q);
    expect_part(&stored, PART_SCALES, c->scales, c->to);
    expect_part(&stored, PART_ZEROS, c->zeros, c->to);
    expect_part(&stored, PART_TENSOR_SCALE, &c->tensor_scale, c->to);
    matrix_free(&stored);
    fpjit_tensor_free(&q);
}

static const recipe_case tables[] = {
    /* Ties go to the even code, and a table always saturates. */
    {"table:values=(-1,0,0.5,2)",
     8,
     {-5, -0.5F, -0.49F, 0.25F, 1.25F, 1.26F, NAN, -INFINITY},
     {-1, -1, 0, 0.5, 0.5, 2, 2, -1}},
    /* Across zero, the input's sign says which way is away. */
    {"table:values=(-1,1),round=away", 3, {0, -0.0F, -0.1F}, {1, -1, -1}},
    {"table:values=(-1,1),round=zero", 4, {0.5F, -0.5F, 1, -1}, {-1, 1, 1, -1}},
    {"nf4",
     8,
     {-4, 4, 0, 1, -1, 2, 0.1F, 3},
     {-4, 4, 0, 4 * 0.2461123F, 4 * -0.28444138F, 4 * 0.44070983F, 0, 4 * 0.72295684F},
     {4}},
    {0}};

static const recipe_case rules[] = {
    {"mxfp4:block=2,rule=ceil", 4, {4, 0.5F, 4.5F, 0.5F}, {4, 0.5, 4, 0}, {1, 2}},
    /* even doubles the scale where the maximum would round up to the next binade. */
    {"mxfp4:block=2,rule=even", 4, {6.99F, 0.5F, 7, 0.5F}, {6, 0.5, 8, 0}, {1, 2}},
    {"mxfp4:block=2,min_scale=0.5", 4, {1, 0.125F, 24, 2}, {1, 0, 24, 2}, {0.5, 4}},
    {"e2m1:block=2,peak=4", 4, {12, 10, 12, 1}, {12, 9, 12, 1.5}, {3, 3}},
    {"e2m1:block=2,peak=(6,4)", 4, {12, 10, 12, 1}, {12, 9, 12, 1}, {3, 2}},
    /* 45.5 / 7 is a tie, but 1 / 7 rounds up in f32. */
    {"int8:block=2", 2, {889, 45.5F}, {889, 42}, {7}},
    {"int8:block=2,reciprocal=yes", 2, {889, 45.5F}, {889, 49}, {7}},
    {0}};

static const recipe_case zero_points[] = {
    /* A range is widened to hold 0. */
    {"uint4:block=4,rule=minmax",
     8,
     {-1, 0, 2.25F, 6.5F, 1, 2, 7.5F, 15},
     {-1, 0, 2, 6.5, 1, 2, 8, 15},
     {0.5, 1},
     {2, 0}},
    {"int8:block=2,rule=minmax",
     6,
     {-255, -1, 0, 0, NAN, 1},
     {-255, -1, 0, 0, NAN, NAN},
     {1, 0x1p-127, NAN},
     {127, -128, 0}},
    /* Ties are settled before an odd zero point is added. */
    {"int4:block=4,rule=minmax", 4, {-1, 14, 0.5F, 1.5F}, {-1, 14, 0, 2}, {1}, {-7}},
    {"int4:block=2,zeros=supplied", 2, {-14, 5}, {-14, 4}, {2}, {0}},
    {0}};

static const recipe_case tensor_scales[] = {
    {"nvfp4", 2, {0, 0}, {0, 0}, {0.001953125}, .tensor_scale = 1},
    {"nvfp4_torchao", 2, {0, 0}, {0, 0}, {0.015625}, .tensor_scale = 1},
    {"nvfp4", 1, {0x1p-108F}, {0x1p-108}, {0x1p-9}, .tensor_scale = 0x1p-100},
    {"nvfp4:block=2", 4, {5376, 896, 12, 5}, {5376, 896, 12, 4}, {448, 1}, .tensor_scale = 2},
    /* An infinity spoils its own block, and not the tensor's scale. */
    {"nvfp4:block=2",
     4,
     {INFINITY, 1, 2688, 448},
     {NAN, NAN, 2688, 448},
     {NAN, 448},
     .tensor_scale = 1},
    /* The smallest peak must still find its scale in range. */
    {"nvfp4:peak=(6,4)", 2, {1792, 1344}, {1792, 1344}, {448}, .tensor_scale = 1},
    {0}};

static const recipe_case rotations[] = {
    /* The rotated values are 5, -1, -2 and 0, and the first rounds to 4. */
    {"e2m1:rotate=4", 4, {1, 2, 3, 4}, {0.5, 1.5, 2.5, 3.5}},
    /* The scale is that of the rotated values, which are all 4. */
    {"mxfp4:rotate=4", 4, {8, 0, 0, 0}, {8, 0, 0, 0}, {1}},
    {0}};

#define WORKED_OUT(cases)                                                             \
    static void check_##cases(fpjit_context *context, const char *target, int unused) \
    {                                                                                 \
        (void)target, (void)unused;                                                   \
        for (const recipe_case *c = cases; c->to; c++)                                \
            check_case(context, c);                                                   \
    }                                                                                 \
    Test(recipes, worked_out_##cases)                                                 \
    {                                                                                 \
        on_each_target(check_##cases, 0);                                             \
    }

WORKED_OUT(tables)
WORKED_OUT(rules)
WORKED_OUT(zero_points)
WORKED_OUT(tensor_scales)
WORKED_OUT(rotations)

Test(recipes, a_tables_unused_codes_are_nan)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    double values[4] = {0};
    fpjit_tensor q = tensor_on("table:values=(-2,0,3)", 1, 4, "\xe4", NULL),
                 y = tensor_on("f64", 1, 4, values, NULL);
    fpjit_error error;
    OK(fpjit_dequantize(context, &q, &y, NULL, &error));
    expect_numbers(values, (double[]){-2, 0, 3, NAN}, 4, "the table");
    fpjit_context_free(context);
}

/* Small integers add exactly, so the matrix's own definition gives every bit. */
static void check_hadamard(fpjit_context *context, const char *target, int length)
{
    enum { ROWS = 3, RUNS = 2 };
    char written[40];
    snprintf(written, sizeof written, "f32:rotate=%d", length);
    int64_t columns = (int64_t)RUNS * length;
    float *numbers = must_allocate((size_t)(ROWS * columns), sizeof *numbers);
    int places[ROWS * RUNS][3];
    dice d = {(uint64_t)length};
    for (int run = 0; run < ROWS * RUNS; run++) {
        for (int k = 0; k < 3; k++) {
            places[run][k] = roll(&d, 0, length - 1);
            numbers[run * length + places[run][k]] += (float)(1 << k);
        }
    }
    fpjit_tensor x = tensor_on("f32", ROWS, columns, numbers, NULL),
                 in_place = tensor_on(written, ROWS, columns, numbers, NULL);
    fpjit_error error;
    OK(fpjit_quantize(context, &x, &in_place, NULL, &error));
    int wrong = 0;
    for (int i = 0; i < ROWS * columns; i++) {
        int sum = 0;
        for (int k = 0; k < 3; k++)
            sum += __builtin_parity((unsigned)(places[i / length][k] & i)) ? -(1 << k) : 1 << k;
        wrong += numbers[i] != (float)sum * (float)(1 / sqrt(length));
    }
    cr_expect_eq(wrong, 0, "%s on %s", written, target);
    free(numbers);
}

Test(recipes, a_rotation_of_any_length_is_sylvesters_matrix)
{
    for (int length = 2; length <= LONGEST_ROTATION; length *= length < 2048 ? 4 : 2)
        on_each_target(check_hadamard, length);
}

static void check_long_rotations(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    static const struct {
        const char *through;
        extent shape;
    } cases[] = {{"mxfp4:rotate=8192", {3, 16384}},
                 {"int8:block=row,rule=minmax,rotate=1024", {5, 3072}},
                 {"nvfp4:rotate=4096", {2, 4096}},
                 {"mxfp8:rotate=512x1", {1024, 35}}};
    dice d = {1};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const fpjit_spec *through = spec_named(cases[i].through);
        fpjit_tensor x = tensor_normal(&d, cases[i].shape.rows, cases[i].shape.columns);
        double *before = tensor_values(&x);
        matrix rounded = matrix_quantize(before, cases[i].shape, &through->value, 0);
        double *values = matrix_values(&rounded, false);
        fpjit_error error;
        OK(fpjit_simulate(context, &x, through, &x, NULL, &error));
        int wrong = 0;
        for (int64_t k = 0; k < x.rows * x.columns; k++)
            wrong += ((float *)x.codes.data)[k] != values[k];
        cr_expect_eq(wrong, 0, "%s on %s", cases[i].through, target);
        free(before);
        free(values);
        matrix_free(&rounded);
        fpjit_tensor_free(&x);
    }
}

Test(recipes, long_rotations_round_trip_in_place)
{
    on_each_target(check_long_rotations, 0);
}

/* The figures of Quartet II (arXiv 2601.22813): the mean squared error on N(0, 1), times 1000. They
 * have one decimal, and this many samples leave a standard error of about 0.2%. */
Test(recipes, nvfp4_loses_what_was_published)
{
    enum { SIDE = 1024 };
    static const struct {
        const char *through;
        double loss;
    } figures[] = {{"nvfp4", 9.0},
                   {"nvfp4:peak=(6,4)", 7.6},
                   {"nvfp4:block=16x16", 12.4},
                   {"nvfp4:round=stochastic,peak=5.647", 23.5}};
    fpjit_context *context = must_create_context(tested_device(), 0);
    fpjit_tensor x = tensor_normal(&(dice){1}, SIDE, SIDE), y = tensor_new("f32", SIDE, SIDE);
    fpjit_cast_options options = {sizeof options, &(uint64_t){1}};
    for (size_t i = 0; i < COUNT_OF(figures); i++) {
        fpjit_error error;
        OK(fpjit_simulate(context, &x, spec_named(figures[i].through), &y, &options, &error));
        double loss = 0;
        for (int k = 0; k < SIDE * SIDE; k++)
            loss += pow(((float *)x.codes.data)[k] - ((float *)y.codes.data)[k], 2);
        loss *= 1000 / (double)(SIDE * SIDE);
        cr_expect(fabs(loss - figures[i].loss) < 0.05 + 0.005 * figures[i].loss, "%s loses %g",
                  figures[i].through, loss);
    }
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&y);
    fpjit_context_free(context);
}
