/* Holds a GEMM with a bit-defined accumulator against the reference, code for code. */
#include "support/support.h"

#include <math.h>
#include <stdlib.h>

/* One operand, with K along its rows. */
typedef struct model_side {
    format element;
    double *values, *scales; /* A scale for each element, or NULL. */
} model_side;

static model_side side_create(const matrix *m, bool is_fused, bool keeps_rotation)
{
    if (!is_fused || (m->type.rotation && !keeps_rotation))
        return (model_side){spec_f32.element, matrix_values(m, false)};
    matrix bare = {spec_of_format(&m->type.element), m->shape, .codes = m->codes};
    model_side side = {m->type.element, matrix_values(&bare, false)};
    if (!m->type.scaled)
        return side;
    reference_spec r = reference_spec_of(&m->type);
    side.scales = must_allocate((size_t)(m->shape.rows * m->shape.columns), sizeof *side.scales);
    for (int64_t i = 0; i < m->shape.rows * m->shape.columns; i++)
        side.scales[i] =
            reference_divisor(&r, matrix_block(m, &r, block_at(m->shape, m->type.block, i)));
    return side;
}

typedef struct model_run {
    const accumulator *model;
    reference_format format;
    model_side sides[2];
    int64_t depth, columns;
    uint64_t seed;
} model_run;

static float total_of(const model_run *m, int64_t index, float c)
{
    const model_side *a = &m->sides[GEMM_A], *b = &m->sides[GEMM_B];
    int64_t row = index / m->columns * m->depth, column = index % m->columns * m->depth;
    bool is_scaled = a->scales || b->scales;
    float total = 0;
    for (int64_t k = 0; k < m->depth; k += m->model->group) {
        int count = (int)min64(m->model->group, m->depth - k);
        c = (float)(m->model->kind == ACCUMULATE_FUSED
                        ? reference_accumulate_fused(
                              m->model->bits, c, (const format *[]){&a->element, &b->element},
                              a->values + row + k, b->values + column + k, count)
                        : reference_accumulate(&m->format, c, a->values[row + k],
                                               b->values[column + k], m->seed, (uint64_t)index, k));
        bool ends =
            k + count == m->depth || (m->model->promote && (k + count) % m->model->promote == 0);
        if (!ends || (!m->model->promote && !is_scaled))
            continue;
        float scale = (float)(a->scales ? a->scales[row + k] : 1) *
                      (float)(b->scales ? b->scales[column + k] : 1);
        total = fmaf(c, scale, total);
        c = 0;
    }
    return m->model->promote || is_scaled ? total : c;
}

verdict check_modelled_product(const node *gemm, const matrix *values, const matrix *actual,
                               uint64_t seed)
{
    const matrix *a = &values[gemm->operands[GEMM_A]];
    matrix b = matrix_transposed(&values[gemm->operands[GEMM_B]]);
    bool is_fused = gemm->accumulator.kind == ACCUMULATE_FUSED;
    bool cancel =
        a->type.rotation == b.type.rotation && !a->type.rotates_down && !b.type.rotates_down;
    model_run m = {&gemm->accumulator,
                   reference_format_of(is_fused ? &spec_f32.element : &gemm->accumulator.format),
                   {side_create(a, is_fused, cancel), side_create(&b, is_fused, cancel)},
                   a->shape.columns,
                   b.shape.rows,
                   seed};
    double *rest[MOST_OPERANDS] = {0};
    for (int i = GEMM_ALPHA; i < MOST_OPERANDS; i++)
        rest[i] = gemm->operands[i] ? matrix_values(&values[gemm->operands[i]], false) : NULL;
    float alpha = rest[GEMM_ALPHA] ? (float)*rest[GEMM_ALPHA] : 1,
          beta = !rest[GEMM_C]     ? 0
                 : rest[GEMM_BETA] ? (float)*rest[GEMM_BETA]
                                   : 1;
    bool starts_from_c = is_fused && !m.model->promote && !m.sides[0].scales &&
                         !m.sides[1].scales && alpha == 1 && beta == 1;

    matrix expected = matrix_create(&gemm->type, actual->shape);
    reference_format to = reference_format_of(&gemm->type.element);
    for (int64_t i = 0; i < a->shape.rows * m.columns; i++) {
        float result = alpha * total_of(&m, i, starts_from_c ? (float)rest[GEMM_C][i] : 0);
        if (beta != 0 && !starts_from_c)
            result += beta * (float)rest[GEMM_C][i];
        if (rest[GEMM_BIAS])
            result += (float)rest[GEMM_BIAS][i % m.columns];
        expected.codes[i] = reference_encode(&to, result, reference_random(seed, (uint64_t)i));
    }
    verdict result = matrix_compare(actual, &expected);
    for (int i = 0; i < MOST_OPERANDS; i++)
        free(rest[i]);
    for (int side = GEMM_A; side <= GEMM_B; side++) {
        free(m.sides[side].values);
        free(m.sides[side].scales);
    }
    matrix_free(&expected);
    matrix_free(&b);
    return result;
}
