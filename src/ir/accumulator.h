/* How a GEMM's products add up, as a plain value with no padding. */
#ifndef FPJIT_IR_ACCUMULATOR_H
#define FPJIT_IR_ACCUMULATOR_H

#include "ir/spec.h"

typedef enum accumulator_kind {
    ACCUMULATE_DEFAULT,
    ACCUMULATE_FAST,
    ACCUMULATE_IN_FORMAT,
    ACCUMULATE_FUSED
} accumulator_kind;

/* With these, a group's sum is exact in f64. */
enum { LARGEST_GROUP = 64, MOST_FUSED_BITS = 40 };

typedef struct accumulator {
    format format;
    accumulator_kind kind;
    int group;   /* Products in one step: 1 in a format, and 0 unless it is bit-defined. */
    int bits;    /* That a fused one keeps below its largest term. */
    int promote; /* 0 for never. */
} accumulator;

static inline bool accumulator_is_defined(const accumulator *a)
{
    return a->group > 0;
}

/* A `promote` that is set stays, in place of a preset's. The caller releases the format's table. */
fpjit_status accumulator_parse(const char *source, size_t length, accumulator *out,
                               fpjit_error *error);
/* The same for a public option, which may be NULL. */
fpjit_status accumulator_read(const char *written, int promote, accumulator *out,
                              fpjit_error *error);
spec_text accumulator_spell(const accumulator *a);
fpjit_status accumulator_check(const accumulator *a, const spec *left, const spec *right,
                               fpjit_error *error);
/* That a fused one meets no change of scale between two promotions. */
fpjit_status accumulator_check_depth(const accumulator *a, const spec *left, const spec *right,
                                     int64_t depth, fpjit_error *error);
/* Whether the sum is over the rotated values, so that neither rotation need be undone. */
bool accumulator_cancels_rotations(const accumulator *a, const spec *left, const spec *right);

#endif
