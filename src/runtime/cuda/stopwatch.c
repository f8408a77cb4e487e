#include "runtime/cuda/stopwatch.h"

/* Filling so many times the cache also keeps the GPU busy while the work is queued, so the host's
 * time does not count. */
static size_t evictor_bytes(const gpu *device)
{
    return 8 * (size_t)device->cache_bytes;
}

static fpjit_status make_parts(stopwatch *watch, fpjit_error *error)
{
    const cuda_driver *driver = watch->device->driver;
    TRY(DRIVER_CALL(driver, error, cuEventCreate, &watch->start, 0));
    TRY(DRIVER_CALL(driver, error, cuEventCreate, &watch->end, 0));
    return DRIVER_CALL(driver, error, cuMemAlloc, &watch->evictor, evictor_bytes(watch->device));
}

fpjit_status stopwatch_open(int index, stopwatch *watch, fpjit_error *error)
{
    *watch = (stopwatch){0};
    visit v;
    TRY(gpu_open(index, &watch->device, error));
    TRY(visit_begin(watch->device, &v, error));
    return visit_end(v, make_parts(watch, error), error);
}

void stopwatch_close(stopwatch *watch)
{
    visit v;
    if (!watch->device || visit_begin(watch->device, &v, NULL) != FPJIT_OK)
        return;
    const cuda_driver *driver = watch->device->driver;
    if (watch->start)
        driver->cuEventDestroy(watch->start);
    if (watch->end)
        driver->cuEventDestroy(watch->end);
    if (watch->evictor)
        driver->cuMemFree(watch->evictor);
    visit_end(v, FPJIT_OK, NULL);
}

static fpjit_status time_work(const stopwatch *watch, timed_work *work, void *argument,
                              double *seconds, fpjit_error *error)
{
    const cuda_driver *driver = watch->device->driver;
    float milliseconds = 0;
    TRY(DRIVER_CALL(driver, error, cuMemsetD8Async, watch->evictor, 0, evictor_bytes(watch->device),
                    NULL));
    TRY(DRIVER_CALL(driver, error, cuEventRecord, watch->start, NULL));
    TRY(work(argument, error));
    TRY(DRIVER_CALL(driver, error, cuEventRecord, watch->end, NULL));
    TRY(driver_await(driver, NULL, error));
    TRY(DRIVER_CALL(driver, error, cuEventElapsedTime, &milliseconds, watch->start, watch->end));
    *seconds = 1e-3 * milliseconds;
    return FPJIT_OK;
}

fpjit_status stopwatch_time(const stopwatch *watch, timed_work *work, void *argument,
                            double *seconds, fpjit_error *error)
{
    visit v;
    TRY(visit_begin(watch->device, &v, error));
    return visit_end(v, time_work(watch, work, argument, seconds, error), error);
}
