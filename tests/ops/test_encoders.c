/* rule=mse, error feedback and fitted tables, against the reference. */
#include "fixture.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

TestSuite(encoders, .init = set_up, .fini = clean_up);

/* ---- Searched scales ---- */

static const char *const searched[] = {
    "nvfp4:rule=mse",
    "uint4:block=32,scale=f16,rule=mse",
    "mxfp4:rule=mse",
    "int3:block=row,rule=mse,round=stochastic",
    "nf4:rule=mse,rotate=16",
    "int4:block=8x4,scale=e8m0,rule=mse,zeros=yes",
    "e4m3:block=tensor,rule=mse,reciprocal=yes",
    "e2m1:block=16,peak=(6,4),rotate=4x1",
    "uint2:block=col,scale=bf16,rule=mse,zeros=no",
    "int4:block=33,scale=(ue5m3:round=up),rule=mse,zeros=supplied,peak=6",
    "posit5:block=16x1,rule=mse,min_scale=0.3",
    "bf16:block=7,rule=mse"};

static matrix roll_importance(dice *d, extent shape)
{
    double *weights = must_allocate(count_of(shape), sizeof *weights);
    for (size_t i = 0; i < count_of(shape); i++)
        weights[i] = roll(d, 0, 9) ? exp(2 * roll_normal(d)) : 0;
    matrix made = matrix_quantize(weights, shape, &spec_f32, 0);
    free(weights);
    return made;
}

static void check_searches(fpjit_context *on, const char *target, int share)
{
    static const char *const sources[] = {"f32", "bf16", "f64"};
    for (size_t i = (size_t)share; i < COUNT_OF(searched); i += SHARES) {
        dice d = {i};
        extent shape = {4 * (int64_t)roll(&d, 2, 9), 16 * (int64_t)roll(&d, 3, 12)};
        const extent weighed[] = {{1, shape.columns}, shape, {shape.rows, 1}, {0}};
        extent own = weighed[i % 7 % 4];
        char program[400];
        snprintf(program, sizeof program, "%%x = input %s\n%s%%q = cast %%x to %s%s\noutput %%q",
                 sources[i % 3], own.rows ? "%w = input f32\n" : "", searched[i],
                 own.rows ? " with importance=%w" : "");
        fpjit_graph *graph = must_parse_graph(program), *again = NULL;
        assert_passes(graph_reparse(graph, &again), program);
        spec source = must_parse(sources[i % 3]);
        matrix inputs[] = {matrix_random(&d, &source, shape, i % 2), roll_importance(&d, own)};
        assert_passes(trial_check(on, &(trial){again, inputs, .seed = i}, &d), target);
        matrix_free(&inputs[0]);
        matrix_free(&inputs[1]);
        fpjit_graph_free(graph);
        fpjit_graph_free(again);
    }
}

TEST_SHARES(encoders, searches_match, check_searches)

Test(encoders, an_importance_needs_a_search_and_a_shape_that_fits)
{
    dice d = {1};
    fpjit_tensor x = tensor_normal(&d, 4, 32), plain = tensor_new("nvfp4", 4, 32),
                 q = tensor_new("nvfp4:rule=mse", 4, 32), short_row = tensor_normal(&d, 1, 16);
    fpjit_cast_options options = {sizeof options, .importance = &x};
    FAILS(fpjit_quantize(context, &x, &plain, &options, &error), FPJIT_ERROR_ARGUMENT,
          "nothing is searched for");
    options.importance = &short_row;
    FAILS(fpjit_quantize(context, &x, &q, &options, &error), FPJIT_ERROR_SHAPE,
          "the importance is 1x16, but must be 4x32");
    fpjit_tensor *all[] = {&x, &plain, &q, &short_row};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        fpjit_tensor_free(all[i]);
}

/* ---- Error feedback ---- */

typedef struct fed_back {
    const char *spec;
    extent shape;
    int64_t batch;
    bool is_transposed;
} fed_back;

