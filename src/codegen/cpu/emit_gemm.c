/* The GEMM micro-kernel: a tile of sums in registers, and one outer product for each entry. */
#include "codegen/cpu/emit_tile.h"

#include "base/numbers.h"

#include <stddef.h>

static operand field(const tile_emitter *t, operand record, llvm_type type, size_t offset)
{
    return load(t->w, type, advance_by(t->w, record, (int64_t)offset));
}

static operand segment_flag(const tile_emitter *t, size_t offset)
{
    return resize(t->w, field(t, t->segment, integers(0, 8), offset), 1);
}

static operand segment_number(const tile_emitter *t, size_t offset)
{
    return resize(t->w, field(t, t->segment, integers(0, 32), offset), 64);
}

#define ARGUMENT(t, name) field(t, (t)->arguments, LLVM_I64, offsetof(tile_arguments, name))

operand tile_needs_exact(const tile_emitter *t)
{
    return resize(t->w,
                  field(t, t->arguments, integers(0, 8), offsetof(tile_arguments, needs_exact)), 1);
}

static operand multiply_add(writer *w, const cpu_target *target, operand x, operand y, operand sum)
{
    if (cpu_target_traits(target).has_fma)
        return intrinsic(w, "fma", (operand[]){x, y, sum}, 3);
    return binary(w, "fadd", binary(w, "fmul", x, y), sum);
}

static operand broadcast_entry(writer *w, llvm_type row_type, operand start, int64_t entry)
{
    llvm_type scalar = {0, row_type.bits, row_type.is_float};
    return broadcast(w, load(w, scalar, advance_by(w, start, entry * scalar.bits / 8)),
                     row_type.lanes);
}

void accumulate_store(const step_emitter *e, const slot_cursor *at, const operand *vectors)
{
    writer *w = e->w;
    llvm_type type = floats(e->lanes, 32);
    operand a = advance(w, e->left, binary_with(w, "mul", e->row, 4));
    for (int64_t row = 0; row < e->gemm->blocking.tile_rows; row++) {
        operand left = broadcast_entry(w, type, a, row * e->gemm->a_pitch);
        for (int v = 0; v < e->vectors; v++) {
            operand address =
                advance(w, stream_address(e, at, v), binary_with(w, "mul", e->sums_pitch, row));
            store(w,
                  multiply_add(w, e->target, left, convert(w, "bitcast", vectors[v], type),
                               load(w, type, address)),
                  address);
        }
    }
}

/* ---- Products ---- */

static operand left_entry(const tile_emitter *t, llvm_type type, operand index, int row, int k)
{
    operand first = advance(t->w, t->a, binary_with(t->w, "mul", index, t->entry_bytes));
    return broadcast_entry(t->w, type, first, (int64_t)row * t->gemm->a_pitch + k);
}

static operand right_entries(const tile_emitter *t, llvm_type type, operand index, int k)
{
    writer *w = t->w;
    int64_t row_bytes = type.lanes * t->entry_bytes;
    operand first =
        advance(w, named(w, LLVM_POINTER, "%b"), binary_with(w, "mul", index, row_bytes));
    return load(w, type, advance_by(w, first, k * row_bytes));
}

/* LLVM would multiply before it broadcasts, and on x86 only a broadcast from memory is free. */
static operand rebiased(const tile_emitter *t, operand left, int rebias)
{
    operand one = slice(t->w, left, 0, t->target->lanes), copies[MOST_VECTORS];
    one = cpu_target_traits(t->target).has_packed_bytes ? hide(t->w, one) : one;
    one = binary(t->w, "fmul", one, constant(t->w, one.type, (int64_t)(127 + rebias) << 23));
    for (int i = 0; i < MOST_VECTORS; i++)
        copies[i] = one;
    return concatenate(t->w, copies, left.type.lanes / t->target->lanes);
}

void tile_add_outer_product(tile_emitter *t, operand index, int k, int count, operand right,
                            int rebias)
{
    writer *w = t->w;
    const gemm_numerics *n = &t->gemm->numerics;
    for (int row = 0; row < t->rows; row++) {
        operand left = left_entry(t, t->row_type, index, row, k),
                sum = load(w, t->row_type, t->sums[row]);
        if (rebias)
            left = rebiased(t, left, rebias);
        if (n->dot == DOT_SHORT_QUADS) {
            t->chains[row] = dot_add(w, t->target, n->dot, left, right,
                                     k % n->chain ? t->chains[row] : (operand){0});
            if ((k + 1) % n->chain == 0 || k + 1 == count)
                sum = binary(w, "add", sum, dot_widen(w, t->target, t->chains[row]));
        } else {
            sum = n->dot ? dot_add(w, t->target, n->dot, left, right, sum)
                         : multiply_add(w, t->target, left, right, sum);
        }
        store(w, sum, t->sums[row]);
    }
}

