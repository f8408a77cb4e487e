/* Bit-defined accumulators: sums worked out on paper, stochastic ones, errors and the IR. */
#include "products.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define PAIRS "fused:group=2,bits=3"

typedef struct worked_sum {
    const char *accumulator;
    int promote, depth;
    double a[5], b[5], result;
    float beta, c;
} worked_sum;

static const worked_sum worked_sums[] = {
    /* One rounding a step: 257 is a tie in bf16, and goes back to 256 each time. */
    {"bf16", 0, 3, {256, 1, 1}, {1, 1, 1}, 256},
    {"bf16", 0, 3, {1, 1, 256}, {1, 1, 1}, 258},
    {"bf16:round=up", 0, 3, {256, 1, 1}, {1, 1, 1}, 260},
    {"bf16:round=zero", 0, 2, {256, -0x1p-60}, {1, 1}, 255},
    /* Neither the product nor the sum is rounded to f32 first. */
    {"bf16", 0, 2, {256, 1 + 0x1p-20}, {1, 1}, 258},
    {"f32", 0, 2, {-1, 1 + 0x1p-13}, {1, 1 - 0x1p-13}, -0x1p-26},
    {"bf16", 2, 5, {256, 1, 1, 1, 1}, {1, 1, 1, 1, 1}, 259},
    /* A format starts from 0, and C joins its total in f32. */
    {"bf16", 0, 2, {1, 2}, {1, 1}, 259, 1, 256},
    {"f16", 0, 2, {0x1.8p-12, 0x1p-13}, {0x1p-12, 0x1p-12}, 0x1p-23},
    {"f32", 0, 2, {0x1p-100, 0x1p-140}, {0x1p-49, 2}, 0x1p-139 + 0x1p-149},
    {"f16", 0, 3, {60000, 60000, -60000}, {1, 1, 1}, INFINITY},
    {"e4m3", 0, 3, {448, 448, -448}, {1, 1, 1}, 0},
    {"f16", 0, 2, {INFINITY, 1}, {0, 1}, NAN},
    {"bf16", 2, 3, {1, NAN, 1}, {1, 1, 1}, NAN},

    /* With T = 3 and F = 3, terms are cut toward zero to whole numbers. */
    {PAIRS, 0, 2, {8, 1.75}, {1, 1}, 9},
    {PAIRS, 0, 2, {8, -1.75}, {1, 1}, 7},
    /* 1.5 * 1.5 has the exponent 0, so 1/8 is kept; the sum is then cut to 3 bits. */
    {PAIRS, 0, 2, {1.5, -0.125}, {1.5, 1}, 2},
    {PAIRS, 0, 2, {0, 0.125}, {0x1p100, 1}, 0.125},
    {PAIRS, 0, 4, {8, 0, 0.5, 0.5}, {1, 1, 1, 1}, 8},
    {PAIRS, 2, 4, {8, 0, 0.5, 0.5}, {1, 1, 1, 1}, 9},
    /* It starts from C only with beta = 1 and no promotion. */
    {PAIRS, 0, 2, {0.5, 0.5}, {1, 1}, 8, 1, 8},
    {PAIRS, 0, 2, {0.5, 0.5}, {1, 1}, 9, 2, 4},
    {PAIRS, 2, 2, {0.5, 0.5}, {1, 1}, 9, 1, 8},
    /* A subnormal factor counts as 2^-126, which makes T = 0. */
    {PAIRS, 0, 2, {0x1p-128, 0x1p-4}, {0x1p126, 1}, 0.25},
    {PAIRS, 0, 1, {0x1.8p-100}, {0x1p-49}, 0x1p-149},
    {PAIRS, 0, 2, {0x1p127, 0x1p127}, {1, 1}, INFINITY},
    {PAIRS, 0, 2, {0x1p127, -0x1p127}, {4, 4}, 0},
    {PAIRS, 0, 2, {INFINITY, INFINITY}, {1, -1}, NAN},
    {PAIRS, 0, 1, {1}, {1}, -INFINITY, 1, -INFINITY}};

