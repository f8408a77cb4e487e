#include "ir/compose.h"

#include "base/float_mode.h"
#include "base/numbers.h"

#include <math.h>

#define REFUSE_NODE(graph, ...) graph_refuse(graph, FPJIT_ERROR_GRAPH, __VA_ARGS__)

/* NULL if the graph has failed, or has no such value. */
static const node *node_of(fpjit_graph *graph, fpjit_value value)
{
    if (graph_is_open(graph) && (!value || value >= graph->count))
        REFUSE_NODE(graph, "an operand is not a value of this graph");
    return graph_is_open(graph) ? &graph->nodes[value] : NULL;
}

spec_text grain_spell(extent grain)
{
    return extent_equal(grain, one_by_one) ? (spec_text){"element"} : block_spell(grain);
}

fpjit_value graph_number(fpjit_graph *graph, double number)
{
    return fpjit_graph_constant_f64(graph, number);
}

fpjit_value graph_cast(fpjit_graph *graph, fpjit_value x, const spec *type)
{
    return graph_add_with_parts(graph, (node){*type, .op = OP_CAST, .operands = {x}}, NULL);
}

fpjit_value graph_bits(fpjit_graph *graph, fpjit_value x, const spec *type)
{
    return graph_add(graph, (node){*type, .op = OP_BITS, .operands = {x}}, NULL);
}

fpjit_value graph_reduce(fpjit_graph *graph, graph_op op, fpjit_value x, extent block)
{
    return graph_add(graph, (node){.target.block = block, .op = op, .operands = {x}}, NULL);
}

fpjit_value graph_spread(fpjit_graph *graph, fpjit_value x, fpjit_value like, extent block)
{
    node n = {.target.block = block, .op = OP_SPREAD, .operands = {x}, .like = like};
    return graph_add(graph, n, NULL);
}

static fpjit_value refuse_grains(fpjit_graph *graph, extent a, extent b)
{
    return REFUSE_NODE(
        graph,
        "the blocks do not nest: one value has an entry for each %s, and the other for each %s",
        grain_spell(a).text, grain_spell(b).text);
}

fpjit_value graph_spread_like(fpjit_graph *graph, fpjit_value x, fpjit_value like)
{
    if (!node_of(graph, x) || !node_of(graph, like))
        return 0;
    extent own = graph->nodes[x].grain, wanted = graph->nodes[like].grain;
    if (node_is_number(&graph->nodes[x]))
        return graph_spread(graph, x, like, one_by_one);
    if (!block_nests_in(wanted, own))
        return refuse_grains(graph, own, wanted);
    return extent_equal(own, wanted) ? x : graph_spread(graph, x, like, block_ratio(own, wanted));
}

extent graph_entries_in(fpjit_graph *graph, fpjit_value x, extent block)
{
    const node *n = node_of(graph, x);
    if (!n || node_is_number(n))
        return block;
    if (block_nests_in(n->grain, block))
        return block_ratio(block, n->grain);
    REFUSE_NODE(
        graph,
        "the blocks do not nest: the value has an entry for each %s, which does not divide %s",
        grain_spell(n->grain).text, block_spell(block).text);
    return (extent){0};
}

/* In f32, as the op itself would be. A sign changes exactly, so -0.1 is still an f64's. */
static fpjit_value fold(fpjit_graph *graph, graph_op op, const fpjit_value operands[3])
{
    const node *first = &graph->nodes[operands[0]], *second = &graph->nodes[operands[1]];
    bool is_arithmetic = op == OP_ADD || op == OP_SUB || op == OP_MUL || op == OP_DIV;
    if (first->op != OP_CONSTANT || (op != OP_NEG && (!is_arithmetic || second->op != OP_CONSTANT)))
        return 0;
    node made = {.op = op, .operands = {operands[0], operands[1]}};
    if (op != OP_NEG && graph_check_node(graph, &made, NULL) != FPJIT_OK)
        return 0;
    float_mode host = float_mode_enter();
    volatile float x = float_of_bits(first->number), y = float_of_bits(second->number);
    volatile float result = op == OP_NEG   ? -x
                            : op == OP_ADD ? x + y
                            : op == OP_SUB ? x - y
                            : op == OP_MUL ? x * y
                                           : x / y;
    double wide = op == OP_NEG ? -double_of_bits(first->wide_number) : result;
    made = (node){.op = OP_CONSTANT,
                  .number = bits_of_float(isnan(result) ? NAN : result),
                  .wide_number = bits_of_double(isnan(wide) ? NAN : wide)};
    float_mode_leave(host);
    return graph_add(graph, made, NULL);
}

fpjit_value graph_apply_to(fpjit_graph *graph, graph_op op, const fpjit_value operands[3])
{
    fpjit_value finest = 0;
    for (int i = 0; i < graph_ops[op].operands; i++) {
        const node *n = node_of(graph, operands[i]);
        if (!n)
            return 0;
        if (!node_is_number(n) &&
            (!finest || !block_nests_in(graph->nodes[finest].grain, n->grain)))
            finest = operands[i];
    }
    fpjit_value constant = fold(graph, op, operands);
    if (constant)
        return constant;
    node made = {.op = op};
    for (int i = 0; i < graph_ops[op].operands && graph_is_open(graph); i++)
        made.operands[i] = node_is_number(&graph->nodes[operands[i]])
                               ? operands[i]
                               : graph_spread_like(graph, operands[i], finest);
    return graph_add(graph, made, NULL);
}

