/* How a product's operands reach the tensor cores, and where all lies in shared memory. */
#include "codegen/cuda/mma.h"

#include "base/numbers.h"

#include <inttypes.h>

enum {
    LONGEST_PANEL_RUN = 32,
    WIDEST_STAGED_CODE = 16,
    MOST_MMA_THREADS = 512,
    MOST_SUM_REGISTERS = 128,
    SPARE_REGISTERS = 40, /* That a multiplier needs beside its sums and totals. */
    TILE_ALIGNMENT = 1024,
    USUAL_SLICE_BYTES = 32 << 10,
    RESIDENT_NARROW_WARPS = 16,
    RESERVED_SHARED_BYTES = 1024 /* The system's own, in each thread block. */
};

const char *const mma_table_names[] = {[TABLE_SCALES] = "scales",
                                       [TABLE_ZEROS] = "zeros",
                                       [TABLE_FOLDS] = "folds",
                                       [TABLE_CHOICES] = "choices"};

static int64_t *along_lines(extent *of_result, int side)
{
    return side == GEMM_A ? &of_result->rows : &of_result->columns;
}

static const pass *pass_of(const gemm_case *product)
{
    return &product->passes->items[product->pass_index];
}

/* Whose first plane has the operand's codes. */
static const storage *storage_of(const gemm_case *product, int side)
{
    const pass_list *p = product->passes;
    fpjit_value codes =
        pass_find_codes(p, product->pass_index, product->node->operands[side]).value;
    return codes && stored_part(p, codes) == PART_CODES ? &p->storages[p->storage_of[codes]] : NULL;
}

static bool is_stored_along_k(const gemm_case *product, int side)
{
    return pass_reads_across(product->passes, product->pass_index, product->node->operands[side]) ==
           (side == GEMM_B);
}

/* Whether the threads that multiply could decode its stored codes. */
static bool can_hold(const gemm_case *product, const mma_layout *made, int side)
{
    const mma_side *n = &made->numerics.sides[side];
    const storage *source = storage_of(product, side);
    return source && is_stored_along_k(product, side) &&
           storage_code_bits(source) <= WIDEST_HELD_CODE && made->numerics.bits == 16 &&
           !n->rounds_values &&
           (n->tabulated ? block_has_whole_steps(n->choice_block) : n->has_codes) &&
           (!(n->folds_scales || n->stored->has_zeros) || block_has_whole_steps(n->block));
}

static bool holds_in_warpgroups(const gemm_case *product, const mma_layout *made, int side)
{
    extent tile = made->shape.tile;
    return made->shape.kind == MMA_WARPGROUPS && *along_lines(&tile, side) >= WGMMA_LINES &&
           can_hold(product, made, side) && !storage_of(product, side)->layout.prepacked;
}

static fpjit_status choose_x(const gemm_case *product, mma_layout *made, fpjit_error *error)
{
    mma_skeleton kind = made->shape.kind;
    made->x = kind == MMA_NARROW || holds_in_warpgroups(product, made, GEMM_B) ? GEMM_B : GEMM_A;
    if (kind == MMA_NARROW &&
        !(can_hold(product, made, GEMM_B) && storage_of(product, GEMM_B)->layout.prepacked))
        return FAIL_ARGUMENT(error, "narrow needs a B that fpjit_prepack made, of 8 bits or fewer, "
                                    "with blocks that are multiples of 16 along K");
    if (kind == MMA_WARPGROUPS && made->x == GEMM_A && made->shape.tile.rows < WGMMA_LINES)
        return FAIL_ARGUMENT(
            error, "wgmma needs a tile of %d rows, unless it decodes B in registers", WGMMA_LINES);
    return FPJIT_OK;
}

