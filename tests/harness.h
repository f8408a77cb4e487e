/* The Criterion side of the test support. */
#ifndef FPJIT_TESTS_HARNESS_H
#define FPJIT_TESTS_HARNESS_H

#include "support/support.h"

#include <criterion/criterion.h>

void assert_passes(verdict result, const char *subject);
void assert_ok(fpjit_status status, const fpjit_error *error);
void assert_fails(fpjit_status status, const fpjit_error *error, fpjit_status expected,
                  const char *words);

/* These use the caller's `error`. */
#define OK(call) assert_ok(call, &error)
#define FAILS(call, status, words) assert_fails(call, &error, status, words)

/* "cuda" if $FPJIT_TEST_DEVICE says so, else "cpu". One body of tests serves both back ends. */
const char *tested_device(void);
typedef void target_check(fpjit_context *context, const char *target, int argument);
/* Calls the check with a context for each GPU, or for each instruction set that this CPU runs, or
 * for the one in $FPJIT_TEST_CPU. */
void on_each_target(target_check *check, int argument);
/* Long work is cut in shares, so that Criterion can spread it over the cores. With
 * FPJIT_TEST_SAMPLE, the CPU targets divide the shares among them, and a GPU or a sanitized
 * build takes one. */
enum { SHARES = 4 };
void on_targets_of_share(target_check *check, int share);

#define TEST_SHARE(suite, name, check, share) \
    Test(suite, name##_##share)               \
    {                                         \
        on_targets_of_share(check, share);    \
    }

#define TEST_SHARES(suite, name, check) \
    TEST_SHARE(suite, name, check, 0)   \
    TEST_SHARE(suite, name, check, 1)   \
    TEST_SHARE(suite, name, check, 2)   \
    TEST_SHARE(suite, name, check, 3)

/* A dense tensor of the caller's memory. `scales` may be NULL, and serves a scaled spec only. */
fpjit_tensor tensor_on(const char *written, int64_t rows, int64_t columns, const void *codes,
                       const void *scales);
fpjit_tensor tensor_new(const char *written, int64_t rows, int64_t columns);
fpjit_tensor tensor_normal(dice *d, int64_t rows, int64_t columns);
/* These three read tensors in the host's memory, with none of the library's kernels. */
matrix tensor_matrix(const fpjit_tensor *t);
/* From malloc. */
double *tensor_values(const fpjit_tensor *t);
verdict tensor_compare(const fpjit_tensor *actual, const fpjit_tensor *expected);
/* The same bits, or both NaN. */
void expect_numbers(const double *actual, const double *expected, size_t count,
                    const char *subject);
fpjit_context_info context_facts(fpjit_context *context);

/* Each test is a process of its own, so it may change directory. */
void enter_scratch_directory(void);
void leave_scratch_directory(void);

#endif
