/* Users' text is UTF-8, with or without a byte order mark. */
#ifndef FPJIT_BASE_UTF8_H
#define FPJIT_BASE_UTF8_H

#include "base/error.h"

/* The length of the mark that the text starts with, or 0. */
static inline size_t utf8_mark_length(const char *start, size_t length)
{
    return length >= 3 && memcmp(start, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
}

/* No text of ours has a zero byte, and all of them would in UTF-16. Other stray bytes do no harm in
 * a comment, and elsewhere each parser names them. */
static inline fpjit_status utf8_check(const char *start, size_t length, fpjit_status refusal,
                                      fpjit_error *error)
{
    const char *zero = length ? memchr(start, 0, length) : NULL;
    return zero ? FAIL(error, refusal,
                       "it is not UTF-8 text, since byte %zu is zero; if it is saved as UTF-16, "
                       "save it as UTF-8",
                       (size_t)(zero - start) + 1)
                : FPJIT_OK;
}

#endif
