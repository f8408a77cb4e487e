/* The GPUs of this process: their primary contexts, memory and modules. */
#ifndef FPJIT_RUNTIME_CUDA_GPU_H
#define FPJIT_RUNTIME_CUDA_GPU_H

#include "codegen/cuda/program.h"
#include "runtime/back_end.h"
#include "runtime/cuda/driver.h"

typedef struct gpu_module gpu_module;

typedef struct gpu {
    const cuda_driver *driver;
    int index;
    CUdevice handle;
    cuda_target target;
    char name[128];
    size_t memory_bytes;
    int multiprocessors, has_memory_pools, cache_bytes;
    atomic_uint passed_variants, failed_variants; /* As probe.h describes. */
    /* These are NULL until they are needed, and are never released. */
    CUcontext context;
    CUmemoryPool pool;          /* For workspaces, if the GPU has pools. */
    gpu_module *_Atomic writer; /* For gpu_write. */

    /* The process lock guards these. */
    gpu_module *retired;
    int retired_count;
} gpu;

fpjit_status gpu_open(int index, gpu **device, fpjit_error *error);

/* Makes a GPU's context current in this thread, whatever the thread had before. */
typedef struct visit {
    const gpu *device;
    bool has_pushed;
} visit;

fpjit_status visit_begin(const gpu *device, visit *v, fpjit_error *error);
/* Restores the thread's context. Returns `status`, or its own if only it fails. */
fpjit_status visit_end(visit v, fpjit_status status, fpjit_error *error);

#define RETURN_ON_GPU(device, work, error)         \
    do {                                           \
        visit visited;                             \
        TRY(visit_begin(device, &visited, error)); \
        return visit_end(visited, work, error);    \
    } while (0)

/* These two need the GPU's context to be current. */
fpjit_status gpu_stream_is_captured(const gpu *device, CUstream stream, bool *is_captured,
                                    fpjit_error *error);
/* A kernel that touched the host's memory would ruin the context for the whole process. Memory that
 * a graph allocates does not exist until the graph runs, so a capture cannot have this check. */
fpjit_status gpu_check_reach(const gpu *device, CUdeviceptr address, const char *subject,
                             fpjit_error *error);

fpjit_status gpu_allocate(int index, size_t bytes, void **memory, fpjit_error *error);
void gpu_free(int index, void *memory);
fpjit_status gpu_copy(int index, void *to, const void *from, size_t bytes, fpjit_stream stream,
                      fpjit_error *error);
fpjit_status gpu_write(int index, void *to, const void *from, size_t bytes, fpjit_stream stream,
                       fpjit_error *error);
fpjit_status gpu_clear(int index, void *memory, size_t bytes, fpjit_stream stream,
                       fpjit_error *error);
fpjit_status gpu_synchronize(int index, fpjit_stream stream, fpjit_error *error);
extern const stream_calls gpu_streams;

struct gpu_module {
    gpu *device;
    CUmodule handle;
    CUdeviceptr zeros; /* If it has a product: they stand in for the planes that K = 0 empties. */
    uint64_t mark;     /* For the counters of stripes. */
    atomic_bool was_captured; /* Into a graph, which may run it at any later time. */
    gpu_module *next_retired;
    CUfunction steps[];
};

fpjit_status module_load(gpu *device, const cuda_program *program, const void *cubin,
                         gpu_module **module, fpjit_error *error);
/* Never waits, though the module may still be running. A later load frees it. */
void module_retire(gpu_module *module);

/* What CUDA keeps in a kernel. */
typedef struct cuda_kernel {
    cuda_target target;
    gpu *gpu;            /* NULL if the code is only to be shown. */
    int multiprocessors; /* That it spreads over. */
    const struct nvrtc *nvrtc;
    cuda_program program;
    gpu_module *module;
} cuda_kernel;

static inline cuda_kernel *cuda_state(const fpjit_kernel *kernel)
{
    return (cuda_kernel *)kernel->state;
}

/* The back end's own two. */
workspace_needs launch_measure(const fpjit_kernel *kernel, const extent *shapes, int64_t members);
fpjit_status launch_run(const struct bound_run *run, fpjit_error *error);
/* A run with a workspace of its own, and with copies of the tensors in the host's memory. */
fpjit_status staged_run(struct bound_run *run, fpjit_error *error);

#endif
