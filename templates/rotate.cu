/* The butterflies of a rotation, along the rows of a tile. Partners are in the same patch, in
 * another lane, or in another warp, which they reach through the start of shared memory. */

INLINE u32 butterfly(u32 own, u32 partner, bool is_upper)
{
    f32 mine = __uint_as_float(own);
    return __float_as_uint(__uint_as_float(partner) + (is_upper ? -mine : mine));
}

template <class CELLS> INLINE void trade_between_warps(CELLS &x, int warps)
{
    typedef typename CELLS::tiles L;
    u32 *words = (u32 *)shared_memory;
    UNROLL for (int h = 0; h < L::rows; h++)
    {
        UNROLL for (int w = 0; w < L::columns; w++) words[w * L::threads + threadIdx.x] =
            x.at(h, w);
        __syncthreads();
        UNROLL for (int w = 0; w < L::columns; w++) x.at(h, w) =
            butterfly(x.at(h, w), words[w * L::threads + (threadIdx.x ^ 32 * warps)],
                      threadIdx.x & 32 * warps);
        __syncthreads();
    }
}

template <int LENGTH, class CELLS> INLINE void rotate(CELLS &x)
{
    typedef typename CELLS::tiles L;
    constexpr int in_warp = L::columns * L::lanes_across;
    UNROLL for (int stride = 1; stride < LENGTH && stride < L::columns; stride *= 2)
    {
        CELLS before = x;
        FOR_CELLS(CELLS, h, w)
        x.at(h, w) = butterfly(before.at(h, w), before.at(h, w ^ stride), w & stride);
    }
    ROLLED for (int lanes = 1; lanes * L::columns < LENGTH && lanes < L::lanes_across; lanes *= 2)
    {
        FOR_CELLS(CELLS, h, w)
        x.at(h, w) = butterfly(x.at(h, w), __shfl_xor_sync(ALL_LANES, x.at(h, w), lanes),
                               threadIdx.x & lanes);
    }
    ROLLED for (int warps = 1; warps * in_warp < LENGTH; warps *= 2) trade_between_warps(x, warps);
}
