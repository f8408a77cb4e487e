/* A scaling state. Its numbers are f32s in one allocation on the device that last used it. */
#ifndef FPJIT_OPS_SCALING_H
#define FPJIT_OPS_SCALING_H

#include "runtime/back_end.h"

enum { LONGEST_WINDOW = 1 << 16, WIDEST_MARGIN = 254 };

/* A new scale_inv goes beside the old one, so that a cast that is refused changes nothing. The
 * maxima are a ring, in which number n of all is at n % window. */
enum { SLOT_SCALES = 0, SLOT_SCRATCH = 2, SLOT_MAXIMA };

struct fpjit_scaling {
    fpjit_spec *spec;
    int window, margin;
    bool never_in_time;
    uint64_t count;
    int finite_maxima; /* Since the last that was not, up to the window. */
    bool is_as_saved;  /* So its window may still hold those that are not. */
    float *numbers;
    stream_watch *newest; /* On a GPU: the last cast's maximum. */
    bool is_unread;
    fpjit_device device;
    fpjit_stream stream;
};

static inline int scaling_scale_slot(uint64_t count)
{
    return SLOT_SCALES + (int)(count % 2);
}

/* The slot of the maximum that was recorded so many casts before the last. */
static inline int scaling_maximum_slot(const fpjit_scaling *state, int age)
{
    uint64_t window = (uint64_t)state->window;
    return SLOT_MAXIMA + (int)((state->count % window + window - 1 - (uint64_t)age) % window);
}

#endif
