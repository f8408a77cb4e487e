/* Elements never wait in memory between phases: each loop over them works out again the maps that
 * it needs. A grid is worked out once for each region, in the loop that is its home, and reaches
 * other loops through a buffer.
 *
 * A loop or phase over elements is appended when it is finished, so all that it asked for comes
 * before it. */
#include "codegen/cpu/nest_builder.h"

#include "base/numbers.h"

/* Longer bodies are unrolled less: they gain nothing from it, and compile slowly. */
enum { LONGEST_UNROLLED_BODY = 72 };
/* Of the reductions that share one loop, and of the neighbours that generated code adds up. */
enum { MOST_SHARING = 16, WIDEST_PAIRED = 32 };

typedef struct loop_builder loop_builder;

typedef struct nest_builder {
    const flow *flow;
    const cpu_target *target;
    arena *memory, *scratch;
    loop_nest *nest;
    loop_builder **homes; /* For each op on a grid. */
    loop_builder **later; /* The homes after the first phase, in order. */
    int later_count;
    int *waits_for;          /* For each op, the last reduction that it needs, or -1. */
    int spare[MOST_SHARING]; /* Buffers for the terms of sums, each plus 1. */
} nest_builder;

struct loop_builder {
    nest_builder *owner;
    phase *phase;
    int rank; /* Its phase's place, once that has one. The first decodes stored grids, before
                 anything is written over them. */
    vector_loop *loop;
    lane **results;      /* For each op, those that it has. */
    vector_loop **after; /* Loops that carry its results across to memory. */
    int after_count;
};

static int add_buffer(nest_builder *b, buffer made)
{
    *ARENA_APPEND(b->memory, b->nest->buffers, b->nest->buffer_count) = made;
    return b->nest->buffer_count - 1;
}

static int add_slot(nest_builder *b, vector_loop *to, slot made)
{
    *ARENA_APPEND(b->memory, to->slots, to->slot_count) = made;
    b->nest->most_slots = (int)max64(b->nest->most_slots, to->slot_count);
    return to->slot_count - 1;
}

static bool is_worth_unrolling(const lane_program *body)
{
    for (lane i = 1; i < body->count; i++)
        if (lane_type_of(body, i) == TYPE_I8)
            return true;
    return body->count <= LONGEST_UNROLLED_BODY;
}

static void add_loop(nest_builder *b, phase *to, vector_loop *made)
{
    if (made->vectors > 2 && !is_worth_unrolling(made->body))
        made->vectors = 2;
    if (made->body && lanes_need_row_ends(made->body))
        b->nest->may_join_rows = false;
    *ARENA_APPEND(b->memory, to->vector_loops, to->loop_count) = made;
}

static phase *add_phase(nest_builder *b, phase *made)
{
    return *ARENA_APPEND(b->memory, b->nest->phases, b->nest->phase_count) = made;
}

static loop_builder *loop_begin(nest_builder *b, phase *in, extent block, bool flipped)
{
    const flow_context *c = b->flow->context;
    loop_builder *s = ARENA_NEW(b->scratch, loop_builder, 1);
    *s = (loop_builder){.owner = b,
                        .phase = in,
                        .loop = ARENA_NEW(b->memory, vector_loop, 1),
                        .results = ARENA_NEW(b->scratch, lane *, (size_t)b->flow->op_count)};
    *s->loop =
        (vector_loop){.body = lanes_create(b->scratch, in->tiled ? c->traits : c->grid_traits),
                      .block = block,
                      .flipped = flipped,
                      .vectors = in->tiled ? b->target->vectors : 1,
                      .starts_anywhere = !in->tiled && block.columns != FPJIT_WHOLE &&
                                         b->target->vectors % block.columns != 0};
    return s;
}

/* A loop over every position, with a phase of its own. */
static loop_builder *elements_begin(nest_builder *b)
{
    phase *tiled = ARENA_NEW(b->memory, phase, 1);
    tiled->tiled = true;
    return loop_begin(b, tiled, one_by_one, false);
}

