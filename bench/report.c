/* The lines of a report, and the checks that end it early. */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>

static const char *filter = "";
static int met, missed;

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median_of(double *samples, int count)
{
    qsort(samples, (size_t)count, sizeof *samples, ascending);
    return samples[count / 2];
}

void select_rows(const char *words)
{
    filter = words;
}

bool is_selected(const char *label)
{
    return strstr(label, filter) != NULL;
}

void print_heading(const char *title, const char *yardstick, bool has_threads)
{
    printf("\n%-58s %7s %10s %10s %6s  %s\n", title, has_threads ? "threads" : "", "fpjit ms",
           yardstick, "ratio", "must reach");
}

static const char *judge(bool is_met)
{
    met += is_met;
    missed += !is_met;
    return is_met ? "met" : "MISSED";
}

void print_ratio(const char *label, int threads, double our_seconds, double their_seconds,
                 double target)
{
    double ratio = their_seconds / our_seconds;
    printf("%-58s %7.0d %10.3f %10.3f %6.2f", label, threads, 1e3 * our_seconds,
           1e3 * their_seconds, ratio);
    if (target > 0)
        printf("  %.2f %s", target, judge(ratio >= target));
    printf("\n");
    fflush(stdout);
}

void print_time(const char *label, double seconds, double limit_seconds)
{
    bool is_short = limit_seconds < 1e-3;
    double scale = is_short ? 1e6 : 1e3;
    const char *unit = is_short ? "us" : "ms";
    printf("%-58s %10.2f %s  at most %g %s %s\n", label, scale * seconds, unit,
           scale * limit_seconds, unit, judge(seconds <= limit_seconds));
    fflush(stdout);
}

void insist(verdict result, const char *label)
{
    if (!result)
        return;
    fprintf(stderr, "%s: %s\n", label, result);
    exit(1);
}

void insist_ok(fpjit_status status, const fpjit_error *error)
{
    insist(status == FPJIT_OK ? NULL : error->message, "fpjit-bench");
}

void print_totals(void)
{
    printf("\ntargets met: %d, missed: %d\n", met, missed);
}
