/* The GEMM micro-kernel: a tile of sums in registers, and one outer product for each k. Each sum
 * takes its products in k order, so no schedule can change a bit of it. */
#include "codegen/cpu/emit.h"

enum { UNROLLED_DEPTH = 4, MOST_TILE_ROWS = 12 };

typedef struct tile_emitter {
    writer *w;
    const gemm_schedule *schedule;
    bool has_fma;
    llvm_type row_type; /* A whole row of the tile, which LLVM splits into registers. */
    int64_t entry_bytes;
    operand a, b, pitch;
    operand sums[MOST_TILE_ROWS]; /* Variables. */
} tile_emitter;

static operand multiply_add(const tile_emitter *t, operand x, operand y, operand sum)
{
    if (t->has_fma)
        return intrinsic(t->w, "fma", (operand[]){x, y, sum}, 3);
    return binary(t->w, "fadd", binary(t->w, "fmul", x, y), sum);
}

static operand broadcast_entry(const tile_emitter *t, operand start, int64_t entry)
{
    operand value =
        load(t->w, floats(0, t->row_type.bits), advance_by(t->w, start, entry * t->entry_bytes));
    return broadcast(t->w, value, t->row_type.lanes);
}

static void emit_products(const tile_emitter *t, operand first, operand limit, int unrolled)
{
    writer *w = t->w;
    int64_t row_bytes = t->row_type.lanes * t->entry_bytes;
    loop depth = loop_begin(w, first, limit);
    operand a = advance(w, t->a, binary_with(w, "mul", depth.index, t->entry_bytes));
    operand b = advance(w, t->b, binary_with(w, "mul", depth.index, row_bytes));
    for (int k = 0; k < unrolled; k++) {
        operand right = load(w, t->row_type, advance_by(w, b, k * row_bytes));
        for (int row = 0; row < t->schedule->tile_rows; row++) {
            operand left = broadcast_entry(t, a, (int64_t)row * t->schedule->a_pitch + k);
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
    int is_first = branch_begin(w, write_value(w, integers(0, 1), "icmp eq ptr %%from, null"));
    for (int row = 0; row < t->schedule->tile_rows; row++)
        store(w, constant(w, t->row_type, 0), t->sums[row]);
    branch_else(w, is_first);
    for (int row = 0; row < t->schedule->tile_rows; row++)
        store(w, load(w, t->row_type, row_address(t, "%from", row, t->row_type.bits)),
              t->sums[row]);
    branch_end(w, is_first);
}

static operand settled(const tile_emitter *t, const gemm_numerics *numerics, int row, operand sum,
                       operand total)
{
    writer *w = t->w;
    if (numerics->summation != SUM_INTEGER_RUNS)
        return binary(w, "fadd", convert(w, "fpext", sum, total.type), total);
    operand left = broadcast_entry(t, named(w, LLVM_POINTER, "%a_scales"), row);
    operand right = load(w, t->row_type, named(w, LLVM_POINTER, "%b_scales"));
    return multiply_add(t, binary(w, "fmul", sum, left), right, total);
}

void emit_tile_function(writer *w, const cpu_target *target, const gemm_work *gemm, bool settles)
{
    const gemm_schedule *s = &gemm->schedule;
    function_begin(w, settles ? gemm->settle : gemm->carry,
                   "i64 %depth, ptr noalias %a, ptr noalias %b, ptr %from, ptr %to, i64 %pitch, "
                   "ptr noalias %a_scales, ptr noalias %b_scales");
    tile_emitter t = {.w = w,
                      .schedule = s,
                      .has_fma = target->has_fma,
                      .row_type = floats(s->tile_columns, gemm->numerics.sum_bits),
                      .entry_bytes = gemm->numerics.sum_bits / 8,
                      .a = named(w, LLVM_POINTER, "%a"),
                      .b = named(w, LLVM_POINTER, "%b"),
                      .pitch = named(w, LLVM_I64, "%pitch")};
    for (int row = 0; row < s->tile_rows; row++)
        t.sums[row] = variable(w, t.row_type);

    start_sums(&t);
    operand depth = named(w, LLVM_I64, "%depth");
    operand even_part = binary_with(w, "and", depth, -UNROLLED_DEPTH);
    emit_products(&t, constant(w, LLVM_I64, 0), even_part, UNROLLED_DEPTH);
    emit_products(&t, even_part, depth, 1);

    llvm_type stored = settles ? floats(s->tile_columns, gemm->numerics.total_bits) : t.row_type;
    for (int row = 0; row < s->tile_rows; row++) {
        operand address = row_address(&t, "%to", row, stored.bits);
        operand sum = load(w, t.row_type, t.sums[row]);
        store(w, settles ? settled(&t, &gemm->numerics, row, sum, load(w, stored, address)) : sum,
              address);
    }
    function_end(w);
}
