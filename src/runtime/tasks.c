/* fpjit_run_tasks: the host's own work, on a context's threads. */
#include "base/numbers.h"
#include "runtime/context.h"

#include <stdatomic.h>

typedef struct host_tasks {
    fpjit_host_task *task;
    void *argument;
    uint64_t count;
    _Atomic uint64_t next;
} host_tasks;

static void take_tasks(void *argument, int thread)
{
    host_tasks *all = argument;
    for (uint64_t i = all->next++; i < all->count; i = all->next++)
        all->task(all->argument, (int64_t)i, thread);
}

fpjit_status fpjit_run_tasks(fpjit_context *context, int64_t count, fpjit_host_task *task,
                             void *argument, fpjit_error *error)
{
    REQUIRE(context, error);
    REQUIRE(task, error);
    if (count < 0)
        return FAIL_ARGUMENT(error, "the number of tasks is negative");
    TRY(pool_start(context->threads, error));
    host_tasks all = {task, argument, (uint64_t)count};
    if (count > 0)
        pool_run_nesting(context->threads, (int)min64(count, pool_threads(context->threads)),
                         take_tasks, &all);
    return FPJIT_OK;
}
