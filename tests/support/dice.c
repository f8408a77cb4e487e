/* Seeded numbers, formats and blocks. */
#include "support/support.h"

#include <math.h>
#include <stdio.h>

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

    int round = wish.round < 0 ? roll(d, 0, 1) * roll(d, 0, 7) : wish.round;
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
        APPEND(source.text, ",scale=(%s),rule=%s", scale.text, scale_rule_names[roll(d, 0, 2)]);
        spec type;
        if (is_legal(source.text, &type))
            return type;
    }
}
