/* Sweeps, through their header and the shared library alone. */
#include "checks.h"
#include "fpjit_sweep.h"

static fpjit_error error;
static fpjit_context *context;
static fpjit_spec *f32;
static fpjit_sweep *sweep;

static void create(void)
{
    static const float small[] = {0.25F, 0.5F, 1.25F, 0}, large[] = {10, 20.5F, 30, 40};
    static const int64_t shape[] = {4};
    OK(fpjit_context_create(
        &(fpjit_context_options){sizeof(fpjit_context_options), .no_disk_cache = true}, &context,
        &error));
    OK(fpjit_spec_parse("f32", &f32, &error));
    fpjit_tensor first = {sizeof first, f32, 1, 4, {(void *)small, sizeof small}}, second = first;
    second.codes.data = (void *)large;
    fpjit_file_entry entries[] = {{sizeof *entries, "small", 1, shape, "F32", &first},
                                  {sizeof *entries, "large", 1, shape, "F32", &second}};
    fpjit_sweep_options options = {sizeof options, .entries = entries, .entry_count = 2,
                                   .specs = (const char *[]){"int4", "int8", "INT4", NULL}};
    OK(fpjit_sweep_create(&options, &sweep, &error));
}

static void destroy(void)
{
    fpjit_sweep_free(sweep);
    fpjit_spec_free(f32);
    fpjit_context_free(context);
}

TestSuite(sweeps, .init = create, .fini = destroy);

Test(sweeps, give_losses_totals_and_a_plan)
{
    fpjit_sweep_info info = {sizeof info};
    OK(fpjit_sweep_describe(sweep, &info, &error));
    cr_expect(info.tensor_count == 2 && info.candidate_count == 2);
    cr_expect_str_eq(fpjit_spec_text(fpjit_sweep_candidate(sweep, 1)), "int8");
    cr_expect_str_eq(fpjit_sweep_tensor(sweep, 1, NULL), "large");
    cr_expect(!fpjit_sweep_candidate(sweep, 2) && !fpjit_sweep_tensor(sweep, 2, NULL));
    OK(fpjit_sweep_run(context, sweep, NULL, &error));

    fpjit_loss loss = {sizeof loss};
    OK(fpjit_sweep_loss(sweep, FPJIT_SWEEP_TOTAL, 1, &loss, &error));
    cr_expect(loss.values == 8 && loss.bytes == 8 && loss.noise == 0.625 && loss.flushed == 2);
    OK(fpjit_sweep_loss(sweep, 1, 0, &loss, &error));
    cr_expect(loss.clipped == 4 && loss.largest_error == 33);
    size_t choices[2];
    OK(fpjit_sweep_plan(sweep, 6, choices, &error));
    cr_expect(choices[0] == 0 && choices[1] == 1);
    FAILS(fpjit_sweep_plan(sweep, 3, choices, &error), FPJIT_ERROR_ARGUMENT, "too small");
    FAILS(fpjit_sweep_loss(sweep, 2, 0, &loss, &error), FPJIT_ERROR_ARGUMENT, "out of range");
    char *text = NULL;
    fpjit_report_options plan = {sizeof plan, FPJIT_REPORT_PLAN};
    FAILS(fpjit_sweep_report(sweep, &plan, &text, &error), FPJIT_ERROR_ARGUMENT, "needs a budget");
}

static bool stop_at_once(void *last_share, double share)
{
    *(double *)last_share = share;
    return false;
}

Test(sweeps, stop_when_told_and_go_on_later)
{
    double share = 0;
    OK(fpjit_sweep_run(
        context, sweep,
        &(fpjit_sweep_run_options){sizeof(fpjit_sweep_run_options), stop_at_once, &share}, &error));
    cr_expect_eq(share, 0.5);
    char *text = NULL;
    FAILS(fpjit_sweep_report(sweep, NULL, &text, &error), FPJIT_ERROR_ARGUMENT,
          "2 losses are not measured");
    OK(fpjit_sweep_run(context, sweep, NULL, &error));
    OK(fpjit_sweep_report(sweep, NULL, &text, &error));
    cr_expect(strstr(text, "2 candidates on 8 values in 2 tensors") != NULL);
    fpjit_free(text);
}

Test(sweeps, need_one_source)
{
    fpjit_sweep *other = NULL;
    FAILS(fpjit_sweep_create(NULL, &other, &error), FPJIT_ERROR_ARGUMENT, "exactly one");
    fpjit_sweep_options options = {sizeof options, .distribution = "cauchy"};
    FAILS(fpjit_sweep_create(&options, &other, &error), FPJIT_ERROR_ARGUMENT, "student-t");
    options.distribution = "student-t:0";
    FAILS(fpjit_sweep_create(&options, &other, &error), FPJIT_ERROR_ARGUMENT, "degrees of freedom");
    cr_expect_null(other);
}

Test(sweeps, two_entries_may_not_share_a_name)
{
    float value = 1;
    fpjit_tensor x = {sizeof x, f32, 1, 1, {&value, sizeof value}};
    fpjit_file_entry entries[] = {{sizeof *entries, "w", 0, NULL, "F32", &x},
                                  {sizeof *entries, "w2", 0, NULL, "F32", &x},
                                  {sizeof *entries, "w", 0, NULL, "F32", &x}};
    fpjit_sweep_options options = {sizeof options, .entries = entries, .entry_count = 3};
    fpjit_sweep *refused = NULL;
    FAILS(fpjit_sweep_create(&options, &refused, &error), FPJIT_ERROR_ARGUMENT,
          "two tensors are named 'w'");
    cr_assert_null(refused);
}

Test(sweeps, need_a_tensor_for_each_entry)
{
    fpjit_file_entry ids = {sizeof ids, "ids", 1, (const int64_t[]){4}, "I64"};
    fpjit_sweep_options options = {sizeof options, .entries = &ids, .entry_count = 1};
    fpjit_sweep *other = NULL;
    cr_expect_neq(fpjit_sweep_create(&options, &other, &error), FPJIT_OK);
    cr_expect_str_eq(error.message, "the entry 'ids' has no tensor with a spec");
}

Test(sweeps, a_models_tensors_are_told_apart_without_their_values)
{
    static const int64_t wide[] = {8, 24}, row[] = {24};
    fpjit_file_entry entries[] = {
        {sizeof *entries, "wte.weight", 2, wide, "F32"},
        {sizeof *entries, "h.0.up.weight", 2, wide, "F32"},
        {sizeof *entries, "h.0.up.bias", 1, row, "F32"},
        {sizeof *entries, "h.0.router.base_layer.weight", 2, wide, "F32"},
        {sizeof *entries, "h.0.emb.weight", 2, wide, "F32", .layer = FPJIT_LAYER_LINEAR}};
    const fpjit_role expected[] = {FPJIT_ROLE_EMBEDDING, FPJIT_ROLE_WEIGHT, FPJIT_ROLE_VECTOR,
                                   FPJIT_ROLE_ROUTER, FPJIT_ROLE_WEIGHT};
    fpjit_role roles[5];
    fpjit_layer layers[5];
    OK(fpjit_classify(entries, 5, roles, layers, &error));
    cr_expect_arr_eq(roles, expected, sizeof roles);
    cr_expect(layers[1] == FPJIT_LAYER_TRANSPOSED && layers[4] == FPJIT_LAYER_LINEAR);

    entries[4].name = "wte.weight";
    cr_expect_neq(fpjit_classify(entries, 5, roles, layers, &error), FPJIT_OK);
    cr_expect_str_eq(error.message, "two tensors are named 'wte.weight'");
}
