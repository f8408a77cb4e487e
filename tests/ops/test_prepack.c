/* Prepacked weights stand for the weights themselves, wherever a tensor is read. */
#include "fixture.h"

#include <stdio.h>
#include <stdlib.h>

TestSuite(prepack, .init = set_up, .fini = clean_up);

static fpjit_tensor view_of(const fpjit_prepacked *prepacked)
{
    fpjit_tensor seen;
    OK(fpjit_prepacked_tensor(prepacked, &seen, sizeof seen, &error));
    return seen;
}

/* K x N, stored N x K. */
static fpjit_tensor weights(const char *written, int64_t depth, int64_t columns)
{
    dice d = {1};
    fpjit_tensor x = tensor_normal(&d, columns, depth), q = tensor_new(written, columns, depth);
    OK(fpjit_quantize(context, &x, &q, NULL, &error));
    fpjit_tensor_free(&x);
    q.transposed = true;
    return q;
}

Test(prepack, keeps_every_code_and_part_from_any_layout)
{
    static const char *const specs[] = {
        "int3",         "mxfp6:block=32x1",   "nvfp4:block=16x1",    "uint7:block=48x2,rule=minmax",
        "e4m3:block=5", "mx4:transposed=yes", "q4_k:transposed=yes", "hif4",
        "bf16"};
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        dice d = {i};
        fpjit_graph *graph = fpjit_graph_create();
        fpjit_graph_output(graph, "copy", fpjit_graph_input(graph, "b", spec_named(specs[i])));
        matrix b =
            matrix_random(&d, &spec_named(specs[i])->value, (extent){131 + (int64_t)i, 67}, true);
        assert_passes(
            trial_check(context, &(trial){graph, &b, .prepacks = true}, i % 2 ? &d : NULL),
            specs[i]);
        matrix_free(&b);
        fpjit_graph_free(graph);
    }
}

/* f32 activations and a bit-defined accumulator keep a GPU from its narrow skeleton. */
Test(prepack, serves_any_product_after_its_source_is_freed)
{
    enum { M = 3, K = 200, N = 45 };
    static const char *const models[] = {NULL, "bf16"};
    dice d = {2};
    fpjit_tensor a = tensor_normal(&d, M, K), b = weights("mxfp4", K, N);
    float expected[2][M * N], found[M * N];
    for (int i = 0; i < 2; i++) {
        fpjit_tensor c = tensor_on("f32", M, N, expected[i], NULL);
        OK(fpjit_matmul(
            context, &a, &b, &c,
            &(fpjit_matmul_options){sizeof(fpjit_matmul_options), .accumulator = models[i]},
            &error));
    }
    fpjit_prepacked *prepacked = NULL;
    OK(fpjit_prepack(context, &b, NULL, &prepacked, &error));
    fpjit_tensor_free(&b);
    b = view_of(prepacked);
    cr_expect(b.transposed && b.rows == N && b.columns == K &&
              b.device.kind == context_device(context).kind);
    for (int i = 0; i < 2; i++) {
        fpjit_tensor c = tensor_on("f32", M, N, found, NULL);
        OK(fpjit_matmul(
            context, &a, &b, &c,
            &(fpjit_matmul_options){sizeof(fpjit_matmul_options), .accumulator = models[i]},
            &error));
        cr_expect_arr_eq(found, expected[i], sizeof found);
    }
    fpjit_prepacked_free(prepacked);
    fpjit_tensor_free(&a);
}

Test(prepack, keeps_the_bound_at_any_height_and_when_empty)
{
    static const int shapes[][3] = {{1, 300, 70}, {77, 128, 32}, {2, 0, 5}, {2, 32, 0}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        dice d = {i};
        matrix a = matrix_random(&d, &spec_named("bf16")->value,
                                 (extent){shapes[i][0], shapes[i][1]}, false);
        matrix b = matrix_random(&d, &spec_named("e2m2:block=32x1")->value,
                                 (extent){shapes[i][1], shapes[i][2]}, false),
               c = {0};
        assert_passes(pinned_run(context, (pinned_product){&a, &b, .prepacks = true}, &c),
                      "the product");
        matrix_free(&a);
        matrix_free(&b);
        matrix_free(&c);
    }
}

