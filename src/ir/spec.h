/* Formats and specs as plain values.
 *
 * A parsed spec is normal: defaults are filled in and unused fields are zero. The structs have no
 * padding, so equal specs have equal bytes, and they are compared and hashed that way. */
#ifndef FPJIT_IR_SPEC_H
#define FPJIT_IR_SPEC_H

#include "base/error.h"
#include "ir/interned.h"

#define ROUNDINGS(X)                \
    X(ROUND_EVEN, "even")           \
    X(ROUND_AWAY, "away")           \
    X(ROUND_HALF_UP, "half-up")     \
    X(ROUND_HALF_ZERO, "half-zero") \
    X(ROUND_ZERO, "zero")           \
    X(ROUND_UP, "up")               \
    X(ROUND_DOWN, "down")           \
    X(ROUND_ODD, "odd")             \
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
    X(RULE_MINMAX, "minmax") \
    X(RULE_MSE, "mse") /* Only in text: see `searches`. */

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
    FORMAT_TABLE,   /* A code is an index. It counts as unsigned, whatever the values. */
    FORMAT_HIF8,    /* It has a table too, but rounds by rules of its own. */
    FORMAT_POSIT    /* Its exponent_bits are the standard's es, and its mantissa_bits the most. */
} format_kind;

enum { DEFAULT_RANDOM_BITS = 16, LARGEST_TABLE = 256, MOST_PEAKS = 8, LONGEST_ROTATION = 8192 };

enum { HIF8_INFINITY = 0x6f, DEFAULT_POSIT_ES = 2 };

typedef struct value_table {
    interned shared;
    int count;
    float values[LARGEST_TABLE];
    /* The first code of each finite value, from the lowest value up. -0 is below +0. */
    uint8_t codes[LARGEST_TABLE];
    int ranks;
    int nan_code, infinity_codes[2]; /* Or -1. Of +inf, then -inf. */
} value_table;

static inline float table_ranked(const value_table *table, int rank)
{
    return table->values[table->codes[rank]];
}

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
    /* If set, it gives the planes, and of the rest only the rotation counts. The element is f32. */
    const struct definition *written;
    int is_turned; /* It is the transpose of a tensor in that format. */
    int searches;  /* It has rule=mse, and `rule` gives each candidate. */
} spec;

/* Neither scaled, rotated nor written: a code alone gives a value. */
static inline bool spec_is_bare(const spec *type)
{
    return !type->scaled && !type->rotation && !type->written;
}

/* Whether it chooses each scale from several. */
static inline bool spec_compares_errors(const spec *type)
{
    return type->searches || type->peak_count > 1;
}

bool spec_is_stochastic(const spec *type);

/* These two act on its table and its definition. */
void spec_hold(const spec *type);
void spec_drop(const spec *type);

/* A tensor has a plane for each part that its spec has. A cast's operands are in this order too.
 * The parts of a written format are its planes, in the order of its definition. */
typedef enum part { PART_CODES, PART_SCALES, PART_ZEROS, PART_TENSOR_SCALE } part;
enum { BUILT_IN_PARTS = PART_TENSOR_SCALE + 1, PARTS = FPJIT_MOST_PLANES };

/* No part past these is there. */
int spec_count_parts(const spec *type);
bool spec_has_part(const spec *type, part which);
format spec_part_format(const spec *type, part which);
/* Whether its first part has one entry for each element. */
bool spec_has_codes(const spec *type);
/* What shares one entry, or one table. */
extent spec_part_block(const spec *type, part which);
/* The rows and columns that a block has in the plane: 1 x 1, unless it has a table. */
extent spec_part_entries(const spec *type, part which);
extent spec_part_shape(const spec *type, part which, extent shape);
/* That an entry takes in a dense plane. */
int spec_part_bits(const spec *type, part which);
/* As in "the scales are". */
const char *spec_part_name(const spec *type, part which);
extern const char *const part_names[BUILT_IN_PARTS];

enum { SPEC_TEXT_BYTES = 17 * LARGEST_TABLE + 512, LARGEST_BLOCK = INT32_MAX };

typedef struct spec_text {
    char text[SPEC_TEXT_BYTES];
} spec_text;

