/* The GPU's GEMM schedules, and the heuristic among them. Its choices follow the H100's published
 * rates, not measurements. */
#include "codegen/cuda/mma.h"

#include "base/numbers.h"

#include <inttypes.h>

enum { KNOB_TILE, KNOB_STAGES, KNOB_WARPS, KNOB_SPLIT = KNOB_WARPS, KNOB_FEEDERS = KNOB_WARPS };

enum {
    MOST_STAGES = 8,
    USUAL_STAGES = 4,
    LONGEST_TILE = 256,
    BUSY_BLOCKS = 128, /* About as many as a large GPU has multiprocessors. */
    SHORTEST_WORTHY_RUN = 8,
    SHORTEST_WGMMA_SIDE = 256
};

static const skeleton tiled = {"tiled"};

static const skeleton mma = {
    "mma",
    {{"tile", KNOB_PAIR, "128x128 128x256 256x128 128x64 64x128 64x64 32x128 32x64 16x128 16x64"},
     {"stages", KNOB_NUMBER, "2 3 4 6"},
     {"warps", KNOB_PAIR, "2x4 4x2 2x2 1x4"}}};

static const skeleton narrow = {
    "narrow",
    {{"tile", KNOB_PAIR, "16x128 16x64 16x32 16x256 32x128 32x64 64x128 64x256"},
     {"stages", KNOB_NUMBER, "2 3 4 6"},
     {"split", KNOB_NUMBER, "1 2 4 8"}}};

static const skeleton wgmma = {"wgmma",
                               {{"tile", KNOB_PAIR, "128x128 128x256 256x128 128x64 256x64"},
                                {"stages", KNOB_NUMBER, "3 4 5 6"},
                                {"feeders", KNOB_NUMBER, "4 8"}}};

static extent pair_of(setting s)
{
    return (extent){s.value, s.second};
}

bool mma_shape_of(const gemm_schedule *s, mma_shape *shape)
{
    setting third = s->settings[KNOB_WARPS];
    *shape = (mma_shape){MMA_SYNC, pair_of(s->settings[KNOB_TILE]), pair_of(third),
                         s->settings[KNOB_STAGES].value, 1};
    if (s->skeleton == &narrow) {
        shape->kind = MMA_NARROW;
        shape->warps = (extent){1, shape->tile.columns / SLAB_LINES};
        shape->split = third.value;
    }
    shape->threads = shape->feeders =
        (int)min64(WARP_LANES * shape->warps.rows * shape->warps.columns * shape->split, INT32_MAX);
    if (s->skeleton == &wgmma) {
        shape->kind = MMA_WARPGROUPS;
        shape->warps = (extent){WGMMA_MULTIPLIERS / WARP_LANES, 1};
        shape->feeders = WARP_LANES * third.value;
        shape->threads = WGMMA_MULTIPLIERS + shape->feeders;
    }
    return s->skeleton != &tiled;
}

/* ---- Limits ---- */

static fpjit_status check_power(const char *subject, int64_t value, int64_t least, int64_t most,
                                fpjit_error *error)
{
    if (value >= least && value <= most && (value & (value - 1)) == 0)
        return FPJIT_OK;
    return SCHEDULE_FAIL(error,
                         "%s must be a power of two from %" PRId64 " to %" PRId64 ", not %" PRId64,
                         subject, least, most, value);
}

static fpjit_status check_shape(const mma_shape *shape, fpjit_error *error)
{
    static const extent least_tiles[] = {
        [MMA_SYNC] = {16, 16}, [MMA_NARROW] = {16, SLAB_LINES}, [MMA_WARPGROUPS] = {128, 64}};
    TRY(check_power("the tile's rows", shape->tile.rows, least_tiles[shape->kind].rows,
                    LONGEST_TILE, error));
    TRY(check_power("the tile's columns", shape->tile.columns, least_tiles[shape->kind].columns,
                    LONGEST_TILE, error));
    if (shape->stages < 2 || shape->stages > MOST_STAGES)
        return SCHEDULE_FAIL(error, "stages must be from 2 to %d, not %d", MOST_STAGES,
                             shape->stages);
    if (shape->kind == MMA_WARPGROUPS)
        return check_power("feeders", shape->feeders / WARP_LANES, 4, 8, error);
    if (shape->kind == MMA_NARROW)
        return check_power("split", shape->split, 1, 16, error);
    TRY(check_power("with this tile, the warps down", shape->warps.rows, 1, shape->tile.rows / 16,
                    error));
    return check_power("with this tile, the warps across", shape->warps.columns, 1,
                       shape->tile.columns / 16, error);
}