/* ldmatrix can turn 16-bit elements. Otherwise a thread turns a square in its registers. */
static void choose_route(const gemm_case *product, mma_layout *made, int side, bool has_rings)
{
    mma_supply *s = &made->supplies[side];
    const mma_shape *shape = &made->shape;
    bool along_k = is_stored_along_k(product, side);
    extent tile = shape->tile;
    *s = (mma_supply){.route = ROUTE_REGISTERS,
                      made->numerics.sides[side].has_codes ? storage_of(product, side) : NULL,
                      .lines = (int)*along_lines(&tile, side)};
    s->turns = !along_k && (made->numerics.bits == 8 || shape->kind == MMA_WARPGROUPS);
    s->is_along_k = along_k || s->turns;
    int64_t run =
        min64(max64(s->lines * made->depth / shape->feeders, PANEL_RUN), LONGEST_PANEL_RUN);
    s->patch = s->turns ? (extent){PANEL_RUN, PANEL_RUN}
                        : (extent){1, min64(run, s->is_along_k ? run : s->lines)};

    if (shape->kind == MMA_NARROW && side == GEMM_B) {
        s->route = ROUTE_SLABS;
        s->source = storage_of(product, side);
        made->least.columns = SLAB_LINES;
    } else if (side == made->x && holds_in_warpgroups(product, made, side)) {
        s->route = ROUTE_HELD;
        s->source = storage_of(product, side);
        s->patch.columns = storage_code_bits(s->source) == 8 ? WIDEST_ACCESS : LONGEST_PANEL_RUN;
        /* Eight lines then start in different banks. */
        s->pitch = made->depth * storage_code_bits(s->source) / 8;
        s->pitch += s->pitch % (2 * WIDEST_ACCESS) ? 0 : WIDEST_ACCESS;
    } else if (!s->source || s->source->layout.prepacked) {
        s->route = ROUTE_REGISTERS;
    } else if (!s->turns && mma_side_keeps_codes(&made->numerics.sides[side])) {
        s->route = ROUTE_DIRECT;
        s->patch.columns = 8 * WIDEST_ACCESS / made->numerics.bits;
    } else if (has_rings && storage_code_bits(s->source) <= WIDEST_STAGED_CODE) {
        s->route = ROUTE_STAGED;
    }

    /* A run across the lines must start where a region does. */
    extent least = made->least;
    *along_lines(&least, side) = s->patch.columns;
    if (!s->is_along_k && cuda_tile_holds_unit(pass_of(product), least, tile))
        made->least = least;
    else if (!s->is_along_k)
        s->patch.columns = PANEL_RUN;
}

static int ring_bytes(const mma_layout *made, const mma_supply *s)
{
    int64_t bits = s->source ? storage_code_bits(s->source) : 0, feeders = made->shape.feeders;
    if (s->route != ROUTE_STAGED)
        return s->route == ROUTE_SLABS ? (int)(bits * WIDEST_ACCESS * feeders) : 0;
    int64_t patches = (int64_t)s->lines * made->depth / (s->patch.rows * s->patch.columns);
    return (int)(round_up(patches, feeders) * s->patch.rows *
                 round_up(s->patch.columns * bits / 8, 4));
}

static mma_table table_for(const gemm_case *product, const mma_layout *made, int side, extent block)
{
    extent unit = pass_of(product)->unit, least = made->least;
    int lines = made->supplies[side].lines, depth = made->depth;
    int64_t step = least_common_multiple(*along_lines(&unit, side), *along_lines(&least, side));
    int64_t sharing = block.rows == FPJIT_WHOLE ? lines
                      : lines % step            ? 1
                                                : min64(block.rows & -block.rows, lines);
    int64_t run = block.columns;
    int64_t slots = run == FPJIT_WHOLE || run % depth == 0 ? 1
                    : depth % run == 0                     ? depth / run
                                                           : (depth + run - 2) / run + 1;
    return (mma_table){lines / (int)sharing, (int)sharing, (int)slots, 0, run};
}

static void choose_tables(const gemm_case *product, mma_layout *made, int side)
{
    const mma_side *n = &made->numerics.sides[side];
    mma_supply *s = &made->supplies[side];
    bool is_held = route_is_held(s->route);
    if (n->defers_scales)
        s->tables[TABLE_SCALES] = table_for(
            product, made, side, n->folds_scales ? (extent){FPJIT_WHOLE, FPJIT_WHOLE} : n->block);
    if (n->defers_zeros || (is_held && n->stored->has_zeros))
        s->tables[TABLE_ZEROS] = table_for(product, made, side, n->block);
    if (is_held && n->folds_scales)
        s->tables[TABLE_FOLDS] = table_for(product, made, side, n->block);
    if (is_held && n->tabulated && n->tabulated->form.table_count > 1)
        s->tables[TABLE_CHOICES] = table_for(product, made, side, n->choice_block);
}

static int take(int64_t *used, int64_t bytes, int64_t alignment)
{
    int64_t start = round_up(*used, alignment);
    *used = start + bytes;
    return (int)start;
}

static int tile_bytes(const mma_layout *made, const mma_supply *s)
{
    extent tile = extent_flipped((extent){s->lines, made->depth}, !s->is_along_k);
    return route_is_held(s->route)
               ? s->lines * s->pitch
               : (int)(tile.rows *
                       round_up(tile.columns * made->numerics.bits / 8, TILE_ROW_BYTES));
}

static int64_t totals_bytes(const mma_layout *made)
{
    return made->shape.tile.rows / made->slices * made->pitch * made->numerics.total_bits / 8;
}

/* The totals come first. On mma.sync they lie over the tiles and rings, which are done with by
 * then. */
