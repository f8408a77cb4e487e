/* The one-line calls. Each builds a graph, and prepares and calls it. */
#include "ops/one_line.h"

#include "base/numbers.h"
#include "runtime/context.h"
#include "runtime/kernel.h"
#include "runtime/tensor.h"

fpjit_status tensor_read_named(const fpjit_tensor *given, const char *name, fpjit_tensor *ours,
                               fpjit_error *error)
{
    if (!given)
        return FAIL_ARGUMENT(error, "%s is NULL", name);
    fpjit_status status = tensors_read(given, 0, ours, error);
    if (status == FPJIT_OK)
        status = tensor_check_planes(ours, error);
    if (status != FPJIT_OK)
        error_prefix(error, "%s", name);
    ours->size = sizeof *ours;
    return status;
}

fpjit_status read_plain_options(const fpjit_cast_options *given, fpjit_cast_options *ours,
                                fpjit_error *error)
{
    TRY(sized_read(ours, sizeof *ours, given, "fpjit_cast_options", error));
    if (ours->scales || ours->zeros || ours->tensor_scale || ours->amax || ours->transpose ||
        ours->importance)
        return FAIL_ARGUMENT(error,
                             "of the options, only the seed and the stream have a meaning here");
    return FPJIT_OK;
}

void call_begin(call *c, const uint64_t *seed, fpjit_stream stream)
{
    c->arguments = (fpjit_arguments){.size = sizeof c->arguments,
                                     .inputs = c->inputs,
                                     .outputs = c->outputs,
                                     .parameters_f64 = c->parameters,
                                     .seed = seed,
                                     .stream = stream};
    c->schedule = NULL;
    c->graph = fpjit_graph_create();
}

static bool is_open(const call *c)
{
    return graph_is_open(c->graph);
}

#define CALL_FAIL(c, ...) graph_refuse((c)->graph, FPJIT_ERROR_ARGUMENT, __VA_ARGS__)

/* That of an f32 tensor, if the tensor cannot be read. */
static spec read_type(call *c, const fpjit_tensor *given, const char *name, fpjit_tensor *ours)
{
    if (is_open(c) && tensor_read_named(given, name, ours, &c->graph->error) == FPJIT_OK)
        return tensor_type(ours);
    *ours = (fpjit_tensor){0};
    return spec_f32;
}

fpjit_value call_input(call *c, const fpjit_tensor *given, const char *name)
{
    spec type = read_type(c, given, name, &c->inputs[c->arguments.input_count++]);
    return graph_add(c->graph, (node){.op = OP_INPUT, .type = type}, name);
}

fpjit_value call_parameter(call *c, double number, const char *name)
{
    c->parameters[c->arguments.parameter_count++] = number;
    return fpjit_graph_parameter(c->graph, name);
}

fpjit_value call_cast(call *c, fpjit_value x, spec type)
{
    return graph_cast(c->graph, x, &type);
}

fpjit_value rotated_for(fpjit_graph *graph, fpjit_value x, const spec *type)
{
    spec rotated = {spec_f32.element, .rotation = type->rotation,
                    .rotates_down = type->rotates_down};
    node stored = {spec_f32, .op = OP_AS_STORED, .operands = {graph_cast(graph, x, &rotated)}};
    return graph_add(graph, stored, NULL);
}

static spec add_result(call *c, const fpjit_tensor *given, const char *name)
{
    return read_type(c, given, name, &c->outputs[c->arguments.output_count++]);
}

/* Only a spec that has a tensor scale is sure to suit the rule that chooses one. */
static void check_chosen_parts(call *c, const spec *type, const fpjit_tensor *result,
                               const char *name)
{
    if (is_open(c) && type->has_tensor_scale &&
        result->spec->value.has_tensor_scale != TENSOR_SCALE_CHOSEN)
        CALL_FAIL(c,
                  "the result %s has a tensor scale, but its spec lacks tensor_scale=yes and none "
                  "is supplied",
                  name);
}

