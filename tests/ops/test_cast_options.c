/* What a one-line cast takes and gives besides its two tensors. */
#include "fixture.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

TestSuite(cast_options, .init = set_up, .fini = clean_up);

Test(cast_options, supplied_zero_points_are_used_and_kept)
{
    int8_t codes[4] = {0}, kept_zeros[2] = {0};
    float input[] = {0.5F, NAN, 45.5F, 7000}, kept_scales[2] = {0};
    double values[4] = {0};
    fpjit_tensor x = tensor_on("f32", 2, 2, input, NULL), y = tensor_on("f64", 2, 2, values, NULL),
                 q = tensor_on("int8:block=row", 2, 2, codes, kept_scales),
                 scales = tensor_on("f32", 2, 1, (float[]){1, 7}, NULL),
                 zeros = tensor_on("int8", 2, 1, (int8_t[]){1, 0}, NULL);
    q.zeros = (fpjit_plane){kept_zeros, sizeof kept_zeros};
    fpjit_cast_options options = {.size = sizeof options};
    options.scales = &scales;
    options.zeros = &zeros;
    OK(fpjit_quantize(context, &x, &q, &options, &error));
    cr_expect_arr_eq(codes, ((int8_t[]){1, 1, 6, 127}), sizeof codes);
    cr_expect(kept_zeros[0] == 1 && kept_zeros[1] == 0 && kept_scales[1] == 7);
    OK(fpjit_dequantize(context, &q, &y, NULL, &error));
    expect_numbers(values, (double[]){0, 0, 42, 889}, 4, "decoded");

    /* One zero point for every row, by a stride of 0. */
    zeros.codes = (fpjit_plane){&(int8_t){125}, 1, 0, FPJIT_LAYOUT_STRIDED};
    OK(fpjit_simulate(context, &x, q.spec, &y, &options, &error));
    expect_numbers(values, (double[]){0, 0, 14, 14}, 4, "simulated");
}

Test(cast_options, minmax_finds_the_zero_point_for_a_supplied_scale)
{
    fpjit_tensor x = tensor_on("f32", 1, 2, (float[]){-6, 8}, NULL),
                 q = tensor_new("uint4:block=2,rule=minmax", 1, 2),
                 scales = tensor_on("f32", 1, 1, &(float){2}, NULL);
    fpjit_cast_options options = {.size = sizeof options};
    options.scales = &scales;
    OK(fpjit_quantize(context, &x, &q, &options, &error));
    cr_expect(*(uint8_t *)q.zeros.data == 3 && *(uint8_t *)q.codes.data == 0x70);
    fpjit_tensor_free(&q);
}

Test(cast_options, scales_are_chosen_under_a_supplied_tensor_scale)
{
    static const char *const specs[] = {"nvfp4", "nvfp4:tensor_scale=no"};
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        uint8_t codes = 0, scale = 0;
        float kept = 0;
        double values[2] = {0};
        fpjit_tensor x = tensor_on("f32", 1, 2, (float[]){36, 10}, NULL),
                     y = tensor_on("f64", 1, 2, values, NULL),
                     q = tensor_on(specs[i], 1, 2, &codes, &scale),
                     supplied = tensor_on("f32", 1, 1, &(float){3}, NULL);
        q.tensor_scale = (fpjit_plane){&kept, sizeof kept};
        fpjit_cast_options options = {.size = sizeof options};
        options.tensor_scale = &supplied;
        OK(fpjit_quantize(context, &x, &q, &options, &error));
        cr_expect(kept == 3 && scale == 0x40 && codes == 0x37, "%s", specs[i]);
        OK(fpjit_dequantize(context, &q, &y, NULL, &error));
        expect_numbers(values, (double[]){36, 9}, 2, specs[i]);
    }
}