static void add_from_panel(tile_emitter *t, operand first, operand end, int unrolled)
{
    loop depth = loop_begin(t->w, first, end);
    for (int k = 0; k < unrolled; k++)
        tile_add_outer_product(t, depth.index, k, unrolled,
                               right_entries(t, t->row_type, depth.index, k), 0);
    loop_end(t->w, depth, unrolled);
}

static operand apply_model(const tile_emitter *t, const lane_program *body, int row,
                           const operand *inputs)
{
    step_emitter e = {.w = t->w,
                      .lanes = t->target->lanes,
                      .vectors = t->row_type.lanes / t->target->lanes,
                      .target = t->target,
                      .row = binary_with(t->w, "add", ARGUMENT(t, first.rows), row),
                      .column = ARGUMENT(t, first.columns),
                      .whole_columns = ARGUMENT(t, whole_columns),
                      .words =
                          field(t, t->arguments, LLVM_POINTER, offsetof(tile_arguments, words))};
    return convert(t->w, "bitcast", emit_function_of(&e, body, inputs), t->row_type);
}

static void add_by_model(const tile_emitter *t, const lane_program *step, operand first,
                         operand end)
{
    writer *w = t->w;
    llvm_type bits = integers(t->row_type.lanes, 32);
    int group = t->gemm->numerics.group;
    loop depth = loop_begin(w, first, end);
    operand *inputs = ARENA_NEW(w->out->memory, operand, STEP_FACTORS + 2 * (size_t)group);
    inputs[STEP_K] = broadcast(
        w, resize(w, binary(w, "add", ARGUMENT(t, first_k), depth.index), 32), bits.lanes);
    for (int row = 0; row < t->rows; row++) {
        inputs[STEP_SUM] = regroup(w, load(w, t->row_type, t->sums[row]), 32);
        for (int k = 0; k < group; k++) {
            inputs[STEP_FACTORS + 2 * k] = left_entry(t, bits, depth.index, row, k);
            inputs[STEP_FACTORS + 2 * k + 1] = right_entries(t, bits, depth.index, k);
        }
        store(w, apply_model(t, step, row, inputs), t->sums[row]);
    }
    loop_end(w, depth, group);
}

static void add_products(tile_emitter *t, operand first, operand length)
{
    writer *w = t->w;
    int unroll = t->gemm->blocking.unroll;
    operand end = binary(w, "add", first, length);
    if (t->gemm->in_range_step) {
        operand in_range_end = choose(w, tile_needs_exact(t), first, end);
        add_by_model(t, t->gemm->in_range_step, first, in_range_end);
        add_by_model(t, t->gemm->step, in_range_end, end);
    } else if (t->gemm->step) {
        add_by_model(t, t->gemm->step, first, end);
    } else if (t->gemm->blocking.feed == FEED_REGISTERS) {
        tile_add_in_registers(t, first, length);
    } else {
        operand even_end = binary(w, "add", first, binary_with(w, "and", length, -unroll));
        add_from_panel(t, first, even_end, unroll);
        if (unroll > 1)
            add_from_panel(t, even_end, end, 1);
    }
}

/* ---- Sums and totals ---- */

static operand row_address(const tile_emitter *t, const char *base, int row, int bits)
{
    operand offset = binary_with(t->w, "mul", t->pitch, (int64_t)row * bits / 8);
    return advance(t->w, named(t->w, LLVM_POINTER, base), offset);
}

static operand first_sum(const tile_emitter *t, operand first, int row)
{
    return t->gemm->numerics.offset && !t->gemm->numerics.has_remainders
               ? left_entry(t, t->row_type, first, row, -1)
               : constant(t->w, t->row_type, 0);
}

void tile_start_sums(const tile_emitter *t, operand first)
{
    writer *w = t->w;
    for (int row = 0; row < t->rows; row++)
        store(w, first_sum(t, first, row), t->sums[row]);
    if (!t->gemm->carries)
        return;
    int continues = branch_begin(w, segment_flag(t, offsetof(segment, continues)));
    for (int row = 0; row < t->rows; row++) {
        operand carried = load(w, t->row_type, row_address(t, "%sums", row, t->row_type.bits));
        store(w,
              t->gemm->numerics.offset ? binary(w, "add", carried, first_sum(t, first, row))
                                       : carried,
              t->sums[row]);
    }
    branch_else(w, continues);
    branch_end(w, continues);
}

static void carry_sums(const tile_emitter *t)
{
    for (int row = 0; row < t->rows; row++)
        store(t->w, load(t->w, t->row_type, t->sums[row]),
              row_address(t, "%sums", row, t->row_type.bits));
}

/* `argument` is the place of a panel's address, whose rows are those of this side's scales. */
static operand run_entries(const tile_emitter *t, size_t argument, size_t side)
{
    return advance(t->w, field(t, t->arguments, LLVM_POINTER, argument),
                   segment_number(t, offsetof(segment, scales) + side * sizeof(int32_t)));
}

