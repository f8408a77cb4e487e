#include "team.h"

/* The mutex is held, except during each task. */
static void take_tasks(team *t)
{
    while (t->unclaimed > 0) {
        int index = --t->unclaimed;
        pthread_mutex_unlock(&t->mutex);
        t->task(t->argument, index);
        pthread_mutex_lock(&t->mutex);
        t->tasks_run++;
        if (--t->unfinished == 0)
            pthread_cond_broadcast(&t->changed);
    }
}

static void *work(void *user)
{
    team *t = user;
    pthread_mutex_lock(&t->mutex);
    while (!t->is_stopping) {
        if (t->unclaimed > 0)
            take_tasks(t);
        else
            pthread_cond_wait(&t->changed, &t->mutex);
    }
    pthread_mutex_unlock(&t->mutex);
    return NULL;
}

void team_start(team *t)
{
    *t = (team){.mutex = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    while (t->started < TEAM_SIZE - 1 &&
           pthread_create(&t->workers[t->started], NULL, work, t) == 0)
        t->started++;
}

void team_stop(team *t)
{
    pthread_mutex_lock(&t->mutex);
    t->is_stopping = true;
    pthread_cond_broadcast(&t->changed);
    pthread_mutex_unlock(&t->mutex);
    for (int i = 0; i < t->started; i++)
        pthread_join(t->workers[i], NULL);
}

void team_run(void *user, int count, fpjit_task *task, void *argument)
{
    team *t = user;
    pthread_mutex_lock(&t->mutex);
    t->task = task;
    t->argument = argument;
    t->unclaimed = t->unfinished = count;
    pthread_cond_broadcast(&t->changed);
    take_tasks(t);
    while (t->unfinished > 0)
        pthread_cond_wait(&t->changed, &t->mutex);
    pthread_mutex_unlock(&t->mutex);
}
