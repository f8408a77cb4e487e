#include "base/float_mode.h"

#if defined(__x86_64__)

#include <xmmintrin.h>

enum { MXCSR_DEFAULT = 0x1f80, MXCSR_FLAGS = 0x3f };

float_mode float_mode_enter(void)
{
    float_mode host = {.control = _mm_getcsr()};
    if ((host.control & ~(uint64_t)MXCSR_FLAGS) != MXCSR_DEFAULT)
        _mm_setcsr(MXCSR_DEFAULT);
    return host;
}

void float_mode_leave(float_mode host)
{
    _mm_setcsr((unsigned)host.control);
}

#elif defined(__aarch64__)

float_mode float_mode_enter(void)
{
    float_mode host = {0};
    __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(host.control), "=r"(host.status));
    if (host.control)
        __asm__ volatile("msr fpcr, xzr" ::: "memory");
    return host;
}

void float_mode_leave(float_mode host)
{
    if (host.control)
        __asm__ volatile("msr fpcr, %0" ::"r"(host.control) : "memory");
    __asm__ volatile("msr fpsr, %0" ::"r"(host.status) : "memory");
}

#else
#error "fpjit runs on x86-64 and AArch64"
#endif

/* Volatile, so that the conversions stay between the two calls. */
double float_widened(float number)
{
    float_mode host = float_mode_enter();
    volatile float given = number;
    volatile double wide = given;
    float_mode_leave(host);
    return wide;
}

float double_narrowed(double number)
{
    float_mode host = float_mode_enter();
    volatile double given = number;
    volatile float narrow = (float)given;
    float_mode_leave(host);
    return narrow;
}

library_float_mode library_float_mode_enter(void)
{
    library_float_mode host;
    fegetenv(&host.environment);
    host.vector = float_mode_enter();
    fesetenv(FE_DFL_ENV);
    return host;
}

void library_float_mode_leave(const library_float_mode *host)
{
    fesetenv(&host->environment);
    float_mode_leave(host->vector);
}
