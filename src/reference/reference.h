/* A slow scalar statement of the numerics, for the tests and fpjit_verify.
 *
 * It reads a format's fields and shares no other code with the lowering: where that works on bits,
 * this works on doubles, so one mistake is unlikely to appear in both. */
#ifndef FPJIT_REFERENCE_REFERENCE_H
#define FPJIT_REFERENCE_REFERENCE_H

#include "ir/spec.h"

typedef struct reference_format {
    format f;
    uint64_t sign_code, largest_code, nan_code, infinity_code;
    bool has_nan, has_infinity, has_negative_zero;
} reference_format;

typedef struct reference_spec {
    reference_format element, scale;
    scale_rule rule;
} reference_spec;

reference_format reference_format_of(const format *f);
reference_spec reference_spec_of(const spec *type);

double reference_decode(const reference_format *r, uint64_t code);
/* `random` is a whole word from reference_random, of which the format takes the top bits. */
uint64_t reference_encode(const reference_format *r, double x, uint32_t random);
uint32_t reference_random(uint64_t seed, uint64_t index);

/* `wide` says that the source is f64 or int32, so that the division is in f64. */
uint64_t reference_encode_scaled(const reference_format *r, double x, double scale, bool wide,
                                 uint32_t random);
/* The code of the scale for a block with this largest magnitude, which is NaN if any value is. */
uint64_t reference_scale(const reference_spec *r, double largest, bool wide);

#endif
