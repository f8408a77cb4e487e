/* What the probes found: a bit for each variant, kept with the GPU and in the disk cache. */
#include "codegen/cuda/mma.h"
#include "runtime/bundle.h"
#include "runtime/context.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/probe.h"

#include <stdlib.h>

typedef struct verdicts {
    uint32_t passed, failed;
} verdicts;

/* All that a verdict could depend on. Zero if there is no cache to keep it in. */
static digest key_of(const fpjit_context *context, const gpu *device)
{
    const nvrtc *compiler = NULL;
    if (!context->disk.directory ||
        (!context->bundle && nvrtc_open(device->driver->version, &compiler, NULL) != FPJIT_OK))
        return (digest){0};
    digest_text of_bundle =
        digest_spell(context->bundle ? context->bundle->header.checksum : (digest){0});
    const char *const parts[] = {"verdicts", source_fingerprint, device->name, device->target.name,
                                 compiler ? compiler->version : of_bundle.digits};
    digest key = {(uint64_t)device->driver->version};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        key = digest_extend_string(key, parts[i]);
    return key;
}

static void read_cache(fpjit_context *context, gpu *device)
{
    digest key = key_of(context, device);
    object_code entry = {0};
    verdicts kept = {0};
    if (!digest_equal(key, (digest){0}) &&
        disk_cache_read(&context->disk, key, &entry.data, &entry.length, &(fpjit_error){0}) &&
        entry.length == sizeof kept)
        memcpy(&kept, entry.data, sizeof kept);
    free(entry.data);
    device->passed_variants |= kept.passed;
    device->failed_variants |= kept.failed;
}

/* Another process may have added to it. */
static void write_cache(fpjit_context *context, gpu *device)
{
    read_cache(context, device);
    digest key = key_of(context, device);
    verdicts all = {device->passed_variants, device->failed_variants};
    fpjit_error reason;
    if (!digest_equal(key, (digest){0}) &&
        !disk_cache_publish(&context->disk, key, (const char *)&all, sizeof all, &reason))
        context_log(context, "%s", reason.message);
}

void verdicts_recall(compilation *job)
{
    fpjit_context *context = job->context;
    gpu *device = cuda_state(job->kernel)->gpu;
    bool multiplies = false;
    for (fpjit_value v = 1; job->graph && v < job->graph->count; v++)
        multiplies = multiplies || job->graph->nodes[v].op == OP_GEMM;
    if (!multiplies)
        return;
    read_cache(context, device);
    cuda_state(job->kernel)->target.failed_variants = device->failed_variants;
    if (device->failed_variants)
        context_log(context,
                    "some tensor-core kernels failed their check on %s, and are passed over",
                    device->name);
}

static fpjit_status require_variant(fpjit_context *context, const fpjit_kernel *kernel,
                                    const mma_layout *wanted, fpjit_error *error)
{
    gpu *device = cuda_state(kernel)->gpu;
    uint32_t bit = 1U << mma_variant(wanted);
    mma_type type = wanted->numerics.sides[GEMM_A].type;
    const char *name = mma_skeletons[wanted->shape.kind].skeleton.name;
    bool has_failed = device->failed_variants & bit;
    if (!has_failed && device->passed_variants & bit)
        return FPJIT_OK;
    if (has_failed)
        return FAIL(error, FPJIT_ERROR_DEVICE, "%s on %s failed its check against tiled on %s",
                    name, mma_types[type].word, device->name);
    fpjit_status status = probe_skeleton(context, kernel->device, wanted, &has_failed, error);
    if (status != FPJIT_OK && !has_failed) {
        error_prefix(error, "checking %s against tiled", name);
        return status;
    }
    *(has_failed ? &device->failed_variants : &device->passed_variants) |= bit;
    write_cache(context, device);
    context_log(context, "%s on %s %s its check against tiled", name, mma_types[type].word,
                has_failed ? "failed" : "passed");
    if (has_failed)
        error_prefix(
            error,
            "%s on %s failed its check against tiled on %s, so later calls will go without it",
            name, mma_types[type].word, device->name);
    return status;
}

fpjit_status verdicts_require(fpjit_context *context, const fpjit_kernel *kernel,
                              fpjit_error *error)
{
    const cuda_program *program = &cuda_state(kernel)->program;
    for (const cuda_step *step = program->steps; step < program->steps + program->step_count;
         step++)
        if (step_layout(step))
            TRY(require_variant(context, kernel, step_layout(step), error));
    return FPJIT_OK;
}
