/* One of our products, with its operands, ready to be timed. */
#ifndef FPJIT_BENCH_PRODUCT_H
#define FPJIT_BENCH_PRODUCT_H

#include "bench.h"

typedef struct product_size {
    int64_t m, n, k;
    bool is_cold; /* b is never in cache. */
} product_size;

typedef struct product_kind {
    const char *a, *b;       /* Specs. With ".T" after it, the operand is stored transposed. */
    const char *quantized_a; /* What a is cast to on its way into the product, or NULL. */
    const char *keys;        /* Of the gemm in IR text, or NULL. */
} product_kind;

/* Copies of one tensor, which are used in turn. */
typedef struct copies {
    fpjit_tensor *tensors;
    int count;
} copies;

/* Takes the tensor over. If it is to be cold, the copies fill 256 MB. */
copies copies_create(fpjit_tensor tensor, bool is_cold);
void copies_free(copies *all);

typedef struct product {
    fpjit_context *context;
    fpjit_graph *graph;
    fpjit_tensor inputs[2], c;
    copies b;
} product;

/* With a kernel for it. */
typedef struct product_entry {
    const product *work;
    fpjit_kernel *kernel;
} product_entry;

extern const uint64_t product_seed;

product product_create(fpjit_context *context, const product_kind *kind, product_size size);
/* With the same a and graph, which it borrows. Free it with product_free_prepacked. */
product product_prepack(const product *p, bool is_cold);
void product_free_prepacked(product *p);
void product_free(product *p);
/* Holds some results in the first row of `c`, which a prepacked twin may have made, to the bound.
 */
void product_check(const product *p, const fpjit_tensor *c, const char *label);
/* They point into the product. */
fpjit_prepare_options product_options(const product *p);
/* Without a schedule it takes the tuned one, else the heuristic's. */
product_entry product_prepare(const product *p, const char *schedule);
/* Multiplies by each copy of b in turn. It takes a product_entry. */
void product_run(void *entry);

#endif
