/* Every candidate gets an estimate of its issue slots for each element, and the cheapest wins. The
 * weights come from the H100's published rates, not from measurements. */
#include "codegen/cuda/schedule.h"

#include "base/numbers.h"

#include <assert.h>
#include <math.h>

enum {
    SETUP_COST = 150,     /* Finding a patch. */
    ENTRY_COST = 8,       /* Addressing and moving one entry of a grid. */
    TABLE_COST = 40,      /* Its barriers. */
    SECTOR_COST = 10,     /* 32 bytes of device memory. */
    LINE_COST = 4,        /* Each 128 bytes that an instruction touches. */
    HIDDEN_LINE_COST = 1, /* The same, where instructions take longer than the cache does. */
    WRITE_COST = 6,       /* Each sector that an instruction writes to, whole or not. */
    LONGEST_BODY = 600,   /* Past this many operations, a kernel compiles slowly. */
    LARGEST_CACHED_REGION = 1 << 14,
    SHORT_ROW = 512,
    USUAL_SIDE = 4096,
    LONGEST_JOINED_ROW = 1 << 16
};

static extent lanes_of(const cuda_schedule *s)
{
    return (extent){WARP_LANES / s->lanes_across, s->lanes_across};
}

static extent tile_of(const cuda_schedule *s)
{
    return (extent){s->patch.rows * lanes_of(s).rows * (s->threads / WARP_LANES / s->warps_across),
                    s->patch.columns * s->lanes_across * s->warps_across};
}

bool schedule_is_resident(const cuda_schedule *s)
{
    return s->region.rows <= tile_of(s).rows && s->region.columns <= tile_of(s).columns;
}

static bool divides(int64_t piece, int64_t whole)
{
    return whole == FPJIT_WHOLE || whole % piece == 0;
}

/* ---- Runs ---- */

static int64_t run_bits(const cuda_schedule *s, const flow_op *op)
{
    return extent_flipped(s->patch, op->use.crosses_memory).columns * op->use.bits;
}

static int hinted_alignment(port_alignment hints, bool joins_rows)
{
    int start = hints.of_start ? hints.of_start : WIDEST_ACCESS;
    return joins_rows || !hints.of_rows ? start : (int)min64(start, hints.of_rows);
}

int schedule_piece(const cuda_schedule *s, const flow_op *op, const plane_access *access,
                   bool joins_rows)
{
    int64_t bytes = run_bits(s, op) / 8;
    return (int)min64(bytes & -bytes, hinted_alignment(access->alignment, joins_rows));
}

bool schedule_stores_in_fours(const cuda_schedule *s, const flow_op *op, const plane_access *access,
                              bool joins_rows)
{
    int64_t bytes = run_bits(s, op) / 8;
    return op->kind == FLOW_STORE && bytes > 2 && bytes % 4 != 0 &&
           hinted_alignment(access->alignment, joins_rows) >= 4 &&
           extent_flipped(lanes_of(s), op->use.crosses_memory).columns >= 4 &&
           divides(4 * extent_flipped(s->patch, op->use.crosses_memory).columns,
                   extent_flipped(s->region, op->use.crosses_memory).columns);
}

/* ---- Reductions ---- */

static int64_t group_side(int64_t patch, int64_t lanes, int64_t block, int64_t region)
{
    int64_t side = 1;
    while (side < lanes && divides(2 * side * patch, block) && divides(2 * side * patch, region))
        side *= 2;
    return side;
}

static int64_t table_side(int64_t block, int64_t region)
{
    if (block == FPJIT_WHOLE || region == FPJIT_WHOLE)
        return block == FPJIT_WHOLE ? 1 : INT32_MAX;
    return region % block == 0 ? region / block : block % region == 0 ? 1 : region / block + 2;
}

static int64_t longest_rotation(const cuda_step *step)
{
    int64_t longest = 1;
    for (int i = 0; i < step->work.flow->op_count; i++)
        longest = max64(longest, step->work.flow->ops[i].rotation);
    return longest;
}

bool schedule_rotates_between_warps(const cuda_step *step, const cuda_schedule *s)
{
    return longest_rotation(step) > s->patch.columns * s->lanes_across;
}

