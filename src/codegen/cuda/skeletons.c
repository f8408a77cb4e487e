/* The GPU's GEMM schedules, and the heuristic among them. Its choices follow the H100's published
 * rates, not measurements. */
#include "codegen/cuda/mma.h"

#include "base/numbers.h"
#include "codegen/cuda/templates.h"

#include <inttypes.h>
#include <stdio.h>

enum { KNOB_TILE, KNOB_STAGES, KNOB_LAST };

enum {
    MOST_STAGES = 8,
    USUAL_STAGES = 4,
    LONGEST_TILE = 256,
    MOST_SPLIT = 16,
    BUSY_BLOCKS = 128, /* About as many as a large GPU has multiprocessors. */
    SHORTEST_WORTHY_RUN = 8,
    SHORTEST_WGMMA_SIDE = 256
};

static const skeleton tiled = {"tiled"};

static extent pair_of(setting s)
{
    return (extent){s.value, s.second};
}

static int64_t count_blocks(const gemm_case *product, extent tile)
{
    return divide_up(product->rows, tile.rows) * divide_up(product->columns, tile.columns);
}

static fpjit_status check_power(const char *subject, int64_t value, int64_t least, int64_t most,
                                fpjit_error *error)
{
    if (value >= least && value <= most && (value & (value - 1)) == 0)
        return FPJIT_OK;
    return FAIL_ARGUMENT(error,
                         "%s must be a power of two from %" PRId64 " to %" PRId64 ", not %" PRId64,
                         subject, least, most, value);
}

/* ---- Each skeleton's last knob ---- */

static setting usual_warps(const gemm_case *product, extent tile)
{
    (void)product;
    int64_t warps = tile.rows * tile.columns >= 128L * 64 ? 8 : 4;
    int64_t down = tile.rows > tile.columns ? 4 : tile.rows > 32 ? 2 : 1;
    down = min64(down, max64(tile.rows / 16, 1));
    return (setting){(int)down, (int)min64(warps / down, max64(tile.columns / 16, 1))};
}

static void read_warps(setting warps, mma_shape *shape)
{
    shape->warps = pair_of(warps);
    shape->threads = shape->feeders =
        (int)min64(WARP_LANES * shape->warps.rows * shape->warps.columns, INT32_MAX);
}

static fpjit_status check_warps(const mma_shape *shape, fpjit_error *error)
{
    TRY(check_power("with this tile, the warps down", shape->warps.rows, 1, shape->tile.rows / 16,
                    error));
    return check_power("with this tile, the warps across", shape->warps.columns, 1,
                       shape->tile.columns / 16, error);
}

/* Stripes fill the GPU evenly, unless the tiles fill it many times over. Each must be long enough
 * to be worth its totals' trip through memory. */
static setting usual_split(const gemm_case *product, extent tile)
{
    enum { FILLING_WARPS = 2 * 16 * BUSY_BLOCKS, SHORTEST_STRIPE = 4 * SLAB_TERMS };
    int64_t warps = count_blocks(product, tile) * divide_up(tile.columns, SLAB_LINES), split = 1;
    while (split * warps < 2L * FILLING_WARPS && 2 * split * SHORTEST_STRIPE <= product->depth &&
           split < MOST_SPLIT)
        split *= 2;
    return (setting){(int)split};
}

static void read_split(setting split, mma_shape *shape)
{
    shape->split = split.value;
    read_warps((setting){(int)shape->tile.columns / SLAB_LINES, 1}, shape);
}

static fpjit_status check_split(const mma_shape *shape, fpjit_error *error)
{
    return check_power("split", shape->split, 1, MOST_SPLIT, error);
}

static setting usual_feeders(const gemm_case *product, extent tile)
{
    (void)product, (void)tile;
    return (setting){4};
}

static void read_feeders(setting feeders, mma_shape *shape)
{
    shape->warps = (extent){WGMMA_MULTIPLIERS / WARP_LANES, 1};
    shape->feeders = WARP_LANES * feeders.value;
    shape->threads = WGMMA_MULTIPLIERS + shape->feeders;
}

static fpjit_status check_feeders(const mma_shape *shape, fpjit_error *error)
{
    return check_power("feeders", shape->feeders / WARP_LANES, 4, 8, error);
}

