/* The instruction sets that CPU code is generated for. */
#ifndef FPJIT_CODEGEN_CPU_TARGET_H
#define FPJIT_CODEGEN_CPU_TARGET_H

#include "ir/lane.h"

/* What the host must have beyond its architecture's level. */
typedef enum cpu_extension { NO_EXTENSION, AVX_VNNI, AVX512_VNNI, NEON_DOT } cpu_extension;

typedef struct cpu_target {
    const char *name, *triple, *llvm_cpu;
    int x86_level; /* That the host must have; 0 for AArch64. */
    cpu_extension extension;
    int lanes;   /* Of a vector. At least 8, so that a vector of any codes is whole bytes. */
    int vectors; /* In one step of a loop. */
    int registers, register_bits;
    int native_bits; /* Of its own instructions. Only a target for tests has fewer than a register.
                      */
    bool has_byte_tables, emulates_vnni;
    lane_traits traits; /* Packed bytes are written in AVX2's own instructions. */
} cpu_target;

/* In bytes, for one core. */
typedef struct cache_sizes {
    int64_t first, second;
} cache_sizes;

cache_sizes host_cache_sizes(void);
/* Tells processors apart, for tuning tables. */
const char *host_model(void);
/* What LLVM calls the extension, or an empty string. */
const char *cpu_target_features(const cpu_target *target);

/* NULL past the last. */
const cpu_target *cpu_target_at(size_t index);
const cpu_target *cpu_target_best(void);
bool cpu_target_runs_here(const cpu_target *target);
fpjit_status cpu_target_find(const char *name, const cpu_target **target, fpjit_error *error);

static inline int cpu_target_step(const cpu_target *target)
{
    return target->lanes * target->vectors;
}

#endif
