/* Reads files of text, however an editor saved them. */
#include "files/tensor_file.h"

#include <errno.h>
#include <iconv.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_TEXT = 64 << 20 };

static bool read_stream(FILE *stream, char **text, size_t *length, fpjit_error *error)
{
    *length = 0;
    for (size_t room = 1 << 14; room <= LONGEST_TEXT; room *= 4) {
        char *larger = realloc(*text, room);
        if (!larger)
            return NO_MEMORY(error);
        *text = larger;
        *length += fread(larger + *length, 1, room - *length, stream);
        if (*length < room)
            return !ferror(stream) || PROBLEM(error, "%s", strerror(errno));
    }
    return PROBLEM(error, "at over 64 MiB, it is too long for a file of text");
}

static bool read_all(const char *path, char **text, size_t *length, fpjit_error *error)
{
    bool is_standard_input = strcmp(path, "-") == 0;
    FILE *stream = is_standard_input ? stdin : fopen(path, "rbe");
    if (!stream)
        return errno == ENOMEM ? NO_MEMORY(error) : PROBLEM(error, "%s", strerror(errno));
    bool whole = read_stream(stream, text, length, error);
    if (!is_standard_input)
        fclose(stream);
    return whole;
}

/* PowerShell's redirection and Notepad's "Unicode" write UTF-16. */
static bool convert_utf16(char **text, size_t *length, fpjit_error *error)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return PROBLEM(error, "it is saved as UTF-16; save it as UTF-8");
    size_t left = *length, room = 2 * left;
    // NOLINTNEXTLINE(clang-analyzer-optin.taint.TaintedAlloc): read_stream has bounded the length.
    char *from = *text, *converted = malloc(room), *end = converted;
    if (converted)
        iconv(converter, &from, &left, &end, &room);
    iconv_close(converter);
    if (!converted)
        return NO_MEMORY(error);
    free(*text);
    *text = converted;
    *length = (size_t)(end - converted);
    return left == 0 || PROBLEM(error, "it starts as UTF-16, but is not; save it as UTF-8");
}

char *text_file_read(const char *path, size_t *length, fpjit_error *error)
{
    char *text = NULL;
    bool done = read_all(path, &text, length, error);
    if (done && *length >= 2 &&
        (memcmp(text, "\xff\xfe", 2) == 0 || memcmp(text, "\xfe\xff", 2) == 0))
        done = convert_utf16(&text, length, error);
    if (done)
        return text;
    free(text);
    return NULL;
}

/* Python's json module writes these words, and configs hold them. A zero takes the place of each.
 */
static void blank_out_not_finite(char *text, size_t length)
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
    size_t mark = length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    blank_out_not_finite(text, length);
    json_error_t reason;
    json_t *parsed = json_loadb(text + mark, length - mark, JSON_REJECT_DUPLICATES, &reason);
    free(text);
    if (json_is_object(parsed))
        return parsed;
    if (parsed)
        problem_of(error, FPJIT_ERROR_ARGUMENT, "it is a JSON list, not an object");
    else
        problem_of(error, FPJIT_ERROR_ARGUMENT, "it is not JSON: %s, on line %d", reason.text,
                   reason.line);
    json_decref(parsed);
    return NULL;
}
