/* The GEMM skeleton on mma.sync. All warps feed a pipeline of P::stages tiles, and each multiplies
 * some lines of x by some of y. `mma` finds both in shared memory. `narrow` has a source of its own
 * for x. */

template <class P> struct warp_part {
    static constexpr int x_lines = P::x::lines / P::warps_down,
                         y_lines = P::y::lines / P::warps_across;
    static constexpr int step = 256 / P::bits;

    static INLINE u32 first_x()
    {
        return threadIdx.x / 32 / P::warps_across % P::warps_down * x_lines;
    }

    static INLINE u32 first_y()
    {
        return threadIdx.x / 32 % P::warps_across * y_lines;
    }
};

template <class P> struct lines_in_tile {
    typedef tile_feed<P, typename P::b> b_feed;
    int stage;

    template <bool IS_USUAL> INLINE void load(u32 (*to)[4], table_place<P> at, i64, u32 &)
    {
        typedef warp_part<P> W;
        UNROLL for (int i = 0; i < W::x_lines / 16; i++) load_fragments<P, typename P::x, false>(
            to[i], stage, at.buffer, W::first_x() + 16 * i, at.term);
    }
};

template <class P, class SOURCE> struct warp_product {
    typedef warp_part<P> W;
    typedef typename P::kept total;
    static constexpr int DOWN = W::x_lines / 16, ACROSS = W::y_lines / 8;
    squares<P, DOWN, ACROSS, 16> own{W::first_x(), W::first_y()};
    u32 x[DOWN][4], y[ACROSS][2];
    /* For zero points: of each line, in the places of the sums. */
    typename P::sum x_sums[DOWN][4] = {}, y_sums[ACROSS][4] = {};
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
            if constexpr (P::takes_off_zeros && P::y::zeros::slots)
                P::multiply(x_sums[i], left[i], ones);
        }
        UNROLL for (int j = 0; j < ACROSS; j++)
        {
            UNROLL for (int r = 0; r < 2; r++) right[j][r] = y[j][r] & kept[r];
            if constexpr (P::takes_off_zeros && P::x::zeros::slots)
                P::multiply(y_sums[j], ones, right[j]);
        }
        UNROLL for (int i = 0; i < DOWN; i++) UNROLL for (int j = 0; j < ACROSS; j++)
            P::multiply(own.square(i, j), left[i], right[j]);
    }

    /* The sums have come from one term of the tile to another. */
    template <bool IS_USUAL>
    INLINE void promote_if_due(total *totals, table_place<P> at, int to, i64 depth)
    {
        if (!IS_USUAL && at.k + at.term >= depth)
            return;
        terms += (u32)lesser<i64>(depth - at.k, to) - at.term;
        if (!must_promote<P>(at.k + to, depth))
            return;
        auto x_sum = [&](int n) -> auto & { return x_sums[n / (4 * ACROSS)][n % 4]; };
        auto y_sum = [&](int n) -> auto & { return y_sums[n / 4 % ACROSS][n % 4]; };
        if constexpr (P::takes_off_zeros)
            own.take_off_zeros(at, terms, x_sum, y_sum);
        if (own.template promote<IS_USUAL>(totals, at, at.k + to, depth))
            UNROLL for (int n = 0; n < own.count; n++) own.sums[n] = x_sum(n) = y_sum(n) = 0;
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
            promote_if_due<false>(totals, {buffer, k, from}, to, depth);
        }
    }

    /* A held side's usual tiles are unrolled whole, and its others not at all. */
    template <bool IS_USUAL>
    INLINE void add_steps(total *totals, SOURCE source, int buffer, i64 k, i64 depth, u32 &doubts)
    {
        constexpr int together =
            P::interval && (IS_USUAL || !P::x::is_held) ? P::interval : W::step;
        _Pragma("unroll (IS_USUAL ? P::depth / together : 1)") for (int first = 0; first < P::depth;
                                                                    first += together)
        {
            UNROLL for (int term = 0; term < together; term += W::step)
            {
                source.template load<IS_USUAL>(x, {buffer, k, first + term}, depth, doubts);
                UNROLL for (int j = 0; j < ACROSS; j += 2) load_fragments<P, typename P::y, true>(
                    y[j], source.stage, buffer, W::first_y() + 8 * j, first + term);
                if constexpr (P::interval)
                    add_products(0, W::step);
                else
                    add_parts(totals, buffer, k, first, depth);
            }
            if constexpr (P::promotes && P::interval)
                promote_if_due<IS_USUAL>(totals, {buffer, k, first}, first + together, depth);
        }
    }

    INLINE void add_tile(total *totals, int stage, int buffer, bool is_whole, i64 k, i64 depth,
                         u32 &doubts)
    {
        if constexpr (P::x::is_held && P::interval) {
            if (has_usual_scales<P>(buffer) & is_whole)
                return add_steps<true>(totals, {stage}, buffer, k, depth, doubts);
            RARE;
        }
        add_steps<false>(totals, {stage}, buffer, k, depth, doubts);
    }
};

/* Leaves the totals of the tiles of K from `first` to `end` in shared memory, and returns the
 * doubts. One barrier a tile is enough: a stage is refilled only after the barrier that follows its
 * products, and what is decoded has two buffers. */
template <class P, class SOURCE, class ARGUMENTS>
INLINE u32 multiply_tiles(const ARGUMENTS &a, const region &r, int first, int end)
{
    feed<P, typename SOURCE::b_feed> operands(a, r);
    warp_product<P, SOURCE> product;
    constexpr int count = product.own.count, lead = P::stages - 1;
    typename P::kept totals[count];
    volatile f32 earlier[count];
    if constexpr (!P::keeps_last_sums)
        clear_totals<P, count>(totals);
    const i64 depth = lesser((i64)end * P::depth, a.size.depth),
              terms = depth - (i64)first * P::depth;
    int stage = 0, buffer = 0;
    ROLLED for (int tile = first - lead; tile < end; tile++)
    {
        int emptied = stage;
        stage = stage + 1 == P::stages ? 0 : stage + 1;
        buffer ^= 1;
        if (tile >= first) {
            wait_for_copies_but<P::stages - 2>();
            operands.deliver(a, tile, stage, buffer);
            __syncthreads();
        }
        if (tile < end - lead)
            operands.request(a, tile + lead, emptied);
        close_copy_group();
        if ((u32)(tile + 1 - first) < end - first)
            operands.fetch(a, tile + 1);
        if (tile < first)
            continue;
        product.add_tile(totals, stage, buffer, tile < count_whole_tiles<P>(a.size.depth),
                         (u64)(u32)tile * P::depth, depth, operands.doubts);
        end_stretch_if_due<count>(product.own.running_totals(totals), earlier,
                                  (i64)(tile + 1 - first) * P::depth, terms);
    }
    add_earlier<count>(product.own.running_totals(totals), earlier, terms);
    product.own.settle(buffer);
    __syncthreads();
    product.own.store(totals, depth, operands.doubts);
    return operands.doubts;
}

template <class P, class ARGUMENTS, class F>
INLINE void multiply_in_warps(const ARGUMENTS &a, F finish)
{
    const region r = tile_grid<P>{a.size}.at(blockIdx.x);
    finish_totals<P>(a, r,
                     multiply_tiles<P, lines_in_tile<P>>(a, r, 0, count_tiles<P>(a.size.depth)));
    finish(r);
}
