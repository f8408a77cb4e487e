#include "tune/standings.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static int fastest_first(const void *a, const void *b)
{
    double x = ((const standing *)a)->slowness, y = ((const standing *)b)->slowness;
    return (x > y) - (x < y);
}

void standings_rank(standing *all, int count, int winning_candidate)
{
    int winner = 0;
    for (int i = 0; i < count; i++) {
        all[i].slowness = all[i].failure ? INFINITY
                          : i            ? all[i].ratio * all[all[i].rival].slowness
                                         : 1;
        winner = all[i].candidate == winning_candidate ? i : winner;
    }
    standing first = all[winner];
    all[winner] = all[0];
    all[0] = first;
    for (int i = 0; i < count; i++)
        all[i].slowness /= first.slowness;
    qsort(all + 1, (size_t)count - 1, sizeof *all, fastest_first);
}

static void describe_gain(const fpjit_candidate *c, char *words, size_t room)
{
    if (c->gain == 0)
        snprintf(words, room, "not measured, since no final race was run");
    else
        snprintf(words, room, "%s%.2f x the heuristic's speed (95%% interval: %.2f to %.2f)",
                 c->is_heuristic ? "none that is certain; the best other schedule ran at " : "",
                 c->gain, c->least_gain, c->most_gain);
}

void standings_summarize(const fpjit_candidate *c, char *words, size_t room)
{
    char gain[160], share[160] = "not measured on this device";
    describe_gain(c, gain, sizeof gain);
    double limit = fmax(c->reading_seconds, c->arithmetic_seconds);
    if (limit > 0)
        snprintf(share, sizeof share, "%.0f%% of the speed of %s, which takes %.3g ms",
                 100 * limit / c->seconds,
                 limit == c->reading_seconds ? "only reading the inputs"
                                             : "the multiplications alone",
                 1e3 * limit);
    snprintf(words, room,
             "gain        %s\nlimit       %s\ntried       %zu of %zu schedules\narithmetic  %s\n",
             gain, share, c->tried_count, c->schedule_count, c->arithmetic);
}
