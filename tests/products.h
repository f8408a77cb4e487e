/* What the tests of products share. The operands come from the reference, and end at guard pages.
 */
#ifndef FPJIT_TESTS_PRODUCTS_H
#define FPJIT_TESTS_PRODUCTS_H

#include "harness.h"

#include "codegen/schedule.h"

#define MATMUL_OPTIONS(...) \
    ((fpjit_matmul_options){.size = sizeof(fpjit_matmul_options), __VA_ARGS__})

placed place_values(const char *written, extent shape, const double *values);
placed place_normal(dice *d, const char *written, extent shape);
fpjit_tensor turned(fpjit_tensor t);
double entry_of(const placed *p, int64_t index);

/* a times b, as `to`. */
placed product_of(fpjit_context *context, fpjit_tensor a, fpjit_tensor b, const char *to,
                  fpjit_matmul_options options);
/* The product of the decoded operands, in f64, from malloc. */
double *decoded_product(fpjit_tensor a, fpjit_tensor b);

/* The graph of a times the transpose of b, with examples that have no memory. */
typedef struct example {
    fpjit_graph *graph;
    fpjit_tensor inputs[2];
    fpjit_prepare_options options;
} example;

/* `keys` follow the operands in the gemm's line. */
example *example_create(fpjit_context *context, const char *a, const char *b, const char *keys,
                        extent shape, int64_t depth);
void example_free(example *e);
/* Of the kernel that the context prepares now. */
schedule_text example_schedule(fpjit_context *context, const example *e, size_t product);

bool is_on_cpu(fpjit_context *context);
/* The name of a CPU's skeleton. A GPU has others, so there it is NULL, for the heuristic's. */
const char *skeleton_on(fpjit_context *context, const char *name);

#endif
