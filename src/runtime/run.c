/* fpjit_run and fpjit_call check the arguments, and hand them to the kernel's back end. */
#include "runtime/run.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "ir/arithmetic.h"
#include "runtime/context.h"
#include "runtime/device.h"
#include "runtime/piece.h"

#include <inttypes.h>

/* A plane of this size would push more out of the caches than anyone would find there later. */
enum { SMALLEST_BYPASSING_PLANE = 8 << 20 };

static const node *port_of(const fpjit_kernel *kernel, int storage_index)
{
    int inputs = kernel->passes.input_count;
    return &kernel->graph
                ->nodes[storage_index < inputs
                            ? graph_port(kernel->graph, FPJIT_PORT_INPUT, (size_t)storage_index)
                            : graph_port(kernel->graph, FPJIT_PORT_OUTPUT,
                                         (size_t)(storage_index - inputs))];
}

fpjit_status run_blame_port(const fpjit_kernel *kernel, int storage_index, fpjit_status status,
                            fpjit_error *error)
{
    if (status != FPJIT_OK) {
        const node *port = port_of(kernel, storage_index);
        error_prefix(error, "%s '%s'", graph_ops[port->op].word, port->name);
    }
    return status;
}

static fpjit_status check_exactness(const fpjit_kernel *kernel, const extent *shapes,
                                    fpjit_error *error)
{
    for (size_t i = 0; i < kernel->product_count; i++) {
        const struct product_facts *p = &kernel->products[i];
        int64_t run = min64(frame_shape(&p->a, shapes).columns, p->run);
        if (run > p->longest_run)
            return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                        "gemm: %" PRId64 " products of such wide integers could pass 2^53 and not "
                        "add exactly (the limit is %" PRId64
                        "); cast an operand to f64 to accept rounding",
                        run, p->longest_run);
    }
    return FPJIT_OK;
}

static fpjit_status read_batch(const fpjit_kernel *kernel, const fpjit_batch *given,
                               fpjit_batch *ours, fpjit_error *error)
{
    *ours = (fpjit_batch){.count = 1};
    if (!given)
        return FPJIT_OK;
    if (!kernel->takes_batches)
        return FAIL_ARGUMENT(error,
                             "the kernel was not prepared for a batch; pass one to fpjit_prepare");
    return batch_read(given, ours, error);
}

static fpjit_status read_shapes(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                                fpjit_arguments *ours, fpjit_batch *batch, extent *shapes,
                                fpjit_error *error)
{
    REQUIRE(kernel, error);
    REQUIRE(arguments, error);
    TRY(sized_read(ours, sizeof *ours, arguments, "fpjit_arguments", error));
    TRY(tensors_check_count(kernel->graph, FPJIT_PORT_INPUT, ours->inputs, ours->input_count,
                            error));
    TRY(read_batch(kernel, ours->batch, batch, error));
    for (fpjit_value v = 1, i = 0; i < ours->input_count; v++) {
        if (kernel->graph->nodes[v].op != OP_INPUT)
            continue;
        fpjit_tensor input;
        TRY(run_blame_port(kernel, (int)i, tensors_read(ours->inputs, i, &input, error), error));
        shapes[v] = batch->inputs ? window_shape(&batch->inputs[i], &input) : tensor_shape(&input);
        TRY(run_blame_port(kernel, (int)i, shape_check(shapes[v], error), error));
        i++;
    }
    TRY(graph_shapes(kernel->graph, shapes, error));
    return check_exactness(kernel, shapes, error);
}

static int64_t place_plane(extent shape, int bits, bool flipped, int64_t row_step, uintptr_t base,
                           int64_t used, view *placed)
{
    shape = extent_flipped(shape, flipped);
    int64_t bytes = min64(dense_view(shape, bits, placed), LARGEST_PLANE_BYTES);
    if (bytes == 0) {
        *placed = view_of_zeros(bits);
        return used;
    }
    if (placed->strides.rows > 8 * row_step && bytes < LARGEST_PLANE_BYTES) {
        placed->strides.rows = round_up(placed->strides.rows, 8 * row_step);
        bytes = placed->strides.rows / 8 * shape.rows;
    }
    *placed = view_flipped(*placed, flipped);
    placed->address = base + (uintptr_t)used;
    return min64(used + round_up(bytes, WORKSPACE_ALIGNMENT), LARGEST_PLANE_BYTES);
}

