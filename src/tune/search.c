/* The tuner. A machine's speed drifts, so only times that were taken in turns are compared: each
 * candidate races the leader, and at the end the best few race the heuristic's. */
#include "base/float_mode.h"
#include "base/numbers.h"
#include "os/process.h"
#include "runtime/device.h"
#include "runtime/tuning.h"
#include "tune/bench.h"
#include "tune/order.h"
#include "tune/standings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { FINALISTS = 4, FEWEST_ROUNDS = 3, MOST_ROUNDS = 101, MOST_COLD_ROWS = 32 };

static const double final_share = 0.2, race_seconds = 0.05, hopeless = 1.25, clearly_faster = 0.985;

typedef struct product_search {
    const char *key;
    gemm_case product;
    tune_order order;
    standing *standings; /* With room for every schedule. */
    int tried;
} product_search;

typedef struct runner {
    int candidate, standing;
    fpjit_kernel *kernel;
    double times[MOST_ROUNDS];
} runner;

typedef struct tuner {
    compilation job, request; /* The second has no kernel, and is copied for each candidate. */
    fpjit_device device;
    fpjit_tune_options options;
    library_float_mode host_mode;
    product_search *searches;
    size_t product_count, product;
    double operations, start;
    bool wants_cold_inputs, is_stopped;
    tune_bench *bench;
    runner runners[FINALISTS + 1]; /* The heuristic's, then the fastest others. */
    int runner_count;
    fpjit_error unsaved; /* Why a winner could not be kept, which stops no other search. */
    char **listing;
} tuner;

static fpjit_status tuner_open(tuner *t, fpjit_context *context, const fpjit_graph *graph,
                               const fpjit_prepare_options *options, guarded_work *survey,
                               fpjit_error *error)
{
    REQUIRE(context, error);
    fpjit_prepare_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_prepare_options", error));
    TRY(device_check(o.device, error));
    t->device = o.device;
    t->request = (compilation){.context = context, .graph = graph};
    TRY(request_read(&t->request, &o, back_end_of(o.device), error));
    t->job = t->request;
    TRY(compilation_open(&t->job, o.device, error));
    return compilation_guard(&t->job, survey, t, error);
}

static void tuner_close(tuner *t)
{
    library_float_mode_leave(&t->host_mode);
    tune_bench_free(t->bench);
    fpjit_kernel_free(t->job.kernel);
    arena_free(&t->job.scratch);
}

static fpjit_status list_schedules(void *argument, fpjit_error *error)
{
    tuner *t = argument;
    if (t->job.hints.schedule)
        return FAIL_ARGUMENT(error, "a pinned schedule leaves none to choose");
    TRY(compilation_fuse(&t->job, error));
    gemm_case product = compilation_product(&t->job, t->product);
    if (!product.node)
        return FAIL_ARGUMENT(error, "the graph computes no product %zu; they are counted from 0",
                             t->product);
    int count = 0;
    const gemm_schedule *all =
        schedule_list(t->job.kernel->back_end->schedules, &product, &count, &t->job.scratch);
    text out = {.memory = &t->job.scratch};
    for (int i = 0; i < count; i++)
        text_append(&out, "%s\n", schedule_spell(&all[i]).text);
    return text_export(out.data, out.length, t->listing, error);
}

fpjit_status fpjit_schedules(fpjit_context *context, const fpjit_graph *graph,
                             const fpjit_prepare_options *options, size_t product, char **listing,
                             fpjit_error *error)
{
    REQUIRE(listing, error);
    *listing = NULL;
    tuner t = {.host_mode = library_float_mode_enter(), .product = product, .listing = listing};
    fpjit_status status = tuner_open(&t, context, graph, options, list_schedules, error);
    tuner_close(&t);
    return status;
}

