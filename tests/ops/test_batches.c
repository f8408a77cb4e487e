/* What fpjit_matmul adds to a product: batches, and the quantizing of its first operand. */
#include "products.h"

#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 3, M = 6, K = 64, N = 34 };

static fpjit_error error;

typedef struct batch_case {
    const char *specs[3];
    bool transposed[3];
    bool shares_a, shares_b, has_bias, has_gaps;
    float beta;
    const char *quantize_a, *accumulator;
} batch_case;

/* One matrix of a stack, which is dense or has a row stride. */
static fpjit_tensor member_of(fpjit_tensor t, int index, int count)
{
    const spec *type = &t.spec->value;
    for (part which = PART_CODES; (int)which < PARTS; which++) {
        fpjit_plane *plane = tensor_plane(&t, which);
        if (plane->data && spec_part_block(type, which).rows != FPJIT_WHOLE)
            plane->offset += (size_t)index * (plane->bytes / (size_t)count);
    }
    t.rows /= count;
    return t;
}

static placed place_stack(dice d, const batch_case *c, int role, extent shape, int count)
{
    shape = extent_flipped(shape, c->transposed[role]);
    int64_t stride = c->has_gaps ? 2 : 1, rows = shape.rows * count;
    placed p = place_normal(&d, c->specs[role], (extent){rows * stride, shape.columns});
    p.tensor.rows = rows;
    p.tensor.transposed = c->transposed[role];
    for (part which = PART_CODES; c->has_gaps && (int)which < PARTS; which++) {
        fpjit_plane *plane = tensor_plane(&p.tensor, which);
        plane->layout = plane->data ? FPJIT_LAYOUT_ROWS : FPJIT_LAYOUT_DENSE;
        plane->row_stride = (int64_t)plane->bytes / rows;
    }
    return p;
}

static void expect_as_one_by_one(fpjit_context *context, const batch_case *c, int count,
                                 extent shape, const char *subject)
{
    int counts[2] = {c->shares_a ? 1 : count, c->shares_b ? 1 : count};
    placed a = place_stack((dice){1}, c, 0, (extent){shape.rows, K}, counts[0]),
           b = place_stack((dice){2}, c, 1, (extent){K, shape.columns}, counts[1]),
           together = place_stack((dice){3}, c, 2, shape, count),
           apart = place_stack((dice){3}, c, 2, shape, count),
           bias = place_normal(&(dice){4}, "bf16", (extent){1, shape.columns});
    fpjit_matmul_options o =
        MATMUL_OPTIONS(.alpha = &(float){0.75F}, .beta = c->beta,
                       .bias = c->has_bias ? &bias.tensor : NULL, .accumulator = c->accumulator,
                       .quantize_a = c->quantize_a ? spec_named(c->quantize_a) : NULL);
    for (int i = 0; i < count; i++) {
        fpjit_tensor x = member_of(a.tensor, i % counts[0], counts[0]),
                     y = member_of(b.tensor, i % counts[1], counts[1]),
                     z = member_of(apart.tensor, i, count);
        OK(fpjit_matmul(context, &x, &y, &z, &o, &error));
    }
    o.batch = count;
    o.shares_a = c->shares_a;
    o.shares_b = c->shares_b;
    OK(fpjit_matmul(context, &a.tensor, &b.tensor, &together.tensor, &o, &error));
    for (int which = 0; which < PARTS; which++)
        cr_expect(!apart.planes[which].bytes ||
                      memcmp(together.planes[which].data, apart.planes[which].data,
                             apart.planes[which].bytes) == 0,
                  "%s: its %s differ", subject, part_names[which]);
    placed *all[] = {&a, &b, &together, &apart, &bias};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        placed_free(all[i]);
}

Test(batches, equal_their_products_one_by_one)
{
    static const batch_case cases[] = {
        {{"f32", "f32", "f32"}},
        {{"bf16", "e3m2", "f16"}, {true, true, true}, .beta = 2},
        {{"f32", "mxfp4", "f32"}, {false, true}, .shares_b = true, .has_bias = true},
        {{"int8:block=row,rule=minmax", "int4:block=32", "f32"},
         {false, true},
         .has_bias = true,
         .has_gaps = true,
         .beta = 1},
        {{"e4m3:block=tensor", "nvfp4", "mxfp6"}, {false, true}, .beta = -1},
        {{"e4m3:block=2x32", "e4m3:block=32x32", "int8:block=3x8"}},
        {{"f32", "bf16", "f32"}, .shares_a = true, .quantize_a = "nvfp4"},
        {{"f32", "mxfp8", "f32"}, {true, true}, .quantize_a = "mxfp8"},
        {{"e4m3", "e4m3", "f32"},
         .shares_a = true,
         .shares_b = true,
         .beta = 1,
         .accumulator = "v100-f16"}};
    fpjit_context *context = must_create_context(tested_device(), 2);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char subject[20];
        snprintf(subject, sizeof subject, "case %zu", i);
        expect_as_one_by_one(context, &cases[i], COUNT, (extent){M, N}, subject);
    }
    fpjit_context_free(context);
}

