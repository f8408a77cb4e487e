/* Operands on their way into shared memory, for the tensor-core skeletons. Lines are A's rows or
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

/* Sixteen lines of one step. The instruction wants x's registers by lines first, and y's by terms.
 */
template <class P, class S, bool TERMS_FIRST>
INLINE void load_fragments(u32 *to, int stage, int buffer, int line, int term)
{
    u32 lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
    u32 down = 8 * (TERMS_FIRST ? second : first), byte = 16 * (TERMS_FIRST ? first : second);
    u32 start = shared_address(S::tiles + (S::is_direct ? stage : buffer) * S::tile_bytes),
        passed = term * P::bits / 8;
    if constexpr (S::is_along_k)
        load_matrices<false>(
            to, (start + place_in_tile<S::lines>(down + lane % 8, byte) ^ passed % 128) +
                    128 * (line + passed / 128 * S::lines));
    else
        load_matrices<true>(
            to, start + place_in_tile<P::depth>(term + byte / 2 + lane % 8, 2 * (line + down)));
}

/* Codes that the tensor cores take as they are go straight to their place in a tile, and held ones
 * to rows of S::pitch bytes. Others wait in a ring, where each thread has bytes of its own, until
 * that thread decodes them. */
template <class P, class S> struct tile_feed {
    typedef typename S::panel::L L;
    static constexpr int tile_rows = S::is_along_k ? S::lines : P::depth;
    static constexpr int across = (S::is_along_k ? P::depth : S::lines) / L::columns;
    static constexpr int down = P::feeders / across * L::rows,
                         turns = (tile_rows + down - 1) / down;
    static_assert(P::feeders % across == 0, "a thread keeps its columns from turn to turn");
    typename S::panel sources[turns];
    const u8 *start; /* Of the thread's codes in the first tile. */
    int quick_tiles; /* So many are whole, and can be copied in pieces. */
    int rows_left,
        first_place; /* From the thread's first row on; and that row's in the first stage. */

    /* Held rows that are copied together lie so far apart that they fill the banks. */
    static INLINE int own_row(u32 thread, int turn)
    {
        u32 row = thread / across;
        if constexpr (S::is_held)
            row = (row & ~7) | row % (8 / across) * across | row % 8 / (8 / across);
        return turn * down + row * L::rows;
    }

    static INLINE int own_column(u32 thread)
    {
        return thread % across * L::columns;
    }

    static INLINE bool has_turn(u32 thread, int turn)
    {
        return tile_rows % down == 0 || own_row(thread, turn) < tile_rows;
    }

    static INLINE patch patch_at(const span &s, i64 k, u32 thread, int turn)
    {
        patch all = {s.first, k,      s.lines, (int)lesser<i64>(s.depth - k, P::depth),
                     s.whole, s.depth};
        patch at = all.turned<!S::is_along_k>();
        int row = own_row(thread, turn), column = own_column(thread);
        return {at.row + row,        at.column + column, at.rows - row,
                at.columns - column, at.whole_rows,      at.whole_columns};
    }

    static INLINE u32 place_of(u32 thread, int buffer, int row, int byte)
    {
        return S::tiles + buffer * S::tile_bytes +
               place_in_tile<tile_rows>(row, own_column(thread) * P::bits / 8 + byte);
    }

    /* Visits the pieces of a patch's runs, with the place where each waits. */
    template <class RUNS, class F>
    INLINE void visit_pieces(u32 thread, int turn, int stage, F visit) const
    {
        constexpr int unit = RUNS::piece < 4 ? 4 : RUNS::piece,
                      pieces = (RUNS::bytes + unit - 1) / unit;
        UNROLL for (int run = 0; run < RUNS::count; run++) UNROLL for (int i = 0; i < pieces; i++)
            visit(run, i * unit,
                  S::is_held || (S::is_direct && down % 8 == 0)
                      ? stage * S::tile_bytes + turn * down * (S::is_held ? S::pitch : 128) +
                            first_place + i * unit
                  : S::is_direct
                      ? place_of(thread, stage, own_row(thread, turn), i * unit)
                      : S::ring + stage * S::ring_bytes +
                            (((turn * RUNS::count + run) * pieces + i) * P::feeders + thread) *
                                unit);
    }

    /* Past the end of K both sides must be zero, since anything else could be NaN. */
    template <class WORDS> static INLINE void clear_outside(WORDS &words, const patch &at)
    {
        FOR_WORDS(L, P::bits, h, w)
        words[h][w * P::bits / 32] &= h < at.rows ? elements_before<P::bits>(at.columns - w) : 0;
    }

    template <class RUNS> static INLINE patch in_whole_tile(const span &s, u32 thread, int turn)
    {
        return patch_at({s.first, s.whole, P::depth, s.lines}, 0, thread, turn)
            .template turned<RUNS::is_across>();
    }

    template <class ARGUMENTS> INLINE void begin(const ARGUMENTS &a, const span &s, u32 thread)
    {
        if constexpr (S::is_copied) {
            typedef typename S::panel::copied RUNS;
            const plane &p = a.planes[S::plane];
            start = pinned(RUNS::start(p, in_whole_tile<RUNS>(s, thread, 0)));
            quick_tiles = pinned(RUNS::is_dense(p) && is_aligned<RUNS::piece>(p)
                                     ? count_whole_tiles<P>(s.depth)
                                     : 0);
            rows_left = pinned(s.lines - own_row(thread, 0));
            first_place = pinned(S::is_held ? S::tiles + own_row(thread, 0) * S::pitch +
                                                  own_column(thread) / 8 * RUNS::bits
                                            : (int)place_of(thread, 0, own_row(thread, 0), 0));
        }
    }

    template <class RUNS>
    INLINE void request_quickly(const plane &p, const span &s, u32 tile, u32 thread, int stage)
    {
        constexpr bool runs_along_k = S::is_along_k != RUNS::is_across;
        const u8 *first = start + (runs_along_k ? (u64)tile * (P::depth / 8 * RUNS::bits)
                                                : tile * p.row_stride * P::depth);
        /* Where tensor maps usually do this, few registers are left for it. */
        _Pragma("unroll (S::is_direct && P::feeder_registers ? 1 : turns)") for (int turn = 0;
                                                                                 turn < turns;
                                                                                 turn++)
        {
            patch at = in_whole_tile<RUNS>(s, thread, turn);
            int bytes = (greater(at.columns, 0) * RUNS::bits + 7) / 8;
            if (has_turn(thread, turn))
                visit_pieces<RUNS>(thread, turn, stage, [&](int run, int byte, u32 place) {
                    const u8 *from = first + run * p.row_stride + byte;
                    if constexpr (runs_along_k)
                        copy_async_if<RUNS::piece>(
                            S::is_along_k ? turn * down < rows_left : run < at.rows, place, from);
                    else
                        copy_async<RUNS::piece>(place, from,
                                                lesser(greater(bytes - byte, 0), RUNS::piece));
                });
            first += RUNS::is_across ? down / 8 * RUNS::bits : down * p.row_stride;
        }
    }

    template <class RUNS>
    INLINE void request_runs(const plane &p, const span &s, int tile, u32 thread, int stage)
    {
        /* Tensor maps take such aligned rows, and their feeders have few registers to spare. */
        constexpr bool is_mapped = S::is_direct && P::feeder_registers && RUNS::piece == 16;
        if constexpr (RUNS::piece >= 4 && !is_mapped) {
            if (tile < quick_tiles)
                return request_quickly<RUNS>(p, s, tile, thread, stage);
        }
        RARE;
        ROLLED for (int turn = 0; turn < turns && has_turn(thread, turn); turn++)
        {
            RUNS codes;
            patch at = patch_at(s, (i64)tile * P::depth, thread, turn);
            codes.load(p, at);
            if constexpr (S::is_direct)
                clear_outside(codes.words, at);
            visit_pieces<RUNS>(thread, turn, stage, [&](int run, int byte, u32 place) {
                store_words<(RUNS::piece < 4 ? 4 : RUNS::piece)>(place,
                                                                 &codes.words[run][byte / 4]);
            });
        }
    }

    template <class ARGUMENTS>
    INLINE void request(const ARGUMENTS &a, const span &s, int tile, u32 thread, int stage)
    {
        if constexpr (S::is_copied)
            request_runs<typename S::panel::copied>(a.planes[S::plane], s, tile, thread, stage);
    }

    template <class ARGUMENTS>
    INLINE void fetch(const ARGUMENTS &a, const span &s, i64 k, u32 thread)
    {
        UNROLL for (int turn = 0; turn < turns; turn++) sources[turn].fetch(
            a, patch_at(s, k, thread, turn));
    }

    template <class RUNS> INLINE void take_runs(RUNS &codes, u32 thread, int turn, int stage)
    {
        visit_pieces<RUNS>(thread, turn, stage, [&](int run, int byte, u32 place) {
            load_words<(RUNS::piece < 4 ? 4 : RUNS::piece)>(place, &codes.words[run][byte / 4]);
        });
    }

    template <class ARGUMENTS>
    INLINE void deliver(const ARGUMENTS &a, const span &s, i64 k, u32 thread, int stage, int buffer,
                        u32 &doubts)
    {
        if constexpr (!S::is_direct && !S::is_held) {
            constexpr int bytes = L::columns * P::bits / 8, piece = bytes < 16 ? bytes : 16;
            UNROLL for (int turn = 0; turn < turns; turn++)
            {
                if (!has_turn(thread, turn))
                    continue;
                patch at = patch_at(s, k, thread, turn);
                if constexpr (S::is_copied)
                    take_runs(sources[turn].codes(), thread, turn, stage);
                u32 words[L::rows][bytes / 4];
                sources[turn].decode(a, at, words, doubts);
                if (s.depth - k < P::depth) {
                    RARE;
                    clear_outside(words, at);
                }
                UNROLL for (int h = 0; h < L::rows; h++)
                    UNROLL for (int i = 0; i < bytes; i += piece) store_words<piece>(
                        place_of(thread, buffer, own_row(thread, turn) + h, i), &words[h][i / 4]);
            }
        }
    }
};

