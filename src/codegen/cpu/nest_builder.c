/* A loop or phase is appended when it is finished, so all that it asked for comes before it. */
#include "codegen/cpu/nest_builder.h"

#include "base/numbers.h"
#include "ir/arithmetic.h"

/* Longer bodies are unrolled less: they gain nothing from it, and compile slowly. */
enum { LONGEST_UNROLLED_BODY = 72 };

static const lower_hooks cpu_hooks;

static int add_buffer(nest_builder *b, buffer made)
{
    *ARENA_APPEND(b->memory, b->loop_nest->buffers, b->loop_nest->buffer_count) = made;
    return b->loop_nest->buffer_count - 1;
}

static int add_slot(nest_builder *b, vector_loop *to, slot made)
{
    *ARENA_APPEND(b->memory, to->slots, to->slot_count) = made;
    if (to->slot_count > b->loop_nest->most_slots)
        b->loop_nest->most_slots = to->slot_count;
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
    *ARENA_APPEND(b->memory, to->vector_loops, to->loop_count) = made;
}

static void add_phase(nest_builder *b, phase *made)
{
    *ARENA_APPEND(b->memory, b->loop_nest->phases, b->loop_nest->phase_count) = made;
}

static loop_builder *loop_begin(nest_builder *b, phase *in, extent block, bool flipped)
{
    loop_builder *s = ARENA_NEW(b->scratch, loop_builder, 1);
    /* Narrow lanes need a step of several vectors to fill a register. */
    lane_traits traits = in->tiled ? b->target->traits : (lane_traits){0};
    *s = (loop_builder){
        .low = lowering_start(b->passes, b->pass_index, &cpu_hooks, traits, b->scratch),
        .owner = b,
        .phase = in,
        .vector_loop = ARENA_NEW(b->memory, vector_loop, 1)};
    *s->vector_loop = (vector_loop){.body = s->low.l,
                                    .block = block,
                                    .flipped = flipped,
                                    .vectors = in->tiled ? b->target->vectors : 1};
    return s;
}

/* A buffer in the shape of the vector loop's own positions. */
static int loop_buffer(const loop_builder *s, int bits)
{
    extent granule = {1, (int64_t)s->vector_loop->vectors * s->owner->target->lanes};
    return add_buffer(s->owner, (buffer){.block = s->vector_loop->block,
                                         .flipped = s->vector_loop->flipped,
                                         .spans_region = !s->phase->tiled,
                                         .entry_bits = bits,
                                         .granule = granule});
}

static lane load_slot(loop_builder *s, slot wanted)
{
    int index = add_slot(s->owner, s->vector_loop, wanted);
    return lane_leaf(s->low.l, LANE_LOAD, lane_integer_type(wanted.bits), (uint64_t)index);
}

static void store_slot(loop_builder *s, slot wanted, lane value)
{
    wanted.writes = true;
    lane_store_to(s->low.l, add_slot(s->owner, s->vector_loop, wanted), value);
}

static slot scratch_slot(int buffer_index, int bits)
{
    return (slot){.bits = bits, .buffer = buffer_index, .plane = NO_PLANE};
}

static slot plane_slot(const loop_builder *s, plane_use use, access_kind access)
{
    return (slot){.access = access,
                  .bits = use.bits,
                  .buffer = loop_buffer(s, use.bits),
                  .plane = use.plane,
                  .plane_flipped = use.flipped != s->vector_loop->flipped};
}

/* ---- Planes that lie across the lanes ---- */

static slot square_slot(nest_builder *b, int bits, bool flipped)
{
    extent granule = {b->target->lanes, cpu_target_step(b->target)};
    buffer tile = {.block = one_by_one, .flipped = flipped, .entry_bits = bits, .granule = granule};
    return scratch_slot(add_buffer(b, tile), bits);
}

