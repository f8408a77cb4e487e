/* The keys of a spec string that say how values are rotated and scaled. */
#include "ir/spec_words.h"

#include "base/numbers.h"
#include "ir/number_text.h"

#include <math.h>

fpjit_status block_parse(const char *word, extent *block, fpjit_error *error)
{
    int64_t n[2] = {1, 1};
    if (strcmp(word, "row") == 0)
        *block = (extent){1, FPJIT_WHOLE};
    else if (strcmp(word, "col") == 0)
        *block = (extent){FPJIT_WHOLE, 1};
    else if (strcmp(word, "tensor") == 0)
        *block = (extent){FPJIT_WHOLE, FPJIT_WHOLE};
    else if (word_matches(word, "#x#", n))
        *block = (extent){n[0], n[1]};
    else if (word_matches(word, "#", n))
        *block = (extent){1, n[0]};
    else
        n[0] = 0;
    if (min64(n[0], n[1]) < 1 || max64(n[0], n[1]) > LARGEST_BLOCK)
        return SPEC_FAIL(error,
                         "unknown block '%.40s'; the choices are N, RxC, row, col, tensor, with "
                         "numbers from 1 to %d",
                         word, LARGEST_BLOCK);
    return FPJIT_OK;
}

static fpjit_status read_scale_format(char *source, format *scale, fpjit_error *error)
{
    words given = {0};
    fpjit_status status = words_read_element(source, &given, scale, error);
    /* A table is refused below. */
    interned_release(scale->table);
    scale->table = NULL;
    TRY(status);
    for (int key = KEY_ROTATE; key < KEY_COUNT; key++)
        TRY(words_refuse(&given, key, "a scale is not itself scaled", error));
    if ((scale->kind != FORMAT_FLOAT && scale->kind != FORMAT_POWER) || !format_has_nan(scale) ||
        format_is_wide(scale))
        return SPEC_FAIL(error, "it must be a float of up to 32 bits that has a NaN, such as e8m0, "
                                "e4m3, f16, f32 or (e3m2:nan=fn)");
    if (scale->round == ROUND_STOCHASTIC)
        return SPEC_FAIL(error, "it cannot be rounded stochastically");
    if (scale->overflow != OVERFLOW_SATURATE)
        TRY(words_refuse(&given, KEY_OVERFLOW, "scales always saturate", error));
    return FPJIT_OK;
}

static fpjit_status read_rotation(const words *given, spec *out, fpjit_error *error)
{
    const char *word = given->values[KEY_ROTATE];
    int64_t length = 0;
    if (!word)
        return FPJIT_OK;
    bool is_down = word_matches(word, "#x1", &length);
    if (!(is_down || word_matches(word, "#", &length) || word_matches(word, "1x#", &length)) ||
        length < 1 || length > LONGEST_ROTATION || (length & (length - 1)))
        return SPEC_FAIL(
            error, "rotate must be a power of two up to %d (or Nx1, for columns), not '%.40s'",
            LONGEST_ROTATION, word);
    out->rotation = length > 1 ? (int)length : 0;
    out->rotates_down = out->rotation && is_down;
    return FPJIT_OK;
}

/* Where a zero point or a tensor scale comes from. */
static const char *const origins[] = {"no", "yes", "supplied", NULL};

static fpjit_status read_rule_and_zeros(const words *given, spec *out, fpjit_error *error)
{
    enum { UNSAID = -1, NONE, CHOSEN, SUPPLIED };
    int zeros = UNSAID;
    TRY(words_choose(given, KEY_ZEROS, "value of zeros", origins, &zeros, error));
    if (zeros > NONE && out->element.kind != FORMAT_INTEGER)
        return words_refuse(given, KEY_ZEROS, "only integers have zero points", error);
    int rule = zeros == CHOSEN ? RULE_MINMAX : (int)format_default_rule(&out->scale);
    TRY(words_choose(given, KEY_RULE, "scale rule", scale_rule_names, &rule, error));
    out->searches = rule == RULE_MSE;
    if (out->searches &&
        (zeros == CHOSEN || (zeros == UNSAID && format_needs_zeros(&out->element))))
        rule = RULE_MINMAX;
    else if (out->searches)
        rule = (int)format_default_rule(&out->scale);
    if (zeros == CHOSEN && rule != RULE_MINMAX)
        return SPEC_FAIL(error,
                         "zeros=yes needs rule=minmax or mse, not %s; for zero points of your own, "
                         "write zeros=supplied",
                         scale_rule_names[rule]);
    out->rule = (scale_rule)rule;
    out->has_zeros = zeros == UNSAID ? rule == RULE_MINMAX : zeros != NONE;
    return FPJIT_OK;
}

