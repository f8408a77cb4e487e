/* Text for people, and JSON for programs. */
#include "cli/cli.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The length of the character at `text` if it is valid UTF-8 and only shows itself; else 0. */
static size_t harmless_length(const unsigned char *text)
{
    if (text[0] < 0x80)
        return text[0] >= ' ' && text[0] != 0x7f;
    size_t length = text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : 2;
    uint32_t point = text[0] & (0xffU >> (length + 1));
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (text[i] & 0x3f);
    }
    static const uint32_t least[] = {0, 0, 0xa0, 0x800, 0x10000};
    bool is_valid = text[0] >= 0xc2 && text[0] <= 0xf4 && point >= least[length] &&
                    point <= 0x10ffff && (point < 0xd800 || point > 0xdfff);
    bool reorders = (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
    return is_valid && !reorders ? length : 0;
}

int print_text(FILE *stream, const char *text)
{
    int width = 0;
    for (const unsigned char *at = (const unsigned char *)text; *at;) {
        size_t length = harmless_length(at);
        if (length)
            fwrite(at, 1, length, stream);
        width += length ? 1 : fprintf(stream, "\\x%02x", *at);
        at += length ? length : 1;
    }
    return width;
}

void print_note(const char *pattern, ...)
{
    char message[1024];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(message, sizeof message, pattern, arguments);
    va_end(arguments);
    show_progress("", 0, 0);
    fputs("fpjit: ", stderr);
    print_text(stderr, message);
    fputc('\n', stderr);
}

short_text number_text(double number, bool is_f32)
{
    short_text out = {"nan"};
    for (int digits = 9; !isnan(number) && digits <= 17; digits++) {
        snprintf(out.text, sizeof out.text, "%.*g", digits, number);
        if (is_f32 || strtod(out.text, NULL) == number)
            break;
    }
    return out;
}

short_text code_text(uint64_t code, int bits)
{
    short_text out;
    snprintf(out.text, sizeof out.text, "0x%0*" PRIx64, (bits + 7) / 8 * 2, code);
    return out;
}

short_text shape_text(const shape *s)
{
    short_text out = {"scalar"};
    size_t length = 0;
    for (int i = 0; i < s->rank && length < sizeof out.text; i++)
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%" PRId64,
                                   i ? "x" : "", s->sizes[i]);
    return out;
}

json_t *json_number(double number)
{
    return isfinite(number) ? json_real(number) : json_string(number_text(number, false).text);
}

json_t *json_text(const char *text)
{
    json_t *plain = text ? json_string(text) : json_null();
    char *escaped = NULL;
    size_t length = 0;
    FILE *stream = plain || !text ? NULL : open_memstream(&escaped, &length);
    if (!stream)
        return plain;
    print_text(stream, text);
    fclose(stream);
    plain = json_string(escaped);
    free(escaped);
    return plain;
}

bool print_json(invocation *call, json_t *report)
{
    if (!report)
        return NO_MEMORY(&call->error);
    json_dumpf(report, stdout, JSON_INDENT(2) | JSON_ENSURE_ASCII);
    putchar('\n');
    json_decref(report);
    return true;
}

void show_progress(void *label, uint64_t done, uint64_t total)
{
    static int shown = -1;
    int percent = done < total ? (int)(100 * (double)done / (double)total) : -1;
    if (percent == shown || !isatty(STDERR_FILENO))
        return;
    shown = percent;
    fputs("\r\033[K", stderr);
    if (percent >= 0)
        fprintf(stderr, "%s: %d%%", (const char *)label, percent);
}
