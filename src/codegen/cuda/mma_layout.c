/* How a product's operands reach the tensor cores, and where all lies in shared memory. */
#include "codegen/cuda/mma.h"

#include "base/numbers.h"

#include <inttypes.h>

enum {
    LONGEST_PANEL_RUN = 32,
    WIDEST_STAGED_CODE = 16,
    MOST_MMA_THREADS = 512,
    MOST_SUM_REGISTERS = 128,
    TILE_ALIGNMENT = 1024,
    TOTALS_PADDING = 8 /* The rows of a square then lie in different banks. */
};

const char *const mma_table_names[] = {
    [TABLE_SCALES] = "scales", [TABLE_ZEROS] = "zeros", [TABLE_FOLDS] = "folds"};

static int64_t *along_lines(extent *of_result, int side)
{
    return side == GEMM_A ? &of_result->rows : &of_result->columns;
}

static const pass *pass_of(const gemm_case *product)
{
    return &product->passes->items[product->pass_index];
}

/* Whose first plane has the operand's codes. */
static const storage *storage_of(const gemm_case *product, const mma_layout *made, int side)
{
    const pass_list *p = product->passes;
    fpjit_value codes =
        pass_find_codes(p, product->pass_index, product->node->operands[side]).value;
    bool is_there =
        codes && made->numerics.sides[side].has_codes && stored_part(p, codes) == PART_CODES;
    return is_there ? &p->storages[p->storage_of[codes]] : NULL;
}

static bool is_stored_along_k(const gemm_case *product, int side)
{
    return pass_reads_across(product->passes, product->pass_index, product->node->operands[side]) ==
           (side == GEMM_B);
}

static fpjit_status check_slabs(const gemm_case *product, const mma_layout *made,
                                fpjit_error *error)
{
    const mma_side *b = &made->numerics.sides[GEMM_B];
    const storage *source = storage_of(product, made, GEMM_B);
    if (!source || !source->layout.prepacked || !is_stored_along_k(product, GEMM_B))
        return FAIL_ARGUMENT(error, "narrow needs a B that fpjit_prepack made, of 8 bits or fewer");
    if ((b->folds_scales || b->stored->has_zeros) && b->block.columns != FPJIT_WHOLE &&
        b->block.columns % 16 != 0)
        return FAIL_ARGUMENT(error, "narrow needs B's blocks to be multiples of 16 along K");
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
                      storage_of(product, made, side),
                      .lines = (int)*along_lines(&tile, side)};
    s->turns = !along_k && (made->numerics.bits == 8 || shape->kind == MMA_WARPGROUPS);
    s->is_along_k = along_k || s->turns;
    int64_t run =
        min64(max64(s->lines * made->depth / shape->feeders, PANEL_RUN), LONGEST_PANEL_RUN);
    s->patch = s->turns ? (extent){PANEL_RUN, PANEL_RUN}
                        : (extent){1, min64(run, s->is_along_k ? run : s->lines)};

    if (shape->kind == MMA_NARROW && side == GEMM_B) {
        s->route = ROUTE_SLABS;
        made->least.columns = SLAB_LINES;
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
    bool is_shared = block.rows == FPJIT_WHOLE || (block.rows % lines == 0 && lines % step == 0);
    int64_t run = block.columns;
    int64_t slots = run == FPJIT_WHOLE || run % depth == 0 ? 1
                    : depth % run == 0                     ? depth / run
                                                           : (depth + run - 2) / run + 1;
    return (mma_table){is_shared ? 1 : lines, (int)slots, 0, run};
}

static void choose_tables(const gemm_case *product, mma_layout *made, int side)
{
    const mma_side *n = &made->numerics.sides[side];
    mma_supply *s = &made->supplies[side];
    bool is_in_slabs = s->route == ROUTE_SLABS;
    if (n->defers_scales)
        s->tables[TABLE_SCALES] = table_for(
            product, made, side, n->folds_scales ? (extent){FPJIT_WHOLE, FPJIT_WHOLE} : n->block);
    if (n->defers_zeros || (is_in_slabs && n->stored->has_zeros))
        s->tables[TABLE_ZEROS] = table_for(product, made, side, n->block);
    if (is_in_slabs && n->folds_scales)
        s->tables[TABLE_FOLDS] = table_for(product, made, side, n->block);
}

static int take(int64_t *used, int64_t bytes, int64_t alignment)
{
    int64_t start = round_up(*used, alignment);
    *used = start + bytes;
    return (int)start;
}

