/* The LLVM IR of a CPU program. */
#ifndef FPJIT_CODEGEN_CPU_EMIT_H
#define FPJIT_CODEGEN_CPU_EMIT_H

#include "codegen/cpu/program.h"
#include "codegen/cpu/writer.h"

typedef struct cpu_source {
    text code;
    /* The one exported symbol: a table of the functions. Its name holds a hash of the code, so
     * that all modules can share one namespace. */
    const char *symbol;
} cpu_source;

cpu_source cpu_emit(const cpu_program *program, arena *memory);

/* ---- Shared by the files of the emitter ---- */

/* A slot, in the row that is being written. */
typedef struct slot_cursor {
    const slot *slot;
    operand base, pitch, hint;
    operand row;
    operand keys[MOST_VECTORS]; /* Variables, for reducing. */
} slot_cursor;

/* One step of a stage's inner loop, which covers `vectors` vectors of `lanes` columns. */
typedef struct step_emitter {
    writer *w;
    int lanes, vectors;
    const gemm_work *gemm;
    operand step;                      /* Counted within the row. */
    operand columns, steps;            /* Of the piece. */
    operand row, column, first_column; /* In the sweep. */
    operand whole_rows, whole_columns;
    operand words;
} step_emitter;

void emit_stage(writer *w, const cpu_target *target, const gemm_work *gemm, const stage *at);
void emit_tile_function(writer *w, const cpu_target *target, const gemm_work *gemm);

/* The lane program, for one step. */
void emit_body(const step_emitter *e, const slot_cursor *cursors, const lane_program *body);

/* Where a vector of the step lies in a row of codes, or of panels. */
operand stream_address(const step_emitter *e, const slot_cursor *at, int vector);
operand stream_load(const step_emitter *e, const slot_cursor *at, int vector);
/* Two vectors of codes, in 16-bit lanes. */
bool stream_has_short_load(const slot *s);
operand stream_load_short(const step_emitter *e, const slot_cursor *at, int vector);
/* The step's codes come in `count` equal parts. */
void stream_store(const step_emitter *e, const slot_cursor *at, const operand *parts, int count,
                  bool is_shuffled);
/* Undoes the order that two rounds of AVX2's saturation leave, on groups of four codes. */
operand unshuffle_bytes(writer *w, operand bytes, int group_bytes);

/* The index of the block that holds a row or a column. */
operand block_index(writer *w, operand position, int64_t block_extent);
operand spread_load(const step_emitter *e, const slot_cursor *at, int vector);
void reduce_store(const step_emitter *e, const slot_cursor *at, const operand *vectors);
operand fold_load(const step_emitter *e, const slot_cursor *at);

#endif
