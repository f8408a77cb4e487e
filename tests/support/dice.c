/* Seeded numbers, formats and blocks. */
#include "support/support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

uint64_t roll_bits(dice *d)
{
    d->state = d->state * 6364136223846793005U + 1442695040888963407U;
    uint64_t word = (d->state ^ d->state >> 31) * 0xd6e8feb86659fd93U;
    return word ^ word >> 32;
}

int roll(dice *d, int least, int most)
{
    return least + (int)(roll_bits(d) % (uint64_t)(most - least + 1));
}

double roll_uniform(dice *d)
{
    return (double)(roll_bits(d) >> 11) * 0x1p-53;
}

double roll_normal(dice *d)
{
    double radius = sqrt(-2 * log(1 - roll_uniform(d)));
    return radius * cos(2 * M_PI * roll_uniform(d));
}

#define APPEND(text, ...) snprintf((text) + strlen(text), sizeof(text) - strlen(text), __VA_ARGS__)

/* Many such strings are not legal, and the caller tries again. */
static spec_text roll_format_text(dice *d, format_wish wish)
{
    spec_text out = {0};
    int bits = roll(d, wish.least_bits, wish.most_bits);
    int is_signed = roll(d, 0, 3) != 0;
    int exponent_bits = roll(d, 1, 8);
    bool is_integer = !wish.floats_only && roll(d, 0, 5) == 0;
    bool is_power = !is_integer && wish.least_bits <= 8 && roll(d, 0, 60) == 0;
    if (is_integer)
        APPEND(out.text, "%sint%d", is_signed ? "" : "u", bits);
    else if (is_power)
        APPEND(out.text, "e8m0");
    else
        APPEND(out.text, "%se%dm%d", is_signed ? "" : "u", exponent_bits,
               bits - is_signed - exponent_bits);

    int round = wish.round < 0 ? roll(d, 0, 1) * roll(d, 0, ROUND_STOCHASTIC) : wish.round;
    APPEND(out.text, ":round=%s", rounding_names[round]);
    if (round == ROUND_STOCHASTIC && roll(d, 0, 1))
        APPEND(out.text, ",rbits=%d", roll(d, 1, 24));
    if (wish.overflow >= 0 || (!is_integer && roll(d, 0, 1)))
        APPEND(out.text, ",overflow=%s",
               overflow_names[wish.overflow < 0 ? roll(d, 0, 2) : wish.overflow]);
    if (!is_integer && !is_power) {
        APPEND(out.text, ",nan=%s", nan_policy_names[roll(d, 0, 4)]);
        if (roll(d, 0, 5) == 0)
            APPEND(out.text, ",subnormals=no");
    }

    int usual = is_integer ? bits - 3 : 1 << (exponent_bits - 1);
    int kind = is_power ? 0 : roll(d, 0, wish.any_bias ? 4 : 1);
    int biases[] = {0, usual + roll(d, -3, 3), roll(d, -130, 150), roll(d, 120, 150),
                    roll(d, -130, -95)};
    if (kind)
        APPEND(out.text, ",bias=%d", biases[kind]);
    return out;
}

static bool is_legal(const char *source, spec *type)
{
    return spec_parse(source, strlen(source), type, NULL) == FPJIT_OK;
}

spec roll_format(dice *d, format_wish wish)
{
    spec type;
    while (!is_legal(roll_format_text(d, wish).text, &type))
        continue;
    return type;
}

extent roll_block(dice *d)
{
    static const int widths[] = {1,  2,  3,  4,  5,  7,  8,  12,  16,  16,
                                 24, 32, 32, 32, 33, 48, 64, 100, 128, 600};
    int last = (int)COUNT_OF(widths) - 1;
    extent block = {1, widths[roll(d, 0, last)]};
    int kind = roll(d, 0, 9);
    if (kind == 0)
        return (extent){FPJIT_WHOLE, FPJIT_WHOLE};
    if (kind <= 2)
        return extent_flipped((extent){1, FPJIT_WHOLE}, kind == 2);
    if (kind <= 4)
        block.rows = widths[roll(d, 0, last)];
    return extent_flipped(block, kind == 5);
}