const mma_skeleton_row mma_skeletons[] =
    {[MMA_SYNC] =
         {.skeleton = {"mma",
                       {{"tile", KNOB_PAIR,
                         "128x128 128x256 256x128 128x64 64x128 64x64 32x128 32x64 16x128 16x64"},
                        {"stages", KNOB_NUMBER, "2 3 4 6"},
                        {"warps", KNOB_PAIR, "2x4 4x2 2x2 1x4"}}},
          .needs = "sm_80 or newer",
          .least_tile = {16, 16},
          .usual_tiles = (const setting[]){{128, 128},
                                           {64, 128},
                                           {128, 64},
                                           {64, 64},
                                           {32, 128},
                                           {32, 64},
                                           {16, 128},
                                           {16, 64},
                                           {0}},
          usual_warps,
          read_warps,
          check_warps,
          .templates = {template_mma},
          .function = "multiply_in_warps"},
     [MMA_NARROW] =
         {.skeleton = {"narrow",
                       {{"tile", KNOB_PAIR, "16x128 16x64 16x32 16x256 32x128 32x64 64x128 64x256"},
                        {"stages", KNOB_NUMBER, "2 3 4 6"},
                        {"split", KNOB_NUMBER, "1 2 4 8 16"}}},
          .needs = "sm_80 or newer",
          .least_tile = {16, SLAB_LINES},
          .usual_tiles =
              (const setting[]){
                  {64, 128}, {64, 64}, {32, 128}, {32, 64}, {16, 128}, {16, 64}, {16, 32}, {0}},
          usual_split,
          read_split,
          check_split,
          .templates = {template_mma, template_narrow},
          .function = "multiply_in_stripes",
          .argument = "stripes"},
     [MMA_WARPGROUPS] = {
         .skeleton = {"wgmma",
                      {{"tile", KNOB_PAIR, "128x128 128x256 256x128 128x64 256x64 64x128 64x256"},
                       {"stages", KNOB_NUMBER, "3 4 5 6"},
                       {"feeders", KNOB_NUMBER, "4 8"}}},
         .needs = "sm_90a",
         .least_tile = {64, 64},
         .usual_tiles = (const setting[]){{256, 128}, {128, 256}, {128, 128}, {128, 64}, {0}},
         usual_feeders,
         read_feeders,
         check_feeders,
         .templates = {template_wgmma},
         .function = "multiply_in_warpgroups",
         .argument = "tensor_maps"}};

static const mma_skeleton_row *row_of(const gemm_schedule *s)
{
    return (const mma_skeleton_row *)s->skeleton;
}

static bool is_kind(const gemm_schedule *s, mma_skeleton kind)
{
    return s->skeleton == &mma_skeletons[kind].skeleton;
}

bool mma_shape_of(const gemm_schedule *s, mma_shape *shape)
{
    if (s->skeleton == &tiled)
        return false;
    *shape = (mma_shape){.kind = (mma_skeleton)(row_of(s) - mma_skeletons),
                         .tile = pair_of(s->settings[KNOB_TILE]),
                         .stages = s->settings[KNOB_STAGES].value,
                         .split = 1};
    row_of(s)->read_last(s->settings[KNOB_LAST], shape);
    return true;
}

/* ---- Limits ---- */

static fpjit_status check_shape(const mma_shape *shape, fpjit_error *error)
{
    const mma_skeleton_row *row = &mma_skeletons[shape->kind];
    TRY(check_power("the tile's rows", shape->tile.rows, row->least_tile.rows, LONGEST_TILE,
                    error));
    TRY(check_power("the tile's columns", shape->tile.columns, row->least_tile.columns,
                    LONGEST_TILE, error));
    if (shape->stages < 2 || shape->stages > MOST_STAGES)
        return FAIL_ARGUMENT(error, "stages must be from 2 to %d, not %d", MOST_STAGES,
                             shape->stages);
    return row->check_last(shape, error);
}

