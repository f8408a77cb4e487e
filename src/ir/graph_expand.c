/* Rewrites a graph in the ops that the fuser fuses. Types keep their rotation, but from here on
 * it means nothing: a value is what its codes and scales decode to. */
#include "ir/expander.h"

#include "base/numbers.h"
#include "ir/arithmetic.h"

#include <math.h>

static const spec *type_of(const fpjit_graph *graph, fpjit_value value)
{
    return &graph->nodes[value].type;
}

static fpjit_value rotated(fpjit_graph *graph, fpjit_value x, const spec *by)
{
    spec run = {.rotation = by->rotation, .rotates_down = by->rotates_down};
    return by->rotation ? graph_add(graph, (node){spec_f32, run, OP_ROTATE, {x}}, NULL) : x;
}

/* The rotation is its own inverse. */
static fpjit_value unrotated(fpjit_graph *graph, fpjit_value x)
{
    return rotated(graph, x, type_of(graph, x));
}

/* ---- Public ops that others can state ---- */

/* A sum's lowest levels pair neighbours that lie in one register or one warp, so they are a sum of
 * their own. A whole tensor is cut into parts, which threads can share. */
static fpjit_value expand_sum(fpjit_graph *graph, fpjit_value x, extent block)
{
    enum { NEAR = 32, TENSOR_PARTS = 1024 };
    if (!spec_same_storage(type_of(graph, x), &spec_f32))
        x = graph_cast(graph, x, &spec_f32);
    if (block_is_tensor(block)) {
        node parts = {.target.block = block,
                      .op = OP_BLOCK_SUM,
                      .operands = {x},
                      .entries = {1, TENSOR_PARTS}};
        return graph_reduce(graph, OP_BLOCK_SUM, graph_add(graph, parts, NULL),
                            (extent){1, TENSOR_PARTS});
    }
    int64_t length = block.columns > 1 ? block.columns : block.rows;
    extent near =
        extent_flipped((extent){1, length == FPJIT_WHOLE ? NEAR : min64(length & -length, NEAR)},
                       block.columns == 1);
    if (extent_equal(near, block) || extent_equal(near, one_by_one))
        return graph_reduce(graph, OP_BLOCK_SUM, x, block);
    return graph_reduce(graph, OP_BLOCK_SUM, graph_reduce(graph, OP_BLOCK_SUM, x, near),
                        block_ratio(block, near));
}

/* The largest magnitude takes the sign that has it first. Earlier places weigh more. */
static fpjit_value expand_extreme(fpjit_graph *graph, fpjit_value x, extent block)
{
    if (block_is_tensor(block)) {
        x = expand_extreme(graph, expand_extreme(graph, x, (extent){1, FPJIT_WHOLE}),
                           (extent){FPJIT_WHOLE, 1});
        /* An empty tensor has a result too. */
        return graph_reduce(graph, OP_BLOCK_MAX, x, block);
    }
    fpjit_value top = graph_reduce(graph, OP_BLOCK_AMAX, x, block), zero = graph_number(graph, 0);
    fpjit_value weight = APPLY(graph, OP_SUB, graph_number(graph, LARGEST_WHOLE),
                               fpjit_graph_index(graph, x, block.rows, block.columns));
    if (!is_whole(graph->nodes[weight].whole))
        weight = graph_apply_with(graph, OP_MAX, weight, 1);
    fpjit_value is_top = fpjit_graph_binary(graph, FPJIT_EQUAL, APPLY(graph, OP_ABS, x),
                                            graph_spread(graph, top, x, block));
    fpjit_value is_negative =
        APPLY(graph, OP_LESS, APPLY(graph, OP_COPYSIGN, graph_number(graph, 1), x), zero);
    weight = APPLY(graph, OP_SELECT, is_top, weight, zero);
    fpjit_value first = graph_reduce(graph, OP_BLOCK_AMAX, weight, block);
    fpjit_value first_negative = graph_reduce(
        graph, OP_BLOCK_AMAX, APPLY(graph, OP_SELECT, is_negative, weight, zero), block);
    return APPLY(graph, OP_SELECT, APPLY(graph, OP_LESS, first_negative, first), top,
                 APPLY(graph, OP_NEG, top));
}

