/* fpjit_verify: the compiled cast from f32 against the reference, a matrix at a time. */
#include "ops/verify.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "runtime/context.h"
#include "runtime/tensor.h"

#include <math.h>
#include <stdatomic.h>

enum { COLUMNS = 1024, MOST_VALUES = 1 << 20 };
#define ALL_INPUTS (UINT64_C(1) << 32)

typedef struct verification {
    matrix expected;
    cast_source source;
    double *values;
    arena memory;
    uint64_t first_input;
    bool is_sample;
    fpjit_tensor x, q;
    int tasks;
    atomic_flag has_example;
    _Atomic uint64_t mismatches;
    fpjit_verify_report report;
} verification;

static const uint32_t golden = 0x9e3779b1;

uint32_t verify_input_in_blocks(uint32_t index)
{
    uint32_t row = index / COLUMNS;
    return row % 64 << 26 | ((row / 64 * COLUMNS + index % COLUMNS) * golden) % (1U << 26);
}

/* Each order visits every f32 once, and any start of the last two is spread over all of them. */
static uint32_t input_bits(const verification *v, uint32_t index)
{
    if (v->expected.type.scaled)
        return verify_input_in_blocks(index);
    return v->is_sample ? index * golden : index;
}

uint64_t verify_read_code(const fpjit_plane *plane, int64_t columns, int64_t index, int bits)
{
    uint64_t code = 0;
    int64_t bit = columns * bits % 8
                      ? index / columns * round_up(columns * bits, 8) + index % columns * bits
                      : index * bits;
    int skipped = (int)(bit % 8);
    const uint8_t *bytes = (const uint8_t *)plane->data + bit / 8;
    for (int i = 0; 8 * i < skipped + bits; i++)
        code |= (uint64_t)bytes[i] << (8 * i);
    return code >> skipped & low_bits(bits);
}

static uint64_t read_part(verification *v, part which, int64_t index)
{
    return verify_read_code(tensor_plane(&v->q, which), COLUMNS, index,
                            spec_part_bits(&v->expected.type, which));
}

static void expect_parts(verification *v)
{
    matrix *m = &v->expected;
    for (int64_t i = 0; i < m->shape.rows * m->shape.columns; i++)
        v->values[i] = ((const float *)v->x.codes.data)[i];
    matrix_rotate(&m->type, m->shape, v->values);
    matrix_choose_all(m, &v->source);
}

bool verify_codes_agree(const reference_format *f, uint64_t code, uint64_t expected)
{
    return code == expected || (format_has_free_nans(&f->f) && isnan(reference_decode(f, code)) &&
                                isnan(reference_decode(f, expected)));
}

static void compare_rows(void *argument, int task)
{
    verification *v = argument;
    matrix *m = &v->expected;
    reference_format element = reference_format_of(&m->type.element);
    int64_t first = m->shape.rows * task / v->tasks * m->shape.columns;
    int64_t end = m->shape.rows * (task + 1) / v->tasks * m->shape.columns;
    matrix_encode_range(m, &v->source, true, first, end);
    for (int64_t i = first; i < end; i++) {
        uint64_t code = verify_read_code(&v->q.codes, COLUMNS, i, element.f.bits), entry = 0,
                 expected_entry = 0;
        for (part which = PART_SCALES;
             m->scales && (int)which < BUILT_IN_PARTS && entry == expected_entry; which++) {
            int64_t block =
                m->parts[which] ? block_at(m->shape, spec_part_block(&m->type, which), i) : -1;
            entry = block < 0 ? 0 : read_part(v, which, block);
            expected_entry = block < 0 ? 0 : m->parts[which][block];
        }
        if (entry == expected_entry && verify_codes_agree(&element, code, m->codes[i]))
            continue;
        v->mismatches++;
        if (!atomic_flag_test_and_set(&v->has_example))
            v->report = (fpjit_verify_report){.input_bits = ((const uint32_t *)v->x.codes.data)[i],
                                              .code = code,
                                              .expected_code = m->codes[i],
                                              .scale_code = entry,
                                              .expected_scale_code = expected_entry};
    }
}

