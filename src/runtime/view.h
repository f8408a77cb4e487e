/* A plane as the runtime sees it. */
#ifndef FPJIT_RUNTIME_VIEW_H
#define FPJIT_RUNTIME_VIEW_H

#include "ir/spec.h"

typedef struct view {
    uintptr_t address; /* Of entry (0, 0). A view of a thread's own panel may start before it. */
    extent strides;    /* In bits, which covers packed and strided planes alike. */
    int bits;
    uint8_t strips;      /* A strip_order, if it is prepacked for the CPU. */
    uint8_t first_line;  /* If it is prepacked: so many of its lines come before entry (0, 0). */
    bool has_special;    /* If it is in strips: some entry may be NaN or infinite. */
    bool has_slack;      /* It may be used as it lies, in whole vectors, whatever its size. */
    bool bypasses_cache; /* It is written once, and too large to stay in cache. */
    int64_t odd_strips;  /* In bytes, from the first strip to the second. */
} view;

static inline view view_flipped(view v, bool flip)
{
    v.strides = extent_flipped(v.strides, flip);
    return v;
}

/* Of the byte in which the entry starts. */
static inline uintptr_t view_address(const view *v, extent at)
{
    return v->address +
           (uintptr_t)((at.rows * v->strides.rows + at.columns * v->strides.columns) >> 3);
}

/* Stands in for an empty plane: a GEMM with K = 0 still reads scales, to multiply a total of 0. */
static inline view view_of_zeros(int bits)
{
    static const uint64_t zeros;
    return (view){.address = (uintptr_t)&zeros, .bits = bits};
}

#endif