static fpjit_status survey_products(void *argument, fpjit_error *error)
{
    tuner *t = argument;
    TRY(compilation_fuse(&t->job, error));
    const fpjit_graph *graph = t->job.graph;
    const frame *frames = t->job.kernel->expanded->frames;
    extent *shapes = ARENA_NEW(&t->job.scratch, extent, graph->count);
    for (fpjit_value v = 1; v < graph->count; v++)
        if (graph->nodes[v].op == OP_INPUT)
            shapes[v] = t->job.hints.input_shapes[graph->nodes[v].number];
    TRY(graph_shapes(graph, shapes, error));

    for (gemm_case product; (product = compilation_product(&t->job, t->product_count)).node;) {
        extent a = frame_shape(&frames[product.node->operands[GEMM_A]], shapes);
        double operations =
            2.0 * (double)a.rows * (double)a.columns *
            (double)frame_shape(&frames[product.node->operands[GEMM_B]], shapes).columns;
        if (operations == 0)
            return FAIL(
                error, FPJIT_ERROR_SHAPE,
                "tuning needs inputs with the shapes that will be run, and no empty product");
        t->operations += operations;
        t->wants_cold_inputs = t->wants_cold_inputs || product.rows <= MOST_COLD_ROWS;
        const schedule_space *space = t->job.kernel->back_end->schedules;
        product_search search = {tuning_key(&t->job, &product), product,
                                 tune_order_start(space, &product, &t->job.scratch)};
        search.standings = ARENA_NEW(&t->job.scratch, standing, (size_t)search.order.count);
        if (t->job.hints.schedule) {
            search.order.count = 1;
            TRY(schedule_parse(space, &product, t->job.hints.schedule, search.order.schedules,
                               error));
        }
        gemm_schedule earlier;
        if (tuning_recall(&t->job, &product, &earlier))
            tune_order_favour(&search.order, &earlier);
        *ARENA_APPEND(&t->job.scratch, t->searches, t->product_count) = search;
    }
    return t->product_count
               ? FPJIT_OK
               : FAIL_ARGUMENT(error, "the graph computes no product, so it has nothing to tune");
}

/* ---- Races ---- */

