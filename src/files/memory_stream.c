/* Printing into memory. glibc's open_memstream drops text without an error if it cannot grow. */
#include "files/tensor_file.h"

#include <stdlib.h>
#include <string.h>

typedef struct growing_text {
    char *data;
    size_t length, room;
} growing_text;

static ssize_t append(void *cookie, const char *data, size_t length)
{
    growing_text *text = cookie;
    size_t needed = text->length + length + 1;
    if (needed > text->room) {
        char *grown = realloc(text->data, 2 * needed);
        if (!grown)
            return 0;
        text->data = grown;
        text->room = 2 * needed;
    }
    memcpy(text->data + text->length, data, length);
    text->length += length;
    text->data[text->length] = '\0';
    return (ssize_t)length;
}

bool print_to_memory(char **text, text_printer *print, const void *argument, fpjit_error *error)
{
    *text = NULL;
    growing_text printed = {calloc(1, 1), 0, 1};
    FILE *stream =
        printed.data ? fopencookie(&printed, "w", (cookie_io_functions_t){.write = append}) : NULL;
    if (!stream) {
        free(printed.data);
        return REFUSE_MEMORY(error);
    }
    bool done = print(stream, argument, error), is_whole = !ferror(stream);
    is_whole = fclose(stream) == 0 && is_whole;
    if (done && is_whole) {
        *text = printed.data;
        return true;
    }
    free(printed.data);
    return done && REFUSE_MEMORY(error);
}
