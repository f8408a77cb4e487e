/* The shapes of a graph's values, which are known only when a kernel runs. */
#include "ir/graph.h"

#include "base/numbers.h"

#include <inttypes.h>

static fpjit_status expect_shape(extent given, extent wanted, const char *role, fpjit_error *error)
{
    if (extent_equal(given, wanted))
        return FPJIT_OK;
    return FAIL(error, FPJIT_ERROR_SHAPE,
                "%s is %" PRId64 "x%" PRId64 ", but must be %" PRId64 "x%" PRId64, role, given.rows,
                given.columns, wanted.rows, wanted.columns);
}

static fpjit_status gemm_shape(const fpjit_graph *graph, const node *n, const extent *shapes,
                               extent *shape, fpjit_error *error)
{
    extent a = shapes[n->operands[GEMM_A]], b = shapes[n->operands[GEMM_B]];
    if (a.columns != b.rows)
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "cannot multiply %" PRId64 "x%" PRId64 " by %" PRId64 "x%" PRId64
                    ": the inner sizes differ",
                    a.rows, a.columns, b.rows, b.columns);
    *shape = (extent){a.rows, b.columns};
    if (n->operands[GEMM_C])
        TRY(expect_shape(shapes[n->operands[GEMM_C]], *shape, "c", error));
    if (n->operands[GEMM_BIAS])
        TRY(expect_shape(shapes[n->operands[GEMM_BIAS]], (extent){1, b.columns}, "bias", error));
    return accumulator_check_depth(&n->accumulator, &graph->nodes[n->operands[GEMM_A]].type,
                                   &graph->nodes[n->operands[GEMM_B]].type, a.columns, error);
}

static fpjit_status check_part_shapes(const node *n, const spec *type, const extent *shapes,
                                      fpjit_error *error)
{
    extent source = shapes[n->operands[CAST_SOURCE]];
    if (!type->scaled)
        return FPJIT_OK;
    for (part which = PART_SCALES; (int)which < BUILT_IN_PARTS; which++) {
        if (!node_takes_part(n, which))
            continue;
        extent wanted = extent_grid(source, spec_part_block(type, which));
        if (!extent_is_empty(wanted))
            TRY(expect_shape(shapes[n->operands[which]], wanted, part_roles[which], error));
    }
    return FPJIT_OK;
}

static bool stretches_to(extent own, extent shape)
{
    return (own.rows == 1 || own.rows == shape.rows) &&
           (own.columns == 1 || own.columns == shape.columns);
}

/* An axis of one entry gives way, if `stretches` is there to be set. */
static fpjit_status expect_stretched(extent own, extent shape, const char *role, bool *stretches,
                                     fpjit_error *error)
{
    if (!stretches || !stretches_to(own, shape))
        return expect_shape(own, shape, role, error);
    *stretches = *stretches || !extent_equal(own, shape);
    return FPJIT_OK;
}

static fpjit_status check_rotation(const spec *type, extent shape, fpjit_error *error)
{
    int64_t length = extent_flipped(shape, type->rotates_down).columns;
    if (!type->rotation || length % type->rotation == 0)
        return FPJIT_OK;
    return FAIL(error, FPJIT_ERROR_SHAPE, "rotate=%d does not divide the %s length, %" PRId64,
                type->rotation, type->rotates_down ? "column" : "row", length);
}

static fpjit_status elementwise_shape(const fpjit_graph *graph, const node *n, const extent *shapes,
                                      extent *shape, bool *stretches, fpjit_error *error)
{
    static const char *const roles[] = {"the first operand", "the second operand",
                                        "the third operand"};
    *shape = (extent){1, 1};
    for (int i = 0; i < graph_ops[n->op].operands; i++) {
        extent own = shapes[n->operands[i]];
        *shape = (extent){shape->rows == 1 ? own.rows : shape->rows,
                          shape->columns == 1 ? own.columns : shape->columns};
    }
    for (int i = 0; i < graph_ops[n->op].operands; i++)
        if (!node_is_number(&graph->nodes[n->operands[i]]))
            TRY(expect_stretched(shapes[n->operands[i]], *shape, roles[i], stretches, error));
    return FPJIT_OK;
}

static fpjit_status spread_shape(const fpjit_graph *graph, const node *n, const extent *shapes,
                                 extent *shape, fpjit_error *error)
{
    *shape = shapes[n->like];
    if (n->op == OP_INDEX || node_is_number(&graph->nodes[n->operands[0]]) ||
        extent_is_empty(*shape))
        return FPJIT_OK;
    return expect_shape(shapes[n->operands[0]], extent_grid(*shape, n->target.block), "the grid",
                        error);
}

