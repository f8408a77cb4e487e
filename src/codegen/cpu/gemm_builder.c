/* The loop nests and lane programs of a GEMM. */
#include "codegen/cpu/nest_builder.h"

#include "base/numbers.h"

static loop_nest *fill_panel(const pass_builder *b, flow *f, flow_value entries, bool flipped,
                             int bits, access_kind access)
{
    flow_store(f, entries, (plane_use){PLANE_GEMM, flipped, flipped, bits});
    return nest_build(b, f, access);
}

/* ---- Grids ---- */

/* Short runs are read the way they are stored, if a panel has enough of them to fill the lanes. */
bool grid_panel_is_along_k(const pass_builder *b, const gemm_work *gemm, int side, int64_t run)
{
    return pass_reads_across(b->flows.passes, b->flows.pass_index, gemm->node->operands[side]) ==
               (side == GEMM_B) &&
           gemm->blocking.depth % saturating_multiply(run, cpu_target_step(b->target)) == 0;
}

grid_panel grid_panel_build(const pass_builder *b, flow *entries, int64_t run, bool along_k)
{
    int bits = flow_value_bits(entries, flow_last(entries));
    return (grid_panel){fill_panel(b, entries, flow_last(entries), along_k, bits, ACCESS_STREAM),
                        run, bits};
}

static bool chooses_scales(const pass_builder *b, int side)
{
    return side == GEMM_A && pass_packing_block(b->flows.passes, b->flows.pass_index) > 1;
}

static grid_panel build_run_scales(const pass_builder *b, const gemm_work *gemm, int side)
{
    int64_t run = gemm->numerics.runs[side];
    if (chooses_scales(b, side))
        return (grid_panel){NULL, run, gemm->numerics.total_bits};
    bool along_k = grid_panel_is_along_k(b, gemm, side, run);
    return grid_panel_build(b, flow_of_run_scales(&b->flows, side, run, along_k), run, along_k);
}

/* ---- Panels ---- */

/* The scales that A's packing chooses go to their panel in the same loop nest. */
static void store_chosen_scales(flow *f, const gemm_work *gemm)
{
    map_builder *m = grid_map_begin(f, f->unit);
    grid source = lower_part(&m->low, f->domain.value, f->domain.flipped, PART_SCALES);
    source.block = one_by_one;
    lane scale = m->low.hooks->spread(&m->low, &source, SCALE_ITSELF);
    map_end(m, lower_unit_worth(&m->low, gemm->node, &gemm->numerics, GEMM_A, scale));
    flow_store(
        f, flow_last(f),
        (plane_use){PLANE_GEMM_SCALES, !f->domain.flipped, .bits = gemm->numerics.total_bits});
}

static loop_nest *build_packing(const pass_builder *b, const gemm_work *gemm, int side)
{
    access_kind access = side == GEMM_A                     ? ACCESS_STREAM
                         : gemm->blocking.feed == FEED_ROWS ? ACCESS_ACCUMULATE
                                                            : ACCESS_PANELS;
    int bits = gemm->numerics.sum_bits / (side == GEMM_A ? gemm->entry_codes : 1);
    flow *f = flow_of_operand(&b->flows, side);
    flow_value entries = flow_last(f);
    if (chooses_scales(b, side) && gemm->numerics.scales_runs)
        store_chosen_scales(f, gemm);
    return fill_panel(b, f, entries, f->domain.flipped, bits, access);
}

static void build_model(const pass_builder *b, gemm_work *gemm)
{
    const flow_context *c = &b->flows;
    /* Narrow lanes need a tile of a whole step. */
    lane_traits traits = {.has_fma = c->traits.has_fma};
    if (gemm->blocking.tile_columns == cpu_target_step(b->target))
        traits = c->traits;
    gemm->in_range_step = lower_gemm_step(c->passes->graph, gemm->node, true, traits, c->memory);
    gemm->step = lower_gemm_step(c->passes->graph, gemm->node, false, traits, c->memory);
    gemm->promotion = lower_gemm_promotion(&gemm->numerics, traits, c->memory);
    if (gemm->numerics.starts_from_c) {
        flow *sums = flow_of_first_sums(c);
        gemm->start = fill_panel(b, sums, flow_last(sums), false, 32, ACCESS_STREAM);
    }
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
        entries +=
            (segments_have_head(n) ? ends : 0) + padded_ends * gemm->alignment / gemm->entry_codes;
    return (int)(round_up(entries, 2 * line) + line);
}

/* A panel starts with each stretch, so that must be a multiple of whatever a panel's depth may be
 * taken to be a multiple of: a group, a block along K, or a step of blocks. */
static int64_t choose_stretch(const pass_builder *b, const gemm_work *gemm)
{
    if (gemm->numerics.total_bits == 64 || gemm->numerics.summation == SUM_MODELLED)
        return FPJIT_WHOLE;
    int64_t unit = 256;
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        const spec *type = &b->flows.passes->graph->nodes[gemm->node->operands[side]].type;
        int64_t run = type->scaled ? extent_flipped(type->block, side == GEMM_B).columns : 1;
        int64_t steps = saturating_multiply(run, cpu_target_step(b->target));
        if (run <= DEEPEST_PANEL)
            unit = least_common_multiple(unit, steps <= DEEPEST_PANEL ? steps : run);
    }
    return round_up(DEEPEST_PANEL, unit);
}

gemm_work *gemm_build(const pass_builder *b, const gemm_schedule *schedule, int *function_count)
{
    const pass_list *p = b->flows.passes;
    gemm_work *gemm = ARENA_NEW(b->memory, gemm_work, 1);
    const gemm_numerics *n = &gemm->numerics;
    gemm->node = &p->graph->nodes[p->items[b->flows.pass_index].gemm];
    gemm->a = p->graph->frames[gemm->node->operands[GEMM_A]];
    gemm->numerics = gemm_numerics_of(p->graph, gemm->node, b->flows.traits);
    gemm->blocking =
        gemm_blocking_of(&(gemm_case){p, b->flows.pass_index, gemm->node, b->target}, schedule);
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
    for (int i = 0; i < 2 && n->has_remainders; i++) {
        int64_t run = n->runs[GEMM_B];
        bool along_k = grid_panel_is_along_k(b, gemm, GEMM_B, run);
        gemm->offsets[i] = grid_panel_build(
            b, flow_of_run_offsets(&b->flows, i ? FACTOR_REMAINDERS : FACTOR_ZEROS, run, along_k),
            run, along_k);
    }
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
