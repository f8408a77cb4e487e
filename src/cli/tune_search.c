/* The search, with its progress and its table of candidates. */
#include "cli/tune.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>

enum { DEFAULT_BUDGET_SECONDS = 10, PROGRESS_STEPS = 1000 };

typedef struct search {
    const product *work;
    double budget_seconds;
    size_t place, count; /* Among the products. */
    json_t *result;
    bool ran_out_of_memory;
} search;

static volatile sig_atomic_t is_interrupted;

static void on_interrupt(int number)
{
    (void)number;
    is_interrupted = 1;
}

static bool hear_progress(void *user, const fpjit_candidate *c)
{
    const search *s = user;
    double share =
        ((double)s->place + fmin(c->spent_seconds / s->budget_seconds, 0.99)) / (double)s->count;
    show_progress("tune", (uint64_t)(share * (double)PROGRESS_STEPS), PROGRESS_STEPS);
    return !is_interrupted;
}

static json_t *outcome_json(const product *p, const fpjit_candidate *c)
{
    double limit = fmax(c->reading_seconds, c->arithmetic_seconds);
    return json_pack("{s:[I,I,I], s:s, s:b, s:s, s:o, s:o, s:o, s:I, s:I, s:s, s:[]}", "shape",
                     (json_int_t)p->m, (json_int_t)p->n, (json_int_t)p->k, "b",
                     fpjit_spec_name(p->operands[1].spec), "recorded", c->is_recorded, "summary",
                     c->summary, "gain", c->gain > 0 ? json_number(c->gain) : json_null(),
                     "gain_interval",
                     c->gain > 0 ? json_pack("[f,f]", c->least_gain, c->most_gain) : json_null(),
                     "share_of_limit", limit > 0 ? json_number(limit / c->seconds) : json_null(),
                     "tried", (json_int_t)c->tried_count, "legal", (json_int_t)c->schedule_count,
                     "arithmetic", c->arithmetic, "candidates");
}

static bool hear_ranked(void *user, const fpjit_candidate *c)
{
    search *s = user;
    if (c->is_winner)
        s->result = outcome_json(s->work, c);
    json_t *entry =
        json_pack("{s:s, s:o, s:o, s:o, s:b, s:b, s:b}", "schedule", c->schedule, "seconds",
                  c->failure ? json_null() : json_number(c->seconds), "gflops",
                  c->failure ? json_null() : json_number(1e-9 * c->operations / c->seconds),
                  "failure", json_text(c->failure), "heuristic", c->is_heuristic, "winner",
                  c->is_winner, "tie", c->is_tie);
    if (json_array_append_new(json_object_get(s->result, "candidates"), entry) != 0)
        s->ran_out_of_memory = true;
    return true;
}

