#include "ops/batch.h"

#include "base/numbers.h"
#include "ir/definition.h"
#include "ops/one_line.h"
#include "runtime/context.h"
#include "runtime/device.h"
#include "runtime/run.h"

#include <inttypes.h>

enum { SHARED_ELEMENTS = 1 << 14 }; /* Fewer results than this are not worth waking a thread. */

fpjit_status stack_check_blocks(const spec *type, int64_t rows, int64_t count, bool chooses,
                                fpjit_error *error)
{
    if (type->written && count > 1) {
        extent unit = extent_flipped(
            chooses ? type->written->encoder_unit : type->written->decoder_unit, type->is_turned);
        if (rows % unit.rows != 0)
            return FAIL(error, FPJIT_ERROR_SHAPE,
                        "the blocks of %s cross the batch's matrices, which have %" PRId64
                        " rows each",
                        type->written->name, rows);
    }
    if (!type->scaled || count == 1)
        return FPJIT_OK;
    bool is_one_block = type->block.rows == FPJIT_WHOLE && type->block.columns == FPJIT_WHOLE;
    if (chooses && type->has_tensor_scale)
        return FAIL(error, FPJIT_ERROR_SHAPE, "its tensor scale would cross the batch's matrices");
    if (rows % type->block.rows != 0 && (chooses || !is_one_block))
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "its blocks (block=%s) cross the batch's matrices, which have %" PRId64
                    " rows each",
                    block_spell(type->block).text, rows);
    return FPJIT_OK;
}

static fpjit_status cut_stack(stack *s, bool writes, fpjit_error *error)
{
    fpjit_tensor stored = s->first;
    stored.transposed = false;
    storage whole = {.type = tensor_type(&stored)};
    whole.layout = tensor_layout(&stored, &whole.type);
    if (whole.layout.prepacked && s->count > 1)
        return FAIL_ARGUMENT(error,
                             "it is prepacked, so it is one matrix that a batch can only share");
    if (stored.rows % s->count != 0)
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "its %" PRId64 " stored rows do not make %" PRId64 " equal matrices",
                    stored.rows, s->count);
    s->first.rows /= s->count;
    TRY(stack_check_blocks(&whole.type, s->first.rows, s->count, writes, error));
    memset(s->steps, 0, sizeof s->steps);
    s->whole.planes = s->planes;
    TRY(tensor_bind(&stored, &whole, writes, &s->whole, error));
    for (part which = PART_CODES; (int)which < s->whole.count; which++) {
        const bound_plane *plane = &s->whole.planes[which];
        s->steps[which] = plane_is_empty(plane) || s->count == 1 ||
                                  spec_part_block(&whole.type, which).rows == FPJIT_WHOLE
                              ? 0
                              : plane->shape.rows / s->count * plane->view.strides.rows / 8;
    }
    return FPJIT_OK;
}

fpjit_status stack_open(const fpjit_tensor *tensor, const char *name, int64_t count, bool writes,
                        stack *s, fpjit_error *error)
{
    s->name = name;
    s->count = count;
    TRY(tensor_read_named(tensor, name, &s->first, error));
    fpjit_status status = cut_stack(s, writes, error);
    if (status != FPJIT_OK)
        error_prefix(error, "%s", name);
    return status;
}

fpjit_status stacks_check_apart(const stack *written, const stack *read, fpjit_error *error)
{
    for (const bound_plane *a = written->whole.planes;
         a < written->whole.planes + written->whole.count; a++)
        for (const bound_plane *b = read->whole.planes; b < read->whole.planes + read->whole.count;
             b++)
            if (!plane_is_empty(a) && !plane_is_empty(b) && planes_overlap(a, b))
                return FAIL(error, FPJIT_ERROR_BUFFER, "%s overlaps %s", written->name, read->name);
    return FPJIT_OK;
}

typedef struct batch {
    fpjit_context *context;
    const fpjit_kernel *kernel;
    const fpjit_arguments *arguments;
    const stack *const *inputs, *output;
    int64_t elements; /* Of one result. */
    char *workspace;
    int64_t workspace_bytes; /* Of each thread. */
    _Atomic int64_t next;
} batch;

