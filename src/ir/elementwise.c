/* The elementwise ops. */
#include "ir/arithmetic.h"

#include "base/numbers.h"

#include <assert.h>
#include <math.h>

lane lane_negated(lane_program *l, lane value)
{
    return lane_from_bits(l, lane_with(l, LANE_XOR, lane_bits(l, value),
                                       ~carrier_of(lane_type_of(l, value)).magnitude_mask));
}

/* Against a constant, one comparison settles NaN and the zeros too. */
static lane bounded_by_constant(lane_program *l, bool is_maximum, lane x, lane limit)
{
    carrier from = carrier_of(lane_type_of(l, x));
    int64_t bits = (int64_t)l->code[limit].immediate, magnitude = bits & from.magnitude_mask;
    if (l->code[limit].op != LANE_CONSTANT || magnitude > from.infinity || (magnitude == 0 && bits))
        return 0;
    lane is_past = is_maximum ? lane_binary(l, bits ? LANE_FLESS : LANE_FLESS_EQUAL, x, limit)
                              : lane_binary(l, LANE_FLESS, limit, x);
    return lane_select(l, is_past, limit, x);
}

lane lane_extremum(lane_program *l, bool is_maximum, lane x, lane y)
{
    lane bounded = bounded_by_constant(l, is_maximum, x, y);
    bounded = bounded ? bounded : bounded_by_constant(l, is_maximum, y, x);
    if (bounded)
        return bounded;
    lane picked = lane_binary(l, is_maximum ? LANE_SMAX : LANE_SMIN,
                              lane_sortable(l, lane_bits(l, x)), lane_sortable(l, lane_bits(l, y)));
    return lane_from_bits(l, lane_select(l, lane_binary(l, LANE_UNORDERED, x, y),
                                         lane_integer(l, lane_type_of(l, picked), -1),
                                         lane_sortable(l, picked)));
}

static lane sign_of(lane_program *l, lane value)
{
    return lane_with(l, LANE_AND, lane_bits(l, value),
                     ~carrier_of(lane_type_of(l, value)).magnitude_mask);
}

/* Some targets would call a library for it. An addition rounds instead. */
static lane floor_of(lane_program *l, lane x)
{
    lane_type type = lane_type_of(l, x);
    lane size = lane_from_bits(l, lane_magnitude(l, x));
    lane shifter = lane_real(l, type, ldexp(1, carrier_of(type).mantissa_bits));
    lane nearest = lane_binary(l, LANE_FSUB, lane_binary(l, LANE_FADD, size, shifter), shifter);
    nearest = lane_select(l, lane_binary(l, LANE_FLESS, size, shifter), nearest, size);
    nearest = lane_from_bits(l, lane_binary(l, LANE_OR, lane_bits(l, nearest), sign_of(l, x)));
    lane excess = lane_select(l, lane_binary(l, LANE_FLESS, x, nearest), lane_real(l, type, 1),
                              lane_real(l, type, 0));
    return lane_binary(l, LANE_FSUB, nearest, excess);
}

/* Devices disagree on a NaN's sign and payload, so neither may show. */
static lane with_plain_nan(lane_program *l, lane x)
{
    return lane_select(l, lane_is_nan(l, x), lane_real(l, lane_type_of(l, x), NAN), x);
}

static lane exponent_of(lane_program *l, lane x)
{
    lane magnitude = lane_magnitude(l, x);
    lane field = lane_with(l, LANE_SAR, lane_normalized(l, magnitude), 23);
    return lane_finish_logarithm(l, magnitude,
                                 lane_convert(l, lane_with(l, LANE_SUB, field, 127), TYPE_F32));
}

/* The product is exact in f64, so it rounds once. */
static lane scaled_by_power(lane_program *l, lane x, lane exponent, whole_range known)
{
    enum { BEYOND_ANY_F32 = 300 };
    if (is_whole_within(known, -126, 127))
        return lane_binary(l, LANE_FMUL, x, lane_power_of_two(l, lane_to_integer(l, exponent)));
    lane is_nan = is_whole(known) ? lane_bool(l, false) : lane_is_nan(l, exponent);
    lane count = lane_select(l, is_nan, lane_real(l, TYPE_F32, 0), exponent);
    count = lane_extremum(l, true, count, lane_real(l, TYPE_F32, -BEYOND_ANY_F32));
    count =
        lane_to_integer(l, lane_extremum(l, false, count, lane_real(l, TYPE_F32, BEYOND_ANY_F32)));
    lane power =
        lane_with(l, LANE_SHL, lane_convert(l, lane_with(l, LANE_ADD, count, 1023), TYPE_I64), 52);
    lane product =
        lane_binary(l, LANE_FMUL, lane_convert(l, x, TYPE_F64), lane_from_bits(l, power));
    return lane_select(l, is_nan, exponent, lane_convert(l, product, TYPE_F32));
}

