/* How far one tensor's values are from another's, decoded a piece at a time. */
#ifndef FPJIT_CLI_MEASURE_H
#define FPJIT_CLI_MEASURE_H

#include "fpjit.h"

/* Decodes into an f64 tensor, but multiplies by scales in f32 as an ordinary decode does. */
bool decode_to_f64(fpjit_context *context, const fpjit_tensor *q, const fpjit_tensor *y,
                   fpjit_error *error);

/* The sums are over the original's finite values. One that became NaN has an infinite error. */
typedef struct error_sums {
    uint64_t values;
    uint64_t were_not_finite, became_not_finite;
    double signal, noise; /* Sums of squares. */
    double largest;
} error_sums;

/* Adds to `sums`. Neither tensor may be transposed. */
bool measure_error(fpjit_context *context, const fpjit_tensor *original,
                   const fpjit_tensor *rounded, error_sums *sums, fpjit_error *error);
void error_sums_add(error_sums *total, const error_sums *more);
/* In dB: infinite if there is no error, and NaN if there was nothing to measure. */
double error_sqnr(const error_sums *sums);
double error_rms(const error_sums *sums);

#endif
