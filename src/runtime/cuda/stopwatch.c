#include "runtime/cuda/stopwatch.h"

#include "runtime/one_line.h"

/* The cache is emptied by reading, since a fill would leave lines that the timed kernel has to
 * write back. Reading so many times its size also keeps the GPU busy while the work is queued, so
 * the host's time does not count. */
enum { EVICTOR_CACHES = 8, EVICTOR_COLUMNS = 4096 };

static fpjit_status make_events(stopwatch *watch, fpjit_error *error)
{
    TRY(DRIVER_CALL(watch->device->driver, error, cuEventCreate, &watch->start, 0));
    return DRIVER_CALL(watch->device->driver, error, cuEventCreate, &watch->end, 0);
}

fpjit_status stopwatch_open(fpjit_context *context, int index, stopwatch *watch, fpjit_error *error)
{
    *watch = (stopwatch){context, .f32.value = spec_f32};
    fpjit_device there = {FPJIT_CUDA, index};
    visit v;
    TRY(gpu_open(index, &watch->device, error));
    int64_t values = (int64_t)EVICTOR_CACHES * watch->device->cache_bytes / 4;
    TRY(fpjit_tensor_allocate_on(there, &watch->evictor, sizeof watch->evictor, &watch->f32,
                                 values / EVICTOR_COLUMNS, EVICTOR_COLUMNS, error));
    TRY(fpjit_tensor_allocate_on(there, &watch->largest, sizeof watch->largest, &watch->f32, 1, 1,
                                 error));
    TRY(visit_begin(watch->device, &v, error));
    return visit_end(v, make_events(watch, error), error);
}

void stopwatch_close(stopwatch *watch)
{
    fpjit_tensor_free(&watch->evictor);
    fpjit_tensor_free(&watch->largest);
    visit v;
    if (!watch->device || visit_begin(watch->device, &v, NULL) != FPJIT_OK)
        return;
    const cuda_driver *driver = watch->device->driver;
    if (watch->start)
        driver->cuEventDestroy(watch->start);
    if (watch->end)
        driver->cuEventDestroy(watch->end);
    visit_end(v, FPJIT_OK, NULL);
}

static fpjit_status time_work(const stopwatch *watch, timed_work *work, void *argument,
                              double *seconds, fpjit_error *error)
{
    const cuda_driver *driver = watch->device->driver;
    float milliseconds = 0;
    TRY(call_amax(watch->context, &watch->evictor, &watch->largest, NULL, error));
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