static fpjit_status check_rule(const words *given, const spec *type, fpjit_error *error)
{
    const format *f = &type->element;
    if (type->rule == RULE_EVEN && f->kind != FORMAT_FLOAT && f->kind != FORMAT_POWER)
        return SPEC_FAIL(
            error,
            "rule=even needs a float format; the other choices are floor, fit, ceil, absmax, mse");
    if (type->rule != RULE_MINMAX)
        return FPJIT_OK;
    if (type->searches && f->bias != 0)
        return SPEC_FAIL(error, "zero points are chosen only for an integer with no bias");
    if (f->kind != FORMAT_INTEGER || f->bias != 0)
        return SPEC_FAIL(error, "rule=minmax needs an integer with no bias; the other choices are "
                                "floor, fit, ceil, absmax, mse");
    if (!type->has_zeros)
        return SPEC_FAIL(error, "rule=minmax always has zero points");
    return words_refuse(given, KEY_PEAK,
                        type->searches ? "chosen zero points use the integer's whole range"
                                       : "rule=minmax uses the integer's whole range",
                        error);
}

static fpjit_status read_limits(const words *given, spec *out, fpjit_error *error)
{
    int count = 0;
    TRY(words_numbers(given, KEY_MIN_SCALE, 1, &out->min_scale, &count, error));
    if (count && out->min_scale <= 0)
        return SPEC_FAIL(error, "min_scale must be positive");
    count = 0;
    TRY(words_numbers(given, KEY_PEAK, MOST_PEAKS, out->peaks, &count, error));
    if (count > 1 && out->searches)
        return SPEC_FAIL(error, "rule=mse searches around one peak, so it takes no list of them");
    for (int i = 0; i < count; i++) {
        if (out->peaks[i] <= 0)
            return SPEC_FAIL(error, "a peak must be positive");
        for (int k = 0; k < i; k++)
            if (out->peaks[k] == out->peaks[i])
                return SPEC_FAIL(error, "the peak %s is given twice",
                                 number_spell(out->peaks[i]).text);
    }
    if (count == 1 && out->peaks[0] == format_largest(&out->element))
        out->peaks[--count] = 0;
    out->peak_count = (uint8_t)count;
    return FPJIT_OK;
}

/* Within these limits s * t is a normal f32, and so is its reciprocal. */
static fpjit_status check_tensor_scale(const spec *type, fpjit_error *error)
{
    if (type->has_tensor_scale != TENSOR_SCALE_CHOSEN)
        return FPJIT_OK;
    if (type->searches && type->rule != RULE_ABSMAX)
        return SPEC_FAIL(error, "with rule=mse, tensor_scale=yes needs a scale that has a "
                                "mantissa, and no chosen zero points");
    if (type->rule != RULE_ABSMAX)
        return SPEC_FAIL(error, "tensor_scale=yes needs rule=absmax, not %s",
                         scale_rule_names[type->rule]);
    if (format_least_positive(&type->scale) < 0x1p-26)
        return SPEC_FAIL(error, "tensor_scale=yes needs a scale format with no positive value "
                                "below 2^-26, such as scale=e4m3 or scale=f16");
    if (isinf((float)spec_least_peak(type) * (float)format_largest(&type->scale)))
        return SPEC_FAIL(
            error, "tensor_scale=yes needs the peak times the largest scale to be finite in f32");
    return FPJIT_OK;
}

fpjit_status words_read_scaling(const words *given, spec *out, fpjit_error *error)
{
    TRY(read_rotation(given, out, error));
    if (!given->values[KEY_BLOCK]) {
        for (int key = KEY_BLOCK; key < KEY_COUNT; key++)
            TRY(words_refuse(given, key, "scaling needs block=N, RxC, row, col or tensor", error));
        return FPJIT_OK;
    }
    out->scaled = true;
    TRY(block_parse(given->values[KEY_BLOCK], &out->block, error));
    out->scale = spec_f32.element;
    if (given->values[KEY_SCALE]) {
        fpjit_status status = read_scale_format(given->values[KEY_SCALE], &out->scale, error);
        if (status != FPJIT_OK) {
            error_prefix(error, "the scale's format");
            return status;
        }
    }
    /* The scale rules saturate by themselves, so the format keeps its plain spelling. */
    out->scale.overflow = format_default_overflow(&out->scale, false);
    TRY(read_rule_and_zeros(given, out, error));
    int origin = TENSOR_SCALE_NONE;
    TRY(words_choose(given, KEY_TENSOR_SCALE, "value of tensor_scale", origins, &origin, error));
    out->has_tensor_scale = (uint8_t)origin;
    TRY(words_answer(given, KEY_RECIPROCAL, &out->uses_reciprocal, error));
    TRY(check_rule(given, out, error));
    TRY(read_limits(given, out, error));
    return check_tensor_scale(out, error);
}
