/* Integer products: the ends of each dot instruction's range, and torchao's two products. */
#include "products.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct extremes {
    const char *written;
    double lowest, largest;
} extremes;

/* Rows of the lowest value, of the largest, and of both in turns. With zero points, each row's is
 * at the other end. */
static placed place_extremes(extremes e, int64_t depth)
{
    const spec *type = &spec_named(e.written)->value;
    reference_format r = reference_format_of(&type->element);
    uint64_t ends[2] = {reference_encode(&r, e.lowest, 0), reference_encode(&r, e.largest, 0)};
    matrix m = matrix_create(type, (extent){3, depth});
    for (int64_t i = 0; i < 3 * depth; i++)
        m.codes[i] = ends[i / depth < 2 ? i / depth : i / 2 % 2];
    int64_t blocks = type->scaled ? matrix_part_shape(&m, PART_SCALES).columns : 0;
    for (int64_t i = 0; i < 3 * blocks; i++) {
        m.scales[i] = bits_of_float(1);
        if (m.parts[PART_ZEROS])
            m.parts[PART_ZEROS][i] = ends[i / blocks == 0];
    }
    placed p = place_matrix(&m, NULL);
    matrix_free(&m);
    return p;
}

#define INT8 {"int8", -128, 127}
#define SHIFTED_INT8 {"int8:block=row,zeros=supplied", -128, 127}

static const extremes pairs[][2] = {
    {SHIFTED_INT8, SHIFTED_INT8},
    {INT8, INT8},
    {INT8, {"uint8", 0, 255}},
    {{"uint8", 0, 255}, INT8},
    {{"uint8:block=row,zeros=supplied", 0, 255}, {"uint8:block=row,zeros=supplied", 0, 255}},
    /* The widest for which two products fit 16 bits, and some that allow longer chains. */
    {INT8, {"int7", -64, 63}},
    {INT8, {"int4", -8, 7}},
    {{"int2", -2, 1}, {"uint2", 0, 3}},
    {{"int9", -256, 255}, {"int9", -256, 255}}};

static void expect_exact(fpjit_context *context, const char *target, const extremes *pair,
                         int64_t depth)
{
    placed a = place_extremes(pair[0], depth), b = place_extremes(pair[1], depth);
    double *exact = decoded_product(a.tensor, turned(b.tensor));
    for (int narrow = 0; narrow <= is_on_cpu(context); narrow++) {
        placed c = product_of(
            context, a.tensor, turned(b.tensor), "f64",
            MATMUL_OPTIONS(.schedule = skeleton_on(context, narrow ? "narrow" : "wide")));
        for (int i = 0; i < 9; i++)
            cr_expect(entry_of(&c, i) == exact[i], "%s by %s on %s, narrow %d: %.0f is not %.0f",
                      pair[0].written, pair[1].written, target, narrow, entry_of(&c, i), exact[i]);
        placed_free(&c);
    }
    free(exact);
    placed_free(&a);
    placed_free(&b);
}

/* Past 2^17 products of -128 and -128, a 32-bit sum would wrap. An emulated GPU is too slow for
 * that, and has no such sums. */
static void check_extremes(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        expect_exact(context, target, pairs[i], is_on_cpu(context) ? (1 << 17) + 1031 : 1100);
    static const extremes in_blocks[][2] = {
        {{"int8:block=32", -128, 127}, {"int8:block=32", -128, 127}},
        {{"int8:block=64", -128, 127}, {"int4:block=32", -8, 7}},
        {{"uint8:block=32,zeros=supplied", 0, 255}, {"int8:block=128,zeros=supplied", -128, 127}},
        {{"e2m1", -6, 6}, {"e2m1", -6, 6}},
        {{"e2m3", -7.5, 7.5}, {"e2m3", -7.5, 7.5}}};
    for (size_t i = 0; i < COUNT_OF(in_blocks); i++)
        expect_exact(context, target, in_blocks[i], 256);
}

Test(integers, the_ends_of_each_range_neither_saturate_nor_wrap)
{
    on_each_target(check_extremes, 0);
}

Test(integers, zero_points_at_the_far_end_on_both_sides)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    placed a = place_extremes(pairs[0][0], 40000);
    placed c = product_of(context, a.tensor, turned(a.tensor), "f32", MATMUL_OPTIONS());
    cr_expect_eq(entry_of(&c, 0), 2601000000.0F);
    placed_free(&a);
    placed_free(&c);
    fpjit_context_free(context);
}

