/* Results known from PopXL's and MS-AMP's tests, and from faults reported in other libraries. */
#include "harness.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

typedef struct cast_case {
    const char *to, *from;
    double input;
    uint64_t code;
} cast_case;

static uint64_t cast_one(fpjit_context *context, const char *to, const char *from, double input,
                         const float *scale)
{
    uint64_t source = 0, code = 0, stored_scale = 0;
    fpjit_tensor x = tensor_on("f64", 1, 1, &input, NULL),
                 rounded = tensor_on(from, 1, 1, &source, NULL);
    fpjit_tensor q = tensor_on(to, 1, 1, &code, &stored_scale),
                 scales = tensor_on("f32", 1, 1, scale, NULL);
    fpjit_cast_options options = {.size = sizeof options, .scales = scale ? &scales : NULL};
    fpjit_error error;
    OK(fpjit_quantize(context, &x, &rounded, NULL, &error));
    OK(fpjit_quantize(context, &rounded, &q, &options, &error));
    cr_expect(!scale || stored_scale == bits_of_float(*scale));
    return code;
}

static void expect_code(fpjit_context *context, const char *target, cast_case c, const float *scale)
{
    uint64_t code = cast_one(context, c.to, c.from, c.input, scale);
    cr_expect_eq(code, c.code, "%a from %s to %s on %s gave 0x%" PRIx64, c.input, c.from, c.to,
                 target, code);
}

