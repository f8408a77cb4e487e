/* The flows that decode a product's operands for the tensor cores. All but a panel's have a row for
 * each line, and a table's has a column for each block along K. */
#include "codegen/cuda/mma.h"

#include "base/numbers.h"
#include "codegen/cuda/flow.h"

#include <assert.h>
#include <math.h>

typedef struct side_builder {
    flow_builder *flows;
    const mma_side *numerics;
    const mma_supply *supply;
    fpjit_value operand;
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
                     : lane_decode(low->l, f, code);
    value = mma_shifted(low->l, value, n->shift);
    return n->folds_scales
               ? lane_binary(low->l, LANE_FMUL, value, folded_scale(b, low, flipped, false))
               : value;
}

static bool suits_pairs(const mma_side *n)
{
    return mma_types[n->type].bits == 16 && !n->rounds_values && n->stored->element.bits <= 8;
}

static void build_panel(const side_builder *b, mma_flows *made)
{
    const mma_side *n = b->numerics;
    bool flipped = b->by_lines == b->supply->is_along_k;
    flow_begin(b->flows, &made->panel, true, b->supply->turns);
    map_builder *m = map_begin(b->flows, one_by_one);
    lane_program *l = m->low.l;
    /* So that the load of the codes is the first move. */
    lane code =
        n->rounds_values && !b->supply->source ? 0 : lower_code(&m->low, b->operand, flipped);
    if (b->supply->route == ROUTE_SLABS)
        return;
    if (made->pairs.body) {
        lane nothing = lane_integer(l, TYPE_I32, 0);
        map_result(m, code);
        map_result(m, n->folds_scales ? folded_scale(b, &m->low, flipped, false) : nothing);
        map_result(m, n->stored->has_zeros ? minus(l, zero_point(b, &m->low, flipped, false))
                                           : nothing);
    } else {
        map_result(m, tile_element(b, &m->low, flipped));
    }
    map_end(m);
}

static lane table_entry(const side_builder *b, lowering *low, table_role role)
{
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

static map_builder *begin_entries(const side_builder *b, flow *made)
{
    flow_begin(b->flows, made, false, false);
    return map_begin(b->flows, one_by_one);
}

static void build_side(const side_builder *b, mma_flows *made)
{
    if (suits_pairs(b->numerics))
        made->pairs = pair_decoder_build(b->numerics, b->flows->traits, b->flows->scratch);
    build_panel(b, made);
    for (table_role role = TABLE_SCALES; (int)role < TABLE_ROLES; role++) {
        if (!b->supply->tables[role].slots)
            continue;
        map_builder *m = begin_entries(b, &made->tables[role]);
        map_result(m, table_entry(b, &m->low, role));
        map_end(m);
    }
}

static void build_values(const side_builder *b, mma_flows *made)
{
    map_builder *m = begin_entries(b, &made->values);
    map_result(m, lower_value(&m->low, b->operand, b->by_lines));
    map_end(m);
}

mma_gemm *mma_gemm_build(flow_builder *flows, const cuda_target *target)
{
    const pass *p = &flows->passes->items[flows->pass_index];
    gemm_case product = {flows->passes, flows->pass_index, &flows->passes->graph->nodes[p->gemm],
                         target};
    mma_shape shape;
    if (!mma_shape_of(&p->schedule, &shape))
        return NULL;
    mma_gemm *made = ARENA_NEW(flows->memory, mma_gemm, 1);
    fpjit_status status = mma_layout_of(&product, &shape, &made->layout, NULL);
    assert(status == FPJIT_OK && "the schedule was checked");
    const mma_side *sides = made->layout.numerics.sides;
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        side_builder b = {flows, &sides[side], &made->layout.supplies[side],
                          product.node->operands[side], side == GEMM_B};
        build_side(&b, &made->flows[side]);
        if (b.supply->source)
            made->slots[side] = made->flows[side].panel.moves[0].slot;
        if (mma_side_may_be_redone(&sides[GEMM_A]) || mma_side_may_be_redone(&sides[GEMM_B]))
            build_values(&b, &made->flows[side]);
    }
    return made;
}
