/* The arithmetic of a tensor core, with none of the library's code. A test holds it against dot
 * products that were recorded on GPUs. */
#ifndef FPJIT_TESTS_GPU_DRIVER_TENSOR_CORE_H
#define FPJIT_TESTS_GPU_DRIVER_TENSOR_CORE_H

#include "gpu/driver/ptx.h"

enum { CORE_ROWS = 16, CORE_COLUMNS = 8, CORE_BYTES = 32 };

/* For each k, a factor of each row or column. */
typedef struct core_factors {
    double values[CORE_BYTES][CORE_ROWS];
    int exponents[CORE_BYTES][CORE_ROWS];
} core_factors;

/* Takes the elements of one word, from k on. */
void core_factors_set(core_factors *to, const ptx_type *type, int line, int k, uint32_t word);

/* Adds a * b to the sums, which are f32 or, if the type is an integer, s32. */
void core_multiply(int capability, const ptx_type *type, const core_factors *a,
                   const core_factors *b, uint32_t sums[CORE_ROWS][CORE_COLUMNS]);

#endif
