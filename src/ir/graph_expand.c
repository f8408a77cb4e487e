/* Rewrites a graph in the ops that the fuser fuses. Types keep their rotation, but from here on
 * it means nothing: a value is what its codes and scales decode to.
 *
 * New nodes that are alike are made once. A graph that grows too large keeps its first error, and
 * all later nodes are then 0. */
#include "ir/graph.h"

#include <math.h>

typedef struct expander {
    fpjit_graph *graph;
    const node *origin;
    const char *label;
    arena *memory;
} expander;

static fpjit_value append(const expander *e, node n)
{
    fpjit_graph *graph = e->graph;
    if (graph->count == MOST_NODES && graph->error.status == FPJIT_OK)
        error_write(
            &graph->error, FPJIT_ERROR_GRAPH,
            "with its rotations and scale rules written out, the graph has more than %d nodes",
            MOST_NODES - 1);
    if (graph->error.status != FPJIT_OK)
        return 0;
    n.line = e->origin->line;
    memcpy(n.name, e->label, strlen(e->label) + 1);
    *ARENA_APPEND(e->memory, graph->nodes, graph->count) = n;
    return graph->count - 1;
}

static fpjit_value add(const expander *e, node n)
{
    for (fpjit_value v = 1; v < e->graph->count; v++)
        if (memcmp(&e->graph->nodes[v], &n, offsetof(node, line)) == 0)
            return v;
    return append(e, n);
}

static const spec *type_of(const expander *e, fpjit_value value)
{
    return &e->graph->nodes[value].type;
}

static fpjit_value rotated(const expander *e, fpjit_value x, const spec *by)
{
    spec run = {.rotation = by->rotation, .rotates_down = by->rotates_down};
    return by->rotation ? add(e, (node){spec_f32, run, OP_ROTATE, {x}}) : x;
}

/* The rotation is its own inverse. */
static fpjit_value unrotated(const expander *e, fpjit_value x)
{
    return rotated(e, x, type_of(e, x));
}

static fpjit_value reduced(const expander *e, graph_op op, fpjit_value x, extent block)
{
    return add(e, (node){format_is_wide(&type_of(e, x)->element) ? spec_f64 : spec_f32,
                         {.block = block},
                         op,
                         {x}});
}

static fpjit_value scale_for_peak(const expander *e, const node *n, int peak)
{
    node scale = {
        n->type, n->target, OP_SCALE_OF, {[PART_TENSOR_SCALE] = n->operands[PART_TENSOR_SCALE]}};
    scale.operands[0] = reduced(e, OP_BLOCK_AMAX, n->operands[0], n->target.block);
    scale.target.peaks[0] = n->target.peaks[peak];
    return add(e, scale);
}

static fpjit_value squared_error(const expander *e, const node *n, fpjit_value scale)
{
    fpjit_value x = n->operands[0];
    node trial = {n->target, .op = OP_CAST,
                  .operands = {x, scale, 0, n->operands[PART_TENSOR_SCALE]}};
    trial.type.has_zeros = false;
    fpjit_value rounded = add(e, trial);
    /* Straight to f64, a scaled tensor would not have the values that the cast sees. */
    if (type_of(e, x)->scaled)
        x = add(e, (node){spec_f32, .op = OP_CAST, .operands = {x}});
    x = add(e, (node){spec_f64, .op = OP_CAST, .operands = {x}});
    fpjit_value error = add(e, (node){spec_f64, .op = OP_SUB, .operands = {x, rounded}});
    return reduced(e, OP_BLOCK_SQUARES, error, n->target.block);
}