/* These specs could not choose a tensor scale, so s * t may leave f32's normal range here. */
Test(cast_options, a_supplied_tensor_scale_may_have_any_size)
{
    enum { ROWS = 255, COLUMNS = 16 };
    static const char *const specs[] = {"e4m3:block=8", "e2m1:block=8,scale=bf16,reciprocal=yes",
                                        "int8:block=row,scale=e8m0,rule=absmax",
                                        "e5m10:block=4,scale=e4m3"};
    static const float sizes[] = {0.3F, 0x1.3p-100F, 0x1.8p-140F, 0x1.7p120F, -2, 0, INFINITY, NAN};
    dice d = {3};
    fpjit_tensor x = tensor_new("f32", ROWS, COLUMNS);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        ((uint32_t *)x.codes.data)[i] =
            i < 8 ? 0 : (uint32_t)(roll_bits(&d) & 0x807fffff) | (uint32_t)(i / COLUMNS) << 23;
    double *values = tensor_values(&x);
    for (size_t i = 0; i < COUNT_OF(specs) * COUNT_OF(sizes); i++) {
        const char *written = specs[i / COUNT_OF(sizes)];
        float size = sizes[i % COUNT_OF(sizes)];
        spec type = must_parse(written);
        type.has_tensor_scale = true;
        matrix expected = matrix_create(&type, (extent){ROWS, COLUMNS});
        expected.tensor_scale[0] = bits_of_float(size);
        matrix_choose_scales(&expected, values);
        matrix_encode(&expected, values, false, true, 0);

        placed q = place_empty(&type, expected.shape, NULL);
        fpjit_tensor plain = q.tensor, supplied = tensor_on("f32", 1, 1, &size, NULL);
        plain.spec = spec_named(written);
        fpjit_cast_options options = {.size = sizeof options};
        options.tensor_scale = &supplied;
        OK(fpjit_quantize(context, &x, &plain, &options, &error));
        matrix found = placed_read(&q);
        verdict result = matrix_compare(&found, &expected);
        cr_expect(result == NULL, "%s under %a: %s", written, size, result);
        matrix_free(&found);
        matrix_free(&expected);
        placed_free(&q);
    }
    free(values);
    fpjit_tensor_free(&x);
}

/* A cast of 2 x 32 values, and whatever a test might supply to it. */
static struct {
    fpjit_tensor x, q, grid, one, turned;
    float memory[8][64];
} f;

static void arrange(const char *to, const char *grid)
{
    memset(&f, 0, sizeof f);
    f.x = tensor_on("f32", 2, 32, f.memory[0], NULL);
    f.q = tensor_on(to, 2, 32, f.memory[1], f.memory[2]);
    f.q.zeros.data = f.q.zeros.bytes ? f.memory[3] : NULL;
    f.q.tensor_scale.data = f.q.tensor_scale.bytes ? f.memory[4] : NULL;
    f.grid = tensor_on(grid, 2, 1, f.memory[5], NULL);
    f.one = tensor_on("f32", 1, 1, f.memory[6], NULL);
    f.turned = tensor_on("mxfp4", 32, 2, f.memory[7], f.memory[7] + 32);
    f.memory[1][0] = 7;
}

#define REFUSES(to, grid, change, status, words)                                     \
    do {                                                                             \
        fpjit_cast_options options = {.size = sizeof options};                       \
        arrange(to, grid);                                                           \
        change;                                                                      \
        FAILS(fpjit_quantize(context, &f.x, &f.q, &options, &error), status, words); \
        cr_expect_eq(f.memory[1][0], 7);                                             \
    } while (0)

#define AFFINE "int4:block=32,zeros=supplied"
#define SPARE_PLANE ((fpjit_plane){f.memory[4], sizeof(float)})

Test(cast_options, refuses_zero_points_that_do_not_fit)
{
    REFUSES("mxfp4", "int8", options.zeros = &f.grid, FPJIT_ERROR_ARGUMENT,
            "only integers have zero points");
    REFUSES("mxfp4", "int8", f.q.zeros = SPARE_PLANE, FPJIT_ERROR_ARGUMENT,
            "q: it has zero points, but only integers can");
    REFUSES("int4", "int8", options.zeros = &f.grid, FPJIT_ERROR_ARGUMENT, "takes no zero points");
    REFUSES("int4:block=32", "int8", options.zeros = &f.grid, FPJIT_ERROR_ARGUMENT,
            "q has no plane for the supplied zero points");
    REFUSES(AFFINE, "uint8", options.zeros = &f.grid, FPJIT_ERROR_ARGUMENT,
            "the zero points are uint8, but the spec's are int8");
    REFUSES(AFFINE, "int8", (options.zeros = &f.grid, f.grid.rows = 1), FPJIT_ERROR_SHAPE,
            "the grid of zero points is 1x1, but must be 2x1");
    REFUSES(AFFINE, "int8", (options.zeros = &f.grid, f.grid.codes.bytes = 1), FPJIT_ERROR_BUFFER,
            "input 'zeros'");
    REFUSES(AFFINE, "int8", (options.zeros = &f.grid, f.grid.spec = NULL), FPJIT_ERROR_ARGUMENT,
            "zeros: its spec is NULL");
    REFUSES(AFFINE, "int8", f.q.zeros.data = NULL, FPJIT_ERROR_BUFFER,
            "the zero points: their data is NULL");
    REFUSES(AFFINE, "int8", f.q.zeros.bytes = 1, FPJIT_ERROR_BUFFER, "too small");
    REFUSES(AFFINE, "int8", f.q.zeros.data = f.q.scales.data, FPJIT_ERROR_BUFFER,
            "its scales and its zero points overlap");
    REFUSES("int4:block=32,rule=minmax", "f32", options.scales = &f.one, FPJIT_ERROR_SHAPE,
            "the grid of scales is 1x1, but must be 2x1");
}

