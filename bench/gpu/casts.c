/* Casts whose wider side is 256 MB, beside a device copy that moves as many bytes in all. */
#include "gpu_bench.h"

#include <stdio.h>

enum { COLUMNS = 8192, WIDER_BYTES = 256 << 20 };
static const uint64_t seed = 7;

typedef struct cast_row {
    const char *from, *to;
    bool transposes;
    double target;
} cast_row;

static const cast_row rows[] = {
    {"f32", "e4m3", false, 0.85},
    {"bf16", "e4m3", false, 0.85},
    {"bf16", "e5m2", false, 0.85},
    {"f32", "mxfp8", false, 0.85},
    {"bf16", "mxfp8", false, 0.85},
    {"bf16", "mxfp8:block=32x1", false, 0.85},
    {"bf16", "e4m3:block=128", false, 0.85},
    {"bf16", "e4m3:block=128x128", false, 0.85},
    {"bf16", "e4m3:block=row", false, 0.85},
    {"f32", "e2m1", false, 0.85},
    {"bf16", "mxfp4", false, 0.85},
    {"f32", "mxfp6", false, 0.85},
    {"f32", "e3m1:bias=5", false, 0.85},
    {"bf16", "e3m3:nan=fnuz", false, 0.85},
    {"f32", "int3", false, 0.85},
    {"bf16", "e2m1:block=16,scale=e4m3", false, 0.85},
    {"e4m3", "bf16", false, 0.85},
    {"mxfp4", "bf16", false, 0.85},
    {"mxfp6", "f32", false, 0.85},
    {"f32", "e4m3", true, 0.85},
    {"bf16", "e4m3", true, 0.85},
    {"bf16", "mxfp4", true, 0.85},
    {"bf16", "nvfp4", false, 0.5},
    /* These read their input twice, or are bound by arithmetic, and have no target. */
    {"bf16", "e4m3:block=tensor", false, 0},
    {"f32", "e4m3:round=stochastic", false, 0},
};

typedef struct cast {
    const bench_rig *rig;
    fpjit_tensor from, to;
} cast;

static void cast_run(void *argument)
{
    const cast *c = argument;
    fpjit_cast_options options = {.size = sizeof options, .seed = &seed};
    fpjit_error error;
    insist_ok(fpjit_quantize(c->rig->context, &c->from, &c->to, &options, &error), &error);
}

static void copy_run(void *argument)
{
    const cast *c = argument;
    INSIST_CUDA(c->rig->driver->cuMemcpyAsync(
        (CUdeviceptr)c->to.codes.data, (CUdeviceptr)c->from.codes.data, c->from.codes.bytes, NULL));
}

static bool same_bytes(const fpjit_plane *a, const fpjit_plane *b)
{
    return a->bytes == 0 || memcmp(a->data, b->data, a->bytes) == 0;
}

static void check_against_cpu(const cast *c, const char *label)
{
    fpjit_tensor found = brought_home(&c->to);
    cast at_home = {c->rig, brought_home(&c->from),
                    blank_tensor(fpjit_spec_text(found.spec), found.rows, found.columns)};
    cast_run(&at_home);
    insist(same_bytes(&found.codes, &at_home.to.codes) &&
                   same_bytes(&found.scales, &at_home.to.scales)
               ? NULL
               : "the GPU's bytes are not the CPU's",
           label);
    fpjit_tensor_free(&found);
    fpjit_tensor_free(&at_home.from);
    fpjit_tensor_free(&at_home.to);
}

static void measure(const bench_rig *rig, const cast_row *row, const char *label)
{
    print_heading("Casts of 256 MB", "copy ms", false);
    int wider_bits =
        (int)max64(must_parse(row->from).element.bits, must_parse(row->to).element.bits);
    extent shape = {WIDER_BYTES / COLUMNS * 8 / wider_bits / rig->shrinkage,
                    COLUMNS / rig->shrinkage};
    extent result = extent_flipped(shape, row->transposes);
    cast c = {rig, gpu_random(rig, row->from, shape.rows, shape.columns),
              gpu_blank(row->to, result.rows, result.columns)};
    c.from.transposed = row->transposes;

    int64_t bytes =
        (int64_t)(c.from.codes.bytes + c.from.scales.bytes + c.to.codes.bytes + c.to.scales.bytes);
    cast copy = {rig, gpu_blank("uint8", 1, bytes / 2), gpu_blank("uint8", 1, bytes / 2)};
    contender pair[2] = {{cast_run, &c}, {copy_run, &copy}};
    gpu_race(rig, pair, 2);
    check_against_cpu(&c, label);
    print_ratio(label, 0, pair[0].median_seconds, pair[1].median_seconds, row->target);
    fpjit_tensor *tensors[] = {&c.from, &c.to, &copy.from, &copy.to};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        fpjit_tensor_free(tensors[i]);
}

void bench_gpu_casts(const bench_rig *rig)
{
    for (const cast_row *row = rows; row < rows + COUNT_OF(rows); row++) {
        char label[100];
        snprintf(label, sizeof label, "cast %s to %s%s", row->from, row->to,
                 row->transposes ? ", transposed" : "");
        if (!is_wanted(rig, label))
            continue;
        extent shape = {COLUMNS, COLUMNS};
        if (rig->task == TIME)
            measure(rig, row, label);
        else
            inspect_row(rig, &(inspected){row->from, NULL, row->to, .m = COLUMNS, COLUMNS,
                                          .transposes = row->transposes, row->target,
                                          bits_per_value(row->from, shape) +
                                              bits_per_value(row->to, shape)});
    }
}
