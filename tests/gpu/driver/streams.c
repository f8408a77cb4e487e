/* Streams, events and graphs. A graph is a stream that never runs, and is never freed. */
#include "gpu/driver/state.h"

#include <stdlib.h>
#include <time.h>

struct CUevent_st {
    double seconds;
    bool was_cold;
};

/* Listed only so that a leak checker sees them. */
static CUstream graphs;

static void *copy_of(const void *original, size_t bytes)
{
    void *copy = malloc(bytes);
    if (!copy)
        abort();
    return memcpy(copy, original, bytes);
}

CUstream stream_of(CUstream given)
{
    return !given                                ? &current_context()->default_stream
           : given->context == current_context() ? given
                                                 : NULL;
}

static CUresult stream_run(CUstream s, CUevent until);

CUresult stream_add(CUstream given, work item)
{
    CUstream s = stream_of(given);
    if (!s)
        return refuse(CUDA_ERROR_INVALID_HANDLE, "the stream is another context's");
    item.is_in_graph = item.is_in_graph || s->recording;
    item.next = NULL;
    bool is_eager = test_driver.reaches_host && !s->recording;
    s = s->recording ? s->recording : s;
    if (item.kind == LAUNCH) {
        item.launch.parameters = copy_of(item.launch.parameters, item.launch.parameter_bytes);
        item.launch.function->module->pending_launches++;
    }
    work *queued = copy_of(&item, sizeof item);
    *(s->first ? &s->last->next : &s->first) = queued;
    s->last = queued;
    return is_eager ? stream_run(s, NULL) : CUDA_SUCCESS;
}

static bool perform(CUcontext context, work *item, trap *t)
{
    if (item->kind != RECORD) {
        memory_traffic traffic = {.written = item->bytes,
                                  .counts_conflicts = test_driver.counts_conflicts};
        item->launch.is_reversed = item->kind == LAUNCH && test_driver.launches++ % 2;
        bool worked = item->kind == LAUNCH ? machine_run(&item->launch, &traffic, t)
                                           : memory_work(context->gpu, item);
        test_driver.conflicts += (long)traffic.conflicts;
        test_driver.mapped_bytes += (long)traffic.mapped;
        test_driver.rare_events += (long)traffic.events;
        if (traffic.read >= L2_BYTES)
            context->is_evicted = true;
        context->dirty_bytes = traffic.written + (traffic.read < L2_BYTES) * context->dirty_bytes;
        return worked;
    }
    bool was_cold = context->is_evicted && context->dirty_bytes < L2_BYTES / 64;
    context->is_evicted = false;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *item->event = (struct CUevent_st){(double)now.tv_sec + 1e-9 * (double)now.tv_nsec, was_cold};
    return true;
}

/* With an event, it stops once that has happened. */
static CUresult stream_run(CUstream s, CUevent until)
{
    while (s->first && !(until && until->seconds > 0)) {
        work *item = s->first;
        s->first = item->next;
        trap t = {.message = "a copy, a fill or a release has a bad address"};
        if (!s->context->has_faulted && !perform(s->context, item, &t)) {
            s->context->has_faulted = true;
            refuse(CUDA_ERROR_LAUNCH_FAILED, t.message);
        }
        if (item->kind == LAUNCH)
            item->launch.function->module->pending_launches--;
        free(item->launch.parameters);
        free(item);
    }
    return s->context->has_faulted ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult context_finish(CUcontext context)
{
    CUresult result = CUDA_SUCCESS;
    for (CUstream s = &context->default_stream; s; s = s->next)
        result = stream_run(s, NULL);
    return result;
}

bool break_captures(CUcontext context)
{
    bool any = false;
    for (CUstream s = &context->default_stream; s; s = s->next) {
        s->capture_is_broken = s->recording != NULL;
        any = any || s->capture_is_broken;
    }
    return any;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    BEGIN(NEEDS_CONTEXT);
    if (flags != CU_STREAM_NON_BLOCKING)
        return CUDA_ERROR_NOT_SUPPORTED;
    CUstream head = &current_context()->default_stream;
    *stream = head->next =
        copy_of(&(struct CUstream_st){head->context, .next = head->next}, sizeof *head);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream)
{
    BEGIN(NEEDS_NO_CAPTURE);
    pool_trim(current_context()->gpu);
    return stream_of(stream) ? stream_run(stream_of(stream), NULL) : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
    BEGIN(NEEDS_CONTEXT);
    *status = stream && stream->recording;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode)
{
    BEGIN(NEEDS_CONTEXT);
    if (!stream || stream->recording || mode != CU_STREAM_CAPTURE_MODE_GLOBAL)
        return CUDA_ERROR_INVALID_VALUE;
    stream->recording = graphs =
        copy_of(&(struct CUstream_st){stream->context, .next = graphs}, sizeof *stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
    BEGIN(NEEDS_CONTEXT);
    bool is_broken = stream->capture_is_broken || !stream->recording;
    *graph = (CUgraph)stream->recording;
    stream->recording = NULL;
    stream->capture_is_broken = false;
    return is_broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *runnable, CUgraph graph, unsigned long long flags)
{
    BEGIN(NEEDS_CONTEXT);
    *runnable = (CUgraphExec)graph;
    return flags ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec runnable, CUstream stream)
{
    BEGIN(NEEDS_CONTEXT);
    CUresult result = CUDA_SUCCESS;
    for (const work *item = ((CUstream)runnable)->first; item && result == CUDA_SUCCESS;
         item = item->next)
        result = stream_add(stream, *item);
    return result;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    BEGIN(NEEDS_CONTEXT);
    *event = copy_of(&(struct CUevent_st){0}, sizeof **event);
    return flags ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    BEGIN(NEEDS_CONTEXT);
    CUresult finished = context_finish(current_context());
    free(event);
    return finished;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    BEGIN(NEEDS_CONTEXT);
    event->seconds = 0;
    return stream_add(stream, (work){RECORD, .event = event});
}

CUresult cuEventSynchronize(CUevent event)
{
    BEGIN(NEEDS_NO_CAPTURE);
    if (!event)
        return CUDA_ERROR_INVALID_HANDLE;
    CUresult result = CUDA_SUCCESS;
    for (CUstream s = &current_context()->default_stream; s; s = s->next) {
        const work *item = s->first;
        while (item && item->event != event)
            item = item->next;
        result = item ? stream_run(s, event) : result;
    }
    return result;
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end)
{
    BEGIN(NEEDS_CONTEXT);
    test_driver.timings++;
    test_driver.cold_timings += start->was_cold;
    *milliseconds = (float)(1e3 * (end->seconds - start->seconds));
    return start->seconds > 0 && end->seconds > 0 ? CUDA_SUCCESS
                                                  : refuse(CUDA_ERROR_INVALID_VALUE, "not ready");
}
