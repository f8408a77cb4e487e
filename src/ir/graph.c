/* The graph's storage, its ports and its public builder. */
#include "ir/graph.h"

#include "base/float_mode.h"
#include "base/numbers.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

_Static_assert(sizeof(node) == 2 * sizeof(spec) + sizeof(accumulator) + 44 + NAME_BYTES,
               "nodes must have no padding");

#define AS_FACTS(op, word, class) [op] = {word, class},
const op_facts graph_ops[] = {GRAPH_OPS(AS_FACTS)};

const char *const gemm_operand_words[MOST_OPERANDS] = {
    [GEMM_ALPHA] = "alpha", [GEMM_BETA] = "beta", [GEMM_C] = "c", [GEMM_BIAS] = "bias"};

const char *const part_words[PARTS] = {
    [PART_ZEROS] = "zeros", [PART_TENSOR_SCALE] = "tensor_scale"};

static const graph_op port_ops[PORT_KINDS] = {[FPJIT_PORT_INPUT] = OP_INPUT,
                                              [FPJIT_PORT_OUTPUT] = OP_OUTPUT,
                                              [FPJIT_PORT_PARAMETER] = OP_PARAMETER};

fpjit_graph *fpjit_graph_create(void)
{
    enum { FIRST_CAPACITY = 8 };
    fpjit_graph *graph = malloc(sizeof *graph);
    node *nodes = malloc(FIRST_CAPACITY * sizeof *nodes);
    if (!graph || !nodes) {
        free(graph);
        free(nodes);
        return NULL;
    }
    nodes[0] = (node){.op = OP_CONSTANT};
    *graph = (fpjit_graph){.nodes = nodes, .count = 1, .capacity = FIRST_CAPACITY};
    return graph;
}

static void visit_tables(const node *n, void (*visit)(const value_table *table))
{
    visit(n->type.element.table);
    visit(n->target.element.table);
    visit(n->accumulator.format.table);
}

void graph_visit_tables(const fpjit_graph *graph, void (*visit)(const value_table *table))
{
    for (fpjit_value v = 1; v < graph->count; v++)
        visit_tables(&graph->nodes[v], visit);
}

void fpjit_graph_free(fpjit_graph *graph)
{
    if (!graph)
        return;
    graph_visit_tables(graph, table_release);
    free(graph->nodes);
    free(graph);
}

peeled graph_peel(const fpjit_graph *graph, fpjit_value value)
{
    peeled result = {value, false};
    while (graph->nodes[result.value].op == OP_TRANSPOSE)
        result = (peeled){graph->nodes[result.value].operands[0], !result.flipped};
    return result;
}

fpjit_value graph_find(const fpjit_graph *graph, const char *name, bool among_outputs)
{
    for (fpjit_value v = 1; v < graph->count; v++)
        if ((graph->nodes[v].op == OP_OUTPUT) == among_outputs &&
            strcmp(graph->nodes[v].name, name) == 0)
            return v;
    return 0;
}

fpjit_value graph_port(const fpjit_graph *graph, fpjit_port port, size_t index)
{
    if (!graph || (unsigned)port >= PORT_KINDS)
        return 0;
    for (fpjit_value v = 1; v < graph->count; v++)
        if (graph->nodes[v].op == port_ops[port] && graph->nodes[v].number == index)
            return v;
    return 0;
}

bool node_computes_in_f64(const fpjit_graph *graph, const node *n)
{
    bool wide = format_is_wide(&n->type.element);
    for (int i = 0; i < MOST_OPERANDS; i++)
        wide = wide || format_is_wide(&graph->nodes[n->operands[i]].type.element);
    return wide && !accumulator_is_defined(&n->accumulator);
}

bool node_is_stochastic(const node *n)
{
    return (n->op == OP_CAST || n->op == OP_GEMM) &&
           (n->type.element.round == ROUND_STOCHASTIC ||
            n->accumulator.format.round == ROUND_STOCHASTIC);
}

extent reduction_block(const node *n)
{
    return spec_part_block(&n->target, n->op == OP_TENSOR_SCALE ? PART_TENSOR_SCALE : PART_SCALES);
}

bool node_takes_part(const node *n, part which)
{
    bool uses = n->op == OP_CAST    ? which != PART_CODES
                : n->op == OP_SCALE ? which == PART_TENSOR_SCALE
                                    : n->op == OP_ZEROS && which == PART_SCALES;
    return uses && spec_has_part(n->op == OP_CAST ? &n->type : &n->target, which);
}

