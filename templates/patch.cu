/* Who does what. A thread block takes one region of the matrix and covers it with tiles. Each
 * thread has one patch of a tile, in registers. An extent of 0 stands for all rows or columns. */

template <int PATCH_ROWS, int PATCH_COLUMNS, int LANES_ACROSS = 32, int WARPS_ACROSS = 1,
          int THREADS = 32>
struct tiling {
    static constexpr int rows = PATCH_ROWS, columns = PATCH_COLUMNS, threads = THREADS;
    static constexpr int lanes_across = LANES_ACROSS, lanes_down = 32 / LANES_ACROSS;
    static constexpr int warps_across = WARPS_ACROSS, warps_down = THREADS / 32 / WARPS_ACROSS;
    static constexpr int tile_rows = rows * lanes_down * warps_down;
    static constexpr int tile_columns = columns * lanes_across * warps_across;
};

struct region {
    i64 row, column, rows, columns;
    i64 whole_rows, whole_columns;
};

struct patch {
    i64 row, column;
    int rows, columns; /* From here to the region's end: more than the patch has, or none. */
    i64 whole_rows, whole_columns;

    INLINE bool holds(int h, int w) const
    {
        return h < rows && w < columns;
    }

    template <bool BY_COLUMNS> INLINE u64 index(int h, int w) const
    {
        return BY_COLUMNS ? (column + w) * whole_rows + row + h
                          : (row + h) * whole_columns + column + w;
    }

    template <bool ACROSS> INLINE patch turned() const
    {
        return ACROSS ? patch{column, row, columns, rows, whole_columns, whole_rows} : *this;
    }
};

/* The grid's y is short, so layers of it carry on. Past the last region, the result has no columns.
 */
template <i64 ROWS, i64 COLUMNS> INLINE region own_region(const sizes &size, u32 layer)
{
    i64 row = (i64)(layer * gridDim.y + blockIdx.y) * ROWS, column = blockIdx.x * COLUMNS;
    i64 rows = lesser(size.rows - row, ROWS), columns = size.columns;
    if (rows <= 0) {
        columns = rows > -ROWS ? size.tail_columns : 0;
        row = size.rows;
        rows = 1;
    }
    columns = COLUMNS ? lesser(columns - column, COLUMNS) : columns;
    return {row, column, rows, columns, size.rows, size.columns};
}

/* The totals that a GEMM left in shared memory. The tensor cores' skeletons shuffle each 128 bytes
 * in pieces of 16, so that neither their squares nor any patches meet in a bank. */
template <class T, int PITCH, bool IS_SHUFFLED> struct totals_of {
    const region &r;

    static INLINE u32 place(u32 row, u32 column)
    {
        u32 byte = column * sizeof(T), turn = byte / 128 % 8 ^ (row & 6) ^ row % 2 * 4;
        return row * PITCH * sizeof(T) + (IS_SHUFFLED ? byte ^ 16 * turn : byte);
    }
};

template <class L> INLINE int own_lane_across()
{
    return threadIdx.x % L::lanes_across;
}

template <class L> INLINE int own_lane_down()
{
    return threadIdx.x % 32 / L::lanes_across;
}

/* Of the tile that starts so far into the region. */
template <class L> INLINE patch own_patch(const region &r, int down, i64 across)
{
    int warp = threadIdx.x / 32;
    int row = down + (warp / L::warps_across * L::lanes_down + own_lane_down<L>()) * L::rows;
    int column = (warp % L::warps_across * L::lanes_across + own_lane_across<L>()) * L::columns;
    int columns = (int)lesser<i64>(r.columns - across, L::tile_columns);
    return {r.row + row,       r.column + across + column,
            (int)r.rows - row, columns - column,
            r.whole_rows,      r.whole_columns};
}

/* Lanes outside the matrix go along with the rest of their warp, which may need them to shuffle. */
INLINE bool warp_has_work(const patch &at)
{
    return __any_sync(ALL_LANES, at.holds(0, 0));
}

#define FOR_TILES(L, r, down, across)                              \
    ROLLED for (int down = 0; down < r.rows; down += L::tile_rows) \
        ROLLED for (i64 across = 0; across < r.columns; across += L::tile_columns)

/* How many positions along a patch are sure to share a block. */
__device__ constexpr int cell_extent(int patch_extent, i64 block)
{
    return block % patch_extent == 0 ? patch_extent : patch_extent % block == 0 ? (int)block : 1;
}

/* What a thread knows of each block that its patch meets. With blocks of 1 x 1, of each position.
 */
template <class T, class L, i64 BLOCK_ROWS, i64 BLOCK_COLUMNS> struct cells {
    typedef T type;
    typedef L tiles;
    static constexpr i64 block_rows = BLOCK_ROWS, block_columns = BLOCK_COLUMNS;
    static constexpr int down = cell_extent(L::rows, BLOCK_ROWS);
    static constexpr int across = cell_extent(L::columns, BLOCK_COLUMNS);
    T values[L::rows / down][L::columns / across];

    INLINE T &at(int h, int w)
    {
        return values[h / down][w / across];
    }
};

/* Visits the first position of each cell. */
#define FOR_CELLS(CELLS, h, w)                                       \
    UNROLL for (int h = 0; h < CELLS::tiles::rows; h += CELLS::down) \
        UNROLL for (int w = 0; w < CELLS::tiles::columns; w += CELLS::across)

#define FOR_PAIRS(CELLS, h, w)                                       \
    UNROLL for (int h = 0; h < CELLS::tiles::rows; h += CELLS::down) \
        UNROLL for (int w = 0; w < CELLS::tiles::columns; w += 2)
