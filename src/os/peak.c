/* The speed of a core's multipliers. */
#include "os/host.h"
#include "os/process.h"

enum { CHAINS = 12, STEPS = 1 << 16, TRIES = 20 };

/* Each sum is a chain of its own, and there are enough to hide their latency. */
/* NOLINTBEGIN(bugprone-macro-parentheses): the assembler takes bare strings. */
#define DEFINE_CHAINS(name, bytes, instruction, place)                                  \
    static void name(void)                                                              \
    {                                                                                   \
        typedef float floats __attribute__((vector_size(bytes)));                       \
        floats sums[CHAINS] = {0}, zero = {0};                                          \
        for (int step = 0; step < STEPS; step++) {                                      \
            _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) __asm__ volatile( \
                instruction : "+" place(sums[i]) : place(zero));                        \
        }                                                                               \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

#if defined(__x86_64__)
__attribute__((target("avx512f"))) DEFINE_CHAINS(run_512, 64, "vfmadd231ps %1, %1, %0", "v")
    __attribute__((target("avx2,fma"))) DEFINE_CHAINS(run_256, 32, "vfmadd231ps %1, %1, %0", "x")
        DEFINE_CHAINS(run_128, 16, "mulps %1, %0",
                      "x") static void (*const runs[])(void) = {run_128, run_256, run_512};
#else
DEFINE_CHAINS(run_128, 16, "fmla %0.4s, %1.4s, %1.4s", "w")
static void (*const runs[])(void) = {run_128, run_128, run_128};
#endif

double host_fma_rate(int register_bits)
{
    double best = 0;
    for (int i = 0; i < TRIES; i++) {
        double start = monotonic_seconds();
        runs[register_bits / 256]();
        double rate = (double)(CHAINS * STEPS) / (monotonic_seconds() - start);
        best = rate > best ? rate : best;
    }
    return best;
}
