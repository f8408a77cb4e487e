/* fpjit_measure and fpjit_prescale, against the reference's casts. */
#include "fixture.h"

#include <math.h>
#include <stdlib.h>

TestSuite(measure, .init = set_up, .fini = clean_up);

static fpjit_loss reference_loss(const double *x, extent shape, const spec *type, uint64_t seed)
{
    matrix q = matrix_quantize(x, shape, type, seed);
    double *y = matrix_values(&q, false);
    fpjit_loss loss = {.values = (uint64_t)(shape.rows * shape.columns)};
    for (uint64_t i = 0; i < loss.values; i++) {
        double difference = isfinite(y[i]) ? fabs(x[i] - y[i]) : INFINITY;
        loss.signal += x[i] * x[i];
        loss.noise += difference * difference;
        loss.error_sum += difference;
        loss.largest_error = fmax(loss.largest_error, difference);
        loss.flushed += y[i] == 0 && x[i] != 0;
    }
    free(y);
    matrix_free(&q);
    return loss;
}

static bool is_near(double found, double expected)
{
    return found == expected || fabs(found - expected) <= 3e-7 * expected;
}

Test(measure, random_recipes_lose_what_the_reference_loses)
{
    enum { TENSORS = 3, SPECS = 8 };
    for (uint64_t seed = 0; seed < TENSORS; seed++) {
        dice d = {seed};
        fpjit_tensor x =
            tensor_normal(&d, roll(&d, 1, 70), 16 * (int64_t)roll(&d, 1, 9) + (seed == 1));
        x.transposed = seed == 2;
        extent shape = tensor_shape(&x);
        const fpjit_spec *specs[SPECS];
        for (int i = 0; i < SPECS; i++) {
            /* A choice among peaks is not bit-defined. */
            spec type;
            do
                type = roll_recipe(&d, shape);
            while (type.peak_count > 1);
            specs[i] = spec_handle(&type);
        }
        fpjit_loss found[SPECS] = {{sizeof *found}};
        OK(fpjit_measure(context, &x, specs, SPECS,
                         &(fpjit_cast_options){sizeof(fpjit_cast_options), &seed}, found, &error));
        double *values = tensor_values(&x);
        for (int i = 0; i < SPECS; i++) {
            fpjit_loss expected = reference_loss(values, shape, &specs[i]->value, seed),
                       *f = &found[i];
            cr_expect(f->values == expected.values && is_near(f->signal, expected.signal) &&
                          is_near(f->noise, expected.noise) &&
                          is_near(f->error_sum, expected.error_sum) &&
                          is_near(f->largest_error, expected.largest_error) &&
                          (specs[i]->value.rotation || f->flushed == expected.flushed),
                      "%s: noise %g, not %g", fpjit_spec_text(specs[i]), f->noise, expected.noise);
        }
        free(values);
        fpjit_tensor_free(&x);
    }
}

Test(measure, counts_bytes_and_what_is_clipped_flushed_or_not_finite)
{
    float values[] = {7.5F, -7.25F, 6.5F, 0.125F, 0, 1};
    fpjit_tensor x = tensor_on("f32", 2, 3, values, NULL);
    const fpjit_spec *specs[] = {spec_named("e2m1"), spec_named("uint3:block=2,rule=minmax")};
    fpjit_loss found[2] = {{sizeof *found}};
    OK(fpjit_measure(context, &x, specs, 2, NULL, found, &error));
    cr_expect(found[0].bytes == 4 && found[0].clipped == 2 && found[0].flushed == 1);
    cr_expect(found[0].largest_error == 1.5 && found[0].error_sum == 3.375);
    cr_expect(found[1].bytes == 4 + 4 * 5 && found[1].clipped == 0);
    values[0] = NAN, values[1] = -INFINITY;
    OK(fpjit_measure(context, &x, specs, 1, NULL, found, &error));
    cr_expect(found[0].not_finite == 2 && found[0].noise == 0 && found[0].signal == 43.265625);
    x.rows = 0;
    OK(fpjit_measure(context, &x, specs, 2, NULL, found, &error));
    cr_expect(found[1].values == 0 && found[1].bytes == 0 && found[1].noise == 0);
}

Test(measure, fills_the_losses_of_a_newer_caller)
{
    struct {
        fpjit_loss known;
        double unknown;
    } found[2] = {{{sizeof *found}}, {.unknown = 1}};
    fpjit_tensor x = tensor_on("f32", 1, 1, &(float){2.5F}, NULL);
    const fpjit_spec *specs[] = {spec_named("e4m3"), spec_named("int4")};
    OK(fpjit_measure(context, &x, specs, 2, NULL, &found->known, &error));
    cr_expect(found[0].known.noise == 0 && found[1].known.noise == 0.25 && found[1].unknown == 0);
}