static tune_order *order_of(const tuner *t)
{
    return &t->searches[t->product].order;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Its times in ascending order; or with another runner, the ratios to that one's. */
static void sort_samples(const runner *r, const runner *other, int rounds, double *samples)
{
    for (int i = 0; i < rounds; i++)
        samples[i] = fmax(r->times[i], 1e-9) / (other ? fmax(other->times[i], 1e-9) : 1);
    qsort(samples, (size_t)rounds, sizeof *samples, ascending);
}

static double median_of(const runner *r, const runner *other, int rounds)
{
    double samples[MOST_ROUNDS];
    sort_samples(r, other, rounds, samples);
    return (samples[(rounds - 1) / 2] + samples[rounds / 2]) / 2;
}

/* With nothing compared, an earlier winner stands. */
static bool has_compared(tuner *t)
{
    return t->runner_count > 1 || (order_of(t)->count == 1 && !t->job.hints.schedule);
}

static bool tell(tuner *t, fpjit_candidate_callback *hear, int candidate, fpjit_candidate told)
{
    schedule_text spelled = schedule_spell(&order_of(t)->schedules[candidate]);
    told.size = sizeof told;
    told.product = t->product;
    told.schedule = spelled.text;
    told.operations = t->operations;
    told.spent_seconds = monotonic_seconds() - t->start;
    told.is_heuristic = candidate == 0 && !t->job.hints.schedule;
    char summary[800];
    if (told.is_winner) {
        standings_summarize(&told, summary, sizeof summary);
        told.summary = summary;
    }
    library_float_mode_leave(&t->host_mode);
    bool goes_on = !hear || hear(t->options.user, &told);
    t->host_mode = library_float_mode_enter();
    return goes_on;
}

static void report(tuner *t, const runner *r, fpjit_candidate told)
{
    if (!tell(t, t->options.report, r->candidate, told))
        t->is_stopped = true;
}

static void report_ranking(tuner *t, const runner *winner, fpjit_candidate outcome)
{
    product_search *search = &t->searches[t->product];
    standings_rank(search->standings, search->tried, winner->candidate);
    tell(t, t->options.rank, winner->candidate, outcome);
    for (const standing *s = search->standings + 1; s < search->standings + search->tried; s++)
        tell(t, t->options.rank, s->candidate,
             (fpjit_candidate){.failure = s->failure,
                               .seconds = s->failure ? 0 : outcome.seconds * fmax(s->slowness, 1),
                               .is_tie = s->slowness <= 1});
}

static standing *add_standing(tuner *t, runner *r)
{
    product_search *search = &t->searches[t->product];
    r->standing = search->tried++;
    search->standings[r->standing] = (standing){r->candidate};
    return &search->standings[r->standing];
}

static fpjit_status enter(tuner *t, runner *r, fpjit_error *error)
{
    t->request.candidate = &order_of(t)->schedules[r->candidate];
    t->request.tuned_product = t->product;
    TRY(kernel_build(t->request, t->device, &r->kernel, error));
    return tune_bench_check(t->bench, r->kernel, error);
}

static double slowness_of(const tuner *t, const runner *r)
{
    return order_of(t)->prospects[r->candidate].slowness;
}

static runner *find_leader(tuner *t)
{
    runner *leader = t->runners;
    for (runner *r = t->runners + 1; r < t->runners + t->runner_count; r++)
        leader = slowness_of(t, r) < slowness_of(t, leader) ? r : leader;
    return leader;
}

/* A race goes on longer the better the newcomer looks, so that luck seldom makes a leader. */
static fpjit_status race_leader(tuner *t, runner *newcomer, runner *leader, double deadline,
                                int *rounds, fpjit_error *error)
{
    double start = monotonic_seconds();
    for (*rounds = 1;; ++*rounds) {
        runner *pair[2] = {newcomer, leader};
        for (int i = 0; i < 2; i++) {
            runner *r = pair[(i + *rounds) % 2];
            TRY(tune_bench_time(t->bench, r->kernel, &r->times[*rounds - 1], error));
        }
        double ratio = median_of(newcomer, leader, *rounds), now = monotonic_seconds();
        bool is_long = now - start > (ratio < 1 ? 3 : 1) * race_seconds;
        if (*rounds == MOST_ROUNDS || now > deadline ||
            (*rounds >= FEWEST_ROUNDS && ratio > hopeless) ||
            (is_long && (ratio > 1.1 || *rounds >= FEWEST_ROUNDS * (ratio < 1 ? 2 : 1))))
            return FPJIT_OK;
    }
}

/* Frees the kernel of whichever drops out. */
static void keep_if_fast(tuner *t, runner *newcomer)
{
    t->runners[t->runner_count++] = *newcomer;
    if (t->runner_count <= FINALISTS)
        return;
    runner *slowest = t->runners + 1;
    for (runner *r = slowest; r < t->runners + t->runner_count; r++)
        slowest = slowness_of(t, r) > slowness_of(t, slowest) ? r : slowest;
    fpjit_kernel_free(slowest->kernel);
    *slowest = t->runners[--t->runner_count];
}

static fpjit_status try_candidate(tuner *t, int candidate, double deadline, fpjit_error *error)
{
    runner newcomer = {candidate}, *leader = find_leader(t);
    fpjit_error reason;
    int rounds = 0;
    standing *own = add_standing(t, &newcomer);
    if (enter(t, &newcomer, &reason) != FPJIT_OK ||
        race_leader(t, &newcomer, leader, deadline, &rounds, &reason) != FPJIT_OK) {
        tune_order_learn(order_of(t), candidate, 10);
        fpjit_kernel_free(newcomer.kernel);
        report(t, &newcomer, (fpjit_candidate){.failure = reason.message});
        own->failure = strdup(reason.message);
        return own->failure ? FPJIT_OK : FAIL_MEMORY(error);
    }
    double ratio = own->ratio = median_of(&newcomer, leader, rounds);
    own->rival = leader->standing;
    /* A lead that is small, or was seen only briefly, counts as a tie. */
    if (ratio < 1 && (ratio > clearly_faster || rounds < FEWEST_ROUNDS))
        ratio = 1.001;
    tune_order_learn(order_of(t), candidate, ratio * slowness_of(t, leader));
    report(t, &newcomer, (fpjit_candidate){.seconds = median_of(&newcomer, NULL, rounds)});
    keep_if_fast(t, &newcomer);
    return FPJIT_OK;
}

/* The interval comes from the order of the paired ratios, so it assumes nothing of the noise. */
static void measure_gain(const runner *r, const runner *heuristic, int rounds,
                         fpjit_candidate *outcome)
{
    double gains[MOST_ROUNDS];
    sort_samples(heuristic, r, rounds, gains);
    int outside = (int)fmax((rounds - 1.96 * sqrt(rounds)) / 2 - 0.5, 0);
    outcome->gain = median_of(heuristic, r, rounds);
    outcome->least_gain = gains[outside];
    outcome->most_gain = gains[rounds - 1 - outside];
}

/* Another wins only if it beats the heuristic's by a margin, and beyond chance. */
static fpjit_status race_finalists(tuner *t, double deadline, runner **winner,
                                   fpjit_candidate *outcome, fpjit_error *error)
{
    int rounds = 0;
    for (; rounds < MOST_ROUNDS && (rounds < FEWEST_ROUNDS || monotonic_seconds() < deadline);
         rounds++) {
        for (int i = 0; i < t->runner_count; i++) {
            runner *r = &t->runners[(i + rounds) % t->runner_count];
            TRY(tune_bench_time(t->bench, r->kernel, &r->times[rounds], error));
        }
    }
    *winner = t->runners;
    for (runner *r = t->runners + 1; r < t->runners + t->runner_count; r++) {
        standing *own = &t->searches[t->product].standings[r->standing];
        *own = (standing){r->candidate, 0, median_of(r, t->runners, rounds)};
        fpjit_candidate measured = *outcome;
        measure_gain(r, t->runners, rounds, &measured);
        bool is_clear = own->ratio < clearly_faster && measured.least_gain > 1,
             was_clear = *winner != t->runners;
        if (is_clear == was_clear ? measured.gain > outcome->gain : is_clear) {
            *outcome = measured;
            *winner = is_clear ? r : t->runners;
        }
    }
    outcome->seconds = median_of(*winner, NULL, rounds);
    return FPJIT_OK;
}

/* The other products' schedules are not known here, so they count at this one's peak. */
static void measure_limits(tuner *t, const runner *winner, fpjit_candidate *outcome)
{
    const schedule_space *space = t->job.kernel->back_end->schedules;
    const gemm_case *product = &t->searches[t->product].product;
    outcome->reading_seconds = tune_bench_time_reading(t->bench);
    if (space->peak)
        outcome->arithmetic_seconds =
            t->operations / 2 / product->threads /
            space->peak(product, &order_of(t)->schedules[winner->candidate]);
}

static fpjit_status tune_product(tuner *t, double deadline, fpjit_error *error)
{
    runner *winner = t->runners;
    double seconds = 0, share = deadline - monotonic_seconds();
    t->runners[0] = (runner){0};
    t->runner_count = 1;
    add_standing(t, winner);
    TRY(enter(t, winner, error));
    TRY(tune_bench_time(t->bench, winner->kernel, &seconds, error));
    tune_order_learn(order_of(t), 0, 1);
    report(t, winner, (fpjit_candidate){.seconds = seconds});

    double search_end =
        deadline - fmax(final_share * share, fmin(FINALISTS * FEWEST_ROUNDS * seconds, share / 2));
    for (int next = 0; !t->is_stopped && monotonic_seconds() + 3 * seconds < search_end &&
                       (next = tune_order_next(order_of(t))) >= 0;)
        TRY(try_candidate(t, next, search_end, error));
    if (t->is_stopped)
        winner = find_leader(t);
    fpjit_candidate outcome = {.seconds = seconds * slowness_of(t, winner),
                               .is_winner = true,
                               .is_recorded = has_compared(t),
                               .tried_count = (size_t)t->searches[t->product].tried,
                               .schedule_count = (size_t)order_of(t)->count};
    if (!t->is_stopped && (t->runner_count > 1 || t->job.hints.schedule))
        TRY(race_finalists(t, deadline, &winner, &outcome, error));
    outcome.arithmetic = fpjit_kernel_arithmetic(winner->kernel, t->product);
    measure_limits(t, winner, &outcome);
    report(t, winner, outcome);
    report_ranking(t, winner, outcome);
    if (!has_compared(t))
        return FPJIT_OK;
    fpjit_error reason;
    if (tuning_record(t->job.context, t->searches[t->product].key,
                      schedule_spell(&order_of(t)->schedules[winner->candidate]).text,
                      &reason) != FPJIT_OK)
        t->unsaved = reason;
    return FPJIT_OK;
}

static fpjit_status tune_products(tuner *t, fpjit_error *error)
{
    TRY(tune_bench_create(&t->job, t->wants_cold_inputs, &t->bench, error));
    fpjit_status status = FPJIT_OK;
    for (; t->product < t->product_count && status == FPJIT_OK && !t->is_stopped; t->product++) {
        double now = monotonic_seconds(), left = t->start + t->options.budget_seconds - now;
        status = tune_product(t, now + left / (double)(t->product_count - t->product), error);
        for (int i = 0; i < t->runner_count; i++)
            fpjit_kernel_free(t->runners[i].kernel);
        for (int i = 0; i < t->searches[t->product].tried; i++)
            free(t->searches[t->product].standings[i].failure);
    }
    if (status == FPJIT_OK && t->unsaved.status != FPJIT_OK)
        return FAIL(error, t->unsaved.status, "%s", t->unsaved.message);
    return status;
}

fpjit_status fpjit_tune(fpjit_context *context, const fpjit_graph *graph,
                        const fpjit_tune_options *options, fpjit_error *error)
{
    tuner t = {0};
    TRY(sized_read(&t.options, sizeof t.options, options, "fpjit_tune_options", error));
    t.host_mode = library_float_mode_enter();
    t.start = monotonic_seconds();
    fpjit_status status = FPJIT_OK;
    if (t.options.budget_seconds == 0)
        t.options.budget_seconds = 10;
    if (!(t.options.budget_seconds > 0))
        status = FAIL_ARGUMENT(error, "the budget must be a positive number of seconds");
    if (status == FPJIT_OK)
        status = tuner_open(&t, context, graph, t.options.prepare, survey_products, error);
    if (status == FPJIT_OK)
        status = tune_products(&t, error);
    tuner_close(&t);
    return status;
}
