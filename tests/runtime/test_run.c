/* prepare and run: their checks, and shapes that take other ways through the runtime. */
#include "harness.h"

#include <stdio.h>

typedef struct fixture {
    fpjit_context *context;
    fpjit_kernel *kernel;
    fpjit_tensor inputs[2], output;
    fpjit_arguments arguments;
    float x[64], y[64];
    uint8_t codes[256], scales[8];
    char workspace[1 << 20];
} fixture;

static fixture f;
static fpjit_error error;

static void prepare(const char *program)
{
    fpjit_kernel_free(f.kernel);
    f.context = f.context ? f.context : must_create_context(NULL, 1);
    fpjit_graph *graph = must_parse_graph(program);
    OK(fpjit_prepare(f.context, graph, NULL, &f.kernel, &error));
    f.inputs[0] = tensor_on("f32", 2, 32, f.x, NULL);
    f.inputs[1] = tensor_on("f32", 2, 32, f.y, NULL);
    f.output = tensor_on("mxfp4", 2, 32, f.codes, f.scales);
    f.arguments = (fpjit_arguments){.size = sizeof f.arguments,
                                    .inputs = f.inputs,
                                    .input_count = fpjit_graph_port_count(graph, FPJIT_PORT_INPUT),
                                    .outputs = &f.output,
                                    .output_count = 1,
                                    .workspace = f.workspace,
                                    .workspace_bytes = sizeof f.workspace};
    fpjit_graph_free(graph);
}

static void clean_up(void)
{
    fpjit_kernel_free(f.kernel);
    fpjit_context_free(f.context);
}

TestSuite(run, .fini = clean_up);

#define QUANTIZE "%x = input f32\n%q = cast %x to mxfp4\noutput %q"

/* Makes one change to a run that would work, and expects an error with nothing written. */
#define REFUSES(change, status, words)                                   \
    do {                                                                 \
        prepare(QUANTIZE);                                               \
        f.codes[0] = 0xee;                                               \
        change;                                                          \
        FAILS(fpjit_run(f.kernel, &f.arguments, &error), status, words); \
        cr_expect_eq(f.codes[0], 0xee);                                  \
    } while (0)

Test(run, refuses_buffers_that_are_too_small)
{
    REFUSES(f.inputs[0].codes.bytes--, FPJIT_ERROR_BUFFER,
            "input 'x': the codes: the buffer is too small: 2x32 of them need 256 bytes, but it "
            "has 255");
    REFUSES(f.output.codes.bytes--, FPJIT_ERROR_BUFFER, "output 'q': the codes");
    REFUSES(f.output.scales.bytes--, FPJIT_ERROR_BUFFER, "output 'q': the scales");
    REFUSES(f.output.scales.data = NULL, FPJIT_ERROR_BUFFER, "NULL");
    REFUSES(f.inputs[0].codes.offset = SIZE_MAX - 8, FPJIT_ERROR_BUFFER, "too small");
    REFUSES(f.arguments.workspace_bytes = 64, FPJIT_ERROR_BUFFER, "the workspace is too small");
    REFUSES(f.arguments.workspace = NULL, FPJIT_ERROR_BUFFER, "the workspace is too small");
}

static void restride(fpjit_plane *plane, fpjit_layout layout_kind, int64_t row_stride,
                     int64_t column_stride)
{
    *plane = (fpjit_plane){plane->data, plane->bytes, 0, layout_kind, row_stride, column_stride};
}

Test(run, refuses_strides_that_make_no_sense)
{
    REFUSES(restride(&f.inputs[0].codes, FPJIT_LAYOUT_ROWS, -128, 0), FPJIT_ERROR_BUFFER,
            "reach 128 bytes back");
    REFUSES(restride(&f.inputs[0].codes, FPJIT_LAYOUT_ROWS, 129, 0), FPJIT_ERROR_BUFFER,
            "too small");
    REFUSES(restride(&f.inputs[0].codes, FPJIT_LAYOUT_STRIDED, 4, INT64_MIN), FPJIT_ERROR_BUFFER,
            "past any buffer");
    REFUSES(restride(&f.inputs[0].codes, FPJIT_LAYOUT_DENSE, 128, 4), FPJIT_ERROR_ARGUMENT,
            "FPJIT_LAYOUT_STRIDED");
    REFUSES(restride(&f.output.codes, FPJIT_LAYOUT_ROWS, 15, 0), FPJIT_ERROR_BUFFER,
            "overlap each other");
    REFUSES(restride(&f.output.codes, FPJIT_LAYOUT_STRIDED, 32, 1), FPJIT_ERROR_ARGUMENT,
            "packed differently");
}

