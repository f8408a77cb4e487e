/* Operands on their way into shared memory, and from there into a warp's registers. */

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
