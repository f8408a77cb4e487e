/* What the tensor-core skeletons do with their sums. A thread has four of each square of 16 x 8.
 * Where scales or zero points change along K, the sums are promoted to totals and start again. The
 * totals end in shared memory, where the rest of the pass finds them. */

/* Tiles of the result are taken in this order, eight rows of them at a time, so that those under
 * way together find each other's operands in L2. A tile has P::slices regions. */
template <class P> struct tile_grid {
    static constexpr int rows = P::region_rows * P::slices, columns = P::region_columns;
    const sizes &size;
    u32 down = (u64)(size.rows + rows - 1) / rows,
        across = (u64)(size.columns + columns - 1) / columns;

    INLINE region at(u32 tile) const
    {
        u32 first = tile / across / 8 * 8, height = lesser(down - first, 8u),
            place = tile - first * across;
        i64 row = (i64)(first + place % height) * rows, column = (i64)(place / height) * columns;
        return {row,
                column,
                lesser<i64>(size.rows - row, rows),
                lesser<i64>(size.columns - column, columns),
                size.rows,
                size.columns};
    }
};

/* Even with K = 0 there is one, of zeros, so that the tables are always filled in. */
template <class P> INLINE int count_tiles(i64 terms)
{
    return greater((int)((u64)(terms + P::depth - 1) / P::depth), 1);
}

template <i64 RUN> INLINE bool ends_run(i64 end)
{
    return RUN && starts_block<RUN>(end);
}

/* Whether sums that have come up to a term within K must now be promoted. */
template <class P> INLINE bool must_promote(i64 end, i64 depth)
{
    return end >= depth || ends_run<P::a::run>(end) || ends_run<P::b::run>(end) ||
           ends_run<P::most_terms>(end);
}

template <class P, class T> INLINE T add_scaled(T old, T value, T x, T y)
{
    return fma(value, x * P::x::gain * (y * P::y::gain), old);
}

/* Extreme scales are multiplied in f64, so that nothing overflows on the way to a result that fits.
 * Which way a total takes depends on its own two scales alone. It is a call, to spare registers. */
template <class P> __device__ __noinline__ f32 add_at_any_scale(f32 old, f32 value, f32 x, f32 y)
{
    return is_in_range(x * P::x::gain) && is_in_range(y * P::y::gain)
               ? add_scaled<P, f32>(old, value, x, y)
               : (f32)add_scaled<P, f64>(old, value, x, y);
}

template <class P> using shared_totals = totals_of<typename P::total, P::pitch, true>;

/* A rolled loop keeps totals that are seldom touched out of the registers. */
template <class P, int COUNT> INLINE void clear_totals(typename P::kept *totals)
{
    _Pragma("unroll (P::parks_totals ? 1 : COUNT)") for (int n = 0; n < COUNT; n++) totals[n] = 0;
}

/* Squares go down the lines of x and across those of y. Where the same sums serve several parts of
 * y in turn, `shift` is the part's first line. */
template <class P, int DOWN, int ACROSS, int X_STEP> struct squares {
    typedef typename P::sum sum;
    typedef typename P::total total;
    typedef typename P::kept kept;
    typedef typename P::x X;
    typedef typename P::y Y;
    static constexpr int count = DOWN * ACROSS * 4;
    u32 first_x, first_y;
    sum sums[count] = {};

    INLINE squares(u32 x, u32 y)
        : first_x(x + threadIdx.x % 32 / 4), first_y(y + threadIdx.x % 4 * 2)
    {
    }

    INLINE sum *square(int i, int j)
    {
        return sums + (i * ACROSS + j) * 4;
    }

    static INLINE int x_of(int n)
    {
        return n / (4 * ACROSS) * X_STEP + n % 4 / 2 * 8;
    }

    static INLINE int y_of(int n)
    {
        return n / 4 % ACROSS * 8 + n % 2;
    }

    /* The sum of (x - p)(y - q) from those of xy, x and y. Parts may wrap, but the whole fits. */
    template <class F, class G>
    INLINE void take_off_zeros(table_place<P> at, u32 terms, F x_sum, G y_sum)
    {
        UNROLL for (int n = 0; n < count; n++)
        {
            u32 p = at.template read<typename X::zeros>(first_x, x_of(n), 0);
            u32 q = at.template read<typename Y::zeros>(first_y, y_of(n), 0);
            sums[n] = sums[n] - q * (x_sum(n) - terms * p) - p * y_sum(n);
        }
    }

    /* Shows each sum with its two scales, and whether those are sure to be in range. */
    template <bool IS_USUAL, class F>
    INLINE void visit_scaled(table_place<P> at, int shift, F visit) const
    {
        auto visit_all = [&](bool are_in_range) {
            UNROLL for (int n = 0; n < count; n++)
            {
                const u32 one = __float_as_uint(1);
                f32 x =
                    __uint_as_float(at.template read<typename X::scales>(first_x, x_of(n), one));
                f32 y = __uint_as_float(
                    at.template read<typename Y::scales>(first_y, shift + y_of(n), one));
                visit(n, [&](total old) {
                    if constexpr (P::checks_scales)
                        if (!are_in_range)
                            return add_at_any_scale<P>(old, sums[n], x, y);
                    return add_scaled<P, total>(old, sums[n], x, y);
                });
            }
        };
        if (IS_USUAL || !P::checks_scales || has_usual_scales<P>(at.buffer)) {
            visit_all(true);
        } else {
            RARE;
            visit_all(false);
        }
    }

    /* Returns whether the sums must start again. */
    template <bool IS_USUAL = false>
    INLINE bool promote(kept *totals, table_place<P> at, i64 end, i64 depth, int shift = 0) const
    {
        if constexpr (P::keeps_last_sums) {
            if (end >= depth)
                return false;
            RARE;
            if (end == P::most_terms)
                clear_totals<P, count>(totals);
        }
        visit_scaled<IS_USUAL>(at, shift,
                               [&](int n, auto added_to) { totals[n] = added_to(totals[n]); });
        return true;
    }

    INLINE auto *running_totals(kept *totals)
    {
        if constexpr (P::promotes)
            return totals;
        else
            return sums;
    }

    /* Sums that are never promoted become their totals, by the last tile's tables. */
    INLINE void settle(int buffer)
    {
        if constexpr (!P::promotes)
            visit_scaled<false>({buffer}, 0, [&](int n, auto added_to) { sums[n] = added_to(0); });
    }

    INLINE total total_of(const kept *totals, int n, i64 depth) const
    {
        if constexpr (P::keeps_last_sums)
            return (total)sums[n] + (depth > P::most_terms ? totals[n] : 0);
        else if constexpr (P::promotes)
            return totals[n];
        else
            return sums[n];
    }

    /* Of the region that starts at a row of the tile. A total that is not finite is a doubt, if its
     * sum may have overflowed before its scale. */
    INLINE void store(const kept *totals, i64 depth, u32 &doubts, u32 first_row = 0,
                      int shift = 0) const
    {
        UNROLL for (int n = 0; n < count; n += 2)
        {
            u32 x = first_x + x_of(n), y = first_y + shift + y_of(n),
                row = (P::is_turned ? y : x) - first_row;
            if (P::slices > 1 && row >= P::region_rows)
                continue;
            several<total, 2> two = {total_of(totals, n, depth), total_of(totals, n + 1, depth)};
            UNROLL for (int i = 0; i < 2; i++)
            {
                if constexpr (X::may_overflow || Y::may_overflow)
                    doubts |= two.of[i] - two.of[i] != 0;
                if constexpr (P::is_turned)
                    in_shared<total>(shared_totals<P>::place(row + i, x)) = two.of[i];
            }
            if constexpr (!P::is_turned)
                in_shared<decltype(two)>(shared_totals<P>::place(row, y)) = two;
        }
    }
};

