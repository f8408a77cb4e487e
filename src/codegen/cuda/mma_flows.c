/* The flows that decode a product's operands for the tensor cores. All but a panel's have a row for
 * each line, and a table's has a column for each block along K. */
#include "codegen/cuda/mma.h"

#include "base/numbers.h"

#include <assert.h>
#include <math.h>

typedef struct side_builder {
    step_builder *step;
    const mma_side *numerics;
    const mma_supply *supply;
    fpjit_value operand;
    int side;
    bool by_lines; /* How the operand is flipped where its rows are its lines. */
} side_builder;

/* In two steps where one factor would not be an f32. */
lane mma_shifted(lane_program *l, lane value, int shift)
{
    int first = shift < -126 ? shift / 2 : 0;
    value = lane_binary(l, LANE_FMUL, value, lane_real(l, TYPE_F32, ldexp(1, -first)));
    return lane_binary(l, LANE_FMUL, value, lane_real(l, TYPE_F32, ldexp(1, first - shift)));
}

static grid part_of(const side_builder *b, lowering *low, bool flipped, part which, bool by_blocks)
{
    grid source = lower_part(low, b->operand, flipped, which);
    if (by_blocks && source.block.columns != FPJIT_WHOLE)
        source.block.columns = 1;
    return source;
}

static lane folded_scale(const side_builder *b, lowering *low, bool flipped, bool by_blocks)
{
    grid scales = part_of(b, low, flipped, PART_SCALES, by_blocks);
    scales.tensor_plane = 0;
    return low->hooks->spread(low, &scales, SCALE_ITSELF);
}

static lane zero_point(const side_builder *b, lowering *low, bool flipped, bool by_blocks)
{
    grid zeros = part_of(b, low, flipped, PART_ZEROS, by_blocks);
    return lane_decode_integer(low->l, &zeros.entry,
                               lane_bits(low->l, low->hooks->spread(low, &zeros, SCALE_CODE)));
}

static lane minus(lane_program *l, lane integer)
{
    return lane_convert(l, lane_binary(l, LANE_SUB, lane_integer(l, TYPE_I32, 0), integer),
                        TYPE_F32);
}

static lane tile_element(const side_builder *b, lowering *low, bool flipped)
{
    const mma_side *n = b->numerics;
    const format *f = &n->stored->element;
    if (n->rounds_values)
        return lower_value(low, b->operand, flipped);
    lane code = lower_code(low, b->operand, flipped);
    if (mma_types[n->type].bits == 8)
        return f->kind == FORMAT_INTEGER ? lane_decode_integer(low->l, f, code) : code;
    lane value = n->stored->has_zeros
                     ? lane_integer_value(low->l, f, lower_steps(low, b->operand, flipped))
                 : n->has_codes ? lane_decode(low->l, f, code)
                                : lower_element(low, b->operand, flipped);
    value = mma_shifted(low->l, value, n->shift);
    return n->folds_scales
               ? lane_binary(low->l, LANE_FMUL, value, folded_scale(b, low, flipped, false))
               : value;
}

static bool suits_pairs(const mma_side *n)
{
    return mma_types[n->type].bits == 16 && !n->rounds_values && n->has_codes &&
           n->stored->element.bits <= 8;
}

static map_builder *begin_side(const side_builder *b, const char *what, bool flipped)
{
    const flow_context *c = &b->step->flows;
    return flow_begin(c, text_format(c->memory, "for %c's %s", "AB"[b->side], what),
                      (peeled){b->operand, flipped}, one_by_one);
}

static flow *build_panel(const side_builder *b, const pair_decoder *pairs)
{
    const mma_side *n = b->numerics;
    bool flipped = b->by_lines == b->supply->is_along_k;
    map_builder *m = begin_side(b, "elements", flipped);
    lane_program *l = m->low.l;
    if (route_is_held(b->supply->route)) {
        peeled codes = pass_find_codes(m->low.passes, m->low.pass_index, b->operand);
        lower_code(&m->low, n->tabulated ? codes.value : b->operand,
                   flipped != (n->tabulated && codes.flipped));
        return m->owner;
    }
    /* So that the load of the codes is the first op. */
    lane code =
        n->rounds_values && !b->supply->source ? 0 : lower_code(&m->low, b->operand, flipped);
    if (!pairs->body)
        return map_end(m, tile_element(b, &m->low, flipped));
    lane nothing = lane_integer(l, TYPE_I32, 0);
    map_add_result(m, code);
    map_add_result(m, n->folds_scales ? folded_scale(b, &m->low, flipped, false) : nothing);
    return map_end(m, n->stored->has_zeros ? minus(l, zero_point(b, &m->low, flipped, false))
                                           : nothing);
}

