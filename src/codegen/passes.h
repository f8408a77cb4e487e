/* Fusion: which values go to memory, and which passes compute them. It is the same on any device.
 *
 * A pass visits every position of one shape once. Its lanes run along that shape's rows, and a
 * value is `flipped` in a pass if it appears there transposed. Whatever a pass needs that no
 * earlier pass stored, it computes on the way. */
#ifndef FPJIT_CODEGEN_PASSES_H
#define FPJIT_CODEGEN_PASSES_H

#include "codegen/schedule.h"

/* What code must know of a tensor's memory when it is compiled. */
typedef struct layout {
    uint8_t flipped;   /* Neighbours in memory are neighbours in a column. */
    uint8_t unpacked;  /* Each code fills 1, 2, 4 or 8 bytes. */
    uint8_t prepacked; /* Its codes are in its device's own order. */
} layout;

/* A tensor in memory: first the inputs, then the outputs, then those in the workspace. */
typedef struct storage {
    fpjit_value value;
    spec type;
    layout layout;
    bool holds_keys; /* Of a reduction in progress; cleared before each run. */
    frame frame;
} storage;

enum { NO_STORAGE = -1 };

typedef struct pass_result {
    fpjit_value value;
    bool flipped;
    int storage;
    int keys;     /* Where parts of blocks are merged, if the pass does not see whole blocks. */
    part which;   /* Of the storage. Any scales and zero points of the value go with it. */
    extent block; /* Of the pass's positions that one entry stands for, if it is a grid. Else 0. */
} pass_result;

enum {
    SEEN_PLAIN = 1,
    SEEN_FLIPPED = 2,
    SEEN_ELSEWHERE = 4,
    CHOSEN_PLAIN = 8,
    CHOSEN_FLIPPED = 16,
    FOUND_PACKABLE = 32,
    SEEN_AS_FOREIGN = 64
};

typedef struct pass {
    peeled domain;    /* The value whose shape the pass has. */
    fpjit_value gemm; /* The product that feeds it, which is never flipped. */
    extent unit; /* Pieces of this shape hold whole blocks of the scales that it chooses, and whole
                    runs of its rotations. */
    double blocks_per_element; /* Summed over those scales. */
    /* Of its sums in pairs: pieces that hold those whose sides are powers of two, and whether it
     * has any over whole rows, or of other shapes. */
    extent sums_unit;
    bool has_row_sums, has_odd_sums;
    int longest_rotation;
    bool is_on_grid;
    bool
        adds_up; /* Its one result is a sum, and each position reads its whole block from memory. */
    pass_result *results;
    int result_count;
    uint8_t *seen; /* For each node, how the pass uses it. */
} pass;

typedef struct pass_list {
    const fpjit_graph *graph;
    storage *storages;
    int storage_count, input_count, output_count;
    pass *items;
    int count;
    int *storage_of, *pass_of; /* For each node. An input's pass is -1. */
} pass_list;

enum { LONGEST_FUSED_BLOCK = 1 << 17 };

/* What fusion takes from prepare's options. It has no padding, and is hashed as bytes. */
typedef struct fusion_request {
    layout layouts[2 * MOST_PORTS]; /* Of the inputs, then the outputs. */
    uint8_t has_long_rows; /* So that a row is better shared among threads than kept in cache. */
    uint8_t is_batched;
} fusion_request;

/* Whether a target has room for the unit of this pass. */
typedef struct unit_limit {
    bool (*allows)(const void *target, const fpjit_graph *graph, const pass *p);
    const void *target;
    int64_t longest_packed_block; /* Along K, whose scale it can choose as it packs a GEMM's A. */
} unit_limit;

pass_list fuse(const fpjit_graph *graph, const fusion_request *request, unit_limit limit,
               arena *memory);
int passes_count_trips(const pass_list *p);
/* With a schedule for each pass. */
void passes_print(const pass_list *p, const gemm_schedule *schedules, text *out);
/* Whether an output may be written over an input, if both are the very same view. */
bool passes_allow_in_place(const pass_list *p, int input, int output);

/* Whether the pass finds the value in memory. */
static inline bool pass_finds_stored(const pass_list *p, fpjit_value value, int pass_index)
{
    return p->storage_of[value] != NO_STORAGE && p->pass_of[value] < pass_index;
}

static inline bool result_is_grid(const pass_result *result)
{
    return result->block.rows != 0;
}

/* The part of its storage that holds a stored value. */
static inline part stored_part(const pass_list *p, fpjit_value value)
{
    const node *n = &p->graph->nodes[value];
    return n->op == OP_PLANE ? (part)n->number : PART_CODES;
}

/* The stored value that has an operand's codes, or 0. Those of a written format may need its other
 * planes to give an element. */
peeled pass_find_codes(const pass_list *p, int pass_index, fpjit_value operand);

/* The pass of a product, counted in the graph's order; or -1 past the last. */
int passes_find_product(const pass_list *p, size_t product);
/* The length of the blocks whose scales the pass chooses as it packs its product's A, or 1. */
int64_t pass_packing_block(const pass_list *p, int pass_index);
/* Whether the first tensor that a GEMM's operand reads is stored across the operand's rows. */
bool pass_reads_across(const pass_list *p, int pass_index, fpjit_value operand);

/* The bits that a code takes in memory. */
int storage_code_bits(const storage *s);
int storage_part_bits(const storage *s, part which);

#endif
