/* A loop that reorders the bits of records. The bits of a register that come from one window of a
 * source, and move by one distance within their bytes, take a byte shuffle, a shift and a mask. */
#include "base/numbers.h"
#include "codegen/cpu/emit.h"

#include <stdlib.h>

enum { WIDEST_REGISTER = 64 };

typedef struct origin {
    int source, byte, bit;
    bool is_inverted, is_placed;
} origin;

typedef struct shuffle_emitter {
    writer w;
    const fpjit_shuffle *shuffle;
    int records, register_bytes;
    operand sources[FPJIT_MOST_PLANES]; /* At this step. */
} shuffle_emitter;

static origin origin_of(const shuffle_emitter *e, int target, int first_bit, int bit)
{
    int record_bits = 8 * (int)e->shuffle->targets[target].record_bytes;
    int number = e->shuffle->origins[first_bit + bit % record_bits];
    origin found = {.byte = number % FPJIT_INVERTED / 8, number % 8, number >= FPJIT_INVERTED};
    const fpjit_records *source = e->shuffle->sources;
    for (; found.byte >= (int)source->record_bytes; source++, found.source++)
        found.byte -= (int)source->record_bytes;
    found.byte += bit / record_bits * (int)source->record_bytes;
    return found;
}

/* Takes the bits that go with the one at `first`, from two registers' worth of its source. */
static operand take_group(shuffle_emitter *e, origin *bits, int bytes, int first)
{
    int source = bits[first].source, distance = first % 8 - bits[first].bit;
    int size = e->records * (int)e->shuffle->sources[source].record_bytes;
    int width = (int)min64(2 * (int64_t)e->register_bytes, size), start = size - width;
    for (int i = 0; i < 8 * bytes; i++)
        if (bits[i].source == source && bits[i].byte > bits[first].byte - width)
            start = (int)min64(start, bits[i].byte);

    int picks[WIDEST_REGISTER] = {0}, masks[WIDEST_REGISTER] = {0};
    for (int i = first; i < 8 * bytes; i++) {
        int pick = bits[i].byte - start;
        if (bits[i].is_placed || bits[i].source != source || i % 8 - bits[i].bit != distance ||
            pick < 0 || pick >= width || (masks[i / 8] && picks[i / 8] != pick))
            continue;
        picks[i / 8] = pick;
        masks[i / 8] |= 1 << i % 8;
        bits[i].is_placed = true;
    }
    writer *w = &e->w;
    operand window = load(w, integers(width, 8), advance_by(w, e->sources[source], start));
    operand group = shuffle(w, window, window, picks, bytes);
    if (distance)
        group = binary_with(w, distance > 0 ? "shl" : "lshr", group, abs(distance));
    return binary(w, "and", group, constant_lanes(w, group.type, masks));
}

static operand fill_register(shuffle_emitter *e, origin *bits, int bytes)
{
    int inversions[WIDEST_REGISTER] = {0};
    operand value = constant(&e->w, integers(bytes, 8), 0);
    for (int i = 0; i < 8 * bytes; i++) {
        inversions[i / 8] |= bits[i].is_inverted << i % 8;
        if (!bits[i].is_placed)
            value = binary(&e->w, "or", value, take_group(e, bits, bytes, i));
    }
    return binary(&e->w, "xor", value, constant_lanes(&e->w, value.type, inversions));
}

static void load_pointers(writer *w, const char *list, size_t count, operand *pointers)
{
    for (size_t i = 0; i < count; i++)
        pointers[i] =
            load(w, LLVM_POINTER, advance_by(w, named(w, LLVM_POINTER, list), 8 * (int64_t)i));
}

static operand at_step(shuffle_emitter *e, operand start, const fpjit_records *array, operand step)
{
    int64_t bytes = e->records * (int64_t)array->record_bytes;
    return advance(&e->w, start, binary_with(&e->w, "mul", step, bytes));
}

cpu_source cpu_emit_shuffle(const fpjit_shuffle *shuffle, const cpu_target *target, int records,
                            arena *memory)
{
    /* Without a permutation of bytes, each 128 bits shuffle alone. */
    bool permutes = cpu_instruction_for(target, PERMUTE_BYTES_OF_TWO);
    shuffle_emitter e = {.shuffle = shuffle, records, permutes ? WIDEST_REGISTER : 16};
    writer *w = &e.w;
    cpu_source source;
    module_begin(w, target, &source, memory);
    function_begin(w, 0, "ptr %sources, ptr %targets, i64 %steps");
    operand sources[FPJIT_MOST_PLANES], targets[FPJIT_MOST_PLANES];
    load_pointers(w, "%sources", shuffle->source_count, sources);
    load_pointers(w, "%targets", shuffle->target_count, targets);

    loop steps = loop_begin(w, constant(w, LLVM_I64, 0), named(w, LLVM_I64, "%steps"));
    for (size_t i = 0; i < shuffle->source_count; i++)
        e.sources[i] = at_step(&e, sources[i], &shuffle->sources[i], steps.index);
    origin *bits = ARENA_NEW(memory, origin, (size_t)8 * WIDEST_REGISTER);
    for (int t = 0, first_bit = 0; t < (int)shuffle->target_count; t++) {
        operand out = at_step(&e, targets[t], &shuffle->targets[t], steps.index);
        int size = records * (int)shuffle->targets[t].record_bytes;
        for (int at = 0; at < size; at += e.register_bytes) {
            int bytes = (int)min64(e.register_bytes, size - at);
            for (int i = 0; i < 8 * bytes; i++)
                bits[i] = origin_of(&e, t, first_bit, 8 * at + i);
            store(w, fill_register(&e, bits, bytes), advance_by(w, out, at));
        }
        first_bit += 8 * (int)shuffle->targets[t].record_bytes;
    }
    loop_end(w, steps, 1);
    function_end(w);
    source.symbol = module_end(w, target, (int[]){0}, 1);
    return source;
}
