/* fpjit_matmul: one product, or a batch of them. */
#include "ops/batch.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "ops/one_line.h"

static void build_product(call *c, const fpjit_tensor *a, const fpjit_tensor *b,
                          const fpjit_tensor *result, const fpjit_matmul_options *o,
                          accumulator model)
{
    call_begin(c, o->seed, o->stream);
    c->schedule = o->schedule;
    spec type = call_result(c, result, "c");
    bool needs_cast = !spec_is_bare(&type);
    node gemm = {.op = OP_GEMM, .type = needs_cast ? spec_f32 : type, .accumulator = model};
    gemm.operands[GEMM_A] = call_input(c, a, "a");
    if (o->quantize_a)
        gemm.operands[GEMM_A] = call_cast(c, gemm.operands[GEMM_A], o->quantize_a->value);
    gemm.operands[GEMM_B] = call_input(c, b, "b");
    double alpha = o->alpha_f64 ? *o->alpha_f64 : o->alpha ? float_widened(*o->alpha) : 1;
    double beta = o->beta_f64 ? *o->beta_f64 : float_widened(o->beta);
    gemm.operands[GEMM_ALPHA] = call_parameter(c, alpha, "alpha");
    /* By its bits, because the host's mode may make a subnormal compare equal to zero. */
    if (bits_of_double(beta) << 1) {
        gemm.operands[GEMM_BETA] = call_parameter(c, beta, "beta");
        gemm.operands[GEMM_C] = call_input(c, result, "c");
    }
    if (o->bias)
        gemm.operands[GEMM_BIAS] = call_input(c, o->bias, "bias");
    fpjit_value product = graph_add(c->graph, gemm, NULL);
    fpjit_graph_output(c->graph, "c", needs_cast ? call_cast(c, product, type) : product);
}

static fpjit_status check_batched_cast(const spec *type, const stack *a, fpjit_error *error)
{
    fpjit_status status =
        stack_check_blocks(type, tensor_shape(&a->first).rows, a->count, true, error);
    if (status == FPJIT_OK && spec_is_stochastic(type))
        status = FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                      "a batch cannot round stochastically on its way in; quantize a first");
    if (status != FPJIT_OK)
        error_prefix(error, "quantize_a");
    return status;
}

static fpjit_status multiply_batch(fpjit_context *context, const fpjit_tensor *a,
                                   const fpjit_tensor *b, const fpjit_tensor *result,
                                   const fpjit_matmul_options *o, accumulator model,
                                   fpjit_error *error)
{
    stack stacks[4];
    stack *left = stacks, *right = stacks + 1, *sums = stacks + 2, *bias = stacks + 3;
    TRY(stack_open(a, "a", o->shares_a ? 1 : o->batch, false, left, error));
    TRY(stack_open(b, "b", o->shares_b ? 1 : o->batch, false, right, error));
    TRY(stack_open(result, "c", o->batch, true, sums, error));
    if (o->bias)
        TRY(stack_open(o->bias, "bias", 1, false, bias, error));
    TRY(stacks_check_apart(sums, left, error));
    TRY(stacks_check_apart(sums, right, error));
    if (o->bias)
        TRY(stacks_check_apart(sums, bias, error));
    if (o->quantize_a)
        TRY(check_batched_cast(&o->quantize_a->value, left, error));

    call c;
    fpjit_kernel *kernel = NULL;
    build_product(&c, &left->first, &right->first, &sums->first, o, model);
    TRY(call_prepare(&c, context, &kernel, error));
    bool reads_c = c.arguments.input_count == 3 + (size_t)(o->bias != NULL);
    const stack *inputs[MOST_STACKS] = {left, right, reads_c ? sums : bias, bias};
    fpjit_status status = batch_run(context, kernel, &c.arguments, inputs, sums, error);
    fpjit_kernel_free(kernel);
    return status;
}

static fpjit_status multiply(fpjit_context *context, const fpjit_tensor *a, const fpjit_tensor *b,
                             const fpjit_tensor *result, const fpjit_matmul_options *o,
                             accumulator model, fpjit_error *error)
{
    call c;
    build_product(&c, a, b, result, o, model);
    return call_finish(&c, context, error);
}

fpjit_status fpjit_matmul(fpjit_context *context, const fpjit_tensor *a, const fpjit_tensor *b,
                          const fpjit_tensor *result, const fpjit_matmul_options *options,
                          fpjit_error *error)
{
    fpjit_matmul_options o;
    accumulator model;
    TRY(sized_read(&o, sizeof o, options, "fpjit_matmul_options", error));
    if (o.batch < 0)
        return FAIL_ARGUMENT(error, "batch is negative");
    if ((o.alpha && o.alpha_f64) || (bits_of_float(o.beta) << 1 && o.beta_f64))
        return FAIL_ARGUMENT(error, "give alpha and beta as f32 or f64, but not both");
    TRY(accumulator_read(o.accumulator, o.promote, &model, error));
    fpjit_status status =
        (o.batch > 1 ? multiply_batch : multiply)(context, a, b, result, &o, model, error);
    interned_release(model.format.table);
    return status;
}