spec roll_scaled(dice *d, const spec *element)
{
    static const char *const famous[] = {"e8m0", "e8m0", "f32", "e4m3", "bf16", "f16"};
    for (;;) {
        spec_text scale = {0}, source = spec_spell(element);
        if (roll(d, 0, 1)) {
            APPEND(scale.text, "%s", famous[roll(d, 0, (int)COUNT_OF(famous) - 1)]);
        } else {
            spec novel = roll_format(
                d, (format_wish){3, 20, -1, OVERFLOW_SATURATE, true, roll(d, 0, 3) == 0});
            scale = spec_spell(&novel);
        }
        const char *separator = strchr(source.text, ':') ? "," : ":";
        APPEND(source.text, "%sblock=%s", separator, block_spell(roll_block(d)).text);
        static const scale_rule rules[] = {RULE_FLOOR, RULE_FIT, RULE_ABSMAX};
        APPEND(source.text, ",scale=(%s),rule=%s", scale.text,
               scale_rule_names[rules[roll(d, 0, 2)]]);
        spec type;
        if (is_legal(source.text, &type))
            return type;
    }
}

/* Some have values that are far apart, that mirror each other, or that are next to each other. */
spec roll_table(dice *d, int round)
{
    for (;;) {
        int count = roll(d, 0, 3) ? roll(d, 2, 18) : roll(d, 19, LARGEST_TABLE),
            kind = roll(d, 0, 4);
        float values[LARGEST_TABLE];
        values[0] = kind == 0 ? 0
                    : kind == 1
                        ? 1 - (float)count
                        : -ldexpf(1 + (float)roll_uniform(d), kind == 2 ? roll(d, 0, 126) : 0);
        for (int i = 1; i < count; i++) {
            float step = kind == 1 ? 2
                                   : ldexpf((float)roll_uniform(d) * 4 / (float)count,
                                            roll(d, 0, 9) ? 0 : -30);
            values[i] = kind == 2 ? copysignf(ldexpf(1 + (float)roll_uniform(d),
                                                     270 * abs(2 * i - count) / count - 146),
                                              (float)(2 * i - count))
                                  : values[i - 1] + step;
            values[i] = fmaxf(values[i], nextafterf(values[i - 1], INFINITY));
        }
        spec_text source = {0};
        APPEND(source.text, "table:round=%s,values=", rounding_names[round]);
        for (int i = 0; i < count; i++)
            APPEND(source.text, "%s%.9g%s", i ? "," : "(", (double)values[i],
                   i + 1 < count ? "" : ")");
        spec type;
        if (is_legal(source.text, &type))
            return type;
    }
}

static void roll_scaling_keys(dice *d, spec_text *source)
{
    static const char *const scales[] = {"e8m0", "f32", "e4m3", "f16", "(ue5m3:round=up)", "bf16"};
    static const char *const peaks[] = {"3.25", "(6,4)", "(1,0.75,3)", "0.001", "(448,200,300,100)",
                                        "1e30"};
    APPEND(source->text, ",block=%s,scale=%s", block_spell(roll_block(d)).text,
           scales[roll(d, 0, (int)COUNT_OF(scales) - 1)]);
    int rule = roll(d, 0, 2) ? roll(d, RULE_ABSMAX, RULE_MINMAX) : roll(d, RULE_FLOOR, RULE_EVEN);
    APPEND(source->text, ",rule=%s", scale_rule_names[rule]);
    if (rule == RULE_ABSMAX && roll(d, 0, 3))
        APPEND(source->text, ",tensor_scale=yes");
    if (roll(d, 0, 7) == 0)
        APPEND(source->text, ",zeros=supplied");
    if (rule != RULE_MINMAX && roll(d, 0, 2) == 0)
        APPEND(source->text, ",peak=%s", peaks[roll(d, 0, (int)COUNT_OF(peaks) - 1)]);
    if (roll(d, 0, 4) == 0)
        APPEND(source->text, ",min_scale=%s", roll(d, 0, 1) ? "0.015625" : "0.3");
    if (roll(d, 0, 3) == 0)
        APPEND(source->text, ",reciprocal=yes");
}

spec roll_recipe(dice *d, extent shape)
{
    int kind = roll(d, 0, 5);
    for (;;) {
        spec element = kind == 0 ? roll_table(d, roll(d, 0, 1) * roll(d, 0, ROUND_STOCHASTIC))
                                 : roll_format(d, (format_wish){2, 12, -1, -1, kind < 3, false});
        if (kind > 3 && element.element.kind != FORMAT_INTEGER)
            continue;
        bool is_down = roll(d, 0, 3) == 0;
        int64_t length = is_down ? shape.rows : shape.columns;
        spec_text source = spec_spell(&element);
        APPEND(source.text, "%srotate=%d%s", strchr(source.text, ':') ? "," : ":",
               roll(d, 0, 2) ? 1 : (int)min64(length ? length & -length : 2, 1 << roll(d, 1, 10)),
               is_down ? "x1" : "");
        if (roll(d, 0, 9))
            roll_scaling_keys(d, &source);
        spec type;
        if (is_legal(source.text, &type) && (type.scaled || type.rotation || kind == 0))
            return type;
    }
}
