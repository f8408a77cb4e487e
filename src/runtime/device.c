/* The public calls for devices and their memory. */
#include "runtime/device.h"

#include "base/numbers.h"
#include "runtime/back_end.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

fpjit_status device_check(fpjit_device device, fpjit_error *error)
{
    if (device.kind != FPJIT_CPU && device.kind != FPJIT_CUDA)
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "%d is not a kind of device that this version knows", (int)device.kind);
    if (device.index < 0 || (device.kind == FPJIT_CPU && device.index != 0))
        return FAIL_ARGUMENT(error, "the device's index cannot be %d", device.index);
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
        return FAIL_ARGUMENT(error, "'%.40s' is not a device; the choices are cpu, cuda and cuda:N",
                             name);
    *device = (fpjit_device){is_cuda ? FPJIT_CUDA : FPJIT_CPU, index};
    return FPJIT_OK;
}

fpjit_status fpjit_memory_allocate(fpjit_device device, size_t bytes, void **memory,
                                   fpjit_error *error)
{
    REQUIRE(memory, error);
    *memory = NULL;
    TRY(device_check(device, error));
    return back_end_of(device)->memory->allocate(device.index, bytes, memory, error);
}

void fpjit_memory_free(fpjit_device device, void *memory)
{
    if (memory)
        back_end_of(device)->memory->free(device.index, memory);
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
    fpjit_device mover = from_device.kind == FPJIT_CPU ? to_device : from_device;
    return back_end_of(mover)->memory->copy(mover.index, to, from, bytes, stream, error);
}

fpjit_status fpjit_memory_write(fpjit_device device, void *to, const void *from, size_t bytes,
                                fpjit_stream stream, fpjit_error *error)
{
    TRY(device_check(device, error));
    if (bytes == 0)
        return FPJIT_OK;
    REQUIRE(to, error);
    REQUIRE(from, error);
    return back_end_of(device)->memory->write(device.index, to, from, bytes, stream, error);
}

fpjit_status fpjit_synchronize(fpjit_device device, fpjit_stream stream, fpjit_error *error)
{
    TRY(device_check(device, error));
    const stream_calls *streams = back_end_of(device)->streams;
    return streams ? streams->synchronize(device.index, stream, error) : FPJIT_OK;
}