Test(batches, threads_share_many_small_products_or_each_large_one)
{
    if (strcmp(tested_device(), "cpu") != 0)
        cr_skip_test("a GPU has no pool of threads");
    const batch_case c = {{"f32", "mxfp4", "mxfp8"}, {false, true}, .has_bias = true, .beta = 1};
    for (int threads = 2; threads < 8; threads += 3) {
        fpjit_context *context = must_create_context(NULL, threads);
        expect_as_one_by_one(context, &c, 301, (extent){M, N}, "small products");
        expect_as_one_by_one(context, &c, 2, (extent){300, 400}, "large products");
        fpjit_context_free(context);
    }
}

Test(batches, draw_as_one_cast_of_the_folded_result)
{
    static const char *const results[] = {"e4m3:round=stochastic", "mxfp4:round=stochastic"};
    fpjit_context *context = must_create_context(tested_device(), 2);
    dice d = {5};
    uint64_t seed = 11;
    const extent folded = {(int64_t)COUNT * M, N};
    placed a = place_normal(&d, "f32", (extent){folded.rows, K}),
           b = place_normal(&d, "f32", (extent){K, N});
    placed sums = product_of(context, a.tensor, b.tensor, "f32",
                             MATMUL_OPTIONS(.batch = COUNT, .shares_b = true));
    double *values = tensor_values(&sums.tensor);
    for (size_t i = 0; i < COUNT_OF(results); i++) {
        placed c = product_of(context, a.tensor, b.tensor, results[i],
                              MATMUL_OPTIONS(.seed = &seed, .batch = COUNT, .shares_b = true));
        matrix found = placed_read(&c),
               expected = matrix_quantize(values, folded, &spec_named(results[i])->value, seed);
        assert_passes(matrix_compare(&found, &expected), results[i]);
        matrix_free(&found);
        matrix_free(&expected);
        placed_free(&c);
    }
    fpjit_matmul_options o = MATMUL_OPTIONS(.seed = &seed, .accumulator = "f16:round=stochastic");
    placed whole = product_of(context, a.tensor, b.tensor, "f32", o);
    o.batch = COUNT;
    o.shares_b = true;
    placed batched = product_of(context, a.tensor, b.tensor, "f32", o);
    assert_passes(tensor_compare(&batched.tensor, &whole.tensor), o.accumulator);
    free(values);
    placed *all[] = {&a, &b, &sums, &whole, &batched};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        placed_free(all[i]);
    fpjit_context_free(context);
}

Test(batches, may_be_empty)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    float sums[2] = {1, 2};
    fpjit_tensor a = tensor_on("f32", 2, 0, NULL, NULL), b = tensor_on("f32", 0, 1, NULL, NULL),
                 c = tensor_on("f32", 2, 1, sums, NULL);
    OK(fpjit_matmul(context, &a, &b, &c, &MATMUL_OPTIONS(.beta = 3, .batch = 2), &error));
    cr_expect(sums[0] == 3 && sums[1] == 6);
    a = tensor_on("f32", 0, 1, NULL, NULL);
    OK(fpjit_matmul(context, &a, &c, &b, &MATMUL_OPTIONS(.batch = 2), &error));
    fpjit_context_free(context);
}

static void expect_untouched(const placed *c)
{
    placed fresh = place_empty(&c->tensor.spec->value, tensor_shape(&c->tensor), NULL);
    cr_expect_null(tensor_compare(&c->tensor, &fresh.tensor));
    placed_free(&fresh);
}

