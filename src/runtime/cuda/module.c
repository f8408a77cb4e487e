/* Loaded cubins. The driver does not promise that unloading waits for a module's kernels, and
 * waiting would break a capture. So modules are retired, and unloaded many at a time by a later
 * load, which is slow anyway. */
#include "base/numbers.h"
#include "runtime/cuda/gpu.h"

#include "os/process.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_RETIRED_MODULES = 64, PLAIN_SHARED_BYTES = 48 << 10 };

static void add_retired(gpu_module *module)
{
    process_lock();
    module->next_retired = module->device->retired;
    module->device->retired = module;
    module->device->retired_count++;
    process_unlock();
}

void module_retire(gpu_module *module)
{
    if (module->was_captured)
        free(module);
    else
        add_retired(module);
}

static fpjit_status unload_retired(gpu *device, fpjit_error *error)
{
    gpu_module *taken = NULL;
    process_lock();
    if (device->retired_count >= MOST_RETIRED_MODULES) {
        taken = device->retired;
        device->retired = NULL;
        device->retired_count = 0;
    }
    process_unlock();
    const cuda_driver *driver = device->driver;
    fpjit_status status =
        taken ? driver_status(driver, "cuCtxSynchronize", driver->cuCtxSynchronize(), error)
              : FPJIT_OK;
    for (gpu_module *next = NULL; taken; taken = next) {
        next = taken->next_retired;
        if (status == FPJIT_OK)
            status = DRIVER_CALL(driver, error, cuModuleUnload, taken->handle);
        if (status == FPJIT_OK)
            free(taken);
        else
            add_retired(taken);
    }
    return status;
}

/* Asking for a function also loads it, which a launch must not have to do. */
static fpjit_status load_steps(gpu_module *module, const cuda_program *program, const void *cubin,
                               fpjit_error *error)
{
    const cuda_driver *driver = module->device->driver;
    TRY(unload_retired(module->device, error));
    CUmodule handle = NULL;
    TRY(DRIVER_CALL(driver, error, cuModuleLoadData, &handle, cubin));
    module->handle = handle;
    for (int i = 0; i < program->step_count; i++) {
        char name[32];
        snprintf(name, sizeof name, STEP_NAME, i);
        TRY(DRIVER_CALL(driver, error, cuModuleGetFunction, &module->steps[i], handle, name));
        if (program->steps[i].gemm && !module->zeros)
            TRY(DRIVER_CALL(driver, error, cuModuleGetGlobal, &module->zeros, NULL, handle,
                            ZEROS_NAME));
        if (program->steps[i].shared_bytes > PLAIN_SHARED_BYTES)
            TRY(DRIVER_CALL(driver, error, cuFuncSetAttribute, module->steps[i],
                            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                            program->steps[i].shared_bytes));
    }
    return FPJIT_OK;
}

fpjit_status module_load(gpu *device, const cuda_program *program, const void *cubin,
                         gpu_module **module, fpjit_error *error)
{
    gpu_module *made = calloc(1, sizeof *made + (size_t)program->step_count * sizeof(CUfunction));
    if (!made)
        return FAIL_MEMORY(error);
    made->device = device;
    /* No kernel that was cut short, in any process, can have left this one in memory. */
    made->mark =
        DIGEST_EXTEND_BY((digest){0}, (int64_t)bits_of_double(monotonic_seconds()), (intptr_t)made)
                .low
            << 8 |
        1U << 8;
    visit v;
    fpjit_status status = visit_begin(device, &v, error);
    if (status == FPJIT_OK)
        status = visit_end(v, load_steps(made, program, cubin, error), error);
    if (status == FPJIT_OK)
        *module = made;
    else if (made->handle)
        add_retired(made);
    else
        free(made);
    return status;
}
