/* Vectors of codes to and from bit streams of any width. No access leaves the step's own bytes. */
#include "codegen/cpu/emit.h"

#include "base/numbers.h"

/* The widest codes that fit these many bytes, at whichever bit of the first they start. */
enum { WIDEST_IN_TWO_BYTES = 9, WIDEST_IN_FOUR_BYTES = 25 };

operand stream_address(const step_emitter *e, const slot_cursor *at, int vector)
{
    writer *w = e->w;
    int64_t vector_bytes = e->lanes * at->slot->bits / 8;
    if (at->slot->access != ACCESS_PANELS) {
        operand start = binary_with(w, "mul", e->step, vector_bytes * e->vectors);
        return advance_by(w, advance(w, at->row, start), vector_bytes * vector);
    }
    const gemm_blocking *s = &e->gemm->blocking;
    int64_t per_panel = s->tile_columns / e->lanes;
    int64_t panel_bytes = per_panel * vector_bytes * s->slice;
    if (e->vectors % per_panel == 0) {
        operand start = binary_with(w, "mul", e->step, e->vectors / per_panel * panel_bytes);
        return advance_by(w, advance(w, at->row, start),
                          vector / per_panel * panel_bytes + vector % per_panel * vector_bytes);
    }
    operand index = binary_with(w, "add", binary_with(w, "mul", e->step, e->vectors), vector);
    operand panel = binary_with(w, "mul", binary_with(w, "udiv", index, per_panel), panel_bytes);
    operand within = binary_with(w, "mul", binary_with(w, "urem", index, per_panel), vector_bytes);
    return advance(w, advance(w, at->row, panel), within);
}

/* Loads the bytes of `span` vectors, and gives each lane the `lane_bytes` from its code's first.
 * `shifts` gets the bit at which each code starts. Loads are of a power of two bytes: one, if that
 * fits in the step, and otherwise two that overlap. */
static operand gather_bytes(const step_emitter *e, const slot_cursor *at, int vector, int span,
                            int lane_bytes, int *shifts)
{
    writer *w = e->w;
    int bits = at->slot->bits, lanes = span * e->lanes;
    int wanted = lanes * bits / 8, first = vector * e->lanes * bits / 8,
        step_bytes = e->vectors * e->lanes * bits / 8;
    int window = 1;
    while (window < wanted)
        window *= 2;
    bool in_two = window > step_bytes;
    window /= in_two ? 2 : 1;
    int start = (int)min64(first, step_bytes - window);
    operand address = advance_by(w, stream_address(e, at, 0), start);

    bool is_one_word = window <= 4 && lane_bytes == 4 && !in_two;
    int picks[MOST_SHUFFLED] = {0};
    for (int i = 0; i < lanes; i++) {
        int bit = 8 * (first - start) + i * bits;
        shifts[i] = is_one_word ? bit : bit % 8;
        for (int k = 0; k < lane_bytes; k++) {
            int byte = (int)min64(bit / 8 + k, first - start + wanted - 1);
            picks[i * lane_bytes + k] = byte < window ? byte : byte + 2 * window - wanted;
        }
    }
    if (is_one_word)
        return broadcast(w, resize(w, load(w, integers(0, 8 * window), address), 32), lanes);
    operand low = load(w, integers(window, 8), address);
    operand high = in_two ? load(w, low.type, advance_by(w, address, wanted - window)) : low;
    return regroup(w, shuffle(w, low, high, picks, lanes * lane_bytes), 8 * lane_bytes);
}

static operand unpack(const step_emitter *e, const slot_cursor *at, int vector)
{
    writer *w = e->w;
    int bits = at->slot->bits, shifts[MOST_LANES] = {0};
    operand codes = gather_bytes(e, at, vector, 1, bits > WIDEST_IN_FOUR_BYTES ? 8 : 4, shifts);
    codes = binary(w, "lshr", codes, constant_lanes(w, codes.type, shifts));
    return binary_with(w, "and", resize(w, codes, 32), (int64_t)low_bits(bits));
}

bool stream_has_short_load(const slot *s)
{
    return s->bits <= WIDEST_IN_TWO_BYTES || s->bits == 16;
}

