/* Expressions, as nodes. Values of different grains combine if their blocks nest, and the coarser
 * one is spread. Like graph_add, each returns 0 and leaves its error in the graph. */
#ifndef FPJIT_IR_COMPOSE_H
#define FPJIT_IR_COMPOSE_H

#include "ir/graph.h"

fpjit_value graph_number(fpjit_graph *graph, double number);
/* An elementwise op. Arithmetic on constants gives a constant. */
fpjit_value graph_apply_to(fpjit_graph *graph, graph_op op, const fpjit_value operands[3]);
#define APPLY(graph, op, ...) graph_apply_to(graph, op, (const fpjit_value[3]){__VA_ARGS__})
/* With a number on the right. */
fpjit_value graph_apply_with(fpjit_graph *graph, graph_op op, fpjit_value x, double number);

/* It chooses whatever parts the spec has. */
fpjit_value graph_cast(fpjit_graph *graph, fpjit_value x, const spec *type);
fpjit_value graph_bits(fpjit_graph *graph, fpjit_value x, const spec *type);

/* The block counts the entries of x, or of `like`. */
fpjit_value graph_reduce(fpjit_graph *graph, graph_op op, fpjit_value x, extent block);
fpjit_value graph_spread(fpjit_graph *graph, fpjit_value x, fpjit_value like, extent block);
/* x itself if it has that grain already. */
fpjit_value graph_spread_like(fpjit_graph *graph, fpjit_value x, fpjit_value like);
/* The entries of x in a block of elements. Zeros if those do not nest. */
extent graph_entries_in(fpjit_graph *graph, fpjit_value x, extent block);

/* Refuses an index that could leave a table of so many entries. */
bool graph_check_index(fpjit_graph *graph, fpjit_value index, int count);
fpjit_value graph_look_up(fpjit_graph *graph, const fpjit_value *table, int count,
                          fpjit_value index);
/* In these two the first of equals wins. A cost of NaN counts as infinite. */
fpjit_value graph_nearest(fpjit_graph *graph, const fpjit_value *table, int count, fpjit_value x);
fpjit_value graph_best(fpjit_graph *graph, const fpjit_value *values, const fpjit_value *costs,
                       int count);

/* As in "one entry for each 8x64". */
spec_text grain_spell(extent grain);

#endif
