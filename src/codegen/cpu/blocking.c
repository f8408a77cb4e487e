/* The CPU's GEMM schedules: their knobs, their limits, and the heuristic. */
#include "codegen/cpu/gemm.h"

#include "base/numbers.h"

#include <inttypes.h>

enum { TILE, DEPTH, SLICE, BLOCK, SPLIT, PANEL, UNROLL };
enum {
    LARGEST_SIDE = 8192,
    LARGEST_PANEL_BYTES = 32 << 20,
    MOST_UNROLLED = 16,
    FEWEST_PAIRED_ROWS = 64
};

#define WIDE_KNOBS                                                                                 \
    {[TILE] = {"tile", KNOB_PAIR,                                                                  \
               "4x8 6x8 12x8 2x16 4x16 5x16 6x16 12x16 1x32 2x32 3x32 8x32 12x32 14x32 1x64 4x64 " \
               "6x64"},                                                                            \
     [DEPTH] = {"depth", KNOB_NUMBER, "128 256 384 512 1024 2048 4096"},                           \
     [SLICE] = {"slice", KNOB_NUMBER, "64 128 256 384 512 1024 2048"},                             \
     [BLOCK] = {"block", KNOB_PAIR, "256x256 256x1024 512x512 1024x256 1024x1024 2048x2048"},      \
     [SPLIT] = {"split", KNOB_WORD, "any rows columns"},                                           \
     [PANEL] = {"panel", KNOB_NUMBER, "16 32 64 128 256 512"},                                     \
     [UNROLL] = {"unroll", KNOB_NUMBER, "2 4 8"}}

static const skeleton wide = {"wide", WIDE_KNOBS}, paired = {"bf16", WIDE_KNOBS};

static const skeleton narrow = {
    "narrow",
    {[TILE] = {"tile", KNOB_PAIR, "1x16 2x16 3x16 4x16 6x16 1x32 2x32 4x32 8x32 1x64 2x64 4x64"},
     [DEPTH] = {"depth", KNOB_NUMBER, "1024 2048 4096 8192 16384"},
     [SLICE] = {"slice", KNOB_NUMBER, "128 256 512 1024 2048 4096"},
     [BLOCK] = {"block", KNOB_PAIR, "256x256 256x512 256x1024 256x2048 256x8192"},
     [SPLIT] = {"split", KNOB_WORD, "any rows columns"}}};

/* What a product's limits follow from. */
typedef struct situation {
    const gemm_case *product;
    const cpu_target *target;
    gemm_numerics numerics;
    bool has_strips, is_prepacked, reads_across;
    int step;
    int widest_narrow; /* The columns of its tile. */
    int64_t slice_unit, depth_unit;
    int sum_lanes;   /* In a register. */
    int entry_codes; /* In 32 bits of a panel. */
} situation;

static situation situation_of(const gemm_case *product)
{
    const pass_list *p = product->passes;
    situation at = {product, product->target};
    at.numerics = gemm_numerics_of(p->graph, product->node, cpu_target_traits(at.target));
    fpjit_value b = product->node->operands[GEMM_B];
    at.reads_across = pass_reads_across(p, product->pass_index, b);
    at.has_strips = at.numerics.sum_bits == 32 && gemm_can_have_strips(product);
    at.is_prepacked = at.has_strips &&
                      p->storages[p->storage_of[pass_find_codes(p, product->pass_index, b).value]]
                          .layout.prepacked;
    at.step = cpu_target_step(at.target);
    /* Memory serves two streams faster than one, so a tile may take two strips. */
    bool takes_two = at.is_prepacked && at.step == PREPACKED_COLUMNS && at.numerics.scales_runs &&
                     gemm_decodes_entries(product, &at.numerics);
    at.widest_narrow = takes_two ? 2 * at.step : at.step;
    at.slice_unit = least_common_multiple(max64(at.step, MOST_GROUP_CODES), at.numerics.group);
    at.depth_unit =
        least_common_multiple(at.slice_unit, pass_packing_block(p, product->pass_index));
    at.sum_lanes = at.target->register_bits / at.numerics.sum_bits;
    at.entry_codes = at.numerics.dot ? at.numerics.group : 1;
    return at;
}

