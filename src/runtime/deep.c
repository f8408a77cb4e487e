/* Fusion and lowering recurse along a graph, and callers are promised that a small stack will do.
 */
#include "runtime/kernel.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "ir/definition.h"

enum { DEEPEST_ON_ANY_STACK = 24, BYTES_A_NODE = 8 << 10, MOST_STEPS_A_TRIAL = 16 };

typedef struct deep_work {
    guarded_work *work;
    void *argument;
    fpjit_error *error;
    fpjit_status status;
} deep_work;

static void *work_aside(void *argument)
{
    deep_work *w = argument;
    library_float_mode host = library_float_mode_enter();
    w->status = arena_guard(w->work, w->argument, w->error);
    library_float_mode_leave(&host);
    return NULL;
}

/* A bound on the nodes that one expands to. A definition's are expanded both ways round. */
static int64_t count_expanded(const node *n)
{
    const definition *d = n->type.written;
    int64_t trials = n->target.searches ? 3 * SEARCHED_PEAKS : n->target.peak_count;
    return MOST_STEPS_A_TRIAL * (trials + 1) +
           (d ? 2 * (d->decoder->count + (d->encoder ? d->encoder->count : 0)) : 0);
}

fpjit_status compilation_guard(const compilation *job, guarded_work *work, void *argument,
                               fpjit_error *error)
{
    bool is_deep = job->graph->count > DEEPEST_ON_ANY_STACK;
    int64_t nodes = 0;
    for (const node *n = job->graph->nodes; n < job->graph->nodes + job->graph->count; n++) {
        is_deep = is_deep || n->type.written || node_compares_errors(n);
        nodes += count_expanded(n);
    }
    if (!is_deep)
        return arena_guard(work, argument, error);
    deep_work w = {work, argument, error};
    pthread_t thread;
    int failure = thread_start(&thread, (size_t)(BYTES_A_NODE * min64(nodes, MOST_EXPANDED_NODES)),
                               work_aside, &w);
    if (failure) {
        error_of_system(error, failure, "cannot start a thread to compile in");
        return FPJIT_ERROR_SYSTEM;
    }
    pthread_join(thread, NULL);
    return w.status;
}
