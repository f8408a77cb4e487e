#include "harness.h"

#include <stdio.h>

static void expect_prints(const fpjit_graph *graph, const char *expected)
{
    char *printed = NULL;
    fpjit_error error;
    OK(fpjit_graph_print(graph, &printed, &error));
    cr_expect_str_eq(printed, expected);
    fpjit_free(printed);
}

static void expect_reprints(const char *source, const char *expected)
{
    for (int round = 0; round < 2; round++) {
        fpjit_graph *graph = must_parse_graph(round ? expected : source);
        expect_prints(graph, expected);
        fpjit_graph_free(graph);
    }
}

#define LINEAR_LAYER                                            \
    "%x = input bf16\n"                                         \
    "%w = input e2m1:block=32,scale=e8m0\n"                     \
    "%s = scale %x for e3m1:bias=5,block=32,scale=e8m0\n"       \
    "%q = cast %x to e3m1:bias=5,block=32,scale=e8m0 with %s\n" \
    "%y = gemm %q, %w.T\n"                                      \
    "output %y\n"

Test(graph, reads_a_linear_layer_however_it_was_saved)
{
    expect_reprints(
        "type act = e3m1:bias=5,block=32,scale=e8m0\n%x = input bf16\n%w = input mxfp4\n"
        "%s = scale %x for act\n%q = cast %x to act with %s\n%y = gemm %q, %w.T\noutput %y\n",
        LINEAR_LAYER);
    expect_reprints("\xef\xbb\xbf# caf\xc3\xa9\r\n\r\n\ttype act=E3M1 : bias = 5, block=32, "
                    "scale=e8m0  # novel\r\n"
                    "%x=input\xc2\xa0"
                    "bf16\r%w = input mxfp4 \r\n%s = scale %x for act\n"
                    "%q = cast %x to act  with  %s\n%y = gemm %q,%w.T\n  output %y",
                    LINEAR_LAYER);
}

Test(graph, prints_every_op)
{
    static const char every_op[] =
        "%x = input f32\n%p = parameter\n%k = constant 0.1\n%t = transpose %x\n"
        "%a = add %x, %t\n%b = sub -0, %a\n%c = mul %b, %p\n%d = div %c, %k\n"
        "%e = min %d, inf\n%f = max %e, 1.0000001\n%g = neg %f\n%h = abs %g.T.T\n"
        "%i = block_amax %h over col\n%j = block_min %h over 2x3\n"
        "%l = block_max %h over row\n"
        "%m = gemm %x, %h, alpha=%p, beta=2, c=%a, bias=%i to bf16\n"
        "output %m.T as m\noutput %j as least\noutput %l\n";
    expect_reprints(every_op, every_op);
}

#define NVFP4 "e2m1:block=16,scale=e4m3,tensor_scale=yes"
#define AFFINE "uint4:block=32,rule=minmax"
#define EVERY_PART                                         \
    "%x = input f32\n"                                     \
    "%0 = tensor_scale %x for " NVFP4 "\n"                 \
    "%1 = scale %x for " NVFP4 " with tensor_scale=%0\n"   \
    "%2 = cast %x to " NVFP4 " with %1, tensor_scale=%0\n" \
    "%3 = scale %x for " AFFINE "\n"                       \
    "%4 = zeros %x for " AFFINE " with %3\n"               \
    "%5 = cast %x to " AFFINE " with %3, zeros=%4\n"       \
    "output %2\noutput %5\n"

Test(graph, writes_out_the_parts_that_a_cast_leaves_open)
{
    expect_reprints("%x = input f32\n%2 = cast %x to nvfp4\n%5 = cast %x to " AFFINE
                    "\noutput %2\noutput %5",
                    EVERY_PART);
    expect_reprints(
        "%x = input table:values=(-1, 0, 2), rotate=4\n%s = input f32\n%z = input uint8\n"
        "%q = cast %x.T to " AFFINE " with zeros = %z.T,%s\noutput %q",
        "%x = input table:values=(-1,0,2),rotate=4\n%s = input f32\n%z = input uint8\n"
        "%q = cast %x.T to " AFFINE " with %s, zeros=%z.T\noutput %q\n");
}

