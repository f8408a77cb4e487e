/* Builds flows: the lowering's hooks, as ops. A map is appended when it is finished, so all that it
 * asked for comes before it. */
#include "codegen/flow.h"

#include "base/numbers.h"

typedef struct known_grid {
    grid source;
    flow_value codes;
    flow_value forms[SCALE_FORMS];
    bool has_form[SCALE_FORMS];
} known_grid;

typedef struct known_rotation {
    peeled tensor;
    int op;
} known_rotation;

static const lower_hooks flow_hooks;

static flow_value add_op(flow *f, flow_op made)
{
    *ARENA_APPEND(f->context->memory, f->ops, f->op_count) = made;
    return flow_last(f);
}

static int add_input(const flow *f, flow_op *to, flow_value from)
{
    *ARENA_APPEND(f->context->memory, to->inputs, to->input_count) = from;
    return to->input_count - 1;
}

void flow_store(flow *f, flow_value codes, plane_use to)
{
    flow_op made = {.kind = FLOW_STORE, .block = f->ops[codes.op].block, .use = to};
    add_input(f, &made, codes);
    add_op(f, made);
}

/* ---- Maps ---- */

static map_builder *map_begin(flow *f, extent block, bool is_on_grid)
{
    const flow_context *c = f->context;
    map_builder *m = ARENA_NEW(c->memory, map_builder, 1);
    m->low = lowering_start(c->passes, c->pass_index, &flow_hooks,
                            is_on_grid ? c->grid_traits : c->traits, c->memory);
    m->owner = f;
    m->made =
        (flow_op){.kind = FLOW_MAP, .block = block, .is_on_grid = is_on_grid, .body = m->low.l};
    return m;
}

map_builder *flow_begin(const flow_context *c, const char *purpose, peeled domain,
                        extent domain_block)
{
    flow *f = ARENA_NEW(c->memory, flow, 1);
    frame whole = frame_of(c->passes->graph, domain.value, domain.flipped);
    bool is_on_grid = !extent_equal(domain_block, one_by_one);
    *f = (flow){purpose,    domain,     is_on_grid ? frame_in_blocks(whole, domain_block) : whole,
                is_on_grid, one_by_one, .context = c};
    return map_begin(f, one_by_one, false);
}

map_builder *grid_map_begin(flow *f, extent block)
{
    return map_begin(f, block, true);
}

static lane map_input_as(map_builder *m, flow_value from, lane_type type)
{
    int slot = 0;
    while (slot < m->made.input_count && memcmp(&m->made.inputs[slot], &from, sizeof from) != 0)
        slot++;
    if (slot == m->made.input_count)
        add_input(m->owner, &m->made, from);
    return lane_leaf(m->low.l, LANE_LOAD, type, (uint64_t)slot);
}

static lane map_input(map_builder *m, flow_value from, int bits)
{
    return map_input_as(m, from, lane_integer_type(bits));
}

void map_add_result(map_builder *m, lane value)
{
    lane_store_to(m->low.l, m->low.l->store_count, value);
}

flow *map_end(map_builder *m, lane value)
{
    if (value)
        map_add_result(m, value);
    if (m->low.l->store_count)
        add_op(m->owner, m->made);
    return m->owner;
}

int flow_value_bits(const flow *f, flow_value of)
{
    const lane_program *body = f->ops[of.op].body;
    return lane_type_bits(lane_type_of(body, body->stores[of.result].value));
}

static flow_value add_load(flow *f, flow_op made)
{
    for (const flow_op *op = f->ops; op && op < f->ops + f->op_count; op++)
        if (op->kind == FLOW_LOAD && op->use.plane == made.use.plane &&
            op->use.flipped == made.use.flipped && extent_equal(op->block, made.block) &&
            extent_equal(op->entries, made.entries))
            return (flow_value){(int)(op - f->ops)};
    return add_op(f, made);
}

static lane load_plane(lowering *low, plane_use use)
{
    map_builder *m = (map_builder *)low;
    flow_op made = {.kind = FLOW_LOAD, .block = m->made.block, .use = use};
    return map_input(m, add_load(m->owner, made), use.bits);
}

static lane look_up(lowering *low, peeled tables, extent block, lane index)
{
    map_builder *m = (map_builder *)low;
    flow_op made = {
        .kind = FLOW_LOAD,
        .block = extent_product(m->made.block, block),
        .use = plane_use_of(low->passes, plane_of_value(low->passes, tables.value), tables.flipped),
        .entries = frame_of(low->passes->graph, tables.value, tables.flipped).entries};
    lane table = map_input_as(m, add_load(m->owner, made), TYPE_TABLE);
    return lane_decode(low->l, &node_at(low, tables.value)->type.element,
                       lane_emit(low->l, LANE_ENTRY, TYPE_I32, table, index, 0));
}

/* ---- Grids ---- */

static summed_blocks summed_by(const fpjit_graph *graph, const node *sum, bool flipped)
{
    return (summed_blocks){frame_of(graph, sum->operands[0], flipped),
                           extent_flipped(sum->target.block, flipped), flipped,
                           (int)node_entries(sum).columns};
}

lane map_add_up(map_builder *m, fpjit_value sum)
{
    const pass_list *p = m->low.passes;
    const node *n = &p->graph->nodes[sum];
    peeled terms = graph_peel(p->graph, n->operands[0]);
    flow_op made = {.kind = FLOW_ADD_UP,
                    .block = one_by_one,
                    .use = plane_use_of(p, plane_of_value(p, terms.value), terms.flipped),
                    .summed = summed_by(p->graph, n, false)};
    return lane_reduction_result(m->low.l, n, map_input(m, add_op(m->owner, made), 32));
}

