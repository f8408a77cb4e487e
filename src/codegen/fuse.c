/* The fuser starts by storing only the outputs. Each stored value joins a pass that already
 * visits some of its operands, or starts a new one. Where even a new pass cannot compute it, the
 * operand to blame is stored too and fusion starts again, so it ends within one try a node. */
#include "codegen/survey.h"

#include "base/numbers.h"

#include <assert.h>

typedef struct fuser {
    pass_list passes;
    const fusion_request *request;
    unit_limit limit;
    arena *memory;
    bool *must_store, *ends_chain;
    cone room;              /* Its arrays are reused by each survey. */
    uint8_t **seen_by_pass; /* Reused by each try. */
} fuser;

static bool stores_its_operand(const node *n)
{
    return n->op == OP_OUTPUT || n->op == OP_KEEP || n->op == OP_WRITE;
}

/* A plane of a written format comes from a pass over the elements, if it needs any of their
 * reductions. Otherwise a pass visits the value itself, or what a reduction reduces. */
static cone survey_for(const fuser *pl, fpjit_value value, int pass_index)
{
    const fpjit_graph *graph = pl->passes.graph;
    const node *n = &graph->nodes[value];
    cone c = pl->room;
    c.pass_index = pass_index;
    if (stores_its_operand(n) && n->like) {
        extent own = graph->frames[value].block, elements = graph->frames[n->like].block;
        if (!extent_equal(own, elements))
            survey_grid_over(&c, n->operands[0], n->like, block_ratio(own, elements));
        if (c.reduction_count || c.blamed)
            return c;
    }
    survey_elements(&c, stores_its_operand(n) || node_class(n) == CLASS_REDUCTION ? n->operands[0]
                                                                                  : value);
    return c;
}

/* Grows the unit to hold whole blocks, unless it would then not stay in cache. */
static bool grow_unit(const fuser *pl, pass *p, pass grown, extent block)
{
    grown.unit = (extent){least_common_multiple(p->unit.rows, block.rows),
                          least_common_multiple(p->unit.columns, block.columns)};
    bool fits =
        grown.unit.rows == 1 && grown.unit.columns == FPJIT_WHOLE
            ? !pl->request->has_long_rows
            : saturating_multiply(grown.unit.rows, grown.unit.columns) <= LONGEST_FUSED_BLOCK;
    if (!(fits || p->gemm) || !pl->limit.allows(pl->limit.target, pl->passes.graph, &grown))
        return false;
    *p = grown;
    return true;
}

static bool is_power_of_two(int64_t side)
{
    return (side & (side - 1)) == 0;
}

static bool take_reduction(const fuser *pl, pass *p, chosen_reduction r, bool flip)
{
    const node *n = &pl->passes.graph->nodes[r.value];
    extent block = extent_flipped(r.block, flip), keys = extent_flipped(r.keys, flip);
    bool is_row = block.rows == 1 && block.columns == FPJIT_WHOLE && is_power_of_two(keys.columns);
    bool is_even = is_power_of_two(block.rows) && is_power_of_two(block.columns);
    pass grown = *p;
    if (n->op == OP_BLOCK_SUM && is_even)
        grown.sums_unit = (extent){max64(p->sums_unit.rows, block.rows),
                                   max64(p->sums_unit.columns, block.columns)};
    else
        grown.blocks_per_element += 1 / ((double)block.rows * (double)block.columns);
    grown.has_row_sums |= n->op == OP_BLOCK_SUM && is_row;
    grown.has_odd_sums |= n->op == OP_BLOCK_SUM && !is_row && !is_even;
    return !n->entries[0] && grow_unit(pl, p, grown, block);
}

static bool take_rotation(const fuser *pl, pass *p, int length)
{
    pass grown = *p;
    grown.longest_rotation = (int)max64(p->longest_rotation, length);
    return grow_unit(pl, p, grown, (extent){1, length});
}

