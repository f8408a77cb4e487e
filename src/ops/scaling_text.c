/* A scaling state as text. docs/training.md gives the format. */
#include "ops/scaling.h"

#include "base/numbers.h"
#include "base/text.h"
#include "base/utf8.h"
#include "ir/number_text.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define HEADING "fpjit-scaling"
enum { FORMAT_VERSION = 1 };

typedef struct transcript {
    fpjit_scaling *state;
    arena memory;
    char **saved;
    const char *source;
    size_t length;
    char *rest;
} transcript;

static fpjit_status write_state(void *argument, fpjit_error *error)
{
    transcript *t = argument;
    const fpjit_scaling *state = t->state;
    float scale_inv = 0, *maxima = ARENA_NEW(&t->memory, float, (size_t)state->window);
    TRY(fpjit_scaling_read(state, NULL, &scale_inv, maxima, error));
    /* The place of a maximum that was dropped says how much of the warm-up is left. */
    if (state->finite_maxima < state->window && !state->is_as_saved)
        maxima[state->finite_maxima] = INFINITY;
    text out = {.memory = &t->memory};
    text_append(&out,
                HEADING " %d\nspec %s\nwindow %d\nmargin %d\nin_time %d\ncount %" PRIu64
                        "\nscale_inv %s\nmaxima",
                FORMAT_VERSION, fpjit_spec_text(state->spec), state->window, state->margin,
                !state->never_in_time, state->count, number_spell(scale_inv).text);
    for (int age = 0; age < state->window; age++)
        text_append(&out, " %s", number_spell(maxima[age]).text);
    text_append(&out, "\nend\n");
    return text_export(out.data, out.length, t->saved, error);
}

fpjit_status fpjit_scaling_save(const fpjit_scaling *state, char **saved, fpjit_error *error)
{
    REQUIRE(saved, error);
    *saved = NULL;
    REQUIRE(state, error);
    transcript t = {(fpjit_scaling *)state, .saved = saved};
    fpjit_status status = arena_guard(write_state, &t, error);
    arena_free(&t.memory);
    return status;
}

/* Empty at the end. */
static const char *next_word(transcript *t)
{
    const char *word = strtok_r(NULL, " \t\r\n", &t->rest);
    return word ? word : "";
}

static fpjit_status expect_word(transcript *t, const char *wanted, fpjit_error *error)
{
    const char *word = next_word(t);
    if (strcmp(word, wanted) == 0)
        return FPJIT_OK;
    return *word ? FAIL_ARGUMENT(error, "expected '%s', not '%.40s'",
                                 *wanted ? wanted : "nothing more", word)
                 : FAIL_ARGUMENT(error, "it is cut short before '%s'", wanted);
}

static fpjit_status read_integer(transcript *t, const char *key, int64_t least, int64_t most,
                                 int64_t *value, fpjit_error *error)
{
    TRY(expect_word(t, key, error));
    const char *word = next_word(t);
    char *end = NULL;
    errno = 0;
    *value = strtoll(word, &end, 10);
    if (end == word || *end || errno || *value < least || *value > most)
        return FAIL_ARGUMENT(
            error, "%s must be a whole number from %" PRId64 " to %" PRId64 ", not '%.40s'", key,
            least, most, word);
    return FPJIT_OK;
}

static fpjit_status read_numbers(transcript *t, fpjit_error *error)
{
    fpjit_scaling *state = t->state;
    float *scale_inv = &state->numbers[scaling_scale_slot(state->count)];
    TRY(expect_word(t, "scale_inv", error));
    uint32_t bits = number_parse(next_word(t), scale_inv) ? bits_of_float(*scale_inv) : 0;
    if (bits != 1 << 22 && (bits == 0 || bits > 254 << 23 || (bits & low_bits(23))))
        return FAIL_ARGUMENT(error, "scale_inv must be a power of two from 2^-127 to 2^127");
    TRY(expect_word(t, "maxima", error));
    for (int age = 0; age < state->window; age++) {
        float *maximum = &state->numbers[scaling_maximum_slot(state, age)];
        if (!number_parse(next_word(t), maximum) || bits_of_float(*maximum) >> 31)
            return FAIL_ARGUMENT(error, "maximum %d of %d is missing, or is no magnitude", age + 1,
                                 state->window);
        if (!isfinite(*maximum))
            state->finite_maxima = (int)min64(state->finite_maxima, age);
    }
    state->is_as_saved = true;
    TRY(expect_word(t, "end", error));
    return expect_word(t, "", error);
}

static fpjit_status read_state(void *argument, fpjit_error *error)
{
    transcript *t = argument;
    t->rest = memcpy(ARENA_NEW(&t->memory, char, t->length + 1), t->source, t->length);
    TRY(utf8_check(t->rest, t->length, FPJIT_ERROR_ARGUMENT, error));
    t->rest += utf8_mark_length(t->rest, t->length);
    int64_t version = 0, window = 0, margin = 0, in_time = 0, count = 0;
    TRY(read_integer(t, HEADING, 1, INT32_MAX, &version, error));
    if (version > FORMAT_VERSION)
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "its format is version %" PRId64 ", which needs a newer fpjit", version);
    TRY(expect_word(t, "spec", error));
    const char *written = next_word(t);
    TRY(read_integer(t, "window", 1, LONGEST_WINDOW, &window, error));
    TRY(read_integer(t, "margin", -WIDEST_MARGIN, WIDEST_MARGIN, &margin, error));
    TRY(read_integer(t, "in_time", 0, 1, &in_time, error));
    TRY(read_integer(t, "count", 0, INT64_MAX, &count, error));

    fpjit_spec *type = NULL;
    fpjit_scaling_options options = {sizeof options, (int)window, (int)margin, !in_time};
    TRY(fpjit_spec_parse(written, &type, error));
    fpjit_status status = fpjit_scaling_create(type, &options, &t->state, error);
    fpjit_spec_free(type);
    TRY(status);
    t->state->count = (uint64_t)count;
    return read_numbers(t, error);
}

fpjit_status fpjit_scaling_restore(const char *source, size_t length, fpjit_scaling **state,
                                   fpjit_error *error)
{
    REQUIRE(state, error);
    *state = NULL;
    REQUIRE(source, error);
    transcript t = {.source = source, .length = length};
    fpjit_status status = arena_guard(read_state, &t, error);
    arena_free(&t.memory);
    if (status == FPJIT_OK) {
        *state = t.state;
        return FPJIT_OK;
    }
    fpjit_scaling_free(t.state);
    error_prefix(error, "the saved state");
    return status;
}
