/* The fuser starts by storing only the outputs. Each stored value joins a pass that already
 * visits some of its operands, or starts a new one. Where even a new pass cannot compute it, the
 * operand to blame is stored too and fusion starts again, so it ends within one try a node. */
#include "codegen/passes.h"

#include "base/numbers.h"

#include <assert.h>

typedef struct fuser {
    pass_list passes;
    const fusion_request *request;
    unit_limit limit;
    arena *memory;
    bool *must_store, *ends_chain;
    uint8_t *seen; /* These three are the cone's, reused by each survey. */
    peeled *scales, *rotations;
    uint8_t **seen_by_pass; /* Reused by each try. */
} fuser;

/* All that one value needs and is not in memory, as seen from that value. */
typedef struct cone {
    const pass_list *passes;
    int pass_index;
    int64_t longest_packed_block;
    const bool *ends_chain;
    fpjit_value root;
    uint8_t *seen;
    peeled *scales;    /* The reductions that choose grids on the way. */
    peeled *rotations; /* Outermost first. One is flipped if its runs lie down the columns. */
    int scale_count, rotation_count;
    peeled gemm;
    bool has_lead, lead_flipped; /* The direction in which the first tensor is read. */
    fpjit_value blamed;
} cone;

bool grid_measures_source(const fpjit_graph *graph, const node *cast, fpjit_value grid)
{
    peeled root = graph_peel(graph, grid);
    const node *n = &graph->nodes[root.value];
    if (n->op != OP_SCALE && node_class(n) != CLASS_FORMULA)
        return false;
    while (node_class(n) == CLASS_FORMULA)
        n = &graph->nodes[n->operands[0]];
    if (node_class(n) != CLASS_REDUCTION ||
        !extent_equal(extent_flipped(n->target.block, root.flipped), cast->type.block))
        return false;
    peeled measured = graph_peel(graph, n->operands[0]);
    peeled source = graph_peel(graph, cast->operands[CAST_SOURCE]);
    return measured.value == source.value && (measured.flipped != root.flipped) == source.flipped;
}

static void blame(cone *c, fpjit_value value)
{
    if (!c->blamed)
        c->blamed = value;
}

static void need_stored(cone *c, fpjit_value value)
{
    value = graph_peel(c->passes->graph, value).value;
    c->seen[value] |= SEEN_ELSEWHERE;
    if (!pass_finds_stored(c->passes, value, c->pass_index))
        blame(c, value);
}

/* Packing runs many times over an operand, so it takes on no product, reduction or rotation. */
static bool can_pack(cone *c, fpjit_value value)
{
    const node *n = &c->passes->graph->nodes[value];
    c->seen[value] |= SEEN_ELSEWHERE;
    if (!value || pass_finds_stored(c->passes, value, c->pass_index))
        return true;
    if (n->op == OP_GEMM || n->op == OP_ROTATE || node_is_grid(n))
        return false;
    if (c->seen[value] & FOUND_PACKABLE)
        return true;
    bool can = true;
    if (n->op == OP_CAST) {
        for (int which = PART_SCALES; which < PARTS; which++) {
            fpjit_value grid = graph_peel(c->passes->graph, n->operands[which]).value;
            if (grid && !pass_finds_stored(c->passes, grid, c->pass_index) &&
                node_is_grid(&c->passes->graph->nodes[grid]))
                return false;
        }
        for (int which = PART_SCALES; which < PARTS; which++)
            if (n->operands[which])
                need_stored(c, n->operands[which]);
    } else {
        can = can_pack(c, n->operands[1]);
    }
    can = can && can_pack(c, n->operands[0]);
    c->seen[value] |= can ? FOUND_PACKABLE : 0;
    return can;
}

/* Whether one reduction of each of the cast's own blocks gives the grid, with stored values. */
static bool is_chosen_at_once(const cone *c, const node *cast, fpjit_value grid)
{
    const node *n = &c->passes->graph->nodes[grid];
    if (!grid || pass_finds_stored(c->passes, grid, c->pass_index))
        return true;
    if (n->op == OP_TRANSPOSE || n->op == OP_PICK ||
        !grid_measures_source(c->passes->graph, cast, grid))
        return false;
    return n->op != OP_ZERO_OF || is_chosen_at_once(c, cast, n->operands[PART_SCALES]);
}

