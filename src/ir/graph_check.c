/* The checker, which gives a node its type and its grain as it is added. */
#include "ir/graph.h"

#include "base/numbers.h"
#include "ir/definition.h"
#include "ir/number_text.h"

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
    bool is_scalar = node_is_number(&graph->nodes[value]);
    if (is_scalar && !(rule & SCALAR))
        return GRAPH_FAIL(error, "%s must be a tensor, not a number", role);
    if (!is_scalar && !(rule & TENSOR))
        return GRAPH_FAIL(error, "%s must be a constant or a parameter, not a tensor", role);
    return FPJIT_OK;
}

static spec arithmetic_type(const fpjit_graph *graph, const node *n)
{
    bool wide = false;
    for (int i = n->op == OP_SELECT; i < graph_ops[n->op].operands; i++)
        wide = wide || format_is_wide(&graph->nodes[n->operands[i]].type.element);
    return wide ? spec_f64 : spec_f32;
}

const char *const part_roles[BUILT_IN_PARTS] = {NULL, "the grid of scales",
                                                "the grid of zero points", "the tensor scale"};
static const char *const part_lacks[BUILT_IN_PARTS] = {NULL, "block", "zeros=supplied",
                                                       "tensor_scale=yes"};

static fpjit_status check_has_part(const spec *type, part which, const char *verb,
                                   fpjit_error *error)
{
    if (type->written)
        return GRAPH_FAIL(
            error, "%s is a written format, so it %s no %s: its encoder makes all its planes",
            type->written->name, verb, part_names[which]);
    if (!spec_has_part(type, which))
        return GRAPH_FAIL(error, "%.200s has no %s, so it %s no %s", spec_spell(type).text,
                          part_lacks[which], verb, part_names[which]);
    return FPJIT_OK;
}

static fpjit_status check_part(const fpjit_graph *graph, const node *n, const spec *type,
                               part which, fpjit_error *error)
{
    fpjit_value given = n->operands[which];
    if (given)
        TRY(check_has_part(type, which, "takes", error));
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
    for (part which = PART_SCALES; (int)which < BUILT_IN_PARTS; which++)
        TRY(check_part(graph, n, type, which, error));
    if (n->operands[CAST_IMPORTANCE] && !node_compares_errors(n))
        return GRAPH_FAIL(error,
                          "an importance weighs the search of rule=mse or of a list of peaks, but "
                          "nothing is searched for here in %.200s",
                          spec_spell(type).text);
    return check_operand(graph, n->operands[CAST_IMPORTANCE], TENSOR | OPTIONAL, "the importance",
                         error);
}

static fpjit_status check_cast(const fpjit_graph *graph, const node *n, fpjit_error *error)
{
    bool takes_numbers = spec_is_bare(&n->type) && !node_is_stochastic(n);
    TRY(check_operand(graph, n->operands[0], TENSOR | (takes_numbers ? SCALAR : 0), "the operand",
                      error));
    if (n->type.written && !n->type.written->encoder)
        return GRAPH_FAIL(error, "the format %s has no encode, so it can only be read",
                          n->type.written->name);
    return check_parts(graph, n, &n->type, error);
}

static fpjit_status check_bits(const node *from, const node *n, fpjit_error *error)
{
    const spec *unfit = spec_is_bare(&from->type) ? &n->type : &from->type;
    if (!spec_is_bare(unfit))
        return GRAPH_FAIL(error, "it needs plain codes, with no block or rotation, unlike %.200s",
                          spec_spell(unfit).text);
    if (from->type.element.bits != n->type.element.bits)
        return GRAPH_FAIL(error, "the widths differ: %.150s has %d bits, but %.150s has %d",
                          spec_spell(&from->type).text, from->type.element.bits,
                          spec_spell(&n->type).text, n->type.element.bits);
    return FPJIT_OK;
}

