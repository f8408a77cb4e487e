/* What goes into a GEMM's panels, and what is made of its total. */
#include "codegen/lower.h"

#include "base/numbers.h"

#include <math.h>

/* With fewer exact terms than this, emptying a 32-bit sum costs more than summing in f64. */
enum { FEWEST_EXACT_TERMS = 64 };

/* A supplied zero point may be anything that its container holds. */
static int64_t largest_integer(const spec *type)
{
    const format *f = &type->element;
    return type->has_zeros ? (int64_t)low_bits(container_bits(f->bits))
                           : (int64_t)format_largest_code(f) + f->is_signed;
}

static bool has_power_scales(const spec *type)
{
    return !type->scaled || (type->scale.mantissa_bits == 0 && !type->has_tensor_scale);
}

static bool fits_pairs(const spec *type, int64_t run)
{
    return largest_integer(type) <= INT16_MAX + type->element.is_signed &&
           (run == FPJIT_WHOLE || run % 2 == 0);
}

gemm_numerics gemm_numerics_of(const fpjit_graph *graph, const node *gemm, lane_traits traits)
{
    const spec *a = &graph->nodes[gemm->operands[GEMM_A]].type;
    const spec *b = &graph->nodes[gemm->operands[GEMM_B]].type;
    int64_t run_a = a->scaled ? a->block.columns : FPJIT_WHOLE;
    int64_t run_b = b->scaled ? b->block.rows : FPJIT_WHOLE;
    int64_t run = min64(run_a, run_b);
    if (a->element.kind != FORMAT_INTEGER || b->element.kind != FORMAT_INTEGER || run == 1) {
        int bits = format_is_wide(&a->element) || format_is_wide(&b->element) ? 64 : 32;
        return (gemm_numerics){SUM_VALUES, bits,     bits, false, {FPJIT_WHOLE, FPJIT_WHOLE},
                               INT64_MAX,  INT64_MAX};
    }

    int64_t product = largest_integer(a) * largest_integer(b);
    int64_t needed_terms = run == FPJIT_WHOLE ? FEWEST_EXACT_TERMS : run;
    gemm_numerics n = {.summation = run == FPJIT_WHOLE ? SUM_INTEGERS : SUM_SCALED_RUNS,
                       .total_bits = 64,
                       .runs = {run_a, run_b},
                       .longest_run = (INT64_C(1) << 53) / product};
    n.in_pairs = traits.has_packed_bytes && fits_pairs(a, run_a) && fits_pairs(b, run_b) &&
                 INT32_MAX / product >= needed_terms;
    n.exact_terms = (n.in_pairs ? INT32_MAX : 1 << 24) / product;
    n.sum_bits = n.exact_terms >= needed_terms ? 32 : 64;
    if (run == FPJIT_WHOLE)
        return n;
    n.total_bits = n.sum_bits;
    if (!n.in_pairs && has_power_scales(a) && has_power_scales(b))
        n.summation = SUM_VALUE_RUNS;
    return n;
}

static lane_type float_type(int bits)
{
    return bits == 64 ? TYPE_F64 : TYPE_F32;
}

lane lower_panel(lowering *low, const node *gemm, fpjit_value operand, bool flipped)
{
    gemm_numerics numerics = gemm_numerics_of(low->plan->graph, gemm, low->l->traits);
    lane_type type = float_type(numerics.sum_bits);
    if (numerics.summation == SUM_VALUES || numerics.summation == SUM_VALUE_RUNS)
        return lane_convert(low->l, lower_value(low, operand, flipped), type);
    lane integer = lower_steps(low, operand, flipped);
    return numerics.in_pairs ? lane_with(low->l, LANE_AND, integer, UINT16_MAX)
                             : lane_convert(low->l, integer, type);
}

static lane unit_value(lowering *low, const node *gemm, int side, bool by_run)
{
    lane_type type =
        float_type(gemm_numerics_of(low->plan->graph, gemm, low->l->traits).total_bits);
    const spec *stored = &low->plan->graph->nodes[gemm->operands[side]].type;
    lane unit = lane_real(low->l, type, ldexp(1, -stored->element.bias));
    if (!stored->scaled)
        return unit;
    grid scales = lower_part(low, gemm->operands[side], by_run && side == GEMM_A, PART_SCALES);
    if (by_run)
        scales.block.rows = 1;
    lane scale = lane_convert(low->l, low->hooks->spread(low, &scales, SCALE_ITSELF), type);
    return lane_binary(low->l, LANE_FMUL, scale, unit);
}

lane lower_run_scale(lowering *low, const node *gemm, int side)
{
    return unit_value(low, gemm, side, true);
}

static lane load_total(lowering *low, const node *gemm)
{
    gemm_numerics numerics = gemm_numerics_of(low->plan->graph, gemm, low->l->traits);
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
                             lane_convert(l, low->hooks->spread(low, &bias, SCALE_ITSELF), type));
    }
    return lane_encode(l, &gemm->type.element, (cast_input){.value = result});
}
