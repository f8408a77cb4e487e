/* The kinds of vector loop: a lane program widened to vectors, a transposition, and the
 * butterflies of a rotation. */
#include "codegen/cpu/emit.h"

#include "base/numbers.h"

#include <assert.h>
#include <stddef.h>

operand argument_at(writer *w, llvm_type type, size_t offset)
{
    return load(w, type, advance_by(w, named(w, LLVM_POINTER, "%arguments"), (int64_t)offset));
}

#define ARGUMENT(w, field) argument_at(w, LLVM_I64, offsetof(loop_arguments, field))

static slot_cursor *open_slots(const step_emitter *e, const vector_loop *at)
{
    writer *w = e->w;
    slot_cursor *cursors = ARENA_NEW(w->out->memory, slot_cursor, (size_t)at->slot_count);
    for (int i = 0; i < at->slot_count; i++) {
        size_t start = offsetof(loop_arguments, slots) + (size_t)i * sizeof(slot_argument);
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
    writer *w = e->w;
    int64_t quarter = divide_up((int64_t)e->lanes * e->vectors * c->slot->bits, 32);
    int64_t bytes = quarter * c->slot->prefetch_quarters, lines = divide_up(bytes, CACHE_LINE);
    if (lines == 0)
        return;
    operand start = binary(w, "add", c->hint,
                           binary_with(w, "mul", e->steps, quarter * c->slot->prefetch_start));
    operand ahead = advance(w, advance(w, c->row, start), binary_with(w, "mul", e->step, bytes));
    for (int64_t line = 0; line < lines; line++)
        prefetch(w, advance_by(w, ahead, line * bytes / lines), false);
}

static operand count_steps(const step_emitter *e)
{
    int64_t width = (int64_t)e->lanes * e->vectors;
    return binary_with(e->w, "udiv", binary_with(e->w, "add", e->columns, width - 1), width);
}

static void emit_map(step_emitter *e, const vector_loop *at, slot_cursor *cursors)
{
    writer *w = e->w;
    operand first_row = ARGUMENT(w, first.rows), first_column = ARGUMENT(w, first.columns);
    e->whole_rows = ARGUMENT(w, whole.rows);
    e->whole_columns = ARGUMENT(w, whole.columns);
    e->words = argument_at(w, LLVM_POINTER, offsetof(loop_arguments, words));
    if (e->gemm && e->gemm->blocking.feed == FEED_ROWS) {
        e->left = argument_at(w, LLVM_POINTER, offsetof(loop_arguments, left));
        e->sums_pitch = ARGUMENT(w, sums_pitch);
    }

    loop rows = loop_begin(w, constant(w, LLVM_I64, 0), ARGUMENT(w, size.rows));
    e->row = binary(w, "add", first_row, rows.index);
    for (int i = 0; i < at->slot_count; i++) {
        const slot *s = &at->slots[i];
        bool by_block =
            s->access == ACCESS_SPREAD || s->access == ACCESS_REDUCE || s->access == ACCESS_TABLE;
        seek_row(w, &cursors[i], by_block ? block_index(w, e->row, s->block.rows) : rows.index);
    }

    loop along = loop_begin(w, constant(w, LLVM_I64, 0), e->steps);
    e->step = along.index;
    e->first_column = first_column;
    e->column = binary(w, "add", first_column,
                       binary_with(w, "mul", e->step, (int64_t)e->lanes * e->vectors));
    for (int i = 0; i < at->slot_count; i++)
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
    loop rows = loop_begin(w, constant(w, LLVM_I64, 0), ARGUMENT(w, size.rows));
    loop along = loop_begin(w, constant(w, LLVM_I64, 0), e->steps);

    operand square[MOST_LANES] = {0};
    e->step = along.index;
    for (int i = 0; i < e->lanes; i++) {
        seek_row(w, from, binary_with(w, "add", rows.index, i));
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
        /* The exchanges leave the two middle rows of every four swapped. */
        store(w, square[(i & ~3) | (i & 1) << 1 | (i & 2) >> 1], stream_address(e, to, 0));
    }
    loop_end(w, along, 1);
    loop_end(w, rows, e->lanes);
}

/* ---- Butterflies, in place in a buffer of f32 ---- */

static operand butterfly_in_vector(writer *w, operand x, int stride)
{
    int partners[MOST_LANES] = {0}, signs[MOST_LANES] = {0};
    for (int i = 0; i < x.type.lanes; i++) {
        partners[i] = i ^ stride;
        signs[i] = i & stride ? INT32_MIN : 0;
    }
    operand bits = regroup(w, x, 32);
    operand own = binary(w, "xor", bits, constant_lanes(w, bits.type, signs));
    return binary(w, "fadd", shuffle(w, x, x, partners, x.type.lanes),
                  convert(w, "bitcast", own, x.type));
}

/* One trip through a row, for the strides from `first` vectors up to `count` times that. The first
 * trip also takes those within a vector. */
static void emit_butterfly_trip(const step_emitter *e, operand row, int length, int first,
                                int count)
{
    writer *w = e->w;
    llvm_type type = floats(e->lanes, 32);
    loop along = loop_begin(w, constant(w, LLVM_I64, 0), binary_with(w, "udiv", e->steps, count));
    operand within = binary_with(w, "and", along.index, first - 1);
    operand start = binary(
        w, "add", binary_with(w, "mul", binary(w, "sub", along.index, within), count), within);
    operand address = advance(w, row, binary_with(w, "mul", start, 4 * (int64_t)e->lanes));

    operand x[MOST_VECTORS] = {0};
    for (int i = 0; i < count; i++) {
        x[i] = load(w, type, advance_by(w, address, 4 * (int64_t)e->lanes * first * i));
        for (int stride = 1; first == 1 && stride < min64(length, e->lanes); stride *= 2)
            x[i] = butterfly_in_vector(w, x[i], stride);
    }
    for (int span = 1; span < count; span *= 2) {
        for (int i = 0; i < count; i++) {
            if (i & span)
                continue;
            operand sum = binary(w, "fadd", x[i], x[i + span]);
            x[i + span] = binary(w, "fsub", x[i], x[i + span]);
            x[i] = sum;
        }
    }
    for (int i = 0; i < count; i++)
        store(w, x[i], advance_by(w, address, 4 * (int64_t)e->lanes * first * i));
    loop_end(w, along, 1);
}

static void emit_butterflies(const step_emitter *e, slot_cursor *values, int length)
{
    writer *w = e->w;
    int vectors = (int)max64(length / e->lanes, 1);
    loop rows = loop_begin(w, constant(w, LLVM_I64, 0), ARGUMENT(w, size.rows));
    seek_row(w, values, rows.index);
    for (int first = 1; first == 1 || first < vectors; first *= MOST_VECTORS)
        emit_butterfly_trip(e, values->row, length, first,
                            (int)min64(vectors / first, MOST_VECTORS));
    loop_end(w, rows, 1);
}

void emit_loop(writer *w, const cpu_target *target, const gemm_work *gemm, const vector_loop *at)
{
    function_begin(w, at->function, "ptr noalias %arguments");
    step_emitter e = {.w = w,
                      .lanes = target->lanes,
                      .vectors = at->vectors,
                      .target = target,
                      .gemm = gemm,
                      .starts_anywhere = at->starts_anywhere};
    slot_cursor *cursors = open_slots(&e, at);
    e.columns = ARGUMENT(w, size.columns);
    e.steps = count_steps(&e);
    if (at->body)
        emit_map(&e, at, cursors);
    else if (at->rotation)
        emit_butterflies(&e, &cursors[0], at->rotation);
    else
        emit_transposition(&e, &cursors[0], &cursors[1]);
    function_end(w);
}
