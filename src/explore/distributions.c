/* The named distributions. Each turns two uniform numbers in (0, 1) into one sample. */
#include "explore/sweep.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double usual_freedom = 4;

/* Box and Muller's method. */
static double normal(double u, double v, double freedom)
{
    (void)freedom;
    return sqrt(-2 * log(u)) * cos(2 * M_PI * v);
}

static double uniform(double u, double v, double freedom)
{
    (void)v, (void)freedom;
    return 2 * u - 1;
}

static double laplace(double u, double v, double freedom)
{
    (void)freedom;
    return log(u / v);
}

static double lognormal(double u, double v, double freedom)
{
    return exp(normal(u, v, freedom));
}

/* Bailey's method. */
static double student_t(double u, double v, double freedom)
{
    return sqrt(freedom * expm1(-2 * log(u) / freedom)) * cos(2 * M_PI * v);
}

typedef struct distribution {
    const char *name;
    double (*sample)(double u, double v, double freedom);
} distribution;

static const distribution distributions[] = {{"normal", normal},       {"uniform", uniform},
                                             {"laplace", laplace},     {"lognormal", lognormal},
                                             {"student-t", student_t}, {NULL}};

static const distribution *distribution_named(const char *name)
{
    size_t length = strcspn(name, ":");
    for (const distribution *d = distributions; d->name; d++)
        if (strlen(d->name) == length && memcmp(d->name, name, length) == 0)
            return d;
    return NULL;
}

bool fpjit_is_distribution(const char *name)
{
    return name && distribution_named(name);
}

bool distribution_fill(const char *name, float *values, size_t count, fpjit_error *error)
{
    const distribution *d = distribution_named(name);
    if (!d)
        return REFUSE(error,
                      "'%.80s' is no distribution; the choices are normal, uniform, laplace, "
                      "lognormal, student-t and student-t:DF",
                      name);
    const char *parameter = strchr(name, ':');
    if (parameter && d->sample != student_t)
        return REFUSE(error, "the distribution %s takes no parameter", d->name);
    json_t *number = parameter ? json_loads(parameter + 1, JSON_DECODE_ANY, NULL) : NULL;
    double freedom = parameter ? json_number_value(number) : usual_freedom;
    json_decref(number);
    if (freedom < 1)
        return REFUSE(error, "student-t takes 1 or more degrees of freedom, as in student-t:3");
    /* POSIX fixes this generator, so every machine draws the same uniform numbers. */
    unsigned short state[3] = {0x330e, 1, 0};
    for (size_t i = 0; i < count; i++) {
        double u = erand48(state) + 0x1p-49, v = erand48(state) + 0x1p-49;
        values[i] = (float)d->sample(u, v, freedom);
    }
    return true;
}
