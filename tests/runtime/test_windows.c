/* Slices, prepared batches and gathers. The values are small integers, so every sum is exact. */
#include "gpu/rig.h"

#include "fixture.h"

#include <stdio.h>
#include <stdlib.h>

TestSuite(windows, .init = set_up, .fini = clean_up);

static bool is_on_gpu(void)
{
    return context_device(context).kind != FPJIT_CPU;
}

static fpjit_tensor moved(fpjit_device device, fpjit_tensor t)
{
    fpjit_tensor copy;
    OK(fpjit_tensor_clone(device, &copy, sizeof copy, &t, NULL, &error));
    OK(fpjit_synchronize(context_device(context), NULL, &error));
    return copy;
}

/* On the tested device. Each run of 16 has a 4, and each row a size of its own. */
static fpjit_tensor integers(const char *written, int64_t rows, int64_t columns)
{
    static dice d = {1};
    fpjit_tensor x = tensor_new("f32", rows, columns), q = tensor_new(written, rows, columns);
    for (int64_t i = 0; i < rows * columns; i++)
        ((float *)x.codes.data)[i] =
            (float)((i % 16 ? roll(&d, -3, 3) : 4) * (1 << i / columns % 3));
    fpjit_context *cpu = must_create_context(NULL, 1);
    OK(fpjit_quantize(cpu, &x, &q, NULL, &error));
    fpjit_context_free(cpu);
    fpjit_tensor there = moved(context_device(context), q);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
    return there;
}

static double *values_of(fpjit_tensor t)
{
    fpjit_tensor here = moved(the_host, t);
    double *values = tensor_values(&here);
    fpjit_tensor_free(&here);
    return values;
}

static fpjit_status cut(fpjit_tensor t, extent start, extent size, fpjit_tensor *piece)
{
    return fpjit_tensor_slice(&t, start.rows, size.rows, start.columns, size.columns, piece,
                              sizeof *piece, &error);
}

/* ---- Slices ---- */

static void expect_part(const double *found, extent start, extent size, const double *whole,
                        int64_t columns, const char *subject)
{
    for (int64_t row = 0; row < size.rows; row++)
        expect_numbers(found + row * size.columns,
                       whole + (start.rows + row) * columns + start.columns, (size_t)size.columns,
                       subject);
}

Test(windows, a_slice_has_its_part_of_the_values_or_is_refused)
{
    static const char *const specs[] = {"int3", "nvfp4", "uint4:block=8x16,rule=minmax",
                                        "int8:block=row,rotate=16", "mx6"};
    enum { SIDE = 64 };
    dice d = {2};
    for (size_t i = 0; i < 2 * COUNT_OF(specs); i++) {
        fpjit_tensor t = integers(specs[i / 2], SIDE, SIDE), piece;
        t.transposed = i % 2;
        double *whole = values_of(t);
        int taken = 0, refused = 0;
        for (int turn = 0; turn < (is_on_gpu() ? 20 : 300); turn++) {
            int grain = turn % 2 ? 16 : 1 << roll(&d, 0, 3), steps = SIDE / grain;
            int top = roll(&d, 0, steps - 1), left = roll(&d, 0, steps - 1);
            extent start = {top * (int64_t)grain, left * (int64_t)grain},
                   size = {roll(&d, 1, steps - top) * (int64_t)grain,
                           roll(&d, 1, steps - left) * (int64_t)grain};
            fpjit_status status = cut(t, start, size, &piece);
            refused += status == FPJIT_ERROR_SHAPE;
            if (status == FPJIT_ERROR_SHAPE && grain < 16)
                continue;
            OK(status);
            fpjit_tensor y = integers("f32", size.rows, size.columns);
            OK(fpjit_dequantize(context, &piece, &y, NULL, &error));
            double *found = values_of(y);
            expect_part(found, start, size, whole, SIDE, specs[i / 2]);
            free(found);
            fpjit_tensor_free(&y);
            taken++;
        }
        cr_expect(taken > 0 && refused > 0, "%s: %d and %d", specs[i / 2], taken, refused);
        free(whole);
        fpjit_tensor_free(&t);
    }
}

