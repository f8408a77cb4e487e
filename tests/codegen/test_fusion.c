/* How many passes over memory each kind of graph takes, and that it is still right. */
#include "harness.h"

#include <stdio.h>

enum { SIDE = 96 };

static fpjit_kernel *prepare_for(fpjit_context *context, const fpjit_graph *graph,
                                 const fpjit_tensor *example)
{
    fpjit_prepare_options options = {.size = sizeof options,
                                     .device = context_device(context),
                                     .inputs = example,
                                     .input_count = example != NULL};
    fpjit_kernel *kernel = NULL;
    fpjit_error error;
    OK(fpjit_prepare(context, graph, &options, &kernel, &error));
    return kernel;
}

static int passes_of(fpjit_context *context, const fpjit_graph *graph, const fpjit_tensor *example)
{
    fpjit_kernel *kernel = prepare_for(context, graph, example);
    fpjit_kernel_info info = {.size = sizeof info};
    cr_assert_eq(fpjit_kernel_describe(kernel, &info, NULL), FPJIT_OK);
    fpjit_kernel_free(kernel);
    return info.passes;
}

/* The body may use %x, a bf16 input, and %w, an mxfp4 one, and declare another like %w. */
static void expect_passes(int passes, const char *body)
{
    char program[1000];
    snprintf(program, sizeof program, "%%x = input bf16\n%%w = input mxfp4\n%s", body);
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_context *context = must_create_context(tested_device(), 2);
    int found = passes_of(context, graph, NULL);
    cr_expect_eq(found, passes, "%d passes, not %d:\n%s", found, passes, body);

    dice d = {1};
    matrix inputs[] = {matrix_random(&d, &spec_named("bf16")->value, (extent){SIDE, SIDE}, false),
                       matrix_random(&d, &spec_named("mxfp4")->value, (extent){SIDE, SIDE}, false),
                       matrix_random(&d, &spec_named("mxfp4")->value, (extent){SIDE, SIDE}, false)};
    assert_passes(trial_check(context, &(trial){graph, inputs}, NULL), body);
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        matrix_free(&inputs[i]);
    fpjit_context_free(context);
    fpjit_graph_free(graph);
}

Test(fusion, a_scale_with_its_cast)
{
    expect_passes(1, "%s = scale %x for mxfp8\n%q = cast %x to mxfp8 with %s\noutput %q");
    expect_passes(1,
                  "%s = scale %x for mxfp8\n%q = cast %x to mxfp8 with %s\noutput %s\noutput %q");
    expect_passes(1, "%q = cast %x to e4m3:block=128x128\noutput %q");
    expect_passes(1, "%q = cast %x to int8:block=row\noutput %q");
    expect_passes(1, "%q = cast %w to int3:block=7x5,scale=e4m3\noutput %q");
}

/* With a residual, each cast is of a sum of all that came before it. */
static fpjit_graph *chain_of(int length, bool has_residual)
{
    static const char *const specs[] = {"mxfp8", "int6:block=16", "e3m3:block=32,peak=(28,20)"};
    fpjit_graph *graph = fpjit_graph_create();
    fpjit_value x = fpjit_graph_input(graph, "x", spec_named("bf16"));
    for (int i = 0; i < length; i++) {
        fpjit_value source = has_residual ? fpjit_graph_unary(graph, FPJIT_NEG, x) : x;
        fpjit_value q =
            fpjit_graph_cast(graph, source, spec_named(specs[i % (2 + has_residual)]), 0);
        x = has_residual ? fpjit_graph_binary(graph, FPJIT_SUB, x, q) : q;
    }
    fpjit_graph_output(graph, "y", x);
    return graph;
}

static size_t source_bytes(fpjit_context *context, fpjit_graph *graph)
{
    char *source = NULL;
    size_t bytes = 0;
    fpjit_error error;
    OK(fpjit_emit(context, graph,
                  &(fpjit_emit_options){sizeof(fpjit_emit_options), tested_device()}, &source,
                  &bytes, &error));
    fpjit_free(source);
    fpjit_graph_free(graph);
    return bytes;
}

