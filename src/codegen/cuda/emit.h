/* Prints a CUDA program as CUDA C: the templates that it needs, then a kernel for each step. */
#ifndef FPJIT_CODEGEN_CUDA_EMIT_H
#define FPJIT_CODEGEN_CUDA_EMIT_H

#include "codegen/cuda/program.h"

text cuda_emit(const cuda_program *program, arena *memory);
void cuda_program_print_lanes(const cuda_program *program, text *out);

/* ---- Between the emitter's files ---- */

typedef struct printer {
    text code;
    int depth; /* Of indentation. */
} printer;

/* A line that ends in { or starts with } changes the indentation. */
void print_line(printer *out, const char *pattern, ...) PRINTF_LIKE(2, 3);

/* Declares a constant for each live lane. `loads` has an expression for each slot. The lanes find
 * their position in `at`, `h` and `w`, and the run's words in `a`. */
void print_statements(printer *out, const lane_program *l, const char *const *loads);
const char *lane_expression(const lane_program *l, lane a, arena *memory);

#endif
