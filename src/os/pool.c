#include "os/pool.h"

#include "base/float_mode.h"
#include "os/process.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* A thread that waits stays awake through the gaps between a model's calls, since waking takes
 * longer than a small product. After the first spins, it lets any other thread have its core. */
enum { SPINS = 256, AWAKE_MICROSECONDS = 1000 };

typedef struct job {
    fpjit_task *task;
    void *argument;
} job;

struct pool {
    pool *next;
    atomic_int references;
    int threads;
    fpjit_parallel_for *host;
    void *user;
    cpu_set_t cores;
    bool knows_cores;

    atomic_bool busy, stopping; /* Whoever sets `busy` owns the job. */
    atomic_int nesting; /* While any such tasks run, a host's threads are not asked again. */
    job current;
    atomic_int unclaimed, unfinished;
    atomic_uint jobs; /* So far. */

    pthread_mutex_t mutex; /* For sleeping, and for starting workers. */
    pthread_cond_t has_work, is_idle;
    atomic_int sleepers, started;
    pthread_t workers[];
};

static pool *all_pools;

static void forget_threads(pool *p)
{
    pthread_mutex_init(&p->mutex, NULL);
    pthread_cond_init(&p->has_work, NULL);
    pthread_cond_init(&p->is_idle, NULL);
    p->busy = false;
    p->nesting = p->started = p->sleepers = p->unclaimed = p->unfinished = 0;
}

void pools_forget_threads(void)
{
    for (pool *p = all_pools; p; p = p->next)
        forget_threads(p);
}

pool *pool_create(int threads, fpjit_parallel_for *host, void *user)
{
    pool *p = calloc(1, sizeof *p + (size_t)threads * sizeof(pthread_t));
    if (!p)
        return NULL;
    p->references = 1;
    p->threads = threads;
    p->host = host;
    p->user = user;
    p->knows_cores = allowed_cores(&p->cores);
    forget_threads(p);
    process_lock();
    p->next = all_pools;
    all_pools = p;
    process_unlock();
    return p;
}

pool *pool_retain(pool *p)
{
    p->references++;
    return p;
}

void pool_release(pool *p)
{
    if (!p || --p->references > 0)
        return;
    process_lock();
    pool **link = &all_pools;
    while (*link != p)
        link = &(*link)->next;
    *link = p->next;
    process_unlock();

    pthread_mutex_lock(&p->mutex);
    p->stopping = true;
    pthread_cond_broadcast(&p->has_work);
    pthread_mutex_unlock(&p->mutex);
    for (int i = 0; i < p->started; i++)
        pthread_join(p->workers[i], NULL);
    free(p);
}

int pool_threads(const pool *p)
{
    return p->threads;
}

static void run_task(void *argument, int index)
{
    const job *work = argument;
    float_mode host = float_mode_enter();
    work->task(work->argument, index);
    float_mode_leave(host);
}

static bool has_work(const pool *p)
{
    return p->unclaimed > 0 || p->stopping;
}

static bool is_idle(const pool *p)
{
    return p->unfinished == 0;
}

/* In integers, which leave the host's floating-point flags alone. */
static int64_t microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

void thread_relax(int64_t spins)
{
    if (spins >= SPINS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
}

static void wait_until(pool *p, bool (*holds)(const pool *), pthread_cond_t *signal)
{
    for (int i = 0; i < SPINS && !holds(p); i++)
        thread_relax(i);
    if (holds(p))
        return;
    /* A job that others finished while this thread was away shows that more may come. */
    for (unsigned seen = p->jobs - 1; seen != p->jobs;) {
        seen = p->jobs;
        for (int64_t end = microseconds() + AWAKE_MICROSECONDS; microseconds() < end; sched_yield())
            if (holds(p))
                return;
    }
    pthread_mutex_lock(&p->mutex);
    for (p->sleepers++; !holds(p);)
        pthread_cond_wait(signal, &p->mutex);
    p->sleepers--;
    pthread_mutex_unlock(&p->mutex);
}

/* A sleeper counts itself before its last look, so one that this misses has seen the change. */
static void wake(pool *p, pthread_cond_t *signal)
{
    if (p->sleepers == 0)
        return;
    pthread_mutex_lock(&p->mutex);
    pthread_cond_broadcast(signal);
    pthread_mutex_unlock(&p->mutex);
}

/* A job stays until its claimed tasks are finished, so a claim makes it safe to read. */
static void drain(pool *p)
{
    for (int left = p->unclaimed; left > 0;) {
        if (!atomic_compare_exchange_weak(&p->unclaimed, &left, left - 1))
            continue;
        run_task(&p->current, left - 1);
        if (--p->unfinished == 0)
            wake(p, &p->is_idle);
        left = p->unclaimed;
    }
}

static void *worker_main(void *argument)
{
    for (pool *p = argument; !p->stopping; wait_until(p, has_work, &p->has_work))
        drain(p);
    return NULL;
}

int thread_start(pthread_t *thread, size_t stack_bytes, void *(*work)(void *), void *argument)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (stack_bytes)
        pthread_attr_setstacksize(&attributes, stack_bytes);
    /* The host's signals go to the host's threads. Faults cannot be sent elsewhere. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int failure = pthread_create(thread, &attributes, work, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return failure;
}

/* Returns an errno value. */
static int start_workers(pool *p)
{
    int failure = 0;
    while (!p->host && !failure && p->started < p->threads - 1) {
        failure = thread_start(&p->workers[p->started], 0, worker_main, p);
        /* It has inherited its creator's mask, which may be of one core. */
        if (!failure && p->knows_cores)
            pthread_setaffinity_np(p->workers[p->started], sizeof p->cores, &p->cores);
        p->started += !failure;
    }
    return failure;
}

fpjit_status pool_start(pool *p, fpjit_error *error)
{
    pthread_mutex_lock(&p->mutex);
    int failure = start_workers(p);
    pthread_mutex_unlock(&p->mutex);
    if (failure)
        return FAIL(error, FPJIT_ERROR_SYSTEM, "cannot start %d threads (%s); ask for fewer",
                    p->threads, strerror(failure));
    return FPJIT_OK;
}

static bool run_on_workers(pool *p, int count, job work)
{
    if (atomic_exchange(&p->busy, true))
        return false;
    /* Only a forked child has any to start. If it cannot, the caller drains the job alone. */
    if (p->started < p->threads - 1)
        pool_start(p, NULL);
    p->current = work;
    p->jobs++;
    p->unfinished = count;
    p->unclaimed = count;
    wake(p, &p->has_work);
    drain(p);
    wait_until(p, is_idle, &p->is_idle);
    p->busy = false;
    return true;
}

static void run_job(pool *p, int count, job work, bool may_ask_host)
{
    if (count > 1 && p->host && may_ask_host)
        p->host(p->user, count, run_task, &work);
    else if (count == 1 || p->host || !run_on_workers(p, count, work))
        for (int i = 0; i < count; i++)
            run_task(&work, i);
}

void pool_run(pool *p, int count, fpjit_task *task, void *argument)
{
    run_job(p, count, (job){task, argument}, p->nesting == 0);
}

void pool_run_nesting(pool *p, int count, fpjit_task *task, void *argument)
{
    int nests = count > 1, before = atomic_fetch_add(&p->nesting, nests);
    run_job(p, count, (job){task, argument}, before == 0);
    p->nesting -= nests;
}
