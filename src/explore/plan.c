/* A spec for each tensor within a budget: a multiple-choice knapsack, solved greedily.
 *
 * From each tensor's cheapest choice, it keeps taking the upgrade that removes most noise for each
 * byte, of those that still fit. Until the first that does not fit, that walks each tensor's convex
 * hull, and is the best plan of its size. */
#include "explore/sweep.h"

#include <math.h>
#include <stdlib.h>

typedef struct upgrade {
    size_t tensor, to;
    double gain; /* Of noise for each byte, or 0 if there is none. */
} upgrade;

typedef struct planner {
    const fpjit_sweep *sweep;
    uint64_t budget, spent; /* In bytes. */
    size_t *choices;
    upgrade *upgrades; /* The best of each tensor, as a heap with the leader first. */
} planner;

static upgrade best_upgrade(const planner *p, size_t tensor)
{
    const swept_tensor *t = &p->sweep->tensors[tensor];
    upgrade best = {tensor};
    if (!tensor_is_finite(t))
        return best;
    const fpjit_loss *now = &t->losses[p->choices[tensor]];
    for (size_t i = 0; i < p->sweep->candidate_count; i++) {
        const fpjit_loss *then = &t->losses[i];
        if (!noise_is_less(then->noise, now->noise) ||
            p->spent - now->bytes + then->bytes > p->budget)
            continue;
        double gain = then->bytes > now->bytes
                          ? (now->noise - then->noise) / (double)(then->bytes - now->bytes)
                          : INFINITY;
        if (noise_is_less(best.gain, gain))
            best = (upgrade){tensor, i, gain};
    }
    return best;
}

static fpjit_loss total_of(const planner *p)
{
    fpjit_loss total = {0};
    for (size_t i = 0; i < p->sweep->tensor_count; i++)
        loss_add_if_finite(&total, &p->sweep->tensors[i].losses[p->choices[i]]);
    return total;
}

static bool leads(upgrade a, upgrade b)
{
    return a.gain != b.gain ? a.gain > b.gain : a.tensor < b.tensor;
}

/* Puts an upgrade into the heap, at `place` or below. */
static void sink(const planner *p, size_t place, upgrade sinking)
{
    size_t count = p->sweep->tensor_count;
    for (size_t child = 2 * place + 1; child < count; child = 2 * place + 1) {
        child += child + 1 < count && leads(p->upgrades[child + 1], p->upgrades[child]);
        if (!leads(p->upgrades[child], sinking))
            break;
        p->upgrades[place] = p->upgrades[child];
        place = child;
    }
    p->upgrades[place] = sinking;
}

/* Returns the noise that is left. A stale upgrade is never too modest, so it is checked only when
 * it leads. */
static double spend_budget(planner *p)
{
    p->spent = total_of(p).bytes;
    for (size_t i = p->sweep->tensor_count; i-- > 0;)
        sink(p, i, best_upgrade(p, i));
    for (upgrade leader = p->upgrades[0]; leader.gain != 0; leader = p->upgrades[0]) {
        const fpjit_loss *losses = p->sweep->tensors[leader.tensor].losses;
        size_t *choice = &p->choices[leader.tensor];
        uint64_t spent = p->spent - losses[*choice].bytes + losses[leader.to].bytes;
        if (spent <= p->budget) {
            p->spent = spent;
            *choice = leader.to;
        }
        sink(p, 0, best_upgrade(p, leader.tensor));
    }
    return total_of(p).noise;
}

static bool choose_cheapest(planner *p, fpjit_error *error)
{
    for (size_t i = 0; i < p->sweep->tensor_count; i++) {
        const swept_tensor *t = &p->sweep->tensors[i];
        const fpjit_loss *best = NULL;
        for (const fpjit_loss *at = t->losses; at < t->losses + p->sweep->candidate_count; at++)
            if (isfinite(at->noise) &&
                (!best || at->bytes < best->bytes ||
                 (at->bytes == best->bytes && noise_is_less(at->noise, best->noise))))
                best = at;
        if (!best)
            return REFUSE(error, "every candidate overflows on '%.200s'", t->name);
        p->choices[i] = (size_t)(best - t->losses);
    }
    return true;
}

/* Greed can strand a large tensor, so the best single spec is a second start. */
static void try_best_single(const planner *p, double noise, size_t *spare)
{
    const fpjit_sweep *s = p->sweep;
    size_t best = 0;
    double least = INFINITY;
    for (size_t i = 0; i < s->candidate_count; i++) {
        fpjit_loss total = sweep_total(s, i);
        if (total.bytes <= p->budget && noise_is_less(total.noise, least)) {
            best = i;
            least = total.noise;
        }
    }
    if (isinf(least))
        return;
    planner second = *p;
    second.choices = spare;
    for (size_t i = 0; i < s->tensor_count; i++)
        spare[i] = best;
    if (noise_is_less(spend_budget(&second), noise))
        memcpy(p->choices, spare, s->tensor_count * sizeof *spare);
}

static bool search(planner *p, double budget, size_t *spare, fpjit_error *error)
{
    if (!choose_cheapest(p, error))
        return false;
    fpjit_loss least = total_of(p);
    if (least.values == 0)
        return REFUSE(error, "there is nothing to plan: every tensor holds a NaN or an infinity");
    p->budget =
        (uint64_t)fmin((budget + BITS_STEP / 2) * (double)least.values / 8 * (1 - 1e-14), 0x1p62);
    if (least.bytes > p->budget)
        return REFUSE(error,
                      "a budget of %g bits per value is too small: the cheapest plan takes %.3f",
                      budget, round(figures_of(&least).of[BITS] / BITS_STEP) * BITS_STEP);
    try_best_single(p, spend_budget(p), spare);
    return true;
}

bool plan_choose(const fpjit_sweep *s, double budget, size_t *choices, fpjit_error *error)
{
    if (!(budget > 0) || isinf(budget))
        return REFUSE(error, "a plan needs a budget: a positive number of bits per value");
    planner p = {s, .choices = choices, .upgrades = calloc(s->tensor_count, sizeof *p.upgrades)};
    size_t *spare = calloc(s->tensor_count, sizeof *spare);
    bool done = p.upgrades && spare ? search(&p, budget, spare, error) : REFUSE_MEMORY(error);
    for (size_t i = 0; done && i < s->tensor_count; i++)
        if (!tensor_is_finite(&s->tensors[i]) || !candidate_fits(s, choices[i], &s->tensors[i]))
            choices[i] = FPJIT_SWEEP_KEEP;
    free(p.upgrades);
    free(spare);
    return done;
}

fpjit_status fpjit_sweep_plan(const fpjit_sweep *sweep, double budget, size_t *choices,
                              fpjit_error *error)
{
    REQUIRE(sweep, error);
    REQUIRE(choices, error);
    fpjit_error cause;
    return sweep_check_measured(sweep, &cause) && plan_choose(sweep, budget, choices, &cause)
               ? FPJIT_OK
               : error_hand_over(&cause, error);
}