static void elements_end(loop_builder *s)
{
    if (s->loop->body->store_count == 0)
        return;
    add_loop(s->owner, s->phase, s->loop);
    for (int i = 0; i < s->after_count; i++)
        add_loop(s->owner, s->phase, s->after[i]);
    add_phase(s->owner, s->phase);
    s->rank = s->owner->nest->phase_count - 1;
}

/* A loop over a region's blocks, in a phase after the one of this rank. */
static loop_builder *home_after(nest_builder *b, int rank, extent block)
{
    for (int i = 0; i < b->later_count; i++)
        if (b->later[i]->rank > rank && extent_equal(b->later[i]->loop->block, block))
            return b->later[i];
    loop_builder *s = loop_begin(b, add_phase(b, ARENA_NEW(b->memory, phase, 1)), block, false);
    s->rank = b->nest->phase_count - 1;
    add_loop(b, s->phase, s->loop);
    return *ARENA_APPEND(b->scratch, b->later, b->later_count) = s;
}

/* ---- Slots ---- */

/* A buffer in the shape of the loop's own positions. */
static slot buffer_slot(const loop_builder *s, int bits)
{
    buffer made = {.block = s->loop->block,
                   .flipped = s->loop->flipped,
                   .spans_region = !s->phase->tiled,
                   .entry_bits = bits,
                   .granule = {1, (int64_t)s->loop->vectors * s->owner->target->lanes}};
    return (slot){.bits = bits, .buffer = add_buffer(s->owner, made), .plane = NO_PLANE};
}

/* Grids are small, so the runtime gathers and scatters them, in any layout and from any bit. */
static bool reaches_grid(const loop_builder *s, plane_use use)
{
    return use.plane >= PLANE_STORAGES && (!s->phase->tiled || s->owner->flow->is_on_grid);
}

static slot plane_slot(const loop_builder *s, plane_use use, access_kind access)
{
    bool is_gathered = reaches_grid(s, use) && (use.crosses_memory || use.bits > 16);
    slot made = buffer_slot(s, is_gathered ? container_bits(use.bits) : use.bits);
    made.access = access;
    made.plane = use.plane;
    made.plane_flipped = use.flipped != s->loop->flipped;
    return made;
}

static lane load_slot(loop_builder *s, slot wanted)
{
    wanted.writes = false;
    if (wanted.access == ACCESS_SUM || wanted.access == ACCESS_TABLE)
        s->owner->nest->may_join_rows = false;
    wanted.prefetch_quarters = wanted.plane != NO_PLANE && wanted.access == ACCESS_STREAM ? 4 : 0;
    int index = add_slot(s->owner, s->loop, wanted);
    return lane_leaf(s->loop->body, LANE_LOAD,
                     wanted.access == ACCESS_TABLE ? TYPE_TABLE : lane_integer_type(wanted.bits),
                     (uint64_t)index);
}

static void store_slot(loop_builder *s, slot wanted, lane value)
{
    wanted.writes = true;
    lane_store_to(s->loop->body, add_slot(s->owner, s->loop, wanted), value);
}

/* ---- Planes that lie across the lanes ---- */

static bool needs_transposing(const loop_builder *s, plane_use use)
{
    return use.crosses_memory && !reaches_grid(s, use);
}

static slot square_slot(nest_builder *b, int bits, bool flipped)
{
    extent granule = {b->target->lanes, cpu_target_step(b->target)};
    buffer tile = {.block = one_by_one, .flipped = flipped, .entry_bits = bits, .granule = granule};
    return (slot){.bits = bits, .buffer = add_buffer(b, tile), .plane = NO_PLANE};
}

static vector_loop *transposition(nest_builder *b, slot from, slot to)
{
    vector_loop *made = ARENA_NEW(b->memory, vector_loop, 1);
    *made = (vector_loop){
        .block = one_by_one, .flipped = b->nest->buffers[from.buffer].flipped, .vectors = 1};
    to.writes = true;
    add_slot(b, made, from);
    add_slot(b, made, to);
    b->nest->transposes = true;
    return made;
}

