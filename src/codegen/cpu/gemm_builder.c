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
                        .run = run, bits};
}

static bool chooses_scales(const pass_builder *b, int side)
{
    return side == GEMM_A && pass_packing_block(b->flows.passes, b->flows.pass_index) > 1;
}

static bool has_run_grid(const gemm_numerics *n, run_grid which)
{
    return which <= B_SCALES       ? n->scales_runs
           : which == B_REMAINDERS ? n->has_remainders
                                   : n->keeps_zeros[run_grid_side(which)];
}

static int run_grid_bits(const gemm_numerics *n, run_grid which)
{
    return which <= B_SCALES ? n->total_bits : 32;
}

static grid_panel build_run_grid(const pass_builder *b, const gemm_work *gemm, run_grid which)
{
    int side = run_grid_side(which);
    grid_panel made = {.run = gemm->numerics.runs[side], run_grid_bits(&gemm->numerics, which)};
    if (side == GEMM_B && gemm->strips && gemm->strips->prepacked) {
        grid_builder *g = grid_in_registers(b, gemm->strips, gemm->blocking.tile_columns);
        made.body = grid_finish(g, lower_run_grid(&g->low, gemm->node, which, false, false));
    }
    if (made.body || chooses_scales(b, side))
        return made;
    bool along_k = grid_panel_is_along_k(b, gemm, side, made.run);
    return grid_panel_build(b, flow_of_run_grid(&b->flows, which, made.run, along_k), made.run,
                            along_k);
}

/* ---- Panels ---- */

/* What A's packing chooses goes to its panel in the same loop nest. */
static void store_chosen(flow *f, const gemm_work *gemm, run_grid which, int plane)
{
    if (!has_run_grid(&gemm->numerics, which))
        return;
    map_builder *m = grid_map_begin(f, f->unit);
    map_end(m, lower_run_grid(&m->low, gemm->node, which, f->domain.flipped, true));
    flow_store(
        f, flow_last(f),
        (plane_use){plane, !f->domain.flipped, .bits = run_grid_bits(&gemm->numerics, which)});
}

static loop_nest *build_packing(const pass_builder *b, const gemm_work *gemm, int side)
{
    access_kind access = side == GEMM_A                     ? ACCESS_STREAM
                         : gemm->blocking.feed == FEED_ROWS ? ACCESS_ACCUMULATE
                                                            : ACCESS_PANELS;
    int bits = gemm->numerics.sum_bits / (side == GEMM_A ? gemm->entry_codes : 1);
    flow *f = flow_of_operand(&b->flows, side);
    flow_value entries = flow_last(f);
    if (chooses_scales(b, side)) {
        store_chosen(f, gemm, A_SCALES, PLANE_GEMM_SCALES);
        store_chosen(f, gemm, A_ZEROS, PLANE_GEMM_ZEROS);
    }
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
        entries += (entries_are_offset(n, GEMM_B) ? ends : 0) +
                   padded_ends * gemm->alignment / gemm->entry_codes;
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

/* Short segments of one length need no loop. The narrow kernel otherwise takes `alignment` codes in
 * each turn of its own. */
static void align_dots(gemm_work *gemm)
{
    const int64_t *runs = gemm->numerics.runs;
    int64_t shortest = min64(runs[GEMM_A], runs[GEMM_B]),
            longest = max64(runs[GEMM_A], runs[GEMM_B]);
    bool is_narrow = gemm->blocking.feed == FEED_REGISTERS;
    int group = is_narrow ? gemm->strips->group : 1;
    if (MOST_GROUP_CODES % shortest == 0 && (longest == FPJIT_WHOLE || longest % shortest == 0)) {
        gemm->alignment = (int)shortest;
        gemm->group_segments = (int)max64(group / shortest, 1);
    } else if (is_narrow) {
        gemm->alignment = (int)max64(group, shortest < 32 ? 16 : 32);
    }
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
        if (strips->parts_nibbles && n->dot)
            gemm->alignment = strips->group;
    } else {
        gemm->pack[GEMM_B] = build_packing(b, gemm, GEMM_B);
    }
    if (n->dot)
        align_dots(gemm);
    for (run_grid which = 0; which < RUN_GRIDS; which++)
        if (has_run_grid(n, which))
            gemm->run_grids[which] = build_run_grid(b, gemm, which);
    for (run_grid which = 0; which < RUN_GRIDS; which++)
        gemm->has_panels_of_b_grids |=
            run_grid_side(which) == GEMM_B && gemm->run_grids[which].loop_nest;
    for (int i = 0; gemm->strips && i < gemm->strips->grid_count; i++)
        gemm->has_panels_of_b_grids |= gemm->strips->grids[i].loop_nest != NULL;
    if (entries_are_offset(n, GEMM_A) && feed != FEED_REGISTERS)
        gemm->summing_function = (*function_count)++;
    if (gemm->blocking.takes_bf16)
        gemm->bf16_function = (*function_count)++;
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