static vector_loop *transposition(nest_builder *b, slot from, slot to)
{
    vector_loop *made = ARENA_NEW(b->memory, vector_loop, 1);
    *made = (vector_loop){
        .block = one_by_one, .flipped = b->loop_nest->buffers[from.buffer].flipped, .vectors = 1};
    to.writes = true;
    add_slot(b, made, from);
    add_slot(b, made, to);
    b->loop_nest->transposes = true;
    return made;
}

/* Whole lanes are transposed, so narrower codes pass through a vector loop that only packs or
 * unpacks. */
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
        slot packed = plane_slot(unpack, use, ACCESS_STREAM);
        packed.prefetch_quarters = 4;
        store_slot(unpack, across, load_slot(unpack, packed));
        add_loop(b, s->phase, unpack->vector_loop);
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
        *ARENA_APPEND(b->scratch, s->after, s->after_count) = pack->vector_loop;
    }
    return along;
}

static lane load_plane(lowering *low, plane_use use)
{
    loop_builder *s = (loop_builder *)low;
    /* Grids are small, so the runtime gathers them from any layout. */
    if (!s->phase->tiled)
        use.bits = container_bits(use.bits);
    else if (use.crosses_memory)
        return load_slot(s, load_across(s, use));
    slot along = plane_slot(s, use, ACCESS_STREAM);
    along.prefetch_quarters = 4;
    return load_slot(s, along);
}

/* ---- Grids ---- */

static loop_builder *find_grid(const nest_builder *b, const grid *source)
{
    for (int i = 0; i < b->grid_count; i++)
        if (grid_equal(&b->grids[i]->source, source))
            return b->grids[i];
    return NULL;
}

static void remember_grid(loop_builder *s, const grid *source)
{
    s->source = *source;
    *ARENA_APPEND(s->owner->scratch, s->owner->grids, s->owner->grid_count) = s;
}

/* A formula may need the results of earlier phases, so it has a phase of its own. */
loop_builder *nest_grid(nest_builder *b, const grid *source)
{
    if (source->kind == GRID_CHOSEN)
        return nest_reduce(b, source->value, source->flipped);
    loop_builder *s = find_grid(b, source);
    if (s)
        return s;
    phase *in = source->kind == GRID_FORMULA ? ARENA_NEW(b->memory, phase, 1) : b->prologue;
    s = loop_begin(b, in, source->block, false);
    s->code = lower_grid_code(&s->low, source);
    /* Whatever grids any form of it needs must come before it. */
    lower_grid_form(&s->low, source, s->code, SCALE_ITSELF);
    add_loop(b, in, s->vector_loop);
    if (in != b->prologue)
        add_phase(b, in);
    remember_grid(s, source);
    return s;
}

static slot take_keys(loop_builder *taking, fpjit_value reduction, bool flipped)
{
    nest_builder *b = taking->owner;
    const node *n = &b->passes->graph->nodes[reduction];
    extent block = extent_flipped(n->target.block, flipped);
    int width = b->target->lanes;
    lane each =
        lane_reduction_key(taking->low.l, n, lower_value(&taking->low, n->operands[0], flipped));
    int bits = lane_type_bits(lane_type_of(taking->low.l, each));
    bool narrow = block.columns < width;
    buffer keys = {.block = {block.rows, narrow ? 1 : block.columns},
                   .spans_region = true,
                   .entry_bits = narrow ? bits : bits * width,
                   .granule = {1, narrow ? block.columns : 1}};
    slot kept = {.access = ACCESS_REDUCE,
                 .bits = bits,
                 .sums = reduction_sums(n),
                 .plane = NO_PLANE,
                 .block = block};
    kept.buffer = add_buffer(b, keys);
    store_slot(taking, kept, each);
    return kept;
}

/* After the vector loop that took the keys has ended, starts the one that has the key of each
 * block. */