int64_t storage_place(const storage *s, const extent *shapes, int64_t row_step, uintptr_t base,
                      int64_t used, view planes[PARTS])
{
    extent shape = frame_shape(&s->frame, shapes);
    for (part which = PART_CODES; (int)which < BUILT_IN_PARTS; which++) {
        /* Grids are used an entry at a time. */
        int64_t step = which == PART_CODES && !s->layout.unpacked ? row_step : 1;
        if (spec_has_part(&s->type, which))
            used = place_plane(extent_grid(shape, spec_part_block(&s->type, which)),
                               storage_part_bits(s, which), s->layout.flipped, step, base, used,
                               &planes[which]);
    }
    return used;
}

static fpjit_status measure_workspace(const fpjit_kernel *kernel, const extent *shapes,
                                      int64_t count, workspace_needs *needs, fpjit_error *error)
{
    *needs = kernel->back_end->measure(kernel, shapes, count);
    if (needs->bytes >= LARGEST_PLANE_BYTES)
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "these shapes need more workspace than any machine has");
    return FPJIT_OK;
}

fpjit_status fpjit_kernel_output_shape(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                                       size_t output, int64_t *rows, int64_t *columns,
                                       fpjit_error *error)
{
    REQUIRE(rows, error);
    REQUIRE(columns, error);
    fpjit_arguments ours;
    extent shapes[MOST_NODES];
    TRY(read_shapes(kernel, arguments, &ours, &(fpjit_batch){0}, shapes, error));
    fpjit_value port = graph_port(kernel->graph, FPJIT_PORT_OUTPUT, output);
    if (!port)
        return FAIL_ARGUMENT(error, "the graph has no output %zu", output);
    *rows = shapes[port].rows;
    *columns = shapes[port].columns;
    return FPJIT_OK;
}

fpjit_status fpjit_kernel_workspace(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                                    size_t *bytes, fpjit_error *error)
{
    REQUIRE(bytes, error);
    fpjit_arguments ours;
    extent shapes[MOST_NODES];
    workspace_needs needs;
    fpjit_batch batch;
    TRY(read_shapes(kernel, arguments, &ours, &batch, shapes, error));
    TRY(measure_workspace(kernel, shapes, batch.count, &needs, error));
    *bytes = (size_t)needs.bytes;
    return FPJIT_OK;
}

/* An input that spreads over another operand is read with a stride of 0. */
static fpjit_status stretch(const storage *s, extent given, extent wanted, bound_tensor *bound,
                            fpjit_error *error)
{
    bool down = given.rows != wanted.rows, along = given.columns != wanted.columns;
    bool is_packed_that_way = (s->layout.flipped ? down : along) && storage_code_bits(s) % 8 != 0;
    if (is_packed_that_way || s->layout.prepacked || s->type.written)
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "it is packed, so it spreads over another operand only if it is declared 'per "
                    "row', 'per col' or 'per tensor'");
    for (bound_plane *plane = bound->planes; plane < bound->planes + bound->count; plane++) {
        extent strides = plane_is_empty(plane) ? (extent){0} : plane->view.strides;
        plane->view.strides = (extent){down ? 0 : strides.rows, along ? 0 : strides.columns};
    }
    return FPJIT_OK;
}

/* NULL unless the run is a batch. */
static const fpjit_window *window_of(const bound_run *run, int index)
{
    int inputs = run->kernel->passes.input_count;
    return !run->batch.inputs ? NULL
           : index < inputs   ? &run->batch.inputs[index]
                              : &run->batch.outputs[index - inputs];
}

/* A member that wrote over some would send later ones anywhere. */
static bool writes_indexes(const bound_run *run, uintptr_t start, uintptr_t end, int input)
{
    const fpjit_window *window = window_of(run, input);
    return window && window->indexes && start < (uintptr_t)(window->indexes + run->batch.count) &&
           (uintptr_t)window->indexes < end;
}