/* What comes before the tables. */
static int working_bytes(const cuda_step *step, const cuda_schedule *s)
{
    if (step->gemm)
        return step->gemm->working_bytes;
    return schedule_rotates_between_warps(step, s) ? (int)s->patch.columns * s->threads * 4 : 0;
}

/* A merge can do without its table, so it gets one only from what the reductions leave. */
int schedule_exchanges(const cuda_step *step, const cuda_schedule *s, exchange *exchanges)
{
    int64_t start = working_bytes(step, s), used = 0;
    for (int turn = 0; turn < 2; turn++) {
        for (int i = 0; i < step->work.flow->op_count; i++) {
            const flow_op *op = &step->work.flow->ops[i];
            if (op->kind != (turn ? FLOW_MERGE : FLOW_REDUCE))
                continue;
            extent group = {
                group_side(s->patch.rows, lanes_of(s).rows, op->block.rows, s->region.rows),
                group_side(s->patch.columns, s->lanes_across, op->block.columns,
                           s->region.columns)};
            extent table = {table_side(op->block.rows, s->region.rows),
                            table_side(op->block.columns, s->region.columns)};
            int64_t bytes = round_up(table.rows * table.columns * op->use.bits / 8, 8);
            bool is_whole = (group.rows * s->patch.rows) % op->block.rows == 0 &&
                            (group.columns * s->patch.columns) % op->block.columns == 0;
            exchanges[i] = (exchange){.group = group};
            if (is_whole || (turn && used + bytes > TABLE_BYTES))
                continue;
            exchanges[i] = (exchange){group, table, (int)(start + used)};
            used = min64(used + bytes, TABLE_BYTES + 1);
        }
    }
    return (int)(start + used);
}

/* ---- The estimate ---- */

typedef struct search {
    const cuda_step *step;
    bool has_short_rows;
    exchange *exchanges;
    int *lengths; /* Of each op's lane program. */
    bool is_bound_by_rounding;
} search;

/* For a whole warp, as all costs are. */
static double runs_cost(const search *at, const cuda_schedule *s, const flow_op *op,
                        const plane_access *access)
{
    extent lanes = extent_flipped(lanes_of(s), op->use.crosses_memory);
    int64_t bytes = run_bits(s, op) / 8, span = bytes * lanes.columns;
    int64_t accesses = schedule_stores_in_fours(s, op, access, false)
                           ? divide_up(bytes, 4)
                           : bytes / schedule_piece(s, op, access, true);
    int64_t sectors = lanes.rows * divide_up(span, 32), lines = lanes.rows * divide_up(span, 128);
    int64_t each = 1 + (at->is_bound_by_rounding ? HIDDEN_LINE_COST : LINE_COST) * lines +
                   (op->kind == FLOW_STORE ? WRITE_COST * sectors : 0);
    /* Memory is opened in pages, so a tile's short rows are slower than its long ones. */
    double tile_row =
        (double)(extent_flipped(tile_of(s), op->use.crosses_memory).columns * op->use.bits) / 8;
    return (double)extent_flipped(s->patch, op->use.crosses_memory).rows *
           ((double)(3 + accesses * each) + (double)(SECTOR_COST * sectors) * (1 + 32 / tile_row));
}

static int64_t cells_along(int64_t patch, int64_t block)
{
    return divides(patch, block) ? 1 : patch % block == 0 ? patch / block : patch;
}

static double rotation_cost(const cuda_schedule *s, int length)
{
    double cost = 0;
    for (int stride = 1; stride < length; stride *= 2)
        cost += stride < s->patch.columns                     ? 1
                : stride < s->patch.columns * s->lanes_across ? 4
                                                              : 12;
    return cost;
}

/* How many more positions the threads visit than there are, along one axis. */
static double waste_along(int64_t region, int64_t tile, int64_t usual)
{
    if (region == FPJIT_WHOLE)
        return (double)round_up(usual, tile) / (double)usual;
    return (double)round_up(region, tile) / (double)region *
           (1 + (double)region / (2 * (double)usual));
}

/* Only a row's sum may go beyond a group of lanes, and then one warp must have the row. */
static bool can_add_in_pairs(const cuda_schedule *s, const flow_op *op, const exchange *how)
{
    if (op->block.columns == FPJIT_WHOLE)
        return s->lanes_across == WARP_LANES && s->warps_across == 1;
    return !how->table.rows;
}