/* For each weight, how near any code comes to its target, under the other planes of q. */
static double *least_distances(const matrix *q, part codes, const double *targets)
{
    matrix each = matrix_copy(q);
    double *least = must_allocate(count_of(q->shape), sizeof *least);
    for (uint64_t code = 0; code <= low_bits(spec_part_format(&q->type, codes).bits); code++) {
        for (size_t i = 0; i < count_of(q->shape); i++)
            each.parts[codes][i] = code;
        double *values = matrix_stored_values(&each, false);
        for (size_t i = 0; i < count_of(q->shape); i++)
            least[i] = fmin(code ? least[i] : INFINITY, fabs(values[i] - targets[i]));
        free(values);
    }
    matrix_free(&each);
    return least;
}

/* A near tie may go either way, so each step is judged after the kernel's own earlier ones. */
static void check_steps(const fed_back *c, const matrix *q, const double *weights,
                        const int64_t *order, const float *factor)
{
    int64_t depth = c->shape.columns;
    double *values = matrix_stored_values(q, false),
           *targets = must_allocate(count_of(c->shape), sizeof *targets);
    for (int64_t row = 0; row < c->shape.rows; row++) {
        int64_t first = row / (c->shape.rows / c->batch) * depth, start = row * depth;
        for (int64_t t = 0; t < depth; t++) {
            double *target = &targets[start + order[first + t]];
            *target = weights[start + order[first + t]];
            for (int64_t s = 0; s < t; s++)
                *target += factor[(first + t) * depth + s] *
                           (weights[start + order[first + s]] - values[start + order[first + s]]);
        }
    }
    part codes = PART_CODES;
    while (!extent_equal(spec_part_block(&q->type, codes), one_by_one))
        codes++;
    double *least = least_distances(q, codes, targets);
    for (size_t i = 0; i < count_of(c->shape); i++)
        cr_assert(fabs(values[i] - targets[i]) <= least[i] + 1e-4,
                  "%s: weight %zu became %g, but its target is %g", c->spec, i, values[i],
                  targets[i]);
    free(least);
    free(targets);
    free(values);
}

static void check_feedback(const fed_back *c)
{
    dice d = {7};
    int64_t depth = c->shape.columns, *order = must_allocate((size_t)(c->batch * depth), 8);
    for (int64_t i = 0; i < c->batch * depth; i++) {
        int64_t other = i - roll(&d, 0, (int)(i % depth));
        order[i] = order[other];
        order[other] = i % depth;
    }
    fpjit_tensor factor = tensor_normal(&d, c->batch * depth, depth);
    float *shares = factor.codes.data;
    for (int64_t i = 0; i < c->batch * depth * depth; i++)
        shares[i] = i % depth < i / depth % depth ? shares[i] / 16 : NAN;

    extent stored = extent_flipped(c->shape, c->is_transposed);
    fpjit_tensor x = tensor_normal(&d, c->shape.rows, depth),
                 q = tensor_new(c->spec, stored.rows, stored.columns),
                 nearest = tensor_new(c->spec, stored.rows, stored.columns);
    q.transposed = nearest.transposed = c->is_transposed;
    fpjit_feedback feedback = {sizeof feedback, order, &factor, c->batch};
    OK(fpjit_quantize_with_feedback(context, &x, &q, &feedback, NULL, &error));
    OK(fpjit_quantize(context, &x, &nearest, NULL, &error));

    matrix found = tensor_matrix(&q), plain = tensor_matrix(&nearest);
    for (part which = 0; (int)which < PARTS; which++)
        if (found.parts[which] && !extent_equal(spec_part_block(&found.type, which), one_by_one))
            cr_assert_arr_eq(found.parts[which], plain.parts[which],
                             count_of(matrix_part_shape(&found, which)) * sizeof(uint64_t));
    double *weights = tensor_values(&x);
    matrix_rotate(&found.type, c->shape, weights);
    check_steps(c, &found, weights, order, shares);
    free(weights);
    free(order);
    matrix_free(&found);
    matrix_free(&plain);
    fpjit_tensor *all[] = {&x, &q, &nearest, &factor};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        fpjit_tensor_free(all[i]);
}