static gemm_blocking blocking_in(const situation *at, const gemm_schedule *s)
{
    const setting *set = s->settings;
    gemm_blocking b = {.feed = at->has_strips ? FEED_STRIPS : FEED_NEST,
                       .tile_rows = set[TILE].value,
                       .tile_columns = set[TILE].second,
                       .unroll = set[UNROLL].value,
                       .depth = set[DEPTH].value,
                       .slice = set[SLICE].value,
                       .panel_columns = set[PANEL].value,
                       .most_totals = {set[BLOCK].value, set[BLOCK].second},
                       .split = (gemm_split)set[SPLIT].value,
                       .takes_bf16 = s->skeleton == &paired};
    if (s->skeleton == &narrow) {
        b.feed = at->reads_across ? FEED_REGISTERS : FEED_ROWS;
        b.panel_columns =
            at->reads_across ? (int)max64(at->step, b.tile_columns) : set[BLOCK].second;
        b.unroll = 1;
    }
    return b;
}

gemm_blocking gemm_blocking_of(const gemm_case *product, const gemm_schedule *s)
{
    situation at = situation_of(product);
    return blocking_in(&at, s);
}

/* ---- Limits ---- */

static fpjit_status check_narrow(const situation *at, fpjit_error *error)
{
    const gemm_numerics *n = &at->numerics;
    if (n->summation == SUM_MODELLED || n->sum_bits != 32)
        return FAIL_ARGUMENT(error, "narrow has no bit-defined accumulator and no f64 sums");
    if (at->reads_across && !at->has_strips)
        return FAIL_ARGUMENT(
            error,
            "narrow needs a second operand that is stored, not computed, with one plane of codes");
    if (!at->reads_across && n->summation != SUM_VALUES)
        return FAIL_ARGUMENT(error,
                             "narrow sums integers only if the second operand is stored along K");
    for (int side = GEMM_A; side <= GEMM_B; side++)
        if (!n->dot && n->runs[side] != FPJIT_WHOLE && n->runs[side] % MOST_GROUP_CODES != 0)
            return FAIL_ARGUMENT(error, "narrow needs these integers in blocks of a multiple of %d",
                                 MOST_GROUP_CODES);
    return FPJIT_OK;
}

/* The most significant bits that one of its values has. */
static int count_digits(const format *f)
{
    int digits = f->table                    ? 1
                 : f->kind == FORMAT_INTEGER ? f->bits - f->is_signed
                                             : f->mantissa_bits + 1;
    for (int i = 0; f->table && i < f->table->count; i++)
        digits =
            (int)max64(digits, 24 - __builtin_ctz(bits_of_float(f->table->values[i]) | 1U << 23));
    return digits;
}

static fpjit_status check_paired(const situation *at, fpjit_error *error)
{
    enum { BF16_DIGITS = 8 };
    if (!cpu_instruction_for(at->target, ADD_BF16_PAIRS))
        return FAIL_ARGUMENT(error, "%s has no dot product of bf16 pairs", at->target->name);
    if (at->numerics.summation != SUM_VALUES || at->numerics.sum_bits != 32)
        return FAIL_ARGUMENT(error, "bf16 takes only the default sum of floats");
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        const spec *type =
            &at->product->passes->graph->nodes[at->product->node->operands[side]].type;
        int of_scale = type->scaled && type->scale.mantissa_bits ? count_digits(&type->scale) : 0;
        if (type->has_tensor_scale || type->has_zeros ||
            count_digits(&type->element) + of_scale > BF16_DIGITS)
            return FAIL_ARGUMENT(error, "bf16 needs operands with at most %d significant bits",
                                 BF16_DIGITS);
    }
    return FPJIT_OK;
}

static int sum_registers(const situation *at, const gemm_blocking *b)
{
    return b->tile_rows * (int)min64(b->tile_columns, at->step) / at->sum_lanes;
}

