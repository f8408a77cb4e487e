/* Between the two halves of fpjit_verify. */
#ifndef FPJIT_OPS_VERIFY_H
#define FPJIT_OPS_VERIFY_H

#include "reference/matrix.h"

/* Of a dense plane whose rows have so many entries. */
uint64_t verify_read_code(const fpjit_plane *plane, int64_t columns, int64_t index, int bits);
bool verify_codes_agree(const reference_format *f, uint64_t code, uint64_t expected);
/* An order of all f32s, in which each stretch of 1024 keeps to eight binades. So most of a block
 * survives its scale. */
uint32_t verify_input_in_blocks(uint32_t index);

fpjit_status verify_written(fpjit_context *context, const fpjit_spec *type,
                            const fpjit_verify_options *options, fpjit_verify_report *report,
                            fpjit_error *error);

#endif
