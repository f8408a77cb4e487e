/* Dot products that were recorded on GPUs, from the folder in $FPJIT_TEST_DATA. */
#ifndef FPJIT_TESTS_RECORDING_H
#define FPJIT_TESTS_RECORDING_H

#include "harness.h"

enum { CASES = 500, LONGEST_CASE = 66 };

/* A case has the f32 bits of a, of b, of the first sum and of the last. */
typedef struct recording {
    reference_format format;
    int bits, depth;
    uint32_t words[CASES][LONGEST_CASE];
} recording;

/* Skips the test if the file is absent. The result lasts until the next call. */
const recording *read_recording(const char *preset, const char *written, int depth);

#endif
