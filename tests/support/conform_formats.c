/* One format's casts against the reference: from every code, every midpoint, and their neighbours.
 */
#include "support/support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Wider formats have too many codes, so they get both ends of each binade and a random sample. */
enum { WIDEST_EXHAUSTIVE = 16, SAMPLED_CODES = 4096, POINTS_PER_CODE = 14, OTHER_POINTS = 2048 };

spec conformance_format(int number)
{
    dice d = {(uint64_t)number};
    int lap = number / (3 * ROUNDINGS);
    format_wish wish = {
        1, lap % 4 == 1 ? 16 : 9, number % ROUNDINGS, number / ROUNDINGS % 3, false, true};
    if (lap % 4 == 3) {
        wish.least_bits = WIDEST_EXHAUSTIVE + 1;
        wish.most_bits = 32;
    }
    return roll_format(&d, wish);
}

static matrix codes_to_try(dice *d, const spec *type)
{
    int bits = type->element.bits, mantissa_bits = type->element.mantissa_bits;
    bool is_exhaustive = bits <= WIDEST_EXHAUSTIVE;
    matrix m = matrix_create(type, (extent){1, is_exhaustive ? 1 << bits : SAMPLED_CODES});
    for (int64_t i = 0; i < m.shape.columns; i++) {
        uint64_t edge = ((uint64_t)i / 4 << mantissa_bits) + (uint64_t)i % 4 - 2;
        m.codes[i] = (is_exhaustive           ? (uint64_t)i
                      : i < SAMPLED_CODES / 2 ? edge
                                              : roll_bits(d)) &
                     low_bits(bits);
    }
    return m;
}

/* The distance to the next magnitude, as if the exponent had no limit. */
static double spacing_above(const format *f, double magnitude)
{
    if (f->kind == FORMAT_INTEGER || f->table)
        return ldexp(1, -f->bias);
    int least = f->kind == FORMAT_POWER ? -127 : 1 - f->bias;
    return ldexp(1,
                 (magnitude == 0 ? least : (int)max64(ilogb(magnitude), least)) - f->mantissa_bits);
}

static matrix points_to_try(dice *d, const matrix *codes, const spec *source)
{
    reference_format from = reference_format_of(&source->element);
    uint64_t sign = UINT64_C(1) << (source->element.bits - 1),
             mask = low_bits(source->element.bits);
    matrix m =
        matrix_create(source, (extent){1, codes->shape.columns * POINTS_PER_CODE + OTHER_POINTS});
    double *values = matrix_values(codes, false);
    uint64_t *next = m.codes;
    for (int64_t i = 0; i < codes->shape.columns; i++) {
        double value = fabs(values[i]),
               spacing = isfinite(value) ? spacing_above(&codes->type.element, value) : 0;
        /* A table's values need not mirror each other. */
        const value_table *table = codes->type.element.table;
        if (table && i + 1 < table->ranks) {
            value = table_ranked(table, (int)i);
            spacing = table_ranked(table, (int)i + 1) - value;
        } else if (codes->type.element.kind == FORMAT_POSIT && 2 * i + 2 < codes->shape.columns) {
            /* Where the exponent is cut short, the tie lies at the geometric mean. */
            spacing = values[i + 1] > 2 * value && i ? 2 * (sqrt(value * values[i + 1]) - value)
                                                     : values[i + 1] - value;
        }
        uint64_t exact = reference_encode(&from, value, 0),
                 middle = reference_encode(&from, value + spacing / 2, 0);
        uint64_t between = reference_encode(&from, value + spacing * roll_uniform(d), 0);
        uint64_t points[POINTS_PER_CODE / 2] = {exact - 1, exact,      exact + 1, middle - 1,
                                                middle,    middle + 1, between};
        for (int k = 0; k < POINTS_PER_CODE; k++)
            *next++ = (points[k / 2] ^ (k % 2 ? sign : 0)) & mask;
    }
    free(values);

    /* Both ends of every binade of f32 and some beyond, with its subnormals, and then noise. */
    for (int exponent = -160; exponent < 140; exponent++)
        for (uint64_t k = 0; k < 4; k++)
            *next++ =
                ((reference_encode(&from, ldexp(1, exponent), 0) - k / 2) ^ (k % 2 ? sign : 0)) &
                mask;
    for (uint64_t k = 0; k < 8; k++)
        *next++ = (from.infinity_code - 1 + k / 2) ^ (k % 2 ? sign : 0);
    while (next < m.codes + m.shape.columns)
        *next++ = roll_bits(d) & mask;
    return m;
}

verdict check_format(fpjit_context *context, const spec *type, uint64_t seed)
{
    dice d = {seed};
    spec other = roll_format(&d, (format_wish){1, 32, -1, -1, false, true});
    char program[4 * SPEC_TEXT_BYTES];
    spec_text name = spec_spell(type);
    snprintf(program, sizeof program,
             "%%codes = input %s\n%%singles = input f32\n%%doubles = input f64\n"
             "%%decoded = cast %%codes to f32\n%%recoded = cast %%codes to %s\n"
             "%%from_f32 = cast %%singles to %s\n%%from_f64 = cast %%doubles to %s\n"
             "output %%decoded\noutput %%recoded\noutput %%from_f32\noutput %%from_f64\n",
             name.text, spec_spell(&other).text, name.text, name.text);
    fpjit_graph *graph = must_parse_graph(program);

    matrix inputs[3];
    inputs[0] = codes_to_try(&d, type);
    inputs[1] = points_to_try(&d, &inputs[0], &spec_f32);
    inputs[2] = points_to_try(&d, &inputs[0], &spec_f64);
    verdict result = trial_check(context, &(trial){graph, inputs, NULL, seed}, NULL);
    for (int i = 0; i < 3; i++)
        matrix_free(&inputs[i]);
    fpjit_graph_free(graph);
    return result;
}

/* The same values in any order, with some that are special or repeated. */
static spec shuffled_table(dice *d, const format *f)
{
    static const float extras[] = {NAN, INFINITY, -INFINITY, -0.0F, 0, 1};
    float values[LARGEST_TABLE];
    int count = f->table->count;
    memcpy(values, f->table->values, sizeof values);
    for (size_t i = 0; i < COUNT_OF(extras) && count < LARGEST_TABLE; i++)
        if (roll(d, 0, 1))
            values[count++] = extras[i];
    char source[SPEC_TEXT_BYTES];
    int length =
        snprintf(source, sizeof source, "table:round=%s,values=", rounding_names[f->round]);
    for (int left = count; left > 0; left--) {
        int taken = roll(d, 0, left - 1);
        length += snprintf(source + length, sizeof source - (size_t)length, "%s%.9g%s",
                           left == count ? "(" : ",", (double)values[taken], left == 1 ? ")" : "");
        values[taken] = values[left - 1];
    }
    return spec_named(source)->value;
}

verdict check_random_table(fpjit_context *context, int number)
{
    dice d = {(uint64_t)number};
    spec type = roll_table(&d, number % ROUNDINGS);
    if (number % 2)
        type = shuffled_table(&d, &type.element);
    return check_format(context, &type, (uint64_t)number);
}