Test(prepack, refuses_what_it_cannot_read)
{
    fpjit_prepacked *prepacked = NULL;
    fpjit_tensor b = tensor_on("e4m3", 4, 4, NULL, NULL), y = tensor_new("f32", 4, 4);
    FAILS(fpjit_prepack(context, NULL, NULL, &prepacked, &error), FPJIT_ERROR_ARGUMENT, "b");
    FAILS(fpjit_prepack(context, &b, NULL, &prepacked, &error), FPJIT_ERROR_BUFFER,
          "their data is NULL");
    FAILS(fpjit_prepack(context, &y, NULL, NULL, &error), FPJIT_ERROR_ARGUMENT,
          "prepacked is NULL");
    cr_expect_null(prepacked);
    fpjit_prepacked_free(NULL);
    b = tensor_on("e4m3", 4, 4, y.codes.data, NULL);
    b.codes.layout = FPJIT_LAYOUT_PREPACKED;
    FAILS(fpjit_dequantize(context, &b, &y, NULL, &error), FPJIT_ERROR_ARGUMENT,
          "not as fpjit_prepacked_tensor gave them");
    fpjit_tensor_free(&y);
}

Test(prepack, codes_are_read_only_whole_and_by_a_kernel_prepared_for_them)
{
    fpjit_tensor plain = weights("e4m3", 64, 64), x = tensor_new("f32", 64, 64);
    fpjit_prepacked *prepacked = NULL;
    OK(fpjit_prepack(context, &plain, NULL, &prepacked, &error));
    fpjit_tensor b = view_of(prepacked), cut = b;
    cr_assert_eq(b.codes.layout, FPJIT_LAYOUT_PREPACKED);
    cut.rows = 128;
    FAILS(fpjit_quantize(context, &x, &b, NULL, &error), FPJIT_ERROR_ARGUMENT, "cannot be written");
    FAILS(fpjit_prepack(context, &cut, NULL, &(fpjit_prepacked *){0}, &error), FPJIT_ERROR_ARGUMENT,
          "not as fpjit_prepacked_tensor");
    FAILS(fpjit_matmul(context, &x, &b, &x,
                       &(fpjit_matmul_options){sizeof(fpjit_matmul_options), .batch = 2}, &error),
          FPJIT_ERROR_SHAPE, "would cut a group of prepacked lines");
    fpjit_graph *graph = must_parse_graph("%b = input e4m3\n%y = cast %b to f32\noutput %y");
    fpjit_kernel *kernel = NULL;
    OK(fpjit_prepare(context, graph,
                     &(fpjit_prepare_options){sizeof(fpjit_prepare_options), b.device}, &kernel,
                     &error));
    FAILS(fpjit_call(context, kernel, &(fpjit_arguments){sizeof(fpjit_arguments), &b, &x, 1, 1},
                     &error),
          FPJIT_ERROR_ARGUMENT, "packed differently");
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
    fpjit_prepacked_free(prepacked);
    fpjit_tensor_free(&plain);
    fpjit_tensor_free(&x);
}

Test(prepack, a_graph_that_does_not_suit_them_fails_to_prepare_unless_that_is_meant)
{
    static const char *const cases[][3] = {{"e4m3", "%x, %w.T", "takes the transpose of that"},
                                           {"e4m3", "%w, %x", "only a product's second operand"},
                                           {"e5m2", "%x, %w", "e5m2"}};
    fpjit_tensor plain = weights("e4m3", 64, 64);
    fpjit_prepacked *prepacked = NULL;
    OK(fpjit_prepack(context, &plain, NULL, &prepacked, &error));
    fpjit_tensor inputs[] = {tensor_new("f32", 64, 64), view_of(prepacked)};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char program[200];
        snprintf(program, sizeof program,
                 "%%x = input f32\n%%w = input %s\n%%y = gemm %s\noutput %%y", cases[i][0],
                 cases[i][1]);
        fpjit_graph *graph = must_parse_graph(program);
        fpjit_prepare_options options = {sizeof options, inputs[1].device, inputs,
                                         .input_count = 2};
        fpjit_kernel *kernel = NULL;
        FAILS(fpjit_prepare(context, graph, &options, &kernel, &error), FPJIT_ERROR_ARGUMENT,
              cases[i][2]);
        options.allows_any_prepacked = true;
        OK(fpjit_prepare(context, graph, &options, &kernel, &error));
        fpjit_kernel_free(kernel);
        fpjit_graph_free(graph);
    }
    fpjit_prepacked_free(prepacked);
    fpjit_tensor_free(&plain);
    fpjit_tensor_free(&inputs[0]);
}
