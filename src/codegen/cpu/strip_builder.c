/* How the words of a strip become entries. */
#include "codegen/cpu/nest_builder.h"

#include "base/numbers.h"

#include <assert.h>
#include <math.h>

typedef struct strip_builder {
    lowering low; /* First, so that the hooks find the builder. */
    const pass_builder *owner;
    const gemm_work *gemm;
    strip_work *strips;
} strip_builder;

static lane load_code(lowering *low, plane_use use)
{
    strip_work *strips = ((strip_builder *)low)->strips;
    strips->plane = use.plane;
    strips->plane_flipped = use.flipped;
    strips->code_bits = use.bits;
    return lane_leaf(low->l, LANE_LOAD, TYPE_I32, 0);
}

static lane load_grid(lowering *low, const grid *source, scale_form form)
{
    strip_builder *builder = (strip_builder *)low;
    strip_work *strips = builder->strips;
    int64_t run = source->block.rows;
    bool along_k = grid_panel_is_along_k(builder->owner, builder->gemm, GEMM_B, run);
    map_builder *m =
        flow_begin_on_runs(&builder->owner->flows, "for a grid of B", GEMM_B, run, along_k);
    grid by_run = *source;
    by_run.block = extent_flipped((extent){1, source->block.columns}, along_k);
    by_run.flipped = source->flipped != along_k;
    assert(strips->grid_count < MOST_STRIP_GRIDS);
    flow *entries = map_end(m, m->low.hooks->spread(&m->low, &by_run, form));
    strips->grids[strips->grid_count++] = grid_panel_build(builder->owner, entries, run, along_k);
    return lane_from_bits(low->l,
                          lane_leaf(low->l, LANE_LOAD, TYPE_I32, (uint64_t)strips->grid_count));
}

/* The skeleton has looked the value up, and gives it in place of the code. */
static lane take_value(lowering *low, const format *f, lane value)
{
    (void)f;
    return lane_from_bits(low->l, value);
}

static lane decode_fast(lowering *low, const format *f, lane code)
{
    const strip_work *strips = ((strip_builder *)low)->strips;
    format plainer = *f;
    plainer.bias += strips->rebias;
    plainer.nan = strips->scanned ? NAN_NONE : f->nan;
    return strips->decoding == DECODE_HALVES ? take_value(low, f, code)
                                             : lane_decode(low->l, &plainer, code);
}

/* The zero points are the first grid, and the scales the last. */
static lane load_fast(lowering *low, const grid *source, scale_form form)
{
    (void)source;
    const strip_work *strips = ((strip_builder *)low)->strips;
    int index = form == SCALE_CODE ? 1 : strips->grid_count;
    lane entry = lane_from_bits(low->l, lane_leaf(low->l, LANE_LOAD, TYPE_I32, (uint64_t)index));
    if (form == SCALE_CODE)
        return entry;
    if (strips->rescales)
        return lane_real(low->l, TYPE_F32, 1);
    return lane_binary(low->l, LANE_FMUL, entry,
                       lane_real(low->l, TYPE_F32, ldexp(1, strips->rebias)));
}

static bool allows_rescaling(const spec *type, const strip_work *strips)
{
    const format *f = &type->element;
    if (!type->scaled || type->scale.mantissa_bits || type->has_tensor_scale || f->table ||
        strips->grid_count == 0)
        return false;
    int64_t run = strips->grids[strips->grid_count - 1].run;
    return (run == FPJIT_WHOLE || run % MOST_GROUP_CODES == 0) && f->bits <= 16 &&
           format_least_positive(f) >= 0x1p-24 && format_largest(f) <= 0x1p16 && f->bias >= 0;
}

