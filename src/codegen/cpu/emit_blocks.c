/* Between elements and blocks: spreading a block's entry, and reducing to it.
 *
 * A step mostly starts at a multiple of its own width. How blocks and vectors overlap is then known
 * at compile time whenever one's width divides the other's. */
#include "codegen/cpu/emit.h"

#include "base/numbers.h"

#include <assert.h>

operand block_index(writer *w, operand position, int64_t block_extent)
{
    if (block_extent == FPJIT_WHOLE)
        return constant(w, LLVM_I64, 0);
    return binary_with(w, "udiv", position, block_extent);
}

/* How many vectors in a row always lie in one block. */
static int vectors_per_block(const step_emitter *e, int64_t width)
{
    int vectors = e->starts_anywhere && width != FPJIT_WHOLE ? 0 : e->vectors;
    while (vectors > 0 && width != FPJIT_WHOLE && width % ((int64_t)vectors * e->lanes) != 0)
        vectors /= 2;
    return vectors;
}

static operand vector_column(const step_emitter *e, int vector)
{
    return binary_with(e->w, "add", e->column, (int64_t)vector * e->lanes);
}

/* The entry of the block in which a vector starts. */
static operand entry_address(const step_emitter *e, const slot_cursor *at, int64_t width,
                             int entry_bytes, int vector)
{
    writer *w = e->w;
    int64_t step_width = (int64_t)e->lanes * e->vectors;
    if (step_width % width != 0) {
        operand index = block_index(w, vector_column(e, vector), width);
        return advance(w, at->row, binary_with(w, "mul", index, entry_bytes));
    }
    /* In this form the address is a plain induction variable. */
    operand first = binary_with(w, "mul", block_index(w, e->first_column, width), entry_bytes);
    operand start = binary_with(w, "mul", e->step, step_width / width * entry_bytes);
    return advance_by(w, advance(w, advance(w, at->row, first), start),
                      (int64_t)vector * e->lanes / width * entry_bytes);
}

/* Each lane's distance from the start of the block in which the vector starts. */
static operand lane_places(const step_emitter *e, int64_t width, int vector)
{
    writer *w = e->w;
    operand start = resize(w, binary_with(w, "urem", vector_column(e, vector), width), 32);
    return binary(w, "add", broadcast(w, start, e->lanes), lane_numbers(w, integers(e->lanes, 32)));
}

/* Whether the blocks of a vector's lanes are known at compile time. */
static bool has_fixed_blocks(const step_emitter *e, int64_t width)
{
    return width == 1 || vectors_per_block(e, width) ||
           (e->lanes % width == 0 && !e->starts_anywhere);
}

operand column_places(const step_emitter *e, int64_t width, int vector)
{
    if (width && (int64_t)e->lanes * e->vectors % width == 0 && !e->starts_anywhere)
        return binary_with(e->w, "urem",
                           binary_with(e->w, "add", lane_numbers(e->w, integers(e->lanes, 32)),
                                       (int64_t)vector * e->lanes),
                           width);
    operand places = lane_places(e, width ? width : FPJIT_WHOLE, vector);
    return width ? binary_with(e->w, "urem", places, width) : places;
}

operand table_load(const step_emitter *e, const slot_cursor *at, int vector, operand indexes)
{
    const slot *s = at->slot;
    int count = (int)(s->entries.rows * s->entries.columns), bytes = count * s->bits / 8;
    int64_t width = s->block.columns;
    int together = vectors_per_block(e, width);
    table_row tables = {
        entry_address(e, at, width, bytes, together ? vector - vector % together : vector), count,
        s->bits, bytes, width};
    if (!has_fixed_blocks(e, width))
        tables.places = lane_places(e, width, vector);
    return look_up_in(e->w, e->target, tables, indexes);
}

static operand lanes_in_first_block(const step_emitter *e, int64_t width, int vector)
{
    operand places = lane_places(e, width, vector);
    return compare(e->w, "ult", places, constant(e->w, places.type, width));
}

/* LLVM turns this chain into one variable permutation where the target has it. */
static operand permute(writer *w, operand entries, operand indexes)
{
    operand result = named(w, entries.type, "poison");
    for (int i = 0; i < entries.type.lanes; i++) {
        operand index =
            write_value(w, integers(0, 32), "extractelement %s, i32 %d", indexes.typed, i);
        operand entry = write_value(w, integers(0, entries.type.bits), "extractelement %s, %s",
                                    entries.typed, index.typed);
        result = write_value(w, entries.type, "insertelement %s, %s, i32 %d", result.typed,
                             entry.typed, i);
    }
    return result;
}