Test(run, refuses_arguments_that_do_not_fit_the_graph)
{
    REFUSES(f.output.columns = 31, FPJIT_ERROR_SHAPE, "it is 2x31, but the result is 2x32");
    REFUSES(f.inputs[0].rows = -1, FPJIT_ERROR_SHAPE, "negative");
    REFUSES(f.inputs[0].rows = INT64_MAX, FPJIT_ERROR_SHAPE, "too large");
    REFUSES(f.inputs[0].spec = spec_named("int32"), FPJIT_ERROR_ARGUMENT,
            "it is int32, but the graph has f32");
    REFUSES(f.inputs[0].spec = NULL, FPJIT_ERROR_ARGUMENT, "spec is NULL");
    REFUSES(f.inputs[0].size = 0, FPJIT_ERROR_ARGUMENT, "sizeof(fpjit_tensor)");
    REFUSES(f.inputs[0].size--, FPJIT_ERROR_ARGUMENT, "sizeof(fpjit_tensor)");
    REFUSES(f.inputs[0].scales = f.output.scales, FPJIT_ERROR_ARGUMENT, "its spec has no block");
    REFUSES(f.inputs[0].tensor_scale = f.output.scales, FPJIT_ERROR_ARGUMENT, "add block=tensor");
    REFUSES(f.inputs[0].device.kind = (fpjit_device_kind)f.inputs[0].rows, FPJIT_ERROR_UNSUPPORTED,
            "2 is not a kind of device");
    REFUSES(f.inputs[0].device.kind = FPJIT_CUDA, FPJIT_ERROR_ARGUMENT,
            "input 'x': it is on cuda:0, but the kernel is on cpu");
    REFUSES(f.arguments.input_count = 2, FPJIT_ERROR_ARGUMENT, "inputs number 1, but 2");
    REFUSES(f.arguments.outputs = NULL, FPJIT_ERROR_ARGUMENT, "outputs number 1, but 0");

    prepare("%x = input f32\n%q = cast %x to mxfp4:round=stochastic\noutput %q");
    FAILS(fpjit_run(f.kernel, &f.arguments, &error), FPJIT_ERROR_ARGUMENT, "needs a seed");
    prepare("%x = input f32\n%k = parameter\n%y = mul %x, %k\noutput %y");
    FAILS(fpjit_run(f.kernel, &f.arguments, &error), FPJIT_ERROR_ARGUMENT,
          "parameters number 1, but 0");
    FAILS(fpjit_run(NULL, &f.arguments, &error), FPJIT_ERROR_ARGUMENT, "kernel is NULL");
    cr_expect_eq(fpjit_run(f.kernel, NULL, NULL), FPJIT_ERROR_ARGUMENT);
}

Test(run, prepare_refuses_examples_on_another_device)
{
    prepare(QUANTIZE);
    fpjit_graph *graph = must_parse_graph(QUANTIZE);
    fpjit_kernel *kernel = NULL;
    fpjit_prepare_options options = {sizeof options, .inputs = f.inputs, .input_count = 1};
    f.inputs[0].device.kind = FPJIT_CUDA;
    FAILS(fpjit_prepare(f.context, graph, &options, &kernel, &error), FPJIT_ERROR_ARGUMENT,
          "x: it is on a GPU, but the device in the options is the CPU");
    fpjit_graph_free(graph);
}

Test(run, a_one_line_call_blames_its_arguments_and_no_graph)
{
    prepare(QUANTIZE);
    fpjit_cast_options options = {sizeof options, .scales = &f.inputs[1]};
    fpjit_tensor plain = tensor_on("e4m3", 2, 32, f.codes, NULL);
    FAILS(fpjit_quantize(f.context, f.inputs, &plain, &options, &error), FPJIT_ERROR_ARGUMENT,
          "no block");
}

