/* Runs a lane program on the host, for the compiler's own questions. */
#include "ir/lane.h"

#include "base/numbers.h"

#include <assert.h>
#include <math.h>

static double real_of(lane_type type, uint64_t bits)
{
    return type == TYPE_F64 ? double_of_bits(bits) : float_of_bits((uint32_t)bits);
}

/* A double has over twice f32's precision, so rounding twice changes nothing. */
static uint64_t bits_of(lane_type type, double value)
{
    return type == TYPE_F64 ? bits_of_double(value) : bits_of_float((float)value);
}

static uint64_t evaluate(const lane_program *l, const lane_instruction *at, const uint64_t *loads,
                         const uint64_t *values)
{
    lane_type from = lane_type_of(l, at->operands[0]);
    uint64_t a = values[at->operands[0]], b = values[at->operands[1]], result = 0;
    double x = real_of(from, a), y = real_of(from, b);
    switch (at->op) {
    case LANE_CONSTANT:
        return at->immediate;
    case LANE_LOAD:
        return loads[at->immediate];
    case LANE_FADD:
        return bits_of(from, x + y);
    case LANE_FSUB:
        return bits_of(from, x - y);
    case LANE_FMUL:
        return bits_of(from, x * y);
    case LANE_FDIV:
        return bits_of(from, x / y);
    case LANE_SQRT:
        return bits_of(from, sqrt(x));
    case LANE_FLESS:
        return x < y;
    case LANE_FLESS_EQUAL:
        return x <= y;
    case LANE_FEQUAL:
        return x == y;
    case LANE_UNORDERED:
        return (uint64_t)(isunordered(x, y));
    case LANE_SELECT:
        return a ? b : values[at->operands[2]];
    case LANE_BITCAST:
        return a;
    case LANE_WIDEN:
    case LANE_NARROW:
        return lane_type_is_float(from) ? bits_of(at->type, x) : a;
    case LANE_TO_FLOAT:
        return bits_of(at->type, from == TYPE_I64 ? (double)(int64_t)a : (int32_t)a);
    case LANE_TO_INTEGER:
        return fabs(x) < 0x1p62 ? (uint64_t)(int64_t)x : 0;
    case LANE_LOOKUP:
        return l->lookups[at->immediate].entries[a % (uint64_t)l->lookups[at->immediate].count];
    default:
        break;
    }
    bool is_known = lane_fold(at->op, lane_type_bits(from), a, b, &result);
    assert(is_known && "it has no device's traits, and no position");
    return result;
}

void lanes_evaluate(const lane_program *l, const uint64_t *loads, uint64_t *values)
{
    for (lane a = 1; a < l->count; a++)
        values[a] =
            evaluate(l, &l->code[a], loads, values) & low_bits(lane_type_bits(lane_type_of(l, a)));
}
