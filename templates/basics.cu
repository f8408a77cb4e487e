/* What every kernel starts with. No header is included, so that users need no toolkit. */
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
/* For slow paths that many places share. The assembler ignores setmaxnreg if warps with different
 * shares of the registers call one function. */
#ifdef SHARES_REGISTERS
#define CALLED INLINE
#else
#define CALLED __device__ __noinline__
#endif
/* Marks a path that long runs of usual data do not take. Profilers can count the event, and
 * `./dev bench gpu-static` leaves the path out. */
#define RARE asm volatile("pmevent 0;")

/* Left to itself (0 blocks), the assembler trades registers for more blocks at once. If that makes
 * it spill, the host compiles again with ANY_REGISTERS. */
#ifdef ANY_REGISTERS
#define BOUNDS(THREADS, BLOCKS) __launch_bounds__(THREADS, 1)
#else
#define BOUNDS(THREADS, BLOCKS) __launch_bounds__(THREADS, BLOCKS)
#endif

constexpr u32 ALL_LANES = 0xffffffff;

/* The host fills in the next three, as codegen/cuda/program.h describes. */

/* A matrix, turned so that its rows are the ones in memory. Strides are in bytes. Codes that are
 * not whole bytes follow each other, whatever the column stride. */
struct plane {
    u8 *data;
    i64 row_stride, column_stride;
};

struct sizes {
    i64 rows, columns;
    i64 depth;                   /* Of a GEMM. */
    i64 tail_columns;            /* Of one more, shorter row, where the host has joined rows. */
    i64 term_rows, term_columns; /* Of a matrix whose blocks are added up. */
};

template <int PLANES, int WORDS> struct launch {
    sizes size;
    plane planes[PLANES];
    u32 words[WORDS];
};

/* Swizzled tiles need this alignment. */
extern __shared__ __align__(1024) u8 shared_memory[];

template <class T> INLINE T lesser(T a, T b)
{
    return a < b ? a : b;
}

template <class T> INLINE T greater(T a, T b)
{
    return a > b ? a : b;
}

/* An f32 total would grow until it lost its next terms. So at the end of each stretch of K, a
 * thread adds its totals to those in `earlier` and clears them. Those are volatile, which keeps
 * them out of the registers, and a product of one stretch never touches them. */
constexpr i64 STRETCH = 8192;

template <class T> constexpr bool has_stretches = false;
template <> constexpr bool has_stretches<f32> = true;

template <int COUNT, class T>
INLINE void end_stretch_if_due(T *totals, volatile f32 *earlier, i64 end, i64 depth)
{
    if constexpr (has_stretches<T>) {
        if ((u32)end % STRETCH != 0)
            return;
        RARE;
        if (end >= depth)
            return;
        UNROLL for (int n = 0; n < COUNT; n++)
        {
            earlier[n] = end == STRETCH ? totals[n] : earlier[n] + totals[n];
            totals[n] = 0;
        }
    }
}

template <int COUNT, class T> INLINE void add_earlier(T *totals, volatile f32 *earlier, i64 depth)
{
    if constexpr (has_stretches<T>) {
        if (depth > STRETCH)
            UNROLL for (int n = 0; n < COUNT; n++) totals[n] += earlier[n];
    }
}

/* What holds a code of so many bits: in a register, and in memory. */
template <int BITS> struct holder {
    typedef u32 lane;
    typedef typename holder<(BITS <= 8 ? 8 : BITS <= 16 ? 16 : 32)>::entry entry;
};

#define HOLDER(BITS, LANE, ENTRY)     \
    template <> struct holder<BITS> { \
        typedef LANE lane;            \
        typedef ENTRY entry;          \
    }

HOLDER(8, u32, u8);
HOLDER(16, u32, u16);
HOLDER(32, u32, u32);
HOLDER(64, u64, u64);

/* Neighbours that one access moves. */
template <class T, int COUNT> struct alignas(COUNT * sizeof(T)) several {
    T of[COUNT];
};

template <int BYTES> INLINE bool is_aligned(const plane &p)
{
    return (((u32)(u64)p.data | (u32)p.row_stride) & (BYTES - 1)) == 0;
}
