/* fpjit_quantize_with_feedback. Step t rounds the column order[t], plus row t of the factor times
 * the errors of all earlier steps. Most of that sum is one large product for each stretch of steps,
 * and only the rest is in the step's own kernel. */
#include "ops/feedback.h"

#include "base/numbers.h"
#include "runtime/tensor.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum { STRETCH = 64 };
/* The inputs of both kernels, then those of a step, then the coder's. */
enum { SHARES, ERRORS, CARRIED, WEIGHTS, CODER_INPUTS };

typedef struct feedback_job {
    scratch *s;
    fpjit_feedback given;
    column_coder coder;
    int64_t depth;
    /* Sheets. Weights and codes have a row for each column of x, and the next two for each step. */
    fpjit_tensor factor, weights, codes, errors, carried;
    bool has_seed;
    uint64_t seed;
    call carry, step;
    fpjit_kernel *carry_kernel, *step_kernel;
} feedback_job;

static fpjit_status check_order(const int64_t *order, int64_t count, fpjit_error *error)
{
    bool *is_seen = calloc((size_t)count + 1, sizeof *is_seen);
    if (!is_seen)
        return FAIL_MEMORY(error);
    int64_t i = 0;
    for (; i < count && order[i] >= 0 && order[i] < count && !is_seen[order[i]]; i++)
        is_seen[order[i]] = true;
    free(is_seen);
    if (i < count)
        return FAIL_ARGUMENT(error,
                             "the order must have each of the %" PRId64
                             " columns once, but its entry %" PRId64 " is %" PRId64,
                             count, i, order[i]);
    return FPJIT_OK;
}

static fpjit_status check_feedback(fpjit_feedback *given, extent shape, fpjit_error *error)
{
    fpjit_tensor factor;
    given->batch += given->batch == 0;
    if (given->batch < 0 || shape.rows % given->batch != 0)
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "the %" PRId64 " rows of x are not a batch of %" PRId64 " matrices", shape.rows,
                    given->batch);
    TRY(tensor_read_named(given->factor, "the factor", &factor, error));
    extent own = tensor_shape(&factor),
           wanted = {saturating_multiply(given->batch, shape.columns), shape.columns};
    if (!extent_equal(own, wanted))
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "the factor is %" PRId64 "x%" PRId64 ", but must be %" PRId64 "x%" PRId64,
                    own.rows, own.columns, wanted.rows, wanted.columns);
    if (!given->order && shape.columns)
        return FAIL_ARGUMENT(error, "the order is NULL");
    for (int64_t i = 0; shape.columns && i < given->batch; i++)
        TRY(check_order(given->order + i * shape.columns, shape.columns, error));
    return FPJIT_OK;
}

/* ---- The two kernels ---- */

/* `rows` are those of x: the first, and how many. */
static void bind_carry(feedback_job *job, int64_t matrix, int64_t start, extent rows)
{
    int64_t steps = min64(STRETCH, job->depth - start);
    job->carry.inputs[SHARES] =
        sheet_window(job->factor, (extent){matrix * job->depth + start, 0}, (extent){steps, start});
    job->carry.inputs[ERRORS] =
        sheet_window(job->errors, (extent){0}, (extent){start, rows.columns});
    job->carry.outputs[0] = sheet_window(job->carried, (extent){0}, (extent){steps, rows.columns});
}

static void bind_step(feedback_job *job, int64_t matrix, int64_t step, extent rows)
{
    call *c = &job->step;
    int64_t start = round_down(step, STRETCH), place = matrix * job->depth + step;
    extent first = {job->given.order[place], rows.rows}, row = {1, rows.columns};
    c->inputs[SHARES] =
        sheet_window(job->factor, (extent){place, start}, (extent){1, step - start});
    c->inputs[ERRORS] =
        sheet_window(job->errors, (extent){start, 0}, (extent){step - start, rows.columns});
    c->inputs[CARRIED] = sheet_window(job->carried, (extent){step - start, 0}, row);
    c->inputs[WEIGHTS] = sheet_window(job->weights, first, row);
    fpjit_tensor codes = sheet_window(job->codes, first, row);
    coder_bind(&job->coder, first, &codes, c->inputs + CODER_INPUTS, c->outputs);
    c->outputs[1] = sheet_window(job->errors, (extent){step, 0}, row);
}