/* Whether a product of two such numbers is sure to be a normal f32. */
__device__ constexpr bool is_in_range(f32 scale)
{
    return (scale >= 0x1p-60f && scale <= 0x1p60f) || (scale <= -0x1p-60f && scale >= -0x1p60f);
}

/* One operand: its elements, and its tables. */
template <class P, class S, class ELEMENTS> struct side_feed {
    span s;
    ELEMENTS elements;
    run_table<P, typename S::scales> scales;
    run_table<P, typename S::zeros> zeros;
    run_table<P, typename S::folds> folds;
    run_table<P, typename S::choices> choices;

    template <class ARGUMENTS> INLINE void begin(const ARGUMENTS &a, span own, u32 thread)
    {
        s = own;
        elements.begin(a, s, thread);
        scales.begin(s, thread);
        zeros.begin(s, thread);
        folds.begin(s, thread);
        choices.begin(s, thread);
    }

    template <bool IS_WHOLE, class ARGUMENTS>
    INLINE void fetch_tables(const ARGUMENTS &a, int tile, u32 thread)
    {
        scales.template fetch<IS_WHOLE>(a, s, tile, thread);
        zeros.template fetch<IS_WHOLE>(a, s, tile, thread);
        folds.template fetch<IS_WHOLE>(a, s, tile, thread);
        choices.template fetch<IS_WHOLE>(a, s, tile, thread);
    }

    template <class ARGUMENTS> INLINE void fetch(const ARGUMENTS &a, int tile, u32 thread)
    {
        elements.fetch(a, s, (i64)tile * P::depth, thread);
        if constexpr (S::scales::slots + S::zeros::slots + S::folds::slots + S::choices::slots !=
                      0) {
            if (tile < count_whole_tiles<P>(s.depth))
                return fetch_tables<true>(a, tile, thread);
            RARE;
            fetch_tables<false>(a, tile, thread);
        }
    }

    /* Returns whether its scales are all usual. */
    template <class ARGUMENTS>
    INLINE bool deliver(const ARGUMENTS &a, int tile, u32 thread, int stage, int buffer,
                        u32 &doubts)
    {
        bool are_usual = !P::checks_scales || S::scales::slots || is_in_range(S::gain);
        elements.deliver(a, s, (i64)tile * P::depth, thread, stage, buffer, doubts);
        scales.deliver(a, s, tile, thread, buffer, [&](u32 bits) {
            are_usual &= !P::checks_scales || is_in_range(__uint_as_float(bits) * S::gain);
        });
        folds.deliver(a, s, tile, thread, buffer, [&](u32 pair) {
            are_usual &= (pair & 0x7fff) - S::least_fold < S::end_fold - S::least_fold;
        });
        zeros.deliver(a, s, tile, thread, buffer, [](u32) {});
        choices.deliver(a, s, tile, thread, buffer, [](u32) {});
        return are_usual;
    }
};

