/* The inline PTX of the conversions in ir/native.h. Most convert two values at once. The second
 * source goes to the low bits, and the other is left zero. */

INLINE f32 from_f16(u16 code)
{
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
    return value;
}

#define TO_NATIVE(NAME, INSTRUCTION)                \
    INLINE u32 to_##NAME(f32 value)                 \
    {                                               \
        u16 code;                                   \
        asm(INSTRUCTION : "=h"(code) : "f"(value)); \
        return code;                                \
    }

#define FROM_NATIVE(NAME, INSTRUCTION)                    \
    INLINE f32 from_##NAME(u32 code)                      \
    {                                                     \
        u32 halves;                                       \
        asm(INSTRUCTION : "=r"(halves) : "h"((u16)code)); \
        return from_f16((u16)halves);                     \
    }

#define IN_BYTE_PAIRS(NAME)                                                 \
    TO_NATIVE(NAME, "cvt.rn.satfinite." #NAME "x2.f32 %0, 0f00000000, %1;") \
    FROM_NATIVE(NAME, "cvt.rn.f16x2." #NAME "x2 %0, %1;")

TO_NATIVE(f16, "cvt.rn.f16.f32 %0, %1;")
TO_NATIVE(bf16, "cvt.rn.bf16.f32 %0, %1;")
IN_BYTE_PAIRS(e4m3)
IN_BYTE_PAIRS(e5m2)
IN_BYTE_PAIRS(e2m3)
IN_BYTE_PAIRS(e3m2)

/* This pair fits one byte, and inline assembly has no operand of that size. */
TO_NATIVE(e2m1, "{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, 0f00000000, %1; "
                "mov.b16 %0, {pair, 0}; }")
FROM_NATIVE(e2m1, "{ .reg .b8 pair, spare; mov.b16 {pair, spare}, %1; "
                  "cvt.rn.f16x2.e2m1x2 %0, pair; }")
