/* The transposition of a strip of B, as bare words. */
#include "codegen/cpu/emit.h"

static void transpose_squares(writer *w, operand *rows, int count)
{
    for (int span = 1; span < count; span *= 2) {
        operand mixed[8] = {0};
        for (int i = 0; i < count; i++)
            mixed[i] = interleave(w, rows[i / 2], rows[i / 2 + count / 2], i % 2);
        memcpy(rows, mixed, (size_t)count * sizeof *rows);
    }
}

/* Variables: the largest magnitude's code with its sign set, and the least code as a signed byte.
 */
typedef struct byte_scan {
    const format *format;
    operand largest, least;
} byte_scan;

static void scan_bytes(writer *w, const byte_scan *scan, operand words)
{
    operand bytes = regroup(w, words, 8),
            raised = binary_with(w, "or", bytes, scan->format->is_signed ? 0x80 : 0);
    store(w, intrinsic(w, "umax", (operand[]){load(w, bytes.type, scan->largest), raised}, 2),
          scan->largest);
    store(w, intrinsic(w, "smin", (operand[]){load(w, bytes.type, scan->least), bytes}, 2),
          scan->least);
}

static void report_scan(writer *w, const byte_scan *scan)
{
    const format *f = scan->format;
    llvm_type bytes = integers(STRIP_CHUNK_BYTES, 8);
    operand found =
        compare(w, "ugt", load(w, bytes, scan->largest),
                constant(w, bytes, (int64_t)format_largest_code(f) | (f->is_signed ? 0x80 : 0)));
    if (f->is_signed && !format_has_negative_zero(f))
        found = binary(w, "or", found,
                       compare(w, "eq", load(w, bytes, scan->least), constant(w, bytes, 0x80)));
    int any = branch_begin(w, any_lane(w, found));
    store(w, constant(w, integers(0, 8), 1), named(w, LLVM_POINTER, "%has_special"));
    branch_else(w, any);
    branch_end(w, any);
}

static void transpose_short_words(writer *w, const operand *from, operand to, int64_t row_bytes,
                                  const byte_scan *scan)
{
    operand rows[8] = {0};
    for (int i = 0; i < 8; i++) {
        rows[i] = load(w, integers(16, 16), from[i]);
        if (scan->format)
            scan_bytes(w, scan, rows[i]);
    }
    transpose_squares(w, rows, 8);
    for (int i = 0; i < 16; i++)
        store(w, slice(w, rows[i % 8], i / 8 * 8, 8), advance_by(w, to, i * row_bytes));
}

static void transpose_long_words(writer *w, const operand *from, operand to, int64_t row_bytes)
{
    for (int64_t half = 0; half < 2; half++) {
        operand rows[4] = {0};
        for (int i = 0; i < 4; i++)
            rows[i] = concatenate(
                w,
                (operand[]){load(w, integers(4, 32), advance_by(w, from[i], 16 * half)),
                            load(w, integers(4, 32), advance_by(w, from[i + 4], 16 * half))},
                2);
        transpose_squares(w, rows, 4);
        for (int i = 0; i < 4; i++)
            store(w, rows[i], advance_by(w, to, (4 * half + i) * row_bytes));
    }
}

/* Eight rows at a time: at a pitch that is a power of two, more would not share the L1 cache. */
void emit_transposing_function(writer *w, const cpu_target *target, const strip_work *strips)
{
    function_begin(
        w, strips->transposing,
        "ptr noalias %codes, i64 %pitch, i64 %chunks, ptr noalias %words, ptr %has_special");
    llvm_type bytes = integers(STRIP_CHUNK_BYTES, 8);
    byte_scan scan = {strips->scanned, variable(w, bytes), variable(w, bytes)};
    store(w, constant(w, bytes, 0), scan.largest);
    store(w, constant(w, bytes, 0), scan.least);
    int64_t word_bytes = strips->word_bits / 8, row_bytes = cpu_target_step(target) * word_bytes;
    for (int first = 0; first < cpu_target_step(target); first += 8) {
        operand starts[8] = {0}, from[8] = {0};
        for (int i = 0; i < 8; i++)
            starts[i] = advance(w, named(w, LLVM_POINTER, "%codes"),
                                binary_with(w, "mul", named(w, LLVM_I64, "%pitch"), first + i));
        loop chunks = loop_begin(w, constant(w, LLVM_I64, 0), named(w, LLVM_I64, "%chunks"));
        operand offset = binary_with(w, "mul", chunks.index, STRIP_CHUNK_BYTES);
        for (int i = 0; i < 8; i++)
            from[i] = advance(w, starts[i], offset);
        operand to = advance(w, advance_by(w, named(w, LLVM_POINTER, "%words"), first * word_bytes),
                             binary_with(w, "mul", offset, cpu_target_step(target)));
        if (word_bytes == 2)
            transpose_short_words(w, from, to, row_bytes, &scan);
        else
            transpose_long_words(w, from, to, row_bytes);
        loop_end(w, chunks, 1);
    }
    if (scan.format)
        report_scan(w, &scan);
    function_end(w);
}