static uint8_t seen_flipped(uint8_t seen, bool flip)
{
    if (!flip)
        return seen;
    return (uint8_t)((seen & SEEN_ELSEWHERE) | (seen & SEEN_PLAIN ? SEEN_FLIPPED : 0) |
                     (seen & SEEN_FLIPPED ? SEEN_PLAIN : 0) |
                     (seen & CHOSEN_PLAIN ? CHOSEN_FLIPPED : 0) |
                     (seen & CHOSEN_FLIPPED ? CHOSEN_PLAIN : 0));
}

/* Takes the cone into the pass, or names the node that prevents it. */
static fpjit_value absorb(const fuser *pl, pass *p, const cone *c, bool flip)
{
    if (c->gemm.value && (c->gemm.value != p->gemm || c->gemm.flipped != flip))
        return c->gemm.value;
    pass grown = *p;
    for (const peeled *r = c->rotations; r < c->rotations + c->rotation_count; r++) {
        if (c->gemm.value && c->gemm.value < r->value)
            return c->gemm.value;
        if (p->gemm || r->flipped != flip ||
            !take_rotation(pl, &grown, pl->passes.graph->nodes[r->value].target.rotation))
            return r->value;
    }
    for (const chosen_reduction *r = c->reductions; r < c->reductions + c->reduction_count; r++) {
        bool is_known = p->seen[r->value] & (r->flipped != flip ? CHOSEN_FLIPPED : CHOSEN_PLAIN);
        if (!is_known && !take_reduction(pl, &grown, *r, flip))
            return r->value;
    }
    *p = grown;
    return 0;
}

static void mark_seen(const fuser *pl, pass *p, const cone *c, bool flip)
{
    for (fpjit_value v = 1; v < pl->passes.graph->count; v++)
        p->seen[v] |= seen_flipped(c->seen[v], flip);
}

static bool shares_work(const fuser *pl, const pass *p, const cone *c, bool flip)
{
    for (fpjit_value v = 1; v < pl->passes.graph->count; v++)
        if (p->seen[v] & seen_flipped(c->seen[v], flip) & (SEEN_PLAIN | SEEN_FLIPPED))
            return true;
    return false;
}

static int add_storage(fuser *pl, storage s)
{
    s.frame = pl->passes.graph->frames[s.value];
    pl->passes.storages[pl->passes.storage_count] = s;
    return pl->passes.storage_count++;
}

static chosen_reduction as_result(const fuser *pl, fpjit_value reduction)
{
    return (chosen_reduction){reduction, false, pl->passes.graph->nodes[reduction].target.block,
                              one_by_one};
}

/* Parts of a sum in pairs cannot be merged, so the pass must hold its blocks whole. */
static bool can_finish(const fuser *pl, const pass *p, fpjit_value value, bool flip)
{
    pass grown = *p;
    return pl->passes.graph->nodes[value].op != OP_BLOCK_SUM ||
           take_reduction(pl, &grown, as_result(pl, value), flip);
}

static void add_result(fuser *pl, int pass_index, fpjit_value value, extent block, bool flip)
{
    pass_list *whole = &pl->passes;
    pass *p = &whole->items[pass_index];
    const node *n = &whole->graph->nodes[value];
    bool reduces = node_class(n) == CLASS_REDUCTION && !p->adds_up;
    pass_result result = {.value = stores_its_operand(n) ? n->operands[0] : value,
                          flip,
                          .keys = NO_STORAGE,
                          .block = extent_flipped(reduces ? n->target.block : block, flip)};
    whole->pass_of[value] = pass_index;

    if (n->op == OP_OUTPUT || n->op == OP_WRITE) {
        result.storage =
            whole->input_count + (int)(n->op == OP_WRITE ? n->number / PARTS : n->number);
        result.which = n->op == OP_WRITE ? (part)(n->number % PARTS) : PART_CODES;
    } else {
        layout written = {.flipped = flip, .unpacked = result_is_grid(&result)};
        result.storage = add_storage(pl, (storage){value, n->type, written, false});
        whole->storage_of[value] = result.storage;
        if (reduces && !take_reduction(pl, p, as_result(pl, value), flip)) {
            bool wide = format_is_wide(&n->type.element) ||
                        format_is_wide(&whole->graph->nodes[n->operands[0]].type.element);
            result.keys =
                add_storage(pl, (storage){value, wide ? spec_f64 : spec_f32, written, true});
        }
    }
    *ARENA_APPEND(pl->memory, p->results, p->result_count) = result;
}

