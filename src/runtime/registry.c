/* The back ends that this library has. */
#include "codegen/cuda/target.h"
#include "runtime/back_end.h"

#include <string.h>

extern const back_end cpu_back_end, cuda_back_end;

const back_end *back_end_of(fpjit_device device)
{
    return device.kind == FPJIT_CUDA ? &cuda_back_end : &cpu_back_end;
}

const back_end *back_end_of_target(const char *name)
{
    if (cuda_target_is_meant(name))
        return &cuda_back_end;
    return strcmp(name, "cpu") == 0 || strncmp(name, "cuda", 4) == 0 ? NULL : &cpu_back_end;
}