static fpjit_status check_whole_operands(const fpjit_graph *graph, const node *n,
                                         fpjit_error *error)
{
    enum { LONGEST_SHIFT = 24 };
    whole_range second = graph->nodes[n->operands[1]].whole;
    if (!is_whole(graph->nodes[n->operands[0]].whole) || !is_whole(second))
        return GRAPH_FAIL(error,
                          "it needs values that are sure to be whole numbers of up to 24 bits; "
                          "cast them to an integer, or take their bits");
    if (n->op >= OP_SHIFT_LEFT && !is_whole_within(second, 0, LONGEST_SHIFT))
        return GRAPH_FAIL(error, "it shifts by 0 to %d bits, but this could be %d to %d",
                          LONGEST_SHIFT, second.least, second.most);
    if (!is_whole(whole_range_of(graph, n)))
        return GRAPH_FAIL(error, "its result could have more than 24 bits");
    return FPJIT_OK;
}

static fpjit_status check_elementwise(const fpjit_graph *graph, node *n, fpjit_error *error)
{
    static const char *const roles[] = {"the first operand", "the second operand",
                                        "the third operand"};
    int count = graph_ops[n->op].operands;
    for (int i = 0; i < count && i < (int)COUNT_OF(roles); i++)
        TRY(check_operand(graph, n->operands[i], TENSOR | SCALAR,
                          count > 1 ? roles[i] : "the operand", error));
    if (n->op == OP_BITS)
        return check_bits(&graph->nodes[n->operands[0]], n, error);
    const spec *yes = &graph->nodes[n->operands[1]].type, *no = &graph->nodes[n->operands[2]].type;
    if (n->op == OP_SELECT && spec_is_bare(yes) && spec_same_storage(yes, no))
        n->type = *yes;
    else
        n->type = n->op >= OP_LESS ? spec_f32 : arithmetic_type(graph, n);
    return n->op >= OP_AND ? check_whole_operands(graph, n, error) : FPJIT_OK;
}

static fpjit_status check_block(extent block, bool allows_bands, fpjit_error *error)
{
    int64_t least = min64(block.rows, block.columns), most = max64(block.rows, block.columns);
    bool legal = most == FPJIT_WHOLE
                     ? least == 1 || least == most || (allows_bands && least <= LARGEST_BLOCK)
                     : most <= LARGEST_BLOCK;
    if (least < 1 || !legal)
        return GRAPH_FAIL(error,
                          "a block is a row, a column, the tensor, or has extents from 1 to %d",
                          LARGEST_BLOCK);
    return FPJIT_OK;
}

static fpjit_status check_spread(const fpjit_graph *graph, node *n, fpjit_error *error)
{
    extent block = n->target.block;
    if (n->op == OP_SPREAD)
        TRY(check_operand(graph, n->operands[0], TENSOR | SCALAR, "the grid", error));
    TRY(check_operand(graph, n->like, TENSOR, "what gives the shape", error));
    n->type = arithmetic_type(graph, n);
    TRY(check_block(block, n->op == OP_SPREAD && graph->shares_nodes, error));
    bool is_line =
        min64(block.rows, block.columns) == 1 && max64(block.rows, block.columns) == FPJIT_WHOLE;
    if (n->op == OP_INDEX && !is_line &&
        saturating_multiply(block.rows, block.columns) > LARGEST_WHOLE)
        return GRAPH_FAIL(error, "it counts in a row, a column, or a block of up to 2^24 entries");
    return FPJIT_OK;
}

