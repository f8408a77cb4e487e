/* Lane IR: straight-line SSA that says what happens to one element.
 *
 * A lane is an index into the program. Instructions come after their operands, are folded and
 * deduplicated as they are emitted, and have no side effects: the list of stores alone decides what
 * is live. Shift counts are below the type's width. Float arithmetic is IEEE 754, to nearest even.
 */
#ifndef FPJIT_IR_LANE_H
#define FPJIT_IR_LANE_H

#include "base/text.h"
#include "ir/spec.h"

typedef uint32_t lane; /* 0 is no lane. */

#define LANE_TYPES(X)       \
    X(TYPE_BOOL, "bool", 1) \
    X(TYPE_I8, "i8", 8)     \
    X(TYPE_I16, "i16", 16)  \
    X(TYPE_I32, "i32", 32)  \
    X(TYPE_I64, "i64", 64)  \
    X(TYPE_F32, "f32", 32)  \
    X(TYPE_F64, "f64", 64)  \
    X(TYPE_TABLE, "table", 32) /* Of a load: the codes of a block. */

typedef enum lane_type { LANE_TYPES(AS_ENUMERATOR) } lane_type;

enum { COMMUTES = 1, COMPARES = 2, IDEMPOTENT = 4 };

#define LANE_OPS(X)                                                                             \
    /* op, word, operands, properties */                                                        \
    X(LANE_CONSTANT, "constant", 0, 0)                                                          \
    X(LANE_LOAD, "load", 0, 0)           /* From a slot, zero-extended. */                      \
    X(LANE_ARGUMENT, "argument", 0, 0)   /* One of the run's 32-bit words. */                   \
    X(LANE_INDEX_LOW, "index_low", 0, 0) /* Row-major; column-major if flipped. */              \
    X(LANE_INDEX_HIGH, "index_high", 0, 0)                                                      \
    X(LANE_COLUMN, "column", 0, 0) /* Both modulo the immediate, unless that is 0. */           \
    X(LANE_ROW, "row", 0, 0)                                                                    \
    X(LANE_ADD, "add", 2, COMMUTES)                                                             \
    X(LANE_SUB, "sub", 2, 0)                                                                    \
    X(LANE_MUL, "mul", 2, COMMUTES)                                                             \
    X(LANE_AND, "and", 2, COMMUTES | IDEMPOTENT)                                                \
    X(LANE_OR, "or", 2, COMMUTES | IDEMPOTENT)                                                  \
    X(LANE_XOR, "xor", 2, COMMUTES)                                                             \
    X(LANE_SHL, "shl", 2, 0)                                                                    \
    X(LANE_SHR, "shr", 2, 0)                                                                    \
    X(LANE_SAR, "sar", 2, 0)                                                                    \
    X(LANE_UMIN, "umin", 2, COMMUTES | IDEMPOTENT)                                              \
    X(LANE_SMIN, "smin", 2, COMMUTES | IDEMPOTENT)                                              \
    X(LANE_SMAX, "smax", 2, COMMUTES | IDEMPOTENT)                                              \
    X(LANE_EQUAL, "equal", 2, COMMUTES | COMPARES)                                              \
    X(LANE_LESS, "less", 2, COMPARES) /* Signed. */                                             \
    X(LANE_FADD, "fadd", 2, COMMUTES)                                                           \
    X(LANE_FSUB, "fsub", 2, 0)                                                                  \
    X(LANE_FMUL, "fmul", 2, COMMUTES)                                                           \
    X(LANE_FDIV, "fdiv", 2, 0)                                                                  \
    X(LANE_SQRT, "sqrt", 1, 0)                                                                  \
    X(LANE_FEQUAL, "fequal", 2, COMMUTES | COMPARES)                                            \
    X(LANE_FLESS_EQUAL, "fless_equal", 2, COMPARES)                                             \
    X(LANE_FLESS, "fless", 2, COMPARES)                                                         \
    X(LANE_UNORDERED, "unordered", 2, COMMUTES | COMPARES)                                      \
    X(LANE_SELECT, "select", 3, 0)                                                              \
    X(LANE_BITCAST, "bitcast", 1, 0)                                                            \
    X(LANE_WIDEN, "widen", 1, 0)           /* An integer with zeros, or f32 to f64. */          \
    X(LANE_NARROW, "narrow", 1, 0)         /* An integer's low bits, or f64 to f32. */          \
    X(LANE_TO_FLOAT, "to_float", 1, 0)     /* From a signed integer. */                         \
    X(LANE_TO_INTEGER, "to_integer", 1, 0) /* Toward zero. Out of range, anything. */           \
    X(LANE_LOOKUP, "lookup", 1, 0)         /* In the constants that the immediate names. */     \
    X(LANE_ENTRY, "entry", 2, 0)           /* Of a table, at an index. */                       \
    /* Only with has_halves: */                                                                 \
    X(LANE_FROM_HALF, "from_half", 1, 0) /* The f32 that an f16's bits stand for. */            \
    /* Only for the natives in the traits; the immediate says which: */                         \
    X(LANE_TO_NATIVE, "to_native", 1, 0)     /* From f32. */                                    \
    X(LANE_FROM_NATIVE, "from_native", 1, 0) /* To f32. */                                      \
    /* Only with has_pairs. An f32 to a small float's code, which the second operand masks. The \
     * third is a constant from small_form: */                                                  \
    X(LANE_TO_SMALL, "to_small", 3, 0)                                                          \
    /* Only with has_fma: */                                                                    \
    X(LANE_FMA, "fma", 3, 0)                                                                    \
    /* Only with has_packed_bytes: */                                                           \
    X(LANE_DOT_HALVES, "dot_halves", 2, 0) /* low * low + high * high, all signed. */           \
    X(LANE_SATURATE, "saturate", 1, 0)     /* Signed, to half the width. */                     \
    X(LANE_SATURATE_UNSIGNED, "saturate_unsigned", 1, 0) /* From signed. */