static operand run_scales(const tile_emitter *t, size_t side)
{
    return run_entries(t, offsetof(tile_arguments, scales) + side * sizeof(uintptr_t), side);
}

static operand run_offsets(const tile_emitter *t, llvm_type type, size_t index)
{
    return load(
        t->w, type,
        run_entries(t, offsetof(tile_arguments, offsets) + index * sizeof(uintptr_t), GEMM_B));
}

/* Unless a model says how, the smaller scale goes first, so nothing overflows on the way to a
 * result that fits. */
static operand add_scaled(const tile_emitter *t, operand total, operand sum, operand x, operand y)
{
    writer *w = t->w;
    operand bits[2] = {regroup(w, x, x.type.bits), regroup(w, y, y.type.bits)};
    if (t->gemm->promotion)
        return apply_model(
            t, t->gemm->promotion, 0,
            (operand[]){regroup(w, total, 32), regroup(w, sum, 32), bits[0], bits[1]});
    operand smaller = convert(w, "bitcast", intrinsic(w, "umin", bits, 2), x.type);
    operand larger = convert(w, "bitcast", intrinsic(w, "umax", bits, 2), x.type);
    return multiply_add(w, t->target, binary(w, "fmul", sum, smaller), larger, total);
}

static void promote_sums(const tile_emitter *t)
{
    writer *w = t->w;
    bool is_scaled = t->gemm->numerics.scales_runs;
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
        /* These integers are small, so the zero point's share comes off exactly. */
        if (t->gemm->numerics.has_remainders) {
            operand of_a =
                left_entry(t, type, segment_number(t, offsetof(segment, b_first)), row, -1);
            sum = multiply_add(w, t->target, of_a, run_offsets(t, type, 0), sum);
            total = multiply_add(w, t->target,
                                 binary(w, "fmul", of_a, broadcast_entry(w, type, by_row, row)),
                                 run_offsets(t, type, 1), total);
        }
        if (is_scaled)
            total = add_scaled(t, total, sum, broadcast_entry(w, type, by_row, row), by_column);
        else
            total = binary(w, "fadd", sum, total);
        store(w, total, address);
    }
}

static void finish_sums(const tile_emitter *t)
{
    if (!t->gemm->promotes) {
        carry_sums(t);
    } else if (!t->gemm->carries) {
        promote_sums(t);
    } else {
        int promotes = branch_begin(t->w, segment_flag(t, offsetof(segment, promotes)));
        promote_sums(t);
        branch_else(t->w, promotes);
        carry_sums(t);
        branch_end(t->w, promotes);
    }
}

static void emit_tile_function(writer *w, const cpu_target *target, const gemm_work *gemm)
{
    function_begin(w, gemm->function, TILE_PARAMETERS);
    tile_emitter t = {
        .w = w,
        .target = target,
        .gemm = gemm,
        .rows = gemm->blocking.tile_rows,
        .row_type = {gemm->blocking.tile_columns, gemm->numerics.sum_bits, !gemm->numerics.dot},
        .entry_bytes = gemm->numerics.sum_bits / 8,
        .arguments = named(w, LLVM_POINTER, "%arguments")};
    for (int row = 0; row < t.rows; row++)
        t.sums[row] = variable(w, t.row_type);
    if (gemm->blocking.feed == FEED_REGISTERS)
        t.strips = strip_reader_open(w, target, gemm, t.row_type.lanes);
    t.pitch = ARGUMENT(&t, pitch);
    operand segments = field(&t, t.arguments, LLVM_POINTER, offsetof(tile_arguments, segments));

    loop each = loop_begin(w, constant(w, LLVM_I64, 0), ARGUMENT(&t, segment_count));
    t.segment = advance(w, segments, binary_with(w, "mul", each.index, sizeof(segment)));
    operand first = segment_number(&t, offsetof(segment, b_first));
    operand lead = binary(w, "sub", segment_number(&t, offsetof(segment, a_first)), first);
    t.a = advance(w, named(w, LLVM_POINTER, "%a"), binary_with(w, "mul", lead, t.entry_bytes));
    tile_start_sums(&t, first);
    add_products(&t, first, segment_number(&t, offsetof(segment, length)));
    finish_sums(&t);
    loop_end(w, each, 1);
    function_end(w);
}

void emit_gemm_functions(writer *w, const cpu_target *target, const gemm_work *gemm)
{
    if (gemm->blocking.feed != FEED_ROWS)
        emit_tile_function(w, target, gemm);
    if (gemm->strips && !gemm->strips->prepacked)
        emit_transposing_function(w, target, gemm->strips);
    if (gemm->blocking.feed == FEED_STRIPS)
        emit_decoding_function(w, target, gemm);
}