Test(measure, names_the_spec_that_fails)
{
    fpjit_tensor x = tensor_on("f32", 1, 3, (float[]){1, 2, 3}, NULL);
    const fpjit_spec *specs[] = {spec_named("e4m3"), spec_named("int4:rotate=2"), NULL,
                                 spec_named("e4m3:round=stochastic")};
    fpjit_loss found[3] = {{sizeof *found}};
    FAILS(fpjit_measure(context, &x, specs, 2, NULL, found, &error), FPJIT_ERROR_SHAPE,
          "int4:rotate=2");
    FAILS(fpjit_measure(context, &x, specs, 3, NULL, found, &error), FPJIT_ERROR_ARGUMENT,
          "spec 2 is NULL");
    FAILS(fpjit_measure(context, &x, specs + 3, 1, NULL, found, &error), FPJIT_ERROR_ARGUMENT,
          "seed");
    FAILS(fpjit_measure(context, &x, specs, 1,
                        &(fpjit_cast_options){sizeof(fpjit_cast_options), .amax = &x}, found,
                        &error),
          FPJIT_ERROR_ARGUMENT, "only the seed");
    found->size = sizeof found;
    FAILS(fpjit_measure(context, &x, specs, 3, NULL, found, &error), FPJIT_ERROR_ARGUMENT,
          "that of the whole array");
}

Test(measure, prescale_gives_what_a_cast_rounds)
{
    static const struct {
        const char *spec;
        float expected[4];
    } cases[] = {{"e2m1", {-2, 0, 1, 4}},
                 {"mxfp4:block=2", {-4, 0, 1, 4}},
                 {"uint2:block=row,rule=minmax", {0, 1, 1.5F, 3}},
                 {"int4:rotate=4", {1.5F, -2.5F, -3.5F, 0.5F}}};
    float found[4];
    fpjit_tensor x = tensor_on("f32", 1, 4, (float[]){-2, 0, 1, 4}, NULL),
                 y = tensor_on("f32", 1, 4, found, NULL);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        OK(fpjit_prescale(context, &x, spec_named(cases[i].spec), &y, NULL, &error));
        cr_expect_arr_eq(found, cases[i].expected, sizeof found, "%s", cases[i].spec);
    }
}

Test(measure, a_stored_cast_compares_as_it_measures)
{
    dice d = {5};
    fpjit_tensor x = tensor_normal(&d, 37, 96), q;
    fpjit_spec *type = NULL;
    OK(fpjit_spec_parse("nvfp4:rotate=16", &type, &error));
    OK(fpjit_tensor_allocate(&q, sizeof q, type, 37, 96, &error));
    OK(fpjit_quantize(context, &x, &q, NULL, &error));
    fpjit_loss expected = {sizeof expected}, found = {sizeof found};
    OK(fpjit_measure(context, &x, &(const fpjit_spec *){type}, 1, NULL, &expected, &error));
    OK(fpjit_compare(context, &x, &q, NULL, &found, &error));
    cr_expect(found.values == expected.values && found.bytes == expected.bytes && found.noise > 0 &&
              is_near(found.noise, expected.noise) && is_near(found.signal, expected.signal) &&
              is_near(found.error_sum, expected.error_sum) &&
              is_near(found.largest_error, expected.largest_error));
    q.rows--;
    FAILS(fpjit_compare(context, &x, &q, NULL, &found, &error), FPJIT_ERROR_SHAPE, "36x96");
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
    fpjit_spec_free(type);
}

Test(measure, a_comparison_leaves_out_what_was_not_finite)
{
    dice d = {6};
    fpjit_tensor x = tensor_normal(&d, 1, 5), y = tensor_normal(&d, 1, 5);
    memcpy(x.codes.data, (float[]){3, NAN, 3e38F, INFINITY, 4}, 5 * sizeof(float));
    memcpy(y.codes.data, (float[]){1, 0, 3e38F, INFINITY, 5}, 5 * sizeof(float));
    fpjit_loss found = {sizeof found};
    OK(fpjit_compare(context, &x, &y, NULL, &found, &error));
    cr_expect(found.not_finite == 2 && found.became_not_finite == 0 && found.noise == 5 &&
              found.error_sum == 3 && found.largest_error == 2);
    ((float *)y.codes.data)[2] = -3e38F;
    OK(fpjit_compare(context, &x, &y, NULL, &found, &error));
    cr_expect(found.became_not_finite == 0 && found.largest_error == 2.0 * 3e38F);
    ((float *)y.codes.data)[0] = NAN;
    OK(fpjit_compare(context, &x, &y, NULL, &found, &error));
    cr_expect(found.not_finite == 2 && found.became_not_finite == 1 && isinf(found.noise));
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&y);
}