Test(windows, writing_a_slice_changes_nothing_else)
{
    fpjit_tensor t = integers("mxfp4", 6, 128), x = integers("f32", 2, 64), piece;
    double *expected = values_of(t), *written = values_of(x);
    for (int row = 0; row < 2; row++)
        memcpy(expected + (3 + row) * 128L + 32, written + row * 64L, 64 * sizeof *written);
    OK(cut(t, (extent){3, 32}, (extent){2, 64}, &piece));
    OK(fpjit_quantize(context, &x, &piece, NULL, &error));
    double *found = values_of(t);
    expect_numbers(found, expected, 6L * 128, "the whole");
    free(found);
    free(expected);
    free(written);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&t);
}

Test(windows, a_slice_that_shares_a_scale_or_a_byte_is_read_only)
{
    static const char *const specs[] = {"nvfp4", "int8:block=32", "int3"};
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        int64_t columns = i ? 5 : 16;
        fpjit_tensor t = integers(specs[i], 4, 64), x = integers("f32", 1, columns), piece;
        OK(cut(t, (extent){1, 0}, (extent){1, columns}, &piece));
        FAILS(fpjit_quantize(context, &x, &piece, NULL, &error), FPJIT_ERROR_ARGUMENT, "read-only");
        OK(cut(piece, (extent){0}, (extent){1, columns}, &piece));
        cr_expect(piece.is_read_only);
        fpjit_tensor_free(&x);
        fpjit_tensor_free(&t);
    }
}

Test(windows, a_slice_names_what_it_would_cut)
{
    fpjit_tensor t = tensor_new("mxfp4", 4, 64), piece;
    FAILS(cut(t, (extent){0, 16}, (extent){1, 32}, &piece), FPJIT_ERROR_SHAPE,
          "32 columns from 16 would cut a block");
    FAILS(cut(t, (extent){0, 1}, (extent){1, 2}, &piece), FPJIT_ERROR_SHAPE, "inside a byte");
    FAILS(cut(t, (extent){3, 0}, (extent){2, 64}, &piece), FPJIT_ERROR_SHAPE, "within its 4");
    FAILS(cut(t, (extent){-1, 0}, (extent){1, 64}, &piece), FPJIT_ERROR_SHAPE, "within its 4");
    FAILS(cut(t, (extent){INT64_MAX, 0}, (extent){INT64_MAX, 1}, &piece), FPJIT_ERROR_SHAPE,
          "within");
    fpjit_tensor_free(&t);
}

/* ---- Batches ---- */

static const int32_t *indexes_on_device(const int32_t *indexes, size_t count, fpjit_tensor *owner)
{
    *owner = moved(context_device(context), tensor_on("f32", 1, (int64_t)count, indexes, NULL));
    return owner->codes.data;
}

/* N x K, as a layer's weights are. */
static fpjit_tensor prepack(fpjit_tensor w, fpjit_prepacked **owner)
{
    w.transposed = true;
    OK(fpjit_prepack(context, &w, NULL, owner, &error));
    OK(fpjit_prepacked_tensor(*owner, &w, sizeof w, &error));
    w.transposed = false;
    return w;
}

static fpjit_kernel *prepare(const char *program, const fpjit_arguments *a)
{
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_kernel *kernel = NULL;
    fpjit_prepare_options o = {sizeof o,         context_device(context), a->inputs,
                               a->outputs,       a->input_count,          a->output_count,
                               .batch = a->batch};
    OK(fpjit_prepare(context, graph, &o, &kernel, &error));
    fpjit_graph_free(graph);
    return kernel;
}

