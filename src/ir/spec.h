/* Formats and specs as plain values.
 *
 * A parsed spec is normal: defaults are filled in and unused fields are zero. The structs have no
 * padding, so equal specs have equal bytes, and they are compared and hashed that way. Equal
 * tables have one address. */
#ifndef FPJIT_IR_SPEC_H
#define FPJIT_IR_SPEC_H

#include "base/error.h"

#define ROUNDINGS(X)            \
    X(ROUND_EVEN, "even")       \
    X(ROUND_AWAY, "away")       \
    X(ROUND_HALF_UP, "half-up") \
    X(ROUND_ZERO, "zero")       \
    X(ROUND_UP, "up")           \
    X(ROUND_DOWN, "down")       \
    X(ROUND_ODD, "odd")         \
    X(ROUND_STOCHASTIC, "stochastic")

#define OVERFLOWS(X)           \
    X(OVERFLOW_IEEE, "ieee")   \
    X(OVERFLOW_CLAMP, "clamp") \
    X(OVERFLOW_SATURATE, "saturate")

#define NAN_POLICIES(X) \
    X(NAN_NONE, "none") \
    X(NAN_IEEE, "ieee") \
    X(NAN_FN, "fn")     \
    X(NAN_FNUZ, "fnuz") \
    X(NAN_P3109, "p3109")

#define SCALE_RULES(X)       \
    X(RULE_FLOOR, "floor")   \
    X(RULE_FIT, "fit")       \
    X(RULE_CEIL, "ceil")     \
    X(RULE_EVEN, "even")     \
    X(RULE_ABSMAX, "absmax") \
    X(RULE_MINMAX, "minmax")

#define AS_ENUMERATOR(name, ...) name,
typedef enum rounding { ROUNDINGS(AS_ENUMERATOR) } rounding;
typedef enum overflow { OVERFLOWS(AS_ENUMERATOR) } overflow;
typedef enum nan_policy { NAN_POLICIES(AS_ENUMERATOR) } nan_policy;
typedef enum scale_rule { SCALE_RULES(AS_ENUMERATOR) } scale_rule;

/* Each list ends in NULL. */
extern const char *const rounding_names[], *const overflow_names[], *const nan_policy_names[],
                                                                        *const scale_rule_names[];

typedef enum format_kind {
    FORMAT_FLOAT,   /* f64 too */
    FORMAT_INTEGER, /* int32 too */
    FORMAT_POWER,   /* e8m0: powers of two, with no zero */
    FORMAT_TABLE    /* A code is an index. It counts as unsigned, whatever the values. */
} format_kind;

enum { DEFAULT_RANDOM_BITS = 16, LARGEST_TABLE = 256, MOST_PEAKS = 8, LONGEST_ROTATION = 8192 };

typedef struct value_table {
    struct value_table *next;
    size_t references;
    int count;
    float values[];
} value_table;

/* A reference to the one copy of these values. NULL if memory runs out. Handles, graphs and kernels
 * hold references; any other spec borrows its table from one of them. */
const value_table *table_intern(const float *values, int count);
/* Both accept NULL. */
void table_retain(const value_table *table);
void table_release(const value_table *table);
/* For fork. */
void tables_lock(void);
void tables_unlock(void);

typedef struct format {
    format_kind kind;
    int bits, exponent_bits, mantissa_bits, bias;
    nan_policy nan;
    rounding round;
    int random_bits;
    overflow overflow;
    uint16_t is_signed, flushes_subnormals;
    const value_table *table;
} format;

/* Also a shape or a position. In a block, an extent may be FPJIT_WHOLE. */
typedef struct extent {
    int64_t rows, columns;
} extent;

/* A spec's has_tensor_scale. A supplied one has none of the limits that choosing one needs. */
enum { TENSOR_SCALE_NONE, TENSOR_SCALE_CHOSEN, TENSOR_SCALE_SUPPLIED };

typedef struct spec {
    format element, scale;
    extent block; /* Zero if unscaled. */
    scale_rule rule;
    int scaled;
    uint8_t has_zeros, has_tensor_scale, uses_reciprocal;
    uint8_t peak_count; /* With none, the peak is the format's largest value. */
    float peaks[MOST_PEAKS];
    float min_scale;
    int rotation;     /* The length of a rotated run, or 0. */
    int rotates_down; /* The runs lie along columns. */
} spec;