static double estimate(const search *at, const cuda_schedule *s)
{
    double cost = SETUP_COST, length = 0;
    bool visits_twice = false;
    for (int i = 0; i < at->step->work.flow->op_count; i++) {
        const flow_op *op = &at->step->work.flow->ops[i];
        const plane_access *access = &at->step->work.accesses[i];
        const exchange *how = &at->exchanges[i];
        if ((access->in_runs && run_bits(s, op) % 8 != 0) ||
            (op->combines == BY_PAIRS && !can_add_in_pairs(s, op, how)))
            return INFINITY;
        double cells = (double)(cells_along(s->patch.rows, op->block.rows) *
                                cells_along(s->patch.columns, op->block.columns));
        double each = op->kind == FLOW_MAP ? at->lengths[i] : access->in_runs ? 1 : ENTRY_COST;
        if (op->kind == FLOW_REDUCE || op->kind == FLOW_MERGE)
            each = 2 * log2((double)(how->group.rows * how->group.columns)) +
                   (how->table.rows || op->kind == FLOW_MERGE ? 3 * ENTRY_COST : at->lengths[i]);
        if (op->kind == FLOW_ROTATE)
            each = rotation_cost(s, op->rotation);
        length += cells * each;
        cost += cells * each + (access->in_runs ? runs_cost(at, s, op, access) : 0) +
                (how->table.rows ? TABLE_COST : 0);
        visits_twice = visits_twice || (op->kind == FLOW_REDUCE && how->table.rows);
    }

    int64_t usual_row = at->has_short_rows ? SHORT_ROW : USUAL_SIDE;
    int64_t area =
        s->region.rows * (s->region.columns == FPJIT_WHOLE ? usual_row : s->region.columns);
    if (visits_twice && !schedule_is_resident(s))
        cost *= area > LARGEST_CACHED_REGION ? 1.8 : 1.3;
    cost *= waste_along(s->region.rows, tile_of(s).rows, USUAL_SIDE) *
            waste_along(s->region.columns, tile_of(s).columns, usual_row);
    /* After a GEMM, little time is at stake but the compiler's. */
    double excess = length / (at->step->gemm ? LONGEST_BODY / 6 : LONGEST_BODY);
    return cost / (double)(s->patch.rows * s->patch.columns) * (1 + excess * excess / 16) *
           (s->threads > 256 ? 1.05 : 1);
}

/* ---- The search ---- */

/* As many units as fill a tile, or fewer if their tables would not fit. */
static bool choose_region(const search *at, cuda_schedule *s)
{
    const cuda_step *step = at->step;
    extent least = step->gemm ? step->gemm->least : s->patch;
    extent room = step->gemm ? step->gemm->tile : tile_of(s);
    extent unit = {least_common_multiple(step->work.flow->unit.rows, least.rows),
                   least_common_multiple(step->work.flow->unit.columns, least.columns)};
    extent units = {max64(1, room.rows / unit.rows), max64(1, room.columns / unit.columns)};
    if (least.rows % s->patch.rows != 0 || least.columns % s->patch.columns != 0 ||
        tile_of(s).columns < longest_rotation(step))
        return false;
    for (;;) {
        s->region = (extent){units.rows * unit.rows, units.columns * unit.columns};
        if (schedule_exchanges(step, s, at->exchanges) <= working_bytes(step, s) + TABLE_BYTES)
            return true;
        if (units.rows == 1 && units.columns == 1)
            return false;
        *(units.rows > 1 ? &units.rows : &units.columns) /= 2;
    }
}

static void try_patch(const search *at, extent patch, cuda_schedule *best, double *least_cost)
{
    const cuda_gemm *gemm = at->step->gemm;
    for (int threads = gemm ? gemm->threads : 256; threads <= (gemm ? gemm->threads : 512);
         threads *= 2) {
        for (int lanes = WARP_LANES; lanes >= 2; lanes /= 2) {
            for (int warps = 1; threads / WARP_LANES % warps == 0; warps *= 2) {
                cuda_schedule s = {patch, lanes, warps, threads};
                double cost = choose_region(at, &s) ? estimate(at, &s) : INFINITY;
                if (cost < *least_cost) {
                    *least_cost = cost;
                    *best = s;
                }
            }
        }
    }
}

