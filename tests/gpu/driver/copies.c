/* Asynchronous copies into shared memory, and the mbarriers that some of them report to. */
#include "gpu/driver/state.h"

#include "base/numbers.h"

enum { SWIZZLED_ROW = 128, SWIZZLE_PERIOD = 1024, MAP_ALIGNMENT = 64 };

/* ---- cp.async ---- */

void run_cp_async(warp *w, const instruction *in)
{
    FOR_ACTIVE_LANES(w)
    {
        uint32_t to = (uint32_t)(input(w, in, 0)[lane] + (uint64_t)in->offset);
        uint64_t from = input(w, in, 1)[lane] + (uint64_t)in->second_offset;
        uint32_t bytes = (uint32_t)input(w, in, 2)[lane];
        uint32_t source_bytes = in->input_count > 3 ? (uint32_t)input(w, in, 3)[lane] : bytes;
        if (in->ends_with_predicate)
            source_bytes = source_bytes & 1 ? 0 : bytes;
        if ((bytes != 4 && bytes != 8 && bytes != 16) || source_bytes > bytes)
            fault(w, in, lane, "it cannot copy %u of %u bytes", source_bytes, bytes);
        const uint8_t *source = device_bytes(w->block->module->gpu, from, source_bytes);
        if (from % bytes != 0 || (source_bytes && !source))
            fault(w, in, lane, "the source is %s", from % bytes ? "misaligned" : "out of bounds");
        access_await(w, in, lane, to, bytes);
        *LIST_ADD(w->queues->copies) = (thread_copy){source,
                                                     to,
                                                     w->copy_groups[lane],
                                                     ++w->block->serial,
                                                     (uint8_t)lane,
                                                     (uint8_t)bytes,
                                                     (uint8_t)source_bytes};
    }
}

void run_cp_async_past_l1(warp *w, const instruction *in)
{
    if ((uint32_t)input(w, in, 2)[0] != 16)
        fault(w, in, 0, "only 16 bytes can pass L1 by");
    run_cp_async(w, in);
}

void run_cp_commit(warp *w, const instruction *in)
{
    (void)in;
    FOR_ACTIVE_LANES(w)
    w->copy_groups[lane]++;
}

/* Those of these lanes that are in a group before the newest so many, or began by that serial. */
static void land_copies(warp *w, uint32_t of_lanes, uint32_t newest, uint32_t serial)
{
    size_t kept = 0;
    for (size_t i = 0; i < w->queues->copies.count; i++) {
        thread_copy copy = w->queues->copies.items[i];
        if (!(of_lanes >> copy.lane & 1) ||
            (w->copy_groups[copy.lane] - copy.group <= newest && copy.serial > serial)) {
            w->queues->copies.items[kept++] = copy;
            continue;
        }
        memset(w->block->shared + copy.to, 0, copy.bytes);
        if (copy.source_bytes)
            memcpy(w->block->shared + copy.to, copy.from, copy.source_bytes);
        access_land(w->block, copy.to, copy.bytes, w->first_thread + copy.lane);
    }
    w->queues->copies.count = kept;
}

void run_cp_wait(warp *w, const instruction *in)
{
    land_copies(w, w->active, (uint32_t)input(w, in, 0)[0], 0);
}

/* ---- mbarrier ---- */

static mbarrier *mbarrier_at(const warp *w, const instruction *in, int lane, uint64_t address)
{
    thread_block *b = w->block;
    for (mbarrier *m = b->mbarriers; m < b->mbarriers + b->mbarrier_count; m++)
        if (m->offset == (uint32_t)address)
            return m;
    fault(w, in, lane, "no mbarrier was made at %u", (uint32_t)address);
}

static void end_phase_if_due(thread_block *b, mbarrier *m)
{
    if (m->pending || m->bytes)
        return;
    m->pending = m->expected;
    m->phase++;
    b->epoch++;
}