static void check_casts(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    static const cast_case cases[] = {
        /* A detour through a format in between would round twice. */
        {"e4m3", "f64", -431.99999999999994, 0xfd},
        {"bf16", "f64", 0x1.0100000001p0, 0x3f81},
        {"e4m3", "f32", 0x1.100002p0, 0x39},
        /* Carries and ties. */
        {"e4m3", "f32", 126.24, 0x70},
        {"e2m1", "f32", -1.25, 0x0a},
        {"e2m1", "f32", 0.25, 0x00},
        {"e2m1:round=half-up", "f32", -5, 0x0e},
        {"e2m1:round=half-up", "f32", 5, 0x07},
        /* Overflow is judged after rounding. */
        {"e4m3:overflow=ieee", "f32", 464, 0x7e},
        {"e4m3:overflow=ieee", "f32", 465, 0x7f},
        {"e4m3", "f32", 465, 0x7e},
        {"e5m2", "f16", INFINITY, 0x7c},
        {"e5m2", "f32", 61439, 0x7b},
        {"e5m2", "f32", 61440, 0x7c},
        {"e5m2:round=down", "f32", 1e9, 0x7b},
        {"e5m2:round=down", "f32", -1e9, 0xfc},
        {"e5m2:overflow=saturate", "f32", -INFINITY, 0xfb},
        {"e4m3", "f32", -INFINITY, 0x7f},
        /* The ends of the range. */
        {"e4m3fnuz", "f32", -0.00001, 0x00},
        {"bf16:round=zero", "f64", 6.6461399789245764e35, 0x7aff},
        {"bf16", "f32", 0x1p-127, 0x40},
        {"e8m0", "f32", 0x1p-130, 0x00},
        {"e8m0:round=up", "f32", 1.125, 0x80},
        {"e8m23", "f32", 3, 0x40400000},
        {"int8", "f32", 4294967296, 0x7f},
        {"int32", "f64", -3e9, 0x80000000},
        {"e4m3:subnormals=no", "f32", -0x1.cp-7, 0x80},
        {"e4m3:subnormals=no", "f32", 0x1.fp-7, 0x08},
        /* NaN, and negatives with no sign. */
        {"e5m2", "f32", -NAN, 0x7e},
        {"e2m1", "f32", -NAN, 0x07},
        {"int8", "f32", NAN, 0},
        {"ue4m4", "f32", -1, 0},
        {"ue4m4:overflow=ieee", "f32", -1, 0xff},
        {"ue4m4:overflow=ieee", "f32", -1e-9, 0},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_code(context, target, cases[i], NULL);
}

Test(cases, casts)
{
    on_each_target(check_casts, 0);
}

static void check_graphcore(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    static const struct {
        const char *to;
        double input;
        float scale;
        uint64_t code;
    } cases[] = {{"float8_143:overflow=clamp", 0.75, 1, 0x3c},
                 {"float8_143:overflow=clamp", 0.75, 4, 0x2c},
                 {"float8_143:overflow=clamp", 0.75, 0.5F, 0x44},
                 {"float8_152:overflow=clamp", 0.25, 1, 0x38},
                 {"float8_152:overflow=clamp", 0.25, 8, 0x2c},
                 {"float8_143:overflow=clamp", 250, 1, 0x7f},
                 {"float8_143:overflow=ieee", 250, 1, 0x80},
                 {"float8_152:overflow=clamp", 70000, 1, 0x7f},
                 {"float8_152:overflow=ieee", 70000, 1, 0x80}};
    static const char *const sources[] = {"f16", "f32", "f64"};
    for (size_t i = 0; i < 3 * COUNT_OF(cases); i++) {
        cast_case c = {cases[i / 3].to, sources[i % 3], cases[i / 3].input, cases[i / 3].code};
        /* In f16, 70000 is already infinite. */
        if (i % 3 == 0 && c.input > 65504)
            c.code = 0x80;
        if (cases[i / 3].scale == 1)
            expect_code(context, target, c, NULL);
        char scaled[80];
        snprintf(scaled, sizeof scaled, "%s,block=tensor", c.to);
        c.to = scaled;
        expect_code(context, target, c, &cases[i / 3].scale);
    }
    /* A supplied scale is used as it is, and a quotient past f32's range is a finite overflow. */
    expect_code(context, target, (cast_case){"e4m3:block=tensor", "f32", 1e30, 0x7e},
                &(float){1e-30F});
    expect_code(context, target, (cast_case){"e4m3:block=tensor", "f32", 1, 0x7f}, &(float){NAN});
    expect_code(context, target, (cast_case){"int8:block=tensor", "f32", 45.5, 6}, &(float){7});
}

Test(cases, supplied_scales)
{
    on_each_target(check_graphcore, 0);
}

typedef struct block_case {
    const char *to, *from;
    int rows, columns;
    double input[12], scales[3], values[12];
} block_case;

static void check_block_case(fpjit_context *context, const block_case *c, bool through_transpose)
{
    uint64_t source[12], codes[12], scale_codes[3];
    double scales[3] = {0}, values[12] = {0};
    fpjit_tensor x = tensor_on("f64", c->rows, c->columns, c->input, NULL);
    fpjit_tensor rounded = through_transpose
                               ? tensor_on(c->from, c->columns, c->rows, source, NULL)
                               : tensor_on(c->from, c->rows, c->columns, source, NULL);
    rounded.transposed = through_transpose;
    fpjit_tensor q = tensor_on(c->to, c->rows, c->columns, codes, scale_codes);
    fpjit_tensor y = tensor_on("f64", c->rows, c->columns, values, NULL);
    fpjit_error error;
    OK(fpjit_quantize(context, &x, &rounded, NULL, &error));
    OK(fpjit_quantize(context, &rounded, &q, NULL, &error));
    OK(fpjit_dequantize(context, &q, &y, NULL, &error));
    expect_numbers(values, c->values, (size_t)c->rows * (size_t)c->columns, c->to);

    int64_t count = (int64_t)q.scales.bytes * 8 / q.spec->value.scale.bits;
    fpjit_tensor grid = tensor_on(q.spec->entries[PART_SCALES], 1, count, scale_codes, NULL);
    fpjit_tensor decoded = tensor_on("f64", 1, count, scales, NULL);
    OK(fpjit_dequantize(context, &grid, &decoded, NULL, &error));
    expect_numbers(scales, c->scales, (size_t)count, c->to);

    memset(values, 0, sizeof values);
    OK(fpjit_simulate(context, &rounded, q.spec, &y, NULL, &error));
    expect_numbers(values, c->values, (size_t)c->rows * (size_t)c->columns, c->to);
}

static void check_blocks(fpjit_context *context, const char *target, int unused)
{
    (void)target, (void)unused;
    static const block_case cases[] = {
        /* MS-AMP's FP4, with a scale for the tensor, each channel and each token. */
        {"e2m1:block=tensor,rule=fit,round=half-up",
         "bf16",
         3,
         3,
         {0.001, 0.048, 0.0997, 0.1503, 0.2002, 0.2497, 0.2974, 0.30699, 0.4001},
         {0.125},
         {0, 0.0625, 0.125, 0.125, 0.1875, 0.25, 0.25, 0.25, 0.375}},
        {"e2m1:block=col,rule=fit,round=half-up",
         "bf16",
         4,
         3,
         {-0.01, 0.48, -9.67, 1.623, -2.222, 24.67, -2.874, 3.699, -34.57, 0.85, -1.343, 18.88},
         {0.5, 1, 8},
         {-0.0, 0.5, -8, 1.5, -2, 24, -3, 4, -32, 0.75, -1.5, 16}},
        {"e2m1:block=row,rule=fit,round=half-up",
         "bf16",
         3,
         4,
         {-0.01, 1.623, -2.874, 0.85, 0.48, -2.222, 3.699, -1.343, -9.67, 24.67, -34.57, 18.88},
         {0.5, 1, 8},
         {-0.0, 1.5, -3, 0.75, 0.5, -2, 4, -1.5, -8, 24, -32, 16}},
        /* NaN and infinity spoil their own block, and no other. */
        {"mxfp8", "bf16", 1, 2, {1, NAN}, {NAN}, {NAN, NAN}},
        {"e2m1:block=2,scale=e8m0",
         "f32",
         1,
         4,
         {INFINITY, 1, 3, 0.5},
         {NAN, 0.5},
         {NAN, NAN, 3, 0.5}},
        /* Tiny and empty blocks keep a usable scale. */
        {"e4m3:block=tensor", "f32", 1, 2, {0x1p-126, 0}, {0x1p-127}, {0x1p-126, 0}},
        {"e2m1:block=16,scale=e4m3", "f32", 1, 2, {0, 0}, {0x1p-9}, {0, 0}},
        {"mxfp4", "f32", 1, 2, {0x1p-127, 0x1p-128}, {0x1p-127}, {0x1p-127, 0x1p-128}},
        {"e2m1:block=16,scale=e4m3", "f32", 1, 2, {0x3p-7, 0x1p-9}, {0x1p-8}, {0x3p-7, 0x1p-9}},
        /* floor takes the maximum's own exponent and may clip; fit never does. */
        {"mxfp4", "f32", 1, 2, {5.5, 1}, {1}, {6, 1}},
        {"mxfp4", "f32", 1, 2, {0x1.fffffep2, 0.5}, {1}, {6, 0.5}},
        {"mxfp4:rule=fit", "f32", 1, 2, {7, 1}, {2}, {8, 1}},
        {"mxfp4:rule=fit", "f32", 1, 2, {6, 1}, {1}, {6, 1}},
    };
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++)
        check_block_case(context, &cases[i / 2], i % 2);
}