Test(fusion, the_code_of_a_chain_of_scaled_casts_grows_with_its_length)
{
    fpjit_context *context = must_create_context(tested_device(), 2);
    cr_expect_leq(source_bytes(context, chain_of(300, false)),
                  30 * source_bytes(context, chain_of(10, false)));
    cr_expect_leq(source_bytes(context, chain_of(60, true)),
                  6 * source_bytes(context, chain_of(12, true)));
    fpjit_graph *graph = chain_of(14, false);
    dice d = {1};
    matrix x = matrix_random(&d, &spec_named("bf16")->value, (extent){5, SIDE}, false);
    cr_expect_eq(passes_of(context, graph, NULL), 3);
    assert_passes(trial_check(context, &(trial){graph, &x}, NULL), "the chain");
    matrix_free(&x);
    fpjit_graph_free(graph);
    fpjit_context_free(context);
}

Test(fusion, a_scale_of_a_whole_column_must_be_known_first)
{
    expect_passes(2, "%q = cast %x to e4m3:block=tensor\noutput %q");
    expect_passes(2, "%q = cast %x to e4m3:block=col\noutput %q");
    expect_passes(2, "%a = cast %x to e4m3:block=tensor\n%b = cast %x.T to e5m2:block=row\noutput "
                     "%a\noutput %b");
    expect_passes(1, "%q = cast %x to e4m3\n%m = block_amax %x over tensor\noutput %q\noutput %m");
}

Test(fusion, tables_zero_points_peaks_and_rotations_take_no_pass_of_their_own)
{
    expect_passes(1, "%q = cast %x to nf4\noutput %q");
    expect_passes(1, "%q = cast %x to uint4:block=32,rule=minmax\noutput %q");
    expect_passes(1, "%q = cast %x to int8:block=row,rule=minmax\n%y = cast %q to bf16\noutput %y");
    expect_passes(1, "%q = cast %x to mxfp4:rule=fit,peak=(6,4)\noutput %q");
    expect_passes(1, "%q = cast %x to mxfp4:rotate=32\noutput %q");
    expect_passes(1, "%q = cast %x.T to mxfp4:rotate=16\n%y = cast %q to bf16\noutput %y");
}

Test(fusion, peaks_for_a_whole_tensor_are_tried_in_one_more_pass)
{
    expect_passes(3, "%q = cast %x to e4m3:block=tensor,peak=(448,256,300)\noutput %q");
}

Test(fusion, a_tensor_scale_must_be_known_first)
{
    expect_passes(2, "%q = cast %x to nvfp4\noutput %q");
    expect_passes(2, "%q = cast %x to nvfp4:peak=(6,4),rotate=16\n%y = cast %q to f32\noutput %y");
    expect_passes(2, "%q = cast %x to nvfp4\n%t = cast %x.T to nvfp4\noutput %q\noutput %t");
}

Test(fusion, a_gemm_takes_on_no_rotation_but_equal_ones_cancel)
{
    expect_passes(2, "%q = cast %x to mxfp4:rotate=32\n%y = gemm %q, %q.T\noutput %y");
    expect_passes(2, "%y = gemm %x, %w.T\n%q = cast %y to mxfp4:rotate=32\noutput %q");
}

Test(fusion, a_cast_with_its_inverse)
{
    expect_passes(1, "%q = cast %x to e3m1:bias=5\n%y = cast %q to bf16\noutput %y");
    expect_passes(1, "%q = cast %x to mxfp4\n%y = cast %q to bf16\noutput %y");
    expect_passes(
        1, "%q = cast %x to mxfp4\n%e = sub %x, %q\n%r = cast %e to mxfp6\noutput %q\noutput %r");
}

Test(fusion, a_cast_with_a_transpose)
{
    expect_passes(1, "%q = cast %x.T to e2m1\noutput %q");
    expect_passes(1, "%q = cast %x to mxfp6\noutput %q.T");
    expect_passes(1, "%q = cast %x to mxfp8\n%t = cast %x.T to mxfp8\noutput %q\noutput %t");
    expect_passes(1,
                  "%q = cast %x to mxfp8\n%t = cast %x.T to mxfp8\n%m = block_amax %x over tensor\n"
                  "output %q\noutput %t\noutput %m");
}

Test(fusion, a_gemm_with_the_decoding_before_and_the_cast_after)
{
    expect_passes(1, "%y = gemm %x, %w.T\noutput %y");
    expect_passes(1, "%d = cast %w to f32\n%y = gemm %x, %d.T\n%q = cast %y to e4m3\noutput %q");
    expect_passes(
        1, "%y = gemm %x, %w.T, alpha=2, c=%x\n%r = max %y, 0\n%q = cast %r to mxfp4\noutput %q");
    expect_passes(1, "%y = gemm %w, %x\n%q = cast %y.T to e4m3:block=128x128\noutput %q");
}

