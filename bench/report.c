/* The lines of a report, and the checks that end it early. */
#include "bench.h"

#include <regex.h>
#include <stdio.h>
#include <stdlib.h>

static regex_t filter;
static bool has_filter;
static char heading[200];
static int rows, met, missed;

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median_of(double *samples, int count)
{
    qsort(samples, (size_t)count, sizeof *samples, ascending);
    return samples[count / 2];
}

void select_rows(const char *pattern)
{
    has_filter = true;
    if (regcomp(&filter, pattern, REG_EXTENDED | REG_NOSUB) != 0)
        insist("the filter is not a regular expression", pattern);
}

bool is_selected(const char *label)
{
    return !has_filter || regexec(&filter, label, 0, NULL, 0) == 0;
}

void print_heading(const char *title, const char *yardstick, bool has_threads)
{
    snprintf(heading, sizeof heading, "\n%-66s %7s %10s %10s %6s  %s\n", title,
             has_threads ? "threads" : "", "fpjit ms", yardstick, "ratio", "must reach");
}

static void begin_row(const char *label)
{
    printf("%s%-66s", heading, label);
    heading[0] = 0;
    rows++;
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
    int digits = target > 0 && target < 0.1 ? 4 : 2;
    begin_row(label);
    printf(" %7.0d %10.3f %10.3f %6.*f", threads, 1e3 * our_seconds, 1e3 * their_seconds, digits,
           ratio);
    if (target > 0)
        printf("  %.*f %s", digits, target, judge(ratio >= target));
    printf("\n");
    fflush(stdout);
}

void print_time(const char *label, double seconds, double limit_seconds)
{
    bool is_short = limit_seconds < 1e-3;
    double scale = is_short ? 1e6 : 1e3;
    const char *unit = is_short ? "us" : "ms";
    begin_row(label);
    printf(" %10.2f %s  at most %g %s %s\n", scale * seconds, unit, scale * limit_seconds, unit,
           judge(seconds <= limit_seconds));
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
    insist(rows ? NULL : "no row matches the filter", "fpjit-bench");
    printf("\ntargets met: %d, missed: %d\n", met, missed);
}