Test(cast_options, refuses_a_tensor_scale_that_does_not_fit)
{
    REFUSES("e4m3", "f32", options.tensor_scale = &f.one, FPJIT_ERROR_ARGUMENT,
            "takes no tensor scale");
    REFUSES("e4m3:block=32", "f32", options.tensor_scale = &f.one, FPJIT_ERROR_ARGUMENT,
            "q has no plane for the supplied tensor scale");
    REFUSES("e4m3:block=32", "f32", f.q.tensor_scale = SPARE_PLANE, FPJIT_ERROR_ARGUMENT,
            "its spec lacks tensor_scale=yes and none is supplied");
    REFUSES("mxfp4", "f32", (options.tensor_scale = &f.one, f.q.tensor_scale = SPARE_PLANE),
            FPJIT_ERROR_ARGUMENT, "rule=floor cannot choose under a tensor scale");
    REFUSES(
        "int4:block=32,rule=minmax", "f32",
        (options.scales = &f.grid, options.tensor_scale = &f.one, f.q.tensor_scale = SPARE_PLANE),
        FPJIT_ERROR_ARGUMENT, "rule=minmax cannot choose under a tensor scale");
    REFUSES("nvfp4", "f16", options.tensor_scale = &f.grid, FPJIT_ERROR_ARGUMENT,
            "the tensor scale is f16, but must be f32");
    REFUSES("nvfp4", "f32", options.tensor_scale = &f.grid, FPJIT_ERROR_SHAPE,
            "the tensor scale is 2x1, but must be 1x1");
    REFUSES("nvfp4", "f32", f.q.tensor_scale.data = NULL, FPJIT_ERROR_BUFFER, "the tensor scale: ");
    REFUSES("nvfp4", "f32", f.q.tensor_scale.bytes = 3, FPJIT_ERROR_BUFFER, "too small");
}

Test(cast_options, refuses_further_results_that_do_not_fit)
{
    REFUSES("mxfp4", "f32", options.amax = &f.grid, FPJIT_ERROR_SHAPE,
            "output 'amax': it is 2x1, but the result is 1x1");
    REFUSES("mxfp4", "f32", (options.amax = &f.one, f.one.codes.data = f.x.codes.data),
            FPJIT_ERROR_BUFFER, "overlaps input 'x'");
    REFUSES("mxfp4", "f32", (options.transpose = &f.turned, f.turned.rows = 31), FPJIT_ERROR_SHAPE,
            "output 'transpose': it is 31x2, but the result is 32x2");
    REFUSES("mxfp4", "e8m0", (options.transpose = &f.turned, options.scales = &f.grid),
            FPJIT_ERROR_ARGUMENT, "only if it has the same spec, with its blocks turned");
}

static void expect_cast_of(const fpjit_tensor *q, const fpjit_tensor *x, bool transposed)
{
    fpjit_tensor source = *x;
    source.transposed = transposed;
    double *values = tensor_values(&source);
    matrix found = tensor_matrix(q);
    matrix expected = matrix_quantize(values, found.shape, &found.type, 0);
    assert_passes(matrix_compare(&found, &expected), fpjit_spec_text(q->spec));
    matrix_free(&found);
    matrix_free(&expected);
    free(values);
}

Test(cast_options, one_kernel_also_gives_the_maximum_and_the_transpose)
{
    enum { ROWS = 70, COLUMNS = 100 };
    static const char *const pairs[][2] = {{"e4m3", "e4m3"},
                                           {"mxfp4", "mxfp4"},
                                           {"mxfp6", "mxfp6:block=32x1"},
                                           {"nvfp4", "nvfp4"},
                                           {"uint4:block=row,rule=minmax", "bf16"}};
    fpjit_tensor x = tensor_normal(&(dice){1}, ROWS, COLUMNS);
    ((float *)x.codes.data)[ROWS * COLUMNS - 1] = -9.25F;
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        float largest = 100;
        fpjit_tensor q = tensor_new(pairs[i][0], ROWS, COLUMNS),
                     turned = tensor_new(pairs[i][1], COLUMNS, ROWS),
                     amax = tensor_on("f32", 1, 1, &largest, NULL);
        fpjit_cast_options options = {.size = sizeof options};
        options.amax = &amax;
        options.transpose = &turned;
        OK(fpjit_quantize(context, &x, &q, &options, &error));
        cr_expect_eq(context_facts(context).compiles, i + 1);
        cr_expect_eq(largest, 9.25F);
        expect_cast_of(&q, &x, false);
        expect_cast_of(&turned, &x, true);
        fpjit_tensor_free(&q);
        fpjit_tensor_free(&turned);
    }
    fpjit_tensor_free(&x);
}