/* A GPU has too many thread blocks for each to repeat the work, so it quantizes once beforehand. */
Test(fusion, a_gemm_with_the_quantizing_of_its_activations)
{
    int passes = strcmp(tested_device(), "cpu") == 0 ? 1 : 2;
    expect_passes(passes, "%q = cast %x to mxfp6\n%y = gemm %q, %w.T\noutput %y");
    expect_passes(passes, "%q = cast %x.T to int8:block=32\n%y = gemm %q, %w.T\noutput %y");
    expect_passes(passes, "%r = max %x, 0\n%q = cast %r to uint8:block=64,rule=minmax\n%y = gemm "
                          "%q, %w.T\noutput %y");
    expect_passes(passes,
                  "%q = cast %w to e4m3:block=128,round=stochastic\n%y = gemm %q, %x\noutput %y");
    expect_passes(passes + 1, "%q = cast %x to nvfp4\n%y = gemm %q, %w.T\noutput %y");
}

Test(fusion, what_a_gemm_cannot_take_on)
{
    expect_passes(2, "%q = cast %x to int8:block=row\n%y = gemm %q, %w.T\noutput %y");
    expect_passes(2, "%q = cast %x to e4m3:block=16x32\n%y = gemm %q, %w.T\noutput %y");
    expect_passes(2, "%q = cast %x to mxfp6\n%y = gemm %w, %q.T\noutput %y");
    expect_passes(2, "%y = gemm %x, %w.T\n%q = cast %y to e4m3:block=tensor\noutput %q");
    expect_passes(
        2,
        "%y = gemm %x, %w.T\n%r = max %y, 0\n%h = cast %r to mxfp8\n%z = gemm %h, %w\noutput %z");
}

Test(fusion, a_hint_of_very_long_rows_spreads_them_over_threads)
{
    fpjit_context *context = must_create_context(tested_device(), 2);
    fpjit_graph *graph =
        must_parse_graph("%x = input f32\n%q = cast %x to e4m3:block=row\noutput %q");
    fpjit_tensor shorter = tensor_on("f32", 8, 4096, NULL, NULL),
                 longer = tensor_on("f32", 2, 300001, NULL, NULL);
    cr_expect_eq(passes_of(context, graph, &shorter), 1);
    cr_expect_eq(passes_of(context, graph, &longer), 2);
    dice d = {2};
    matrix x = matrix_random(&d, &spec_f32, (extent){2, 300001}, false);
    assert_passes(trial_check(context, &(trial){graph, &x}, NULL), "long rows");
    matrix_free(&x);
    fpjit_graph_free(graph);
    fpjit_context_free(context);
}

static size_t workspace_for(const char *program, const char *a, const char *b, int64_t side)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_kernel *kernel = prepare_for(context, graph, NULL);
    fpjit_tensor inputs[] = {tensor_on(a, side, side, NULL, NULL),
                             tensor_on(b, side, side, NULL, NULL)};
    fpjit_arguments arguments = {.size = sizeof arguments, .inputs = inputs, .input_count = 2};
    size_t bytes = 0;
    fpjit_error error;
    OK(fpjit_kernel_workspace(kernel, &arguments, &bytes, &error));
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
    fpjit_context_free(context);
    return bytes;
}

Test(fusion, no_packed_operand_is_copied_whole_as_f32)
{
    enum { LARGE = 16384, PANELS = 8 << 20 };
    cr_expect_lt(workspace_for("%a = input mxfp4\n%b = input mxfp6\n%c = gemm %a, %b.T\n%q = cast "
                               "%c to mxfp8\noutput %q",
                               "mxfp4", "mxfp6", LARGE),
                 PANELS);
    /* An operand that is quantized on the way is stored packed: half a byte, and a scale for 32. */
    cr_expect_lt(
        workspace_for("%a = input f32\n%b = input f32\n%q = cast %a to mxfp4\n%d = cast %q to f32\n"
                      "%c = gemm %d, %b\noutput %c",
                      "f32", "f32", LARGE),
        (size_t)LARGE * LARGE / 32 * 17 + PANELS);
}

Test(fusion, products_of_one_input_share_its_pass)
{
    bool is_on_cpu = strcmp(tested_device(), "cpu") == 0;
    expect_passes(
        is_on_cpu ? 1 : 3,
        "%v = input mxfp4\n%a = cast %x to mxint8\n%q = gemm %a, %w.T\n%k = gemm %a, %v.T\n"
        "output %q\noutput %k");
}
