#include "codegen/cpu/target.h"

#include "base/numbers.h"

#include <stdio.h>

#define X86 "x86_64-unknown-linux-gnu"

/* The first that runs here is the default. */
static const cpu_target targets[] = {
    {"x86-64-v4", X86, "x86-64-v4", 4, 16, 4, 12, 32, true, {.has_halves = true}},
    {"x86-64-v3",
     X86,
     "x86-64-v3",
     3,
     8,
     4,
     6,
     16,
     true,
     {.has_halves = true, .has_packed_bytes = true}},
    {"x86-64-v2", X86, "x86-64-v2", 2, 8, 2, 4, 8, false},
    {"x86-64", X86, "x86-64", 1, 8, 2, 4, 8, false},
    {"aarch64", "aarch64-unknown-linux-gnu", "generic", 0, 8, 2, 6, 16, true, {.has_halves = true}},
    /* The 512-bit lowering in AVX2 instructions, to test it on machines that lack AVX-512. */
    {"x86-64-v4-on-v3", X86, "x86-64-v3", 3, 16, 4, 12, 32, true, {.has_halves = true}},
};

#if defined(__x86_64__)

#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted)
{
    return (bits & wanted) == wanted;
}

static int read_x86_level(void)
{
    unsigned unused = 0, basic = 0, extended = 0, structured = 0;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    __get_cpuid(0x80000001, &unused, &unused, &extended, &unused);
    __get_cpuid_count(7, 0, &unused, &structured, &unused, &unused);
    if (!has_all(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT))
        return 1;
    if (!has_all(basic, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) ||
        !has_all(structured, bit_AVX2 | bit_BMI | bit_BMI2) || !has_all(extended, bit_LZCNT))
        return 2;

    /* The operating system must also save the wide registers. */
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    unsigned saved = 0;
    __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    if (!has_all(saved, SAVES_YMM))
        return 2;
    unsigned avx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    return has_all(saved, SAVES_ZMM) && has_all(structured, avx512) ? 4 : 3;
}

bool cpu_target_runs_here(const cpu_target *target)
{
    return target->x86_level > 0 && target->x86_level <= read_x86_level();
}

#else

bool cpu_target_runs_here(const cpu_target *target)
{
    return target->x86_level == 0;
}

#endif

const cpu_target *cpu_target_at(size_t index)
{
    return index < COUNT_OF(targets) ? &targets[index] : NULL;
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
    char choices[160] = "";
    for (size_t i = 0; i < COUNT_OF(targets); i++) {
        *target = &targets[i];
        if (strcmp(name, targets[i].name) == 0)
            return FPJIT_OK;
        snprintf(choices + strlen(choices), sizeof choices - strlen(choices), "%s%s", i ? ", " : "",
                 targets[i].name);
    }
    return FAIL(error, FPJIT_ERROR_ARGUMENT, "unknown instruction set '%.40s'; the choices are %s",
                name, choices);
}

const char *fpjit_cpu_name(size_t index, bool *runs_here)
{
    const cpu_target *target = cpu_target_at(index);
    if (runs_here)
        *runs_here = target && cpu_target_runs_here(target);
    return target ? target->name : NULL;
}
