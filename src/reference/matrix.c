#include "reference/matrix.h"

#include "base/numbers.h"

#include <math.h>

extent matrix_part_shape(const matrix *m, part which)
{
    return extent_grid(m->shape, spec_part_block(&m->type, which));
}

int64_t block_at(extent shape, extent block, int64_t index)
{
    int64_t across = (shape.columns - 1) / block.columns + 1;
    return index / shape.columns / block.rows * across + index % shape.columns / block.columns;
}

static double tensor_scale_of(const matrix *m)
{
    return m->tensor_scale ? float_of_bits((uint32_t)*m->tensor_scale) : 1;
}

reference_block matrix_block(const matrix *m, const reference_spec *r, int64_t block)
{
    return (reference_block){reference_decode(&r->scale, m->scales[block]),
                             m->zeros ? reference_decode(&r->zero, m->zeros[block]) : 0,
                             tensor_scale_of(m)};
}

void matrix_rotate(const spec *type, extent shape, double *values)
{
    for (int64_t i = 0; type->rotation && i < shape.rows * shape.columns; i++)
        if ((type->rotates_down ? i / shape.columns : i % shape.columns) % type->rotation == 0)
            reference_rotate(values + i, type->rotation, type->rotates_down ? shape.columns : 1);
}

/* Returns how many there are. */
static int64_t gather_block(const matrix *m, const cast_source *from, int64_t block)
{
    extent size = {min64(m->type.block.rows, m->shape.rows),
                   min64(m->type.block.columns, m->shape.columns)};
    int64_t across = matrix_part_shape(m, PART_SCALES).columns, count = 0;
    extent first = {block / across * size.rows, block % across * size.columns};
    for (int64_t row = first.rows; row < min64(first.rows + size.rows, m->shape.rows); row++) {
        for (int64_t column = first.columns;
             column < min64(first.columns + size.columns, m->shape.columns); column++) {
            int64_t index = row * m->shape.columns + column;
            if (m->type.peak_count > 1)
                from->block_randoms[count] = reference_random(from->seed, (uint64_t)index);
            from->block_values[count++] = from->values[index];
        }
    }
    return count;
}

static uint64_t choose_scale(const matrix *m, const reference_spec *r, const cast_source *from,
                             int64_t count, const uint64_t *preferred)
{
    uint64_t codes[MOST_PEAKS];
    double errors[MOST_PEAKS], tensor_scale = tensor_scale_of(m);
    int best = 0;
    codes[0] = reference_scale(r, from->block_values, count, 0, tensor_scale, from->is_wide);
    if (m->type.peak_count <= 1)
        return codes[0];
    for (int i = 0; i < m->type.peak_count; i++) {
        codes[i] = reference_scale(r, from->block_values, count, i, tensor_scale, from->is_wide);
        reference_block by = {reference_decode(&r->scale, codes[i]), 0, tensor_scale};
        errors[i] = reference_squared_error(r, by, from->block_values, from->block_randoms, count,
                                            from->is_wide);
        best = errors[i] < errors[best] ? i : best;
    }
    for (int i = 0; preferred && i < m->type.peak_count; i++)
        if (codes[i] == *preferred && errors[i] <= errors[best] * (1 + 1e-5))
            return codes[i];
    return codes[best];
}

void matrix_choose(matrix *m, part which, const cast_source *from, const uint64_t *preferred)
{
    reference_spec r = reference_spec_of(&m->type);
    extent grid = matrix_part_shape(m, which);
    for (int64_t block = 0; block < grid.rows * grid.columns; block++) {
        if (which == PART_TENSOR_SCALE)
            *m->tensor_scale = bits_of_float((float)reference_tensor_scale(
                &r, from->values, m->shape.rows * m->shape.columns, from->is_wide));
        else if (which == PART_SCALES)
            m->scales[block] = choose_scale(m, &r, from, gather_block(m, from, block),
                                            preferred ? preferred + block : NULL);
        else
            m->zeros[block] =
                reference_zero(&r, from->block_values, gather_block(m, from, block),
                               reference_decode(&r.scale, m->scales[block]), from->is_wide);
    }
}

void matrix_encode_range(matrix *m, const cast_source *from, bool chose_scales, int64_t first,
                         int64_t end)
{
    reference_spec r = reference_spec_of(&m->type);
    for (int64_t i = first; i < end; i++) {
        uint32_t random = m->type.element.round == ROUND_STOCHASTIC
                              ? reference_random(from->seed, (uint64_t)i)
                              : 0;
        if (!m->scales) {
            m->codes[i] = reference_encode(&r.element, from->values[i], random);
            continue;
        }
        reference_block by = matrix_block(m, &r, block_at(m->shape, m->type.block, i));
        bool is_cleared = chose_scales && (isnan(by.scale) || isnan(by.tensor_scale));
        m->codes[i] = is_cleared
                          ? 0
                          : reference_encode_scaled(&r, by, from->values[i], from->is_wide, random);
    }
}
