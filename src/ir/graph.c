/* The graph's storage and its ports. */
#include "ir/graph.h"

#include "base/numbers.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

_Static_assert(sizeof(node) == 2 * sizeof(spec) + sizeof(accumulator) + 84 + NAME_BYTES,
               "nodes must have no padding");

#define AS_FACTS(op, ...) [op] = {__VA_ARGS__},
const op_facts graph_ops[] = {GRAPH_OPS(AS_FACTS)};

const char *const gemm_operand_words[GEMM_OPERANDS] = {
    [GEMM_ALPHA] = "alpha", [GEMM_BETA] = "beta", [GEMM_C] = "c", [GEMM_BIAS] = "bias"};

const char *const part_words[CAST_OPERANDS] = {
    [PART_ZEROS] = "zeros", [PART_TENSOR_SCALE] = "tensor_scale", [CAST_IMPORTANCE] = "importance"};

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
    *graph = (fpjit_graph){
        .nodes = nodes, .count = 1, .capacity = FIRST_CAPACITY, .most_nodes = MOST_NODES};
    return graph;
}

static void visit_constants(const node *n, void (*visit)(const spec *type))
{
    visit(&n->type);
    visit(&n->target);
    if (n->accumulator.format.table)
        visit(&(spec){.element = n->accumulator.format});
}

fpjit_graph *graph_copy(const fpjit_graph *graph)
{
    fpjit_graph *copy = malloc(sizeof *copy);
    node *nodes = malloc(graph->count * sizeof *nodes);
    if (!copy || !nodes) {
        free(copy);
        free(nodes);
        return NULL;
    }
    *copy = *graph;
    copy->nodes = memcpy(nodes, graph->nodes, graph->count * sizeof *nodes);
    copy->capacity = graph->count;
    for (fpjit_value v = 1; v < graph->count; v++)
        visit_constants(&nodes[v], spec_hold);
    return copy;
}

void fpjit_graph_free(fpjit_graph *graph)
{
    if (!graph)
        return;
    for (fpjit_value v = 1; v < graph->count; v++)
        visit_constants(&graph->nodes[v], spec_drop);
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
    return wide && !accumulator_is_defined(&n->accumulator) && (n->op < OP_EXP || n->op > OP_BITS);
}

void graph_mark_cone(const fpjit_graph *graph, bool *is_marked, fpjit_value cut)
{
    for (fpjit_value v = graph->count - 1; v > 0; v--)
        for (int i = 0; is_marked[v] && v != cut && i < MOST_OPERANDS; i++)
            is_marked[graph->nodes[v].operands[i]] = true;
}

bool node_is_stochastic(const node *n)
{
    return (n->op == OP_CAST || n->op == OP_GEMM) &&
           (spec_is_stochastic(&n->type) || n->accumulator.format.round == ROUND_STOCHASTIC);
}

bool cast_keeps_codes(const fpjit_graph *graph, const node *cast)
{
    const spec *from = &graph->nodes[cast->operands[CAST_SOURCE]].type;
    const format *f = &cast->type.element;
    return !from->scaled && !cast->type.scaled && format_same_codes(&from->element, f) &&
           format_values_have_one_code(f);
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
    const spec *type = n->op == OP_CAST ? &n->type : &n->target;
    return uses && type->scaled && spec_has_part(type, which);
}

fpjit_status node_take_name(const fpjit_graph *graph, node *n, const char *name, fpjit_error *error)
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
    if (graph->count == graph->most_nodes)
        return FAIL(error, FPJIT_ERROR_GRAPH, "a graph holds at most %u nodes",
                    graph->most_nodes - 1);
    if (name)
        TRY(node_take_name(graph, n, name, error));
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
    visit_constants(n, spec_hold);
    graph->nodes[graph->count++] = *n;
    return FPJIT_OK;
}

static fpjit_value find_twin(const fpjit_graph *graph, const node *n)
{
    op_class class = node_class(n);
    if (!graph->shares_nodes || class == CLASS_INPUT || class == CLASS_OUTPUT ||
        class == CLASS_GEMM || n->op == OP_PARAMETER)
        return 0;
    for (fpjit_value v = graph->count - 1; v > n->operands[0]; v--) {
        const node *old = &graph->nodes[v];
        if (old->op == n->op && old->number == n->number &&
            memcmp(old->operands, n->operands, sizeof n->operands) == 0 &&
            memcmp(old, n, offsetof(node, line)) == 0)
            return v;
    }
    return 0;
}

fpjit_value graph_add(fpjit_graph *graph, node n, const char *name)
{
    enum {
        MOST_SHARED = 8
    }; /* For each node. It bounds the time that a stranger's text can take. */
    if (!graph_is_open(graph) || graph_check_node(graph, &n, &graph->error) != FPJIT_OK)
        return 0;
    n.line = graph->line;
    fpjit_value twin = find_twin(graph, &n);
    if (twin && ++graph->shared > MOST_SHARED * graph->most_nodes)
        return graph_refuse(graph, FPJIT_ERROR_GRAPH, "it repeats itself too often");
    if (twin)
        return twin;
    return append(graph, &n, name, &graph->error) == FPJIT_OK ? graph->count - 1 : 0;
}

fpjit_value graph_add_with_parts(fpjit_graph *graph, node n, const char *name)
{
    static const struct {
        part which;
        graph_op op;
    } choosers[] = {
        {PART_TENSOR_SCALE, OP_TENSOR_SCALE}, {PART_SCALES, OP_SCALE}, {PART_ZEROS, OP_ZEROS}};
    bool is_weighed = false;
    for (size_t i = 0; i < COUNT_OF(choosers); i++) {
        if (!node_takes_part(&n, choosers[i].which) || n.operands[choosers[i].which])
            continue;
        node chooser = {.op = choosers[i].op,
                        .operands = {n.operands[CAST_SOURCE]},
                        .target = n.op == OP_CAST ? n.type : n.target};
        for (part other = PART_SCALES; (int)other < BUILT_IN_PARTS; other++)
            chooser.operands[other] = node_takes_part(&chooser, other) ? n.operands[other] : 0;
        if (node_compares_errors(&chooser)) {
            chooser.operands[CAST_IMPORTANCE] = n.operands[CAST_IMPORTANCE];
            is_weighed = true;
        }
        n.operands[choosers[i].which] = graph_add_with_parts(graph, chooser, NULL);
    }
    /* An importance that nothing took stays, for the checker to refuse. */
    if (is_weighed && n.op == OP_CAST)
        n.operands[CAST_IMPORTANCE] = 0;
    return graph_add(graph, n, name);
}

fpjit_value graph_refuse(fpjit_graph *graph, fpjit_status status, const char *pattern, ...)
{
    if (!graph_is_open(graph))
        return 0;
    char reason[sizeof graph->error.message];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(reason, sizeof reason, pattern, arguments);
    va_end(arguments);
    error_write(&graph->error, status, "%s", reason);
    return 0;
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
