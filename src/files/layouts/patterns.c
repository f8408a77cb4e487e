/* The regular expressions with which configs choose layers. */
#include "files/layouts/layout.h"

#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* Ample for a module's name, and it ends a pattern that would backtrack for ever. */
enum { MOST_STEPS = 100000 };

struct patterns {
    json_t *indexes; /* By a pattern's text. */
    pcre2_code **codes;
    pcre2_match_data *match;
    pcre2_match_context *limits;
};

static bool refuse_pattern(const char *pattern, int cause, fpjit_error *error)
{
    if (cause == PCRE2_ERROR_NOMEMORY || cause == PCRE2_ERROR_HEAP_FAILED)
        return REFUSE_MEMORY(error);
    PCRE2_UCHAR reason[120] = {0};
    pcre2_get_error_message(cause, reason, sizeof reason);
    return REFUSE(error, "the config's pattern '%.120s' fails: %s", pattern, (char *)reason);
}

static pcre2_code *compiled(patterns *all, const char *pattern, fpjit_error *error)
{
    const json_t *known = json_object_get(all->indexes, pattern);
    if (known)
        return all->codes[json_integer_value(known)];
    size_t count = json_object_size(all->indexes), place = 0;
    pcre2_code **codes = (pcre2_code **)realloc((void *)all->codes, (count + 1) * sizeof *codes);
    all->codes = codes ? codes : all->codes;
    int cause = PCRE2_ERROR_NOMEMORY;
    pcre2_code *code = codes ? pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                                             PCRE2_ANCHORED, &cause, &place, NULL)
                             : NULL;
    if (code && json_object_set_new(all->indexes, pattern, json_integer((json_int_t)count)) == 0)
        return codes[count] = code;
    refuse_pattern(pattern, code ? PCRE2_ERROR_NOMEMORY : cause, error);
    pcre2_code_free(code);
    return NULL;
}

bool pattern_matches(patterns **cache, const char *pattern, const char *name, bool *matches,
                     fpjit_error *error)
{
    if (!*cache) {
        *cache = malloc(sizeof **cache);
        if (*cache)
            **cache = (patterns){json_object(), NULL, pcre2_match_data_create(1, NULL),
                                 pcre2_match_context_create(NULL)};
    }
    patterns *all = *cache;
    if (!all || !all->indexes || !all->match || !all->limits)
        return REFUSE_MEMORY(error);
    const pcre2_code *code = compiled(all, pattern, error);
    if (!code)
        return false;
    pcre2_set_match_limit(all->limits, MOST_STEPS);
    int found =
        pcre2_match(code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0, all->match, all->limits);
    *matches = found >= 0;
    return *matches || found == PCRE2_ERROR_NOMATCH || refuse_pattern(pattern, found, error);
}

void patterns_free(patterns *cache)
{
    if (!cache)
        return;
    for (size_t i = 0; i < json_object_size(cache->indexes); i++)
        pcre2_code_free(cache->codes[i]);
    json_decref(cache->indexes);
    free((void *)cache->codes);
    pcre2_match_data_free(cache->match);
    pcre2_match_context_free(cache->limits);
    free(cache);
}
