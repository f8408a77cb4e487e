#include "tune/bench.h"

#include "base/numbers.h"
#include "ir/arithmetic.h"
#include "ops/one_line.h"
#include "os/process.h"
#include "runtime/device.h"
#include "runtime/tensor.h"
#include "tune/inexact.h"

#include <math.h>
#include <stdlib.h>

enum { COLD_BYTES = 96 << 20, ROW_SHIFT = 7, CHECKED_BYTES = 1 << 20 };

/* Like the port in type and layout, but with no gaps. */
static fpjit_status allocate_port(tune_bench *b, const storage *s, extent shape, fpjit_spec *type,
                                  fpjit_tensor *t, fpjit_error *error)
{
    type->value = s->layout.flipped ? spec_transposed(&s->type) : s->type;
    shape = extent_flipped(shape, s->layout.flipped);
    TRY(fpjit_tensor_describe(t, sizeof *t, type, shape.rows, shape.columns, error));
    int64_t code_bytes = storage_code_bits(s) / 8;
    if (s->layout.unpacked)
        t->codes = (fpjit_plane){NULL,
                                 (size_t)(shape.rows * shape.columns * code_bytes),
                                 0,
                                 FPJIT_LAYOUT_STRIDED,
                                 shape.columns * code_bytes,
                                 code_bytes};
    t->transposed = s->layout.flipped;
    t->device = b->device;
    return tensor_allocate_planes(t, error);
}

/* Signed values around 0 for codes, and values around 1 for scales. */
static float sample(const format *f, part which, uint64_t index)
{
    double uniform = (double)(draw_keys(index) >> 40) * 0x1p-24, largest = format_largest(f);
    double size = f->kind == FORMAT_INTEGER || f->table
                      ? fmin(largest, 0x1p7 * format_least_positive(f) + 1)
                      : fmin(largest, fmax(4, 16 * format_least_positive(f)));
    if (which == PART_CODES && format_lowest(f) < 0)
        return (float)(size * (2 * uniform - 1));
    return (float)(size * (1 + uniform) / 4);
}

/* Each row of the source starts a little further into one short list of numbers. */
static fpjit_status fill_plane(tune_bench *b, const fpjit_tensor *t, part which, fpjit_error *error)
{
    const spec *type = &t->spec->value;
    fpjit_spec entry = {.value = {spec_part_format(type, which)}};
    entry.value.element.round = format_default_rounding(&entry.value.element);
    entry.value.element.random_bits = 0;
    extent shape = spec_part_shape(type, which, (extent){t->rows, t->columns});
    fpjit_tensor plane = {sizeof plane,
                          &entry,
                          shape.rows,
                          shape.columns,
                          *tensor_plane((fpjit_tensor *)t, which),
                          .device = t->device};
    if (which != PART_CODES && !type->written) {
        int64_t bytes = container_bits(entry.value.element.bits) / 8;
        plane.codes = (fpjit_plane){plane.codes.data,     plane.codes.bytes,     0,
                                    FPJIT_LAYOUT_STRIDED, shape.columns * bytes, bytes};
    }

    size_t count = (size_t)(shape.rows * ROW_SHIFT + shape.columns);
    float *numbers = malloc(count * sizeof *numbers);
    if (!numbers)
        return FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++)
        numbers[i] = sample(&entry.value.element, which, i + count);
    fpjit_tensor there = {0}, here = {sizeof here,
                                      BARE_SPEC(spec_f32),
                                      shape.rows,
                                      shape.columns,
                                      {numbers, count * sizeof *numbers, 0, FPJIT_LAYOUT_ROWS,
                                       ROW_SHIFT * sizeof *numbers}};
    fpjit_status status = fpjit_tensor_clone(b->device, &there, sizeof there, &here, NULL, error);
    if (status == FPJIT_OK)
        status = fpjit_quantize(b->context, &there, &plane, NULL, error);
    if (status == FPJIT_OK)
        status = fpjit_synchronize(b->device, NULL, error);
    fpjit_tensor_free(&there);
    free(numbers);
    return status;
}

static fpjit_status prepack_input(const tune_bench *b, fpjit_tensor *input, fpjit_error *error)
{
    fpjit_prepacked *prepacked = NULL;
    fpjit_tensor seen, made, as_b = *input;
    as_b.transposed = true;
    TRY(fpjit_prepack(b->context, &as_b, NULL, &prepacked, error));
    fpjit_status status = fpjit_prepacked_tensor(prepacked, &seen, sizeof seen, error);
    if (status == FPJIT_OK)
        status = fpjit_tensor_clone(b->device, &made, sizeof made, &seen, NULL, error);
    fpjit_prepacked_free(prepacked);
    TRY(status);
    made.spec = input->spec;
    made.transposed = input->transposed;
    fpjit_tensor_free(input);
    *input = made;
    return FPJIT_OK;
}

static fpjit_status make_ports(tune_bench *b, const compilation *job, size_t *input_bytes,
                               fpjit_error *error)
{
    const pass_list *p = &job->kernel->passes;
    hints_apply(&job->hints, job->graph, b->shapes);
    for (int i = 0; i < p->input_count + p->output_count; i++) {
        bool is_input = i < p->input_count;
        fpjit_tensor *t = is_input ? &b->inputs[0][i] : &b->outputs[i - p->input_count];
        TRY(allocate_port(b, &p->storages[i], frame_shape(&p->storages[i].frame, b->shapes),
                          &b->specs[i], t, error));
        for (part which = PART_CODES; is_input && (int)which < PARTS; which++) {
            *input_bytes += tensor_plane(t, which)->bytes;
            if (tensor_plane(t, which)->bytes)
                TRY(fill_plane(b, t, which, error));
        }
        if (p->storages[i].layout.prepacked && is_input)
            TRY(prepack_input(b, t, error));
    }
    return FPJIT_OK;
}