/* A block's power of two is worked out once. */
static fpjit_value expand_ldexp(fpjit_graph *graph, node n)
{
    node exponent = graph->nodes[n.operands[1]];
    if (exponent.op != OP_SPREAD || !is_whole_within(exponent.whole, -149, 127) ||
        format_is_wide(&type_of(graph, n.operands[0])->element))
        return graph_add(graph, n, NULL);
    exponent.operands[0] = APPLY(graph, OP_LDEXP, graph_number(graph, 1), exponent.operands[0]);
    return fpjit_graph_binary(graph, FPJIT_MUL, n.operands[0], graph_add(graph, exponent, NULL));
}

fpjit_value expand_plain(fpjit_graph *graph, node n)
{
    if (n.op == OP_BLOCK_SUM)
        return expand_sum(graph, n.operands[0], n.target.block);
    if (n.op == OP_BLOCK_EXTREME)
        return expand_extreme(graph, n.operands[0], n.target.block);
    return n.op == OP_LDEXP ? expand_ldexp(graph, n) : graph_add(graph, n, NULL);
}

/* ---- What a cast may assume of its scales ---- */

static bool rotates_alike(const spec *a, const spec *b)
{
    return a->rotation == b->rotation && a->rotates_down == b->rotates_down;
}

static bool tensor_scale_fits(const fpjit_graph *source, const node *rule)
{
    const node *chosen = &source->nodes[rule->operands[PART_TENSOR_SCALE]];
    return chosen == source->nodes ||
           (chosen->op == OP_TENSOR_SCALE && chosen->operands[0] == rule->operands[CAST_SOURCE] &&
            rotates_alike(&chosen->target, &rule->target) &&
            format_same_codes(&chosen->target.scale, &rule->target.scale) &&
            spec_least_peak(&chosen->target) <= spec_least_peak(&rule->target) &&
            scale_peaks_are_in_range(&chosen->target));
}

/* Marks a cast whose scales a rule chose. `cast` is the caller's own node. */
static void note_rule(const fpjit_graph *source, const node *cast, node *made)
{
    peeled grid = graph_peel(source, cast->operands[PART_SCALES]);
    const node *rule = &source->nodes[grid.value];
    if (rule->op != OP_SCALE)
        return;
    peeled measured = graph_peel(source, rule->operands[CAST_SOURCE]),
           own = graph_peel(source, cast->operands[CAST_SOURCE]);
    spec turned = grid.flipped ? spec_transposed(&rule->target) : rule->target;
    bool fits = measured.value == own.value && (measured.flipped != grid.flipped) == own.flipped &&
                rotates_alike(&turned, &cast->type) && tensor_scale_fits(source, rule) &&
                cast->operands[PART_TENSOR_SCALE] == rule->operands[PART_TENSOR_SCALE];
    made->target = rule->target;
    made->number |= CAST_HAS_RULE | (fits ? CAST_FITS_SOURCE : 0);
}

/* ---- The caller's nodes ---- */

/* No rounded value of a plain integer is past a float's range unless its source was. */
static bool may_end_round_trip(const spec *from, const spec *to)
{
    const format *f = &from->element, *result = &to->element;
    bool has_blocks = from->scaled || from->written;
    if (!from->written && (f->overflow == OVERFLOW_IEEE ||
                           (spec_is_bare(from) && f->kind == FORMAT_INTEGER && f->bias == 0)))
        return false;
    if (!spec_is_bare(to) || result->kind != FORMAT_FLOAT || result->overflow != OVERFLOW_IEEE ||
        !format_has_infinity(result) || result->bits == 64 || (!has_blocks && result->bits < 16))
        return false;
    double reach = fmax(format_largest(f), -format_lowest(f));
    if (from->scaled)
        reach *= format_largest(&from->scale) * (from->has_zeros ? 0x1p17 : 1);
    return from->rotation || from->has_tensor_scale || reach > format_largest(result);
}

typedef struct expander {
    const fpjit_graph *source;
    fpjit_graph *graph;
    arena *memory;
    fpjit_value *renamed; /* These two are for each node of the source. */
    written_tensor **written;
} expander;

static fpjit_value expand_gemm(const expander *e, const node *own, node n)
{
    bool cancel =
        accumulator_cancels_rotations(&n.accumulator, type_of(e->source, own->operands[GEMM_A]),
                                      type_of(e->source, own->operands[GEMM_B]));
    for (int i = 0; i < GEMM_OPERANDS; i++) {
        const spec *type = type_of(e->source, own->operands[i]);
        if (i > GEMM_B || (type->rotation && !cancel))
            n.operands[i] = unrotated(e->graph, n.operands[i]);
        else if (type->written)
            n.operands[i] = written_operand(e->graph, e->written[own->operands[i]], type,
                                            &n.accumulator, e->memory);
    }
    return graph_add(e->graph, n, NULL);
}

