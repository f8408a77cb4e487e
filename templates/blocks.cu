/* Grids, which have an entry for each block, and the reductions that make them. A reduction takes
 * the largest key, or their sum: within a patch, then across a group of lanes, and if the block is
 * larger still, in a table. */

template <i64 BLOCK> INLINE i64 block_of(i64 position)
{
    return BLOCK ? (u64)position / (BLOCK ? BLOCK : 1) : 0;
}

template <i64 RUN> INLINE i64 end_of_run(i64 k, i64 depth)
{
    return RUN ? lesser((block_of<RUN>(k) + 1) * RUN, depth) : depth;
}

struct by_maximum {
    template <class T> static INLINE T of(T a, T b)
    {
        return greater(a, b);
    }

    template <class T> static INLINE void into_table(T *kept, T key)
    {
        atomicMax(kept, key);
    }

    /* Keys only grow, so an old reading is never too high. Most are then spared the atomic. */
    template <class T> static INLINE void into_memory(T *kept, T key)
    {
        if (key > *(volatile T *)kept)
            atomicMax(kept, key);
    }
};

struct by_adding {
    static INLINE u64 of(u64 a, u64 b)
    {
        return __double_as_longlong(__longlong_as_double(a) + __longlong_as_double(b));
    }

    static INLINE void into_table(u64 *kept, u64 key)
    {
        atomicAdd((f64 *)kept, __longlong_as_double(key));
    }

    static INLINE void into_memory(u64 *kept, u64 key)
    {
        into_table(kept, key);
    }
};

/* For entries that are packed or misaligned. */
CALLED u64 load_bytes(const u8 *from, int bytes)
{
    u64 bits = 0;
    ROLLED for (int i = 0; i < bytes; i++) bits |= (u64)from[i] << 8 * i;
    return bits;
}

CALLED void store_bytes(u8 *to, int bytes, u64 bits)
{
    ROLLED for (int i = 0; i < bytes; i++) to[i] = (u8)(bits >> 8 * i);
}

/* A plane that is used an entry at a time. Only whole bytes can be stored. */
template <int BITS, bool ACROSS> struct grid {
    typedef typename holder<BITS>::lane type;
    typedef typename holder<BITS>::entry entry;
    const plane &p;

    INLINE u8 *address(i64 row, i64 column) const
    {
        return p.data + (ACROSS ? column : row) * p.row_stride +
               (ACROSS ? row : column) * p.column_stride;
    }

    INLINE bool has_aligned_entries() const
    {
        return is_aligned<sizeof(entry)>(p) && (p.column_stride & (sizeof(entry) - 1)) == 0;
    }

    INLINE type load(i64 row, i64 column) const
    {
        if constexpr (BITS % 8 != 0) {
            u64 bit = (ACROSS ? row : column) * BITS;
            const u8 *first = p.data + (ACROSS ? column : row) * p.row_stride + bit / 8;
            return (u32)(load_bytes(first, (bit % 8 + BITS + 7) / 8) >> bit % 8) &
                   ALL_LANES >> (32 - BITS);
        } else if (BITS == 8 * sizeof(entry) && has_aligned_entries()) {
            return *(const entry *)address(row, column);
        } else {
            RARE;
            return (type)load_bytes(address(row, column), BITS / 8);
        }
    }

    INLINE void store(i64 row, i64 column, type code) const
    {
        static_assert(BITS == 8 * sizeof(entry), "entries fill their containers");
        if (has_aligned_entries()) {
            *(entry *)address(row, column) = (entry)code;
        } else {
            RARE;
            store_bytes(address(row, column), BITS / 8, code);
        }
    }

    template <class BY> INLINE void raise(i64 row, i64 column, type key) const
    {
        BY::into_memory((type *)address(row, column), key);
    }
};

/* The part of a grid that one region meets, in shared memory. */
template <class T, i64 BLOCK_ROWS, i64 BLOCK_COLUMNS, int ROWS, int COLUMNS, int THREADS>
struct table {
    T *entries;
    const region &r;

    INLINE T &at(i64 row, i64 column) const
    {
        return entries[(int)(row - block_of<BLOCK_ROWS>(r.row)) * COLUMNS +
                       (int)(column - block_of<BLOCK_COLUMNS>(r.column))];
    }

    INLINE T load(i64 row, i64 column) const
    {
        return at(row, column);
    }

    template <class BY> INLINE void raise(i64 row, i64 column, T key) const
    {
        BY::into_table(&at(row, column), key);
    }

    template <class F> INLINE void change_each(F change) const
    {
        ROLLED for (int i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS) entries[i] =
            change(entries[i]);
    }

    INLINE void clear() const
    {
        ROLLED for (int i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS) entries[i] = 0;
    }

    template <class F> INLINE void visit_each(F visit) const
    {
        ROLLED for (int i = threadIdx.x; i < ROWS * COLUMNS; i += THREADS)
        {
            i64 row = block_of<BLOCK_ROWS>(r.row) + i / COLUMNS;
            i64 column = block_of<BLOCK_COLUMNS>(r.column) + i % COLUMNS;
            if (row > block_of<BLOCK_ROWS>(r.row + r.rows - 1) ||
                column > block_of<BLOCK_COLUMNS>(r.column + r.columns - 1))
                continue;
            visit(row, column, entries[i]);
        }
    }

