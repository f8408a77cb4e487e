/* What example tensors say of their memory, beyond the layouts that fusion needs. Only speed
 * depends on it, and only a back end that asks for it is told. It is hashed as bytes. */
#ifndef FPJIT_CODEGEN_HINTS_H
#define FPJIT_CODEGEN_HINTS_H

#include "ir/graph.h"

/* No alignment beyond so many bytes changes any code. */
enum { WIDEST_ACCESS = 16, LONGEST_SHORT_ROW = 1024 };

/* In bytes, and 0 is the best that matters. */
typedef struct port_alignment {
    uint8_t of_start, of_rows;
    uint8_t has_gaps; /* Between the rows. */
} port_alignment;

typedef struct access_hints {
    port_alignment ports[2 * MOST_PORTS]; /* Of the inputs, then the outputs. */
    uint8_t has_short_rows;
} access_hints;

#endif
