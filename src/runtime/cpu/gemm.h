/* Between the files that run a GEMM. codegen/cpu/gemm.h explains its panels. */
#ifndef FPJIT_RUNTIME_CPU_GEMM_H
#define FPJIT_RUNTIME_CPU_GEMM_H

#include "runtime/cpu/nest.h"

/* Of A, whose codes wait at one time to be arranged for dot products. */
enum { ARRANGED_ROWS = 64 };

/* The result is cut into blocks, and a thread takes a block at a time. */
typedef struct gemm_layout {
    const gemm_work *work;
    extent result, block, blocks;
    int64_t depth;
    int64_t pitch; /* Of the totals, in entries. */
    int64_t step, strip_columns;
    int threads;
} gemm_layout;

/* A loop nest, and the plane in the thread's scratch that it fills or reads. */
typedef struct panel {
    walker walker;
    view planes[PLANE_STORAGES];
    char *data;
    extent strides; /* In entries. */
    int bits;
} panel;

typedef struct gemm_thread {
    const gemm_layout *layout;
    const execution *run; /* NULL while measuring. */
    const extent *shapes;
    char *scratch;
    int64_t used;
    panel operands[2], run_grids[RUN_GRIDS], grids[MOST_STRIP_GRIDS], start, totals;
    char *a;                 /* As the micro-kernel reads it. */
    char *a_pairs;           /* The same as bf16. */
    char *ones, *ones_codes; /* A row of A, and the codes that it is arranged from. */
    char *column_sums;
    int64_t b_column_bytes; /* From one column panel to the next, for each of its columns. */
    char *sums;             /* Where a sum waits for the next slice of K. */
    double *earlier;        /* The totals of earlier stretches, if K has more than one. */
    char *words, *staged;   /* A strip; and a copy of its codes, if they cannot be read in place. */
    segment *segments;      /* Of A's panel. */
    int *slice_starts;      /* Each slice's first segment, and then their count. */
    bool a_is_extreme;      /* Its panel does not allow the short cuts for modest factors. */
    bool takes_bf16;        /* All panels of this block have allowed it so far. */
    window packed;          /* What A's panel holds. */
    int64_t first_k, end_k; /* Of A's panel. */
    const struct progress *progress;
    int64_t blocks_before; /* Of earlier products, which must be finished before it writes. */
} gemm_thread;

/* To clear all of it would cost a small product more than its arithmetic does. */
static inline void gemm_thread_start(gemm_thread *t, const execution *run)
{
    t->layout = NULL;
    t->run = run;
    t->shapes = run ? run->shapes : NULL;
    t->scratch = NULL;
    t->segments = NULL;
    t->blocks_before = 0;
}

gemm_layout gemm_lay_out(const cpu_step *step, const extent *shapes, int threads);
int64_t gemm_block_bytes(const gemm_layout *g);
/* In that thread's share of the run's scratch. The threads' blocks lie so many bytes apart. */
void gemm_place_thread(gemm_thread *t, const cpu_step *step, int thread, int64_t block_bytes);
int64_t gemm_staged_pitch(const gemm_work *work);

/* Runs the loop nest on an area of the panel's matrix, whose first entry is then the panel's. */
void panel_nest(panel *p, window area, bool flipped);

/* Cuts the thread's stretch of K into segments, and packs these rows of A over it. */
void gemm_pack_a(gemm_thread *t, int64_t first_row, int64_t rows);
/* These columns' scales and zero points, over the same stretch. */
void gemm_pack_grids(gemm_thread *t, int64_t first_column, int64_t columns);
/* By B's loop nest. `area` has K down its rows. */
void gemm_pack_b(gemm_thread *t, window area);
/* These two narrow a panel to pairs of bf16, and return false if those would not give the same
 * sums. B's is narrowed in place, so it must then be packed again. */
bool gemm_pair_a(const gemm_thread *t, int64_t rows);
bool gemm_pair_b(const gemm_thread *t, extent size);
/* Fills a fused accumulator's last group with zeros. */
void gemm_pad_b(const gemm_thread *t, extent size);
/* Whether the thread's panels hold only modest factors, for these rows of A and this piece of B. */
bool gemm_factors_are_in_range(const gemm_thread *t, int64_t rows, window piece);
/* Returns whether it found a special code, if it looks for them. */
bool gemm_transpose_strip(const gemm_thread *t, window area);

#endif
