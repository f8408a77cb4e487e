/* The driver's functions that only tests and benchmarks call, and the test driver's own controls.
 */
#ifndef FPJIT_TESTS_GPU_MORE_DRIVER_H
#define FPJIT_TESTS_GPU_MORE_DRIVER_H

#include "runtime/cuda/driver.h"

#ifndef CUDA_VERSION
typedef int CUstreamCaptureMode;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphExec_st *CUgraphExec;
#endif

#define MORE_DRIVER_CONSTANTS(X)                  \
    X(CUDA_ERROR_INVALID_DEVICE, 101)             \
    X(CUDA_ERROR_INVALID_CONTEXT, 201)            \
    X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209)          \
    X(CUDA_ERROR_INVALID_PTX, 218)                \
    X(CUDA_ERROR_INVALID_HANDLE, 400)             \
    X(CUDA_ERROR_NOT_FOUND, 500)                  \
    X(CUDA_ERROR_LAUNCH_FAILED, 719)              \
    X(CUDA_ERROR_NOT_SUPPORTED, 801)              \
    X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900) \
    X(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901) \
    X(CUDA_ERROR_UNKNOWN, 999)                    \
    X(CU_STREAM_NON_BLOCKING, 1)                  \
    X(CU_STREAM_CAPTURE_MODE_GLOBAL, 0)

#ifndef CUDA_VERSION
enum { MORE_DRIVER_CONSTANTS(AS_CONSTANT) };
#endif

#define MORE_DRIVER_FUNCTIONS(X)                                               \
    X(cuStreamCreate, CUstream *, unsigned)                                    \
    X(cuStreamBeginCapture, CUstream, CUstreamCaptureMode)                     \
    X(cuStreamEndCapture, CUstream, CUgraph *)                                 \
    X(cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long) \
    X(cuGraphLaunch, CUgraphExec, CUstream)

typedef struct more_driver {
    MORE_DRIVER_FUNCTIONS(AS_DRIVER_MEMBER)
} more_driver;

more_driver must_find_more(const cuda_driver *driver);

/* The test driver exports one of these. It also reads the environment:
 *
 *   TEST_DRIVER_GPUS         compute capabilities, such as 90,80
 *   TEST_DRIVER_VERSION      such as 12040
 *   TEST_DRIVER_NO_POOLS     if set, there are no stream-ordered allocations
 *   TEST_DRIVER_LACKS        a function to leave out
 *   TEST_DRIVER_LAST_BLOCKS  runs only so many thread blocks of each launch */
typedef struct test_driver_controls {
    /* If set, kernels reach the host's memory, and all work is done at once unless it is captured.
     * The host's own code on that memory is then in order with every stream. */
    int reaches_host;
    int calls;        /* So far. */
    int failing_call; /* The call with this number does nothing, and fails. */
    const char *failed_function;
    int allocations, modules; /* That exist now. */
    int launches, waits;      /* So far. A wait is any call that blocks. */
    int pool_mappings;        /* How often a pool had to map more memory. */
    /* Of spans between two events: all, and those that began with L2 clean and full of other data.
     */
    int timings, cold_timings;
    /* So far: the extra turns that banks of shared memory took while it was told to count them, the
     * bytes that tensor maps copied, and how often a warp took a path that is marked as rare. */
    int counts_conflicts;
    long conflicts, mapped_bytes, rare_events;
} test_driver_controls;

#define TEST_DRIVER_CONTROLS "test_driver"

#endif