/* Beside the sums, a step needs a register for A and at least one for B. */
static fpjit_status check_tile(const situation *at, const gemm_blocking *b, fpjit_error *error)
{
    int least = at->target->lanes * (b->feed == FEED_REGISTERS ? 2 : 1);
    int most = b->feed == FEED_REGISTERS ? at->widest_narrow : at->step;
    if (b->tile_columns < least || most % b->tile_columns != 0)
        return FAIL_ARGUMENT(error,
                             "on %s this tile's columns are a power of two from %d to %d, not %d",
                             at->target->name, least, most, b->tile_columns);
    if (b->tile_rows > MOST_TILE_ROWS)
        return FAIL_ARGUMENT(error, "a tile has at most %d rows, not %d", MOST_TILE_ROWS,
                             b->tile_rows);
    if (sum_registers(at, b) > at->target->registers - 2)
        return FAIL_ARGUMENT(error,
                             "a tile of %dx%d needs %d registers for its sums, but %s can spare %d",
                             b->tile_rows, b->tile_columns, sum_registers(at, b), at->target->name,
                             at->target->registers - 2);
    if (b->unroll > MOST_UNROLLED || (b->unroll & (b->unroll - 1)))
        return FAIL_ARGUMENT(error, "unroll is a power of two up to %d, not %d", MOST_UNROLLED,
                             b->unroll);
    if (at->numerics.summation == SUM_MODELLED && (b->unroll > 1 || b->tile_rows > 2))
        return FAIL_ARGUMENT(error,
                             "a bit-defined accumulator takes unroll=1, and tiles of up to 2 rows");
    return FPJIT_OK;
}

static fpjit_status check_size(const char *name, int64_t size, int64_t unit, int64_t most,
                               fpjit_error *error)
{
    if (size % unit == 0 && size <= most)
        return FPJIT_OK;
    return FAIL_ARGUMENT(error,
                         "%s must be a multiple of %" PRId64 " up to %" PRId64 ", not %" PRId64,
                         name, unit, most, size);
}

static fpjit_status check_panels(const situation *at, const gemm_blocking *b, fpjit_error *error)
{
    TRY(check_size("slice", b->slice, at->slice_unit, DEEPEST_PANEL, error));
    TRY(check_size("depth", b->depth, least_common_multiple(b->slice, at->depth_unit),
                   DEEPEST_PANEL, error));
    TRY(check_size("each side of block", b->most_totals.rows, at->step, LARGEST_SIDE, error));
    TRY(check_size("each side of block", b->most_totals.columns, at->step, LARGEST_SIDE, error));
    TRY(check_size("panel", b->panel_columns, at->step, LARGEST_SIDE, error));
    if (sums_are_narrower(&at->numerics) && b->slice > at->numerics.exact_terms)
        return FAIL_ARGUMENT(error,
                             "a 32-bit sum holds only %" PRId64
                             " of these products exactly, which limits slice",
                             at->numerics.exact_terms);
    int64_t widest = max64(b->most_totals.rows, b->feed == FEED_ROWS ? 0 : b->panel_columns);
    if (4 * max64(widest * b->depth, b->most_totals.rows * b->most_totals.columns) >
        LARGEST_PANEL_BYTES)
        return FAIL_ARGUMENT(error,
                             "block, or depth with block's rows or with panel, would take over %d "
                             "MiB for each thread",
                             LARGEST_PANEL_BYTES >> 20);
    return FPJIT_OK;
}

static fpjit_status check(const gemm_case *product, const gemm_schedule *s, fpjit_error *error)
{
    situation at = situation_of(product);
    gemm_blocking b = blocking_in(&at, s);
    if (s->skeleton == &narrow)
        TRY(check_narrow(&at, error));
    if (s->skeleton == &paired)
        TRY(check_paired(&at, error));
    TRY(check_tile(&at, &b, error));
    return check_panels(&at, &b, error);
}

/* ---- The heuristic ---- */

static void fill(gemm_schedule *s, int which, int64_t value, int64_t second)
{
    if (!s->settings[which].value)
        s->settings[which] = (setting){(int)value, (int)second};
}

/* Such a kernel is slow enough that A can stream from L2, past a deep piece of B in L1. */
static bool has_short_quads_in_16_registers(const situation *at)
{
    return at->numerics.dot == DOT_SHORT_QUADS && at->numerics.scales_runs &&
           at->target->registers == 16;
}

