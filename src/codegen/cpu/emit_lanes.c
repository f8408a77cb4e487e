/* A lane program, widened to vectors.
 *
 * A step's lanes are written in parts that each fill a register: one vector of 32-bit lanes, two
 * of 16-bit lanes, or four of bytes. x86 saturates within each 128 bits of a register, which
 * shuffles the lanes. That order is kept, and put right only when the bytes are stored or widened.
 */
#include "codegen/cpu/emit.h"

#include <assert.h>

typedef struct widened {
    operand parts[MOST_VECTORS];
    int span; /* Vectors in a part. */
    bool is_shuffled;
} widened;

typedef struct body_emitter {
    const step_emitter *step;
    const slot_cursor *cursors;
    const operand *inputs; /* In place of the cursors. */
    const lane_program *body;
    widened *known;
} body_emitter;

static operand load_slot(const step_emitter *e, const slot_cursor *c, int vector)
{
    switch (c->slot->access) {
    case ACCESS_SPREAD:
        return spread_load(e, c, vector);
    case ACCESS_COMBINE:
        return combine_load(e, c);
    case ACCESS_TABLE:
    case ACCESS_SUM:
    case ACCESS_STREAM:
    case ACCESS_PANELS:
    case ACCESS_ACCUMULATE:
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
    operand first = flipped
                        ? binary(w, "add", binary(w, "mul", e->column, e->whole_rows), e->row)
                        : binary(w, "add", binary(w, "mul", e->row, e->whole_columns), e->column);
    operand offsets =
        binary_with(w, "add", lane_numbers(w, integers(e->lanes, 64)), (int64_t)vector * e->lanes);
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

static llvm_type part_type(const body_emitter *b, lane value, int span)
{
    lane_type type = lane_type_of(b->body, value);
    return (llvm_type){span * b->step->lanes, lane_type_bits(type), lane_type_is_float(type)};
}

/* `span` vectors of a lane, in their true order if `in_order`. */
static operand part_of(const body_emitter *b, lane value, int vector, int span, bool in_order)
{
    writer *w = b->step->w;
    const widened *known = &b->known[value];
    if (b->body->code[value].op == LANE_CONSTANT)
        return constant(w, part_type(b, value, span), (int64_t)b->body->code[value].immediate);
    if (span > known->span)
        return concatenate(w, known->parts + vector / known->span, span / known->span);
    operand whole = known->parts[vector / known->span];
    if (in_order && known->is_shuffled)
        whole = unshuffle_bytes(w, whole, 4);
    if (span == known->span)
        return whole;
    return slice(w, whole, vector % known->span * b->step->lanes, span * b->step->lanes);
}

static operand emit_saturation(const body_emitter *b, const lane_instruction *at, llvm_type type,
                               int vector)
{
    int half = type.lanes / b->step->lanes / 2;
    cpu_operation packing = type.bits == 16           ? PACK_WORDS
                            : at->op == LANE_SATURATE ? PACK_HALVES
                                                      : PACK_HALVES_UNSIGNED;
    operand first = part_of(b, at->operands[0], vector, half, false);
    return call_native(b->step->w, b->step->target, packing,
                       (operand[]){first, part_of(b, at->operands[0], vector + half, half, false)},
                       2);
}

static operand input_part(const body_emitter *b, const lane_instruction *load_at, int vector,
                          int span)
{
    int lanes = b->step->lanes;
    return slice(b->step->w, b->inputs[load_at->immediate], vector * lanes, span * lanes);
}

/* Codes that are wanted in 16 bits are unpacked straight into them. Others have no name. */
static operand load_short(const body_emitter *b, const lane_instruction *at, int vector)
{
    const lane_instruction *source = &b->body->code[at->operands[0]];
    if (at->op != LANE_NARROW || at->type != TYPE_I16 || source->op != LANE_LOAD)
        return (operand){0};
    if (b->inputs)
        return resize(b->step->w, input_part(b, source, vector, 2), 16);
    const slot_cursor *c = &b->cursors[source->immediate];
    return stream_has_short_load(c->slot) ? stream_load_short(b->step, c, vector) : (operand){0};
}

static operand emit_lookup(const body_emitter *b, const lane_instruction *at, llvm_type type,
                           operand indexes)
{
    lane_constants in = b->body->lookups[at->immediate];
    if (type.bits != 32 || in.count > most_permuted_words(b->step->target))
        return gather(b->step->w, type, in.entries, in.count, indexes);
    int values[MOST_LANES * MOST_VECTORS] = {0};
    for (int i = 0; i < in.count; i++)
        values[i] = (int)in.entries[i];
    return permute_words(b->step->w, b->step->target,
                         constant_lanes(b->step->w, integers(in.count, 32), values), indexes);
}

/* In a strip, the input is the address of the first column's table. */
static operand emit_entry(const body_emitter *b, const lane_instruction *at, int vector,
                          operand indexes)
{
    const step_emitter *e = b->step;
    uint64_t index = b->body->code[at->operands[0]].immediate;
    if (!b->inputs)
        return table_load(e, &b->cursors[index], vector, indexes);
    const grid_panel *g = &e->gemm->strips->grids[index - 1];
    int64_t pitch = 4 * g->pitch;
    operand first =
        advance_by(e->w, b->inputs[index], (int64_t)vector * e->lanes / g->lines * pitch);
    return look_up_in(e->w, e->target, (table_row){first, g->entries, 32, pitch, g->lines},
                      indexes);
}

static operand emit_instruction(const body_emitter *b, lane value, int vector)
{
    const step_emitter *e = b->step;
    writer *w = e->w;
    const lane_instruction *at = &b->body->code[value];
    int span = b->known[value].span;
    llvm_type type = part_type(b, value, span);
    bool saturates = at->op == LANE_SATURATE || at->op == LANE_SATURATE_UNSIGNED;
    operand short_codes = load_short(b, at, vector);
    if (short_codes.name)
        return short_codes;
    operand in[3] = {0};
    for (int i = 0; i < 3 && at->operands[i] && !saturates; i++)
        in[i] = part_of(b, at->operands[i], vector, span, at->op == LANE_WIDEN);

    switch ((lane_op)at->op) {
    case LANE_CONSTANT:
        return part_of(b, value, vector, span, true);
    case LANE_ENTRY:
        return emit_entry(b, at, vector, in[1]);
    case LANE_COLUMN:
        return column_places(e, (int64_t)at->immediate, vector);
    case LANE_ROW:
        return broadcast(
            w,
            resize(w,
                   at->immediate ? binary_with(w, "urem", e->row, (int64_t)at->immediate) : e->row,
                   32),
            e->lanes);
    case LANE_LOAD:
        if (at->type == TYPE_TABLE)
            return constant(w, type, 0);
        return b->inputs ? resize(w, input_part(b, at, vector, 1), 32)
                         : load_slot(e, &b->cursors[at->immediate], vector);
    case LANE_ARGUMENT:
        return broadcast(
            w, load(w, integers(0, 32), advance_by(w, e->words, 4 * (int64_t)at->immediate)),
            e->lanes);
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
        return binary(w, lane_op_word(at->op), in[0], in[1]);
    case LANE_SHR:
        return binary(w, "lshr", in[0], in[1]);
    case LANE_SAR:
        return binary(w, "ashr", in[0], in[1]);
    case LANE_UMIN:
    case LANE_SMIN:
    case LANE_SMAX:
    case LANE_FMA:
        return intrinsic(w, lane_op_word(at->op), in, at->op == LANE_FMA ? 3 : 2);
    case LANE_EQUAL:
        return compare(w, "eq", in[0], in[1]);
    case LANE_LESS:
        return compare(w, "slt", in[0], in[1]);
    case LANE_FLESS:
        return compare(w, "olt", in[0], in[1]);
    case LANE_FLESS_EQUAL:
        return compare(w, "ole", in[0], in[1]);
    case LANE_FEQUAL:
        return compare(w, "oeq", in[0], in[1]);
    case LANE_SQRT:
        return intrinsic(w, "sqrt", in, 1);
    case LANE_UNORDERED:
        return compare(w, "uno", in[0], in[1]);
    case LANE_SELECT:
        return choose(w, in[0], in[1], in[2]);
    case LANE_BITCAST:
        return convert(w, "bitcast", in[0], type);
    case LANE_WIDEN:
        return convert(w, type.is_float ? "fpext" : "zext", in[0], type);
    case LANE_NARROW:
        return convert(w, type.is_float ? "fptrunc" : "trunc", in[0], type);
    case LANE_TO_FLOAT:
        return convert(w, "sitofp", in[0], type);
    case LANE_TO_INTEGER:
        return convert(w, "fptosi", in[0], type);
    case LANE_LOOKUP:
        return emit_lookup(b, at, type, in[0]);
    case LANE_FROM_HALF:
        return widen_halves(w, convert(w, "bitcast", in[0], floats(type.lanes, 16)));
    case LANE_DOT_HALVES:
        return sum_of_pairs(w, e->target, in[0], in[1]);
    case LANE_SATURATE:
    case LANE_SATURATE_UNSIGNED:
        break;
    case LANE_TO_SMALL:
    case LANE_TO_NATIVE:
    case LANE_FROM_NATIVE:
        assert(false && "no CPU target lists a native format");
    }
    return emit_saturation(b, at, type, vector);
}

static widened choose_parts(const body_emitter *b, const lane_instruction *at)
{
    widened chosen = {.span = at->type == TYPE_I8    ? 4
                              : at->type == TYPE_I16 ? 2
                                                     : 1,
                      .is_shuffled = at->op == LANE_SATURATE};
    for (int i = 0; i < 3 && at->operands[i]; i++) {
        const widened *from = &b->known[at->operands[i]];
        if (at->type == TYPE_BOOL && from->span > chosen.span)
            chosen.span = from->span;
        chosen.is_shuffled = chosen.is_shuffled || (from->is_shuffled && at->op != LANE_WIDEN);
    }
    return chosen;
}

static void emit_store(const body_emitter *b, lane_store what)
{
    const slot_cursor *c = &b->cursors[what.slot];
    const lane_instruction *at = &b->body->code[what.value];
    bool from_bytes = at->op == LANE_WIDEN && lane_type_of(b->body, at->operands[0]) == TYPE_I8 &&
                      c->slot->bits <= 8;
    lane value = from_bytes ? at->operands[0] : what.value;
    int span = b->known[value].span, count = b->step->vectors / span;
    operand parts[MOST_VECTORS] = {0};
    for (int i = 0; i < count; i++)
        parts[i] = part_of(b, value, i * span, span, false);
    if (c->slot->access == ACCESS_REDUCE)
        reduce_store(b->step, c, parts);
    else if (c->slot->access == ACCESS_ACCUMULATE)
        accumulate_store(b->step, c, parts);
    else
        stream_store(b->step, c, parts, count, b->known[value].is_shuffled);
}

/* AVX2 converts halves three times as fast from memory as from the two ends of a register. */
static bool convert_through_memory(const body_emitter *b, lane value)
{
    writer *w = b->step->w;
    const lane_instruction *at = &b->body->code[value];
    const lane_instruction *source = &b->body->code[at->operands[0]];
    if (at->op != LANE_FROM_HALF || !b->body->traits.has_packed_bytes ||
        b->step->lanes == MOST_LANES || (source->op == LANE_NARROW && !b->inputs))
        return false;
    operand *parts = b->known[value].parts;
    for (int vector = 0; vector < b->step->vectors; vector += 2) {
        operand halves = part_of(b, at->operands[0], vector, 2, false);
        widen_through_memory(w, convert(w, "bitcast", halves, floats(halves.type.lanes, 16)),
                             parts + vector);
    }
    return true;
}

static body_emitter emit_lanes(const step_emitter *e, const slot_cursor *cursors,
                               const operand *inputs, const lane_program *body)
{
    assert(cursors || inputs);
    body_emitter b = {e, cursors, inputs, body, ARENA_NEW(e->w->out->memory, widened, body->count)};
    const bool *live = lanes_live(body);
    for (lane value = 1; value < body->count; value++) {
        widened *known = &b.known[value];
        *known = choose_parts(&b, &body->code[value]);
        if (!live[value] || convert_through_memory(&b, value))
            continue;
        for (int vector = 0; vector < e->vectors; vector += known->span)
            known->parts[vector / known->span] = emit_instruction(&b, value, vector);
    }
    return b;
}

/* Every load comes before every store, which lets an output overwrite an input. */
void emit_body(const step_emitter *e, const slot_cursor *cursors, const lane_program *body)
{
    body_emitter b = emit_lanes(e, cursors, NULL, body);
    for (int i = 0; i < body->store_count; i++)
        emit_store(&b, body->stores[i]);
}

operand emit_function_of(const step_emitter *e, const lane_program *body, const operand *inputs)
{
    body_emitter b = emit_lanes(e, NULL, inputs, body);
    return part_of(&b, body->stores[0].value, 0, e->vectors, true);
}
