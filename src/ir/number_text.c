#include "ir/number_text.h"

#include "base/float_mode.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct host_settings {
    library_float_mode mode;
    locale_t theirs, ours;
} host_settings;

static host_settings settings_enter(void)
{
    /* The C locale is static in glibc and musl, so this does not allocate. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return (host_settings){library_float_mode_enter(), uselocale(plain), plain};
}

static void settings_leave(const host_settings *host)
{
    uselocale(host->theirs);
    if (host->ours)
        freelocale(host->ours);
    library_float_mode_leave(&host->mode);
}

number_text number_spell(float number)
{
    host_settings host = settings_enter();
    number_text out;
    for (int digits = 6; digits <= 9; digits++) {
        snprintf(out.text, sizeof out.text, "%.*g", digits, (double)number);
        if (strtof(out.text, NULL) == number)
            break;
    }
    settings_leave(&host);
    return out;
}

number_text wide_number_spell(double number)
{
    host_settings host = settings_enter();
    number_text out;
    for (int digits = 6; digits <= 17; digits++) {
        snprintf(out.text, sizeof out.text, "%.*g", digits, number);
        if (strtod(out.text, NULL) == number)
            break;
    }
    settings_leave(&host);
    return out;
}

/* An f32 is read as one, since going through an f64 would round it twice. */
static bool parse_as(bool is_wide, const char *word, double *wide, float *narrow)
{
    host_settings host = settings_enter();
    char *end = NULL;
    errno = 0;
    *wide = is_wide ? strtod(word, &end) : strtof(word, &end);
    bool out_of_range = errno == ERANGE && (isinf(*wide) || *wide == 0);
    if (isnan(*wide))
        *wide = NAN;
    if (!is_wide)
        *narrow = (float)*wide;
    settings_leave(&host);
    return end != word && *end == '\0' && !out_of_range;
}

bool wide_number_parse(const char *word, double *number, float *narrow)
{
    number_parse(word, narrow);
    return parse_as(true, word, number, narrow);
}

bool number_parse(const char *word, float *number)
{
    return parse_as(false, word, &(double){0}, number);
}
