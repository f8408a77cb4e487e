/* What the tests share. Nothing here needs Criterion, so it also runs under an emulator. */
#ifndef FPJIT_TESTS_SUPPORT_H
#define FPJIT_TESTS_SUPPORT_H

#include "base/numbers.h"
#include "ir/graph.h"
#include "reference/matrix.h"
#include "runtime/tensor.h"

/* A check returns NULL, or a message that stays valid until the thread's next failure. */
typedef const char *verdict;
verdict failure(const char *pattern, ...) PRINTF_LIKE(1, 2);

#define CHECK(call)               \
    do {                          \
        verdict checked = (call); \
        if (checked)              \
            return checked;       \
    } while (0)

/* These end the process if they fail. The memory is zeroed. */
void *must_allocate(size_t count, size_t size) __attribute__((returns_nonnull));
spec must_parse(const char *source);
/* One handle for each spec, which is never freed. */
const fpjit_spec *spec_handle(const spec *type);
const fpjit_spec *spec_named(const char *source);
fpjit_graph *must_parse_graph(const char *source);
/* With no disk cache. The target is an instruction set, a device such as cuda:0, or NULL. */
fpjit_context *must_create_context(const char *target, int threads);
fpjit_device context_device(fpjit_context *context);

/* ---- Seeded random choices ---- */

typedef struct dice {
    uint64_t state;
} dice;

uint64_t roll_bits(dice *d);
/* From `least` to `most`, both included. */
int roll(dice *d, int least, int most);
double roll_uniform(dice *d);
double roll_normal(dice *d);

typedef struct format_wish {
    int least_bits, most_bits;
    int round, overflow; /* -1 for any. */
    bool floats_only, any_bias;
} format_wish;

spec roll_format(dice *d, format_wish wish);
spec roll_scaled(dice *d, const spec *element);
extent roll_block(dice *d);
/* With any of a table, every rule and key of scaling, and a rotation that suits the shape. */
spec roll_recipe(dice *d, extent shape);
spec roll_table(dice *d, int round);
/* A written format, which the caller drops. */
spec roll_definition(uint64_t seed);

/* ---- Tensors as plain arrays ---- */

/* The reference allocates from an arena. This gives it one, and frees that afterwards. */
void with_arena(void (*work)(void *argument, arena *memory), void *argument);

/* These are from malloc. */
matrix matrix_create(const spec *type, extent shape);
void matrix_free(matrix *m);
matrix matrix_copy(const matrix *m);
matrix matrix_transposed(const matrix *m);
/* The decoded values, from malloc. `in_f64` multiplies by the scales as an f64 destination does. */
double *matrix_values(const matrix *m, bool in_f64);
/* The same, before any rotation is undone. */
double *matrix_stored_values(const matrix *m, bool in_f64);
/* The reference's cast of the values, with scales by the spec's rule. */
matrix matrix_quantize(const double *values, extent shape, const spec *type, uint64_t seed);
/* Fills in the scales, under the tensor scale that the matrix has. */
void matrix_choose_scales(matrix *m, const double *values);
/* Fills in the codes, under the parts that the matrix already has. */
void matrix_encode(matrix *m, const double *values, bool wide, bool chose_scales, uint64_t seed);
matrix matrix_random(dice *d, const spec *type, extent shape, bool with_specials);
verdict matrix_compare(const matrix *actual, const matrix *expected);

/* ---- Tensors in memory that ends, or starts, at a guard page ---- */

typedef struct guarded {
    uint8_t *mapping, *data;
    size_t mapped, bytes;
} guarded;

guarded guarded_create(size_t bytes, bool guards_start);
void guarded_free(guarded *g);

typedef struct placed {
    fpjit_tensor tensor;
    guarded planes[PARTS];
} placed;

/* Dense if `d` is NULL, else in a random layout. */
placed place_empty(const spec *type, extent shape, dice *d);
placed place_matrix(const matrix *m, dice *d);
matrix placed_read(const placed *p);
/* That a kernel wrote nothing between the entries, and cleared the ends of packed rows. */
verdict placed_check_gaps(const placed *p);
void placed_free(placed *p);

/* ---- Graphs ---- */

typedef struct trial {
    const fpjit_graph *graph;
    const matrix *inputs;
    const float *parameters;
    uint64_t seed;
    const char *schedule;
    bool prepacks; /* The last input, which is a product's B. */
} trial;

/* Prints it and reads that, which must then print alike. */
verdict graph_reparse(const fpjit_graph *graph, fpjit_graph **parsed);
/* Prepares and runs on the context's device, with layouts from `d`. */
verdict trial_run(fpjit_context *context, const trial *t, dice *d, matrix *outputs);
/* Runs, and holds every output against the reference. */
verdict trial_check(fpjit_context *context, const trial *t, dice *d);
/* The reference's value of every node. The kernel's own products, in order, stand in for the
 * reference's; each is first held against its bound. */
verdict interpret(const trial *t, const matrix *products, matrix *values);
verdict check_modelled_product(const node *gemm, const matrix *values, const matrix *actual,
                               uint64_t seed);
verdict check_product(const node *gemm, const matrix *values, const matrix *actual, uint64_t seed);

/* a * b alone. A narrow schedule prepacks b. */
typedef struct pinned_product {
    const matrix *a, *b;
    const char *schedule;
    bool is_turned[2]; /* Whether the graph's input is the operand's transpose. */
    dice *layouts;
    const char *accumulator, *to;
    bool prepacks;
} pinned_product;

/* With the default accumulator, it also holds the result against the bound. */
verdict pinned_run(fpjit_context *context, pinned_product p, matrix *result);

/* ---- The conformance tests, for any context ---- */

enum { ROUNDINGS = ROUND_STOCHASTIC + 1 };

/* The first formats have each pair of rounding mode and overflow policy, and so on round. */
spec conformance_format(int number);
verdict check_format(fpjit_context *context, const spec *type, uint64_t seed);
verdict check_random_table(fpjit_context *context, int number);
verdict check_random_graph(fpjit_context *context, uint64_t seed);
verdict check_random_recipe(fpjit_context *context, uint64_t seed);
verdict check_random_gemm(fpjit_context *context, uint64_t seed);
verdict check_random_accumulator(fpjit_context *context, uint64_t seed);
/* Narrow, integer and fused products, each under several schedules. */
verdict check_random_schedules(fpjit_context *context, uint64_t seed);
/* Both casts, and products. */
verdict check_shipped_format(fpjit_context *context, uint64_t number);
verdict check_random_definition(fpjit_context *context, uint64_t seed);
verdict check_random_expression(fpjit_context *context, uint64_t seed);
/* For a GPU: a random schedule of mma, narrow and wgmma in turn. */
verdict check_random_mma(fpjit_context *context, uint64_t seed);

#endif
