/* A sweep for a terminal. */
#include "explore/sweep.h"

#include <inttypes.h>
#include <string.h>

/* So few candidates were chosen by hand, and each is of interest. */
enum { MOST_ALWAYS_LISTED = 24 };

static const char heading[] = "bits/value  SQNR dB  mean error  largest error  clipped  flushed  ";

static void print_figures(FILE *stream, const fpjit_loss *loss)
{
    figures f = figures_of(loss);
    fprintf(stream, "%10.3f  %7.2f  %10.3g  %13.3g  %6.2f%%  %6.2f%%  ", f.of[BITS], f.of[SQNR],
            f.of[MEAN_ERROR], f.of[LARGEST_ERROR], 100 * f.of[CLIPPED], 100 * f.of[FLUSHED]);
}

static const char *plural(size_t count)
{
    return count == 1 ? "" : "s";
}

static void print_candidates(FILE *stream, const summary *r, size_t finite_count)
{
    const fpjit_sweep *s = r->sweep;
    bool lists_all = r->options.lists_all || s->candidate_count <= MOST_ALWAYS_LISTED;
    fprintf(stream, "%zu candidate%s on %" PRIu64 " values in %zu tensor%s. %s\n\n%s%sspec\n",
            s->candidate_count, plural(s->candidate_count), r->ranking->total.values, finite_count,
            plural(finite_count),
            lists_all ? "A star marks the Pareto front." : "The Pareto front:",
            lists_all ? "  " : "", heading);
    for (const ranked *at = r->ranking; at < r->ranking + s->candidate_count; at++) {
        if (!lists_all && !at->is_on_front)
            continue;
        fputs(!lists_all ? "" : at->is_on_front ? "* " : "  ", stream);
        print_figures(stream, &at->total);
        fputs(label_of(s->candidates[at->candidate]).text, stream);
        if (at->kept_tensors)
            fprintf(stream, "  (keeps %zu tensor%s that it cannot rotate)", at->kept_tensors,
                    plural(at->kept_tensors));
        fputc('\n', stream);
    }
}

/* A line for each spec that it uses, by bits. The last is for the tensors that it keeps. */
static void print_plan(FILE *stream, const summary *r)
{
    const fpjit_sweep *s = r->sweep;
    fprintf(stream, "\nThe plan for %g bits per value:\n\n%stensors  spec\n", r->options.budget,
            heading);
    size_t all = 0;
    for (size_t place = 0; place <= s->candidate_count; place++) {
        size_t choice = place < s->candidate_count ? r->ranking[place].candidate : FPJIT_SWEEP_KEEP;
        size_t count = 0;
        fpjit_loss total = {0};
        for (size_t i = 0; i < s->tensor_count; i++) {
            if (r->choices[i] != choice || !tensor_is_finite(&s->tensors[i]))
                continue;
            fpjit_loss loss = planned_loss(r, i);
            loss_add_if_finite(&total, &loss);
            count++;
        }
        if (!count)
            continue;
        print_figures(stream, &total);
        fprintf(stream, "%7zu  %s\n", count,
                choice == FPJIT_SWEEP_KEEP ? "kept as it is"
                                           : label_of(s->candidates[choice]).text);
        all += count;
    }
    print_figures(stream, &r->planned);
    fprintf(stream, "%7zu  total\n", all);
}

static void print_omission(FILE *stream, const char *name, const char *reason)
{
    fputs("left out '", stream);
    print_text(stream, name);
    fputs("': ", stream);
    print_text(stream, reason);
    fputc('\n', stream);
}

void print_table(FILE *stream, const summary *r)
{
    const fpjit_sweep *s = r->sweep;
    size_t finite_count = 0;
    for (size_t i = 0; i < s->tensor_count; i++)
        finite_count += tensor_is_finite(&s->tensors[i]);
    if (finite_count)
        print_candidates(stream, r, finite_count);
    else
        fputs("No tensor is finite, so there are no figures.\n", stream);
    if (r->choices)
        print_plan(stream, r);
    if (finite_count)
        fputs("\nThis is a quick look at the weights. `fpjit rank` judges by a model's "
              "predictions.\n",
              stream);
    if (s->omission_count || finite_count < s->tensor_count)
        fputc('\n', stream);
    for (const swept_tensor *t = s->tensors; t < s->tensors + s->tensor_count; t++)
        if (!tensor_is_finite(t))
            print_omission(stream, t->name, not_finite_reason(t).text);
    for (size_t i = 0; i < s->omission_count; i++)
        if (!s->omissions[i].is_by_rule)
            print_omission(stream, s->omissions[i].name, s->omissions[i].reason);
    if (s->kept.count)
        fprintf(stream, "%s; --also PATTERN measures more\n", tally_line(&s->kept).text);
}
