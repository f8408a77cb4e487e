/* The least time in which the context's threads can fetch a kernel's inputs. */
#include "tune/bench.h"

#include "os/process.h"
#include "runtime/context.h"
#include "runtime/tensor.h"

#include <math.h>

enum { LINE = 64, LEAD_BYTES = 2048, MOST_STREAMS = 4, TRIES = 5 };

typedef struct reading {
    fpjit_tensor *tensors;
    int count, threads, streams;
} reading;

/* One byte fetches its whole line. */
static void read_share(void *argument, int thread)
{
    const reading *r = argument;
    for (int i = 0; i < r->count * PARTS; i++) {
        const fpjit_plane *plane = tensor_plane(&r->tensors[i / PARTS], (part)(i % PARTS));
        int64_t length = (int64_t)plane->bytes / LINE / r->threads / r->streams * LINE;
        uintptr_t first = (uintptr_t)plane->data + (uintptr_t)(length * r->streams * thread);
        for (uintptr_t line = first; line < first + (uintptr_t)length; line += LINE) {
            for (int s = 0; s < r->streams; s++) {
                const char *at = (const char *)line + s * length;
                __builtin_prefetch((const void *)((uintptr_t)at + LEAD_BYTES));
                (void)*(const volatile char *)at;
            }
        }
    }
}

double tune_bench_time_reading(tune_bench *b)
{
    if (back_end_of(b->device)->streams)
        return 0;
    double least = INFINITY;
    for (int streams = 1; streams <= MOST_STREAMS; streams *= 2) {
        reading r = {NULL, b->input_count, pool_threads(b->context->threads), streams};
        for (int i = 0; i < TRIES; i++) {
            b->turn = (b->turn + 1) % b->copies;
            r.tensors = b->inputs[b->turn];
            double start = monotonic_seconds();
            pool_run(b->context->threads, r.threads, read_share, &r);
            least = fmin(least, monotonic_seconds() - start);
        }
    }
    return least;
}
