/* The manual's C examples, each among the names that it takes for granted. */
#include "files/checks.h"
#include "fpjit_sweep.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static char directory[] = "/tmp/fpjit-manual-XXXXXX";
static fpjit_context *context;
static fpjit_spec *f32, *bf16, *e4m3, *mxfp4;
static fpjit_tensor q;
static fpjit_error error;
static const int64_t rows = 32, columns = 64;

static void set_up(void)
{
    cr_assert(mkdtemp(directory) && chdir(directory) == 0);
    fpjit_context_options options = {.size = sizeof options, .no_disk_cache = true};
    OK(fpjit_context_create(&options, &context, &error));
    OK(fpjit_spec_parse("f32", &f32, &error));
    OK(fpjit_spec_parse("bf16", &bf16, &error));
    OK(fpjit_spec_parse("e4m3", &e4m3, &error));
    OK(fpjit_spec_parse("mxfp4", &mxfp4, &error));
}

static void clean_up(void)
{
    fpjit_tensor_free(&q);
    fpjit_spec *specs[] = {f32, bf16, e4m3, mxfp4};
    for (size_t i = 0; i < 4; i++)
        fpjit_spec_free(specs[i]);
    fpjit_context_free(context);
    rmdir(directory);
}

TestSuite(manual, .init = set_up, .fini = clean_up);

static fpjit_tensor filled(int64_t height, int64_t width, float value)
{
    static float memory[1 << 16], *next = memory;
    size_t count = (size_t)(height * width);
    fpjit_tensor t = {sizeof t, f32, height, width, {next, count * sizeof value}};
    while (count--)
        *next++ = value;
    return t;
}

/* The examples check no status, but a failure leaves its mark on `error`. */
static void expect_all(const fpjit_tensor *t, float value)
{
    OK(error.status);
    fpjit_tensor decoded = filled(t->rows, t->columns, 0);
    OK(fpjit_dequantize(context, t, &decoded, NULL, &error));
    for (int64_t i = 0; i < t->rows * t->columns; i++)
        cr_assert_eq(((float *)decoded.codes.data)[i], value);
}

static void save_model(const char *path)
{
    fpjit_tensor t = filled(rows, columns, 3);
    fpjit_file_entry entry = {sizeof entry, "wte.weight", 2, (int64_t[]){rows, columns}, "F32", &t};
    OK(fpjit_file_save(path, &entry, 1, NULL, &error));
}

Test(manual, readme)
{
    fpjit_spec *novel = NULL;
    fpjit_tensor weights = filled(rows, columns, 3), activations = filled(2, columns, 1),
                 product = filled(2, rows, 0);
#include "README-1.inc"
    expect_all(&product, 192);
    fpjit_spec_free(novel);
}

Test(manual, batch)
{
    fpjit_tensor a = filled(128, 64, 1), w = filled(256, 64, 2), c = filled(128, 32, 0);
#include "c-api-1.inc"
    expect_all(&c, 128);
}

Test(manual, prepack)
{
    fpjit_tensor weights = filled(columns, rows, 3), x = filled(1, columns, 1),
                 y = filled(1, rows, 0);
#include "c-api-2.inc"
    expect_all(&y, 192);
}

Test(manual, graph)
{
    fpjit_kernel *kernel = NULL;
#include "c-api-3.inc"
    OK(error.status);
    cr_expect_not_null(fpjit_kernel_schedule(kernel, 0));
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
}

Test(manual, experts)
{
    static const char text[] = "%x = input f32; %w = input f32; %y = gemm %x, %w.T; output %y";
    fpjit_graph *graph = NULL;
    fpjit_kernel *kernel = NULL;
    OK(fpjit_graph_parse(text, sizeof text - 1, &graph, &error));
    fpjit_tensor x = filled(4, 64, 1), w = filled(512, 64, 2), y = filled(4, 64, 0);
#include "c-api-4.inc"
    expect_all(&y, 128);
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
}

Test(manual, files)
{
    save_model("model.safetensors");
#include "files-1.inc"
    OK(error.status);
    OK(fpjit_file_open("small.safetensors", NULL, &file, &error));
    OK(fpjit_file_entry_at(file, 0, &entry, &error));
    cr_expect_str_eq(fpjit_spec_text(entry.tensor->spec), fpjit_spec_text(mxfp4));
    expect_all(entry.tensor, 3);
    fpjit_file_close(file);
    cr_expect(unlink("model.safetensors") == 0 && unlink("small.safetensors") == 0);
}

Test(manual, gpu)
{
    const fpjit_device first_gpu = {FPJIT_CUDA, 0}, host = {FPJIT_CPU};
    fpjit_tensor threes = filled(rows, columns, 3), narrowed, there, back, x;
    OK(fpjit_tensor_allocate(&narrowed, sizeof narrowed, bf16, rows, columns, &error));
    OK(fpjit_quantize(context, &threes, &narrowed, NULL, &error));
    OK(fpjit_tensor_clone(first_gpu, &there, sizeof there, &narrowed, NULL, &error));
    void *device_pointer = there.codes.data;
    fpjit_stream stream = NULL;
#include "gpu-1.inc"
    OK(error.status);
    OK(fpjit_tensor_clone(host, &back, sizeof back, &q, stream, &error));
    expect_all(&back, 3);
    fpjit_tensor_free(&narrowed);
    fpjit_tensor_free(&there);
    fpjit_tensor_free(&back);
}

Test(manual, sweep)
{
    cr_assert_eq(mkdir("model", 0700), 0);
    save_model("model/model.safetensors");
#include "sweep-1.inc"
    OK(error.status);
    cr_expect(strstr(table, "block="), "%s", table);
    fpjit_free(table);
    fpjit_sweep_free(sweep);
    cr_expect(unlink("model/model.safetensors") == 0 && rmdir("model") == 0);
}

Test(manual, scaling)
{
    fpjit_scaling *state = NULL;
    fpjit_tensor x = filled(rows, columns, 3);
#include "training-1.inc"
    expect_all(&q, 3);
    fpjit_scaling_free(state);
}
