/* What the tensor-core skeletons do with their sums. A thread has four of each square of 16 x 8.
 * Where scales or zero points change along K, the sums are promoted to totals and start again. The
 * totals end in shared memory, where the rest of the pass finds them. */

/* Thread blocks start in this order, eight rows of regions at a time, so that those that run
 * together find each other's operands in L2. */
template <i64 ROWS, i64 COLUMNS> INLINE region own_region_in_bands(const sizes &size, u32 layer)
{
    u32 first = blockIdx.y / 8 * 8, height = lesser(gridDim.y - first, 8u);
    u32 place = blockIdx.y % 8 * (gridDim.x % height) + blockIdx.x;
    return region_at<ROWS, COLUMNS>(size, blockIdx.y % 8 * (gridDim.x / height) + place / height,
                                    first + place % height, layer);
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
    return fma(value, x * P::a::gain * (y * P::b::gain), old);
}

/* Extreme scales are multiplied in f64, so that nothing overflows on the way to a result that fits.
 * Which way a total takes depends on its own two scales alone. It is a call, to spare registers. */
template <class P> __device__ __noinline__ f32 add_at_any_scale(f32 old, f32 value, f32 x, f32 y)
{
    return is_in_range(x * P::a::gain) && is_in_range(y * P::b::gain)
               ? add_scaled<P, f32>(old, value, x, y)
               : (f32)add_scaled<P, f64>(old, value, x, y);
}

template <class P, int DOWN, int ACROSS, int ROW_STEP> struct squares {
    typedef typename P::sum sum;
    typedef typename P::total total;
    static constexpr int count = DOWN * ACROSS * 4;
    int first_row, first_column;
    sum sums[count] = {};
    /* For zero points: of each row of A and each column of B, in the places of the sums. */
    sum row_sums[DOWN][4] = {}, column_sums[ACROSS][4] = {};

    INLINE squares(int row, int column)
        : first_row(row + threadIdx.x % 32 / 4), first_column(column + threadIdx.x % 4 * 2)
    {
    }

    INLINE sum *square(int i, int j)
    {
        return sums + (i * ACROSS + j) * 4;
    }

    INLINE int row_of(int n) const
    {
        return first_row + n / (4 * ACROSS) * ROW_STEP + n % 4 / 2 * 8;
    }

    INLINE int column_of(int n) const
    {
        return first_column + n / 4 % ACROSS * 8 + n % 2;
    }

    INLINE void clear()
    {
        UNROLL for (int n = 0; n < count; n++) sums[n] = row_sums[n / (4 * ACROSS)][n % 4] =
            column_sums[n / 4 % ACROSS][n % 4] = 0;
    }

    /* Where the tables of the sums' last term are. */
    struct whereabouts {
        int buffer;
        i64 k;
        int term;

        template <class T> INLINE u32 read(int line, u32 otherwise) const
        {
            if constexpr (T::slots != 0)
                return run_table<P, T>::entry(buffer, run_table<P, T>::slot_of(k, term), line);
            else
                return otherwise;
        }

        template <class S> INLINE f32 scale(int line) const
        {
            return __uint_as_float(read<typename S::scales>(line, __float_as_uint(1)));
        }
    };

    /* The sum of (x - p)(y - q) from those of xy, x and y. Parts may wrap, but the whole fits. */
    INLINE sum without_zeros(int n, whereabouts at, u32 terms) const
    {
        if constexpr (P::takes_off_zeros) {
            u32 p = at.template read<typename P::a::zeros>(row_of(n), 0);
            u32 q = at.template read<typename P::b::zeros>(column_of(n), 0);
            return sums[n] - q * (row_sums[n / (4 * ACROSS)][n % 4] - terms * p) -
                   p * column_sums[n / 4 % ACROSS][n % 4];
        } else {
            return sums[n];
        }
    }

    template <bool MAY_BE_EXTREME>
    INLINE total added_to(total old, int n, whereabouts at, u32 terms) const
    {
        f32 x = at.template scale<typename P::a>(row_of(n)),
            y = at.template scale<typename P::b>(column_of(n));
        total value = (total)without_zeros(n, at, terms);
        if constexpr (MAY_BE_EXTREME && P::checks_scales)
            return add_at_any_scale<P>(old, value, x, y);
        else
            return add_scaled<P, total>(old, value, x, y);
    }

    INLINE void promote(typename P::kept *totals, whereabouts at, u32 terms) const
    {
        if (P::checks_scales && extreme_scales<P>(at.buffer).has_yes()) {
            UNROLL for (int n = 0; n < count; n++) totals[n] =
                added_to<true>(totals[n], n, at, terms);
        } else {
            UNROLL for (int n = 0; n < count; n++) totals[n] =
                added_to<false>(totals[n], n, at, terms);
        }
    }

    INLINE auto *running_totals(typename P::kept *totals)
    {
        if constexpr (P::promotes)
            return totals;
        else
            return sums;
    }

    /* A total that is not finite is a doubt, if its sum may have overflowed before its scale. */
    INLINE void store_one(int n, total value, bool adds, u32 &doubts) const
    {
        if constexpr (P::a::may_overflow || P::b::may_overflow)
            doubts |= value - value != 0;
        total &stored = in_shared<total>((row_of(n) * P::pitch + column_of(n)) * sizeof(total));
        stored = adds ? stored + value : value;
    }

    /* Sums that were never promoted are promoted here, by the last tile's tables. Totals that are
     * seldom touched would not fit the registers. They are volatile, and a rolled loop keeps them
     * in memory. */
    INLINE void store(const typename P::kept *totals, int buffer, bool adds, u32 &doubts) const
    {
        if constexpr (P::promotes) {
            _Pragma("unroll (P::parks_totals ? 1 : count)") for (int n = 0; n < count; n++)
                store_one(n, totals[n], adds, doubts);
        } else if (P::checks_scales && extreme_scales<P>(buffer).has_yes()) {
            UNROLL for (int n = 0; n < count; n++)
                store_one(n, added_to<true>(0, n, {buffer}, 0), adds, doubts);
        } else {
            UNROLL for (int n = 0; n < count; n++)
                store_one(n, added_to<false>(0, n, {buffer}, 0), adds, doubts);
        }
    }
};

/* Even with K = 0 there is one tile, of zeros, so that the tables are always filled in. */
INLINE bool starts_tile(i64 k, i64 depth)
{
    return k < depth || k <= 0;
}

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
template <class P, class S, class OTHER, class ARGUMENTS>
INLINE void redo_lines(const ARGUMENTS &a, span own, span other, int line_step, int other_step)
{
    ROLLED for (int line = threadIdx.x / 32; line < own.lines; line += P::threads / 32)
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
            in_shared<f32>(4 * (line * line_step + i * other_step)) = (f32)total;
        }
    }
    __syncthreads();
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
        poll<P::threads> in_doubt{P::last_poll};
        in_doubt.answer(threadIdx.x, doubts);
        __syncthreads();
        if (!in_doubt.has_yes())
            return;
        span rows = {r.row, r.whole_rows, a.size.depth, (int)r.rows};
        span columns = {r.column, r.whole_columns, a.size.depth, (int)r.columns};
        if constexpr (may_be_redone<A>)
            redo_lines<P, A, B>(a, rows, columns, P::pitch, 1);
        if constexpr (may_be_redone<B>)
            redo_lines<P, B, A>(a, columns, rows, 1, P::pitch);
    } else {
        __syncthreads();
    }
}