static fpjit_status lay_out(const gemm_case *product, const gemm_schedule *s, mma_layout *made,
                            fpjit_error *error)
{
    const cuda_target *target = product->target;
    mma_shape shape;
    mma_shape_of(s, &shape);
    if (shape.kind == MMA_WARPGROUPS ? !target->has_wgmma : target->capability < FIRST_WITH_MMA)
        return SCHEDULE_FAIL(error, "%s needs %s, not %s", s->skeleton->name,
                             shape.kind == MMA_WARPGROUPS ? "sm_90a" : "sm_80 or newer",
                             target->name);
    TRY(check_shape(&shape, error));
    TRY(mma_layout_of(product, &shape, made, error));
    const mma_side *sides = made->numerics.sides;
    if (shape.kind == MMA_WARPGROUPS && made->numerics.sums_integers &&
        sides[GEMM_A].type != sides[GEMM_B].type && !target->has_mixed_wgmma)
        return SCHEDULE_FAIL(error,
                             "wgmma needs NVRTC 12.4 or newer for signed by unsigned integers");
    if (target->failed_variants >> mma_variant(made) & 1)
        return FAIL(error, FPJIT_ERROR_DEVICE, "%s failed its check against tiled on this GPU",
                    s->skeleton->name);
    return FPJIT_OK;
}

static fpjit_status check(const gemm_case *product, const gemm_schedule *s, fpjit_error *error)
{
    mma_layout unused;
    return s->skeleton == &tiled ? FPJIT_OK : lay_out(product, s, &unused, error);
}

/* ---- The heuristic ---- */

static int64_t count_blocks(const gemm_case *product, extent tile)
{
    return divide_up(product->rows, tile.rows) * divide_up(product->columns, tile.columns);
}

static bool overshoots(const gemm_case *product, extent tile)
{
    return tile.rows > max64(product->rows, 16) || tile.columns > max64(product->columns, 64);
}

/* The last setting follows from the tile. */
static setting usual_warps(const gemm_case *product, const gemm_schedule *s)
{
    extent tile = pair_of(s->settings[KNOB_TILE]);
    if (s->skeleton == &wgmma)
        return (setting){4};
    if (s->skeleton == &narrow) {
        int64_t warps = count_blocks(product, tile) * divide_up(tile.columns, SLAB_LINES),
                split = 1;
        while (split * tile.columns < 8L * SLAB_LINES && split * warps < 12L * BUSY_BLOCKS &&
               split * SLAB_TERMS < product->depth && split < 4)
            split *= 2;
        return (setting){(int)split};
    }
    int64_t warps = tile.rows * tile.columns >= 128L * 64 ? 8 : 4;
    int64_t down = tile.rows > tile.columns ? 4 : tile.rows > 32 ? 2 : 1;
    down = min64(down, max64(tile.rows / 16, 1));
    return (setting){(int)down, (int)min64(warps / down, max64(tile.columns / 16, 1))};
}

/* The most stages that fit. On mma.sync, a second thread block is worth more than a fourth. */
static bool fill_in(const gemm_case *product, gemm_schedule *s)
{
    const cuda_target *target = product->target;
    mma_layout made;
    if (!s->settings[KNOB_WARPS].value)
        s->settings[KNOB_WARPS] = usual_warps(product, s);
    if (s->settings[KNOB_STAGES].value)
        return lay_out(product, s, &made, NULL) == FPJIT_OK;
    for (int stages = USUAL_STAGES;; stages--) {
        s->settings[KNOB_STAGES].value = stages;
        bool is_legal = lay_out(product, s, &made, NULL) == FPJIT_OK;
        if (stages == 2 || (is_legal && (stages < USUAL_STAGES || s->skeleton == &wgmma ||
                                         2 * made.shared_bytes <= target->shared_bytes)))
            return is_legal;
    }
}