Test(cast_options, the_maximum_is_that_of_the_input_as_it_came)
{
    double input[] = {1, -0x1.0000000001p3, 2, 3}, largest = 0;
    fpjit_tensor x = tensor_on("f64", 1, 4, input, NULL),
                 amax = tensor_on("f64", 1, 1, &largest, NULL);
    fpjit_cast_options options = {.size = sizeof options};
    options.amax = &amax;
    OK(fpjit_simulate(context, &x, spec_named("e2m1:rotate=4"), &x, &options, &error));
    cr_expect(largest == 0x1.0000000001p3 && input[1] != -largest);
    input[2] = NAN;
    OK(fpjit_simulate(context, &x, spec_named("e2m1:rotate=4"), &x, &options, &error));
    cr_expect(isnan(largest));
}

Test(cast_options, a_transpose_of_the_same_spec_has_the_same_draws_and_supplied_scale)
{
    const char *written = "e4m3:round=stochastic,block=tensor";
    fpjit_tensor x = tensor_normal(&(dice){2}, 33, 50), q = tensor_new(written, 33, 50),
                 turned = tensor_new(written, 50, 33),
                 scale = tensor_on("f32", 1, 1, &(float){0.3F}, NULL);
    fpjit_cast_options options = {sizeof options, &(uint64_t){5}, &scale, .transpose = &turned};
    OK(fpjit_quantize(context, &x, &q, &options, &error));
    cr_expect_eq(*(float *)turned.scales.data, 0.3F);
    turned.transposed = true;
    assert_passes(tensor_compare(&turned, &q), written);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
    fpjit_tensor_free(&turned);
}

Test(cast_options, an_empty_tensor_has_a_maximum_of_zero)
{
    static const char *const specs[] = {"nvfp4:peak=(6,4)", "uint4:block=row,rule=minmax",
                                        "nf4:rotate=8x1"};
    static const extent shapes[] = {{0, 0}, {0, 16}, {16, 0}};
    for (size_t i = 0; i < COUNT_OF(specs) * COUNT_OF(shapes); i++) {
        const char *written = specs[i / COUNT_OF(shapes)];
        extent shape = shapes[i % COUNT_OF(shapes)];
        float largest = 100;
        fpjit_tensor x = tensor_new("f32", shape.rows, shape.columns),
                     q = tensor_new(written, shape.rows, shape.columns),
                     turned = tensor_new(written, shape.columns, shape.rows),
                     amax = tensor_on("f32", 1, 1, &largest, NULL);
        fpjit_cast_options options = {.size = sizeof options};
        options.amax = &amax;
        options.transpose = &turned;
        OK(fpjit_quantize(context, &x, &q, &options, &error));
        cr_expect_eq(largest, 0);
        OK(fpjit_dequantize(context, &q, &x, NULL, &error));
        fpjit_tensor_free(&x);
        fpjit_tensor_free(&q);
        fpjit_tensor_free(&turned);
    }
}

Test(cast_options, an_empty_tensor_takes_supplied_parts)
{
    fpjit_tensor x = tensor_on("f32", 0, 8, NULL, NULL),
                 q = tensor_on("int8:block=row", 0, 8, NULL, NULL),
                 zeros = tensor_on("int8", 0, 1, NULL, NULL),
                 one = tensor_on("f32", 1, 1, &(float){2}, NULL);
    fpjit_cast_options options = {.size = sizeof options};
    options.zeros = &zeros;
    options.tensor_scale = &one;
    FAILS(fpjit_quantize(context, &x, &q, &options, &error), FPJIT_ERROR_ARGUMENT,
          "no plane for the supplied tensor scale");
    float kept = 0;
    q.tensor_scale = (fpjit_plane){&kept, sizeof kept};
    OK(fpjit_quantize(context, &x, &q, &options, &error));
    cr_expect_eq(kept, 2);
}
