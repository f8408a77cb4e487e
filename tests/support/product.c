/* Holds a GEMM's result against the bound that the default accumulator promises. */
#include "support/support.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct product {
    double *operands[MOST_OPERANDS];
    int64_t depth, columns;
    bool is_integer; /* Unscaled integers, whose sum is exact. */
    bool has_integer_operands, operands_are_wide, is_wide;
} product;

typedef struct estimate {
    double value, slack;
    bool overflows; /* Then nothing is promised. */
} estimate;

static double scalar(const product *p, int role)
{
    return p->operands[role] ? p->operands[role][0] : 1;
}

static estimate estimate_entry(const product *p, int64_t row, int64_t column)
{
    double sum = 0, size = 0, finite_size = 0;
    bool overflows = false;
    for (int64_t k = 0; k < p->depth; k++) {
        double a = p->operands[GEMM_A][row * p->depth + k],
               b = p->operands[GEMM_B][column * p->depth + k];
        sum += a * b;
        size += fabs(a * b);
        finite_size += isfinite(a * b) ? fabs(a * b) : 0;
        /* Integers are summed before they are scaled, so a huge value need not meet its factor. */
        overflows = overflows || (p->has_integer_operands && fmax(fabs(a), fabs(b)) > 0x1p100);
    }
    double alpha = scalar(p, GEMM_ALPHA), unit = p->is_wide ? 0x1p-51 : 0x1p-22;
    double terms[3] = {alpha * sum, 0, p->operands[GEMM_BIAS] ? p->operands[GEMM_BIAS][column] : 0};
    if (p->operands[GEMM_C] && scalar(p, GEMM_BETA) != 0)
        terms[1] = scalar(p, GEMM_BETA) * p->operands[GEMM_C][row * p->columns + column];

    estimate e = {.overflows = overflows || finite_size * fmax(1, fabs(alpha)) > 0x1p126};
    for (int i = 0; i < 3; i++) {
        e.value += terms[i];
        e.slack += unit * fabs(terms[i]);
        e.overflows = e.overflows || (isfinite(terms[i]) && fabs(terms[i]) > 0x1p126);
    }
    double sum_unit = p->operands_are_wide ? 0x1p-51 : 0x1p-22;
    if (!p->is_integer)
        e.slack += fabs(alpha) * (double)(p->depth + 8) * (sum_unit * size + 0x1p-126);
    e.slack += 0x1p-148;
    return e;
}

/* Rounding never reverses order, but overflow may give NaN or, if unsigned, zero at either end. */
static bool is_within(const reference_format *r, estimate e, uint64_t code, uint32_t random)
{
    double actual = reference_decode(r, code), slack = isfinite(e.value) ? e.slack : 0;
    double low = reference_decode(r, reference_encode(r, e.value - slack, random));
    double high = reference_decode(r, reference_encode(r, e.value + slack, random));
    if (isnan(actual))
        return isnan(low) || isnan(high);
    if (isnan(low) && isnan(high))
        return e.value - slack <= 0 && e.value + slack >= 0;
    return (isnan(low) || actual >= low) && (isnan(high) || actual <= high);
}

verdict check_product(const node *gemm, const matrix *values, const matrix *actual, uint64_t seed)
{
    const matrix *a = &values[gemm->operands[GEMM_A]], *b = &values[gemm->operands[GEMM_B]];
    product p = {.depth = a->shape.columns, .columns = b->shape.columns};
    p.has_integer_operands =
        a->type.element.kind == FORMAT_INTEGER && b->type.element.kind == FORMAT_INTEGER;
    p.has_integer_operands = p.has_integer_operands || a->type.written || b->type.written;
    p.is_integer = p.has_integer_operands && spec_is_bare(&a->type) && spec_is_bare(&b->type);
    p.operands_are_wide = format_is_wide(&a->type.element) || format_is_wide(&b->type.element);
    p.is_wide = p.operands_are_wide || format_is_wide(&gemm->type.element);
    matrix b_by_columns = matrix_transposed(b);
    /* Rotations that are alike along K cancel, and the sum is over the rotated values. */
    bool cancel =
        a->type.rotation == b->type.rotation && !a->type.rotates_down && b->type.rotates_down;
    for (int i = 0; i < MOST_OPERANDS; i++)
        if (gemm->operands[i])
            p.operands[i] = (cancel && i <= GEMM_B ? matrix_stored_values : matrix_values)(
                i == GEMM_B ? &b_by_columns : &values[gemm->operands[i]], false);

    reference_format r = reference_format_of(&gemm->type.element);
    verdict result = NULL;
    for (int64_t i = 0; !result && i < a->shape.rows * p.columns; i++) {
        estimate e = estimate_entry(&p, i / p.columns, i % p.columns);
        if (!e.overflows &&
            !is_within(&r, e, actual->codes[i], reference_random(seed, (uint64_t)i)))
            result = failure("product (%" PRId64 ", %" PRId64 ") with K = %" PRId64
                             " is %.9g, not %.9g +- %.3g",
                             i / p.columns, i % p.columns, p.depth,
                             reference_decode(&r, actual->codes[i]), e.value, e.slack);
    }
    for (int i = 0; i < MOST_OPERANDS; i++)
        free(p.operands[i]);
    matrix_free(&b_by_columns);
    return result;
}
