/* A tiled GEMM for any two specs. A thread block decodes a panel of each operand into shared
 * memory, and each of its 16 x 16 threads keeps a square of sums in registers. Sums go in k order.
 * The totals end in shared memory, where the rest of the pass finds them.
 *
 * P is generated. It has the sizes, the types of sums and totals, the operands `a` and `b`, and for
 * scaled runs their `a_scales` and `b_scales`. */

constexpr int GEMM_THREADS = 256, PANEL_RUN = 8;

template <class T> struct alignas(16) four_of {
    T values[4];
};

INLINE f32 real_of(u32 bits)
{
    return __uint_as_float(bits);
}

INLINE f64 real_of(u64 bits)
{
    return __longlong_as_double((i64)bits);
}

/* A thread's rows, or columns, come in fours that are 64 apart, so that neighbours read
 * neighbouring memory. */
INLINE int own_line(int thread, int i)
{
    return i / 4 * 64 + thread * 4 + i % 4;
}

/* One side: lines are A's rows or B's columns. The panel has a row for each k. */
template <class P, class OPERAND> struct side {
    typedef typename P::sum T;
    static constexpr int pitch = P::side + 4, bytes = P::depth * pitch * sizeof(T);
    static_assert(P::side * P::depth == GEMM_THREADS * PANEL_RUN, "each thread decodes one run");
    T *panel;
    i64 first, whole, depth;
    int lines;
    OPERAND operand;

    static INLINE int own_k()
    {
        return OPERAND::is_along_k ? threadIdx.x / P::side * PANEL_RUN
                                   : threadIdx.x / (P::side / PANEL_RUN);
    }

    static INLINE int own_first_line()
    {
        return OPERAND::is_along_k ? threadIdx.x % P::side
                                   : threadIdx.x % (P::side / PANEL_RUN) * PANEL_RUN;
    }

    INLINE patch patch_at(i64 k) const
    {
        int terms = (int)lesser<i64>(depth - k, P::depth) - own_k();
        patch by_k = {k + own_k(), first + own_first_line(), terms, lines - own_first_line(), depth,
                      whole};
        return by_k.turned<OPERAND::is_along_k>();
    }

    template <class ARGUMENTS> INLINE void fetch(const ARGUMENTS &a, i64 k)
    {
        operand.fetch(a, patch_at(k));
    }

    /* Past the end of K both sides must be zero, since anything else could be NaN. */
    template <class ARGUMENTS> INLINE void decode(const ARGUMENTS &a, i64 k)
    {
        patch at = patch_at(k);
        auto bits = operand.decode(a, at);
        UNROLL for (int i = 0; i < PANEL_RUN; i++)
            panel[own_k() * pitch + own_first_line() + i * (OPERAND::is_along_k ? pitch : 1)] =
                at.holds(0, i) ? real_of(bits.at(0, i)) : 0;
    }

    INLINE void read(T *factors, int k, int thread) const
    {
        UNROLL for (int i = 0; i < P::side / 16; i += 4) * (four_of<T> *)(factors + i) =
            *(const four_of<T> *)(panel + k * pitch + own_line(thread, i));
    }

    template <class SCALES, class ARGUMENTS, class S>
    INLINE void read_scales(const ARGUMENTS &a, S *scales, i64 run, int thread) const
    {
        UNROLL for (int i = 0; i < P::side / 16; i++)
        {
            patch at = {run, first + own_line(thread, i), 1, lines - own_line(thread, i)};
            SCALES source;
            source.fetch(a, at);
            scales[i] = real_of(source.decode(a, at).at(0, 0));
        }
    }
};

template <class P, class ARGUMENTS> struct product {
    typedef typename P::sum sum;
    typedef typename P::total total;
    static constexpr int N = P::side / 16;
    const ARGUMENTS &a;
    side<P, typename P::a> left;
    side<P, typename P::b> right;
    int down = threadIdx.x / 16, across = threadIdx.x % 16;
    sum sums[N][N] = {};
    total totals[N][N] = {};

#define FOR_SQUARE(i, j) UNROLL for (int i = 0; i < N; i++) UNROLL for (int j = 0; j < N; j++)

    INLINE void add_products(int k)
    {
        alignas(16) sum x[N], y[N];
        left.read(x, k, down);
        right.read(y, k, across);
        FOR_SQUARE(i, j) sums[i][j] = fma(x[i], y[j], sums[i][j]);
    }

    /* The smaller scale goes first, so nothing overflows on the way to a result that fits. */
    INLINE void promote(i64 last_k)
    {
        if constexpr (P::scales_runs) {
            total x[N], y[N];
            left.template read_scales<typename P::a_scales>(a, x, block_of<P::a_run>(last_k), down);
            right.template read_scales<typename P::b_scales>(a, y, block_of<P::b_run>(last_k),
                                                             across);
            FOR_SQUARE(i, j)
            {
                bool is_ordered = fabs(x[i]) < fabs(y[j]);
                totals[i][j] = fma(sums[i][j] * (is_ordered ? x[i] : y[j]),
                                   is_ordered ? y[j] : x[i], totals[i][j]);
            }
        } else {
            FOR_SQUARE(i, j) totals[i][j] += sums[i][j];
        }
        FOR_SQUARE(i, j) sums[i][j] = 0;
    }

    /* Integers add exactly up to the end of a run, and then join the totals. */
    INLINE void add_runs(i64 first_k)
    {
        i64 depth = a.size.depth;
        ROLLED for (int k = 0; k < P::depth && first_k + k < depth;)
        {
            i64 end = lesser(end_of_run<P::a_run>(first_k + k, depth),
                             end_of_run<P::b_run>(first_k + k, depth));
            ROLLED for (int stop = (int)lesser<i64>(end - first_k, P::depth); k < stop; k++)
                add_products(k);
            if (first_k + k == end)
                promote(end - 1);
        }
    }

    INLINE auto *running_totals()
    {
        if constexpr (P::promotes)
            return totals[0];
        else
            return sums[0];
    }

    /* Each turn fetches the next panel before it works on its own, which hides the wait. */
    INLINE void compute()
    {
        volatile f32 earlier[N * N];
        ROLLED for (i64 k = -P::depth; k < a.size.depth; k += P::depth)
        {
            if (k >= 0) {
                left.decode(a, k);
                right.decode(a, k);
                __syncthreads();
            }
            left.fetch(a, k + P::depth);
            right.fetch(a, k + P::depth);
            if (k < 0)
                continue;
            if constexpr (P::promotes) {
                add_runs(k);
            } else {
                _Pragma("unroll 2") for (int i = 0; i < P::depth; i++) add_products(i);
            }
            end_stretch_if_due<N * N>(running_totals(), earlier, k + P::depth, a.size.depth);
            __syncthreads();
        }
        add_earlier<N * N>(running_totals(), earlier, a.size.depth);
        FOR_SQUARE(i, j)
        ((total *)shared_memory)[own_line(down, i) * P::side + own_line(across, j)] =
            P::promotes ? totals[i][j] : sums[i][j];
        __syncthreads();
    }
};

template <class P, class ARGUMENTS> INLINE void multiply(const ARGUMENTS &a, const region &r)
{
    typedef typename P::sum T;
    T *second = (T *)(shared_memory + side<P, typename P::a>::bytes);
    product<P, ARGUMENTS>{a,
                          {(T *)shared_memory, r.row, r.whole_rows, a.size.depth, (int)r.rows},
                          {second, r.column, r.whole_columns, a.size.depth, (int)r.columns}}
        .compute();
}
