#include "tune/inexact.h"

#include "ops/one_line.h"
#include "runtime/tensor.h"
#include "tune/stopwatch.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

struct inexact_bench {
    stopwatch watch;
    fpjit_tensor expected[MOST_PORTS]; /* As f32, in the host's memory. */
    /* As shares of an output's largest magnitude: what any entry may be off by, and what a few may
     * that were rounded the other way. */
    double tolerance, rounding;
};

static double coarseness_of(const format *f)
{
    if (f->kind == FORMAT_INTEGER)
        return f->bits > 16 ? 0 : 1;
    return f->kind == FORMAT_FLOAT ? ldexp(4, -f->mantissa_bits) : 2;
}

/* A rounding between two products spreads to all entries of the second. */
static void choose_tolerance(inexact_bench *g, const fpjit_graph *graph)
{
    int products = 0;
    bool is_fast = false;
    for (const node *n = graph->nodes + 1; n < graph->nodes + graph->count; n++) {
        products += n->op == OP_GEMM;
        is_fast = is_fast || (n->op == OP_GEMM && n->accumulator.kind == ACCUMULATE_FAST);
        if (products && (n->op == OP_GEMM || n->op == OP_CAST || node_chooses_part(n)))
            g->rounding = fmax(g->rounding, coarseness_of(&n->type.element));
    }
    g->tolerance = is_fast || products > 1 ? 0x1p-5 : 0x1p-10;
}

fpjit_status inexact_start(tune_bench *b, const compilation *job, fpjit_error *error)
{
    b->copies = 1;
    b->inexact = calloc(1, sizeof *b->inexact);
    if (!b->inexact)
        return FAIL_MEMORY(error);
    choose_tolerance(b->inexact, job->kernel->expanded);
    TRY(stopwatch_open(b->context, b->device, &b->inexact->watch, error));

    compilation plain = {job->context, job->graph, job->request, job->accesses, job->hints};
    plain.hints.schedule = job->kernel->back_end->reference_schedule;
    fpjit_kernel *reference = NULL;
    TRY(kernel_build(plain, b->device, &reference, error));
    fpjit_status status = inexact_check(b, reference, error);
    fpjit_kernel_free(reference);
    return status;
}

void inexact_free(tune_bench *b)
{
    if (!b->inexact)
        return;
    stopwatch_close(&b->inexact->watch);
    for (int i = 0; i < b->output_count; i++)
        fpjit_tensor_free(&b->inexact->expected[i]);
    free(b->inexact);
}

static fpjit_status read_values(const tune_bench *b, const fpjit_tensor *output,
                                fpjit_tensor *values, fpjit_error *error)
{
    fpjit_tensor there;
    extent shape = tensor_shape(output);
    const fpjit_spec *f32 = BARE_SPEC(spec_f32);
    TRY(fpjit_tensor_allocate_on(b->device, &there, sizeof there, f32, shape.rows, shape.columns,
                                 error));
    fpjit_status status = fpjit_dequantize(b->context, output, &there, NULL, error);
    if (status == FPJIT_OK)
        status = fpjit_tensor_clone((fpjit_device){FPJIT_CPU}, values, sizeof *values, &there, NULL,
                                    error);
    fpjit_tensor_free(&there);
    return status;
}

static fpjit_status compare_values(const inexact_bench *g, const fpjit_tensor *values,
                                   const float *expected, fpjit_error *error)
{
    const float *found = values->codes.data;
    int64_t count = values->rows * values->columns, rounded_apart = 0;
    float largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest =
            isfinite(expected[i]) && fabsf(expected[i]) > largest ? fabsf(expected[i]) : largest;
    for (int64_t i = 0; i < count; i++) {
        double distance = fabs((double)found[i] - expected[i]);
        if (found[i] == expected[i] || distance <= g->tolerance * largest ||
            (isnan(found[i]) && isnan(expected[i])))
            continue;
        if (!(distance <= (g->tolerance + g->rounding) * largest) ||
            ++rounded_apart > 4 + count / 16)
            return FAIL(error, FPJIT_ERROR_COMPILER,
                        "its result differs from the tiled kernel's: (%" PRId64 ", %" PRId64
                        ") is %g, not %g",
                        i / values->columns, i % values->columns, found[i], expected[i]);
    }
    return FPJIT_OK;
}

fpjit_status inexact_check(tune_bench *b, const fpjit_kernel *kernel, fpjit_error *error)
{
    /* So that it gains nothing by leaving the last kernel's results alone. */
    for (int i = 0; i < b->output_count * PARTS; i++) {
        const fpjit_plane *plane = tensor_plane(&b->outputs[i / PARTS], (part)(i % PARTS));
        if (plane->bytes)
            TRY(kernel->back_end->memory->clear(b->device.index, plane->data, plane->bytes, NULL,
                                                error));
    }
    TRY(tune_bench_time(b, kernel, &(double){0}, error));
    for (int i = 0; i < b->output_count; i++) {
        fpjit_tensor values = {0};
        TRY(read_values(b, &b->outputs[i], b->has_expected ? &values : &b->inexact->expected[i],
                        error));
        fpjit_status status =
            compare_values(b->inexact, &values, b->inexact->expected[i].codes.data, error);
        fpjit_tensor_free(&values);
        TRY(status);
    }
    b->has_expected = true;
    return FPJIT_OK;
}

typedef struct timed_run {
    const fpjit_kernel *kernel;
    const fpjit_arguments *arguments;
} timed_run;

static fpjit_status start_run(void *argument, fpjit_error *error)
{
    const timed_run *run = argument;
    return fpjit_run(run->kernel, run->arguments, error);
}

fpjit_status inexact_run(const tune_bench *b, const fpjit_kernel *kernel,
                         const fpjit_arguments *arguments, double *seconds, fpjit_error *error)
{
    return stopwatch_time(&b->inexact->watch, start_run, &(timed_run){kernel, arguments}, seconds,
                          error);
}