operand stream_load_short(const step_emitter *e, const slot_cursor *at, int vector)
{
    writer *w = e->w;
    int bits = at->slot->bits, shifts[2 * MOST_LANES] = {0};
    if (bits == container_bits(bits))
        return resize(w, load(w, integers(2 * e->lanes, bits), stream_address(e, at, vector)), 16);
    /* AVX2 can shift 16-bit lanes by different amounts only leftward, by multiplying. */
    operand codes = gather_bytes(e, at, vector, 2, 2, shifts);
    for (int i = 0; i < codes.type.lanes; i++)
        shifts[i] = 16 - bits - shifts[i];
    codes = binary(w, "shl", codes, constant_lanes(w, codes.type, shifts));
    return binary_with(w, "lshr", codes, 16 - bits);
}

operand stream_load(const step_emitter *e, const slot_cursor *at, int vector)
{
    int bits = at->slot->bits;
    if (bits != container_bits(bits))
        return unpack(e, at, vector);
    operand codes = load(e->w, integers(e->lanes, bits), stream_address(e, at, vector));
    return bits < 32 ? resize(e->w, codes, 32) : codes;
}

/* Neighbouring lanes of `bits` bits each become one lane of twice the size, with no gap. */
static operand join_pairs(const step_emitter *e, operand codes, int bits)
{
    writer *w = e->w;
    int half = codes.type.bits;
    if (half <= 16 && bits < 15 && cpu_instruction_for(e->target, MULTIPLY_BYTES) &&
        codes.type.lanes * half % cpu_target_native_bits(e->target) == 0) {
        llvm_type joined = integers(codes.type.lanes / 2, 2 * half);
        operand weights = regroup(w, constant(w, joined, INT64_C(1) << (half + bits) | 1), half);
        return call_native(w, e->target, half == 8 ? MULTIPLY_BYTES : MULTIPLY_PAIRS,
                           (operand[]){weights, codes}, 2);
    }
    operand pairs = regroup(w, codes, 2 * half);
    operand upper = binary_with(w, "lshr", pairs, half - bits);
    if (2 * bits <= half)
        return binary_with(w, "and", binary(w, "or", pairs, upper), (int64_t)low_bits(2 * bits));
    upper = binary_with(w, "and", upper, (int64_t)(low_bits(bits) << bits));
    return binary(w, "or", binary_with(w, "and", pairs, (int64_t)low_bits(bits)), upper);
}

/* The bytes that every `stride`-th lane from `first` contributes to the stream; zeros elsewhere. */
static operand place_bytes(writer *w, operand lanes, int bits, int first, int stride)
{
    operand bytes = regroup(w, lanes, 8);
    int lane_bytes = lanes.type.bits / 8, total = lanes.type.lanes * bits / 8;
    int picks[MOST_SHUFFLED];
    for (int i = 0; i < MOST_SHUFFLED; i++)
        picks[i] = bytes.type.lanes;
    for (int i = first; i < lanes.type.lanes; i += stride)
        for (int at = i * bits / 8, k = 0; at <= ((i + 1) * bits - 1) / 8; at++, k++)
            picks[at] = i * lane_bytes + k;
    return shuffle(w, bytes, constant(w, bytes.type, 0), picks, total);
}

/* Joins lanes until each is whole bytes. If 64 bits are not enough for that, two neighbours share
 * a byte, so even and odd lanes are placed apart and then merged. */
static operand pack(const step_emitter *e, operand codes, int bits)
{
    writer *w = e->w;
    codes = resize(w, codes, bits > WIDEST_IN_FOUR_BYTES ? 64 : container_bits(bits));
    /* A lane past the matrix's edge may hold anything, which must not reach its neighbours. */
    codes = binary_with(w, "and", codes, (int64_t)low_bits(bits));
    for (bool narrow = bits < 16; narrow && bits % 8 && codes.type.bits < 64; bits *= 2)
        codes = join_pairs(e, codes, bits);
    if (bits == container_bits(bits))
        return regroup(w, resize(w, codes, bits), 8);
    if (bits % 8 == 0)
        return place_bytes(w, codes, bits, 0, 1);

    int shifts[MOST_LANES * MOST_VECTORS] = {0};
    for (int i = 0; i < codes.type.lanes; i++)
        shifts[i] = i * bits % 8;
    codes = binary(w, "shl", codes, constant_lanes(w, codes.type, shifts));
    operand even = place_bytes(w, codes, bits, 0, 2);
    return binary(w, "or", even, place_bytes(w, codes, bits, 1, 2));
}

