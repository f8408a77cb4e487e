/* The checker: types when a node is added, and shapes when a kernel runs. */
#include "ir/graph.h"

#include "base/numbers.h"
#include "ir/number_text.h"

#include <inttypes.h>

#define GRAPH_FAIL(error, ...) FAIL(error, FPJIT_ERROR_GRAPH, __VA_ARGS__)

typedef enum operand_rule {
    TENSOR = 1,
    SCALAR = 2,
    OPTIONAL = 4,
} operand_rule;

static fpjit_status check_operand(const fpjit_graph *graph, fpjit_value value, int rule,
                                  const char *role, fpjit_error *error)
{
    if (!value && (rule & OPTIONAL))
        return FPJIT_OK;
    if (!value || value >= graph->count || graph->nodes[value].op == OP_OUTPUT)
        return GRAPH_FAIL(error, "%s is not a value of this graph", role);
    bool is_scalar = node_class(&graph->nodes[value]) == CLASS_SCALAR;
    if (is_scalar && !(rule & SCALAR))
        return GRAPH_FAIL(error, "%s must be a tensor, not a number", role);
    if (!is_scalar && !(rule & TENSOR))
        return GRAPH_FAIL(error, "%s must be a constant or a parameter, not a tensor", role);
    return FPJIT_OK;
}

static spec arithmetic_type(const fpjit_graph *graph, const node *n)
{
    bool wide = format_is_wide(&graph->nodes[n->operands[0]].type.element) ||
                format_is_wide(&graph->nodes[n->operands[1]].type.element);
    return wide ? spec_f64 : spec_f32;
}

static const char *const part_roles[PARTS] = {NULL, "the grid of scales", "the grid of zero points",
                                              "the tensor scale"};
static const char *const part_lacks[PARTS] = {NULL, "block", "zeros=supplied", "tensor_scale=yes"};

static fpjit_status check_part(const fpjit_graph *graph, const node *n, const spec *type,
                               part which, fpjit_error *error)
{
    fpjit_value given = n->operands[which];
    if (given && !spec_has_part(type, which))
        return GRAPH_FAIL(error, "%.200s has no %s, so it takes no %s", spec_spell(type).text,
                          part_lacks[which], part_names[which]);
    if (!node_takes_part(n, which))
        return given ? GRAPH_FAIL(error, "it does not depend on the %s", part_names[which])
                     : FPJIT_OK;
    TRY(check_operand(graph, given, TENSOR, part_roles[which], error));
    spec wanted = {.element = spec_part_format(type, which)};
    if (!spec_same_storage(&graph->nodes[given].type, &wanted))
        return GRAPH_FAIL(error,
                          which == PART_TENSOR_SCALE
                              ? "the %s is %.200s, but must be %s; cast it first"
                              : "the %s are %.200s, but the spec's are %s; cast them first",
                          part_names[which], spec_spell(&graph->nodes[given].type).text,
                          spec_spell(&wanted).text);

    peeled grid = graph_peel(graph, given);
    const node *chosen = &graph->nodes[grid.value];
    extent block = extent_flipped(chosen->target.block, grid.flipped);
    if ((chosen->op == OP_SCALE || chosen->op == OP_ZEROS) && which != PART_TENSOR_SCALE &&
        !extent_equal(block, type->block))
        return GRAPH_FAIL(error, "the %s were chosen for block=%s, but the spec has block=%s",
                          part_names[which], block_spell(block).text,
                          block_spell(type->block).text);
    return FPJIT_OK;
}

static fpjit_status check_parts(const fpjit_graph *graph, const node *n, const spec *type,
                                fpjit_error *error)
{
    for (part which = PART_SCALES; (int)which < PARTS; which++)
        TRY(check_part(graph, n, type, which, error));
    return FPJIT_OK;
}

static fpjit_status check_binary(const fpjit_graph *graph, node *n, fpjit_error *error)
{
    TRY(check_operand(graph, n->operands[0], TENSOR | SCALAR, "the first operand", error));
    bool first_is_scalar = node_class(&graph->nodes[n->operands[0]]) == CLASS_SCALAR;
    TRY(check_operand(graph, n->operands[1], first_is_scalar ? TENSOR : TENSOR | SCALAR,
                      first_is_scalar ? "one operand" : "the second operand", error));
    n->type = arithmetic_type(graph, n);
    return FPJIT_OK;
}

