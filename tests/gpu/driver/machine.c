/* Control flow. Of a warp's strands, the one that is furthest behind runs, so they join again as
 * early as they can. A warp runs until it ends, reaches a barrier or sleeps at an mbarrier. */
#include "gpu/driver/machine.h"

#include "base/numbers.h"

#include <fenv.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_TIMEOUTS = 100 };

void fault(const warp *w, const instruction *in, int lane, const char *pattern, ...)
{
    char reason[200];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(reason, sizeof reason, pattern, arguments);
    va_end(arguments);
    trap_spring(w->block->trap, "%s, in thread %d of %s at: %s", reason, w->first_thread + lane,
                w->block->launch->function->name, in->text);
}

void *list_grow(void *items, size_t count, size_t *room, size_t size)
{
    if (count < *room)
        return items;
    *room = 2 * count + 64;
    void *grown = realloc(items, *room * size);
    if (!grown)
        abort();
    return grown;
}

void run_nothing(warp *w, const instruction *in)
{
    (void)w, (void)in;
}

void run_trap(warp *w, const instruction *in)
{
    fault(w, in, __builtin_ctz(w->active), "the kernel trapped");
}

void run_event(warp *w, const instruction *in)
{
    (void)in;
    w->block->traffic->events++;
}

/* Only one is known, beside the barrier of the whole block. */
void run_named_barrier(warp *w, const instruction *in)
{
    thread_block *b = w->block;
    if (in->input_count != 2 || input(w, in, 0)[0] != 1)
        fault(w, in, 0, "only barrier 1 is known, with a count of threads");
    if (!w->awaited_phase) {
        access_publish_fences(w);
        w->awaited_phase = b->named_phase + 1;
        b->named_arrivals = (b->named_arrivals + LANES) % (int)input(w, in, 1)[0];
        b->named_phase += !b->named_arrivals;
        b->epoch += !b->named_arrivals;
    }
    w->is_asleep = b->named_phase < w->awaited_phase;
    w->awaited_phase = w->is_asleep ? w->awaited_phase : 0;
}

/* A kernel starts with all the registers that its threads may have. A warp that wants more sleeps
 * until others have given them up. */
void run_setmaxnreg(warp *w, const instruction *in)
{
    thread_block *b = w->block;
    int wanted = (int)input(w, in, 0)[0],
        more = wanted - (int)round_down(65536 / b->launch->threads, 8);
    if (wanted % 8 != 0 || wanted < 24 || wanted > 256 ||
        (strstr(in->text, ".inc") ? more < 0 : more > 0))
        fault(w, in, 0, "a warp cannot go to %d registers that way", wanted);
    w->is_asleep = more > b->spare_registers;
    b->spare_registers -= w->is_asleep ? 0 : more;
    b->epoch += more < 0;
}

static void add_strand(warp *w, strand made)
{
    if (!made.lanes)
        return;
    for (int i = 0; i < w->strand_count; i++) {
        if (w->strands[i].next == made.next) {
            w->strands[i] = (strand){made.next, w->strands[i].lanes | made.lanes, false};
            return;
        }
    }
    w->strands[w->strand_count++] = made;
}

/* Takes the strand out of the warp's list, and finds where it would next catch up with another. */
static strand take_strand(warp *w, int *limit)
{
    int first = -1;
    for (int i = 0; i < w->strand_count; i++)
        if (!w->strands[i].is_waiting && (first < 0 || w->strands[i].next < w->strands[first].next))
            first = i;
    if (first < 0)
        fault(w, &w->block->module->code[w->strands[0].next], __builtin_ctz(w->strands[0].lanes),
              "a deadlock: the rest of the warp never comes");
    strand taken = w->strands[first];
    w->strands[first] = w->strands[--w->strand_count];
    *limit = INT_MAX;
    for (int i = 0; i < w->strand_count; i++)
        if (w->strands[i].next > taken.next && w->strands[i].next < *limit)
            *limit = w->strands[i].next;
    return taken;
}

static uint32_t guard_lanes(const warp *w, const instruction *in)
{
    uint64_t mask = 0;
    for (uint64_t i = 0; i < LANES; i++)
        mask |= (w->registers[in->guard].of[i] & 1) << i;
    return (uint32_t)(in->is_negated ? ~mask : mask);
}

static uint8_t *call_parameter(const warp *w, int lane, int64_t offset)
{
    return w->local + (int64_t)lane * w->block->module->local_bytes + offset % CALL_PARAMETERS;
}

