/* The driver's entry point, its devices and its contexts. */
#include "gpu/driver/state.h"

#include "base/numbers.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { DEEPEST_STACK = 8 };

test_driver_controls test_driver;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[MOST_GPUS];
static int gpu_count;
static _Thread_local CUcontext stack[DEEPEST_STACK];
static _Thread_local int depth;
static CUresult last_refusal;
static char last_reason[400];

CUcontext current_context(void)
{
    return depth ? stack[depth - 1] : NULL;
}

CUresult refuse(CUresult result, const char *reason)
{
    snprintf(last_reason, sizeof last_reason, "%s", reason);
    return last_refusal = result;
}

CUresult call_begin(const char *name, call_needs needs)
{
    pthread_mutex_lock(&lock);
    if (++test_driver.calls == test_driver.failing_call) {
        test_driver.failed_function = name;
        return refuse(CUDA_ERROR_UNKNOWN, "a planted failure");
    }
    if (needs >= NEEDS_INIT && !gpu_count)
        return CUDA_ERROR_NOT_INITIALIZED;
    if (needs < NEEDS_CONTEXT)
        return CUDA_SUCCESS;
    if (!current_context())
        return refuse(CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    if (current_context()->has_faulted)
        return CUDA_ERROR_LAUNCH_FAILED;
    if (needs < NEEDS_NO_CAPTURE)
        return CUDA_SUCCESS;
    test_driver.waits++;
    return break_captures(current_context())
               ? refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture")
               : CUDA_SUCCESS;
}

void call_end(const CUresult *unused)
{
    (void)unused;
    pthread_mutex_unlock(&lock);
}

CUresult cuGetErrorString(CUresult result, const char **reason)
{
    *reason = result == last_refusal ? last_reason : "the test driver gives no reason";
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    BEGIN(NEEDS_NOTHING);
    const char *asked = getenv("TEST_DRIVER_VERSION");
    *version = asked ? (int)strtol(asked, NULL, 10) : 13000;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags)
{
    BEGIN(NEEDS_NOTHING);
    const char *asked = getenv("TEST_DRIVER_GPUS"), *list = gpu_count ? "" : asked ? asked : "90";
    for (char *end = NULL; *list && gpu_count < MOST_GPUS; list = end + (*end != '\0'), gpu_count++)
        contexts[gpu_count] =
            (struct CUctx_st){gpu_count, (int)strtol(list, &end, 10), {&contexts[gpu_count]}};
    return flags ? CUDA_ERROR_INVALID_VALUE : gpu_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int *count)
{
    BEGIN(NEEDS_INIT);
    *count = gpu_count;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int index)
{
    BEGIN(NEEDS_INIT);
    *device = index;
    return index >= 0 && index < gpu_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device)
{
    BEGIN(NEEDS_INIT);
    snprintf(name, (size_t)length, "Emulated sm_%d", contexts[device].capability);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    BEGIN(NEEDS_INIT);
    const int known[][2] = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, contexts[device].capability / 10},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, contexts[device].capability % 10},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 2},
        {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, L2_BYTES},
        {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, !getenv("TEST_DRIVER_NO_POOLS")}};
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        *value = known[i][1];
        if (known[i][0] == attribute)
            return CUDA_SUCCESS;
    }
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device)
{
    BEGIN(NEEDS_INIT);
    *bytes = GPU_MEMORY_BYTES;
    return device < gpu_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    BEGIN(NEEDS_INIT);
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    BEGIN(NEEDS_INIT);
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    BEGIN(NEEDS_INIT);
    if (!context || depth == DEEPEST_STACK)
        return refuse(CUDA_ERROR_INVALID_CONTEXT, "no context, or too many were pushed");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    BEGIN(NEEDS_INIT);
    if (!depth)
        return CUDA_ERROR_INVALID_CONTEXT;
    *context = stack[--depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    BEGIN(NEEDS_NO_CAPTURE);
    return context_finish(current_context());
}

EXPORTED CUresult cuGetProcAddress_v2(const char *name, void **function, int version,
                                      uint64_t flags, int *found);

/* Like the real one, it succeeds with NULL for a name that it does not know. */
CUresult cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                             int *found)
{
#define AS_ENTRY(entry, ...) {#entry, (void (*)(void))(entry)},
    static const struct {
        const char *name;
        void (*function)(void);
    } entries[] = {DRIVER_FUNCTIONS(AS_ENTRY) MORE_DRIVER_FUNCTIONS(AS_ENTRY)};
    BEGIN(NEEDS_NOTHING);
    if (version != DRIVER_INTERFACE || flags != CU_GET_PROC_ADDRESS_LEGACY_STREAM)
        return CUDA_ERROR_INVALID_VALUE;
    const char *lacking = getenv("TEST_DRIVER_LACKS");
    *function = NULL;
    for (size_t i = 0; i < COUNT_OF(entries); i++)
        if (strcmp(entries[i].name, name) == 0 && !(lacking && strcmp(lacking, name) == 0))
            memcpy((void *)function, (const void *)&entries[i].function, sizeof *function);
    *found = *function == NULL;
    return CUDA_SUCCESS;
}
