/* fpjit_run: checks the arguments, lays out the workspace, and runs the program's steps.
 *
 * The workspace holds the views of all planes, then the stored values, then each thread's scratch.
 */
#include "base/numbers.h"
#include "ir/arithmetic.h"
#include "runtime/sweep.h"
#include "runtime/tensor.h"

#include <inttypes.h>

/* A plane of this size would push more out of the caches than anyone would find there later. */
enum { SMALLEST_BYPASSING_PLANE = 8 << 20 };

typedef struct workspace_layout {
    int64_t scratch_start, scratch_bytes, total;
} workspace_layout;

static fpjit_status blame_port(const fpjit_kernel *kernel, int storage_index, fpjit_status status,
                               fpjit_error *error)
{
    if (status != FPJIT_OK) {
        const node *port = &kernel->graph.nodes[kernel->plan.storages[storage_index].value];
        error_prefix(error, "%s '%s'", graph_ops[port->op].word, port->name);
    }
    return status;
}

static fpjit_status check_exactness(const fpjit_kernel *kernel, const extent *shapes,
                                    fpjit_error *error)
{
    for (int i = 0; i < kernel->program.step_count; i++) {
        const gemm_work *gemm = kernel->program.steps[i].gemm;
        if (!gemm)
            continue;
        int64_t run = min64(shapes[gemm->node->operands[GEMM_A]].columns,
                            min64(gemm->numerics.runs[GEMM_A], gemm->numerics.runs[GEMM_B]));
        if (run > gemm->numerics.longest_run)
            return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                        "gemm: %" PRId64 " products of such wide integers could pass 2^53 and not "
                        "add exactly (the limit is %" PRId64
                        "); cast an operand to f64 to accept rounding",
                        run, gemm->numerics.longest_run);
    }
    return FPJIT_OK;
}

static fpjit_status read_shapes(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                                fpjit_arguments *ours, extent *shapes, fpjit_error *error)
{
    REQUIRE(kernel, error);
    REQUIRE(arguments, error);
    TRY(sized_read(ours, sizeof *ours, arguments, "fpjit_arguments", error));
    TRY(tensors_check_count(&kernel->graph, FPJIT_PORT_INPUT, ours->inputs, ours->input_count,
                            error));
    for (int i = 0; i < kernel->plan.input_count; i++) {
        fpjit_tensor input;
        TRY(blame_port(kernel, i, tensors_read(ours->inputs, (size_t)i, &input, error), error));
        shapes[kernel->plan.storages[i].value] = tensor_shape(&input);
    }
    TRY(graph_shapes(&kernel->graph, shapes, error));
    return check_exactness(kernel, shapes, error);
}

static int64_t place_plane(extent shape, int bits, bool flipped, uintptr_t base, int64_t used,
                           view *placed)
{
    int64_t bytes = dense_view(extent_flipped(shape, flipped), bits, placed);
    *placed = view_flipped(*placed, flipped);
    placed->address = base + (uintptr_t)used;
    return min64(saturating_add(used, round_up(min64(bytes, LARGEST_PLANE_BYTES), CACHE_LINE)),
                 LARGEST_PLANE_BYTES);
}

/* With `planes` NULL, it only measures. */
static int64_t place_stored_values(const plan *p, const extent *shapes, view *planes)
{
    int64_t used = round_up(plane_of_codes(p->storage_count) * (int64_t)sizeof(view), CACHE_LINE);
    for (int i = p->input_count + p->output_count; i < p->storage_count; i++) {
        const storage *s = &p->storages[i];
        extent shape = shapes[s->value];
        view codes, scales = {0};
        int64_t start = used;
        used = place_plane(shape, storage_code_bits(s), s->layout.flipped, (uintptr_t)planes, used,
                           &codes);
        if (planes && s->holds_keys)
            memset((void *)codes.address, 0, (size_t)(used - start));
        if (s->type.scaled)
            used =
                place_plane(extent_grid(shape, s->type.block), container_bits(s->type.scale.bits),
                            s->layout.flipped, (uintptr_t)planes, used, &scales);
        if (planes) {
            planes[plane_of_codes(i)] =
                shape.rows && shape.columns ? codes : view_of_zeros(codes.bits);
            planes[plane_of_scales(i)] =
                shape.rows && shape.columns ? scales : view_of_zeros(scales.bits);
        }
    }
    return used;
}

