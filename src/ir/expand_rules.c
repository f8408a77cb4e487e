/* Writes out the rules that choose scales and zero points. One that searches tries each candidate
 * on the block, and keeps that of the least squared error. */
#include "ir/expander.h"

#include "base/numbers.h"

enum { ZERO_CANDIDATES = 3, MOST_TRIALS = ZERO_CANDIDATES * (SEARCHED_PEAKS + 1) };

typedef struct search {
    fpjit_graph *graph;
    const node *rule;
    fpjit_value x;
    fpjit_value unit, importance; /* The second may be 0. */
    uint32_t flags;               /* Of its casts. */
    int count;
    fpjit_value values[MOST_TRIALS], costs[MOST_TRIALS];
} search;

static fpjit_value summed(fpjit_graph *graph, fpjit_value x, extent block)
{
    return expand_plain(graph, (node){.target.block = block, .op = OP_BLOCK_SUM, .operands = {x}});
}

static fpjit_value reduced(fpjit_graph *graph, const node *rule, graph_op op)
{
    return graph_reduce(graph, op, rule->operands[CAST_SOURCE], rule->target.block);
}

/* Errors are in units of the block's own size, so that their squares stay in f32's range. */
static search begin_search(fpjit_graph *graph, const node *rule, uint32_t flags)
{
    search s = {graph, rule, rule->operands[CAST_SOURCE], .flags = flags};
    fpjit_value size = APPLY(graph, OP_EXPONENT, reduced(graph, rule, OP_BLOCK_AMAX));
    size = graph_apply_with(graph, OP_MAX, graph_apply_with(graph, OP_MIN, size, 126), -126);
    s.unit = graph_spread(
        graph, APPLY(graph, OP_LDEXP, graph_number(graph, 1), APPLY(graph, OP_NEG, size)), s.x,
        rule->target.block);
    if (rule->operands[CAST_IMPORTANCE])
        s.importance = graph_cast(graph, rule->operands[CAST_IMPORTANCE], &spec_f32);
    /* A rotation spreads each error evenly over its run. */
    extent run = spec_rotated_run(&rule->target);
    if (s.importance && rule->target.rotation)
        s.importance = graph_spread(graph, summed(graph, s.importance, run), s.x, run);
    return s;
}

/* If it wins, the result is `value`. */
static void try_cast(search *s, fpjit_value value, fpjit_value scale, fpjit_value zero)
{
    fpjit_graph *graph = s->graph;
    const spec *target = &s->rule->target;
    node trial = {*target,
                  *target,
                  OP_CAST,
                  {s->x, scale, zero, s->rule->operands[PART_TENSOR_SCALE]},
                  .number = s->flags};
    trial.type.has_zeros = zero != 0;
    fpjit_value error =
        APPLY(graph, OP_MUL, APPLY(graph, OP_SUB, s->x, graph_add(graph, trial, NULL)), s->unit);
    fpjit_value cost = APPLY(graph, OP_MUL, error, error);
    if (s->importance)
        cost = APPLY(graph, OP_MUL, cost, s->importance);
    if (block_is_tensor(target->block))
        cost = summed(graph, cost, (extent){1, FPJIT_WHOLE});
    s->values[s->count] = value;
    s->costs[s->count++] = summed(graph, cost, target->block);
}

static fpjit_value zero_for(fpjit_graph *graph, const node *rule, fpjit_value least,
                            fpjit_value scale)
{
    spec type = {.element = spec_part_format(&rule->target, PART_ZEROS)};
    return graph_add(graph, (node){type, rule->target, OP_ZERO_OF, {least, scale}}, NULL);
}

/* Those that keep the block's least value, its largest, and neither. */
static void list_zeros(const search *s, fpjit_value scale, fpjit_value zeros[ZERO_CANDIDATES])
{
    fpjit_graph *graph = s->graph;
    const format *f = &s->rule->target.element;
    spec type = {.element = spec_part_format(&s->rule->target, PART_ZEROS)};
    zeros[0] = zero_for(graph, s->rule, reduced(graph, s->rule, OP_BLOCK_MIN), scale);
    fpjit_value mirrored = zero_for(
        graph, s->rule, APPLY(graph, OP_NEG, reduced(graph, s->rule, OP_BLOCK_MAX)), scale);
    fpjit_value high =
        APPLY(graph, OP_SUB, graph_number(graph, format_largest(f) + format_lowest(f)), mirrored);
    fpjit_value middle = graph_apply_with(graph, OP_MUL, APPLY(graph, OP_ADD, zeros[0], high), 0.5);
    zeros[1] = graph_cast(graph, high, &type);
    zeros[2] = graph_cast(graph, APPLY(graph, OP_FLOOR, middle), &type);
}

static fpjit_value scale_for_peak(fpjit_graph *graph, const node *rule, float peak)
{
    node scale = {rule->type, rule->target, OP_SCALE_OF};
    bool has_range = rule->target.rule == RULE_MINMAX;
    scale.operands[0] = reduced(graph, rule, has_range ? OP_BLOCK_MIN : OP_BLOCK_AMAX);
    scale.operands[1] = has_range ? reduced(graph, rule, OP_BLOCK_MAX) : 0;
    if (rule->operands[PART_TENSOR_SCALE] && !has_range)
        scale.operands[PART_TENSOR_SCALE] =
            graph_spread(graph, rule->operands[PART_TENSOR_SCALE], scale.operands[0],
                         (extent){FPJIT_WHOLE, FPJIT_WHOLE});
    scale.target.peaks[0] = peak;
    scale.target.peak_count = (uint8_t)max64(scale.target.peak_count, 1);
    return graph_add(graph, scale, NULL);
}

fpjit_value expand_scale(fpjit_graph *graph, const node *rule, bool fits)
{
    peak_list peaks = spec_peaks(&rule->target);
    if (peaks.count == 1)
        return scale_for_peak(graph, rule, peaks.values[0]);
    search s = begin_search(graph, rule, CAST_HAS_RULE | (fits ? CAST_FITS_SOURCE : 0));
    bool has_zeros = rule->target.rule == RULE_MINMAX;
    for (int i = 0; i < peaks.count; i++) {
        fpjit_value scale = scale_for_peak(graph, rule, peaks.values[i]),
                    zeros[ZERO_CANDIDATES] = {0};
        if (has_zeros)
            list_zeros(&s, scale, zeros);
        for (int k = 0; k < (has_zeros ? ZERO_CANDIDATES : 1); k++)
            try_cast(&s, scale, scale, zeros[k]);
    }
    return graph_best(graph, s.values, s.costs, s.count);
}

fpjit_value expand_zeros(fpjit_graph *graph, const node *rule)
{
    fpjit_value scale = rule->operands[PART_SCALES], zeros[ZERO_CANDIDATES];
    if (!node_compares_errors(rule))
        return zero_for(graph, rule, reduced(graph, rule, OP_BLOCK_MIN), scale);
    search s = begin_search(graph, rule, 0);
    list_zeros(&s, scale, zeros);
    for (int k = 0; k < ZERO_CANDIDATES; k++)
        try_cast(&s, zeros[k], scale, zeros[k]);
    return graph_best(graph, s.values, s.costs, s.count);
}
