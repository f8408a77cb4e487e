/* The loop nests and lane programs of a GEMM. */
#include "codegen/cpu/nest_builder.h"

#include "base/numbers.h"

static loop_nest *end_with_store(loop_builder *s, plane_use use, access_kind access, lane value)
{
    elements_store(s, use, access, value);
    elements_end(s);
    return nest_end(s->owner);
}

/* ---- Grids ---- */

/* Short runs are read the way they are stored, if a panel has enough of them to fill the lanes. */
loop_builder *grid_panel_begin(nest_builder *b, const gemm_work *gemm, int side, int64_t run,
                               bool *along_k)
{
    fpjit_value operand = gemm->node->operands[side];
    *along_k = pass_reads_across(b->passes, b->pass_index, operand) == (side == GEMM_B) &&
               gemm->blocking.depth % saturating_multiply(run, cpu_target_step(b->target)) == 0;
    nest_begin(b, (peeled){operand, *along_k == (side == GEMM_B)},
               extent_flipped((extent){run, 1}, *along_k), one_by_one);
    return elements_begin(b);
}

grid_panel grid_panel_end(loop_builder *s, int64_t run, bool along_k, lane entry)
{
    int bits = lane_type_bits(lane_type_of(s->low.l, entry));
    plane_use panel = {PLANE_GEMM, along_k, along_k, bits};
    return (grid_panel){end_with_store(s, panel, ACCESS_STREAM, entry), run, bits};
}

static grid_panel build_run_scales(nest_builder *b, const gemm_work *gemm, int side)
{
    bool along_k = false;
    int64_t run = gemm->numerics.runs[side];
    if (side == GEMM_A && pass_packing_block(b->passes, b->pass_index) > 1)
        return (grid_panel){NULL, run, gemm->numerics.total_bits};
    loop_builder *s = grid_panel_begin(b, gemm, side, run, &along_k);
    return grid_panel_end(s, run, along_k,
                          lower_run_scale_along(&s->low, gemm->node, side, along_k));
}

/* ---- Panels ---- */

/* The scales that A's packing chooses go to their panel in the same loop nest. */
static void store_chosen_scales(loop_builder *s, const gemm_work *gemm, bool flipped)
{
    fpjit_value operand = gemm->node->operands[GEMM_A];
    grid source = lower_part(&s->low, operand, flipped, PART_SCALES);
    loop_builder *maker = nest_grid(s->owner, &source);
    lane scale = lower_grid_form(&maker->low, &source, maker->code, SCALE_ITSELF);
    grid_store_value(maker,
                     (plane_use){PLANE_GEMM_SCALES, !flipped, .bits = gemm->numerics.total_bits},
                     lower_unit_worth(&maker->low, gemm->node, &gemm->numerics, GEMM_A, scale));
}

/* Decodes the way the operand is stored, and transposes whole lanes into the panel if need be. */
static loop_nest *build_packing(nest_builder *b, const gemm_work *gemm, int side)
{
    fpjit_value operand = gemm->node->operands[side];
    bool flipped = pass_reads_across(b->passes, b->pass_index, operand);
    access_kind access = side == GEMM_A                     ? ACCESS_STREAM
                         : gemm->blocking.feed == FEED_ROWS ? ACCESS_ACCUMULATE
                                                            : ACCESS_PANELS;
    int bits = gemm->numerics.sum_bits / (side == GEMM_A ? gemm->entry_codes : 1);
    int64_t chosen_block = side == GEMM_A ? pass_packing_block(b->passes, b->pass_index) : 1;

    nest_begin(b, (peeled){operand, flipped}, one_by_one,
               extent_flipped((extent){1, chosen_block}, flipped));
    loop_builder *s = elements_begin(b);
    lane entry = lower_panel(&s->low, gemm->node, side, flipped);
    if (chosen_block > 1 && gemm->numerics.scales_runs)
        store_chosen_scales(s, gemm, flipped);
    return end_with_store(s, (plane_use){PLANE_GEMM, flipped, flipped, bits}, access, entry);
}

static void build_model(nest_builder *b, gemm_work *gemm)
{
    /* Narrow lanes need a tile of a whole step. */
    lane_traits traits = {.has_fma = b->target->traits.has_fma};
    if (gemm->blocking.tile_columns == cpu_target_step(b->target))
        traits = b->target->traits;
    gemm->in_range_step =
        lower_gemm_step_in_range(b->passes->graph, gemm->node, traits, b->scratch);
    gemm->step = lower_gemm_step(b->passes->graph, gemm->node, traits, b->scratch);
    gemm->promotion = lower_gemm_promotion(&gemm->numerics, traits, b->scratch);
    if (!gemm->numerics.starts_from_c)
        return;
    nest_begin(b, b->passes->items[b->pass_index].domain, one_by_one, one_by_one);
    loop_builder *s = elements_begin(b);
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

/* A panel starts with each stretch, so that must be a multiple of whatever a panel's depth may be
 * taken to be a multiple of: a group, a block along K, or a step of blocks. */
static int64_t choose_stretch(const nest_builder *b, const gemm_work *gemm)
{
    if (gemm->numerics.total_bits == 64 || gemm->numerics.summation == SUM_MODELLED)
        return FPJIT_WHOLE;
    int64_t unit = 256;
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        const spec *type = &b->passes->graph->nodes[gemm->node->operands[side]].type;
        int64_t run = type->scaled ? extent_flipped(type->block, side == GEMM_B).columns : 1;
        int64_t steps = saturating_multiply(run, cpu_target_step(b->target));
        if (run <= DEEPEST_PANEL)
            unit = least_common_multiple(unit, steps <= DEEPEST_PANEL ? steps : run);
    }
    return round_up(DEEPEST_PANEL, unit);
}

gemm_work *gemm_build(nest_builder *b, int *function_count)
{
    const pass *p = &b->passes->items[b->pass_index];
    gemm_work *gemm = ARENA_NEW(b->memory, gemm_work, 1);
    const gemm_numerics *n = &gemm->numerics;
    gemm->node = &b->passes->graph->nodes[p->gemm];
    gemm->numerics = gemm_numerics_of(b->passes->graph, gemm->node, b->target->traits);
    gemm->blocking = gemm_blocking_of(&(gemm_case){b->passes, b->pass_index, gemm->node, b->target},
                                      &p->schedule);
    gemm_feed feed = gemm->blocking.feed;
    gemm->alignment = gemm->entry_codes = n->dot ? n->group : 1;
    if (feed != FEED_ROWS)
        gemm->function = (*function_count)++;

    gemm->pack[GEMM_A] = build_packing(b, gemm, GEMM_A);
    if (feed == FEED_STRIPS || feed == FEED_REGISTERS) {
        strip_work *strips = gemm->strips = strips_build(b, gemm);
        if (!strips->prepacked)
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
    gemm->promotes = sums_are_promoted(n);
    gemm->stretch = choose_stretch(b, gemm);
    gemm->a_pitch = choose_a_pitch(gemm);
    return gemm;
}