static void place_all(mma_layout *made)
{
    const mma_shape *shape = &made->shape;
    bool has_ring = shape->kind == MMA_WARPGROUPS;
    int64_t used = has_ring ? totals_bytes(made) : 0, stages = shape->stages,
            buffers = has_ring ? stages : 2;
    for (mma_supply *s = made->supplies; s < made->supplies + 2; s++) {
        s->tile_bytes = tile_bytes(made, s);
        s->tiles = take(&used, s->tile_bytes * (s->route == ROUTE_DIRECT ? stages : buffers),
                        TILE_ALIGNMENT);
    }
    for (mma_supply *s = made->supplies; s < made->supplies + 2; s++) {
        s->ring_bytes = ring_bytes(made, s);
        s->ring = take(&used, stages * s->ring_bytes, WIDEST_ACCESS);
    }
    used = max64(used, totals_bytes(made));
    for (mma_supply *s = made->supplies; s < made->supplies + 2; s++)
        for (mma_table *t = s->tables; t < s->tables + TABLE_ROLES; t++)
            t->offset = take(&used, 4 * buffers * t->slots * t->lines, WIDEST_ACCESS);
    made->polls = take(&used, (1 + has_ring) * buffers * shape->feeders / 8, WIDEST_ACCESS);
    made->last_poll = take(&used, shape->threads / 8, WIDEST_ACCESS);
    bool sums_lines = has_ring && made->numerics.sides[made->x].defers_zeros;
    made->tally =
        take(&used, 4L * (sums_lines ? made->supplies[!made->x].lines : 1), WIDEST_ACCESS);
    made->mbarriers = take(&used, has_ring ? 16 * stages : 0, WIDEST_ACCESS);
    made->shared_bytes = (int)round_up(used, WIDEST_ACCESS);
}

static int common_interval(const mma_layout *made)
{
    int interval = made->depth;
    for (int side = GEMM_A; side <= GEMM_B; side++)
        while (made->numerics.sides[side].run != FPJIT_WHOLE &&
               made->numerics.sides[side].run % interval != 0)
            interval /= 2;
    return interval * made->numerics.bits >= 256 ? interval : 0;
}

/* Sums that promote after each interval anyway can serve half of y, and then the other half. */
static void count_registers(mma_layout *made)
{
    const mma_shape *shape = &made->shape;
    const mma_numerics *n = &made->numerics;
    extent tile = shape->tile;
    int sums = (int)(tile.rows * tile.columns / made->multipliers);
    int totals = mma_promotes_sums(n) && !made->parks_totals ? sums * n->total_bits / 32 : 0;
    int64_t run = min64(n->most_terms, min64(n->sides[GEMM_A].run, n->sides[GEMM_B].run));
    bool has_waves = shape->kind == MMA_WARPGROUPS && totals && run == made->interval &&
                     !mma_takes_off_zeros(n) && sums + totals > MOST_SUM_REGISTERS;
    made->wave = (int)*along_lines(&tile, !made->x) / (1 + has_waves);
    made->registers = sums / (1 + has_waves) + totals;
}

static void choose_sums(mma_layout *made)
{
    const mma_shape *shape = &made->shape;
    const mma_numerics *n = &made->numerics;
    const mma_side *a = &n->sides[GEMM_A], *b = &n->sides[GEMM_B];
    made->depth = shape->kind == MMA_NARROW ? SLAB_TERMS : 8 * TILE_ROW_BYTES / n->bits;
    made->interval = common_interval(made);
    made->pitch = (int)max64(shape->tile.columns, TILE_ROW_BYTES / 4);
    made->multipliers = (int)(WARP_LANES * shape->warps.rows * shape->warps.columns);
    made->parks_totals = n->total_bits == 64 && shape->kind != MMA_NARROW;
    made->keeps_last_sums = made->parks_totals && n->most_terms != FPJIT_WHOLE;
    made->checks_scales = n->total_bits == 32 &&
                          (a->gain != 1 || b->gain != 1 || (a->defers_scales && b->defers_scales));
    count_registers(made);
}

static fpjit_status check_sums(const mma_layout *made, fpjit_error *error)
{
    const mma_numerics *n = &made->numerics;
    if (made->shape.kind == MMA_WARPGROUPS && mma_takes_off_zeros(n) &&
        made->interval != made->depth)
        return FAIL_ARGUMENT(
            error,
            "wgmma needs integers with zero points to have blocks that are multiples of %d along K",
            made->depth);
    if (made->shape.kind == MMA_WARPGROUPS && !made->interval)
        return FAIL_ARGUMENT(error, "wgmma needs these blocks to be multiples of %d along K",
                             256 / n->bits);
    if (made->shape.threads > MOST_MMA_THREADS)
        return FAIL_ARGUMENT(error, "it has %d warps, but the limit is %d",
                             made->shape.threads / WARP_LANES, MOST_MMA_THREADS / WARP_LANES);
    return FPJIT_OK;
}

