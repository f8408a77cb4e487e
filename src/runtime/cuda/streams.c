/* What the host learns from a GPU's streams: captures, single numbers and times. */
#include "runtime/cuda/gpu.h"

#include <stdlib.h>

static fpjit_status is_captured(int index, fpjit_stream stream, bool *found, fpjit_error *error)
{
    gpu *device = NULL;
    visit v;
    TRY(gpu_open(index, &device, error));
    TRY(visit_begin(device, &v, error));
    return visit_end(v, gpu_stream_is_captured(device, stream, found, error), error);
}

/* ---- Mailboxes ---- */

struct mailbox {
    gpu *device;
    CUevent arrival;
    float *number; /* In pinned memory, since a copy to any other would wait. */
};

static fpjit_status make_parts(mailbox *box, fpjit_error *error)
{
    const cuda_driver *driver = box->device->driver;
    TRY(DRIVER_CALL(driver, error, cuEventCreate, &box->arrival, 0));
    return DRIVER_CALL(driver, error, cuMemAllocHost, (void **)&box->number, sizeof *box->number);
}

static fpjit_status open_mailbox(int index, mailbox **made, fpjit_error *error)
{
    mailbox *box = *made = calloc(1, sizeof *box);
    if (!box)
        return FAIL_MEMORY(error);
    visit v;
    TRY(gpu_open(index, &box->device, error));
    TRY(visit_begin(box->device, &v, error));
    return visit_end(v, make_parts(box, error), error);
}

static void close_mailbox(mailbox *box)
{
    visit v;
    if (box && box->arrival && visit_begin(box->device, &v, NULL) == FPJIT_OK) {
        const cuda_driver *driver = box->device->driver;
        /* A copy may still be on its way. */
        if (box->number && driver->cuCtxSynchronize() == CUDA_SUCCESS)
            driver->cuMemFreeHost(box->number);
        driver->cuEventDestroy(box->arrival);
        visit_end(v, FPJIT_OK, NULL);
    }
    free(box);
}

static fpjit_status send(const mailbox *box, const float *there, fpjit_stream stream,
                         fpjit_error *error)
{
    const cuda_driver *driver = box->device->driver;
    visit v;
    TRY(visit_begin(box->device, &v, error));
    fpjit_status status = DRIVER_CALL(driver, error, cuMemcpyAsync, (CUdeviceptr)box->number,
                                      (CUdeviceptr)there, sizeof *there, stream);
    if (status == FPJIT_OK)
        status = DRIVER_CALL(driver, error, cuEventRecord, box->arrival, stream);
    return visit_end(v, status, error);
}

static fpjit_status receive(const mailbox *box, float *number, fpjit_error *error)
{
    visit v;
    TRY(visit_begin(box->device, &v, error));
    TRY(visit_end(v, DRIVER_CALL(box->device->driver, error, cuEventSynchronize, box->arrival),
                  error));
    *number = *box->number;
    return FPJIT_OK;
}

/* ---- Timers ---- */

struct stream_timer {
    gpu *device;
    CUevent start, end;
};

static fpjit_status make_events(stream_timer *timer, fpjit_error *error)
{
    TRY(DRIVER_CALL(timer->device->driver, error, cuEventCreate, &timer->start, 0));
    return DRIVER_CALL(timer->device->driver, error, cuEventCreate, &timer->end, 0);
}

static fpjit_status open_timer(int index, stream_timer **made, int64_t *cache_bytes,
                               fpjit_error *error)
{
    stream_timer *timer = *made = calloc(1, sizeof *timer);
    if (!timer)
        return FAIL_MEMORY(error);
    visit v;
    TRY(gpu_open(index, &timer->device, error));
    *cache_bytes = timer->device->cache_bytes;
    TRY(visit_begin(timer->device, &v, error));
    return visit_end(v, make_events(timer, error), error);
}

static void close_timer(stream_timer *timer)
{
    visit v;
    if (timer && timer->start && visit_begin(timer->device, &v, NULL) == FPJIT_OK) {
        timer->device->driver->cuEventDestroy(timer->start);
        if (timer->end)
            timer->device->driver->cuEventDestroy(timer->end);
        visit_end(v, FPJIT_OK, NULL);
    }
    free(timer);
}

static fpjit_status time_between_events(const stream_timer *timer, timed_work *work, void *argument,
                                        double *seconds, fpjit_error *error)
{
    const cuda_driver *driver = timer->device->driver;
    float milliseconds = 0;
    TRY(DRIVER_CALL(driver, error, cuEventRecord, timer->start, NULL));
    TRY(work(argument, error));
    TRY(DRIVER_CALL(driver, error, cuEventRecord, timer->end, NULL));
    TRY(driver_await(driver, NULL, error));
    TRY(DRIVER_CALL(driver, error, cuEventElapsedTime, &milliseconds, timer->start, timer->end));
    *seconds = 1e-3 * milliseconds;
    return FPJIT_OK;
}

/* The work is called with the GPU's context current. */
static fpjit_status time_work(const stream_timer *timer, timed_work *work, void *argument,
                              double *seconds, fpjit_error *error)
{
    visit v;
    TRY(visit_begin(timer->device, &v, error));
    return visit_end(v, time_between_events(timer, work, argument, seconds, error), error);
}

const stream_calls gpu_streams = {
    .synchronize = gpu_synchronize,
    .is_captured = is_captured,
    .open_mailbox = open_mailbox,
    .close_mailbox = close_mailbox,
    .send = send,
    .receive = receive,
    .open_timer = open_timer,
    .close_timer = close_timer,
    .time = time_work,
};
