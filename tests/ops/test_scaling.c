/* The scaling state, with its tensors in the tested device's own memory. */
#include "harness.h"

#include <math.h>

static const fpjit_device host = {FPJIT_CPU};
static fpjit_context *context;
static fpjit_scaling *state;
static fpjit_error error;

static void set_up(void)
{
    context = must_create_context(tested_device(), 2);
}

static void clean_up(void)
{
    fpjit_scaling_free(state);
    fpjit_context_free(context);
}

TestSuite(scaling, .init = set_up, .fini = clean_up);

static void start(const char *written, int length, int margin, bool never_in_time)
{
    fpjit_scaling_options options = {sizeof options, length, margin, never_in_time};
    fpjit_scaling_free(state);
    OK(fpjit_scaling_create(spec_named(written), &options, &state, &error));
}

static fpjit_scaling_info facts(void)
{
    fpjit_scaling_info info = {.size = sizeof info};
    OK(fpjit_scaling_describe(state, &info, &error));
    return info;
}

/* Casts a row with this largest magnitude, checks the result, and returns the state's scale. */
static float step(float amax)
{
    float input[] = {amax / 3, -amax, 0}, scale = 0, scale_inv = 0;
    fpjit_device device = context_device(context);
    fpjit_tensor at_home = tensor_on("f32", 1, 3, input, NULL), x, q, result;
    OK(fpjit_tensor_clone(device, &x, sizeof x, &at_home, NULL, &error));
    OK(fpjit_tensor_allocate_on(device, &q, sizeof q, facts().spec, 1, 3, &error));
    OK(fpjit_scaling_quantize(context, state, &x, &q, NULL, &error));
    OK(fpjit_scaling_read(state, &scale, &scale_inv, NULL, &error));
    OK(fpjit_tensor_clone(host, &result, sizeof result, &q, NULL, &error));
    cr_expect_eq((double)scale * scale_inv, 1);

    matrix found = tensor_matrix(&result), expected = matrix_create(&found.type, found.shape);
    expected.scales[0] = bits_of_float(scale_inv);
    matrix_encode(&expected, (double[]){input[0], input[1], input[2]}, false, false, 0);
    assert_passes(matrix_compare(&found, &expected), "the state's cast");
    matrix_free(&found);
    matrix_free(&expected);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
    fpjit_tensor_free(&result);
    return scale;
}

static void expect_maxima(const float *expected)
{
    float maxima[4];
    OK(fpjit_scaling_read(state, NULL, NULL, maxima, &error));
    cr_expect_arr_eq(maxima, expected, (size_t)facts().window * sizeof(float));
}

Test(scaling, the_scale_is_the_largest_power_of_two_that_fits)
{
    static const float cases[][2] = {{0, 1},
                                     {10, 32},
                                     {10000, 0x1p-5F},
                                     {448, 1},
                                     {0x1.c00002p8F, 0.5F},
                                     {0x1p-149F, 0x1p127F},
                                     {0x1.fffffep127F, 0x1p-120F},
                                     {14, 32},
                                     /* These keep the old scale. */
                                     {0, 32},
                                     {INFINITY, 32},
                                     {NAN, 32}};
    start("e4m3", 0, 0, false);
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cr_expect_eq(step(cases[i][0]), cases[i][1], "for %a", cases[i][0]);
    cr_expect_eq(facts().count, COUNT_OF(cases));
}

Test(scaling, any_format_and_margin_follow_the_formula)
{
    static const struct {
        const char *written;
        int margin;
    } cases[] = {{"e5m2", 2},   {"int8", -3}, {"table:values=(-1,0,0.3)", 0},
                 {"bf16", 200}, {"e4m3", 8},  {"e2m1:bias=140", 0},
                 {"e4m3", -254}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        start(cases[i].written, 1, cases[i].margin, false);
        double largest = format_largest(&facts().spec->value.element);
        for (int exponent = -148; exponent < 128; exponent += 11) {
            float amax = ldexpf(exponent % 2 ? 1.1F : 1.9F, exponent);
            double wanted = fmin(fmax(floor(log2(largest / amax)) - cases[i].margin, -127), 127);
            cr_expect_eq(step(amax), exp2(wanted), "%s for %a", cases[i].written, amax);
        }
    }
}

