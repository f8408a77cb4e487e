/* The LLVM IR of a CPU program. */
#ifndef FPJIT_CODEGEN_CPU_EMIT_H
#define FPJIT_CODEGEN_CPU_EMIT_H

#include "codegen/cpu/program.h"
#include "codegen/cpu/writer.h"

typedef struct cpu_source {
    text code;
    /* The one exported symbol: a table of the functions. Its name holds a hash of the code, so
     * that no other object can be loaded in its place. */
    const char *symbol;
} cpu_source;

cpu_source cpu_emit(const cpu_program *program, arena *memory);
/* Its one function takes steps of so many records. */
cpu_source cpu_emit_shuffle(const fpjit_shuffle *shuffle, const cpu_target *target, int records,
                            arena *memory);
/* A module that defines the bytes under that name, and their number as NAME_bytes. */
text cpu_emit_data(const cpu_target *target, const char *name, const char *data, size_t length,
                   arena *memory);

/* ---- Shared by the files of the emitter ---- */

void module_begin(writer *w, const cpu_target *target, cpu_source *source, arena *memory);
/* Writes the table of these functions, and returns its symbol. */
const char *module_end(writer *w, const cpu_target *target, const int *functions, int count);

/* A slot, in the row that is being written. */
typedef struct slot_cursor {
    const slot *slot;
    operand base, pitch, hint;
    operand row;
    operand keys[MOST_VECTORS]; /* Variables, for reducing. */
} slot_cursor;

/* One step of a vector loop, which covers `vectors` vectors of `lanes` columns. */
typedef struct step_emitter {
    writer *w;
    int lanes, vectors;
    const cpu_target *target;
    const gemm_work *gemm;
    bool starts_anywhere;
    operand step;                      /* Counted within the row. */
    operand columns, steps;            /* Of the piece. */
    operand row, column, first_column; /* In the loop nest. */
    operand whole_rows, whole_columns;
    operand words;
    operand left, sums_pitch; /* For accumulating. */
} step_emitter;

void emit_loop(writer *w, const cpu_target *target, const gemm_work *gemm, const vector_loop *at);
void emit_gemm_functions(writer *w, const cpu_target *target, const gemm_work *gemm);
/* A field of the function's %arguments. */
operand argument_at(writer *w, llvm_type type, size_t offset);

/* The lane program, for one step. */
void emit_body(const step_emitter *e, const slot_cursor *cursors, const lane_program *body);
/* The same as a function, from a vector of all the step's lanes for each slot to its one result. */
operand emit_function_of(const step_emitter *e, const lane_program *body, const operand *inputs);

/* Where a vector of the step lies in a row of codes, or of panels. */
operand stream_address(const step_emitter *e, const slot_cursor *at, int vector);
operand stream_load(const step_emitter *e, const slot_cursor *at, int vector);
/* Two vectors of codes, in 16-bit lanes. */
bool stream_has_short_load(const slot *s);
operand stream_load_short(const step_emitter *e, const slot_cursor *at, int vector);
/* The step's codes come in `count` equal parts. */
void stream_store(const step_emitter *e, const slot_cursor *at, const operand *parts, int count,
                  bool is_shuffled);
/* Undoes the order that two rounds of x86's saturation leave, on groups of four codes. */
operand unshuffle_bytes(writer *w, operand bytes, int group_bytes);

/* The index of the block that holds a row or a column. */
operand block_index(writer *w, operand position, int64_t block_extent);
operand spread_load(const step_emitter *e, const slot_cursor *at, int vector);
/* Each lane's column, modulo the width unless that is 0. */
operand column_places(const step_emitter *e, int64_t width, int vector);
/* Each lane's entry in its block's table. */
operand table_load(const step_emitter *e, const slot_cursor *at, int vector, operand indexes);
void reduce_store(const step_emitter *e, const slot_cursor *at, const operand *vectors);
operand combine_load(const step_emitter *e, const slot_cursor *at);

/* ---- GEMM ---- */

#define TILE_PARAMETERS \
    "ptr noalias %arguments, ptr noalias %a, ptr noalias %b, ptr %sums, ptr %totals"

void accumulate_store(const step_emitter *e, const slot_cursor *at, const operand *vectors);

/* On vectors of any number of registers. */
operand call_native(writer *w, const cpu_target *target, cpu_operation operation,
                    const operand *operands, int count);
