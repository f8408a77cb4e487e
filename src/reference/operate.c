/* The elementwise ops and the sum in pairs. */
#include "reference/reference.h"

#include "base/numbers.h"
#include "ir/polynomials.h"

#include <math.h>

static float horner(const float *terms, size_t count, float x)
{
    return count == 1 ? terms[0] : horner(terms + 1, count - 1, x) * x + terms[0];
}

#define HORNER(terms, x) horner(terms, COUNT_OF(terms), x)

static float our_exp(float x)
{
    if (isnan(x))
        return x;
    x = fmaxf(fminf(x, EXP_MOST), EXP_LEAST);
    float whole = nearbyintf(x * LOG2_E), rest = x - whole * LN2_HIGH - whole * LN2_LOW;
    return (float)ldexp(HORNER(exp_terms, rest) * (rest * rest) + rest + 1, (int)whole);
}

static float our_log2(float x)
{
    if (!(x > 0) || isinf(x))
        return log2f(x);
    int exponent = 0;
    float mantissa = frexpf(x, &exponent);
    bool is_low = mantissa < SQRT_HALF;
    float f = (is_low ? 2 * mantissa : mantissa) - 1, square = f * f;
    float rest = HORNER(log_terms, f) * f * square - square * 0.5F;
    return rest * LOG2_E_LESS_1 + f * LOG2_E_LESS_1 + rest + f + (float)(exponent - is_low);
}

static float our_tanh(float x)
{
    float a = fabsf(x), square = a * a;
    return copysignf(a < TANH_SPLIT ? HORNER(tanh_terms, square) * square * a + a
                                    : 1 - 2 / (our_exp(a + a) + 1),
                     x);
}

static float our_erf(float x)
{
    float a = fabsf(x) > ERF_END ? ERF_END : fabsf(x);
    return copysignf(a < ERF_SPLIT ? HORNER(erf_terms, a * a) * a + a
                                   : 1 - our_exp(-(HORNER(erfc_terms, a) * a + a)),
                     x);
}

double reference_extremum(double a, double b, bool is_maximum)
{
    if (isnan(a) || isnan(b))
        return NAN;
    bool a_is_less = a < b || (a == b && signbit(a));
    return a_is_less == is_maximum ? b : a;
}

static double operate_on_wholes(graph_op op, int32_t x, int32_t y)
{
    if (op == OP_SHIFT_LEFT || op == OP_SHIFT_RIGHT)
        return floor(ldexp(x, op == OP_SHIFT_LEFT ? y : -y));
    return op == OP_AND ? x & y : op == OP_OR ? x | y : x ^ y;
}

double reference_operate(graph_op op, double x, double y)
{
    switch (op) {
    case OP_NEG:
        return -x;
    case OP_ABS:
        return fabs(x);
    case OP_FLOOR:
        return floor(x);
    case OP_SQRT:
        return sqrt(x);
    case OP_ADD:
        return x + y;
    case OP_SUB:
        return x - y;
    case OP_MUL:
        return x * y;
    case OP_DIV:
        return x / y;
    case OP_MIN:
    case OP_MAX:
        return reference_extremum(x, y, op == OP_MAX);
    case OP_COPYSIGN:
        return copysign(x, isnan(y) ? 1 : y);
    case OP_LESS:
        return x < y;
    case OP_LESS_EQUAL:
        return x <= y;
    case OP_EQUAL:
        return x == y;
    case OP_NOT_EQUAL:
        return x != y;
    case OP_EXP:
        return our_exp((float)x);
    case OP_LOG2:
        return our_log2((float)x);
    case OP_TANH:
        return our_tanh((float)x);
    case OP_ERF:
        return our_erf((float)x);
    case OP_EXPONENT:
        return logbf((float)x);
    case OP_LDEXP:
        return isnan(y) ? y : ldexp((float)x, (int)fmin(fmax((float)y, -300), 300));
    default:
        return operate_on_wholes(op, (int32_t)x, (int32_t)y);
    }
}

/* Of the places from `first` on. `count` is a power of two. */
static float sum_of(const double *terms, extent present, int64_t width, int64_t first,
                    int64_t count)
{
    int64_t row = first / width, column = first % width;
    if (row >= present.rows || (column >= present.columns && column + count <= width))
        return 0;
    if (count == 1)
        return (float)terms[row * present.columns + column];
    return sum_of(terms, present, width, first, count / 2) +
           sum_of(terms, present, width, first + count / 2, count / 2);
}

float reference_sum(const double *terms, extent present, int64_t block_columns)
{
    int64_t width = block_columns == FPJIT_WHOLE ? max64(present.columns, 1) : block_columns,
            count = 1;
    while (count < present.rows * width)
        count *= 2;
    return sum_of(terms, present, width, 0, count) + 0.0F;
}
