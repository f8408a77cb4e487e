/* Modules and launches. A "cubin" here is the PTX that tests/gpu/nvrtc_wrapper.c passed on. */
#include "gpu/driver/state.h"

#include <stdlib.h>

enum { PLAIN_SHARED_BYTES = 48 << 10, MOST_PARAMETER_BYTES = 32764 };

static void module_free(ptx_module *module)
{
    arena_free(&module->memory);
    free(module);
}

static bool runs_on(const ptx_module *module, int capability)
{
    return module->capability == capability ||
           (module->capability / 10 == 8 && capability / 10 == 8 &&
            module->capability < capability);
}

CUresult cuModuleLoadData(CUmodule *loaded, const void *image)
{
    BEGIN(NEEDS_NO_CAPTURE);
    ptx_module *module = calloc(1, sizeof *module);
    if (!module)
        return CUDA_ERROR_OUT_OF_MEMORY;
    trap t = {.message = "out of memory"};
    CUresult result = CUDA_SUCCESS;
    if (!ptx_parse(image, module, &t))
        result = refuse(CUDA_ERROR_INVALID_PTX, t.message);
    else if (!runs_on(module, current_context()->capability))
        result = refuse(CUDA_ERROR_NO_BINARY_FOR_GPU, "the code is for another architecture");
    if (result != CUDA_SUCCESS) {
        module_free(module);
        return result;
    }
    module->gpu = current_context()->gpu;
    *loaded = (CUmodule)module;
    test_driver.modules++;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule loaded)
{
    BEGIN(NEEDS_NO_CAPTURE);
    ptx_module *module = (ptx_module *)loaded;
    if (module->pending_launches || module->gpu != current_context()->gpu)
        return refuse(CUDA_ERROR_INVALID_HANDLE,
                      "the module is another context's, or may still run");
    module_free(module);
    test_driver.modules--;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule loaded, const char *name)
{
    BEGIN(NEEDS_NO_CAPTURE);
    const ptx_module *module = (const ptx_module *)loaded;
    for (ptx_function *f = module->functions; f < module->functions + module->function_count; f++) {
        *function = (CUfunction)f;
        if (f->is_entry && strcmp(f->name, name) == 0)
            return CUDA_SUCCESS;
    }
    return CUDA_ERROR_NOT_FOUND;
}

// NOLINTNEXTLINE(readability-non-const-parameter): the signature is the driver's.
CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *bytes, CUmodule loaded, const char *name)
{
    BEGIN(NEEDS_NO_CAPTURE);
    if (bytes)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "the sizes of globals are not kept");
    *address = ((const ptx_module *)loaded)->zeros;
    return *address && strcmp(name, "fpjit_zeros") == 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    BEGIN(NEEDS_CONTEXT);
    int capability = current_context()->capability;
    int limit = (capability < 80                         ? 64
                 : capability == 80                      ? 163
                 : capability == 90 || capability == 100 ? 227
                                                         : 99)
                << 10;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > limit)
        return CUDA_ERROR_INVALID_VALUE;
    ((ptx_function *)function)->shared_limit = value;
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned shared_bytes, CUstream stream, void **arguments, void **extra)
{
    BEGIN(NEEDS_CONTEXT);
    const ptx_function *f = (const ptx_function *)function;
    if (f->module->gpu != current_context()->gpu)
        return refuse(CUDA_ERROR_INVALID_HANDLE, "the function is another context's");
    if (grid_x - 1 >= INT32_MAX || grid_y - 1 >= UINT16_MAX || grid_z - 1 >= UINT16_MAX ||
        threads - 1 >= (unsigned)f->most_threads)
        return refuse(CUDA_ERROR_INVALID_VALUE, "the grid or the block is empty or too large");
    if (shared_bytes > (unsigned)(f->shared_limit ? f->shared_limit : PLAIN_SHARED_BYTES))
        return refuse(CUDA_ERROR_INVALID_VALUE, "more shared memory than the function may have");
    if (extra || threads % LANES != 0 || threads_y * threads_z != 1)
        return refuse(CUDA_ERROR_NOT_SUPPORTED,
                      "only plain arguments and a row of whole warps are known");
    static uint8_t joined[MOST_PARAMETER_BYTES];
    kernel_launch launch = {f, {grid_x, grid_y, grid_z}, threads, shared_bytes, joined};
    for (int i = 0; i < f->parameter_count; i++) {
        launch.parameter_bytes = (size_t)f->parameters[i].offset + (size_t)f->parameters[i].bytes;
        if (launch.parameter_bytes > sizeof joined)
            return refuse(CUDA_ERROR_INVALID_VALUE, "the arguments are too large");
        memcpy(joined + f->parameters[i].offset, arguments[i], (size_t)f->parameters[i].bytes);
    }
    return stream_add(stream, (work){LAUNCH, launch});
}
