/* A map is appended when it is finished, so all that it asked for comes before it. */
#include "codegen/cuda/flow.h"

#include "base/numbers.h"
#include "ir/arithmetic.h"

struct known_grid {
    grid source;
    outlet codes;
};

static const lower_hooks cuda_hooks;

void flow_begin(flow_builder *b, flow *made, bool runs_along, bool runs_across)
{
    b->flow = made;
    b->has_runs[false] = runs_along;
    b->has_runs[true] = runs_across;
    b->grid_count = 0;
}

static outlet add_move(flow_builder *b, move made)
{
    *ARENA_APPEND(b->scratch, b->flow->moves, b->flow->move_count) = made;
    return (outlet){b->flow->move_count - 1};
}

static int add_input(const flow_builder *b, move *to, outlet from)
{
    *ARENA_APPEND(b->scratch, to->inputs, to->input_count) = from;
    return to->input_count - 1;
}

static int slot_of_plane(flow_builder *b, int plane)
{
    cuda_step *step = b->step;
    for (int slot = 0; slot < step->plane_count; slot++)
        if (step->planes[slot].plane == plane)
            return slot;
    ARENA_APPEND(b->memory, step->planes, step->plane_count)->plane = plane;
    return step->plane_count - 1;
}

static move plane_move(flow_builder *b, move_kind kind, int plane, bool flipped, extent block)
{
    const storage *s = &b->passes->storages[storage_of_plane(plane)];
    bool has_codes = part_of_plane(plane) == PART_CODES;
    move made = {.kind = kind,
                 .block = block,
                 .bits = storage_part_bits(s, part_of_plane(plane)),
                 .slot = slot_of_plane(b, plane),
                 .across = flipped != s->layout.flipped,
                 .hints = s->layout};
    made.hints.prepacked = made.hints.prepacked && has_codes;
    made.in_runs = has_codes && !made.hints.prepacked && extent_equal(block, one_by_one) &&
                   b->has_runs[made.across];
    return made;
}

static outlet add_load(flow_builder *b, int plane, bool flipped, extent block)
{
    move wanted = plane_move(b, MOVE_LOAD, plane, flipped, block);
    for (int i = 0; i < b->flow->move_count; i++) {
        const move *known = &b->flow->moves[i];
        if (known->kind == MOVE_LOAD && known->slot == wanted.slot &&
            known->across == wanted.across && extent_equal(known->block, block))
            return (outlet){i};
    }
    return add_move(b, wanted);
}

/* ---- Maps ---- */

map_builder *map_begin(flow_builder *b, extent block)
{
    map_builder *m = ARENA_NEW(b->scratch, map_builder, 1);
    m->low = lowering_start(b->passes, b->pass_index, &cuda_hooks, b->traits, b->scratch);
    m->owner = b;
    m->made = (move){.kind = MOVE_MAP, .block = block, .body = m->low.l};
    return m;
}

static lane map_input(map_builder *m, outlet from, int bits)
{
    return lane_leaf(m->low.l, LANE_LOAD, lane_integer_type(bits),
                     (uint64_t)add_input(m->owner, &m->made, from));
}

int map_result(map_builder *m, lane value)
{
    lane_store_to(m->low.l, m->low.l->store_count, value);
    return m->low.l->store_count - 1;
}

int map_end(map_builder *m)
{
    return add_move(m->owner, m->made).move;
}

static outlet map_end_with(map_builder *m, lane value)
{
    map_result(m, value);
    return (outlet){map_end(m)};
}

static lane load_plane(lowering *low, plane_use use)
{
    map_builder *m = (map_builder *)low;
    if (use.plane != PLANE_GEMM)
        return map_input(m, add_load(m->owner, use.plane, use.flipped, m->made.block), use.bits);
    move totals = {.kind = MOVE_LOAD_TOTALS, .block = one_by_one, .bits = use.bits};
    return map_input(m, add_move(m->owner, totals), use.bits);
}

/* ---- Grids ---- */