spec call_result(call *c, const fpjit_tensor *given, const char *name)
{
    spec type = add_result(c, given, name);
    check_chosen_parts(c, &type, given, name);
    return type;
}

void call_output(call *c, const fpjit_tensor *given, const char *name, fpjit_value value)
{
    fpjit_graph_output(c->graph, name, call_cast(c, value, call_result(c, given, name)));
}

/* That of the first tensor that is not in the host's memory, if there is one. */
static fpjit_device choose_device(const call *c, const fpjit_context *context)
{
    for (size_t i = 0; i < c->arguments.input_count; i++)
        if (c->inputs[i].device.kind != FPJIT_CPU)
            return c->inputs[i].device;
    return c->outputs[0].device.kind != FPJIT_CPU ? c->outputs[0].device : context->device;
}

fpjit_status call_prepare(call *c, fpjit_context *context, fpjit_kernel **kernel,
                          fpjit_error *error)
{
    fpjit_prepare_options options = {.size = sizeof options,
                                     .inputs = c->inputs,
                                     .input_count = c->arguments.input_count,
                                     .outputs = c->outputs,
                                     .output_count = c->arguments.output_count,
                                     .schedule = c->schedule,
                                     .batch = c->arguments.batch,
                                     .allows_any_prepacked = true};
    if (is_open(c) && context)
        options.device = choose_device(c, context);
    fpjit_status status = fpjit_prepare(context, c->graph, &options, kernel, error);
    fpjit_graph_free(c->graph);
    /* The caller built no graph. */
    if (status == FPJIT_ERROR_GRAPH) {
        status = FPJIT_ERROR_ARGUMENT;
        if (error)
            error->status = status;
    }
    return status;
}

fpjit_status call_finish(call *c, fpjit_context *context, fpjit_error *error)
{
    fpjit_kernel *kernel = NULL;
    fpjit_status status = call_prepare(c, context, &kernel, error);
    if (status == FPJIT_OK)
        status = fpjit_call(context, kernel, &c->arguments, error);
    fpjit_kernel_free(kernel);
    return status;
}

/* ---- Casts ---- */

static void check_rule_under_tensor_scale(call *c, const spec *type, const fpjit_cast_options *o)
{
    if (o->tensor_scale && type->scaled &&
        (type->rule == RULE_MINMAX || (!o->scales && type->rule != RULE_ABSMAX)))
        CALL_FAIL(c, "rule=%s cannot choose under a tensor scale", scale_rule_names[type->rule]);
}

static fpjit_value cast_with_supplied(call *c, fpjit_value x, spec type,
                                      const fpjit_cast_options *o)
{
    node cast = {.op = OP_CAST, .operands = {x}, .type = type};
    if (type.written && (o->scales || o->zeros || o->tensor_scale))
        CALL_FAIL(c, "a written format chooses all of its planes, so none can be supplied");
    const fpjit_tensor *supplied[BUILT_IN_PARTS] = {NULL, o->scales, o->zeros, o->tensor_scale};
    for (int which = PART_SCALES; which < BUILT_IN_PARTS; which++)
        if (supplied[which])
            cast.operands[which] =
                call_input(c, supplied[which], part_words[which] ? part_words[which] : "scales");
    if (o->importance)
        cast.operands[CAST_IMPORTANCE] = call_input(c, o->importance, "importance");
    if (o->zeros && type.element.kind != FORMAT_INTEGER)
        CALL_FAIL(c, "only integers have zero points");
    check_rule_under_tensor_scale(c, &type, o);
    return graph_add_with_parts(c->graph, cast, NULL);
}

static void add_amax(call *c, fpjit_value x, const fpjit_tensor *amax)
{
    call_output(c, amax, "amax",
                fpjit_graph_reduce(c->graph, FPJIT_REDUCE_AMAX, x, FPJIT_WHOLE, FPJIT_WHOLE));
}

fpjit_status call_amax(fpjit_context *context, const fpjit_tensor *x, const fpjit_tensor *amax,
                       fpjit_stream stream, fpjit_error *error)
{
    call c;
    call_begin(&c, NULL, stream);
    add_amax(&c, call_input(&c, x, "x"), amax);
    return call_finish(&c, context, error);
}