Test(scaling, is_in_time_while_it_warms_up_or_has_no_history)
{
    start("e4m3", 1, 0, false);
    cr_expect(facts().is_warming_up && facts().is_in_time);
    step(1);
    cr_expect(!facts().is_warming_up && facts().is_in_time);
    fpjit_scaling_allow_in_time(state, false);
    cr_expect(facts().never_in_time && !facts().is_in_time);

    start("e4m3", 2, 0, false);
    step(1);
    cr_expect(facts().is_warming_up && facts().is_in_time);
    step(1);
    cr_expect(!facts().is_warming_up && !facts().is_in_time);

    start("e4m3", 2, 0, true);
    cr_expect(facts().is_warming_up && !facts().is_in_time);
    fpjit_scaling_allow_in_time(state, true);
    cr_expect(facts().is_in_time);
}

Test(scaling, a_delayed_scale_comes_from_the_window_before_the_cast)
{
    start("e4m3", 3, 0, false);
    cr_expect_eq(step(100), 4);
    cr_expect_eq(step(10), 32);
    expect_maxima((float[]){10, 100, 0});
    cr_expect_eq(step(1), 256);
    cr_expect_eq(step(2), 4);
    cr_expect_eq(step(10000), 32);
    expect_maxima((float[]){10000, 2, 1});
    cr_expect_eq(step(1), 0x1p-5);

    start("e4m3", 1, 0, true);
    cr_expect_eq(step(10), 1);
    cr_expect_eq(step(10000), 32);
}

Test(scaling, a_maximum_that_is_not_finite_is_dropped_and_starts_a_new_warm_up)
{
    start("e4m3", 2, 0, true);
    step(10);
    cr_expect_eq(step(NAN), 32);
    expect_maxima((float[]){0, 10});
    cr_expect_eq(step(1), 32);
    cr_expect_eq(step(1), 256);

    start("e4m3", 2, 0, false);
    step(1);
    step(1);
    cr_expect_eq(step(INFINITY), 256);
    cr_expect_eq(step(100), 4);
    cr_expect_eq(step(10), 32);
    cr_expect(!facts().is_warming_up && facts().count == 5);
    cr_expect_eq(step(1), 4);
}

Test(scaling, a_stale_scale_clamps_unless_the_spec_says_otherwise)
{
    start("e5m2", 1, 0, true);
    cr_expect_eq(facts().spec->value.element.overflow, OVERFLOW_CLAMP);
    start("e5m2:block=tensor,overflow=ieee", 1, 0, true);
    cr_expect_eq(facts().spec->value.element.overflow, OVERFLOW_IEEE);
}

Test(scaling, a_restored_state_goes_on_as_the_original_does)
{
    enum { STEPS = 8, WINDOW = 3 };
    static const float inputs[STEPS] = {3.1F, 0x1p-140F, 700.7F, 0, NAN, 0.01F, INFINITY, 5};
    float scales[STEPS];
    char *saved[STEPS + 1];
    start("e5m2:round=up", WINDOW, 1, false);
    for (int i = 0; i <= STEPS; i++) {
        OK(fpjit_scaling_save(state, &saved[i], &error));
        if (i < STEPS)
            scales[i] = step(inputs[i]);
    }
    for (int first = 0; first < STEPS; first++) {
        char *last = NULL;
        fpjit_scaling_free(state);
        OK(fpjit_scaling_restore(saved[first], strlen(saved[first]), &state, &error));
        for (int i = first; i < STEPS; i++)
            cr_expect_eq(step(inputs[i]), scales[i], "step %d, restored at %d", i, first);
        OK(fpjit_scaling_save(state, &last, &error));
        cr_expect_str_eq(last, saved[STEPS]);
        fpjit_free(last);
        fpjit_free(saved[first]);
    }
    fpjit_free(saved[STEPS]);
}

Test(scaling, takes_a_seed_a_transpose_and_tensors_in_the_hosts_memory)
{
    const char *written = "e4m3:round=stochastic,block=tensor";
    fpjit_tensor x = tensor_normal(&(dice){1}, 40, 70), q = tensor_new(written, 40, 70),
                 turned = tensor_new(written, 70, 40);
    ((float *)x.codes.data)[1234] = -10;
    fpjit_cast_options options = {sizeof options, &(uint64_t){1}, .transpose = &turned};
    start(written, 2, 0, false);
    for (int i = 0; i < 3; i++) {
        turned.transposed = false;
        OK(fpjit_scaling_quantize(context, state, &x, &q, &options, &error));
        cr_expect_eq(*(float *)q.scales.data, 0x1p-5F);
        turned.transposed = true;
        assert_passes(tensor_compare(&turned, &q), written);
    }
    expect_maxima((float[]){10, 10});
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
    fpjit_tensor_free(&turned);
}

