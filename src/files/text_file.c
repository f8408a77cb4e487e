/* Reads files of text and of JSON. */
#include "files/tensor_file.h"

#include "base/utf8.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST_TEXT = 64 << 20 };

static bool read_stream(FILE *stream, char **text, size_t *length, fpjit_error *error)
{
    *length = 0;
    for (size_t room = 1 << 14; room <= LONGEST_TEXT; room *= 4) {
        char *larger = realloc(*text, room);
        if (!larger)
            return REFUSE_MEMORY(error);
        *text = larger;
        *length += fread(larger + *length, 1, room - *length, stream);
        if (*length < room)
            return !ferror(stream) || REFUSE(error, "%s", strerror(errno));
    }
    return REFUSE(error, "at over 64 MiB, it is too long for a file of text");
}

char *text_file_read(const char *path, size_t *length, fpjit_error *error)
{
    FILE *stream = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    char *text = NULL;
    bool done = stream            ? read_stream(stream, &text, length, error)
                : errno == ENOMEM ? REFUSE_MEMORY(error)
                                  : REFUSE(error, "%s", strerror(errno));
    if (stream && stream != stdin)
        fclose(stream);
    if (done && utf8_check(text, *length, FPJIT_ERROR_ARGUMENT, error) == FPJIT_OK)
        return text;
    free(text);
    return NULL;
}

void blank_out_not_finite(char *text, size_t length)
{
    static const char *const words[] = {"Infinity", "NaN"};
    bool is_quoted = false;
    for (size_t at = 0; at < length; at += is_quoted && text[at] == '\\' ? 2 : 1) {
        is_quoted ^= text[at] == '"';
        for (size_t i = 0; i < sizeof words / sizeof *words && !is_quoted; i++) {
            size_t letters = strlen(words[i]);
            if (letters <= length - at && memcmp(text + at, words[i], letters) == 0)
                memcpy(text + at, "0       ", letters);
        }
    }
}

json_t *json_file_read(const char *path, fpjit_error *error)
{
    size_t length = 0;
    char *text = text_file_read(path, &length, error);
    if (!text)
        return NULL;
    size_t mark = utf8_mark_length(text, length);
    blank_out_not_finite(text, length);
    json_error_t reason;
    json_t *parsed = json_loadb(text + mark, length - mark, JSON_REJECT_DUPLICATES, &reason);
    free(text);
    if (json_is_object(parsed))
        return parsed;
    if (parsed)
        error_write(error, FPJIT_ERROR_ARGUMENT, "it is a JSON list, not an object");
    else
        error_write(error, FPJIT_ERROR_ARGUMENT, "it is not JSON: %s, on line %d", reason.text,
                    reason.line);
    json_decref(parsed);
    return NULL;
}

bool json_beside(const tensor_file *file, const char *name, json_t **parsed, fpjit_error *error)
{
    char *path = path_beside(file->path, name);
    bool exists = path && access(path, F_OK) == 0;
    *parsed = exists ? json_file_read(path, error) : NULL;
    bool done = path ? !exists || *parsed || REFUSE_IN(error, "%s", path) : REFUSE_MEMORY(error);
    free(path);
    return done;
}
