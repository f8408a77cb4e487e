/* The one-line calls. Each builds a graph, and goes through fpjit_prepare and fpjit_call. */
#include "base/numbers.h"
#include "runtime/context.h"
#include "runtime/tensor.h"

enum { MOST_CALL_INPUTS = 4 };

typedef struct call {
    fpjit_graph *graph;
    fpjit_tensor inputs[MOST_CALL_INPUTS], output;
    float parameters[2];
    fpjit_arguments arguments;
} call;

static fpjit_status read_tensor(const fpjit_tensor *given, const char *name, fpjit_tensor *ours,
                                fpjit_error *error)
{
    if (!given)
        return FAIL(error, FPJIT_ERROR_ARGUMENT, "%s is NULL", name);
    fpjit_status status = tensors_read(given, 0, ours, error);
    if (status == FPJIT_OK && !ours->spec)
        status = FAIL(error, FPJIT_ERROR_ARGUMENT, "its spec is NULL");
    if (status != FPJIT_OK)
        error_prefix(error, "%s", name);
    ours->size = sizeof *ours;
    return status;
}

/* A tensor that cannot be read becomes the graph's error. */
static fpjit_value add_input(call *c, const fpjit_tensor *given, const char *name)
{
    fpjit_tensor *input = &c->inputs[c->arguments.input_count++];
    if (!c->graph || c->graph->error.status != FPJIT_OK ||
        read_tensor(given, name, input, &c->graph->error) != FPJIT_OK)
        return 0;
    return graph_add(c->graph, (node){.op = OP_INPUT, .type = tensor_type(input)}, name);
}

static fpjit_value add_parameter(call *c, float number, const char *name)
{
    c->parameters[c->arguments.parameter_count++] = number;
    return fpjit_graph_parameter(c->graph, name);
}

static fpjit_value add_cast(call *c, fpjit_value x, spec type, const fpjit_tensor *supplied)
{
    fpjit_value scales = supplied ? add_input(c, supplied, "scales") : 0;
    if (type.scaled && !supplied)
        scales = graph_add(c->graph, (node){.op = OP_SCALE, .operands = {x}, .target = type}, NULL);
    return graph_add(c->graph, (node){.op = OP_CAST, .operands = {x, scales}, .type = type}, NULL);
}

/* That of the first tensor that is not in the host's memory, if there is one. */
static fpjit_device choose_device(const call *c, const fpjit_context *context)
{
    for (size_t i = 0; i < c->arguments.input_count; i++)
        if (c->inputs[i].device.kind != FPJIT_CPU)
            return c->inputs[i].device;
    return c->output.device.kind != FPJIT_CPU || !context ? c->output.device : context->device;
}

static fpjit_status call_begin(call *c, const fpjit_tensor *output, const char *name,
                               const uint64_t *seed, fpjit_stream stream, fpjit_error *error)
{
    memset(c->inputs, 0, sizeof c->inputs);
    TRY(read_tensor(output, name, &c->output, error));
    c->arguments = (fpjit_arguments){.size = sizeof c->arguments,
                                     .inputs = c->inputs,
                                     .outputs = &c->output,
                                     .output_count = 1,
                                     .parameters = c->parameters,
                                     .seed = seed,
                                     .stream = stream};
    c->graph = fpjit_graph_create();
    return FPJIT_OK;
}

static fpjit_status call_finish(call *c, fpjit_context *context, const char *name,
                                fpjit_value result, fpjit_error *error)
{
    fpjit_graph_output(c->graph, name, result);
    fpjit_prepare_options options = {.size = sizeof options,
                                     .device = choose_device(c, context),
                                     .inputs = c->inputs,
                                     .input_count = c->arguments.input_count,
                                     .outputs = &c->output,
                                     .output_count = 1};
    fpjit_kernel *kernel = NULL;
    fpjit_status status = fpjit_prepare(context, c->graph, &options, &kernel, error);
    fpjit_graph_free(c->graph);
    if (status == FPJIT_OK)
        status = fpjit_call(context, kernel, &c->arguments, error);
    fpjit_kernel_free(kernel);
    return status;
}

static fpjit_status cast_tensor(fpjit_context *context, const fpjit_tensor *from,
                                const char *from_name, const fpjit_tensor *to, const char *to_name,
                                const fpjit_cast_options *options, fpjit_error *error)
{
    fpjit_cast_options o;
    call c;
    TRY(sized_read(&o, sizeof o, options, "fpjit_cast_options", error));
    TRY(call_begin(&c, to, to_name, o.seed, o.stream, error));
    fpjit_value cast =
        add_cast(&c, add_input(&c, from, from_name), tensor_type(&c.output), o.scales);
    return call_finish(&c, context, to_name, cast, error);
}

fpjit_status fpjit_quantize(fpjit_context *context, const fpjit_tensor *x, const fpjit_tensor *q,
                            const fpjit_cast_options *options, fpjit_error *error)
{
    return cast_tensor(context, x, "x", q, "q", options, error);
}

fpjit_status fpjit_dequantize(fpjit_context *context, const fpjit_tensor *q, const fpjit_tensor *y,
                              const fpjit_cast_options *options, fpjit_error *error)
{
    return cast_tensor(context, q, "q", y, "y", options, error);
}

fpjit_status fpjit_simulate(fpjit_context *context, const fpjit_tensor *x,
                            const fpjit_spec *through, const fpjit_tensor *y,
                            const fpjit_cast_options *options, fpjit_error *error)
{
    if (!through)
        return FAIL(error, FPJIT_ERROR_ARGUMENT, "spec is NULL");
    fpjit_cast_options o;
    call c;
    TRY(sized_read(&o, sizeof o, options, "fpjit_cast_options", error));
    TRY(call_begin(&c, y, "y", o.seed, o.stream, error));
    fpjit_value rounded = add_cast(&c, add_input(&c, x, "x"), through->value, o.scales);
    return call_finish(&c, context, "y", add_cast(&c, rounded, tensor_type(&c.output), NULL),
                       error);
}

fpjit_status fpjit_matmul(fpjit_context *context, const fpjit_tensor *a, const fpjit_tensor *b,
                          const fpjit_tensor *result, const fpjit_matmul_options *options,
                          fpjit_error *error)
{
    fpjit_matmul_options o;
    call c;
    TRY(sized_read(&o, sizeof o, options, "fpjit_matmul_options", error));
    TRY(call_begin(&c, result, "c", o.seed, o.stream, error));
    spec type = tensor_type(&c.output);
    node gemm = {.op = OP_GEMM, .type = type.scaled ? spec_f32 : type};
    gemm.operands[GEMM_A] = add_input(&c, a, "a");
    gemm.operands[GEMM_B] = add_input(&c, b, "b");
    gemm.operands[GEMM_ALPHA] = add_parameter(&c, o.alpha ? *o.alpha : 1, "alpha");
    /* By its bits, because the host's mode may make a subnormal compare equal to zero. */
    if (bits_of_float(o.beta) << 1) {
        gemm.operands[GEMM_BETA] = add_parameter(&c, o.beta, "beta");
        gemm.operands[GEMM_C] = add_input(&c, result, "c");
    }
    if (o.bias)
        gemm.operands[GEMM_BIAS] = add_input(&c, o.bias, "bias");
    fpjit_value product = graph_add(c.graph, gemm, NULL);
    return call_finish(&c, context, "c", type.scaled ? add_cast(&c, product, type, NULL) : product,
                       error);
}