/* The last window is the output's. */
static void expect_products(fpjit_tensor a, fpjit_tensor w, fpjit_tensor y, int count,
                            const fpjit_window windows[3], const int32_t *indexes)
{
    double *left = values_of(a), *right = values_of(w), *found = values_of(y);
    int64_t rows = windows[0].rows ? windows[0].rows : a.rows;
    int64_t depth = windows[0].columns ? windows[0].columns : a.columns;
    const int64_t widths[] = {a.columns, w.columns, y.columns};
    for (int member = 0; member < count; member++) {
        int64_t starts[3];
        for (int i = 0; i < 3; i++)
            starts[i] = (i == 1 ? indexes[member] : member) *
                        (windows[i].row_step * widths[i] + windows[i].column_step);
        for (int64_t i = 0; i < rows * windows[1].rows; i++) {
            int64_t m = i / windows[1].rows, n = i % windows[1].rows;
            double sum = 0;
            for (int64_t k = 0; k < depth; k++)
                sum += left[starts[0] + m * a.columns + k] * right[starts[1] + n * w.columns + k];
            cr_assert_eq(found[starts[2] + m * y.columns + n], sum, "member %d, entry %d", member,
                         (int)i);
        }
    }
    free(left);
    free(right);
    free(found);
}

static void run_in_one_launch(const fpjit_kernel *kernel, const fpjit_arguments *a)
{
    const test_driver_controls *driver =
        is_on_gpu() && getenv("TEST_DRIVER_GPUS") ? test_driver_open() : NULL;
    OK(fpjit_synchronize(context_device(context), NULL, &error));
    int before = driver ? driver->launches : 0;
    OK(fpjit_call(context, kernel, a, &error));
    OK(fpjit_synchronize(context_device(context), NULL, &error));
    if (driver)
        cr_expect_eq(driver->launches - before, 1);
}

Test(windows, heads_read_a_growing_cache_through_one_kernel)
{
    enum { HEADS = 4, SIZE = 64, CAPACITY = 70 };
    static const int32_t shared[HEADS] = {0, 0, 1, 1};
    fpjit_tensor inputs[] = {integers("bf16", 3, (int64_t)HEADS * SIZE),
                             integers("mxfp4", CAPACITY, 2L * SIZE)};
    fpjit_tensor y = integers("f32", (int64_t)HEADS * 3, CAPACITY), held;
    fpjit_window windows[] = {{.columns = SIZE, .column_step = SIZE},
                              {CAPACITY, SIZE, 0, SIZE, indexes_on_device(shared, HEADS, &held)},
                              {3, CAPACITY, 3}};
    fpjit_batch batch = {sizeof batch, HEADS, windows, windows + 2};
    fpjit_arguments a = {sizeof a, inputs, &y, 2, 1, .batch = &batch};
    fpjit_kernel *kernel =
        prepare("%q = input bf16; %k = input mxfp4; %s = gemm %q, %k.T; output %s", &a);
    for (int length = 1; length <= CAPACITY; length += 23) {
        windows[1].rows = windows[2].columns = length;
        run_in_one_launch(kernel, &a);
        expect_products(inputs[0], inputs[1], y, HEADS, windows, shared);
    }
    fpjit_kernel_free(kernel);
    for (fpjit_tensor **t = (fpjit_tensor *[]){inputs, inputs + 1, &y, &held, NULL}; *t; t++)
        fpjit_tensor_free(*t);
}

