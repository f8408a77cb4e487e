/* fpjit_verify: the compiled cast from f32 against the reference, a matrix at a time. */
#include "base/float_mode.h"
#include "base/numbers.h"
#include "reference/reference.h"
#include "runtime/context.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { COLUMNS = 1024, MOST_ROWS = 1024 };
#define ALL_INPUTS (UINT64_C(1) << 32)

typedef struct verification {
    spec type;
    reference_spec reference;
    uint64_t seed, first_input;
    bool is_sample;
    fpjit_tensor x, q;
    uint64_t *expected_scales;
    int tasks;
    atomic_flag has_example;
    _Atomic uint64_t mismatches;
    fpjit_verify_report report;
} verification;

/* Each order visits every f32 once, and any start of the last two is spread over all of them. */
static uint32_t input_bits(const verification *v, uint32_t index)
{
    const uint32_t golden = 0x9e3779b1;
    if (!v->type.scaled)
        return v->is_sample ? index * golden : index;
    /* A row keeps to eight binades, so that most of a block survives its scale. */
    uint32_t row = index / COLUMNS;
    return row % 64 << 26 | ((row / 64 * COLUMNS + index % COLUMNS) * golden) % (1U << 26);
}

static uint64_t read_code(const fpjit_plane *plane, int64_t index, int bits)
{
    uint64_t code = 0;
    int skipped = (int)(index * bits % 8);
    const uint8_t *bytes = (const uint8_t *)plane->data + index * bits / 8;
    for (int i = 0; 8 * i < skipped + bits; i++)
        code |= (uint64_t)bytes[i] << (8 * i);
    return code >> skipped & low_bits(bits);
}

static int64_t block_of(const verification *v, int64_t index)
{
    return index / COLUMNS / v->type.block.rows * divide_up(COLUMNS, v->type.block.columns) +
           index % COLUMNS / v->type.block.columns;
}

static void expect_scales(verification *v)
{
    extent grid_shape = extent_grid((extent){v->x.rows, COLUMNS}, v->type.block);
    int64_t blocks = grid_shape.rows * grid_shape.columns;
    const float *x = v->x.codes.data;
    memset(v->expected_scales, 0, (size_t)blocks * sizeof *v->expected_scales);
    for (int64_t i = 0; i < v->x.rows * COLUMNS; i++) {
        uint64_t *largest = &v->expected_scales[block_of(v, i)];
        if (isnan(x[i]) || fabsf(x[i]) > double_of_bits(*largest))
            *largest = bits_of_double(fabsf(x[i]));
    }
    for (int64_t i = 0; i < blocks; i++)
        v->expected_scales[i] =
            reference_scale(&v->reference, double_of_bits(v->expected_scales[i]), false);
}

static bool are_both_free_nans(const reference_format *f, uint64_t code, uint64_t expected)
{
    bool is_free = f->f.bits == 64 || format_same_codes(&f->f, &spec_f32.element);
    return is_free && isnan(reference_decode(f, code)) && isnan(reference_decode(f, expected));
}

static void compare_rows(void *argument, int task)
{
    verification *v = argument;
    const reference_format *element = &v->reference.element;
    const float *x = v->x.codes.data;
    int64_t end = v->x.rows * (task + 1) / v->tasks * COLUMNS;
    for (int64_t i = v->x.rows * task / v->tasks * COLUMNS; i < end; i++) {
        uint32_t random =
            element->f.round == ROUND_STOCHASTIC ? reference_random(v->seed, (uint64_t)i) : 0;
        uint64_t code = read_code(&v->q.codes, i, element->f.bits), expected = 0;
        uint64_t scale_code = 0, expected_scale = 0;
        if (v->type.scaled) {
            scale_code =
                read_code(&v->q.scales, block_of(v, i), container_bits(v->type.scale.bits));
            expected_scale = v->expected_scales[block_of(v, i)];
            double scale = reference_decode(&v->reference.scale, expected_scale);
            if (!isnan(scale))
                expected = reference_encode_scaled(element, x[i], scale, false, random);
        } else {
            expected = reference_encode(element, x[i], random);
        }
        if (scale_code == expected_scale &&
            (code == expected || are_both_free_nans(element, code, expected)))
            continue;
        v->mismatches++;
        if (!atomic_flag_test_and_set(&v->has_example))
            v->report = (fpjit_verify_report){.input_bits = bits_of_float(x[i]),
                                              .code = code,
                                              .expected_code = expected,
                                              .scale_code = scale_code,
                                              .expected_scale_code = expected_scale};
    }
}