/* Smaller tiles, until there are enough blocks. If none is legal, larger ones may hold the unit. */
static bool choose_tile(const gemm_case *product, gemm_schedule *s)
{
    static const setting warp_tiles[] = {{128, 128}, {64, 128}, {128, 64}, {64, 64}, {32, 128},
                                         {32, 64},   {16, 128}, {16, 64},  {0}};
    static const setting slab_tiles[] = {{64, 128}, {64, 64}, {32, 128}, {32, 64},
                                         {16, 128}, {16, 64}, {16, 32},  {0}};
    static const setting group_tiles[] = {{256, 128}, {128, 128}, {128, 64}, {0}};
    const setting *tile = s->skeleton == &mma      ? warp_tiles
                          : s->skeleton == &narrow ? slab_tiles
                                                   : group_tiles;
    gemm_schedule asked = *s;
    bool has_legal = false;
    for (; tile->value; tile++) {
        gemm_schedule next = asked;
        next.settings[KNOB_TILE] = *tile;
        bool is_legal = fill_in(product, &next);
        if (is_legal || !has_legal)
            *s = next;
        has_legal = has_legal || is_legal;
        if (is_legal && !overshoots(product, pair_of(*tile)) &&
            count_blocks(product, pair_of(*tile)) >= BUSY_BLOCKS)
            break;
    }
    return has_legal;
}

static bool complete_settings(const gemm_case *product, gemm_schedule *s)
{
    return s->settings[KNOB_TILE].value ? fill_in(product, s) : choose_tile(product, s);
}

/* wgmma gives the bits of mma, but for FP8. So only with FP8 must the layouts not decide. */
static bool is_promising(const gemm_case *product, const gemm_schedule *s)
{
    mma_layout made;
    if (lay_out(product, s, &made, NULL) != FPJIT_OK)
        return false;
    const mma_side *sides = made.numerics.sides;
    if (s->skeleton != &wgmma)
        return min64(sides[GEMM_A].run, sides[GEMM_B].run) >= SHORTEST_WORTHY_RUN;
    bool turns = made.supplies[GEMM_A].turns || made.supplies[GEMM_B].turns;
    return min64(product->rows, min64(product->columns, product->depth)) >= SHORTEST_WGMMA_SIDE &&
           made.interval == made.depth && (!turns || made.numerics.bits == 8);
}

static void complete(const gemm_case *product, gemm_schedule *s)
{
    static const skeleton *const preferred[] = {&narrow, &wgmma, &mma};
    if (s->skeleton && s->skeleton != &tiled)
        complete_settings(product, s);
    for (size_t i = 0; !s->skeleton && i < COUNT_OF(preferred); i++) {
        gemm_schedule next = {preferred[i]};
        if (complete_settings(product, &next) && is_promising(product, &next))
            *s = next;
    }
    s->skeleton = s->skeleton ? s->skeleton : &tiled;
}

static bool is_worth_trying(const gemm_case *product, const gemm_schedule *s)
{
    mma_layout made;
    if (s->skeleton == &tiled || lay_out(product, s, &made, NULL) != FPJIT_OK)
        return s->skeleton == &tiled;
    const mma_shape *shape = &made.shape;
    bool reads_slabs_slowly = s->skeleton != &narrow && made.supplies[GEMM_B].source &&
                              made.supplies[GEMM_B].source->layout.prepacked;
    /* A tile that a quarter of the blocks would still fill the GPU with only adds traffic. */
    bool is_small = count_blocks(product, shape->tile) > 16L * BUSY_BLOCKS &&
                    shape->tile.rows < min64(product->rows, s->skeleton == &narrow ? 64 : 128);
    return !reads_slabs_slowly && !is_small && !overshoots(product, shape->tile) &&
           (shape->stages - 2L) * made.depth < product->depth &&
           made.depth <= max64(product->depth, SLAB_TERMS);
}

const schedule_space cuda_schedules = {
    (const skeleton *const[]){&tiled, &mma, &narrow, &wgmma, NULL}, complete, check,
    is_worth_trying};
