/* Small integer and bit helpers. */
#ifndef FPJIT_BASE_NUMBERS_H
#define FPJIT_BASE_NUMBERS_H

#include <stdint.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

static inline int64_t min64(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t max64(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t magnitude_of(int64_t a)
{
    return a < 0 ? -(uint64_t)a : (uint64_t)a;
}

/* For a >= 0 and b > 0. Divisors are mostly powers of two, and these run once a tile. */
static inline int64_t divide_down(int64_t a, int64_t b)
{
    if ((b & (b - 1)) == 0)
        return a >> __builtin_ctzll((uint64_t)b);
    return a < b ? 0 : a / b;
}

static inline int64_t divide_up(int64_t a, int64_t b)
{
    return a == 0 ? 0 : divide_down(a - 1, b) + 1;
}

static inline int64_t round_down(int64_t a, int64_t unit)
{
    return divide_down(a, unit) * unit;
}

static inline int64_t round_up(int64_t a, int64_t unit)
{
    return divide_up(a, unit) * unit;
}

/* These three stop at INT64_MAX, which also stands for a whole extent. */
static inline int64_t saturating_add(int64_t a, int64_t b)
{
    int64_t sum = 0;
    return __builtin_add_overflow(a, b, &sum) ? INT64_MAX : sum;
}

static inline int64_t saturating_multiply(int64_t a, int64_t b)
{
    int64_t product = 0;
    return __builtin_mul_overflow(a, b, &product) ? INT64_MAX : product;
}

static inline int64_t greatest_common_divisor(int64_t a, int64_t b)
{
    while (b != 0) {
        int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static inline int64_t least_common_multiple(int64_t a, int64_t b)
{
    if (a == INT64_MAX || b == INT64_MAX)
        return INT64_MAX;
    return saturating_multiply(a / greatest_common_divisor(a, b), b);
}

/* For 0 to 64 bits. One shift by 64 would be undefined. */
static inline uint64_t low_bits(int count)
{
    return (UINT64_C(1) << count / 2 << (count - count / 2)) - 1;
}

/* The fewest of 8, 16, 32 or 64 bits that hold a code. */
static inline int container_bits(int bits)
{
    int container = 8;
    while (container < bits)
        container *= 2;
    return container;
}

static inline uint32_t bits_of_float(float value)
{
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of_bits(uint32_t bits)
{
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint64_t bits_of_double(double value)
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline double double_of_bits(uint64_t bits)
{
    double value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#endif