static fpjit_status bind_port(bound_run *run, int index, bool takes_host, fpjit_error *error)
{
    const fpjit_kernel *kernel = run->kernel;
    const fpjit_arguments *arguments = &run->arguments;
    bound_tensor *bound = &run->ports[index];
    const storage *expected = &kernel->passes.storages[index];
    bool writes = index >= kernel->passes.input_count;
    fpjit_tensor tensor;
    TRY(tensors_read(writes ? arguments->outputs : arguments->inputs,
                     (size_t)(writes ? index - kernel->passes.input_count : index), &tensor,
                     error));
    const fpjit_window *window = window_of(run, index);
    extent given = window ? window_shape(window, &tensor) : tensor_shape(&tensor),
           wanted = frame_shape(&expected->frame, run->shapes);
    if (writes && !extent_equal(given, wanted))
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "it is %" PRId64 "x%" PRId64 ", but the result is %" PRId64 "x%" PRId64,
                    given.rows, given.columns, wanted.rows, wanted.columns);
    bound->planes = index ? bound[-1].planes + bound[-1].count : run->planes;
    TRY(tensor_bind(&tensor, expected, writes, bound, error));
    if (window)
        TRY(window_bind(window, &tensor, run->batch.count, writes, kernel->product_count > 0, bound,
                        error));
    if (!extent_equal(given, wanted))
        TRY(stretch(expected, given, wanted, bound, error));
    if (!device_equal(tensor.device, kernel->device) &&
        !(takes_host && bound->is_on_host && !expected->layout.prepacked))
        return FAIL_ARGUMENT(error, "it is on %s, but the kernel is on %s",
                             device_spell(tensor.device).text, device_spell(kernel->device).text);
    bound_plane *planes = bound->planes;
    planes->view.bypasses_cache = planes->end - planes->start >= SMALLEST_BYPASSING_PLANE;

    uintptr_t start = (uintptr_t)arguments->workspace;
    bound_plane workspace = {.start = start, .end = start + arguments->workspace_bytes};
    if (writes_indexes(run, workspace.start, workspace.end, index))
        return FAIL(error, FPJIT_ERROR_BUFFER, "its indexes overlap the workspace");
    for (int i = 0; i < bound->count; i++) {
        if (plane_is_empty(&planes[i]))
            continue;
        if (planes_overlap(&planes[i], &workspace))
            return FAIL(error, FPJIT_ERROR_BUFFER, "it overlaps the workspace");
        for (int k = 0; writes && k < i; k++)
            if (planes_overlap(&planes[k], &planes[i]))
                return FAIL(error, FPJIT_ERROR_BUFFER, "its %s and its %s overlap",
                            spec_part_name(&expected->type, (part)k),
                            spec_part_name(&expected->type, (part)i));
    }
    return FPJIT_OK;
}

static bool move_alike(const fpjit_window *a, const fpjit_window *b)
{
    return !a || (a->row_step == b->row_step && a->column_step == b->column_step &&
                  a->indexes == b->indexes);
}

static fpjit_status check_overlap(bound_run *run, int output, int other, fpjit_error *error)
{
    const fpjit_kernel *kernel = run->kernel;
    bound_tensor *ports = run->ports;
    const pass_list *p = &kernel->passes;
    bound_tensor *a = &ports[output];
    const bound_tensor *b = &ports[other];
    bool overlaps = false, is_same = move_alike(window_of(run, output), window_of(run, other));
    for (int i = 0; i < a->count; i++) {
        if (writes_indexes(run, a->planes[i].start, a->planes[i].end, other))
            return FAIL(error, FPJIT_ERROR_BUFFER, "it overlaps the batch's indexes");
        for (int k = 0; k < b->count && !plane_is_empty(&a->planes[i]); k++) {
            if (plane_is_empty(&b->planes[k]) || !planes_overlap(&a->planes[i], &b->planes[k]))
                continue;
            overlaps = true;
            is_same = is_same && i == k && planes_coincide(&a->planes[i], &b->planes[k]) &&
                      extent_equal(spec_part_block(&p->storages[output].type, (part)i),
                                   spec_part_block(&p->storages[other].type, (part)i));
        }
    }
    if (!overlaps)
        return FPJIT_OK;
    if (is_same && other < p->input_count &&
        passes_allow_in_place(p, other, output - p->input_count)) {
        a->planes[PART_CODES].view.bypasses_cache = false;
        return FPJIT_OK;
    }
    const node *port = port_of(kernel, other);
    return FAIL(
        error, FPJIT_ERROR_BUFFER, "it overlaps %s '%s'%s", graph_ops[port->op].word, port->name,
        is_same && other < p->input_count ? ", which this graph cannot overwrite in place" : "");
}

static fpjit_status bind_ports(bound_run *run, bool takes_host, fpjit_error *error)
{
    const fpjit_kernel *kernel = run->kernel;
    const pass_list *p = &kernel->passes;
    TRY(tensors_check_count(kernel->graph, FPJIT_PORT_OUTPUT, run->arguments.outputs,
                            run->arguments.output_count, error));
    for (int i = 0; i < p->input_count + p->output_count; i++) {
        TRY(run_blame_port(kernel, i, bind_port(run, i, takes_host, error), error));
        for (int other = 0; i >= p->input_count && other < i; other++)
            TRY(run_blame_port(kernel, i, check_overlap(run, i, other, error), error));
    }
    return FPJIT_OK;
}

