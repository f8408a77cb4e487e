/* Value tables, and the formats that have them. */
#include "ir/spec.h"

#include "base/numbers.h"

#include <math.h>
#include <stdlib.h>

static bool is_below(float a, float b)
{
    return a < b || (a == b && signbit(a) && !signbit(b));
}

static void rank_code(value_table *table, int code)
{
    float value = table->values[code];
    int *special = isnan(value) ? &table->nan_code : &table->infinity_codes[value < 0];
    if (!isfinite(value)) {
        *special = *special < 0 ? code : *special;
        return;
    }
    int rank = 0;
    while (rank < table->ranks && is_below(table_ranked(table, rank), value))
        rank++;
    if (rank < table->ranks && !is_below(value, table_ranked(table, rank)))
        return;
    memmove(table->codes + rank + 1, table->codes + rank, (size_t)(table->ranks++ - rank));
    table->codes[rank] = (uint8_t)code;
}

fpjit_status format_of_table(const float *values, int count, format *f, fpjit_error *error)
{
    value_table *made = malloc(sizeof *made);
    if (!made)
        return FAIL_MEMORY(error);
    *made = (value_table){{made->values, (size_t)count * sizeof *values, free},
                          .count = count,
                          .nan_code = -1,
                          .infinity_codes = {-1, -1}};
    for (int code = 0; code < count; code++) {
        made->values[code] = isnan(values[code]) ? NAN : values[code];
        rank_code(made, code);
    }
    *f = (format){.kind = FORMAT_TABLE,
                  .bits = 32 - __builtin_clz((unsigned)count - 1),
                  .nan = made->nan_code < 0 ? NAN_NONE : NAN_FN};
    f->table = intern(&made->shared);
    f->overflow = format_default_overflow(f, false);
    return FPJIT_OK;
}

fpjit_status table_check(const value_table *table, fpjit_error *error)
{
    if (table->ranks == 0 || table_ranked(table, table->ranks - 1) <= 0)
        return FAIL(error, FPJIT_ERROR_SPEC, "a table needs a finite value that is positive");
    if (table->ranks == 1)
        return FAIL(error, FPJIT_ERROR_SPEC, "a table needs two finite values that differ as f32s");
    return FPJIT_OK;
}

/* After the sign, a prefix says how many bits the exponent has. Its own sign comes next, then its
 * magnitude without the leading one, and the mantissa takes the rest. */
static float hif8_magnitude(int code)
{
    int exponent_bits = code >> 5 ? (code >> 5) + 1 : code >> 4;
    if (code < 8)
        return code ? ldexpf(1, code - 23) : 0;
    int mantissa_bits = exponent_bits > 2 ? 5 - exponent_bits : 3;
    int field = code >> mantissa_bits & ((1 << exponent_bits) - 1), top = 1 << exponent_bits >> 1;
    int exponent = field & top ? -field : field | top;
    return ldexpf((float)(code % (1 << mantissa_bits) + (1 << mantissa_bits)),
                  exponent - mantissa_bits);
}

fpjit_status format_of_hif8(format *f, fpjit_error *error)
{
    float values[LARGEST_TABLE];
    for (int code = 0; code < 128; code++) {
        values[code] = code == HIF8_INFINITY ? INFINITY : hif8_magnitude(code);
        values[code + 128] = code ? -values[code] : NAN;
    }
    TRY(format_of_table(values, LARGEST_TABLE, f, error));
    f->kind = FORMAT_HIF8;
    return FPJIT_OK;
}
