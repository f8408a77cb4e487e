/* The public calls that build a graph. */
#include "ir/compose.h"

#include "base/float_mode.h"
#include "base/numbers.h"

#include <math.h>

fpjit_value fpjit_graph_input(fpjit_graph *graph, const char *name, const fpjit_spec *type)
{
    if (!type)
        return graph_refuse(graph, FPJIT_ERROR_ARGUMENT, "input: the spec is NULL");
    return graph_add(graph, (node){.op = OP_INPUT, .type = type->value}, name);
}

fpjit_value fpjit_graph_parameter(fpjit_graph *graph, const char *name)
{
    return graph_add(graph, (node){.op = OP_PARAMETER}, name);
}

fpjit_value fpjit_graph_constant(fpjit_graph *graph, float number)
{
    return fpjit_graph_constant_f64(graph, float_widened(number));
}

fpjit_value fpjit_graph_constant_f64(fpjit_graph *graph, double number)
{
    /* All NaNs print alike, so they are stored alike. */
    number = isnan(number) ? NAN : number;
    return graph_add(graph,
                     (node){.op = OP_CONSTANT,
                            .number = bits_of_float(double_narrowed(number)),
                            .wide_number = bits_of_double(number)},
                     NULL);
}

fpjit_value fpjit_graph_transpose(fpjit_graph *graph, fpjit_value x)
{
    return graph_add(graph, (node){.op = OP_TRANSPOSE, .operands = {x}}, NULL);
}

static fpjit_value add_for_spec(fpjit_graph *graph, graph_op op, fpjit_value x,
                                const fpjit_spec *type, const fpjit_cast_parts *parts)
{
    fpjit_cast_parts given;
    if (!graph_is_open(graph) ||
        sized_read(&given, sizeof given, parts, "fpjit_cast_parts", &graph->error) != FPJIT_OK)
        return 0;
    if (!type)
        return graph_refuse(graph, FPJIT_ERROR_ARGUMENT, "%s: the spec is NULL",
                            graph_ops[op].word);
    node n = {.op = op,
              .operands = {x, given.scales, given.zeros, given.tensor_scale,
                           (fpjit_value)given.importance}};
    *(op == OP_CAST ? &n.type : &n.target) = type->value;
    return graph_add_with_parts(graph, n, NULL);
}

fpjit_value fpjit_graph_scale(fpjit_graph *graph, fpjit_value x, const fpjit_spec *type)
{
    return add_for_spec(graph, OP_SCALE, x, type, NULL);
}

fpjit_value fpjit_graph_cast(fpjit_graph *graph, fpjit_value x, const fpjit_spec *type,
                             fpjit_value scales)
{
    return add_for_spec(graph, OP_CAST, x, type,
                        &(fpjit_cast_parts){sizeof(fpjit_cast_parts), scales});
}

fpjit_value fpjit_graph_tensor_scale(fpjit_graph *graph, fpjit_value x, const fpjit_spec *type)
{
    return add_for_spec(graph, OP_TENSOR_SCALE, x, type, NULL);
}

fpjit_value fpjit_graph_scale_with(fpjit_graph *graph, fpjit_value x, const fpjit_spec *type,
                                   const fpjit_cast_parts *parts)
{
    return add_for_spec(graph, OP_SCALE, x, type, parts);
}

fpjit_value fpjit_graph_zeros(fpjit_graph *graph, fpjit_value x, const fpjit_spec *type,
                              const fpjit_cast_parts *parts)
{
    return add_for_spec(graph, OP_ZEROS, x, type, parts);
}

fpjit_value fpjit_graph_cast_with(fpjit_graph *graph, fpjit_value x, const fpjit_spec *type,
                                  const fpjit_cast_parts *parts)
{
    return add_for_spec(graph, OP_CAST, x, type, parts);
}

fpjit_value fpjit_graph_unary(fpjit_graph *graph, fpjit_unary_op op, fpjit_value x)
{
    static const graph_op ops[] = {
        [FPJIT_NEG] = OP_NEG,   [FPJIT_ABS] = OP_ABS, [FPJIT_FLOOR] = OP_FLOOR,
        [FPJIT_SQRT] = OP_SQRT, [FPJIT_EXP] = OP_EXP, [FPJIT_LOG2] = OP_LOG2,
        [FPJIT_TANH] = OP_TANH, [FPJIT_ERF] = OP_ERF, [FPJIT_EXPONENT] = OP_EXPONENT};
    if ((unsigned)op >= COUNT_OF(ops))
        return graph_refuse(graph, FPJIT_ERROR_ARGUMENT, "the op is not an fpjit_unary_op");
    return graph_add(graph, (node){.op = ops[op], .operands = {x}}, NULL);
}

