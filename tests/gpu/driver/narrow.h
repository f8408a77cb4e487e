/* The hardware's conversions of floats narrower than f32, with none of the library's code. A test
 * holds them against the host code in NVIDIA's headers. */
#ifndef FPJIT_TESTS_GPU_DRIVER_NARROW_H
#define FPJIT_TESTS_GPU_DRIVER_NARROW_H

#include <stdbool.h>
#include <stdint.h>

/* To nearest even. A format with no NaN gives its largest value for one. */
uint32_t narrow_encode(int exponent_bits, int mantissa_bits, bool saturates, double value);
double narrow_decode(int exponent_bits, int mantissa_bits, uint32_t code);

#endif
