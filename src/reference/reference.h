/* A slow scalar statement of the numerics, for the tests and fpjit_verify.
 *
 * It reads a format's fields and shares no other code with the lowering: where that works on bits,
 * this works on doubles, so one mistake is unlikely to appear in both. */
#ifndef FPJIT_REFERENCE_REFERENCE_H
#define FPJIT_REFERENCE_REFERENCE_H

#include "ir/graph.h"

typedef struct reference_format {
    format f;
    uint64_t sign_code, largest_code, nan_code, infinity_code;
    bool has_nan, has_infinity, has_negative_zero;
} reference_format;

typedef struct reference_spec {
    reference_format element, scale;
    reference_format zero;
    spec type;
} reference_spec;

/* What scales one block. Without those parts, the zero point is 0 and the tensor scale 1. */
typedef struct reference_block {
    double scale, zero, tensor_scale;
} reference_block;

reference_format reference_format_of(const format *f);
reference_spec reference_spec_of(const spec *type);

double reference_decode(const reference_format *r, uint64_t code);
/* `random` is a whole word from reference_random, of which the format takes the top bits. */
uint64_t reference_encode(const reference_format *r, double x, uint32_t random);
/* An integer adds the zero point before it saturates. */
uint64_t reference_encode_from(const reference_format *r, double x, double zero, uint32_t random);
uint32_t reference_random(uint64_t seed, uint64_t index);

/* ---- Scaling. `wide` says that the other side is f64 or int32, so that arithmetic is in f64. ----
 */

uint64_t reference_encode_scaled(const reference_spec *r, reference_block by, double x, bool wide,
                                 uint32_t random);
double reference_decode_scaled(const reference_spec *r, reference_block by, uint64_t code,
                               bool wide);

/* The codes of each part for the values of one block, or for the tensor scale of all. The scale is
 * for one of the spec's peaks, and the zero point is minmax's or one of the next two. */
uint64_t reference_scale(const reference_spec *r, const double *values, int64_t count, int peak,
                         double tensor_scale, bool wide);
uint64_t reference_zero(const reference_spec *r, const double *values, int64_t count, double scale,
                        int candidate, bool wide);
int reference_count_peaks(const spec *type);
double reference_tensor_scale(const reference_spec *r, const double *values, int64_t count,
                              bool wide);

/* The d of a block: its scale times the tensor's. */
double reference_divisor(const reference_spec *r, reference_block by);

/* ---- Accumulators: c after one more product, or after one group of them ---- */

double reference_accumulate(const reference_format *r, double c, double a, double b, uint64_t seed,
                            uint64_t index, int64_t k);
double reference_accumulate_fused(int bits, double c, const format *formats[2], const double *a,
                                  const double *b, int count);

/* ---- Other ops ---- */

/* Any elementwise op but select and bits, before its result is rounded. A double has over twice
 * f32's precision, so rounding that to f32 gives the f32 operation. */
double reference_operate(graph_op op, double x, double y);
double reference_extremum(double a, double b, bool is_maximum);
/* The sum in pairs of the part of a block that is there. */
float reference_sum(const double *terms, extent present, int64_t block_columns);

/* In place, on `length` values that are `stride` apart. */
void reference_rotate(double *values, int length, int64_t stride);

#endif
