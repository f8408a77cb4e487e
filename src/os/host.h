/* What this machine's processor is, and what it can do. */
#ifndef FPJIT_OS_HOST_H
#define FPJIT_OS_HOST_H

#include <stdbool.h>
#include <stdint.h>

/* Bits of a set. The x86-64 levels are those of its ABI, and a processor has all below its own. */
typedef enum cpu_feature {
    X86_V1 = 1 << 0,
    X86_V2 = 1 << 1,
    X86_V3 = 1 << 2,
    X86_V4 = 1 << 3,
    AVX_VNNI = 1 << 4,
    AVX512_VNNI = 1 << 5,
    NEON = 1 << 6,
    NEON_DOT = 1 << 7,
    AVX512_VBMI = 1 << 8, /* With VBMI2 and GFNI, which came with it. */
    AVX512_BF16 = 1 << 9
} cpu_feature;

typedef struct host_cpu {
    unsigned features;
    bool has_fast_bf16; /* Its dot product of bf16 pairs does twice the work of an FMA. */
    char model[64];     /* Tells processors apart, for tuning tables. */
    int64_t first_cache, second_cache; /* In bytes, for one core. */
} host_cpu;

const host_cpu *host_cpu_get(void);
/* Measures, for some milliseconds, how many multiplications of registers of this width a core
 * starts in a second. */
double host_fma_rate(int register_bits);

#endif
