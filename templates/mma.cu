/* The GEMM skeletons on mma.sync. All warps feed a pipeline of P::stages tiles, and each multiplies
 * a part of every tile: some rows, some columns and, if K is split, some terms.
 *
 * `mma` finds both operands in shared memory. In `narrow`, B is prepacked and is decoded on its way
 * from each thread's own bytes into the instruction. */

template <class P> struct warp_part {
    static constexpr int rows = P::rows / P::warps_down, columns = P::columns / P::warps_across;
    static constexpr int terms = P::depth / P::split, step = 256 / P::bits;

    static INLINE int row()
    {
        return threadIdx.x / 32 / P::warps_across % P::warps_down * rows;
    }

    static INLINE int column()
    {
        return threadIdx.x / 32 % P::warps_across * columns;
    }

    static INLINE int share()
    {
        return P::split > 1 ? threadIdx.x / 32 / (P::warps_across * P::warps_down) : 0;
    }
};

/* Sixteen lines of one step. The instruction wants A's registers by lines first, and B's by terms.
 */
template <class P, class S, bool TERMS_FIRST>
INLINE void load_fragments(u32 *to, int stage, int buffer, int line, int term)
{
    int lane = threadIdx.x % 32, first = lane / 8 % 2, second = lane / 16;
    line += 8 * (TERMS_FIRST ? second : first);
    term += 128 / P::bits * (TERMS_FIRST ? first : second);
    u32 place = S::is_along_k ? place_in_tile<S::lines>(line + lane % 8, term * P::bits / 8)
                              : place_in_tile<P::depth>(term + lane % 8, line * P::bits / 8);
    load_matrices<!S::is_along_k>(to, S::tiles + (S::is_direct ? stage : buffer) * S::tile_bytes +
                                          place);
}

template <class P> struct columns_in_tile {
    typedef tile_feed<P, typename P::b> feed_type;
    int stage, buffer;

    INLINE void load(u32 (*to)[2], i64, int step, u32 &)
    {
        typedef warp_part<P> W;
        UNROLL for (int j = 0; j < W::columns / 8; j += 2) load_fragments<P, typename P::b, true>(
            to[j], stage, buffer, W::column() + 8 * j, W::share() * W::terms + step * W::step);
    }
};

/* Each warp has one slab of each tile. */
template <class P> struct columns_in_slab {
    typedef warp_part<P> W;
    typedef typename P::b S;
    static_assert(W::columns == SLAB_LINES && W::terms == SLAB_TERMS, "a warp takes whole slabs");

    static INLINE u32 own_place(int stage, int piece)
    {
        return S::ring + stage * S::ring_bytes + (piece * P::threads + threadIdx.x) * 16;
    }

    struct feed_type {
        template <class ARGUMENTS>
        INLINE void request(const ARGUMENTS &a, const span &s, i64 k, u32 thread, int stage)
        {
            k += W::share() * SLAB_TERMS;
            const u8 *first = slab_of<S::code_bits>(a.planes[S::plane], s.first + W::column(), k) +
                              thread % 32 * 16;
            int bytes = W::column() < s.lines && k < s.depth ? 16 : 0;
            UNROLL for (int i = 0; i < S::code_bits; i++)
                copy_async<16>(own_place(stage, i), first + 512 * i, bytes);
        }

        template <class... ANY> INLINE void fetch(const ANY &...)
        {
        }
        template <class... ANY> INLINE void deliver(const ANY &...)
        {
        }
    };

    int stage, buffer;
    u32 words[4 * S::code_bits];

    template <class T> INLINE u32 read(i64 k, int step, int j) const
    {
        if constexpr (T::slots != 0)
            return run_table<P, T>::entry(
                buffer, run_table<P, T>::slot_of(k, W::share() * W::terms + step * W::step),
                W::column() + 8 * j + threadIdx.x % 32 / 4);
        else
            return 0;
    }

    INLINE void load(u32 (*to)[2], i64 k, int step, u32 &doubts)
    {
        UNROLL for (int i = 0; i < S::code_bits; i++) if (step == 0)
            load_words<16>(own_place(stage, i), words + 4 * i);
        UNROLL for (int j = 0; j < SLAB_LINES / 8; j++) UNROLL for (int half = 0; half < 2; half++)
            to[j][half] =
                S::decode_pair(pair_in<S::code_bits>(words, slab_pair(step, 8 * j, 8 * half)),
                               read<typename S::folds>(k, step, j),
                               read<typename S::zeros>(k, step, j), doubts);
    }
};