/* Whole lanes are transposed, so narrower codes pass through a loop that only packs or unpacks. */
static slot load_across(loop_builder *s, plane_use use)
{
    nest_builder *b = s->owner;
    int lane_bits = use.bits > 32 ? 64 : 32;
    slot across = square_slot(b, lane_bits, true), along = square_slot(b, lane_bits, false);
    if (use.bits == lane_bits) {
        across.plane = use.plane;
        across.plane_flipped = !use.flipped;
        across.prefetch_quarters = 4;
    } else {
        loop_builder *unpack = loop_begin(b, s->phase, one_by_one, true);
        store_slot(unpack, across, load_slot(unpack, plane_slot(unpack, use, ACCESS_STREAM)));
        add_loop(b, s->phase, unpack->loop);
    }
    add_loop(b, s->phase, transposition(b, across, along));
    return along;
}

static slot store_across(loop_builder *s, plane_use use, access_kind access)
{
    nest_builder *b = s->owner;
    int lane_bits = use.bits > 32 ? 64 : 32;
    slot across = square_slot(b, lane_bits, true), along = square_slot(b, lane_bits, false);
    if (use.bits == lane_bits) {
        across.access = access;
        across.plane = use.plane;
        across.plane_flipped = !use.flipped;
    }
    *ARENA_APPEND(b->scratch, s->after, s->after_count) = transposition(b, along, across);
    if (use.bits != lane_bits) {
        loop_builder *pack = loop_begin(b, s->phase, one_by_one, true);
        store_slot(pack, plane_slot(pack, use, access), load_slot(pack, across));
        *ARENA_APPEND(b->scratch, s->after, s->after_count) = pack->loop;
    }
    return along;
}

/* ---- An op's results, in a loop ---- */

static lane take(loop_builder *s, flow_value wanted);

static lane *results_in(loop_builder *s, int index)
{
    const lane_program *body = s->owner->flow->ops[index].body;
    if (!s->results[index])
        s->results[index] =
            ARENA_NEW(s->owner->scratch, lane, body ? (size_t)body->store_count : 1);
    return s->results[index];
}

typedef struct inlining {
    loop_builder *into;
    const flow_op *op;
} inlining;

static lane take_input(void *argument, int slot_index)
{
    const inlining *at = argument;
    return take(at->into, at->op->inputs[slot_index]);
}

static void inline_body(loop_builder *s, int index)
{
    const flow_op *op = &s->owner->flow->ops[index];
    lanes_inline(s->loop->body, op->body, take_input, &(inlining){s, op}, results_in(s, index));
}

static slot buffer_of(loop_builder *home, lane value)
{
    const lane_program *body = home->loop->body;
    for (const lane_store *at = body->stores; at && at < body->stores + body->store_count; at++)
        if (at->value == value && home->loop->slots[at->slot].plane == NO_PLANE)
            return home->loop->slots[at->slot];
    slot made = buffer_slot(home, lane_type_bits(lane_type_of(body, value)));
    store_slot(home, made, value);
    return made;
}

static lane spread(loop_builder *s, loop_builder *home, lane value)
{
    slot entries = buffer_of(home, value);
    entries.access = ACCESS_SPREAD;
    entries.block = block_ratio(home->loop->block, s->loop->block);
    return load_slot(s, entries);
}

/* One loop puts the values in a buffer, and the next works on them there. */
static lane rotate(loop_builder *s, const flow_op *op)
{
    nest_builder *b = s->owner;
    loop_builder *filling = loop_begin(b, s->phase, one_by_one, false);
    slot values = buffer_slot(filling, 32);
    store_slot(filling, values, take(filling, op->inputs[0]));
    add_loop(b, s->phase, filling->loop);

    vector_loop *mixing = ARENA_NEW(b->memory, vector_loop, 1);
    *mixing = (vector_loop){.rotation = op->rotation, .block = one_by_one, .vectors = 1};
    add_slot(b, mixing, values);
    add_loop(b, s->phase, mixing);
    b->nest->rotation = (int)max64(b->nest->rotation, op->rotation);
    return load_slot(s, values);
}

