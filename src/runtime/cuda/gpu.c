#include "runtime/cuda/gpu.h"

#include "os/process.h"
#include "runtime/cuda/nvrtc.h"

#include <stdlib.h>

static gpu *gpus;

static fpjit_status read_facts(const cuda_driver *driver, int index, gpu *device,
                               fpjit_error *error)
{
    gpu found = {driver, index};
    int major = 0, minor = 0;
    TRY(DRIVER_CALL(driver, error, cuDeviceGet, &found.handle, index));
    TRY(DRIVER_CALL(driver, error, cuDeviceGetName, found.name, sizeof found.name - 1,
                    found.handle));
    TRY(DRIVER_CALL(driver, error, cuDeviceTotalMem, &found.memory_bytes, found.handle));
    const struct {
        int *value;
        CUdevice_attribute name;
    } wanted[] = {{&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
                  {&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
                  {&found.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
                  {&found.cache_bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE},
                  {&found.has_memory_pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED}};
    for (size_t i = 0; i < sizeof wanted / sizeof *wanted; i++)
        TRY(DRIVER_CALL(driver, error, cuDeviceGetAttribute, wanted[i].value, wanted[i].name,
                        found.handle));
    found.target = cuda_target_for(10 * major + minor);
    *device = found;
    return FPJIT_OK;
}

/* The device's own pool unmaps its free memory at each wait, and its threshold is not ours to set.
 */
static fpjit_status create_pool(gpu *device, fpjit_error *error)
{
    enum { KEPT_SHARE = 64 };
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, device->handle}};
    if (!device->pool)
        TRY(DRIVER_CALL(device->driver, error, cuMemPoolCreate, &device->pool, &properties));
    return DRIVER_CALL(device->driver, error, cuMemPoolSetAttribute, device->pool,
                       CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                       &(uint64_t){device->memory_bytes / KEPT_SHARE});
}

static fpjit_status start_gpu(const cuda_driver *driver, int index, bool needs_context,
                              fpjit_error *error)
{
    gpus = gpus ? gpus : calloc((size_t)driver->device_count, sizeof *gpus);
    if (!gpus)
        return FAIL_MEMORY(error);
    gpu *device = &gpus[index];
    if (!device->driver)
        TRY(read_facts(driver, index, device, error));
    if (device->context || !needs_context)
        return FPJIT_OK;
    if (device->target.capability < OLDEST_CAPABILITY)
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "cuda:%d (%s) is %s, but fpjit needs sm_%d or newer", index, device->name,
                    device->target.name, OLDEST_CAPABILITY);
    CUcontext context = NULL;
    TRY(DRIVER_CALL(driver, error, cuDevicePrimaryCtxRetain, &context, device->handle));
    if (device->has_memory_pools)
        TRY(create_pool(device, error));
    device->context = context;
    return FPJIT_OK;
}

/* A context takes hundreds of megabytes, so a GPU that is only described gets none. */
static fpjit_status find_gpu(int index, bool needs_context, gpu **device, fpjit_error *error)
{
    const cuda_driver *driver = NULL;
    TRY(driver_open(&driver, error));
    if (index < 0 || index >= driver->device_count)
        return FAIL_ARGUMENT(error, "there is no cuda:%d; the driver's GPUs number %d", index,
                             driver->device_count);
    process_lock_cuda();
    fpjit_status status = start_gpu(driver, index, needs_context, error);
    *device = status == FPJIT_OK ? &gpus[index] : NULL;
    process_unlock_cuda();
    return status;
}

fpjit_status gpu_open(int index, gpu **device, fpjit_error *error)
{
    return find_gpu(index, true, device, error);
}

fpjit_status visit_begin(const gpu *device, visit *v, fpjit_error *error)
{
    CUcontext current = NULL;
    TRY(DRIVER_CALL(device->driver, error, cuCtxGetCurrent, &current));
    *v = (visit){device, current != device->context};
    return v->has_pushed ? DRIVER_CALL(device->driver, error, cuCtxPushCurrent, device->context)
                         : FPJIT_OK;
}

fpjit_status visit_end(visit v, fpjit_status status, fpjit_error *error)
{
    CUcontext ours = NULL;
    if (!v.has_pushed)
        return status;
    fpjit_status popped =
        DRIVER_CALL(v.device->driver, status == FPJIT_OK ? error : NULL, cuCtxPopCurrent, &ours);
    return status == FPJIT_OK ? popped : status;
}

