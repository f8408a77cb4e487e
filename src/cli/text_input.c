/* Reads files of text: programs and tuning tables. */
#include "cli/cli.h"

#include <stdlib.h>

char *read_text(invocation *call, const char *path, size_t *length)
{
    char *text = text_file_read(path, length, &call->error);
    if (!text)
        error_prefix(&call->error, "%s", path);
    return text;
}

fpjit_graph *read_program(invocation *call, const char *path)
{
    size_t length = 0;
    char *text = read_text(call, path, &length);
    fpjit_graph *graph = NULL;
    if (text && fpjit_graph_parse(text, length, &graph, &call->error) != FPJIT_OK)
        error_prefix(&call->error, "%s", path);
    free(text);
    return graph;
}
