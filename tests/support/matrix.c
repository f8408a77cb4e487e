#include "support/support.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static size_t count_of(extent shape)
{
    return (size_t)(shape.rows * shape.columns);
}

matrix matrix_create(const spec *type, extent shape)
{
    matrix m = {*type, shape, must_allocate(count_of(shape), sizeof(uint64_t)), NULL};
    if (type->scaled)
        m.scales = must_allocate(count_of(extent_grid(shape, type->block)), sizeof(uint64_t));
    return m;
}

void matrix_free(matrix *m)
{
    free(m->codes);
    free(m->scales);
    m->codes = m->scales = NULL;
}

static void transpose(const uint64_t *from, extent shape, uint64_t *to)
{
    for (int64_t row = 0; row < shape.rows; row++)
        for (int64_t column = 0; column < shape.columns; column++)
            to[column * shape.rows + row] = from[row * shape.columns + column];
}

matrix matrix_transposed(const matrix *m)
{
    spec type = spec_transposed(&m->type);
    matrix result = matrix_create(&type, extent_flipped(m->shape, true));
    transpose(m->codes, m->shape, result.codes);
    if (m->scales && result.scales)
        transpose(m->scales, extent_grid(m->shape, m->type.block), result.scales);
    return result;
}

int64_t block_at(extent shape, extent block, int64_t index)
{
    int64_t across = (shape.columns - 1) / block.columns + 1;
    return index / shape.columns / block.rows * across + index % shape.columns / block.columns;
}

double *matrix_values(const matrix *m, bool in_f64)
{
    reference_spec r = reference_spec_of(&m->type);
    double *values = must_allocate(count_of(m->shape), sizeof *values);
    for (size_t i = 0; i < count_of(m->shape); i++) {
        values[i] = reference_decode(&r.element, m->codes[i]);
        if (!m->scales)
            continue;
        double scale =
            reference_decode(&r.scale, m->scales[block_at(m->shape, m->type.block, (int64_t)i)]);
        values[i] = in_f64 ? values[i] * scale : (double)((float)values[i] * (float)scale);
    }
    return values;
}

matrix matrix_quantize(const double *values, extent shape, const spec *type, uint64_t seed)
{
    reference_spec r = reference_spec_of(type);
    matrix m = matrix_create(type, shape);
    if (m.scales) {
        double *largest = reduce_blocks(OP_BLOCK_AMAX, values, shape, type->block);
        for (size_t i = 0; i < count_of(extent_grid(shape, type->block)); i++)
            m.scales[i] = reference_scale(&r, largest[i], false);
        free(largest);
    }
    matrix_encode(&m, values, false, true, seed);
    return m;
}

void matrix_encode(matrix *m, const double *values, bool wide, bool chose_scales, uint64_t seed)
{
    reference_spec r = reference_spec_of(&m->type);
    for (size_t i = 0; i < count_of(m->shape); i++) {
        uint32_t random = reference_random(seed, i);
        if (!m->scales) {
            m->codes[i] = reference_encode(&r.element, values[i], random);
            continue;
        }
        double scale =
            reference_decode(&r.scale, m->scales[block_at(m->shape, m->type.block, (int64_t)i)]);
        bool is_cleared = chose_scales && isnan(scale);
        m->codes[i] =
            is_cleared ? 0 : reference_encode_scaled(&r.element, values[i], scale, wide, random);
    }
}

double extreme_of(double a, double b, bool is_maximum)
{
    if (isnan(a) || isnan(b))
        return NAN;
    bool a_is_less = a < b || (a == b && signbit(a));
    return a_is_less == is_maximum ? b : a;
}

double *reduce_blocks(graph_op op, const double *values, extent shape, extent block)
{
    size_t blocks = count_of(extent_grid(shape, block));
    double *results = must_allocate(blocks, sizeof *results);
    for (size_t i = 0; i < blocks; i++)
        results[i] = op == OP_BLOCK_MIN ? INFINITY : -INFINITY;
    for (size_t i = 0; i < count_of(shape); i++) {
        double *result = &results[block_at(shape, block, (int64_t)i)];
        double value = op == OP_BLOCK_MIN || op == OP_BLOCK_MAX ? values[i] : fabs(values[i]);
        *result = extreme_of(*result, value, op != OP_BLOCK_MIN);
    }
    return results;
}

matrix matrix_random(dice *d, const spec *type, extent shape, bool with_specials)
{
    static const double specials[] = {NAN, INFINITY, -INFINITY, 0, -0.0, 0x1p-140, -0x1p-127, 3e38};
    double *values = must_allocate(count_of(shape), sizeof *values);
    double size = type->element.kind == FORMAT_INTEGER && !type->scaled
                      ? ldexp(1, (int)min64(type->element.bits, 12) - 2 - type->element.bias)
                      : ldexp(1, roll(d, -3, 3));
    int rarity = (int)min64((int64_t)count_of(shape), 2000);
    for (size_t i = 0; i < count_of(shape); i++) {
        values[i] = roll_normal(d) * ldexp(size, roll(d, -2, 1));
        if (with_specials && roll(d, 0, rarity / 4) == 0)
            values[i] = specials[roll(d, 0, (int)COUNT_OF(specials) - 1)];
    }
    matrix m = matrix_quantize(values, shape, type, roll_bits(d));
    free(values);
    return m;
}

/* Only in f16, bf16, f32 and f64 may one NaN stand for another. */
static bool has_free_nans(const format *f)
{
    static const char *const names[] = {"f16", "bf16", "f32", "f64"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        spec free_type = must_parse(names[i]);
        if (format_same_codes(f, &free_type.element))
            return true;
    }
    return false;
}

static verdict compare_codes(const char *what, const format *f, extent shape,
                             const uint64_t *actual, const uint64_t *expected)
{
    reference_format r = reference_format_of(f);
    bool is_free = has_free_nans(f);
    for (size_t i = 0; i < count_of(shape); i++) {
        if (actual[i] == expected[i])
            continue;
        double got = reference_decode(&r, actual[i]), wanted = reference_decode(&r, expected[i]);
        if (is_free && isnan(got) && isnan(wanted))
            continue;
        return failure("%s %zu of %" PRId64 "x%" PRId64 " is 0x%" PRIx64 " (%a), not 0x%" PRIx64
                       " (%a)",
                       what, i, shape.rows, shape.columns, actual[i], got, expected[i], wanted);
    }
    return NULL;
}

verdict matrix_compare(const matrix *actual, const matrix *expected)
{
    const spec *type = &expected->type;
    if (!extent_equal(actual->shape, expected->shape) || !spec_same_storage(&actual->type, type))
        return failure("the shape or the spec differs");
    if (actual->scales && expected->scales)
        CHECK(compare_codes("scale", &type->scale, extent_grid(actual->shape, type->block),
                            actual->scales, expected->scales));
    return compare_codes("code", &type->element, actual->shape, actual->codes, expected->codes);
}
