/* A member's workspace holds the views of all planes, then the stored values, then each thread's
 * scratch, and then their blocks of totals. */
#include "runtime/cpu/steps.h"

#include "runtime/context.h"
#include "runtime/cpu/nest.h"
#include "runtime/piece.h"

enum {
    STEP_WORK = THREAD_WORK / 4, /* What setting up a step costs. */
    MEMBERS_A_THREAD = 4 /* With so many, threads that take whole ones end about together. */
};

/* With `planes` NULL, it only measures. */
static int64_t place_stored_values(const pass_list *p, const extent *shapes, view *planes)
{
    int64_t used = round_up(plane_of_codes(p->storage_count) * (int64_t)sizeof(view), CACHE_LINE);
    for (int i = p->input_count + p->output_count; i < p->storage_count; i++) {
        const storage *s = &p->storages[i];
        view unused[PARTS], *placed = planes ? planes + plane_of_codes(i) : unused;
        int64_t start = used;
        used = storage_place(s, shapes, 1, (uintptr_t)planes, used, placed);
        if (planes && s->holds_keys)
            memset((char *)planes + start, 0, (size_t)(used - start));
    }
    return used;
}

workspace_needs steps_measure(const fpjit_kernel *kernel, const extent *shapes, int64_t members)
{
    int64_t stored = place_stored_values(&kernel->passes, shapes, NULL), work = 0;
    if (stored >= LARGEST_PLANE_BYTES)
        return (workspace_needs){stored};
    const cpu_program *program = &cpu_state(kernel)->program;
    int all = pool_threads(kernel->threads);
    step_needs most = {0};
    bool shares = false;
    for (const cpu_step *s = program->steps; s < program->steps + program->step_count; s++) {
        step_needs own = s->gemm ? gemm_needs(s, shapes, all) : nest_needs(s->loop_nest, shapes);
        most = (step_needs){max64(most.bytes, own.bytes), max64(most.block_bytes, own.block_bytes),
                            max64(most.all_blocks_bytes, own.all_blocks_bytes),
                            max64(most.work, own.work)};
        work = saturating_add(work, own.work + STEP_WORK);
        shares = shares || (s->gemm && s->gemm->shares_a_with_next);
    }
    int together = threads_for(most.work, all);
    if (shares)
        most.all_blocks_bytes = together * most.block_bytes;
    int apart = (int)min64(members, threads_for(saturating_multiply(work, members), all));
    int64_t member_bytes = stored + most.bytes + most.block_bytes;
    int64_t bytes = max64(
        saturating_add(saturating_multiply(together, most.bytes), stored + most.all_blocks_bytes),
        saturating_multiply(apart, member_bytes));
    /* The last line lets the start be aligned. */
    workspace_needs needs = {saturating_add(bytes, CACHE_LINE), most.bytes, together};
    if (apart > 1 &&
        (together == 1 || members % all == 0 || members >= (int64_t)MEMBERS_A_THREAD * all)) {
        needs.threads = apart;
        needs.member_bytes = member_bytes;
    }
    return needs;
}

static void find_planes(const bound_run *bound, int64_t member, view *planes)
{
    const pass_list *p = &bound->kernel->passes;
    for (int i = 0; i < p->input_count + p->output_count; i++) {
        const bound_tensor *port = &bound->ports[i];
        for (part which = PART_CODES; (int)which < port->count; which++) {
            if (!spec_has_part(&p->storages[i].type, which))
                continue;
            const bound_plane *plane = &port->planes[which];
            view *own = &planes[plane_of_part(i, which)];
            *own = !bound->batch.inputs
                       ? plane->view
                       : plane_of_matrix(plane, port->indexes ? port->indexes[member] : member);
            own->has_special = own->strips && own->bits == 8 && !plane_is_empty(plane) &&
                               *(const char *)plane->start;
        }
    }
}

static void run_member(const bound_run *bound, int64_t member, char *workspace, int threads)
{
    const fpjit_kernel *kernel = bound->kernel;
    view *planes = (view *)workspace;
    find_planes(bound, member, planes);
    char *scratch = workspace + place_stored_values(&kernel->passes, bound->shapes, planes);
    execution run = {kernel,
                     bound->shapes,
                     planes,
                     bound->words,
                     threads,
                     scratch,
                     bound->needs.thread_bytes,
                     scratch + threads * bound->needs.thread_bytes};
    uint32_t words[MOST_WORDS];
    if (bound->draws) {
        run.words = memcpy(words, bound->words, sizeof words);
        /* A draw adds this key to the low half of its index. */
        words[WORD_KEY_LOW] += (uint32_t)member * bound->draws;
    }
    const cpu_program *program = &cpu_state(kernel)->program;
    for (const cpu_step *s = program->steps; s < program->steps + program->step_count;) {
        if (s->gemm)
            s += gemm_run(&run, s);
        else
            nest_run(&run, s++->loop_nest);
    }
}

typedef struct shared_members {
    const bound_run *bound;
    char *workspace;
    _Atomic int64_t next;
} shared_members;

static void take_members(void *argument, int thread)
{
    shared_members *shared = argument;
    const bound_run *bound = shared->bound;
    for (int64_t i = shared->next++; i < bound->batch.count; i = shared->next++)
        run_member(bound, i, shared->workspace + thread * bound->needs.member_bytes, 1);
}

fpjit_status steps_run(const bound_run *bound, fpjit_error *error)
{
    (void)error;
    char *workspace = bound->arguments.workspace;
    workspace += -(uintptr_t)workspace & (CACHE_LINE - 1);
    if (bound->needs.member_bytes)
        pool_run(bound->kernel->threads, bound->needs.threads, take_members,
                 &(shared_members){bound, workspace});
    for (int64_t i = 0; i < bound->batch.count && !bound->needs.member_bytes; i++)
        run_member(bound, i, workspace, bound->needs.threads);
    return FPJIT_OK;
}

fpjit_status steps_call(fpjit_context *context, bound_run *bound, fpjit_error *error)
{
    if (bound->arguments.workspace)
        return steps_run(bound, error);
    size_t bytes = (size_t)bound->needs.bytes;
    spare_workspace workspace = context_take_workspace(context, bytes);
    if (!workspace.memory)
        return FAIL(error, FPJIT_ERROR_MEMORY, "out of memory for a workspace of %zu bytes", bytes);
    bound->arguments.workspace = workspace.memory;
    fpjit_status status = steps_run(bound, error);
    context_return_workspace(context, workspace);
    return status;
}