static fpjit_status verify_matrix(fpjit_context *context, verification *v, fpjit_error *error)
{
    uint32_t *inputs = v->x.codes.data;
    for (int64_t i = 0; i < v->x.rows * v->x.columns; i++)
        inputs[i] = input_bits(v, (uint32_t)(v->first_input + (uint64_t)i));
    fpjit_cast_options options = {.size = sizeof options, .seed = &v->source.seed};
    TRY(fpjit_quantize(context, &v->x, &v->q, &options, error));

    float_mode host = float_mode_enter();
    expect_parts(v);
    float_mode_leave(host);
    pool_run(context->threads, v->tasks, compare_rows, v);
    return FPJIT_OK;
}

static fpjit_status allocate_arrays(void *argument, fpjit_error *error)
{
    (void)error;
    verification *v = argument;
    extent largest = {v->x.rows, v->x.columns};
    v->expected = matrix_allocate(&v->expected.type, largest, &v->memory);
    v->values = ARENA_NEW(&v->memory, double, MOST_VALUES);
    v->source = cast_source_of(v->values, largest, &v->expected.type, false, 0, &v->memory);
    v->source.values = v->values;
    return FPJIT_OK;
}

static fpjit_status verify_all(fpjit_context *context, const fpjit_spec *type,
                               const fpjit_spec *f32, const fpjit_verify_options *o,
                               verification *v, fpjit_error *error)
{
    /* The least matrix that holds whole runs of a rotation. */
    int64_t run = max64(type->value.rotation, 1), least_rows = type->value.rotates_down ? run : 1;
    int64_t columns =
        type->value.rotates_down ? min64(COLUMNS, MOST_VALUES / run) : max64(COLUMNS, run);
    TRY(pool_start(context->threads, error));
    TRY(fpjit_tensor_allocate(&v->x, sizeof v->x, f32, MOST_VALUES / columns, columns, error));
    TRY(fpjit_tensor_allocate(&v->q, sizeof v->q, type, MOST_VALUES / columns, columns, error));
    TRY(arena_guard(allocate_arrays, v, error));

    v->is_sample = o->samples > 0 && o->samples < ALL_INPUTS;
    uint64_t total =
        v->is_sample ? (uint64_t)round_up((int64_t)o->samples, least_rows * columns) : ALL_INPUTS;
    for (v->source.seed = o->seed; v->first_input < total; v->source.seed++) {
        v->x.rows = v->q.rows = min64(MOST_VALUES, (int64_t)(total - v->first_input)) / columns;
        v->expected.shape = (extent){v->x.rows, columns};
        TRY(verify_matrix(context, v, error));
        v->first_input += (uint64_t)(v->x.rows * columns);
        if (o->progress && !o->progress(o->user, v->first_input, total))
            break;
    }
    return FPJIT_OK;
}

fpjit_status fpjit_verify(fpjit_context *context, const fpjit_spec *type,
                          const fpjit_verify_options *options, fpjit_verify_report *report,
                          fpjit_error *error)
{
    REQUIRE(context, error);
    if (!type)
        return FAIL_ARGUMENT(error, "spec is NULL");
    fpjit_verify_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_verify_options", error));
    verification v = {.expected.type = type->value, .tasks = pool_threads(context->threads)};
    TRY(sized_write(report, &v.report, sizeof v.report, "fpjit_verify_report", error));

    if (type->value.written) {
        TRY(verify_written(context, type, &o, &v.report, error));
        return sized_write(report, &v.report, sizeof v.report, "fpjit_verify_report", error);
    }
    fpjit_spec f32 = {.value = spec_f32};
    fpjit_status status = verify_all(context, type, &f32, &o, &v, error);
    fpjit_tensor_free(&v.x);
    fpjit_tensor_free(&v.q);
    arena_free(&v.memory);
    TRY(status);
    v.report.checked = v.first_input;
    v.report.mismatches = v.mismatches;
    return sized_write(report, &v.report, sizeof v.report, "fpjit_verify_report", error);
}