Test(encoders, each_step_takes_the_nearest_code_of_a_spec)
{
    static const fed_back cases[] = {{"nvfp4", {19, 150}, 1},
                                     {"uint3:block=4x8,scale=f16,rule=minmax", {18, 67}, 3},
                                     {"nf4:rotate=8", {16, 5}, 1, true},
                                     {"e3m2", {1, 1}, 1}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_feedback(&cases[i]);
}

Test(encoders, each_step_takes_the_nearest_code_of_a_written_format)
{
    static const fed_back cases[] = {
        {"if4", {6, 70}, 2}, {"mx6:rotate=4", {5, 20}, 1}, {"q4_0:transposed=yes", {40, 7}, 1}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_feedback(&cases[i]);
}

Test(encoders, bad_feedback_is_refused_and_writes_nothing)
{
    static const float zeros[4] = {0};
    static const char two_planes[] =
        "format two\nplane a: int2\nplane b: int2\ndecode\nreturn %a + "
        "%b / 4\nencode %x\n%a = %x\n%b = (%x - %a) * 4\nend";
    uint8_t codes[2] = {9, 9};
    fpjit_tensor x = tensor_on("f32", 1, 2, zeros, NULL), q = tensor_on("int8", 1, 2, codes, NULL),
                 factor = tensor_on("f32", 2, 2, zeros, NULL), other = tensor_new(two_planes, 1, 2);
    fpjit_feedback feedback = {sizeof feedback, (const int64_t[]){1, 1}, &factor};
    FAILS(fpjit_quantize_with_feedback(context, &x, &q, &feedback, NULL, &error),
          FPJIT_ERROR_ARGUMENT, "each of the 2 columns once, but its entry 1 is 1");
    feedback = (fpjit_feedback){sizeof feedback, (const int64_t[]){1, 0}, &x};
    FAILS(fpjit_quantize_with_feedback(context, &x, &q, &feedback, NULL, &error), FPJIT_ERROR_SHAPE,
          "the factor is 1x2, but must be 2x2");
    feedback.factor = &factor;
    FAILS(fpjit_quantize_with_feedback(context, &x, &other, &feedback, NULL, &error),
          FPJIT_ERROR_UNSUPPORTED, "just one plane");
    feedback.batch = 2;
    FAILS(fpjit_quantize_with_feedback(context, &x, &q, &feedback, NULL, &error), FPJIT_ERROR_SHAPE,
          "not a batch of 2");
    cr_assert(codes[0] == 9 && codes[1] == 9);
    fpjit_tensor_free(&other);
}

/* ---- Tables ---- */

Test(encoders, a_table_has_the_weighted_means_of_its_clusters)
{
    static const float first[] = {-3, -3, 0.75F, 1.25F, NAN}, second[] = {4, 8, 0, 0, 0},
                       ones[] = {1, 1, 1, 1, 1}, uneven[] = {3, 1, 1, 1, 1};
    const fpjit_tensor tensors[] = {tensor_on("f32", 1, 5, first, NULL),
                                    tensor_on("f32", 1, 5, second, NULL)},
                       importances[] = {tensor_on("f32", 1, 5, ones, NULL),
                                        tensor_on("f32", 1, 5, uneven, NULL)};
    fpjit_spec *fitted = NULL;
    OK(fpjit_fit_table(context, tensors, importances, 2, spec_named("int2"), NULL, &fitted,
                       &error));
    cr_assert_str_eq(fpjit_spec_text(fitted), "table:values=(-3,0,4,8)");
    fpjit_spec_free(fitted);
    OK(fpjit_fit_table(context, tensors + 1, importances + 1, 1, spec_named("uint1"), NULL, &fitted,
                       &error));
    cr_assert_str_eq(fpjit_spec_text(fitted), "table:values=(0,5)");
    fpjit_spec_free(fitted);
    FAILS(fpjit_fit_table(context, tensors, NULL, 2, spec_named("q4_0"), NULL, &fitted, &error),
          FPJIT_ERROR_SPEC, "a table cannot take the place");
    FAILS(fpjit_fit_table(context, tensors, NULL, 0, spec_named("nf4"), NULL, &fitted, &error),
          FPJIT_ERROR_ARGUMENT, "nothing to fit");
}
