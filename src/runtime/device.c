/* The public calls for devices and their memory. */
#include "runtime/device.h"

#include "base/numbers.h"
#include "runtime/cuda/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

fpjit_status device_check(fpjit_device device, fpjit_error *error)
{
    if (device.kind != FPJIT_CPU && device.kind != FPJIT_CUDA)
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "%d is not a kind of device that this version knows", (int)device.kind);
    if (device.index < 0 || (device.kind == FPJIT_CPU && device.index != 0))
        return FAIL(error, FPJIT_ERROR_ARGUMENT, "the device's index cannot be %d", device.index);
    return FPJIT_OK;
}

device_text device_spell(fpjit_device device)
{
    device_text name = {"cpu"};
    if (device.kind == FPJIT_CUDA)
        snprintf(name.text, sizeof name.text, "cuda:%d", device.index);
    return name;
}

fpjit_status fpjit_device_parse(const char *name, fpjit_device *device, fpjit_error *error)
{
    static const char blanks[] = " \t\r\n";
    REQUIRE(name, error);
    REQUIRE(device, error);
    const char *word = name + strspn(name, blanks);
    bool is_cuda = strncasecmp(word, "cuda", 4) == 0;
    const char *rest = is_cuda ? word + 4 : strncasecmp(word, "cpu", 3) == 0 ? word + 3 : "?";
    size_t digits = is_cuda && *rest == ':' ? strspn(rest + 1, "0123456789") : 0;
    int index = 0;
    if (digits > 0 && digits < 10) {
        index = (int)strtol(rest + 1, NULL, 10);
        rest += 1 + digits;
    }
    if (rest[strspn(rest, blanks)])
        return FAIL(error, FPJIT_ERROR_ARGUMENT,
                    "'%.40s' is not a device; the choices are cpu, cuda and cuda:N", name);
    *device = (fpjit_device){is_cuda ? FPJIT_CUDA : FPJIT_CPU, index};
    return FPJIT_OK;
}

fpjit_status fpjit_memory_allocate(fpjit_device device, size_t bytes, void **memory,
                                   fpjit_error *error)
{
    REQUIRE(memory, error);
    *memory = NULL;
    TRY(device_check(device, error));
    if (device.kind == FPJIT_CUDA)
        return gpu_allocate(device.index, bytes, memory, error);
    if (bytes > 0 && posix_memalign(memory, 64, bytes) != 0)
        return FAIL(error, FPJIT_ERROR_MEMORY, "out of memory for %zu bytes", bytes);
    return FPJIT_OK;
}

void fpjit_memory_free(fpjit_device device, void *memory)
{
    if (device.kind == FPJIT_CPU)
        free(memory);
    else if (memory)
        gpu_free(device.index, memory);
}

fpjit_status fpjit_memory_copy(fpjit_device to_device, void *to, fpjit_device from_device,
                               const void *from, size_t bytes, fpjit_stream stream,
                               fpjit_error *error)
{
    TRY(device_check(to_device, error));
    TRY(device_check(from_device, error));
    if (bytes == 0)
        return FPJIT_OK;
    REQUIRE(to, error);
    REQUIRE(from, error);
    if (to_device.kind == FPJIT_CPU && from_device.kind == FPJIT_CPU) {
        memmove(to, from, bytes);
        return FPJIT_OK;
    }
    int index = from_device.kind == FPJIT_CUDA ? from_device.index : to_device.index;
    return gpu_copy(index, to, from, bytes, stream, error);
}

fpjit_status fpjit_memory_write(fpjit_device device, void *to, const void *from, size_t bytes,
                                fpjit_stream stream, fpjit_error *error)
{
    if (device.kind == FPJIT_CUDA && bytes && to && from)
        return gpu_write(device.index, to, from, bytes, stream, error);
    return fpjit_memory_copy(device, to, (fpjit_device){FPJIT_CPU}, from, bytes, stream, error);
}

fpjit_status fpjit_synchronize(fpjit_device device, fpjit_stream stream, fpjit_error *error)
{
    TRY(device_check(device, error));
    return device.kind == FPJIT_CUDA ? gpu_synchronize(device.index, stream, error) : FPJIT_OK;
}