struct fpjit_spec {
    spec value;
    /* These follow it in memory. */
    const char *canonical, *name, *element, *definition, *form, *entries[PARTS];
    _Atomic(int) references; /* 0 if it is not on the heap. */
};

extern const spec spec_f32, spec_f64;
extern const format format_e8m0;

/* The caller drops the result. A failure leaves nothing to drop. */
fpjit_status spec_parse(const char *source, size_t length, spec *out, fpjit_error *error);
fpjit_status block_parse(const char *word, extent *block, fpjit_error *error);
/* It names a written format, and leaves out the definition. */
spec_text spec_spell(const spec *type);
spec_text block_spell(extent block);
fpjit_status spec_export(const spec *type, fpjit_spec **handle, fpjit_error *error);

/* These two give a reference to the table. */
fpjit_status format_of_table(const float *values, int count, format *f, fpjit_error *error);
fpjit_status format_of_hif8(format *f, fpjit_error *error);

/* Whether a cast could round to it. */
fpjit_status table_check(const value_table *table, fpjit_error *error);

rounding format_default_rounding(const format *f);
nan_policy format_default_nan(const format *f);
int format_default_bias(const format *f);
overflow format_default_overflow(const format *f, bool scaled);
scale_rule format_default_rule(const format *scale);

enum { SEARCHED_PEAKS = 16 };

typedef struct peak_list {
    int count;
    float values[SEARCHED_PEAKS + 1];
} peak_list;

/* Those that its rule tries. Under minmax, a peak is the number of steps in a block's range. */
peak_list spec_peaks(const spec *type);
/* The first of them. */
double spec_peak(const spec *type);
double spec_least_peak(const spec *type);

/* Gives a scaled spec the parts that a caller supplies, if it lacks them. */
spec spec_with_supplied(spec type, bool zeros, bool tensor_scale);
/* The format as an unscaled spec. */
spec spec_of_format(const format *f);
spec spec_of_integers(int bits, bool is_signed);
spec spec_transposed(const spec *type);
bool spec_equal(const spec *a, const spec *b);
/* Whether the same bytes mean the same values, however they were rounded. */
bool format_same_codes(const format *a, const format *b);
bool spec_same_storage(const spec *a, const spec *b);

/* f64 and int32 have values that are not f32s, so their arithmetic is in f64. */
bool format_is_wide(const format *f);
/* An unsigned integer, for which rule=mse chooses zero points unless it is told not to. */
static inline bool format_needs_zeros(const format *f)
{
    return f->kind == FORMAT_INTEGER && !f->is_signed && f->bias == 0;
}

bool format_has_nan(const format *f);
/* f16, bf16, f32 and f64, in which devices may give any NaN for another. */
bool format_has_free_nans(const format *f);
bool format_has_infinity(const format *f);
bool format_has_negative_zero(const format *f);
/* Whether a cast of any code's value gives that code back. */
bool format_values_have_one_code(const format *f);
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

/* A format's values as whole multiples of a unit, after any zero point is taken off. */
typedef struct integer_range {
    int64_t lowest, largest;
    double unit; /* A power of two; or 0 if there are special values, or too many multiples. */
} integer_range;

integer_range integer_range_of(const spec *type);

static const extent one_by_one = {1, 1};

static inline extent extent_flipped(extent e, bool flip)
{
    return flip ? (extent){e.columns, e.rows} : e;
}

static inline extent spec_rotated_run(const spec *type)
{
    return extent_flipped((extent){1, type->rotation ? type->rotation : 1}, type->rotates_down);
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

/* An extent of blocks of blocks. */
extent extent_product(extent a, extent b);
static inline bool block_is_larger(extent a, extent b)
{
    return __extension__((__int128)a.rows * a.columns > (__int128)b.rows * b.columns);
}

/* Whether each coarse block is whole fine ones, and how many of those it has. */
bool block_nests_in(extent fine, extent coarse);
extent block_ratio(extent coarse, extent fine);

/* How many blocks cover a shape. A whole tensor is one block, even if it is empty. */
extent extent_grid(extent shape, extent block);

#endif