static slot table_slot(const loop_builder *s, const flow_op *op)
{
    int bits = container_bits(op->use.bits);
    buffer tables = {.block = op->block,
                     .spans_region = true,
                     .granule = one_by_one,
                     .entry_bits = bits * (int)(op->entries.rows * op->entries.columns)};
    return (slot){.access = ACCESS_TABLE,
                  .bits = bits,
                  .buffer = add_buffer(s->owner, tables),
                  .plane = op->use.plane,
                  .plane_flipped = op->use.flipped,
                  .block = block_ratio(op->block, s->loop->block),
                  .entries = op->entries};
}

/* Its terms are a plane's, unless the caller sets a buffer. */
static slot sum_slot(const loop_builder *s, const flow_op *op)
{
    slot made = buffer_slot(s, 32);
    made.access = ACCESS_SUM;
    made.summed = op->summed;
    made.plane = op->use.plane;
    made.plane_flipped = op->use.flipped;
    return made;
}

static loop_builder *home_of(nest_builder *b, int index);

static lane take(loop_builder *s, flow_value wanted)
{
    const flow_op *op = &s->owner->flow->ops[wanted.op];
    loop_builder *home = home_of(s->owner, wanted.op);
    lane *known = &results_in(s, wanted.op)[wanted.result];
    if (*known)
        return *known;
    if (home)
        *known = spread(s, home, take(home, wanted));
    else if (op->kind == FLOW_ADD_UP || op->entries.rows)
        *known = load_slot(s, op->entries.rows ? table_slot(s, op) : sum_slot(s, op));
    else if (op->kind == FLOW_LOAD)
        *known =
            load_slot(s, needs_transposing(s, op->use) ? load_across(s, op->use)
                                                       : plane_slot(s, op->use, ACCESS_STREAM));
    else if (op->kind == FLOW_ROTATE)
        *known = rotate(s, op);
    else
        inline_body(s, wanted.op);
    return *known;
}

/* ---- Grids ---- */

/* The first phase has one loop for each size of block. Larger blocks feed smaller ones. */
static loop_builder *first_home(nest_builder *b, extent block)
{
    for (int i = 0; i < b->flow->op_count; i++)
        if (b->homes[i] && !b->homes[i]->rank && extent_equal(b->homes[i]->loop->block, block))
            return b->homes[i];
    phase *first = b->nest->phases[0];
    loop_builder *s = loop_begin(b, first, block, false);
    add_loop(b, first, s->loop);
    vector_loop **at = first->vector_loops + first->loop_count - 1;
    for (; at > first->vector_loops && block_is_larger(block, at[-1]->block); at--)
        *at = at[-1];
    *at = s->loop;
    return s;
}

/* The earliest that has all its inputs. */
static loop_builder *find_home(nest_builder *b, const flow_op *op)
{
    loop_builder *latest = NULL;
    for (const flow_value *v = op->inputs; v && v < op->inputs + op->input_count; v++) {
        loop_builder *own = home_of(b, v->op);
        if (own && own->rank > (latest ? latest->rank : 0))
            latest = own;
    }
    if (!latest)
        return first_home(b, op->block);
    return extent_equal(latest->loop->block, op->block) ? latest
                                                        : home_after(b, latest->rank, op->block);
}

/* NULL for an op on elements. A reduction must have its home already. */
static loop_builder *home_of(nest_builder *b, int index)
{
    const flow_op *op = &b->flow->ops[index];
    if (op->is_on_grid && !b->homes[index]) {
        b->homes[index] = find_home(b, op);
        inline_body(b->homes[index], index);
    }
    return b->homes[index];
}

/* ---- Reductions ---- */

/* A sum in pairs keeps all its terms. Those of elements are used up in the next phase, so later
 * loops take the same buffers. */
