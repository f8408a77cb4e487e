/* Panels of bf16 pairs. The instruction adds a pair's upper product and then its lower one, each as
 * an FMA would, but it flushes subnormals. So with modest factors, it gives the bits of f32 panels.
 */
#include "runtime/cpu/gemm.h"

#include "base/numbers.h"

enum { LANES = 16 };
typedef uint64_t wide_pairs __attribute__((vector_size(4 * LANES)));
typedef uint32_t pairs __attribute__((vector_size(2 * LANES), aligned(4), may_alias));
typedef uint32_t entries __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Only a target with these instructions has such panels. */
#if defined(__x86_64__)
#define WIDE __attribute__((target("avx512f")))
#else
#define WIDE
#endif

/* Nonzero in each lane that is not a bf16, or is neither zero nor within range. */
#define MISFITS(x)               \
    (((x) & 0xffff) |            \
     (entries)(((x) << 1 != 0) & \
               (((x) << 1) - ((127U - RESCALING_BINADES) << 24) >= 2U * RESCALING_BINADES << 24)))

WIDE static bool are_clear(const entries *flags)
{
    uint32_t any = 0;
    for (int i = 0; i < LANES; i++)
        any |= (*flags)[i];
    return !any;
}

WIDE bool gemm_pair_a(const gemm_thread *t, int64_t rows)
{
    int64_t depth = t->end_k - t->first_k, padded = round_up(depth, LANES),
            pitch = 4 * (int64_t)t->layout->work->a_pitch;
    entries misfits = {0};
    for (int64_t row = 0; row < rows; row++) {
        memset(t->a + row * pitch + 4 * depth, 0, (size_t)(4 * (padded - depth)));
        const entries *from = (const entries *)(t->a + row * pitch);
        pairs *to = (pairs *)(t->a_pairs + row * pitch);
        for (int64_t i = 0; i < padded / LANES; i++) {
            misfits |= MISFITS(from[i]);
            to[i] = __builtin_convertvector((wide_pairs)from[i] | (wide_pairs)from[i] >> 48, pairs);
        }
    }
    return are_clear(&misfits);
}

WIDE bool gemm_pair_b(const gemm_thread *t, extent size)
{
    int64_t width = t->layout->work->blocking.tile_columns, vectors = width / LANES;
    entries misfits = {0};
    for (int64_t column = 0; column < size.columns; column += width) {
        entries *rows = (entries *)(t->operands[GEMM_B].data + column * t->b_column_bytes);
        for (int64_t i = 0; i < vectors && size.rows % 2; i++)
            rows[size.rows * vectors + i] = (entries){0};
        for (int64_t k = 0; k < size.rows; k += 2) {
            for (int64_t i = 0; i < vectors; i++) {
                entries first = rows[k * vectors + i], second = rows[(k + 1) * vectors + i];
                misfits |= MISFITS(first) | MISFITS(second);
                rows[k / 2 * vectors + i] = first | second >> 16;
            }
        }
    }
    return are_clear(&misfits);
}