static bool join_pass(fuser *pl, fpjit_value value, int pass_index)
{
    pass *p = &pl->passes.items[pass_index];
    cone c = survey_for(pl, value, pass_index);
    if (c.blamed || p->adds_up)
        return false;
    for (int flip = 0; flip <= 1; flip++) {
        pass grown = *p;
        if (shares_work(pl, p, &c, flip) && !absorb(pl, &grown, &c, flip) &&
            can_finish(pl, &grown, value, flip)) {
            *p = grown;
            mark_seen(pl, p, &c, flip);
            add_result(pl, pass_index, value, c.block, flip);
            return true;
        }
    }
    return false;
}

static bool is_grid(const fpjit_graph *graph, fpjit_value value)
{
    const node *n = &graph->nodes[graph_peel(graph, value).value];
    return node_class(n) == CLASS_REDUCTION ||
           !extent_equal(graph->frames[value].block, one_by_one);
}

static fpjit_value start_pass(fuser *pl, fpjit_value value)
{
    pass_list *whole = &pl->passes;
    const fpjit_graph *graph = whole->graph;
    cone c = survey_for(pl, value, whole->count);
    if (c.blamed)
        return c.blamed;
    for (int i = 0; i < whole->count; i++)
        if (c.gemm.value && whole->items[i].gemm == c.gemm.value)
            return c.gemm.value;

    bool flip = c.gemm.value       ? c.gemm.flipped
                : c.rotation_count ? c.rotations[0].flipped
                                   : c.lead_flipped;
    uint8_t **seen = &pl->seen_by_pass[whole->count];
    *seen = *seen ? memset(*seen, 0, graph->count) : ARENA_NEW(pl->memory, uint8_t, graph->count);
    pass p = {.domain = {c.domain, flip}, .gemm = c.gemm.value, .unit = one_by_one, .seen = *seen};
    p.is_on_grid = !p.gemm && is_grid(graph, c.domain);
    fpjit_value blamed = absorb(pl, &p, &c, flip);
    if (blamed)
        return blamed;
    if (!can_finish(pl, &p, value, flip)) {
        fpjit_value terms = graph_peel(graph, c.domain).value;
        if (!pass_finds_stored(whole, terms, whole->count))
            return terms;
        p = (pass){.domain = {value},
                   .unit = one_by_one,
                   .is_on_grid = p.is_on_grid,
                   .adds_up = true,
                   .seen = *seen};
        p.seen[terms] = SEEN_ELSEWHERE;
        flip = false;
    } else {
        mark_seen(pl, &p, &c, flip);
    }
    whole->items[whole->count++] = p;
    add_result(pl, whole->count - 1, value, c.block, flip);
    return 0;
}

static void start_again(fuser *pl)
{
    pass_list *whole = &pl->passes;
    const fpjit_graph *graph = whole->graph;
    whole->storage_count = whole->count = 0;
    for (int i = 0; i < whole->input_count + whole->output_count; i++)
        add_storage(pl, (storage){.layout = pl->request->layouts[i]});

    for (fpjit_value v = 0; v < graph->count; v++) {
        const node *n = &graph->nodes[v];
        whole->storage_of[v] = n->op == OP_INPUT   ? (int)n->number
                               : n->op == OP_PLANE ? whole->storage_of[n->like]
                                                   : NO_STORAGE;
        whole->pass_of[v] = -1;
        if (n->op != OP_INPUT && n->op != OP_OUTPUT)
            continue;
        storage *s =
            &whole->storages[(int)n->number + (n->op == OP_OUTPUT ? whole->input_count : 0)];
        s->value = v;
        s->type = n->type;
        s->frame = graph->frames[v];
    }
}

/* Joining a pass before the last of those that store its operands would only repeat their work. */
static int earliest_useful_pass(const fuser *pl, fpjit_value value)
{
    cone c = survey_for(pl, value, pl->passes.count);
    int earliest = 0;
    for (fpjit_value v = 1; v < value; v++)
        if (c.seen[v] && pl->passes.pass_of[v] > earliest)
            earliest = pl->passes.pass_of[v];
    return earliest;
}

