/* The instruction sets that CPU code is generated for. */
#ifndef FPJIT_CODEGEN_CPU_TARGET_H
#define FPJIT_CODEGEN_CPU_TARGET_H

#include "ir/lane.h"

typedef struct cpu_target {
    const char *name, *triple, *llvm_cpu;
    int x86_level; /* That the host must have; 0 for AArch64. */
    int lanes;     /* Of a vector. At least 8, so that a vector of any codes is whole bytes. */
    int vectors;   /* In one step of a loop. */
    int tile_rows, tile_columns; /* Of the f32 sums that a GEMM keeps in registers. */
    bool has_fma;
    lane_traits traits; /* Packed bytes are written in AVX2's own instructions. */
} cpu_target;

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
