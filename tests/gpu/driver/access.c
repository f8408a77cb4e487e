/* The instructions that touch memory. Every access must be aligned and within its allocation. */
#include "gpu/driver/machine.h"

#include "base/numbers.h"

#include <inttypes.h>

/* A stamp is the epoch and a thread, or one of these. */
enum { THREAD_BITS = 12, TENSOR_COPY = 0xffd, MANY_THREADS = 0xffe, ATOMICS = 0xfff };

static uint64_t window_of(uint64_t flags)
{
    return flags & FLAG(SHARED)  ? SHARED_WINDOW
           : flags & FLAG(LOCAL) ? LOCAL_WINDOW
           : flags & FLAG(PARAM) ? PARAM_WINDOW
                                 : 0;
}

void run_cvta(warp *w, const instruction *in)
{
    uint64_t base = window_of(in->flags) << WINDOW_SHIFT;
    lanes result;
    for (int i = 0; i < LANES; i++)
        result.of[i] = input(w, in, 0)[i] + (in->flags & FLAG(TO) ? -base : base);
    output(w, in, 0, &result);
}

static void check_settled(const warp *w, const instruction *in, int lane, const shadow *s,
                          access_kind kind)
{
    if (s->is_awaited || (kind != READS && s->pins))
        fault(w, in, lane, "shared memory at %td %s", 4 * (s - w->block->shadows),
              s->is_awaited ? "awaits a copy" : "may still be read by a wgmma");
}

static void check_shared(const warp *w, const instruction *in, int lane, uint64_t offset,
                         size_t bytes, access_kind kind)
{
    uint32_t epoch = w->block->epoch,
             mine = epoch << THREAD_BITS | (uint32_t)(w->first_thread + lane);
    uint32_t writer = kind == UPDATES ? mine | ATOMICS : mine;
    for (shadow *s = w->block->shadows + offset / 4;
         s <= w->block->shadows + (offset + bytes - 1) / 4; s++) {
        check_settled(w, in, lane, s, kind);
        bool others_wrote =
            s->written >> THREAD_BITS == epoch && s->written != mine && s->written != writer;
        bool others_read = s->read >> THREAD_BITS == epoch && s->read != mine;
        if (others_wrote || (kind != READS && others_read))
            fault(w, in, lane, "a race on shared memory at %" PRIu64, offset);
        if (kind != WRITES && !s->written)
            fault(w, in, lane, "shared memory at %" PRIu64 " was never written", offset);
        if (kind == READS)
            s->read = others_read ? epoch << THREAD_BITS | MANY_THREADS : mine;
        else
            *s = (shadow){writer, s->read, w->block->fences[w->first_thread + lane]};
    }
}

static uint8_t *within(uint8_t *start, uint64_t size, uint64_t offset, size_t bytes)
{
    return offset <= size && bytes <= size - offset ? start + offset : NULL;
}

