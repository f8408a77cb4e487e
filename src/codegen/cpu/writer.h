/* Writes LLVM IR as text. Vectors are generic, so one lowering serves every instruction set. */
#ifndef FPJIT_CODEGEN_CPU_WRITER_H
#define FPJIT_CODEGEN_CPU_WRITER_H

#include "base/text.h"

enum { MOST_LANES = 16, MOST_VECTORS = 4, MOST_SHUFFLED = 512 };

typedef struct writer {
    text *out;
    text constants, declarations; /* They go after the functions. */
    int constant_count;
    int names;
    const char *block; /* The label of the block being written. */
} writer;

typedef struct llvm_type {
    int lanes; /* 0 for a scalar. */
    int bits;  /* 0 for a pointer. */
    bool is_float, is_bf16;
} llvm_type;

typedef struct operand {
    llvm_type type;
    const char *name;
    const char *typed; /* The type and the name, as most instructions want them. */
} operand;

static inline llvm_type integers(int lanes, int bits)
{
    return (llvm_type){lanes, bits, false};
}

static inline llvm_type floats(int lanes, int bits)
{
    return (llvm_type){lanes, bits, true};
}

#define LLVM_I64 integers(0, 64)
#define LLVM_POINTER integers(0, 0)

const char *type_name(writer *w, llvm_type type);
operand named(writer *w, llvm_type type, const char *name);
void write_line(writer *w, const char *pattern, ...) PRINTF_LIKE(2, 3);
operand write_value(writer *w, llvm_type type, const char *pattern, ...) PRINTF_LIKE(3, 4);

void function_begin(writer *w, int index, const char *parameters);
void function_end(writer *w);

/* The same bits in every lane. */
operand constant(writer *w, llvm_type type, int64_t bits);
operand constant_lanes(writer *w, llvm_type type, const int *values);
/* Each lane's entry of a constant array. */
operand gather(writer *w, llvm_type type, const uint64_t *entries, int count, operand indexes);
/* 0, 1, 2, ... */
operand lane_numbers(writer *w, llvm_type type);

operand binary(writer *w, const char *op, operand a, operand b);
operand binary_with(writer *w, const char *op, operand a, int64_t right);
operand compare(writer *w, const char *predicate, operand a, operand b);
operand choose(writer *w, operand condition, operand yes, operand no);
/* Calls llvm.NAME, and declares it: a newer LLVM upgrades only the intrinsics that are declared. */
operand call_intrinsic(writer *w, const char *name, llvm_type type, const operand *operands,
                       int count);
/* The same for one that is overloaded, on operands of one type. */
operand intrinsic(writer *w, const char *name, const operand *operands, int count);
operand convert(writer *w, const char *op, operand a, llvm_type type);
/* Truncates, or extends with zeros. */
operand resize(writer *w, operand a, int bits);
/* The same bits, cut into integer lanes of another width. */
operand regroup(writer *w, operand a, int bits);
operand broadcast(writer *w, operand scalar, int lanes);
operand shuffle(writer *w, operand a, operand b, const int *picks, int count);
operand slice(writer *w, operand a, int first, int count);
operand concatenate(writer *w, const operand *parts, int count);
/* In each 128 bits: the lower or upper halves of two vectors, interleaved. */
operand interleave(writer *w, operand a, operand b, bool upper);
operand any_lane(writer *w, operand conditions);
/* One round of a transposition: a's lanes with bit `span` set trade places with b's without.
 * Round 1 interleaves each four lanes instead, which x86 does in one instruction. */
void exchange_lanes(writer *w, operand *a, operand *b, int span);

operand advance(writer *w, operand pointer, operand bytes);
operand advance_by(writer *w, operand pointer, int64_t bytes);
operand load(writer *w, llvm_type type, operand pointer);
void store(writer *w, operand value, operand pointer);
operand widen_halves(writer *w, operand halves);
/* Stores up to 32 f16 lanes, and loads each half of them as f32. */
void widen_through_memory(writer *w, operand value, operand *halves);
/* One x86 register's worth, about which LLVM then knows nothing. */
operand hide(writer *w, operand value);
/* The same, and no later load moves before it. */
operand fence(writer *w, operand value);
/* Unless it is needed soon, only into the L2 cache: a whole region would crowd L1. */
void prefetch(writer *w, operand pointer, bool is_needed_soon);

/* A variable, which mem2reg turns into a register. Declare it before the first loop or branch. */
operand variable(writer *w, llvm_type type);

typedef struct loop {
    int number;
    operand index, limit;
} loop;

/* Counts up from `first` while below `limit`. */
loop loop_begin(writer *w, operand first, operand limit);
void loop_end(writer *w, loop counting, int64_t step);

int branch_begin(writer *w, operand condition);
/* Skips to the end of the branch, or else goes on. */
void branch_out_unless(writer *w, operand condition, int branch);
void branch_else(writer *w, int branch);
void branch_end(writer *w, int branch);

#endif
