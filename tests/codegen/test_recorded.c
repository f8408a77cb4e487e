/* The fused accumulator's presets, against dot products that were recorded on GPUs. */
#include "products.h"
#include "recording.h"

/* So many cases lie on the diagonal of one product. */
enum { SIDE = 50 };

static const struct {
    const char *preset, *written;
    int group, bits, depth;
    bool is_promoted; /* Then c is added last, and rounded to nearest. */
} sets[] = {{"b200-fp8", "e4m3", 16, 25, 32, true}, {"b200-fp8", "e5m2", 16, 25, 32, true},
            {"h100-fp8", "e4m3", 32, 13, 32},       {"h100-fp8", "e5m2", 32, 13, 32},
            {"ada-fp8", "e4m3", 16, 13, 32},        {"ada-fp8", "e5m2", 16, 13, 32},
            {"h100-f16", "f16", 16, 25, 16},        {"h100-f16", "bf16", 16, 25, 16},
            {"a100-f16", "f16", 8, 24, 8},          {"a100-f16", "bf16", 8, 24, 8},
            {"v100-f16", "f16", 4, 23, 4}};

static void read_factors(const recording *r, int index, int side, double *factors)
{
    for (int k = 0; k < r->depth; k++)
        factors[k] = float_of_bits(r->words[index][side * r->depth + k]);
}

static placed place_factors(const recording *r, const char *written, int first, int side)
{
    double factors[SIDE * LONGEST_CASE];
    for (int i = 0; i < SIDE; i++)
        read_factors(r, first + i, side, &factors[(ptrdiff_t)i * r->depth]);
    return place_values(written, (extent){SIDE, r->depth}, factors);
}

static void check_kernel(fpjit_context *context, const char *target, int set)
{
    const recording *r = read_recording(sets[set].preset, sets[set].written, sets[set].depth);
    int ends = 2 * r->depth;
    fpjit_error error;
    for (int first = 0; first < CASES; first += SIDE) {
        placed a = place_factors(r, sets[set].written, first, 0),
               b = place_factors(r, sets[set].written, first, 1);
        uint32_t sums[SIDE][SIDE] = {0};
        for (int i = 0; i < SIDE; i++)
            sums[i][i] = r->words[first + i][ends];
        fpjit_tensor c = tensor_on("f32", SIDE, SIDE, sums, NULL), columns = turned(b.tensor);
        OK(fpjit_matmul(context, &a.tensor, &columns, &c,
                        &MATMUL_OPTIONS(.beta = 1, .accumulator = sets[set].preset), &error));
        for (int i = 0; i < SIDE; i++)
            cr_assert_eq(sums[i][i], r->words[first + i][ends + 1], "%s in %s on %s, case %d",
                         sets[set].preset, sets[set].written, target, first + i);
        placed_free(&a);
        placed_free(&b);
    }
}

Test(recorded, the_kernels_match_every_result)
{
    for (int set = 0; set < (int)COUNT_OF(sets); set++)
        on_each_target(check_kernel, set);
}

Test(recorded, the_reference_matches_every_result)
{
    for (size_t set = 0; set < COUNT_OF(sets); set++) {
        const recording *r = read_recording(sets[set].preset, sets[set].written, sets[set].depth);
        const format *f = &spec_named(sets[set].written)->value.element;
        int ends = 2 * r->depth;
        for (int i = 0; i < CASES; i++) {
            double a[LONGEST_CASE], b[LONGEST_CASE], start = float_of_bits(r->words[i][ends]);
            double c = sets[set].is_promoted ? 0 : start;
            read_factors(r, i, 0, a);
            read_factors(r, i, 1, b);
            for (int k = 0; k < r->depth; k += sets[set].group)
                c = reference_accumulate_fused(sets[set].bits, c, (const format *[]){f, f}, a + k,
                                               b + k, sets[set].group);
            c += sets[set].is_promoted ? start : 0;
            cr_assert_eq(bits_of_float((float)c), r->words[i][ends + 1], "%s in %s, case %d",
                         sets[set].preset, sets[set].written, i);
        }
    }
}