static int body_length(const lane_program *body)
{
    const bool *live = lanes_live(body);
    int length = 0;
    for (lane i = 1; i < body->count; i++) {
        lane_op op = body->code[i].op;
        if (live[i] && op != LANE_CONSTANT && op != LANE_LOAD && op != LANE_BITCAST)
            length += (op == LANE_FDIV       ? 8
                       : op == LANE_TO_SMALL ? 6
                                             : 1) *
                      (lane_type_bits(body->code[i].type) == 64 ? 2 : 1);
    }
    return length;
}

/* Returns what a row's length must be a multiple of, if nothing is to depend on where rows end. If
 * something always does, it returns 0. */
static int64_t find_join_unit(cuda_step *step)
{
    int64_t unit = 1;
    for (int i = 0; i < step->work.flow->op_count; i++) {
        const flow_op *op = &step->work.flow->ops[i];
        const plane_access *access = &step->work.accesses[i];
        bool is_one_block = op->block.rows == FPJIT_WHOLE && op->block.columns == FPJIT_WHOLE;
        if (step->gemm || access->is_prepacked || op->entries.rows || op->kind == FLOW_ADD_UP ||
            (!is_one_block && (op->use.crosses_memory || op->block.rows != 1 ||
                               (op->body && lanes_need_row_ends(op->body)))))
            return 0;
        unit = is_one_block
                   ? unit
                   : least_common_multiple(unit, op->rotation ? op->rotation : op->block.columns);
        if (!flow_op_has_plane(op))
            continue;
        int64_t *known = &step->planes[access->slot].block_columns;
        if (*known && *known != op->block.columns)
            return 0;
        *known = op->block.columns;
    }
    return unit <= LONGEST_JOINED_ROW ? unit : 0;
}

void schedule_choose(cuda_step *step, bool has_short_rows, arena *scratch)
{
    enum { LONGEST_SIDE = 16, LARGEST_PATCH = 128 };
    size_t count = (size_t)step->work.flow->op_count;
    search at = {step, has_short_rows, ARENA_NEW(scratch, exchange, count),
                 ARENA_NEW(scratch, int, count)};
    bool has_runs = step->gemm != NULL, transposes = false;
    for (size_t i = 0; i < count; i++) {
        const flow_op *op = &step->work.flow->ops[i];
        at.lengths[i] = op->body ? body_length(op->body) : 0;
        for (lane k = 1; op->body && k < op->body->count; k++)
            at.is_bound_by_rounding |= op->body->code[k].op == LANE_TO_SMALL;
        transposes = transposes || op->use.crosses_memory;
        has_runs = has_runs || step->work.accesses[i].in_runs || op->combines == BY_PAIRS;
    }
    at.is_bound_by_rounding &= !transposes;
    double least_cost = INFINITY;
    int64_t longest = has_runs ? LONGEST_SIDE : 1;
    for (int64_t rows = 1; rows <= longest; rows *= 2) {
        /* One long row can hold a whole block, whose scale is then worked out once. */
        int64_t widest = has_runs && at.is_bound_by_rounding && rows == 1 ? 2 * longest : longest;
        for (int64_t columns = 1; columns <= widest && rows * columns <= LARGEST_PATCH;
             columns *= 2)
            try_patch(&at, (extent){rows, columns}, &step->schedule, &least_cost);
    }
    assert(isfinite(least_cost) && "the planner leaves room for a patch of 8 x 8");
    step->shared_bytes = schedule_exchanges(step, &step->schedule, at.exchanges);

    /* The rows of a packed grid must be whole bytes too. */
    step->join_unit = find_join_unit(step);
    if (step->join_unit)
        step->joined_columns =
            least_common_multiple(step->schedule.region.columns, PANEL_RUN * step->join_unit);
    step->expects_joining = step->join_unit == 1;
    for (size_t i = 0; i < count; i++)
        step->expects_joining = step->expects_joining && !step->work.accesses[i].alignment.has_gaps;
}