static void fill_tile(const situation *at, gemm_schedule *s)
{
    int64_t rows = at->product->rows;
    /* A quarter of the registers hold factors. Decoding in them takes half. */
    int sums = at->target->registers * (s->skeleton == &narrow ? 2 : 3) / 4 * at->sum_lanes;
    int columns =
        (int)min64(max64((int64_t)at->target->registers / 8 * at->sum_lanes, at->target->lanes),
                   2 * (int64_t)at->target->lanes);
    if (at->numerics.summation == SUM_MODELLED)
        fill(s, TILE, 1, at->numerics.group > 1 ? at->target->lanes : at->step);
    if (s->skeleton == &narrow)
        columns = 2 * at->target->lanes;
    if (rows * at->step <= sums ||
        (at->entry_codes == 4 && at->target->registers == 32 &&
         (s->skeleton == &narrow ? rows <= 8 : !at->numerics.scales_runs)))
        columns = at->step;
    int64_t most = min64(sums / columns, rows);
    /* Sizes are hinted as powers of two, which few rows should then fill whole tiles of. Eight rows
     * keep the multipliers busy, and more would crowd L1. */
    while ((rows <= 32 || most > 8) && rows % most != 0)
        most--;
    fill(s, TILE, most,
         s->skeleton == &narrow && columns == at->step ? at->widest_narrow : columns);
}

static int64_t fit_size(int64_t wanted, int64_t unit)
{
    return max64(round_down(min64(wanted, DEEPEST_PANEL), unit), unit);
}

/* With many rows, a tile's rows of A stay in L1 while B's panel streams from L2. With few, B's
 * panel stays in L1, and A's holds as much of K as L2 allows, so that B is read in long runs. */
static void fill_panels(const situation *at, gemm_schedule *s)
{
    enum { MOST_FEW_ROWS = 128, MOST_L1_ROWS = 32, USUAL_SIDE = 1024, FEW_SIDE = 256 };
    const host_cpu *host = host_cpu_get();
    bool has_few_rows = at->product->rows <= MOST_FEW_ROWS || s->skeleton == &narrow ||
                        has_short_quads_in_16_registers(at);
    bool in_strips = has_few_rows && at->has_strips;
    int64_t k_per_kilobyte = INT64_C(8192) / at->numerics.sum_bits * at->entry_codes;
    int64_t slice = k_per_kilobyte * (host->first_cache >> 15) /
                    (in_strips && at->product->rows <= MOST_L1_ROWS ? 2 : 1);
    if (at->entry_codes == 4 && at->numerics.scales_runs && !has_short_quads_in_16_registers(at))
        slice = min64(slice, 512);
    slice *= s->skeleton == &paired ? 2 : 1;
    /* A strip must fit the cache only if it is transposed, or read by several tiles. */
    if (s->skeleton == &narrow)
        slice =
            !at->is_prepacked && at->product->rows <= 4 ? 512
            : at->product->rows > s->settings[TILE].value && s->settings[TILE].second >= at->step
                ? 256
                : min64(at->product->depth, 4096);
    /* Such sums join their totals after every slice. */
    if (sums_are_narrower(&at->numerics))
        slice = min64(has_few_rows ? slice : 2 * slice, at->numerics.exact_terms);
    slice = fit_size(slice, at->slice_unit);
    int64_t given_depth = s->settings[DEPTH].value;
    while (slice > max64(at->slice_unit, 1) && given_depth % slice != 0)
        slice -= at->slice_unit;
    fill(s, SLICE, slice, 0);

    slice = s->settings[SLICE].value;
    int64_t in_l2 = host->second_cache / 2048 * k_per_kilobyte;
    int64_t depth =
        in_strips ? min64(in_l2 / min64(at->product->rows, MOST_FEW_ROWS), at->product->depth) : 0;
    fill(s, DEPTH, fit_size(depth, least_common_multiple(slice, at->depth_unit)), 0);
    /* Those keep the totals in cache, and let a thread that is late take less. */
    bool wants_small_blocks = (at->product->rows > MOST_L1_ROWS && at->numerics.scales_runs) ||
                              (s->skeleton != &narrow && in_strips && at->product->threads > 1);
    fill(s, BLOCK, has_few_rows ? FEW_SIDE : USUAL_SIDE * 32 / at->numerics.total_bits,
         s->skeleton == &narrow && !at->reads_across ? 4096
         : has_few_rows && wants_small_blocks        ? FEW_SIDE
                                                     : USUAL_SIDE);
    if (s->skeleton != &narrow)
        fill(s, PANEL, fit_size(has_few_rows ? 0 : min64(in_l2 / slice, USUAL_SIDE / 2), at->step),
             0);
}

/* The narrow skeleton decodes B again for each tile of rows, which costs least if it is prepacked.
 */
