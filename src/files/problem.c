#include "files/tensor_file.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool problem_of(fpjit_error *error, fpjit_status status, const char *pattern, ...)
{
    *error = (fpjit_error){.status = status};
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(error->message, sizeof error->message, pattern, arguments);
    va_end(arguments);
    return false;
}

bool problem_of_system(fpjit_error *error, int number, const char *pattern, ...)
{
    char action[400];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(action, sizeof action, pattern, arguments);
    va_end(arguments);
    problem_of(error, number == ENOMEM ? FPJIT_ERROR_MEMORY : FPJIT_ERROR_SYSTEM, "%s: %s", action,
               strerror(number));
    errno = number;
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
    return problem_of(error, cause.status, "%s%s: %s", context,
                      length >= (int)sizeof context ? "..." : "", cause.message);
}

bool problem_advise(fpjit_error *error, const char *advice)
{
    /* A long spec in the message must not push the advice out. */
    fpjit_error cause = *error;
    int room = (int)(sizeof cause.message - 1 - strlen(advice));
    return problem_of(error, cause.status, "%.*s%s", room, cause.message, advice);
}

fpjit_status problem_status(const fpjit_error *cause, fpjit_error *error)
{
    if (error)
        *error = *cause;
    return cause->status;
}
