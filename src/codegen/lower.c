#include "codegen/lower.h"

#include "base/numbers.h"

#include <assert.h>
#include <float.h>
#include <math.h>

lowering lowering_start(const pass_list *p, int pass_index, const lower_hooks *hooks,
                        lane_traits traits, arena *memory)
{
    size_t entries = 2 * (size_t)p->graph->count;
    return (lowering){.passes = p,
                      .pass_index = pass_index,
                      .l = lanes_create(memory, traits),
                      .hooks = hooks,
                      .codes = ARENA_NEW(memory, lane, entries),
                      .values = ARENA_NEW(memory, lane, entries)};
}

static bool is_stored(const lowering *low, fpjit_value value)
{
    return pass_finds_stored(low->passes, value, low->pass_index);
}

plane_use plane_use_of(const pass_list *p, int plane, bool flipped)
{
    const storage *s = &p->storages[storage_of_plane(plane)];
    return (plane_use){plane, flipped, flipped != s->layout.flipped,
                       storage_part_bits(s, part_of_plane(plane))};
}

lane lower_load(lowering *low, plane_use use, const format *f)
{
    lane code = low->hooks->load(low, use);
    return use.bits > f->bits ? lane_with(low->l, LANE_AND, code, (int64_t)low_bits(f->bits))
                              : code;
}

static lane lower_zero(lowering *low, fpjit_value value, bool flipped)
{
    grid zeros = lower_part(low, value, flipped, PART_ZEROS);
    return lane_decode_integer(low->l, &zeros.entry,
                               lane_bits(low->l, low->hooks->spread(low, &zeros, SCALE_CODE)));
}

lane lower_steps(lowering *low, fpjit_value value, bool flipped)
{
    const spec *stored = &node_at(low, value)->type;
    lane steps = lane_decode_integer(low->l, &stored->element, lower_code(low, value, flipped));
    return stored->has_zeros ? lane_binary(low->l, LANE_SUB, steps, lower_zero(low, value, flipped))
                             : steps;
}

static cast_input lower_cast_input(lowering *low, fpjit_value value, bool flipped);

/* Whether a cast to an integer only has to convert. */
static bool casts_whole(const lowering *low, const node *cast)
{
    const format *f = &cast->type.element;
    return !cast->type.scaled && f->kind == FORMAT_INTEGER && f->bias == 0 && !format_is_wide(f) &&
           !format_is_wide(&node_at(low, cast->operands[CAST_SOURCE])->type.element) &&
           is_whole_within(node_at(low, cast->operands[CAST_SOURCE])->whole,
                           (int64_t)format_lowest(f), (int64_t)format_largest(f));
}

lane lower_element(lowering *low, fpjit_value value, bool flipped)
{
    const node *n = node_at(low, value);
    const spec *stored = &n->type;
    if (!is_stored(low, value) && n->op == OP_TRANSPOSE)
        return lower_element(low, n->operands[0], !flipped);
    if (n->op == OP_FACTORED)
        return lower_value(low, n->operands[FACTOR_ELEMENTS], flipped);
    if (!is_stored(low, value) && n->op == OP_CAST && !cast_keeps_codes(low->passes->graph, n) &&
        !casts_whole(low, n)) {
        lane rounded = lane_round(low->l, &stored->element, lower_cast_input(low, value, flipped));
        if (rounded)
            return rounded;
    }
    if (stored->has_zeros)
        return lane_integer_value(low->l, &stored->element, lower_steps(low, value, flipped));
    lane code = lower_code(low, value, flipped);
    return low->hooks->decode ? low->hooks->decode(low, &stored->element, code)
                              : lane_decode(low->l, &stored->element, code);
}

static lane lower_scale(lowering *low, fpjit_value value, bool flipped)
{
    grid scales = lower_part(low, value, flipped, PART_SCALES);
    return low->hooks->spread(low, &scales, SCALE_ITSELF);
}

