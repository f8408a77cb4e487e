#include "codegen/survey.h"

#include "ir/definition.h"

static const node *node_in(const cone *c, fpjit_value value)
{
    return &c->passes->graph->nodes[value];
}

static bool is_stored(const cone *c, fpjit_value value)
{
    return pass_finds_stored(c->passes, value, c->pass_index);
}

static void blame(cone *c, fpjit_value value)
{
    if (!c->blamed)
        c->blamed = value;
}

static void need_stored(cone *c, fpjit_value value)
{
    value = graph_peel(c->passes->graph, value).value;
    c->seen[value] |= SEEN_ELSEWHERE;
    if (!pass_finds_stored(c->passes, value, c->pass_index))
        blame(c, value);
}

/* ---- Grids ---- */

static void survey(cone *c, fpjit_value value, bool flipped);

/* The block of the pass's positions for which a value is sure to have an entry each. 0 if none. */
static extent block_in_pass(const cone *c, fpjit_value value, bool flipped)
{
    frame own = frame_of(c->passes->graph, value, flipped),
          domain = c->passes->graph->frames[c->domain];
    bool is_related = own.root == domain.root && own.flipped == domain.flipped &&
                      extent_equal(own.entries, one_by_one) &&
                      extent_equal(domain.entries, one_by_one) &&
                      domain.block.rows != FPJIT_WHOLE && domain.block.columns != FPJIT_WHOLE;
    return is_related && block_nests_in(domain.block, own.block)
               ? block_ratio(own.block, domain.block)
               : (extent){0};
}

/* A grid is the pass's own if it belongs to the pass's positions. Only then can a reduction for it
 * be done on the way. */
static void survey_grid(cone *c, fpjit_value value, bool flipped, extent block, bool is_own)
{
    const node *n = node_in(c, value);
    if (node_is_number(n))
        return;
    is_own = is_own && extent_equal(block_in_pass(c, value, flipped), block);
    uint8_t mark = !is_own ? SEEN_AS_FOREIGN : flipped ? CHOSEN_FLIPPED : CHOSEN_PLAIN;
    if (is_stored(c, value) || c->seen[value] & mark) {
        c->seen[value] |= SEEN_ELSEWHERE;
        return;
    }
    c->seen[value] |= mark;
    extent keys = is_own && node_class(n) == CLASS_REDUCTION
                      ? block_in_pass(c, n->operands[0], flipped)
                      : (extent){0};
    if (keys.rows) {
        if (extent_equal(keys, one_by_one))
            survey(c, n->operands[0], flipped);
        else
            survey_grid(c, n->operands[0], flipped, keys, true);
        c->reductions[c->reduction_count++] = (chosen_reduction){value, flipped, block, keys};
    } else if (n->op == OP_SPREAD) {
        survey_grid(c, n->operands[0], flipped,
                    extent_product(block, extent_flipped(n->target.block, flipped)), is_own);
    } else if (n->op == OP_LOOKUP) {
        need_stored(c, n->operands[0]);
        survey_grid(c, n->operands[1], flipped, block, is_own);
    } else if (node_is_pointwise(n) || n->op == OP_TRANSPOSE) {
        for (int i = 0; i < MOST_OPERANDS; i++)
            survey_grid(c, n->operands[i], flipped != (n->op == OP_TRANSPOSE), block, is_own);
    } else {
        blame(c, value);
    }
}

/* ---- A product's operands ---- */

static void survey_foreign(cone *c, fpjit_value grid)
{
    survey_grid(c, grid, false, one_by_one, false);
}

static bool has_chosen_part(const cone *c, const node *cast)
{
    for (int which = PART_SCALES; which < BUILT_IN_PARTS; which++) {
        fpjit_value grid = graph_peel(c->passes->graph, cast->operands[which]).value;
        const node *n = node_in(c, grid);
        bool is_chosen = node_class(n) == CLASS_REDUCTION || n->op == OP_ZERO_OF ||
                         (which == PART_SCALES && cast->number & CAST_HAS_RULE);
        if (is_chosen && !is_stored(c, grid))
            return true;
    }
    return false;
}

/* Packing runs many times over an operand, so it takes on no product, reduction or rotation. */
static bool can_pack(cone *c, fpjit_value value)
{
    const node *n = node_in(c, value);
    c->seen[value] |= SEEN_ELSEWHERE;
    if (node_is_number(n) || is_stored(c, value) || c->seen[value] & FOUND_PACKABLE)
        return true;
    if (n->op == OP_GEMM || n->op == OP_ROTATE || node_class(n) == CLASS_REDUCTION ||
        (n->op == OP_CAST && has_chosen_part(c, n)))
        return false;
    bool can = true;
    for (int i = MOST_OPERANDS - 1; i >= 0 && can; i--) {
        fpjit_value operand = n->operands[i];
        bool is_grid = n->op == OP_FACTORED && !extent_equal(node_in(c, operand)->grain, n->grain);
        if (n->op == OP_KEEP)
            need_stored(c, value);
        else if (operand &&
                 ((n->op == OP_CAST && i != CAST_SOURCE) || (n->op == OP_LOOKUP && i == 0)))
            need_stored(c, operand);
        else if (n->op == OP_SPREAD || is_grid)
            survey_foreign(c, operand);
        else
            can = can_pack(c, operand);
    }
    c->seen[value] |= can ? FOUND_PACKABLE : 0;
    return can;
}

