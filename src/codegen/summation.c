#include "codegen/summation.h"

#include "base/numbers.h"
#include "ir/definition.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum {
    /* With fewer exact terms than this, emptying a 32-bit sum costs more than summing in f64. */
    FEWEST_EXACT_TERMS = 64,
    SHORTEST_DOT_RUN = 8,
    /* Floats need no exact sums, so they take these only where that is the faster way. */
    SHORTEST_FLOAT_RUN_IN_QUADS = 16,
    SHORTEST_FLOAT_RUN_IN_PAIRS = 32,
    /* No slice of K cuts a run that divides this. */
    LONGEST_RUN_WITH_REMAINDERS = 32
};

static int64_t reach_of(integer_range range)
{
    return max64(range.largest, -range.lowest);
}

static bool fits(integer_range range, int64_t largest)
{
    return range.lowest >= -largest - 1 && range.largest <= largest;
}

/* Of the integers as they are stored, with any zero points still in them. */
static integer_range stored_range(const spec *type)
{
    spec bare = *type;
    bare.has_zeros = false;
    return integer_range_of(&bare);
}

/* The least shift that brings a range inside the 256 integers from `least`, if any can. */
static bool shift_into_byte(integer_range *range, int64_t least, int *offset)
{
    *offset = (int)(range->lowest < least ? least - range->lowest
                                          : min64(least + UINT8_MAX - range->largest, 0));
    range->lowest += *offset;
    range->largest += *offset;
    return range->largest - range->lowest <= UINT8_MAX;
}

/* The widest dot product that can neither saturate nor wrap. */
static void choose_dot(gemm_numerics *n, const spec *a, const spec *b, unsigned dots)
{
    integer_range left = stored_range(a), right = stored_range(b);
    int offsets[2] = {0};
    bool fit_bytes =
        shift_into_byte(&left, INT8_MIN, &offsets[GEMM_A]) &&
        shift_into_byte(&right, dots & DOT_SIGNED_QUADS ? INT8_MIN : 0, &offsets[GEMM_B]);
    int64_t chain = INT16_MAX / (2 * reach_of(left) * reach_of(right));
    unsigned quads =
        fit_bytes ? dots & ~(unsigned)(DOT_PAIRS | (chain ? 0 : DOT_SHORT_QUADS)) : DOT_NONE;
    if (quads) {
        n->dot = (dot_kind)quads;
        n->group = 4;
        n->chain = quads == DOT_SHORT_QUADS ? (int)chain : 0;
        memcpy(n->offsets, offsets, sizeof offsets);
        n->keeps_zeros[GEMM_A] = a->has_zeros;
        n->keeps_zeros[GEMM_B] = b->has_zeros;
    } else if (dots & DOT_PAIRS && fits(integer_range_of(a), INT16_MAX) &&
               fits(integer_range_of(b), INT16_MAX)) {
        n->dot = DOT_PAIRS;
        n->group = 2;
    }
}

static bool has_power_scales(const spec *type)
{
    return !type->scaled || (type->scale.mantissa_bits == 0 && !type->has_tensor_scale);
}

static gemm_numerics in_integers(gemm_numerics n, const spec *a, const spec *b, unsigned dots)
{
    integer_range left = integer_range_of(a), right = integer_range_of(b);
    int64_t run = min64(n.runs[GEMM_A], n.runs[GEMM_B]), product = reach_of(left) * reach_of(right);
    assert(product > 0);
    int64_t needed_terms = run == FPJIT_WHOLE ? FEWEST_EXACT_TERMS : run;
    if (run >= SHORTEST_DOT_RUN && INT32_MAX / product >= needed_terms)
        choose_dot(&n, a, b, dots);
    n.longest_run = (INT64_C(1) << 53) / product;
    n.exact_terms = (n.dot ? INT32_MAX : 1 << 24) / product;
    n.sum_bits = n.exact_terms >= needed_terms ? 32 : 64;
    n.total_bits = run == FPJIT_WHOLE ? 64 : n.sum_bits;
    n.scales_runs = run != FPJIT_WHOLE && (n.dot || !has_power_scales(a) || !has_power_scales(b));
    n.summation = run == FPJIT_WHOLE ? SUM_INTEGERS
                  : n.scales_runs    ? SUM_SCALED_RUNS
                                     : SUM_VALUE_RUNS;
    return n;
}

