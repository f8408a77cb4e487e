/* One small product on a skeleton, and again on the tiled kernel. Its values are small integers and
 * its scales 1 or 2, so every order of summation gives the same numbers. One operand is copied and
 * the other decoded, the shape is ragged, the pipeline goes round more than once, and thread blocks
 * take several tiles or share one. */
#include "runtime/cuda/probe.h"

#include "base/numbers.h"
#include "codegen/cuda/mma.h"
#include "ir/arithmetic.h"
#include "reference/reference.h"
#include "runtime/back_end.h"
#include "runtime/cuda/gpu.h"
#include "runtime/device.h"
#include "runtime/export.h"
#include "runtime/tensor.h"

enum { ROWS = 136, COLUMNS = 96, DEPTH = 400, A = 0, B = 1, RESULT = 2 };

typedef struct probe_case {
    const char *schedule, *a, *b, *accumulator;
    bool has_b_by_rows; /* B is stored K x N. */
} probe_case;

typedef struct probe {
    fpjit_context *context;
    fpjit_device device;
    fpjit_graph *graph;
    fpjit_spec *specs[3];
    fpjit_tensor at_home[3], there[3], found[2];
    fpjit_prepacked *prepacked;
} probe;

static probe_case case_for(const mma_layout *wanted)
{
    static const char *const schedules[] = {[MMA_SYNC] = "mma:tile=64x64,stages=3",
                                            [MMA_NARROW] = "narrow:tile=64x64,stages=2,split=2",
                                            [MMA_WARPGROUPS] = "wgmma:tile=128x128,stages=3"};
    mma_skeleton kind = wanted->shape.kind;
    bool has_fragments = mma_has_x_in_registers(wanted);
    const char *schedule = has_fragments ? schedules[kind] : "wgmma:tile=128x64,stages=3";
    switch (wanted->numerics.sides[GEMM_A].type) {
    case MMA_F16:
        return (probe_case){schedule, "f16", has_fragments ? "e4m3:block=32" : "e4m3:block=32x1",
                            NULL, !has_fragments};
    case MMA_BF16:
        return (probe_case){schedule, "bf16", "mxfp4", NULL, kind == MMA_SYNC || !has_fragments};
    case MMA_E4M3:
    case MMA_E5M2:
        return (probe_case){schedule, "e4m3:block=128", "e5m2", "fast"};
    case MMA_S8:
    case MMA_U8:
        break;
    }
    if (kind == MMA_WARPGROUPS && has_fragments)
        return (probe_case){schedule, "int8:block=row,rule=minmax", "int8:block=row,rule=minmax"};
    return (probe_case){schedule, "int8",
                        kind == MMA_SYNC ? "uint4:block=32,rule=minmax" : "uint4:block=32"};
}

static void fill_plane(fpjit_tensor *t, part which, uint64_t seed)
{
    const spec *type = &t->spec->value;
    format f = spec_part_format(type, which);
    reference_format r = reference_format_of(&f);
    int bits = storage_part_bits(&(storage){.type = *type}, which);
    const fpjit_plane *plane = tensor_plane(t, which);
    uint8_t *bytes = memset(plane->data, 0, plane->bytes);
    for (size_t bit = 0; bit < 8 * plane->bytes; bit += (size_t)bits) {
        int draw = (int)(draw_keys(seed + bit) >> 40);
        uint64_t code = reference_encode(
            &r, which == PART_SCALES ? 1 + draw % 2 : draw % 5 - 2 * f.is_signed, 0);
        for (int done = 0; done < bits; done += 8)
            bytes[(bit + (size_t)done) / 8] |= (uint8_t)(code >> done << bit % 8);
    }
}

static fpjit_status describe_port(probe *p, int port, const char *written, extent shape,
                                  bool transposed, fpjit_error *error)
{
    fpjit_tensor *t = &p->at_home[port];
    shape = extent_flipped(shape, transposed);
    TRY(fpjit_spec_parse(written, &p->specs[port], error));
    TRY(fpjit_tensor_describe(t, sizeof *t, p->specs[port], shape.rows, shape.columns, error));
    t->transposed = transposed;
    return FPJIT_OK;
}

static fpjit_status describe(probe *p, probe_case c, fpjit_error *error)
{
    TRY(describe_port(p, A, c.a, (extent){ROWS, DEPTH}, false, error));
    TRY(describe_port(p, B, c.b, (extent){DEPTH, COLUMNS}, !c.has_b_by_rows, error));
    TRY(describe_port(p, RESULT, "f32", (extent){ROWS, COLUMNS}, false, error));
    p->graph = fpjit_graph_create();
    fpjit_value operands[2];
    for (int port = A; port <= B; port++)
        operands[port] = graph_add(
            p->graph, (node){.op = OP_INPUT, .type = tensor_type(&p->at_home[port])}, NULL);
    fpjit_gemm_options options = {.size = sizeof options, .accumulator = c.accumulator};
    fpjit_graph_output(p->graph, NULL,
                       fpjit_graph_gemm(p->graph, operands[A], operands[B], &options));
    return FPJIT_OK;
}

static fpjit_status fill_port(probe *p, int port, fpjit_error *error)
{
    fpjit_tensor *t = &p->at_home[port];
    TRY(tensor_allocate_planes(t, error));
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (tensor_plane(t, which)->bytes)
            fill_plane(t, which, (uint64_t)(PARTS * port + (int)which) << 32);
    return fpjit_tensor_clone(p->device, &p->there[port], sizeof p->there[port], t, NULL, error);
}

