/* The yardstick for casts. The benchmark races each variant and keeps the fastest. */
#include "bench.h"

#include "os/pool.h"

#if defined(__AVX__)
#include <immintrin.h>
#endif

typedef uint64_t chunk __attribute__((vector_size(32), may_alias));

/* Of this many values, codes of any width fill whole chunks. */
enum { GROUP_VALUES = 256, PREFETCH_CHUNKS = 64 };

static inline void put(chunk *to, chunk value, bool bypasses_cache)
{
#if defined(__AVX__)
    if (bypasses_cache) {
        _mm256_stream_si256((__m256i *)to, (__m256i)value);
        return;
    }
#else
    (void)bypasses_cache;
#endif
    *to = value;
}

/* Inlined with constant counts for the common widths, so that the loops unroll. */
static inline __attribute__((always_inline)) void move_groups(const traffic *t, int64_t first,
                                                              int64_t end, int reads, int writes)
{
    const chunk *from = (const chunk *)t->from->codes.data + first * reads;
    chunk *to = (chunk *)t->to->codes.data + first * writes;
    const uint64_t *scales_in = t->from->scales.data;
    uint64_t *scales_out = t->to->scales.data;
    bool prefetches = t->prefetches, bypasses_cache = t->bypasses_cache;
    for (int64_t group = first; group < end; group++, from += reads, to += writes) {
        chunk sum = {scales_in ? scales_in[group] : 0};
        for (int i = 0; prefetches && i < reads; i += 2)
            __builtin_prefetch(from + i + PREFETCH_CHUNKS);
        for (int i = 0; i < reads; i++)
            sum ^= from[i];
        for (int i = 0; i < writes; i++)
            put(to + i, sum, bypasses_cache);
        if (scales_out)
            scales_out[group] = sum[0];
    }
}

/* Scales are taken to be one byte for 32 values, as in the rows that use this. */
static void move_share(void *argument, int thread)
{
    const traffic *t = argument;
    int64_t groups = t->from->rows * t->from->columns / GROUP_VALUES;
    int64_t first = groups * thread / t->threads, end = groups * (thread + 1) / t->threads;
    int reads = t->from->spec->value.element.bits, writes = t->to->spec->value.element.bits;
    if (reads == 32 && writes == 8)
        move_groups(t, first, end, 32, 8);
    else if (reads == 32 && writes == 4)
        move_groups(t, first, end, 32, 4);
    else if (reads == 8 && writes == 32)
        move_groups(t, first, end, 8, 32);
    else if (reads == 4 && writes == 32)
        move_groups(t, first, end, 4, 32);
    else
        move_groups(t, first, end, reads, writes);
}

void traffic_run(void *argument)
{
    static pool *threads;
    if (!threads)
        threads = pool_create(usable_cores(), NULL, NULL);
    pool_run(threads, ((traffic *)argument)->threads, move_share, argument);
}