fpjit_value fpjit_graph_binary(fpjit_graph *graph, fpjit_binary_op op, fpjit_value x, fpjit_value y)
{
    static const graph_op ops[] = {[FPJIT_ADD] = OP_ADD,
                                   [FPJIT_SUB] = OP_SUB,
                                   [FPJIT_MUL] = OP_MUL,
                                   [FPJIT_DIV] = OP_DIV,
                                   [FPJIT_MIN] = OP_MIN,
                                   [FPJIT_MAX] = OP_MAX,
                                   [FPJIT_COPYSIGN] = OP_COPYSIGN,
                                   [FPJIT_LDEXP] = OP_LDEXP,
                                   [FPJIT_LESS] = OP_LESS,
                                   [FPJIT_LESS_EQUAL] = OP_LESS_EQUAL,
                                   [FPJIT_EQUAL] = OP_EQUAL,
                                   [FPJIT_NOT_EQUAL] = OP_NOT_EQUAL,
                                   [FPJIT_AND] = OP_AND,
                                   [FPJIT_OR] = OP_OR,
                                   [FPJIT_XOR] = OP_XOR,
                                   [FPJIT_SHIFT_LEFT] = OP_SHIFT_LEFT,
                                   [FPJIT_SHIFT_RIGHT] = OP_SHIFT_RIGHT};
    if ((unsigned)op >= COUNT_OF(ops))
        return graph_refuse(graph, FPJIT_ERROR_ARGUMENT, "the op is not an fpjit_binary_op");
    return graph_add(graph, (node){.op = ops[op], .operands = {x, y}}, NULL);
}

fpjit_value fpjit_graph_reduce(fpjit_graph *graph, fpjit_reduce_op op, fpjit_value x,
                               int64_t block_rows, int64_t block_columns)
{
    static const graph_op ops[] = {[FPJIT_REDUCE_AMAX] = OP_BLOCK_AMAX,
                                   [FPJIT_REDUCE_MIN] = OP_BLOCK_MIN,
                                   [FPJIT_REDUCE_MAX] = OP_BLOCK_MAX,
                                   [FPJIT_REDUCE_SUM] = OP_BLOCK_SUM,
                                   [FPJIT_REDUCE_EXTREME] = OP_BLOCK_EXTREME};
    if ((unsigned)op >= COUNT_OF(ops))
        return graph_refuse(graph, FPJIT_ERROR_ARGUMENT, "the op is not an fpjit_reduce_op");
    node n = {.op = ops[op], .operands = {x}, .target.block = {block_rows, block_columns}};
    return graph_add(graph, n, NULL);
}

fpjit_value fpjit_graph_select(fpjit_graph *graph, fpjit_value condition, fpjit_value x,
                               fpjit_value y)
{
    return graph_add(graph, (node){.op = OP_SELECT, .operands = {condition, x, y}}, NULL);
}

fpjit_value fpjit_graph_bits(fpjit_graph *graph, fpjit_value x, const fpjit_spec *type)
{
    if (!type)
        return graph_refuse(graph, FPJIT_ERROR_ARGUMENT, "bits: the spec is NULL");
    return graph_bits(graph, x, &type->value);
}

fpjit_value fpjit_graph_spread(fpjit_graph *graph, fpjit_value grid, fpjit_value like,
                               int64_t block_rows, int64_t block_columns)
{
    return graph_spread(graph, grid, like, (extent){block_rows, block_columns});
}

fpjit_value fpjit_graph_index(fpjit_graph *graph, fpjit_value like, int64_t block_rows,
                              int64_t block_columns)
{
    return graph_add(
        graph, (node){.op = OP_INDEX, .like = like, .target.block = {block_rows, block_columns}},
        NULL);
}

static bool takes_list(fpjit_graph *graph, const fpjit_value *values, size_t count)
{
    if (!values || count < 1 || count > LONGEST_LIST)
        graph_refuse(graph, FPJIT_ERROR_ARGUMENT, "a list has 1 to %d values", LONGEST_LIST);
    return graph_is_open(graph);
}

fpjit_value fpjit_graph_lookup(fpjit_graph *graph, const fpjit_value *table, size_t count,
                               fpjit_value index)
{
    return takes_list(graph, table, count) ? graph_look_up(graph, table, (int)count, index) : 0;
}

fpjit_value fpjit_graph_nearest(fpjit_graph *graph, const fpjit_value *table, size_t count,
                                fpjit_value x)
{
    return takes_list(graph, table, count) ? graph_nearest(graph, table, (int)count, x) : 0;
}

fpjit_value fpjit_graph_best(fpjit_graph *graph, const fpjit_value *values,
                             const fpjit_value *costs, size_t count)
{
    return takes_list(graph, values, count) && takes_list(graph, costs, count)
               ? graph_best(graph, values, costs, (int)count)
               : 0;
}

fpjit_value fpjit_graph_gemm(fpjit_graph *graph, fpjit_value a, fpjit_value b,
                             const fpjit_gemm_options *options)
{
    fpjit_gemm_options o;
    if (!graph_is_open(graph) ||
        sized_read(&o, sizeof o, options, "fpjit_gemm_options", &graph->error) != FPJIT_OK)
        return 0;
    node n = {.op = OP_GEMM,
              .type = o.to ? o.to->value : spec_f32,
              .operands = {a, b, o.alpha_value, o.beta_value, o.c, o.bias}};
    if (accumulator_read(o.accumulator, o.promote, &n.accumulator, &graph->error) != FPJIT_OK)
        return 0;
    fpjit_value product = graph_add(graph, n, NULL);
    interned_release(n.accumulator.format.table);
    return product;
}

void fpjit_graph_output(fpjit_graph *graph, const char *name, fpjit_value x)
{
    graph_add(graph, (node){.op = OP_OUTPUT, .operands = {x}}, name);
}
