/* The cvt instruction, and arithmetic on pairs of narrow floats. */
#include "gpu/driver/machine.h"

#include "base/numbers.h"
#include "gpu/driver/narrow.h"

#include <math.h>

static double value_of(const ptx_type *type, uint64_t bits)
{
    if (type->exponent_bits)
        return narrow_decode(type->exponent_bits, type->mantissa_bits, (uint32_t)bits);
    return type->bits == 64 ? double_of_bits(bits) : float_of_bits((uint32_t)bits);
}

static uint64_t bits_of(const instruction *in, double value)
{
    const ptx_type *type = in->type;
    if (type->exponent_bits)
        return narrow_encode(type->exponent_bits, type->mantissa_bits, in->flags & FLAG(SATFINITE),
                             value);
    return type->bits == 64 ? bits_of_double(value)
           : isnan(value)   ? 0x7fffffff
                            : bits_of_float((float)value);
}

/* Straight to the type, so that it rounds once. */
static uint64_t integer_to_float(const instruction *in, uint64_t integer)
{
    bool is_signed = in->source_type->class == SIGNED;
    if (in->type->bits == 64)
        return bits_of_double(is_signed ? (double)(int64_t)integer : (double)integer);
    return bits_of_float(is_signed ? (float)(int64_t)integer : (float)integer);
}

/* Toward zero. It saturates. NaN gives 0, or the least integer if either type has 64 bits. */
static uint64_t float_to_signed(const instruction *in, uint64_t bits)
{
    double value = value_of(in->source_type, bits), limit = ldexp(1, in->type->bits - 1);
    if (value >= limit)
        return low_bits(in->type->bits - 1);
    if (isnan(value) && in->type->bits < 64 && in->source_type->bits < 64)
        return 0;
    return (uint64_t)(int64_t)fmax(value, -limit);
}

/* Of two sources, the first goes to the high half. */
static uint64_t converted(const instruction *in, uint64_t a, uint64_t b)
{
    const ptx_type *from = in->source_type;
    if (from->class != FLOAT)
        return integer_to_float(in, extended(from, a));
    if (in->flags & FLAG(RZI))
        return float_to_signed(in, a);
    if (!in->type->is_pair)
        return bits_of(in, value_of(from, a));
    uint64_t high = from->is_pair ? a >> from->bits / 2 : a, low = from->is_pair ? a : b;
    return bits_of(in, value_of(from, high)) << in->type->bits / 2 |
           bits_of(in, value_of(from, low));
}

void run_cvt(warp *w, const instruction *in)
{
    if (!in->source_type)
        fault(w, in, 0, "it has no source type");
    const ptx_type to = *in->type, from = *in->source_type;
    bool truncates = to.class == SIGNED && from.class == FLOAT && !from.exponent_bits;
    if (truncates != ((in->flags & FLAG(RZI)) != 0) ||
        (to.class == FLOAT ? from.class != FLOAT && to.exponent_bits
                           : from.class == FLOAT && !truncates))
        fault(w, in, 0, "this conversion is not known");
    const uint64_t *a = input(w, in, 0), *b = input(w, in, 1);
    lanes result;
    if (to.class == FLOAT || truncates)
        for (int i = 0; i < LANES; i++)
            result.of[i] = converted(in, a[i], b[i]);
    else
        for (int i = 0; i < LANES; i++)
            result.of[i] = extended(&to, extended(&from, a[i]));
    output(w, in, 0, &result);
}

/* The sum is rounded to odd first, so that the second rounding is the only one that counts. */
static uint32_t narrow_fma(int exponent_bits, int mantissa_bits, uint64_t a, uint64_t b, uint64_t c)
{
    double product = narrow_decode(exponent_bits, mantissa_bits, (uint32_t)a) *
                     narrow_decode(exponent_bits, mantissa_bits, (uint32_t)b);
    double addend = narrow_decode(exponent_bits, mantissa_bits, (uint32_t)c),
           sum = product + addend;
    double rest =
        fabs(product) > fabs(addend) ? addend - (sum - product) : product - (sum - addend);
    if (isfinite(sum) && rest != 0 && bits_of_double(sum) % 2 == 0)
        sum = nextafter(sum, rest > 0 ? INFINITY : -INFINITY);
    return narrow_encode(exponent_bits, mantissa_bits, false, sum);
}

static void fma_pairs(warp *w, const instruction *in, int exponent_bits)
{
    const uint64_t *a = input(w, in, 0), *b = input(w, in, 1), *c = input(w, in, 2);
    lanes result = {0};
    for (int i = 0; i < LANES; i++)
        for (int shift = 0; shift < 32; shift += 16)
            result.of[i] |= narrow_fma(exponent_bits, 15 - exponent_bits, a[i] >> shift,
                                       b[i] >> shift, c[i] >> shift)
                            << shift;
    output(w, in, 0, &result);
}

void run_fma_f16x2(warp *w, const instruction *in)
{
    fma_pairs(w, in, 5);
}

void run_fma_bf16x2(warp *w, const instruction *in)
{
    fma_pairs(w, in, 8);
}
