#include "codegen/cpu/target.h"

#include "base/numbers.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#define X86 "x86_64-unknown-linux-gnu"

#define ARM "aarch64-unknown-linux-gnu"

/* Lanes, vectors, registers and their bits. */
#define AS_AVX512 16, 4, 32, 512
#define AS_AVX2 8, 4, 16, 256
#define AS_SSE 8, 2, 16, 128
#define AS_NEON 8, 2, 32, 128

enum { AVX_DOTS = DOT_PAIRS | DOT_SHORT_QUADS, VNNI_DOTS = DOT_PAIRS | DOT_MIXED_QUADS };
#define TRAITS(bytes, kinds) \
    {.has_halves = true, .has_packed_bytes = (bytes), .has_fma = true, .dots = (kinds)}

/* The first that runs here is the default. */
static const cpu_target targets[] = {
    {"x86-64-v4-vnni", X86, "x86-64-v4", 4, AVX512_VNNI, AS_AVX512, 512, true, false,
     TRAITS(false, VNNI_DOTS)},
    {"x86-64-v4", X86, "x86-64-v4", 4, NO_EXTENSION, AS_AVX512, 512, true, false,
     TRAITS(false, AVX_DOTS)},
    {"x86-64-v3-vnni", X86, "x86-64-v3", 3, AVX_VNNI, AS_AVX2, 256, true, false,
     TRAITS(true, VNNI_DOTS)},
    {"x86-64-v3", X86, "x86-64-v3", 3, NO_EXTENSION, AS_AVX2, 256, true, false,
     TRAITS(true, AVX_DOTS)},
    {"x86-64-v2", X86, "x86-64-v2", 2, NO_EXTENSION, AS_SSE, 128},
    {"x86-64", X86, "x86-64", 1, NO_EXTENSION, AS_SSE, 128},
    {"aarch64-dot", ARM, "generic", 0, NEON_DOT, AS_NEON, 128, true, false,
     TRAITS(false, DOT_SIGNED_QUADS)},
    {"aarch64", ARM, "generic", 0, NO_EXTENSION, AS_NEON, 128, true, false,
     TRAITS(false, DOT_NONE)},
    /* The lowering of x86-64-v4-vnni in AVX2 instructions, to test it on machines that lack those.
     */
    {"x86-64-v4-on-v3", X86, "x86-64-v3", 3, NO_EXTENSION, AS_AVX512, 256, true, true,
     TRAITS(false, VNNI_DOTS)},
};

const char *cpu_target_features(const cpu_target *target)
{
    static const char *const features[] = {[NO_EXTENSION] = "",
                                           [AVX_VNNI] = "+avxvnni",
                                           [AVX512_VNNI] = "+avx512vnni",
                                           [NEON_DOT] = "+dotprod"};
    return features[target->extension];
}

static int64_t cache_size(int name, int64_t least, int64_t most)
{
    return min64(max64(sysconf(name), least), most);
}

/* Some systems give no size, and some virtual machines a wild one. */
cache_sizes host_cache_sizes(void)
{
    static _Atomic int64_t first, second;
    if (!second) {
        first = cache_size(_SC_LEVEL1_DCACHE_SIZE, 32 << 10, 64 << 10);
        second = cache_size(_SC_LEVEL2_CACHE_SIZE, 256 << 10, 2 << 20);
    }
    return (cache_sizes){first, second};
}

static char model[64];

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

static void read_model(void)
{
    unsigned vendor[4] = {0}, signature = 0, unused = 0;
    __get_cpuid(0, &unused, &vendor[0], &vendor[2], &vendor[1]);
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    unsigned family = (signature >> 8 & 15) + (signature >> 20 & 255),
             number = (signature >> 4 & 15) | (signature >> 12 & 0xf0);
    snprintf(model, sizeof model, "%.12s-%u-%u", (const char *)vendor, family, number);
}

static bool has_extension(cpu_extension extension)
{
    enum { AVX_VNNI_BIT = 1 << 4 };
    unsigned eax = 0, ecx = 0, unused = 0;
    __get_cpuid_count(7, extension == AVX_VNNI, &eax, &unused, &ecx, &unused);
    return extension == NO_EXTENSION ||
           (extension == AVX_VNNI ? eax & AVX_VNNI_BIT : ecx & bit_AVX512VNNI);
}

bool cpu_target_runs_here(const cpu_target *target)
{
    return target->x86_level > 0 && target->x86_level <= read_x86_level() &&
           has_extension(target->extension);
}

#else

#include <sys/auxv.h>

/* The kernel answers for the register, if it says so. */
static void read_model(void)
{
    unsigned long identity = 0;
    if (getauxval(AT_HWCAP) & HWCAP_CPUID)
        __asm__("mrs %0, midr_el1" : "=r"(identity));
    snprintf(model, sizeof model, "arm-%lx-%lx", identity >> 24 & 0xff, identity >> 4 & 0xfff);
}

bool cpu_target_runs_here(const cpu_target *target)
{
    return target->x86_level == 0 && (!target->extension || getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
}

#endif

const char *host_model(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_model);
    return model;
}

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
    char choices[240] = "";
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