static void probe_free(probe *p)
{
    for (int port = A; port <= RESULT; port++) {
        fpjit_tensor_free(&p->at_home[port]);
        fpjit_tensor_free(&p->there[port]);
        fpjit_spec_free(p->specs[port]);
    }
    fpjit_tensor_free(&p->found[0]);
    fpjit_tensor_free(&p->found[1]);
    fpjit_prepacked_free(p->prepacked);
    fpjit_graph_free(p->graph);
}

static fpjit_status request_of(const probe *p, const char *schedule, const fpjit_tensor *inputs,
                               const fpjit_tensor *result, compilation *job, fpjit_error *error)
{
    fpjit_prepare_options options = {sizeof options,      p->device, inputs, result, 2, 1,
                                     .schedule = schedule};
    *job = (compilation){.context = p->context, .graph = p->graph, .is_vetting = true};
    return request_read(job, &options, back_end_of(p->device), error);
}

static fpjit_status launch(probe *p, const char *schedule, const fpjit_tensor *b,
                           fpjit_error *error)
{
    fpjit_tensor inputs[2] = {p->there[A], *b};
    const fpjit_tensor *result = &p->there[RESULT];
    compilation job;
    fpjit_kernel *kernel = NULL;
    TRY(fpjit_memory_copy(p->device, result->codes.data, (fpjit_device){FPJIT_CPU},
                          p->at_home[RESULT].codes.data, result->codes.bytes, NULL, error));
    TRY(request_of(p, schedule, inputs, result, &job, error));
    TRY(kernel_compile(job, p->device, &kernel, error));
    fpjit_status status =
        fpjit_call(p->context, kernel,
                   &(fpjit_arguments){sizeof(fpjit_arguments), inputs, result, 2, 1}, error);
    fpjit_kernel_free(kernel);
    return status;
}

static bool results_differ(const probe *p, fpjit_error *reason)
{
    const float *expected = p->found[0].codes.data, *found = p->found[1].codes.data;
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        if (found[i] != expected[i]) {
            error_write(reason, FPJIT_ERROR_DEVICE, "total (%d, %d) is %g, not %g", i / COLUMNS,
                        i % COLUMNS, found[i], expected[i]);
            return true;
        }
    }
    return false;
}

static fpjit_status compare(probe *p, const mma_layout *wanted, bool *has_failed,
                            fpjit_error *error)
{
    TRY(describe(p, case_for(wanted), error));
    for (int port = A; port <= RESULT; port++)
        TRY(fill_port(p, port, error));
    fpjit_tensor b = p->there[B];
    TRY(launch(p, "tiled", &b, error));
    TRY(fpjit_tensor_clone(the_host, &p->found[0], sizeof p->found[0], &p->there[RESULT], NULL,
                           error));
    if (wanted->shape.kind == MMA_NARROW) {
        TRY(fpjit_prepack(p->context, &b, NULL, &p->prepacked, error));
        TRY(fpjit_prepacked_tensor(p->prepacked, &b, sizeof b, error));
    }
    TRY(launch(p, case_for(wanted).schedule, &b, error));
    /* A kernel's fault stays with its context, as no passing trouble does. */
    fpjit_status status = fpjit_synchronize(p->device, NULL, error);
    *has_failed = status != FPJIT_OK && fpjit_synchronize(p->device, NULL, NULL) != FPJIT_OK;
    TRY(status);
    TRY(fpjit_tensor_clone(the_host, &p->found[1], sizeof p->found[1], &p->there[RESULT], NULL,
                           error));
    *has_failed = results_differ(p, error);
    return *has_failed ? FPJIT_ERROR_DEVICE : FPJIT_OK;
}

fpjit_status probe_skeleton(fpjit_context *context, fpjit_device device, const mma_layout *wanted,
                            bool *has_failed, fpjit_error *error)
{
    probe p = {context, device};
    *has_failed = false;
    fpjit_status status = compare(&p, wanted, has_failed, error);
    probe_free(&p);
    return status;
}

static fpjit_status export_probe(probe *p, const char *target, const mma_layout *wanted,
                                 fpjit_error *error)
{
    mma_skeleton kind = wanted->shape.kind;
    compilation job;
    TRY(describe(p, case_for(wanted), error));
    TRY(request_of(p, "tiled", p->at_home, &p->at_home[RESULT], &job, error));
    TRY(export_job(job, target, error));
    if (kind == MMA_NARROW) {
        TRY(export_prepacking(p->context, target, &p->specs[B]->value, false, true, error));
        p->at_home[B].codes.layout = FPJIT_LAYOUT_PREPACKED;
    }
    TRY(request_of(p, case_for(wanted).schedule, p->at_home, &p->at_home[RESULT], &job, error));
    return export_job(job, target, error);
}

fpjit_status probes_export(const compilation *job, fpjit_error *error)
{
    const cuda_program *program = &cuda_state(job->kernel)->program;
    for (const cuda_step *step = program->steps; step < program->steps + program->step_count;
         step++) {
        if (!step_layout(step))
            continue;
        probe p = {job->context, {FPJIT_CUDA}};
        fpjit_status status = export_probe(&p, job->target_name, step_layout(step), error);
        probe_free(&p);
        TRY(status);
    }
    return FPJIT_OK;
}
