#include "cli/files/tensor_file.h"

#include <stdarg.h>
#include <stdio.h>

bool problem(fpjit_error *error, const char *pattern, ...)
{
    *error = (fpjit_error){.status = FPJIT_ERROR_SYSTEM};
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(error->message, sizeof error->message, pattern, arguments);
    va_end(arguments);
    return false;
}

bool problem_in(fpjit_error *error, const char *pattern, ...)
{
    char context[160];
    va_list arguments;
    va_start(arguments, pattern);
    int length = vsnprintf(context, sizeof context, pattern, arguments);
    va_end(arguments);
    fpjit_error cause = *error;
    return problem(error, "%s%s: %s", context, length >= (int)sizeof context ? "..." : "",
                   cause.message);
}
