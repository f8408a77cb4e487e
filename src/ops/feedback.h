/* Error feedback. Its sheets hold the weights turned, so that each step is a row of them. */
#ifndef FPJIT_OPS_FEEDBACK_H
#define FPJIT_OPS_FEEDBACK_H

#include "ops/scratch.h"

/* How one column gets its codes, under planes that are already chosen. */
typedef struct column_coder {
    fpjit_tensor q; /* Dense, and with no rotation. */
    part codes_part;
    format code;          /* Of the sheet of codes. */
    int64_t rows_at_once; /* Of q. */
    /* For a built-in spec: each weight's scale and zero point, and where a cast leaves its parts.
     */
    fpjit_tensor scales, zeros, tensor_scale, cast;
    /* For a written format: the value of each code. `width` columns share `width * decodes` rows.
     */
    fpjit_tensor values, pattern;
    int64_t width, decodes, first_row;
} column_coder;

/* Whether the spec has one plane of codes that feedback could choose. */
fpjit_status coder_check(const spec *type, fpjit_error *error);
fpjit_status coder_begin(column_coder *coder, scratch *s, const fpjit_tensor *q,
                         const fpjit_tensor *weights, fpjit_error *error);
/* Comes before the steps on these rows of q. */
fpjit_status coder_take_rows(column_coder *coder, scratch *s, int64_t first, int64_t count,
                             fpjit_error *error);
/* Adds the coder's inputs to a call, and its first output. Returns the rounded values. */
fpjit_value coder_round(const column_coder *coder, call *c, fpjit_value targets);
/* Points those at some rows of a column of q. `codes` is their place in the sheet of codes. */
void coder_bind(const column_coder *coder, extent first, const fpjit_tensor *codes,
                fpjit_tensor *inputs, fpjit_tensor *output);

#endif
