#include "ir/lane.h"

#include "base/numbers.h"

#include <assert.h>
#include <inttypes.h>

#define AS_TYPE_FACTS(type, word, bits) [type] = {word, bits},
static const struct {
    const char *word;
    int bits;
} type_facts[] = {LANE_TYPES(AS_TYPE_FACTS)};

#define AS_OP_FACTS(op, word, operands, properties) [op] = {word, operands, properties},
static const struct {
    const char *word;
    int operands, properties;
} op_facts_of[] = {LANE_OPS(AS_OP_FACTS)};

int lane_type_bits(lane_type type)
{
    return type_facts[type].bits;
}

const char *lane_op_word(lane_op op)
{
    return op_facts_of[op].word;
}

lane_program *lanes_create(arena *memory, lane_traits traits)
{
    lane_program *l = ARENA_NEW(memory, lane_program, 1);
    l->memory = memory;
    l->traits = traits;
    ARENA_APPEND(memory, l->code, l->count)->op = LANE_LOAD;
    return l;
}

static bool same_instruction(const lane_instruction *a, const lane_instruction *b)
{
    return a->op == b->op && a->type == b->type && a->immediate == b->immediate &&
           memcmp(a->operands, b->operands, sizeof a->operands) == 0;
}

static lane *table_entry(const lane_program *l, const lane_instruction *wanted)
{
    uint64_t hash = wanted->immediate + wanted->op;
    for (int i = 0; i < 3; i++)
        hash = (hash ^ (hash >> 29) ^ wanted->operands[i]) * UINT64_C(0x9e3779b97f4a7c15);
    for (uint32_t at = (uint32_t)(hash >> 32);; at++) {
        lane *entry = &l->table[at & (l->table_size - 1)];
        if (!*entry || same_instruction(&l->code[*entry], wanted))
            return entry;
    }
}

static lane emit_once(lane_program *l, lane_instruction instruction)
{
    if (2 * l->count > l->table_size) {
        l->table_size = l->table_size ? 4 * l->table_size : 128;
        l->table = ARENA_NEW(l->memory, lane, l->table_size);
        for (lane old = 1; old < l->count; old++)
            *table_entry(l, &l->code[old]) = old;
    }
    lane *entry = table_entry(l, &instruction);
    if (!*entry) {
        *entry = l->count;
        *ARENA_APPEND(l->memory, l->code, l->count) = instruction;
    }
    return *entry;
}

lane lane_leaf(lane_program *l, lane_op op, lane_type type, uint64_t immediate)
{
    if (op == LANE_CONSTANT)
        immediate &= low_bits(lane_type_bits(type));
    return emit_once(l, (lane_instruction){.op = op, .type = type, .immediate = immediate});
}

static bool is_constant(const lane_program *l, lane a)
{
    return l->code[a].op == LANE_CONSTANT;
}

bool lane_is(const lane_program *l, lane a, uint64_t constant)
{
    return is_constant(l, a) &&
           l->code[a].immediate == (constant & low_bits(lane_type_bits(lane_type_of(l, a))));
}

static int64_t sign_extended(uint64_t value, int bits)
{
    return (int64_t)(value << (64 - bits)) >> (64 - bits);
}

/* Float arithmetic is left to the device. */
bool lane_fold(lane_op op, int bits, uint64_t a, uint64_t b, uint64_t *result)
{
    int64_t signed_a = sign_extended(a, bits), signed_b = sign_extended(b, bits);
    const struct {
        lane_op op;
        uint64_t result;
    } folds[] = {
        {LANE_ADD, a + b},
        {LANE_SUB, a - b},
        {LANE_MUL, a * b},
        {LANE_AND, a & b},
        {LANE_OR, a | b},
        {LANE_XOR, a ^ b},
        {LANE_SHL, a << (b & 63)},
        {LANE_SHR, a >> (b & 63)},
        {LANE_SAR, (uint64_t)(signed_a >> (b & 63))},
        {LANE_UMIN, a < b ? a : b},
        {LANE_SMIN, (uint64_t)min64(signed_a, signed_b)},
        {LANE_SMAX, (uint64_t)max64(signed_a, signed_b)},
        {LANE_EQUAL, a == b},
        {LANE_LESS, signed_a < signed_b},
    };
    for (size_t i = 0; i < COUNT_OF(folds); i++) {
        *result = folds[i].result;
        if (folds[i].op == op)
            return true;
    }
    return false;
}

static lane fold_identity(lane_program *l, lane_op op, lane a, lane b)
{
    if (a == b && (op_facts_of[op].properties & IDEMPOTENT))
        return a;
    bool zero_is_neutral = op == LANE_ADD || op == LANE_SUB || op == LANE_OR || op == LANE_XOR ||
                           op == LANE_SHL || op == LANE_SHR || op == LANE_SAR;
    if (lane_is(l, b, 0) && zero_is_neutral)
        return a;
    if ((op == LANE_AND && lane_is(l, b, 0)) || (op == LANE_OR && lane_is(l, b, UINT64_MAX)))
        return b;
    if (op == LANE_AND && lane_is(l, b, UINT64_MAX))
        return a;
    if (op == LANE_FMUL && b == lane_real(l, lane_type_of(l, b), 1))
        return a;
    return 0;
}