/* The totals come when the tiles and rings are done with, and lie over them. */
static void place_all(mma_layout *made)
{
    const mma_shape *shape = &made->shape;
    int64_t used = 0, stages = shape->stages, buffers = shape->kind == MMA_WARPGROUPS ? stages : 2;
    for (mma_supply *s = made->supplies; s < made->supplies + 2; s++) {
        extent tile = extent_flipped((extent){s->lines, made->depth}, !s->is_along_k);
        s->tile_bytes = s->route == ROUTE_SLABS
                            ? 0
                            : (int)(tile.rows * round_up(tile.columns * made->numerics.bits / 8,
                                                         TILE_ROW_BYTES));
        s->tiles = take(&used, s->tile_bytes * (s->route == ROUTE_DIRECT ? stages : buffers),
                        TILE_ALIGNMENT);
    }
    for (mma_supply *s = made->supplies; s < made->supplies + 2; s++) {
        s->ring_bytes = ring_bytes(made, s);
        s->ring = take(&used, stages * s->ring_bytes, WIDEST_ACCESS);
    }
    used = max64(used, shape->tile.rows * made->pitch * made->numerics.total_bits / 8);
    for (mma_supply *s = made->supplies; s < made->supplies + 2; s++)
        for (mma_table *t = s->tables; t < s->tables + TABLE_ROLES; t++)
            t->offset = take(&used, 4 * buffers * t->slots * t->lines, WIDEST_ACCESS);
    made->polls =
        take(&used, made->checks_scales ? buffers * shape->feeders / 8 : 0, WIDEST_ACCESS);
    made->last_poll = take(&used, shape->threads / 8, WIDEST_ACCESS);
    made->mbarriers = take(&used, shape->kind == MMA_WARPGROUPS ? 16 * stages : 0, WIDEST_ACCESS);
    made->shared_bytes = (int)round_up(used, WIDEST_ACCESS);
}

static int common_interval(const mma_layout *made)
{
    int interval = made->depth / made->shape.split;
    for (int side = GEMM_A; side <= GEMM_B; side++)
        while (made->numerics.sides[side].run != FPJIT_WHOLE &&
               made->numerics.sides[side].run % interval != 0)
            interval /= 2;
    return interval * made->numerics.bits >= 256 ? interval : 0;
}

static void choose_sums(mma_layout *made)
{
    const mma_shape *shape = &made->shape;
    const mma_numerics *n = &made->numerics;
    const mma_side *a = &n->sides[GEMM_A], *b = &n->sides[GEMM_B];
    made->depth =
        shape->kind == MMA_NARROW ? SLAB_TERMS * shape->split : 8 * TILE_ROW_BYTES / n->bits;
    made->interval = common_interval(made);
    made->pitch = (int)shape->tile.columns + TOTALS_PADDING;
    made->parks_totals = n->total_bits == 64 && shape->kind != MMA_NARROW;
    made->checks_scales = n->total_bits == 32 &&
                          (a->gain != 1 || b->gain != 1 || (a->defers_scales && b->defers_scales));
    int sums = (int)(shape->tile.rows * shape->tile.columns /
                     (WARP_LANES * shape->warps.rows * shape->warps.columns));
    made->registers =
        sums + (mma_promotes_sums(n) && !made->parks_totals ? sums * n->total_bits / 32 : 0);
}

static fpjit_status check_sums(const mma_layout *made, fpjit_error *error)
{
    const mma_numerics *n = &made->numerics;
    if (made->shape.kind == MMA_WARPGROUPS &&
        (n->sides[GEMM_A].defers_zeros || n->sides[GEMM_B].defers_zeros))
        return FAIL_ARGUMENT(error, "wgmma takes no zero points in a product of two integers");
    if (made->shape.kind == MMA_WARPGROUPS && !made->interval)
        return FAIL_ARGUMENT(error, "wgmma needs these blocks to be multiples of %d along K",
                             256 / n->bits);
    if (made->shape.threads > MOST_MMA_THREADS)
        return FAIL_ARGUMENT(error, "it has %d warps, but the limit is %d",
                             made->shape.threads / WARP_LANES, MOST_MMA_THREADS / WARP_LANES);
    int most = MOST_SUM_REGISTERS / (made->shape.threads == MOST_MMA_THREADS ? 2 : 1);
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

fpjit_status mma_layout_of(const gemm_case *product, const mma_shape *shape, mma_layout *made,
                           fpjit_error *error)
{
    const cuda_target *target = product->target;
    const pass *p = pass_of(product);
    *made = (mma_layout){*shape};
    TRY(mma_numerics_of(product->passes->graph, product->node, target, shape->kind, &made->numerics,
                        error));
    if (shape->kind == MMA_NARROW)
        TRY(check_slabs(product, made, error));
    choose_sums(made);
    TRY(check_sums(made, error));

    /* Only the shortest pipeline may do without rings. */
    for (int has_rings = 1; has_rings >= (shape->stages > 2); has_rings--) {
        made->least = (extent){PANEL_RUN, PANEL_RUN};
        for (int side = GEMM_A; side <= GEMM_B; side++)
            choose_route(product, made, side, has_rings);
        if (!cuda_tile_holds_unit(p, made->least, shape->tile))
            return FAIL_ARGUMENT(
                error,
                "the tile does not hold whole blocks of the result, which are %" PRId64 "x%" PRId64,
                p->unit.rows, p->unit.columns);
        for (int side = GEMM_A; side <= GEMM_B; side++)
            choose_tables(product, made, side);
        place_all(made);
        if (made->shared_bytes + later_bytes(p) <= target->shared_bytes)
            return FPJIT_OK;
    }
    return FAIL_ARGUMENT(error, "it needs %" PRId64 " bytes of shared memory, but %s has %d",
                         made->shared_bytes + later_bytes(p), target->name, target->shared_bytes);
}
