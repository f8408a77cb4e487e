#include "ir/accumulator.h"

#include "base/numbers.h"
#include "ir/spec_words.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

static const struct {
    const char *name;
    int group, bits, promote;
} presets[] = {{"b200-fp8", 16, 25, 32}, {"h100-fp8", 32, 13}, {"ada-fp8", 16, 13},
               {"h100-f16", 16, 25},     {"a100-f16", 8, 24},  {"v100-f16", 4, 23}};

static fpjit_status read_fused(const char *word, accumulator *out, fpjit_error *error)
{
    int64_t numbers[2] = {0};
    bool in_order = word_matches(word, "fused:group=#,bits=#", numbers);
    if (!in_order && !word_matches(word, "fused:bits=#,group=#", numbers))
        return SPEC_FAIL(error, "expected fused:group=G,bits=F, not '%.60s'", word);
    int64_t group = numbers[!in_order], bits = numbers[in_order];
    if (group < 1 || group > LARGEST_GROUP || bits < 1 || bits > MOST_FUSED_BITS)
        return SPEC_FAIL(error, "group must be from 1 to %d, and bits from 1 to %d", LARGEST_GROUP,
                         MOST_FUSED_BITS);
    *out = (accumulator){.kind = ACCUMULATE_FUSED, .group = (int)group, .bits = (int)bits};
    return FPJIT_OK;
}

/* A sum is rounded to odd in f64 first, which needs two bits below those of any midpoint. */
static bool has_short_midpoints(const value_table *table)
{
    for (int i = 1; table && i < table->ranks; i++) {
        float below = table_ranked(table, i - 1), above = table_ranked(table, i);
        if (below != 0 && above != 0 && fabsf(logbf(below) - logbf(above)) > 26)
            return false;
    }
    return true;
}

static fpjit_status check_format(const spec *type, fpjit_error *error)
{
    if (!spec_is_bare(type) || format_is_wide(&type->element))
        return SPEC_FAIL(error,
                         "its format has no block or rotation, and only f32's values, "
                         "unlike %.200s",
                         spec_spell(type).text);
    if (!has_short_midpoints(type->element.table))
        return SPEC_FAIL(error, "two neighbours in its table differ by a factor of over 2^26");
    return FPJIT_OK;
}

static fpjit_status read_format(const char *word, accumulator *out, fpjit_error *error)
{
    spec type;
    fpjit_status status = spec_parse(word, strlen(word), &type, error);
    if (status != FPJIT_OK) {
        error_prefix(error, "it is not default, fast, fused:group=G,bits=F, b200-fp8, h100-fp8, "
                            "ada-fp8, h100-f16, a100-f16 or v100-f16, nor a format");
        return status;
    }
    status = check_format(&type, error);
    if (status == FPJIT_OK)
        *out = (accumulator){type.element, ACCUMULATE_IN_FORMAT, 1};
    else
        spec_drop(&type);
    return status;
}

static fpjit_status read_word(const char *word, accumulator *out, fpjit_error *error)
{
    *out = (accumulator){.kind = strcmp(word, "fast") == 0 ? ACCUMULATE_FAST : ACCUMULATE_DEFAULT};
    if (out->kind == ACCUMULATE_FAST || strcmp(word, "default") == 0)
        return FPJIT_OK;
    for (size_t i = 0; i < COUNT_OF(presets); i++) {
        *out = (accumulator){.kind = ACCUMULATE_FUSED,
                             presets[i].group,
                             presets[i].bits,
                             .promote = presets[i].promote};
        if (strcmp(word, presets[i].name) == 0)
            return FPJIT_OK;
    }
    return strncmp(word, "fused", 5) == 0 ? read_fused(word, out, error)
                                          : read_format(word, out, error);
}

fpjit_status accumulator_parse(const char *source, size_t length, accumulator *out,
                               fpjit_error *error)
{
    char word[LONGEST_SPEC];
    int promote = out->promote;
    fpjit_status status = spec_clean(source, length, word, error);
    if (status == FPJIT_OK)
        status = read_word(word, out, error);
    if (status != FPJIT_OK)
        error_prefix(error, "the accumulator");
    out->promote = promote ? promote : out->promote;
    return status;
}

fpjit_status accumulator_read(const char *written, int promote, accumulator *out,
                              fpjit_error *error)
{
    *out = (accumulator){.promote = promote};
    return written ? accumulator_parse(written, strlen(written), out, error) : FPJIT_OK;
}

spec_text accumulator_spell(const accumulator *a)
{
    if (a->kind == ACCUMULATE_IN_FORMAT)
        return spec_spell(&(spec){.element = a->format});
    spec_text out;
    if (a->kind == ACCUMULATE_FUSED)
        snprintf(out.text, sizeof out.text, "fused:group=%d,bits=%d", a->group, a->bits);
    else
        snprintf(out.text, sizeof out.text, "%s", a->kind == ACCUMULATE_FAST ? "fast" : "default");
    return out;
}

static fpjit_status check_factor(const accumulator *a, const spec *type, fpjit_error *error)
{
    if (format_is_wide(&type->element))
        return FAIL(error, FPJIT_ERROR_GRAPH,
                    "a bit-defined accumulator takes only f32's values; cast the %s operand first",
                    spec_spell(type).text);
    if (a->kind == ACCUMULATE_FUSED && (type->element.kind != FORMAT_FLOAT || type->written))
        return FAIL(error, FPJIT_ERROR_GRAPH,
                    "a fused accumulator takes only float elements, not %.200s",
                    spec_spell(type).text);
    return FPJIT_OK;
}

fpjit_status accumulator_check(const accumulator *a, const spec *left, const spec *right,
                               fpjit_error *error)
{
    if (!accumulator_is_defined(a))
        return a->promote
                   ? FAIL(error, FPJIT_ERROR_GRAPH,
                          "promote needs a bit-defined accumulator: a format, or a fused one")
                   : FPJIT_OK;
    if (a->promote < 0 || a->promote % a->group != 0)
        return FAIL(error, FPJIT_ERROR_GRAPH,
                    "promote must be a positive multiple of the group, %d, not %d", a->group,
                    a->promote);
    TRY(check_factor(a, left, error));
    return check_factor(a, right, error);
}

fpjit_status accumulator_check_depth(const accumulator *a, const spec *left, const spec *right,
                                     int64_t depth, fpjit_error *error)
{
    bool cancel = accumulator_cancels_rotations(a, left, right);
    int64_t runs[2] = {cancel || !left->rotation ? left->block.columns : 0,
                       cancel || !right->rotation ? right->block.rows : 0};
    for (int side = 0; side < 2 && a->kind == ACCUMULATE_FUSED; side++)
        if (runs[side] && runs[side] < depth && (!a->promote || runs[side] % a->promote != 0))
            return FAIL(error, FPJIT_ERROR_SHAPE,
                        "the scales of the %s operand change every %" PRId64 " products, so a "
                        "fused accumulator needs a promote= that divides %" PRId64,
                        side ? "second" : "first", runs[side], runs[side]);
    return FPJIT_OK;
}

bool accumulator_cancels_rotations(const accumulator *a, const spec *left, const spec *right)
{
    return a->kind != ACCUMULATE_IN_FORMAT && left->rotation == right->rotation &&
           !left->rotates_down && right->rotates_down;
}
