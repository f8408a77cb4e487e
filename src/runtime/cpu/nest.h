/* Runs the steps of a CPU program: the loops around the generated functions. */
#ifndef FPJIT_RUNTIME_CPU_NEST_H
#define FPJIT_RUNTIME_CPU_NEST_H

#include "base/numbers.h"
#include "runtime/cpu/copies.h"
#include "runtime/cpu/state.h"

/* What all steps of one run share. */
typedef struct execution {
    const fpjit_kernel *kernel;
    const extent *shapes; /* Of each node of the caller's graph. */
    const view *planes;
    const uint32_t *words;
    int threads; /* That it may use. */
    char *scratch;
    int64_t scratch_bytes; /* Of each thread. */
    char *totals;          /* For the blocks of a GEMM. */
} execution;

/* In these, no shape needs less than a smaller one does. */
typedef struct step_needs {
    int64_t bytes;            /* Of one thread's scratch. */
    int64_t block_bytes;      /* Of a GEMM's totals, on one thread. */
    int64_t all_blocks_bytes; /* The same on all. */
    int64_t work;             /* Of which a thread is worth waking for THREAD_WORK. */
} step_needs;

enum { THREAD_WORK = 64 };

static inline int threads_for(int64_t work, int most)
{
    return (int)max64(1, min64(work / THREAD_WORK, most));
}

step_needs nest_needs(const loop_nest *s, const extent *shapes);
void nest_run(const execution *run, const loop_nest *s);

step_needs gemm_needs(const cpu_step *step, const extent *shapes, int threads);
/* With those of the next steps that share its A. Returns how many it ran. */
int gemm_run(const execution *run, const cpu_step *step);

/* ---- For the GEMM, which runs loop nests on pieces of its matrices ---- */

typedef struct buffer_place {
    uint8_t *data;
    int64_t pitch, bytes;
    bool is_staging; /* While a loop runs: its results are still to be copied to the plane. */
} buffer_place;

/* One thread's state for one loop nest. */
typedef struct walker {
    const execution *run;
    const loop_nest *loop_nest;
    extent whole, area, tile, region;
    const view *own_planes; /* Those before PLANE_STORAGES. */
    buffer_place *places;
    loop_arguments *arguments;
} walker;

/* Chooses tiles and regions for areas of up to this size. */
walker walker_measure(const loop_nest *s, extent whole, extent area);
/* No less than the scratch for any area of up to this size. */
int64_t walker_bound(const loop_nest *s, extent area);
/* Lays out the scratch and returns its size. */
int64_t walker_place(walker *w, char *scratch);
/* The area must start at a multiple of the loop nest's unit. */
void walker_cover(walker *w, window area);
void walker_run_region(walker *w, window region);

/* Makes stores that bypassed the cache visible to other threads. */
void finish_stores(void);

#endif
