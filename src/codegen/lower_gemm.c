/* What goes into a GEMM's panels, and what is made of its total. */
#include "codegen/lower.h"

#include "base/numbers.h"

#include <math.h>

static lane_type float_type(int bits)
{
    return bits == 64 ? TYPE_F64 : TYPE_F32;
}

static const spec *operand_type(const fpjit_graph *graph, const node *gemm, int role)
{
    return &graph->nodes[gemm->operands[role]].type;
}

static gemm_numerics numerics_of(const lowering *low, const node *gemm)
{
    return gemm_numerics_of(low->passes->graph, gemm, low->l->traits);
}

/* How many of its integer_range's units a value is. */
static lane count_units(lowering *low, fpjit_value operand, bool flipped)
{
    const spec *type = &node_at(low, operand)->type;
    format f = type->element;
    if (f.kind == FORMAT_INTEGER)
        return lower_steps(low, operand, flipped);
    const node *n = node_at(low, graph_peel(low->passes->graph, operand).value);
    if (n->op == OP_FACTORED && !n->number)
        return lane_to_integer(
            low->l, lane_binary(low->l, LANE_FMUL, lower_element(low, operand, flipped),
                                lane_real(low->l, TYPE_F32, 1 / integer_range_of(type).unit)));
    lane code = lower_code(low, operand, flipped);
    if (f.table) {
        uint64_t counts[LARGEST_TABLE] = {0};
        double unit = integer_range_of(type).unit;
        for (int i = 0; i < f.table->count; i++)
            counts[i] = (uint64_t)(int64_t)(f.table->values[i] / unit);
        return lane_lookup(low->l, TYPE_I32, counts, f.table->count, code);
    }
    f.bias += ilogb(integer_range_of(type).unit);
    return lane_emit(low->l, LANE_TO_INTEGER, TYPE_I32, lane_decode(low->l, &f, code), 0, 0);
}

lane lower_panel(lowering *low, const node *gemm, int side, bool flipped)
{
    gemm_numerics numerics = numerics_of(low, gemm);
    fpjit_value operand = gemm->operands[side];
    lane_type type = float_type(numerics.sum_bits);
    if (gemm->accumulator.kind == ACCUMULATE_FUSED)
        return lane_decode(low->l, &operand_type(low->passes->graph, gemm, side)->element,
                           lower_code(low, operand, flipped));
    if (numerics.summation != SUM_INTEGERS && numerics.summation != SUM_SCALED_RUNS)
        return lane_convert(low->l, lower_value(low, operand, flipped), type);
    lane count = numerics.keeps_zeros[side] && node_at(low, operand)->type.has_zeros
                     ? lane_decode_integer(low->l, &node_at(low, operand)->type.element,
                                           lower_code(low, operand, flipped))
                     : count_units(low, operand, flipped);
    if (!numerics.dot)
        return lane_convert(low->l, count, type);
    count = lane_with(low->l, LANE_ADD, count, numerics.offsets[side]);
    return lane_with(low->l, LANE_AND, count, (int64_t)low_bits(32 / numerics.group));
}

/* A position stands for a whole block along K, and for one row of A or column of B. */
static extent block_of_runs(extent block, int side, bool flipped)
{
    int64_t *run = flipped == (side == GEMM_B) ? &block.columns : &block.rows;
    *run = *run == FPJIT_WHOLE ? FPJIT_WHOLE : 1;
    return block;
}

lane lower_run_grid(lowering *low, const node *gemm, run_grid which, bool flipped, bool by_blocks)
{
    lane_program *l = low->l;
    gemm_numerics numerics = numerics_of(low, gemm);
    int side = run_grid_side(which);
    const spec *stored = operand_type(low->passes->graph, gemm, side);
    bool is_scale = which <= B_SCALES, is_factor = !is_scale && !stored->has_zeros;
    lane_type type = float_type(numerics.total_bits);
    double unit = numerics.summation == SUM_MODELLED ? 1 : integer_range_of(stored).unit;
    if (!stored->scaled)
        return lane_real(l, type, unit);

    peeled written = graph_peel(low->passes->graph, gemm->operands[side]);
    factor step = which == B_REMAINDERS ? FACTOR_REMAINDERS : FACTOR_ZEROS;
    grid source = is_factor ? (grid){.kind = GRID_VALUE,
                                     .value = node_at(low, written.value)->operands[step],
                                     .flipped = flipped != written.flipped,
                                     .block = extent_flipped(stored->block, flipped)}
                            : lower_part(low, gemm->operands[side], flipped,
                                         is_scale ? PART_SCALES : PART_ZEROS);
    source.block = by_blocks ? one_by_one : block_of_runs(source.block, side, flipped);
    lane entry =
        low->hooks->spread(low, &source, is_scale || is_factor ? SCALE_ITSELF : SCALE_CODE);
    if (is_scale)
        return lane_binary(l, LANE_FMUL, lane_convert(l, entry, type), lane_real(l, type, unit));
    if (which == B_REMAINDERS)
        return entry;
    lane zero = is_factor ? lane_to_integer(l, entry)
                          : lane_decode_integer(l, &source.entry, lane_bits(l, entry));
    return lane_binary(l, LANE_SUB, lane_integer(l, TYPE_I32, -numerics.offsets[side]), zero);
}