static fpjit_status check_reduction(const fpjit_graph *graph, node *n, fpjit_error *error)
{
    if (node_chooses_part(n)) {
        part chosen = n->op == OP_SCALE   ? PART_SCALES
                      : n->op == OP_ZEROS ? PART_ZEROS
                                          : PART_TENSOR_SCALE;
        if (!spec_has_part(&n->target, chosen))
            return GRAPH_FAIL(error, "%.200s has no %s, so it has no %s",
                              spec_spell(&n->target).text, part_lacks[chosen], part_names[chosen]);
        if (chosen == PART_TENSOR_SCALE && n->target.has_tensor_scale == TENSOR_SCALE_SUPPLIED)
            return GRAPH_FAIL(error, "%.200s needs its tensor scale supplied",
                              spec_spell(&n->target).text);
        if (n->target.has_tensor_scale && n->target.rule != RULE_ABSMAX &&
            (chosen == PART_SCALES || n->target.rule == RULE_MINMAX))
            return GRAPH_FAIL(error, "rule=%s cannot choose under a tensor scale",
                              scale_rule_names[n->target.rule]);
        n->type = (spec){.element = spec_part_format(&n->target, chosen)};
        return check_parts(graph, n, &n->target, error);
    }
    int64_t least = min64(n->target.block.rows, n->target.block.columns);
    int64_t most = max64(n->target.block.rows, n->target.block.columns);
    bool legal = most == FPJIT_WHOLE ? least == 1 || least == most : most <= LARGEST_BLOCK;
    if (least < 1 || !legal)
        return GRAPH_FAIL(error,
                          "a block is a row, a column, the tensor, or has extents from 1 to %d",
                          LARGEST_BLOCK);
    n->type = reduction_sums(n) ? spec_f64 : arithmetic_type(graph, n);
    return FPJIT_OK;
}

static fpjit_status check_gemm(const fpjit_graph *graph, const node *n, fpjit_error *error)
{
    TRY(check_operand(graph, n->operands[GEMM_B], TENSOR, "the second operand", error));
    for (int i = GEMM_ALPHA; i < MOST_OPERANDS; i++) {
        int rule = i == GEMM_ALPHA || i == GEMM_BETA ? SCALAR : TENSOR;
        TRY(check_operand(graph, n->operands[i], rule | OPTIONAL, gemm_operand_words[i], error));
    }
    if (n->operands[GEMM_BETA] && !n->operands[GEMM_C])
        return GRAPH_FAIL(error, "beta has nothing to multiply without c");
    if (n->type.scaled || n->type.rotation)
        return GRAPH_FAIL(error,
                          "its own result is unscaled and not rotated; cast that result to %s",
                          spec_spell(&n->type).text);
    return accumulator_check(&n->accumulator, &graph->nodes[n->operands[GEMM_A]].type,
                             &graph->nodes[n->operands[GEMM_B]].type, error);
}

static fpjit_status check_types(const fpjit_graph *graph, node *n, fpjit_error *error)
{
    op_class class = node_class(n);
    if (class != CLASS_INPUT && class != CLASS_SCALAR && class != CLASS_BINARY)
        TRY(check_operand(graph, n->operands[0], TENSOR, "the operand", error));
    switch (class) {
    case CLASS_INPUT:
    case CLASS_FORMULA:
        break;
    case CLASS_ROTATION:
    case CLASS_SCALAR:
        n->type = spec_f32;
        break;
    case CLASS_OUTPUT:
        n->type = graph->nodes[n->operands[0]].type;
        break;
    case CLASS_TRANSPOSE:
        n->type = spec_transposed(&graph->nodes[n->operands[0]].type);
        break;
    case CLASS_UNARY:
        n->type = arithmetic_type(graph, n);
        break;
    case CLASS_CAST:
        return check_parts(graph, n, &n->type, error);
    case CLASS_BINARY:
        return check_binary(graph, n, error);
    case CLASS_REDUCTION:
        return check_reduction(graph, n, error);
    case CLASS_GEMM:
        return check_gemm(graph, n, error);
    }
    return FPJIT_OK;
}

/* In f32, a constant from beyond its range would turn into 0 or infinity. */
static fpjit_status check_constants(const fpjit_graph *graph, const node *n, fpjit_error *error)
{
    for (int i = 0; i < MOST_OPERANDS; i++) {
        const node *given = &graph->nodes[n->operands[i]];
        uint32_t size = given->number << 1;
        uint64_t wide_size = given->wide_number << 1;
        bool is_lost = size == 0 ? wide_size != 0 : size == 0xffU << 24 && wide_size >> 53 != 0x7ff;
        if (given->op == OP_CONSTANT && is_lost && !node_computes_in_f64(graph, n))
            return GRAPH_FAIL(error, "it is in f32, so it needs a number in f32's range, not %s",
                              wide_number_spell(double_of_bits(given->wide_number)).text);
    }
    return FPJIT_OK;
}

