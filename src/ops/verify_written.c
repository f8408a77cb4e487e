/* A written format's kernels against its own programs, which the reference runs step by step. */
#include "ops/verify.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "ir/arithmetic.h"
#include "ir/definition.h"
#include "ops/one_line.h"
#include "runtime/tensor.h"

#include <math.h>

/* The columns leave a ragged end for any usual block. */
enum { COLUMNS = 1024 + 5, FEWEST_ROWS = 8, MOST_ROWS = 64, USUAL_SAMPLES = 1 << 19 };

typedef struct trial {
    fpjit_tensor x, q;
    uint64_t seed;
    arena memory;
    fpjit_verify_report *report;
} trial;

static void compare(trial *t, const char *name, const fpjit_plane *plane, const matrix *expected,
                    part which)
{
    format entry = spec_part_format(&expected->type, which);
    reference_format f = reference_format_of(&entry);
    extent shape = matrix_part_shape(expected, which);
    for (int64_t i = 0; i < shape.rows * shape.columns; i++) {
        uint64_t code = verify_read_code(plane, shape.columns, i, entry.bits);
        if (verify_codes_agree(&f, code, expected->parts[which][i]) || t->report->mismatches++)
            continue;
        t->report->plane = name;
        t->report->code = code;
        t->report->expected_code = expected->parts[which][i];
    }
}

static fpjit_status check_planes(void *argument, fpjit_error *error)
{
    (void)error;
    trial *t = argument;
    extent shape = tensor_shape(&t->x);
    const spec *type = &t->q.spec->value;
    double *values = ARENA_NEW(&t->memory, double, count_of(shape));
    for (size_t i = 0; i < count_of(shape); i++)
        values[i] = ((const float *)t->x.codes.data)[i];
    matrix expected = matrix_cast(values, shape, type, t->seed, &t->memory);
    for (part which = 0; (int)which < spec_count_parts(type); which++)
        compare(t, spec_part_name(type, which), tensor_plane(&t->q, which), &expected, which);
    return FPJIT_OK;
}

static fpjit_status check_values(void *argument, fpjit_error *error)
{
    (void)error;
    trial *t = argument;
    matrix stored = matrix_allocate(&t->q.spec->value, tensor_shape(&t->q), &t->memory);
    for (part which = 0; (int)which < spec_count_parts(&stored.type); which++) {
        extent shape = matrix_part_shape(&stored, which);
        for (int64_t i = 0; i < shape.rows * shape.columns; i++)
            stored.parts[which][i] = verify_read_code(tensor_plane(&t->q, which), shape.columns, i,
                                                      spec_part_bits(&stored.type, which));
    }
    matrix expected = matrix_cast(matrix_decode(&stored, false, &t->memory), stored.shape,
                                  &spec_f32, 0, &t->memory);
    compare(t, "the decoded values", &t->x.codes, &expected, PART_CODES);
    return FPJIT_OK;
}

static fpjit_status check(guarded_work *work, trial *t, fpjit_error *error)
{
    library_float_mode host = library_float_mode_enter();
    fpjit_status status = arena_guard(work, t, error);
    library_float_mode_leave(&host);
    arena_free(&t->memory);
    return status;
}

/* Every other matrix is of the size that weights have. The decoder then gets any bits at all. */
static fpjit_status verify_matrix(fpjit_context *context, trial *t, fpjit_error *error)
{
    uint64_t first = t->report->checked, state = t->seed + first;
    bool is_tame = t->seed % 2 == 0;
    for (uint32_t i = 0; i < t->x.rows * t->x.columns; i++) {
        float any = float_of_bits(verify_input_in_blocks((uint32_t)first + i));
        int32_t bell = (int16_t)draw_keys(state) + (int16_t)draw_keys(state + 1) +
                       (int16_t)draw_keys(state + 2);
        ((float *)t->x.codes.data)[i] = is_tame ? (float)bell * 0x1p-18F : any;
        state += 3;
    }
    if (t->q.spec->value.written->encoder) {
        TRY(fpjit_quantize(context, &t->x, &t->q,
                           &(fpjit_cast_options){sizeof(fpjit_cast_options), .seed = &t->seed},
                           error));
        TRY(check(check_planes, t, error));
    }
    for (part which = 0; (int)which < PARTS; which++) {
        const fpjit_plane *plane = tensor_plane(&t->q, which);
        for (size_t i = 0; i < plane->bytes; i++)
            ((uint8_t *)plane->data)[i] = (uint8_t)draw_keys(state++);
    }
    TRY(fpjit_dequantize(context, &t->q, &t->x, NULL, error));
    return check(check_values, t, error);
}

static fpjit_status verify_all(fpjit_context *context, const fpjit_spec *type,
                               const fpjit_spec *f32, const fpjit_verify_options *o, trial *t,
                               fpjit_error *error)
{
    const spec *own = &type->value;
    int64_t unit = own->written->decoder_unit.rows;
    extent shape = {unit == FPJIT_WHOLE ? FEWEST_ROWS : min64(max64(unit, FEWEST_ROWS), MOST_ROWS),
                    COLUMNS};
    shape = extent_flipped(shape, own->is_turned);
    int64_t *rotated = own->rotates_down ? &shape.rows : &shape.columns;
    *rotated = round_up(*rotated, max64(own->rotation, 1));
    TRY(fpjit_tensor_allocate(&t->x, sizeof t->x, f32, shape.rows, shape.columns, error));
    TRY(fpjit_tensor_allocate(&t->q, sizeof t->q, type, shape.rows, shape.columns, error));
    for (uint64_t total = o->samples ? o->samples : USUAL_SAMPLES; t->report->checked < total;
         t->seed++) {
        TRY(verify_matrix(context, t, error));
        t->report->checked += count_of(shape);
        if (o->progress &&
            !o->progress(o->user, t->report->checked < total ? t->report->checked : total, total))
            break;
    }
    return FPJIT_OK;
}

fpjit_status verify_written(fpjit_context *context, const fpjit_spec *type,
                            const fpjit_verify_options *options, fpjit_verify_report *report,
                            fpjit_error *error)
{
    const fpjit_spec f32 = {.value = spec_f32};
    trial t = {.seed = options->seed, .report = report};
    fpjit_status status = verify_all(context, type, &f32, options, &t, error);
    fpjit_tensor_free(&t.x);
    fpjit_tensor_free(&t.q);
    return status;
}
