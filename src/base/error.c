#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* No struct of ours will grow past this, so a larger size was never set. */
enum { LARGEST_STRUCT = 4096 };

void error_write(fpjit_error *error, fpjit_status status, const char *pattern, ...)
{
    if (!error)
        return;
    error->status = status;
    error->line = error->column = 0;
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(error->message, sizeof error->message, pattern, arguments);
    va_end(arguments);
}

void error_prefix(fpjit_error *error, const char *pattern, ...)
{
    if (!error)
        return;
    char context[200];
    va_list arguments;
    va_start(arguments, pattern);
    int length = vsnprintf(context, sizeof context, pattern, arguments);
    va_end(arguments);

    fpjit_error old = *error;
    error_write(error, old.status, "%s%s: %s", context, length >= (int)sizeof context ? "..." : "",
                old.message);
    error->line = old.line;
    error->column = old.column;
}

void error_of_system(fpjit_error *error, int number, const char *pattern, ...)
{
    char action[400];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(action, sizeof action, pattern, arguments);
    va_end(arguments);
    error_write(error, number == ENOMEM ? FPJIT_ERROR_MEMORY : FPJIT_ERROR_SYSTEM, "%s: %s", action,
                strerror(number));
    errno = number;
}

void error_advise(fpjit_error *error, const char *advice)
{
    /* A long spec in the message must not push the advice out. */
    fpjit_error cause = *error;
    int room = (int)(sizeof cause.message - 1 - strlen(advice));
    error_write(error, cause.status, "%.*s%s", room, cause.message, advice);
}

fpjit_status error_hand_over(const fpjit_error *cause, fpjit_error *error)
{
    if (error)
        *error = *cause;
    return cause->status;
}

static fpjit_status size_of(const void *theirs, const char *name, size_t *size, fpjit_error *error)
{
    memcpy(size, theirs, sizeof *size);
    if (*size <= sizeof *size || *size > LARGEST_STRUCT || *size % sizeof *size != 0)
        return FAIL_ARGUMENT(error, "the size field is %zu; set it to sizeof(%s)", *size, name);
    return FPJIT_OK;
}

fpjit_status sized_read_other_size(void *ours, size_t our_size, const void *theirs,
                                   const char *name, fpjit_error *error)
{
    size_t size = 0;
    if (theirs)
        TRY(size_of(theirs, name, &size, error));
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i])
            return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                        "%s sets a field that fpjit " FPJIT_VERSION " does not have", name);
    if (size < our_size)
        memset(ours, 0, our_size);
    if (size)
        memcpy(ours, theirs, size < our_size ? size : our_size);
    return FPJIT_OK;
}

fpjit_status sized_write(void *theirs, const void *ours, size_t our_size, const char *name,
                         fpjit_error *error)
{
    if (!theirs)
        return FAIL_ARGUMENT(error, "the %s is NULL", name);
    size_t size = 0;
    TRY(size_of(theirs, name, &size, error));
    memset(theirs, 0, size);
    memcpy(theirs, ours, size < our_size ? size : our_size);
    memcpy(theirs, &size, sizeof size);
    return FPJIT_OK;
}
