/* The counter-based generator behind stochastic rounding. docs/numerics.md defines it, and users'
 * results depend on every constant here: it must never change. */
#include "ir/arithmetic.h"

uint64_t draw_keys(uint64_t seed)
{
    /* SplitMix64, so that neighbouring seeds give unrelated keys. */
    uint64_t keys = seed + UINT64_C(0x9e3779b97f4a7c15);
    keys = (keys ^ (keys >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    keys = (keys ^ (keys >> 27)) * UINT64_C(0x94d049bb133111eb);
    return keys ^ (keys >> 31);
}

static lane xor_high_bits(lane_program *l, lane word, int shift)
{
    return lane_binary(l, LANE_XOR, word, lane_with(l, LANE_SHR, word, shift));
}

/* The constants are those of Chris Wellons's lowbias32. */
static lane mix(lane_program *l, lane word)
{
    word = lane_with(l, LANE_MUL, xor_high_bits(l, word, 16), 0x7feb352d);
    word = lane_with(l, LANE_MUL, xor_high_bits(l, word, 15), 0x846ca68b);
    return xor_high_bits(l, word, 16);
}

static lane keyed(lane_program *l, lane_op half, int key, bool flipped)
{
    return lane_binary(l, LANE_ADD, lane_leaf(l, half, TYPE_I32, flipped),
                       lane_leaf(l, LANE_ARGUMENT, TYPE_I32, (uint64_t)key));
}

lane lane_draw(lane_program *l, int bits, const cast_input *input)
{
    lane first = mix(l, keyed(l, LANE_INDEX_LOW, WORD_KEY_LOW, input->flipped));
    lane high = keyed(l, LANE_INDEX_HIGH, WORD_KEY_HIGH, input->flipped);
    if (input->step)
        high =
            lane_binary(l, LANE_ADD, high,
                        lane_with(l, LANE_MUL, lane_with(l, LANE_ADD, input->step, 1), 0x9e3779b9));
    lane second = mix(l, lane_binary(l, LANE_XOR, first, high));
    /* Either round alone is a permutation, which never repeats a value as chance would. */
    return lane_with(l, LANE_SHR, lane_binary(l, LANE_ADD, first, second), 32 - bits);
}