/* Its bytes are marked as awaited for good, so that any other use of them faults. */
void run_mbarrier_init(warp *w, const instruction *in)
{
    thread_block *b = w->block;
    FOR_ACTIVE_LANES(w)
    {
        uint32_t offset = (uint32_t)(input(w, in, 0)[lane] + (uint64_t)in->offset);
        int count = (int)input(w, in, 1)[lane], maker = w->first_thread + lane;
        if (count < 1 || b->mbarrier_count == MOST_MBARRIERS)
            fault(w, in, lane, "a count of %d, or too many mbarriers", count);
        access_await(w, in, lane, offset, sizeof(uint64_t));
        b->mbarriers[b->mbarrier_count++] =
            (mbarrier){offset, 0, count, count, 0, b->fences[maker], maker};
    }
}

void run_mbarrier_arrive(warp *w, const instruction *in)
{
    access_publish_fences(w);
    FOR_ACTIVE_LANES(w)
    {
        mbarrier *m = mbarrier_at(w, in, lane, input(w, in, 0)[lane] + (uint64_t)in->offset);
        if (m->pending-- == 0)
            fault(w, in, lane, "more arrivals than the mbarrier expects");
        m->bytes += in->input_count > 1 ? (uint32_t)input(w, in, 1)[lane] : 0;
        end_phase_if_due(w->block, m);
    }
}

void run_cp_arrive(warp *w, const instruction *in)
{
    int lane = __builtin_ctz(w->active);
    *LIST_ADD(w->block->queues->arrivals) =
        (late_arrival){w, mbarrier_at(w, in, lane, input(w, in, 0)[lane] + (uint64_t)in->offset),
                       w->active, w->block->serial};
}

bool late_arrival_land(thread_block *b)
{
    if (!b->queues->arrivals.count)
        return false;
    late_arrival *all = b->queues->arrivals.items, late = all[0];
    memmove(all, all + 1, --b->queues->arrivals.count * sizeof *all);
    land_copies(late.by, late.lanes, UINT32_MAX, late.serial);
    late.barrier->pending -= __builtin_popcount(late.lanes);
    if (late.barrier->pending < 0)
        trap_spring(b->trap, "more arrivals than the mbarrier expects");
    end_phase_if_due(b, late.barrier);
    return true;
}

/* It asks whether the phase of that parity is over: the one before the first counts as over. */
void run_mbarrier_try_wait(warp *w, const instruction *in)
{
    lanes is_over = {0};
    for (int lane = 0; lane < LANES && w->has_polled; lane++) {
        const mbarrier *m = mbarrier_at(w, in, lane, input(w, in, 0)[lane] + (uint64_t)in->offset);
        if ((uint32_t)input(w, in, 1)[lane] > 1)
            fault(w, in, lane, "a parity is 0 or 1");
        is_over.of[lane] = m->phase % 2 != (uint32_t)input(w, in, 1)[lane];
        w->is_asleep = w->is_asleep || !is_over.of[lane];
    }
    if (w->is_asleep)
        return;
    w->has_polled = !w->has_polled;
    output(w, in, 0, &is_over);
}

/* ---- Tensor maps. Only matrices with swizzled boxes of 128-byte rows are known. ---- */

CUresult cuTensorMapEncodeTiled(CUtensorMap *made, CUtensorMapDataType type, uint32_t rank,
                                void *address, const uint64_t *sizes, const uint64_t *strides,
                                const uint32_t *box, const uint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill)
{
    BEGIN(NEEDS_CONTEXT);
    uint32_t element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 1;
    if (current_context()->capability < 90 || type > CU_TENSOR_MAP_DATA_TYPE_UINT16 || rank != 2 ||
        interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || swizzle != CU_TENSOR_MAP_SWIZZLE_128B ||
        fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE || steps[0] != 1 || steps[1] != 1 ||
        box[0] * element_bytes != SWIZZLED_ROW)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "this kind of tensor map is not known");
    if ((uintptr_t)made % MAP_ALIGNMENT != 0 || (uintptr_t)address % 16 != 0 ||
        (sizes[0] - 1) >> 32 || (sizes[1] - 1) >> 32 || strides[0] % 16 != 0 || strides[0] >> 40 ||
        strides[0] < sizes[0] * element_bytes || box[1] - 1 >= 256 ||
        promotion > CU_TENSOR_MAP_L2_PROMOTION_L2_256B)
        return refuse(CUDA_ERROR_INVALID_VALUE, "the tensor map breaks a rule of cuda.h");
    tensor_map map = {TENSOR_MAP_MARK, (uintptr_t)address, {sizes[0], sizes[1]},
                      strides[0],      {box[0], box[1]},   element_bytes};
    memcpy(memset(made, 0, sizeof *made), &map, sizeof map);
    return CUDA_SUCCESS;
}

