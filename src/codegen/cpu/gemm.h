/* A GEMM as CPU work.
 *
 * A thread keeps a block of totals until all of K is done. It packs a panel of A, `depth` deep, and
 * meets it with pieces of B that are `panel_columns` wide and `slice` deep. Every result takes its
 * products in k order, so no schedule changes a bit of it.
 *
 * At the end of each `stretch` of K, f32 totals are earlier: added to f64 ones, and cleared. Else
 * they would grow until they lost their next terms. No schedule moves those places.
 *
 * Panels hold entries: a float, or the neighbours along K that one dot product takes. A's is rows
 * of `a_pitch` entries. B's is column panels, each as wide as a register tile.
 *
 * If B's codes lie along K, a strip of its columns is first transposed as bare words. A vector then
 * has a column in each lane, and the next codes along K are a shift away. */
#ifndef FPJIT_CODEGEN_CPU_GEMM_H
#define FPJIT_CODEGEN_CPU_GEMM_H

#include "codegen/cpu/target.h"
#include "codegen/lower.h"

enum { MOST_TILE_ROWS = 16, STRIP_CHUNK_BYTES = 32, MOST_STRIP_GRIDS = 6, MOST_GROUP_CODES = 32 };

enum { DEEPEST_PANEL = 16384 };

/* Codes that share a lookup lie within so many, and must share their table. */
enum { SELECTOR_RUN = 8 };

/* Sums may be rescaled only while A is zero or within so many binades of 1. */
enum { RESCALING_BINADES = 40 };

/* Prepacked strips suit any target: they have 16-bit words, and so many columns. */
enum { PREPACKED_COLUMNS = 32, WIDEST_PREPACKED_WORD = 16 };

/* Interleaving the halves of two vectors puts 16 columns in order if their middle fours are
 * swapped. All but the floats that go through f16 are decoded that way. */
typedef enum strip_order { NOT_IN_STRIPS, COLUMNS_IN_ORDER, COLUMNS_SWAPPED } strip_order;

static inline strip_order prepacked_order(const format *f)
{
    return f->kind == FORMAT_FLOAT && f->bits > 4 && f->exponent_bits <= 5 ? COLUMNS_IN_ORDER
                                                                           : COLUMNS_SWAPPED;
}

static inline int prepacked_place(strip_order order, int column)
{
    return order == COLUMNS_SWAPPED ? (column & ~12) | (column & 4) << 1 | (column & 8) >> 1
                                    : column;
}

typedef enum gemm_feed {
    FEED_NEST,      /* Wide: a loop nest decodes B into the panel. */
    FEED_STRIPS,    /* Wide: strips are decoded into the panel. */
    FEED_REGISTERS, /* Narrow: the micro-kernel decodes strips in its registers. */
    FEED_ROWS       /* Narrow: a loop nest along B's rows adds each vector to the sums. */
} gemm_feed;

typedef enum gemm_split { SPLIT_ANY = 1, SPLIT_ROWS, SPLIT_COLUMNS } gemm_split;

/* A schedule's settings, by name. */
typedef struct gemm_blocking {
    gemm_feed feed;
    int tile_rows, tile_columns, unroll;
    int depth, slice, panel_columns;
    extent most_totals;
    gemm_split split;
} gemm_blocking;

extern const schedule_space cpu_schedules;
/* Whether B's codes lie along K in memory, and its other planes can come as grids. */
bool gemm_can_have_strips(const gemm_case *product);
gemm_blocking gemm_blocking_of(const gemm_case *product, const gemm_schedule *s);

/* One entry for each run along K, down, and each row of A or column of B, across. */
typedef struct grid_panel {
    struct loop_nest *loop_nest;
    int64_t run;
    int bits;
    /* If set, it has tables instead: a row for so many columns of B, with one for each run. */
    int entries;
    int64_t lines, pitch;
} grid_panel;

typedef enum strip_decoding {
    DECODE_BY_LANES,
    DECODE_HALVES, /* Byte tables give each code's f32 value, which the lanes then scale. */
    DECODE_QUADS   /* Whole entries at once, on bytes. */
} strip_decoding;

