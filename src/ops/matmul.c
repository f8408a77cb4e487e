/* fpjit_matmul: one product, or a batch of them. */
#include "base/float_mode.h"
#include "base/numbers.h"
#include "ir/definition.h"
#include "ops/one_line.h"
#include "runtime/piece.h"

#include <inttypes.h>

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

/* ---- Batches, whose matrices lie one below the other as they are stored ---- */

/* One stored scale may serve a whole stack, but none can be chosen for it. */
static fpjit_status check_blocks(const spec *type, int64_t rows, bool chooses, fpjit_error *error)
{
    if (type->written) {
        extent unit = extent_flipped(
            chooses ? type->written->encoder_unit : type->written->decoder_unit, type->is_turned);
        if (rows % unit.rows != 0)
            return FAIL(error, FPJIT_ERROR_SHAPE,
                        "the blocks of %s cross the batch's matrices, which have %" PRId64
                        " rows each",
                        type->written->name, rows);
    }
    if (!type->scaled)
        return FPJIT_OK;
    if (chooses && type->has_tensor_scale)
        return FAIL(error, FPJIT_ERROR_SHAPE, "its tensor scale would cross the batch's matrices");
    if (rows % type->block.rows != 0 && (chooses || !block_is_tensor(type->block)))
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "its blocks (block=%s) cross the batch's matrices, which have %" PRId64
                    " rows each",
                    block_spell(type->block).text, rows);
    return FPJIT_OK;
}

static fpjit_status cut_stack(fpjit_tensor stack, const char *name, int64_t count, bool writes,
                              fpjit_window *window, fpjit_error *error)
{
    int64_t rows = stack.rows / count;
    *window = stack.transposed ? (fpjit_window){.columns = rows, .column_step = rows}
                               : (fpjit_window){.rows = rows, .row_step = rows};
    stack.transposed = false;
    spec type = tensor_type(&stack);
    if (stack.rows % count != 0)
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "%s: its %" PRId64 " stored rows do not make %" PRId64 " equal matrices", name,
                    stack.rows, count);
    fpjit_status status = check_blocks(&type, rows, writes, error);
    if (status != FPJIT_OK)
        error_prefix(error, "%s", name);
    return status;
}

static fpjit_status check_batched_cast(const fpjit_matmul_options *o, int64_t rows,
                                       fpjit_error *error)
{
    const spec *type = &o->quantize_a->value;
    fpjit_status status = o->shares_a ? FPJIT_OK : check_blocks(type, rows, true, error);
    if (status == FPJIT_OK && spec_is_stochastic(type))
        status = FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                      "a batch cannot round stochastically on its way in; quantize a first");
    if (status != FPJIT_OK)
        error_prefix(error, "quantize_a");
    return status;
}

static fpjit_status cut_stacks(const call *c, const fpjit_matmul_options *o, fpjit_window *inputs,
                               fpjit_window *output, fpjit_error *error)
{
    if (!o->shares_a)
        TRY(cut_stack(c->inputs[GEMM_A], "a", o->batch, false, &inputs[GEMM_A], error));
    if (!o->shares_b)
        TRY(cut_stack(c->inputs[GEMM_B], "b", o->batch, false, &inputs[GEMM_B], error));
    TRY(cut_stack(c->outputs[0], "c", o->batch, true, output, error));
    fpjit_value old = graph_find(c->graph, "c", false);
    if (old)
        inputs[c->graph->nodes[old].number] = *output;
    return o->quantize_a ? check_batched_cast(o, window_shape(inputs, c->inputs).rows, error)
                         : FPJIT_OK;
}

static fpjit_status multiply(fpjit_context *context, const fpjit_tensor *a, const fpjit_tensor *b,
                             const fpjit_tensor *result, const fpjit_matmul_options *o,
                             accumulator model, fpjit_error *error)
{
    call c;
    fpjit_window inputs[MOST_CALL_INPUTS] = {{0}}, output;
    fpjit_batch batch = {sizeof batch, o->batch, inputs, &output};
    build_product(&c, a, b, result, o, model);
    if (o->batch > 1 && graph_is_open(c.graph)) {
        c.arguments.batch = &batch;
        cut_stacks(&c, o, inputs, &output, &c.graph->error);
    }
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
    fpjit_status status = multiply(context, a, b, result, &o, model, error);
    interned_release(model.format.table);
    return status;
}
