/* The GEMM skeleton for few rows. B is prepacked, and is the instruction's x: it is decoded on its
 * way from each thread's own bytes. Each warp has one slab of each tile.
 *
 * All of K for each tile of the result in turn makes one line, and each thread block takes a stripe
 * of that. Of the blocks that share a tile, the last to finish adds their totals in a fixed order.
 */

template <class P> struct lines_in_slab {
    typedef warp_part<P> W;
    typedef typename P::b S;
    static_assert(W::x_lines == SLAB_LINES && P::depth == SLAB_TERMS, "a warp takes whole slabs");

    static INLINE int own_place(int stage, int piece)
    {
        return S::ring + stage * S::ring_bytes + (piece * P::threads + (int)threadIdx.x) * 16;
    }

    struct b_feed {
        const u8 *start;
        int has_slabs;

        template <class ARGUMENTS> INLINE void begin(const ARGUMENTS &a, const span &s, u32 thread)
        {
            start = pinned(slab_of<S::code_bits>(a.planes[S::plane], s.first + W::first_x(), 0) +
                           thread % 32 * 16);
            has_slabs = pinned<int>(W::first_x() < s.lines && s.depth > 0);
        }

        template <class ARGUMENTS>
        INLINE void request(const ARGUMENTS &, const span &, u32 tile, u32, int stage)
        {
            UNROLL for (int i = 0; i < S::code_bits; i++) copy_async_if<16>(
                has_slabs, own_place(stage, i), start + (u64)tile * (512 * S::code_bits) + 512 * i);
        }

        template <class... ANY> INLINE void fetch(const ANY &...)
        {
        }
        template <class... ANY> INLINE void deliver(const ANY &...)
        {
        }
    };

    int stage;
    u32 words[4 * S::code_bits];
    fragment_decoder<P, SLAB_LINES / 16, 16> decoder;

    /* A rolled loop cannot choose among registers. */
    INLINE u32 operator[](int word) const
    {
        return in_shared<u32>(own_place(stage, word / 4) + word % 4 * 4);
    }

    template <bool IS_USUAL>
    INLINE void load(u32 (*to)[4], table_place<P> at, i64 depth, u32 &doubts)
    {
        UNROLL for (int i = 0; i < S::code_bits; i++) if (IS_USUAL && at.term == 0)
            load_words<16>(own_place(stage, i), words + 4 * i);
        auto codes = [&](int line, int term) {
            int pair = slab_pair(at.term / 16, line, term);
            return IS_USUAL ? pair_in<S::code_bits, S::highest_place>(words, pair)
                            : pair_in<S::code_bits, 0>(*this, pair);
        };
        decoder.template decode<IS_USUAL, IS_USUAL ? SLAB_TERMS : 16>(
            to, at, W::first_x() + threadIdx.x % 32 / 4, depth, codes, doubts);
    }
};

/* The kernel's last argument. Each block has a counter, and room for the totals of two tiles. */
struct stripes {
    u64 *counters;
    u8 *totals;
    u64 mark;   /* Random, but for its low byte of zeros. */
    u32 length; /* In tiles of K. */
};

constexpr u32 DOUBTED = 128;

/* Returns how many have come, with this one, plus DOUBTED if any had doubts. A counter without the
 * mark counts as 0 and the last to come takes the mark away, so the host need not clear it. */
INLINE u32 count_in(u64 *counter, u64 mark, u32 all, bool has_doubts)
{
    ROLLED for (u64 seen = *(volatile u64 *)counter;;)
    {
        u32 state = ((seen ^ mark) >> 8 ? 1 : (u32)seen % 256 + 1) | has_doubts * DOUBTED;
        u64 found = atomicCAS(counter, seen, state % DOUBTED == all ? 0 : mark + state);
        if (found == seen)
            return state;
        seen = found;
    }
}

/* Returns whether this block came last, and so has the tile's totals and doubts. */
template <class P>
INLINE bool join_stripes(const stripes &s, int rows, u32 start, u32 end, u32 &doubts)
{
    typedef several<typename P::total, 16 / sizeof(typename P::total)> piece;
    constexpr int across = P::pitch * sizeof(typename P::total) / 16;
    const u32 first = start / s.length, all = (end - 1) / s.length - first + 1;
    auto left_by = [&](u32 block) {
        return (piece *)s.totals +
               (u64)(2 * block + (block * s.length < start)) * (P::y::lines * across);
    };
    poll<P::threads> in_doubt{P::last_poll};
    in_doubt.answer(threadIdx.x, doubts);
    __syncthreads();
    const bool has_doubts = in_doubt.has_yes();
    ROLLED for (int i = threadIdx.x; i < rows * across; i += P::threads) left_by(blockIdx.x)[i] =
        in_shared<piece>(16 * i);
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        in_shared<u32>(P::tally) = count_in(s.counters + first, s.mark, all, has_doubts);
        __threadfence();
    }
    __syncthreads();
    doubts = in_shared<u32>(P::tally) & DOUBTED;
    if (in_shared<u32>(P::tally) % DOUBTED != all)
        return false;
    ROLLED for (int i = threadIdx.x; i < rows * across; i += P::threads)
    {
        piece sum = left_by(first)[i];
        _Pragma("unroll 4") for (u32 block = first + 1; block < first + all; block++)
        {
            piece next = left_by(block)[i];
            UNROLL for (int k = 0; k < 16 / sizeof *sum.of; k++) sum.of[k] += next.of[k];
        }
        in_shared<piece>(16 * i) = sum;
    }
    return true;
}

template <class P, class ARGUMENTS, class F>
INLINE void multiply_in_stripes(const ARGUMENTS &a, const stripes &s, F finish)
{
    const tile_grid<P> grid{a.size};
    const u32 deep = count_tiles<P>(a.size.depth);
    const u32 end = lesser((blockIdx.x + 1) * s.length, grid.down * grid.across * deep);
    ROLLED for (u32 from = blockIdx.x * s.length, to = 0; from < end; from = to)
    {
        const u32 start = from / deep * deep;
        const region r = grid.at(from / deep);
        to = lesser(start + deep, end);
        u32 doubts = multiply_tiles<P, lines_in_slab<P>>(a, r, pinned<int>(from - start),
                                                         pinned<int>(to - start));
        if (to - from == deep || join_stripes<P>(s, (int)r.rows, start, start + deep, doubts)) {
            finish_totals<P>(a, r, doubts);
            finish(r);
        }
        __syncthreads();
    }
}
