/* The two loop skeletons of a stage: a lane program widened to vectors, and a transposition. */
#include "codegen/cpu/emit.h"

#include <assert.h>
#include <stddef.h>

enum { CACHE_LINE_BITS = 512 };

static operand argument_at(writer *w, llvm_type type, size_t offset)
{
    return load(w, type, advance_by(w, named(w, LLVM_POINTER, "%arguments"), (int64_t)offset));
}

#define ARGUMENT(w, field) argument_at(w, LLVM_I64, offsetof(stage_arguments, field))

static slot_cursor *open_slots(const step_emitter *e, const stage *at)
{
    writer *w = e->w;
    slot_cursor *cursors = ARENA_NEW(w->out->memory, slot_cursor, (size_t)at->slot_count);
    for (int i = 0; i < at->slot_count; i++) {
        size_t start = offsetof(stage_arguments, slots) + (size_t)i * sizeof(slot_argument);
        slot_cursor *c = &cursors[i];
        c->slot = &at->slots[i];
        c->base = argument_at(w, LLVM_POINTER, start + offsetof(slot_argument, address));
        c->pitch = argument_at(w, LLVM_I64, start + offsetof(slot_argument, pitch));
        c->hint = argument_at(w, LLVM_I64, start + offsetof(slot_argument, hint));
        for (int v = 0; c->slot->access == ACCESS_REDUCE && v < e->vectors; v++)
            c->keys[v] = variable(w, integers(e->lanes, c->slot->bits));
    }
    return cursors;
}

static void seek_row(writer *w, slot_cursor *c, operand row)
{
    c->row = advance(w, c->base, binary(w, "mul", row, c->pitch));
}

static void prefetch_step(const step_emitter *e, const slot_cursor *c)
{
    operand ahead = advance(e->w, stream_address(e, c, 0), c->hint);
    for (int bit = 0; bit < e->lanes * e->vectors * c->slot->bits; bit += CACHE_LINE_BITS)
        prefetch(e->w, advance_by(e->w, ahead, bit / 8));
}

/* ---- Lane programs ---- */

static operand load_slot(const step_emitter *e, const slot_cursor *c, int vector)
{
    switch (c->slot->access) {
    case ACCESS_SPREAD:
        return spread_load(e, c, vector);
    case ACCESS_FOLD:
        return fold_load(e, c);
    case ACCESS_STREAM:
    case ACCESS_PANELS:
    case ACCESS_REDUCE:
    case ACCESS_MERGE:
        break;
    }
    return stream_load(e, c, vector);
}

/* 64-bit lanes would halve the speed, so the halves are added apart, with a carry. */
static operand index_half(const step_emitter *e, int vector, bool flipped, bool high)
{
    writer *w = e->w;
    operand column = binary_with(w, "add", e->column, (int64_t)vector * e->lanes);
    operand first = flipped ? binary(w, "add", binary(w, "mul", column, e->whole_rows), e->row)
                            : binary(w, "add", binary(w, "mul", e->row, e->whole_columns), column);
    operand offsets = lane_numbers(w, integers(e->lanes, 64));
    if (flipped)
        offsets = binary(w, "mul", offsets, broadcast(w, e->whole_rows, e->lanes));

    operand low_offsets = resize(w, offsets, 32);
    operand low = binary(w, "add", broadcast(w, resize(w, first, 32), e->lanes), low_offsets);
    if (!high)
        return low;
    operand upper = broadcast(w, resize(w, binary_with(w, "lshr", first, 32), 32), e->lanes);
    upper = binary(w, "add", upper, resize(w, binary_with(w, "lshr", offsets, 32), 32));
    return binary(w, "add", upper, resize(w, compare(w, "ult", low, low_offsets), 32));
}

static operand emit_instruction(const step_emitter *e, const slot_cursor *cursors,
                                const lane_instruction *at, const operand *known, int vector)
{
    writer *w = e->w;
    llvm_type type = {e->lanes, lane_type_bits(at->type), lane_type_is_float(at->type)};
    operand pair[2] = {known[at->operands[0]], known[at->operands[1]]};
    operand a = pair[0], b = pair[1];
    switch ((lane_op)at->op) {
    case LANE_CONSTANT:
        return constant(w, type, (int64_t)at->immediate);
    case LANE_LOAD:
        return load_slot(e, &cursors[at->immediate], vector);
    case LANE_ARGUMENT:
        a = load(w, integers(0, 32), advance_by(w, e->words, 4 * (int64_t)at->immediate));
        return broadcast(w, a, e->lanes);
    case LANE_INDEX_LOW:
    case LANE_INDEX_HIGH:
        return index_half(e, vector, at->immediate, at->op == LANE_INDEX_HIGH);
    case LANE_ADD:
    case LANE_SUB:
    case LANE_MUL:
    case LANE_AND:
    case LANE_OR:
    case LANE_XOR:
    case LANE_SHL:
    case LANE_FADD:
    case LANE_FSUB:
    case LANE_FMUL:
    case LANE_FDIV:
        return binary(w, lane_op_word(at->op), a, b);
    case LANE_SHR:
        return binary(w, "lshr", a, b);
    case LANE_SAR:
        return binary(w, "ashr", a, b);
    case LANE_UMIN:
    case LANE_SMIN:
    case LANE_SMAX:
        return intrinsic(w, lane_op_word(at->op), pair, 2);
    case LANE_EQUAL:
        return compare(w, "eq", a, b);
    case LANE_LESS:
        return compare(w, "slt", a, b);
    case LANE_FLESS:
        return compare(w, "olt", a, b);
    case LANE_UNORDERED:
        return compare(w, "uno", a, b);
    case LANE_SELECT:
        return choose(w, a, b, known[at->operands[2]]);
    case LANE_BITCAST:
        return convert(w, "bitcast", a, type);
    case LANE_WIDEN:
        return convert(w, type.is_float ? "fpext" : "zext", a, type);
    case LANE_NARROW:
        return convert(w, type.is_float ? "fptrunc" : "trunc", a, type);
    case LANE_TO_FLOAT:
        break;
    }
    return convert(w, "sitofp", a, type);
}