static int64_t most_narrow_rows(const situation *at)
{
    int64_t tile_rows = at->target->registers / 4;
    if (!at->is_prepacked && !(at->reads_across && !at->numerics.dot && tile_rows == 8))
        return 4;
    if (has_short_quads_in_16_registers(at))
        return 8 * tile_rows;
    return at->entry_codes == 4 ? (at->numerics.scales_runs ? 64 : 16) * tile_rows : 2 * tile_rows;
}

static void complete(const gemm_case *product, gemm_schedule *s)
{
    situation at = situation_of(product);
    if (!s->skeleton && product->rows <= most_narrow_rows(&at) &&
        check_narrow(&at, NULL) == FPJIT_OK)
        s->skeleton = &narrow;
    if (!s->skeleton)
        s->skeleton = product->rows >= FEWEST_PAIRED_ROWS && host_cpu_get()->has_fast_bf16 &&
                              check_paired(&at, NULL) == FPJIT_OK
                          ? &paired
                          : &wide;
    fill_tile(&at, s);
    fill_panels(&at, s);
    fill(s, SPLIT, SPLIT_ANY, 0);
    if (s->skeleton != &narrow)
        fill(s, UNROLL, at.numerics.summation == SUM_MODELLED ? 1 : at.numerics.dot ? 4 : 8, 0);
}

/* ---- What the tuner leaves out ---- */

static bool repeats_smaller(int64_t size, int64_t needed, int64_t least)
{
    return size > least && size >= 2 * needed;
}

static bool is_worth_trying(const gemm_case *product, const gemm_schedule *s)
{
    situation at = situation_of(product);
    gemm_blocking b = blocking_in(&at, s);
    bool is_narrow = s->skeleton == &narrow;
    bool wastes_registers = b.tile_rows < product->rows && at.numerics.summation != SUM_MODELLED &&
                            sum_registers(&at, &b) < at.target->registers / (is_narrow ? 4 : 2);
    if (b.tile_rows > product->rows || wastes_registers ||
        (is_narrow && product->rows > max64(32, 2 * most_narrow_rows(&at))))
        return false;
    if (b.split != SPLIT_ANY &&
        (product->threads == 1 || product->rows <= at.step || product->columns <= at.step))
        return false;
    /* A deeper panel of A only pays with few rows. */
    if (b.depth != b.slice && product->rows > 256 && b.depth != at.depth_unit)
        return false;
    return !repeats_smaller(b.depth, product->depth, is_narrow ? 1024 : 128) &&
           !repeats_smaller(b.slice, product->depth, 128) &&
           !repeats_smaller(b.most_totals.rows, product->rows, 256) &&
           !repeats_smaller(b.most_totals.columns,
                            is_narrow ? 2 * product->columns : product->columns, 1024) &&
           (is_narrow || !repeats_smaller(b.panel_columns,
                                          min64(product->columns, b.most_totals.columns), at.step));
}

/* ---- For the tuner's report ---- */

static schedule_text name_arithmetic(const gemm_case *product, const gemm_schedule *s)
{
    situation at = situation_of(product);
    if (s->skeleton == &paired)
        return (schedule_text){
            "bf16 dot products (vdpbf16ps), or f32 multiply-adds for extreme values"};
    dot_kind dot = at.numerics.dot;
    return summation_describe(&at.numerics, dot == DOT_SIGNED_QUADS  ? "sdot"
                                            : dot == DOT_MIXED_QUADS ? "vpdpbusd"
                                            : dot == DOT_SHORT_QUADS ? "vpmaddubsw"
                                            : cpu_instruction_for(at.target, ADD_PAIRS)
                                                ? "vpdpwssd"
                                                : "vpmaddwd");
}

/* A core starts as many dot products in a cycle as FMAs. */
static double measure_peak(const gemm_case *product, const gemm_schedule *s)
{
    situation at = situation_of(product);
    return host_fma_rate(cpu_target_native_bits(at.target)) * cpu_target_native_bits(at.target) /
           at.numerics.sum_bits * (s->skeleton == &paired ? 2 : at.entry_codes);
}

const schedule_space cpu_schedules = {(const skeleton *const[]){&wide, &narrow, &paired, NULL},
                                      complete,
                                      check,
                                      is_worth_trying,
                                      name_arithmetic,
                                      measure_peak};
