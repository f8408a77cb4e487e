#include "codegen/lower.h"

#include "base/numbers.h"

#include <assert.h>

lowering lowering_start(const plan *p, int pass_index, const lower_hooks *hooks, lane_traits traits,
                        arena *memory)
{
    size_t entries = 2 * (size_t)p->graph->count;
    return (lowering){.plan = p,
                      .pass_index = pass_index,
                      .l = lanes_create(memory, traits),
                      .hooks = hooks,
                      .codes = ARENA_NEW(memory, lane, entries),
                      .values = ARENA_NEW(memory, lane, entries)};
}

static const node *node_at(const lowering *low, fpjit_value value)
{
    return &low->plan->graph->nodes[value];
}

static bool is_stored(const lowering *low, fpjit_value value)
{
    return plan_has_stored(low->plan, value, low->pass_index);
}

plane_use storage_use(const plan *p, int storage_index, bool flipped)
{
    const storage *s = &p->storages[storage_index];
    return (plane_use){plane_of_codes(storage_index), flipped, flipped != s->layout.flipped,
                       storage_code_bits(s)};
}

lane lower_load(lowering *low, plane_use use, const format *f)
{
    lane code = low->hooks->load(low, use);
    return use.bits > f->bits ? lane_with(low->l, LANE_AND, code, (int64_t)low_bits(f->bits))
                              : code;
}

lane lower_stored_scale(lowering *low, const grid *scales)
{
    plane_use use = {.plane = scales->plane,
                     .flipped = scales->flipped,
                     .bits = container_bits(scales->scale.bits)};
    return lower_load(low, use, &scales->scale);
}

lane lower_merged_result(lowering *low, const pass_result *reduction)
{
    lane key = lower_load(low, storage_use(low->plan, reduction->keys, reduction->flipped),
                          &low->plan->storages[reduction->keys].type.element);
    return lane_reduction_result(low->l, node_at(low, reduction->value), key);
}

bool grid_equal(const grid *a, const grid *b)
{
    return a->kind == b->kind && a->plane == b->plane && a->value == b->value &&
           a->flipped == b->flipped && extent_equal(a->block, b->block);
}

grid lower_scales(const lowering *low, fpjit_value value, bool flipped)
{
    peeled tensor = graph_peel(low->plan->graph, value);
    const node *n = node_at(low, tensor.value);
    grid scales = {
        .kind = GRID_STORED, .flipped = flipped != tensor.flipped, .scale = n->type.scale};
    scales.block = extent_flipped(n->type.block, scales.flipped);
    if (is_stored(low, tensor.value)) {
        scales.plane = plane_of_scales(low->plan->storage_of[tensor.value]);
        return scales;
    }
    peeled given = graph_peel(low->plan->graph, n->operands[CAST_SCALES]);
    scales.flipped = scales.flipped != given.flipped;
    if (is_stored(low, given.value)) {
        scales.plane = plane_of_codes(low->plan->storage_of[given.value]);
    } else {
        scales.kind = GRID_CHOSEN;
        scales.value = given.value;
    }
    return scales;
}

/* Decodes and scales in `type`, unless the format itself needs more. */
static lane decode_as(lowering *low, fpjit_value value, bool flipped, lane_type type)
{
    const spec *stored = &node_at(low, value)->type;
    lane decoded = lane_decode(low->l, &stored->element, lower_code(low, value, flipped));
    if (!stored->scaled)
        return decoded;
    grid scales = lower_scales(low, value, flipped);
    lane scale = low->hooks->spread(low, &scales, SCALE_ITSELF);
    return lane_binary(low->l, LANE_FMUL, lane_convert(low->l, decoded, type),
                       lane_convert(low->l, scale, type));
}

