/* The GEMM skeleton on Hopper's wgmma. Two warpgroups multiply, each half of x's lines, and the
 * warps after them feed a ring of P::stages tiles. A stage goes from one party to the other through
 * its two mbarriers. Codes that need no decoding come by tensor maps, and those of a held x are
 * decoded by the threads that multiply them.
 *
 * A thread block stays for many tiles of the result. The totals have memory of their own, so the
 * feeders fill the ring for the next tile while the others finish this one, a region at a time. */

/* The kernel's last argument. A tensor that no map can describe is copied by the feeders. */
struct tensor_maps {
    tensor_map maps[2];
    u32 is_mapped[2];
};

/* A stage, and the parity of the round that it is in. */
template <class P> struct ring_place {
    int stage = 0;
    u32 parity = 0;

    INLINE mbarrier filled() const
    {
        return {(u32)(P::mbarriers + 16 * stage)};
    }

    INLINE mbarrier emptied() const
    {
        return {(u32)(P::mbarriers + 16 * stage + 8)};
    }

    /* The feeders', which come with the last tile of K. */
    INLINE poll<P::feeders> doubts() const
    {
        return unusual_scales<P>(P::stages + stage);
    }

    INLINE void advance()
    {
        stage = stage + 1 == P::stages ? 0 : stage + 1;
        parity ^= stage == 0;
    }
};

template <class P>
constexpr bool feeders_may_doubt = P::y::may_underflow || (P::x::may_underflow && !P::x::is_held);

/* ---- The feeders ---- */

template <class P>
INLINE void request_boxes(const tensor_maps &t, const region &r, ring_place<P> at, int k)
{
    typedef typename P::a A;
    typedef typename P::b B;
    bool has_left = A::is_direct && t.is_mapped[0], has_right = B::is_direct && t.is_mapped[1];
    at.filled().arrive_expecting(has_left * A::tile_bytes + has_right * B::tile_bytes);
    if (has_left)
        at.filled().copy_box(A::tiles + at.stage * A::tile_bytes, t.maps[0], k, (int)r.row);
    if (has_right)
        at.filled().copy_box(B::tiles + at.stage * B::tile_bytes, t.maps[1], k, (int)r.column);
}

template <class P, class ARGUMENTS>
INLINE void feed_ring(const ARGUMENTS &a, const tensor_maps &t, const region &r, ring_place<P> &at)
{
    typedef typename P::a A;
    typedef typename P::b B;
    constexpr bool stages_left = A::is_copied && !A::is_direct && !A::is_held,
                   stages_right = B::is_copied && !B::is_direct && !B::is_held;
    constexpr int lead = stages_left || stages_right ? P::stages - 1 : 0;
    bool copies_left = A::is_direct && !t.is_mapped[0],
         copies_right = B::is_direct && !t.is_mapped[1];
    feed<P, tile_feed<P, B>> operands(a, r);
    ring_place<P> ahead = at;
    const int tiles = count_tiles<P>(a.size.depth);
    ROLLED for (int tile = -greater(lead, 1); tile < tiles; tile++)
    {
        if constexpr (lead != 0) {
            if (tile + lead < tiles)
                operands.request(a, tile + lead, ahead.stage, stages_left, stages_right);
            close_copy_group();
            ahead.advance();
        }
        if (tile >= 0) {
            at.emptied().wait(at.parity ^ 1);
            if (operands.thread == 0)
                request_boxes(t, r, at, (u32)tile * P::depth);
            if constexpr (P::x::is_held) {
                operands.request(a, tile, at.stage, A::is_held, B::is_held);
                at.filled().arrive_after_copies();
            }
            if (copies_left || copies_right) {
                RARE;
                operands.request(a, tile, at.stage, copies_left, copies_right);
                close_copy_group();
                wait_for_copies_but<0>();
                fence_for_async_proxy();
            }
            if constexpr (lead != 0)
                wait_for_copies_but<lead>();
            operands.deliver(a, tile, at.stage, at.stage);
            if (feeders_may_doubt<P> && tile == tiles - 1)
                at.doubts().answer(operands.thread, operands.doubts);
            if constexpr (!P::y::is_direct || !(P::x::is_direct || P::x::is_held))
                fence_for_async_proxy();
            at.filled().arrive();
            at.advance();
        }
        if ((u32)(tile + 1) < tiles)
            operands.fetch(a, tile + 1);
    }
}

/* ---- The multipliers ---- */

