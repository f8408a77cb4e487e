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
/* The same for the positions w and w + 1 together, if some conversion would take both at once. */
bool lanes_take_pairs(const lane_program *l);
void print_with_neighbour(printer *out, const lane_program *l, const char *const *loads,
                          const char *const *neighbours);
const char *neighbour_expression(const lane_program *l, lane a, arena *memory);

/* A GEMM's sources load and decode apart, so that the skeleton can do other work in between. The
 * first opens a struct with the flow's loads and `fetch`, which skips the first op if the
 * skeleton copies that itself. The second prints the other ops. */
void print_source_loads(printer *out, const cuda_step *step, const cuda_flow *f, const char *name,
                        extent patch, bool skips_first);
void print_source_work(printer *out, const cuda_step *step, const cuda_flow *f, extent patch);

/* Each prints the struct `factors` of its skeletons. */
void print_tiled_factors(printer *out, const cuda_step *step);
void print_mma_factors(printer *out, const cuda_step *step);

static inline const char *boolean(bool value)
{
    return value ? "true" : "false";
}

static inline int64_t side_or_zero(int64_t side)
{
    return side == FPJIT_WHOLE ? 0 : side;
}

#endif
