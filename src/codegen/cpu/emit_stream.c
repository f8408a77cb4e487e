/* Vectors of codes to and from bit streams of any width. No access leaves the step's own bytes. */
#include "codegen/cpu/emit.h"

#include "base/numbers.h"

/* With more bits than this, a code that starts late in a byte can touch five bytes. */
enum { WIDEST_IN_FOUR_BYTES = 25 };

operand stream_address(const step_emitter *e, const slot_cursor *at, int vector)
{
    writer *w = e->w;
    int64_t vector_bytes = e->lanes * at->slot->bits / 8;
    if (at->slot->access != ACCESS_PANELS) {
        operand start = binary_with(w, "mul", e->step, vector_bytes * e->vectors);
        return advance_by(w, advance(w, at->row, start), vector_bytes * vector);
    }
    const gemm_schedule *s = &e->gemm->schedule;
    int64_t per_panel = s->tile_columns / e->lanes;
    int64_t panel_bytes = per_panel * vector_bytes * s->depth;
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

/* Loads a window of a power of two bytes, gives each lane the bytes of its code, and shifts. */
static operand unpack(const step_emitter *e, const slot_cursor *at, int vector)
{
    writer *w = e->w;
    int bits = at->slot->bits, vector_bytes = e->lanes * bits / 8;
    int window = 1;
    while (window < vector_bytes)
        window *= 2;
    int start = (int)min64((int64_t)vector * vector_bytes, e->vectors * vector_bytes - window);
    int first_bit = 8 * (vector * vector_bytes - start);
    operand address = advance_by(w, stream_address(e, at, 0), start);

    int lane_bytes = bits > WIDEST_IN_FOUR_BYTES ? 8 : 4;
    int picks[MOST_SHUFFLED] = {0}, shifts[MOST_LANES] = {0};
    for (int i = 0; i < e->lanes; i++) {
        int bit = first_bit + i * bits;
        shifts[i] = window <= lane_bytes ? bit : bit % 8;
        for (int k = 0; k < lane_bytes; k++)
            picks[i * lane_bytes + k] = (int)min64(bit / 8 + k, window - 1);
    }
    operand codes;
    if (window <= lane_bytes) {
        codes = broadcast(w, resize(w, load(w, integers(0, 8 * window), address), 32), e->lanes);
    } else {
        operand bytes = load(w, integers(window, 8), address);
        codes = regroup(w, shuffle(w, bytes, bytes, picks, e->lanes * lane_bytes), 8 * lane_bytes);
    }
    codes = binary(w, "lshr", codes, constant_lanes(w, codes.type, shifts));
    return binary_with(w, "and", resize(w, codes, 32), (int64_t)low_bits(bits));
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
static operand join_pairs(writer *w, operand codes, int bits)
{
    int half = codes.type.bits;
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
static operand pack(writer *w, operand codes, int bits)
{
    codes = resize(w, codes, bits > WIDEST_IN_FOUR_BYTES ? 64 : container_bits(bits));
    for (bool narrow = bits < 16; narrow && bits % 8 && codes.type.bits < 64; bits *= 2)
        codes = join_pairs(w, codes, bits);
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

static void store_pieces(writer *w, const operand *pieces, const operand *addresses, int count,
                         const char *manner)
{
    for (int i = 0; i < count; i++)
        write_line(w, "store %s, %s, %s", pieces[i].typed, addresses[i].typed, manner);
}

void stream_store(const step_emitter *e, const slot_cursor *at, const operand *vectors)
{
    writer *w = e->w;
    int bits = at->slot->bits;
    int count = bits == 32 || bits == 64 ? e->vectors : 1;
    operand pieces[MOST_VECTORS], addresses[MOST_VECTORS];
    for (int i = 0; i < count; i++) {
        pieces[i] = bits == 32 || bits == 64 ? vectors[i]
                                             : pack(w, concatenate(w, vectors, e->vectors), bits);
        addresses[i] = stream_address(e, at, i);
    }

    bool may_bypass = at->slot->plane >= PLANE_STORAGES && e->vectors > 1 &&
                      bits == container_bits(bits);
    if (!may_bypass) {
        store_pieces(w, pieces, addresses, count, "align 1");
        return;
    }
    int bypasses = branch_begin(w, compare(w, "ne", at->hint, constant(w, LLVM_I64, 0)));
    store_pieces(w, pieces, addresses, count, "align 16, !nontemporal !0");
    branch_else(w, bypasses);
    store_pieces(w, pieces, addresses, count, "align 1");
    branch_end(w, bypasses);
}