Test(graph, the_builder_takes_every_part)
{
    const fpjit_spec *nvfp4 = spec_named(NVFP4), *affine = spec_named(AFFINE);
    fpjit_graph *graph = fpjit_graph_create();
    fpjit_value x = fpjit_graph_input(graph, "x", spec_named("f32"));
    fpjit_cast_parts parts = {.size = sizeof parts};
    parts.tensor_scale = fpjit_graph_tensor_scale(graph, x, nvfp4);
    parts.scales = fpjit_graph_scale_with(graph, x, nvfp4, &parts);
    fpjit_value first = fpjit_graph_cast_with(graph, x, nvfp4, &parts);
    parts = (fpjit_cast_parts){sizeof parts, fpjit_graph_scale(graph, x, affine)};
    parts.zeros = fpjit_graph_zeros(graph, x, affine, &parts);
    fpjit_value second = fpjit_graph_cast_with(graph, x, affine, &parts);
    fpjit_graph_output(graph, "2", first);
    fpjit_graph_output(graph, "5", second);
    expect_prints(graph, EVERY_PART);

    fpjit_error error;
    parts.size = 0;
    cr_expect_eq(fpjit_graph_cast_with(graph, x, affine, &parts), 0);
    FAILS(fpjit_graph_check(graph, &error), FPJIT_ERROR_ARGUMENT, "sizeof(fpjit_cast_parts)");
    fpjit_graph_free(graph);
}

Test(graph, the_builder_names_what_the_caller_does_not)
{
    fpjit_graph *graph = fpjit_graph_create();
    fpjit_value x = fpjit_graph_input(graph, "0", spec_named("f16"));
    fpjit_value y = fpjit_graph_input(graph, NULL, spec_named("f16"));
    fpjit_value sum = fpjit_graph_binary(graph, FPJIT_ADD, x, fpjit_graph_transpose(graph, y));
    fpjit_graph_output(graph, "q", fpjit_graph_cast(graph, sum, spec_named("int4:block=row"), 0));
    expect_prints(
        graph,
        "%0 = input f16\n%1 = input f16\n%2 = add %0, %1.T\n%3 = scale %2 for int4:block=row\n"
        "%4 = cast %2 to int4:block=row with %3\noutput %4 as q\n");

    fpjit_spec *type = NULL;
    fpjit_error error;
    cr_expect_eq(fpjit_graph_port_count(graph, FPJIT_PORT_INPUT), 2);
    cr_expect_str_eq(fpjit_graph_port_name(graph, FPJIT_PORT_OUTPUT, 0), "q");
    cr_expect_null(fpjit_graph_port_name(graph, FPJIT_PORT_PARAMETER, 0));
    OK(fpjit_graph_port_spec(graph, FPJIT_PORT_OUTPUT, 0, &type, &error));
    cr_expect_str_eq(fpjit_spec_text(type), "int4:block=row");
    fpjit_spec_free(type);
    fpjit_graph_free(graph);
}

Test(graph, an_output_goes_by_the_name_of_its_transpose)
{
    fpjit_graph *graph = must_parse_graph("%x = input f32\n%t = transpose %x\noutput %t");
    cr_expect_str_eq(fpjit_graph_port_name(graph, FPJIT_PORT_OUTPUT, 0), "t");
    fpjit_graph_free(graph);
}

Test(graph, the_builder_keeps_its_first_error)
{
    fpjit_error error;
    fpjit_graph *graph = fpjit_graph_create();
    FAILS(fpjit_graph_check(graph, &error), FPJIT_ERROR_GRAPH, "no output");
    fpjit_value x = fpjit_graph_input(graph, "x", spec_named("f32"));
    cr_expect_eq(fpjit_graph_scale(graph, x, spec_named("e4m3")), 0);
    cr_expect_eq(fpjit_graph_transpose(graph, x), 0);
    fpjit_graph_output(graph, "bad name", 99);
    FAILS(fpjit_graph_check(graph, &error), FPJIT_ERROR_GRAPH, "scale: e4m3 has no block");
    fpjit_graph_free(graph);

    graph = fpjit_graph_create();
    fpjit_graph_transpose(graph, 7);
    FAILS(fpjit_graph_check(graph, &error), FPJIT_ERROR_GRAPH, "not a value of this graph");
    fpjit_graph_free(graph);

    graph = fpjit_graph_create();
    for (x = fpjit_graph_input(graph, "x", spec_named("f32")); x;)
        x = fpjit_graph_transpose(graph, x);
    FAILS(fpjit_graph_check(graph, &error), FPJIT_ERROR_GRAPH, "at most 1023 nodes");
    fpjit_graph_free(graph);

    cr_expect_eq(fpjit_graph_constant(NULL, 1), 0);
    FAILS(fpjit_graph_check(NULL, &error), FPJIT_ERROR_MEMORY, "NULL");
}