/* A run that is bound to one matrix of each stack. */
typedef struct batch_member {
    fpjit_tensor tensors[MOST_STACKS + 1];
    bound_run run;
} batch_member;

static fpjit_tensor matrix_of(const stack *s, int64_t index)
{
    fpjit_tensor one = s->first;
    for (part which = PART_CODES; (int)which < PARTS; which++)
        tensor_plane(&one, which)->offset += (size_t)(index * s->steps[which]);
    return one;
}

static fpjit_status bind_member(const batch *b, int64_t index, batch_member *m, fpjit_error *error)
{
    fpjit_arguments arguments = *b->arguments;
    for (size_t i = 0; i < arguments.input_count; i++)
        m->tensors[i] = matrix_of(b->inputs[i], index);
    m->tensors[MOST_STACKS] = matrix_of(b->output, index);
    arguments.inputs = m->tensors;
    arguments.outputs = m->tensors + MOST_STACKS;
    TRY(run_bind(b->kernel, &arguments, device_equal(b->context->device, b->kernel->device),
                 &m->run, error));
    /* A draw adds this key to the low half of its index. */
    m->run.words[WORD_KEY_LOW] += (uint32_t)(index * b->elements);
    return FPJIT_OK;
}

/* Whatever binds for the first matrix binds for all, and the CPU's runs cannot fail. */
static void batch_task(void *argument, int thread)
{
    batch *b = argument;
    batch_member m;
    for (int64_t i = b->next++; i < b->output->count && bind_member(b, i, &m, NULL) == FPJIT_OK;
         i = b->next++) {
        m.run.arguments.workspace = b->workspace + thread * b->workspace_bytes;
        b->kernel->back_end->run(&m.run, NULL);
    }
}

static fpjit_status share_matrices(batch *b, int threads, fpjit_error *error)
{
    size_t bytes = (size_t)saturating_multiply(b->workspace_bytes, threads);
    spare_workspace workspace = context_take_workspace(b->context, bytes);
    if (!workspace.memory)
        return FAIL(error, FPJIT_ERROR_MEMORY, "out of memory for a workspace of %zu bytes", bytes);
    b->workspace = workspace.memory;
    pool_run(b->kernel->threads, threads, batch_task, b);
    context_return_workspace(b->context, workspace);
    return FPJIT_OK;
}

/* These two are not inlined, so that a stack never holds two members, which are large. */
__attribute__((noinline)) static fpjit_status find_needs(const batch *b, workspace_needs *needs,
                                                         fpjit_error *error)
{
    batch_member m;
    TRY(bind_member(b, 0, &m, error));
    *needs = m.run.needs;
    return FPJIT_OK;
}

__attribute__((noinline)) static fpjit_status run_in_turn(const batch *b, fpjit_error *error)
{
    batch_member m;
    for (int64_t i = 0; i < b->output->count; i++) {
        TRY(bind_member(b, i, &m, error));
        TRY(run_call(b->context, &m.run, error));
    }
    return FPJIT_OK;
}

fpjit_status batch_run(fpjit_context *context, const fpjit_kernel *kernel,
                       const fpjit_arguments *arguments, const stack *const *inputs,
                       const stack *output, fpjit_error *error)
{
    batch b = {context, kernel, arguments,
               inputs,  output, output->first.rows * output->first.columns};
    if (kernel->needs_seed && b.elements * output->count > INT64_C(1) << 32)
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "a batch that rounds stochastically has at most 2^32 results");
    workspace_needs needs;
    TRY(find_needs(&b, &needs, error));
    if (b.elements == 0)
        return FPJIT_OK;
    /* Products that are too small to share go to a thread each. */
    if (kernel->threads && needs.threads == 1) {
        int64_t work = saturating_multiply(b.elements * output->count,
                                           1 + tensor_shape(&inputs[0]->first).columns / 32);
        b.workspace_bytes = needs.bytes;
        int64_t threads = min64(min64(output->count, pool_threads(kernel->threads)),
                                divide_up(work, SHARED_ELEMENTS));
        return share_matrices(&b, (int)threads, error);
    }
    return run_in_turn(&b, error);
}