typedef enum lane_op { LANE_OPS(AS_ENUMERATOR) } lane_op;

typedef struct lane_instruction {
    uint64_t immediate; /* A constant's bits, a slot, a word's index, or whether flipped. */
    lane operands[3];
    lane_op op : 16;
    lane_type type : 16;
} lane_instruction;

typedef struct lane_store {
    int slot;
    lane value;
} lane_store;

/* Instructions that add products of neighbouring integers into 32 bits. */
typedef enum dot_kind {
    DOT_NONE = 0,
    DOT_PAIRS = 1,       /* Of 16 bits. */
    DOT_SHORT_QUADS = 2, /* Of unsigned and signed bytes, by way of 16-bit sums that saturate. */
    DOT_MIXED_QUADS = 4, /* Of unsigned and signed bytes. */
    DOT_SIGNED_QUADS = 8
} dot_kind;

/* What a device does well. The arithmetic then takes shorter ways to the same bits. */
typedef struct lane_traits {
    bool has_halves;        /* An exact conversion from f16, subnormals included. */
    bool has_packed_bytes;  /* Narrow lanes are cheap, and 16-bit pairs have a dot product. */
    bool has_short_steps;   /* Too few lanes at a time to fill a register with bytes. */
    bool has_slow_division; /* Four multiplications, fused or not, cost less than one. */
    bool has_fma;
    bool has_pairs;   /* It rounds two values at once, in the halves of a word. */
    unsigned dots;    /* Each dot_kind that it has. */
    unsigned natives; /* A bit for each conversion of ir/native.h that it has. */
} lane_traits;

typedef struct lane_constants {
    const uint64_t *entries;
    int count;
} lane_constants;

typedef struct lane_program {
    arena *memory;
    lane_traits traits;
    lane_instruction *code;
    uint32_t count;
    lane *table; /* Open addressing, for deduplication. */
    uint32_t table_size;
    lane_store *stores;
    int store_count;
    lane_constants *lookups;
    int lookup_count;
} lane_program;

/* The run's words: the two keys made from the seed, then the graph's parameters. Each of those is
 * there as an f32, and as the halves of an f64. */
enum { WORD_KEY_LOW, WORD_KEY_HIGH, WORD_PARAMETERS };
enum { PARAMETER_F32, PARAMETER_LOW, PARAMETER_HIGH, PARAMETER_WORDS };

static inline int parameter_word(uint32_t parameter)
{
    return WORD_PARAMETERS + PARAMETER_WORDS * (int)parameter;
}

lane_program *lanes_create(arena *memory, lane_traits traits);
/* Marks what the stores depend on. */
bool *lanes_live(const lane_program *l);
/* Whether it counts positions in a way for which it matters where rows end. */
bool lanes_need_row_ends(const lane_program *l);
/* Appends `body`, whose loads are what `load` gives for their slots. `results` gets its stores. */
void lanes_inline(lane_program *l, const lane_program *body, lane (*load)(void *argument, int slot),
                  void *argument, lane *results);
/* Gives the bits of every lane. The program has no traits, and does not depend on its position. */
void lanes_evaluate(const lane_program *l, const uint64_t *loads, uint64_t *values);
/* An integer op on constants of so many bits. False for any other op. */
bool lane_fold(lane_op op, int bits, uint64_t a, uint64_t b, uint64_t *result);
void lanes_print(const lane_program *l, text *out);

lane lane_leaf(lane_program *l, lane_op op, lane_type type, uint64_t immediate);
lane lane_binary(lane_program *l, lane_op op, lane a, lane b);
/* With an integer constant of a's type on the right. */
lane lane_with(lane_program *l, lane_op op, lane a, int64_t constant);
lane lane_select(lane_program *l, lane condition, lane yes, lane no);
/* For the ops that have no function of their own. Unused operands are 0. */
lane lane_emit(lane_program *l, lane_op op, lane_type type, lane a, lane b, lane c);
/* For the ops with one operand and an immediate. */
lane lane_tagged(lane_program *l, lane_op op, lane_type type, lane a, uint64_t immediate);
/* The entries are integers. Their count is a power of two, and the index is an i32 below it. */
lane lane_lookup(lane_program *l, lane_type type, const uint64_t *entries, int count, lane index);
/* Widens, narrows or turns an integer into a float. */
lane lane_convert(lane_program *l, lane a, lane_type type);
/* To an i32, toward zero. It undoes a conversion, whose integer must have had up to 24 bits. */
lane lane_to_integer(lane_program *l, lane a);
void lane_store_to(lane_program *l, int slot, lane value);

lane lane_integer(lane_program *l, lane_type type, int64_t value);
lane lane_real(lane_program *l, lane_type type, double value);
lane lane_bool(lane_program *l, bool value);
lane lane_not(lane_program *l, lane condition);
/* Whether a is above a constant, as a signed integer. */
lane lane_above(lane_program *l, lane a, int64_t constant);
lane lane_is_nan(lane_program *l, lane value);
lane lane_bits(lane_program *l, lane value);
lane lane_from_bits(lane_program *l, lane bits);
bool lane_is(const lane_program *l, lane a, uint64_t constant);

int lane_type_bits(lane_type type);
const char *lane_op_word(lane_op op);

static inline lane_type lane_type_of(const lane_program *l, lane a)
{
    return l->code[a].type;
}

static inline bool lane_type_is_float(lane_type type)
{
    return type == TYPE_F32 || type == TYPE_F64;
}

static inline lane_type lane_integer_type(int bits)
{
    return bits > 32 ? TYPE_I64 : TYPE_I32;
}

#endif