static fpjit_status verify_matrix(fpjit_context *context, verification *v, fpjit_error *error)
{
    uint32_t *inputs = v->x.codes.data;
    for (int64_t i = 0; i < v->x.rows * COLUMNS; i++)
        inputs[i] = input_bits(v, (uint32_t)(v->first_input + (uint64_t)i));
    fpjit_cast_options options = {.size = sizeof options, .seed = &v->seed};
    TRY(fpjit_quantize(context, &v->x, &v->q, &options, error));

    float_mode host = float_mode_enter();
    v->reference = reference_spec_of(&v->type);
    if (v->type.scaled)
        expect_scales(v);
    float_mode_leave(host);
    pool_run(context->threads, v->tasks, compare_rows, v);
    return FPJIT_OK;
}

static fpjit_status verify_all(fpjit_context *context, const fpjit_spec *type,
                               const fpjit_spec *f32, const fpjit_verify_options *o,
                               verification *v, fpjit_error *error)
{
    TRY(pool_start(context->threads, error));
    TRY(fpjit_tensor_allocate(&v->x, sizeof v->x, f32, MOST_ROWS, COLUMNS, error));
    TRY(fpjit_tensor_allocate(&v->q, sizeof v->q, type, MOST_ROWS, COLUMNS, error));
    v->expected_scales = calloc(v->q.scales.bytes + 1, sizeof *v->expected_scales);
    if (!v->expected_scales)
        return FAIL_MEMORY(error);

    v->is_sample = o->samples > 0 && o->samples < ALL_INPUTS;
    uint64_t total = v->is_sample ? (uint64_t)round_up((int64_t)o->samples, COLUMNS) : ALL_INPUTS;
    for (v->seed = o->seed; v->first_input < total; v->seed++) {
        v->x.rows = v->q.rows = min64(MOST_ROWS, (int64_t)(total - v->first_input) / COLUMNS);
        TRY(verify_matrix(context, v, error));
        v->first_input += (uint64_t)v->x.rows * COLUMNS;
        if (o->progress)
            o->progress(o->user, v->first_input, total);
    }
    return FPJIT_OK;
}

fpjit_status fpjit_verify(fpjit_context *context, const fpjit_spec *type,
                          const fpjit_verify_options *options, fpjit_verify_report *report,
                          fpjit_error *error)
{
    REQUIRE(context, error);
    if (!type)
        return FAIL(error, FPJIT_ERROR_ARGUMENT, "spec is NULL");
    fpjit_verify_options o;
    TRY(sized_read(&o, sizeof o, options, "fpjit_verify_options", error));
    verification v = {.type = type->value, .tasks = pool_threads(context->threads)};
    TRY(sized_write(report, &v.report, sizeof v.report, "fpjit_verify_report", error));

    fpjit_spec f32 = {.value = spec_f32};
    fpjit_status status = verify_all(context, type, &f32, &o, &v, error);
    fpjit_tensor_free(&v.x);
    fpjit_tensor_free(&v.q);
    free(v.expected_scales);
    TRY(status);
    v.report.checked = v.first_input;
    v.report.mismatches = v.mismatches;
    return sized_write(report, &v.report, sizeof v.report, "fpjit_verify_report", error);
}
