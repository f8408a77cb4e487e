#include "os/pool.h"

#include "base/float_mode.h"
#include "os/process.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Some tens of microseconds: about what it costs to sleep and be woken. */
enum { SPINS = 2000 };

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

    pthread_mutex_t mutex; /* Guards all below. The atomics are also read while spinning. */
    pthread_cond_t has_work, is_idle;
    bool busy, stopping;
    job current;
    atomic_int unclaimed, unfinished;
    int started;
    pthread_t workers[];
};

static pool *all_pools;

static void forget_threads(pool *p)
{
    pthread_mutex_init(&p->mutex, NULL);
    pthread_cond_init(&p->has_work, NULL);
    pthread_cond_init(&p->is_idle, NULL);
    p->busy = false;
    p->started = p->unclaimed = p->unfinished = 0;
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

bool pool_allows_nesting(const pool *p)
{
    return !p->host;
}

static void run_task(void *argument, int index)
{
    const job *work = argument;
    float_mode host = float_mode_enter();
    work->task(work->argument, index);
    float_mode_leave(host);
}

/* Lets go of the mutex while it watches the counter. */
static void spin_while(pool *p, const atomic_int *counter, bool is_zero)
{
    pthread_mutex_unlock(&p->mutex);
    for (int i = 0; i < SPINS && (*counter == 0) == is_zero; i++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#else
        __asm__ volatile("isb");
#endif
    }
    pthread_mutex_lock(&p->mutex);
}

static void drain(pool *p)
{
    while (p->unclaimed > 0) {
        int index = --p->unclaimed;
        pthread_mutex_unlock(&p->mutex);
        run_task(&p->current, index);
        pthread_mutex_lock(&p->mutex);
        if (--p->unfinished == 0)
            pthread_cond_signal(&p->is_idle);
    }
}

static void *worker_main(void *argument)
{
    pool *p = argument;
    pthread_mutex_lock(&p->mutex);
    while (!p->stopping) {
        drain(p);
        spin_while(p, &p->unclaimed, true);
        while (p->unclaimed == 0 && !p->stopping)
            pthread_cond_wait(&p->has_work, &p->mutex);
    }
    pthread_mutex_unlock(&p->mutex);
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
    pthread_mutex_lock(&p->mutex);
    bool available = !p->busy;
    if (available) {
        /* Only a forked child has any to start. If it cannot, the caller drains the job alone. */
        start_workers(p);
        p->busy = true;
        p->current = work;
        p->unfinished = count;
        p->unclaimed = count;
        pthread_cond_broadcast(&p->has_work);
        drain(p);
        spin_while(p, &p->unfinished, false);
        while (p->unfinished > 0)
            pthread_cond_wait(&p->is_idle, &p->mutex);
        p->busy = false;
    }
    pthread_mutex_unlock(&p->mutex);
    return available;
}

void pool_run(pool *p, int count, fpjit_task *task, void *argument)
{
    job work = {task, argument};
    if (count > 1 && p->host)
        p->host(p->user, count, run_task, &work);
    else if (count == 1 || !run_on_workers(p, count, work))
        for (int i = 0; i < count; i++)
            run_task(&work, i);
}
