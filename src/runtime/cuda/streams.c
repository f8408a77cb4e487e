/* What the host learns from a GPU's streams: captures, single numbers and times. */
#include "runtime/cuda/gpu.h"

#include <stdlib.h>

struct stream_watch {
    gpu *device;
    CUevent start, end;
    float *number; /* In pinned memory, since a copy to any other would wait. */
};

static fpjit_status is_captured(int index, fpjit_stream stream, bool *found, fpjit_error *error)
{
    gpu *device = NULL;
    TRY(gpu_open(index, &device, error));
    RETURN_ON_GPU(device, gpu_stream_is_captured(device, stream, found, error), error);
}

static fpjit_status make_parts(stream_watch *watch, fpjit_error *error)
{
    const cuda_driver *driver = watch->device->driver;
    TRY(DRIVER_CALL(driver, error, cuEventCreate, &watch->start, 0));
    TRY(DRIVER_CALL(driver, error, cuEventCreate, &watch->end, 0));
    return DRIVER_CALL(driver, error, cuMemAllocHost, (void **)&watch->number, sizeof(float));
}

static fpjit_status open_watch(int index, stream_watch **made, int64_t *cache_bytes,
                               fpjit_error *error)
{
    stream_watch *watch = *made = calloc(1, sizeof *watch);
    if (!watch)
        return FAIL_MEMORY(error);
    TRY(gpu_open(index, &watch->device, error));
    *cache_bytes = watch->device->cache_bytes;
    RETURN_ON_GPU(watch->device, make_parts(watch, error), error);
}

static void close_watch(stream_watch *watch)
{
    visit v;
    if (watch && watch->start && visit_begin(watch->device, &v, NULL) == FPJIT_OK) {
        const cuda_driver *driver = watch->device->driver;
        /* A copy may still be on its way. */
        if (watch->number && driver->cuCtxSynchronize() == CUDA_SUCCESS)
            driver->cuMemFreeHost(watch->number);
        driver->cuEventDestroy(watch->start);
        if (watch->end)
            driver->cuEventDestroy(watch->end);
        visit_end(v, FPJIT_OK, NULL);
    }
    free(watch);
}

static fpjit_status copy_number(const stream_watch *watch, const float *there, fpjit_stream stream,
                                fpjit_error *error)
{
    const cuda_driver *driver = watch->device->driver;
    TRY(DRIVER_CALL(driver, error, cuMemcpyAsync, (CUdeviceptr)watch->number, (CUdeviceptr)there,
                    sizeof *there, stream));
    return DRIVER_CALL(driver, error, cuEventRecord, watch->end, stream);
}

static fpjit_status send(const stream_watch *watch, const float *there, fpjit_stream stream,
                         fpjit_error *error)
{
    RETURN_ON_GPU(watch->device, copy_number(watch, there, stream, error), error);
}

static fpjit_status receive(const stream_watch *watch, float *number, fpjit_error *error)
{
    visit v;
    TRY(visit_begin(watch->device, &v, error));
    TRY(visit_end(v, DRIVER_CALL(watch->device->driver, error, cuEventSynchronize, watch->end),
                  error));
    *number = *watch->number;
    return FPJIT_OK;
}

static fpjit_status time_between_events(const stream_watch *watch, timed_work *work, void *argument,
                                        double *seconds, fpjit_error *error)
{
    const cuda_driver *driver = watch->device->driver;
    float milliseconds = 0;
    TRY(DRIVER_CALL(driver, error, cuEventRecord, watch->start, NULL));
    TRY(work(argument, error));
    TRY(DRIVER_CALL(driver, error, cuEventRecord, watch->end, NULL));
    TRY(driver_await(driver, NULL, error));
    TRY(DRIVER_CALL(driver, error, cuEventElapsedTime, &milliseconds, watch->start, watch->end));
    *seconds = 1e-3 * milliseconds;
    return FPJIT_OK;
}

static fpjit_status time_work(const stream_watch *watch, timed_work *work, void *argument,
                              double *seconds, fpjit_error *error)
{
    RETURN_ON_GPU(watch->device, time_between_events(watch, work, argument, seconds, error), error);
}

const stream_calls gpu_streams = {
    .synchronize = gpu_synchronize,
    .is_captured = is_captured,
    .open_watch = open_watch,
    .close_watch = close_watch,
    .send = send,
    .receive = receive,
    .time = time_work,
};
