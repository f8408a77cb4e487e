/* What fpjit_export makes, and contexts that take their kernels from it. */
#include "products.h"

#include "runtime/bundle.h"

#include <stdio.h>
#include <stdlib.h>

#define LAYER "%x = input bf16; %w = input mxfp4; %y = gemm %x, %w.T; output %y"

static fpjit_error error;
static char *bytes;
static size_t length;

static void free_bundle(void)
{
    fpjit_free(bytes);
}

TestSuite(bundles, .fini = free_bundle);

static fpjit_context *exporting(const char *targets)
{
    fpjit_context *context = NULL;
    fpjit_context_options o = {sizeof o, 1, .no_disk_cache = true, .export_targets = targets};
    OK(fpjit_context_create(&o, &context, &error));
    return context;
}

static void finish(fpjit_context *context)
{
    OK(fpjit_export(context, "made", FPJIT_EXPORT_BUNDLE, &bytes, &length, &error));
    fpjit_context_free(context);
}

static fpjit_status open_bundle(const char *cpu, fpjit_context **context)
{
    fpjit_context_options o = {sizeof o, 2, .cpu = cpu, .bundle = bytes, .bundle_bytes = length};
    return fpjit_context_create(&o, context, &error);
}

/* The best first. */
static const char *runnable(int place)
{
    bool runs_here = false;
    const char *name = NULL;
    for (size_t i = 0; (name = fpjit_cpu_name(i, &runs_here)); i++)
        if (runs_here && !strstr(name, "-on-") && place-- == 0)
            break;
    return name;
}

static void export_layer(fpjit_context *context, int64_t rows)
{
    fpjit_tensor inputs[] = {tensor_on("bf16", rows, 256, NULL, NULL),
                             tensor_on("mxfp4", 256, 256, NULL, NULL)};
    fpjit_prepare_options o = {sizeof o, .inputs = inputs, .input_count = 2};
    OK(fpjit_export_program(context, "layer", LAYER, strlen(LAYER), &o, &error));
}

/* Casts, a transpose, prepacking and products, by one-line calls. */
static digest do_work(fpjit_context *context)
{
    dice d = {1};
    fpjit_tensor x = tensor_normal(&d, 70, 64), q = tensor_new("if4", 70, 64),
                 y = tensor_new("f32", 70, 70), b;
    fpjit_prepacked *prepacked = NULL;
    OK(fpjit_quantize(context, &x, &q, NULL, &error));
    q.transposed = true;
    OK(fpjit_prepack(context, &q, NULL, &prepacked, &error));
    OK(fpjit_prepacked_tensor(prepacked, &b, sizeof b, &error));
    OK(fpjit_matmul(context, &x, &b, &y, NULL, &error));
    digest found = digest_extend((digest){0}, y.codes.data, y.codes.bytes);
    fpjit_prepacked_free(prepacked);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
    fpjit_tensor_free(&y);
    return found;
}

Test(bundles, each_target_gives_the_compilers_bits_and_the_best_is_chosen)
{
    if (!runnable(1))
        cr_skip_test("this CPU runs only one instruction set");
    char targets[80];
    snprintf(targets, sizeof targets, "%s,%s", runnable(1), runnable(0));
    fpjit_context *context = exporting(targets);
    do_work(context);
    finish(context);
    for (int place = 0; place < 2; place++) {
        context = must_create_context(runnable(place), 1);
        digest expected = do_work(context);
        fpjit_context_free(context);
        OK(open_bundle(place ? runnable(place) : NULL, &context));
        cr_expect(digest_equal(do_work(context), expected));
        fpjit_context_info info = context_facts(context);
        cr_expect_str_eq(info.cpu, runnable(place));
        cr_expect(info.compiles == 0 && info.disk_hits == 0 && info.bundle_hits >= 2);
        fpjit_context_free(context);
    }
}