    template <class BY, class GRID> INLINE void merge_into(const GRID &whole) const
    {
        visit_each([&](i64 row, i64 column, T key) { whole.template raise<BY>(row, column, key); });
    }

    template <class GRID> INLINE void store_to(const GRID &whole) const
    {
        visit_each([&](i64 row, i64 column, T code) { whole.store(row, column, code); });
    }
};

#define BLOCK_AT(CELLS, at, h, w) \
    block_of<CELLS::block_rows>(at.row + h), block_of<CELLS::block_columns>(at.column + w)

template <class CELLS, class SOURCE>
INLINE void load_cells(CELLS &to, const SOURCE &from, const patch &at)
{
    FOR_CELLS(CELLS, h, w)
    to.at(h, w) = at.holds(h, w) ? (typename CELLS::type)from.load(BLOCK_AT(CELLS, at, h, w)) : 0;
}

template <class CELLS, class T, int PITCH, bool IS_SHUFFLED>
INLINE void load_cells(CELLS &to, const totals_of<T, PITCH, IS_SHUFFLED> &from, const patch &at)
{
    typedef typename CELLS::tiles L;
    constexpr int each = L::columns * sizeof(T) < 16 ? L::columns : 16 / sizeof(T);
    UNROLL for (int h = 0; h < L::rows; h++) UNROLL for (int w = 0; w < L::columns; w += each)
    {
        several<T, each> some = {};
        if (at.holds(h, w))
            some = *(const several<T, each> *)(shared_memory +
                                               from.place(at.row - from.r.row + h,
                                                          at.column - from.r.column + w));
        UNROLL for (int i = 0; i < each; i++) to.at(h, w + i) = some.of[i];
    }
}

/* One block's part of a plane of tables. */
template <class GRID, int ROWS, int COLUMNS> struct stored_table {
    const plane *p;
    i64 row, column;

    INLINE u32 operator[](u32 index) const
    {
        return GRID{*p}.load(row * ROWS + (ROWS > 1 ? index : 0),
                             column * COLUMNS + (COLUMNS > 1 ? index : 0));
    }
};

/* A position outside the matrix gets the first table. */
template <class CELLS> INLINE void find_tables(CELLS &to, const plane &p, const patch &at)
{
    typedef typename CELLS::type type;
    FOR_CELLS(CELLS, h, w)
    to.at(h, w) = at.holds(h, w) ? type{&p, BLOCK_AT(CELLS, at, h, w)} : type{&p, 0, 0};
}

template <i64 BLOCK> INLINE bool starts_block(i64 position)
{
    return position == block_of<BLOCK>(position) * BLOCK;
}

/* Each entry is stored by the thread that has its block's first position. */
template <class GRID, class CELLS>
INLINE void store_cells(const GRID &to, CELLS &codes, const patch &at)
{
    FOR_CELLS(CELLS, h, w)
    if (at.holds(h, w) && starts_block<CELLS::block_rows>(at.row + h) &&
        starts_block<CELLS::block_columns>(at.column + w))
        to.store(BLOCK_AT(CELLS, at, h, w), codes.at(h, w));
}

/* The lanes of a warp that meet in a reduction. Their patches lie in one row of blocks, or one
 * column, or both. */
template <int DOWN, int ACROSS, class BY> struct group {
    template <class L> static INLINE bool is_led_by_me()
    {
        return own_lane_down<L>() % DOWN == 0 && own_lane_across<L>() % ACROSS == 0;
    }

    /* Each lane of the group gets the joint key of each cell. */
    template <class CELLS, class KEYS>
    static INLINE void combine(CELLS &joint, KEYS keys, const patch &at)
    {
        typedef typename CELLS::tiles L;
        if (!at.holds(L::rows - 1, L::columns - 1)) {
            RARE;
            FOR_CELLS(KEYS, h, w) keys.at(h, w) = at.holds(h, w) ? keys.at(h, w) : 0;
        }
        FOR_CELLS(CELLS, h, w) joint.at(h, w) = 0;
        FOR_CELLS(KEYS, h, w) joint.at(h, w) = BY::of(joint.at(h, w), keys.at(h, w));
        FOR_CELLS(CELLS, h, w)
        {
            auto &key = joint.at(h, w);
            UNROLL for (int step = 1; step < ACROSS; step *= 2) key =
                BY::of(key, __shfl_xor_sync(ALL_LANES, key, step));
            UNROLL for (int step = 1; step < DOWN; step *= 2) key =
                BY::of(key, __shfl_xor_sync(ALL_LANES, key, step * L::lanes_across));
        }
    }

    template <class TARGET, class CELLS>
    static INLINE void raise(const TARGET &to, CELLS &keys, const patch &at)
    {
        if (!is_led_by_me<typename CELLS::tiles>())
            return;
        FOR_CELLS(CELLS, h, w)
        if (at.holds(h, w))
            to.template raise<BY>(BLOCK_AT(CELLS, at, h, w), keys.at(h, w));
    }
};
