/* Compiles only if our stand-ins for NVIDIA's headers say what those do. The test driver shares the
 * stand-ins, so it could not show a mistake in them. */
#include <cublas_v2.h>
#include <cuda.h>
#include <nvrtc.h>

#include "../../bench/gpu/cublas.h"
#include "gpu/more_driver.h"
#include "runtime/cuda/nvrtc.h"

#define SAME_VALUE(name, value) _Static_assert((name) == (value), #name);
#define SAME_TYPE(result, name, ...) \
    _Static_assert(__builtin_types_compatible_p(__typeof__(name), result(__VA_ARGS__)), #name);
#define OF_DRIVER(...) SAME_TYPE(CUresult, __VA_ARGS__)
#define OF_NVRTC(...) SAME_TYPE(nvrtcResult, __VA_ARGS__)
#define OF_CUBLAS(...) SAME_TYPE(cublasStatus_t, __VA_ARGS__)

typedef POOL_PROPERTIES our_pool_properties;
_Static_assert(sizeof(our_pool_properties) == sizeof(CUmemPoolProps) &&
                   offsetof(our_pool_properties, location.id) ==
                       offsetof(CUmemPoolProps, location.id),
               "CUmemPoolProps");

DRIVER_CONSTANTS(SAME_VALUE)
MORE_DRIVER_CONSTANTS(SAME_VALUE)
NVRTC_CONSTANTS(SAME_VALUE)
CUBLAS_CONSTANTS(SAME_VALUE)
DRIVER_FUNCTIONS(OF_DRIVER)
MORE_DRIVER_FUNCTIONS(OF_DRIVER)
NVRTC_FUNCTIONS(OF_NVRTC)
CUBLAS_FUNCTIONS(OF_CUBLAS)
