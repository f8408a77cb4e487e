/* Which schedule the tuner tries next: one that is few changes away from a fast one, and has no
 * setting that has already proved slow. */
#ifndef FPJIT_TUNE_ORDER_H
#define FPJIT_TUNE_ORDER_H

#include "codegen/schedule.h"

typedef struct prospect {
    double
        remoteness; /* The least, over those tried, of its changes from one plus that one's loss. */
    double penalty;
    double slowness; /* Its time over the heuristic's; or 0 until it is tried. */
    int parent;      /* The one that gave its remoteness. */
} prospect;

typedef struct tune_order {
    gemm_schedule *schedules; /* As schedule_list gives them. */
    prospect *prospects;
    int count;
} tune_order;

tune_order tune_order_start(const schedule_space *space, const gemm_case *product, arena *memory);
/* Puts a schedule at the front, if it is among them. */
void tune_order_favour(tune_order *order, const gemm_schedule *s);
/* -1 once all are tried. */
int tune_order_next(const tune_order *order);
void tune_order_learn(tune_order *order, int tried, double slowness);

#endif
