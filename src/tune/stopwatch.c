#include "tune/stopwatch.h"

#include "ops/one_line.h"

/* The cache is emptied by reading, since a fill would leave lines that the timed kernel has to
 * write back. Reading so many times its size also keeps the GPU busy while the work is queued, so
 * the host's time does not count. */
enum { EVICTOR_CACHES = 8, EVICTOR_COLUMNS = 4096 };

fpjit_status stopwatch_open(fpjit_context *context, fpjit_device device, stopwatch *watch,
                            fpjit_error *error)
{
    *watch = (stopwatch){context, back_end_of(device)->streams, .f32.value = spec_f32};
    int64_t cache_bytes = 0;
    TRY(watch->streams->open_watch(device.index, &watch->timer, &cache_bytes, error));
    int64_t values = EVICTOR_CACHES * cache_bytes / 4;
    TRY(fpjit_tensor_allocate_on(device, &watch->evictor, sizeof watch->evictor, &watch->f32,
                                 values / EVICTOR_COLUMNS, EVICTOR_COLUMNS, error));
    return fpjit_tensor_allocate_on(device, &watch->largest, sizeof watch->largest, &watch->f32, 1,
                                    1, error);
}

void stopwatch_close(stopwatch *watch)
{
    fpjit_tensor_free(&watch->evictor);
    fpjit_tensor_free(&watch->largest);
    if (watch->timer)
        watch->streams->close_watch(watch->timer);
}

fpjit_status stopwatch_time(const stopwatch *watch, timed_work *work, void *argument,
                            double *seconds, fpjit_error *error)
{
    TRY(call_amax(watch->context, &watch->evictor, &watch->largest, NULL, error));
    return watch->streams->time(watch->timer, work, argument, seconds, error);
}
