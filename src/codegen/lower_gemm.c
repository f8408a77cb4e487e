/* What goes into a GEMM's panels, and what is made of its total. */
#include "codegen/lower.h"

#include "base/numbers.h"
#include "ir/arithmetic.h"

#include <math.h>

/* With fewer exact terms than this, emptying an f32 sum costs more than summing in f64. */
enum { FEWEST_EXACT_TERMS = 64 };

static int64_t largest_integer(const format *f)
{
    return (int64_t)format_largest_code(f) + f->is_signed;
}

static bool has_power_scales(const spec *type)
{
    return !type->scaled || type->scale.mantissa_bits == 0;
}

gemm_numerics gemm_numerics_of(const fpjit_graph *graph, const node *gemm)
{
    const spec *a = &graph->nodes[gemm->operands[GEMM_A]].type;
    const spec *b = &graph->nodes[gemm->operands[GEMM_B]].type;
    int bits = format_is_wide(&a->element) || format_is_wide(&b->element) ? 64 : 32;
    gemm_numerics numerics = {SUM_VALUES, bits,     bits, {FPJIT_WHOLE, FPJIT_WHOLE},
                              INT64_MAX,  INT64_MAX};

    int64_t run_a = a->scaled ? a->block.columns : FPJIT_WHOLE;
    int64_t run_b = b->scaled ? b->block.rows : FPJIT_WHOLE;
    int64_t run = min64(run_a, run_b);
    if (a->element.kind != FORMAT_INTEGER || b->element.kind != FORMAT_INTEGER || run == 1)
        return numerics;

    int64_t product = largest_integer(&a->element) * largest_integer(&b->element);
    int64_t exact_in_f32 = (INT64_C(1) << 24) / product;
    numerics.longest_run = (INT64_C(1) << 53) / product;
    if (run == FPJIT_WHOLE) {
        numerics.summation = SUM_INTEGERS;
        numerics.sum_bits = exact_in_f32 >= FEWEST_EXACT_TERMS ? 32 : 64;
        numerics.total_bits = 64;
    } else {
        numerics.summation =
            has_power_scales(a) && has_power_scales(b) ? SUM_VALUE_RUNS : SUM_SCALED_RUNS;
        numerics.sum_bits = numerics.total_bits = exact_in_f32 >= run ? 32 : 64;
        numerics.runs[GEMM_A] = run_a;
        numerics.runs[GEMM_B] = run_b;
    }
    numerics.exact_terms = numerics.sum_bits == 32 ? exact_in_f32 : numerics.longest_run;
    return numerics;
}

static lane_type float_type(int bits)
{
    return bits == 64 ? TYPE_F64 : TYPE_F32;
}

lane lower_panel(lowering *low, const node *gemm, fpjit_value operand, bool flipped)
{
    gemm_numerics numerics = gemm_numerics_of(low->plan->graph, gemm);
    const format *f = &low->plan->graph->nodes[operand].type.element;
    lane entry = numerics.summation == SUM_VALUES || numerics.summation == SUM_VALUE_RUNS
                     ? lower_value(low, operand, flipped)
                     : lane_decode_integer(low->l, f, lower_code(low, operand, flipped));
    return lane_convert(low->l, entry, float_type(numerics.sum_bits));
}

static lane unit_value(lowering *low, const node *gemm, int side, bool by_run)
{
    lane_type type = float_type(gemm_numerics_of(low->plan->graph, gemm).total_bits);
    const spec *stored = &low->plan->graph->nodes[gemm->operands[side]].type;
    lane unit = lane_real(low->l, type, ldexp(1, -stored->element.bias));
    if (!stored->scaled)
        return unit;
    grid scales = lower_scales(low, gemm->operands[side], by_run && side == GEMM_A);
    if (by_run)
        scales.block.rows = 1;
    lane scale = lane_convert(low->l, low->hooks->spread(low, &scales, false), type);
    return lane_binary(low->l, LANE_FMUL, scale, unit);
}

lane lower_run_scale(lowering *low, const node *gemm, int side)
{
    return unit_value(low, gemm, side, true);
}

static lane load_total(lowering *low, const node *gemm)
{
    gemm_numerics numerics = gemm_numerics_of(low->plan->graph, gemm);
    plane_use totals = {.plane = PLANE_GEMM, .bits = numerics.total_bits};
    lane total = lane_from_bits(low->l, low->hooks->load(low, totals));
    if (numerics.summation != SUM_INTEGERS)
        return total;
    /* A block that spans all of K picks its scale by row, or by column, in the result too. */
    lane unit = lane_binary(low->l, LANE_FMUL, unit_value(low, gemm, GEMM_A, false),
                            unit_value(low, gemm, GEMM_B, false));
    return lane_binary(low->l, LANE_FMUL, total, unit);
}

static lane_type result_arithmetic(const fpjit_graph *graph, const node *gemm)
{
    bool wide = format_is_wide(&gemm->type.element);
    for (int i = 0; i < MOST_OPERANDS; i++)
        wide = wide || format_is_wide(&graph->nodes[gemm->operands[i]].type.element);
    return wide ? TYPE_F64 : TYPE_F32;
}

static lane operand_as(lowering *low, const node *gemm, int role, lane_type type)
{
    if (!gemm->operands[role])
        return lane_real(low->l, type, 1);
    return lane_convert(low->l, lower_value(low, gemm->operands[role], false), type);
}

lane lower_gemm_result(lowering *low, const node *gemm)
{
    lane_program *l = low->l;
    lane_type type = result_arithmetic(low->plan->graph, gemm);
    lane result = lane_convert(l, load_total(low, gemm), type);
    result = lane_binary(l, LANE_FMUL, result, operand_as(low, gemm, GEMM_ALPHA, type));

    if (gemm->operands[GEMM_C]) {
        lane beta = operand_as(low, gemm, GEMM_BETA, type);
        lane old = lane_binary(l, LANE_FMUL, operand_as(low, gemm, GEMM_C, type), beta);
        /* With beta = 0 not even a NaN in c may count. */
        lane ignores_c = lane_with(l, LANE_EQUAL, lane_magnitude(l, beta), 0);
        result = lane_select(l, ignores_c, result, lane_binary(l, LANE_FADD, result, old));
    }
    if (gemm->operands[GEMM_BIAS]) {
        grid bias = {
            .kind = GRID_VALUE, .value = gemm->operands[GEMM_BIAS], .block = {FPJIT_WHOLE, 1}};
        result = lane_binary(l, LANE_FADD, result,
                             lane_convert(l, low->hooks->spread(low, &bias, false), type));
    }
    return lane_encode(l, &gemm->type.element, (cast_input){.value = result});
}
