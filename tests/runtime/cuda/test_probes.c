/* What becomes of a tensor-core kernel that is wrong: faults are planted in its source, and the
 * probe, the tuner or the tests must catch them. These need the test driver. */
#include "gpu/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static fpjit_error error;
static char logged[1 << 16];

TestSuite(probes, .init = enter_scratch_directory, .fini = leave_scratch_directory);

static void keep_message(void *unused, const char *message)
{
    (void)unused;
    snprintf(logged + strlen(logged), sizeof logged - strlen(logged), "%s\n", message);
}

static fpjit_context *logging_context(void)
{
    fpjit_context_options options = {.size = sizeof options,
                                     .cache_directory = "cache",
                                     .log = keep_message,
                                     .device = first_gpu};
    fpjit_context *context = NULL;
    return fpjit_context_create(&options, &context, NULL) == FPJIT_OK ? context : NULL;
}

typedef struct attempt {
    fpjit_status status;
    schedule_text schedule;
} attempt;

/* With no hints, so as for large shapes. */
static attempt prepare_product(const char *operands, const char *pinned)
{
    char program[200];
    snprintf(program, sizeof program, "%%a = input %s\n%%c = gemm %%a, %%a.T\noutput %%c",
             operands);
    fpjit_context *context = logging_context();
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_kernel *kernel = NULL;
    fpjit_prepare_options options = {sizeof options, first_gpu, .schedule = pinned};
    logged[0] = '\0';
    attempt made = {fpjit_prepare(context, graph, &options, &kernel, &error)};
    snprintf(made.schedule.text, sizeof made.schedule.text, "%s",
             kernel ? fpjit_kernel_schedule(kernel, 0) : "");
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
    fpjit_context_free(context);
    return made;
}

static bool starts_with(attempt made, const char *word)
{
    return made.status == FPJIT_OK && strncmp(made.schedule.text, word, strlen(word)) == 0;
}

/* A process of its own knows only what the disk cache tells it. */
static bool holds_in_another_process(bool (*claim)(void))
{
    pid_t child = fork();
    if (child == 0)
        _exit(!claim());
    int status = 0;
    return waitpid(child, &status, 0) == child && status == 0;
}

static bool probes_wgmma(void)
{
    return starts_with(prepare_product("bf16", NULL), "wgmma") &&
           strstr(logged, "wgmma on bf16 passed its check");
}

Test(probes, a_variant_is_checked_once_for_all_processes)
{
    cr_assert(holds_in_another_process(probes_wgmma));
    cr_expect(starts_with(prepare_product("e7m7", NULL), "wgmma") && !strstr(logged, "its check"),
              "%s", logged);
    /* Codes that are decoded in registers take another form of the instruction. */
    cr_expect(starts_with(prepare_product("mxfp4", NULL), "wgmma") &&
                  strstr(logged, "wgmma on bf16 passed"),
              "%s", logged);
    cr_expect(starts_with(prepare_product("f16", NULL), "wgmma") &&
                  strstr(logged, "wgmma on f16 passed"),
              "%s", logged);
    cr_expect(starts_with(prepare_product("e4m9", NULL), "wgmma") && !strstr(logged, "its check"),
              "%s", logged);
}

#define WRONG_DESCRIPTOR "y_tile + 2 * step=>y_tile"

Test(probes, a_failure_is_reported_and_the_next_skeleton_serves_later_calls)
{
    setenv("TEST_NVRTC_FAULT", WRONG_DESCRIPTOR, 1);
    FAILS(prepare_product("bf16", NULL).status, FPJIT_ERROR_DEVICE,
          "wgmma on bf16 failed its check against tiled on Emulated sm_90");
    cr_expect(strstr(error.message, "total (0, 0) is"), "%s", error.message);
    cr_expect(starts_with(prepare_product("bf16", NULL), "mma") &&
                  strstr(logged, "are passed over"),
              "%s", logged);
    FAILS(prepare_product("bf16", "wgmma").status, FPJIT_ERROR_DEVICE, "wgmma failed its check");
}