static lane load_total(lowering *low, const node *gemm)
{
    gemm_numerics numerics = numerics_of(low, gemm);
    plane_use totals = {.plane = PLANE_GEMM, .bits = numerics.total_bits};
    lane total = lane_from_bits(low->l, low->hooks->load(low, totals));
    if (numerics.summation != SUM_INTEGERS)
        return total;
    /* A block that spans all of K picks its scale by row, or by column, in the result too. */
    lane unit = lane_binary(low->l, LANE_FMUL, lower_run_grid(low, gemm, A_SCALES, false, false),
                            lower_run_grid(low, gemm, B_SCALES, false, false));
    return lane_binary(low->l, LANE_FMUL, total, unit);
}

static lane operand_as(lowering *low, const node *gemm, int role, lane_type type)
{
    if (!gemm->operands[role])
        return lane_real(low->l, type, 1);
    return lower_value_as(low, gemm->operands[role], false, type);
}

static lane starts_from_c(lowering *low, const node *gemm)
{
    lane starts = lane_bool(low->l, numerics_of(low, gemm).starts_from_c);
    for (int role = GEMM_ALPHA; role <= GEMM_BETA; role++) {
        lane bits = lane_bits(low->l, operand_as(low, gemm, role, TYPE_F32));
        starts = lane_binary(low->l, LANE_AND, starts,
                             lane_with(low->l, LANE_EQUAL, bits, bits_of_float(1)));
    }
    return starts;
}

lane lower_gemm_start(lowering *low, const node *gemm)
{
    return lane_select(low->l, starts_from_c(low, gemm), operand_as(low, gemm, GEMM_C, TYPE_F32),
                       lane_real(low->l, TYPE_F32, 0));
}

lane lower_gemm_result(lowering *low, const node *gemm)
{
    lane_program *l = low->l;
    lane_type type = node_computes_in_f64(low->passes->graph, gemm) ? TYPE_F64 : TYPE_F32;
    lane result = lane_convert(l, load_total(low, gemm), type);
    result = lane_binary(l, LANE_FMUL, result, operand_as(low, gemm, GEMM_ALPHA, type));

    if (gemm->operands[GEMM_C]) {
        lane beta = operand_as(low, gemm, GEMM_BETA, type);
        lane old = lane_binary(l, LANE_FMUL, operand_as(low, gemm, GEMM_C, type), beta);
        /* With beta = 0 not even a NaN in c may count. */
        lane ignores_c = lane_with(l, LANE_EQUAL, lane_magnitude(l, beta), 0);
        ignores_c = lane_binary(l, LANE_OR, ignores_c, starts_from_c(low, gemm));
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

static lane real_in_slot(lane_program *l, int slot)
{
    return lane_from_bits(l, lane_leaf(l, LANE_LOAD, TYPE_I32, (uint64_t)slot));
}

/* A fused accumulator takes bare elements. A power of two leaves an element its precision. */
static known_value factor_in_slot(lane_program *l, const spec *type, bool is_fused, int slot)
{
    bool is_bare = is_fused || !type->scaled;
    bool keeps_precision =
        is_bare || (type->scale.mantissa_bits == 0 && !type->has_tensor_scale && !type->has_zeros);
    return (known_value){real_in_slot(l, slot),
                         keeps_precision ? &type->element : &spec_f32.element, is_bare};
}

lane_program *lower_gemm_step(const fpjit_graph *graph, const node *gemm, bool are_in_range,
                              lane_traits traits, arena *memory)
{
    lane_program *l = lanes_create(memory, traits);
    const accumulator *model = &gemm->accumulator;
    bool is_fused = model->kind == ACCUMULATE_FUSED;
    known_value pairs[LARGEST_GROUP][2] = {0};
    for (int i = 0; i < 2 * model->group; i++)
        pairs[i / 2][i % 2] =
            factor_in_slot(l, operand_type(graph, gemm, i % 2), is_fused, STEP_FACTORS + i);
    if (are_in_range &&
        (is_fused || !accumulating_is_faster_in_range(&model->format, pairs[0], l->traits)))
        return NULL;
    lane sum = real_in_slot(l, STEP_SUM);
    lane_store_to(l, STEP_SUM,
                  is_fused
                      ? lane_accumulate_fused(l, model, (const known_value(*)[2])pairs, sum)
                      : lane_accumulate(l, &model->format, pairs[0], sum,
                                        lane_leaf(l, LANE_LOAD, TYPE_I32, STEP_K), are_in_range));
    return l;
}

lane_program *lower_gemm_promotion(const gemm_numerics *numerics, lane_traits traits, arena *memory)
{
    lane_program *l = lanes_create(memory, traits);
    lane total = real_in_slot(l, PROMOTION_TOTAL), sum = real_in_slot(l, PROMOTION_SUM);
    lane scale = lane_binary(l, LANE_FMUL, real_in_slot(l, PROMOTION_SCALES),
                             real_in_slot(l, PROMOTION_SCALES + 1));
    lane_store_to(l, PROMOTION_TOTAL,
                  numerics->scales_runs ? lane_multiply_add(l, sum, scale, total)
                                        : lane_binary(l, LANE_FADD, total, sum));
    return l;
}
