/* The inline PTX of the tensor-core skeletons. Shared memory goes by offsets from its start. */

INLINE u32 shared_address(u32 offset)
{
    return (u32)__cvta_generic_to_shared(shared_memory) + offset;
}

/* The compiler must then keep it, and cannot work it out again in each turn of a loop. */
template <class T> INLINE T pinned(T value)
{
    if constexpr (sizeof(T) == 8)
        asm volatile("" : "+l"(value));
    else
        asm volatile("" : "+r"(value));
    return value;
}

/* A signed offset cannot wrap, so its constant part can go in the instruction. */
template <class T> INLINE T &in_shared(int offset)
{
    return *(T *)(shared_memory + offset);
}

/* ---- Decoding pairs ---- */

/* Each lane has one entry of a table. The low five bits of each half name a lane. */
INLINE u32 look_up_pair(u32 entry, u32 indexes)
{
    return __byte_perm(__shfl_sync(ALL_LANES, entry, indexes),
                       __shfl_sync(ALL_LANES, entry, indexes >> 16), 0x5410);
}

/* From the low byte of each half. */
#define PAIR_FROM(NAME)                               \
    INLINE u32 pair_from_##NAME(u32 codes)            \
    {                                                 \
        u32 pair;                                     \
        asm("cvt.rn.f16x2." #NAME "x2 %0, %1;"        \
            : "=r"(pair)                              \
            : "h"((u16)__byte_perm(codes, 0, 0x20))); \
        return pair;                                  \
    }

PAIR_FROM(e4m3)
PAIR_FROM(e5m2)

/* The first so many threads of the block wait for each other. */
template <int THREADS> INLINE void meet_among()
{
    asm volatile("barrier.sync.aligned 1, %0;" ::"n"(THREADS) : "memory");
}

/* ---- Copies by each thread. Past the source's bytes, they write zeros. ---- */

template <int BYTES> INLINE void copy_async(u32 to, const u8 *from, int source_bytes)
{
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                     "l"(__cvta_generic_to_global(from)), "r"(source_bytes)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                     "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"(source_bytes)
                     : "memory");
}

/* All of the bytes or none, which takes fewer instructions. */
template <int BYTES> INLINE void copy_async_if(bool has_source, u32 to, const u8 *from)
{
#define COPY_IF(CACHE)                                                                 \
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %3, 0; cp.async." CACHE               \
                 ".shared.global [%0], [%1], %2, p; }" ::"r"(shared_address(to)),      \
                 "l"(__cvta_generic_to_global(from)), "n"(BYTES), "r"((u32)has_source) \
                 : "memory")
    if constexpr (BYTES == 16)
        COPY_IF("cg");
    else
        COPY_IF("ca");
}

INLINE void close_copy_group()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int NEWEST> INLINE void wait_for_copies_but()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(NEWEST) : "memory");
}

/* ---- A warp's tensor core ---- */

#define LOAD_MATRICES(SUFFIX)                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" SUFFIX ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                         \
                 : "r"(row)                                                                   \
                 : "memory")

/* Each eight lanes give the addresses of the 16-byte rows of one matrix. */
template <bool TRANSPOSES> INLINE void load_matrices(u32 *to, u32 row)
{
    if constexpr (TRANSPOSES)
        LOAD_MATRICES(".trans");
    else
        LOAD_MATRICES("");
}

#define FOUR_SUMS(KIND, i) KIND(sums[i]), KIND(sums[i + 1]), KIND(sums[i + 2]), KIND(sums[i + 3])

#define MMA(TYPES, KIND)                                                         \
    static INLINE void multiply(sum *sums, const u32 *x, const u32 *y)           \
    {                                                                            \
        asm("mma.sync.aligned.m16n8" TYPES                                       \
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
            : FOUR_SUMS(KIND, 0)                                                 \
            : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1])); \
    }

/* ---- Hopper: mbarriers, copies by tensor maps, and a warpgroup's tensor cores ---- */

struct alignas(128) tensor_map {
    u64 opaque[16];
};

/* A try sleeps for up to a microsecond, so a deadlock ends in a trap within a minute. Tries are
 * counted, since a clock would go on while another process has the GPU. */
constexpr u32 MOST_TRIES = 1 << 25;

struct mbarrier {
    u32 offset;

    INLINE void make(int arrivals) const
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(offset)),
                     "r"(arrivals)
                     : "memory");
    }

    /* One lane arrives for its warp. */
    INLINE void arrive() const
    {
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(offset))
                         : "memory");
    }

    /* Each thread arrives once its copies so far have landed. */
    INLINE void arrive_after_copies() const
    {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(offset))
            : "memory");
    }

    INLINE void arrive_expecting(int bytes) const
    {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(offset)),
            "r"(bytes)
            : "memory");
    }

    INLINE void wait(u32 parity) const
    {
        ROLLED for (u32 is_over = 0, tries = 0; !is_over; tries++)
        {
            if (tries == MOST_TRIES)
                __trap();
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2, "
                         "1000; selp.b32 %0, 1, 0, p; }"
                         : "=r"(is_over)
                         : "r"(shared_address(offset)), "r"(parity)
                         : "memory");
        }
    }

    INLINE void copy_box(u32 to, const tensor_map &map, int x, int y) const
    {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
                     "l"(&map), "r"(x), "r"(y), "r"(shared_address(offset))
                     : "memory");
    }
};

/* Lets wgmma and the tensor maps' copies see what this thread stored. */
INLINE void fence_for_async_proxy()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Rows of 128 swizzled bytes, whose groups of eight are 1024 bytes apart. */
INLINE u64 describe_tile(u32 offset)
{
    return (shared_address(offset) & 0x3ffff) >> 4 | 1 << 16 | (u64)(1024 >> 4) << 32 | 1ull << 62;
}

#define SHARE_REGISTERS(WAY, COUNT) \
    asm volatile("setmaxnreg." WAY ".sync.aligned.u32 %0;" ::"n"(COUNT))

/* The sum of a word's four bytes, added to another. */
template <bool IS_SIGNED> INLINE i32 add_bytes(u32 word, i32 sum)
{
    if constexpr (IS_SIGNED)
        asm("dp4a.s32.s32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(word));
    else
        asm("dp4a.u32.u32 %0, %1, 0x01010101, %0;" : "+r"(sum) : "r"(word));
    return sum;
}

INLINE void begin_wgmmas()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void commit_wgmmas()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void await_wgmmas()
{
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

/* Keeps the compiler from moving a use of the register past the functions above. */
INLINE void hold(f32 &sum)
{
    asm volatile("" : "+f"(sum)::"memory");
}

INLINE void hold(i32 &sum)
{
    asm volatile("" : "+r"(sum)::"memory");
}

INLINE void hold(u32 &fragment)
{
    asm volatile("" : "+r"(fragment)::"memory");
}
