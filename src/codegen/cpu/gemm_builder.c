/* The sweeps and lane programs of a GEMM. */
#include "codegen/cpu/sweep_builder.h"

#include "base/numbers.h"

#include <assert.h>
#include <math.h>

static sweep *end_with_store(stage_builder *s, plane_use use, access_kind access, lane value)
{
    elements_store(s, use, access, value);
    elements_end(s);
    return sweep_end(s->owner);
}

/* ---- Grids ---- */

/* Short runs are read the way they are stored, if a panel has enough of them to fill the lanes. */
static stage_builder *begin_grid_panel(sweep_builder *b, const gemm_work *gemm, int side,
                                       int64_t run, bool *along_k)
{
    fpjit_value operand = gemm->node->operands[side];
    *along_k = plan_reads_across(b->plan, b->pass_index, operand) == (side == GEMM_B) &&
               gemm->blocking.depth % saturating_multiply(run, cpu_target_step(b->target)) == 0;
    sweep_begin(b, (peeled){operand, *along_k == (side == GEMM_B)},
                extent_flipped((extent){run, 1}, *along_k), one_by_one);
    return elements_begin(b);
}

static grid_panel end_grid_panel(stage_builder *s, int64_t run, bool along_k, lane entry)
{
    int bits = lane_type_bits(lane_type_of(s->low.l, entry));
    plane_use panel = {PLANE_GEMM, along_k, along_k, bits};
    return (grid_panel){end_with_store(s, panel, ACCESS_STREAM, entry), run, bits};
}

static grid_panel build_run_scales(sweep_builder *b, const gemm_work *gemm, int side)
{
    bool along_k = false;
    int64_t run = gemm->numerics.runs[side];
    if (side == GEMM_A && plan_packing_block(b->plan, b->pass_index) > 1)
        return (grid_panel){NULL, run, gemm->numerics.total_bits};
    stage_builder *s = begin_grid_panel(b, gemm, side, run, &along_k);
    return end_grid_panel(s, run, along_k,
                          lower_run_scale_along(&s->low, gemm->node, side, along_k));
}

/* ---- Strips ---- */

typedef struct strip_builder {
    lowering low; /* First, so that the hooks find the builder. */
    sweep_builder *owner;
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
    bool along_k = false;
    stage_builder *s =
        begin_grid_panel(builder->owner, builder->gemm, GEMM_B, source->block.rows, &along_k);
    grid by_run = *source;
    by_run.block = extent_flipped((extent){1, source->block.columns}, along_k);
    by_run.flipped = source->flipped != along_k;
    assert(strips->grid_count < MOST_STRIP_GRIDS);
    strips->grids[strips->grid_count++] = end_grid_panel(
        s, source->block.rows, along_k, s->low.hooks->spread(&s->low, &by_run, form));
    return lane_from_bits(low->l,
                          lane_leaf(low->l, LANE_LOAD, TYPE_I32, (uint64_t)strips->grid_count));
}

/* The skeleton has looked the value up, and gives it in place of the code. */
static lane take_value(lowering *low, const format *f, lane value)
{
    (void)f;
    return lane_from_bits(low->l, value);
}

static lane decode_quickly(lowering *low, const format *f, lane code)
{
    const strip_work *strips = ((strip_builder *)low)->strips;
    format plainer = *f;
    plainer.bias += strips->fold;
    plainer.nan = strips->scanned ? NAN_NONE : f->nan;
    return lane_decode(low->l, &plainer, code);
}

static lane load_folded_scale(lowering *low, const grid *source, scale_form form)
{
    (void)source, (void)form;
    return lane_binary(low->l, LANE_FMUL,
                       lane_from_bits(low->l, lane_leaf(low->l, LANE_LOAD, TYPE_I32, 1)),
                       lane_real(low->l, TYPE_F32, ldexp(1, ((strip_builder *)low)->strips->fold)));
}