typedef struct strip_work {
    strip_decoding decoding;
    int plane;
    bool plane_flipped; /* The plane's rows are B's columns. */
    strip_order prepacked;
    int code_bits, word_bits;
    int group; /* The fewest codes that fill whole words. */
    /* Slot 0 is a code, or its value, and the rest are the grids. It is gone after compilation. */
    lane_program *body;
    /* For the narrow kernel's fast loop, which takes `turn` codes at a time; or NULL. It may move
     * a factor of 2^rebias from each value to its scale, or else to A. If it `rescales`, it leaves
     * out the scale, and the sums are divided by that before a run and multiplied after. */
    lane_program *fast_body;
    int turn, rebias;
    bool rescales;
    const format *scanned; /* The transposition looks for this format's special codes. */
    grid_panel grids[MOST_STRIP_GRIDS];
    int grid_count;
    /* With several tables, the first grid chooses: it has least_selector for the first. */
    int table_count, least_selector;
    uint32_t tables[MOST_SELECTED_TABLES][1 << WIDEST_TABULATED_CODE];
    bool parts_nibbles; /* Of eight codes, one entry has the even ones and the next the odd. */
    int transposing, decoding_function;
} strip_work;

typedef struct gemm_work {
    const node *node;
    frame a;
    gemm_numerics numerics;
    gemm_blocking blocking;
    int64_t stretch; /* Or FPJIT_WHOLE. */
    int a_pitch;
    int entry_codes; /* Neighbours along K in an entry. */
    int alignment;   /* A segment of dot products starts and ends at a multiple of this k. */
    struct loop_nest *pack[2];
    grid_panel
        run_scales[2]; /* If A is quantized as it is packed, that loop nest writes its scales. */
    grid_panel offsets[2];   /* B's zero points and remainders. */
    struct loop_nest *start; /* Fills the sums, if they start from C. */
    strip_work *strips;
    lane_program *step, *in_range_step,
        *promotion; /* For SUM_MODELLED. They are gone after compilation. */
    bool carries;   /* A sum may wait in memory for the next slice of K. */
    bool promotes;  /* Sums are added to a separate total. */
    int function;
} gemm_work;

static inline bool segments_have_head(const gemm_numerics *n)
{
    return n->offset || n->has_remainders;
}

/* ---- How generated functions are called ---- */

/* A stretch of K with constant scales, inside one slice. With remainders, A's entries for it begin
 * with their sum as an f32. With only an offset, they begin with the number that undoes it. */
typedef struct segment {
    int32_t length, a_first, b_first; /* In entries. */
    int32_t scales[2];                /* The offset in bytes of its row of each side's scales. */
    int32_t first_k, end_k;           /* Within A's panel. */
    bool continues;                   /* From the sums in memory, and not from zero. */
    bool promotes;                    /* Into the totals; otherwise the sums go back to memory. */
} segment;

typedef struct tile_arguments {
    const segment *segments;
    int64_t segment_count;
    int64_t pitch;        /* Of the sums and the totals, in entries. */
    uintptr_t scales[2];  /* Of the tile's first row, and of its first column. */
    uintptr_t offsets[2]; /* Of its first column. */
    int64_t first_k;      /* Of the slice. */

    /* For strips. */
    uintptr_t grids[MOST_STRIP_GRIDS]; /* Where the first column's entry for k = 0 would be. */
    uintptr_t ahead;                   /* A row of codes to prefetch, and those after it. */
    int64_t ahead_offset, ahead_bytes, ahead_pitch;
    int64_t strip_bytes; /* From one prepacked strip to the next. */
    bool needs_exact;    /* The fast body will not do, or the step for modest factors. */

    /* For draws. */
    extent first;
    int64_t whole_columns;
    const uint32_t *words;
} tile_arguments;

/* One register tile, over one slice. The one that decodes strips takes no `a`, and writes the panel
 * at `sums`. */
typedef void tile_function(const tile_arguments *arguments, const void *a, const void *b,
                           void *sums, void *totals);
/* From a strip's rows of codes to rows of words. If it scans, it may set the flag. */
typedef void transposing_function(const void *codes, int64_t pitch, int64_t chunks, void *words,
                                  bool *has_special);

#endif