/* Each warp leaves a word, so that after a barrier any whole warp can ask whether any thread said
 * yes. */
template <int THREADS> struct poll {
    u32 offset;

    INLINE void answer(u32 thread, bool yes) const
    {
        bool any = __any_sync(ALL_LANES, yes);
        if (thread % 32 == 0)
            in_shared<u32>(offset + thread / 32 * 4) = any;
    }

    INLINE bool has_yes() const
    {
        return __any_sync(ALL_LANES, in_shared<u32>(offset + threadIdx.x % (THREADS / 32) * 4));
    }
};

template <class P> INLINE poll<P::feeders> unusual_scales(int buffer)
{
    return {(u32)(P::polls + buffer * P::feeders / 8)};
}

template <class P> INLINE bool has_usual_scales(int buffer)
{
    return !P::polls_scales || !unusual_scales<P>(buffer).has_yes();
}

/* A tile goes through three steps, each further ahead of the products than the next: its copies are
 * requested, its grids are fetched into registers, and all is delivered to shared memory. */
template <class P, class RIGHT> struct feed {
    u32 thread;
    side_feed<P, typename P::a, tile_feed<P, typename P::a>> left;
    side_feed<P, typename P::b, RIGHT> right;
    u32 doubts = 0; /* Not 0 if some value may have been too small for its tile. */

    template <class ARGUMENTS>
    INLINE feed(const ARGUMENTS &a, const region &r) : thread(threadIdx.x % P::feeders)
    {
        left.begin(a, {r.row, r.whole_rows, a.size.depth, (int)r.rows}, thread);
        right.begin(a, {r.column, r.whole_columns, a.size.depth, (int)r.columns}, thread);
    }

    template <class ARGUMENTS>
    INLINE void request(const ARGUMENTS &a, int tile, int stage, bool of_left = true,
                        bool of_right = true)
    {
        if (of_left)
            left.elements.request(a, left.s, tile, thread, stage);
        if (of_right)
            right.elements.request(a, right.s, tile, thread, stage);
    }

    template <class ARGUMENTS> INLINE void fetch(const ARGUMENTS &a, int tile)
    {
        left.fetch(a, tile, thread);
        right.fetch(a, tile, thread);
    }

    template <class ARGUMENTS>
    INLINE void deliver(const ARGUMENTS &a, int tile, int stage, int buffer)
    {
        bool are_usual = left.deliver(a, tile, thread, stage, buffer, doubts);
        are_usual &= right.deliver(a, tile, thread, stage, buffer, doubts);
        if constexpr (P::polls_scales)
            unusual_scales<P>(buffer).answer(thread, !are_usual);
    }
};
