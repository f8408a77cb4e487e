#include "ir/spec_words.h"

#include "base/numbers.h"
#include "ir/number_text.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define AS_SPELLING(name, spelling) spelling,
static const char *const key_names[] = {KEYS(AS_SPELLING) NULL};

static int word_index(const char *const *list, const char *word)
{
    for (int i = 0; list[i]; i++)
        if (strcmp(list[i], word) == 0)
            return i;
    return -1;
}

static fpjit_status choose(const char *what, const char *const *choices, const char *word,
                           int *chosen, fpjit_error *error)
{
    *chosen = word_index(choices, word);
    if (*chosen >= 0)
        return FPJIT_OK;
    char list[240] = "";
    for (int i = 0; choices[i]; i++)
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", i ? ", " : "",
                 choices[i]);
    return SPEC_FAIL(error, "unknown %s '%.40s'; the choices are %s", what, word, list);
}

fpjit_status words_choose(const words *given, int key, const char *what, const char *const *choices,
                          int *chosen, fpjit_error *error)
{
    return given->values[key] ? choose(what, choices, given->values[key], chosen, error) : FPJIT_OK;
}

fpjit_status words_integer(const words *given, int key, int least, int most, int *value,
                           fpjit_error *error)
{
    const char *word = given->values[key];
    if (!word)
        return FPJIT_OK;
    char *end = NULL;
    long number = strtol(word, &end, 10);
    if (end == word || *end || number < least || number > most)
        return SPEC_FAIL(error, "%s must be a whole number from %d to %d, not '%.40s'",
                         key_names[key], least, most, word);
    *value = (int)number;
    return FPJIT_OK;
}

bool word_matches(const char *word, const char *pattern, int64_t *numbers)
{
    for (; *pattern; pattern++) {
        if (*pattern != '#') {
            if (*word++ != *pattern)
                return false;
            continue;
        }
        if (*word < '0' || *word > '9')
            return false;
        for (*numbers = 0; *word >= '0' && *word <= '9'; word++)
            *numbers = min64(*numbers * 10 + (*word - '0'), LARGEST_BLOCK + INT64_C(1));
        numbers++;
    }
    return *word == '\0';
}

/* Ends the item at `*cursor` at the first comma outside brackets, and moves past it. */
static char *cut_item(char **cursor)
{
    char *item = *cursor;
    int depth = 0;
    for (char *c = item; *c; c++) {
        depth += (*c == '(') - (*c == ')');
        if (*c == ',' && depth == 0) {
            *c = '\0';
            *cursor = c + 1;
            return item;
        }
    }
    *cursor = NULL;
    return item;
}

fpjit_status words_split(char *source, words *out, fpjit_error *error)
{
    out->name = source;
    char *cursor = strchr(source, ':');
    if (cursor)
        *cursor++ = '\0';
    while (cursor) {
        char *item = cut_item(&cursor);
        char *value = strchr(item, '=');
        if (!value || value == item || !value[1])
            return SPEC_FAIL(error, "expected key=value, not '%.40s'", item);
        *value++ = '\0';
        int key = 0;
        TRY(choose("key", key_names, item, &key, error));
        if (out->values[key])
            return SPEC_FAIL(error, "the key '%s' is given twice", item);
        if (*value == '(' && value[strlen(value) - 1] == ')') {
            value[strlen(value) - 1] = '\0';
            value++;
        } else if (strchr(value, ':')) {
            return SPEC_FAIL(error, "a nested spec with keys needs brackets: %s=(%.40s)", item,
                             value);
        }
        out->values[key] = value;
    }
    return FPJIT_OK;
}

fpjit_status words_refuse(const words *given, int key, const char *reason, fpjit_error *error)
{
    if (!given->values[key])
        return FPJIT_OK;
    return SPEC_FAIL(error, "'%s' has no meaning here: %s", key_names[key], reason);
}

fpjit_status words_answer(const words *given, int key, uint8_t *is_yes, fpjit_error *error)
{
    static const char *const answers[] = {"yes", "no", NULL};
    char what[40];
    snprintf(what, sizeof what, "value of %s", key_names[key]);
    int answer = !*is_yes;
    TRY(words_choose(given, key, what, answers, &answer, error));
    *is_yes = answer == 0;
    return FPJIT_OK;
}

fpjit_status words_numbers(const words *given, int key, int most, float *numbers, int *count,
                           fpjit_error *error)
{
    char *cursor = given->values[key];
    for (int i = 0; cursor; *count = ++i) {
        const char *item = cut_item(&cursor);
        if (i == most)
            return SPEC_FAIL(error, "%s takes %d number%s at most", key_names[key], most,
                             most > 1 ? "s" : "");
        if (!number_parse(item, &numbers[i]) || (!isfinite(numbers[i]) && key != KEY_VALUES))
            return SPEC_FAIL(error, "%s: '%.40s' is not a finite number in f32's range",
                             key_names[key], item);
    }
    return FPJIT_OK;
}