/* A window may start anywhere, so the kernel must count on no alignment. */
static fpjit_status prepare(call *c, fpjit_context *context, fpjit_kernel **kernel,
                            fpjit_error *error)
{
    for (size_t i = 0; i < c->arguments.input_count; i++)
        c->inputs[i].codes.offset = (size_t)c->inputs[i].codes.column_stride;
    for (size_t i = 0; i < c->arguments.output_count; i++)
        c->outputs[i].codes.offset = (size_t)c->outputs[i].codes.column_stride;
    return call_prepare(c, context, kernel, error);
}

static fpjit_value add_product(call *c, const feedback_job *job, bool is_step)
{
    node product = {spec_f32, .op = OP_GEMM};
    product.operands[GEMM_A] = call_input(c, &job->factor, NULL);
    product.operands[GEMM_B] = call_input(c, &job->errors, NULL);
    if (is_step)
        product.operands[GEMM_C] = call_input(c, &job->carried, NULL);
    c->arguments.output_count = 1 + is_step;
    return graph_add(c->graph, product, NULL);
}

static fpjit_status prepare_kernels(feedback_job *job, fpjit_error *error)
{
    extent rows = {0, min64(job->coder.rows_at_once, job->coder.q.rows / job->given.batch)};
    call *c = &job->carry;
    call_begin(c, NULL, job->s->stream);
    fpjit_graph_output(c->graph, "carried", add_product(c, job, false));
    bind_carry(job, 0, job->depth / 2, rows);
    TRY(prepare(c, job->s->context, &job->carry_kernel, error));

    c = &job->step;
    call_begin(c, job->has_seed ? &job->seed : NULL, job->s->stream);
    fpjit_graph *g = c->graph;
    fpjit_value carried = add_product(c, job, true), weights = call_input(c, &job->weights, NULL);
    fpjit_value rounded = coder_round(&job->coder, c, APPLY(g, OP_ADD, weights, carried));
    fpjit_value lost = fpjit_graph_binary(g, FPJIT_SUB, weights, graph_cast(g, rounded, &spec_f32));
    /* A weight that is not finite must not spoil the rest of its row. */
    fpjit_value is_finite = graph_apply_with(g, OP_LESS, APPLY(g, OP_ABS, lost), INFINITY);
    fpjit_graph_output(g, "error", fpjit_graph_select(g, is_finite, lost, graph_number(g, 0)));
    bind_step(job, 0, min64(STRETCH, job->depth) / 2, rows);
    return prepare(c, job->s->context, &job->step_kernel, error);
}

/* ---- The whole ---- */

static fpjit_status round_rows(feedback_job *job, int64_t matrix, extent rows, fpjit_error *error)
{
    for (int64_t step = 0; step < job->depth; step++) {
        if (step % STRETCH == 0) {
            bind_carry(job, matrix, step, rows);
            TRY(fpjit_call(job->s->context, job->carry_kernel, &job->carry.arguments, error));
        }
        bind_step(job, matrix, step, rows);
        TRY(fpjit_call(job->s->context, job->step_kernel, &job->step.arguments, error));
        job->seed++;
    }
    return FPJIT_OK;
}

static fpjit_status round_all(feedback_job *job, fpjit_error *error)
{
    int64_t all = job->coder.q.rows, height = all / job->given.batch;
    for (int64_t first = 0; first < all; first += job->coder.rows_at_once) {
        int64_t end = min64(first + job->coder.rows_at_once, all);
        TRY(coder_take_rows(&job->coder, job->s, first, end - first, error));
        for (int64_t row = first, next = 0; row < end; row = next) {
            next = min64(round_down(row, height) + height, end);
            TRY(round_rows(job, row / height, (extent){row, next - row}, error));
        }
    }
    return FPJIT_OK;
}

/* As the codes stand for them: rotated. */
static fpjit_status turn_weights(const feedback_job *job, const fpjit_tensor *x, const spec *type,
                                 fpjit_error *error)
{
    call c;
    call_begin(&c, NULL, job->s->stream);
    fpjit_value stored = rotated_for(c.graph, call_input(&c, x, "x"), type);
    call_output(&c, &job->weights, "turned", fpjit_graph_transpose(c.graph, stored));
    return call_finish(&c, job->s->context, error);
}

