/* The yardsticks for casts, and for products that only wait for memory. The benchmark races each
 * variant and keeps the fastest. */
#include "bench.h"

#include "os/pool.h"

#if defined(__AVX__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
enum { CHUNK_BYTES = 64 };
#else
enum { CHUNK_BYTES = 32 };
#endif

typedef uint64_t chunk __attribute__((vector_size(CHUNK_BYTES), may_alias));

/* Of this many values, codes of any width fill whole chunks. */
enum {
    GROUP_VALUES = 8 * CHUNK_BYTES,
    LINE_CHUNKS = 64 / CHUNK_BYTES,
    PREFETCH_CHUNKS = 2048 / CHUNK_BYTES
};

/* These loops skip to a line's start, and leave out the last group to make up for it. */
static chunk *first_chunk(const fpjit_plane *plane)
{
    return (chunk *)((char *)plane->data + -(uintptr_t)plane->data % 64);
}

static inline void put(chunk *to, chunk value, bool bypasses_cache)
{
#if defined(__AVX512F__)
    if (bypasses_cache) {
        _mm512_stream_si512((__m512i *)to, (__m512i)value);
        return;
    }
#elif defined(__AVX__)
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
    const chunk *from = first_chunk(&t->from->codes) + first * reads;
    chunk *to = first_chunk(&t->to->codes) + first * writes;
    const uint64_t *scales_in = t->from->scales.data;
    uint64_t *scales_out = t->to->scales.data;
    bool prefetches = t->prefetches, bypasses_cache = t->bypasses_cache;
    for (int64_t group = first; group < end; group++, from += reads, to += writes) {
        chunk sum = {scales_in ? scales_in[group * CHUNK_BYTES / 32] : 0};
        for (int i = 0; prefetches && i < reads; i += LINE_CHUNKS)
            __builtin_prefetch(from + i + PREFETCH_CHUNKS);
        for (int i = 0; i < reads; i++)
            sum ^= from[i];
        for (int i = 0; i < writes; i++)
            put(to + i, sum, bypasses_cache);
        if (scales_out)
            scales_out[group * CHUNK_BYTES / 32] = sum[0];
    }
}

/* Scales are taken to be one byte for 32 values, as in the rows that use this. */
static void move_share(void *argument, int thread)
{
    const traffic *t = argument;
    int64_t groups = t->from->rows * t->from->columns / GROUP_VALUES - 2;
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

static void run_shares(int count, fpjit_task *task, void *argument)
{
    static pool *threads;
    if (!threads)
        threads = pool_create(usable_cores(), NULL, NULL);
    pool_run(threads, count, task, argument);
}

void traffic_run(void *argument)
{
    run_shares(((traffic *)argument)->threads, move_share, argument);
}

static void copy_share(void *argument, int thread)
{
    const traffic *t = argument;
    size_t share = t->to->codes.bytes / (size_t)t->threads, first = share * (size_t)thread;
    memcpy((char *)t->to->codes.data + first, (const char *)t->from->codes.data + first, share);
}

void memcpy_run(void *argument)
{
    run_shares(((traffic *)argument)->threads, copy_share, argument);
}

static inline __attribute__((always_inline)) void read_streams(const chunk *from, int64_t length,
                                                               int streams)
{
    chunk sum = {0};
    for (int64_t i = 0; i < length; i += LINE_CHUNKS) {
        for (int s = 0; s < streams; s++) {
            __builtin_prefetch(from + s * length + i + PREFETCH_CHUNKS);
            for (int k = 0; k < LINE_CHUNKS; k++)
                sum ^= from[s * length + i + k];
        }
    }
    volatile chunk kept = sum;
    (void)kept;
}

static void read_share(void *argument, int thread)
{
    const reading *r = argument;
    for (int i = 0; i < r->count; i++) {
        for (size_t which = 0; which < FPJIT_MOST_PLANES; which++) {
            const fpjit_plane *plane = fpjit_tensor_plane(&r->tensors[i], which);
            int64_t lines = (int64_t)plane->bytes / 64 - 1;
            int64_t length = lines / r->threads / r->streams * LINE_CHUNKS;
            if (length <= 0)
                continue;
            const chunk *from = first_chunk(plane) + length * r->streams * thread;
            if (r->streams == 1)
                read_streams(from, length, 1);
            else if (r->streams == 2)
                read_streams(from, length, 2);
            else if (r->streams == 4)
                read_streams(from, length, 4);
            else
                read_streams(from, length, 8);
        }
    }
}

void reading_run(void *argument)
{
    run_shares(((reading *)argument)->threads, read_share, argument);
}
