/* The threads that run kernels: a small pool, or the host's own parallel_for. */
#ifndef FPJIT_OS_POOL_H
#define FPJIT_OS_POOL_H

#include "base/error.h"

#include <pthread.h>
#include <sched.h>

enum { MOST_THREADS = 1024 };

/* With a stack of the usual size, if that is 0. Returns an errno value. */
int thread_start(pthread_t *thread, size_t stack_bytes, void *(*work)(void *), void *argument);

/* For a thread that has waited in a loop so many times. */
void thread_relax(int64_t spins);

typedef struct pool pool;

/* NULL if memory runs out. `host` may be NULL. */
pool *pool_create(int threads, fpjit_parallel_for *host, void *user);
pool *pool_retain(pool *p);
void pool_release(pool *p);
int pool_threads(const pool *p);

/* Starts the workers, so that a run need not. */
fpjit_status pool_start(pool *p, fpjit_error *error);
/* Calls the task for each index below `count`, in the default floating-point mode. While another
 * thread has the workers, the caller does all the work itself. */
void pool_run(pool *p, int count, fpjit_task *task, void *argument);
/* The same, for tasks that may call pool_run themselves. */
void pool_run_nesting(pool *p, int count, fpjit_task *task, void *argument);

/* In a forked child, under the process lock: the workers stayed with the parent. */
void pools_forget_threads(void);

/* The calling thread's affinity mask, as it was before OpenMP pinned it. False if it is unknown. */
bool allowed_cores(cpu_set_t *allowed);
/* What that mask and the cgroup's quota allow. */
int usable_cores(void);
/* The quota of the groups listed in a file like /proc/self/cgroup, or INT64_MAX. */
int64_t cgroup_cores(const char *membership_path, const char *root);

#endif
