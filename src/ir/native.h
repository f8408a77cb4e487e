/* Formats that some hardware converts to and from. A format may borrow one of these conversions by
 * its properties, whatever its name or bias. */
#ifndef FPJIT_IR_NATIVE_H
#define FPJIT_IR_NATIVE_H

#include "ir/lane.h"

/* All are signed, have the usual bias, and round to nearest even. The top code is the highest
 * magnitude that a conversion gives: infinity's, or the largest value's if it saturates. */
#define NATIVE_FORMATS(X)                                      \
    /* name, word, exponent, mantissa, NaN policy, top code */ \
    X(NATIVE_E4M3, "e4m3", 4, 3, NAN_FN, 0x7e)                 \
    X(NATIVE_E5M2, "e5m2", 5, 2, NAN_IEEE, 0x7b)               \
    X(NATIVE_E2M1, "e2m1", 2, 1, NAN_NONE, 0x07)               \
    X(NATIVE_E2M3, "e2m3", 2, 3, NAN_NONE, 0x1f)               \
    X(NATIVE_E3M2, "e3m2", 3, 2, NAN_NONE, 0x1f)               \
    X(NATIVE_F16, "f16", 5, 10, NAN_IEEE, 0x7c00)              \
    X(NATIVE_BF16, "bf16", 8, 7, NAN_IEEE, 0x7f80)

typedef enum native_name { NATIVE_FORMATS(AS_ENUMERATOR) NATIVE_COUNT } native_name;

typedef struct native_format {
    const char *word;
    int exponent_bits, mantissa_bits;
    nan_policy nan;
    uint64_t top_code;
} native_format;

extern const native_format native_formats[NATIVE_COUNT];

/* The conversion whose codes are the format's own, or NULL. */
const native_format *native_twin(lane_traits traits, const format *f);
/* One that rounds magnitudes as the format does, for codes up to `limit`, or NULL. The limit may be
 * one past its top code. */
const native_format *native_rounder(lane_traits traits, const format *f, uint64_t limit);

/* Both make up for the format's bias. The code of a NaN is the hardware's own choice. */
lane lane_to_native(lane_program *l, const native_format *way, const format *f, lane value);
lane lane_from_native(lane_program *l, const native_format *way, const format *f, lane code);

#endif
