/* Between the files that expand a graph. A graph that grows too large keeps its first error, and
 * all later nodes are then 0. */
#ifndef FPJIT_IR_EXPANDER_H
#define FPJIT_IR_EXPANDER_H

#include "ir/compose.h"
#include "ir/definition.h"

/* A node whose operands are already expanded, and need no rotation undone. */
fpjit_value expand_plain(fpjit_graph *graph, node n);

/* The same for the two ops that choose a grid. `fits` says that any tensor scale suits the source.
 */
fpjit_value expand_scale(fpjit_graph *graph, const node *rule, bool fits);
fpjit_value expand_zeros(fpjit_graph *graph, const node *rule);

/* A written tensor. All but `decoded` are the way that its definition has them: not turned. */
typedef struct written_tensor {
    const definition *format;
    bool is_stored;
    fpjit_value domain;
    fpjit_value planes[PARTS]; /* 0 for tables that were worked out. Those have their entries. */
    fpjit_value entries[PARTS][LARGEST_PLANE_TABLE];
    fpjit_value *steps; /* For each node of the decoder. */
} written_tensor;

/* The types say whether the tensor is turned. */
written_tensor *written_read(fpjit_graph *graph, fpjit_value input, const spec *type,
                             arena *memory);
written_tensor *written_encode(fpjit_graph *graph, fpjit_value x, const spec *type, arena *memory);
/* Its type has the rotation. */
fpjit_value written_values(fpjit_graph *graph, const written_tensor *t, const spec *type);
/* Of a tensor that was encoded. */
fpjit_value written_quotients(fpjit_graph *graph, const written_tensor *t, const spec *type);
/* A bit-defined accumulator takes only its values. */
fpjit_value written_operand(fpjit_graph *graph, const written_tensor *t, const spec *type,
                            const accumulator *model, arena *memory);
void written_store(fpjit_graph *graph, const written_tensor *t, const spec *type, uint32_t output);

#endif
