/* The instruction sets that CPU code is generated for. */
#ifndef FPJIT_CODEGEN_CPU_TARGET_H
#define FPJIT_CODEGEN_CPU_TARGET_H

#include "ir/lane.h"
#include "os/host.h"

typedef struct cpu_target {
    const char *name, *triple, *llvm_cpu;
    const char *llvm_features; /* Beyond those of that CPU. */
    unsigned features;         /* That the host must have. */
    int lanes;   /* Of a vector. At least 8, so that a vector of any codes is whole bytes. */
    int vectors; /* In one step of a loop. */
    int registers, register_bits;
    /* For tests: it has the lowering of these features, in instructions of half the width. */
    unsigned emulated;
} cpu_target;

/* What generic LLVM IR cannot ask for. Pairs are of signed 16-bit integers, and quads of bytes. */
typedef enum cpu_operation {
    MULTIPLY_PAIRS,    /* Adds the products of two neighbours. */
    MULTIPLY_BYTES,    /* The same for unsigned by signed bytes. It saturates. */
    ADD_PAIRS,         /* These three add such products to their first operand. */
    ADD_MIXED_QUADS,   /* Unsigned by signed. */
    ADD_SIGNED_QUADS,  /* Signed by signed. */
    ADD_BF16_PAIRS,    /* Two FMAs, the upper halves' first. It takes subnormals for zero. */
    PICK_BYTES,        /* From a table of 16 in each 128 bits of the first operand. */
    PICK_WORDS,        /* From a table that fills the first operand. */
    PERMUTE_BYTES,     /* The same for bytes. */
    PICK_WORDS_OF_TWO, /* These two: from the first and third operands, by the second. */
    PERMUTE_BYTES_OF_TWO,
    SHIFT_TO_BYTES, /* Each byte of the first operand says where its bits start in 64 of the second.
                     */
    MAP_BITS,       /* Multiplies each byte by a matrix of bits, and adds a constant, modulo 2. */
    PACK_WORDS,     /* These three saturate two registers into one, 128 bits at a time. */
    PACK_HALVES,
    PACK_HALVES_UNSIGNED
} cpu_operation;

typedef struct cpu_instruction {
    cpu_operation operation;
    unsigned needs; /* Features. */
    int register_bits;
    int result_bits; /* Of a lane. */
    const char *intrinsic;
} cpu_instruction;

/* NULL if the target has none for it. */
const cpu_instruction *cpu_instruction_for(const cpu_target *target, cpu_operation operation);
/* They follow from its features and its instructions. */
lane_traits cpu_target_traits(const cpu_target *target);

const cpu_target *cpu_target_best(void);
bool cpu_target_runs_here(const cpu_target *target);
fpjit_status cpu_target_find(const char *name, const cpu_target **target, fpjit_error *error);

static inline int cpu_target_step(const cpu_target *target)
{
    return target->lanes * target->vectors;
}

static inline int cpu_target_native_bits(const cpu_target *target)
{
    return target->register_bits / (target->emulated ? 2 : 1);
}

#endif