fpjit_status graph_check_node(const fpjit_graph *graph, node *n, fpjit_error *error)
{
    fpjit_status status = check_types(graph, n, error);
    if (status == FPJIT_OK)
        status = check_constants(graph, n, error);
    if (status != FPJIT_OK)
        error_prefix(error, "%s", graph_ops[n->op].word);
    return status;
}

fpjit_status fpjit_graph_check(const fpjit_graph *graph, fpjit_error *error)
{
    if (!graph)
        return FAIL(error, FPJIT_ERROR_MEMORY,
                    "the graph is NULL, as when fpjit_graph_create runs out of memory");
    if (graph->error.status != FPJIT_OK)
        return error_hand_over(&graph->error, error);
    if (graph->port_counts[FPJIT_PORT_OUTPUT] == 0)
        return GRAPH_FAIL(error, "the graph has no output");
    return FPJIT_OK;
}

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
    for (part which = PART_SCALES; (int)which < PARTS; which++) {
        if (!node_takes_part(n, which))
            continue;
        extent wanted = extent_grid(source, spec_part_block(type, which));
        if (!extent_is_empty(wanted))
            TRY(expect_shape(shapes[n->operands[which]], wanted, part_roles[which], error));
    }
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

/* The library makes these, but a grid that it took from the caller may have any shape. */
static fpjit_status check_formula_shapes(const node *n, const extent *shapes, fpjit_error *error)
{
    extent first = shapes[n->operands[0]];
    part given = n->op == OP_ZERO_OF ? PART_SCALES : PART_TENSOR_SCALE;
    if ((n->op != OP_SCALE_OF && n->op != OP_ZERO_OF) || !n->operands[given] || !first.rows ||
        !first.columns)
        return FPJIT_OK;
    return expect_shape(shapes[n->operands[given]], given == PART_SCALES ? first : (extent){1, 1},
                        part_roles[given], error);
}

static fpjit_status node_shape(const fpjit_graph *graph, const node *n, const extent *shapes,
                               extent *shape, fpjit_error *error)
{
    extent first = shapes[n->operands[0]], second = shapes[n->operands[1]];
    switch (node_class(n)) {
    case CLASS_INPUT:
        break;
    case CLASS_SCALAR:
        *shape = (extent){1, 1};
        break;
    case CLASS_OUTPUT:
    case CLASS_UNARY:
    case CLASS_TRANSPOSE:
        *shape = extent_flipped(first, n->op == OP_TRANSPOSE);
        break;
    case CLASS_REDUCTION:
        *shape = extent_grid(first, reduction_block(n));
        return check_part_shapes(n, &n->target, shapes, error);
    case CLASS_CAST:
        *shape = first;
        return check_part_shapes(n, &n->type, shapes, error);
    case CLASS_FORMULA:
        *shape = first;
        return check_formula_shapes(n, shapes, error);
    case CLASS_ROTATION:
        *shape = first;
        return check_rotation(&n->target, first, error);
    case CLASS_BINARY:
        *shape = node_class(&graph->nodes[n->operands[0]]) == CLASS_SCALAR ? second : first;
        if (node_class(&graph->nodes[n->operands[1]]) != CLASS_SCALAR)
            return expect_shape(second, *shape, "the second operand", error);
        break;
    case CLASS_GEMM:
        return gemm_shape(graph, n, shapes, shape, error);
    }
    return FPJIT_OK;
}

fpjit_status graph_shapes(const fpjit_graph *graph, extent *shapes, fpjit_error *error)
{
    shapes[0] = (extent){0, 0};
    for (fpjit_value v = 1; v < graph->count; v++) {
        const node *n = &graph->nodes[v];
        fpjit_status status = node_shape(graph, n, shapes, &shapes[v], error);
        if (status == FPJIT_OK && n->type.rotation)
            status = check_rotation(&n->type, shapes[v], error);
        if (status == FPJIT_OK &&
            saturating_multiply(shapes[v].rows, shapes[v].columns) > MOST_ELEMENTS)
            status =
                FAIL(error, FPJIT_ERROR_SHAPE, "the result would have more than 2^53 elements");
        if (status == FPJIT_OK)
            continue;
        if (n->line)
            error_prefix(error, "%s on line %u", graph_ops[n->op].word, n->line);
        else
            error_prefix(error, "%s", graph_ops[n->op].word);
        return status;
    }
    return FPJIT_OK;
}
