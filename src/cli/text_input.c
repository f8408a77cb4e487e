/* Reads files of text: programs and tuning tables. */
#include "cli/cli.h"

#include <errno.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_TEXT = 16 << 20 };

static bool read_all(const char *path, char *text, size_t *length, fpjit_error *error)
{
    bool is_standard_input = strcmp(path, "-") == 0;
    FILE *stream = is_standard_input ? stdin : fopen(path, "rbe");
    if (!stream)
        return PROBLEM(error, "%s", strerror(errno));
    *length = fread(text, 1, LONGEST_TEXT, stream);
    bool whole = !ferror(stream) || PROBLEM(error, "%s", strerror(errno));
    if (!is_standard_input)
        fclose(stream);
    return whole && (*length < LONGEST_TEXT ||
                     PROBLEM(error, "at over 16 MiB, it is too long to be a program or a table"));
}

/* PowerShell's redirection and Notepad's "Unicode" write UTF-16. */
static bool convert_utf16(char *text, size_t *length, char *converted, fpjit_error *error)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return PROBLEM(error, "it is saved as UTF-16; save it as UTF-8");
    size_t left = *length, room = 2 * (size_t)LONGEST_TEXT;
    char *end = converted;
    iconv(converter, &text, &left, &end, &room);
    iconv_close(converter);
    *length = (size_t)(end - converted);
    return left == 0 || PROBLEM(error, "it starts as UTF-16, but is not; save it as UTF-8");
}

char *read_text(invocation *call, const char *path, size_t *length)
{
    char *text = malloc(3 * (size_t)LONGEST_TEXT);
    bool done = text ? read_all(path, text, length, &call->error) : NO_MEMORY(&call->error);
    if (done && *length >= 2 &&
        (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0)) {
        done = convert_utf16(text, length, text + LONGEST_TEXT, &call->error);
        if (done)
            memmove(text, text + LONGEST_TEXT, *length);
    }
    if (done)
        return text;
    problem_in(&call->error, "%s", path);
    free(text);
    return NULL;
}

fpjit_graph *read_program(invocation *call, const char *path)
{
    size_t length = 0;
    char *text = read_text(call, path, &length);
    fpjit_graph *graph = NULL;
    if (text && fpjit_graph_parse(text, length, &graph, &call->error) != FPJIT_OK)
        problem_in(&call->error, "%s", path);
    free(text);
    return graph;
}
