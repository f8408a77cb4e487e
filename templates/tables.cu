/* A tile's scales, zero points and choices in shared memory, and the decoding that reads them. */

/* What stands for a table that a side lacks. */
struct no_table {
    static constexpr int lines = 0, sharing = 1, slots = 0, offset = 0;
    static constexpr i64 run = 0;
};

/* A word for each T::sharing lines and each block along K that a tile meets. */
template <class P, class T> struct run_table {
    static constexpr int count = T::slots * T::lines, turns = (count + P::feeders - 1) / P::feeders;
    static constexpr int own_lines = T::lines > P::feeders ? T::lines / P::feeders : 1;
    T sources[turns ? turns : 1];
    i64 lines[own_lines];
    int own_place;

    /* Lines that are eight apart lie side by side, since one thread needs them all. This only
     * permutes a line's bits. */
    static INLINE int place_of(u32 line)
    {
        return T::lines == 1   ? 0
               : T::lines < 32 ? line
                               : (line & ~31) | line % 8 * 4 | line / 8 % 4;
    }

    static INLINE u32 &entry(int buffer, int slot, int place)
    {
        return in_shared<u32>(T::offset + 4 * ((buffer * T::slots + slot) * T::lines + place));
    }

    /* Of a term in the tile that starts at k. */
    static INLINE int slot_of(i64 k, int term)
    {
        if constexpr (T::slots <= 1)
            return 0;
        else if constexpr (P::depth % T::run == 0)
            return (u32)term / (u32)T::run;
        else
            return (int)(block_of<T::run>(k + term) - block_of<T::run>(k));
    }

    /* Whether a term's entry may differ from those before it, in a span that starts at a multiple
     * of its own length. */
    template <int SPAN> static INLINE bool starts_anew(int term)
    {
        constexpr i64 run = T::run ? T::run : SPAN;
        return term == 0 || (run % SPAN != 0 && (SPAN % run != 0 || term % run == 0));
    }

    /* A line past the last gets that one's entries. */
    INLINE void begin(const span &s, u32 thread)
    {
        if constexpr (count != 0) {
            UNROLL for (int i = 0; i < own_lines; i++) lines[i] =
                pinned(s.first +
                       lesser<int>((i * P::feeders + thread) % T::lines * T::sharing, s.lines - 1));
            own_place = pinned<int>(thread / T::lines * T::lines + place_of(thread % T::lines));
        }
    }

    template <bool IS_WHOLE>
    INLINE patch patch_at(const span &s, int tile, u32 thread, int turn) const
    {
        i64 block = block_of<T::run>((u64)(u32)tile * P::depth) +
                    (turn * P::feeders + thread) / T::lines % T::slots;
        bool is_within = IS_WHOLE && (T::slots == 1 || T::slots * T::run == P::depth);
        return {lines[turn % own_lines], block, 1, is_within || block * T::run < s.depth};
    }

    template <bool IS_WHOLE, class ARGUMENTS>
    INLINE void fetch(const ARGUMENTS &a, const span &s, int tile, u32 thread)
    {
        if constexpr (count != 0) {
            UNROLL for (int turn = 0; turn < turns; turn++) sources[turn].fetch(
                a, patch_at<IS_WHOLE>(s, tile, thread, turn));
        }
    }

    /* It shows each entry to `look`. Those past the end of K are never used, unless K is 0. */
    template <class ARGUMENTS, class F>
    INLINE void deliver(const ARGUMENTS &a, const span &s, int tile, u32 thread, int buffer, F look)
    {
        if constexpr (count != 0) {
            UNROLL for (int turn = 0; turn < turns; turn++)
            {
                u32 word = sources[turn].decode(a, patch_at<false>(s, tile, thread, turn));
                word = T::neutral && s.depth == 0 ? T::neutral : word;
                if (turn * P::feeders + thread < count)
                    entry(buffer, 0, turn * P::feeders + own_place) = word;
                look(word);
            }
        }
    }
};

/* Where the tables of one term are. */
template <class P> struct table_place {
    int buffer;
    i64 k;
    int term;

    /* Of a thread's first line plus a constant, which have no bit in common. */
    template <class T> INLINE u32 read(u32 first, u32 further, u32 otherwise) const
    {
        typedef run_table<P, T> R;
        if constexpr (T::slots != 0)
            return R::entry(buffer, R::slot_of(k, term),
                            R::place_of(first / T::sharing) + R::place_of(further / T::sharing));
        else
            return otherwise;
    }
};

/* A thread's fragments of a held side, whose codes become the instruction's operand in its own
 * registers. It has two lines of each of DOWN squares. */
template <class P, int DOWN, int LINE_STEP> struct fragment_decoder {
    typedef typename P::x X;
    u32 folds[2 * DOWN], zeros[2 * DOWN], choices[2 * DOWN];

    template <class T, int SPAN>
    static INLINE void refresh(u32 *kept, table_place<P> at, u32 first_line)
    {
        if (run_table<P, T>::template starts_anew<SPAN>(at.term % SPAN))
            UNROLL for (int i = 0; i < 2 * DOWN; i++) kept[i] =
                at.template read<T>(first_line, i / 2 * LINE_STEP + i % 2 * 8, 0);
    }

    /* One step of a span. If it is usual, its scales are too, and its tile lies wholly within K. */
    template <bool IS_USUAL, int SPAN, class CODES>
    INLINE void decode(u32 (*to)[4], table_place<P> at, u32 first_line, i64 depth, CODES codes,
                       u32 &doubts)
    {
        refresh<typename X::folds, SPAN>(folds, at, first_line);
        refresh<typename X::zeros, SPAN>(zeros, at, first_line);
        refresh<typename X::choices, SPAN>(choices, at, first_line);
        int left = (int)lesser<i64>(depth - at.k, P::depth) - at.term - threadIdx.x % 4 * 2;
        UNROLL for (int i = 0; i < DOWN; i++) UNROLL for (int r = 0; r < 4; r++)
        {
            int own = 2 * i + r % 2;
            placed_codes two = codes(i * LINE_STEP + r % 2 * 8, r / 2 * 8);
            to[i][r] = X::template decode_pair<IS_USUAL>(two.word, two.place, folds[own],
                                                         zeros[own], choices[own], doubts);
            to[i][r] &= IS_USUAL ? ALL_LANES : elements_before<16>(left - r / 2 * 8);
        }
    }
};