/* Decodes and scales in `type`, unless the format itself needs more. */
static lane decode_as(lowering *low, fpjit_value value, bool flipped, lane_type type)
{
    const node *n = node_at(low, value);
    if (!is_stored(low, value) && n->op == OP_TRANSPOSE && type == TYPE_F32)
        return lower_value(low, n->operands[0], !flipped);
    if (n->op == OP_FACTORED)
        return lower_value(low, n->operands[FACTOR_VALUES], flipped);
    lane decoded = lower_element(low, value, flipped);
    if (!node_at(low, value)->type.scaled)
        return decoded;
    lane scale = lower_scale(low, value, flipped);
    return lane_binary(low->l, LANE_FMUL, lane_convert(low->l, decoded, type),
                       lane_convert(low->l, scale, type));
}

/* For a cast that may end a round trip: what is finite and under twice the largest value becomes
 * that value. At the top of f32's range, the factors say whether their product is finite. */
static lane lower_round_trip(lowering *low, const node *cast, bool flipped)
{
    lane_program *l = low->l;
    fpjit_value source = cast->operands[CAST_SOURCE];
    const spec *from = &node_at(low, source)->type;
    double largest = format_largest(&cast->type.element);
    lane x = lower_value(low, source, flipped), stays = lane_bool(l, false);
    if (2 * largest <= FLT_MAX) {
        stays = lane_above(l, lane_magnitude(l, x), bits_of_float(2 * (float)largest) - 1);
    } else if (!from->scaled) {
        stays = lane_is_special(l, x);
    } else {
        if (format_has_infinity(&from->element))
            stays = lane_is_special(l, lower_element(low, source, flipped));
        if (format_has_infinity(&from->scale))
            stays = lane_binary(l, LANE_OR, stays,
                                lane_is_special(l, lower_scale(low, source, flipped)));
    }
    lane most = lane_real(l, TYPE_F32, largest), least = lane_real(l, TYPE_F32, -largest);
    lane within = lane_select(l, lane_binary(l, LANE_FLESS, most, x), most, x);
    within = lane_select(l, lane_binary(l, LANE_FLESS, within, least), least, within);
    return lane_select(l, stays, x, within);
}

/* `divisor` gets a lane that is NaN wherever the scale is. */
static lane divide_by_scale(lowering *low, const spec *type, lane x, const grid *scales,
                            bool may_correct, lane *divisor)
{
    bool multiplies = type->uses_reciprocal ||
                      (!type->has_tensor_scale && scale_has_exact_reciprocal(&type->scale));
    if (multiplies || !may_correct) {
        *divisor = low->hooks->spread(low, scales, multiplies ? SCALE_RECIPROCAL : SCALE_ITSELF);
        return lane_binary(low->l, multiplies ? LANE_FMUL : LANE_FDIV, x,
                           lane_convert(low->l, *divisor, lane_type_of(low->l, x)));
    }
    lane minus_normalizer = low->hooks->spread(low, scales, SCALE_MINUS_NORMALIZER);
    *divisor = low->hooks->spread(low, scales, SCALE_NORMALIZED);
    return lane_divide_by_correcting(
        low->l, x, minus_normalizer, *divisor,
        low->hooks->spread(low, scales, SCALE_MINUS_NORMALIZED_RECIPROCAL));
}

static cast_input lower_cast_input(lowering *low, fpjit_value value, bool flipped)
{
    lane_program *l = low->l;
    const node *n = node_at(low, value);
    fpjit_value source = n->operands[CAST_SOURCE];
    if (n->number & CAST_ENDS_ROUND_TRIP)
        return (cast_input){.value = lower_round_trip(low, n, flipped), .flipped = flipped};
    lane x = n->type.element.bits == 64 ? decode_as(low, source, flipped, TYPE_F64)
                                        : lower_value(low, source, flipped);
    if (!n->type.scaled)
        return (cast_input){.value = x, .flipped = flipped};

    grid scales = lower_part(low, value, flipped, PART_SCALES);
    /* A block that holds NaN or infinity has chosen a NaN scale, and is cleared. */
    cast_input quotient = {
        .dividend = x, .is_finite = n->number & CAST_FITS_SOURCE, .flipped = flipped};
    quotient.is_bounded = quotient.is_finite && scale_bounds_quotients(&n->target);
    bool may_correct = quotient.is_finite && l->traits.has_slow_division &&
                       lane_type_of(l, x) == TYPE_F32 &&
                       scale_allows_correcting(&n->target, &n->type.element);
    lane divisor = 0;
    quotient.value = divide_by_scale(low, &n->type, x, &scales, may_correct, &divisor);
    quotient.clears = n->number & CAST_HAS_RULE ? lane_is_nan(l, divisor) : 0;
    quotient.zero = n->type.has_zeros ? lower_zero(low, value, flipped) : 0;
    return quotient;
}

