#include "codegen/cpu/target.h"

#include "base/numbers.h"

#include <stdio.h>

#define X86 .triple = "x86_64-unknown-linux-gnu"
#define ARM .triple = "aarch64-unknown-linux-gnu", .llvm_cpu = "generic"

#define ICE_LAKE "+avx512vnni,+avx512vbmi,+avx512vbmi2,+gfni"

#define AS_AVX512 .lanes = 16, .vectors = 4, .registers = 32, .register_bits = 512
#define AS_AVX2 .lanes = 8, .vectors = 4, .registers = 16, .register_bits = 256
#define AS_SSE .lanes = 8, .vectors = 2, .registers = 16, .register_bits = 128
#define AS_NEON .lanes = 8, .vectors = 2, .registers = 32, .register_bits = 128

enum { UP_TO_V2 = X86_V1 | X86_V2, UP_TO_V3 = UP_TO_V2 | X86_V3, UP_TO_V4 = UP_TO_V3 | X86_V4 };

/* The first that runs here is the default. */
static const cpu_target targets[] = {
    {"x86-64-v4-bf16", X86, .llvm_cpu = "x86-64-v4", .llvm_features = ICE_LAKE ",+avx512bf16",
     .features = UP_TO_V4 | AVX512_VNNI | AVX512_VBMI | AVX512_BF16, AS_AVX512},
    {"x86-64-v4-vbmi", X86, .llvm_cpu = "x86-64-v4", .llvm_features = ICE_LAKE,
     .features = UP_TO_V4 | AVX512_VNNI | AVX512_VBMI, AS_AVX512},
    {"x86-64-v4-vnni", X86, .llvm_cpu = "x86-64-v4", .llvm_features = "+avx512vnni",
     .features = UP_TO_V4 | AVX512_VNNI, AS_AVX512},
    {"x86-64-v4", X86, .llvm_cpu = "x86-64-v4", .features = UP_TO_V4, AS_AVX512},
    {"x86-64-v3-vnni", X86, .llvm_cpu = "x86-64-v3", .llvm_features = "+avxvnni",
     .features = UP_TO_V3 | AVX_VNNI, AS_AVX2},
    {"x86-64-v3", X86, .llvm_cpu = "x86-64-v3", .features = UP_TO_V3, AS_AVX2},
    {"x86-64-v2", X86, .llvm_cpu = "x86-64-v2", .features = UP_TO_V2, AS_SSE},
    {"x86-64", X86, .llvm_cpu = "x86-64", .features = X86_V1, AS_SSE},
    {"aarch64-dot", ARM, .llvm_features = "+dotprod", .features = NEON | NEON_DOT, AS_NEON},
    {"aarch64", ARM, .features = NEON, AS_NEON},
    {"x86-64-v4-on-v3", X86, .llvm_cpu = "x86-64-v3", .features = UP_TO_V3, AS_AVX512,
     .emulated = X86_V4 | AVX512_VNNI},
};

bool cpu_target_runs_here(const cpu_target *target)
{
    return (target->features & ~host_cpu_get()->features) == 0;
}

const cpu_target *cpu_target_best(void)
{
    const cpu_target *target = targets;
    while (!cpu_target_runs_here(target))
        target++;
    return target;
}

fpjit_status cpu_target_find(const char *name, const cpu_target **target, fpjit_error *error)
{
    char choices[240] = "";
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        *target = &targets[i];
        if (strcmp(name, targets[i].name) == 0)
            return FPJIT_OK;
        snprintf(choices + strlen(choices), sizeof choices - strlen(choices), "%s%s", i ? ", " : "",
                 targets[i].name);
    }
    return FAIL_ARGUMENT(error, "unknown instruction set '%.40s'; the choices are %s", name,
                         choices);
}

const char *fpjit_cpu_name(size_t index, bool *runs_here)
{
    const cpu_target *target = index < COUNT_OF(targets) ? &targets[index] : NULL;
    if (runs_here)
        *runs_here = target && cpu_target_runs_here(target);
    return target ? target->name : NULL;
}
