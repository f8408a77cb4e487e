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
    if (!spec_is_bare(&type->value) || format_is_wide(&type->value.element))
        return FAIL(error, FPJIT_ERROR_SPEC,
                    "it needs a format of up to 32 bits with no block and no rotation, not %.200s",
                    fpjit_spec_name(type));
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
    if (type.element.overflow == OVERFLOW_IEEE || type.element.kind == FORMAT_FLOAT ||
        type.element.kind == FORMAT_POWER)
        type.element.overflow = OVERFLOW_CLAMP;
    fpjit_value q = graph_add(c->graph, (node){type, .op = OP_CAST, .operands = {x, scale}}, NULL);
    fpjit_value error = fpjit_graph_binary(c->graph, FPJIT_SUB, x, call_cast(c, q, spec_f64));
    fpjit_value square = APPLY(c->graph, OP_MUL, error, error);
    fpjit_value is_finite =
        graph_apply_with(c->graph, OP_LESS, APPLY(c->graph, OP_ABS, error), INFINITY);
    return graph_reduce(c->graph, OP_TOTAL,
                        APPLY(c->graph, OP_SELECT, is_finite, square, graph_number(c->graph, 0)),
                        type.block);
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

static fpjit_value widened(fpjit_graph *g, fpjit_value x)
{
    return graph_cast(g, x, &spec_f64);
}

static fpjit_value neighbour(fpjit_graph *g, format f, rounding mode, fpjit_value x)
{
    f.round = mode;
    f.random_bits = 0;
    f.overflow = OVERFLOW_SATURATE;
    f.flushes_subnormals = false;
    return widened(g, graph_cast(g, x, &(spec){f}));
}

/* In f64, for x up to 1: an exponent, and the series of atanh around the root of 2. A large power
 * would magnify the error of f32's log2. */
static fpjit_value wide_log2(fpjit_graph *g, fpjit_value x)
{
    enum { TERMS = 6, LIFT = 127 };
    x = graph_apply_with(g, OP_MUL, x, ldexp(1, LIFT));
    fpjit_value exponent = APPLY(g, OP_EXPONENT, x), series = graph_number(g, 0);
    fpjit_value mantissa = APPLY(g, OP_DIV, x, APPLY(g, OP_LDEXP, graph_number(g, 1), exponent));
    fpjit_value ratio = APPLY(g, OP_DIV, graph_apply_with(g, OP_SUB, mantissa, M_SQRT2),
                              graph_apply_with(g, OP_ADD, mantissa, M_SQRT2));
    fpjit_value square = APPLY(g, OP_MUL, ratio, ratio);
    for (int term = TERMS - 1; term >= 0; term--)
        series = graph_apply_with(g, OP_ADD, APPLY(g, OP_MUL, series, square),
                                  2 * M_LOG2E / (2 * term + 1));
    fpjit_value sum = APPLY(g, OP_ADD, APPLY(g, OP_MUL, series, ratio),
                            graph_apply_with(g, OP_ADD, exponent, 0.5 - (double)LIFT));
    return APPLY(g, OP_SELECT, graph_apply_with(g, OP_LESS, exponent, -149),
                 graph_number(g, -1e100), sum);
}

/* The differentiable gradient estimator of arXiv 2501.17116. The distance from a midpoint is exact
 * in f64. */
static fpjit_value estimate_gradient(fpjit_graph *g, const format *f, fpjit_value x, fpjit_value k,
                                     fpjit_value limit)
{
    fpjit_value low = neighbour(g, *f, ROUND_DOWN, x), high = neighbour(g, *f, ROUND_UP, x),
                one = graph_number(g, 1);
    x = widened(g, x);
    fpjit_value lean = APPLY(g, OP_SUB, APPLY(g, OP_ADD, x, x), APPLY(g, OP_ADD, low, high));
    fpjit_value distance = APPLY(g, OP_ABS, APPLY(g, OP_DIV, lean, APPLY(g, OP_SUB, high, low)));
    /* One of the format's own values lies at the end of an interval. */
    fpjit_value is_inside =
        APPLY(g, OP_MUL, APPLY(g, OP_LESS, low, high), APPLY(g, OP_LESS, distance, one));
    fpjit_value root = APPLY(g, OP_DIV, one, widened(g, k));
    fpjit_value power = APPLY(g, OP_MUL, wide_log2(g, distance), APPLY(g, OP_SUB, root, one));
    power = APPLY(g, OP_SELECT, is_inside,
                  graph_apply_with(g, OP_MAX, graph_apply_with(g, OP_MIN, power, 1000), -1000),
                  graph_number(g, 0));
    fpjit_value whole = APPLY(g, OP_FLOOR, graph_apply_with(g, OP_ADD, power, 0.5));
    fpjit_value near_one =
        APPLY(g, OP_EXP, graph_apply_with(g, OP_MUL, APPLY(g, OP_SUB, power, whole), M_LN2));
    fpjit_value slope =
        APPLY(g, OP_MIN, APPLY(g, OP_LDEXP, APPLY(g, OP_MUL, near_one, root), whole), limit);

    fpjit_value is_outside = APPLY(g, OP_ADD, graph_apply_with(g, OP_LESS, x, format_lowest(f)),
                                   APPLY(g, OP_LESS, graph_number(g, format_largest(f)), x));
    slope = APPLY(g, OP_SELECT, APPLY(g, OP_EQUAL, x, x), slope, graph_number(g, NAN));
    return APPLY(g, OP_SELECT, is_outside, graph_number(g, 0), slope);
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
    fpjit_value source = call_input(&c, x, "x"), k = call_parameter(&c, float_widened(o.k), "k");
    fpjit_value limit = call_parameter(&c, float_widened(o.limit), "limit");
    float_mode host = float_mode_enter();
    call_output(&c, y, "y", estimate_gradient(c.graph, &type->value.element, source, k, limit));
    float_mode_leave(host);
    return call_finish(&c, context, error);
}