template <class VALUES, class ARGUMENTS>
INLINE f32 value_at(const ARGUMENTS &a, const span &s, int line, i64 k)
{
    patch at = {s.first + line, k, line < s.lines, k < s.depth, s.whole, s.depth};
    VALUES source;
    source.fetch(a, at);
    return __uint_as_float(source.decode(a, at));
}

template <class S> constexpr bool may_be_redone = S::may_underflow || S::may_overflow;

template <class S> INLINE bool is_out_of_reach(f32 value)
{
    return (S::may_underflow && value == value && __float_as_uint(value) << 16) ||
           (S::may_overflow && value - value == 0 && fabs(value) > 0x1p60f);
}

/* A warp looks through a line for values that the tensor cores cannot take. If it finds one, it
 * works out that line's totals again, a product at a time. */
template <class P, class S, class OTHER, bool ARE_ROWS, class ARGUMENTS>
INLINE void redo_lines(const ARGUMENTS &a, span own, span other)
{
    ROLLED for (int line = threadIdx.x / 32; line < own.lines; line += P::multipliers / 32)
    {
        bool has_any = false;
        ROLLED for (i64 k = threadIdx.x % 32; k < own.depth; k += 32) has_any |=
            is_out_of_reach<S>(value_at<typename S::values>(a, own, line, k));
        if (!__any_sync(ALL_LANES, has_any))
            continue;
        ROLLED for (int i = threadIdx.x % 32; i < other.lines; i += 32)
        {
            f64 total = 0;
            ROLLED for (i64 k = 0; k < own.depth; k++) total =
                fma((f64)value_at<typename S::values>(a, own, line, k),
                    (f64)value_at<typename OTHER::values>(a, other, i, k), total);
            in_shared<f32>(shared_totals<P>::place(ARE_ROWS ? line : i, ARE_ROWS ? i : line)) =
                (f32)total;
        }
    }
    P::meet();
}

/* Makes the totals final and visible. An element times a tiny scale can fall between bf16's
 * subnormals, and no operand may be rounded. A huge value can overflow a sum that a small scale
 * would have brought back. */
template <class P, class ARGUMENTS>
INLINE void finish_totals(const ARGUMENTS &a, const region &r, u32 doubts)
{
    typedef typename P::a A;
    typedef typename P::b B;
    if constexpr (may_be_redone<A> || may_be_redone<B>) {
        poll<P::multipliers> in_doubt{P::last_poll};
        in_doubt.answer(threadIdx.x, doubts);
        P::meet();
        if (!in_doubt.has_yes())
            return;
        RARE;
        span rows = {r.row, r.whole_rows, a.size.depth, (int)r.rows};
        span columns = {r.column, r.whole_columns, a.size.depth, (int)r.columns};
        if constexpr (may_be_redone<A>)
            redo_lines<P, A, B, true>(a, rows, columns);
        if constexpr (may_be_redone<B>)
            redo_lines<P, B, A, false>(a, columns, rows);
    } else {
        P::meet();
    }
}
