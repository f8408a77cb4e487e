#include "runtime/cuda/driver.h"

#include "base/numbers.h"
#include "os/library.h"
#include "os/process.h"

#include <unistd.h>

#define INSTALL_DRIVER "install NVIDIA's driver, version 525 or newer"

static cuda_driver opened;
static pid_t opener;

static const char *advice_for(CUresult result)
{
    switch (result) {
    case CUDA_ERROR_STUB_LIBRARY:
        return "; libcuda.so.1 is the toolkit's stub, so take its directory out of "
               "LD_LIBRARY_PATH, or " INSTALL_DRIVER;
    case CUDA_ERROR_NO_DEVICE:
        return "; the driver sees no GPU, so check nvidia-smi and CUDA_VISIBLE_DEVICES";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
        return "; libcuda.so.1 and the kernel module are of different versions, so reboot or "
               "reinstall the driver";
    case CUDA_ERROR_NOT_INITIALIZED:
        return opener && opener != getpid()
                   ? "; CUDA cannot be used after fork, if the parent used it"
                   : "";
    default:
        return "";
    }
}

fpjit_status driver_failure(const cuda_driver *driver, const char *call, CUresult result,
                            fpjit_error *error)
{
    const char *reason = NULL;
    if (!driver->cuGetErrorString || driver->cuGetErrorString(result, &reason) != CUDA_SUCCESS)
        reason = NULL;
    error_write(error, result == CUDA_ERROR_OUT_OF_MEMORY ? FPJIT_ERROR_MEMORY : FPJIT_ERROR_DEVICE,
                "%s failed with CUDA error %d%s%s%s", call, result, reason ? ": " : "",
                reason ? reason : "", advice_for(result));
    return result == CUDA_ERROR_OUT_OF_MEMORY ? FPJIT_ERROR_MEMORY : FPJIT_ERROR_DEVICE;
}

/* The library's own symbols would give the oldest version of each function. */
static fpjit_status find_functions(cuda_driver *driver, fpjit_error *error)
{
#define AS_WANTED(name, ...) {#name, (void **)&driver->name},
    const struct {
        const char *name;
        void **place;
    } wanted[] = {DRIVER_FUNCTIONS(AS_WANTED)};
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        int found = 0;
        CUresult result = driver->find(wanted[i].name, wanted[i].place, DRIVER_INTERFACE,
                                       CU_GET_PROC_ADDRESS_LEGACY_STREAM, &found);
        TRY(driver_status(driver, "cuGetProcAddress", result, error));
        if (!*wanted[i].place)
            return FAIL(error, FPJIT_ERROR_DEVICE, "the CUDA driver lacks %s; " INSTALL_DRIVER,
                        wanted[i].name);
    }
    return FPJIT_OK;
}

static fpjit_status start_driver(cuda_driver *driver, fpjit_error *error)
{
    const char *path = process_setting("FPJIT_CUDA_DRIVER");
    void *library = library_open(path ? path : "libcuda.so.1");
    if (!library)
        return FAIL(error, FPJIT_ERROR_DEVICE, "cannot open the CUDA driver (%.300s); %s",
                    library_failure(),
                    path ? "correct or unset FPJIT_CUDA_DRIVER" : INSTALL_DRIVER);
    *(void **)&driver->find = library_symbol(library, "cuGetProcAddress_v2");
    if (!driver->find)
        return FAIL(error, FPJIT_ERROR_DEVICE,
                    "the CUDA driver is older than CUDA 12; " INSTALL_DRIVER);
    TRY(find_functions(driver, error));
    TRY(DRIVER_CALL(driver, error, cuDriverGetVersion, &driver->version));
    TRY(DRIVER_CALL(driver, error, cuInit, 0));
    return DRIVER_CALL(driver, error, cuDeviceGetCount, &driver->device_count);
}

fpjit_status driver_open(const cuda_driver **driver, fpjit_error *error)
{
    cuda_driver made = {0};
    process_lock_cuda();
    fpjit_status status = opener ? FPJIT_OK : start_driver(&made, error);
    if (!opener && status == FPJIT_OK) {
        opened = made;
        opener = getpid();
    }
    process_unlock_cuda();
    *driver = &opened;
    return status;
}
