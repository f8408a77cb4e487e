/* Weights in the order of the narrow skeleton's fragments. A slab has 32 lines and 128 terms, and
 * a plane's row is the slabs of 32 lines. Each lane has 64 pairs of neighbours along K: the first
 * of each in the low halves of its words, as a bit stream, and the second in the high halves. The
 * lanes take turns with 16 bytes. */

constexpr int SLAB_LINES = 32, SLAB_TERMS = 128;

/* In the order in which a warp needs them. */
__device__ constexpr int slab_pair(int step, int line, int term)
{
    return (step * SLAB_LINES / 8 + line / 8) * 2 + term / 8;
}

template <int BITS> INLINE u8 *slab_of(const plane &p, i64 line, i64 k)
{
    return p.data + (u64)line / SLAB_LINES * p.row_stride +
           (u64)k / SLAB_TERMS * (SLAB_LINES * SLAB_TERMS * BITS / 8);
}

/* A code in each half, so many bits from its bottom. The other bits may be anything. */
struct placed_codes {
    u32 word;
    int place;
};

template <int BITS, int HIGHEST_PLACE, class WORDS>
INLINE placed_codes pair_in(const WORDS &words, int pair)
{
    int word = pair * BITS / 16, shift = pair * BITS % 16,
        place = shift % 8 <= HIGHEST_PLACE ? shift % 8 : 0;
    u32 kept = (0xffff >> shift) * 0x10001u;
    if (shift + BITS <= 16)
        return {words[word] >> shift - place, place};
    return {(words[word] >> shift & kept) | (words[word + 1] << (16 - shift) & ~kept), 0};
}

/* For all other kernels, an entry at a time. The column stride counts the lines to skip, and stores
 * need a plane of zeros. */
template <int BITS, bool ACROSS> struct slab_grid {
    const plane &p;

    /* Visits the one or two halves that hold the code, with its place in each. */
    template <class F> INLINE void visit_halves(i64 row, i64 column, F visit) const
    {
        i64 line = p.column_stride + (ACROSS ? column : row), k = ACROSS ? row : column;
        int own = (int)line & (SLAB_LINES - 1), term = (int)k & (SLAB_TERMS - 1);
        int bit = slab_pair(term / 16, own, term % 16) * BITS;
        u32 *first = (u32 *)slab_of<BITS>(p, line, k) + (own % 8 * 4 + term % 8 / 2) * 4;
        UNROLL for (int i = 0; i < (16 % BITS ? 2 : 1); i++)
        {
            int word = bit / 16 + i;
            if (16 * word < bit + BITS)
                visit(first + word / 4 * 128 + word % 4, term % 2 * 16, 16 * i, bit % 16);
        }
    }

    INLINE u32 load(i64 row, i64 column) const
    {
        u32 code = 0;
        visit_halves(row, column, [&](const u32 *word, int half, int up, int down) {
            code |= (*word >> half & 0xffff) << up >> down;
        });
        return code & ((1 << BITS) - 1);
    }

    INLINE void store(i64 row, i64 column, u32 code) const
    {
        visit_halves(row, column, [&](u32 *word, int half, int down, int up) {
            atomicOr(word, (code << up >> down & 0xffff) << half);
        });
    }
};

/* Their scales, and other planes of whole bytes. A row has the entries of a slab's lines for each
 * block in turn. */
template <int BITS, bool ACROSS> struct strip_grid {
    typedef typename holder<BITS>::entry entry;
    const plane &p;

    INLINE entry &at(i64 row, i64 column) const
    {
        u64 line = p.column_stride + (ACROSS ? column : row);
        entry *own = (entry *)(p.data + line / SLAB_LINES * p.row_stride) + line % SLAB_LINES;
        return own[(ACROSS ? row : column) * SLAB_LINES];
    }

    INLINE u32 load(i64 row, i64 column) const
    {
        return at(row, column);
    }

    INLINE void store(i64 row, i64 column, u32 code) const
    {
        at(row, column) = code;
    }
};