/* Those that see their operand as it is stored. */
static fpjit_value expand_stored(const expander *e, fpjit_value v, node n)
{
    fpjit_graph *graph = e->graph;
    const node *own = &e->source->nodes[v];
    const spec *type = type_of(e->source, own->operands[0]);
    written_tensor *t = e->written[own->operands[0]];
    if (n.op == OP_AS_STORED)
        return graph_cast(graph, n.operands[0], &n.type);
    if (n.op == OP_QUOTIENT && t)
        return graph_cast(graph, written_quotients(graph, t, type), &n.type);
    if (n.op == OP_OUTPUT && t)
        written_store(graph, t, type, n.number);
    fpjit_value made = graph_add(graph, n, NULL);
    if (n.op == OP_INPUT && n.type.written)
        return written_values(graph, e->written[v] = written_read(graph, made, &n.type, e->memory),
                              &n.type);
    e->written[v] = t;
    return made;
}

static fpjit_value expand_node(const expander *e, fpjit_value v)
{
    fpjit_graph *graph = e->graph;
    const node *own = &e->source->nodes[v];
    node n = *own;
    memset(n.name, 0, sizeof n.name);
    n.like = e->renamed[n.like];
    for (int i = 0; i < MOST_OPERANDS; i++)
        n.operands[i] = e->renamed[n.operands[i]];
    if (n.op == OP_GEMM)
        return expand_gemm(e, own, n);
    if (n.op == OP_INPUT || n.op == OP_OUTPUT || n.op == OP_TRANSPOSE ||
        node_class(&n) == CLASS_MADE)
        return expand_stored(e, v, n);

    for (int i = 0; i < MOST_OPERANDS; i++)
        n.operands[i] = unrotated(graph, n.operands[i]);
    if (n.op == OP_CAST || node_chooses_part(&n))
        n.operands[CAST_SOURCE] =
            rotated(graph, n.operands[CAST_SOURCE], n.op == OP_CAST ? &n.type : &n.target);
    if (n.op == OP_CAST && n.type.written) {
        e->written[v] = written_encode(graph, n.operands[CAST_SOURCE], &n.type, e->memory);
        return written_values(graph, e->written[v], &n.type);
    }
    if (n.op == OP_CAST) {
        n.number = may_end_round_trip(type_of(e->source, own->operands[CAST_SOURCE]), &n.type)
                       ? CAST_ENDS_ROUND_TRIP
                       : 0;
        note_rule(e->source, own, &n);
    }
    if (n.op == OP_ZEROS)
        return expand_zeros(graph, &n);
    if (n.op == OP_SCALE &&
        (n.target.rule == RULE_MINMAX || n.target.has_tensor_scale || node_compares_errors(&n)))
        return expand_scale(graph, &n, tensor_scale_fits(e->source, own));
    if (n.op == OP_TENSOR_SCALE)
        n.target.block = reduction_block(&n);
    return expand_plain(graph, n);
}

fpjit_status graph_expand(const fpjit_graph *graph, fpjit_graph **expanded, arena *memory,
                          fpjit_error *error)
{
    fpjit_graph *made = *expanded = fpjit_graph_create();
    if (!made)
        return FAIL_MEMORY(error);
    made->most_nodes = MOST_EXPANDED_NODES;
    made->shares_nodes = true;
    const char **labels = graph_labels(graph, memory);
    expander e = {graph, made, memory, ARENA_NEW(memory, fpjit_value, graph->count),
                  ARENA_NEW(memory, written_tensor *, graph->count)};
    fpjit_value *origins = NULL, named = 0;
    for (fpjit_value v = 1; v < graph->count && graph_is_open(made); v++) {
        made->line = graph->nodes[v].line;
        e.renamed[v] = expand_node(&e, v);
        while (named < made->count) {
            memcpy(made->nodes[named].name, labels[v], strlen(labels[v]) + 1);
            *ARENA_APPEND(memory, origins, named) = v;
        }
    }
    fpjit_status status = fpjit_graph_check(made, error);
    if (status == FPJIT_ERROR_GRAPH)
        error_prefix(error, "with its formats, rotations and scale rules written out");
    if (status == FPJIT_OK)
        graph_find_frames(made, origins, memory);
    return status;
}