/* The first byte and the shift of a lane's pair among each eight codes, which are BITS bytes. */
template <int BITS> struct held_pairs {
    static constexpr int bytes = BITS == 7 ? 3 : BITS == 8 || 4 % BITS ? 2 : 1;
    u32 first = lesser<u32>(threadIdx.x % 4 * BITS / 4, BITS - bytes);
    u32 shift = BITS % 4 ? threadIdx.x % 4 * 2 * BITS - 8 * first : 0;

    INLINE u32 at(u32 place) const
    {
        if constexpr (BITS == 8)
            return __byte_perm(in_shared<u16>(place + first), 0, 0x4140);
        u32 both = 0;
        UNROLL for (int i = 0; i < bytes; i++) both |= in_shared<u8>(place + first + i) << 8 * i;
        both >>= shift;
        return BITS == 4 ? both * 0x1001 : __byte_perm(both, both >> BITS, 0x5410);
    }
};

/* One instruction takes P::wave lines of y. With more than one wave, sums promote after each. */
template <class P> struct group_product {
    typedef typename P::x X;
    typedef typename P::y Y;
    static constexpr int DOWN = X::lines / 128, WAVES = Y::lines / P::wave,
                         STEPS = P::interval * P::bits / 256;
    static constexpr bool sums_x = P::takes_off_zeros && Y::zeros::slots,
                          sums_y = P::takes_off_zeros && X::zeros::slots;
    squares<P, DOWN, P::wave / 8, 64> own{first_line(), 0};
    u32 x[STEPS][DOWN][4];
    /* For zero points: the lane's share of its own lines of x, and all of one line of y. */
    i32 x_sums[2 * DOWN] = {}, y_sum = 0;
    u32 terms = 0, doubts = 0;
    bool adds = false;

    static INLINE u32 first_line()
    {
        return threadIdx.x / 128 * (X::lines / 2) + threadIdx.x / 32 % 4 * 16;
    }

    template <bool IS_USUAL> INLINE void decode_x(table_place<P> at, i64 depth)
    {
        fragment_decoder<P, DOWN, 64> decoder;
        const held_pairs<X::code_bits> pairs;
        u32 start = X::tiles + at.buffer * X::tile_bytes + own.first_x * X::pitch +
                    at.term / 8 * X::code_bits;
        UNROLL for (int step = 0; step < STEPS; step++)
        {
            auto codes = [&](int line, int term) {
                return placed_codes{
                    pairs.at(start + line * X::pitch + (2 * step + term / 8) * X::code_bits)};
            };
            decoder.template decode<IS_USUAL, P::interval>(
                x[step], {at.buffer, at.k, at.term + 16 * step}, own.first_x, depth, codes, doubts);
        }
    }

    INLINE void take_x(table_place<P> at, i64 depth)
    {
        if constexpr (X::is_held) {
            if (has_usual_scales<P>(at.buffer) & (at.k + P::depth <= depth))
                return decode_x<true>(at, depth);
            RARE;
            decode_x<false>(at, depth);
        } else if constexpr (sums_x) {
            UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int i = 0; i < DOWN; i++)
            {
                load_fragments<P, X, false>(x[step][i], at.buffer, at.buffer, first_line() + 64 * i,
                                            32 * step);
                UNROLL for (int r = 0; r < 4; r++) x_sums[2 * i + r % 2] =
                    add_bytes<X::is_signed>(x[step][i][r], x_sums[2 * i + r % 2]);
            }
        }
    }

    INLINE void add_y_sum(int stage)
    {
        if (sums_y && threadIdx.x < Y::lines)
            UNROLL for (int byte = 0; byte < 128; byte += 16)
            {
                u32 words[4];
                load_words<16>(Y::tiles + stage * Y::tile_bytes +
                                   place_in_tile<Y::lines>(threadIdx.x, byte),
                               words);
                UNROLL for (int i = 0; i < 4; i++) y_sum = add_bytes<Y::is_signed>(words[i], y_sum);
            }
    }

    INLINE void hold_registers()
    {
        UNROLL for (int n = 0; n < own.count; n++) hold(own.sums[n]);
        UNROLL for (int n = 0; n < (X::is_held || sums_x) * STEPS * DOWN * 4; n++)
            hold(x[n / 4 / DOWN][n / 4 % DOWN][n % 4]);
    }

    /* It waits for the products. The other warpgroup keeps the tensor cores busy meanwhile. */
    INLINE void add_wave(int stage, int first, int wave)
    {
        u64 x_tile = describe_tile(X::tiles + stage * X::tile_bytes +
                                   threadIdx.x / 128 * (X::lines / 2 * 128) + first * P::bits / 8);
        u64 y_tile = describe_tile(Y::tiles + stage * Y::tile_bytes + wave * P::wave * 128 +
                                   first * P::bits / 8);
        hold_registers();
        begin_wgmmas();
        UNROLL for (int step = 0; step < STEPS; step++) UNROLL for (int i = 0; i < DOWN; i++)
            P::multiply(own.square(i, 0), x[step][i], x_tile + i * 64 * 128 / 16 + 2 * step,
                        y_tile + 2 * step, adds || step);
        commit_wgmmas();
        add_y_sum(stage);
        await_wgmmas();
        hold_registers();
    }

    INLINE void take_off_zeros(table_place<P> at)
    {
        UNROLL for (int n = 0; n < 4 * DOWN; n++) x_sums[n / 2] +=
            __shfl_xor_sync(ALL_LANES, x_sums[n / 2], 1 + n % 2);
        if (sums_y && threadIdx.x < Y::lines)
            in_shared<i32>(P::tally + 4 * threadIdx.x) = y_sum;
        P::meet();
        own.take_off_zeros(
            at, terms, [&](int n) { return x_sums[own.x_of(n) / 64 * 2 + n % 4 / 2]; },
            [&](int n) {
                return sums_y ? in_shared<i32>(P::tally + 4 * (own.first_y + own.y_of(n))) : 0;
            });
        P::meet();
        UNROLL for (int i = 0; i < 2 * DOWN; i++) x_sums[i] = 0;
        y_sum = terms = 0;
    }

    INLINE void add_interval(typename P::kept *totals, table_place<P> at, i64 depth)
    {
        const i64 end = at.k + at.term + P::interval;
        const bool is_due = P::promotes && (WAVES > 1 || must_promote<P>(end, depth));
        terms += (u32)lesser<i64>(depth - at.k, P::depth);
        take_x(at, depth);
        UNROLL for (int wave = 0; wave < WAVES; wave++)
        {
            add_wave(at.buffer, at.term, wave);
            if (!is_due)
                continue;
            if constexpr (P::keeps_last_sums)
                RARE;
            if constexpr (P::takes_off_zeros)
                take_off_zeros(at);
            own.promote(totals + wave * own.count, at, end, depth, wave * P::wave);
        }
        adds = !is_due;
    }
};

