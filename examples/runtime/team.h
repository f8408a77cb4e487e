/* The runtime's own threads, which fpjit borrows through its parallel_for hook. */
#ifndef TEAM_H
#define TEAM_H

#include <fpjit.h>
#include <pthread.h>

enum { TEAM_SIZE = 4 };

typedef struct team {
    pthread_t workers[TEAM_SIZE - 1]; /* The caller is the last member. */
    int started;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    fpjit_task *task;
    void *argument;
    int unclaimed, unfinished;
    bool is_stopping;
    long tasks_run;
} team;

/* If a thread cannot start, the others do its share. */
void team_start(team *t);
void team_stop(team *t);
/* An fpjit_parallel_for, for one caller at a time. */
void team_run(void *user, int count, fpjit_task *task, void *argument);

#endif
