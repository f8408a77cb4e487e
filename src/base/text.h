/* A string that grows in an arena. It always ends in a NUL once something was appended. */
#ifndef FPJIT_BASE_TEXT_H
#define FPJIT_BASE_TEXT_H

#include "base/arena.h"

#include <stdarg.h>

typedef struct text {
    arena *memory;
    char *data;
    size_t length, capacity;
} text;

void text_append(text *out, const char *pattern, ...) PRINTF_LIKE(2, 3);
void text_append_list(text *out, const char *pattern, va_list arguments) PRINTF_LIKE(2, 0);

const char *text_format(arena *memory, const char *pattern, ...) PRINTF_LIKE(2, 3);

/* A copy from malloc with a NUL after it, to hand to the caller of a public function. */
fpjit_status text_export(const void *data, size_t length, char **copy, fpjit_error *error);

#endif