static fpjit_status node_shape(const fpjit_graph *graph, const node *n, const extent *shapes,
                               extent *shape, bool *stretches, fpjit_error *error)
{
    extent first = shapes[n->operands[0]];
    switch (node_class(n)) {
    case CLASS_INPUT:
        break;
    case CLASS_SCALAR:
        *shape = (extent){1, 1};
        break;
    case CLASS_OUTPUT:
    case CLASS_MADE:
    case CLASS_TRANSPOSE:
        *shape = extent_flipped(first, n->op == OP_TRANSPOSE);
        break;
    case CLASS_REDUCTION:
        *shape = extent_grid(first, reduction_block(n));
        TRY(check_rotation(&n->target, first, error));
        if (n->operands[CAST_IMPORTANCE])
            TRY(expect_stretched(shapes[n->operands[CAST_IMPORTANCE]], first, "the importance",
                                 stretches, error));
        return check_part_shapes(n, &n->target, shapes, error);
    case CLASS_CAST:
        *shape = first;
        return check_part_shapes(n, &n->type, shapes, error);
    case CLASS_ELEMENTWISE:
        return elementwise_shape(graph, n, shapes, shape, stretches, error);
    case CLASS_SPREAD:
        return spread_shape(graph, n, shapes, shape, error);
    case CLASS_GEMM:
        return gemm_shape(graph, n, shapes, shape, error);
    }
    return FPJIT_OK;
}

static fpjit_status blame(const node *n, fpjit_status status, fpjit_error *error)
{
    if (n->line)
        error_prefix(error, "%s on line %u", graph_ops[n->op].word, n->line);
    else
        error_prefix(error, "%s", graph_ops[n->op].word);
    return status;
}

static fpjit_status follow_shapes(const fpjit_graph *graph, extent *shapes, bool *stretches,
                                  fpjit_error *error)
{
    for (fpjit_value v = 1; v < graph->count; v++) {
        const node *n = &graph->nodes[v];
        fpjit_status status = node_shape(graph, n, shapes, &shapes[v], stretches, error);
        if (status == FPJIT_OK && n->type.rotation)
            status = check_rotation(&n->type, shapes[v], error);
        if (status == FPJIT_OK &&
            saturating_multiply(shapes[v].rows, shapes[v].columns) > MOST_ELEMENTS)
            status =
                FAIL(error, FPJIT_ERROR_SHAPE, "the result would have more than 2^53 elements");
        if (status != FPJIT_OK)
            return blame(n, status, error);
    }
    return FPJIT_OK;
}

/* Whether it is the same to repeat its result as to repeat what it reads. */
static bool passes_stretch_on(const node *n)
{
    return (node_is_pointwise(n) && !n->type.rotation) || n->op == OP_TRANSPOSE ||
           n->op == OP_SPREAD;
}

static void stretch(const fpjit_graph *graph, fpjit_value value, extent wanted, extent *shapes,
                    bool *is_stretched)
{
    const node *n = &graph->nodes[value];
    extent *own = &shapes[value];
    if (node_is_number(n) || (n->op != OP_INPUT && !passes_stretch_on(n)))
        return;
    extent stretched = {own->rows == 1 ? wanted.rows : own->rows,
                        own->columns == 1 ? wanted.columns : own->columns};
    is_stretched[value] = is_stretched[value] || !extent_equal(stretched, *own);
    *own = stretched;
}

/* Hands each shape back to the inputs, which are then read with a stride of 0. So no later stage
 * sees operands of different shapes. */
static fpjit_status stretch_inputs(const fpjit_graph *graph, extent *shapes, fpjit_error *error)
{
    bool is_stretched[MOST_NODES] = {false};
    for (fpjit_value v = graph->count - 1; v > 0; v--) {
        const node *n = &graph->nodes[v];
        extent wanted = extent_flipped(shapes[v], n->op == OP_TRANSPOSE);
        for (int i = 0; passes_stretch_on(n) && i < graph_ops[n->op].operands; i++)
            stretch(graph, n->op == OP_SPREAD ? n->like : n->operands[i], wanted, shapes,
                    is_stretched);
        if (node_chooses_part(n))
            stretch(graph, n->operands[CAST_IMPORTANCE], shapes[n->operands[CAST_SOURCE]], shapes,
                    is_stretched);
    }
    for (const node *n = graph->nodes + 1; n < graph->nodes + graph->count; n++) {
        bool has_spread = n->op == OP_INDEX && is_stretched[n->like];
        for (int i = 0; i < (node_chooses_part(n) ? CAST_IMPORTANCE : MOST_OPERANDS); i++)
            has_spread = has_spread || (is_stretched[n->operands[i]] &&
                                        (!passes_stretch_on(n) || n->op == OP_SPREAD));
        if (has_spread)
            return blame(n,
                         FAIL(error, FPJIT_ERROR_SHAPE,
                              "it needs an input as it is, which elsewhere spreads over another "
                              "operand; declare that input 'per col', 'per row' or 'per tensor'"),
                         error);
    }
    return follow_shapes(graph, shapes, NULL, error);
}

fpjit_status graph_shapes(const fpjit_graph *graph, extent *shapes, fpjit_error *error)
{
    bool stretches = false;
    shapes[0] = (extent){0, 0};
    TRY(follow_shapes(graph, shapes, &stretches, error));
    return stretches ? stretch_inputs(graph, shapes, error) : FPJIT_OK;
}