Test(scaling, an_empty_tensor_records_zero)
{
    fpjit_tensor x, q;
    fpjit_device device = context_device(context);
    start("e4m3", 2, 0, false);
    OK(fpjit_tensor_allocate_on(device, &x, sizeof x, spec_named("bf16"), 0, 5, &error));
    OK(fpjit_tensor_allocate_on(device, &q, sizeof q, facts().spec, 0, 5, &error));
    step(10);
    OK(fpjit_scaling_quantize(context, state, &x, &q, NULL, &error));
    expect_maxima((float[]){0, 10});
    OK(fpjit_scaling_quantize(context, state, &x, &q, NULL, &error));
    expect_maxima((float[]){0, 0});
    cr_expect_eq(step(1), 32);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
}

Test(scaling, a_refused_cast_changes_nothing)
{
    float input[2] = {1000, 1}, scale = 0;
    uint8_t codes[2];
    fpjit_tensor x = tensor_on("f32", 1, 2, input, NULL),
                 shorter = tensor_on("e4m3:block=tensor", 1, 1, codes, &scale),
                 unscaled = tensor_on("e4m3", 1, 2, codes, NULL);
    fpjit_cast_options with_amax = {.size = sizeof with_amax, .amax = &x};
    start("e4m3", 2, 0, false);
    for (int i = 0; i < 2; i++) {
        char *before = NULL, *after = NULL;
        step(i ? 1 : 10);
        OK(fpjit_scaling_save(state, &before, &error));
        FAILS(fpjit_scaling_quantize(context, state, &x, &shorter, NULL, &error), FPJIT_ERROR_SHAPE,
              "it is 1x1, but the result is 1x2");
        FAILS(fpjit_scaling_quantize(context, state, &x, &unscaled, NULL, &error),
              FPJIT_ERROR_ARGUMENT, "q is e4m3, but the state's spec is e4m3:block=tensor");
        FAILS(fpjit_scaling_quantize(context, state, &x, &shorter, &with_amax, &error),
              FPJIT_ERROR_ARGUMENT, "only the seed, the stream and the transpose");
        FAILS(fpjit_scaling_quantize(context, state, NULL, &shorter, NULL, &error),
              FPJIT_ERROR_ARGUMENT, "x is NULL");
        FAILS(fpjit_scaling_quantize(NULL, state, &x, &shorter, NULL, &error), FPJIT_ERROR_ARGUMENT,
              "context is NULL");
        OK(fpjit_scaling_save(state, &after, &error));
        cr_expect_str_eq(after, before);
        fpjit_free(before);
        fpjit_free(after);
    }
}

/* Stands for the rest of a group. */
typedef struct peers {
    fpjit_tensor amax;
    float largest, heard;
    int calls;
    bool are_gone;
} peers;

static bool reduce_with_peers(void *user)
{
    peers *others = user;
    fpjit_device device = others->amax.device;
    void *shared = others->amax.codes.data;
    others->calls++;
    OK(fpjit_memory_copy(host, &others->heard, device, shared, sizeof(float), NULL, &error));
    float largest = fmaxf(others->heard, others->largest);
    OK(fpjit_memory_copy(device, shared, host, &largest, sizeof largest, NULL, &error));
    return !others->are_gone;
}

static fpjit_status step_in_group(float amax, peers *others)
{
    fpjit_device device = context_device(context);
    fpjit_tensor at_home = tensor_on("f32", 1, 2, (float[]){-amax, 0}, NULL), x, q;
    OK(fpjit_tensor_clone(device, &x, sizeof x, &at_home, NULL, &error));
    OK(fpjit_tensor_allocate_on(device, &q, sizeof q, facts().spec, 1, 2, &error));
    OK(fpjit_tensor_allocate_on(device, &others->amax, sizeof x, spec_named("f32"), 1, 1, &error));
    fpjit_scaling_group group = {sizeof group, &others->amax, reduce_with_peers, others};
    fpjit_status status =
        fpjit_scaling_quantize_in_group(context, state, &group, &x, &q, NULL, &error);
    OK(fpjit_synchronize(device, NULL, &error));
    cr_expect(others->calls == 1 && others->heard == amax);
    fpjit_tensor_free(&x);
    fpjit_tensor_free(&q);
    fpjit_tensor_free(&others->amax);
    return status;
}

