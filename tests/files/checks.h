/* Both use the caller's `error`. */
#ifndef FPJIT_TESTS_FILES_CHECKS_H
#define FPJIT_TESTS_FILES_CHECKS_H

#include <criterion/criterion.h>
#include <string.h>

#define OK(call) cr_assert_eq((call), FPJIT_OK, "%s", error.message)
#define FAILS(call, expected, saying)                                          \
    do {                                                                       \
        cr_assert_eq((call), expected, "%s", error.message);                   \
        cr_assert(strstr(error.message, saying) != NULL, "%s", error.message); \
    } while (0)

#endif