fpjit_value graph_apply_with(fpjit_graph *graph, graph_op op, fpjit_value x, double number)
{
    return APPLY(graph, op, x, graph_number(graph, number));
}

/* ---- Lists ---- */

bool graph_check_index(fpjit_graph *graph, fpjit_value index, int count)
{
    const node *n = node_of(graph, index);
    if (n && !is_whole(n->whole))
        REFUSE_NODE(graph, "the index could leave its table: it may be any number. Cast it to an "
                           "unsigned integer first");
    else if (n && !is_whole_within(n->whole, 0, count - 1))
        REFUSE_NODE(
            graph,
            "the index could leave its table: it may be %d to %d, but the entries are 0 to %d",
            n->whole.least, n->whole.most, count - 1);
    return graph_is_open(graph);
}

/* Constants make a format, whose codes are the indexes. Returns 0 for any other list. */
static fpjit_value look_up_constant(fpjit_graph *graph, const fpjit_value *table, int count,
                                    fpjit_value index)
{
    float values[LONGEST_LIST];
    int bits = 32 - __builtin_clz((unsigned)count - 1);
    for (int i = 0; i < 1 << bits; i++) {
        const node *entry = node_of(graph, table[min64(i, count - 1)]);
        if (!entry || entry->op != OP_CONSTANT)
            return 0;
        values[i] = float_of_bits(entry->number);
    }
    spec type = {0};
    float_mode host = float_mode_enter();
    bool is_format = format_of_table(values, 1 << bits, &type.element, &graph->error) == FPJIT_OK &&
                     table_check(type.element.table, NULL) == FPJIT_OK;
    float_mode_leave(host);
    spec codes = spec_of_integers(bits, false);
    fpjit_value found = is_format ? graph_bits(graph, graph_cast(graph, index, &codes), &type) : 0;
    spec_drop(&type);
    return found;
}

/* The bits of the index choose among halves, from this bit down. */
static fpjit_value choose_by_bits(fpjit_graph *graph, const fpjit_value *table, int count,
                                  const fpjit_value *bits, int top)
{
    if (count == 1)
        return table[0];
    int half = 1 << top;
    fpjit_value low = choose_by_bits(graph, table, (int)min64(count, half), bits, top - 1);
    if (count <= half)
        return low;
    fpjit_value high = choose_by_bits(graph, table + half, count - half, bits, top - 1);
    return APPLY(graph, OP_SELECT, bits[top], high, low);
}

fpjit_value graph_look_up(fpjit_graph *graph, const fpjit_value *table, int count,
                          fpjit_value index)
{
    if (!graph_check_index(graph, index, count))
        return 0;
    if (graph->nodes[index].op == OP_CONSTANT || count == 1)
        return table[graph->nodes[index].whole.least];
    fpjit_value found = look_up_constant(graph, table, count, index), bits[8] = {0};
    int top = 31 - __builtin_clz((unsigned)count - 1);
    for (int bit = 0; bit <= top && !found; bit++)
        bits[bit] = graph_apply_with(graph, OP_AND, index, 1 << bit);
    return found ? found : choose_by_bits(graph, table, count, bits, top);
}

/* Neighbours meet in rounds, which keeps the chains short. It overwrites both lists. */
static fpjit_value winner_of(fpjit_graph *graph, fpjit_value *values, fpjit_value *costs, int count)
{
    for (int span = 1; span < count; span *= 2) {
        for (int i = 0; i + span < count; i += 2 * span) {
            fpjit_value is_better = APPLY(graph, OP_LESS, costs[i + span], costs[i]);
            values[i] = APPLY(graph, OP_SELECT, is_better, values[i + span], values[i]);
            if (2 * span < count)
                costs[i] = APPLY(graph, OP_SELECT, is_better, costs[i + span], costs[i]);
        }
    }
    return values[0];
}

fpjit_value graph_nearest(fpjit_graph *graph, const fpjit_value *table, int count, fpjit_value x)
{
    fpjit_value indexes[LONGEST_LIST] = {0}, distances[LONGEST_LIST] = {0};
    for (int i = 0; i < count; i++) {
        indexes[i] = graph_number(graph, i);
        distances[i] = APPLY(graph, OP_ABS, APPLY(graph, OP_SUB, x, table[i]));
    }
    return winner_of(graph, indexes, distances, count);
}

fpjit_value graph_best(fpjit_graph *graph, const fpjit_value *values, const fpjit_value *costs,
                       int count)
{
    fpjit_value own[LONGEST_LIST] = {0}, ordered[LONGEST_LIST] = {0};
    fpjit_value worst = graph_number(graph, INFINITY);
    for (int i = 0; i < count; i++) {
        own[i] = values[i];
        ordered[i] =
            APPLY(graph, OP_SELECT, APPLY(graph, OP_LESS, costs[i], worst), costs[i], worst);
    }
    return winner_of(graph, own, ordered, count);
}
