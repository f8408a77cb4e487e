/* The test driver's conversions against the host code in NVIDIA's headers, which states what the
 * instructions do. It tries every code, and both sides of every f32 whose low 12 bits are zero. */
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#include <cuda_fp8.h>

#include <cmath>
#include <cstdio>
#include <cstring>

extern "C" {
#include "gpu/driver/narrow.h"
}

namespace
{

struct conversion {
    int exponent_bits, mantissa_bits;
    unsigned (*encode)(float);
    float (*decode)(unsigned);
};

#define SMALL(exponent_bits, mantissa_bits, family, ...)                                         \
    {exponent_bits, mantissa_bits,                                                               \
     [](float x) -> unsigned { return __nv_cvt_float_to_##family(x, __VA_ARGS__); },             \
     [](unsigned code) -> float {                                                                \
         return __half(__nv_cvt_##family##_to_halfraw(code & 0xff,                               \
                                                      __NV_E##exponent_bits##M##mantissa_bits)); \
     }}

const conversion conversions[] = {
    SMALL(4, 3, fp8, __NV_SATFINITE, __NV_E4M3),
    SMALL(5, 2, fp8, __NV_SATFINITE, __NV_E5M2),
    SMALL(2, 3, fp6, __NV_E2M3, cudaRoundNearest),
    SMALL(3, 2, fp6, __NV_E3M2, cudaRoundNearest),
    SMALL(2, 1, fp4, __NV_E2M1, cudaRoundNearest),
    {5, 10, [](float x) -> unsigned { return __half_raw(__float2half_rn(x)).x; },
     [](unsigned code) -> float { return __half(__half_raw{static_cast<unsigned short>(code)}); }},
    {8, 7, [](float x) -> unsigned { return __nv_bfloat16_raw(__float2bfloat16_rn(x)).x; },
     [](unsigned code) -> float {
         return __nv_bfloat16(__nv_bfloat16_raw{static_cast<unsigned short>(code)});
     }}};

int count_mismatches(const conversion &c)
{
    int mismatches = 0, bits = 1 + c.exponent_bits + c.mantissa_bits;
    for (unsigned i = 0; i < 3U << 20; i++) {
        unsigned pattern = (i / 3 << 12) + i % 3 - 1;
        float x = 0;
        std::memcpy(&x, &pattern, sizeof x);
        mismatches += narrow_encode(c.exponent_bits, c.mantissa_bits, bits <= 8, x) != c.encode(x);
    }
    for (unsigned code = 0; code < 1U << bits; code++) {
        const double ours = narrow_decode(c.exponent_bits, c.mantissa_bits, code),
                     theirs = c.decode(code);
        mismatches += std::isnan(ours)
                          ? !std::isnan(theirs)
                          : ours != theirs || std::signbit(ours) != std::signbit(theirs);
    }
    std::printf("e%dm%d: %d mismatches\n", c.exponent_bits, c.mantissa_bits, mismatches);
    return mismatches;
}

} // namespace

int main()
{
    int mismatches = 0;
    for (const conversion &c : conversions)
        mismatches += count_mismatches(c);
    return mismatches != 0;
}