uint8_t *access_memory(const warp *w, const instruction *in, int lane, uint64_t flags,
                       uint64_t address, size_t bytes, access_kind kind)
{
    const thread_block *b = w->block;
    uint64_t window = window_of(flags);
    if (!(flags & SPACE_FLAGS) || (!window && address >> WINDOW_SHIFT == DATA_WINDOW))
        window = address >> WINDOW_SHIFT;
    uint64_t offset = (uint32_t)address, local_bytes = (uint64_t)b->module->local_bytes;
    if (window == PARAM_WINDOW && offset >= CALL_PARAMETERS) {
        window = LOCAL_WINDOW;
        offset -= CALL_PARAMETERS;
    }
    uint8_t *place = NULL;
    if (window == SHARED_WINDOW)
        place = within(b->shared, b->launch->shared_bytes, offset, bytes);
    else if (window == LOCAL_WINDOW)
        place = within(w->local + (uint64_t)lane * local_bytes, local_bytes, offset, bytes);
    else if (window == PARAM_WINDOW)
        place = kind == READS
                    ? within(b->launch->parameters, b->launch->parameter_bytes, offset, bytes)
                    : NULL;
    else if (window == DATA_WINDOW)
        place = kind == READS
                    ? within(b->module->data, (uint64_t)b->module->data_bytes, offset, bytes)
                    : NULL;
    else {
        place = device_bytes(b->module->gpu, address, bytes);
        b->warps[w->first_thread / LANES].unfenced_lanes |= (uint32_t)(kind == WRITES) << lane;
        *(kind == READS ? &b->traffic->read : &b->traffic->written) += bytes;
    }
    if (!place || (address & (bytes - 1)))
        fault(w, in, lane, "%zu bytes at 0x%" PRIx64 " are %s", bytes, address,
              place ? "misaligned" : "out of bounds");
    if (window == SHARED_WINDOW)
        check_shared(w, in, lane, offset, bytes, kind);
    if (window == SHARED_WINDOW && b->traffic->counts_conflicts && bytes <= 16) {
        w->block->touching_lanes |= 1U << lane;
        w->block->touched[lane] = (uint32_t)offset;
        w->block->touched_bytes = (uint32_t)max64((int64_t)bytes, 4);
    }
    return place;
}

/* Lanes go 128 bytes at a time, and then each bank serves one address in a turn. */
void count_conflicts(thread_block *b)
{
    int together = (int)(128 / b->touched_bytes);
    for (int first = 0; first < LANES; first += together) {
        int turns[LANES] = {0}, most = 1;
        for (int lane = first; lane < first + together; lane++) {
            bool is_new = b->touching_lanes >> lane & 1;
            for (int other = first; other < lane; other++)
                is_new = is_new && !(b->touching_lanes >> other & 1 &&
                                     b->touched[other] / 4 == b->touched[lane] / 4);
            turns[b->touched[lane] / 4 % LANES] += is_new;
            most = (int)max64(most, turns[b->touched[lane] / 4 % LANES]);
        }
        b->traffic->conflicts += (size_t)most - 1;
    }
    b->touching_lanes = 0;
}

void run_device_fence(warp *w, const instruction *in)
{
    (void)in;
    w->unfenced_lanes &= ~w->active;
}

static inline uint8_t *locate(const warp *w, const instruction *in, int lane, size_t bytes,
                              access_kind kind)
{
    return access_memory(w, in, lane, in->flags, input(w, in, 0)[lane] + (uint64_t)in->offset,
                         bytes, kind);
}

const uint8_t *access_pin(warp *w, const instruction *in, uint32_t offset)
{
    const thread_block *b = w->block;
    if (!within(b->shared, b->launch->shared_bytes, offset, 16))
        fault(w, in, 0, "shared memory at %u is out of bounds", offset);
    for (shadow *s = b->shadows + offset / 4; s < b->shadows + offset / 4 + 4; s++) {
        uint32_t writer = s->written & ATOMICS;
        check_settled(w, in, 0, s, READS);
        if (!s->written)
            fault(w, in, 0, "shared memory at %u was never written", offset);
        if (writer != TENSOR_COPY && (writer == ATOMICS || b->known_fences[writer] == s->fences))
            fault(w, in, 0, "no proxy fence and barrier follow the store to shared memory at %u",
                  offset);
        s->pins++;
    }
    *LIST_ADD(w->queues->pinned) = offset;
    return b->shared + offset;
}

void access_await(const warp *w, const instruction *in, int lane, uint32_t offset, size_t bytes)
{
    access_memory(w, in, lane, FLAG(SHARED), offset, bytes, WRITES);
    for (size_t i = 0; i < bytes / 4; i++)
        w->block->shadows[offset / 4 + i].is_awaited = true;
}