operand spread_load(const step_emitter *e, const slot_cursor *at, int vector)
{
    writer *w = e->w;
    int64_t width = at->slot->block.columns;
    int bits = at->slot->bits, together = vectors_per_block(e, width);
    operand address =
        entry_address(e, at, width, bits / 8, together ? vector - vector % together : vector);

    if (width >= e->lanes) {
        operand first = broadcast(w, load(w, integers(0, bits), address), e->lanes);
        if (together)
            return first;
        operand next = load(w, integers(0, bits), advance_by(w, address, bits / 8));
        operand second = broadcast(w, next, e->lanes);
        return choose(w, lanes_in_first_block(e, width, vector), first, second);
    }
    operand entries = load(w, integers(e->lanes, bits), address);
    if (!has_fixed_blocks(e, width))
        return permute(w, entries, binary_with(w, "udiv", lane_places(e, width, vector), width));
    int picks[MOST_LANES] = {0};
    for (int i = 0; i < e->lanes; i++)
        picks[i] = i / (int)width;
    return shuffle(w, entries, entries, picks, e->lanes);
}

static operand combined(writer *w, const slot *s, operand a, operand b)
{
    if (s->combines == BY_MAXIMUM)
        return intrinsic(w, "umax", (operand[]){a, b}, 2);
    llvm_type reals = floats(a.type.lanes, 64);
    return regroup(
        w, binary(w, "fadd", convert(w, "bitcast", a, reals), convert(w, "bitcast", b, reals)), 64);
}

static void combine_into(writer *w, const slot *s, operand keys, operand address)
{
    store(w, combined(w, s, keys, load(w, keys.type, address)), address);
}

/* Lanes past the last column hold no element, so their keys become 0. */
static void clear_overhang(const step_emitter *e, const slot_cursor *at, const operand *vectors,
                           operand *keys)
{
    writer *w = e->w;
    int64_t step_width = (int64_t)e->lanes * e->vectors;
    operand left = binary(w, "sub", e->columns, binary_with(w, "mul", e->step, step_width));
    int is_whole = branch_begin(w, compare(w, "sge", left, constant(w, LLVM_I64, step_width)));
    for (int v = 0; v < e->vectors; v++)
        store(w, vectors[v], at->keys[v]);
    branch_else(w, is_whole);
    operand limit = broadcast(w, resize(w, left, 32), e->lanes);
    for (int v = 0; v < e->vectors; v++) {
        operand places = binary_with(w, "add", lane_numbers(w, limit.type), (int64_t)v * e->lanes);
        operand inside = compare(w, "slt", places, limit);
        store(w, choose(w, inside, vectors[v], constant(w, vectors[v].type, 0)), at->keys[v]);
    }
    branch_end(w, is_whole);
    for (int v = 0; v < e->vectors; v++)
        keys[v] = load(w, vectors[v].type, at->keys[v]);
}

void reduce_store(const step_emitter *e, const slot_cursor *at, const operand *vectors)
{
    writer *w = e->w;
    extent block = at->slot->block;
    operand keys[MOST_VECTORS] = {0};
    clear_overhang(e, at, vectors, keys);

    bool narrow = block.columns < e->lanes;
    int key_bytes = at->slot->bits / 8, vector_bytes = e->lanes * key_bytes;
    int together = narrow ? 1 : vectors_per_block(e, block.columns);
    for (int v = 0; v < e->vectors; v += together ? together : 1) {
        operand address = narrow ? entry_address(e, at, 1, key_bytes, v)
                                 : entry_address(e, at, block.columns, vector_bytes, v);
        if (!together) {
            operand in_first = lanes_in_first_block(e, block.columns, v);
            operand zero = constant(w, keys[v].type, 0);
            combine_into(w, at->slot, choose(w, in_first, keys[v], zero), address);
            combine_into(w, at->slot, choose(w, in_first, zero, keys[v]),
                         advance_by(w, address, vector_bytes));
            continue;
        }
        for (int span = 1; span < together; span *= 2)
            for (int i = v; i < v + together; i += 2 * span)
                keys[i] = combined(w, at->slot, keys[i], keys[i + span]);
        if (block.rows == 1 && (narrow || block.columns == (int64_t)together * e->lanes))
            store(w, keys[v], address);
        else
            combine_into(w, at->slot, keys[v], address);
    }
}

