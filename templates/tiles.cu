/* How the tensor-core skeletons lay operands out in shared memory. Lines are A's rows or
 * B's columns, and a tile is P::depth terms of each.
 *
 * P is generated, as codegen/cuda/mma.h describes. It has the sizes, the places in shared memory,
 * the instruction, and for each of the sides `a` and `b` the code that decodes it. Of those two,
 * `x` is the instruction's first operand and `y` its second. */

/* The lines that a thread block has of one operand. */
struct span {
    i64 first, whole, depth;
    int lines;
};

template <class P> INLINE int count_whole_tiles(i64 depth)
{
    return (int)((u64)depth / P::depth);
}

/* A tile is cut into strips of 128 bytes, and those into pieces of 16 that each row takes in
 * another order. No eight rows of a piece then share a bank. Tensor maps and wgmma know it too. */
template <int ROWS> INLINE u32 place_in_tile(u32 row, u32 byte)
{
    return byte / 128 * (128 * ROWS) + 128 * row + (byte % 128 ^ row % 8 * 16);
}

template <int BYTES> INLINE void store_words(int offset, const u32 *words)
{
    runs<tiling<1, BYTES>, 8, false, BYTES>::store_piece(shared_memory + offset, words, 0);
}

template <int BYTES> INLINE void load_words(int offset, u32 *words)
{
    runs<tiling<1, BYTES>, 8, false, BYTES>::load_piece(shared_memory + offset, words, 0);
}

/* The bits of a word's elements that lie before the given one. */
template <int BITS> INLINE u32 elements_before(int end)
{
    return end <= 0 ? 0 : end >= 32 / BITS ? ALL_LANES : (1u << end * BITS) - 1;
}

/* Neighbours in a run, each at the bottom of its half. Above them may be anything. */
template <int BITS> INLINE u32 neighbours_in(const u32 *words, int first)
{
    u32 shifted[2];
    int bytes[2];
    UNROLL for (int i = 0; i < 2; i++)
    {
        int bit = (first + i) * BITS;
        const u32 *word = words + bit / 32;
        shifted[i] =
            bit % 32 + BITS > 32 ? __funnelshift_r(word[0], word[1], bit % 8) : word[0] >> bit % 8;
        bytes[i] = bit % 32 / 8;
    }
    return __byte_perm(shifted[0], shifted[1], bytes[0] * 0x11 + (bytes[1] + 4) * 0x1100);
}

#define FOR_WORDS(L, BITS, h, w) \
    UNROLL for (int h = 0; h < L::rows; h++) UNROLL for (int w = 0; w < L::columns; w += 32 / BITS)

template <class CELLS> INLINE u32 four_bytes(CELLS &codes, int h, int w)
{
    return __byte_perm(__byte_perm(codes.at(h, w), codes.at(h, w + 1), 0x40),
                       __byte_perm(codes.at(h, w + 2), codes.at(h, w + 3), 0x40), 0x5410);
}