/* A warpgroup's feeders keep what they need, and leave the rest of the registers to the others. */
static fpjit_status share_registers(mma_layout *made, fpjit_error *error)
{
    enum {
        ALL_REGISTERS = 1 << 16,
        LEAST_REGISTERS = 40,
        COPYING_REGISTERS = 56,
        DECODING_REGISTERS = 88
    };
    const mma_shape *shape = &made->shape;
    int most = MOST_SUM_REGISTERS / (shape->threads == MOST_MMA_THREADS ? 2 : 1);
    if (shape->kind == MMA_WARPGROUPS) {
        int least = made->registers > MOST_SUM_REGISTERS ? LEAST_REGISTERS : COPYING_REGISTERS;
        for (const mma_supply *s = made->supplies; s < made->supplies + 2; s++)
            made->feeder_registers =
                (int)max64(made->feeder_registers, s->route == ROUTE_DIRECT ? least
                                                   : s->route == ROUTE_HELD ? COPYING_REGISTERS
                                                                            : DECODING_REGISTERS);
        int64_t all = round_down(ALL_REGISTERS / shape->threads, 8) * shape->threads;
        made->multiplier_registers = (int)round_down(
            (all - (int64_t)made->feeder_registers * shape->feeders) / made->multipliers, 8);
        most = made->multiplier_registers - SPARE_REGISTERS;
    }
    if (made->registers > most)
        return FAIL_ARGUMENT(error, "each thread's sums need %d registers, but the limit is %d",
                             made->registers, most);
    return FPJIT_OK;
}

/* What the tables of the rest of the pass take at most. */
static int64_t later_bytes(const pass *p)
{
    return p->blocks_per_element > 0 ? TABLE_BYTES : 0;
}

static void choose_slices(const pass *p, mma_layout *made, int64_t most_bytes)
{
    extent tile = made->shape.tile;
    made->slices = 1;
    while (
        made->shape.kind == MMA_WARPGROUPS && totals_bytes(made) > most_bytes &&
        cuda_tile_holds_unit(p, made->least, (extent){tile.rows / made->slices / 2, tile.columns}))
        made->slices *= 2;
}

static fpjit_status choose_supplies(const gemm_case *product, mma_layout *made, bool has_rings,
                                    fpjit_error *error)
{
    const pass *p = pass_of(product);
    made->least = (extent){PANEL_RUN, PANEL_RUN};
    for (int side = GEMM_A; side <= GEMM_B; side++)
        choose_route(product, made, side, has_rings);
    if (!cuda_tile_holds_unit(p, made->least, made->shape.tile))
        return FAIL_ARGUMENT(error,
                             "the tile does not hold whole blocks of the result, which are %" PRId64
                             "x%" PRId64,
                             p->unit.rows, p->unit.columns);
    for (int side = GEMM_A; side <= GEMM_B; side++)
        choose_tables(product, made, side);
    made->polls_scales = made->checks_scales || made->supplies[made->x].tables[TABLE_FOLDS].slots;
    return share_registers(made, error);
}

fpjit_status mma_layout_of(const gemm_case *product, const mma_shape *shape, mma_layout *made,
                           fpjit_error *error)
{
    const cuda_target *target = product->target;
    const pass *p = pass_of(product);
    *made = (mma_layout){*shape};
    TRY(mma_numerics_of(product->passes->graph, product->node, target, shape->kind, &made->numerics,
                        error));
    TRY(choose_x(product, made, error));
    choose_sums(made);
    TRY(check_sums(made, error));

    /* Only the shortest pipeline may do without rings. */
    for (int has_rings = 1; has_rings >= (shape->stages > 2); has_rings--) {
        TRY(choose_supplies(product, made, has_rings, error));
        for (int halvings = 0; halvings < 2; halvings++) {
            choose_slices(p, made, USUAL_SLICE_BYTES >> halvings);
            place_all(made);
            if (made->shared_bytes + later_bytes(p) <= target->shared_bytes)
                return FPJIT_OK;
        }
    }
    return FAIL_ARGUMENT(error, "it needs %" PRId64 " bytes of shared memory, but %s has %d",
                         made->shared_bytes + later_bytes(p), target->name, target->shared_bytes);
}

/* Many sums leave room for only half as many warps. */
int mma_resident_blocks(const mma_layout *made, int shared_bytes, const cuda_target *target)
{
    int warps = RESIDENT_NARROW_WARPS / (made->registers > MOST_SUM_REGISTERS / 4 ? 2 : 1);
    return (int)max64(1, min64(warps * WARP_LANES / made->shape.threads,
                               (target->shared_bytes + RESERVED_SHARED_BYTES) /
                                   (shared_bytes + RESERVED_SHARED_BYTES)));
}