/* With q's own spec, turned, the transpose has q's very codes. */
static void add_transpose(call *c, fpjit_value x, fpjit_value q, const fpjit_cast_options *o)
{
    spec type = add_result(c, o->transpose, "transpose");
    spec turned = is_open(c) ? spec_transposed(&c->graph->nodes[q].type) : type;
    if (spec_equal(&type, &turned)) {
        fpjit_graph_output(c->graph, "transpose", fpjit_graph_transpose(c->graph, q));
        return;
    }
    if (type.scaled && (o->scales || o->zeros))
        CALL_FAIL(c, "supplied scales serve the transpose only if it has the same spec, with its "
                     "blocks turned");
    node cast = {.op = OP_CAST, .operands = {fpjit_graph_transpose(c->graph, x)}, .type = type};
    if (o->importance && spec_compares_errors(&type) && is_open(c))
        cast.operands[CAST_IMPORTANCE] =
            fpjit_graph_transpose(c->graph, graph_find(c->graph, "importance", false));
    if (!type.scaled || !o->tensor_scale) {
        check_chosen_parts(c, &type, o->transpose, "transpose");
    } else if (!type.has_tensor_scale) {
        CALL_FAIL(c, "transpose has no plane for the supplied tensor scale");
    } else if (is_open(c)) {
        check_rule_under_tensor_scale(c, &type, o);
        cast.operands[PART_TENSOR_SCALE] = c->graph->nodes[q].operands[PART_TENSOR_SCALE];
    }
    fpjit_graph_output(c->graph, "transpose", graph_add_with_parts(c->graph, cast, NULL));
}

static fpjit_status finish_cast(call *c, fpjit_context *context, fpjit_value x, fpjit_value q,
                                const fpjit_cast_options *o, fpjit_error *error)
{
    if (o->transpose)
        add_transpose(c, x, q, o);
    if (o->amax)
        add_amax(c, x, o->amax);
    return call_finish(c, context, error);
}

static fpjit_status cast_tensor(fpjit_context *context, const fpjit_tensor *from,
                                const char *from_name, const fpjit_tensor *to, const char *to_name,
                                const fpjit_cast_options *options, fpjit_error *error)
{
    fpjit_cast_options o;
    call c;
    TRY(sized_read(&o, sizeof o, options, "fpjit_cast_options", error));
    call_begin(&c, o.seed, o.stream);
    spec own = add_result(&c, to, to_name), type = spec_with_supplied(own, o.zeros, o.tensor_scale);
    /* An empty grid has no data to show whether there are zero points. */
    if (is_open(&c) && own.scaled && extent_is_empty(extent_grid(tensor_shape(to), own.block)))
        own.has_zeros = type.has_zeros;
    if (is_open(&c) && !spec_equal(&own, &type) && (!o.zeros || own.element.kind == FORMAT_INTEGER))
        CALL_FAIL(&c, "%s has no plane for the supplied %s", to_name,
                  part_names[own.has_zeros == type.has_zeros ? PART_TENSOR_SCALE : PART_ZEROS]);
    if (!o.tensor_scale)
        check_chosen_parts(&c, &type, to, to_name);
    fpjit_value x = call_input(&c, from, from_name), q = cast_with_supplied(&c, x, type, &o);
    fpjit_graph_output(c.graph, to_name, q);
    return finish_cast(&c, context, x, q, &o, error);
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
        return FAIL_ARGUMENT(error, "spec is NULL");
    fpjit_cast_options o;
    call c;
    TRY(sized_read(&o, sizeof o, options, "fpjit_cast_options", error));
    call_begin(&c, o.seed, o.stream);
    fpjit_value source = call_input(&c, x, "x");
    fpjit_value rounded = cast_with_supplied(
        &c, source, spec_with_supplied(through->value, o.zeros, o.tensor_scale), &o);
    call_output(&c, y, "y", rounded);
    return finish_cast(&c, context, source, rounded, &o, error);
}