template <class P, class COLUMNS> struct warp_product {
    typedef warp_part<P> W;
    typedef typename P::kept total;
    static constexpr int DOWN = W::rows / 16, ACROSS = W::columns / 8, STEPS = W::terms / W::step;
    squares<P, DOWN, ACROSS, 16> own{W::row(), W::column()};
    u32 x[DOWN][4], y[ACROSS][2];
    u32 terms = 0; /* In the sums. */

    /* Of a step's terms, it takes those from `from` to `to`. */
    INLINE void add_products(int from, int to)
    {
        constexpr int each = 32 / P::bits;
        const u32 ones[4] = {0x01010101, 0x01010101, 0x01010101, 0x01010101};
        u32 kept[2], left[DOWN][4], right[ACROSS][2];
        UNROLL for (int half = 0; half < 2; half++)
        {
            int first = each * (threadIdx.x % 4 + 4 * half);
            kept[half] = P::interval ? ALL_LANES
                                     : elements_before<P::bits>(to - first) &
                                           ~elements_before<P::bits>(from - first);
        }
        UNROLL for (int i = 0; i < DOWN; i++)
        {
            UNROLL for (int r = 0; r < 4; r++) left[i][r] = x[i][r] & kept[r / 2];
            if constexpr (P::takes_off_zeros && P::b::zeros::slots)
                P::multiply(own.row_sums[i], left[i], ones);
        }
        UNROLL for (int j = 0; j < ACROSS; j++)
        {
            UNROLL for (int r = 0; r < 2; r++) right[j][r] = y[j][r] & kept[r];
            if constexpr (P::takes_off_zeros && P::a::zeros::slots)
                P::multiply(own.column_sums[j], ones, right[j]);
        }
        UNROLL for (int i = 0; i < DOWN; i++) UNROLL for (int j = 0; j < ACROSS; j++)
            P::multiply(own.square(i, j), left[i], right[j]);
    }

    /* The sums have come from one term of the tile to another. */
    INLINE void promote_if_due(total *totals, int buffer, i64 k, int from, int to, i64 depth)
    {
        if (k + from >= depth)
            return;
        terms += (u32)lesser<i64>(depth - k, to) - from;
        if (!must_promote<P>(k + to, depth) && !(P::split > 1 && to % W::terms == 0))
            return;
        own.promote(totals, {buffer, k, from}, terms);
        own.clear();
        terms = 0;
    }

    /* Runs that do not end with the instruction's steps take one instruction for each part. */
    INLINE void add_parts(total *totals, int buffer, i64 k, int first, i64 depth)
    {
        ROLLED for (int from = first, to = 0; from < first + W::step && k + from < depth; from = to)
        {
            i64 end = lesser(end_of_run<P::a::run>(k + from, depth),
                             end_of_run<P::b::run>(k + from, depth));
            to = (int)lesser<i64>(end - k, first + W::step);
            add_products(from - first, to - first);
            promote_if_due(totals, buffer, k, from, to, depth);
        }
    }

    /* A slab's words are registers, so there the steps must all be unrolled. */
    INLINE void add_tile(total *totals, COLUMNS columns, i64 k, i64 depth, u32 &doubts)
    {
        constexpr int together = P::interval ? P::interval / W::step : 1;
        _Pragma("unroll (P::is_narrow ? STEPS : 1)") for (int start = 0; start < STEPS;
                                                          start += together)
        {
            int first = W::share() * W::terms + start * W::step;
            UNROLL for (int step = 0; step < together; step++)
            {
                UNROLL for (int i = 0; i < DOWN; i++) load_fragments<P, typename P::a, false>(
                    x[i], columns.stage, columns.buffer, W::row() + 16 * i, first + step * W::step);
                columns.load(y, k, start + step, doubts);
                if constexpr (P::interval)
                    add_products(0, W::step);
                else
                    add_parts(totals, columns.buffer, k, first, depth);
            }
            if constexpr (P::promotes && P::interval)
                promote_if_due(totals, columns.buffer, k, first, first + P::interval, depth);
        }
    }
};

/* One barrier a tile is enough: a stage is refilled only after the barrier that follows its
 * products, and what is decoded has two buffers. */
template <class P, class COLUMNS, class ARGUMENTS>
INLINE void multiply_in_warps(const ARGUMENTS &a, const region &r)
{
    const i64 depth = a.size.depth, lead = (P::stages - 1) * P::depth;
    feed<P, typename COLUMNS::feed_type> operands(r, depth, threadIdx.x);
    warp_product<P, COLUMNS> product;
    constexpr int count = product.own.count;
    typename P::kept totals[count] = {};
    volatile f32 earlier[count];
    int stage = 0, buffer = 0;
    ROLLED for (i64 k = -lead; starts_tile(k, depth); k += P::depth)
    {
        int emptied = stage;
        stage = stage + 1 == P::stages ? 0 : stage + 1;
        buffer ^= 1;
        if (k >= 0) {
            wait_for_copies_but<P::stages - 2>();
            operands.deliver(a, k, stage, buffer);
            __syncthreads();
        }
        if (starts_tile(k + lead, depth))
            operands.request(a, k + lead, emptied);
        close_copy_group();
        if (k + P::depth >= 0)
            operands.fetch(a, k + P::depth);
        if (k < 0)
            continue;
        product.add_tile(totals, {stage, buffer}, k, depth, operands.doubts);
        end_stretch_if_due<count>(product.own.running_totals(totals), earlier, k + P::depth, depth);
    }
    add_earlier<count>(product.own.running_totals(totals), earlier, depth);

    /* The shares of K are added in a fixed order. */
    ROLLED for (int share = 0; share < P::split; share++)
    {
        __syncthreads();
        if (share == warp_part<P>::share())
            product.own.store(totals, buffer, share > 0, operands.doubts);
    }
    finish_totals<P>(a, r, operands.doubts);
}
