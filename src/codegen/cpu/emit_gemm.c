/* The GEMM micro-kernel: a tile of sums in registers, and one outer product for each k. Each sum
 * takes its products in k order, so no schedule can change a bit of it. */
#include "codegen/cpu/emit.h"

#include <stddef.h>

enum { UNROLLED_DEPTH = 8, MOST_TILE_ROWS = 12 };

typedef struct tile_emitter {
    writer *w;
    const gemm_work *gemm;
    int rows;
    bool has_fma;
    llvm_type row_type; /* A whole row of the tile, which LLVM splits into registers. */
    int64_t entry_bytes;
    operand arguments, pitch, segment;
    operand next_k, sums[MOST_TILE_ROWS]; /* Variables. */
} tile_emitter;

static operand field(const tile_emitter *t, operand record, llvm_type type, size_t offset)
{
    return load(t->w, type, advance_by(t->w, record, (int64_t)offset));
}

static operand segment_flag(const tile_emitter *t, size_t offset)
{
    return resize(t->w, field(t, t->segment, integers(0, 8), offset), 1);
}

static operand add_pairs(writer *w, operand x, operand y, operand sum)
{
    enum { LANES = 8 };
    operand parts[MOST_VECTORS] = {0};
    for (int i = 0; i < x.type.lanes / LANES; i++)
        parts[i] = call_avx2(w, "pmadd.wd", integers(LANES, 32),
                             regroup(w, slice(w, x, i * LANES, LANES), 16),
                             regroup(w, slice(w, y, i * LANES, LANES), 16));
    return binary(w, "add", sum, concatenate(w, parts, x.type.lanes / LANES));
}

static operand multiply_add(const tile_emitter *t, operand x, operand y, operand sum)
{
    if (!x.type.is_float)
        return add_pairs(t->w, x, y, sum);
    if (t->has_fma)
        return intrinsic(t->w, "fma", (operand[]){x, y, sum}, 3);
    return binary(t->w, "fadd", binary(t->w, "fmul", x, y), sum);
}

static operand broadcast_entry(writer *w, llvm_type row_type, operand start, int64_t entry)
{
    llvm_type scalar = {0, row_type.bits, row_type.is_float};
    return broadcast(w, load(w, scalar, advance_by(w, start, entry * scalar.bits / 8)),
                     row_type.lanes);
}

static void emit_products(const tile_emitter *t, operand first, operand limit, int unrolled)
{
    writer *w = t->w;
    int64_t row_bytes = t->row_type.lanes * t->entry_bytes;
    loop depth = loop_begin(w, first, limit);
    operand a = advance(w, named(w, LLVM_POINTER, "%a"),
                        binary_with(w, "mul", depth.index, t->entry_bytes));
    operand b =
        advance(w, named(w, LLVM_POINTER, "%b"), binary_with(w, "mul", depth.index, row_bytes));
    for (int k = 0; k < unrolled; k++) {
        operand right = load(w, t->row_type, advance_by(w, b, k * row_bytes));
        for (int row = 0; row < t->rows; row++) {
            operand left =
                broadcast_entry(w, t->row_type, a, (int64_t)row * t->gemm->schedule.a_pitch + k);
            store(w, multiply_add(t, left, right, load(w, t->row_type, t->sums[row])),
                  t->sums[row]);
        }
    }
    loop_end(w, depth, unrolled);
}

static operand row_address(const tile_emitter *t, const char *base, int row, int bits)
{
    operand offset = binary_with(t->w, "mul", t->pitch, (int64_t)row * bits / 8);
    return advance(t->w, named(t->w, LLVM_POINTER, base), offset);
}

static void start_sums(const tile_emitter *t)
{
    writer *w = t->w;
    for (int row = 0; row < t->rows; row++)
        store(w, constant(w, t->row_type, 0), t->sums[row]);
    if (!t->gemm->carries)
        return;
    int continues = branch_begin(w, segment_flag(t, offsetof(segment, continues)));
    for (int row = 0; row < t->rows; row++)
        store(w, load(w, t->row_type, row_address(t, "%sums", row, t->row_type.bits)),
              t->sums[row]);
    branch_else(w, continues);
    branch_end(w, continues);
}

static void carry_sums(const tile_emitter *t)
{
    for (int row = 0; row < t->rows; row++)
        store(t->w, load(t->w, t->row_type, t->sums[row]),
              row_address(t, "%sums", row, t->row_type.bits));
}

