#include "os/host.h"

#include "base/numbers.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static host_cpu host;

#if defined(__x86_64__)

#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted)
{
    return (bits & wanted) == wanted;
}

static unsigned read_features(void)
{
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6, AVX_VNNI_BIT = 1 << 4 };
    unsigned unused = 0, basic = 0, extended = 0, structured = 0, newer = 0, newest = 0, saved = 0;
    __get_cpuid(1, &unused, &unused, &basic, &unused);
    __get_cpuid(0x80000001, &unused, &unused, &extended, &unused);
    __get_cpuid_count(7, 0, &unused, &structured, &newer, &unused);
    __get_cpuid_count(7, 1, &newest, &unused, &unused, &unused);
    /* The operating system must also save the wide registers. */
    if (basic & bit_OSXSAVE)
        __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));

    bool v2 = has_all(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT);
    bool v3 = v2 && has_all(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) &&
              has_all(structured, bit_AVX2 | bit_BMI | bit_BMI2) && has_all(extended, bit_LZCNT) &&
              has_all(saved, SAVES_YMM);
    bool v4 = v3 && has_all(saved, SAVES_ZMM) &&
              has_all(structured,
                      bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL);
    return X86_V1 | (v2 ? X86_V2 : 0) | (v3 ? X86_V3 : 0) | (v4 ? X86_V4 : 0) |
           (newest & AVX_VNNI_BIT ? AVX_VNNI : 0) | (newer & bit_AVX512VNNI ? AVX512_VNNI : 0) |
           (has_all(newer, bit_AVX512VBMI | bit_AVX512VBMI2 | bit_GFNI) ? AVX512_VBMI : 0) |
           (newest & bit_AVX512BF16 ? AVX512_BF16 : 0);
}

static void read_model(void)
{
    unsigned vendor[4] = {0}, signature = 0, unused = 0;
    __get_cpuid(0, &unused, &vendor[0], &vendor[2], &vendor[1]);
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    unsigned family = (signature >> 8 & 15) + (signature >> 20 & 255),
             number = (signature >> 4 & 15) | (signature >> 12 & 0xf0);
    snprintf(host.model, sizeof host.model, "%.12s-%u-%u", (const char *)vendor, family, number);
    host.has_fast_bf16 = vendor[0] == signature_AMD_ebx;
}

#else

#include <sys/auxv.h>

static unsigned read_features(void)
{
    return NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? NEON_DOT : 0);
}

/* The kernel answers for the register, if it says so. */
static void read_model(void)
{
    unsigned long identity = 0;
    if (getauxval(AT_HWCAP) & HWCAP_CPUID)
        __asm__("mrs %0, midr_el1" : "=r"(identity));
    snprintf(host.model, sizeof host.model, "arm-%lx-%lx", identity >> 24 & 0xff,
             identity >> 4 & 0xfff);
}

#endif

/* Some systems give no size for a cache, and some virtual machines a wild one. */
static void read_host(void)
{
    host.features = read_features();
    read_model();
    host.first_cache = min64(max64(sysconf(_SC_LEVEL1_DCACHE_SIZE), 32 << 10), 64 << 10);
    host.second_cache = min64(max64(sysconf(_SC_LEVEL2_CACHE_SIZE), 256 << 10), 2 << 20);
}

const host_cpu *host_cpu_get(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_host);
    return &host;
}