Test(graph, errors_give_line_column_and_cause)
{
    static const struct {
        const char *line;
        int column;
        const char *words;
    } cases[] = {
        {"%y = cast %z to e4m3", 11, "%z is not defined"},
        {"%y = cats %x", 6, "expected an op (input, parameter"},
        {"%y cast %x", 4, "expected '='"},
        {"y = neg %x", 1, "'%name = ...'"},
        {"%x = neg %x", 1, "already a value named 'x'"},
        {"%y = cast %x e4m3", 14, "expected 'to' and a spec"},
        {"%y = cast %x to", 16, "before the end of the line"},
        {"%y = cast %x to e4m3 with %x", 1, "takes no scales"},
        {"%y = cast %x to mxfp4 with %x", 1, "the scales are f32, but the spec's are e8m0"},
        {"%y = cast %x to mxfp4:block=16 with %s", 1, "chosen for block=32"},
        {"%y = cast %x to mxfp4 with %s.T", 1, "chosen for block=32x1"},
        {"%y = tensor_scale %x for mxfp4", 1, "has no tensor_scale=yes, so it has no tensor scale"},
        {"%y = zeros %x for int4:block=32", 1, "has no zeros=supplied, so it has no zero points"},
        {"%y = cast %x to mxfp4 with tensor_scale=%x", 1, "so it takes no tensor scale"},
        {"%y = cast %x to mxint8 with zeros=%x", 1, "so it takes no zero points"},
        {"%y = cast %x to nvfp4 with tensor_scale=%s", 1, "is e8m0, but must be f32"},
        {"%y = cast %x to nvfp4 with tensor_scale=2", 1, "must be a tensor, not a number"},
        {"%y = cast %x to " AFFINE " with zeros=%x", 1, "are f32, but the spec's are uint8"},
        {"%y = scale %x for mxfp4 with %s", 1, "does not depend on the scales"},
        {"%y = cast %x to mxfp4 with %s, %s", 32, "already has its scales"},
        {"%y = cast %x to nvfp4 with tensor_scale %x", 41, "expected '='"},
        {"%y = cast %x to mxfp4 with", 27, "before the end of the line"},
        {"%y = cast %x to mxfp4 with %s,", 31, "before the end of the line"},
        {"%y = gemm %x, %x to f32:rotate=2", 1, "cast that result"},
        {"%y = rotate %x", 6, "expected an op"},
        {"%y = cast %x to nvfp4:tensor_scale=supplied", 1, "needs its tensor scale supplied"},
        {"%y = scale %x for mxfp4:tensor_scale=supplied with tensor_scale=%x", 1,
         "rule=floor cannot choose"},
        {"%y = add %x %x", 13, "a comma"},
        {"%y = block_max(1 + 2, 4)", 6, "must be a tensor"},
        {"%y = add %x, 1e99", 1, "f32's range, not 1e+99"},
        {"%y = add %x, 1e-99", 1, "f32's range, not 1e-99"},
        {"%y = add %x, 1e999", 14, "f64's range"},
        {"%y = add %x, 1,5", 15, "the end of the line"},
        {"%y = neg %x.t", 12, "the end of the line"},
        {"%y = gemm %x, %x, gamma=1", 19, "alpha=, beta=, c= or bias="},
        {"%y = gemm %x, %x, alpha=1, alpha=1", 28, "alpha is given twice"},
        {"%y = gemm %x, %x, alpha=%x", 1, "a constant or a parameter"},
        {"%y = gemm %x, %x, beta=1", 1, "without c"},
        {"%y = gemm %x, %x to mxfp4", 1, "cast that result"},
        {"output 1", 1, "must be a tensor"},
        {"%y = \xe2\x80\x9cneg", 6, "the byte 0xe2"},
    };
    fpjit_graph *graph = NULL;
    fpjit_error error;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char source[200];
        snprintf(source, sizeof source,
                 "%%x = input f32\r\n%%s = scale %%x for mxfp4\n%s\noutput %%x", cases[i].line);
        FAILS(fpjit_graph_parse(source, strlen(source), &graph, &error), FPJIT_ERROR_GRAPH,
              cases[i].words);
        cr_expect(error.line == 3 && error.column == cases[i].column, "%s: %s", cases[i].line,
                  error.message);
    }
    FAILS(fpjit_graph_parse("\n%x = input e4m3:nan=yes", 24, &graph, &error), FPJIT_ERROR_SPEC,
          "line 2, column 12: unknown NaN policy 'yes'");
    FAILS(fpjit_graph_parse("", 0, &graph, &error), FPJIT_ERROR_GRAPH, "no output");
    FAILS(fpjit_graph_parse("\xff\xfe%", 4, &graph, &error), FPJIT_ERROR_GRAPH, "UTF-16");
    cr_assert_null(graph);
}