static loop_builder *combine_keys(const loop_builder *taking, slot kept, lane *key)
{
    nest_builder *b = taking->owner;
    extent block = kept.block;
    /* Blocks that each lie within one step of the loop are written whole, and need no clearing. */
    int64_t step = (int64_t)taking->vector_loop->vectors * b->target->lanes;
    b->loop_nest->buffers[kept.buffer].needs_clearing = block.rows > 1 || step % block.columns != 0;
    if (block.columns < b->target->lanes)
        b->loop_nest->unit.columns =
            least_common_multiple(b->loop_nest->unit.columns, block.columns);

    phase *once = ARENA_NEW(b->memory, phase, 1);
    loop_builder *combining = loop_begin(b, once, block, false);
    kept.access = ACCESS_COMBINE;
    *key = load_slot(combining, kept);
    add_loop(b, once, combining->vector_loop);
    add_phase(b, once);
    return combining;
}

loop_builder *nest_reduce(nest_builder *b, fpjit_value reduction, bool flipped)
{
    const node *n = &b->passes->graph->nodes[reduction];
    grid source = {.kind = GRID_CHOSEN, .value = reduction, .flipped = flipped};
    source.block = extent_flipped(n->target.block, flipped);
    loop_builder *s = find_grid(b, &source);
    if (s)
        return s;
    loop_builder *taking = elements_begin(b);
    slot kept = take_keys(taking, reduction, flipped);
    elements_end(taking);
    lane key = 0;
    s = combine_keys(taking, kept, &key);
    s->code = lane_reduction_result(s->low.l, n, key);
    remember_grid(s, &source);
    return s;
}

void grid_store_value(loop_builder *s, plane_use use, lane value)
{
    store_slot(s, plane_slot(s, use, ACCESS_STREAM), value);
}

void grid_store(loop_builder *s, int plane, bool flipped, int bits)
{
    grid_store_value(
        s, (plane_use){.plane = plane, .flipped = flipped, .bits = container_bits(bits)}, s->code);
}

void nest_reduce_partly(nest_builder *b, const pass_result *results, int count)
{
    slot *kept = ARENA_NEW(b->scratch, slot, (size_t)count);
    loop_builder *taking = elements_begin(b);
    for (int i = 0; i < count; i++)
        if (results[i].keys != NO_STORAGE)
            kept[i] = take_keys(taking, results[i].value, results[i].flipped);
    elements_end(taking);

    for (int i = 0; i < count; i++) {
        if (results[i].keys == NO_STORAGE)
            continue;
        lane key = 0;
        loop_builder *s = combine_keys(taking, kept[i], &key);
        plane_use use = {.plane = plane_of_codes(results[i].keys),
                         .flipped = results[i].flipped,
                         .bits = kept[i].bits};
        slot merged = plane_slot(s, use, ACCESS_MERGE);
        merged.sums = kept[i].sums;
        store_slot(s, merged, key);
        b->loop_nest->merges = true;
    }
}

static lane spread_grid(lowering *low, const grid *source, scale_form form)
{
    loop_builder *s = (loop_builder *)low;
    /* A loop nest over a grid itself can read it as any other would read codes. */
    if (source->kind == GRID_STORED && extent_equal(source->block, one_by_one) && s->phase->tiled &&
        source->entry.bits == container_bits(source->entry.bits) &&
        !extent_equal(s->owner->loop_nest->domain_block, one_by_one))
        return lane_from_bits(
            low->l,
            lane_bits(low->l, lower_grid_form(low, source, lower_grid_code(low, source), form)));
    grid in_nest = *source;
    in_nest.block =
        (extent){saturating_multiply(s->vector_loop->block.rows, source->block.rows),
                 saturating_multiply(s->vector_loop->block.columns, source->block.columns)};
    loop_builder *maker = nest_grid(s->owner, &in_nest);
    if (!maker->buffers[form]) {
        lane entry = lower_grid_form(&maker->low, source, maker->code, form);
        int entry_bits = lane_type_bits(lane_type_of(maker->low.l, entry));
        maker->buffers[form] = 1 + loop_buffer(maker, entry_bits);
        store_slot(maker, scratch_slot(maker->buffers[form] - 1, entry_bits), entry);
    }
    int bits = s->owner->loop_nest->buffers[maker->buffers[form] - 1].entry_bits;
    slot spread = scratch_slot(maker->buffers[form] - 1, bits);
    spread.access = ACCESS_SPREAD;
    spread.block = source->block;
    return lane_from_bits(low->l, load_slot(s, spread));
}

