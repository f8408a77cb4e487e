#include "gpu/driver/narrow.h"

#include <math.h>
#include <string.h>

/* Many times faster than ldexp. */
static double power_of_two(int exponent)
{
    uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int exponent_of(double magnitude)
{
    uint64_t bits = 0;
    memcpy(&bits, &magnitude, sizeof bits);
    return (int)(bits >> 52) - 1023;
}

/* From 5 exponent bits on, the top exponent is IEEE's. With 4 only the last code is NaN. */
static uint32_t largest_code(int exponent_bits, int mantissa_bits)
{
    uint32_t codes = 1U << (exponent_bits + mantissa_bits);
    return codes - 1 - (exponent_bits >= 5 ? 1U << mantissa_bits : exponent_bits == 4);
}

uint32_t narrow_encode(int exponent_bits, int mantissa_bits, bool saturates, double value)
{
    uint32_t sign = 1U << (exponent_bits + mantissa_bits);
    if (isnan(value))
        return sign - 1;
    int least_exponent = 2 - (1 << (exponent_bits - 1));
    double magnitude = fabs(value) < 0x1p200 ? fabs(value) : 0x1p200;
    int exponent =
        exponent_of(magnitude) > least_exponent ? exponent_of(magnitude) : least_exponent;
    uint32_t code = ((uint32_t)(exponent - least_exponent) << mantissa_bits) +
                    (uint32_t)nearbyint(magnitude * power_of_two(mantissa_bits - exponent));
    uint32_t top = largest_code(exponent_bits, mantissa_bits) + !saturates;
    return (code < top ? code : top) | (signbit(value) ? sign : 0);
}

double narrow_decode(int exponent_bits, int mantissa_bits, uint32_t code)
{
    uint32_t sign = 1U << (exponent_bits + mantissa_bits), magnitude = code & (sign - 1);
    uint32_t largest = largest_code(exponent_bits, mantissa_bits);
    int field = (int)(magnitude >> mantissa_bits), step = field > 1 ? field - 1 : 0;
    double value = (magnitude - ((uint32_t)step << mantissa_bits)) *
                   power_of_two(step + 2 - (1 << (exponent_bits - 1)) - mantissa_bits);
    if (magnitude > largest)
        value = exponent_bits >= 5 && magnitude == largest + 1 ? INFINITY : NAN;
    return code & sign ? -value : value;
}
