/* All format arithmetic, written once, as functions that emit lane IR.
 *
 * A code is an i32 with zeros above the format's bits (f64's is an i64). A value is an f32, or an
 * f64 where it may not fit. Code is chosen by a format's properties, never by its name. */
#ifndef FPJIT_IR_ARITHMETIC_H
#define FPJIT_IR_ARITHMETIC_H

#include "ir/graph.h"
#include "ir/lane.h"

/* The layout of the float type that carries a value. */
typedef struct carrier {
    lane_type real, integer;
    int bits, mantissa_bits, bias;
    int64_t magnitude_mask, infinity;
} carrier;

static inline carrier carrier_of(lane_type type)
{
    if (lane_type_bits(type) == 64)
        return (carrier){TYPE_F64, TYPE_I64, 64, 52, 1023, INT64_MAX, INT64_C(0x7ff) << 52};
    return (carrier){TYPE_F32, TYPE_I32, 32, 23, 127, INT32_MAX, INT64_C(0xff) << 23};
}

/* The bits of |value|. */
lane lane_magnitude(lane_program *l, lane value);
/* Whether it is NaN or infinite. */
lane lane_is_special(lane_program *l, lane value);
/* A magnitude as if subnormals were normal: the exponent field may then be 0 or negative. */
lane lane_normalized(lane_program *l, lane magnitude);

/* Turns a float's bits into a signed integer that sorts like the float, with -0 below +0, and
 * back again. */
lane lane_sortable(lane_program *l, lane bits);

typedef struct cast_input {
    lane value;
    /* If set, `value` is a quotient and this is its dividend. Only an infinite dividend is an
     * infinite input; any other infinite quotient is a finite overflow. */
    lane dividend;
    lane zero;       /* If set, an integer's zero point, as an i32. */
    lane clears;     /* If set, the code is 0 wherever this is true. */
    lane step;       /* If set, the k of an accumulator, which changes the draw. */
    bool is_bounded; /* Below 2^100 in magnitude, wherever the result is of interest. */
    bool is_finite;  /* The result for NaN and infinite inputs is of no interest. */
    bool flipped;    /* Lanes run along the columns of the tensor whose indexes drive the draws. */
} cast_input;

lane lane_encode(lane_program *l, const format *f, cast_input input);
lane lane_decode(lane_program *l, const format *f, lane code);
/* The value that a cast rounds to, where that takes less than its code does. Otherwise 0. */
lane lane_round(lane_program *l, const format *f, cast_input input);
lane lane_encode_posit(lane_program *l, const format *f, cast_input input);
lane lane_decode_posit(lane_program *l, const format *f, lane code);
lane lane_encode_hif8(lane_program *l, const format *f, cast_input input);
lane lane_decode_hif8(lane_program *l, const format *f, lane code);
/* As an f32, for an i32 from -126 to 127. */
lane lane_power_of_two(lane_program *l, lane exponent);
/* Whether a float's fields, moved into an f16, need only a power of two to make its value. */
bool format_fits_half(const format *f);
lane lane_encode_table(lane_program *l, const format *f, cast_input input);
lane lane_decode_table(lane_program *l, const format *f, lane code);
/* What so many steps of an integer format are worth. */
lane lane_integer_value(lane_program *l, const format *f, lane steps);
/* An integer's code as an i32, before its bias applies. */
lane lane_decode_integer(lane_program *l, const format *f, lane code);

/* The random integer below 2^bits that belongs to this element. */
lane lane_draw(lane_program *l, int bits, const cast_input *input);
/* The keys that lane_draw reads from the run's words. */
uint64_t draw_keys(uint64_t seed);

/* A sum's key is its value's bits. Any other reduction takes the largest unsigned key, which is the
 * same in any order. No value has key 0 unless it is the least possible. */
lane lane_reduction_key(lane_program *l, const node *reduction, lane value);
/* The code of the reduction's result. */
lane lane_reduction_result(lane_program *l, const node *reduction, lane key);

/* These give codes. `largest` is a magnitude's bits, and the other lanes are values. The tensor
 * scale may be 0, for none. */
lane lane_choose_scale(lane_program *l, const spec *target, lane largest, lane tensor_scale);
lane lane_choose_range_scale(lane_program *l, const spec *target, lane least, lane most);
lane lane_choose_zero(lane_program *l, const spec *target, lane least, lane scale);
lane lane_choose_tensor_scale(lane_program *l, const spec *target, lane largest);

/* What a block's elements may need of their scale, times the tensor's if that is set. The last
 * three are for lane_divide_by_correcting. */
typedef enum scale_form {
    SCALE_ITSELF,
    SCALE_CODE,
    SCALE_RECIPROCAL,
    SCALE_MINUS_NORMALIZER,
    SCALE_NORMALIZED,
    SCALE_MINUS_NORMALIZED_RECIPROCAL
} scale_form;

enum { SCALE_FORMS = SCALE_MINUS_NORMALIZED_RECIPROCAL + 1 };

lane lane_scale_form(lane_program *l, const format *f, lane code, lane tensor_scale,
                     scale_form form);
/* Whether lane_divide_by_correcting gives an f32 the same code as a division by the scale that
 * `target` chose for its own block. */
bool scale_allows_correcting(const spec *target, const format *element);
lane lane_divide_by_correcting(lane_program *l, lane x, lane minus_normalizer, lane normalized,
                               lane minus_reciprocal);

/* Whether x / scale is always x * (1 / scale). */
bool scale_has_exact_reciprocal(const format *scale);

/* Whether all of its peaks are 2^96 or less. */
bool scale_peaks_are_in_range(const spec *target);
/* Whether f32 values divided by their own block's scale stay below 2^100, even if it saturates. */
bool scale_bounds_quotients(const spec *target);

/* An f32 value, and the format that it is known to have. */
typedef struct known_value {
    lane value;
    const format *format;
    bool is_unscaled; /* Otherwise it has only the format's precision. */
} known_value;

/* Modest factors are zero, or from 2^-IN_RANGE_BINADES up to 2^IN_RANGE_BINADES in magnitude. */
enum { IN_RANGE_BINADES = 48 };

bool accumulating_is_faster_in_range(const format *f, const known_value pair[2],
                                     lane_traits traits);

/* a * b + c in f32, with one rounding on any target. */
lane lane_multiply_add(lane_program *l, lane a, lane b, lane c);
/* These give an accumulator's next value. The second takes a pair for each product of a group. */
lane lane_accumulate(lane_program *l, const format *f, const known_value pair[2], lane sum,
                     lane step, bool are_in_range);
lane lane_accumulate_fused(lane_program *l, const accumulator *a, const known_value (*pairs)[2],
                           lane sum);

/* How an op gets its operands: as codes, or as values of a type. */
typedef struct operand_source {
    lane (*code)(void *argument, fpjit_value operand);
    lane (*value)(void *argument, fpjit_value operand, lane_type type);
    void *argument;
} operand_source;

/* The code of an elementwise op's result. */
lane lane_operate(lane_program *l, const fpjit_graph *graph, const node *n, operand_source from);
lane lane_negated(lane_program *l, lane value);
/* It passes NaN on, and puts -0 below +0. */
lane lane_extremum(lane_program *l, bool is_maximum, lane x, lane y);
lane lane_exp(lane_program *l, lane x);
lane lane_log2(lane_program *l, lane x);
lane lane_tanh(lane_program *l, lane x);
lane lane_erf(lane_program *l, lane x);
/* Puts in what a logarithm gives for zero, infinity and NaN. */
lane lane_finish_logarithm(lane_program *l, lane magnitude, lane ordinary);

#endif
