/* Statuses with messages, and the checks that every public call makes. */
#ifndef FPJIT_BASE_ERROR_H
#define FPJIT_BASE_ERROR_H

#include "fpjit.h"

#include <string.h>

#define PRINTF_LIKE(format_index, first) __attribute__((format(printf, format_index, first)))

void error_write(fpjit_error *error, fpjit_status status, const char *pattern, ...)
    PRINTF_LIKE(3, 4);

/* A macro, so that the compiler and the analyzer see which status comes back. */
#define FAIL(error, status, ...) (error_write(error, status, __VA_ARGS__), status)
#define FAIL_ARGUMENT(error, ...) FAIL(error, FPJIT_ERROR_ARGUMENT, __VA_ARGS__)
#define FAIL_MEMORY(error) FAIL(error, FPJIT_ERROR_MEMORY, "out of memory")

#define TRY(call)                    \
    do {                             \
        fpjit_status tried = (call); \
        if (tried != FPJIT_OK)       \
            return tried;            \
    } while (0)

#define REQUIRE(pointer, error)                                  \
    do {                                                         \
        if (!(pointer))                                          \
            return FAIL_ARGUMENT(error, "%s is NULL", #pointer); \
    } while (0)

/* Adds the text of an errno, and leaves that number in errno. */
void error_of_system(fpjit_error *error, int number, const char *pattern, ...) PRINTF_LIKE(3, 4);
/* These put "context: " before the message, or advice after it. */
void error_prefix(fpjit_error *error, const char *pattern, ...) PRINTF_LIKE(2, 3);
void error_advise(fpjit_error *error, const char *advice);
/* Copies an error to a caller's, which may be NULL. */
fpjit_status error_hand_over(const fpjit_error *cause, fpjit_error *error);

/* The same, for a function that tells of failure by returning false. */
#define REFUSE_AS(error, ...) (error_write(error, __VA_ARGS__), false)
#define REFUSE(error, ...) REFUSE_AS(error, FPJIT_ERROR_ARGUMENT, __VA_ARGS__)
#define REFUSE_MEMORY(error) (FAIL_MEMORY(error) == FPJIT_OK)
#define REFUSE_SYSTEM(error, ...) (error_of_system(error, __VA_ARGS__), false)
#define REFUSE_IN(error, ...) (error_prefix(error, __VA_ARGS__), false)
#define REFUSE_WITH_ADVICE(error, advice) (error_advise(error, advice), false)

fpjit_status sized_read_other_size(void *ours, size_t our_size, const void *theirs,
                                   const char *name, fpjit_error *error);

/* Copies a caller's struct that starts with its size. NULL and missing fields read as zero. */
static inline fpjit_status sized_read(void *ours, size_t our_size, const void *theirs,
                                      const char *name, fpjit_error *error)
{
    if (!theirs || memcmp(theirs, &our_size, sizeof our_size) != 0)
        return sized_read_other_size(ours, our_size, theirs, name, error);
    memcpy(ours, theirs, our_size);
    return FPJIT_OK;
}

/* Fills as much of a caller's struct as both sides know. */
fpjit_status sized_write(void *theirs, const void *ours, size_t our_size, const char *name,
                         fpjit_error *error);

#endif