static fpjit_status choose_codes(feedback_job *job, const fpjit_tensor *x, fpjit_tensor own,
                                 fpjit_error *error)
{
    scratch *s = job->s;
    const format f32 = spec_f32.element;
    extent turned = {own.columns, own.rows};
    TRY(scratch_sheet(s, f32, turned, &job->weights, error));
    TRY(turn_weights(job, x, &own.spec->value, error));
    TRY(scratch_sheet(s, f32, (extent){job->given.batch * job->depth, job->depth}, &job->factor,
                      error));
    fpjit_cast_options on_stream = {sizeof on_stream, .stream = s->stream};
    TRY(fpjit_dequantize(s->context, job->given.factor, &job->factor, &on_stream, error));

    fpjit_spec unrotated = {own.spec->value};
    unrotated.value.rotation = unrotated.value.rotates_down = 0;
    own.spec = &unrotated;
    TRY(coder_begin(&job->coder, s, &own, &job->weights, error));
    TRY(scratch_sheet(s, job->coder.code, turned, &job->codes, error));
    TRY(scratch_sheet(s, f32, (extent){job->depth, job->coder.rows_at_once}, &job->errors, error));
    TRY(scratch_sheet(s, f32, (extent){STRETCH, job->coder.rows_at_once}, &job->carried, error));
    TRY(prepare_kernels(job, error));
    TRY(round_all(job, error));

    fpjit_tensor plane = {sizeof plane,
                          job->codes.spec,
                          own.rows,
                          own.columns,
                          *tensor_plane(&own, job->coder.codes_part),
                          .device = s->device};
    job->codes.transposed = true;
    return scratch_copy(s, &job->codes, &plane, error);
}

/* It works on a copy, so q may have any layout, and a failure leaves it as it was. */
static fpjit_status quantize(feedback_job *job, const fpjit_tensor *x, const fpjit_tensor *q,
                             const fpjit_cast_options *options, fpjit_error *error)
{
    fpjit_tensor own;
    TRY(scratch_dense(job->s, tensor_type(q), tensor_shape(q), &own, error));
    TRY(fpjit_quantize(job->s->context, x, &own, options, error));
    if (!extent_is_empty(tensor_shape(q)))
        TRY(choose_codes(job, x, own, error));
    return scratch_copy(job->s, &own, q, error);
}

fpjit_status fpjit_quantize_with_feedback(fpjit_context *context, const fpjit_tensor *x,
                                          const fpjit_tensor *q, const fpjit_feedback *feedback,
                                          const fpjit_cast_options *options, fpjit_error *error)
{
    REQUIRE(context, error);
    REQUIRE(feedback, error);
    fpjit_cast_options o;
    fpjit_feedback given;
    fpjit_tensor source, result;
    TRY(sized_read(&o, sizeof o, options, "fpjit_cast_options", error));
    TRY(sized_read(&given, sizeof given, feedback, "fpjit_feedback", error));
    TRY(tensor_read_named(x, "x", &source, error));
    TRY(tensor_read_named(q, "q", &result, error));
    if (o.amax || o.transpose)
        return FAIL_ARGUMENT(error, "error feedback gives neither a maximum nor a transpose");
    TRY(coder_check(&result.spec->value, error));
    TRY(check_feedback(&given, tensor_shape(&source), error));

    feedback_job *job = calloc(1, sizeof *job);
    scratch *s = job ? scratch_create(context, &source, o.stream) : NULL;
    if (!s) {
        free(job);
        return FAIL_MEMORY(error);
    }
    job->s = s;
    job->given = given;
    job->depth = tensor_shape(&source).columns;
    job->has_seed = o.seed != NULL;
    job->seed = o.seed ? *o.seed : 0;
    fpjit_status status = scratch_finish(s, quantize(job, &source, &result, options, error), error);
    fpjit_kernel_free(job->carry_kernel);
    fpjit_kernel_free(job->step_kernel);
    free(job);
    return status;
}