/* ---- Rotations ---- */

static void add_element_loop(loop_builder *s)
{
    const lane_program *body = s->low.l;
    for (lane i = 1; i < body->count; i++)
        if (body->code[i].op == LANE_INDEX_LOW && body->code[i].immediate)
            s->owner->loop_nest->may_join_rows = false;
    add_loop(s->owner, s->phase, s->vector_loop);
}

/* One vector loop puts the values in a buffer, and the next works on them there. */
static lane run_butterflies(lowering *low, fpjit_value tensor, bool flipped, int length)
{
    loop_builder *s = (loop_builder *)low;
    nest_builder *b = s->owner;
    loop_builder *filling = loop_begin(b, s->phase, one_by_one, false);
    slot values = scratch_slot(loop_buffer(filling, 32), 32);
    store_slot(filling, values,
               lane_convert(filling->low.l, lower_value(&filling->low, tensor, flipped), TYPE_F32));
    add_element_loop(filling);

    vector_loop *mixing = ARENA_NEW(b->memory, vector_loop, 1);
    *mixing = (vector_loop){.rotation = length, .block = one_by_one, .vectors = 1};
    add_slot(b, mixing, values);
    add_loop(b, s->phase, mixing);
    b->loop_nest->rotation = (int)max64(b->loop_nest->rotation, length);
    return lane_from_bits(low->l, load_slot(s, values));
}

static const lower_hooks cpu_hooks = {load_plane, spread_grid, run_butterflies};

/* ---- Elements ---- */

loop_builder *elements_begin(nest_builder *b)
{
    phase *tiled = ARENA_NEW(b->memory, phase, 1);
    tiled->tiled = true;
    return loop_begin(b, tiled, one_by_one, false);
}

void elements_store(loop_builder *s, plane_use use, access_kind access, lane value)
{
    store_slot(s, use.crosses_memory ? store_across(s, use, access) : plane_slot(s, use, access),
               value);
}

void elements_end(loop_builder *s)
{
    nest_builder *b = s->owner;
    if (s->low.l->store_count == 0)
        return;
    add_element_loop(s);
    for (int i = 0; i < s->after_count; i++)
        add_loop(b, s->phase, s->after[i]);
    add_phase(b, s->phase);
}

void nest_begin(nest_builder *b, peeled domain, extent domain_block, extent unit)
{
    b->loop_nest = ARENA_NEW(b->memory, loop_nest, 1);
    *b->loop_nest = (loop_nest){
        .domain = domain, .domain_block = domain_block, .unit = unit, .may_join_rows = true};
    b->grid_count = 0;
    b->prologue = ARENA_NEW(b->memory, phase, 1);
    add_phase(b, b->prologue);
}

/* Memory must stay busy through all phases that read a plane. So each prefetches a part of the
 * next region: the first, a short reduction, one quarter, and the last the rest. */
static void share_prefetching(const nest_builder *b)
{
    slot **firsts =
        ARENA_NEW(b->scratch, slot *, 2 * (size_t)plane_of_codes(b->passes->storage_count));
    slot **lasts = firsts + plane_of_codes(b->passes->storage_count);
    for (int p = 0; p < b->loop_nest->phase_count; p++) {
        for (int k = 0; k < b->loop_nest->phases[p]->loop_count; k++) {
            const vector_loop *at = b->loop_nest->phases[p]->vector_loops[k];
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

loop_nest *nest_end(nest_builder *b)
{
    loop_nest *done = b->loop_nest;
    share_prefetching(b);
    int step = cpu_target_step(b->target);
    done->step = step;
    done->unit.columns = least_common_multiple(done->unit.columns, step);
    if (done->transposes) {
        done->unit.rows = least_common_multiple(done->unit.rows, step);
        done->may_join_rows = false;
    }
    return done;
}