/* Every load comes before every store, which lets an output overwrite an input. */
static void emit_body(const step_emitter *e, const slot_cursor *cursors, const lane_program *body)
{
    arena *memory = e->w->out->memory;
    const bool *live = lanes_live(body);
    operand *known = ARENA_NEW(memory, operand, body->count);
    operand *results = ARENA_NEW(memory, operand, (size_t)body->store_count * MOST_VECTORS);
    for (int vector = 0; vector < e->vectors; vector++) {
        for (lane i = 1; i < body->count; i++)
            if (live[i])
                known[i] = emit_instruction(e, cursors, &body->code[i], known, vector);
        for (int i = 0; i < body->store_count; i++)
            results[i * MOST_VECTORS + vector] = known[body->stores[i].value];
    }
    for (int i = 0; i < body->store_count; i++) {
        const slot_cursor *c = &cursors[body->stores[i].slot];
        if (c->slot->access == ACCESS_REDUCE)
            reduce_store(e, c, results + (ptrdiff_t)i * MOST_VECTORS);
        else
            stream_store(e, c, results + (ptrdiff_t)i * MOST_VECTORS);
    }
}

static operand count_steps(const step_emitter *e)
{
    int64_t width = (int64_t)e->lanes * e->vectors;
    return binary_with(e->w, "udiv", binary_with(e->w, "add", e->columns, width - 1), width);
}

static void emit_map(step_emitter *e, const stage *at, slot_cursor *cursors)
{
    writer *w = e->w;
    operand first_row = ARGUMENT(w, first.rows), first_column = ARGUMENT(w, first.columns);
    e->whole_rows = ARGUMENT(w, whole.rows);
    e->whole_columns = ARGUMENT(w, whole.columns);
    e->words = argument_at(w, LLVM_POINTER, offsetof(stage_arguments, words));
    operand steps = count_steps(e);

    loop rows = loop_begin(w, constant(w, LLVM_I64, 0), ARGUMENT(w, size.rows));
    e->row = binary(w, "add", first_row, rows.index);
    for (int i = 0; i < at->slot_count; i++) {
        const slot *s = &at->slots[i];
        bool by_block = s->access == ACCESS_SPREAD || s->access == ACCESS_REDUCE;
        seek_row(w, &cursors[i], by_block ? block_index(w, e->row, s->block.rows) : rows.index);
    }

    loop along = loop_begin(w, constant(w, LLVM_I64, 0), steps);
    e->step = along.index;
    e->first_column = first_column;
    e->column = binary(w, "add", first_column,
                       binary_with(w, "mul", e->step, (int64_t)e->lanes * e->vectors));
    for (int i = 0; i < at->slot_count; i++)
        if (at->slots[i].prefetches)
            prefetch_step(e, &cursors[i]);
    emit_body(e, cursors, at->body);
    loop_end(w, along, 1);
    loop_end(w, rows, 1);
}

/* ---- Transposition, in squares of one vector a side ---- */

static void emit_transposition(step_emitter *e, slot_cursor *from, slot_cursor *to)
{
    writer *w = e->w;
    assert(e->lanes <= MOST_LANES);
    operand steps = count_steps(e);
    loop rows = loop_begin(w, constant(w, LLVM_I64, 0), ARGUMENT(w, size.rows));
    loop along = loop_begin(w, constant(w, LLVM_I64, 0), steps);

    operand square[MOST_LANES] = {0};
    e->step = along.index;
    for (int i = 0; i < e->lanes; i++) {
        seek_row(w, from, binary_with(w, "add", rows.index, i));
        if (from->slot->prefetches)
            prefetch_step(e, from);
        square[i] = stream_load(e, from, 0);
    }
    for (int span = 1; span < e->lanes; span *= 2)
        for (int i = 0; i < e->lanes; i++)
            if (!(i & span))
                exchange_lanes(w, &square[i], &square[i + span], span);

    operand first_row = binary_with(w, "mul", along.index, e->lanes);
    e->step = binary_with(w, "udiv", rows.index, e->lanes);
    for (int i = 0; i < e->lanes; i++) {
        seek_row(w, to, binary_with(w, "add", first_row, i));
        store(w, square[i], stream_address(e, to, 0));
    }
    loop_end(w, along, 1);
    loop_end(w, rows, e->lanes);
}

void emit_stage(writer *w, const cpu_target *target, const gemm_work *gemm, const stage *at)
{
    function_begin(w, at->function, "ptr noalias %arguments");
    step_emitter e = {.w = w, .lanes = target->lanes, .vectors = at->vectors, .gemm = gemm};
    slot_cursor *cursors = open_slots(&e, at);
    e.columns = ARGUMENT(w, size.columns);
    if (at->body)
        emit_map(&e, at, cursors);
    else
        emit_transposition(&e, &cursors[0], &cursors[1]);
    function_end(w);
}
