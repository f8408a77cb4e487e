/* Sums in pairs, whose order is part of their result. A missing term counts as 0. */

INLINE u32 plus(u32 a, u32 b)
{
    return __float_as_uint(__uint_as_float(a) + __uint_as_float(b));
}

/* Neighbours meet within a patch, then across so many lanes. Only the cells that start a stretch of
 * OTHER positions along the other axis are still of use. */
template <bool DOWN, int LENGTH, int LANES, int OTHER, class KEYS> INLINE void add_along(KEYS &keys)
{
    constexpr int lane_step = DOWN ? KEYS::tiles::lanes_across : 1;
    UNROLL for (int span = DOWN ? KEYS::down : KEYS::across; span < LENGTH; span *= 2)
    {
        FOR_CELLS(KEYS, h, w)
        if ((DOWN ? h : w) % (2 * span) == 0 && (DOWN ? w : h) % OTHER == 0)
            keys.at(h, w) = plus(keys.at(h, w), keys.at(DOWN ? h + span : h, DOWN ? w : w + span));
    }
    UNROLL for (int step = 1; step < LANES; step *= 2)
    {
        FOR_CELLS(KEYS, h, w)
        if ((DOWN ? h : w) == 0 && (DOWN ? w : h) % OTHER == 0)
            keys.at(h, w) =
                plus(keys.at(h, w), __shfl_xor_sync(ALL_LANES, keys.at(h, w), step * lane_step));
    }
}

/* For blocks whose sides are powers of two, and lie within a group of lanes; or for a tile's part
 * of a row. Several lanes may have the same key, and only the first counts it. */
template <int DOWN, int ACROSS, bool BY_COLUMNS, class CELLS, class KEYS>
INLINE void add_in_pairs(CELLS &sums, KEYS keys, const patch &at)
{
    FOR_CELLS(KEYS, h, w)
    if (!at.holds(h, w) || !starts_block<KEYS::block_rows>(at.row + h) ||
        !starts_block<KEYS::block_columns>(at.column + w))
        keys.at(h, w) = 0;
    if constexpr (BY_COLUMNS) {
        add_along<true, CELLS::down, DOWN, 1>(keys);
        add_along<false, CELLS::across, ACROSS, CELLS::down>(keys);
    } else {
        add_along<false, CELLS::across, ACROSS, 1>(keys);
        add_along<true, CELLS::down, DOWN, CELLS::across>(keys);
    }
    FOR_CELLS(CELLS, h, w) sums.at(h, w) = keys.at(h, w);
}

/* A warp takes its rows' tiles in turn. Lane n keeps the sum of 2^n tiles that waits for its
 * neighbour, as a binary counter carries. The last tile's turn puts the total in the table. */
template <class CELLS, class TABLE>
INLINE void add_to_rows(const TABLE &totals, CELLS &waiting, CELLS &sums, const patch &at)
{
    constexpr int width = CELLS::tiles::tile_columns;
    const u32 done = (u32)(at.column / width),
              count = (u32)((at.whole_columns + width - 1) / width);
    FOR_CELLS(CELLS, h, w)
    {
        u32 sum = sums.at(h, w);
        int level = 0;
        ROLLED for (; done >> level & 1; level++) sum =
            plus(sum, __shfl_sync(ALL_LANES, waiting.at(h, w), level));
        if (threadIdx.x % 32 == level)
            waiting.at(h, w) = sum;
        if (done + 1 < count)
            continue;
        ROLLED for (level++; level < 32 && count >> level; level++)
        {
            u32 earlier = __shfl_sync(ALL_LANES, waiting.at(h, w), level);
            sum = count >> level & 1 ? plus(sum, earlier) : sum;
        }
        if (threadIdx.x % 32 == 0 && at.holds(h, 0))
            totals.at(at.row + h, 0) = sum;
    }
}

/* A source for load_cells: one thread adds up a block of any shape from memory. With several PARTS,
 * there is one block, and a thread takes one subtree of it. */
template <i64 ROWS, i64 COLUMNS, int PARTS, class GRID> struct added_up {
    GRID terms;
    const sizes &size;

    __device__ __noinline__ u32 load(i64 row, i64 column) const
    {
        const i64 width = COLUMNS ? COLUMNS : greater<i64>(size.term_columns, 1);
        const i64 top = row * ROWS, left = PARTS > 1 ? 0 : column * COLUMNS;
        const i64 rows = ROWS ? lesser(size.term_rows - top, ROWS) : size.term_rows;
        const i64 columns = lesser(size.term_columns - left, width);
        i64 first = 0, count = rows > 0 ? (rows - 1) * width + columns : 0;
        if constexpr (PARTS > 1) {
            i64 length = 1;
            ROLLED while (length * PARTS < count) length *= 2;
            first = column * length;
            count = lesser(count - first, length);
        }
        u32 waiting[55], total = 0;
        i64 down = first / width, across = first % width;
        ROLLED for (i64 done = 0; done < count; done++)
        {
            u32 sum = across < columns ? terms.load(top + down, left + across) : 0;
            int level = 0;
            ROLLED for (; done >> level & 1; level++) sum = plus(sum, waiting[level]);
            waiting[level] = sum;
            down += ++across == width;
            across = across == width ? 0 : across;
        }
        ROLLED for (int level = 0; count >> level > 0; level++) total =
            count >> level & 1 ? plus(total, waiting[level]) : total;
        return total;
    }
};
