/* The passes as CPU work: what code is generated, and how the runtime must call it.
 *
 * A flow becomes a loop nest, which covers its matrix with regions, and threads take whole regions.
 * In a region the phases run in order, each either once or on every tile. A phase is a list of
 * vector loops, and a vector loop is one generated function: it runs a lane program, a
 * transposition or butterflies.
 *
 * A vector loop has no code for ragged edges or odd strides. Each of its slots has a buffer in the
 * thread's scratch memory, and where a plane cannot be used as it lies, the runtime copies the
 * tile through that buffer. */
#ifndef FPJIT_CODEGEN_CPU_PROGRAM_H
#define FPJIT_CODEGEN_CPU_PROGRAM_H

#include "codegen/cpu/gemm.h"
#include "codegen/flow.h"

enum { CACHE_LINE = 64 };

/* Scratch memory with an entry for each block of a tile, or of a region. */
typedef struct buffer {
    extent block;
    bool flipped; /* Its rows are the loop nest's columns. */
    bool spans_region;
    bool needs_clearing;
    int entry_bits;
    extent granule; /* Its vector loops work on it in pieces of this shape. */
} buffer;

typedef enum access_kind {
    ACCESS_STREAM,     /* Rows of codes. */
    ACCESS_PANELS,     /* The same, cut into the column panels of a GEMM's right operand. */
    ACCESS_ACCUMULATE, /* Adds the products with a column of A to rows of sums. */
    ACCESS_SPREAD,     /* Each position reads its block's entry. */
    ACCESS_REDUCE, /* Keeps the largest key: a vector a block, or one a column for narrow blocks. */
    ACCESS_COMBINE, /* Reads what ACCESS_REDUCE left, as one key a block. */
    ACCESS_MERGE,   /* Keys that the runtime then merges into the plane. */
    ACCESS_SUM,     /* The runtime first adds up blocks, of the plane or of the buffer `terms`. */
    ACCESS_TABLE    /* The runtime first copies each block's table, with whole bytes an entry. */
} access_kind;

typedef struct slot {
    access_kind access;
    int bits;
    combiner combines;
    int prefetch_start, prefetch_quarters; /* The part of each row that it fetches ahead. */
    int buffer;
    int plane; /* Or NO_PLANE, if the buffer is all there is. */
    int terms;
    bool writes;
    bool plane_flipped; /* The buffer's rows are the plane's columns. */
    extent block;       /* For spreading, reducing, combining and tables. */
    extent entries;     /* Of a table, in the plane. */
    summed_blocks summed;
} slot;

typedef struct vector_loop {
    /* Gone after compilation. Without one, it transposes slot 0 to slot 1, or works in slot 0. */
    lane_program *body;
    int rotation; /* The length of its butterflies' runs. */
    extent block;
    bool flipped;
    int vectors;
    bool starts_anywhere; /* Otherwise its pieces start at multiples of its step. */
    int function;
    slot *slots;
    int slot_count;
} vector_loop;

typedef struct phase {
    bool tiled;
    vector_loop **vector_loops;
    int loop_count;
} phase;

typedef struct loop_nest {
    const flow *flow; /* Gone after compilation, so the next two are copied from it. */
    peeled domain;
    frame frame;
    extent unit;  /* Regions start at multiples of this. */
    int64_t step; /* Tiles start at multiples of this, along the lanes. */
    int rotation; /* The longest, which a tile must hold whole. */
    bool transposes, merges;
    bool may_join_rows; /* Nothing depends on where rows end, if blocks divide them. */
    phase **phases;
    int phase_count;
    buffer *buffers;
    int buffer_count;
    int most_slots;
} loop_nest;

typedef struct cpu_step {
    loop_nest *loop_nest;
    gemm_work *gemm; /* If set, the loop nest runs on each tile of this product's totals. */
} cpu_step;

typedef struct cpu_program {
    const cpu_target *target;
    cpu_step *steps;
    int step_count;
    int function_count;
} cpu_program;

bool cpu_allows_unit(const void *target, const fpjit_graph *graph, const pass *p);
/* Flows go to `scratch`, which may be freed once the code is generated. */
cpu_program cpu_program_build(const pass_list *p, const gemm_schedule *schedules,
                              const cpu_target *target, arena *memory, arena *scratch);
void cpu_program_print_lanes(const cpu_program *program, text *out);

typedef void loop_visitor(void *argument, const cpu_step *step, vector_loop *at);
void cpu_program_visit(const cpu_program *program, loop_visitor *visit, void *argument);

/* ---- How generated functions are called ---- */

typedef struct slot_argument {
    uintptr_t address; /* For spreading and reducing: where block (0, 0) would be. */
    int64_t pitch;
    int64_t hint; /* Reading: how far ahead to prefetch. Writing: the alignment, if the cache is to
                     be bypassed. */
} slot_argument;

typedef struct loop_arguments {
    extent size, first, whole; /* The piece to do, where it starts, and the loop nest's shape. */
    const uint32_t *words;
    uintptr_t left;     /* For accumulating: where A's entry for k = 0 would be. */
    int64_t sums_pitch; /* In bytes. */
    slot_argument slots[];
} loop_arguments;

typedef void loop_function(const loop_arguments *arguments);

typedef void shuffling_function(void *const *sources, void *const *targets, int64_t steps);

typedef union cpu_function {
    shuffling_function *shuffling;
    loop_function *vector_loop;
    tile_function *tile;
    transposing_function *transposing;
} cpu_function;

#endif
