/* Writes the host's bytes to a GPU as the arguments of launches. A copy would wait for the stream,
 * and a captured one would read the host's memory again at each replay. */
#include "base/numbers.h"
#include "codegen/cuda/templates.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"

#include <stdio.h>
#include <stdlib.h>

enum { WRITER_THREADS = 256 };

/* As in templates/write.cu. Before CUDA 12.1, a kernel's arguments have at most 4096 bytes. */
typedef struct piece {
    CUdeviceptr to;
    uint64_t count;
    uint8_t bytes[4080];
} piece;

static fpjit_status compile_writer(const gpu *device, object_code *code, fpjit_error *error)
{
    const nvrtc *compiler = NULL;
    char *source = NULL;
    TRY(nvrtc_open(device->driver->version, &compiler, error));
    if (asprintf(&source, "%s%s", template_basics, template_write) < 0)
        return FAIL_MEMORY(error);
    fpjit_status status =
        nvrtc_compile(compiler, source, &device->target, false, code, &(cubin_facts){0}, error);
    free(source);
    return status;
}

static fpjit_status load_writer(gpu *device, fpjit_error *error)
{
    object_code code = {0};
    gpu_module *loaded = NULL, *none = NULL;
    fpjit_status status = compile_writer(device, &code, error);
    if (status == FPJIT_OK)
        status = module_load(
            device, &(cuda_program){.steps = &(cuda_step){.shared_bytes = 0}, .step_count = 1},
            code.data, &loaded, error);
    free(code.data);
    if (loaded && !atomic_compare_exchange_strong(&device->writer, &none, loaded))
        module_retire(loaded);
    return status;
}

static fpjit_status launch_pieces(const gpu *device, CUdeviceptr to, const uint8_t *from,
                                  size_t bytes, CUstream stream, fpjit_error *error)
{
    bool is_captured = false;
    TRY(gpu_stream_is_captured(device, stream, &is_captured, error));
    if (!is_captured)
        TRY(gpu_check_reach(device, to, "destination", error));
    piece next = {0};
    for (size_t done = 0; done < bytes; done += next.count) {
        next.to = to + done;
        next.count = (uint64_t)min64((int64_t)(bytes - done), sizeof next.bytes);
        memcpy(next.bytes, from + done, next.count);
        TRY(DRIVER_CALL(device->driver, error, cuLaunchKernel, device->writer->steps[0], 1, 1, 1,
                        WRITER_THREADS, 1, 1, 0, stream, (void *[]){&next}, NULL));
    }
    return FPJIT_OK;
}

fpjit_status gpu_write(int index, void *to, const void *from, size_t bytes, fpjit_stream stream,
                       fpjit_error *error)
{
    gpu *device = NULL;
    TRY(gpu_open(index, &device, error));
    if (!device->writer)
        TRY(load_writer(device, error));
    RETURN_ON_GPU(device, launch_pieces(device, (CUdeviceptr)to, from, bytes, stream, error),
                  error);
}