lane lane_binary(lane_program *l, lane_op op, lane a, lane b)
{
    lane_type type = lane_type_of(l, a);
    assert(a && b && op_facts_of[op].operands == 2 && type == lane_type_of(l, b));
    int properties = op_facts_of[op].properties;
    lane_type result_type = properties & COMPARES ? TYPE_BOOL : type;
    uint64_t folded = 0;
    if (is_constant(l, a) && is_constant(l, b) &&
        lane_fold(op, lane_type_bits(type), l->code[a].immediate, l->code[b].immediate, &folded))
        return lane_leaf(l, LANE_CONSTANT, result_type, folded);

    /* One order for each pair, with a constant on the right. */
    if ((properties & COMMUTES) && !is_constant(l, b) && (is_constant(l, a) || a > b)) {
        lane first = b;
        b = a;
        a = first;
    }
    lane simpler = fold_identity(l, op, a, b);
    if (simpler)
        return simpler;
    return emit_once(l, (lane_instruction){.op = op, .type = result_type, .operands = {a, b}});
}

lane lane_with(lane_program *l, lane_op op, lane a, int64_t constant)
{
    return lane_binary(l, op, a, lane_integer(l, lane_type_of(l, a), constant));
}

lane lane_select(lane_program *l, lane condition, lane yes, lane no)
{
    lane_type type = lane_type_of(l, yes);
    assert(lane_type_of(l, condition) == TYPE_BOOL && type == lane_type_of(l, no));
    if (is_constant(l, condition) || yes == no)
        return lane_is(l, condition, 0) ? no : yes;
    return emit_once(
        l, (lane_instruction){.op = LANE_SELECT, .type = type, .operands = {condition, yes, no}});
}

lane lane_emit(lane_program *l, lane_op op, lane_type type, lane a, lane b, lane c)
{
    return emit_once(l, (lane_instruction){.op = op, .type = type, .operands = {a, b, c}});
}

lane lane_tagged(lane_program *l, lane_op op, lane_type type, lane a, uint64_t immediate)
{
    return emit_once(
        l, (lane_instruction){.op = op, .type = type, .operands = {a}, .immediate = immediate});
}

lane lane_lookup(lane_program *l, lane_type type, const uint64_t *entries, int count, lane index)
{
    if (count <= 2)
        return lane_select(l, lane_with(l, LANE_EQUAL, index, 0),
                           lane_leaf(l, LANE_CONSTANT, type, entries[0]),
                           lane_leaf(l, LANE_CONSTANT, type, entries[count - 1]));
    uint64_t *kept = ARENA_NEW(l->memory, uint64_t, (size_t)count);
    for (int i = 0; i < count; i++)
        kept[i] = entries[i] & low_bits(lane_type_bits(type));
    int known = 0;
    while (known < l->lookup_count &&
           (l->lookups[known].count != count ||
            memcmp(l->lookups[known].entries, kept, (size_t)count * sizeof *kept) != 0))
        known++;
    if (known == l->lookup_count)
        *ARENA_APPEND(l->memory, l->lookups, l->lookup_count) = (lane_constants){kept, count};
    return lane_tagged(l, LANE_LOOKUP, type, index, (uint64_t)known);
}

lane lane_convert(lane_program *l, lane a, lane_type type)
{
    lane_type from = lane_type_of(l, a);
    if (from == type)
        return a;
    assert(lane_type_is_float(type) || !lane_type_is_float(from));
    if (is_constant(l, a) && !lane_type_is_float(type))
        return lane_leaf(l, LANE_CONSTANT, type, l->code[a].immediate);
    if (l->code[a].op == LANE_WIDEN && !lane_type_is_float(type))
        return lane_convert(l, l->code[a].operands[0], type);
    lane_op op = lane_type_bits(type) > lane_type_bits(from) ? LANE_WIDEN : LANE_NARROW;
    if (lane_type_is_float(type) && !lane_type_is_float(from))
        op = LANE_TO_FLOAT;
    return emit_once(l, (lane_instruction){.op = op, .type = type, .operands = {a}});
}

lane lane_to_integer(lane_program *l, lane a)
{
    lane_instruction from = l->code[a];
    if (from.op == LANE_TO_FLOAT && lane_type_of(l, from.operands[0]) == TYPE_I32)
        return from.operands[0];
    float number = float_of_bits((uint32_t)from.immediate);
    if (from.op == LANE_CONSTANT && from.type == TYPE_F32 && number >= -0x1p24F &&
        number <= 0x1p24F)
        return lane_integer(l, TYPE_I32, (int64_t)number);
    return lane_emit(l, LANE_TO_INTEGER, TYPE_I32, a, 0, 0);
}

static lane bitcast(lane_program *l, lane a, lane_type type)
{
    if (lane_type_of(l, a) == type)
        return a;
    if (l->code[a].op == LANE_BITCAST)
        return l->code[a].operands[0];
    if (is_constant(l, a))
        return lane_leaf(l, LANE_CONSTANT, type, l->code[a].immediate);
    return emit_once(l, (lane_instruction){.op = LANE_BITCAST, .type = type, .operands = {a}});
}