static fpjit_status give_name(const fpjit_graph *graph, node *n, const char *name,
                              fpjit_error *error)
{
    static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
    size_t length = strlen(name);
    if (length == 0 || length >= NAME_BYTES || strspn(name, letters) != length)
        return FAIL(error, FPJIT_ERROR_GRAPH,
                    "a name has 1 to %d letters, digits and underscores, unlike '%.80s'",
                    NAME_BYTES - 1, name);
    bool is_output = n->op == OP_OUTPUT;
    if (graph_find(graph, name, is_output))
        return FAIL(error, FPJIT_ERROR_GRAPH, "there is already %s named '%s'",
                    is_output ? "an output" : "a value", name);
    memcpy(n->name, name, length);
    return FPJIT_OK;
}

/* A transpose with no name of its own goes by its operand's. */
static const char *name_of_value(const fpjit_graph *graph, fpjit_value x)
{
    while (!graph->nodes[x].name[0] && graph->nodes[x].op == OP_TRANSPOSE)
        x = graph->nodes[x].operands[0];
    return graph->nodes[x].name;
}

static void name_port(const fpjit_graph *graph, node *n)
{
    bool is_output = n->op == OP_OUTPUT;
    if (is_output)
        memcpy(n->name, name_of_value(graph, n->operands[0]), NAME_BYTES);
    for (unsigned number = n->number; !n->name[0] || graph_find(graph, n->name, is_output);
         number++) {
        memset(n->name, 0, NAME_BYTES);
        snprintf(n->name, NAME_BYTES, "%u", number);
    }
}

static fpjit_status append(fpjit_graph *graph, node *n, const char *name, fpjit_error *error)
{
    if (graph->count == MOST_NODES)
        return FAIL(error, FPJIT_ERROR_GRAPH, "a graph holds at most %d nodes", MOST_NODES - 1);
    TRY(graph_check_node(graph, n, error));
    if (name)
        TRY(give_name(graph, n, name, error));
    if (graph->count == graph->capacity) {
        node *larger = realloc(graph->nodes, sizeof *larger * 2 * graph->capacity);
        if (!larger)
            return FAIL_MEMORY(error);
        graph->nodes = larger;
        graph->capacity *= 2;
    }
    for (int port = 0; port < PORT_KINDS; port++) {
        if (n->op != port_ops[port])
            continue;
        if (graph->port_counts[port] == MOST_PORTS)
            return FAIL(error, FPJIT_ERROR_GRAPH, "a graph has at most %d %ss", MOST_PORTS,
                        graph_ops[n->op].word);
        n->number = graph->port_counts[port]++;
        if (!name)
            name_port(graph, n);
    }
    visit_tables(n, table_retain);
    graph->nodes[graph->count++] = *n;
    return FPJIT_OK;
}

static bool is_open(const fpjit_graph *graph)
{
    return graph && graph->error.status == FPJIT_OK;
}

fpjit_value graph_add(fpjit_graph *graph, node n, const char *name)
{
    if (!is_open(graph) || append(graph, &n, name, &graph->error) != FPJIT_OK)
        return 0;
    return graph->count - 1;
}

fpjit_value graph_add_with_parts(fpjit_graph *graph, node n, const char *name)
{
    static const struct {
        part which;
        graph_op op;
    } choosers[] = {
        {PART_TENSOR_SCALE, OP_TENSOR_SCALE}, {PART_SCALES, OP_SCALE}, {PART_ZEROS, OP_ZEROS}};
    for (size_t i = 0; i < COUNT_OF(choosers); i++) {
        if (!node_takes_part(&n, choosers[i].which) || n.operands[choosers[i].which])
            continue;
        node chooser = {.op = choosers[i].op,
                        .operands = {n.operands[CAST_SOURCE]},
                        .target = n.op == OP_CAST ? n.type : n.target,
                        .line = n.line};
        for (part other = PART_SCALES; (int)other < PARTS; other++)
            chooser.operands[other] = node_takes_part(&chooser, other) ? n.operands[other] : 0;
        n.operands[choosers[i].which] = graph_add_with_parts(graph, chooser, NULL);
    }
    return graph_add(graph, n, name);
}

static fpjit_value refuse(fpjit_graph *graph, const char *reason)
{
    if (is_open(graph))
        error_write(&graph->error, FPJIT_ERROR_ARGUMENT, "%s", reason);
    return 0;
}