static fpjit_status lay_out(const gemm_case *product, const gemm_schedule *s, mma_layout *made,
                            fpjit_error *error)
{
    const cuda_target *target = product->target;
    mma_shape shape = {0};
    mma_shape_of(s, &shape);
    if (shape.kind == MMA_WARPGROUPS ? !target->has_wgmma : target->capability < FIRST_WITH_MMA)
        return FAIL_ARGUMENT(error, "%s needs %s, not %s", s->skeleton->name, row_of(s)->needs,
                             target->name);
    TRY(check_shape(&shape, error));
    TRY(mma_layout_of(product, &shape, made, error));
    const mma_side *sides = made->numerics.sides;
    if (shape.kind == MMA_WARPGROUPS && made->numerics.sums_integers &&
        sides[GEMM_A].type != sides[GEMM_B].type && !target->has_mixed_wgmma)
        return FAIL_ARGUMENT(error,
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

static bool overshoots(const gemm_case *product, extent tile)
{
    return tile.rows > max64(product->rows, 16) || tile.columns > max64(product->columns, 64);
}

/* The most stages that fit. On mma.sync, a second thread block is worth more than a fourth. */
static bool fill_in(const gemm_case *product, gemm_schedule *s)
{
    const cuda_target *target = product->target;
    mma_layout made;
    if (!s->settings[KNOB_LAST].value)
        s->settings[KNOB_LAST] = row_of(s)->usual_last(product, pair_of(s->settings[KNOB_TILE]));
    if (s->settings[KNOB_STAGES].value)
        return lay_out(product, s, &made, NULL) == FPJIT_OK;
    for (int stages = USUAL_STAGES;; stages--) {
        s->settings[KNOB_STAGES].value = stages;
        bool is_legal = lay_out(product, s, &made, NULL) == FPJIT_OK;
        if (stages == 2 || (is_legal && (stages < USUAL_STAGES || is_kind(s, MMA_WARPGROUPS) ||
                                         (is_kind(s, MMA_NARROW) ? 3 : 2) * made.shared_bytes <=
                                             target->shared_bytes)))
            return is_legal;
    }
}

/* wgmma reads y once for each 64 lines of x, and x once in all, so y should have more lines. If the
 * feeders must decode y, it should have fewer. On mma.sync, zero points need sums of lines too,
 * which with 64 others take all the registers. */
static bool is_well_shaped(const gemm_case *product, const gemm_schedule *s)
{
    mma_layout made;
    if (lay_out(product, s, &made, NULL) != FPJIT_OK)
        return false;
    const mma_supply *x = &made.supplies[made.x], *y = &made.supplies[!made.x];
    if (is_kind(s, MMA_WARPGROUPS))
        return y->route == ROUTE_DIRECT ? x->lines <= y->lines : x->lines >= y->lines;
    return !(is_kind(s, MMA_SYNC) && mma_takes_off_zeros(&made.numerics) && made.registers >= 64);
}

/* Smaller tiles, until there are enough blocks. If none is legal, larger ones may hold the unit. */
static bool choose_tile(const gemm_case *product, gemm_schedule *s)
{
    gemm_schedule asked = *s;
    bool has_legal = false;
    for (const setting *tile = row_of(s)->usual_tiles; tile->value; tile++) {
        gemm_schedule next = asked;
        next.settings[KNOB_TILE] = *tile;
        bool is_legal = fill_in(product, &next);
        if (is_legal || !has_legal)
            *s = next;
        has_legal = has_legal || is_legal;
        int64_t blocks = count_blocks(product, pair_of(*tile)) *
                         (is_kind(s, MMA_NARROW) ? next.settings[KNOB_LAST].value : 1);
        if (is_legal && !overshoots(product, pair_of(*tile)) && blocks >= BUSY_BLOCKS &&
            is_well_shaped(product, s))
            break;
    }
    return has_legal;
}

static bool complete_settings(const gemm_case *product, gemm_schedule *s)
{
    return s->settings[KNOB_TILE].value ? fill_in(product, s) : choose_tile(product, s);
}

/* Only with FP8 would mma give much other bits, so there the layouts do not decide. */
static bool is_promising(const gemm_case *product, const gemm_schedule *s)
{
    mma_layout made;
    if (lay_out(product, s, &made, NULL) != FPJIT_OK)
        return false;
    const mma_side *sides = made.numerics.sides;
    if (!is_kind(s, MMA_WARPGROUPS))
        return min64(sides[GEMM_A].run, sides[GEMM_B].run) >= SHORTEST_WORTHY_RUN;
    bool turns = made.supplies[GEMM_A].turns || made.supplies[GEMM_B].turns;
    return min64(product->rows, min64(product->columns, product->depth)) >= SHORTEST_WGMMA_SIDE &&
           2 * made.interval >= made.depth && (!turns || made.numerics.bits == 8);
}

static void complete(const gemm_case *product, gemm_schedule *s)
{
    static const mma_skeleton preferred[] = {MMA_NARROW, MMA_WARPGROUPS, MMA_SYNC};
    if (s->skeleton && s->skeleton != &tiled)
        complete_settings(product, s);
    for (size_t i = 0; !s->skeleton && i < COUNT_OF(preferred); i++) {
        gemm_schedule next = {&mma_skeletons[preferred[i]].skeleton};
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
    bool reads_slabs_slowly = !is_kind(s, MMA_NARROW) && made.supplies[GEMM_B].source &&
                              made.supplies[GEMM_B].source->layout.prepacked;
    /* A tile that a quarter of the blocks would still fill the GPU with only adds traffic. */
    bool is_small = count_blocks(product, shape->tile) > 16L * BUSY_BLOCKS &&
                    shape->tile.rows < min64(product->rows, is_kind(s, MMA_NARROW) ? 64 : 128);
    return !reads_slabs_slowly && !is_small && !overshoots(product, shape->tile) &&
           (shape->stages - 2L) * made.depth < product->depth &&
           made.depth <= max64(product->depth, SLAB_TERMS);
}

static schedule_text name_arithmetic(const gemm_case *product, const gemm_schedule *s)
{
    const cuda_target *target = product->target;
    mma_layout made;
    if (s->skeleton == &tiled || lay_out(product, s, &made, NULL) != FPJIT_OK) {
        gemm_numerics n = gemm_numerics_of(product->passes->graph, product->node, target->traits);
        return summation_describe(&n, NULL);
    }
    schedule_text named;
    snprintf(named.text, sizeof named.text, "tensor cores (%s) on %s and %s",
             is_kind(s, MMA_WARPGROUPS) ? "wgmma" : "mma.sync",
             mma_types[made.numerics.sides[GEMM_A].type].word,
             mma_types[made.numerics.sides[GEMM_B].type].word);
    return named;
}

const schedule_space cuda_schedules = {
    (const skeleton *const[]){&tiled, &mma_skeletons[MMA_SYNC].skeleton,
                              &mma_skeletons[MMA_NARROW].skeleton,
                              &mma_skeletons[MMA_WARPGROUPS].skeleton, NULL},
    complete, check, is_worth_trying, name_arithmetic};
