/* The search, with its progress and its table of candidates. */
#include "cli/tune.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_BUDGET_SECONDS = 10, PROGRESS_STEPS = 1000 };

typedef struct search {
    const product *work;
    double budget_seconds;
    json_t *tried; /* By schedule, since a candidate may be timed again. */
    bool ran_out_of_memory, is_recorded;
} search;

static volatile sig_atomic_t is_interrupted;

static void on_interrupt(int number)
{
    (void)number;
    is_interrupted = 1;
}

static bool hear_candidate(void *user, const fpjit_candidate *c)
{
    search *s = user;
    json_t *entry = json_pack(
        "{s:s, s:o, s:o, s:o, s:b, s:b}", "schedule", c->schedule, "seconds",
        c->failure ? json_null() : json_number(c->seconds), "gflops",
        c->failure ? json_null() : json_number(1e-9 * c->operations / c->seconds), "failure",
        json_text(c->failure), "heuristic", c->is_heuristic, "winner", c->is_winner);
    if (json_object_set_new(s->tried, c->schedule, entry) != 0)
        s->ran_out_of_memory = true;
    s->is_recorded = c->is_recorded;
    double share = fmin(c->spent_seconds / s->budget_seconds, 0.99);
    show_progress("tune", (uint64_t)(share * (double)PROGRESS_STEPS), PROGRESS_STEPS);
    return !is_interrupted && !s->ran_out_of_memory;
}

/* Ctrl-C ends the search early. A second one ends the process. */
static bool run_search(invocation *call, search *s)
{
    fpjit_tune_options options = {sizeof options, &s->work->options, s->budget_seconds,
                                  hear_candidate, s};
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

static double rank_of(const json_t *entry)
{
    const json_t *seconds = json_object_get(entry, "seconds");
    return has_flag(entry, "winner") ? -1
           : json_is_real(seconds)   ? json_real_value(seconds)
                                     : INFINITY;
}

/* The winner, then the others by speed, then the failures. */
static json_t *ranked(json_t *tried)
{
    json_t *all = json_array(), *entry = NULL;
    const char *schedule = NULL;
    json_object_foreach(tried, schedule, entry)
    {
        size_t place = json_array_size(all);
        while (place > 0 && rank_of(json_array_get(all, place - 1)) > rank_of(entry))
            place--;
        if (json_array_insert(all, place, entry) != 0) {
            json_decref(all);
            return NULL;
        }
    }
    return all;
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
                           has_flag(entry, "heuristic") ? "heuristic" : NULL, failure};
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

static bool read_budget(invocation *call, double *seconds)
{
    const char *word = option_value(call, "budget");
    *seconds = option_value(call, "schedule") ? 0.5 : (double)DEFAULT_BUDGET_SECONDS;
    if (word && (!parse_number(call, word, seconds) || !isfinite(*seconds) || *seconds <= 0))
        return MISUSE(call, "--budget must be a positive number of seconds, not '%.80s'", word);
    return true;
}

bool product_search(invocation *call, const product *p, json_t *report)
{
    search s = {p, .tried = json_object()};
    bool done = read_budget(call, &s.budget_seconds) && run_search(call, &s);
    if (done && p->options.schedule)
        done = report_time(call, json_object_iter_value(json_object_iter(s.tried)), report);
    json_t *candidates = done && !p->options.schedule ? ranked(s.tried) : NULL;
    json_decref(s.tried);
    if (!done || p->options.schedule)
        return done;
    if (!s.is_recorded)
        print_note("there was no time to compare two schedules, so nothing was recorded");
    if (!candidates || report)
        return (json_object_set_new(report, "candidates", candidates) == 0 &&
                json_object_set_new(report, "recorded", json_boolean(s.is_recorded)) == 0) ||
               REFUSE_MEMORY(&call->error);
    printf("%10s %9s  schedule\n", "ms", "GFLOP/s");
    for (size_t i = 0; i < json_array_size(candidates); i++)
        print_candidate(json_array_get(candidates, i));
    json_decref(candidates);
    return true;
}