operand unshuffle_bytes(writer *w, operand bytes, int group_bytes)
{
    int picks[MOST_LANES * MOST_VECTORS] = {0}, quarter = bytes.type.lanes / group_bytes / 4;
    for (int i = 0; i < bytes.type.lanes; i++) {
        int group = i / group_bytes;
        picks[i] = (group % quarter * 4 + group / quarter) * group_bytes + i % group_bytes;
    }
    return shuffle(w, bytes, bytes, picks, bytes.type.lanes);
}

/* Nibbles are put in order last, when there is half as much to move. */
static operand pack_shuffled(const step_emitter *e, operand codes, int bits)
{
    writer *w = e->w;
    if (bits != 4)
        return pack(e, unshuffle_bytes(w, codes, 4), bits);
    operand bytes = regroup(w, join_pairs(e, codes, bits), 8);
    int picks[MOST_LANES * MOST_VECTORS / 2] = {0};
    for (int i = 0; i < bytes.type.lanes / 2; i++)
        picks[i] = 2 * i;
    return unshuffle_bytes(w, shuffle(w, bytes, bytes, picks, bytes.type.lanes / 2), 2);
}

/* Saturation narrows four vectors in fewer steps than truncation does. */
static operand pack_step(const step_emitter *e, const operand *parts, int count, int bits)
{
    writer *w = e->w;
    if (count != MOST_VECTORS || bits > 8 || !cpu_instruction_for(e->target, PACK_WORDS))
        return pack(e, concatenate(w, parts, count), bits);
    operand halves[2];
    for (int i = 0; i < MOST_VECTORS; i += 2) {
        operand words[] = {regroup(w, parts[i], 32), regroup(w, parts[i + 1], 32)};
        halves[i / 2] = call_native(w, e->target, PACK_WORDS, words, 2);
    }
    return pack_shuffled(e, call_native(w, e->target, PACK_HALVES_UNSIGNED, halves, 2), bits);
}

static void store_pieces(writer *w, const operand *pieces, const operand *addresses, int count,
                         const char *manner)
{
    for (int i = 0; i < count; i++)
        write_line(w, "store %s, %s, %s", pieces[i].typed, addresses[i].typed, manner);
}

void stream_store(const step_emitter *e, const slot_cursor *at, const operand *parts, int count,
                  bool is_shuffled)
{
    writer *w = e->w;
    int bits = at->slot->bits;
    operand packed, addresses[MOST_VECTORS] = {0};
    if (bits != 32 && bits != 64) {
        packed = is_shuffled ? pack_shuffled(e, parts[0], bits) : pack_step(e, parts, count, bits);
        parts = &packed;
        count = 1;
    }
    for (int i = 0; i < count; i++)
        addresses[i] = stream_address(e, at, i);

    int bytes = parts[0].type.lanes * parts[0].type.bits / 8;
    if (at->slot->plane < PLANE_STORAGES || e->vectors == 1 || bytes < 16 ||
        (bytes & (bytes - 1))) {
        store_pieces(w, parts, addresses, count, "align 1");
        return;
    }
    int is_cached = branch_begin(w, compare(w, "eq", at->hint, constant(w, LLVM_I64, 0)));
    store_pieces(w, parts, addresses, count, "align 1");
    branch_else(w, is_cached);
    int is_aligned =
        branch_begin(w, compare(w, "sge", at->hint, constant(w, LLVM_I64, min64(bytes, 64))));
    store_pieces(w, parts, addresses, count,
                 text_format(w->out->memory, "align %d, !nontemporal !0", (int)min64(bytes, 64)));
    branch_else(w, is_aligned);
    store_pieces(w, parts, addresses, count, "align 16, !nontemporal !0");
    branch_end(w, is_aligned);
    branch_end(w, is_cached);
}
