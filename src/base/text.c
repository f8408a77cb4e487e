#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void text_append_list(text *out, const char *pattern, va_list arguments)
{
    va_list again;
    va_copy(again, arguments);
    size_t room = out->capacity - out->length;
    size_t added = (size_t)vsnprintf(room ? out->data + out->length : NULL, room, pattern, again);
    va_end(again);

    if (added >= room) {
        out->capacity = out->capacity + out->length + added + 1;
        char *larger = ARENA_NEW(out->memory, char, out->capacity);
        if (out->length)
            memcpy(larger, out->data, out->length);
        out->data = larger;
        vsnprintf(out->data + out->length, added + 1, pattern, arguments);
    }
    out->length += added;
}

void text_append(text *out, const char *pattern, ...)
{
    va_list arguments;
    va_start(arguments, pattern);
    text_append_list(out, pattern, arguments);
    va_end(arguments);
}

const char *text_format(arena *memory, const char *pattern, ...)
{
    text out = {.memory = memory};
    va_list arguments;
    va_start(arguments, pattern);
    text_append_list(&out, pattern, arguments);
    va_end(arguments);
    return out.data;
}

fpjit_status text_export(const void *data, size_t length, char **copy, fpjit_error *error)
{
    *copy = malloc(length + 1);
    if (!*copy)
        return FAIL_MEMORY(error);
    memcpy(*copy, data, length);
    (*copy)[length] = '\0';
    return FPJIT_OK;
}

void fpjit_free(void *memory)
{
    free(memory);
}
