/* Copies between planes and scratch buffers. They move codes, and never look at what those mean. */
#ifndef FPJIT_RUNTIME_CPU_COPIES_H
#define FPJIT_RUNTIME_CPU_COPIES_H

#include "runtime/view.h"

typedef struct window {
    extent first, size;
} window;

/* Rows of codes of `bits` bits, `pitch` bytes apart. */
typedef struct tile_buffer {
    uint8_t *data;
    int64_t pitch;
    int bits;
} tile_buffer;

/* Also clears the rest of each of the buffer's rows. */
void view_gather(const view *from, window piece, tile_buffer to);
/* Also clears the unused bits of each row's last byte. Packed rows must start on a byte. */
/* Each block's table goes to its row of the buffer, whichever way it lies in the plane. */
void view_gather_tables(const view *from, window blocks, extent entries, tile_buffer to);
void view_scatter(const view *to, window piece, tile_buffer from);
/* Raises each key in the plane to the buffer's, or adds that as f64. Other threads may do so at the
 * same time. */
void view_merge(const view *to, window piece, tile_buffer from, bool sums);

#endif
