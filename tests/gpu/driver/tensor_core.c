/* A group of products and the sum so far are aligned to the largest exponent among them, and cut
 * toward zero. They add exactly, and the result is cut again. */
#include "gpu/driver/tensor_core.h"

#include "base/numbers.h"
#include "gpu/driver/narrow.h"

#include <math.h>

/* So low that a zero never sets the alignment. */
enum { EXPONENT_OF_ZERO = -600, LEAST_ALIGNMENT = -300 };

typedef struct core_model {
    int group, fraction_bits;
} core_model;

/* Where nothing was recorded, the coarser of the two 16-bit models stands in. */
static core_model model_of(int capability, const ptx_type *type)
{
    return type->bits == 8    ? (core_model){32, 13}
           : capability == 90 ? (core_model){16, 25}
                              : (core_model){8, 24};
}

static inline int exponent_of(double value, int least)
{
    int exponent = (int)(bits_of_double(value) >> 52 & 0x7ff) - 1023;
    return value == 0         ? EXPONENT_OF_ZERO
           : exponent < least ? least
           : exponent > 128   ? 128
                              : exponent;
}

static inline double power_of_two(int exponent)
{
    return double_of_bits((uint64_t)(exponent + 1023) << 52);
}

void core_factors_set(core_factors *to, const ptx_type *type, int line, int k, uint32_t word)
{
    for (int shift = 0; shift < 32; shift += type->bits, k++) {
        uint32_t code = word >> shift;
        if (type->class != FLOAT) {
            to->values[k][line] = type->class == SIGNED ? (int8_t)code : (uint8_t)code;
            continue;
        }
        to->values[k][line] = narrow_decode(type->exponent_bits, type->mantissa_bits, code);
        to->exponents[k][line] =
            exponent_of(to->values[k][line], 2 - (1 << (type->exponent_bits - 1)));
    }
}

static inline double cut_to_f32(double sum, int fraction_bits)
{
    int last = exponent_of(sum, LEAST_ALIGNMENT) - (fraction_bits < 23 ? fraction_bits : 23);
    last = last < -149 ? -149 : last;
    return (float)(trunc(sum * power_of_two(-last)) * power_of_two(last));
}

static void add_group(core_model model, const core_factors *a, const core_factors *b, int row,
                      int first, double sums[CORE_COLUMNS])
{
    int top[CORE_COLUMNS];
    double scale[CORE_COLUMNS];
    for (int n = 0; n < CORE_COLUMNS; n++)
        top[n] = sums[n] == 0 ? LEAST_ALIGNMENT : exponent_of(sums[n], -126);
    for (int k = first; k < first + model.group; k++) {
        for (int n = 0; n < CORE_COLUMNS; n++) {
            int exponent = a->exponents[k][row] + b->exponents[k][n];
            top[n] = exponent > top[n] ? exponent : top[n];
        }
    }
    for (int n = 0; n < CORE_COLUMNS; n++) {
        scale[n] = power_of_two(model.fraction_bits - top[n]);
        sums[n] = trunc(sums[n] * scale[n]);
    }
    for (int k = first; k < first + model.group; k++)
        for (int n = 0; n < CORE_COLUMNS; n++)
            sums[n] += trunc(a->values[k][row] * b->values[k][n] * scale[n]);
    for (int n = 0; n < CORE_COLUMNS; n++)
        sums[n] = cut_to_f32(sums[n] / scale[n], model.fraction_bits);
}

static void multiply_integers(const core_factors *a, const core_factors *b, int row,
                              uint32_t sums[CORE_COLUMNS])
{
    double products[CORE_COLUMNS] = {0};
    for (int k = 0; k < CORE_BYTES; k++)
        for (int n = 0; n < CORE_COLUMNS; n++)
            products[n] += a->values[k][row] * b->values[k][n];
    for (int n = 0; n < CORE_COLUMNS; n++)
        sums[n] += (uint32_t)(int32_t)products[n];
}

void core_multiply(int capability, const ptx_type *type, const core_factors *a,
                   const core_factors *b, uint32_t sums[CORE_ROWS][CORE_COLUMNS])
{
    core_model model = model_of(capability, type);
    for (int row = 0; row < CORE_ROWS; row++) {
        if (type->class != FLOAT) {
            multiply_integers(a, b, row, sums[row]);
            continue;
        }
        double values[CORE_COLUMNS];
        for (int n = 0; n < CORE_COLUMNS; n++)
            values[n] = float_of_bits(sums[row][n]);
        for (int k = 0; k < 8 * CORE_BYTES / type->bits; k += model.group)
            add_group(model, a, b, row, k, values);
        for (int n = 0; n < CORE_COLUMNS; n++)
            sums[row][n] = isnan(values[n]) ? 0x7fffffff : bits_of_float((float)values[n]);
    }
}