static lane as_number(lane_program *l, lane condition)
{
    return lane_select(l, condition, lane_real(l, TYPE_F32, 1), lane_real(l, TYPE_F32, 0));
}

/* It sees through a comparison's result, and through an integer's conversion. */
static lane choose_by(lane_program *l, lane condition, lane yes, lane no)
{
    lane_instruction made = l->code[condition];
    if (made.op == LANE_SELECT && condition == as_number(l, made.operands[0]))
        return lane_select(l, made.operands[0], yes, no);
    lane is_zero = made.op == LANE_TO_FLOAT
                       ? lane_with(l, LANE_EQUAL, made.operands[0], 0)
                       : lane_binary(l, LANE_FEQUAL, condition, lane_real(l, made.type, 0));
    return lane_select(l, is_zero, no, yes);
}

static lane operate_on_one(lane_program *l, graph_op op, lane x)
{
    static lane (*const functions[])(lane_program *, lane) = {
        [OP_NEG] = lane_negated,    [OP_FLOOR] = floor_of, [OP_EXP] = lane_exp,
        [OP_LOG2] = lane_log2,      [OP_TANH] = lane_tanh, [OP_ERF] = lane_erf,
        [OP_EXPONENT] = exponent_of};
    if (op == OP_SQRT)
        return lane_emit(l, LANE_SQRT, lane_type_of(l, x), x, 0, 0);
    return op == OP_ABS ? lane_magnitude(l, x) : functions[op](l, x);
}

static lane operate_on_two(lane_program *l, graph_op op, lane x, lane y)
{
    static const lane_op ops[] = {[OP_ADD] = LANE_FADD,       [OP_SUB] = LANE_FSUB,
                                  [OP_MUL] = LANE_FMUL,       [OP_DIV] = LANE_FDIV,
                                  [OP_LESS] = LANE_FLESS,     [OP_LESS_EQUAL] = LANE_FLESS_EQUAL,
                                  [OP_EQUAL] = LANE_FEQUAL,   [OP_NOT_EQUAL] = LANE_FEQUAL,
                                  [OP_AND] = LANE_AND,        [OP_OR] = LANE_OR,
                                  [OP_XOR] = LANE_XOR,        [OP_SHIFT_LEFT] = LANE_SHL,
                                  [OP_SHIFT_RIGHT] = LANE_SAR};
    if (op == OP_MIN || op == OP_MAX)
        return lane_extremum(l, op == OP_MAX, x, y);
    if (op == OP_COPYSIGN)
        return lane_binary(l, LANE_OR, lane_magnitude(l, x), sign_of(l, with_plain_nan(l, y)));
    if (op >= OP_AND)
        return lane_convert(
            l, lane_binary(l, ops[op], lane_to_integer(l, x), lane_to_integer(l, y)), TYPE_F32);
    lane result = lane_binary(l, ops[op], x, y);
    return op < OP_LESS ? result : as_number(l, op == OP_NOT_EQUAL ? lane_not(l, result) : result);
}

static lane_type type_for(const spec *type)
{
    return format_is_wide(&type->element) ? TYPE_F64 : TYPE_F32;
}

static lane operate_on_codes(lane_program *l, const fpjit_graph *graph, const node *n,
                             operand_source from)
{
    const spec *first = &graph->nodes[n->operands[0]].type;
    if (n->op == OP_BITS) {
        lane code = from.code(from.argument, n->operands[0]);
        if (!format_has_free_nans(&first->element))
            return code;
        lane nan =
            lane_integer(l, lane_type_of(l, code), (int64_t)format_nan_code(&first->element));
        return lane_select(l, lane_is_nan(l, lane_decode(l, &first->element, code)), nan, code);
    }
    lane condition = from.value(from.argument, n->operands[0], type_for(first)), choices[2];
    bool is_carrier =
        n->type.element.bits == 64 || format_same_codes(&n->type.element, &spec_f32.element);
    for (int i = 0; i < 2; i++)
        choices[i] = is_carrier ? from.value(from.argument, n->operands[1 + i], type_for(&n->type))
                                : from.code(from.argument, n->operands[1 + i]);
    return choose_by(l, condition, choices[0], choices[1]);
}

lane lane_operate(lane_program *l, const fpjit_graph *graph, const node *n, operand_source from)
{
    assert(node_class(n) == CLASS_ELEMENTWISE);
    if (n->op == OP_BITS || n->op == OP_SELECT)
        return lane_bits(l, operate_on_codes(l, graph, n, from));
    lane_type type = node_computes_in_f64(graph, n) ? TYPE_F64 : TYPE_F32;
    lane x = from.value(from.argument, n->operands[0], type);
    if (graph_ops[n->op].operands == 1)
        return lane_bits(l, operate_on_one(l, n->op, x));
    lane y = from.value(from.argument, n->operands[1], type);
    return lane_bits(l, n->op == OP_LDEXP
                            ? scaled_by_power(l, x, y, graph->nodes[n->operands[1]].whole)
                            : operate_on_two(l, n->op, x, y));
}
