/* The statistics of stochastic rounding. Each bound is 4.5 standard errors, and the seeds are
 * fixed. */
#include "fixture.h"

#include <math.h>
#include <stdlib.h>

enum { ROWS = 256, COLUMNS = 512, COUNT = ROWS * COLUMNS };
#define SIGMAS 4.5

TestSuite(stochastic, .init = set_up, .fini = clean_up);

/* The round trips of a matrix that is all one number, from malloc. */
static float *round_all(float number, const char *through, uint64_t seed)
{
    float *values = must_allocate(COUNT, sizeof *values);
    for (int i = 0; i < COUNT; i++)
        values[i] = number;
    fpjit_tensor x = tensor_on("f32", ROWS, COLUMNS, values, NULL);
    fpjit_cast_options options = {sizeof options, &seed};
    OK(fpjit_simulate(context, &x, spec_named(through), &x, &options, &error));
    return values;
}

Test(stochastic, has_no_bias)
{
    static const struct {
        const char *through;
        float low, high;
    } intervals[] = {{"e2m1:round=stochastic", 4, 6},
                     {"e2m1:round=stochastic", -0.5F, 0},
                     {"e4m3:round=stochastic,rbits=24", 0x1p-9F, 0x1p-8F},
                     {"bf16:round=stochastic", -0x1.02p0F, -1},
                     {"int8:round=stochastic,rbits=8", -3, -2},
                     {"mxfp4:round=stochastic", 64, 96},
                     {"table:values=(-3,1,2),round=stochastic", -3, 1}};
    static const double places[] = {0, 0x1p-7, 0.3125, 0.875};
    for (size_t i = 0; i < COUNT_OF(intervals) * COUNT_OF(places); i++) {
        float low = intervals[i / COUNT_OF(places)].low,
              high = intervals[i / COUNT_OF(places)].high;
        const char *through = intervals[i / COUNT_OF(places)].through;
        double p = places[i % COUNT_OF(places)], mean = p * (double)COUNT;
        float *values = round_all((float)(low + p * (high - low)), through, i);
        int highs = 0, lows = 0;
        for (int k = 0; k < COUNT; k++) {
            highs += values[k] == high;
            lows += values[k] == low;
        }
        cr_expect(highs + lows == COUNT && fabs(highs - mean) <= SIGMAS * sqrt(mean * (1 - p)),
                  "%s at %g of the way from %g: %d of %d went up", through, p, low, highs, COUNT);
        free(values);
    }
}

/* Fair coins, each 0 or 1. */
static float *toss(uint64_t seed)
{
    return round_all(0.5F, "int8:round=stochastic", seed);
}

static bool are_uncorrelated(const float *a, const float *b, int count)
{
    int agreements = 0;
    for (int i = 0; i < count; i++)
        agreements += a[i] == b[i];
    return abs(2 * agreements - count) <= SIGMAS * sqrt(count);
}

Test(stochastic, neighbours_are_uncorrelated)
{
    static const int lags[] = {
        1,   2,           3,       4,           8,           16,           32,
        256, COLUMNS - 1, COLUMNS, COLUMNS + 1, 2 * COLUMNS, 16 * COLUMNS, COUNT / 2};
    for (uint64_t seed = 0; seed < 3; seed++) {
        float *coins = toss(seed);
        for (size_t i = 0; i < COUNT_OF(lags); i++)
            cr_expect(are_uncorrelated(coins, coins + lags[i], COUNT - lags[i]), "%d apart",
                      lags[i]);
        free(coins);
    }
}

/* Draws that shared anything along a row or a column would widen the spread of its sum. */
Test(stochastic, the_errors_of_a_row_or_a_column_add_like_independent_ones)
{
    float *coins = toss(3);
    for (int by_columns = 0; by_columns < 2; by_columns++) {
        int lines = by_columns ? COLUMNS : ROWS;
        double sums[COLUMNS] = {0}, chi_squared = 0;
        for (int i = 0; i < COUNT; i++)
            sums[by_columns ? i % COLUMNS : i / COLUMNS] += 2 * coins[i] - 1;
        for (int i = 0; i < lines; i++)
            chi_squared += sums[i] * sums[i] * lines / (double)COUNT;
        cr_expect(fabs(chi_squared - lines) <= SIGMAS * sqrt(2 * lines), "%g for %d", chi_squared,
                  lines);
    }
    free(coins);
}

/* A seed that was merely added to the index would repeat another's draws a little further on. */
Test(stochastic, seeds_are_uncorrelated)
{
    static const uint64_t seeds[] = {1, 2, 3, UINT64_C(1) << 32, UINT64_C(1) << 63, UINT64_MAX};
    float *first = toss(0);
    for (size_t i = 0; i < COUNT_OF(seeds); i++) {
        float *second = toss(seeds[i]);
        for (int lag = 0; lag < 4; lag++)
            cr_expect(are_uncorrelated(first + lag, second, COUNT - lag) &&
                          are_uncorrelated(first, second + lag, COUNT - lag),
                      "seed %zu, %d apart", i, lag);
        free(second);
    }
    free(first);
}

Test(stochastic, every_thread_count_and_back_end_gives_the_references_bits)
{
    static const char *const specs[] = {"e4m3:round=stochastic", "nvfp4:round=stochastic,rotate=16",
                                        "nf4:round=stochastic"};
    static const int threads[] = {1, 2, 7};
    extent shape = {301, 528};
    uint64_t seed = 0xfedcba9876543210;
    fpjit_cast_options options = {sizeof options, &seed};
    fpjit_tensor x = tensor_normal(&(dice){1}, shape.rows, shape.columns);
    double *values = tensor_values(&x);
    for (size_t i = 0; i < COUNT_OF(specs); i++) {
        matrix expected = matrix_quantize(values, shape, &spec_named(specs[i])->value, seed);
        for (size_t k = 0; k <= COUNT_OF(threads); k++) {
            fpjit_context *other =
                k < COUNT_OF(threads) ? must_create_context("cpu", threads[k]) : NULL;
            placed q = place_empty(&expected.type, shape, NULL);
            OK(fpjit_quantize(other ? other : context, &x, &q.tensor, &options, &error));
            matrix found = placed_read(&q);
            assert_passes(matrix_compare(&found, &expected), specs[i]);
            matrix_free(&found);
            placed_free(&q);
            fpjit_context_free(other);
        }
        matrix_free(&expected);
    }
    free(values);
    fpjit_tensor_free(&x);
}