/* A tensor has a plane for each part that its spec has. A cast's operands are in this order too. */
typedef enum part { PART_CODES, PART_SCALES, PART_ZEROS, PART_TENSOR_SCALE } part;
enum { PARTS = PART_TENSOR_SCALE + 1 };

static inline bool spec_has_part(const spec *type, part which)
{
    return which == PART_CODES || (which == PART_SCALES  ? type->scaled
                                   : which == PART_ZEROS ? type->has_zeros
                                                         : type->has_tensor_scale);
}

format spec_part_format(const spec *type, part which);
/* What shares one entry. */
extent spec_part_block(const spec *type, part which);
/* As in "the scales are". */
extern const char *const part_names[PARTS];

enum { SPEC_TEXT_BYTES = 17 * LARGEST_TABLE + 512, LARGEST_BLOCK = INT32_MAX };

typedef struct spec_text {
    char text[SPEC_TEXT_BYTES];
} spec_text;

struct fpjit_spec {
    spec value;
    const char *canonical, *element, *scale, *zero; /* They follow it in memory. */
    _Atomic(int) references;                        /* 0 if it is not on the heap. */
};

extern const spec spec_f32, spec_f64;
extern const format format_e8m0;

/* The caller releases the table of the result's element. A failure leaves none. */
fpjit_status spec_parse(const char *source, size_t length, spec *out, fpjit_error *error);
fpjit_status block_parse(const char *word, extent *block, fpjit_error *error);
spec_text spec_spell(const spec *type);
spec_text block_spell(extent block);
fpjit_status spec_export(const spec *type, fpjit_spec **handle, fpjit_error *error);
/* One more reference, for fpjit_spec_free. NULL if the handle is NULL or not on the heap. */
fpjit_spec *spec_retain(const fpjit_spec *handle);

nan_policy format_default_nan(const format *f);
int format_default_bias(const format *f);
overflow format_default_overflow(const format *f, bool scaled);
scale_rule format_default_rule(const format *scale);

/* The first of its peaks. */
double spec_peak(const spec *type);
double spec_least_peak(const spec *type);

/* Gives a scaled spec the parts that a caller supplies, if it lacks them. */
spec spec_with_supplied(spec type, bool zeros, bool tensor_scale);
/* The format as an unscaled spec. */
spec spec_of_format(const format *f);
spec spec_transposed(const spec *type);
bool spec_equal(const spec *a, const spec *b);
/* Whether the same bytes mean the same values, however they were rounded. */
bool format_same_codes(const format *a, const format *b);
bool spec_same_storage(const spec *a, const spec *b);

/* f64 and int32 have values that are not f32s, so their arithmetic is in f64. */
bool format_is_wide(const format *f);
bool format_has_nan(const format *f);
bool format_has_infinity(const format *f);
bool format_has_negative_zero(const format *f);
/* The code of the largest value. The next code is infinity, where there is one. */
uint64_t format_largest_code(const format *f);
uint64_t format_nan_code(const format *f);
/* The value of a code from 0 to the largest, or past it as if the exponent had no limit. */
double format_magnitude(const format *f, uint64_t code);
/* The value of any code. */
double format_value(const format *f, uint64_t code);
double format_largest(const format *f);
double format_lowest(const format *f);
double format_least_positive(const format *f);

static inline extent extent_flipped(extent e, bool flip)
{
    return flip ? (extent){e.columns, e.rows} : e;
}

static inline bool extent_equal(extent a, extent b)
{
    return a.rows == b.rows && a.columns == b.columns;
}

static inline bool extent_is_empty(extent e)
{
    return e.rows == 0 || e.columns == 0;
}

static inline bool block_is_tensor(extent block)
{
    return block.rows == FPJIT_WHOLE && block.columns == FPJIT_WHOLE;
}

/* How many blocks cover a shape. A whole tensor is one block, even if it is empty. */
extent extent_grid(extent shape, extent block);

#endif