static bool faults_in_wgmma(void)
{
    setenv("TEST_NVRTC_FAULT", "at.filled().wait(at.parity);=>", 1);
    return prepare_product("bf16", NULL).status == FPJIT_ERROR_DEVICE &&
           strstr(error.message, "failed its check");
}

Test(probes, a_kernel_that_ruined_its_context_is_not_tried_again_until_the_cache_is_cleared)
{
    cr_assert(holds_in_another_process(faults_in_wgmma));
    cr_expect(starts_with(prepare_product("bf16", NULL), "mma"), "%s", logged);
    fpjit_context *context = logging_context();
    gpu *device = NULL;
    OK(fpjit_cache_clear(context, &error));
    OK(gpu_open(0, &device, &error));
    device->failed_variants = 0;
    cr_expect(probes_wgmma(), "%s", logged);
    fpjit_context_free(context);
}

Test(probes, a_passing_failure_of_the_driver_is_no_verdict)
{
    test_driver_controls *driver = test_driver_open();
    gpu *device = NULL;
    OK(gpu_open(0, &device, &error));
    int reported = 0;
    for (int ahead = 1; !device->passed_variants; ahead += 3) {
        int allocations = driver->allocations;
        driver->failing_call = driver->calls + ahead;
        bool has_failed = prepare_product("int8", "mma:tile=16x16").status != FPJIT_OK;
        reported += has_failed && strstr(error.message, "checking mma against tiled") &&
                    strstr(error.message, "999");
        cr_assert_eq(device->failed_variants, 0, "call %d", ahead);
        cr_assert(device->passed_variants || driver->allocations == allocations, "call %d", ahead);
    }
    cr_expect_gt(reported, 10);
}

/* ---- The test driver and the probe, on faults in the templates ---- */

static void expect_caught(const char *fault, const char *schedule, const char *left,
                          const char *right, const char *words)
{
    dice d = {1};
    matrix a = matrix_random(&d, &spec_named(left)->value, (extent){20, 528}, false);
    matrix b = matrix_random(&d, &spec_named(right)->value, (extent){528, 40}, false), c = {0};
    fpjit_context *context = logging_context();
    setenv("TEST_NVRTC_FAULT", fault, 1);
    verdict result = pinned_run(context, (pinned_product){&a, &b, schedule, {false, true}}, &c);
    cr_expect(result && strstr(result, "failed its check") && strstr(result, words), "%s: %s",
              fault, result ? result : "not caught");
    fpjit_context_free(context);
    matrix_free(&a);
    matrix_free(&b);
    matrix_free(&c);
}