Test(batches, a_refusal_writes_nothing)
{
    static const struct {
        const char *a, *c, *quantize_a;
        int64_t batch;
        fpjit_status status;
        const char *words;
    } cases[] = {
        {"f32", "f32", NULL, -1, FPJIT_ERROR_ARGUMENT, "batch is negative"},
        {"f32", "f32", NULL, 4, FPJIT_ERROR_SHAPE, "a: its 6 stored rows do not make 4"},
        {"e4m3:block=2x4", "f32", NULL, 2, FPJIT_ERROR_SHAPE, "a: its blocks (block=2x4) cross"},
        {"e4m3:block=col", "f32", NULL, 2, FPJIT_ERROR_SHAPE, "a: its blocks"},
        {"f32", "e4m3:block=tensor", NULL, 2, FPJIT_ERROR_SHAPE, "c: its blocks"},
        {"f32", "nvfp4", NULL, 2, FPJIT_ERROR_SHAPE, "c: its tensor scale would cross"},
        {"f32", "f32", "e4m3:block=tensor", 2, FPJIT_ERROR_SHAPE, "quantize_a: its blocks"},
        {"f32", "f32", "nvfp4", 2, FPJIT_ERROR_SHAPE, "quantize_a: its tensor scale"},
        {"f32", "f32", "e4m3:round=stochastic", 2, FPJIT_ERROR_UNSUPPORTED, "quantize a first"},
        {"f32", "e4m3:round=stochastic", NULL, 2, FPJIT_ERROR_ARGUMENT, "seed"},
        {"f32", "f32", NULL, 3, FPJIT_ERROR_SHAPE, "2x6"}};
    fpjit_context *context = must_create_context(tested_device(), 2);
    dice d = {6};
    placed b = place_normal(&d, "f32", (extent){12, 4});
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        placed a = place_normal(&d, cases[i].a, (extent){6, 6}),
               c = place_empty(&spec_named(cases[i].c)->value, (extent){6, 4}, NULL);
        const fpjit_spec *quantize_a = cases[i].quantize_a ? spec_named(cases[i].quantize_a) : NULL;
        FAILS(fpjit_matmul(context, &a.tensor, &b.tensor, &c.tensor,
                           &MATMUL_OPTIONS(.quantize_a = quantize_a, .batch = cases[i].batch),
                           &error),
              cases[i].status, cases[i].words);
        expect_untouched(&c);
        placed_free(&a);
        placed_free(&c);
    }
    placed_free(&b);
    fpjit_context_free(context);
}

/* Only a later matrix shows each of these faults. */
Test(batches, the_whole_of_each_buffer_is_checked_first)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    float memory[6] = {1, 2, 3, 4, 5, 6}, before[6];
    memcpy(before, memory, sizeof memory);
    fpjit_matmul_options o = MATMUL_OPTIONS(.batch = 2);
    fpjit_tensor a = tensor_on("f32", 2, 1, memory, NULL),
                 c = tensor_on("f32", 2, 1, memory + 2, NULL),
                 other = tensor_on("f32", 2, 1, memory + 3, NULL),
                 bias = tensor_on("f32", 1, 1, memory + 3, NULL), cut = a;
    FAILS(fpjit_matmul(context, &other, &a, &c, &o, &error), FPJIT_ERROR_BUFFER,
          "output 'c': it overlaps input 'a'");
    FAILS(fpjit_matmul(context, &a, &other, &c, &o, &error), FPJIT_ERROR_BUFFER,
          "output 'c': it overlaps input 'b'");
    cut.codes.bytes--;
    FAILS(fpjit_matmul(context, &a, &cut, &c, &o, &error), FPJIT_ERROR_BUFFER, "input 'b': ");
    FAILS(fpjit_matmul(context, &a, NULL, &c, &o, &error), FPJIT_ERROR_ARGUMENT, "b");
    FAILS(fpjit_matmul(NULL, &a, &a, &c, &o, &error), FPJIT_ERROR_ARGUMENT, "context");
    o.bias = &bias;
    FAILS(fpjit_matmul(context, &a, &a, &c, &o, &error), FPJIT_ERROR_BUFFER,
          "output 'c': it overlaps input 'bias'");
    cr_expect_arr_eq(memory, before, sizeof memory);
    fpjit_context_free(context);
}

static void check_quantizing(fpjit_context *context, const char *target, int rows)
{
    static const char *const specs[][2] = {{"mxint8", "mxfp4"},
                                           {"uint8:block=64,rule=minmax", "int4:block=32"},
                                           {"int8:block=row", "int8:block=row"},
                                           {"nvfp4", "nvfp4"},
                                           {"mxfp4:round=stochastic", "mxfp4"},
                                           {"mxfp8:rotate=32", "mxfp4:rotate=32"}};
    dice d = {7};
    uint64_t seed = 5;
    placed x = place_normal(&d, "f32", (extent){rows, 352});
    double *values = tensor_values(&x.tensor);
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        const fpjit_spec *type = spec_named(specs[i][0]);
        matrix codes = matrix_quantize(values, (extent){rows, 352}, &type->value, seed);
        placed q = place_matrix(&codes, NULL), w = place_normal(&d, specs[i][1], (extent){N, 352});
        placed first = product_of(context, q.tensor, turned(w.tensor), "f32", MATMUL_OPTIONS()),
               fused = product_of(context, x.tensor, turned(w.tensor), "f32",
                                  MATMUL_OPTIONS(.seed = &seed, .quantize_a = type));
        verdict result = tensor_compare(&fused.tensor, &first.tensor);
        cr_expect_null(result, "%s on %s: %s", specs[i][0], target, result);
        placed *all[] = {&q, &w, &first, &fused};
        for (size_t j = 0; j < COUNT_OF(all); j++)
            placed_free(all[j]);
        matrix_free(&codes);
    }
    free(values);
    placed_free(&x);
}

Test(batches, quantize_a_equals_quantizing_first)
{
    on_each_target(check_quantizing, 2);
    on_each_target(check_quantizing, 37);
}