static void check_worked_sums(fpjit_context *context, const char *target, int unused)
{
    (void)unused;
    for (size_t i = 0; i < COUNT_OF(worked_sums); i++) {
        const worked_sum *w = &worked_sums[i];
        placed a = place_values("f32", (extent){1, w->depth}, w->a),
               b = place_values("f32", (extent){w->depth, 1}, w->b);
        float sum = w->c;
        fpjit_tensor c = tensor_on("f32", 1, 1, &sum, NULL);
        fpjit_error error;
        OK(fpjit_matmul(
            context, &a.tensor, &b.tensor, &c,
            &MATMUL_OPTIONS(.beta = w->beta, .accumulator = w->accumulator, .promote = w->promote),
            &error));
        char subject[80];
        snprintf(subject, sizeof subject, "sum %zu on %s", i, target);
        expect_numbers(&(double){sum}, &w->result, 1, subject);
        placed_free(&a);
        placed_free(&b);
    }
}

Test(accumulators, worked_sums)
{
    on_each_target(check_worked_sums, 0);
}

/* Each term is a quarter of a step, so rounding to nearest would stay at 256. A draw that ignored k
 * would take all of an output's steps, or none. */
Test(accumulators, a_stochastic_one_has_no_bias_and_draws_anew_at_each_k)
{
    enum { SIDE = 32, TERMS = 64, COUNT = SIDE * SIDE };
    double terms[SIDE][TERMS + 1], ones[TERMS + 1][SIDE];
    for (int i = 0; i < SIDE; i++) {
        for (int k = 0; k <= TERMS; k++) {
            terms[i][k] = k ? 0.5 : 256;
            ones[k][i] = 1;
        }
    }
    fpjit_context *context = must_create_context(tested_device(), 2);
    placed a = place_values("f32", (extent){SIDE, TERMS + 1}, *terms),
           b = place_values("f32", (extent){TERMS + 1, SIDE}, *ones), results[3];
    for (uint64_t i = 0; i < 3; i++)
        results[i] = product_of(
            context, a.tensor, b.tensor, "f32",
            MATMUL_OPTIONS(.accumulator = "bf16:round=stochastic", .seed = &(uint64_t){i % 2}));
    cr_expect_null(tensor_compare(&results[0].tensor, &results[2].tensor));
    cr_expect_not_null(tensor_compare(&results[0].tensor, &results[1].tensor));

    double *sums = tensor_values(&results[0].tensor), bias = 0, variance = 0;
    for (int i = 0; i < COUNT; i++) {
        bias += (sums[i] - 288) / (double)COUNT;
        variance += (sums[i] - 288) * (sums[i] - 288) / (double)COUNT;
    }
    double binomial = 4 * TERMS * 0.25 * 0.75;
    cr_expect_lt(fabs(bias), 4 * sqrt(binomial / (double)COUNT));
    cr_expect(fabs(variance / binomial - 1) < 0.2, "the variance is %g", variance);
    free(sums);
    for (int i = 0; i < 3; i++)
        placed_free(&results[i]);
    placed_free(&a);
    placed_free(&b);
    fpjit_context_free(context);
}

