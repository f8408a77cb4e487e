/* fpjit tune: the products that the command line describes, and what is done with them. */
#ifndef FPJIT_CLI_TUNE_H
#define FPJIT_CLI_TUNE_H

#include "cli/cli.h"

enum { SIDES = 2 };

typedef struct product {
    int64_t m, n, k;
    fpjit_graph *graph;
    fpjit_tensor operands[SIDES]; /* Only their shapes and layouts count. */
    fpjit_prepacked *prepacked;
    fpjit_prepare_options options;
    size_t tensors; /* Of a checkpoint, that it stands for. */
} product;

typedef struct product_list {
    product *items;
    size_t count;
    bool is_of_checkpoint;
} product_list;

/* From sizes, or from a checkpoint. Free the list even if this fails. */
bool products_read(invocation *call, product_list *list);
void products_free(product_list *list);

/* Prints a report, or adds to the JSON one if that is not NULL. */
bool products_search(invocation *call, const product_list *list, json_t *report);
/* A text_printer for a JSON list of searches: each one's speed over its tile sizes, as SVG. */
bool print_tile_chart(FILE *stream, const void *searches, fpjit_error *error);

#endif