static slot keep_keys(loop_builder *taking, const flow_op *op, int *spare)
{
    nest_builder *b = taking->owner;
    extent block = op->combines == BY_PAIRS ? one_by_one : op->summed.block;
    int width = b->target->lanes, bits = op->use.bits;
    bool narrow = block.columns < width;
    lane keys = take(taking, op->inputs[0]);
    buffer partial = {.block = extent_product(taking->loop->block,
                                              (extent){block.rows, narrow ? 1 : block.columns}),
                      .spans_region = true,
                      .entry_bits = narrow ? bits : bits * width,
                      .granule = {1, op->combines == BY_PAIRS ? (int64_t)WIDEST_PAIRED * width
                                     : narrow                 ? block.columns * width
                                                              : 1}};
    bool shares = spare && op->combines == BY_PAIRS;
    if (shares && !*spare)
        *spare = add_buffer(b, partial) + 1;
    slot kept = {.access = ACCESS_REDUCE,
                 .bits = bits,
                 .combines = op->combines,
                 .buffer = shares ? *spare - 1 : add_buffer(b, partial),
                 .plane = NO_PLANE,
                 .block = block};
    store_slot(taking, kept, keys);
    return kept;
}

/* After the loop that took an op's keys, starts one whose keys are whole blocks'. */
static loop_builder *combine_keys(const loop_builder *taking, const flow_op *op, slot kept)
{
    nest_builder *b = taking->owner;
    extent block = op->summed.block;
    loop_builder *s = home_after(b, taking->rank, op->block);
    if (op->combines == BY_PAIRS && (block.rows > 1 || WIDEST_PAIRED % block.columns != 0)) {
        int terms = kept.buffer;
        kept = sum_slot(s, op);
        kept.terms = terms;
    } else {
        /* Blocks that each lie within one step of the loop are written whole, and need no clearing.
         */
        int64_t step = (int64_t)taking->loop->vectors * b->target->lanes;
        b->nest->buffers[kept.buffer].needs_clearing |=
            block.rows > 1 || step % block.columns != 0 || taking->loop->starts_anywhere;
        if (block.columns < b->target->lanes)
            b->nest->unit.columns = least_common_multiple(b->nest->unit.columns, op->block.columns);
        kept.access = ACCESS_COMBINE;
        kept.block = block;
    }
    results_in(s, op->inputs[0].op)[op->inputs[0].result] = load_slot(s, kept);
    return s;
}

static bool reduces_elements(const flow *f, int index)
{
    return f->ops[index].kind == FLOW_REDUCE && !f->ops[f->ops[index].inputs[0].op].is_on_grid;
}

/* The next reductions of elements join this one's loop, up to the first that needs one of them. So
 * the trials of a search get loops that are alike, and share their code. */
static void reduce(nest_builder *b, int first)
{
    const flow_op *ops = b->flow->ops;
    bool has_elements = reduces_elements(b->flow, first);
    int sharing[MOST_SHARING] = {first}, count = 1;
    for (int i = first + 1; has_elements && i < b->flow->op_count && count < MOST_SHARING; i++) {
        if (reduces_elements(b->flow, i) && b->waits_for[i] >= first)
            break;
        if (reduces_elements(b->flow, i))
            sharing[count++] = i;
    }
    slot kept[MOST_SHARING];
    loop_builder *taking = has_elements ? elements_begin(b) : home_of(b, ops[first].inputs[0].op);
    for (int i = 0; i < count; i++)
        kept[i] = keep_keys(taking, &ops[sharing[i]], has_elements ? &b->spare[i] : NULL);
    if (has_elements)
        elements_end(taking);
    for (int i = 0; i < count; i++) {
        b->homes[sharing[i]] = combine_keys(taking, &ops[sharing[i]], kept[i]);
        inline_body(b->homes[sharing[i]], sharing[i]);
    }
}

static void find_waits(nest_builder *b)
{
    b->waits_for = ARENA_NEW(b->scratch, int, (size_t)b->flow->op_count);
    for (int i = 0; i < b->flow->op_count; i++) {
        const flow_op *op = &b->flow->ops[i];
        b->waits_for[i] = -1;
        for (const flow_value *v = op->inputs; v && v < op->inputs + op->input_count; v++)
            b->waits_for[i] =
                (int)max64(b->waits_for[i],
                           b->flow->ops[v->op].kind == FLOW_REDUCE ? v->op : b->waits_for[v->op]);
    }
}