static operand combine_columns(const step_emitter *e, const slot_cursor *at, int width)
{
    writer *w = e->w;
    llvm_type all = integers(e->lanes * width, at->slot->bits);
    operand start = binary_with(w, "mul", e->step, all.lanes * all.bits / 8);
    operand keys = load(w, all, advance(w, at->row, start));
    operand result = keys;
    for (int k = 0; k < width; k++) {
        int picks[MOST_LANES] = {0};
        for (int i = 0; i < e->lanes; i++)
            picks[i] = i * width + k;
        operand column = shuffle(w, keys, keys, picks, e->lanes);
        result = k ? combined(w, at->slot, result, column) : column;
    }
    return result;
}

/* One level of a sum in pairs, from two vectors to one. `places` says which term each lane has, and
 * is the same for all vectors. x86 shuffles fastest within groups of four lanes, so pairs stay in
 * their group while they can. */
static void pair_up(int lanes, int *places, int *evens, int *odds)
{
    int lane_of[MOST_LANES] = {0}, next[MOST_LANES] = {0}, count = 0;
    for (int i = 0; i < lanes; i++)
        lane_of[places[i]] = i;
    int group = lane_of[0] / 4 == lane_of[1] / 4 ? 4 : lanes;
    for (int start = 0; start < lanes; start += group) {
        for (int from = 0; from < 2 * lanes; from += lanes) {
            for (int i = start; i < start + group; i++) {
                if (places[i] % 2)
                    continue;
                evens[count] = from + i;
                odds[count] = from + lane_of[places[i] + 1];
                next[count++] = (from + places[i]) / 2;
            }
        }
    }
    memcpy(places, next, sizeof next);
}

static operand add_in_pairs(const step_emitter *e, const slot_cursor *at, int width)
{
    writer *w = e->w;
    int64_t vector_bytes = 4 * (int64_t)e->lanes;
    operand start = advance(w, at->row, binary_with(w, "mul", e->step, width * vector_bytes));
    operand *terms = ARENA_NEW(w->out->memory, operand, (size_t)width);
    int places[MOST_LANES] = {0}, evens[MOST_LANES] = {0}, odds[MOST_LANES] = {0};
    for (int i = 0; i < width; i++)
        terms[i] = load(w, floats(e->lanes, 32), advance_by(w, start, i * vector_bytes));
    for (int i = 0; i < e->lanes; i++)
        places[i] = i;
    for (; width > 1; width /= 2) {
        pair_up(e->lanes, places, evens, odds);
        for (int i = 0; i < width; i += 2)
            terms[i / 2] = binary(w, "fadd", shuffle(w, terms[i], terms[i + 1], evens, e->lanes),
                                  shuffle(w, terms[i], terms[i + 1], odds, e->lanes));
    }
    for (int i = 0; i < e->lanes; i++)
        evens[places[i]] = i;
    return regroup(w, shuffle(w, terms[0], terms[0], evens, e->lanes), 32);
}

/* A row has only one such block, so only the first lane counts. */
static operand combine_whole_row(const step_emitter *e, const slot_cursor *at)
{
    operand keys = load(e->w, integers(e->lanes, at->slot->bits), at->row);
    for (int span = e->lanes / 2; span > 0; span /= 2) {
        int partners[MOST_LANES] = {0};
        for (int i = 0; i < e->lanes; i++)
            partners[i] = i ^ span;
        keys = combined(e->w, at->slot, keys, shuffle(e->w, keys, keys, partners, e->lanes));
    }
    return keys;
}

/* A transposition that combines the two halves in each round. */
operand combine_load(const step_emitter *e, const slot_cursor *at)
{
    writer *w = e->w;
    assert(e->vectors == 1 && e->lanes <= MOST_LANES);
    if (at->slot->combines == BY_PAIRS)
        return add_in_pairs(e, at, (int)at->slot->block.columns);
    if (at->slot->block.columns == FPJIT_WHOLE)
        return combine_whole_row(e, at);
    if (at->slot->block.columns < e->lanes)
        return combine_columns(e, at, (int)at->slot->block.columns);

    int64_t vector_bytes = e->lanes * at->slot->bits / 8;
    operand start = advance(w, at->row, binary_with(w, "mul", e->step, e->lanes * vector_bytes));
    operand keys[MOST_LANES] = {0};
    for (int i = 0; i < e->lanes; i++)
        keys[i] =
            load(w, integers(e->lanes, at->slot->bits), advance_by(w, start, i * vector_bytes));
    for (int span = 1; span < e->lanes; span *= 2) {
        for (int i = 0; i < e->lanes; i += 2 * span) {
            exchange_lanes(w, &keys[i], &keys[i + span], span);
            keys[i] = combined(w, at->slot, keys[i], keys[i + span]);
        }
    }
    return keys[0];
}