Test(windows, indexes_choose_among_experts_prepacked_or_not)
{
    enum { EXPERTS = 3, TOKENS = 4, N = 64, K = 128 };
    static const int32_t chosen[TOKENS] = {2, 0, 2, 1};
    static const char *const specs[] = {"mxfp4", "mx6"};
    for (int turn = 0; turn < 6; turn++) {
        int rows = turn % 3 == 2 ? 40 : 1;
        fpjit_tensor w = integers(specs[turn / 3], (int64_t)EXPERTS * N, K),
                     y = integers("f32", (int64_t)TOKENS * rows, N), held;
        fpjit_prepacked *owner = NULL;
        fpjit_tensor inputs[] = {integers("bf16", (int64_t)TOKENS * rows, K),
                                 turn % 3 ? prepack(w, &owner) : w};
        fpjit_window windows[] = {{rows, 0, rows},
                                  {N, 0, N, 0, indexes_on_device(chosen, TOKENS, &held)},
                                  {rows, 0, rows}};
        fpjit_batch batch = {sizeof batch, TOKENS, windows, windows + 2};
        fpjit_arguments a = {sizeof a, inputs, &y, 2, 1, .batch = &batch};
        char program[100];
        snprintf(program, sizeof program,
                 "%%x = input bf16; %%w = input %s; %%y = gemm %%x, %%w.T; output %%y",
                 specs[turn / 3]);
        fpjit_kernel *kernel = prepare(program, &a);
        run_in_one_launch(kernel, &a);
        expect_products(inputs[0], w, y, TOKENS, windows, chosen);
        fpjit_kernel_free(kernel);
        fpjit_prepacked_free(owner);
        for (fpjit_tensor **t = (fpjit_tensor *[]){inputs, &w, &y, &held, NULL}; *t; t++)
            fpjit_tensor_free(*t);
    }
}

/* Each member has a tensor scale, a softmax and values in the workspace of its own. */
Test(windows, a_batch_of_several_passes_equals_its_members_one_by_one)
{
    static const char program[] = "%q = input f32; %k = input f32\n"
                                  "%s = gemm(cast(%q, e4m3:block=tensor), %k.T) / 256\n"
                                  "%y = gemm(exp(%s - block_max(%s, row)), %k); output %y";
    enum { HEADS = 3, SIZE = 32 };
    fpjit_tensor inputs[] = {integers("f32", (int64_t)HEADS * 5, SIZE),
                             integers("f32", 19, (int64_t)HEADS * SIZE)};
    fpjit_tensor y = integers("f32", 5, (int64_t)HEADS * SIZE),
                 alone = integers("f32", 5, (int64_t)HEADS * SIZE), parts[3];
    fpjit_window across = {.columns = SIZE, .column_step = SIZE},
                 windows[] = {{5, 0, 5}, across, across};
    fpjit_batch batch = {sizeof batch, HEADS, windows, windows + 2};
    fpjit_arguments a = {sizeof a, inputs, &y, 2, 1, .batch = &batch};
    fpjit_kernel *kernel = prepare(program, &a);
    OK(fpjit_call(context, kernel, &a, &error));
    for (int head = 0; head < HEADS; head++) {
        OK(cut(inputs[0], (extent){5L * head}, (extent){5, SIZE}, &parts[0]));
        OK(cut(inputs[1], (extent){0, (int64_t)SIZE * head}, (extent){19, SIZE}, &parts[1]));
        OK(cut(alone, (extent){0, (int64_t)SIZE * head}, (extent){5, SIZE}, &parts[2]));
        OK(fpjit_call(context, kernel, &(fpjit_arguments){sizeof a, parts, parts + 2, 2, 1},
                      &error));
    }
    double *found = values_of(y), *expected = values_of(alone);
    expect_numbers(found, expected, 5L * HEADS * SIZE, "attention");
    free(found);
    free(expected);
    fpjit_kernel_free(kernel);
    for (fpjit_tensor **t = (fpjit_tensor *[]){inputs, inputs + 1, &y, &alone, NULL}; *t; t++)
        fpjit_tensor_free(*t);
}