static void need_grid(cone *c, fpjit_value grid)
{
    const node *n = &c->passes->graph->nodes[grid];
    if (!grid)
        return;
    c->seen[grid] |= SEEN_ELSEWHERE;
    if (node_class(n) != CLASS_FORMULA || pass_finds_stored(c->passes, grid, c->pass_index))
        return;
    for (int i = 0; i < MOST_OPERANDS; i++) {
        if (n->operands[i] && formula_broadcasts(n, i))
            need_stored(c, n->operands[i]);
        else
            need_grid(c, n->operands[i]);
    }
}

/* The exception: an activation may be quantized as it is packed, in short blocks along K. */
static bool can_quantize_in_packing(cone *c, fpjit_value value)
{
    const node *n = &c->passes->graph->nodes[value];
    extent block = n->type.block;
    if (n->op != OP_CAST || block.rows != 1 || block.columns == 1 || !c->longest_packed_block ||
        c->longest_packed_block % block.columns != 0 ||
        !is_chosen_at_once(c, n, n->operands[PART_SCALES]) ||
        !is_chosen_at_once(c, n, n->operands[PART_ZEROS]) || !can_pack(c, n->operands[CAST_SOURCE]))
        return false;
    need_grid(c, n->operands[PART_SCALES]);
    need_grid(c, n->operands[PART_ZEROS]);
    if (n->operands[PART_TENSOR_SCALE])
        need_stored(c, n->operands[PART_TENSOR_SCALE]);
    return true;
}

/* An operand that cannot be packed is stored in its narrowest form. */
static fpjit_value narrowest_form(const cone *c, fpjit_value value)
{
    const fpjit_graph *graph = c->passes->graph;
    for (;;) {
        value = graph_peel(graph, value).value;
        const node *n = &graph->nodes[value];
        if (n->op != OP_CAST || n->type.scaled ||
            n->type.element.bits <= graph->nodes[n->operands[CAST_SOURCE]].type.element.bits)
            return value;
        value = n->operands[CAST_SOURCE];
    }
}

static void survey(cone *c, fpjit_value value, bool flipped);

static void survey_gemm(cone *c, fpjit_value value, bool flipped)
{
    if (c->gemm.value) {
        blame(c, value);
        return;
    }
    const node *n = &c->passes->graph->nodes[value];
    c->gemm = (peeled){value, flipped};
    for (int side = GEMM_A; side <= GEMM_B; side++)
        if (!can_pack(c, n->operands[side]) &&
            !(side == GEMM_A && can_quantize_in_packing(c, n->operands[side])))
            blame(c, narrowest_form(c, n->operands[side]));
    if (n->operands[GEMM_BIAS])
        need_stored(c, n->operands[GEMM_BIAS]);
    survey(c, n->operands[GEMM_C], flipped);
}

/* A grid is chosen on the way only from the elements that its cast visits anyway. The reductions
 * under a formula are its own, and measure what it does. */
static void survey_grid(cone *c, const node *cast, fpjit_value value, bool flipped, bool is_own)
{
    const fpjit_graph *graph = c->passes->graph;
    peeled grid = graph_peel(graph, value);
    const node *n = &graph->nodes[grid.value];
    flipped = flipped != grid.flipped;
    uint8_t mark = flipped ? CHOSEN_FLIPPED : CHOSEN_PLAIN;
    if (!is_own || pass_finds_stored(c->passes, grid.value, c->pass_index)) {
        need_stored(c, grid.value);
        return;
    }
    if (c->seen[grid.value] & mark)
        return;
    c->seen[grid.value] |= mark;
    if (node_class(n) == CLASS_REDUCTION) {
        survey(c, n->operands[0], flipped);
        c->scales[c->scale_count++] = (peeled){grid.value, flipped};
        return;
    }
    for (int i = 0; i < MOST_OPERANDS; i++) {
        bool is_given = n->op == OP_ZERO_OF && i == PART_SCALES;
        if (n->operands[i])
            survey_grid(c, cast, n->operands[i], flipped,
                        is_given
                            ? !grid.flipped && grid_measures_source(graph, cast, n->operands[i])
                            : !formula_broadcasts(n, i));
    }
}

static void survey_cast(cone *c, const node *n, bool flipped)
{
    survey(c, n->operands[CAST_SOURCE], flipped);
    for (int which = PARTS - 1; which > PART_CODES; which--)
        if (n->operands[which])
            survey_grid(c, n, n->operands[which], flipped,
                        which != PART_TENSOR_SCALE &&
                            grid_measures_source(c->passes->graph, n, n->operands[which]));
}

