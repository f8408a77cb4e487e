/* What became of a product's candidates, and the report on them. */
#ifndef FPJIT_TUNE_STANDINGS_H
#define FPJIT_TUNE_STANDINGS_H

#include "codegen/schedule.h"

/* A machine's speed drifts, so a time is known only beside that of the rival that it raced. */
typedef struct standing {
    int candidate;
    int rival;       /* An earlier standing. The heuristic's is the first, and its own rival. */
    double ratio;    /* Of its time to that one's. */
    double slowness; /* Over the winner's time, once they are ranked. */
    char *failure;   /* From malloc, or NULL. */
} standing;

/* Puts the winner first, the others by their times, and the failures last. */
void standings_rank(standing *all, int count, int winning_candidate);
/* The text for fpjit_candidate's `summary`, from its other fields. */
void standings_summarize(const fpjit_candidate *winner, char *words, size_t room);

#endif