static fpjit_status lay_out_workspace(const fpjit_kernel *kernel, const extent *shapes,
                                      workspace_layout *out, fpjit_error *error)
{
    *out = (workspace_layout){.scratch_start = place_stored_values(&kernel->plan, shapes, NULL)};
    if (out->scratch_start >= LARGEST_PLANE_BYTES)
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "these shapes need more workspace than any machine has");
    int threads = 1;
    for (int i = 0; i < kernel->program.step_count; i++) {
        const cpu_step *step = &kernel->program.steps[i];
        step_needs needs = step->gemm ? gemm_needs(kernel, step, shapes)
                                      : sweep_needs(kernel, step->sweep, shapes);
        out->scratch_bytes = max64(out->scratch_bytes, needs.bytes);
        threads = (int)max64(threads, needs.threads);
    }
    /* The last line lets the start be aligned. */
    out->total = saturating_add(saturating_multiply(threads, out->scratch_bytes),
                                out->scratch_start + CACHE_LINE);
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
    TRY(read_shapes(kernel, arguments, &ours, shapes, error));
    fpjit_value port = graph_port(&kernel->graph, FPJIT_PORT_OUTPUT, output);
    if (!port)
        return FAIL(error, FPJIT_ERROR_ARGUMENT, "the graph has no output %zu", output);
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
    workspace_layout needed;
    TRY(read_shapes(kernel, arguments, &ours, shapes, error));
    TRY(lay_out_workspace(kernel, shapes, &needed, error));
    *bytes = (size_t)needed.total;
    return FPJIT_OK;
}

static fpjit_status bind_port(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                              const extent *shapes, int index, bound_tensor *bound,
                              fpjit_error *error)
{
    const storage *expected = &kernel->plan.storages[index];
    bool writes = index >= kernel->plan.input_count;
    fpjit_tensor tensor;
    TRY(tensors_read(writes ? arguments->outputs : arguments->inputs,
                     (size_t)(writes ? index - kernel->plan.input_count : index), &tensor, error));
    extent given = tensor_shape(&tensor), wanted = shapes[expected->value];
    if (!extent_equal(given, wanted))
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "it is %" PRId64 "x%" PRId64 ", but the result is %" PRId64 "x%" PRId64,
                    given.rows, given.columns, wanted.rows, wanted.columns);
    TRY(tensor_bind(&tensor, expected, writes, bound, error));
    bound->codes.view.bypasses_cache =
        bound->codes.end - bound->codes.start >= SMALLEST_BYPASSING_PLANE;

    uintptr_t start = (uintptr_t)arguments->workspace;
    bound_plane workspace = {.start = start, .end = start + arguments->workspace_bytes};
    if (planes_overlap(&bound->codes, &workspace) || planes_overlap(&bound->scales, &workspace))
        return FAIL(error, FPJIT_ERROR_BUFFER, "it overlaps the workspace");
    if (writes && planes_overlap(&bound->codes, &bound->scales))
        return FAIL(error, FPJIT_ERROR_BUFFER, "its codes and its scales overlap");
    return FPJIT_OK;
}

static fpjit_status check_overlap(const fpjit_kernel *kernel, bound_tensor *ports, int output,
                                  int other, fpjit_error *error)
{
    const plan *p = &kernel->plan;
    bound_tensor *a = &ports[output];
    const bound_tensor *b = &ports[other];
    bool codes = planes_overlap(&a->codes, &b->codes),
         scales = planes_overlap(&a->scales, &b->scales);
    bool crossed = planes_overlap(&a->codes, &b->scales) || planes_overlap(&a->scales, &b->codes);
    if (!codes && !scales && !crossed)
        return FPJIT_OK;

    bool is_same =
        !crossed && (!codes || planes_coincide(&a->codes, &b->codes)) &&
        (!scales || (planes_coincide(&a->scales, &b->scales) &&
                     extent_equal(p->storages[output].type.block, p->storages[other].type.block)));
    if (is_same && other < p->input_count &&
        plan_allows_in_place(p, other, output - p->input_count)) {
        a->codes.view.bypasses_cache = false;
        return FPJIT_OK;
    }
    const node *port = &kernel->graph.nodes[p->storages[other].value];
    return FAIL(
        error, FPJIT_ERROR_BUFFER, "it overlaps %s '%s'%s", graph_ops[port->op].word, port->name,
        is_same && other < p->input_count ? ", which this graph cannot overwrite in place" : "");
}

