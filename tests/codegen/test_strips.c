/* Every way to decode B, and every skeleton, gives the same bits from plain and prepacked weights.
 */
#include "products.h"

#include <stdio.h>

static matrix run_product(fpjit_context *context, const fpjit_graph *graph, const matrix *inputs,
                          const char *schedule, bool prepacks)
{
    matrix c = {0};
    assert_passes(trial_run(context,
                            &(trial){graph, inputs, .schedule = schedule, .prepacks = prepacks},
                            NULL, &c),
                  schedule);
    return c;
}

static const char *const weights[] = {"int2:block=16,scale=f16",
                                      "uint3:block=8,rule=minmax",
                                      "e1m0:block=64,scale=e8m0",
                                      "nvfp4",
                                      "nf4",
                                      "uint4:block=32,scale=f16,rule=minmax",
                                      "int5:block=16,scale=ue5m3",
                                      "e3m1:block=32,scale=e8m0",
                                      "mxfp6",
                                      "mxfp6_e3m2",
                                      "uint6:block=24,rule=minmax",
                                      "int7:block=128x128",
                                      "int4:block=32x1",
                                      "uint8:block=row,rule=minmax",
                                      "posit6:block=32",
                                      "hif8",
                                      "mx6",
                                      "hif4",
                                      "if4",
                                      "razer",
                                      "q3_k",
                                      "q5_k",
                                      "lut_b",
                                      "nf4_double"};

static void check_weights(fpjit_context *context, const char *target, int share)
{
    static const char *const activations[] = {"f32", "int8:block=32", "uint8:block=16,rule=minmax"};
    for (size_t i = (size_t)share; i < COUNT_OF(weights); i += SHARES) {
        dice d = {i};
        const char *a = activations[i / SHARES % 3 ? 1 + i / SHARES % 2 : 0];
        spec b = spec_transposed(&spec_named(weights[i])->value);
        matrix inputs[] = {matrix_random(&d, &spec_named(a)->value, (extent){3, 300}, false),
                           matrix_random(&d, &b, (extent){300, 133}, false)};
        fpjit_graph *graph = fpjit_graph_create();
        fpjit_value left = fpjit_graph_input(graph, "a", spec_named(a));
        fpjit_graph_output(
            graph, "c",
            fpjit_graph_gemm(graph, left, fpjit_graph_input(graph, "b", spec_handle(&b)), NULL));
        char subject[200];
        snprintf(subject, sizeof subject, "%s x %s on %s", a, weights[i], target);
        assert_passes(trial_check(context, &(trial){graph, inputs, .prepacks = true}, NULL),
                      subject);
        matrix plain = run_product(context, graph, inputs, "wide", false);
        for (int is_wide = 0; is_wide < 2; is_wide++) {
            matrix found = run_product(context, graph, inputs, is_wide ? "wide" : NULL, true);
            assert_passes(matrix_compare(&found, &plain), subject);
            matrix_free(&found);
        }
        matrix_free(&plain);
        matrix_free(&inputs[0]);
        matrix_free(&inputs[1]);
        fpjit_graph_free(graph);
    }
}

TEST_SHARES(strips, prepacking_changes_no_bit, check_weights)

/* The graph takes the stored N x K matrix, and transposes that itself. */
Test(strips, prepacked_weights_may_be_turned_by_the_graph)
{
    static const char *const specs[] = {"mxfp4", "int4:block=32x1", "int4:block=2x32", "q4_k"};
    fpjit_context *context = must_create_context(NULL, 1);
    fpjit_error error;
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        dice d = {i};
        fpjit_tensor x = tensor_normal(&d, 70, 96), w = tensor_new(specs[i], 70, 96);
        fpjit_tensor inputs[2] = {tensor_normal(&d, 2, 96)},
                     c[2] = {tensor_new("f32", 2, 70), tensor_new("f32", 2, 70)};
        OK(fpjit_quantize(context, &x, &w, NULL, &error));
        w.transposed = true;
        OK(fpjit_matmul(context, &inputs[0], &w, &c[0], NULL, &error));
        fpjit_prepacked *prepacked = NULL;
        OK(fpjit_prepack(context, &w, NULL, &prepacked, &error));
        OK(fpjit_prepacked_tensor(prepacked, &inputs[1], sizeof *inputs, &error));
        inputs[1].transposed = false;

        char program[200];
        snprintf(program, sizeof program,
                 "%%a = input f32\n%%w = input %s\n%%c = gemm %%a, %%w.T\noutput %%c", specs[i]);
        fpjit_graph *graph = must_parse_graph(program);
        fpjit_kernel *kernel = NULL;
        OK(fpjit_prepare(context, graph,
                         &(fpjit_prepare_options){.size = sizeof(fpjit_prepare_options),
                                                  .inputs = inputs,
                                                  .input_count = 2},
                         &kernel, &error));
        OK(fpjit_call(context, kernel,
                      &(fpjit_arguments){sizeof(fpjit_arguments), inputs, &c[1], 2, 1}, &error));
        assert_passes(tensor_compare(&c[1], &c[0]), specs[i]);
        fpjit_kernel_free(kernel);
        fpjit_graph_free(graph);
        fpjit_prepacked_free(prepacked);
        fpjit_tensor *all[] = {&x, &w, &inputs[0], &c[0], &c[1]};
        for (size_t k = 0; k < COUNT_OF(all); k++)
            fpjit_tensor_free(all[k]);
    }
    fpjit_context_free(context);
}

/* The instruction flushes subnormals, so these must take the f32 panels, then and for the rest of
 * K. */
static void check_bf16_pairs(fpjit_context *context, const char *target, int unused)
{
    enum { M = 9, N = 70, K = 333 };
    static const uint64_t planted[] = {0x3f80, 0x0001, 0x0800, 0x7f00, 0x7f80, 0x7fc0};
    (void)unused;
    fpjit_graph *graph =
        must_parse_graph("%a = input bf16\n%b = input bf16\n%c = gemm %a, %b\noutput %c");
    for (size_t i = 0; i < 2 * COUNT_OF(planted) && strstr(target, "bf16"); i++) {
        dice d = {i};
        const spec *type = &spec_named("bf16")->value;
        matrix inputs[] = {matrix_create(type, (extent){M, K}),
                           matrix_create(type, (extent){K, N})};
        for (int side = 0; side < 2; side++)
            for (int64_t k = 0; k < (side ? N : M) * (int64_t)K; k++)
                inputs[side].codes[k] = (uint64_t)(roll(&d, 0x3e00, 0x4080) | roll(&d, 0, 1) << 15);
        /* The first result has only the planted product. */
        for (int k = 0; k < K; k++)
            inputs[0].codes[k] = k == 100 ? 0x3f80 : 0;
        inputs[i % 2].codes[i % 2 ? 100 * N : 100] = planted[i / 2];
        matrix plain = run_product(context, graph, inputs, "wide", false);
        matrix paired = run_product(context, graph, inputs, "bf16:depth=128,slice=64", false);
        assert_passes(matrix_compare(&paired, &plain), "bf16 pairs");
        cr_expect_neq(paired.codes[0] << 33, 0);
        matrix_free(&plain);
        matrix_free(&paired);
        matrix_free(&inputs[0]);
        matrix_free(&inputs[1]);
    }
    fpjit_graph_free(graph);
}

Test(strips, bf16_pairs_change_no_bit)
{
    on_each_target(check_bf16_pairs, 0);
}