static flow_op take_keys(flow *f, flow_op_kind kind, const node *reduction, bool flipped)
{
    const fpjit_graph *graph = f->context->passes->graph;
    summed_blocks summed = summed_by(graph, reduction, flipped);
    extent block = block_ratio(summed.terms.block, f->frame.block);
    map_builder *m = map_begin(f, block, !extent_equal(block, one_by_one));
    lane element = lower_value(&m->low, reduction->operands[0], flipped);
    flow_value keys = flow_last(map_end(m, lane_reduction_key(m->low.l, reduction, element)));
    flow_op made = {.kind = kind,
                    .block = extent_product(block, summed.block),
                    .use = {NO_PLANE, .bits = flow_value_bits(f, keys)},
                    .combines = reduction->op == OP_BLOCK_SUM ? BY_PAIRS
                                : reduction->op == OP_TOTAL   ? BY_TOTAL
                                                              : BY_MAXIMUM,
                    .summed = summed};
    add_input(f, &made, keys);
    return made;
}

void flow_merge(flow *f, fpjit_value reduction, bool flipped, int keys_plane)
{
    const pass_list *passes = f->context->passes;
    flow_op made = take_keys(f, FLOW_MERGE, &passes->graph->nodes[reduction], flipped);
    made.use = plane_use_of(passes, keys_plane, flipped);
    add_op(f, made);
}

static flow_value add_reduction(flow *f, const grid *source)
{
    const flow_context *c = f->context;
    const node *n = &c->passes->graph->nodes[source->value];
    flow_op made = take_keys(f, FLOW_REDUCE, n, source->flipped);
    made.body = lanes_create(c->memory, c->grid_traits);
    lane key = lane_leaf(made.body, LANE_LOAD, lane_integer_type(made.use.bits), 0);
    lane_store_to(made.body, 0, lane_reduction_result(made.body, n, key));
    return add_op(f, made);
}

/* Returns its place among the known ones. */
static int know_grid(flow *f, const grid *source)
{
    for (int i = 0; i < f->grid_count; i++)
        if (grid_equal(&f->grids[i].source, source))
            return i;
    known_grid made = {*source};
    if (source->kind == GRID_CHOSEN) {
        made.codes = add_reduction(f, source);
    } else if (source->kind != GRID_VALUE) {
        map_builder *m = grid_map_begin(f, source->block);
        made.codes = flow_last(map_end(m, lower_grid_code(&m->low, source)));
    }
    *ARENA_APPEND(f->context->memory, f->grids, f->grid_count) = made;
    return f->grid_count - 1;
}

flow_value flow_grid(flow *f, const grid *source)
{
    int known = know_grid(f, source);
    return f->grids[known].codes;
}

static lane spread_grid(lowering *low, const grid *source, scale_form form)
{
    map_builder *m = (map_builder *)low;
    flow *f = m->owner;
    /* A flow over a grid itself reads it as any other would read codes. */
    if (extent_equal(source->block, one_by_one) && !m->made.is_on_grid && f->is_on_grid) {
        lane code = source->kind == GRID_VALUE ? 0 : lower_grid_code(low, source);
        return lane_from_bits(low->l, lane_bits(low->l, lower_grid_form(low, source, code, form)));
    }
    grid in_flow = *source;
    in_flow.block = extent_product(m->made.block, source->block);
    int known = know_grid(f, &in_flow);
    if (!f->grids[known].has_form[form]) {
        map_builder *maker = grid_map_begin(f, in_flow.block);
        lane code = source->kind == GRID_VALUE
                        ? 0
                        : map_input(maker, f->grids[known].codes, source->entry.bits);
        map_end(maker, lower_grid_form(&maker->low, source, code, form));
        f->grids[known].forms[form] = flow_last(f);
        f->grids[known].has_form[form] = true;
    }
    flow_value entries = f->grids[known].forms[form];
    return lane_from_bits(low->l, map_input(m, entries, flow_value_bits(f, entries)));
}

/* ---- Rotations ---- */

static flow_value rotation_of(flow *f, peeled tensor, int length)
{
    for (const known_rotation *r = f->rotations; r && r < f->rotations + f->rotation_count; r++)
        if (r->tensor.value == tensor.value && r->tensor.flipped == tensor.flipped &&
            f->ops[r->op].rotation == length)
            return (flow_value){r->op};
    map_builder *m = map_begin(f, one_by_one, false);
    map_end(m,
            lane_convert(m->low.l, lower_value(&m->low, tensor.value, tensor.flipped), TYPE_F32));
    flow_op made = {.kind = FLOW_ROTATE, .block = one_by_one, .rotation = length};
    add_input(f, &made, flow_last(f));
    *ARENA_APPEND(f->context->memory, f->rotations, f->rotation_count) =
        (known_rotation){tensor, f->op_count};
    return add_op(f, made);
}

static lane run_butterflies(lowering *low, fpjit_value tensor, bool flipped, int length)
{
    map_builder *m = (map_builder *)low;
    return lane_from_bits(
        low->l, map_input(m, rotation_of(m->owner, (peeled){tensor, flipped}, length), 32));
}

static const lower_hooks flow_hooks = {load_plane, spread_grid, run_butterflies, look_up};
