/* A libcuda.so.1 for tests: it runs PTX on the CPU, and refuses all that a real driver may.
 *
 * Work waits in its stream for as long as is legal. A device address means nothing to the host, so
 * using one there crashes. One lock is held through each call. */
#ifndef FPJIT_TESTS_GPU_DRIVER_STATE_H
#define FPJIT_TESTS_GPU_DRIVER_STATE_H

#include "gpu/driver/machine.h"
#include "gpu/more_driver.h"

#define EXPORTED __attribute__((visibility("default")))

#define AS_DECLARATION(name, ...) CUresult name(__VA_ARGS__);
DRIVER_FUNCTIONS(AS_DECLARATION)
MORE_DRIVER_FUNCTIONS(AS_DECLARATION)

extern EXPORTED test_driver_controls test_driver;

enum { L2_BYTES = 1 << 16, MOST_GPUS = 8 };
#define GPU_MEMORY_BYTES ((size_t)4 << 30)

typedef enum work_kind { LAUNCH, COPY, FILL, RELEASE, RECORD } work_kind;

typedef struct work {
    work_kind kind;
    kernel_launch launch;
    uint64_t to, from; /* For a fill, `from` is the byte. */
    size_t bytes;
    CUevent event;
    bool is_in_graph; /* So it may run again, and keeps what it holds. */
    struct work *next;
} work;

struct CUstream_st {
    CUcontext context;
    work *first, *last;
    CUstream recording; /* Takes its work while it is captured. */
    bool capture_is_broken;
    CUstream next;
};

struct CUctx_st {
    int gpu, capability;
    struct CUstream_st default_stream; /* The others follow it in a list. */
    size_t dirty_bytes;                /* In L2. */
    bool is_evicted;                   /* Since the last event, a kernel read all of L2 anew. */
    bool has_faulted;                  /* From then on every call fails, as on hardware. */
};

typedef enum call_needs { NEEDS_NOTHING, NEEDS_INIT, NEEDS_CONTEXT, NEEDS_NO_CAPTURE } call_needs;

/* Takes the lock, which call_end gives back. */
CUresult call_begin(const char *name, call_needs needs);
void call_end(const CUresult *unused);

#define BEGIN(needs)                                                                 \
    __attribute__((cleanup(call_end))) CUresult begun = call_begin(__func__, needs); \
    if (begun != CUDA_SUCCESS)                                                       \
    return begun

CUcontext current_context(void);
/* Keeps the reason for cuGetErrorString. */
CUresult refuse(CUresult result, const char *reason);

/* NULL if the stream is another context's. */
CUstream stream_of(CUstream given);
CUresult stream_add(CUstream given, work item);
CUresult context_finish(CUcontext context);
/* Spoils each capture in progress, and returns whether there was one. */
bool break_captures(CUcontext context);

/* A wait unmaps what a pool holds beyond its threshold. */
void pool_trim(int gpu);
/* Does a copy, a fill or a release. Returns false if its addresses are bad. */
bool memory_work(int gpu, const work *item);

#endif