void access_land(thread_block *b, uint32_t offset, size_t bytes, int writer)
{
    uint32_t stamp = b->epoch << THREAD_BITS | (uint32_t)(writer < 0 ? TENSOR_COPY : writer);
    for (size_t i = 0; i < bytes / 4; i++)
        b->shadows[offset / 4 + i] = (shadow){stamp, 0, writer < 0 ? 0 : b->fences[writer]};
}

void access_publish_fences(const warp *w)
{
    memcpy(w->block->known_fences + w->first_thread, w->block->fences + w->first_thread,
           LANES * sizeof *w->block->fences);
}

void run_proxy_fence(warp *w, const instruction *in)
{
    (void)in;
    FOR_ACTIVE_LANES(w)
    w->block->fences[w->first_thread + lane]++;
}

/* A constant size makes each copy one move. */
static inline void copy_small(void *to, const void *from, size_t bytes)
{
    if (bytes == 4)
        memcpy(to, from, 4);
    else if (bytes == 8)
        memcpy(to, from, 8);
    else if (bytes == 1)
        memcpy(to, from, 1);
    else
        memcpy(to, from, 2);
}

void run_ld(warp *w, const instruction *in)
{
    const ptx_type type = *in->type;
    size_t bytes = (size_t)type.bits / 8;
    FOR_ACTIVE_LANES(w)
    {
        const uint8_t *from = locate(w, in, lane, bytes * (size_t)in->output_count, READS);
        for (int k = 0; k < in->output_count; k++, from += bytes) {
            uint64_t bits = 0;
            copy_small(&bits, from, bytes);
            w->registers[in->outputs[k]].of[lane] = extended(&type, bits);
        }
    }
}

void run_st(warp *w, const instruction *in)
{
    size_t bytes = (size_t)in->type->bits / 8;
    FOR_ACTIVE_LANES(w)
    {
        uint8_t *to = locate(w, in, lane, bytes * (size_t)(in->input_count - 1), WRITES);
        for (int k = 1; k < in->input_count; k++, to += bytes)
            copy_small(to, &input(w, in, k)[lane], bytes);
    }
}

/* This is how a thread block tells others of its stores. */
static void compare_and_swap(warp *w, const instruction *in, size_t bytes)
{
    for (unsigned i = 0; i < w->block->launch->threads / LANES; i++)
        if (w->block->warps[i].unfenced_lanes)
            fault(w, in, 0, "no fence follows a store to device memory by warp %u", i);
    FOR_ACTIVE_LANES(w)
    {
        uint8_t *place = locate(w, in, lane, bytes, UPDATES);
        uint64_t old = 0;
        copy_small(&old, place, bytes);
        if (old == extended(in->type, input(w, in, 1)[lane]))
            copy_small(place, &input(w, in, 2)[lane], bytes);
        w->registers[in->outputs[0]].of[lane] = old;
    }
}

void run_atom(warp *w, const instruction *in)
{
    size_t bytes = (size_t)in->type->bits / 8;
    if (in->flags & FLAG(CAS)) {
        compare_and_swap(w, in, bytes);
        return;
    }
    bool adds = (in->flags & FLAG(ADD)) && in->type->class == FLOAT && bytes == sizeof(double);
    if (!adds && (in->type->class != UNSIGNED || !(in->flags & (FLAG(MAX) | FLAG(OR)))))
        fault(w, in, 0, "only unsigned maxima, ors and sums of f64 are known");
    FOR_ACTIVE_LANES(w)
    {
        uint8_t *place = locate(w, in, lane, bytes, UPDATES);
        uint64_t old = 0, offered = extended(in->type, input(w, in, 1)[lane]);
        copy_small(&old, place, bytes);
        if (adds)
            offered = bits_of_double(double_of_bits(old) + double_of_bits(offered));
        if (in->flags & FLAG(OR))
            offered |= old;
        if (adds || offered > old)
            copy_small(place, &offered, bytes);
        w->registers[in->outputs[0]].of[lane] = old;
    }
}