fpjit_status gpu_stream_is_captured(const gpu *device, CUstream stream, bool *is_captured,
                                    fpjit_error *error)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    TRY(DRIVER_CALL(device->driver, error, cuStreamIsCapturing, stream, &capture));
    *is_captured = capture != CU_STREAM_CAPTURE_STATUS_NONE;
    return FPJIT_OK;
}

fpjit_status gpu_check_reach(const gpu *device, CUdeviceptr address, const char *subject,
                             fpjit_error *error)
{
    CUdeviceptr seen = 0;
    CUresult result =
        device->driver->cuPointerGetAttribute(&seen, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address);
    if (result == CUDA_ERROR_INVALID_VALUE)
        return FAIL(error, FPJIT_ERROR_BUFFER, "cuda:%d cannot reach the memory of the %s",
                    device->index, subject);
    return driver_status(device->driver, "cuPointerGetAttribute", result, error);
}

static fpjit_status visit_index(int index, visit *v, fpjit_error *error)
{
    gpu *device = NULL;
    TRY(gpu_open(index, &device, error));
    return visit_begin(device, v, error);
}

fpjit_status gpu_allocate(int index, size_t bytes, void **memory, fpjit_error *error)
{
    visit v;
    TRY(visit_index(index, &v, error));
    CUdeviceptr address = 0;
    fpjit_status status =
        bytes ? DRIVER_CALL(v.device->driver, error, cuMemAlloc, &address, bytes) : FPJIT_OK;
    if (status != FPJIT_OK)
        error_prefix(error, "%zu bytes on cuda:%d", bytes, index);
    status = visit_end(v, status, error);
    if (status == FPJIT_OK)
        *memory = (void *)address;
    else if (address)
        gpu_free(index, (void *)address);
    return status;
}

void gpu_free(int index, void *memory)
{
    visit v;
    if (visit_index(index, &v, NULL) == FPJIT_OK)
        visit_end(v, DRIVER_CALL(v.device->driver, NULL, cuMemFree, (CUdeviceptr)memory), NULL);
}

fpjit_status gpu_copy(int index, void *to, const void *from, size_t bytes, fpjit_stream stream,
                      fpjit_error *error)
{
    visit v;
    TRY(visit_index(index, &v, error));
    const cuda_driver *driver = v.device->driver;
    fpjit_status status = DRIVER_CALL(driver, error, cuMemcpyAsync, (CUdeviceptr)to,
                                      (CUdeviceptr)from, bytes, stream);
    if (status == FPJIT_OK)
        status = driver_await(driver, stream, error);
    return visit_end(v, status, error);
}

fpjit_status gpu_clear(int index, void *memory, size_t bytes, fpjit_stream stream,
                       fpjit_error *error)
{
    visit v;
    TRY(visit_index(index, &v, error));
    return visit_end(v,
                     DRIVER_CALL(v.device->driver, error, cuMemsetD8Async, (CUdeviceptr)memory, 0,
                                 bytes, stream),
                     error);
}

fpjit_status gpu_synchronize(int index, fpjit_stream stream, fpjit_error *error)
{
    visit v;
    TRY(visit_index(index, &v, error));
    return visit_end(v, driver_await(v.device->driver, stream, error), error);
}

fpjit_status fpjit_cuda_describe(fpjit_cuda_info *info, fpjit_error *error)
{
    const cuda_driver *driver = NULL;
    TRY(driver_open(&driver, error));
    fpjit_cuda_info ours = {.gpus = driver->device_count, .driver_version = driver->version};
    return sized_write(info, &ours, sizeof ours, "fpjit_cuda_info", error);
}

fpjit_status fpjit_gpu_describe(int index, fpjit_gpu_info *info, fpjit_error *error)
{
    gpu *device = NULL;
    TRY(find_gpu(index, false, &device, error));
    fpjit_gpu_info ours = {.name = device->name,
                           .target = device->target.name,
                           .memory_bytes = device->memory_bytes,
                           .multiprocessors = device->multiprocessors};
    return sized_write(info, &ours, sizeof ours, "fpjit_gpu_info", error);
}

fpjit_status fpjit_cuda_compiler(const char **version, const char **path, fpjit_error *error)
{
    const cuda_driver *driver = NULL;
    const nvrtc *compiler = NULL;
    TRY(nvrtc_open(driver_open(&driver, NULL) == FPJIT_OK ? driver->version : 0, &compiler, error));
    if (version)
        *version = compiler->version;
    if (path)
        *path = compiler->path;
    return FPJIT_OK;
}
