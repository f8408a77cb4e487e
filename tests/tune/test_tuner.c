/* The search for a schedule. Which one wins depends on the machine, so no test says. */
#include "products.h"

#include <math.h>
#include <stdio.h>
#include <sys/mman.h>

TestSuite(tuner, .timeout = 600);

static fpjit_error error;

typedef struct hearing {
    int most; /* Reports, after which it asks to stop; or 0. */
    int heard, heuristics, winners, recorded, failures;
    size_t product;
    double spent_seconds, operations;
    schedule_text winner[2];
} hearing;

static bool hear(void *user, const fpjit_candidate *c)
{
    hearing *h = user;
    cr_assert(c->size == sizeof *c && c->product < 2 && c->product >= h->product);
    cr_expect(h->winners == (int)c->product && c->spent_seconds >= h->spent_seconds);
    cr_expect(c->failure || c->seconds > 0);
    cr_expect(c->is_heuristic || h->heuristics > (int)c->product, "the heuristic's comes first");
    h->product = c->product;
    h->spent_seconds = c->spent_seconds;
    h->operations = c->operations;
    h->heuristics += c->is_heuristic && !c->is_winner;
    h->failures += c->failure != NULL;
    h->winners += c->is_winner;
    h->recorded += c->is_recorded;
    if (c->is_winner)
        snprintf(h->winner[c->product].text, sizeof(schedule_text), "%s", c->schedule);
    return ++h->heard != h->most;
}

static fpjit_status tune(fpjit_context *context, const example *e, double budget, hearing *h)
{
    fpjit_tune_options options = {sizeof options, &e->options, budget, h ? hear : NULL, h};
    return fpjit_tune(context, e->graph, &options, &error);
}

/* The examples' memory can be neither read nor written. */
Test(tuner, stops_when_told_records_the_winner_and_touches_no_buffer)
{
    static const char *const products[][3] = {
        {"bf16", "mxfp4", ""},
        {"uint8:block=row,rule=minmax", "nvfp4", " to int8"},
        {"nf4", "e3m2:block=7x5", ", alpha=2 to e4m3:round=stochastic"},
        {"e4m3:rotate=4", "f16", ", acc=(bf16:round=stochastic), promote=8"}};
    fpjit_context *context = must_create_context(tested_device(), 2);
    void *sealed = mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t i = 0; i < COUNT_OF(products); i++) {
        example *e = example_create(context, products[i][0], products[i][1], products[i][2],
                                    (extent){3, 37}, 68);
        for (int j = 0; j < 2 * PARTS; j++) {
            fpjit_plane *plane = tensor_plane(&e->inputs[j / PARTS], (part)(j % PARTS));
            plane->data = plane->bytes ? sealed : NULL;
        }
        hearing h = {.most = 3};
        OK(tune(context, e, 1e6, &h));
        cr_expect(h.heard == 4 || (h.heard < 4 && !is_on_cpu(context)), "%d reports", h.heard);
        cr_expect(h.heuristics == 1 && h.winners == 1 && h.recorded == 1 && h.failures == 0);
        cr_expect_eq(h.operations, 2 * 3 * 37 * 68);
        cr_expect_str_eq(example_schedule(context, e, 0).text, h.winner[0].text);
        char *table = NULL;
        OK(fpjit_tuning_export(context, &table, &error));
        cr_expect(strstr(table, h.winner[0].text), "%s", table);
        fpjit_free(table);
        OK(fpjit_tuning_clear(context, &error));
        example_free(e);
    }
    munmap(sealed, 1 << 20);
    fpjit_context_free(context);
}

/* Counted, not timed: to try the whole list would take minutes. */
Test(tuner, the_budget_ends_the_search)
{
    if (strcmp(tested_device(), "cpu") != 0)
        cr_skip_test("the product is too large to emulate");
    fpjit_context *context = must_create_context(NULL, 2);
    example *e = example_create(context, "f32", "f32", "", (extent){100, 300}, 500);
    hearing h = {.most = 200}, hasty = {0};
    OK(tune(context, e, 1e-9, &hasty));
    cr_expect(hasty.heard == 2 && hasty.winners == 1 && hasty.recorded == 0);
    char *table = NULL;
    OK(fpjit_tuning_export(context, &table, &error));
    cr_expect_str_eq(table, "fpjit-tuning 1\n", "with nothing compared, nothing is recorded");
    OK(tune(context, e, 0.5, &h));
    cr_expect(h.heard < h.most && h.winners == 1);
    fpjit_free(table);
    example_free(e);
    fpjit_context_free(context);
}

Test(tuner, each_product_of_a_graph_gets_a_winner)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    example *e = example_create(context, "f32", "e4m3", "\n%d = gemm %c, %b\noutput %d",
                                (extent){2, 40}, 24);
    hearing h = {0}, stopped = {.most = 1};
    OK(tune(context, e, 1.5, &h));
    cr_expect(h.heuristics == 2 && h.winners == 2 && h.failures == 0);
    cr_expect_eq(h.operations, 2 * 2 * 2 * 40 * 24);
    for (size_t product = 0; product < 2; product++)
        cr_expect_str_eq(example_schedule(context, e, product).text, h.winner[product].text);
    OK(tune(context, e, 1e6, &stopped));
    cr_expect(stopped.heard == 2 && stopped.product == 0);
    example_free(e);
    fpjit_context_free(context);
}

Test(tuner, errors)
{
    fpjit_context *context = must_create_context(tested_device(), 1);
    example *e = example_create(context, "f32", "f32", "", (extent){4, 4}, 4);
    FAILS(tune(context, e, -1, NULL), FPJIT_ERROR_ARGUMENT, "positive number of seconds");
    FAILS(tune(context, e, NAN, NULL), FPJIT_ERROR_ARGUMENT, "positive number of seconds");
    FAILS(tune(NULL, e, 1, NULL), FPJIT_ERROR_ARGUMENT, "context");
    FAILS(fpjit_tune(context, e->graph, NULL, &error), FPJIT_ERROR_SHAPE,
          "the shapes that will be run");
    e->inputs[0].columns = 5;
    FAILS(tune(context, e, 1, NULL), FPJIT_ERROR_SHAPE, "5");
    e->inputs[0].columns = 4;
    e->options.schedule = "broad";
    FAILS(tune(context, e, 1, NULL), FPJIT_ERROR_ARGUMENT, "broad");
    e->options.schedule = NULL;
    fpjit_graph_free(e->graph);
    e->graph = must_parse_graph("%a = input f32\n%b = input f32\n%c = add %a, %b\noutput %c");
    FAILS(tune(context, e, 1, NULL), FPJIT_ERROR_ARGUMENT, "nothing to tune");
    example_free(e);
    fpjit_context_free(context);
}

Test(tuner, a_pinned_schedule_is_only_timed)
{
    fpjit_context *context = must_create_context(tested_device(), 2);
    example *e = example_create(context, "bf16", "mxfp4", "", (extent){3, 64}, 68);
    e->options.schedule = strcmp(tested_device(), "cuda") == 0 ? "tiled" : "wide";
    hearing h = {.heuristics = 1};
    OK(tune(context, e, 0.05, &h));
    cr_expect(h.heard == 2 && h.winners == 1 && h.heuristics == 1 && h.recorded == 0);
    cr_expect(strncmp(h.winner[0].text, e->options.schedule, 4) == 0);
    char *table = NULL;
    OK(fpjit_tuning_export(context, &table, &error));
    cr_expect_str_eq(table, "fpjit-tuning 1\n");
    fpjit_free(table);
    example_free(e);
    fpjit_context_free(context);
}