static fpjit_status check_reduction(const fpjit_graph *graph, node *n, fpjit_error *error)
{
    if (node_chooses_part(n)) {
        part chosen = n->op == OP_SCALE   ? PART_SCALES
                      : n->op == OP_ZEROS ? PART_ZEROS
                                          : PART_TENSOR_SCALE;
        TRY(check_has_part(&n->target, chosen, "has", error));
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
    n->type = n->op == OP_TOTAL       ? spec_f64
              : n->op == OP_BLOCK_SUM ? spec_f32
                                      : arithmetic_type(graph, n);
    return check_block(n->target.block, false, error);
}

static fpjit_status check_gemm(const fpjit_graph *graph, const node *n, fpjit_error *error)
{
    TRY(check_operand(graph, n->operands[GEMM_B], TENSOR, "the second operand", error));
    for (int i = GEMM_ALPHA; i < GEMM_OPERANDS; i++) {
        int rule = i == GEMM_ALPHA || i == GEMM_BETA ? SCALAR : TENSOR;
        TRY(check_operand(graph, n->operands[i], rule | OPTIONAL, gemm_operand_words[i], error));
    }
    if (n->operands[GEMM_BETA] && !n->operands[GEMM_C])
        return GRAPH_FAIL(error, "beta has nothing to multiply without c");
    if (!spec_is_bare(&n->type))
        return GRAPH_FAIL(error,
                          "its own result is unscaled and not rotated; cast that result to %s",
                          spec_spell(&n->type).text);
    return accumulator_check(&n->accumulator, &graph->nodes[n->operands[GEMM_A]].type,
                             &graph->nodes[n->operands[GEMM_B]].type, error);
}

static fpjit_status check_types(const fpjit_graph *graph, node *n, fpjit_error *error)
{
    op_class class = node_class(n);
    if (class == CLASS_OUTPUT || class == CLASS_TRANSPOSE || class == CLASS_REDUCTION ||
        class == CLASS_GEMM)
        TRY(check_operand(graph, n->operands[0], TENSOR, "the operand", error));
    switch (class) {
    case CLASS_INPUT:
    case CLASS_MADE:
        break;
    case CLASS_SCALAR:
        n->type = spec_f32;
        break;
    case CLASS_OUTPUT:
        /* In an expanded graph, a written output takes only its shape from its operand. */
        n->type = n->type.written ? n->type : graph->nodes[n->operands[0]].type;
        break;
    case CLASS_TRANSPOSE:
        n->type = spec_transposed(&graph->nodes[n->operands[0]].type);
        break;
    case CLASS_CAST:
        return check_cast(graph, n, error);
    case CLASS_ELEMENTWISE:
        return check_elementwise(graph, n, error);
    case CLASS_SPREAD:
        return check_spread(graph, n, error);
    case CLASS_REDUCTION:
        return check_reduction(graph, n, error);
    case CLASS_GEMM:
        return check_gemm(graph, n, error);
    }
    return FPJIT_OK;
}

static extent grain_of(const fpjit_graph *graph, const node *n)
{
    extent first = graph->nodes[n->operands[0]].grain;
    if (n->op == OP_INPUT || n->op == OP_GEMM)
        return n->target.block.rows ? n->target.block : one_by_one;
    if (node_class(n) == CLASS_REDUCTION)
        return extent_product(first, reduction_block(n));
    if (n->op == OP_PLANE || n->op == OP_GRID)
        return extent_product(graph->nodes[n->like].grain, n->target.block);
    if (node_class(n) == CLASS_SPREAD || n->op == OP_LOOKUP)
        return graph->nodes[n->op == OP_LOOKUP ? n->operands[1] : n->like].grain;
    /* A grid that meets a tensor of its own shape is still that grid. */
    for (int i = 1; node_class(n) == CLASS_ELEMENTWISE && i < graph_ops[n->op].operands; i++)
        if (block_is_larger(graph->nodes[n->operands[i]].grain, first))
            first = graph->nodes[n->operands[i]].grain;
    return extent_flipped(first, n->op == OP_TRANSPOSE);
}

/* In f32, a constant from beyond its range would turn into 0 or infinity. */
static fpjit_status check_constants(const fpjit_graph *graph, const node *n, fpjit_error *error)
{
    for (int i = 0; i < MOST_OPERANDS && node_class(n) != CLASS_MADE; i++) {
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
    if (status != FPJIT_OK) {
        error_prefix(error, "%s", graph_ops[n->op].word);
        return status;
    }
    n->grain = grain_of(graph, n);
    n->whole = whole_range_of(graph, n);
    return FPJIT_OK;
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