static fpjit_status read_words(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                               uint32_t *words, fpjit_error *error)
{
    size_t wanted = kernel->graph->port_counts[FPJIT_PORT_PARAMETER];
    const double *wide = arguments->parameters_f64;
    size_t given = arguments->parameters || wide ? arguments->parameter_count : 0;
    if (arguments->parameters && wide)
        return FAIL_ARGUMENT(error, "give parameters or parameters_f64, but not both");
    if (given != wanted)
        return FAIL_ARGUMENT(error, "the graph's parameters number %zu, but %zu were given", wanted,
                             given);
    if (kernel->needs_seed && !arguments->seed)
        return FAIL_ARGUMENT(error, "stochastic rounding needs a seed");
    uint64_t keys = arguments->seed ? draw_keys(*arguments->seed) : 0;
    words[WORD_KEY_LOW] = (uint32_t)keys;
    words[WORD_KEY_HIGH] = (uint32_t)(keys >> 32);
    for (uint32_t i = 0; i < given; i++) {
        uint32_t *own = words + parameter_word(i);
        uint64_t bits = bits_of_double(wide ? wide[i] : float_widened(arguments->parameters[i]));
        own[PARAMETER_F32] =
            bits_of_float(wide ? double_narrowed(wide[i]) : arguments->parameters[i]);
        own[PARAMETER_LOW] = (uint32_t)bits;
        own[PARAMETER_HIGH] = (uint32_t)(bits >> 32);
    }
    return FPJIT_OK;
}

/* Each member's draws go on from those of the one before. */
static fpjit_status count_draws(bound_run *run, fpjit_error *error)
{
    const fpjit_graph *graph = run->kernel->expanded;
    int64_t most = 0;
    for (fpjit_value v = 1; v < graph->count && run->kernel->needs_seed && run->batch.count > 1;
         v++) {
        extent shape = frame_shape(&graph->frames[v], run->shapes);
        most =
            node_is_stochastic(&graph->nodes[v]) ? max64(most, shape.rows * shape.columns) : most;
    }
    run->draws = (uint32_t)most;
    if (saturating_multiply(most, run->batch.count) > INT64_C(1) << 32)
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "a batch that rounds stochastically has at most 2^32 results");
    return FPJIT_OK;
}

fpjit_status run_bind(const fpjit_kernel *kernel, const fpjit_arguments *arguments, bool takes_host,
                      bound_run *run, fpjit_error *error)
{
    run->kernel = kernel;
    TRY(read_shapes(kernel, arguments, &run->arguments, &run->batch, run->shapes, error));
    TRY(count_draws(run, error));
    TRY(read_words(kernel, &run->arguments, run->words, error));
    TRY(bind_ports(run, takes_host, error));
    return measure_workspace(kernel, run->shapes, run->batch.count, &run->needs, error);
}

fpjit_status run_check_workspace(const bound_run *run, fpjit_error *error)
{
    size_t given = run->arguments.workspace ? run->arguments.workspace_bytes : 0;
    if (given >= (size_t)run->needs.bytes)
        return FPJIT_OK;
    return FAIL(error, FPJIT_ERROR_BUFFER,
                "the workspace is too small: these shapes need %" PRId64 " bytes, but it has %zu",
                run->needs.bytes, given);
}

fpjit_status fpjit_run(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                       fpjit_error *error)
{
    bound_run run;
    TRY(run_bind(kernel, arguments, false, &run, error));
    TRY(run_check_workspace(&run, error));
    return kernel->back_end->run(&run, error);
}

fpjit_status run_call(fpjit_context *context, bound_run *run, fpjit_error *error)
{
    if (run->arguments.workspace)
        TRY(run_check_workspace(run, error));
    return run->kernel->back_end->call(context, run, error);
}

fpjit_status fpjit_call(fpjit_context *context, const fpjit_kernel *kernel,
                        const fpjit_arguments *arguments, fpjit_error *error)
{
    REQUIRE(context, error);
    bound_run run;
    TRY(run_bind(kernel, arguments, kernel && device_equal(context->device, kernel->device), &run,
                 error));
    return run_call(context, &run, error);
}