#define CATCHES(name, ...)          \
    Test(probes, catches_##name)    \
    {                               \
        expect_caught(__VA_ARGS__); \
    }

CATCHES(a_short_wait, "wait_for_copies_but<P::stages - 2>=>wait_for_copies_but<P::stages - 1>",
        "mma:tile=32x32", "bf16", "bf16", "awaits a copy")
CATCHES(one_buffer, "buffer ^= 1;=>", "mma:tile=32x32", "bf16", "bf16", "a race")
CATCHES(a_missing_transposition, "LOAD_MATRICES(\".trans\")=>LOAD_MATRICES(\"\")", "mma:tile=32x32",
        "bf16", "bf16", "total (")
CATCHES(swapped_fragments, "{%8, %9}=>{%9, %8}", "mma:tile=32x32", "f16", "f16", "total (")
CATCHES(a_lost_zero_point, "- q * (=>- 0 * (", "mma:tile=32x32", "int8", "int8", "total (")
#define NARROW "narrow:tile=16x32", "bf16", "e2m1"
#define HELD "wgmma:tile=128x128", "bf16", "mxfp4:block=32x1"
#define ZEROS "wgmma:tile=128x128", "int8:block=row,rule=minmax", "int8:block=col,rule=minmax"

CATCHES(a_lost_stripe, "block = first + 1;=>block = first + 2;", NARROW, "total (")
CATCHES(two_tiles_in_one_place, "2 * block + (block * s.length < start)=>0 * block", NARROW,
        "total (")
CATCHES(totals_that_are_counted_in_too_soon,
        "    __threadfence();\n    __syncthreads();=>    __syncthreads();", NARROW,
        "no fence follows")
CATCHES(a_tally_that_is_read_too_soon, "    __syncthreads();\n    doubts = in=>    doubts = in",
        NARROW, "shared memory")
CATCHES(another_order_of_held_scales,
        "own_place = pinned<int>(thread / T::lines * T::lines + place_of(=>own_place = "
        "pinned<int>(thread / T::lines * T::lines + (",
        NARROW, "total (")
CATCHES(another_pair_of_held_codes, "threadIdx.x % 4 * BITS / 4=>threadIdx.x % 2 * BITS / 4", HELD,
        "total (")
CATCHES(held_codes_that_have_not_landed,
        "at.filled().arrive_after_copies();=>$ + P::x::is_held * P::feeders=>", HELD,
        "awaits a copy")
CATCHES(registers_that_are_not_given_up, "SHARE_REGISTERS(\"dec\", P::feeder_registers);=>", HELD,
        "")
CATCHES(totals_that_are_overwritten_too_soon, "P::meet();\n        /* Or else=>/* Or else", HELD,
        "a race")
CATCHES(totals_in_another_order,
        "IS_SHUFFLED ? byte ^ 16 * turn=>IS_SHUFFLED ? byte ^ 16 * (turn + threadIdx.x % 2)", HELD,
        "")
CATCHES(line_sums_that_are_read_too_soon, "P::meet();\n        own.take_off=>own.take_off", ZEROS,
        "shared memory")
CATCHES(half_a_line_sum, "n < 4 * DOWN; n++=>n < 4 * DOWN; n += 2", ZEROS, "total (")
CATCHES(another_swizzle, "row % 8 * 16=>row % 4 * 16", "wgmma:tile=128x64", "bf16", "bf16",
        "total (")
CATCHES(a_missing_proxy_fence, "fence_for_async_proxy();\n            at.filled=>at.filled",
        "wgmma:tile=128x64", "bf16", "bf16", "no proxy fence")
CATCHES(a_stage_that_is_still_in_use, "at.emptied().wait(at.parity ^ 1);=>", "wgmma:tile=128x64",
        "bf16", "bf16", "")
CATCHES(a_deadlock_by_a_trap, "MOST_TRIES = 1 << 25=>MOST_TRIES = 9$at.filled().arrive();=>",
        "wgmma:tile=128x64", "bf16", "bf16", "the kernel trapped")
CATCHES(sums_that_are_read_too_soon, "        await_wgmmas();=>", "wgmma:tile=128x64", "f16", "f16",
        "")

Test(probes, without_promotion_an_all_positive_fp8_sum_is_far_off)
{
    fpjit_context *context = logging_context();
    setenv("TEST_NVRTC_FAULT", "most_terms = 128;=>most_terms = 0;", 1);
    double loss = loss_on_positive_fp8(context, "fast");
    cr_expect_gt(loss, 0.02, "it lost %g", loss);
    fpjit_context_free(context);
}

/* ---- The tuner ---- */

typedef struct tally {
    int timed, refused, most;
    schedule_text winner;
    char failure[500];
} tally;

static bool count_candidate(void *user, const fpjit_candidate *candidate)
{
    tally *t = user;
    if (candidate->is_winner)
        snprintf(t->winner.text, sizeof t->winner.text, "%s", candidate->schedule);
    else if (candidate->failure)
        snprintf(t->failure, sizeof t->failure, "%s", candidate->failure);
    t->timed += !candidate->is_winner && candidate->seconds > 0;
    t->refused += candidate->failure != NULL;
    return t->timed + t->refused < t->most;
}

/* Returns the schedule that a later prepare takes. */
static schedule_text tune_narrow_product(fpjit_context *context, const char *to, tally *t,
                                         bool is_prepacked)
{
    char program[200];
    snprintf(program, sizeof program,
             "%%a = input bf16\n%%b = input mxfp4:block=32x1\n%%c = gemm %%a, %%b\n%%q = cast %%c "
             "to %s\noutput %%q",
             to);
    fpjit_graph *graph = must_parse_graph(program);
    fpjit_tensor inputs[2] = {tensor_on("bf16", 4, 512, NULL, NULL),
                              tensor_on("mxfp4", 64, 512, NULL, NULL)};
    inputs[1].transposed = true;
    inputs[1].codes.layout = is_prepacked ? FPJIT_LAYOUT_PREPACKED : FPJIT_LAYOUT_DENSE;
    fpjit_prepare_options options = {sizeof options, first_gpu, inputs, .input_count = 2};
    if (t)
        OK(fpjit_tune(
            context, graph,
            &(fpjit_tune_options){sizeof(fpjit_tune_options), &options, 1e4, count_candidate, t},
            &error));
    fpjit_kernel *kernel = NULL;
    schedule_text taken;
    OK(fpjit_prepare(context, graph, &options, &kernel, &error));
    snprintf(taken.text, sizeof taken.text, "%s", fpjit_kernel_schedule(kernel, 0));
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
    return taken;
}

Test(probes, the_tuner_times_by_events_on_a_cold_cache_and_keeps_prepacked_products_apart)
{
    test_driver_controls *driver = test_driver_open();
    fpjit_context *context = logging_context();
    tally t = {.most = 4};
    char *table = NULL;
    schedule_text taken = tune_narrow_product(context, "mxfp4", &t, true);
    cr_expect(t.timed == 4 && t.refused == 0, "%s", t.failure);
    cr_expect_str_eq(taken.text, t.winner.text);
    cr_expect(driver->timings >= 8 && driver->cold_timings == driver->timings);
    cr_expect_eq(driver->allocations, 0);
    OK(fpjit_tuning_export(context, &table, &error));
    cr_expect(strstr(table, "model=Emulated_sm_90") && strstr(table, "b_along=k,prepacked"), "%s",
              table);
    cr_expect(strstr(tune_narrow_product(context, "mxfp4", NULL, false).text, "mma:tile=16x64"));
    fpjit_free(table);
    fpjit_context_free(context);
}

static bool spoil_later_candidates(void *user, const fpjit_candidate *candidate)
{
    setenv("TEST_NVRTC_FAULT",
           "total_of(totals, n + 1, depth)}=>n ? total_of(totals, n + 1, depth) : 0}", 1);
    return count_candidate(user, candidate);
}

Test(probes, the_tuner_passes_over_a_candidate_that_differs_from_the_tiled_kernel)
{
    fpjit_context *context = logging_context();
    fpjit_graph *graph = must_parse_graph("%a = input bf16\n%c = gemm %a, %a.T to bf16\noutput %c");
    fpjit_tensor a = tensor_on("bf16", 40, 256, NULL, NULL);
    fpjit_prepare_options options = {sizeof options, first_gpu, &a, .input_count = 1};
    tally t = {.most = 4};
    OK(fpjit_tune(context, graph,
                  &(fpjit_tune_options){sizeof(fpjit_tune_options), &options, 1e4,
                                        spoil_later_candidates, &t},
                  &error));
    cr_expect(t.refused >= 2 && strstr(t.failure, "differs from the tiled kernel's"), "%d: %s",
              t.refused, t.failure);
    fpjit_graph_free(graph);
    fpjit_context_free(context);
}