/* The number of the block's table, above a code in each half. */
static lane choice(const side_builder *b, lowering *low)
{
    const mma_side *n = b->numerics;
    peeled operand = graph_peel(low->passes->graph, b->operand);
    grid selectors = {
        .kind = GRID_VALUE,
        .value = node_at(low, operand.value)->operands[FACTOR_SELECTOR],
        .flipped = b->by_lines != operand.flipped,
        .block = {n->choice_block.rows, n->choice_block.columns == FPJIT_WHOLE ? FPJIT_WHOLE : 1}};
    const node *selector = &n->tabulated->decoder->nodes[n->tabulated->form.nodes[FACTOR_SELECTOR]];
    lane number =
        lane_with(low->l, LANE_SUB,
                  lane_to_integer(low->l, low->hooks->spread(low, &selectors, SCALE_ITSELF)),
                  selector->whole.least);
    return lane_with(low->l, LANE_MUL, number, INT64_C(0x10001) << mma_code_bits(n));
}

static lane table_entry(const side_builder *b, lowering *low, table_role role)
{
    if (role == TABLE_CHOICES)
        return choice(b, low);
    if (role == TABLE_FOLDS)
        return folded_scale(b, low, b->by_lines, true);
    if (role == TABLE_ZEROS) {
        lane zero = zero_point(b, low, b->by_lines, true);
        return b->numerics->defers_zeros ? zero : minus(low->l, zero);
    }
    grid scales = part_of(b, low, b->by_lines,
                          b->numerics->folds_scales ? PART_TENSOR_SCALE : PART_SCALES, true);
    return low->hooks->spread(low, &scales, SCALE_ITSELF);
}

static void build_side(const side_builder *b, bool needs_values, mma_flows *made)
{
    bool is_held = route_is_held(b->supply->route);
    if (is_held || suits_pairs(b->numerics))
        made->pairs =
            pair_decoder_build(b->numerics, is_held, b->step->flows.traits, b->step->flows.memory);
    made->panel = step_add_flow(b->step, build_panel(b, &made->pairs), true, b->supply->turns);
    for (table_role role = TABLE_SCALES; (int)role < TABLE_ROLES; role++) {
        if (!b->supply->tables[role].slots)
            continue;
        map_builder *m = begin_side(b, mma_table_names[role], b->by_lines);
        made->tables[role] =
            step_add_flow(b->step, map_end(m, table_entry(b, &m->low, role)), false, false);
    }
    if (needs_values) {
        map_builder *m = begin_side(b, "values", b->by_lines);
        made->values = step_add_flow(
            b->step, map_end(m, lower_value(&m->low, b->operand, b->by_lines)), false, false);
    }
}

mma_gemm *mma_gemm_build(step_builder *step, const node *gemm, const gemm_schedule *schedule)
{
    gemm_case product = {step->flows.passes, step->flows.pass_index, gemm, step->target};
    mma_shape shape;
    if (!mma_shape_of(schedule, &shape))
        return NULL;
    mma_gemm *made = ARENA_NEW(step->memory, mma_gemm, 1);
    fpjit_status status = mma_layout_of(&product, &shape, &made->layout, NULL);
    assert(status == FPJIT_OK && "the schedule was checked");
    const mma_side *sides = made->layout.numerics.sides;
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        side_builder b = {step, &sides[side],  &made->layout.supplies[side], gemm->operands[side],
                          side, side == GEMM_B};
        build_side(&b,
                   mma_side_may_be_redone(&sides[GEMM_A]) || mma_side_may_be_redone(&sides[GEMM_B]),
                   &made->flows[side]);
        if (b.supply->source)
            made->slots[side] = made->flows[side].panel.accesses[0].slot;
    }
    return made;
}
