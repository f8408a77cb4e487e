/* Runs one launch of a parsed kernel, a thread block at a time.
 *
 * The lanes of a warp that are at the same instruction run it together, which is many times faster
 * than a thread at a time. That would hide races, so every access to shared memory is checked
 * against those that other threads made since the last barrier. Whatever is asynchronous happens as
 * late as it may, and until then its memory and its registers are out of bounds. */
#ifndef FPJIT_TESTS_GPU_DRIVER_MACHINE_H
#define FPJIT_TESTS_GPU_DRIVER_MACHINE_H

#include "gpu/driver/ptx.h"

#define EVERY_LANE UINT32_MAX

enum { POISON_BYTE = 0xcd, MOST_WARPS = 32, MOST_MBARRIERS = 32 };

typedef struct kernel_launch {
    const ptx_function *function;
    unsigned grid[3], threads, shared_bytes;
    uint8_t *parameters;
    size_t parameter_bytes;
    bool is_reversed; /* Blocks and warps then run from last to first. */
} kernel_launch;

/* The first two are bytes of device memory that instructions touched. */
typedef struct memory_traffic {
    size_t read, written;
    bool counts_conflicts;
    /* The extra turns that banks of shared memory took, the bytes that tensor maps brought there,
     * and the events of rare paths. */
    size_t conflicts, mapped, events;
} memory_traffic;

/* Returns false, with the trap's message set, if the kernel faults. */
bool machine_run(const kernel_launch *launch, memory_traffic *traffic, trap *t);

/* The driver's part: the host's memory behind a device address, or NULL. */
uint8_t *device_bytes(int gpu, uint64_t address, size_t bytes);

/* ---- For the instructions ---- */

/* Who last wrote and read a word of shared memory, and between which barriers. */
typedef struct shadow {
    uint32_t written, read;
    uint16_t fences;    /* How many proxy fences its writer had passed. */
    uint8_t is_awaited; /* An asynchronous copy is on its way there. */
    uint8_t pins;       /* Of the wgmma instructions that may still read it. */
} shadow;

/* A list whose memory is kept from launch to launch. */
#define LIST_OF(type)       \
    struct {                \
        type *items;        \
        size_t count, room; \
    }

void *list_grow(void *items, size_t count, size_t *room, size_t size);

#define LIST_ADD(list)                                                                         \
    ((list).items = list_grow((list).items, (list).count, &(list).room, sizeof *(list).items), \
     &(list).items[(list).count++])

typedef struct mbarrier {
    uint32_t offset, phase;
    int expected, pending;
    int64_t bytes;
    int fences; /* As in a shadow, of the thread that made it. */
    int maker;
} mbarrier;

/* What cuTensorMapEncodeTiled leaves in its opaque result. */
typedef struct tensor_map {
    uint64_t mark, address, sizes[2], row_stride;
    uint32_t box[2], element_bytes;
} tensor_map;

#define TENSOR_MAP_MARK UINT64_C(0x70616d726f736e65)

typedef struct tensor_copy {
    tensor_map map;
    uint32_t to;
    int32_t position[2];
    mbarrier *barrier;
} tensor_copy;

typedef struct thread_copy {
    const uint8_t *from;
    uint32_t to, group, serial;
    uint8_t lane, bytes, source_bytes;
} thread_copy;

/* Of some lanes, once the copies that their warp began before it have landed. */
typedef struct late_arrival {
    warp *by;
    mbarrier *barrier;
    uint32_t lanes, serial;
} late_arrival;

/* An accumulator of a wgmma, until its warp has waited. */
typedef struct held_register {
    int number;
    uint32_t of[LANES];
} held_register;

/* All that a warp has started and not yet seen the end of. */
typedef struct warp_queues {
    LIST_OF(thread_copy) copies;
    LIST_OF(held_register) accumulators;
    LIST_OF(uint32_t) pinned; /* Offsets of 16 bytes each. */
} warp_queues;

typedef struct block_queues {
    LIST_OF(tensor_copy) copies;
    LIST_OF(late_arrival) arrivals;
    warp_queues warps[MOST_WARPS];
} block_queues;

typedef struct thread_block {
    const kernel_launch *launch;
    const ptx_module *module;
    trap *trap;
    const lanes *constants;
    uint8_t *shared;
    shadow *shadows;
    uint32_t epoch; /* Advances at each barrier, and with each phase of an mbarrier. */
    block_queues *queues;
    warp *warps;
    mbarrier mbarriers[MOST_MBARRIERS];
    int mbarrier_count, timeouts;
    memory_traffic *traffic;
    uint32_t serial; /* Of the last copy by a thread. */
    int named_arrivals, named_phase, spare_registers;
    /* What the instruction under way has touched of shared memory. */
    uint32_t touching_lanes, touched[LANES], touched_bytes;
    /* For each thread: its proxy fences, and those that it has told others of at a barrier. */
    uint16_t fences[MOST_WARPS * LANES], known_fences[MOST_WARPS * LANES];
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
    uint32_t copy_groups[LANES];
    bool is_at_barrier, is_asleep;
    bool has_polled; /* The first try of each wait fails, as it may on hardware. */
    bool may_start_wgmma, has_open_wgmma;
    int awaited_phase;       /* Of the named barrier, or 0. */
    uint32_t unfenced_lanes; /* That have stored to device memory since their last fence. */
    warp_queues *queues;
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

typedef enum access_kind { READS, WRITES, UPDATES } access_kind;

/* The memory at an address in the space that `flags` names. It faults unless the access is sound.
 */
uint8_t *access_memory(const warp *w, const instruction *in, int lane, uint64_t flags,
                       uint64_t address, size_t bytes, access_kind kind);
/* For what reaches shared memory through the asynchronous proxy. A read pins the 16 bytes. */
const uint8_t *access_pin(warp *w, const instruction *in, uint32_t offset);
void access_await(const warp *w, const instruction *in, int lane, uint32_t offset, size_t bytes);
/* Ends that wait. The writer is a thread, or -1 for the tensor memory accelerator. */
void access_land(thread_block *b, uint32_t offset, size_t bytes, int writer);
void access_publish_fences(const warp *w);

/* The 128-byte swizzle, which tensor maps and wgmma share. */
static inline uint32_t swizzled(uint32_t offset)
{
    return offset ^ (offset >> 7 & 7) << 4;
}

/* Each finishes the oldest of its kind, and returns false if there is none. */
bool tensor_copy_land(thread_block *b);
bool late_arrival_land(thread_block *b);
/* After an instruction. */
void count_conflicts(thread_block *b);

behaviour run_cp_arrive, run_setmaxnreg, run_named_barrier, run_device_fence, run_event,
    run_min_halves, run_max_halves, run_dp4a;

behaviour run_nothing, run_trap, run_fma_f16x2, run_fma_bf16x2, run_ldmatrix, run_ldmatrix_trans,
    run_mma, run_cp_async, run_cp_async_past_l1, run_cp_commit, run_cp_wait, run_cp_tensor,
    run_mbarrier_init, run_mbarrier_arrive, run_mbarrier_try_wait, run_proxy_fence, run_wgmma_fence,
    run_wgmma_commit, run_wgmma_wait, run_wgmma;

behaviour run_mov, run_add, run_sub, run_mul, run_mad, run_div, run_rem, run_rcp, run_sqrt, run_fma,
    run_neg, run_abs, run_copysign, run_min, run_max, run_and, run_or, run_xor, run_not, run_shl,
    run_shr, run_shf, run_bfe, run_bfi, run_prmt, run_setp, run_selp, run_cvt, run_shfl, run_vote,
    run_cvta, run_ld, run_st, run_atom;

#endif