fpjit_status tune_bench_create(const compilation *job, bool wants_cold_inputs, tune_bench **bench,
                               fpjit_error *error)
{
    tune_bench *b = *bench = calloc(1, sizeof *b);
    if (!b)
        return FAIL_MEMORY(error);
    b->context = job->context;
    b->device = job->kernel->device;
    b->input_count = job->kernel->passes.input_count;
    b->output_count = job->kernel->passes.output_count;
    size_t bytes = 1;
    TRY(make_ports(b, job, &bytes, error));
    if (job->kernel->back_end->reference_schedule)
        return inexact_start(b, job, error);
    /* A small model's weights do stay in cache. */
    b->copies = wants_cold_inputs && bytes * MOST_COPIES * 4 > COLD_BYTES
                    ? (int)min64(divide_up(COLD_BYTES, (int64_t)bytes), MOST_COPIES)
                    : 1;
    for (int copy = 1; copy < b->copies; copy++)
        for (int i = 0; i < b->input_count; i++)
            TRY(fpjit_tensor_clone(b->device, &b->inputs[copy][i], sizeof b->inputs[copy][i],
                                   &b->inputs[0][i], NULL, error));
    return FPJIT_OK;
}

void tune_bench_free(tune_bench *b)
{
    if (!b)
        return;
    for (int i = 0; i < MOST_PORTS; i++) {
        fpjit_tensor_free(&b->outputs[i]);
        for (int copy = 0; copy < MOST_COPIES; copy++)
            fpjit_tensor_free(&b->inputs[copy][i]);
    }
    fpjit_memory_free(b->device, b->workspace);
    inexact_free(b);
    free(b);
}

fpjit_status tune_bench_time(tune_bench *b, const fpjit_kernel *kernel, double *seconds,
                             fpjit_error *error)
{
    float ones[MOST_PORTS];
    for (int i = 0; i < MOST_PORTS; i++)
        ones[i] = 1;
    b->turn = (b->turn + 1) % b->copies;
    fpjit_arguments arguments = {sizeof arguments,
                                 b->inputs[b->turn],
                                 b->outputs,
                                 (size_t)b->input_count,
                                 (size_t)b->output_count,
                                 ones,
                                 kernel->graph->port_counts[FPJIT_PORT_PARAMETER],
                                 &(uint64_t){0}};
    TRY(fpjit_kernel_workspace(kernel, &arguments, &arguments.workspace_bytes, error));
    if (arguments.workspace_bytes > b->workspace_bytes) {
        fpjit_memory_free(b->device, b->workspace);
        b->workspace = NULL;
        b->workspace_bytes = 0;
        TRY(fpjit_memory_allocate(b->device, arguments.workspace_bytes, &b->workspace, error));
        b->workspace_bytes = arguments.workspace_bytes;
    }
    arguments.workspace = b->workspace;
    if (b->inexact)
        return inexact_run(b, kernel, &arguments, seconds, error);
    double start = monotonic_seconds();
    TRY(fpjit_run(kernel, &arguments, error));
    TRY(fpjit_synchronize(b->device, NULL, error));
    *seconds = monotonic_seconds() - start;
    return FPJIT_OK;
}

/* Hashes a plane and then spoils it, so that the next kernel gains nothing by leaving it alone. */
static fpjit_status take_plane(const tune_bench *b, const fpjit_plane *plane, char *room,
                               digest *hash, fpjit_error *error)
{
    for (size_t done = 0; done < plane->bytes; done += CHECKED_BYTES) {
        size_t bytes = (size_t)min64(CHECKED_BYTES, (int64_t)(plane->bytes - done));
        TRY(fpjit_memory_copy(the_host, room, b->device, (char *)plane->data + done, bytes, NULL,
                              error));
        *hash = digest_extend(*hash, room, bytes);
        TRY(fpjit_memory_copy(b->device, (char *)plane->data + done, the_host,
                              memset(room, 0x5a, bytes), bytes, NULL, error));
    }
    return FPJIT_OK;
}

static fpjit_status take_outputs(tune_bench *b, digest *hash, fpjit_error *error)
{
    char *room = malloc(CHECKED_BYTES);
    if (!room)
        return FAIL_MEMORY(error);
    *hash = (digest){0};
    fpjit_status status = FPJIT_OK;
    for (int i = 0; i < b->output_count * PARTS && status == FPJIT_OK; i++)
        status = take_plane(b, tensor_plane(&b->outputs[i / PARTS], (part)(i % PARTS)), room, hash,
                            error);
    free(room);
    return status;
}

fpjit_status tune_bench_check(tune_bench *b, const fpjit_kernel *kernel, fpjit_error *error)
{
    if (b->inexact)
        return inexact_check(b, kernel, error);
    double unused = 0;
    digest found;
    TRY(take_outputs(b, &found, error));
    TRY(tune_bench_time(b, kernel, &unused, error));
    TRY(take_outputs(b, &found, error));
    if (b->has_expected && !digest_equal(found, b->expected))
        return FAIL(error, FPJIT_ERROR_COMPILER, "its result differs from the first schedule's");
    b->has_expected = true;
    b->expected = found;
    return FPJIT_OK;
}