Test(scaling, a_group_shares_its_maximum_in_time_and_delayed)
{
    /* Our maximum, the peers' and the scale. */
    static const float steps[][3] = {{1, 100, 4},     {10, 1, 32},     {1, 10000, 4},
                                     {2, 1, 0x1p-5F}, {1, 1, 0x1p-5F}, {1, 3, 128}};
    start("e4m3", 2, 0, false);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        float scale = 0;
        OK(step_in_group(steps[i][0], &(peers){.largest = steps[i][1]}));
        OK(fpjit_scaling_read(state, &scale, NULL, NULL, &error));
        cr_expect_eq(scale, steps[i][2], "step %zu", i);
    }
    expect_maxima((float[]){3, 1});
}

Test(scaling, a_failed_reduction_changes_nothing)
{
    start("e4m3", 2, 0, false);
    for (int i = 0; i < 2; i++) {
        char *before = NULL, *after = NULL;
        step(10);
        OK(fpjit_scaling_save(state, &before, &error));
        FAILS(step_in_group(1000, &(peers){.are_gone = true}), FPJIT_ERROR_SYSTEM,
              "could not reduce");
        OK(fpjit_scaling_save(state, &after, &error));
        cr_expect_str_eq(after, before);
        fpjit_free(before);
        fpjit_free(after);
    }
}

Test(scaling, refuses_a_group_that_is_not_whole)
{
    float input[2] = {0}, scale = 0;
    uint8_t codes[2];
    fpjit_tensor x = tensor_on("f32", 1, 2, input, NULL),
                 q = tensor_on("e4m3:block=tensor", 1, 2, codes, &scale),
                 narrow = tensor_on("bf16", 1, 1, input, NULL);
    const struct {
        fpjit_scaling_group group;
        const char *cause;
    } cases[] = {{{sizeof(fpjit_scaling_group), &x, NULL}, "reduce is NULL"},
                 {{sizeof(fpjit_scaling_group), NULL, reduce_with_peers}, "amax is NULL"},
                 {{sizeof(fpjit_scaling_group), &x, reduce_with_peers}, "one f32"},
                 {{sizeof(fpjit_scaling_group), &narrow, reduce_with_peers}, "one f32"}};
    start("e4m3", 1, 0, false);
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        FAILS(
            fpjit_scaling_quantize_in_group(context, state, &cases[i].group, &x, &q, NULL, &error),
            FPJIT_ERROR_ARGUMENT, cases[i].cause);
    FAILS(fpjit_scaling_quantize_in_group(context, state, NULL, &x, &q, NULL, &error),
          FPJIT_ERROR_ARGUMENT, "group is NULL");
}

Test(scaling, refuses_what_one_scale_cannot_serve)
{
    static const char *const specs[] = {"mxfp8",
                                        "e4m3:block=row",
                                        "e4m3:block=tensor,scale=e8m0",
                                        "e4m3:block=tensor,peak=256",
                                        "e4m3:rotate=16",
                                        "f64",
                                        "int32"};
    for (size_t i = 0; i < COUNT_OF(specs); i++)
        FAILS(fpjit_scaling_create(spec_named(specs[i]), NULL, &state, &error), FPJIT_ERROR_SPEC,
              "one f32 scale for the tensor");
    fpjit_scaling_options options = {sizeof options, .window = -1};
    FAILS(fpjit_scaling_create(spec_named("e4m3"), &options, &state, &error), FPJIT_ERROR_ARGUMENT,
          "window must be from 1 to 65536, not -1");
    options = (fpjit_scaling_options){sizeof options, .margin = 255};
    FAILS(fpjit_scaling_create(spec_named("e4m3"), &options, &state, &error), FPJIT_ERROR_ARGUMENT,
          "margin must be from -254 to 254, not 255");
    FAILS(fpjit_scaling_create(NULL, NULL, &state, &error), FPJIT_ERROR_ARGUMENT, "spec is NULL");
    cr_expect_null(state);
}