Test(graph, damaged_text_never_crashes)
{
    static const char letters[] = "%=.,T \n#sxq()\0\xff";
    dice d = {1};
    int accepted = 0;
    for (int i = 0; i < 30000; i++) {
        size_t length =
            i % 4 ? strlen(LINEAR_LAYER) : (size_t)roll(&d, 1, (int)strlen(LINEAR_LAYER));
        guarded source = guarded_create(length, false);
        memcpy(source.data, LINEAR_LAYER, length);
        for (int k = roll(&d, 0, 3); k > 0; k--)
            source.data[roll(&d, 0, (int)length - 1)] =
                (uint8_t)letters[roll(&d, 0, sizeof letters - 2)];
        fpjit_graph *graph = NULL;
        fpjit_error error = {0};
        accepted += fpjit_graph_parse((char *)source.data, length, &graph, &error) == FPJIT_OK;
        cr_assert(graph || error.message[0]);
        fpjit_graph_free(graph);
        guarded_free(&source);
    }
    cr_assert_gt(accepted, 1000);
}

Test(graph, the_builder_makes_what_expressions_do)
{
    fpjit_graph
        *built = fpjit_graph_create(),
        *parsed = must_parse_graph(
            "%x = input f32\n%s = block_sum(exp(%x), 4)\n%i = index(%x, 2)\n"
            "%t = lookup((%s, %x), %i)\n%n = nearest((%t, %x), %s)\n%b = best((%n, %t), (%x, %s))\n"
            "%y = select(%b < %x, bits(cast(%b, e2m1), int4), %n >> %i)\noutput %y");
    fpjit_value x = fpjit_graph_input(built, "x", spec_named("f32"));
    fpjit_value s =
        fpjit_graph_reduce(built, FPJIT_REDUCE_SUM, fpjit_graph_unary(built, FPJIT_EXP, x), 1, 4);
    fpjit_value i = fpjit_graph_index(built, x, 1, 2);
    fpjit_value t = fpjit_graph_lookup(built, (fpjit_value[]){s, x}, 2, i);
    fpjit_value n = fpjit_graph_nearest(built, (fpjit_value[]){t, x}, 2, s);
    fpjit_value b = fpjit_graph_best(built, (fpjit_value[]){n, t}, (fpjit_value[]){x, s}, 2);
    fpjit_value is_less = fpjit_graph_binary(built, FPJIT_LESS, b, x);
    fpjit_value other = fpjit_graph_bits(built, fpjit_graph_cast(built, b, spec_named("e2m1"), 0),
                                         spec_named("int4"));
    fpjit_graph_output(built, "y",
                       fpjit_graph_select(built, is_less, other,
                                          fpjit_graph_binary(built, FPJIT_SHIFT_RIGHT, n, i)));

    fpjit_context *context = must_create_context(NULL, 1);
    matrix input = matrix_random(&(dice){1}, &spec_f32, (extent){5, 37}, false), results[2];
    assert_passes(trial_check(context, &(trial){built, &input}, NULL), "built");
    for (int k = 0; k < 2; k++)
        assert_passes(trial_run(context, &(trial){k ? parsed : built, &input}, NULL, &results[k]),
                      "run");
    assert_passes(matrix_compare(&results[0], &results[1]), "parsed");
    matrix_free(&input);
    matrix_free(&results[0]);
    matrix_free(&results[1]);
    fpjit_context_free(context);
    fpjit_graph_free(built);
    fpjit_graph_free(parsed);
}