static void build_quick_body(strip_builder *builder, const spec *type)
{
    enum { SHORTEST_TURN = 16, HALF_BIAS = 15 };
    static const lower_hooks hooks = {load_code, load_folded_scale, .decode = decode_quickly};
    const sweep_builder *b = builder->owner;
    const gemm_blocking *tiles = &builder->gemm->blocking;
    strip_work *strips = builder->strips;
    const format *f = &type->element;
    strips->quick_body = strips->body;
    strips->turn = (int)max64(strips->group, SHORTEST_TURN);
    if (strips->decoding != DECODE_BY_LANES || f->kind != FORMAT_FLOAT ||
        !b->target->traits.has_halves || !format_fits_half(f))
        return;
    if (type->scaled || tiles->tile_rows * b->target->lanes < tiles->tile_columns)
        strips->fold = (int)max64(HALF_BIAS - f->bias, 0);
    if (f->bits == 8 && f->exponent_bits < 5 && format_has_nan(f))
        strips->scanned = f;
    builder->low = lowering_start(b->plan, b->pass_index, &hooks, b->target->traits, b->scratch);
    strips->quick_body = builder->low.l;
    lane_store_to(strips->quick_body, 0,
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

static strip_decoding choose_decoding(const sweep_builder *b, const gemm_work *gemm,
                                      const storage *s)
{
    const gemm_numerics *n = &gemm->numerics;
    const format *f = &s->type.element;
    bool has_table = b->target->has_byte_tables && storage_code_bits(s) <= 4;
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

static strip_work *build_strips(sweep_builder *b, const gemm_work *gemm)
{
    static const lower_hooks by_lanes = {load_code, load_grid},
                             by_table = {load_code, load_grid, .decode = take_value};
    fpjit_value tensor = graph_peel(b->plan->graph, gemm->node->operands[GEMM_B]).value;
    const storage *stored = &b->plan->storages[b->plan->storage_of[tensor]];
    strip_work *strips = ARENA_NEW(b->memory, strip_work, 1);
    strips->decoding = choose_decoding(b, gemm, stored);
    strip_builder builder = {
        lowering_start(b->plan, b->pass_index,
                       strips->decoding == DECODE_HALVES ? &by_table : &by_lanes, b->target->traits,
                       b->scratch),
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
        build_quick_body(&builder, &stored->type);
    return strips;
}

/* ---- Panels ---- */

/* The scales that A's packing chooses go to their panel in the same sweep. */
static void store_chosen_scales(stage_builder *s, const gemm_work *gemm, bool flipped)
{
    fpjit_value operand = gemm->node->operands[GEMM_A];
    grid source = lower_part(&s->low, operand, flipped, PART_SCALES);
    stage_builder *maker = sweep_grid(s->owner, &source);
    lane scale = lower_grid_form(&maker->low, &source, maker->code, SCALE_ITSELF);
    grid_store_value(maker,
                     (plane_use){PLANE_GEMM_SCALES, !flipped, .bits = gemm->numerics.total_bits},
                     lower_unit_worth(&maker->low, gemm->node, &gemm->numerics, GEMM_A, scale));
}

/* Decodes the way the operand is stored, and transposes whole lanes into the panel if need be. */
static sweep *build_packing(sweep_builder *b, const gemm_work *gemm, int side)
{
    fpjit_value operand = gemm->node->operands[side];
    bool flipped = plan_reads_across(b->plan, b->pass_index, operand);
    access_kind access = side == GEMM_A                     ? ACCESS_STREAM
                         : gemm->blocking.feed == FEED_ROWS ? ACCESS_ACCUMULATE
                                                            : ACCESS_PANELS;
    int bits = gemm->numerics.sum_bits / (side == GEMM_A ? gemm->entry_codes : 1);
    int64_t chosen_block = side == GEMM_A ? plan_packing_block(b->plan, b->pass_index) : 1;

    sweep_begin(b, (peeled){operand, flipped}, one_by_one,
                extent_flipped((extent){1, chosen_block}, flipped));
    stage_builder *s = elements_begin(b);
    lane entry = lower_panel(&s->low, gemm->node, side, flipped);
    if (chosen_block > 1 && gemm->numerics.scales_runs)
        store_chosen_scales(s, gemm, flipped);
    return end_with_store(s, (plane_use){PLANE_GEMM, flipped, flipped, bits}, access, entry);
}

static void build_model(sweep_builder *b, gemm_work *gemm)
{
    /* Narrow lanes need a tile of a whole step. */
    lane_traits traits = {.has_fma = b->target->traits.has_fma};
    if (gemm->blocking.tile_columns == cpu_target_step(b->target))
        traits = b->target->traits;
    gemm->modest_step = lower_modest_gemm_step(b->plan->graph, gemm->node, traits, b->scratch);
    gemm->step = lower_gemm_step(b->plan->graph, gemm->node, traits, b->scratch);
    gemm->settling = lower_gemm_settling(&gemm->numerics, traits, b->scratch);
    if (!gemm->numerics.starts_from_c)
        return;
    sweep_begin(b, b->plan->passes[b->pass_index].domain, one_by_one, one_by_one);
    stage_builder *s = elements_begin(b);
    gemm->start = end_with_store(s, (plane_use){.plane = PLANE_GEMM, .bits = 32}, ACCESS_STREAM,
                                 lower_gemm_start(&s->low, gemm->node));
}

/* Each segment of dot products has entries of its own, with zeros at its ends. The extra line keeps
 * a tile's rows out of each other's cache sets. */
static int choose_a_pitch(const gemm_work *gemm)
{
    const gemm_numerics *n = &gemm->numerics;
    int64_t depth = gemm->blocking.depth, entries = depth / gemm->entry_codes,
            line = 8 * CACHE_LINE / n->sum_bits;
    int64_t ends = depth / gemm->blocking.slice + 2, padded_ends = 1;
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        int64_t run = n->runs[side], other = n->runs[!side];
        bool adds_no_end = run % other == 0 && (run != other || side == GEMM_B);
        ends += adds_no_end ? 0 : depth / run;
        padded_ends += adds_no_end || run % gemm->alignment == 0 ? 0 : depth / run + 1;
    }
    if (n->dot)
        entries += (n->offset ? ends : 0) + padded_ends * gemm->alignment / gemm->entry_codes;
    return (int)(round_up(entries, 2 * line) + line);
}

gemm_work *gemm_build(sweep_builder *b, int *function_count)
{
    const pass *p = &b->plan->passes[b->pass_index];
    gemm_work *gemm = ARENA_NEW(b->memory, gemm_work, 1);
    const gemm_numerics *n = &gemm->numerics;
    gemm->node = &b->plan->graph->nodes[p->gemm];
    gemm->numerics = gemm_numerics_of(b->plan->graph, gemm->node, b->target->traits);
    gemm->blocking =
        gemm_blocking_of(&(gemm_case){b->plan, b->pass_index, gemm->node, b->target}, &p->schedule);
    gemm_feed feed = gemm->blocking.feed;
    gemm->alignment = gemm->entry_codes = n->dot ? n->group : 1;
    if (feed != FEED_ROWS)
        gemm->function = (*function_count)++;

    gemm->pack[GEMM_A] = build_packing(b, gemm, GEMM_A);
    if (feed == FEED_STRIPS || feed == FEED_REGISTERS) {
        strip_work *strips = gemm->strips = build_strips(b, gemm);
        strips->transposing = (*function_count)++;
        if (feed == FEED_STRIPS)
            strips->decoding_function = (*function_count)++;
        if (strips->parts_nibbles)
            gemm->alignment = strips->group;
        /* The narrow kernel takes this much in each turn of its loop. */
        if (n->dot && feed == FEED_REGISTERS)
            gemm->alignment =
                (int)max64(strips->group, min64(n->runs[GEMM_A], n->runs[GEMM_B]) < 32 ? 16 : 32);
    } else {
        gemm->pack[GEMM_B] = build_packing(b, gemm, GEMM_B);
    }
    for (int side = GEMM_A; side <= GEMM_B && n->scales_runs; side++)
        gemm->run_scales[side] = build_run_scales(b, gemm, side);
    if (n->summation == SUM_MODELLED)
        build_model(b, gemm);

    int64_t slice = gemm->blocking.slice;
    bool slices_end_runs = n->summation == SUM_MODELLED
                               ? slice % n->promote == 0
                               : slice % n->runs[GEMM_A] == 0 || slice % n->runs[GEMM_B] == 0;
    gemm->carries = !sums_are_narrower(n) && !slices_end_runs;
    gemm->settles = sums_settle(n);
    gemm->a_pitch = choose_a_pitch(gemm);
    return gemm;
}
