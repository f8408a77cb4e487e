#include "codegen/cuda/target.h"

#include "ir/native.h"

#include <stdio.h>
#include <stdlib.h>

enum { FIRST_WITH_OWN_INSTRUCTIONS = 90 };

/* An architecture that is not listed is taken to have no more than the small ones. */
static int shared_kibibytes(int capability)
{
    if (capability == 90 || capability == 100 || capability == 103)
        return 227;
    return capability < 80 ? 64 : capability == 80 || capability == 87 ? 163 : 99;
}

static cuda_target describe(int capability, bool has_own_instructions)
{
    cuda_target target = {.capability = capability,
                          .shared_bytes = shared_kibibytes(capability) << 10,
                          .has_wgmma = capability == 90 && has_own_instructions,
                          .has_mixed_wgmma = true,
                          .traits = {.has_halves = true,
                                     .has_slow_division = true,
                                     .has_fma = true,
                                     .has_pairs = capability >= 90,
                                     .natives = 1U << NATIVE_F16}};
    snprintf(target.name, sizeof target.name, "sm_%d%s", capability,
             has_own_instructions ? "a" : "");
    if (capability >= 80)
        target.traits.natives |= 1U << NATIVE_BF16;
    if (capability >= 89)
        target.traits.natives |= 1U << NATIVE_E4M3 | 1U << NATIVE_E5M2;
    /* Later architectures need not keep these. */
    if (has_own_instructions && capability >= 100 && capability < 130)
        target.traits.natives |= 1U << NATIVE_E2M1 | 1U << NATIVE_E2M3 | 1U << NATIVE_E3M2;
    return target;
}

cuda_target cuda_target_for(int capability)
{
    return describe(capability, capability >= FIRST_WITH_OWN_INSTRUCTIONS);
}

void cuda_target_limit(cuda_target *target, int nvrtc_version)
{
    target->has_mixed_wgmma = nvrtc_version >= 1204;
    if (target->capability == 89 && nvrtc_version < 1201)
        target->traits.natives &= ~(1U << NATIVE_E4M3 | 1U << NATIVE_E5M2);
}

bool cuda_target_is_meant(const char *name)
{
    return strncmp(name, "sm_", 3) == 0;
}

fpjit_status cuda_target_parse(const char *name, cuda_target *target, fpjit_error *error)
{
    size_t digits = strspn(name + 3, "0123456789");
    int capability = digits <= 3 ? (int)strtol(name + 3, NULL, 10) : 0;
    *target =
        describe(capability, capability >= FIRST_WITH_OWN_INSTRUCTIONS && name[3 + digits] == 'a');
    if (capability >= OLDEST_CAPABILITY && strcmp(name, target->name) == 0)
        return FPJIT_OK;
    return FAIL_ARGUMENT(
        error,
        "'%.40s' is not a GPU target; name sm_%d or a newer one, such as sm_80, sm_89, "
        "sm_90a, sm_100a or sm_120a",
        name, OLDEST_CAPABILITY);
}