Test(windows, a_batch_that_would_go_astray_is_refused)
{
    static const char program[] = "%x = input f32; %y = cast %x to mxfp8; output %y";
    fpjit_tensor x = tensor_new("f32", 4, 64), y = tensor_new("mxfp8", 4, 64);
    fpjit_window from = {1, 0, 1}, to = from;
    fpjit_batch batch = {sizeof batch, 5, &from, &to};
    fpjit_arguments a = {sizeof a, &x, &y, 1, 1};
    fpjit_kernel *plain = prepare(program, &a);
    a.batch = &batch;
    FAILS(fpjit_call(context, plain, &a, &error), FPJIT_ERROR_ARGUMENT, "not prepared for a batch");
    fpjit_kernel *kernel = prepare(program, &a);
    FAILS(fpjit_call(context, kernel, &a, &error), FPJIT_ERROR_SHAPE, "1 rows from 4 do not lie");
    batch.count = 2;
    from.indexes = (const int32_t[]){3, 4};
    FAILS(fpjit_call(context, kernel, &a, &error), FPJIT_ERROR_SHAPE, "index 1 is 4");
    to.indexes = from.indexes = (const int32_t[]){3, 0};
    FAILS(fpjit_call(context, kernel, &a, &error), FPJIT_ERROR_ARGUMENT, "only an input");
    to = (fpjit_window){1};
    FAILS(fpjit_call(context, kernel, &a, &error), FPJIT_ERROR_BUFFER, "write over each other");
    to = from = (fpjit_window){.columns = 16, .column_step = 16};
    FAILS(fpjit_call(context, kernel, &a, &error), FPJIT_ERROR_SHAPE, "share scales");
    batch.count = 0;
    to = from = (fpjit_window){1, 0, 1};
    OK(fpjit_call(context, kernel, &a, &error));
    fpjit_kernel_free(plain);
    fpjit_kernel_free(kernel);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&y);
}

Test(windows, a_gather_reads_rows_of_plain_and_prepacked_tables)
{
    enum { ROWS = 150, COLUMNS = 96 };
    static const int32_t tokens[] = {149, 0, 64, 63, 17, 17, 128};
    static const char *const specs[] = {"bf16", "nvfp4", "uint4:block=32,rule=minmax", "if4"};
    fpjit_tensor held;
    const int32_t *indexes = indexes_on_device(tokens, COUNT_OF(tokens), &held);
    for (size_t i = 0; i < 2 * COUNT_OF(specs); i++) {
        fpjit_tensor w = integers(specs[i / 2], ROWS, COLUMNS),
                     y = integers("f32", COUNT_OF(tokens), COLUMNS);
        fpjit_prepacked *owner = NULL;
        fpjit_tensor table = i % 2 ? prepack(w, &owner) : w;
        OK(fpjit_gather(context, &table, indexes, &y, NULL, &error));
        double *whole = values_of(w), *found = values_of(y);
        for (size_t k = 0; k < COUNT_OF(tokens); k++)
            expect_numbers(found + k * COLUMNS, whole + (int64_t)tokens[k] * COLUMNS, COLUMNS,
                           specs[i / 2]);
        free(whole);
        free(found);
        fpjit_prepacked_free(owner);
        fpjit_tensor_free(&w);
        fpjit_tensor_free(&y);
    }
    fpjit_tensor_free(&held);
}

/* ---- Prepacked weights ---- */

#define LAYER "%x = input bf16; %w = input mxfp4; %y = gemm %x, %w.T; output %y"

Test(windows, prepacked_weights_are_cut_between_groups_of_lines)
{
    fpjit_prepacked *owner = NULL;
    fpjit_tensor w = integers("mxfp4", 200, 64), whole = prepack(w, &owner), plain;
    fpjit_tensor inputs[2] = {integers("bf16", 2, 64)}, y = integers("f32", 2, 70);
    FAILS(cut(whole, (extent){8}, (extent){64, 64}, &inputs[1]), FPJIT_ERROR_SHAPE,
          "group of prepacked");
    FAILS(cut(whole, (extent){0}, (extent){64, 32}, &inputs[1]), FPJIT_ERROR_SHAPE,
          "a prepacked line");
    OK(cut(whole, (extent){128}, (extent){70, 64}, &inputs[1]));
    OK(cut(w, (extent){128}, (extent){70, 64}, &plain));
    fpjit_arguments a = {sizeof a, inputs, &y, 2, 1};
    fpjit_kernel *kernel = prepare(LAYER, &a);
    OK(fpjit_call(context, kernel, &a, &error));
    expect_products(inputs[0], plain, y, 1, (fpjit_window[]){{0}, {70}, {0}}, (int32_t[]){0});
    fpjit_kernel_free(kernel);
    fpjit_prepacked_free(owner);
    for (fpjit_tensor **t = (fpjit_tensor *[]){inputs, &w, &y, NULL}; *t; t++)
        fpjit_tensor_free(*t);
}