static void call(warp *w, const instruction *in, int from)
{
    const ptx_function *f = &w->block->module->functions[in->target];
    FOR_ACTIVE_LANES(w)
    {
        w->registers[f->first_register].of[lane] = (uint64_t)from;
        for (int k = 0; k < f->parameter_count; k++)
            memcpy(call_parameter(w, lane, f->parameters[k].offset),
                   call_parameter(w, lane, (int64_t)input(w, in, k)[lane]),
                   (size_t)f->parameters[k].bytes);
    }
    add_strand(w, (strand){f->start, w->active});
}

static void leave(warp *w, const instruction *in)
{
    const ptx_module *m = w->block->module;
    const ptx_function *f = &m->functions[in->target];
    if (f->is_entry) {
        w->alive &= ~w->active;
        return;
    }
    FOR_ACTIVE_LANES(w)
    {
        int from = (int)w->registers[f->first_register].of[lane];
        memcpy(call_parameter(w, lane, m->code[from].offset),
               call_parameter(w, lane, f->result.offset), (size_t)f->result.bytes);
        add_strand(w, (strand){from + 1, 1U << lane});
    }
}

/* Returns whether the warp has reached a barrier. */
static bool run_strand(warp *w, strand s, int limit)
{
    for (; s.next != limit; s.next++) {
        const instruction *in = &w->block->module->code[s.next];
        w->active = in->guard ? s.lanes & guard_lanes(w, in) : s.lanes;
        if (!w->active)
            continue;
        if (in->control == COLLECTIVE &&
            (uint32_t)input(w, in, in->input_count - 1)[__builtin_ctz(s.lanes)] != EVERY_LANE)
            fault(w, in, 0, "only collectives of a whole warp are known");
        if (in->control >= BARRIER && w->active != EVERY_LANE) {
            s.is_waiting = true;
            break;
        }
        if (in->execute) {
            in->execute(w, in);
            if (w->block->touching_lanes)
                count_conflicts(w->block);
            if (w->is_asleep)
                break;
            continue;
        }
        add_strand(w,
                   (strand){s.next + 1, in->control == BARRIER ? s.lanes : s.lanes & ~w->active});
        if (in->control == BRANCH)
            add_strand(w, (strand){in->target, w->active});
        else if (in->control == CALL)
            call(w, in, s.next);
        else if (in->control == RETURN)
            leave(w, in);
        return in->control == BARRIER;
    }
    add_strand(w, s);
    return false;
}

static void run_warp(warp *w)
{
    for (w->is_asleep = false; w->alive && !w->is_at_barrier && !w->is_asleep;) {
        int limit = 0;
        strand next = take_strand(w, &limit);
        w->is_at_barrier = run_strand(w, next, limit);
    }
}

/* A copy that reports to an mbarrier lands only when no warp can go on without it. If there is
 * none, waits time out for a while, as they would on a GPU. */
static void run_to_barrier(thread_block *b, warp *warps, int count)
{
    for (;;) {
        uint32_t epoch = b->epoch;
        const warp *sleeper = NULL;
        for (int i = 0; i < count; i++) {
            warp *w = &warps[b->launch->is_reversed ? count - 1 - i : i];
            run_warp(w);
            sleeper = w->is_asleep ? w : sleeper;
        }
        if (!sleeper)
            return;
        if (b->epoch != epoch || tensor_copy_land(b) || late_arrival_land(b))
            continue;
        if (++b->timeouts > MOST_TIMEOUTS)
            fault(sleeper, &b->module->code[sleeper->strands[0].next], 0,
                  "a deadlock: the wait never ends");
        for (int i = 0; i < count; i++)
            warps[i].has_polled = false;
    }
}

static void start_warp(warp *w, const uint64_t position[3])
{
    const kernel_launch *launch = w->block->launch;
    for (int i = 0; i < LANES; i++) {
        w->registers[THREAD_X].of[i] = (uint64_t)w->first_thread + (uint64_t)i;
        for (int axis = 0; axis < 3; axis++) {
            w->registers[BLOCK_X + axis].of[i] = position[axis];
            w->registers[GRID_X + axis].of[i] = launch->grid[axis];
        }
    }
    w->alive = EVERY_LANE;
    w->strands[0] = (strand){launch->function->start, EVERY_LANE};
    w->strand_count = 1;
    w->awaited_phase = 0;
    w->unfenced_lanes = 0;
    w->is_at_barrier = w->has_polled = w->may_start_wgmma = w->has_open_wgmma = false;
    w->queues = &w->block->queues->warps[w->first_thread / LANES];
    w->queues->copies.count = w->queues->accumulators.count = w->queues->pinned.count = 0;
}

