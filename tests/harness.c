#include "harness.h"

#include "codegen/cpu/target.h"

#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void assert_passes(verdict result, const char *subject)
{
    cr_assert(result == NULL, "%s: %s", subject, result);
}

void assert_ok(fpjit_status status, const fpjit_error *error)
{
    cr_assert(status == FPJIT_OK, "%s", error->message);
}

void assert_fails(fpjit_status status, const fpjit_error *error, fpjit_status expected,
                  const char *words)
{
    cr_assert(status != FPJIT_OK, "expected an error with \"%s\"", words);
    cr_assert(status == expected && error->status == expected && strstr(error->message, words),
              "expected status %d with \"%s\", not %d: %s", expected, words, status,
              error->message);
}

const char *tested_device(void)
{
    const char *name = getenv("FPJIT_TEST_DEVICE");
    return name && strcmp(name, "cuda") == 0 ? "cuda" : "cpu";
}

enum { EVERY_SHARE = -1 };

static bool is_sampled(void)
{
    return getenv("FPJIT_TEST_SAMPLE") != NULL;
}

#ifdef SANITIZED
static const bool is_sanitized = true;
#else
static const bool is_sanitized = false;
#endif

static bool cpu_runs(const char *name)
{
    const cpu_target *target = NULL;
    return cpu_target_find(name, &target, NULL) == FPJIT_OK && cpu_target_runs_here(target);
}

/* A better target that runs here may have all the code of this one. */
static bool is_covered(const char *target)
{
    return !getenv("FPJIT_TEST_CPU") &&
           ((strcmp(target, "x86-64-v4-vbmi") == 0 && cpu_runs("x86-64-v4-bf16")) ||
            (strcmp(target, "x86-64-v4-on-v3") == 0 && cpu_runs("x86-64-v4-vnni")));
}

static int count_cpu_targets(void)
{
    int count = 0;
    bool runs_here;
    for (size_t i = 0; fpjit_cpu_name(i, &runs_here); i++)
        count += runs_here && !is_covered(fpjit_cpu_name(i, NULL));
    return count;
}

/* A sanitizer sees no generated code, so in a sample it takes only the best target. */
static bool takes_target(int place, int share)
{
    if (!is_sampled())
        return true;
    if (is_sanitized || strcmp(tested_device(), "cuda") == 0 || getenv("FPJIT_TEST_CPU"))
        return place == 0 || (!is_sanitized && share == EVERY_SHARE);
    return share == EVERY_SHARE || place % SHARES == share ||
           (place == 0 && share >= count_cpu_targets());
}

static void on_targets(target_check *check, int argument, int share)
{
    fpjit_cuda_info cuda = {.size = sizeof cuda};
    fpjit_error error;
    bool on_gpus = strcmp(tested_device(), "cuda") == 0, runs_here = true;
    if (on_gpus)
        OK(fpjit_cuda_describe(&cuda, &error));
    const char *only = on_gpus ? NULL : getenv("FPJIT_TEST_CPU");
    int tried = 0, place = 0;
    for (int i = 0; on_gpus ? i < cuda.gpus : fpjit_cpu_name((size_t)i, &runs_here) != NULL; i++) {
        char gpu[32];
        snprintf(gpu, sizeof gpu, "cuda:%d", i);
        const char *target = on_gpus ? gpu : fpjit_cpu_name((size_t)i, NULL);
        if (!runs_here || is_covered(target) || (only && strcmp(target, only) != 0) ||
            !takes_target(place++, share))
            continue;
        fpjit_context *context = must_create_context(target, 3);
        check(context, target, argument);
        fpjit_context_free(context);
        tried++;
    }
    cr_assert_gt(tried, 0);
}

void on_each_target(target_check *check, int argument)
{
    on_targets(check, argument, EVERY_SHARE);
}

void on_targets_of_share(target_check *check, int share)
{
    int taken = is_sanitized || strcmp(tested_device(), "cuda") == 0 ? 1 : SHARES;
    if (is_sampled() && share >= taken)
        cr_skip_test("FPJIT_TEST_SAMPLE leaves this share out");
    on_targets(check, share, share);
}

fpjit_tensor tensor_on(const char *written, int64_t rows, int64_t columns, const void *codes,
                       const void *scales)
{
    fpjit_tensor t;
    fpjit_error error;
    OK(fpjit_tensor_describe(&t, sizeof t, spec_named(written), rows, columns, &error));
    t.codes.data = (void *)codes;
    t.scales.data = t.spec->value.scaled ? (void *)scales : NULL;
    return t;
}

fpjit_tensor tensor_new(const char *written, int64_t rows, int64_t columns)
{
    fpjit_tensor t;
    fpjit_error error;
    OK(fpjit_tensor_allocate(&t, sizeof t, spec_named(written), rows, columns, &error));
    return t;
}

fpjit_tensor tensor_normal(dice *d, int64_t rows, int64_t columns)
{
    fpjit_tensor t = tensor_new("f32", rows, columns);
    for (int64_t i = 0; i < rows * columns; i++)
        ((float *)t.codes.data)[i] = (float)roll_normal(d);
    return t;
}

matrix tensor_matrix(const fpjit_tensor *t)
{
    return placed_read(&(placed){*t});
}

double *tensor_values(const fpjit_tensor *t)
{
    matrix m = tensor_matrix(t);
    double *values = matrix_values(&m, false);
    matrix_free(&m);
    return values;
}

verdict tensor_compare(const fpjit_tensor *actual, const fpjit_tensor *expected)
{
    matrix found = tensor_matrix(actual), wanted = tensor_matrix(expected);
    verdict result = matrix_compare(&found, &wanted);
    matrix_free(&found);
    matrix_free(&wanted);
    return result;
}

void expect_numbers(const double *actual, const double *expected, size_t count, const char *subject)
{
    for (size_t i = 0; i < count; i++)
        cr_expect(isnan(expected[i]) ? isnan(actual[i])
                                     : bits_of_double(actual[i]) == bits_of_double(expected[i]),
                  "%s: entry %zu is %a, not %a", subject, i, actual[i], expected[i]);
}

fpjit_context_info context_facts(fpjit_context *context)
{
    fpjit_context_info info = {.size = sizeof info};
    fpjit_error error;
    OK(fpjit_context_describe(context, &info, &error));
    return info;
}

static char scratch_directory[] = "/tmp/fpjit-test-XXXXXX";

void enter_scratch_directory(void)
{
    cr_assert(mkdtemp(scratch_directory) && chdir(scratch_directory) == 0);
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place)
{
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

void leave_scratch_directory(void)
{
    nftw(scratch_directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