static fpjit_status bind_ports(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                               const extent *shapes, bound_tensor *ports, fpjit_error *error)
{
    const plan *p = &kernel->plan;
    TRY(tensors_check_count(&kernel->graph, FPJIT_PORT_OUTPUT, arguments->outputs,
                            arguments->output_count, error));
    for (int i = 0; i < p->input_count + p->output_count; i++) {
        TRY(blame_port(kernel, i, bind_port(kernel, arguments, shapes, i, &ports[i], error),
                       error));
        for (int other = 0; i >= p->input_count && other < i; other++)
            TRY(blame_port(kernel, i, check_overlap(kernel, ports, i, other, error), error));
    }
    return FPJIT_OK;
}

static fpjit_status read_words(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                               uint32_t *words, fpjit_error *error)
{
    size_t wanted = kernel->graph.port_counts[FPJIT_PORT_PARAMETER];
    size_t given = arguments->parameters ? arguments->parameter_count : 0;
    if (given != wanted)
        return FAIL(error, FPJIT_ERROR_ARGUMENT,
                    "the graph's parameters number %zu, but %zu were given", wanted, given);
    if (kernel->needs_seed && !arguments->seed)
        return FAIL(error, FPJIT_ERROR_ARGUMENT, "stochastic rounding needs a seed");
    uint64_t keys = arguments->seed ? draw_keys(*arguments->seed) : 0;
    words[WORD_KEY_LOW] = (uint32_t)keys;
    words[WORD_KEY_HIGH] = (uint32_t)(keys >> 32);
    if (given)
        memcpy(words + WORD_PARAMETERS, arguments->parameters, given * sizeof(float));
    return FPJIT_OK;
}

fpjit_status fpjit_run(const fpjit_kernel *kernel, const fpjit_arguments *arguments,
                       fpjit_error *error)
{
    fpjit_arguments ours;
    extent shapes[MOST_NODES];
    bound_tensor ports[2 * MOST_PORTS];
    uint32_t words[WORD_PARAMETERS + MOST_PORTS];
    workspace_layout needed;
    TRY(read_shapes(kernel, arguments, &ours, shapes, error));
    TRY(read_words(kernel, &ours, words, error));
    TRY(bind_ports(kernel, &ours, shapes, ports, error));
    TRY(lay_out_workspace(kernel, shapes, &needed, error));
    if (!ours.workspace || ours.workspace_bytes < (size_t)needed.total)
        return FAIL(error, FPJIT_ERROR_BUFFER,
                    "the workspace is too small: these shapes need %" PRId64
                    " bytes, but it has %zu",
                    needed.total, ours.workspace ? ours.workspace_bytes : 0);

    char *start = (char *)ours.workspace + (-(uintptr_t)ours.workspace & (CACHE_LINE - 1));
    view *planes = (view *)start;
    for (int i = 0; i < kernel->plan.input_count + kernel->plan.output_count; i++) {
        planes[plane_of_codes(i)] = ports[i].codes.view;
        planes[plane_of_scales(i)] = ports[i].scales.view;
    }
    place_stored_values(&kernel->plan, shapes, planes);

    execution run = {
        kernel, shapes, planes, words, start + needed.scratch_start, needed.scratch_bytes};
    for (int i = 0; i < kernel->program.step_count; i++) {
        const cpu_step *step = &kernel->program.steps[i];
        if (step->gemm)
            gemm_run(&run, step);
        else
            sweep_run(&run, step->sweep);
    }
    return FPJIT_OK;
}
