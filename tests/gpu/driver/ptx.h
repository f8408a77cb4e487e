/* A PTX module, parsed for the machine of machine.h. Whatever is not understood is an error.
 *
 * Every operand is a register: constants and special registers have their own. A register has 64
 * bits, and an instruction reads only as many as its type has, so those above may hold anything.
 * No function calls itself, so each has fixed registers and a fixed part of local memory. */
#ifndef FPJIT_TESTS_GPU_DRIVER_PTX_H
#define FPJIT_TESTS_GPU_DRIVER_PTX_H

#include "base/arena.h"

#include <setjmp.h>

enum { LANES = 32, USUAL_OUTPUTS = 4, MOST_OUTPUTS = 128, MOST_INPUTS = 10 };

typedef struct lanes {
    _Alignas(32) uint64_t of[LANES];
} lanes;

typedef enum type_class { NO_TYPE, UNSIGNED, SIGNED, FLOAT, PREDICATE } type_class;

typedef struct ptx_type {
    const char *word;
    type_class class;
    int bits;
    /* For floats narrower than f32. Two of a pair are `bits / 2` apart. */
    int exponent_bits, mantissa_bits;
    bool is_pair;
} ptx_type;

/* The comparisons are last, from EQ on, with those that hold for NaN from EQU to GEU. */
#define PTX_FLAGS(X)          \
    X(GLOBAL, "global")       \
    X(SHARED, "shared")       \
    X(LOCAL, "local")         \
    X(PARAM, "param")         \
    X(TO, "to")               \
    X(VOLATILE, "volatile")   \
    X(RELAXED, "relaxed")     \
    X(NC, "nc")               \
    X(V2, "v2")               \
    X(V4, "v4")               \
    X(LO, "lo")               \
    X(HI, "hi")               \
    X(WIDE, "wide")           \
    X(RN, "rn")               \
    X(RZI, "rzi")             \
    X(SATFINITE, "satfinite") \
    X(UNI, "uni")             \
    X(SYNC, "sync")           \
    X(BFLY, "bfly")           \
    X(IDX, "idx")             \
    X(DOWN, "down")           \
    X(ANY, "any")             \
    X(ADD, "add")             \
    X(MAX, "max")             \
    X(OR, "or")               \
    X(CAS, "cas")             \
    X(LEFT, "l")              \
    X(RIGHT, "r")             \
    X(WRAP, "wrap")           \
    X(CLAMP, "clamp")         \
    X(EQ, "eq")               \
    X(NE, "ne")               \
    X(LT, "lt")               \
    X(LE, "le")               \
    X(GT, "gt")               \
    X(GE, "ge")               \
    X(EQU, "equ")             \
    X(NEU, "neu")             \
    X(LTU, "ltu")             \
    X(LEU, "leu")             \
    X(GTU, "gtu")             \
    X(GEU, "geu")             \
    X(NUM, "num")             \
    X(UNORDERED, "nan")

#define AS_FLAG_NUMBER(name, word) FLAG_##name,
enum { PTX_FLAGS(AS_FLAG_NUMBER) };
#define FLAG(name) (UINT64_C(1) << FLAG_##name)
#define SPACE_FLAGS (FLAG(GLOBAL) | FLAG(SHARED) | FLAG(LOCAL) | FLAG(PARAM))

/* The first registers. Register 0 takes results that nobody wants. */
enum { SINK, THREAD_X, BLOCK_X, BLOCK_Y, BLOCK_Z, GRID_X, GRID_Y, GRID_Z, SPECIAL_REGISTERS };

/* In the parameter space, those of calls start here. They live in local memory. */
enum { CALL_PARAMETERS = 1 << 20 };

/* A generic address has its space in its top byte. Those of device memory are generic as they are.
 */
enum { WINDOW_SHIFT = 56, SHARED_WINDOW = 1, LOCAL_WINDOW, PARAM_WINDOW, DATA_WINDOW };

typedef struct warp warp;
typedef struct instruction instruction;
typedef void behaviour(warp *w, const instruction *in);

/* From BARRIER on they need the whole warp. ALIGNED ones name no lanes, and a POLL may sleep. */
typedef enum control { STRAIGHT, BRANCH, CALL, RETURN, BARRIER, COLLECTIVE, ALIGNED, POLL } control;

struct instruction {
    behaviour *execute;
    control control;
    const ptx_type *type, *source_type, *second_source_type;
    int m, n, k; /* The shape of a matrix product. */
    uint64_t flags;
    int guard; /* 0 if it has none. */
    bool is_negated, has_vector_input, ends_with_predicate;
    int *outputs, inputs[MOST_INPUTS]; /* Constants are negative. */
    int output_count, input_count;
    int64_t offset, second_offset; /* Added to the addresses, which are the first inputs. */
    int target;                    /* An instruction to branch to, or a function. */
    const char *target_name;
    const char *text;
};

typedef struct variable {
    int offset, bytes;
} variable;

typedef struct ptx_function {
    const char *name;
    bool is_entry;
    int start;
    int first_register, end_register; /* The first holds a function's return address. */
    variable result, parameters[MOST_INPUTS];
    int parameter_count;
    int most_threads;
    int shared_limit; /* What cuFuncSetAttribute allowed. */
    struct ptx_module *module;
} ptx_function;

typedef struct ptx_module {
    arena memory;
    int capability;
    instruction *code;
    ptx_function *functions;
    uint64_t *constants;
    uint8_t *data; /* Its read-only arrays. */
    int data_bytes;
    uint64_t zeros; /* The one of those that the host asks for. */
    int instruction_count, function_count, constant_count, register_count, local_bytes;
    int gpu, pending_launches; /* The driver's. */
} ptx_module;

/* Parsing and running both end at the first thing that is wrong. */
typedef struct trap {
    jmp_buf exit;
    char message[400];
} trap;

_Noreturn void trap_spring(trap *t, const char *pattern, ...) PRINTF_LIKE(2, 3);

/* Returns false, with the trap's message set, if the text is not understood. */
bool ptx_parse(const char *source, ptx_module *module, trap *t);

/* ---- Instruction forms ---- */

typedef struct form {
    const char *name;
    behaviour *execute;
    control control;
    bool has_no_output;
    uint64_t allowed_flags;
    int most_types; /* If not one. -1 is none. */
    int least_capability;
} form;

const ptx_type *type_named(const char *word, size_t length);
/* Sets all that the opcode with its suffixes says. */
const form *instruction_decode(const char *opcode, int capability, instruction *in, trap *t);

#endif