void run_cp_tensor(warp *w, const instruction *in)
{
    FOR_ACTIVE_LANES(w)
    {
        tensor_copy copy = {
            .to = (uint32_t)(input(w, in, 0)[lane] + (uint64_t)in->offset),
            .position = {(int32_t)input(w, in, 2)[lane], (int32_t)input(w, in, 3)[lane]},
            .barrier = mbarrier_at(w, in, lane, input(w, in, 4)[lane])};
        uint64_t map = input(w, in, 1)[lane] + (uint64_t)in->second_offset;
        memcpy(&copy.map, access_memory(w, in, lane, 0, map, MAP_ALIGNMENT, READS),
               sizeof copy.map);
        if (copy.map.mark != TENSOR_MAP_MARK || map >> WINDOW_SHIFT == LOCAL_WINDOW)
            fault(w, in, lane, "that is no tensor map, or a thread's own copy of one");
        if (copy.to % SWIZZLE_PERIOD != 0)
            fault(w, in, lane, "a swizzled box at %u is misaligned", copy.to);
        if (w->block->known_fences[copy.barrier->maker] == copy.barrier->fences)
            fault(w, in, lane, "no proxy fence and barrier follow the making of the mbarrier");
        for (uint32_t row = 0; row < copy.map.box[1]; row++)
            access_await(w, in, lane, copy.to + row * SWIZZLED_ROW, SWIZZLED_ROW);
        *LIST_ADD(w->block->queues->copies) = copy;
    }
}

/* Whatever lies outside the tensor reads as zero, and still counts as bytes that came. */
static void copy_row(thread_block *b, const tensor_copy *copy, uint32_t row)
{
    const tensor_map *map = &copy->map;
    uint8_t bytes[SWIZZLED_ROW] = {0};
    int64_t y = (int64_t)copy->position[1] + row, first = max64(copy->position[0], 0);
    int64_t count = min64((int64_t)copy->position[0] + map->box[0], (int64_t)map->sizes[0]) - first;
    if ((uint64_t)y < map->sizes[1] && count > 0) {
        size_t length = (size_t)count * map->element_bytes;
        const uint8_t *from = device_bytes(b->module->gpu,
                                           map->address + (uint64_t)y * map->row_stride +
                                               (uint64_t)first * map->element_bytes,
                                           length);
        if (!from)
            trap_spring(b->trap, "a tensor map reaches out of bounds");
        memcpy(bytes + (first - copy->position[0]) * map->element_bytes, from, length);
    }
    for (uint32_t i = 0; i < SWIZZLED_ROW; i += 16)
        memcpy(b->shared + swizzled(copy->to + row * SWIZZLED_ROW + i), bytes + i, 16);
}

bool tensor_copy_land(thread_block *b)
{
    if (!b->queues->copies.count)
        return false;
    tensor_copy *all = b->queues->copies.items, copy = all[0];
    memmove(all, all + 1, --b->queues->copies.count * sizeof *all);
    size_t bytes = (size_t)copy.map.box[1] * SWIZZLED_ROW;
    for (uint32_t row = 0; row < copy.map.box[1]; row++)
        copy_row(b, &copy, row);
    access_land(b, copy.to, bytes, -1);
    b->traffic->mapped += bytes;
    copy.barrier->bytes -= (int64_t)bytes;
    end_phase_if_due(b, copy.barrier);
    return true;
}