static gemm_numerics as_modelled(gemm_numerics n, const node *gemm, const spec *a, const spec *b)
{
    const accumulator *model = &gemm->accumulator;
    bool is_fused = model->kind == ACCUMULATE_FUSED;
    n.summation = SUM_MODELLED;
    n.group = model->group;
    n.promote = model->promote ? model->promote : FPJIT_WHOLE;
    n.scales_runs = is_fused && (a->scaled || b->scaled);
    n.starts_from_c = is_fused && !sums_are_promoted(&n) && gemm->operands[GEMM_C];
    if (!n.scales_runs)
        n.runs[GEMM_A] = n.runs[GEMM_B] = FPJIT_WHOLE;
    return n;
}

bool operand_has_remainders(const fpjit_graph *graph, fpjit_value operand)
{
    const node *n = &graph->nodes[graph_peel(graph, operand).value];
    return n->op == OP_FACTORED && n->operands[FACTOR_REMAINDERS];
}

gemm_numerics gemm_numerics_of(const fpjit_graph *graph, const node *gemm, lane_traits traits)
{
    const spec *a = &graph->nodes[gemm->operands[GEMM_A]].type;
    const spec *b = &graph->nodes[gemm->operands[GEMM_B]].type;
    int bits = format_is_wide(&a->element) || format_is_wide(&b->element) ? 64 : 32;
    gemm_numerics plain = {SUM_VALUES, bits,      bits,        {FPJIT_WHOLE, FPJIT_WHOLE},
                           INT64_MAX,  INT64_MAX, FPJIT_WHOLE, .group = 1};
    gemm_numerics in_runs = plain;
    in_runs.runs[GEMM_A] = a->scaled ? a->block.columns : FPJIT_WHOLE;
    in_runs.runs[GEMM_B] = b->scaled ? b->block.rows : FPJIT_WHOLE;
    if (accumulator_is_defined(&gemm->accumulator))
        return as_modelled(in_runs, gemm, a, b);

    int64_t run = min64(in_runs.runs[GEMM_A], in_runs.runs[GEMM_B]);
    if (run == 1 || integer_range_of(a).unit == 0 || integer_range_of(b).unit == 0 ||
        operand_has_remainders(graph, gemm->operands[GEMM_A]))
        return plain;
    gemm_numerics exact = in_integers(in_runs, a, b, traits.dots);
    exact.has_remainders = operand_has_remainders(graph, gemm->operands[GEMM_B]);
    exact.keeps_zeros[GEMM_B] = exact.keeps_zeros[GEMM_B] || exact.has_remainders;
    if (exact.has_remainders)
        return exact.group == 4 && LONGEST_RUN_WITH_REMAINDERS % run == 0 &&
                       !entries_are_offset(&exact, GEMM_A)
                   ? exact
                   : plain;
    if (a->element.kind == FORMAT_INTEGER && b->element.kind == FORMAT_INTEGER)
        return exact;
    int64_t shortest =
        exact.dot == DOT_PAIRS ? SHORTEST_FLOAT_RUN_IN_PAIRS : SHORTEST_FLOAT_RUN_IN_QUADS;
    return exact.dot && run >= shortest ? exact : plain;
}

schedule_text summation_describe(const gemm_numerics *n, const char *instruction)
{
    schedule_text made;
    char sums[80], runs[60] = "";
    if (n->dot)
        snprintf(sums, sizeof sums, "exact %d-bit dot products (%s)", 32 / n->group, instruction);
    else
        snprintf(sums, sizeof sums,
                 n->summation == SUM_VALUES     ? "f%d multiply-adds"
                 : n->summation == SUM_MODELLED ? "a bit-defined accumulator, in f%d lanes"
                                                : "exact sums of integers in f%d",
                 n->sum_bits);
    int64_t run = min64(n->runs[GEMM_A], n->runs[GEMM_B]);
    if (n->summation != SUM_MODELLED && run != FPJIT_WHOLE)
        snprintf(runs, sizeof runs, ", scaled for each %" PRId64, run);
    snprintf(made.text, sizeof made.text, "%s%s%s", sums, runs,
             n->keeps_zeros[GEMM_A] || n->keeps_zeros[GEMM_B]
                 ? ", with zero points taken out by sums"
                 : "");
    return made;
}
