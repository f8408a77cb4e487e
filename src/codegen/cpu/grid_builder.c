/* The order of prepacked planes, and the lane programs that read grids straight from them. */
#include "codegen/cpu/nest_builder.h"

static extent block_by_lines(const spec *type, part which, bool flipped)
{
    return extent_flipped(spec_part_block(type, which), flipped);
}

/* Only codes that fit its words make a tensor worth prepacking. */
static bool has_short_codes(const spec *type)
{
    int widest = 0;
    for (part which = 0; (int)which < spec_count_parts(type); which++)
        if (extent_equal(spec_part_block(type, which), one_by_one) &&
            (type->written || which == PART_CODES) && spec_part_bits(type, which) > widest)
            widest = spec_part_bits(type, which);
    return widest > 0 && widest <= WIDEST_PREPACKED_CODE_ON_CPU;
}

/* Bytes suit lookups and dot products. Floats that neither can take go through f16. */
strip_order prepacked_order(const spec *type, part which, bool flipped)
{
    extent block = block_by_lines(type, which, flipped);
    if (!spec_has_part(type, which) || block.rows != 1 || !has_short_codes(type) ||
        !extent_equal(spec_part_entries(type, which), one_by_one))
        return NOT_IN_STRIPS;
    int bits = spec_part_bits(type, which);
    if (block.columns != 1 || (!type->written && which != PART_CODES))
        return bits == 8 ? WORDS_OF_8 : bits == 16 ? WORDS_OF_16 : WORDS_OF_32;
    format f = spec_part_format(type, which);
    bool is_wide_float =
        f.kind == FORMAT_FLOAT && bits > 4 && (f.exponent_bits > 2 || format_has_nan(&f));
    return bits > 8 || is_wide_float ? WORDS_OF_16 : BYTE_LANES;
}

static lane load_plane(lowering *low, plane_use use)
{
    grid_builder *g = (grid_builder *)low;
    const storage *s = &low->passes->storages[storage_of_plane(use.plane)];
    part which = part_of_plane(use.plane);
    extent block = block_by_lines(&s->type, which, s->layout.flipped);
    strip_order order = prepacked_order(&s->type, which, s->layout.flipped);
    if (storage_of_plane(use.plane) == storage_of_plane(g->strips->plane) &&
        (order ? order != BYTE_LANES : block_is_tensor(block)))
        g->planes[which] = (prepacked_plane){order, use.bits, block.columns};
    else
        g->needs_panel = true;
    return lane_leaf(low->l, LANE_LOAD, TYPE_I32, which);
}

/* Every lane is a column, at one k. So a coarser grid needs no spreading. */
static lane take_entry(lowering *low, const grid *source, scale_form form)
{
    lane code = source->kind == GRID_VALUE ? 0 : lower_grid_code(low, source);
    return lane_from_bits(low->l, lane_bits(low->l, lower_grid_form(low, source, code, form)));
}

static lane refuse_table(lowering *low, peeled tables, extent block, lane index)
{
    (void)tables, (void)block;
    ((grid_builder *)low)->needs_panel = true;
    return lane_from_bits(low->l, index);
}

grid_builder *grid_in_registers(const pass_builder *b, strip_work *strips, int columns)
{
    static const lower_hooks hooks = {load_plane, take_entry, .look_up = refuse_table};
    const flow_context *c = &b->flows;
    lane_traits traits = c->traits;
    traits.has_packed_bytes = false;
    traits.has_halves = traits.has_halves && columns > b->target->lanes;
    grid_builder *g = ARENA_NEW(c->memory, grid_builder, 1);
    *g =
        (grid_builder){lowering_start(c->passes, c->pass_index, &hooks, traits, c->memory), strips};
    return g;
}

lane_program *grid_finish(grid_builder *g, lane entry)
{
    lane_program *l = g->low.l;
    for (const lane_instruction *at = l->code; at < l->code + l->count; at++)
        g->needs_panel = g->needs_panel || at->op == LANE_ROW || at->op == LANE_COLUMN;
    if (g->needs_panel)
        return NULL;
    for (int i = 0; i < PARTS; i++)
        g->strips->planes[i] = g->planes[i].bits ? g->planes[i] : g->strips->planes[i];
    lane_store_to(l, 0, entry);
    return l;
}