/* ---- torchao's products ---- */

#define AFFINE "int8:block=row,rule=minmax"

typedef struct strided_shape {
    int64_t rows, depth, columns, stride;
} strided_shape;

/* Every so-manieth row of a larger matrix, with its scale and zero point. */
static placed place_strided(dice *d, const char *written, extent shape, int64_t stride)
{
    extent whole = {shape.rows * stride, shape.columns};
    double *values = must_allocate((size_t)(whole.rows * whole.columns), sizeof *values);
    for (int64_t i = 0; i < whole.rows * whole.columns; i++)
        values[i] = (float)(2 * roll_uniform(d) - 1);
    placed p = place_values(written, whole, values);
    free(values);
    p.tensor.rows = shape.rows;
    for (part which = PART_CODES; (int)which < PARTS; which++) {
        fpjit_plane *plane = tensor_plane(&p.tensor, which);
        plane->layout = plane->data ? FPJIT_LAYOUT_ROWS : FPJIT_LAYOUT_DENSE;
        plane->row_stride = (int64_t)plane->bytes / shape.rows;
    }
    return p;
}

static void expect_close(fpjit_context *context, dice *d, fpjit_tensor a, fpjit_tensor b,
                         float beta)
{
    extent shape = {a.rows, tensor_shape(&b).columns};
    placed c = place_strided(d, "f32", shape, 1);
    double *exact = decoded_product(a, b), *old = tensor_values(&c.tensor);
    fpjit_error error;
    OK(fpjit_matmul(context, &a, &b, &c.tensor, &MATMUL_OPTIONS(.beta = beta), &error));
    double *found = tensor_values(&c.tensor);
    for (int64_t i = 0; i < shape.rows * shape.columns; i++)
        cr_assert(fabs(found[i] - exact[i] - beta * old[i]) < 1e-4,
                  "entry %" PRId64 " of %" PRId64 "x%" PRId64 "x%" PRId64, i, shape.rows, a.columns,
                  shape.columns);
    free(found);
    free(old);
    free(exact);
    placed_free(&c);
}

static void check_int8_by_int8(fpjit_context *context, const char *target, int unused)
{
    (void)target, (void)unused;
    static const strided_shape shapes[] = {{1, 128, 16, 1}, {4, 128, 16, 1}, {11, 128, 16, 1},
                                           {4, 37, 24, 1},  {4, 37, 19, 1},  {4, 37, 5, 1},
                                           {4, 2, 1, 1},    {4, 128, 16, 5}, {4, 37, 19, 16},
                                           {4, 37, 5, 7},   {4, 2, 1, 32}};
    dice d = {1};
    for (const strided_shape *s = shapes; s < shapes + COUNT_OF(shapes); s++) {
        placed a = place_strided(&d, AFFINE, (extent){s->rows, s->depth}, s->stride),
               b = place_strided(&d, AFFINE, (extent){s->columns, s->depth}, s->stride);
        expect_close(context, &d, a.tensor, turned(b.tensor), 0);
        placed_free(&a);
        placed_free(&b);
    }
}

Test(integers, torchaos_int8_by_int8)
{
    on_each_target(check_int8_by_int8, 0);
}

static void check_f32_by_int8(fpjit_context *context, const char *target, int unused)
{
    (void)target, (void)unused;
    static const strided_shape shapes[] = {{3, 128, 16, 1}, {4, 37, 19, 1},  {4, 37, 3, 1},
                                           {4, 1, 3, 1},    {19, 37, 35, 1}, {4, 37, 19, 32},
                                           {4, 5, 3, 32},   {23, 37, 50, 32}};
    static const float betas[] = {0, 1, 3.1F};
    dice d = {2};
    for (const strided_shape *s = shapes; s < shapes + COUNT_OF(shapes); s++) {
        placed a = place_strided(&d, "f32", (extent){s->rows, s->depth}, s->stride),
               b = place_strided(&d, AFFINE, (extent){s->depth, s->columns}, s->stride);
        for (size_t i = 0; i < COUNT_OF(betas); i++)
            expect_close(context, &d, a.tensor, b.tensor, betas[i]);
        placed_free(&a);
        placed_free(&b);
    }
}

Test(integers, torchaos_f32_by_int8)
{
    on_each_target(check_f32_by_int8, 0);
}
