/* From losses to figures, totals and the Pareto front. */
#include "explore/loss.h"
#include "explore/sweep.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define AS_KEY(name, key) [name] = (key),
const char *const figure_keys[FIGURE_COUNT] = {FIGURES(AS_KEY)};

figures figures_of(const fpjit_loss *loss)
{
    double values = loss->values ? (double)loss->values : NAN;
    double counted = loss->not_finite ? NAN : values;
    figures f = {{[BITS] = 8 * (double)loss->bytes / values,
                  [SQNR] = loss_sqnr(loss),
                  [MEAN_ERROR] = loss->error_sum / counted,
                  [RMS_ERROR] = sqrt(loss->noise / counted),
                  [LARGEST_ERROR] = loss->largest_error,
                  [CLIPPED] = (double)loss->clipped / counted,
                  [FLUSHED] = (double)loss->flushed / counted}};
    if (isnan(counted))
        f.of[SQNR] = f.of[LARGEST_ERROR] = NAN;
    return f;
}

void loss_add_if_finite(fpjit_loss *total, const fpjit_loss *more)
{
    if (!more->not_finite)
        loss_add(total, more);
}

fpjit_loss sweep_total(const fpjit_sweep *s, size_t candidate)
{
    fpjit_loss total = {sizeof total};
    for (size_t i = 0; i < s->tensor_count; i++)
        loss_add_if_finite(&total, &s->tensors[i].losses[candidate]);
    return total;
}

short_text not_finite_reason(const swept_tensor *t)
{
    short_text reason;
    uint64_t count = t->losses->not_finite;
    snprintf(reason.text, sizeof reason.text, "%" PRIu64 " of its values %s NaN or infinite", count,
             count == 1 ? "is" : "are");
    return reason;
}

bool noise_is_less(double noise, double other)
{
    return noise < other * (1 - 1e-9);
}

static double printed_bits(const fpjit_loss *loss)
{
    return loss->values ? round(figures_of(loss).of[BITS] / BITS_STEP) : 0;
}

static int by_bits_then_noise(const void *first, const void *second)
{
    const ranked *a = first, *b = second;
    if (printed_bits(&a->total) != printed_bits(&b->total))
        return printed_bits(&a->total) < printed_bits(&b->total) ? -1 : 1;
    /* As f32s, sums that differ only by their order all but always tie. */
    float x = (float)(a->total.noise / a->total.signal),
          y = (float)(b->total.noise / b->total.signal);
    if (x < y || y < x)
        return x < y ? -1 : 1;
    if (a->total.bytes != b->total.bytes)
        return a->total.bytes < b->total.bytes ? -1 : 1;
    return a->candidate < b->candidate ? -1 : 1;
}

static void rank_candidates(summary *r)
{
    const fpjit_sweep *s = r->sweep;
    for (size_t i = 0; i < s->candidate_count; i++) {
        r->ranking[i] = (ranked){i, sweep_total(s, i)};
        for (const swept_tensor *t = s->tensors; t < s->tensors + s->tensor_count; t++)
            r->ranking[i].kept_tensors += tensor_is_finite(t) && !candidate_fits(s, i, t);
    }
    qsort(r->ranking, s->candidate_count, sizeof *r->ranking, by_bits_then_noise);
    double least = INFINITY;
    for (ranked *at = r->ranking; at < r->ranking + s->candidate_count; at++) {
        at->is_on_front = at->total.values && noise_is_less(at->total.noise, least);
        least = at->is_on_front ? at->total.noise : least;
        r->front_count += at->is_on_front;
    }
}

fpjit_loss loss_if_kept(const swept_tensor *t, const fpjit_loss *any)
{
    return (fpjit_loss){any->size, any->values, t->own_bytes, any->not_finite, any->signal};
}

fpjit_loss planned_loss(const summary *r, size_t tensor)
{
    const swept_tensor *t = &r->sweep->tensors[tensor];
    size_t choice = r->choices[tensor];
    return choice == FPJIT_SWEEP_KEEP ? loss_if_kept(t, t->losses) : t->losses[choice];
}

bool summary_make(summary *made, fpjit_error *error)
{
    const fpjit_sweep *s = made->sweep;
    if (!sweep_check_measured(s, error))
        return false;
    made->ranking = calloc(s->candidate_count, sizeof *made->ranking);
    if (!made->ranking)
        return REFUSE_MEMORY(error);
    rank_candidates(made);
    if (made->options.budget == 0 && made->options.kind != FPJIT_REPORT_PLAN)
        return true;
    made->choices = calloc(s->tensor_count, sizeof *made->choices);
    if (!made->choices)
        return REFUSE_MEMORY(error);
    if (!plan_choose(s, made->options.budget, made->choices, error))
        return false;
    for (size_t i = 0; i < s->tensor_count; i++) {
        fpjit_loss loss = planned_loss(made, i);
        loss_add_if_finite(&made->planned, &loss);
    }
    return true;
}

void summary_free(summary *made)
{
    free(made->ranking);
    free(made->choices);
}