lane lane_bits(lane_program *l, lane value)
{
    return bitcast(l, value, lane_integer_type(lane_type_bits(lane_type_of(l, value))));
}

lane lane_from_bits(lane_program *l, lane bits)
{
    return bitcast(l, bits, lane_type_of(l, bits) == TYPE_I64 ? TYPE_F64 : TYPE_F32);
}

void lane_store_to(lane_program *l, int slot, lane value)
{
    lane_store store = {slot,
                        lane_type_is_float(lane_type_of(l, value)) ? lane_bits(l, value) : value};
    *ARENA_APPEND(l->memory, l->stores, l->store_count) = store;
}

lane lane_integer(lane_program *l, lane_type type, int64_t value)
{
    assert(!lane_type_is_float(type));
    return lane_leaf(l, LANE_CONSTANT, type, (uint64_t)value);
}

lane lane_real(lane_program *l, lane_type type, double value)
{
    uint64_t bits = type == TYPE_F64 ? bits_of_double(value) : bits_of_float((float)value);
    return lane_leaf(l, LANE_CONSTANT, type, bits);
}

lane lane_bool(lane_program *l, bool value)
{
    return lane_integer(l, TYPE_BOOL, value);
}

lane lane_not(lane_program *l, lane condition)
{
    return lane_with(l, LANE_XOR, condition, 1);
}

lane lane_above(lane_program *l, lane a, int64_t constant)
{
    return lane_binary(l, LANE_LESS, lane_integer(l, lane_type_of(l, a), constant), a);
}

lane lane_is_nan(lane_program *l, lane value)
{
    return lane_binary(l, LANE_UNORDERED, value, value);
}

bool *lanes_live(const lane_program *l)
{
    bool *live = ARENA_NEW(l->memory, bool, l->count);
    for (int i = 0; i < l->store_count; i++)
        live[l->stores[i].value] = true;
    for (lane a = l->count - 1; a > 0; a--)
        for (int i = 0; live[a] && i < op_facts_of[l->code[a].op].operands; i++)
            live[l->code[a].operands[i]] = true;
    return live;
}

bool lanes_need_row_ends(const lane_program *l)
{
    for (lane a = 1; a < l->count; a++)
        if ((l->code[a].op == LANE_INDEX_LOW && l->code[a].immediate) ||
            l->code[a].op == LANE_COLUMN || l->code[a].op == LANE_ROW)
            return true;
    return false;
}

static lane copy_instruction(lane_program *l, const lane_program *body, lane_instruction at)
{
    if (at.op == LANE_BITCAST)
        return bitcast(l, at.operands[0], at.type);
    if (at.op == LANE_LOOKUP)
        return lane_lookup(l, at.type, body->lookups[at.immediate].entries,
                           body->lookups[at.immediate].count, at.operands[0]);
    if (op_facts_of[at.op].properties & COMMUTES)
        return lane_binary(l, at.op, at.operands[0], at.operands[1]);
    return emit_once(l, at);
}

void lanes_inline(lane_program *l, const lane_program *body, lane (*load)(void *argument, int slot),
                  void *argument, lane *results)
{
    lane *copies = ARENA_NEW(l->memory, lane, body->count);
    const bool *live = lanes_live(body);
    for (lane a = 1; a < body->count; a++) {
        lane_instruction at = body->code[a];
        if (!live[a])
            continue;
        for (int i = 0; i < 3; i++)
            at.operands[i] = copies[at.operands[i]];
        copies[a] = at.op == LANE_LOAD ? lane_convert(l, load(argument, (int)at.immediate), at.type)
                                       : copy_instruction(l, body, at);
    }
    for (int i = 0; i < body->store_count; i++)
        results[i] = copies[body->stores[i].value];
}

void lanes_print(const lane_program *l, text *out)
{
    const bool *live = lanes_live(l);
    for (lane a = 1; a < l->count; a++) {
        const lane_instruction *at = &l->code[a];
        if (!live[a] || is_constant(l, a))
            continue;
        text_append(out, "    v%u = %s %s", a, op_facts_of[at->op].word, type_facts[at->type].word);
        if (op_facts_of[at->op].operands == 0 || at->op == LANE_LOOKUP ||
            at->op == LANE_TO_NATIVE || at->op == LANE_FROM_NATIVE)
            text_append(out, " %" PRIu64, at->immediate);
        for (int i = 0; i < op_facts_of[at->op].operands; i++) {
            lane operand = at->operands[i];
            if (is_constant(l, operand))
                text_append(out, "%s 0x%" PRIx64, i ? "," : "", l->code[operand].immediate);
            else
                text_append(out, "%s v%u", i ? "," : "", operand);
        }
        text_append(out, "\n");
    }
    for (int i = 0; i < l->store_count; i++)
        text_append(out, "    store %d, v%u\n", l->stores[i].slot, l->stores[i].value);
}