/* Ctrl-C ends the search early. A second one ends the process. */
static bool run_search(invocation *call, search *s)
{
    fpjit_tune_options options = {
        sizeof options, &s->work->options, s->budget_seconds, hear_progress, s, hear_ranked};
    struct sigaction old,
        ours = {.sa_handler = on_interrupt, .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    sigaction(SIGINT, NULL, &old);
    if (old.sa_handler != SIG_IGN)
        sigaction(SIGINT, &ours, NULL);
    fpjit_status status = fpjit_tune(call->worker, s->work->graph, &options, &call->error);
    sigaction(SIGINT, &old, NULL);
    show_progress("", 0, 0);
    if (status == FPJIT_OK && is_interrupted)
        print_note("interrupted: the best so far wins");
    return status == FPJIT_OK && (!s->ran_out_of_memory || REFUSE_MEMORY(&call->error));
}

static bool has_flag(const json_t *entry, const char *name)
{
    return json_is_true(json_object_get(entry, name));
}

static void print_candidate(const json_t *entry)
{
    const char *failure = json_string_value(json_object_get(entry, "failure"));
    if (failure)
        printf("%20s", "");
    else
        printf("%10.4f %9.1f", 1e3 * json_number_value(json_object_get(entry, "seconds")),
               json_number_value(json_object_get(entry, "gflops")));
    printf("  %s", json_string_value(json_object_get(entry, "schedule")));
    const char *notes[] = {has_flag(entry, "winner") ? "winner" : NULL,
                           has_flag(entry, "heuristic") ? "heuristic" : NULL,
                           has_flag(entry, "tie") ? "tie" : NULL, failure};
    int count = 0;
    for (size_t i = 0; i < sizeof notes / sizeof *notes; i++)
        if (notes[i])
            printf("%s%s", count++ ? ", " : "  (", notes[i]);
    printf("%s\n", count ? ")" : "");
}

/* The one candidate of a pinned schedule. */
static bool report_time(invocation *call, const json_t *entry, json_t *report)
{
    json_t *schedule = json_object_get(entry, "schedule"),
           *seconds = json_object_get(entry, "seconds"), *gflops = json_object_get(entry, "gflops");
    if (report)
        return json_object_update_new(report, json_pack("{s:O, s:O, s:O}", "schedule", schedule,
                                                        "seconds", seconds, "gflops", gflops)) ==
                   0 ||
               REFUSE_MEMORY(&call->error);
    printf("%.4f ms, %.1f GFLOP/s: %s\n", 1e3 * json_number_value(seconds),
           json_number_value(gflops), json_string_value(schedule));
    return true;
}

static bool read_budget(invocation *call, size_t products, double *seconds)
{
    const char *word = option_value(call, "budget");
    *seconds = option_value(call, "schedule") ? 0.5 : (double)DEFAULT_BUDGET_SECONDS;
    if (word && (!parse_number(call, word, seconds) || !isfinite(*seconds) || *seconds <= 0))
        return MISUSE(call, "--budget must be a positive number of seconds, not '%.80s'", word);
    *seconds /= word ? (double)products : 1;
    return true;
}

/* Of a checkpoint's many products, it shows only the winners. */
static void print_search(const product *p, const json_t *result)
{
    const json_t *candidates = json_object_get(result, "candidates");
    if (p->tensors)
        printf("%" PRId64 "x%" PRId64 "x%" PRId64 " on %s, for %zu %s\n", p->m, p->n, p->k,
               fpjit_spec_name(p->operands[1].spec), p->tensors,
               p->tensors == 1 ? "tensor" : "tensors");
    printf("%s\n%10s %9s  schedule\n", json_string_value(json_object_get(result, "summary")), "ms",
           "GFLOP/s");
    for (size_t i = 0; i < (p->tensors ? 1 : json_array_size(candidates)); i++)
        print_candidate(json_array_get(candidates, i));
    printf("%s", p->tensors ? "\n" : "");
}

static bool search_each(invocation *call, const product_list *list, json_t *results, json_t *report)
{
    search s = {.count = list->count};
    if (!read_budget(call, list->count, &s.budget_seconds))
        return false;
    for (; s.place < list->count && !is_interrupted; s.place++) {
        s.work = &list->items[s.place];
        s.result = NULL;
        bool done = run_search(call, &s);
        if (json_array_append_new(results, s.result) != 0 || !done)
            return done && REFUSE_MEMORY(&call->error);
        if (s.work->options.schedule)
            return report_time(call, json_array_get(json_object_get(s.result, "candidates"), 0),
                               report);
        if (!has_flag(s.result, "recorded"))
            print_note("there was no time to compare two schedules, so nothing was recorded");
        if (!report)
            print_search(s.work, s.result);
    }
    return !report ||
           (list->is_of_checkpoint ? json_object_set(report, "products", results)
                                   : json_object_update(report, s.result)) == 0 ||
           REFUSE_MEMORY(&call->error);
}

bool products_search(invocation *call, const product_list *list, json_t *report)
{
    const char *plot = option_value(call, "plot");
    json_t *results = json_array();
    bool done = search_each(call, list, results, report) &&
                (!plot || output_print(plot, print_tile_chart, results, &call->error));
    json_decref(results);
    return done;
}
