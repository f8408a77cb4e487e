/* fpjit_call on a GPU. Planes that overlap in the host's memory are copied as one span, so that
 * they overlap on the GPU too, and work in place as they would have at home. */
#include "base/numbers.h"
#include "runtime/cuda/gpu.h"
#include "runtime/run.h"

#include <stdlib.h>

enum { SPAN_ALIGNMENT = 256 };

typedef struct host_plane {
    bound_plane *bound;
    bool is_output;
    uintptr_t start; /* In the host's memory. */
    size_t bytes, offset;
} host_plane;

typedef struct staging {
    bound_run *run;
    const cuda_driver *driver;
    CUstream stream;
    host_plane planes[MOST_PORT_PLANES];
    int count;
    size_t index_offsets[MOST_PORTS];
} staging;

static int by_start(const void *a, const void *b)
{
    uintptr_t first = ((const host_plane *)a)->start, second = ((const host_plane *)b)->start;
    return (first > second) - (first < second);
}

static size_t bytes_of_indexes(const bound_run *run, int input)
{
    const bound_tensor *port = &run->ports[input];
    return run->batch.inputs && port->indexes && port->is_on_host
               ? (size_t)run->batch.count * sizeof(int32_t)
               : 0;
}

/* Returns the bytes that all spans take, with a batch's indexes. */
static size_t lay_out_spans(staging *s)
{
    const pass_list *p = &s->run->kernel->passes;
    for (int i = 0; i < p->input_count + p->output_count; i++) {
        const bound_tensor *port = &s->run->ports[i];
        for (bound_plane *plane = port->planes; plane < port->planes + port->count; plane++)
            if (port->is_on_host && !plane_is_empty(plane))
                s->planes[s->count++] = (host_plane){plane, i >= p->input_count, plane->start,
                                                     plane->end - plane->start};
    }
    qsort(s->planes, (size_t)s->count, sizeof *s->planes, by_start);

    uintptr_t end = 0;
    size_t used = 0;
    for (host_plane *at = s->planes; at < s->planes + s->count; at++) {
        at->offset = at->start < end ? used - (end - at->start)
                                     : (size_t)round_up((int64_t)used, SPAN_ALIGNMENT);
        if (at->start + at->bytes > end) {
            end = at->start + at->bytes;
            used = at->offset + at->bytes;
        }
    }
    used = (size_t)round_up((int64_t)used, SPAN_ALIGNMENT);
    for (int i = 0; i < p->input_count; i++) {
        s->index_offsets[i] = used;
        used += (size_t)round_up((int64_t)bytes_of_indexes(s->run, i), SPAN_ALIGNMENT);
    }
    return used;
}

/* An output's span comes back whole, so what lies in its gaps must go there first. */
static bool has_gaps(const host_plane *plane)
{
    const bound_plane *bound = plane->bound;
    return bound->shape.rows * bound->shape.columns * bound->view.bits != 8 * (int64_t)plane->bytes;
}

static fpjit_status run_copies(const staging *s, CUdeviceptr memory, fpjit_error *error)
{
    for (const host_plane *at = s->planes; at < s->planes + s->count; at++) {
        uintptr_t shift = memory + at->offset - at->start;
        at->bound->view.address += shift;
        at->bound->start += shift;
        at->bound->end += shift;
        if (!at->is_output || has_gaps(at))
            TRY(DRIVER_CALL(s->driver, error, cuMemcpyAsync, at->bound->start, at->start, at->bytes,
                            s->stream));
    }
    for (int i = 0; i < s->run->kernel->passes.input_count; i++) {
        if (!bytes_of_indexes(s->run, i))
            continue;
        TRY(DRIVER_CALL(s->driver, error, cuMemcpyAsync, memory + s->index_offsets[i],
                        (uintptr_t)s->run->ports[i].indexes, bytes_of_indexes(s->run, i),
                        s->stream));
        s->run->ports[i].indexes = (const int32_t *)(memory + s->index_offsets[i]);
    }
    TRY(launch_run(s->run, error));
    for (const host_plane *at = s->planes; at < s->planes + s->count; at++)
        if (at->is_output)
            TRY(DRIVER_CALL(s->driver, error, cuMemcpyAsync, at->start, at->bound->start, at->bytes,
                            s->stream));
    return FPJIT_OK;
}

static fpjit_status run_in_own_memory(staging *s, const gpu *device, fpjit_error *error)
{
    fpjit_arguments *arguments = &s->run->arguments;
    size_t span_bytes = lay_out_spans(s);
    size_t bytes = span_bytes + (arguments->workspace ? 0 : (size_t)s->run->needs.bytes);
    if (bytes == 0)
        return launch_run(s->run, error);

    bool waits = s->count > 0 || !device->pool;
    CUdeviceptr memory = 0;
    TRY(waits ? DRIVER_CALL(s->driver, error, cuMemAlloc, &memory, bytes)
              : DRIVER_CALL(s->driver, error, cuMemAllocFromPoolAsync, &memory, bytes, device->pool,
                            s->stream));
    if (!arguments->workspace)
        arguments->workspace = (void *)(memory + span_bytes);
    fpjit_status status = run_copies(s, memory, error);

    /* Even after a failure, copies may be under way into memory that the caller is about to free.
     */
    if (waits) {
        fpjit_status waited = driver_await(s->driver, s->stream, status == FPJIT_OK ? error : NULL);
        status = status == FPJIT_OK ? waited : status;
    }
    fpjit_error *report = status == FPJIT_OK ? error : NULL;
    fpjit_status freed = waits ? DRIVER_CALL(s->driver, report, cuMemFree, memory)
                               : DRIVER_CALL(s->driver, report, cuMemFreeAsync, memory, s->stream);
    return status == FPJIT_OK ? freed : status;
}

fpjit_status staged_run(bound_run *run, fpjit_error *error)
{
    if (run->batch.count == 0)
        return FPJIT_OK;
    const gpu *device = cuda_state(run->kernel)->module->device;
    staging s;
    s.run = run;
    s.driver = device->driver;
    s.stream = run->arguments.stream;
    s.count = 0;
    RETURN_ON_GPU(device, run_in_own_memory(&s, device, error), error);
}