static void survey(cone *c, fpjit_value value, bool flipped)
{
    const node *n = &c->passes->graph->nodes[value];
    uint8_t mark = flipped ? SEEN_FLIPPED : SEEN_PLAIN;
    if (node_class(n) == CLASS_SCALAR || (c->seen[value] & mark))
        return;
    c->seen[value] |= mark;

    if (pass_finds_stored(c->passes, value, c->pass_index)) {
        if (!c->has_lead)
            c->lead_flipped =
                flipped != c->passes->storages[c->passes->storage_of[value]].layout.flipped;
        c->has_lead = true;
    } else if (node_class(n) == CLASS_REDUCTION || (c->ends_chain[value] && value != c->root)) {
        blame(c, value);
    } else if (n->op == OP_GEMM) {
        survey_gemm(c, value, flipped);
    } else if (n->op == OP_CAST) {
        survey_cast(c, n, flipped);
    } else {
        if (n->op == OP_ROTATE)
            c->rotations[c->rotation_count++] = (peeled){value, flipped != n->target.rotates_down};
        for (int i = 0; i < MOST_OPERANDS; i++) {
            if (n->operands[i] && formula_broadcasts(n, i))
                need_stored(c, n->operands[i]);
            else
                survey(c, n->operands[i], flipped != (n->op == OP_TRANSPOSE));
        }
    }
}

/* The value whose elements a pass visits in order to store this one. */
static fpjit_value visited_value(const fpjit_graph *graph, fpjit_value value)
{
    const node *n = &graph->nodes[value];
    return n->op == OP_OUTPUT || node_class(n) == CLASS_REDUCTION ? n->operands[0] : value;
}

static cone survey_for(const fuser *pl, fpjit_value value, int pass_index)
{
    const fpjit_graph *graph = pl->passes.graph;
    cone c = {.passes = &pl->passes,
              .pass_index = pass_index,
              .longest_packed_block = pl->limit.longest_packed_block,
              .ends_chain = pl->ends_chain,
              .root = graph_peel(graph, visited_value(graph, value)).value,
              .seen = pl->seen,
              .scales = pl->scales,
              .rotations = pl->rotations};
    memset(c.seen, 0, graph->count);
    survey(&c, visited_value(graph, value), false);
    return c;
}

static extent block_of(const fuser *pl, peeled reduction)
{
    return extent_flipped(pl->passes.graph->nodes[reduction.value].target.block, reduction.flipped);
}

/* Grows the unit to hold whole blocks, unless it would then not stay in cache. */
static bool grow_unit(const fuser *pl, pass *p, extent block, bool has_keys)
{
    pass grown = *p;
    grown.unit = (extent){least_common_multiple(p->unit.rows, block.rows),
                          least_common_multiple(p->unit.columns, block.columns)};
    grown.blocks_per_element += has_keys / ((double)block.rows * (double)block.columns);
    bool fits =
        grown.unit.rows == 1 && grown.unit.columns == FPJIT_WHOLE
            ? !pl->request->has_long_rows
            : saturating_multiply(grown.unit.rows, grown.unit.columns) <= LONGEST_FUSED_BLOCK;
    if (!(fits || p->gemm) || !pl->limit.allows(pl->limit.target, pl->passes.graph, &grown))
        return false;
    *p = grown;
    return true;
}

static uint8_t seen_flipped(uint8_t seen, bool flip)
{
    if (!flip)
        return seen;
    return (uint8_t)((seen & SEEN_ELSEWHERE) | (seen & SEEN_PLAIN ? SEEN_FLIPPED : 0) |
                     (seen & SEEN_FLIPPED ? SEEN_PLAIN : 0));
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
            !grow_unit(pl, &grown, (extent){1, pl->passes.graph->nodes[r->value].target.rotation},
                       false))
            return r->value;
    }
    for (int i = 0; i < c->scale_count; i++)
        if (!grow_unit(pl, &grown,
                       block_of(pl, (peeled){c->scales[i].value, c->scales[i].flipped != flip}),
                       true))
            return c->scales[i].value;
    *p = grown;
    for (fpjit_value v = 1; v < pl->passes.graph->count; v++)
        p->seen[v] |= seen_flipped(c->seen[v], flip);
    return 0;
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
    pl->passes.storages[pl->passes.storage_count] = s;
    return pl->passes.storage_count++;
}

