/* The GEMM skeleton on Hopper's wgmma. Two warpgroups multiply, each half of the rows, and the
 * warps after them feed a ring of P::stages tiles. A stage goes from one party to the other through
 * its two mbarriers. Codes that need no decoding come by tensor maps. */

constexpr int MULTIPLIERS = 256;

/* The kernel's second argument. A tensor that no map can describe is copied by the feeders. */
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

    INLINE void advance()
    {
        stage = stage + 1 == P::stages ? 0 : stage + 1;
        parity ^= stage == 0;
    }
};

template <class P>
INLINE void request_boxes(const tensor_maps &t, const region &r, ring_place<P> at, i64 k)
{
    typedef typename P::a A;
    typedef typename P::b B;
    bool has_left = A::is_direct && t.is_mapped[0], has_right = B::is_direct && t.is_mapped[1];
    at.filled().arrive_expecting(has_left * A::tile_bytes + has_right * B::tile_bytes);
    if (has_left)
        at.filled().copy_box(A::tiles + at.stage * A::tile_bytes, t.maps[0], (int)k, (int)r.row);
    if (has_right)
        at.filled().copy_box(B::tiles + at.stage * B::tile_bytes, t.maps[1], (int)k, (int)r.column);
}

/* Returns the feed's doubts. */
template <class P, class ARGUMENTS>
INLINE u32 feed_ring(const ARGUMENTS &a, const tensor_maps &t, const region &r)
{
    typedef typename P::a A;
    typedef typename P::b B;
    const i64 depth = a.size.depth, lead = (P::stages - 1) * P::depth;
    bool copies_left = A::is_direct && !t.is_mapped[0],
         copies_right = B::is_direct && !t.is_mapped[1];
    feed<P, tile_feed<P, B>> operands(r, depth, threadIdx.x - MULTIPLIERS);
    ring_place<P> at, ahead;
    ROLLED for (i64 k = -lead; starts_tile(k, depth); k += P::depth, ahead.advance())
    {
        if (starts_tile(k + lead, depth))
            operands.request(a, k + lead, ahead.stage, !A::is_direct, !B::is_direct);
        close_copy_group();
        if (k >= 0) {
            at.emptied().wait(at.parity ^ 1);
            if (operands.thread == 0)
                request_boxes(t, r, at, k);
            if (copies_left || copies_right) {
                operands.request(a, k, at.stage, copies_left, copies_right);
                close_copy_group();
                wait_for_copies_but<0>();
            }
            wait_for_copies_but<P::stages - 1>();
            operands.deliver(a, k, at.stage, at.stage);
            fence_for_async_proxy();
            at.filled().arrive();
            at.advance();
        }
        if (k + P::depth >= 0)
            operands.fetch(a, k + P::depth);
    }
    return operands.doubts;
}

template <class P> using group_squares = squares<P, P::rows / 128, P::columns / 8, 64>;

/* Adds the products of some terms of a stage, and waits for them. The other warpgroup keeps the
 * tensor cores busy meanwhile. */
template <class P> INLINE void add_interval(group_squares<P> &own, int stage, int first, bool adds)
{
    typedef typename P::a A;
    typedef typename P::b B;
    u64 x = describe_tile(A::tiles + stage * A::tile_bytes +
                          threadIdx.x / 128 * (P::rows / 2 * 128) + first * P::bits / 8);
    u64 y = describe_tile(B::tiles + stage * B::tile_bytes + first * P::bits / 8);
    UNROLL for (int n = 0; n < own.count; n++) hold(own.sums[n]);
    begin_wgmmas();
    UNROLL for (int byte = 0; byte < P::interval * P::bits / 8;
                byte += 32) UNROLL for (int i = 0; i < P::rows / 128; i++)
        P::multiply(own.square(i, 0), x + (i * 64 * 128 + byte) / 16, y + byte / 16, adds || byte);
    finish_wgmmas();
    UNROLL for (int n = 0; n < own.count; n++) hold(own.sums[n]);
}

/* The totals lie over the ring, so they wait until both warpgroups have emptied its last stage.
 * Returns the doubts. */
template <class P> INLINE u32 drain_ring(i64 depth)
{
    group_squares<P> own(threadIdx.x / 128 * (P::rows / 2) + threadIdx.x / 32 % 4 * 16, 0);
    typename P::kept totals[own.count] = {};
    volatile f32 earlier[own.count];
    ring_place<P> at, last;
    bool adds = false;
    ROLLED for (i64 k = 0; starts_tile(k, depth); k += P::depth, last = at, at.advance())
    {
        at.filled().wait(at.parity);
        ROLLED for (int first = 0; first < P::depth && starts_tile(k + first, depth);
                    first += P::interval)
        {
            add_interval<P>(own, at.stage, first, adds);
            adds = !P::promotes || !must_promote<P>(k + first + P::interval, depth);
            if (!adds)
                own.promote(totals, {at.stage, k, first}, 0);
        }
        at.emptied().arrive();
        end_stretch_if_due<own.count>(own.running_totals(totals), earlier, k + P::depth, depth);
    }
    add_earlier<own.count>(own.running_totals(totals), earlier, depth);
    last.emptied().wait(last.parity);
    u32 doubts = 0;
    own.store(totals, last.stage, false, doubts);
    return doubts;
}

template <class P, class ARGUMENTS>
INLINE void multiply_in_warpgroups(const ARGUMENTS &a, const tensor_maps &t, const region &r)
{
    if (threadIdx.x < P::stages) {
        ring_place<P> at{(int)threadIdx.x};
        at.filled().make(P::feeders / 32 + 1);
        at.emptied().make(MULTIPLIERS / 32);
        fence_for_async_proxy();
    }
    __syncthreads();

    /* The vote tells the assembler that a warp goes one way as a whole. */
    u32 doubts = 0;
    if (__any_sync(ALL_LANES, threadIdx.x < MULTIPLIERS))
        doubts = drain_ring<P>(a.size.depth);
    else
        doubts = feed_ring<P>(a, t, r);
    finish_totals<P>(a, r, doubts);
}
