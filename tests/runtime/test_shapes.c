/* Shapes and layouts that take other ways through either back end. */
#include "harness.h"

#include <stdio.h>
#include <stdlib.h>

static fpjit_context *context;
static fpjit_error error;

static void set_up(void)
{
    context = must_create_context(tested_device(), 3);
}

static void clean_up(void)
{
    fpjit_context_free(context);
}

TestSuite(shapes, .init = set_up, .fini = clean_up);

static void check_shapes(const char *program, const extent *shapes, size_t count)
{
    fpjit_graph *graph = must_parse_graph(program);
    for (size_t i = 0; i < count; i++) {
        dice d = {(uint64_t)shapes[i].rows};
        matrix x = matrix_random(&d, &graph->nodes[1].type, shapes[i], false);
        assert_passes(trial_check(context, &(trial){graph, &x, NULL, 3}, NULL), program);
        matrix_free(&x);
    }
    fpjit_graph_free(graph);
}

static void check_cast(const char *from, const char *to, const extent *shapes, size_t count)
{
    char program[200];
    snprintf(program, sizeof program, "%%x = input %s\n%%q = cast %%x to %s\noutput %%q", from, to);
    check_shapes(program, shapes, count);
}

Test(shapes, narrow_wide_and_huge_blocks)
{
    static const char *const specs[] = {
        "e2m1:round=stochastic", "mxfp6:block=4",   "int5:block=row",     "e4m3:block=col",
        "e4m3:block=tensor",     "e2m1:block=1001", "e2m1:block=700x900", "e4m3:block=200001"};
    static const extent shapes[] = {{40000, 3}, {30000, 8}, {1, 450001}, {3, 70000}, {1500, 1000}};
    for (size_t i = 0; i < COUNT_OF(specs); i++)
        check_cast("f32", specs[i], shapes, COUNT_OF(shapes));
}

/* Aligned rows are what a GPU's wide accesses need, and random layouts seldom have them. */
Test(shapes, aligned_rows_at_every_small_width)
{
    static const extent shapes[] = {{128, 384}, {256, 1152}};
    for (int bits = 2; bits <= 12; bits++) {
        char program[200], to[16];
        snprintf(to, sizeof to, "e1m%d", bits - 2);
        check_cast("bf16", to, shapes, 1);
        snprintf(program, sizeof program, "%%x = input int%d\n%%t = cast %%x.T to %s\noutput %%t",
                 bits, to);
        check_shapes(program, shapes, 1);
    }
    static const char *const scaled[] = {
        "mxfp8",          "mxfp6",          "mxfp4:block=32x1",   "e3m1:block=16,scale=e4m3",
        "e4m3:block=128", "int8:block=row", "e4m3:block=128x128", "int7:block=2x2"};
    for (size_t i = 0; i < COUNT_OF(scaled); i++) {
        check_cast(i % 2 ? "f32" : "bf16", scaled[i], shapes, COUNT_OF(shapes));
        check_cast(scaled[i], i % 2 ? "bf16" : "f32", shapes, 1);
    }
}

Test(shapes, more_tiny_blocks_than_one_pass_has_room_for)
{
    static const extent shapes[] = {{70, 700}};
    check_shapes("%x = input f32\n%a = cast %x to e4m3:block=3\n%b = cast %a to e5m2:block=61x1\n"
                 "%c = cast %b to int8:block=37\n%m = block_min %x over 1x5\noutput %c\noutput %m",
                 shapes, 1);
    check_shapes("%x = input f32\n%a = cast %x to e4m3:block=row\n%b = cast %x to mxfp4\n"
                 "%m = block_max %x over 1x2\noutput %a\noutput %b\noutput %m",
                 shapes, 1);
}

Test(shapes, an_empty_tensor_has_its_tensor_wide_results)
{
    static const extent shapes[] = {{0, 4}, {4, 0}, {0, 0}};
    static const char *const specs[] = {"nvfp4", "e4m3:block=tensor", "mxfp4:block=tensor",
                                        "uint4:block=tensor,rule=minmax",
                                        "nvfp4:block=tensor,peak=(6,4)"};
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        check_cast("f32", specs[i], shapes, COUNT_OF(shapes));
        check_cast(specs[i], "bf16", shapes, COUNT_OF(shapes));
    }
    check_shapes("%x = input f64\n%y = add %x, 1\n%a = block_amax %y over tensor\n"
                 "%b = block_min %y over tensor\n%c = block_max %x.T over tensor\n"
                 "%d = add %a, 2\noutput %b\noutput %c\noutput %d",
                 shapes, COUNT_OF(shapes));
    check_shapes("%x = input nvfp4\n%t = transpose %x\noutput %t", shapes, COUNT_OF(shapes));

    float supplied = 3, amax = -1;
    fpjit_tensor x = tensor_on("f32", 0, 4, NULL, NULL), q = tensor_new("nvfp4", 0, 4),
                 t = tensor_on("f32", 1, 1, &supplied, NULL),
                 m = tensor_on("f32", 1, 1, &amax, NULL);
    fpjit_cast_options options = {.size = sizeof options, .amax = &m};
    OK(fpjit_quantize(context, &x, &q, &options, &error));
    cr_assert(*(float *)q.tensor_scale.data == 1 && amax == 0);
    options.tensor_scale = &t;
    OK(fpjit_quantize(context, &x, &q, &options, &error));
    cr_assert_eq(*(float *)q.tensor_scale.data, supplied);
    fpjit_tensor_free(&q);
}

