/* The floating-point mode of the calling thread. The host may have set flush-to-zero, another
 * rounding mode or traps, so everything that computes runs between these two calls. */
#ifndef FPJIT_BASE_FLOAT_MODE_H
#define FPJIT_BASE_FLOAT_MODE_H

#include <fenv.h>
#include <stdint.h>

typedef struct float_mode {
    uint64_t control, status;
} float_mode;

/* Sets the IEEE 754 defaults and returns the host's mode, with its exception flags. */
float_mode float_mode_enter(void);
void float_mode_leave(float_mode host);

/* Conversions as in the default mode, whatever the host's is. */
double float_widened(float number);
float double_narrowed(double number);

/* The same as the first two, for code that calls the C library or LLVM, which also read the x87
 * rounding mode. */
typedef struct library_float_mode {
    fenv_t environment;
    float_mode vector;
} library_float_mode;

library_float_mode library_float_mode_enter(void);
void library_float_mode_leave(const library_float_mode *host);

#endif