/* What the cast rounds, in the units of its format's values. */
static lane lower_quotient(lowering *low, fpjit_value cast, bool flipped)
{
    cast_input input = lower_cast_input(low, cast, flipped);
    if (!input.zero)
        return input.value;
    lane zero = lane_integer_value(low->l, &node_at(low, cast)->type.element, input.zero);
    return lane_binary(low->l, LANE_FADD, input.value,
                       lane_convert(low->l, zero, lane_type_of(low->l, input.value)));
}

static lane lower_cast(lowering *low, fpjit_value value, bool flipped)
{
    const node *n = node_at(low, value);
    if (cast_keeps_codes(low->passes->graph, n))
        return lower_code(low, n->operands[CAST_SOURCE], flipped);
    if (!casts_whole(low, n))
        return lane_encode(low->l, &n->type.element, lower_cast_input(low, value, flipped));
    lane steps = lane_to_integer(low->l, lower_value(low, n->operands[CAST_SOURCE], flipped));
    return n->whole.least < 0
               ? lane_with(low->l, LANE_AND, steps, (int64_t)low_bits(n->type.element.bits))
               : steps;
}

typedef struct oriented {
    lowering *low;
    bool flipped;
} oriented;

static lane operand_code(void *argument, fpjit_value operand)
{
    const oriented *at = argument;
    return lower_code(at->low, operand, at->flipped);
}

static lane operand_value(void *argument, fpjit_value operand, lane_type type)
{
    const oriented *at = argument;
    return lower_value_as(at->low, operand, at->flipped, type);
}

static lane lower_spread(lowering *low, const node *n, bool flipped)
{
    if (node_is_number(node_at(low, n->operands[0])))
        return lower_value(low, n->operands[0], flipped);
    grid source = {.kind = GRID_VALUE,
                   .value = n->operands[0],
                   .flipped = flipped,
                   .block = extent_flipped(n->target.block, flipped)};
    return low->hooks->spread(low, &source, SCALE_ITSELF);
}

static lane lower_index(lane_program *l, extent block, bool flipped)
{
    lane places[2];
    for (int is_row = 0; is_row < 2; is_row++) {
        int64_t side = is_row ? block.rows : block.columns;
        places[is_row] = side == 1 ? lane_integer(l, TYPE_I32, 0)
                                   : lane_leaf(l, is_row != flipped ? LANE_ROW : LANE_COLUMN,
                                               TYPE_I32, side == FPJIT_WHOLE ? 0 : (uint64_t)side);
    }
    lane before = block.rows == 1 ? places[1] : lane_with(l, LANE_MUL, places[1], block.columns);
    return lane_convert(l, lane_binary(l, LANE_ADD, places[0], before), TYPE_F32);
}

static lane lower_lookup(lowering *low, const node *n, bool flipped)
{
    peeled tables = graph_peel(low->passes->graph, n->operands[0]);
    tables.flipped = tables.flipped != flipped;
    lane index = lane_to_integer(low->l, lower_value(low, n->operands[1], flipped));
    return low->hooks->look_up(low, tables, extent_flipped(n->target.block, flipped), index);
}