Test(accumulators, errors)
{
    static const struct {
        const char *operands, *accumulator;
        int promote;
        fpjit_status status;
        const char *words;
    } cases[] = {
        {"f32", "h200", 0, FPJIT_ERROR_SPEC, "a100-f16 or v100-f16, nor a format"},
        {"f32", "", 0, FPJIT_ERROR_SPEC, "the accumulator"},
        {"f32", "fused:group=4", 0, FPJIT_ERROR_SPEC, "expected fused:group=G,bits=F"},
        {"f32", "fused:group=0,bits=9", 0, FPJIT_ERROR_SPEC, "group must be from 1 to 64"},
        {"f32", "fused:group=65,bits=9", 0, FPJIT_ERROR_SPEC, "group must be from 1 to 64"},
        {"f32", "fused:group=4,bits=41", 0, FPJIT_ERROR_SPEC, "bits from 1 to 40"},
        {"f32", "mxfp8", 0, FPJIT_ERROR_SPEC, "no block or rotation"},
        {"f32", "bf16:rotate=2", 0, FPJIT_ERROR_SPEC, "no block or rotation"},
        {"f32", "f64", 0, FPJIT_ERROR_SPEC, "only f32's values"},
        {"f32", "table:values=(1e-9,1)", 0, FPJIT_ERROR_SPEC, "over 2^26"},
        {"f32", NULL, 8, FPJIT_ERROR_ARGUMENT, "promote needs a bit-defined"},
        {"f32", "fast", 8, FPJIT_ERROR_ARGUMENT, "promote needs a bit-defined"},
        {"f32", "bf16", -1, FPJIT_ERROR_ARGUMENT, "a positive multiple"},
        {"e4m3", "h100-fp8", 48, FPJIT_ERROR_ARGUMENT, "multiple of the group, 32, not 48"},
        {"f64", "bf16", 0, FPJIT_ERROR_ARGUMENT, "cast the f64 operand first"},
        {"int8", "h100-fp8", 0, FPJIT_ERROR_ARGUMENT, "only float elements"},
        {"mxfp8", "h100-fp8", 0, FPJIT_ERROR_SHAPE, "a promote= that divides 32"},
        {"mxfp8", "h100-fp8", 64, FPJIT_ERROR_SHAPE, "a promote= that divides 32"},
        {"f32", "bf16:round=stochastic", 0, FPJIT_ERROR_ARGUMENT, "seed"}};
    fpjit_context *context = must_create_context(tested_device(), 1);
    dice d = {1};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        float sum = 7;
        placed a = place_normal(&d, cases[i].operands, (extent){1, 64});
        fpjit_tensor b = turned(a.tensor), c = tensor_on("f32", 1, 1, &sum, NULL);
        fpjit_error error;
        FAILS(fpjit_matmul(
                  context, &a.tensor, &b, &c,
                  &MATMUL_OPTIONS(.accumulator = cases[i].accumulator, .promote = cases[i].promote),
                  &error),
              cases[i].status, cases[i].words);
        cr_expect_eq(sum, 7);
        placed_free(&a);
    }
    fpjit_context_free(context);
}

static const char *program_with(const char *keys)
{
    static char program[300];
    snprintf(program, sizeof program, "%%a = input e4m3\n%%c = gemm %%a, %%a.T, %s\noutput %%c",
             keys);
    return program;
}

static char *reprinted(const char *program)
{
    fpjit_graph *graph = must_parse_graph(program);
    char *printed = NULL;
    fpjit_error error;
    OK(fpjit_graph_print(graph, &printed, &error));
    fpjit_graph_free(graph);
    return printed;
}

Test(accumulators, survive_printing_and_parsing)
{
    static const char *const cases[][2] = {
        {"acc=fast", "acc=fast"},
        {"acc=BF16, promote=7", "promote=7"},
        {"promote=128, acc=h100-fp8", "acc=(fused:group=32,bits=13), promote=128"},
        {"acc=(fused:bits=9, group=3) to f16", "acc=(fused:group=3,bits=9)"},
        {"acc=(f16:round=stochastic,rbits=5), alpha=2", "round=stochastic,rbits=5)"},
        {"acc=(table:values=(-1,0,2))", "values=(-1,0,2))"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        char *once = reprinted(program_with(cases[i][0])), *twice = reprinted(once);
        cr_expect(strstr(once, cases[i][1]), "%s", once);
        cr_expect_str_eq(twice, once);
        fpjit_free(once);
        fpjit_free(twice);
    }
}

Test(accumulators, mistakes_in_the_text)
{
    static const char *const cases[][2] = {{"acc=bf16:round=zero", "needs brackets"},
                                           {"acc=(bf16", "expected ')'"},
                                           {"acc=bf16, acc=f16", "acc is given twice"},
                                           {"acc=bf16, promote=0", "a positive number of products"},
                                           {"acc=", "the accumulator"},
                                           {"promote=4", "needs a bit-defined"},
                                           {"acc=bf16,", "expected acc=, promote="}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const char *program = program_with(cases[i][0]);
        fpjit_graph *graph = NULL;
        fpjit_error error = {0};
        cr_expect_neq(fpjit_graph_parse(program, strlen(program), &graph, &error), FPJIT_OK);
        cr_expect(error.line == 2 && strstr(error.message, cases[i][1]), "%s", error.message);
    }
}