static void add_result(fuser *pl, int pass_index, fpjit_value value, bool flip)
{
    pass_list *whole = &pl->passes;
    pass *p = &whole->items[pass_index];
    const node *n = &whole->graph->nodes[value];
    pass_result result = {.value = value, .flipped = flip, .keys = NO_STORAGE};
    whole->pass_of[value] = pass_index;

    if (n->op == OP_OUTPUT) {
        result.value = n->operands[0];
        result.storage = whole->input_count + (int)n->number;
    } else {
        bool is_grid = node_class(n) == CLASS_REDUCTION;
        layout written = {.flipped = flip, .unpacked = is_grid};
        result.storage = add_storage(pl, (storage){value, n->type, written, false});
        whole->storage_of[value] = result.storage;
        if (is_grid && !grow_unit(pl, p, block_of(pl, (peeled){value, flip}), true)) {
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
    if (c.blamed || p->is_on_grid)
        return false;
    for (int flip = 0; flip <= 1; flip++) {
        if (shares_work(pl, p, &c, flip) && !absorb(pl, p, &c, flip)) {
            add_result(pl, pass_index, value, flip);
            return true;
        }
    }
    return false;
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
    fpjit_value visited = visited_value(graph, value);
    uint8_t **seen = &pl->seen_by_pass[whole->count];
    *seen = *seen ? memset(*seen, 0, graph->count) : ARENA_NEW(pl->memory, uint8_t, graph->count);
    pass p = {.domain = {visited, flip}, .gemm = c.gemm.value, .unit = {1, 1}, .seen = *seen};
    p.is_on_grid = node_class(&graph->nodes[value]) != CLASS_REDUCTION &&
                   node_is_grid(&graph->nodes[graph_peel(graph, visited).value]);
    fpjit_value blamed = absorb(pl, &p, &c, flip);
    if (blamed)
        return blamed;
    whole->items[whole->count++] = p;
    add_result(pl, whole->count - 1, value, flip);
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
        whole->storage_of[v] = n->op == OP_INPUT ? (int)n->number : NO_STORAGE;
        whole->pass_of[v] = -1;
        if (n->op != OP_INPUT && n->op != OP_OUTPUT)
            continue;
        storage *s =
            &whole->storages[(int)n->number + (n->op == OP_OUTPUT ? whole->input_count : 0)];
        s->value = v;
        s->type = n->type;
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
        if (!pl->must_store[v] && graph->nodes[v].op != OP_OUTPUT)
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
    enum { MOST_CHAINED_CASTS = 6, WORDS = MOST_NODES / 64 };
    const fpjit_graph *graph = pl->passes.graph;
    /* For each tensor, a bit for each cast with chosen scales that is computed on the way to it. */
    uint64_t *casts = ARENA_NEW(pl->memory, uint64_t, (size_t)WORDS * graph->count);
    for (fpjit_value v = 1; v < graph->count; v++) {
        const node *n = &graph->nodes[v];
        if (node_is_grid(n) || n->op == OP_GEMM)
            continue;
        const node *scales = &graph->nodes[graph_peel(graph, n->operands[PART_SCALES]).value];
        bool chooses = n->op == OP_CAST && node_is_grid(scales);
        uint64_t *own = casts + (size_t)WORDS * v;
        int count = chooses;
        for (int word = 0; word < WORDS; word++) {
            for (int i = 0; i < MOST_OPERANDS; i++)
                own[word] |=
                    casts[(size_t)WORDS * graph_peel(graph, n->operands[i]).value + (size_t)word];
            count += __builtin_popcountll(own[word]);
        }
        for (int i = 0; i < MOST_OPERANDS && count > MOST_CHAINED_CASTS; i++) {
            fpjit_value operand = graph_peel(graph, n->operands[i]).value;
            for (int word = 0; word < WORDS; word++) {
                uint64_t *before = &casts[(size_t)WORDS * operand + (size_t)word];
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
                .seen = ARENA_NEW(memory, uint8_t, graph->count),
                .scales = ARENA_NEW(memory, peeled, 2 * (size_t)graph->count),
                .rotations = ARENA_NEW(memory, peeled, 2 * (size_t)graph->count),
                .seen_by_pass = ARENA_NEW(memory, uint8_t *, graph->count)};

    cut_chains(&pl);
    for (fpjit_value blamed = try_fusing(&pl); blamed; blamed = try_fusing(&pl)) {
        assert(!pl.must_store[blamed]);
        pl.must_store[blamed] = true;
    }
    return pl.passes;
}