static void build_fast_body(strip_builder *builder, const spec *type)
{
    enum { SHORTEST_TURN = 16, HALF_BIAS = 15 };
    static const lower_hooks hooks = {load_code, load_fast, .decode = decode_fast};
    const pass_builder *b = builder->owner;
    const flow_context *c = &b->flows;
    const gemm_blocking *tiles = &builder->gemm->blocking;
    strip_work *strips = builder->strips;
    const format *f = &type->element;
    strips->turn = (int)max64(strips->group, SHORTEST_TURN);
    strips->rescales = builder->gemm->numerics.summation == SUM_VALUES && c->traits.has_fma &&
                       allows_rescaling(type, strips);
    if (strips->decoding == DECODE_BY_LANES && f->kind == FORMAT_FLOAT && c->traits.has_halves &&
        format_fits_half(f)) {
        if (type->scaled || tiles->tile_rows * b->target->lanes < tiles->tile_columns)
            strips->rebias = (int)max64(HALF_BIAS - f->bias, 0);
        if (f->bits == 8 && f->exponent_bits < 5 && format_has_nan(f))
            strips->scanned = f;
    }
    if (strips->turn == strips->group && !strips->rebias && !strips->rescales)
        return;
    builder->low = lowering_start(c->passes, c->pass_index, &hooks, c->traits, c->memory);
    strips->fast_body = builder->low.l;
    lane_store_to(strips->fast_body, 0,
                  lower_panel(&builder->low, builder->gemm->node, GEMM_B, false));
}

static bool wants_short_codes(const lane_program *l)
{
    const bool *live = lanes_live(l);
    for (lane user = 1; user < l->count; user++) {
        for (int i = 0; live[user] && i < 3; i++) {
            const lane_instruction *from = &l->code[l->code[user].operands[i]];
            if (l->code[user].operands[i] && from->op == LANE_LOAD && from->immediate == 0 &&
                lane_type_of(l, user) != TYPE_I16)
                return false;
        }
    }
    return l->code[l->stores[0].value].op != LANE_LOAD;
}

static strip_decoding choose_decoding(const pass_builder *b, const gemm_work *gemm,
                                      const storage *s)
{
    const gemm_numerics *n = &gemm->numerics;
    const format *f = &s->type.element;
    bool has_table = cpu_instruction_for(b->target, PICK_BYTES) && storage_code_bits(s) <= 4;
    if (s->type.has_zeros)
        return DECODE_BY_LANES;
    if (n->dot && n->group == 4 && (has_table || (f->kind == FORMAT_INTEGER && f->bits == 8)))
        return DECODE_QUADS;
    return has_table && n->summation == SUM_VALUES ? DECODE_HALVES : DECODE_BY_LANES;
}

static void fill_table(strip_work *strips, const gemm_numerics *n, const spec *type)
{
    strips->has_table = strips->decoding != DECODE_BY_LANES && type->element.bits <= 4;
    for (uint64_t code = 0; strips->has_table && code >> type->element.bits == 0; code++) {
        double value = format_value(&type->element, code);
        strips->table[code] =
            n->dot ? (uint8_t)((int)(value / integer_range_of(type).unit) + n->offset)
                   : bits_of_float((float)value);
    }
}

strip_work *strips_build(const pass_builder *b, const gemm_work *gemm)
{
    static const lower_hooks by_lanes = {load_code, load_grid},
                             by_table = {load_code, load_grid, .decode = take_value};
    const flow_context *c = &b->flows;
    fpjit_value tensor = graph_peel(c->passes->graph, gemm->node->operands[GEMM_B]).value;
    const storage *stored = &c->passes->storages[c->passes->storage_of[tensor]];
    strip_work *strips = ARENA_NEW(b->memory, strip_work, 1);
    strips->prepacked =
        stored->layout.prepacked ? prepacked_order(&stored->type.element) : NOT_IN_STRIPS;
    strips->decoding = choose_decoding(b, gemm, stored);
    strip_builder builder = {
        lowering_start(c->passes, c->pass_index,
                       strips->decoding == DECODE_HALVES ? &by_table : &by_lanes, c->traits,
                       c->memory),
        b, gemm, strips};
    strips->body = builder.low.l;
    lane_store_to(strips->body, 0, lower_panel(&builder.low, gemm->node, GEMM_B, false));
    fill_table(strips, &gemm->numerics, &stored->type);

    bool is_short = strips->decoding == DECODE_HALVES ||
                    (!gemm->numerics.dot && wants_short_codes(strips->body));
    strips->word_bits = is_short ? 16 : 32;
    strips->group = (int)least_common_multiple(
        least_common_multiple(strips->word_bits, strips->code_bits) / strips->code_bits,
        gemm->entry_codes);
    strips->parts_nibbles = strips->decoding == DECODE_QUADS && strips->code_bits == 4;
    if (gemm->blocking.feed == FEED_REGISTERS && !gemm->numerics.dot)
        build_fast_body(&builder, &stored->type);
    return strips;
}