static fpjit_value expand_scale(const expander *e, const node *n)
{
    fpjit_value x = n->operands[0];
    if (n->target.rule == RULE_MINMAX) {
        fpjit_value least = reduced(e, OP_BLOCK_MIN, x, n->target.block);
        return add(e, (node){n->type,
                             n->target,
                             OP_SCALE_OF,
                             {least, reduced(e, OP_BLOCK_MAX, x, n->target.block)}});
    }
    fpjit_value best = scale_for_peak(e, n, 0);
    fpjit_value least_error = n->target.peak_count > 1 ? squared_error(e, n, best) : 0;
    for (int i = 1; i < n->target.peak_count; i++) {
        fpjit_value scale = scale_for_peak(e, n, i), error = squared_error(e, n, scale);
        best = add(e, (node){n->type, n->target, OP_PICK, {best, scale, least_error, error}});
        least_error =
            add(e, (node){spec_f64, n->target, OP_PICK, {least_error, error, least_error, error}});
    }
    return best;
}

static fpjit_value expand_zeros(const expander *e, const node *n)
{
    fpjit_value least = reduced(e, OP_BLOCK_MIN, n->operands[0], n->target.block);
    return add(e, (node){n->type, n->target, OP_ZERO_OF, {least, n->operands[PART_SCALES]}});
}

/* No rounded value of a plain integer is past a float's range unless its source was. */
static bool may_end_round_trip(const spec *from, const spec *to)
{
    const format *f = &from->element, *result = &to->element;
    bool is_plain = !from->scaled && !from->rotation;
    if (f->overflow == OVERFLOW_IEEE || (is_plain && f->kind == FORMAT_INTEGER && f->bias == 0))
        return false;
    if (to->scaled || to->rotation || result->overflow != OVERFLOW_IEEE ||
        !format_has_infinity(result) || result->bits == 64 || (!from->scaled && result->bits < 16))
        return false;
    double reach = fmax(format_largest(f), -format_lowest(f));
    if (from->scaled)
        reach *= format_largest(&from->scale) * (from->has_zeros ? 0x1p17 : 1);
    return from->rotation || from->has_tensor_scale || reach > format_largest(result);
}

static fpjit_value expand_node(const expander *e, node n)
{
    if (n.op == OP_CAST && may_end_round_trip(type_of(e, n.operands[CAST_SOURCE]), &n.type))
        n.number = CAST_ENDS_ROUND_TRIP;
    bool cancel = n.op == OP_GEMM &&
                  accumulator_cancels_rotations(&n.accumulator, type_of(e, n.operands[GEMM_A]),
                                                type_of(e, n.operands[GEMM_B]));
    int first = cancel ? GEMM_B + 1 : 0;
    bool reads_values = n.op != OP_OUTPUT && n.op != OP_TRANSPOSE && n.op != OP_ASK;
    for (int i = first; i < MOST_OPERANDS && reads_values; i++)
        n.operands[i] = unrotated(e, n.operands[i]);
    if (n.op == OP_CAST || node_chooses_part(&n))
        n.operands[CAST_SOURCE] =
            rotated(e, n.operands[CAST_SOURCE], n.op == OP_CAST ? &n.type : &n.target);

    if (n.op == OP_ZEROS)
        return expand_zeros(e, &n);
    if (n.op == OP_SCALE &&
        (n.target.rule == RULE_MINMAX || n.target.has_tensor_scale || n.target.peak_count > 1))
        return expand_scale(e, &n);
    if (n.op == OP_TENSOR_SCALE)
        n.target.block = reduction_block(&n);
    return append(e, n);
}

fpjit_status graph_expand(const fpjit_graph *graph, fpjit_graph *expanded, arena *memory,
                          fpjit_error *error)
{
    const char **labels = graph_labels(graph, memory);
    fpjit_value *renamed = ARENA_NEW(memory, fpjit_value, graph->count);
    *expanded = (fpjit_graph){0};
    memcpy(expanded->port_counts, graph->port_counts, sizeof graph->port_counts);
    *ARENA_APPEND(memory, expanded->nodes, expanded->count) = graph->nodes[0];
    for (fpjit_value v = 1; v < graph->count; v++) {
        node n = graph->nodes[v];
        for (int i = 0; i < MOST_OPERANDS; i++)
            n.operands[i] = renamed[n.operands[i]];
        renamed[v] = expand_node(&(expander){expanded, &graph->nodes[v], labels[v], memory}, n);
    }
    return fpjit_graph_check(expanded, error);
}