fpjit_value fpjit_graph_input(fpjit_graph *graph, const char *name, const fpjit_spec *type)
{
    if (!type)
        return refuse(graph, "input: the spec is NULL");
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
    if (!is_open(graph) ||
        sized_read(&given, sizeof given, parts, "fpjit_cast_parts", &graph->error) != FPJIT_OK)
        return 0;
    if (!type) {
        error_write(&graph->error, FPJIT_ERROR_ARGUMENT, "%s: the spec is NULL",
                    graph_ops[op].word);
        return 0;
    }
    node n = {.op = op, .operands = {x, given.scales, given.zeros, given.tensor_scale}};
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
    static const graph_op ops[] = {[FPJIT_NEG] = OP_NEG, [FPJIT_ABS] = OP_ABS};
    if ((unsigned)op >= COUNT_OF(ops))
        return refuse(graph, "the op is not an fpjit_unary_op");
    return graph_add(graph, (node){.op = ops[op], .operands = {x}}, NULL);
}

fpjit_value fpjit_graph_binary(fpjit_graph *graph, fpjit_binary_op op, fpjit_value x, fpjit_value y)
{
    static const graph_op ops[] = {
        [FPJIT_ADD] = OP_ADD, [FPJIT_SUB] = OP_SUB, [FPJIT_MUL] = OP_MUL,
        [FPJIT_DIV] = OP_DIV, [FPJIT_MIN] = OP_MIN, [FPJIT_MAX] = OP_MAX};
    if ((unsigned)op >= COUNT_OF(ops))
        return refuse(graph, "the op is not an fpjit_binary_op");
    return graph_add(graph, (node){.op = ops[op], .operands = {x, y}}, NULL);
}

fpjit_value fpjit_graph_reduce(fpjit_graph *graph, fpjit_reduce_op op, fpjit_value x,
                               int64_t block_rows, int64_t block_columns)
{
    static const graph_op ops[] = {[FPJIT_REDUCE_AMAX] = OP_BLOCK_AMAX,
                                   [FPJIT_REDUCE_MIN] = OP_BLOCK_MIN,
                                   [FPJIT_REDUCE_MAX] = OP_BLOCK_MAX};
    if ((unsigned)op >= COUNT_OF(ops))
        return refuse(graph, "the op is not an fpjit_reduce_op");
    node n = {.op = ops[op], .operands = {x}, .target.block = {block_rows, block_columns}};
    return graph_add(graph, n, NULL);
}

fpjit_value fpjit_graph_gemm(fpjit_graph *graph, fpjit_value a, fpjit_value b,
                             const fpjit_gemm_options *options)
{
    fpjit_gemm_options o;
    if (!is_open(graph) ||
        sized_read(&o, sizeof o, options, "fpjit_gemm_options", &graph->error) != FPJIT_OK)
        return 0;
    node n = {.op = OP_GEMM,
              .type = o.to ? o.to->value : spec_f32,
              .operands = {a, b, o.alpha_value, o.beta_value, o.c, o.bias}};
    if (accumulator_read(o.accumulator, o.promote, &n.accumulator, &graph->error) != FPJIT_OK)
        return 0;
    fpjit_value product = graph_add(graph, n, NULL);
    table_release(n.accumulator.format.table);
    return product;
}

void fpjit_graph_output(fpjit_graph *graph, const char *name, fpjit_value x)
{
    graph_add(graph, (node){.op = OP_OUTPUT, .operands = {x}}, name);
}

size_t fpjit_graph_port_count(const fpjit_graph *graph, fpjit_port port)
{
    return graph && (unsigned)port < PORT_KINDS ? graph->port_counts[port] : 0;
}

const char *fpjit_graph_port_name(const fpjit_graph *graph, fpjit_port port, size_t index)
{
    fpjit_value value = graph_port(graph, port, index);
    return value ? graph->nodes[value].name : NULL;
}

fpjit_status fpjit_graph_port_spec(const fpjit_graph *graph, fpjit_port port, size_t index,
                                   fpjit_spec **spec_out, fpjit_error *error)
{
    REQUIRE(spec_out, error);
    *spec_out = NULL;
    fpjit_value value = graph_port(graph, port, index);
    if (!value)
        return FAIL_ARGUMENT(error, "the graph has no such port: index %zu of %zu", index,
                             fpjit_graph_port_count(graph, port));
    return spec_export(&graph->nodes[value].type, spec_out, error);
}