/* Whether one reduction of each of the cast's own blocks gives the grid, with stored values. */
static bool is_chosen_at_once(cone *c, const node *cast, fpjit_value grid)
{
    const node *n = node_in(c, grid);
    c->seen[grid] |= SEEN_ELSEWHERE;
    if (n->op == OP_SPREAD && block_is_tensor(n->target.block))
        survey_foreign(c, n->operands[0]);
    if (!grid || is_stored(c, grid) || n->op == OP_SPREAD)
        return n->op != OP_SPREAD || block_is_tensor(n->target.block);
    if (node_class(n) == CLASS_REDUCTION)
        return n->operands[0] == cast->operands[CAST_SOURCE] &&
               extent_equal(n->target.block, cast->type.block);
    bool is = n->op == OP_SCALE_OF || n->op == OP_ZERO_OF;
    for (int i = 0; i < BUILT_IN_PARTS && is; i++)
        is = is_chosen_at_once(c, cast, n->operands[i]);
    return is;
}

/* The exception: an activation may be quantized as it is packed, in short blocks along K. */
static bool can_quantize_in_packing(cone *c, fpjit_value value)
{
    const node *n = node_in(c, value);
    extent block = n->type.block;
    if (n->op != OP_CAST || block.rows != 1 || block.columns == 1 || !c->longest_packed_block ||
        c->longest_packed_block % block.columns != 0 ||
        !is_chosen_at_once(c, n, n->operands[PART_SCALES]) ||
        !is_chosen_at_once(c, n, n->operands[PART_ZEROS]) || !can_pack(c, n->operands[CAST_SOURCE]))
        return false;
    if (n->operands[PART_TENSOR_SCALE])
        need_stored(c, n->operands[PART_TENSOR_SCALE]);
    return true;
}

/* An operand that cannot be packed is stored in its narrowest form. */
static fpjit_value narrowest_form(const cone *c, fpjit_value value)
{
    const fpjit_graph *graph = c->passes->graph;
    for (;;) {
        value = graph_peel(graph, value).value;
        const node *n = &graph->nodes[value];
        if (n->op != OP_CAST || n->type.scaled ||
            n->type.element.bits <= graph->nodes[n->operands[CAST_SOURCE]].type.element.bits)
            return value;
        value = n->operands[CAST_SOURCE];
    }
}

static void survey_gemm(cone *c, fpjit_value value, bool flipped)
{
    /* Of two products the earlier is stored, so that the later one's pass can use both. */
    if (c->gemm.value) {
        blame(c, value < c->gemm.value ? value : c->gemm.value);
        return;
    }
    const node *n = node_in(c, value);
    c->gemm = (peeled){value, flipped};
    for (int side = GEMM_A; side <= GEMM_B; side++)
        if (!can_pack(c, n->operands[side]) &&
            !(side == GEMM_A && can_quantize_in_packing(c, n->operands[side])))
            blame(c, narrowest_form(c, n->operands[side]));
    if (n->operands[GEMM_BIAS])
        need_stored(c, n->operands[GEMM_BIAS]);
    survey(c, n->operands[GEMM_C], flipped);
}

/* ---- Elements ---- */

static void survey_cast(cone *c, const node *n, bool flipped)
{
    survey(c, n->operands[CAST_SOURCE], flipped);
    if (n->operands[PART_TENSOR_SCALE])
        need_stored(c, n->operands[PART_TENSOR_SCALE]);
    for (int which = PART_ZEROS; which >= PART_SCALES; which--)
        survey_grid(c, n->operands[which], flipped, extent_flipped(n->type.block, flipped), true);
}

static void survey(cone *c, fpjit_value value, bool flipped)
{
    const node *n = node_in(c, value);
    uint8_t mark = flipped ? SEEN_FLIPPED : SEEN_PLAIN;
    if (node_is_number(n) || (c->seen[value] & mark))
        return;
    c->seen[value] |= mark;

    bool is_root = value == graph_peel(c->passes->graph, c->domain).value && !c->block.rows;
    if (is_stored(c, value)) {
        if (!c->has_lead)
            c->lead_flipped =
                flipped != c->passes->storages[c->passes->storage_of[value]].layout.flipped;
        c->has_lead = true;
    } else if (node_class(n) == CLASS_REDUCTION || n->op == OP_KEEP ||
               (c->ends_chain[value] && !is_root)) {
        blame(c, value);
    } else if (n->op == OP_GEMM) {
        survey_gemm(c, value, flipped);
    } else if (n->op == OP_CAST) {
        survey_cast(c, n, flipped);
    } else if (n->op == OP_SPREAD) {
        survey_grid(c, n->operands[0], flipped, extent_flipped(n->target.block, flipped), true);
    } else if (n->op == OP_LOOKUP) {
        need_stored(c, n->operands[0]);
        survey(c, n->operands[1], flipped);
    } else {
        if (n->op == OP_ROTATE)
            c->rotations[c->rotation_count++] = (peeled){value, flipped != n->target.rotates_down};
        for (int i = 0; i < MOST_OPERANDS; i++)
            survey(c, n->operands[i], flipped != (n->op == OP_TRANSPOSE));
    }
}

static void begin(cone *c, fpjit_value domain, extent block)
{
    *c = (cone){c->passes,
                c->pass_index,
                c->longest_packed_block,
                c->ends_chain,
                domain,
                block,
                memset(c->seen, 0, c->passes->graph->count),
                c->reductions,
                c->rotations};
}

void survey_elements(cone *c, fpjit_value value)
{
    begin(c, value, (extent){0});
    survey(c, value, false);
}

void survey_grid_over(cone *c, fpjit_value grid, fpjit_value domain, extent block)
{
    begin(c, domain, block);
    survey_grid(c, grid, false, block, true);
}
