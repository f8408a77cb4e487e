/* The flows of a pass, and of its product's operands. */
#include "codegen/flow.h"

#include "base/numbers.h"

static const node *product_of(const flow_context *c)
{
    return &c->passes->graph->nodes[c->passes->items[c->pass_index].gemm];
}

static plane_use part_of(const flow_context *c, const pass_result *result, part which)
{
    return plane_use_of(c->passes, plane_of_part(result->storage, which), result->flipped);
}

static void store_grid(const map_builder *m, const pass_result *result)
{
    flow *f = m->owner;
    grid source = lower_grid(&m->low, result->value, result->flipped, result->block);
    if (result->keys != NO_STORAGE)
        flow_merge(f, result->value, result->flipped, plane_of_codes(result->keys));
    else
        flow_store(f, flow_grid(f, &source), part_of(f->context, result, result->which));
}

static void store_elements(const map_builder *m, flow_value codes, const pass_result *result)
{
    flow *f = m->owner;
    flow_store(f, codes, part_of(f->context, result, result->which));
    for (part which = PART_SCALES; (int)which < BUILT_IN_PARTS; which++) {
        grid source;
        if (lower_result_part(&m->low, result, which, &source) &&
            grid_needs_elements(&m->low, &source))
            flow_store(f, flow_grid(f, &source), part_of(f->context, result, which));
    }
}

/* One map has all results that are not grids. */
static flow *visit_elements(map_builder *m, const pass *p)
{
    for (const pass_result *r = p->results; r < p->results + p->result_count; r++)
        if (!result_is_grid(r))
            map_add_result(m, p->adds_up ? map_add_up(m, r->value)
                                         : lower_code(&m->low, r->value, r->flipped));
    flow *f = map_end(m, 0);
    f->unit = p->unit;
    flow_value codes = flow_last(f);
    for (const pass_result *r = p->results; r < p->results + p->result_count; r++) {
        if (result_is_grid(r)) {
            store_grid(m, r);
        } else {
            store_elements(m, codes, r);
            codes.result++;
        }
    }
    return f;
}

static flow *end_with_store(map_builder *m, lane code, plane_use to)
{
    flow *f = map_end(m, code);
    flow_store(f, flow_last(f), to);
    return f;
}

flow **flows_of_pass(const flow_context *c)
{
    const pass *p = &c->passes->items[c->pass_index];
    flow **flows = ARENA_NEW(c->memory, flow *, 2 + BUILT_IN_PARTS * (size_t)p->result_count),
         **next = flows;
    map_builder *elements = flow_begin(c, "over the elements", p->domain, one_by_one);
    *next++ = visit_elements(elements, p);

    for (const pass_result *r = p->results; r < p->results + p->result_count; r++) {
        if (r->keys != NO_STORAGE) {
            map_builder *m =
                flow_begin(c, "to finish a reduction", (peeled){r->value, r->flipped}, one_by_one);
            *next++ = end_with_store(m, lower_merged_result(&m->low, r), part_of(c, r, PART_CODES));
        }
        for (part which = PART_SCALES; (int)which < BUILT_IN_PARTS; which++) {
            grid source;
            if (!lower_result_part(&elements->low, r, which, &source) ||
                grid_needs_elements(&elements->low, &source))
                continue;
            map_builder *m = flow_begin(c, "to copy a grid", p->domain, source.block);
            *next++ = end_with_store(m, lower_grid_code(&m->low, &source), part_of(c, r, which));
        }
    }
    return flows;
}

const char *const run_grid_purposes[RUN_GRIDS] = {"for A's scales", "for B's scales",
                                                  "for A's zero points", "for B's zero points",
                                                  "for B's remainders"};

flow *flow_of_operand(const flow_context *c, int side)
{
    fpjit_value operand = product_of(c)->operands[side];
    bool flipped = pass_reads_across(c->passes, c->pass_index, operand);
    map_builder *m = flow_begin(c, side == GEMM_A ? "to decode A" : "to decode B",
                                (peeled){operand, flipped}, one_by_one);
    if (side == GEMM_A)
        m->owner->unit =
            extent_flipped((extent){1, pass_packing_block(c->passes, c->pass_index)}, flipped);
    return map_end(m, lower_panel(&m->low, product_of(c), side, flipped));
}

map_builder *flow_begin_on_runs(const flow_context *c, const char *purpose, int side, int64_t run,
                                bool along_k)
{
    peeled domain = {product_of(c)->operands[side], along_k == (side == GEMM_B)};
    return flow_begin(c, purpose, domain, extent_flipped((extent){run, 1}, along_k));
}

flow *flow_of_run_grid(const flow_context *c, run_grid which, int64_t run, bool along_k)
{
    map_builder *m =
        flow_begin_on_runs(c, run_grid_purposes[which], run_grid_side(which), run, along_k);
    return map_end(m,
                   lower_run_grid(&m->low, product_of(c), which, m->owner->domain.flipped, false));
}

flow *flow_of_first_sums(const flow_context *c)
{
    map_builder *m =
        flow_begin(c, "to start the sums", c->passes->items[c->pass_index].domain, one_by_one);
    return map_end(m, lower_gemm_start(&m->low, product_of(c)));
}