/* `factor` gets a lane that is NaN wherever the scale is. */
static lane divide_by_scale(lowering *low, lane x, const grid *scales, bool may_correct,
                            lane *factor)
{
    bool multiplies = scale_has_exact_reciprocal(&scales->scale);
    if (multiplies || !may_correct) {
        *factor = low->hooks->spread(low, scales, multiplies ? SCALE_RECIPROCAL : SCALE_ITSELF);
        return lane_binary(low->l, multiplies ? LANE_FMUL : LANE_FDIV, x,
                           lane_convert(low->l, *factor, lane_type_of(low->l, x)));
    }
    lane minus_normalizer = low->hooks->spread(low, scales, SCALE_MINUS_NORMALIZER);
    *factor = low->hooks->spread(low, scales, SCALE_NORMALIZED);
    return lane_divide_by_correcting(
        low->l, x, minus_normalizer, *factor,
        low->hooks->spread(low, scales, SCALE_MINUS_NORMALIZED_RECIPROCAL));
}

static lane lower_cast(lowering *low, fpjit_value value, bool flipped)
{
    lane_program *l = low->l;
    const node *n = node_at(low, value);
    fpjit_value source = n->operands[CAST_SOURCE];
    lane x = n->type.element.bits == 64 ? decode_as(low, source, flipped, TYPE_F64)
                                        : lower_value(low, source, flipped);
    if (!n->type.scaled)
        return lane_encode(l, &n->type.element, (cast_input){.value = x, .flipped = flipped});

    grid scales = lower_scales(low, value, flipped);
    const node *chosen = node_at(low, graph_peel(low->plan->graph, n->operands[CAST_SCALES]).value);
    /* A block that holds NaN or infinity has chosen a NaN scale, and is cleared. */
    cast_input quotient = {
        .dividend = x, .is_finite = cast_chose_own_scales(low->plan->graph, n), .flipped = flipped};
    quotient.is_bounded = quotient.is_finite && scale_bounds_quotients(&chosen->target);
    bool may_correct = quotient.is_finite && l->traits.has_slow_division &&
                       lane_type_of(l, x) == TYPE_F32 &&
                       scale_allows_correcting(&chosen->target, &n->type.element);
    lane factor = 0;
    quotient.value = divide_by_scale(low, x, &scales, may_correct, &factor);
    if (chosen->op == OP_SCALE)
        quotient.clears = lane_is_nan(l, factor);
    return lane_encode(l, &n->type.element, quotient);
}

static lane lower_arithmetic(lowering *low, const node *n, bool flipped)
{
    lane_type type = format_is_wide(&n->type.element) ? TYPE_F64 : TYPE_F32;
    lane operands[2] = {0};
    for (int i = 0; i < 2 && n->operands[i]; i++)
        operands[i] = lane_convert(low->l, lower_value(low, n->operands[i], flipped), type);
    return lane_bits(low->l, lane_elementwise(low->l, n->op, operands[0], operands[1]));
}

static lane compute_code(lowering *low, fpjit_value value, bool flipped)
{
    const node *n = node_at(low, value);
    if (is_stored(low, value))
        return lower_load(low, storage_use(low->plan, low->plan->storage_of[value], flipped),
                          &n->type.element);
    switch (node_class(n)) {
    case CLASS_SCALAR:
        if (n->op == OP_CONSTANT)
            return lane_integer(low->l, TYPE_I32, n->number);
        return lane_leaf(low->l, LANE_ARGUMENT, TYPE_I32, WORD_PARAMETERS + (uint64_t)n->number);
    case CLASS_TRANSPOSE:
        return lower_code(low, n->operands[0], !flipped);
    case CLASS_CAST:
        return lower_cast(low, value, flipped);
    case CLASS_UNARY:
    case CLASS_BINARY:
        return lower_arithmetic(low, n, flipped);
    case CLASS_GEMM:
        assert(!flipped);
        return lower_gemm_result(low, n);
    case CLASS_INPUT:
    case CLASS_OUTPUT:
    case CLASS_REDUCTION:
        break;
    }
    assert(false && "the planner stores every input and reduction that a pass reads");
    return 0;
}

lane lower_code(lowering *low, fpjit_value value, bool flipped)
{
    lane *known = &low->codes[2 * value + flipped];
    if (!*known)
        *known = compute_code(low, value, flipped);
    return *known;
}

lane lower_value(lowering *low, fpjit_value value, bool flipped)
{
    lane *known = &low->values[2 * value + flipped];
    if (!*known)
        *known = decode_as(low, value, flipped, TYPE_F32);
    return *known;
}
