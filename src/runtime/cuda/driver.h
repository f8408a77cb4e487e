/* The CUDA driver, opened at run time. These declarations stand in for cuda.h, as of CUDA 12.0. */
#ifndef FPJIT_RUNTIME_CUDA_DRIVER_H
#define FPJIT_RUNTIME_CUDA_DRIVER_H

#include "base/error.h"

/* A test includes this after cuda.h, to hold the one against the other. */
#ifndef CUDA_VERSION
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute, CUpointer_attribute,
    CUstreamCaptureStatus, CUmemPool_attribute;
typedef int CUtensorMapDataType, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
    CUtensorMapFloatOOBfill;
typedef struct CUtensorMap_st {
    _Alignas(128) uint64_t opaque[16];
} CUtensorMap;
typedef struct CUevent_st *CUevent;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUstream_st *CUstream;
typedef struct CUmemPoolHandle_st *CUmemoryPool;
#endif

#define POOL_PROPERTIES             \
    struct {                        \
        int allocType, handleTypes; \
        struct {                    \
            int type, id;           \
        } location;                 \
        uint64_t reserved[9];       \
    }
#ifndef CUDA_VERSION
typedef POOL_PROPERTIES CUmemPoolProps;
#endif

#define DRIVER_CONSTANTS(X)                               \
    X(CUDA_SUCCESS, 0)                                    \
    X(CUDA_ERROR_INVALID_VALUE, 1)                        \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2)                        \
    X(CUDA_ERROR_NOT_INITIALIZED, 3)                      \
    X(CUDA_ERROR_STUB_LIBRARY, 34)                        \
    X(CUDA_ERROR_NO_DEVICE, 100)                          \
    X(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH, 803)             \
    X(CU_GET_PROC_ADDRESS_LEGACY_STREAM, 1)               \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)       \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)   \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)   \
    X(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 115)    \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8) \
    X(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, 3)             \
    X(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 38)              \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                   \
    X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                  \
    X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                   \
    X(CU_TENSOR_MAP_SWIZZLE_128B, 3)                      \
    X(CU_TENSOR_MAP_L2_PROMOTION_L2_256B, 3)              \
    X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)               \
    X(CU_MEM_ALLOCATION_TYPE_PINNED, 1)                   \
    X(CU_MEM_LOCATION_TYPE_DEVICE, 1)                     \
    X(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 4)               \
    X(CU_STREAM_CAPTURE_STATUS_NONE, 0)

#define AS_CONSTANT(name, value) name = (value),
#ifndef CUDA_VERSION
enum { DRIVER_CONSTANTS(AS_CONSTANT) };
#endif

#define DRIVER_FUNCTIONS(X)                                                                   \
    X(cuGetErrorString, CUresult, const char **)                                              \
    X(cuDriverGetVersion, int *)                                                              \
    X(cuInit, unsigned)                                                                       \
    X(cuDeviceGetCount, int *)                                                                \
    X(cuDeviceGet, CUdevice *, int)                                                           \
    X(cuDeviceGetName, char *, int, CUdevice)                                                 \
    X(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice)                              \
    X(cuDeviceTotalMem, size_t *, CUdevice)                                                   \
    X(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                        \
    X(cuCtxGetCurrent, CUcontext *)                                                           \
    X(cuCtxPushCurrent, CUcontext)                                                            \
    X(cuCtxPopCurrent, CUcontext *)                                                           \
    X(cuCtxSynchronize, void)                                                                 \
    X(cuModuleLoadData, CUmodule *, const void *)                                             \
    X(cuModuleGetFunction, CUfunction *, CUmodule, const char *)                              \
    X(cuModuleGetGlobal, CUdeviceptr *, size_t *, CUmodule, const char *)                     \
    X(cuModuleUnload, CUmodule)                                                               \
    X(cuFuncSetAttribute, CUfunction, CUfunction_attribute, int)                              \
    X(cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
      unsigned, CUstream, void **, void **)                                                   \
    X(cuStreamIsCapturing, CUstream, CUstreamCaptureStatus *)                                 \
    X(cuStreamSynchronize, CUstream)                                                          \
    X(cuPointerGetAttribute, void *, CUpointer_attribute, CUdeviceptr)                        \
    X(cuMemAlloc, CUdeviceptr *, size_t)                                                      \
    X(cuMemFree, CUdeviceptr)                                                                 \
    X(cuMemAllocHost, void **, size_t)                                                        \
    X(cuMemFreeHost, void *)                                                                  \
    X(cuMemPoolCreate, CUmemoryPool *, const CUmemPoolProps *)                                \
    X(cuMemPoolSetAttribute, CUmemoryPool, CUmemPool_attribute, void *)                       \
    X(cuMemAllocFromPoolAsync, CUdeviceptr *, size_t, CUmemoryPool, CUstream)                 \
    X(cuMemFreeAsync, CUdeviceptr, CUstream)                                                  \
    X(cuMemcpyAsync, CUdeviceptr, CUdeviceptr, size_t, CUstream)                              \
    X(cuMemsetD8Async, CUdeviceptr, unsigned char, size_t, CUstream)                          \
    X(cuEventCreate, CUevent *, unsigned)                                                     \
    X(cuEventDestroy, CUevent)                                                                \
    X(cuEventRecord, CUevent, CUstream)                                                       \
    X(cuEventSynchronize, CUevent)                                                            \
    X(cuEventElapsedTime, float *, CUevent, CUevent)                                          \
    X(cuTensorMapEncodeTiled, CUtensorMap *, CUtensorMapDataType, uint32_t, void *,           \
      const uint64_t *, const uint64_t *, const uint32_t *, const uint32_t *,                 \
      CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill)

#define AS_DRIVER_MEMBER(name, ...) CUresult (*name)(__VA_ARGS__);

enum { DRIVER_INTERFACE = 12000 };

typedef struct cuda_driver {
    DRIVER_FUNCTIONS(AS_DRIVER_MEMBER)
    CUresult (*find)(const char *name, void **function, int version, uint64_t flags, int *found);
    int version; /* The newest CUDA that it runs: 13000 for 13.0. */
    int device_count;
} cuda_driver;

/* Opens and initialises it on first use. It is never closed, and a failure is not remembered. */
fpjit_status driver_open(const cuda_driver **driver, fpjit_error *error);
fpjit_status driver_failure(const cuda_driver *driver, const char *call, CUresult result,
                            fpjit_error *error);

static inline fpjit_status driver_status(const cuda_driver *driver, const char *call,
                                         CUresult result, fpjit_error *error)
{
    return result == CUDA_SUCCESS ? FPJIT_OK : driver_failure(driver, call, result, error);
}

#define DRIVER_CALL(driver, error, name, ...) \
    driver_status(driver, #name, (driver)->name(__VA_ARGS__), error)

/* If the stream cannot be awaited, the whole context is, so that no copy outlives its memory. */
static inline fpjit_status driver_await(const cuda_driver *driver, CUstream stream,
                                        fpjit_error *error)
{
    fpjit_status status = DRIVER_CALL(driver, error, cuStreamSynchronize, stream);
    if (status != FPJIT_OK)
        driver->cuCtxSynchronize();
    return status;
}

#endif
