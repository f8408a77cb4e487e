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
    matrix m = {*type, shape};
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (spec_has_part(type, which))
            m.parts[which] =
                must_allocate(count_of(matrix_part_shape(&m, which)), sizeof(uint64_t));
    return m;
}

void matrix_free(matrix *m)
{
    for (int which = 0; which < PARTS; which++) {
        free(m->parts[which]);
        m->parts[which] = NULL;
    }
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
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (m->parts[which] && result.parts[which])
            transpose(m->parts[which], matrix_part_shape(m, which), result.parts[which]);
    return result;
}

double *matrix_stored_values(const matrix *m, bool in_f64)
{
    reference_spec r = reference_spec_of(&m->type);
    double *values = must_allocate(count_of(m->shape), sizeof *values);
    for (size_t i = 0; i < count_of(m->shape); i++)
        values[i] =
            m->scales ? reference_decode_scaled(
                            &r, matrix_block(m, &r, block_at(m->shape, m->type.block, (int64_t)i)),
                            m->codes[i], in_f64)
                      : reference_decode(&r.element, m->codes[i]);
    return values;
}

double *matrix_values(const matrix *m, bool in_f64)
{
    double *values = matrix_stored_values(m, in_f64 && !m->type.rotation);
    matrix_rotate(&m->type, m->shape, values);
    return values;
}

cast_source source_create(const double *values, extent shape, const spec *type, bool wide,
                          uint64_t seed)
{
    size_t count = count_of(shape);
    double *rotated = memcpy(must_allocate(count, sizeof *values), values, count * sizeof *values);
    matrix_rotate(type, shape, rotated);
    return (cast_source){rotated, wide && !type->rotation, seed,
                         must_allocate(count, sizeof(double)),
                         must_allocate(count, sizeof(uint32_t))};
}

void source_free(cast_source *from)
{
    free((void *)from->values);
    free(from->block_values);
    free(from->block_randoms);
}

matrix matrix_quantize(const double *values, extent shape, const spec *type, uint64_t seed)
{
    static const part order[] = {PART_TENSOR_SCALE, PART_SCALES, PART_ZEROS};
    matrix m = matrix_create(type, shape);
    cast_source from = source_create(values, shape, type, false, seed);
    for (size_t i = 0; i < COUNT_OF(order); i++)
        if (m.parts[order[i]])
            matrix_choose(&m, order[i], &from, NULL);
    matrix_encode_range(&m, &from, true, 0, (int64_t)count_of(shape));
    source_free(&from);
    return m;
}

void matrix_encode(matrix *m, const double *values, bool wide, bool chose_scales, uint64_t seed)
{
    cast_source from = source_create(values, m->shape, &m->type, wide, seed);
    matrix_encode_range(m, &from, chose_scales, 0, (int64_t)count_of(m->shape));
    source_free(&from);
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
        results[i] = !count_of(shape) ? 0 : op == OP_BLOCK_MIN ? INFINITY : -INFINITY;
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
        return failure("%s: entry %zu of %" PRId64 "x%" PRId64 " is 0x%" PRIx64
                       " (%a), not 0x%" PRIx64 " (%a)",
                       what, i, shape.rows, shape.columns, actual[i], got, expected[i], wanted);
    }
    return NULL;
}

verdict matrix_compare(const matrix *actual, const matrix *expected)
{
    const spec *type = &expected->type;
    if (!extent_equal(actual->shape, expected->shape) || !spec_same_storage(&actual->type, type))
        return failure("the shape or the spec differs");
    for (int which = PARTS - 1; which >= PART_CODES; which--) {
        format f = spec_part_format(type, (part)which);
        if (actual->parts[which] && expected->parts[which])
            CHECK(compare_codes(part_names[which], &f, matrix_part_shape(actual, (part)which),
                                actual->parts[which], expected->parts[which]));
    }
    return NULL;
}
