/* Chooses how a step's threads cover its matrix, and says what follows from that choice. */
#ifndef FPJIT_CODEGEN_CUDA_SCHEDULE_H
#define FPJIT_CODEGEN_CUDA_SCHEDULE_H

#include "codegen/cuda/program.h"

/* Sets the schedule, the shared memory and the joining of rows. */
void schedule_choose(cuda_step *step, bool has_short_rows, arena *scratch);

/* Whether one tile covers a region, so that what a thread loads stays in its registers. */
bool schedule_is_resident(const cuda_schedule *s);
bool schedule_rotates_between_warps(const cuda_step *step, const cuda_schedule *s);
/* The size in bytes of one access to a run. */
int schedule_piece(const cuda_schedule *s, const flow_op *op, const plane_access *access,
                   bool joins_rows);
bool schedule_stores_in_fours(const cuda_schedule *s, const flow_op *op, const plane_access *access,
                              bool joins_rows);

/* How a reduction or a merge goes beyond one patch. */
typedef struct exchange {
    extent group;     /* Of lanes that shuffle. */
    extent table;     /* Its entries, or zero if it has none. */
    int table_offset; /* In shared memory. */
} exchange;

/* Fills in one for each op. Returns the shared memory that the step needs. */
int schedule_exchanges(const cuda_step *step, const cuda_schedule *s, exchange *exchanges);

#endif
