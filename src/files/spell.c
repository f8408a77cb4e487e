#include "files/spell.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

size_t harmless_length(const unsigned char *text)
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
                    point <= 0x10ffff && (point | 1) != 0xffff &&
                    (point < 0xd800 || point > 0xdfff);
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

static bool print_escaped(FILE *stream, const void *text, fpjit_error *error)
{
    (void)error;
    print_text(stream, text);
    return true;
}

json_t *json_text(const char *text)
{
    json_t *plain = text ? json_string(text) : json_null();
    char *escaped = NULL;
    if (plain || !print_to_memory(&escaped, print_escaped, text, &(fpjit_error){0}))
        return plain;
    plain = json_string(escaped);
    free(escaped);
    return plain;
}