template <class P, class ARGUMENTS, class F>
INLINE void drain_ring(const ARGUMENTS &a, const region &r, ring_place<P> &at, F finish)
{
    const i64 depth = a.size.depth;
    group_product<P> product;
    constexpr int count = product.WAVES * product.own.count;
    typename P::kept totals[count];
    volatile f32 earlier[count];
    if constexpr (!P::keeps_last_sums)
        clear_totals<P, count>(totals);
    ROLLED for (i64 k = 0;; k += P::depth)
    {
        at.filled().wait(at.parity);
        ROLLED for (int first = 0; first < P::depth && (first == 0 || k + first < depth);
                    first += P::interval) product.add_interval(totals, {at.stage, k, first}, depth);
        if (k + P::depth >= depth)
            break;
        at.emptied().arrive();
        at.advance();
        end_stretch_if_due<count>(product.own.running_totals(totals), earlier, k + P::depth, depth);
    }
    add_earlier<count>(product.own.running_totals(totals), earlier, depth);
    product.own.settle(at.stage);
    if constexpr (feeders_may_doubt<P>)
        product.doubts |= at.doubts().has_yes();
    at.emptied().arrive();
    at.advance();

    ROLLED for (int first_row = 0; first_row < r.rows; first_row += P::region_rows)
    {
        region slice = r;
        slice.row += first_row;
        slice.rows = lesser<i64>(r.rows - first_row, P::region_rows);
        P::meet();
        /* Or else all would be converted before the loop, into twice the registers. */
        if constexpr (P::keeps_last_sums)
            UNROLL for (int n = 0; n < product.own.count; n++) hold(product.own.sums[n]);
        UNROLL for (int wave = 0; wave < product.WAVES; wave++) product.own.store(
            totals + wave * product.own.count, depth, product.doubts, first_row, wave * P::wave);
        finish_totals<P>(a, slice, product.doubts);
        finish(slice);
    }
}

template <class P, class ARGUMENTS, class F>
INLINE void multiply_in_warpgroups(const ARGUMENTS &a, const tensor_maps &t, F finish)
{
    if (threadIdx.x < P::stages) {
        ring_place<P> at{(int)threadIdx.x};
        at.filled().make(P::feeders / 32 + 1 + P::x::is_held * P::feeders);
        at.emptied().make(P::multipliers / 32);
        fence_for_async_proxy();
    }
    __syncthreads();

    const tile_grid<P> grid{a.size};
    ring_place<P> at;
    /* The vote tells the assembler that a warp goes one way as a whole. */
    if (__any_sync(ALL_LANES, threadIdx.x < P::multipliers)) {
        SHARE_REGISTERS("inc", P::multiplier_registers);
        ROLLED for (u32 tile = blockIdx.x; tile < grid.down * grid.across; tile += gridDim.x)
            drain_ring<P>(a, grid.at(tile), at, finish);
    } else {
        SHARE_REGISTERS("dec", P::feeder_registers);
        ROLLED for (u32 tile = blockIdx.x; tile < grid.down * grid.across; tile += gridDim.x)
            feed_ring<P>(a, t, grid.at(tile), at);
        close_copy_group();
        wait_for_copies_but<0>();
    }
}
