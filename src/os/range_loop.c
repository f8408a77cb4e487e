/* Runs our numbered tasks on a host's parallel loop that hands out ranges. */
#include "fpjit.h"

typedef struct numbered_tasks {
    fpjit_task *task;
    void *argument;
} numbered_tasks;

static void run_range(int64_t begin, int64_t end, void *argument)
{
    const numbered_tasks *tasks = argument;
    for (int64_t index = begin; index < end; index++)
        tasks->task(tasks->argument, (int)index);
}

void fpjit_parallel_for_ranges(void *user, int count, fpjit_task *task, void *argument)
{
    fpjit_range_loop *loop = *(fpjit_range_loop **)user;
    loop(0, count, 1, run_range, &(numbered_tasks){task, argument});
}
