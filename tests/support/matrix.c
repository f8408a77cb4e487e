#include "support/support.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct arena_job {
    void (*work)(void *argument, arena *memory);
    void *argument;
    arena memory;
} arena_job;

static fpjit_status work_in_arena(void *argument, fpjit_error *error)
{
    (void)error;
    arena_job *job = argument;
    job->work(job->argument, &job->memory);
    return FPJIT_OK;
}

void with_arena(void (*work)(void *argument, arena *memory), void *argument)
{
    arena_job job = {work, argument};
    if (arena_guard(work_in_arena, &job, NULL) != FPJIT_OK)
        abort();
    arena_free(&job.memory);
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

matrix matrix_copy(const matrix *m)
{
    matrix copy = matrix_create(&m->type, m->shape);
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (m->parts[which] && copy.parts[which])
            memcpy(copy.parts[which], m->parts[which],
                   count_of(matrix_part_shape(m, which)) * sizeof(uint64_t));
    return copy;
}

typedef struct matrix_job {
    matrix m;
    const double *given;
    double *values;
    bool wide, chose_scales;
    uint64_t seed;
} matrix_job;

static void transpose(void *argument, arena *memory)
{
    matrix_job *job = argument;
    matrix turned = matrix_turn(&job->m, memory);
    job->m = matrix_copy(&turned);
}

matrix matrix_transposed(const matrix *m)
{
    matrix_job job = {*m};
    with_arena(transpose, &job);
    return job.m;
}

static void decode(void *argument, arena *memory)
{
    matrix_job *job = argument;
    memcpy(job->values, matrix_decode_stored(&job->m, job->wide, memory),
           count_of(job->m.shape) * sizeof(double));
}

double *matrix_stored_values(const matrix *m, bool in_f64)
{
    matrix_job job = {*m, .values = must_allocate(count_of(m->shape), sizeof(double)), in_f64};
    with_arena(decode, &job);
    return job.values;
}

double *matrix_values(const matrix *m, bool in_f64)
{
    double *values = matrix_stored_values(m, in_f64 && !m->type.rotation);
    matrix_rotate(&m->type, m->shape, values);
    return values;
}

static void quantize(void *argument, arena *memory)
{
    matrix_job *job = argument;
    matrix made = matrix_cast(job->given, job->m.shape, &job->m.type, job->seed, memory);
    job->m = matrix_copy(&made);
}

matrix matrix_quantize(const double *values, extent shape, const spec *type, uint64_t seed)
{
    matrix_job job = {{*type, shape}, values, .seed = seed};
    with_arena(quantize, &job);
    return job.m;
}

static void choose_scales(void *argument, arena *memory)
{
    matrix_job *job = argument;
    cast_source from = cast_source_of(job->given, job->m.shape, &job->m.type, false, 0, memory);
    matrix_choose(&job->m, PART_SCALES, &from);
}

void matrix_choose_scales(matrix *m, const double *values)
{
    with_arena(choose_scales, &(matrix_job){*m, values});
}

static void encode(void *argument, arena *memory)
{
    matrix_job *job = argument;
    cast_source from =
        cast_source_of(job->given, job->m.shape, &job->m.type, job->wide, job->seed, memory);
    matrix_encode_range(&job->m, &from, job->chose_scales, 0, (int64_t)count_of(job->m.shape));
}

void matrix_encode(matrix *m, const double *values, bool wide, bool chose_scales, uint64_t seed)
{
    with_arena(encode, &(matrix_job){*m, values, NULL, wide, chose_scales, seed});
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

static verdict compare_codes(const char *what, const format *f, extent shape,
                             const uint64_t *actual, const uint64_t *expected)
{
    reference_format r = reference_format_of(f);
    bool is_free = format_has_free_nans(f);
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

static verdict compare_part(const matrix *actual, const matrix *expected, part which)
{
    if (!actual->parts[which] || !expected->parts[which])
        return NULL;
    format f = spec_part_format(&expected->type, which);
    return compare_codes(spec_part_name(&expected->type, which), &f,
                         matrix_part_shape(actual, which), actual->parts[which],
                         expected->parts[which]);
}

verdict matrix_compare(const matrix *actual, const matrix *expected)
{
    const spec *type = &expected->type;
    if (!extent_equal(actual->shape, expected->shape) || !spec_same_storage(&actual->type, type))
        return failure("the shape or the spec differs");
    /* Wrong scales explain wrong codes, so the codes come last. */
    for (part which = PART_SCALES; (int)which < PARTS; which++)
        CHECK(compare_part(actual, expected, which));
    return compare_part(actual, expected, PART_CODES);
}