Test(windows, weights_prepacked_for_another_use_are_refused_at_prepare_time)
{
    fpjit_prepacked *owner = NULL;
    fpjit_tensor w = integers("mxfp4", 64, 64),
                 inputs[] = {integers("bf16", 64, 64), prepack(w, &owner)};
    static const char *const cases[][2] = {
        {"%x = input bf16; %w = input mxfp4; %y = gemm %x, %w; output %y", "prepacked"},
        {"%x = input bf16; %w = input mxfp4; %y = gemm %w, %x; output %y", "prepacked"},
        {"%x = input bf16; %w = input nvfp4; %y = gemm %x, %w.T; output %y", "but the graph has"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        fpjit_graph *graph = must_parse_graph(cases[i][0]);
        fpjit_kernel *kernel = NULL;
        fpjit_prepare_options o = {sizeof o, context_device(context), inputs, .input_count = 2};
        FAILS(fpjit_prepare(context, graph, &o, &kernel, &error), FPJIT_ERROR_ARGUMENT,
              cases[i][1]);
        fpjit_graph_free(graph);
    }
    fpjit_prepacked_free(owner);
    fpjit_tensor_free(inputs);
    fpjit_tensor_free(&w);
}

/* ---- Workspaces ---- */

static size_t workspace_for(const fpjit_kernel *kernel, fpjit_tensor *inputs,
                            const int64_t sizes[4])
{
    fpjit_window windows[] = {{sizes[0], sizes[2]}, {sizes[1], sizes[2]}};
    fpjit_batch batch = {sizeof batch, sizes[3], windows, windows};
    size_t bytes = 0;
    OK(fpjit_kernel_workspace(
        kernel, &(fpjit_arguments){sizeof(fpjit_arguments), inputs, NULL, 2, .batch = &batch},
        &bytes, &error));
    return bytes;
}

Test(windows, no_smaller_shape_needs_a_larger_workspace)
{
    static const char *const programs[] = {
        LAYER,
        "%x = input bf16; %w = input mxfp4; %y = gemm cast(%x, int8:block=32), %w.T; output %y",
        ("%x = input bf16; %w = input mxfp4; %s = gemm %x, %w.T\n"
         "%y = cast(gemm(%s - block_max(%s, row), %w), nvfp4); output %y")};
    dice d = {3};
    for (size_t i = 0; i < 2 * COUNT_OF(programs); i++) {
        fpjit_tensor inputs[] = {tensor_on("bf16", i % 2 ? 1 : 512, 1024, NULL, NULL),
                                 tensor_on("mxfp4", 1024, 1024, NULL, NULL)};
        fpjit_window whole[2] = {{0}};
        fpjit_kernel *kernel = prepare(
            programs[i / 2],
            &(fpjit_arguments){.inputs = inputs,
                               .input_count = 2,
                               .batch = &(fpjit_batch){sizeof(fpjit_batch), 1, whole, whole}});
        for (int turn = 0; turn < 3000; turn++) {
            int64_t sizes[4];
            for (int k = 0; k < 4; k++)
                sizes[k] = roll(&d, 1, 1 << roll(&d, 0, k < 3 ? 13 : 3));
            size_t smaller = workspace_for(kernel, inputs, sizes);
            int side = roll(&d, 0, 3);
            sizes[side] += roll(&d, 1, (int)sizes[side]);
            cr_assert_leq(smaller, workspace_for(kernel, inputs, sizes),
                          "%s: %dx%dx%d, %d times, side %d", programs[i / 2], (int)sizes[0],
                          (int)sizes[1], (int)sizes[2], (int)sizes[3], side);
        }
        fpjit_kernel_free(kernel);
    }
}