Test(bundles, tuned_schedules_ship_and_the_nearest_shape_is_taken)
{
    static const char tuned[] =
        "wide:tile=1x16,depth=192,slice=64,block=64x128,split=rows,panel=64,unroll=2";
    char table[400];
    snprintf(table, sizeof table,
             "fpjit-tuning 1\ntarget=%s model=another threads=64 a=bf16 a_along=k "
             "b=e2m1:block=32x1,scale=e8m0 "
             "b_along=k acc=default promote=0 shape=512x256x256 schedule=%s\n",
             runnable(0), tuned);
    fpjit_context *context = exporting(runnable(0));
    OK(fpjit_tuning_import(context, table, strlen(table), NULL, &error));
    export_layer(context, 1);
    export_layer(context, 512);
    finish(context);
    OK(open_bundle(NULL, &context));
    for (int rows = 2; rows < 5000; rows *= 1000) {
        example *e = example_create(context, "bf16", "mxfp4", "", (extent){rows, 256}, 256);
        cr_expect_eq(strcmp(example_schedule(context, e, 0).text, tuned) == 0, rows > 2);
        example_free(e);
    }
    fpjit_context_free(context);
}

Test(bundles, what_it_lacks_is_named)
{
    fpjit_context *context = exporting(runnable(0));
    export_layer(context, 1);
    finish(context);
    fpjit_tensor x = tensor_new("bf16", 32, 32), w = tensor_new("mxfp4", 32, 32);
    if (runnable(1)) {
        OK(open_bundle(runnable(1), &context));
        FAILS(fpjit_quantize(context, &x, &w, NULL, &error), FPJIT_ERROR_NOT_FOUND,
              "has no target for");
        fpjit_context_free(context);
    }
    OK(open_bundle(NULL, &context));
    FAILS(fpjit_quantize(context, &x, &w, NULL, &error), FPJIT_ERROR_NOT_FOUND,
          "no kernel for this program");
    fpjit_graph *graph = must_parse_graph(LAYER);
    fpjit_kernel *kernel = NULL;
    fpjit_prepare_options o = {sizeof o, .inputs = (fpjit_tensor[]){turned(x), w},
                               .input_count = 2};
    FAILS(fpjit_prepare(context, graph, &o, &kernel, &error), FPJIT_ERROR_NOT_FOUND,
          "input x is bf16, transposed");
    o = (fpjit_prepare_options){sizeof o, .schedule = "wide"};
    FAILS(fpjit_prepare(context, graph, &o, &kernel, &error), FPJIT_ERROR_NOT_FOUND,
          "not for this schedule");
    fpjit_graph_free(graph);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&w);
    fpjit_context_free(context);
}

Test(bundles, a_damaged_one_is_refused)
{
    fpjit_context *context = exporting(runnable(0));
    export_layer(context, 1);
    finish(context);
    for (size_t at = 0; at < length; at += at < 100 ? 1 : 97) {
        bytes[at] ^= 4;
        cr_assert_neq(open_bundle(NULL, &context), FPJIT_OK, "byte %zu", at);
        bytes[at] ^= 4;
    }
    bundle_header *header = (bundle_header *)bytes;
    size_t start = offsetof(bundle_header, target_count);
    header->fingerprint[0] ^= 1;
    header->checksum = digest_extend((digest){0}, bytes + start, length - start);
    FAILS(open_bundle(NULL, &context), FPJIT_ERROR_UNSUPPORTED, "another version");
    length--;
    FAILS(open_bundle(NULL, &context), FPJIT_ERROR_FILE, "should have");
}

Test(bundles, mistakes_in_exporting_are_named)
{
    fpjit_context *context = NULL;
    fpjit_context_options o = {sizeof o, .export_targets = "aarch64,z80"};
    FAILS(fpjit_context_create(&o, &context, &error), FPJIT_ERROR_ARGUMENT, "z80");
    context = must_create_context(NULL, 1);
    FAILS(fpjit_export(context, "made", FPJIT_EXPORT_BUNDLE, &bytes, &length, &error),
          FPJIT_ERROR_ARGUMENT, "export_targets");
    fpjit_context_free(context);
    context = exporting("x86-64-v3,aarch64");
    FAILS(fpjit_export_program(context, "a-b", LAYER, strlen(LAYER), NULL, &error),
          FPJIT_ERROR_ARGUMENT, "a-b");
    static const char copy[] = "%x = input f32; output %x", other[] = "%y = input f32; output %y";
    OK(fpjit_export_program(context, "copy", copy, sizeof copy - 1, NULL, &error));
    FAILS(fpjit_export_program(context, "copy", other, sizeof other - 1, NULL, &error),
          FPJIT_ERROR_ARGUMENT, "already exported");
    FAILS(fpjit_export(context, "made", FPJIT_EXPORT_OBJECT, &bytes, &length, &error),
          FPJIT_ERROR_ARGUMENT, "architecture");
    fpjit_context_free(context);
}