/* No op waits for a merge, so one loop takes the keys of all. */
static void merge_all(nest_builder *b)
{
    const flow_op *ops = b->flow->ops;
    slot *kept = ARENA_NEW(b->scratch, slot, (size_t)b->flow->op_count);
    loop_builder *taking = elements_begin(b);
    for (int i = 0; i < b->flow->op_count; i++)
        if (ops[i].kind == FLOW_MERGE)
            kept[i] = keep_keys(taking, &ops[i], NULL);
    elements_end(taking);

    for (int i = 0; i < b->flow->op_count; i++) {
        if (ops[i].kind != FLOW_MERGE)
            continue;
        loop_builder *s = combine_keys(taking, &ops[i], kept[i]);
        slot merged = plane_slot(s, ops[i].use, ACCESS_MERGE);
        merged.combines = ops[i].combines;
        store_slot(s, merged, take(s, ops[i].inputs[0]));
        b->nest->merges = true;
    }
}

/* ---- The loop nest ---- */

static void store(loop_builder *s, const flow_op *op, access_kind access)
{
    lane codes = take(s, op->inputs[0]);
    store_slot(s,
               needs_transposing(s, op->use) ? store_across(s, op->use, access)
                                             : plane_slot(s, op->use, access),
               codes);
}

/* Memory must stay busy through all phases that read a plane. So each prefetches a part of the
 * next region: the first, a short reduction, one quarter, and the last the rest. */
static void share_prefetching(const nest_builder *b)
{
    size_t planes = (size_t)plane_of_codes(b->flow->context->passes->storage_count);
    slot **firsts = ARENA_NEW(b->scratch, slot *, 2 * planes), **lasts = firsts + planes;
    for (int p = 0; p < b->nest->phase_count; p++) {
        for (int k = 0; k < b->nest->phases[p]->loop_count; k++) {
            const vector_loop *at = b->nest->phases[p]->vector_loops[k];
            for (slot *s = at->slots; s < at->slots + at->slot_count; s++) {
                if (!s->prefetch_quarters)
                    continue;
                if (lasts[s->plane]) {
                    lasts[s->plane]->prefetch_quarters = 0;
                    firsts[s->plane]->prefetch_quarters = 1;
                    s->prefetch_start = 1;
                    s->prefetch_quarters = 3;
                } else {
                    firsts[s->plane] = s;
                }
                lasts[s->plane] = s;
            }
        }
    }
}

loop_nest *nest_build(const pass_builder *pass_b, const flow *f, access_kind panel_access)
{
    loop_nest *nest = ARENA_NEW(pass_b->memory, loop_nest, 1);
    *nest = (loop_nest){
        f, f->domain, f->frame, f->unit, cpu_target_step(pass_b->target), .may_join_rows = true};
    nest_builder b = {f, pass_b->target, pass_b->memory, f->context->memory, nest};
    b.homes = ARENA_NEW(b.scratch, loop_builder *, (size_t)f->op_count);
    add_phase(&b, ARENA_NEW(b.memory, phase, 1));

    find_waits(&b);
    loop_builder *last = elements_begin(&b);
    for (int i = 0; i < f->op_count; i++) {
        const flow_op *op = &f->ops[i];
        if (op->kind == FLOW_REDUCE && !b.homes[i]) {
            reduce(&b, i);
        } else if (op->is_on_grid) {
            home_of(&b, i);
        } else if (op->kind == FLOW_STORE) {
            loop_builder *home = b.homes[op->inputs[0].op];
            store(home ? home : last, op,
                  op->use.plane == PLANE_GEMM ? panel_access : ACCESS_STREAM);
        }
    }
    merge_all(&b);
    elements_end(last);

    share_prefetching(&b);
    nest->unit.columns = least_common_multiple(nest->unit.columns, nest->step);
    if (nest->transposes) {
        nest->unit.rows = least_common_multiple(nest->unit.rows, nest->step);
        nest->may_join_rows = false;
    }
    return nest;
}
