/* A GEMM with a bit-defined accumulator. A step may take any number of neighbours along K, so each
 * side keeps its last two panels in a ring. Sums and totals stay in shared memory, totals first.
 *
 * P also has `group`, `interval`, the functions `add` and `promote`, and perhaps a `start`. */

template <class P> struct ring_line {
    const f32 *line;
    int first;

    INLINE u32 operator[](int i) const
    {
        return __float_as_uint(line[(first + i) % (2 * P::depth) * (P::side + 4)]);
    }
};

template <class SOURCE, class ARGUMENTS> INLINE u32 read_cell(const ARGUMENTS &a, const patch &at)
{
    SOURCE source;
    source.fetch(a, at);
    return source.decode(a, at).at(0, 0);
}

template <class P, class ARGUMENTS> struct modelled_product {
    static constexpr int cell_count = P::side * P::side, panel_entries = P::depth * (P::side + 4);
    const ARGUMENTS &a;
    const region &r;
    u32 *totals = (u32 *)shared_memory, *sums = totals + (P::promotes ? cell_count : 0);
    f32 *rings = (f32 *)(totals + 2 * cell_count);

    INLINE patch cell_at(int i) const
    {
        int h = i / P::side, w = i % P::side;
        return {r.row + h,          r.column + w, (int)r.rows - h,
                (int)r.columns - w, r.whole_rows, r.whole_columns};
    }

    template <class OPERAND> INLINE void decode(f32 *ring, i64 first, i64 whole, i64 lines, i64 k)
    {
        side<P, OPERAND> own = {ring + k / P::depth % 2 * panel_entries, first, whole, a.size.depth,
                                (int)lines};
        own.fetch(a, k);
        own.decode(a, k);
    }

    INLINE void promote(int i, u32 sum, i64 k)
    {
        u32 x = 0, y = 0;
        if constexpr (P::scales_runs) {
            patch at = cell_at(i);
            x = read_cell<typename P::a_scales>(a, {block_of<P::a_run>(k), at.row, 1, at.rows});
            y = read_cell<typename P::b_scales>(a,
                                                {block_of<P::b_run>(k), at.column, 1, at.columns});
        }
        totals[i] = P::promote(totals[i], sum, x, y);
    }

    INLINE void add_groups(int i, i64 first, i64 end)
    {
        u32 sum = sums[i];
        ROLLED for (i64 k = first; k < end; k += P::group)
        {
            int place = (int)(k % (2 * P::depth));
            sum = P::add(a, cell_at(i), sum, (u32)k, ring_line<P>{rings + i / P::side, place},
                         ring_line<P>{rings + 2 * panel_entries + i % P::side, place});
            if (P::promotes && k + P::group >= end_of_run<P::interval>(k, a.size.depth)) {
                promote(i, sum, k);
                sum = 0;
            }
        }
        sums[i] = sum;
    }

#define FOR_OWN_CELLS(i) ROLLED for (int i = threadIdx.x; i < cell_count; i += GEMM_THREADS)

    INLINE void compute()
    {
        FOR_OWN_CELLS(i)
        {
            totals[i] = sums[i] = 0;
            if constexpr (P::has_start)
                sums[i] = read_cell<typename P::start>(a, cell_at(i));
        }
        ROLLED for (i64 k = 0, done = 0; done < a.size.depth; k += P::depth)
        {
            decode<typename P::a>(rings, r.row, r.whole_rows, r.rows, k);
            decode<typename P::b>(rings + 2 * panel_entries, r.column, r.whole_columns, r.columns,
                                  k);
            __syncthreads();
            i64 ready = (k + P::depth) / P::group * P::group;
            FOR_OWN_CELLS(i)
            {
                if (cell_at(i).holds(0, 0))
                    add_groups(i, done, lesser(ready, a.size.depth));
            }
            done = ready;
            __syncthreads();
        }
        __syncthreads();
    }
};

template <class P, class ARGUMENTS>
INLINE void multiply_modelled(const ARGUMENTS &a, const region &r)
{
    modelled_product<P, ARGUMENTS>{a, r}.compute();
}