static operand run_scales(const tile_emitter *t, size_t side)
{
    operand start = field(t, t->arguments, LLVM_POINTER,
                          offsetof(tile_arguments, scales) + side * sizeof(uintptr_t));
    operand offset =
        field(t, t->segment, integers(0, 32), offsetof(segment, scales) + side * sizeof(int32_t));
    return advance(t->w, start, resize(t->w, offset, 64));
}

/* The smaller scale goes first, so nothing overflows on the way to a result that fits. */
static operand add_scaled(const tile_emitter *t, operand total, operand sum, operand x, operand y)
{
    writer *w = t->w;
    operand bits[2] = {regroup(w, x, x.type.bits), regroup(w, y, y.type.bits)};
    operand smaller = convert(w, "bitcast", intrinsic(w, "umin", bits, 2), x.type);
    operand larger = convert(w, "bitcast", intrinsic(w, "umax", bits, 2), x.type);
    return multiply_add(t, binary(w, "fmul", sum, smaller), larger, total);
}

static void settle_sums(const tile_emitter *t)
{
    writer *w = t->w;
    bool is_scaled = t->gemm->numerics.summation == SUM_SCALED_RUNS;
    llvm_type type = floats(t->row_type.lanes, t->gemm->numerics.total_bits);
    operand by_row = {0}, by_column = {0};
    if (is_scaled) {
        by_row = run_scales(t, GEMM_A);
        by_column = load(w, type, run_scales(t, GEMM_B));
    }
    for (int row = 0; row < t->rows; row++) {
        operand address = row_address(t, "%totals", row, type.bits);
        operand sum = load(w, t->row_type, t->sums[row]), total = load(w, type, address);
        sum = convert(w, sum.type.is_float ? "fpext" : "sitofp", sum, type);
        if (is_scaled)
            total = add_scaled(t, total, sum, broadcast_entry(w, type, by_row, row), by_column);
        else
            total = binary(w, "fadd", sum, total);
        store(w, total, address);
    }
}

static void finish_sums(const tile_emitter *t)
{
    if (!t->gemm->settles) {
        carry_sums(t);
    } else if (!t->gemm->carries) {
        settle_sums(t);
    } else {
        int settles = branch_begin(t->w, segment_flag(t, offsetof(segment, settles)));
        settle_sums(t);
        branch_else(t->w, settles);
        carry_sums(t);
        branch_end(t->w, settles);
    }
}

void emit_tile_function(writer *w, const cpu_target *target, const gemm_work *gemm)
{
    function_begin(
        w, gemm->function,
        "ptr noalias %arguments, ptr noalias %a, ptr noalias %b, ptr %sums, ptr %totals");
    tile_emitter t = {.w = w,
                      .gemm = gemm,
                      .rows = gemm->schedule.tile_rows,
                      .has_fma = target->has_fma,
                      .row_type = {gemm->schedule.tile_columns, gemm->numerics.sum_bits,
                                   !gemm->numerics.in_pairs},
                      .entry_bytes = gemm->numerics.sum_bits / 8,
                      .arguments = named(w, LLVM_POINTER, "%arguments")};
    for (int row = 0; row < t.rows; row++)
        t.sums[row] = variable(w, t.row_type);
    t.next_k = variable(w, LLVM_I64);
    store(w, constant(w, LLVM_I64, 0), t.next_k);
    t.pitch = field(&t, t.arguments, LLVM_I64, offsetof(tile_arguments, pitch));
    operand segments = field(&t, t.arguments, LLVM_POINTER, offsetof(tile_arguments, segments));
    operand count = field(&t, t.arguments, LLVM_I64, offsetof(tile_arguments, segment_count));

    loop each = loop_begin(w, constant(w, LLVM_I64, 0), count);
    t.segment = advance(w, segments, binary_with(w, "mul", each.index, sizeof(segment)));
    operand length =
        resize(w, field(&t, t.segment, integers(0, 32), offsetof(segment, length)), 64);
    operand first = load(w, LLVM_I64, t.next_k), end = binary(w, "add", first, length);
    start_sums(&t);
    /* LLVM would regroup unrolled integer additions, and run out of registers. */
    if (!gemm->numerics.in_pairs) {
        operand even_end = binary(w, "add", first, binary_with(w, "and", length, -UNROLLED_DEPTH));
        emit_products(&t, first, even_end, UNROLLED_DEPTH);
        first = even_end;
    }
    emit_products(&t, first, end, 1);
    finish_sums(&t);
    store(w, end, t.next_k);
    loop_end(w, each, 1);
    function_end(w);
}
