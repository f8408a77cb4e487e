/* Conversions between f32 and narrow floats: those of ir/native.h, and one for any small float.
 * Those from f32 take two values at once. */

struct two_codes {
    u32 first, second;
};

INLINE two_codes parted(u32 both, int bits)
{
    return {both & (1 << bits) - 1, both >> bits};
}

INLINE f32 from_f16(u16 code)
{
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
    return value;
}

/* Two 16-bit floats in a word. The first is the low half. */
#define PAIRS_OF(NAME)                                                                    \
    struct NAME##_pairs {                                                                 \
        static INLINE u32 of(u32 low, u32 high)                                           \
        {                                                                                 \
            u32 pair;                                                                     \
            asm("cvt.rn." #NAME "x2.f32 %0, %1, %2;"                                      \
                : "=r"(pair)                                                              \
                : "f"(__uint_as_float(high)), "f"(__uint_as_float(low)));                 \
            return pair;                                                                  \
        }                                                                                 \
        static INLINE u32 fma(u32 a, u32 b, u32 c)                                        \
        {                                                                                 \
            asm("fma.rn." #NAME "x2 %0, %1, %2, %3;" : "=r"(c) : "r"(a), "r"(b), "r"(c)); \
            return c;                                                                     \
        }                                                                                 \
    };

PAIRS_OF(f16)
PAIRS_OF(bf16)

INLINE two_codes to_bf16(f32 first, f32 second)
{
    return parted(bf16_pairs::of(__float_as_uint(first), __float_as_uint(second)), 16);
}

INLINE two_codes to_f16(f32 first, f32 second)
{
#if __CUDA_ARCH__ >= 800
    return parted(f16_pairs::of(__float_as_uint(first), __float_as_uint(second)), 16);
#else
    u16 codes[2];
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(codes[0]) : "f"(first));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(codes[1]) : "f"(second));
    return {codes[0], codes[1]};
#endif
}

#define NATIVE(NAME, BITS, TO, FROM)                    \
    INLINE two_codes to_##NAME(f32 first, f32 second)   \
    {                                                   \
        u16 both;                                       \
        asm(TO : "=h"(both) : "f"(second), "f"(first)); \
        return parted(both, BITS);                      \
    }                                                   \
    INLINE f32 from_##NAME(u32 code)                    \
    {                                                   \
        u32 halves;                                     \
        asm(FROM : "=r"(halves) : "h"((u16)code));      \
        return from_f16((u16)halves);                   \
    }

#define IN_BYTE_PAIRS(NAME)                                         \
    NATIVE(NAME, 8, "cvt.rn.satfinite." #NAME "x2.f32 %0, %1, %2;", \
           "cvt.rn.f16x2." #NAME "x2 %0, %1;")

IN_BYTE_PAIRS(e4m3)
IN_BYTE_PAIRS(e5m2)
IN_BYTE_PAIRS(e2m3)
IN_BYTE_PAIRS(e3m2)

/* This pair fits one byte, and inline assembly has no operand of that size. */
NATIVE(e2m1, 4,
       "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; mov.b16 %0, {pair, 0}; }",
       "{ .reg .b8 pair, spare; mov.b16 {pair, spare}, %1; cvt.rn.f16x2.e2m1x2 %0, pair; }")

#define ON_HALVES(NAME)                                             \
    INLINE u32 NAME##_of_halves(u32 a, u32 b)                       \
    {                                                               \
        asm(#NAME ".u16x2 %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b)); \
        return a;                                                   \
    }

ON_HALVES(min)
ON_HALVES(max)

/* LANE_TO_SMALL. Rounded to odd, a bf16 still rounds as its f32 would. Adding a power of two whose
 * last place is the format's spacing then leaves a count of spacings in the sum's low bits. */
INLINE two_codes to_small(f32 first, f32 second, u32 first_mask, u32 second_mask, u32 form, u32)
{
    constexpr u32 BOTH = 0x10001;
    const int drop = 7 - form % 8, bits = form / 8 % 8 + 1, least = form >> 8 & 0xff;
    const u32 x = __float_as_uint(first), y = __float_as_uint(second),
              sign = form & 64 ? 1 << bits - 1 : 0;
    u32 high = __byte_perm(x, y, 0x7632), odd = min_of_halves(__byte_perm(x, y, 0x5410), BOTH);
    u32 size = min_of_halves((high | odd) & 0x7fff * BOTH, (form >> 16) * BOTH);
    u32 power = max_of_halves(size & 0x7f80 * BOTH, (least << 7) * BOTH);
    /* The count starts so that it cancels the least exponent, if the sum has room for that. */
    const u32 field = (1 << bits) - 1 - sign, start = -(least << 7 >> drop) & field,
              early = field < 64 ? start : 0;
    u32 codes = bf16_pairs::fma(power, ((127 + drop << 7) + early) * BOTH, size) + (power >> drop) +
                (start - early) * BOTH;
    u32 mask = __byte_perm(first_mask, second_mask, 0x5410);
    codes = (codes & mask & field * BOTH) | (high >> 16 - bits & mask & sign * BOTH);
    u32 both = codes * ((1 << 32 - 2 * bits) + (1 << 16 - bits)) >> 32 - 2 * bits;
    /* Hidden from the compiler, which would take the two apart again before they are packed. */
    asm("" : "+r"(both));
    __builtin_assume(both < 1 << 2 * bits);
    return parted(both, bits);
}