static void take_keys(flow_builder *b, move *to, const node *reduction, bool flipped)
{
    map_builder *m = map_begin(b, one_by_one);
    lane key = lane_reduction_key(m->low.l, reduction,
                                  lower_value(&m->low, reduction->operands[0], flipped));
    to->bits = lane_type_bits(lane_type_of(m->low.l, key));
    to->sums = reduction_sums(reduction);
    add_input(b, to, map_end_with(m, key));
}

static const known_grid *find_grid(const flow_builder *b, const grid *source)
{
    for (int i = 0; i < b->grid_count; i++)
        if (grid_equal(&b->grids[i].source, source))
            return &b->grids[i];
    return NULL;
}

static outlet remember_grid(flow_builder *b, const grid *source, outlet codes)
{
    *ARENA_APPEND(b->scratch, b->grids, b->grid_count) = (known_grid){*source, codes};
    return codes;
}

outlet flow_reduce(flow_builder *b, fpjit_value reduction, bool flipped)
{
    const node *n = &b->passes->graph->nodes[reduction];
    grid source = {.kind = GRID_CHOSEN,
                   .value = reduction,
                   .flipped = flipped,
                   .block = extent_flipped(n->target.block, flipped)};
    if (find_grid(b, &source))
        return find_grid(b, &source)->codes;

    move made = {
        .kind = MOVE_REDUCE, .block = source.block, .body = lanes_create(b->scratch, b->traits)};
    take_keys(b, &made, n, flipped);
    lane key = lane_leaf(made.body, LANE_LOAD, lane_integer_type(made.bits), 0);
    lane_store_to(made.body, 0, lane_reduction_result(made.body, n, key));
    return remember_grid(b, &source, add_move(b, made));
}

outlet flow_grid(flow_builder *b, const grid *source)
{
    if (source->kind == GRID_CHOSEN)
        return flow_reduce(b, source->value, source->flipped);
    if (find_grid(b, source))
        return find_grid(b, source)->codes;
    map_builder *m = map_begin(b, source->block);
    return remember_grid(b, source, map_end_with(m, lower_grid_code(&m->low, source)));
}

void flow_merge(flow_builder *b, fpjit_value reduction, bool flipped, int keys_plane)
{
    const node *n = &b->passes->graph->nodes[reduction];
    move made =
        plane_move(b, MOVE_MERGE, keys_plane, flipped, extent_flipped(n->target.block, flipped));
    made.in_runs = false;
    take_keys(b, &made, n, flipped);
    add_move(b, made);
}

void flow_store(flow_builder *b, outlet codes, int plane, bool flipped)
{
    const move *maker = &b->flow->moves[codes.move];
    move made = plane_move(b, MOVE_STORE, plane, flipped, maker->block);
    made.in_runs = made.in_runs && maker->kind == MOVE_MAP;
    add_input(b, &made, codes);
    add_move(b, made);
}

static lane spread_grid(lowering *low, const grid *source, scale_form form)
{
    map_builder *m = (map_builder *)low;
    grid in_step = *source;
    in_step.block = (extent){saturating_multiply(m->made.block.rows, source->block.rows),
                             saturating_multiply(m->made.block.columns, source->block.columns)};
    map_builder *maker = map_begin(m->owner, in_step.block);
    lane code = source->kind == GRID_VALUE
                    ? 0
                    : map_input(maker, flow_grid(m->owner, &in_step), source->entry.bits);
    lane entry = lower_grid_form(&maker->low, source, code, form);
    int bits = lane_type_bits(lane_type_of(maker->low.l, entry));
    return lane_from_bits(low->l, map_input(m, map_end_with(maker, entry), bits));
}

static lane run_butterflies(lowering *low, fpjit_value tensor, bool flipped, int length)
{
    map_builder *m = (map_builder *)low, *filling = map_begin(m->owner, one_by_one);
    move made = {.kind = MOVE_ROTATE, .block = one_by_one, .bits = 32, .rotation = length};
    lane value =
        lane_convert(filling->low.l, lower_value(&filling->low, tensor, flipped), TYPE_F32);
    add_input(m->owner, &made, map_end_with(filling, value));
    return lane_from_bits(low->l, map_input(m, add_move(m->owner, made), 32));
}

static const lower_hooks cuda_hooks = {load_plane, spread_grid, run_butterflies};