operand in_each_register(writer *w, const cpu_target *target, operand (*step)(writer *, operand),
                         operand sum);
operand sum_of_pairs(writer *w, const cpu_target *target, operand x, operand y);
/* `a` and `b` are entries. For DOT_SHORT_QUADS the sum has 16-bit lanes, and may be left out. */
operand dot_add(writer *w, const cpu_target *target, dot_kind kind, operand a, operand b,
                operand sum);
operand dot_widen(writer *w, const cpu_target *target, operand short_sums);
/* Adds the products of bf16 pairs to f32 sums. */
operand add_bf16_pairs(writer *w, const cpu_target *target, operand a, operand b, operand sum);

/* Bits of each byte of a vector, from `shift` up. The bytes' other bits may be anything. */
typedef struct byte_field {
    operand bytes;
    int shift, bits;
} byte_field;

/* In the low bits of each byte, with zeros above and these bits flipped. */
operand field_value(writer *w, const cpu_target *target, byte_field field, int flipped);
/* One byte of the table's entry, for each index. */
operand look_up_bytes(writer *w, const cpu_target *target, const uint32_t *table, int length,
                      int byte, byte_field indexes);
/* Each lane's 32-bit entry of a vector, whose length is a power of two, up to the most. The
 * indexes' higher bits may be anything. */
operand permute_words(writer *w, const cpu_target *target, operand table, operand indexes);
int most_permuted_words(const cpu_target *target);

/* Tables in memory, each of which serves some neighbouring lanes. */
typedef struct table_row {
    operand first;
    int count, bits; /* Of a table's entries. */
    int64_t pitch, lanes;
    operand places; /* If set, each lane's place from the first table's first lane. */
} table_row;

/* It may read up to the next power of two entries of each table. */
operand look_up_in(writer *w, const cpu_target *target, table_row tables, operand indexes);

/* Reads some columns of B's prepacked planes, from the tile's first. */
typedef struct plane_reader {
    writer *w;
    const cpu_target *target;
    const gemm_work *gemm;
    int columns;
    operand starts[PARTS][2]; /* In each of its strips. */
    operand shared[PARTS];    /* The entry of a whole tensor. */
} plane_reader;

/* Call it, and strip_reader_open, before the function's first loop or branch. */
plane_reader plane_reader_open(writer *w, const cpu_target *target, const gemm_work *gemm,
                               int columns);
/* To another column of a tile of two strips, whose parts are read in turn. */
void plane_reader_move(plane_reader *r, operand column);
/* The row of words that lies so many bytes into each strip. */
operand plane_words(const plane_reader *r, part which, operand offset);
/* The grid's entries at k + code, where k is a multiple of `turn`, and `code` is less. */
operand plane_grid(const plane_reader *r, const grid_panel *g, operand k, int code, int turn);
/* For as many codes, further on. */
void planes_prefetch(const plane_reader *r, operand k, int codes);

/* Decodes some columns of a strip, some groups at a time. Unless prepacked, its words are at %b. */
typedef struct strip_reader {
    writer *w;
    const cpu_target *target;
    const gemm_work *gemm;
    int columns;
    plane_reader planes;
    operand ahead, ahead_offset; /* Variables. */
    operand ahead_bytes, ahead_pitch, first_k, grids[MOST_STRIP_GRIDS];
    const lane_program *body;
    int codes;
    operand first_word, k;
    struct {
        operand entries[MOST_STRIP_GRIDS][MOST_GROUP_CODES]; /* By their runs' first codes. */
        operand words[MOST_GROUP_CODES], values[MOST_GROUP_CODES], selectors[MOST_GROUP_CODES];
        byte_field indexes[MOST_GROUP_CODES / 4];
    } *known;
} strip_reader;

strip_reader strip_reader_open(writer *w, const cpu_target *target, const gemm_work *gemm,
                               int columns);
/* To so many codes, from this entry of the slice on, and how to decode them. */
void strip_seek(strip_reader *r, operand entry, int codes, const lane_program *body);
/* The bits of one of those entries. Read them in order. */
operand strip_read(strip_reader *r, int entry);
operand strip_read_scales(const strip_reader *r, operand entry);
void emit_transposing_function(writer *w, const cpu_target *target, const strip_work *strips);
void emit_decoding_function(writer *w, const cpu_target *target, const gemm_work *gemm);

#endif