static lane lower_rotation(lowering *low, const node *n, bool flipped)
{
    lane sum = low->hooks->butterflies(low, n->operands[0], flipped, n->target.rotation);
    return lane_bits(low->l,
                     lane_binary(low->l, LANE_FMUL, sum,
                                 lane_real(low->l, TYPE_F32, 1 / sqrt(n->target.rotation))));
}

static lane parameter_part(lane_program *l, const node *parameter, int which)
{
    return lane_leaf(l, LANE_ARGUMENT, TYPE_I32,
                     (uint64_t)parameter_word(parameter->number) + (uint64_t)which);
}

/* The ops that only the library makes. */
static lane lower_made(lowering *low, const node *n, bool flipped)
{
    if (n->op == OP_QUOTIENT)
        return lane_convert(low->l, lower_quotient(low, n->operands[0], flipped),
                            format_is_wide(&n->type.element) ? TYPE_F64 : TYPE_F32);
    if (n->op == OP_LOOKUP)
        return lower_lookup(low, n, flipped);
    if (n->op == OP_ROTATE)
        return lower_rotation(low, n, flipped);
    if (n->op == OP_FACTORED)
        return lower_code(low, n->operands[n->number ? FACTOR_CODES : FACTOR_ELEMENTS], flipped);
    return lower_formula(low, n, flipped);
}

static lane compute_code(lowering *low, fpjit_value value, bool flipped)
{
    const node *n = node_at(low, value);
    if (is_stored(low, value))
        return lower_load(low,
                          plane_use_of(low->passes, plane_of_value(low->passes, value), flipped),
                          &n->type.element);
    switch (node_class(n)) {
    case CLASS_SCALAR:
        if (n->op == OP_CONSTANT)
            return lane_integer(low->l, TYPE_I32, n->number);
        return parameter_part(low->l, n, PARAMETER_F32);
    case CLASS_TRANSPOSE:
        return lower_code(low, n->operands[0], !flipped);
    case CLASS_CAST:
        return lower_cast(low, value, flipped);
    case CLASS_ELEMENTWISE:
        return lane_operate(
            low->l, low->passes->graph, n,
            (operand_source){operand_code, operand_value, &(oriented){low, flipped}});
    case CLASS_SPREAD:
        return lane_bits(low->l, n->op == OP_INDEX ? lower_index(low->l, n->target.block, flipped)
                                                   : lower_spread(low, n, flipped));
    case CLASS_GEMM:
        assert(!flipped);
        return lower_gemm_result(low, n);
    case CLASS_REDUCTION:
        return lower_reduction(low, value, flipped);
    case CLASS_MADE:
        return lane_bits(low->l, lower_made(low, n, flipped));
    case CLASS_INPUT:
    case CLASS_OUTPUT:
        break;
    }
    assert(false && "the fuser stores every input");
    return 0;
}

lane lower_code(lowering *low, fpjit_value value, bool flipped)
{
    lane *known = &low->codes[2 * value + flipped];
    if (!*known)
        *known = compute_code(low, value, flipped);
    return *known;
}

lane lower_value_as(lowering *low, fpjit_value value, bool flipped, lane_type type)
{
    lane_program *l = low->l;
    const node *n = node_at(low, value);
    if (node_class(n) != CLASS_SCALAR || type != TYPE_F64)
        return lane_convert(l, lower_value(low, value, flipped), type);
    if (n->op == OP_CONSTANT)
        return lane_real(l, TYPE_F64, double_of_bits(n->wide_number));
    lane lower = lane_convert(l, parameter_part(l, n, PARAMETER_LOW), TYPE_I64),
         upper = lane_convert(l, parameter_part(l, n, PARAMETER_HIGH), TYPE_I64);
    return lane_from_bits(l, lane_binary(l, LANE_OR, lane_with(l, LANE_SHL, upper, 32), lower));
}

lane lower_value(lowering *low, fpjit_value value, bool flipped)
{
    lane *known = &low->values[2 * value + flipped];
    if (!*known)
        *known = decode_as(low, value, flipped, TYPE_F32);
    return *known;
}
