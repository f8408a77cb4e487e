/* Between elements and blocks: spreading a block's entry, and reducing to it.
 *
 * A step starts at a multiple of its own width, so how blocks and vectors overlap is known at
 * compile time whenever one's width divides the other's. */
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
    int vectors = e->vectors;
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
    if (e->lanes % width != 0)
        return permute(w, entries, binary_with(w, "udiv", lane_places(e, width, vector), width));
    int picks[MOST_LANES] = {0};
    for (int i = 0; i < e->lanes; i++)
        picks[i] = i / (int)width;
    return shuffle(w, entries, entries, picks, e->lanes);
}

static operand combined(writer *w, const slot *s, operand a, operand b)
{
    if (!s->sums)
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
