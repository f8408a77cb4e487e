#include "reference/matrix.h"

#include "base/numbers.h"

#include <math.h>

extent matrix_part_shape(const matrix *m, part which)
{
    return spec_part_shape(&m->type, which, m->shape);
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

matrix matrix_allocate(const spec *type, extent shape, arena *memory)
{
    matrix m = {*type, shape};
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (spec_has_part(type, which))
            m.parts[which] = ARENA_NEW(memory, uint64_t, count_of(matrix_part_shape(&m, which)));
    return m;
}

matrix matrix_turn(const matrix *m, arena *memory)
{
    spec type = spec_transposed(&m->type);
    matrix result = matrix_allocate(&type, extent_flipped(m->shape, true), memory);
    for (part which = PART_CODES; (int)which < PARTS; which++) {
        extent shape = m->parts[which] ? matrix_part_shape(m, which) : (extent){0};
        for (int64_t i = 0; i < shape.rows * shape.columns; i++)
            result.parts[which][i % shape.columns * shape.rows + i / shape.columns] =
                m->parts[which][i];
    }
    return result;
}

void matrix_rotate(const spec *type, extent shape, double *values)
{
    for (int64_t i = 0; type->rotation && i < shape.rows * shape.columns; i++)
        if ((type->rotates_down ? i / shape.columns : i % shape.columns) % type->rotation == 0)
            reference_rotate(values + i, type->rotation, type->rotates_down ? shape.columns : 1);
}

double *matrix_decode_stored(const matrix *m, bool in_f64, arena *memory)
{
    if (m->type.written)
        return interpret_decoder(m, memory);
    reference_spec r = reference_spec_of(&m->type);
    double *values = ARENA_NEW(memory, double, count_of(m->shape));
    for (int64_t i = 0; i < (int64_t)count_of(m->shape); i++)
        values[i] = m->scales ? reference_decode_scaled(
                                    &r, matrix_block(m, &r, block_at(m->shape, m->type.block, i)),
                                    m->codes[i], in_f64)
                              : reference_decode(&r.element, m->codes[i]);
    return values;
}

double *matrix_decode(const matrix *m, bool in_f64, arena *memory)
{
    double *values = matrix_decode_stored(m, in_f64 && !m->type.rotation, memory);
    matrix_rotate(&m->type, m->shape, values);
    return values;
}

cast_source cast_source_of(const double *values, extent shape, const spec *type, bool is_wide,
                           uint64_t seed, arena *memory)
{
    size_t count = count_of(shape), for_peaks = reference_count_peaks(type) > 1 ? count : 0;
    if (type->rotation) {
        double *rotated = memcpy(ARENA_NEW(memory, double, count), values, count * sizeof *values);
        matrix_rotate(type, shape, rotated);
        values = rotated;
    }
    return (cast_source){values, is_wide && !type->rotation, seed,
                         ARENA_NEW(memory, double, type->scaled ? count : 0),
                         ARENA_NEW(memory, double, for_peaks)};
}

/* Where a block starts, and how much of it is there. */
static extent find_block(extent shape, extent block, int64_t index, int64_t *start)
{
    extent size = {min64(block.rows, shape.rows), min64(block.columns, shape.columns)};
    int64_t across = extent_grid(shape, block).columns;
    extent first = {index / across * size.rows, index % across * size.columns};
    *start = first.rows * shape.columns + first.columns;
    return (extent){min64(size.rows, shape.rows - first.rows),
                    min64(size.columns, shape.columns - first.columns)};
}

extent matrix_gather(const double *values, extent shape, extent block, int64_t index,
                     double *gathered)
{
    int64_t start = 0;
    extent present = find_block(shape, block, index, &start);
    for (int64_t row = 0; row < present.rows; row++)
        memcpy(gathered + row * present.columns, values + start + row * shape.columns,
               (size_t)present.columns * sizeof *values);
    return present;
}

void cast_source_weigh(cast_source *from, const matrix *importance, extent shape, const spec *type,
                       arena *memory)
{
    const double *given = matrix_decode(importance, false, memory);
    double *weights = ARENA_NEW(memory, double, count_of(shape));
    extent run = spec_rotated_run(type);
    for (size_t i = 0; i < count_of(shape); i++)
        weights[i] = (float)given[place_in(importance->shape, shape, i)];
    double *sums = ARENA_NEW(memory, double, count_of(extent_grid(shape, run)));
    for (int64_t i = 0; i < (int64_t)count_of(extent_grid(shape, run)); i++)
        sums[i] =
            reference_sum(from->block_terms,
                          matrix_gather(weights, shape, run, i, from->block_terms), run.columns);
    for (int64_t i = 0; i < (int64_t)count_of(shape); i++)
        weights[i] = sums[block_at(shape, run, i)];
    from->importance = weights;
}

/* In units of the block's own size. A tensor's rows are added up first. */
static float squared_error(const matrix *m, const reference_spec *r, const cast_source *from,
                           reference_block by, int64_t block)
{
    int64_t start = 0;
    extent present = find_block(m->shape, m->type.block, block, &start);
    double largest = 0, *terms = from->block_terms;
    for (size_t i = 0; i < count_of(present); i++)
        largest = fmax(largest, fabs(from->block_values[i]));
    double unit = exp2(-fmax(fmin(logbf((float)largest), 126), -126));
    for (int64_t i = 0; i < (int64_t)count_of(present); i++) {
        int64_t place = start + i / present.columns * m->shape.columns + i % present.columns;
        uint64_t code = reference_encode_scaled(r, by, from->block_values[i], from->is_wide,
                                                reference_random(from->seed, (uint64_t)place));
        double error = from->block_values[i] - reference_decode_scaled(r, by, code, false);
        error = from->is_wide ? error * unit : (float)error * (float)unit;
        terms[i] = error * error;
        if (from->importance)
            terms[i] = (from->is_wide ? terms[i] : (float)terms[i]) * from->importance[place];
    }
    if (!block_is_tensor(m->type.block))
        return reference_sum(terms, present, m->type.block.columns);
    for (int64_t row = 0; row < present.rows && present.columns; row++)
        terms[row] =
            reference_sum(terms + row * present.columns, (extent){1, present.columns}, FPJIT_WHOLE);
    return reference_sum(terms, (extent){1, present.columns ? present.rows : 0}, FPJIT_WHOLE);
}

/* The code of the best scale, or if the scale is there already, of the best zero point. */
static uint64_t choose_for_block(const matrix *m, const reference_spec *r, const cast_source *from,
                                 int64_t block, part which)
{
    int64_t count = (int64_t)count_of(
        matrix_gather(from->values, m->shape, m->type.block, block, from->block_values));
    int peaks = which == PART_SCALES ? reference_count_peaks(&m->type) : 1;
    int zeros = m->type.searches && m->type.rule == RULE_MINMAX ? 3 : 1;
    reference_block by = {.tensor_scale = which == PART_SCALES ? tensor_scale_of(m) : 1};
    double least_error = INFINITY;
    uint64_t best = 0;
    for (int i = 0; i < peaks * zeros; i++) {
        uint64_t scale = which == PART_SCALES
                             ? reference_scale(r, from->block_values, count, i / zeros,
                                               by.tensor_scale, from->is_wide)
                             : m->scales[block];
        by.scale = reference_decode(&r->scale, scale);
        uint64_t zero = m->zeros ? reference_zero(r, from->block_values, count, by.scale, i % zeros,
                                                  from->is_wide)
                                 : 0;
        by.zero = m->zeros ? reference_decode(&r->zero, zero) : 0;
        float error = peaks * zeros > 1 ? squared_error(m, r, from, by, block) : 0;
        if (i == 0 || error < least_error)
            best = which == PART_SCALES ? scale : zero;
        least_error = fmin(least_error, error);
    }
    return best;
}

void matrix_choose(matrix *m, part which, const cast_source *from)
{
    reference_spec r = reference_spec_of(&m->type);
    for (int64_t block = 0; block < (int64_t)count_of(matrix_part_shape(m, which)); block++)
        m->parts[which][block] =
            which == PART_TENSOR_SCALE
                ? bits_of_float((float)reference_tensor_scale(
                      &r, from->values, m->shape.rows * m->shape.columns, from->is_wide))
                : choose_for_block(m, &r, from, block, which);
}

void matrix_choose_all(matrix *m, const cast_source *from)
{
    static const part order[] = {PART_TENSOR_SCALE, PART_SCALES, PART_ZEROS};
    for (size_t i = 0; i < COUNT_OF(order); i++)
        if (m->parts[order[i]])
            matrix_choose(m, order[i], from);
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

matrix matrix_cast(const double *values, extent shape, const spec *type, uint64_t seed,
                   arena *memory)
{
    cast_source from = cast_source_of(values, shape, type, false, seed, memory);
    if (type->written)
        return interpret_encoder(&from, shape, type, memory);
    matrix m = matrix_allocate(type, shape, memory);
    matrix_choose_all(&m, &from);
    matrix_encode_range(&m, &from, true, 0, (int64_t)count_of(shape));
    return m;
}
