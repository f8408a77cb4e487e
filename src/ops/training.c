/* The best power-of-two scale, and the gradient estimator. */
#include "ops/one_line.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "runtime/device.h"

#include <math.h>

enum { WIDEST_LOG2 = 31, CANDIDATES = 2 * WIDEST_LOG2 + 1 };

static fpjit_status check_bare(const fpjit_spec *type, fpjit_error *error)
{
    if (!type)
        return FAIL_ARGUMENT(error, "spec is NULL");
    if (type->value.scaled || type->value.rotation || format_is_wide(&type->value.element))
        return FAIL(error, FPJIT_ERROR_SPEC,
                    "it needs a format of up to 32 bits with no block and no rotation, not %.200s",
                    fpjit_spec_text(type));
    return FPJIT_OK;
}

/* As it lies in a device's memory. */
typedef struct candidates {
    double errors[CANDIDATES];
    uint8_t scale_codes[CANDIDATES];
} candidates;

static fpjit_value add_squared_error(call *c, fpjit_value x, spec type, fpjit_value scale)
{
    type.scaled = true;
    type.block = (extent){FPJIT_WHOLE, FPJIT_WHOLE};
    type.scale = format_e8m0;
    if (type.element.kind == FORMAT_FLOAT || type.element.kind == FORMAT_POWER)
        type.element.overflow = OVERFLOW_CLAMP;
    fpjit_value q = graph_add(c->graph, (node){type, .op = OP_CAST, .operands = {x, scale}}, NULL);
    fpjit_value error = fpjit_graph_binary(c->graph, FPJIT_SUB, x, call_cast(c, q, spec_f64));
    return graph_add(c->graph,
                     (node){.target.block = type.block,
                            .op = OP_BLOCK_SQUARES,
                            .operands = {error},
                            .number = true},
                     NULL);
}

/* One kernel runs once for each candidate, with no wait in between. */
static fpjit_status measure_candidates(fpjit_context *context, const fpjit_tensor *x,
                                       const spec *type, const fpjit_cast_options *o,
                                       candidates *there, fpjit_error *error)
{
    fpjit_tensor scale = {
        sizeof scale,       BARE_SPEC((spec){format_e8m0}), 1, 1, {there->scale_codes, CANDIDATES},
        .device = x->device};
    fpjit_tensor sum = {
        sizeof sum,         BARE_SPEC(spec_f64), 1, 1, {there->errors, sizeof there->errors},
        .device = x->device};
    call c;
    call_begin(&c, o->seed, o->stream);
    fpjit_value source = call_input(&c, x, "x");
    call_output(&c, &sum, "error",
                add_squared_error(&c, source, *type, call_input(&c, &scale, "scale")));
    fpjit_kernel *kernel = NULL;
    fpjit_status status = call_prepare(&c, context, &kernel, error);
    for (size_t i = 0; i < CANDIDATES && status == FPJIT_OK; i++) {
        c.inputs[1].codes.offset = i;
        c.outputs[0].codes.offset = i * sizeof(double);
        status = fpjit_call(context, kernel, &c.arguments, error);
    }
    fpjit_kernel_free(kernel);
    return status;
}

static int middle_of_the_best(const double *errors)
{
    float_mode mode = float_mode_enter();
    double least = INFINITY;
    for (int i = 0; i < CANDIDATES; i++)
        least = errors[i] < least ? errors[i] : least;
    int best[CANDIDATES] = {0}, count = 0;
    for (int i = 0; i < CANDIDATES; i++)
        if (errors[i] <= least * (1 + 1e-6))
            best[count++] = i - WIDEST_LOG2;
    float_mode_leave(mode);
    return best[count / 2];
}

fpjit_status fpjit_best_log2_scale(fpjit_context *context, const fpjit_tensor *x,
                                   const fpjit_spec *type, const fpjit_cast_options *options,
                                   int *log2_scale, fpjit_error *error)
{
    REQUIRE(log2_scale, error);
    fpjit_cast_options o;
    fpjit_tensor source;
    TRY(read_plain_options(options, &o, error));
    TRY(check_bare(type, error));
    TRY(tensor_read_named(x, "x", &source, error));

    candidates here = {0};
    for (int i = 0; i < CANDIDATES; i++)
        here.scale_codes[i] = (uint8_t)(format_e8m0.bias + WIDEST_LOG2 - i);
    void *there = NULL;
    TRY(fpjit_memory_allocate(source.device, sizeof here, &there, error));
    fpjit_status status =
        fpjit_memory_copy(source.device, there, the_host, &here, sizeof here, o.stream, error);
    if (status == FPJIT_OK && source.rows && source.columns)
        status = measure_candidates(context, &source, &type->value, &o, there, error);
    if (status == FPJIT_OK)
        status =
            fpjit_memory_copy(the_host, &here, source.device, there, sizeof here, o.stream, error);
    fpjit_memory_free(source.device, there);
    if (status == FPJIT_OK)
        *log2_scale = middle_of_the_best(here.errors);
    return status;
}

/* By its bits, because the host's mode may flush a subnormal or trap on a NaN. */
static fpjit_status read_positive(float *number, float usual, uint32_t largest_bits,
                                  const char *name, fpjit_error *error)
{
    if (bits_of_float(*number) > largest_bits)
        return FAIL_ARGUMENT(error, "%s must be a positive number", name);
    *number = bits_of_float(*number) ? *number : usual;
    return FPJIT_OK;
}

fpjit_status fpjit_dge(fpjit_context *context, const fpjit_tensor *x, const fpjit_spec *type,
                       const fpjit_tensor *y, const fpjit_dge_options *options, fpjit_error *error)
{
    fpjit_dge_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_dge_options", error));
    TRY(check_bare(type, error));
    TRY(read_positive(&o.k, 5, bits_of_float(INFINITY) - 1, "k", error));
    TRY(read_positive(&o.limit, 3, bits_of_float(INFINITY), "limit", error));
    call c;
    call_begin(&c, NULL, o.stream);
    node slope = {spec_f32, type->value, OP_DGE, {call_input(&c, x, "x")}};
    slope.operands[1] = call_parameter(&c, float_widened(o.k), "k");
    slope.operands[2] = call_parameter(&c, float_widened(o.limit), "limit");
    call_output(&c, y, "y", graph_add(c.graph, slope, NULL));
    return call_finish(&c, context, error);
}