Test(shapes, a_supplied_tensor_scale_serves_the_transpose_too)
{
    enum { ROWS = 40, COLUMNS = 48 };
    float supplied = 0.01F;
    fpjit_tensor x = tensor_normal(&(dice){1}, ROWS, COLUMNS), flipped = x,
                 t = tensor_on("f32", 1, 1, &supplied, NULL);
    placed q = {tensor_new("nvfp4", ROWS, COLUMNS)}, both = {tensor_new("nvfp4", COLUMNS, ROWS)},
           alone = {tensor_new("nvfp4", COLUMNS, ROWS)};
    fpjit_cast_options options = {.size = sizeof options, .tensor_scale = &t};
    flipped.transposed = true;
    OK(fpjit_quantize(context, &flipped, &alone.tensor, &options, &error));
    options.transpose = &both.tensor;
    OK(fpjit_quantize(context, &x, &q.tensor, &options, &error));
    matrix actual = placed_read(&both), expected = placed_read(&alone);
    assert_passes(matrix_compare(&actual, &expected), "the transpose");
    cr_assert_eq(*actual.tensor_scale, bits_of_float(supplied));

    both.tensor.spec = spec_named("mxfp4:block=16");
    FAILS(fpjit_quantize(context, &x, &q.tensor, &options, &error), FPJIT_ERROR_ARGUMENT,
          "rule=floor cannot choose");
    fpjit_tensor planeless = tensor_new("nvfp4:tensor_scale=no", COLUMNS, ROWS);
    options.transpose = &planeless;
    FAILS(fpjit_quantize(context, &x, &q.tensor, &options, &error), FPJIT_ERROR_ARGUMENT,
          "no plane for the supplied tensor scale");
    matrix_free(&actual);
    matrix_free(&expected);
    fpjit_tensor *made[] = {&x, &q.tensor, &both.tensor, &alone.tensor, &planeless};
    for (size_t i = 0; i < COUNT_OF(made); i++)
        fpjit_tensor_free(made[i]);
}

Test(shapes, a_tensor_with_a_supplied_tensor_scale_has_a_type_in_ir_text)
{
    static const char written[] = "int4:block=4,zeros=supplied,tensor_scale=supplied";
    float scale = 0.5F, tensor_scale = 3, y[4] = {1};
    fpjit_tensor q = tensor_on("int4:block=4", 1, 4, (uint8_t[]){0x21, 0xf7}, &scale),
                 values = tensor_on("f32", 1, 4, y, NULL);
    q.zeros = (fpjit_plane){&(int8_t){1}, 1};
    q.tensor_scale = (fpjit_plane){&tensor_scale, sizeof tensor_scale};
    spec type = tensor_type(&q), parsed = must_parse(written);
    cr_assert(strcmp(spec_spell(&type).text, written) == 0 && spec_equal(&type, &parsed));

    char program[200];
    snprintf(program, sizeof program, "%%q = input %s\n%%y = cast %%q to f32\noutput %%y", written);
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_prepare_options options = {.size = sizeof options, .device = context_device(context)};
    fpjit_kernel *kernel = NULL;
    OK(fpjit_prepare(context, graph, &options, &kernel, &error));
    OK(fpjit_call(context, kernel, &(fpjit_arguments){sizeof(fpjit_arguments), &q, &values, 1, 1},
                  &error));
    cr_assert(y[0] == 0 && y[1] == 1.5F && y[2] == 9 && y[3] == -3);
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
}

Test(shapes, draws_follow_the_index_past_two_to_the_32)
{
    /* One value in 4096 rounds up, so a block's maximum tells of its draws. */
    enum { ROWS = 65540, COLUMNS = 65536, BLOCK = 2048, BLOCKS = COLUMNS / BLOCK };
    /* Only the last rows are checked, and the test driver would take an hour over the rest. */
    setenv("TEST_DRIVER_LAST_BLOCKS", "1024", 1);
    fpjit_graph *graph =
        must_parse_graph("%x = input f32\n%q = cast %x to int8:round=stochastic,rbits=12\n"
                         "%m = block_max %q over 2048\noutput %m");
    fpjit_tensor x = tensor_on("f32", ROWS, COLUMNS, NULL, NULL),
                 m = tensor_new("f32", ROWS, BLOCKS);
    x.codes = (fpjit_plane){&(float){0x1p-12F}, sizeof(float), 0, FPJIT_LAYOUT_STRIDED};
    fpjit_prepare_options options = {.size = sizeof options, .device = context_device(context)};
    fpjit_arguments arguments = {sizeof arguments, &x, &m, 1, 1, .seed = &(uint64_t){9}};
    fpjit_kernel *kernel = NULL;
    OK(fpjit_prepare(context, graph, &options, &kernel, &error));
    OK(fpjit_call(context, kernel, &arguments, &error));
    for (uint64_t block = (uint64_t)(ROWS - 8) * BLOCKS; block < (uint64_t)ROWS * BLOCKS; block++) {
        bool any = false;
        for (uint64_t i = block * BLOCK; i < (block + 1) * BLOCK; i++)
            any = any || reference_random(9, i) >> 20 == 4095;
        cr_assert_eq(((float *)m.codes.data)[block], any);
    }
    fpjit_tensor_free(&m);
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
}