Test(run, refuses_shapes_that_disagree)
{
    static const char *const cases[][2] = {
        {"gemm %x, %y", "gemm on line 3: cannot multiply 2x32 by 2x32: the inner sizes differ"},
        {"gemm %x, %y.T, c=%x", "c is 2x32, but must be 2x2"},
        {"gemm %x.T, %y, bias=%x", "bias is 2x32, but must be 1x32"},
        {"add %x, %y.T", "the second operand is 32x2, but must be 2x32"},
        {"cast %x to e4m3:block=16 with %y", "the grid of scales is 2x32, but must be 2x2"},
        {"cast %x to nvfp4 with tensor_scale=%y", "the tensor scale is 2x32, but must be 1x1"},
        {"cast %x to mxfp4:rotate=64", "rotate=64 does not divide the row length, 32"},
        {"cast %x to mxfp4:rotate=4x1", "rotate=4 does not divide the column length, 2"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char program[200];
        snprintf(program, sizeof program, "%%x = input f32\n%%y = input f32\n%%z = %s\noutput %%z",
                 cases[i][0]);
        prepare(program);
        FAILS(fpjit_run(f.kernel, &f.arguments, &error), FPJIT_ERROR_SHAPE, cases[i][1]);
    }
}

Test(run, refuses_overlap_unless_it_is_safe)
{
    REFUSES(f.output.codes.data = f.x + 1, FPJIT_ERROR_BUFFER, "overlaps input 'x'");
    REFUSES(f.output.scales.data = f.codes + 31, FPJIT_ERROR_BUFFER,
            "its codes and its scales overlap");
    REFUSES(f.arguments.workspace = f.codes, FPJIT_ERROR_BUFFER, "overlaps the workspace");

    prepare("%x = input f32\n%y = neg %x.T\noutput %y");
    f.output = f.inputs[0] = tensor_on("f32", 8, 8, f.x, NULL);
    FAILS(fpjit_run(f.kernel, &f.arguments, &error), FPJIT_ERROR_BUFFER,
          "cannot overwrite in place");
    FAILS(fpjit_matmul(f.context, &f.output, &f.output, &f.output, NULL, &error),
          FPJIT_ERROR_BUFFER, "input 'a'");

    f.x[9] = 5.5F;
    OK(fpjit_simulate(f.context, &f.output, spec_named("mxfp4"), &f.output, NULL, &error));
    cr_expect_eq(f.x[9], 6);

    /* The left half of a matrix into its right half. */
    fpjit_tensor left = f.output, right = f.output;
    left.columns = right.columns = 4;
    restride(&left.codes, FPJIT_LAYOUT_ROWS, 32, 0);
    right.codes = left.codes;
    right.codes.offset = 16;
    OK(fpjit_dequantize(f.context, &left, &right, NULL, &error));
    cr_expect_eq(f.x[13], 6);
    right.codes.offset = 12;
    FAILS(fpjit_dequantize(f.context, &left, &right, NULL, &error), FPJIT_ERROR_BUFFER, "overlaps");
}

Test(run, one_kernel_serves_every_shape_and_outlives_its_context)
{
    prepare("%x = input f32\n%m = block_max %x over 3x5\noutput %m");
    fpjit_context_free(f.context);
    f.context = NULL;
    for (int i = 0; i < 64; i++)
        f.x[i] = (float)i;
    for (int64_t rows = 1; rows <= 64; rows *= 2) {
        f.inputs[0] = tensor_on("f32", rows, 64 / rows, f.x, NULL);
        extent shape;
        OK(fpjit_kernel_output_shape(f.kernel, &f.arguments, 0, &shape.rows, &shape.columns,
                                     &error));
        cr_expect(shape.rows == (rows + 2) / 3 && shape.columns == (64 / rows + 4) / 5);
        f.output = tensor_on("f32", shape.rows, shape.columns, f.y, NULL);
        OK(fpjit_run(f.kernel, &f.arguments, &error));
        cr_expect_eq(f.y[shape.rows * shape.columns - 1], 63);
    }
}

Test(run, structs_may_be_shorter_or_longer_than_ours)
{
    struct {
        fpjit_context_options options;
        uint64_t future;
    } longer = {{.size = sizeof longer, .threads = 5}, 1};
    FAILS(fpjit_context_create(&longer.options, &f.context, &error), FPJIT_ERROR_UNSUPPORTED,
          "does not have");
    longer.future = 0;
    OK(fpjit_context_create(&longer.options, &f.context, &error));
    fpjit_context_info shorter = {.size = offsetof(fpjit_context_info, cpu), .cpu = "untouched"};
    OK(fpjit_context_describe(f.context, &shorter, &error));
    cr_expect_eq(shorter.threads, 5);
    cr_expect_str_eq(shorter.cpu, "untouched");
}

/* Large outputs bypass the cache, with other stores for each alignment. */
static void check_large_output(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    enum { ROWS = 4200, COLUMNS = 4096 };
    static const char *const specs[] = {"e2m1", "e4m3", "bf16", "f32"};
    dice d = {1};
    fpjit_tensor row = tensor_normal(&d, 1, COLUMNS), x = row;
    x.rows = ROWS;
    x.codes.layout = FPJIT_LAYOUT_ROWS;
    for (size_t i = 0; i < 3 * COUNT_OF(specs); i++) {
        fpjit_tensor one = tensor_new(specs[i / 3], 1, COLUMNS),
                     all = tensor_new(specs[i / 3], ROWS + 1, COLUMNS);
        all.rows = ROWS;
        all.codes.offset = i % 3 == 2 ? 1 : 16 * (i % 3);
        OK(fpjit_quantize(context, &row, &one, NULL, &error));
        OK(fpjit_quantize(context, &x, &all, NULL, &error));
        for (size_t r = 0; r < ROWS; r++)
            cr_assert_eq(memcmp((char *)all.codes.data + all.codes.offset + r * one.codes.bytes,
                                one.codes.data, one.codes.bytes),
                         0, "%s on %s", specs[i / 3], target);
        fpjit_tensor_free(&one);
        fpjit_tensor_free(&all);
    }
    fpjit_tensor_free(&row);
}

Test(run, large_outputs_at_any_alignment)
{
    on_each_target(check_large_output, 0);
}
