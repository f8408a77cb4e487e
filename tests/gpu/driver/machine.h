/* Runs one launch of a parsed kernel, a thread block at a time.
 *
 * The lanes of a warp that are at the same instruction run it together, which is many times faster
 * than a thread at a time. That would hide races, so every access to shared memory is checked
 * against those that other threads made since the last barrier. */
#ifndef FPJIT_TESTS_GPU_DRIVER_MACHINE_H
#define FPJIT_TESTS_GPU_DRIVER_MACHINE_H

#include "gpu/driver/ptx.h"

#define EVERY_LANE UINT32_MAX

enum { POISON_BYTE = 0xcd };

typedef struct kernel_launch {
    const ptx_function *function;
    unsigned grid[3], threads, shared_bytes;
    uint8_t *parameters;
    size_t parameter_bytes;
    bool is_reversed; /* Blocks and warps then run from last to first. */
} kernel_launch;

/* Returns false, with the trap's message set, if the kernel faults. */
bool machine_run(const kernel_launch *launch, trap *t);

/* The driver's part: the host's memory behind a device address, or NULL. */
uint8_t *device_bytes(int gpu, uint64_t address, size_t bytes);

/* ---- For the instructions ---- */

/* Who last wrote and read a word of shared memory, and between which barriers. */
typedef struct shadow {
    uint32_t written, read;
} shadow;

typedef struct thread_block {
    const kernel_launch *launch;
    const ptx_module *module;
    trap *trap;
    const lanes *constants;
    uint8_t *shared;
    shadow *shadows;
    uint32_t epoch;
} thread_block;

/* Lanes that are at one instruction. */
typedef struct strand {
    int next;
    uint32_t lanes;
    bool is_waiting; /* For the others, at a barrier or a shuffle. */
} strand;

struct warp {
    thread_block *block;
    lanes *registers;
    uint8_t *local;
    int first_thread;
    uint32_t alive, active;
    strand strands[LANES];
    int strand_count;
};

_Noreturn void fault(const warp *w, const instruction *in, int lane, const char *pattern, ...)
    PRINTF_LIKE(4, 5);

static inline const uint64_t *input(const warp *w, const instruction *in, int index)
{
    int number = in->inputs[index];
    return number < 0 ? w->block->constants[-1 - number].of : w->registers[number].of;
}

static inline void output(warp *w, const instruction *in, int index, const lanes *result)
{
    lanes *to = &w->registers[in->outputs[index]];
    if (w->active == EVERY_LANE) {
        *to = *result;
        return;
    }
    for (uint64_t i = 0; i < LANES; i++)
        to->of[i] = (uint64_t)w->active >> i & 1 ? result->of[i] : to->of[i];
}

/* Extends the type's bits to 64, by its sign if it has one. */
static inline uint64_t extended(const ptx_type *type, uint64_t bits)
{
    uint64_t sign = (uint64_t)(type->class == SIGNED) << (type->bits - 1);
    return ((bits & UINT64_MAX >> (64 - type->bits)) ^ sign) - sign;
}

#define FOR_ACTIVE_LANES(w)                  \
    for (int lane = 0; lane < LANES; lane++) \
        if ((w)->active >> lane & 1)

behaviour run_mov, run_add, run_sub, run_mul, run_mad, run_div, run_rem, run_rcp, run_fma, run_neg,
    run_abs, run_copysign, run_min, run_max, run_and, run_or, run_xor, run_not, run_shl, run_shr,
    run_shf, run_bfe, run_bfi, run_prmt, run_setp, run_selp, run_cvt, run_shfl, run_vote, run_cvta,
    run_ld, run_st, run_atom;

#endif