Test(cases, blocks)
{
    on_each_target(check_blocks, 0);
}

Test(cases, storage)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    fpjit_error error;
    float values[] = {0.5F, 1, 1.5F, 2, 3, 4, 6, -6}, square[4] = {0};
    uint8_t codes[4];
    fpjit_tensor x = tensor_on("f32", 1, 8, values, NULL), q = tensor_on("e2m1", 1, 8, codes, NULL);
    OK(fpjit_quantize(context, &x, &q, NULL, &error));
    cr_expect_arr_eq(codes, "\x21\x43\x65\xf7", 4);

    x = tensor_on("f32", 2, 3, values, NULL);
    q = tensor_on("e2m1", 2, 3, codes, NULL);
    OK(fpjit_quantize(context, &x, &q, NULL, &error));
    cr_expect_arr_eq(codes, "\x21\x03\x54\x06", 4);

    x = tensor_on("f32", 2, 2, (float[]){1, 2, 3, 4}, NULL);
    x.transposed = true;
    fpjit_tensor y = tensor_on("f32", 2, 2, square, NULL);
    OK(fpjit_dequantize(context, &x, &y, NULL, &error));
    cr_expect(square[0] == 1 && square[1] == 3 && square[2] == 2 && square[3] == 4);

    cr_expect_eq(tensor_on("e4m3:block=128x128", 576, 7168, NULL, NULL).scales.bytes,
                 sizeof(float[5][56]));
    cr_expect_eq(tensor_on("e4m3:block=4,scale=e5m3", 2, 9, NULL, NULL).scales.bytes,
                 sizeof(uint16_t[2][3]));
    fpjit_context_free(context);
}

Test(cases, a_midpoint_rounds_each_way_half_the_time)
{
    enum { COUNT = 100000 };
    fpjit_context *context = must_create_context(tested_device(), 0);
    fpjit_tensor x = tensor_on("f32", 1, COUNT, &(float){0x1.2p-14F}, NULL);
    x.codes = (fpjit_plane){x.codes.data, sizeof(float), 0, FPJIT_LAYOUT_STRIDED};
    fpjit_tensor q = tensor_new("e5m2:round=stochastic", 1, COUNT);
    fpjit_error error;
    OK(fpjit_quantize(context, &x, &q,
                      &(fpjit_cast_options){sizeof(fpjit_cast_options), &(uint64_t){1}}, &error));
    int counts[256] = {0};
    for (int i = 0; i < COUNT; i++)
        counts[((uint8_t *)q.codes.data)[i]]++;
    cr_expect(counts[4] + counts[5] == COUNT &&
              fabs(counts[4] - (double)COUNT / 2) < 2 * sqrt(COUNT));
    fpjit_tensor_free(&q);
    fpjit_context_free(context);
}
