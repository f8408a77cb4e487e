/* fpjit tune: the product that the command line describes, and what is done with it. */
#ifndef FPJIT_CLI_TUNE_H
#define FPJIT_CLI_TUNE_H

#include "cli/cli.h"

enum { SIDES = 2 };

typedef struct product {
    int64_t m, n, k;
    fpjit_graph *graph;
    fpjit_tensor operands[SIDES]; /* With no memory. */
    const fpjit_spec *result;
    fpjit_prepare_options options;
} product;

/* Free the graph even if this fails. */
bool product_read(invocation *call, product *p);

/* Prints a report, or adds to the JSON one if that is not NULL. */
bool product_search(invocation *call, const product *p, json_t *report);

#endif