static fpjit_value try_fusing(fuser *pl)
{
    const fpjit_graph *graph = pl->passes.graph;
    start_again(pl);
    for (fpjit_value v = 1; v < graph->count; v++) {
        const node *n = &graph->nodes[v];
        if (!pl->must_store[v] && n->op != OP_WRITE && (n->op != OP_OUTPUT || n->type.written))
            continue;
        bool joined = false;
        for (int i = earliest_useful_pass(pl, v); i < pl->passes.count && !joined; i++)
            joined = join_pass(pl, v, i);
        fpjit_value blamed = joined ? 0 : start_pass(pl, v);
        if (blamed)
            return blamed;
    }
    return 0;
}

/* Each scale that a pass chooses takes a loop that works out all the casts before it again. So a
 * chain is stored after every few, and its code grows in step with its length. */
static void cut_chains(const fuser *pl)
{
    enum { MOST_CHAINED_CASTS = 6 };
    const fpjit_graph *graph = pl->passes.graph;
    const size_t words = (size_t)divide_up(graph->count, 64);
    /* For each tensor, a bit for each cast with chosen scales that is computed on the way to it. */
    uint64_t *casts = ARENA_NEW(pl->memory, uint64_t, words * graph->count);
    for (fpjit_value v = 1; v < graph->count; v++) {
        const node *n = &graph->nodes[v];
        if (node_class(n) == CLASS_REDUCTION || n->op == OP_GEMM || n->op == OP_FACTORED)
            continue;
        bool chooses = n->op == OP_CAST && n->number & CAST_HAS_RULE;
        uint64_t *own = casts + words * v;
        int count = chooses;
        for (size_t word = 0; word < words; word++) {
            for (int i = 0; i < MOST_OPERANDS; i++)
                own[word] |= casts[words * graph_peel(graph, n->operands[i]).value + word];
            count += __builtin_popcountll(own[word]);
        }
        for (int i = 0; i < MOST_OPERANDS && count > MOST_CHAINED_CASTS; i++) {
            fpjit_value operand = graph_peel(graph, n->operands[i]).value;
            for (size_t word = 0; word < words; word++) {
                uint64_t *before = &casts[words * operand + word];
                pl->must_store[operand] = pl->ends_chain[operand] |= *before != 0;
                own[word] = *before = 0;
            }
        }
        own[v / 64] |= (uint64_t)chooses << v % 64;
    }
}

pass_list fuse(const fpjit_graph *graph, const fusion_request *request, unit_limit limit,
               arena *memory)
{
    fuser pl = {.passes = {.graph = graph,
                           .input_count = (int)graph->port_counts[FPJIT_PORT_INPUT],
                           .output_count = (int)graph->port_counts[FPJIT_PORT_OUTPUT],
                           .storages = ARENA_NEW(memory, storage, 2 * (size_t)graph->count),
                           .items = ARENA_NEW(memory, pass, graph->count),
                           .storage_of = ARENA_NEW(memory, int, graph->count),
                           .pass_of = ARENA_NEW(memory, int, graph->count)},
                .request = request,
                .limit = limit,
                .memory = memory,
                .must_store = ARENA_NEW(memory, bool, graph->count),
                .ends_chain = ARENA_NEW(memory, bool, graph->count),
                .seen_by_pass = ARENA_NEW(memory, uint8_t *, graph->count)};
    pl.room = (cone){.passes = &pl.passes,
                     .longest_packed_block = limit.longest_packed_block,
                     .ends_chain = pl.ends_chain,
                     .seen = ARENA_NEW(memory, uint8_t, graph->count),
                     .reductions = ARENA_NEW(memory, chosen_reduction, 2 * (size_t)graph->count),
                     .rotations = ARENA_NEW(memory, peeled, 2 * (size_t)graph->count)};

    cut_chains(&pl);
    for (fpjit_value blamed = try_fusing(&pl); blamed; blamed = try_fusing(&pl)) {
        assert(!pl.must_store[blamed]);
        pl.must_store[blamed] = true;
    }
    return pl.passes;
}
