/* Grids: where a tensor's scales, zero points and tensor scale come from, and the lane programs
 * that have a position for each block. */
#include "codegen/lower.h"

#include "base/numbers.h"

bool grid_equal(const grid *a, const grid *b)
{
    return a->kind == b->kind && a->plane == b->plane && a->value == b->value &&
           a->flipped == b->flipped && extent_equal(a->block, b->block) &&
           a->tensor_plane == b->tensor_plane;
}

grid lower_grid(const lowering *low, fpjit_value value, bool flipped, extent block)
{
    peeled given = graph_peel(low->passes->graph, value);
    const node *n = node_at(low, given.value);
    grid made = {.flipped = flipped != given.flipped, .block = block, .entry = n->type.element};
    if (pass_finds_stored(low->passes, given.value, low->pass_index)) {
        made.plane = plane_of_value(low->passes, given.value);
    } else {
        made.kind = node_class(n) == CLASS_REDUCTION ? GRID_CHOSEN : GRID_FORMULA;
        made.value = given.value;
    }
    return made;
}

grid lower_part(const lowering *low, fpjit_value value, bool flipped, part which)
{
    peeled tensor = graph_peel(low->passes->graph, value);
    const node *n = node_at(low, tensor.value);
    flipped = flipped != tensor.flipped;
    extent block = extent_flipped(spec_part_block(&n->type, which), flipped);
    grid made = {.flipped = flipped, .block = block, .entry = spec_part_format(&n->type, which)};
    if (pass_finds_stored(low->passes, tensor.value, low->pass_index))
        made.plane = plane_of_part(low->passes->storage_of[tensor.value], which);
    else
        made = lower_grid(low, n->operands[which], flipped, block);

    /* The fuser always stores a tensor scale. A reduction knows nothing of it. */
    if (which == PART_SCALES && n->type.has_tensor_scale) {
        made.tensor_plane = lower_part(low, tensor.value, flipped, PART_TENSOR_SCALE).plane;
        made.kind = made.kind == GRID_CHOSEN ? GRID_FORMULA : made.kind;
    }
    return made;
}

bool lower_result_part(const lowering *low, const pass_result *result, part which, grid *source)
{
    if (!spec_has_part(&node_at(low, result->value)->type, which))
        return false;
    *source = lower_part(low, result->value, result->flipped, which);
    return true;
}

bool grid_needs_elements(const lowering *low, const grid *source)
{
    bool *is_needed = ARENA_NEW(low->l->memory, bool, source->value + 1);
    is_needed[source->value] = source->kind != GRID_STORED;
    for (fpjit_value v = source->value; v > 0; v--) {
        if (!is_needed[v] || pass_finds_stored(low->passes, v, low->pass_index))
            continue;
        if (node_class(node_at(low, v)) == CLASS_REDUCTION)
            return true;
        for (int i = 0; i < MOST_OPERANDS; i++)
            is_needed[node_at(low, v)->operands[i]] = true;
    }
    return false;
}

static lane spread_tensor_scale(lowering *low, int plane)
{
    grid source = {.plane = plane, .block = {FPJIT_WHOLE, FPJIT_WHOLE}, .entry = spec_f32.element};
    return low->hooks->spread(low, &source, SCALE_ITSELF);
}

lane lower_grid_code(lowering *low, const grid *source)
{
    if (source->kind != GRID_STORED)
        return lower_code(low, source->value, source->flipped);
    return lower_load(low, plane_use_of(low->passes, source->plane, source->flipped),
                      &source->entry);
}

lane lower_grid_form(lowering *low, const grid *source, lane code, scale_form form)
{
    if (source->kind == GRID_VALUE)
        return lower_value(low, source->value, source->flipped);
    bool needs_tensor_scale = source->tensor_plane && form != SCALE_CODE;
    return lane_scale_form(low->l, &source->entry, code,
                           needs_tensor_scale ? spread_tensor_scale(low, source->tensor_plane) : 0,
                           form);
}

lane lower_reduction(lowering *low, fpjit_value value, bool flipped)
{
    grid source = lower_grid(low, value, flipped, one_by_one);
    return lane_bits(low->l, low->hooks->spread(low, &source, SCALE_CODE));
}

lane lower_merged_result(lowering *low, const pass_result *reduction)
{
    lane key = lower_load(
        low, plane_use_of(low->passes, plane_of_codes(reduction->keys), reduction->flipped),
        &low->passes->storages[reduction->keys].type.element);
    return lane_reduction_result(low->l, node_at(low, reduction->value), key);
}

lane lower_formula(lowering *low, const node *n, bool flipped)
{
    lane values[BUILT_IN_PARTS] = {0};
    for (int i = 0; i < BUILT_IN_PARTS; i++)
        values[i] = n->operands[i] ? lower_value(low, n->operands[i], flipped) : 0;
    if (n->op == OP_ZERO_OF)
        return lane_choose_zero(low->l, &n->target, values[0], values[1]);
    if (n->target.rule == RULE_MINMAX)
        return lane_choose_range_scale(low->l, &n->target, values[0], values[1]);
    return lane_choose_scale(low->l, &n->target, lane_magnitude(low->l, values[0]),
                             values[PART_TENSOR_SCALE]);
}