static void run_block(thread_block *b, warp *warps, int count, uint64_t number)
{
    const kernel_launch *launch = b->launch;
    uint64_t position[3] = {number % launch->grid[0], number / launch->grid[0] % launch->grid[1],
                            number / launch->grid[0] / launch->grid[1]};
    memset(b->shadows, 0, (launch->shared_bytes / 4 + 1) * sizeof *b->shadows);
    for (int i = 0; i < count; i++)
        start_warp(&warps[i], position);
    b->warps = warps;
    b->mbarrier_count = b->named_arrivals = b->spare_registers = 0;
    b->queues->copies.count = b->queues->arrivals.count = 0;
    for (b->epoch = 1; warps[0].alive; b->epoch++) {
        run_to_barrier(b, warps, count);
        for (int i = 0; i < count; i++) {
            warps[i].is_at_barrier = false;
            access_publish_fences(&warps[i]);
        }
        for (int i = 1; i < count; i++)
            if (warps[i].alive != warps[0].alive ||
                (warps[i].alive && warps[i].strands[0].next != warps[0].strands[0].next))
                trap_spring(b->trap, "warps 0 and %d of %s do not come to the same barrier", i,
                            launch->function->name);
    }
    if (b->queues->copies.count)
        trap_spring(b->trap, "%s ends while a tensor map's copy is under way",
                    launch->function->name);
}

static bool run_blocks(thread_block *b, warp *warps, int warp_count)
{
    const kernel_launch *launch = b->launch;
    if (setjmp(b->trap->exit))
        return false;
    uint64_t blocks = (uint64_t)launch->grid[0] * launch->grid[1] * launch->grid[2];
    const char *asked = getenv("TEST_DRIVER_LAST_BLOCKS");
    uint64_t count = asked ? (uint64_t)min64(strtoll(asked, NULL, 10), (int64_t)blocks) : blocks;
    for (uint64_t i = 0; i < count; i++)
        run_block(b, warps, warp_count, launch->is_reversed ? blocks - 1 - i : blocks - count + i);
    return true;
}

/* Kept from launch to launch, since fresh pages would take longer than most kernels. */
static void *scratch_memory(size_t bytes)
{
    static void *memory;
    static size_t size;
    if (bytes > size) {
        free(memory);
        size = 2 * bytes;
        if (posix_memalign(&memory, sizeof(lanes), size) != 0)
            abort();
    }
    return memory;
}

bool machine_run(const kernel_launch *launch, memory_traffic *traffic, trap *t)
{
    const ptx_function *f = launch->function;
    const ptx_module *m = f->module;
    size_t count = launch->threads / LANES, registers = (size_t)m->register_count;
    size_t local_bytes = (size_t)m->local_bytes * LANES,
           shared_bytes = (size_t)round_up(launch->shared_bytes + 4, 16);
    size_t lane_count = (size_t)m->constant_count + count * registers;
    size_t shadowed_bytes = shared_bytes + shared_bytes / 4 * sizeof(shadow);
    lanes *constants =
        scratch_memory(lane_count * sizeof(lanes) + shadowed_bytes + count * local_bytes);
    uint8_t *shared = (uint8_t *)(constants + lane_count), *local = shared + shadowed_bytes;
    static block_queues queues;
    thread_block block = {launch,
                          m,
                          t,
                          constants,
                          shared,
                          (shadow *)(shared + shared_bytes),
                          .queues = &queues,
                          .traffic = traffic};
    for (int k = 0; k < m->constant_count; k++)
        for (int i = 0; i < LANES; i++)
            constants[k].of[i] = m->constants[k];

    warp warps[MOST_WARPS] = {{&block}};
    for (size_t i = 0; i < count; i++) {
        warps[i] =
            (warp){&block, constants + m->constant_count + i * registers,
                   memset(local + i * local_bytes, POISON_BYTE, local_bytes), (int)i * LANES};
        memset(warps[i].registers + f->first_register, POISON_BYTE,
               (size_t)(f->end_register - f->first_register) * sizeof(lanes));
    }
    fenv_t host;
    fegetenv(&host);
    fesetenv(FE_DFL_ENV);
    bool finished = run_blocks(&block, warps, (int)count);
    fesetenv(&host);
    return finished;
}
