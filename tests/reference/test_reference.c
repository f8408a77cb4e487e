/* The reference judges everything else, so it is held against the hardware and a plain search. */
#include "harness.h"

#include <fenv.h>
#include <math.h>

Test(reference, rounds_to_f32_as_the_hardware_does)
{
    static const struct {
        const char *written;
        int mode;
    } modes[] = {{"f32", FE_TONEAREST},
                 {"f32:round=zero", FE_TOWARDZERO},
                 {"f32:round=up", FE_UPWARD},
                 {"f32:round=down", FE_DOWNWARD}};
    dice d = {1};
    for (size_t m = 0; m < COUNT_OF(modes); m++) {
        reference_format r = reference_format_of(&spec_named(modes[m].written)->value.element);
        for (int i = 0; i < 200000; i++) {
            /* Few bits, so that ties are common. */
            volatile double x = ldexp(roll(&d, -(1 << 26), 1 << 26), roll(&d, -180, 110));
            fesetround(modes[m].mode);
            volatile float rounded = (float)x;
            fesetround(FE_TONEAREST);
            cr_assert_eq(reference_encode(&r, x, 0), bits_of_float(rounded), "%s of %a",
                         modes[m].written, x);
        }
    }
}

Test(reference, picks_the_neighbour_that_a_search_finds)
{
    dice d = {2};
    for (int i = 0; i < 3000; i++) {
        spec type =
            roll_format(&d, (format_wish){2, 7, roll(&d, ROUND_EVEN, ROUND_ODD), -1, false, true});
        type.element.flushes_subnormals = false;
        reference_format r = reference_format_of(&type.element);
        for (uint64_t low = 0; low < r.largest_code; low++) {
            double a = reference_decode(&r, low), b = reference_decode(&r, low + 1);
            bool negative = type.element.is_signed && roll(&d, 0, 1);
            int quarters = roll(&d, 1, 3);
            bool far_by_mode[] = {[ROUND_EVEN] = quarters > 2 || (quarters == 2 && low % 2),
                                  [ROUND_AWAY] = quarters >= 2,
                                  [ROUND_HALF_UP] = quarters > 2 || (quarters == 2 && !negative),
                                  [ROUND_HALF_ZERO] = quarters > 2,
                                  [ROUND_ZERO] = false,
                                  [ROUND_UP] = !negative,
                                  [ROUND_DOWN] = negative,
                                  [ROUND_ODD] = low % 2 == 0};
            double sign = negative ? -1 : 1, x = sign * (a + (b - a) * quarters / 4);
            cr_assert_eq(reference_decode(&r, reference_encode(&r, x, 0)),
                         sign * (far_by_mode[type.element.round] ? b : a), "%s of %a",
                         spec_spell(&type).text, x);
        }
    }
}

/* Stored results depend on these for good. They were worked out from docs/numerics.md in Python. */
Test(reference, the_generator_never_changes)
{
    cr_expect_eq(reference_random(0, 0), 0x0b543369);
    cr_expect_eq(reference_random(1, 12345), 0xe03b62a0);
    cr_expect_eq(reference_random(UINT64_MAX, UINT64_C(1) << 40), 0x1e9d6ecd);
}

Test(reference, draws_are_uniform_and_unrelated_to_their_neighbours)
{
    enum { DRAWS = 1 << 20, CELLS = 256 };
    /* Pairs from the next index, the next row, the next 2^32 and the next seed. */
    static const uint64_t steps[][2] = {{0, 1}, {0, 4096}, {0, UINT64_C(1) << 32}, {1, 0}};
    for (size_t s = 0; s < COUNT_OF(steps); s++) {
        int counts[CELLS] = {0};
        for (uint64_t i = 0; i < DRAWS; i++)
            counts[reference_random(7, i) >> 28 << 4 |
                   reference_random(7 + steps[s][0], i + steps[s][1]) >> 28]++;
        double chi_square = 0, expected = (double)DRAWS / (double)CELLS;
        for (int i = 0; i < CELLS; i++)
            chi_square += (counts[i] - expected) * (counts[i] - expected) / expected;
        /* With 255 degrees of freedom, each tail holds about one run in 10,000. */
        cr_expect(chi_square > 179 && chi_square < 348, "step %zu: %g", s, chi_square);
    }
}
