/* What the probes found: a bit for each variant, kept with the GPU and in the disk cache. */
#include "codegen/cuda/mma.h"
#include "codegen/cuda/templates.h"
#include "runtime/context.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/probe.h"

#include <stdlib.h>

typedef struct verdicts {
    uint32_t passed, failed;
} verdicts;

/* All that a verdict could depend on. Zero if there is no cache to keep it in. */
static digest key_of(const compilation *job)
{
    const gpu *device = cuda_state(job->kernel)->gpu;
    const nvrtc *compiler = NULL;
    if (!job->context->disk.directory ||
        nvrtc_open(device->driver->version, &compiler, NULL) != FPJIT_OK)
        return (digest){0};
    const char *const parts[] = {"verdicts",          FPJIT_VERSION,     device->name,
                                 device->target.name, compiler->version, MMA_TEMPLATES,
                                 template_mma,        template_wgmma};
    digest key = {(uint64_t)device->driver->version};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        key = digest_extend_string(key, parts[i]);
    return key;
}

static void read_cache(const compilation *job)
{
    digest key = key_of(job);
    object_code entry = {0};
    verdicts kept = {0};
    if (!digest_equal(key, (digest){0}) &&
        disk_cache_read(&job->context->disk, key, &entry.data, &entry.length, &(fpjit_error){0}) &&
        entry.length == sizeof kept)
        memcpy(&kept, entry.data, sizeof kept);
    free(entry.data);
    cuda_state(job->kernel)->gpu->passed_variants |= kept.passed;
    cuda_state(job->kernel)->gpu->failed_variants |= kept.failed;
}

/* Another process may have added to it. */
static void write_cache(const compilation *job)
{
    read_cache(job);
    digest key = key_of(job);
    verdicts all = {cuda_state(job->kernel)->gpu->passed_variants,
                    cuda_state(job->kernel)->gpu->failed_variants};
    fpjit_error reason;
    if (!digest_equal(key, (digest){0}) &&
        !disk_cache_publish(&job->context->disk, key, (const char *)&all, sizeof all, &reason))
        context_log(job->context, "%s", reason.message);
}

void verdicts_recall(compilation *job)
{
    bool multiplies = false;
    for (fpjit_value v = 1; job->graph && v < job->graph->count; v++)
        multiplies = multiplies || job->graph->nodes[v].op == OP_GEMM;
    if (!multiplies)
        return;
    read_cache(job);
    cuda_state(job->kernel)->target.failed_variants = cuda_state(job->kernel)->gpu->failed_variants;
    if (cuda_state(job->kernel)->target.failed_variants)
        context_log(job->context,
                    "some tensor-core kernels failed their check on %s, and are passed over",
                    cuda_state(job->kernel)->gpu->name);
}

static fpjit_status require_variant(const compilation *job, const mma_layout *wanted,
                                    fpjit_error *error)
{
    gpu *device = cuda_state(job->kernel)->gpu;
    uint32_t bit = 1U << mma_variant(wanted);
    mma_type type = wanted->numerics.sides[GEMM_A].type;
    const char *name = mma_skeleton_names[wanted->shape.kind];
    bool has_failed = device->failed_variants & bit;
    if (!has_failed && device->passed_variants & bit)
        return FPJIT_OK;
    if (has_failed)
        return FAIL(error, FPJIT_ERROR_DEVICE, "%s on %s failed its check against tiled on %s",
                    name, mma_types[type].word, device->name);
    fpjit_status status = probe_skeleton(job->context, job->kernel->device, wanted->shape.kind,
                                         type, &has_failed, error);
    if (status != FPJIT_OK && !has_failed) {
        error_prefix(error, "checking %s against tiled", name);
        return status;
    }
    *(has_failed ? &device->failed_variants : &device->passed_variants) |= bit;
    write_cache(job);
    context_log(job->context, "%s on %s %s its check against tiled", name, mma_types[type].word,
                has_failed ? "failed" : "passed");
    if (has_failed)
        error_prefix(
            error,
            "%s on %s failed its check against tiled on %s, so later calls will go without it",
            name, mma_types[type].word, device->name);
    return status;
}

fpjit_status verdicts_require(const compilation *job, fpjit_error *error)
{
    const cuda_program *program = &cuda_state(job->kernel)->program;
    for (const cuda_step *step = program->steps;
         step < program->steps + program->step_count && !job->is_probe; step++)
        if (step->gemm && step->gemm->mma)
            TRY(require_variant(job, &step->gemm->mma->layout, error));
    return FPJIT_OK;
}
