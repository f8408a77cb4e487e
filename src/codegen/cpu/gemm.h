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
 * has a column in each lane, and the next codes along K are a shift away. Prepacked planes lie in
 * such strips already, grids too, so the kernel decodes everything in its registers. */
#ifndef FPJIT_CODEGEN_CPU_GEMM_H
#define FPJIT_CODEGEN_CPU_GEMM_H

#include "codegen/cpu/target.h"
#include "codegen/lower.h"

enum { MOST_TILE_ROWS = 16, STRIP_CHUNK_BYTES = 32, MOST_STRIP_GRIDS = 6, MOST_GROUP_CODES = 32 };

enum { DEEPEST_PANEL = 16384, MOST_SHARING_PRODUCTS = 8 };

/* Sums may be rescaled only while A is zero or within so many binades of 1. The same on both sides
 * keeps every sum of products normal. */
enum { RESCALING_BINADES = 40 };

/* An integer sum takes A's scale first, which cannot overflow if that is within so many. */
enum { FIRST_SCALE_BINADES = 90 };

/* Prepacked strips suit any target. Each has a row of so many words for each word along K. The
 * even strips come first and then the odd ones, so a tile of two reads two unbroken streams. */
enum { PREPACKED_COLUMNS = 32, WIDEST_PREPACKED_CODE_ON_CPU = 16 };

typedef enum strip_order {
    NOT_IN_STRIPS,
    WORDS_OF_8, /* These three cut a column's stream of bits into words. */
    WORDS_OF_16,
    WORDS_OF_32,
    BYTE_LANES /* Words of 32. Their i-th bytes are the stream of the codes at 4j + i. */
} strip_order;

static inline int order_word_bytes(strip_order order)
{
    return order == WORDS_OF_8 ? 1 : order == WORDS_OF_16 ? 2 : 4;
}

/* For a tensor whose rows are B's columns, or whose columns are if it is `flipped`. */
strip_order prepacked_order(const spec *type, part which, bool flipped);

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
    bool takes_bf16; /* Where the panels allow it, they are narrowed to pairs. */
} gemm_blocking;

extern const schedule_space cpu_schedules;
/* Whether B's codes lie along K in memory, and its other planes can come as grids. */
bool gemm_can_have_strips(const gemm_case *product);
/* For one that can: whether its strips give the entries of dot products with no lane program. */
bool gemm_decodes_entries(const gemm_case *product, const gemm_numerics *numerics);
gemm_blocking gemm_blocking_of(const gemm_case *product, const gemm_schedule *s);

/* One entry for each run along K, down, and each row of A or column of B, across. */
typedef struct grid_panel {
    struct loop_nest *loop_nest;
    /* If set, there is no panel: this gives the entries, from a slot for each prepacked plane. It
     * is gone after compilation. */
    lane_program *body;
    int64_t run; /* 0 if the product has no such grid. */
    int bits;
    /* If set, it has tables instead: a row for so many columns of B, with one for each run. */
    int entries;
    int64_t lines, pitch;
} grid_panel;

typedef enum strip_decoding {
    DECODE_BY_LANES,
    DECODE_BY_WORDS, /* A permutation gives each code's f32 value, which the lanes then scale. */
    DECODE_BY_BYTES, /* The same, with a lookup for each byte of the value. */
    DECODE_ENTRIES   /* A dot product's entries at once, on bytes. */
} strip_decoding;

typedef struct prepacked_plane {
    strip_order order; /* NOT_IN_STRIPS for the one entry of a whole tensor. */
    int bits;          /* 0 unless the kernel reads it. */
    int64_t run;
} prepacked_plane;

typedef struct strip_work {
    strip_decoding decoding;
    int plane;
    bool plane_flipped; /* The plane's rows are B's columns. */
    strip_order prepacked;
    prepacked_plane planes[PARTS];
    int code_bits, word_bits;
    bool codes_are_signed; /* These two are for DECODE_ENTRIES with no table. */
    int least_entry;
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
    /* If it has more entries than there are codes, the first grid gives the rest of the index: it
     * has least_selector for the first entries. */
    uint32_t table[LARGEST_TABLE];
    int table_length, least_selector;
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
    /* If set, every segment is `alignment` long. The narrow kernel takes so many to fill a group.
     */
    int group_segments;
    struct loop_nest *pack[2];
    grid_panel run_grids[RUN_GRIDS]; /* If A is quantized as it is packed, that writes its own. */
    struct loop_nest *start;         /* Fills the sums, if they start from C. */
    strip_work *strips;
    lane_program *step, *in_range_step,
        *promotion; /* For SUM_MODELLED. They are gone after compilation. */
    bool carries;   /* A sum may wait in memory for the next slice of K. */
    bool promotes;  /* Sums are added to a separate total. */
    bool has_panels_of_b_grids;
    bool shares_a_with_next; /* The next step is a product that can use this one's panel of A. */
    int function;
    int summing_function; /* Wide, if A's entries are offset: sums B's columns in each segment. */
    int bf16_function;
} gemm_work;

static inline bool strips_have_selector(const strip_work *strips)
{
    return strips->table_length > INT64_C(1) << strips->code_bits;
}

static inline bool strips_have_two_tables(const strip_work *strips)
{
    return strips->table_length == 2 << strips->code_bits;
}

/* Whether the order of a run's two scales depends on their size. */
static inline bool scales_need_care(const gemm_numerics *n)
{
    return n->summation == SUM_SCALED_RUNS && n->total_bits == 32;
}

/* ---- How generated functions are called ---- */

/* A stretch of K with constant scales, inside one slice. If B's entries are offset, A's begin with
 * their sum, which a constant offset has already multiplied. */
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
    int64_t pitch;                  /* Of the sums and the totals, in entries. */
    uintptr_t run_grids[RUN_GRIDS]; /* Of the tile's first row, or of its first column. */
    int64_t first_k;                /* Of the slice. */
    extent first;                   /* Of the tile, in the result. */
    bool needs_exact; /* The fast body will not do, or what else holds for modest factors. */

    /* If A's entries are offset: a row of A that is all ones, and in the wide skeleton its sums
     * with the tile's columns, in a row for each segment. */
    uintptr_t ones, column_sums;

    /* For strips. */
    uintptr_t grids[MOST_STRIP_GRIDS]; /* Where the first column's entry for k = 0 would be. */
    uintptr_t ahead;                   /* A row of codes to prefetch, and those after it. */
    int64_t ahead_offset, ahead_bytes, ahead_pitch;

    struct {
        uintptr_t address;
        int64_t strip_bytes, odd_strips;
    } planes[PARTS]; /* If they are prepacked. */

    /* For draws. */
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
