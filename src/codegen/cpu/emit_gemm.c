/* The GEMM micro-kernel: a tile of sums in registers, and one outer product for each entry. */
#include "codegen/cpu/emit_tile.h"

#include "base/numbers.h"

#include <stddef.h>

enum { FEWEST_FENCED_ROWS = 4 };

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
    operand first = advance(t->w, row == t->rows ? t->ones : t->a,
                            binary_with(t->w, "mul", index, t->entry_bytes));
    return broadcast_entry(t->w, type, first,
                           row == t->rows ? k : (int64_t)row * t->gemm->a_pitch + k);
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
    one = t->target->features & X86_V3 && !t->target->emulated ? hide(t->w, one) : one;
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
    for (int row = 0; row < t->rows + t->sums_columns; row++) {
        operand left = left_entry(t, t->row_type, index, row, k),
                sum = load(w, t->row_type, t->sums[row]);
        if (rebias)
            left = rebiased(t, left, rebias);
        if (n->dot == DOT_SHORT_QUADS) {
            t->chains[row] = dot_add(w, t->target, n->dot, left, right,
                                     k % n->chain ? t->chains[row] : (operand){0});
            if (t->rows >= FEWEST_FENCED_ROWS || t->row_type.lanes < t->gemm->blocking.tile_columns)
                t->chains[row] = in_each_register(w, t->target, fence, t->chains[row]);
            if ((k + 1) % n->chain == 0 || k + 1 == count)
                sum = binary(w, "add", sum, dot_widen(w, t->target, t->chains[row]));
        } else if (t->takes_bf16) {
            sum = add_bf16_pairs(w, t->target, left, right, sum);
        } else {
            sum = n->dot ? dot_add(w, t->target, n->dot, left, right, sum)
                         : multiply_add(w, t->target, left, right, sum);
        }
        /* LLVM would load many of A's entries early, and then spill them. */
        if (t->rows >= FEWEST_FENCED_ROWS && n->dot &&
            cpu_instruction_for(t->target, ADD_MIXED_QUADS))
            sum = in_each_register(w, t->target, fence, sum);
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

static void add_products(tile_emitter *t, operand first, operand length, int place)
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
        tile_add_in_registers(t, first, length, place);
    } else if (t->gemm->group_segments) {
        int entries = t->gemm->alignment / t->gemm->entry_codes;
        for (int k = 0; k < entries; k++)
            tile_add_outer_product(t, first, k, entries, right_entries(t, t->row_type, first, k),
                                   0);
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
    operand entry = binary(t->w, "add", binary_with(t->w, "mul", t->pitch, row), t->column);
    return advance(t->w, named(t->w, LLVM_POINTER, base),
                   binary_with(t->w, "mul", entry, bits / 8));
}

/* A row of a panel of B's, or the address of one of A's. */
static operand run_entries(const tile_emitter *t, run_grid which)
{
    writer *w = t->w;
    const grid_panel *g = &t->gemm->run_grids[which];
    size_t side = (size_t)run_grid_side(which);
    if (g->body) {
        operand k =
            binary(w, "add", t->first_k, binary_with(w, "mul", t->first, t->gemm->entry_codes));
        /* Unless zeros pad its start, a segment starts with its first entry. */
        if (g->run != FPJIT_WHOLE && g->run % t->gemm->alignment != 0)
            k = binary(w, "add", k,
                       binary_with(w, "urem", segment_number(t, offsetof(segment, first_k)),
                                   t->gemm->alignment));
        return plane_grid(&t->planes, g, k, 0, 1);
    }
    operand row = advance(w,
                          field(t, t->arguments, LLVM_POINTER,
                                offsetof(tile_arguments, run_grids) + which * sizeof(uintptr_t)),
                          segment_number(t, offsetof(segment, scales) + side * sizeof(int32_t)));
    return side == GEMM_A ? row
                          : load(w, integers(t->row_type.lanes, g->bits),
                                 advance(w, row, binary_with(w, "mul", t->column, g->bits / 8)));
}

/* One instruction multiplies them if both fit 16 bits, as the sums of short runs do. */
static operand times_zeros(const tile_emitter *t, operand sums, operand zeros)
{
    const gemm_numerics *n = &t->gemm->numerics;
    if (min64(n->runs[GEMM_A], n->runs[GEMM_B]) > INT16_MAX / UINT8_MAX ||
        !cpu_instruction_for(t->target, MULTIPLY_PAIRS))
        return binary(t->w, "mul", sums, zeros);
    return sum_of_pairs(t->w, t->target, sums, binary_with(t->w, "and", zeros, UINT16_MAX));
}

/* What takes out B's offset and zero points. */
static void add_heads(const tile_emitter *t, operand first)
{
    writer *w = t->w;
    const gemm_numerics *n = &t->gemm->numerics;
    operand zeros = n->keeps_zeros[GEMM_B] ? run_entries(t, B_ZEROS) : (operand){0};
    for (int row = 0; row < t->rows + t->sums_columns && entries_are_offset(n, GEMM_B); row++) {
        operand head = left_entry(t, t->row_type, first, row, -1);
        store(w,
              binary(w, "add", load(w, t->row_type, t->sums[row]),
                     zeros.name ? times_zeros(t, head, zeros) : head),
              t->sums[row]);
    }
}

/* Beside a chain of 16-bit sums, a head would only wait in a register that cannot be spared. */
static bool adds_heads_last(const tile_emitter *t)
{
    return t->gemm->numerics.dot == DOT_SHORT_QUADS;
}

void tile_start_sums(const tile_emitter *t, operand first)
{
    writer *w = t->w;
    const gemm_numerics *n = &t->gemm->numerics;
    for (int row = 0; row < t->rows + t->sums_columns; row++)
        store(w, constant(w, t->row_type, 0), t->sums[row]);
    if (!adds_heads_last(t))
        add_heads(t, first);
    if (!t->gemm->carries)
        return;
    int continues = branch_begin(w, segment_flag(t, offsetof(segment, continues)));
    for (int row = 0; row < t->rows; row++) {
        operand carried = load(w, t->row_type, row_address(t, "%sums", row, t->row_type.bits));
        store(w, n->dot ? binary(w, "add", carried, load(w, t->row_type, t->sums[row])) : carried,
              t->sums[row]);
    }
    branch_else(w, continues);
    branch_end(w, continues);
}

/* Takes A's zero points and offset out of the sums. The wide skeleton finds B's sums beforehand. */
static void correct_by_columns(const tile_emitter *t, operand number)
{
    writer *w = t->w;
    const gemm_numerics *n = &t->gemm->numerics;
    operand place =
        advance(w, field(t, t->arguments, LLVM_POINTER, offsetof(tile_arguments, column_sums)),
                binary_with(w, "mul", number, 4 * (int64_t)t->gemm->blocking.panel_columns));
    operand of_b = load(w, t->row_type, t->sums_columns ? t->sums[t->rows] : place);
    if (t->rows == 0)
        store(w, of_b, place);
    operand zeros = n->keeps_zeros[GEMM_A] ? run_entries(t, A_ZEROS) : (operand){0};
    for (int row = 0; row < t->rows; row++) {
        operand zero = zeros.name ? broadcast_entry(w, t->row_type, zeros, row)
                                  : constant(w, t->row_type, -n->offsets[GEMM_A]);
        store(w, binary(w, "add", load(w, t->row_type, t->sums[row]), binary(w, "mul", zero, of_b)),
              t->sums[row]);
    }
}

static void carry_sums(const tile_emitter *t)
{
    for (int row = 0; row < t->rows; row++)
        store(t->w, load(t->w, t->row_type, t->sums[row]),
              row_address(t, "%sums", row, t->row_type.bits));
}

/* Unless a model says how, A's scale goes first. If it is so large that a result which fits could
 * overflow on the way, B's does. */
static operand add_scaled(const tile_emitter *t, operand total, operand sum, operand x, operand y,
                          bool may_be_large)
{
    writer *w = t->w;
    if (t->gemm->promotion)
        return apply_model(t, t->gemm->promotion, 0,
                           (operand[]){regroup(w, total, 32), regroup(w, sum, 32),
                                       regroup(w, x, 32), regroup(w, y, 32)});
    operand first = x;
    if (may_be_large) {
        operand size = binary_with(w, "and", regroup(w, x, 32), INT32_MAX);
        operand is_large = compare(
            w, "sge", size, constant(w, size.type, (int64_t)(127 + FIRST_SCALE_BINADES) << 23));
        first = choose(w, is_large, y, x);
        y = choose(w, is_large, x, y);
    }
    return multiply_add(w, t->target, binary(w, "fmul", sum, first), y, total);
}

typedef struct run_factors {
    operand by_row, by_column, remainders;
} run_factors;

static void add_to_totals(const tile_emitter *t, const run_factors *by, bool may_be_large)
{
    writer *w = t->w;
    llvm_type type = floats(t->row_type.lanes, t->gemm->numerics.total_bits);
    for (int row = 0; row < t->rows; row++) {
        operand address = row_address(t, "%totals", row, type.bits);
        operand sum = load(w, t->row_type, t->sums[row]), total = load(w, type, address);
        sum = convert(w, sum.type.is_float ? "fpext" : "sitofp", sum, type);
        if (!by->by_row.name) {
            store(w, binary(w, "fadd", sum, total), address);
            continue;
        }
        operand scale = broadcast_entry(w, type, by->by_row, row);
        if (by->remainders.name) {
            operand of_a = left_entry(t, t->row_type, t->first, row, -1);
            total = add_scaled(t, total, convert(w, "sitofp", of_a, type), scale,
                               convert(w, "bitcast", by->remainders, type), may_be_large);
        }
        store(w,
              add_scaled(t, total, sum, scale, convert(w, "bitcast", by->by_column, type),
                         may_be_large),
              address);
    }
}

static void promote_sums(const tile_emitter *t)
{
    const gemm_numerics *n = &t->gemm->numerics;
    run_factors by = {0};
    if (n->scales_runs) {
        by.by_row = run_entries(t, A_SCALES);
        by.by_column = run_entries(t, B_SCALES);
    }
    if (n->has_remainders)
        by.remainders = run_entries(t, B_REMAINDERS);
    if (!scales_need_care(n)) {
        add_to_totals(t, &by, false);
        return;
    }
    int is_extreme = branch_begin(t->w, tile_needs_exact(t));
    add_to_totals(t, &by, true);
    branch_else(t->w, is_extreme);
    add_to_totals(t, &by, false);
    branch_end(t->w, is_extreme);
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

static void add_segment(tile_emitter *t, operand number, int place)
{
    writer *w = t->w;
    t->segment = advance(w, t->segments, binary_with(w, "mul", number, sizeof(segment)));
    /* Every load waits for these two, so segments of one length do not look them up. */
    bool is_regular = t->gemm->group_segments;
    operand first = t->first =
        is_regular ? binary_with(w, "mul", number, t->gemm->alignment / t->gemm->entry_codes)
                   : segment_number(t, offsetof(segment, b_first));
    operand lead =
        is_regular
            ? binary(w, "add", t->first_of_a,
                     binary_with(w, "mul", number, entries_are_offset(&t->gemm->numerics, GEMM_B)))
            : binary(w, "sub", segment_number(t, offsetof(segment, a_first)), first);
    lead = binary_with(w, "mul", lead, t->entry_bytes);
    t->a = advance(w, named(w, LLVM_POINTER, "%a"), lead);
    t->ones =
        advance(w, field(t, t->arguments, LLVM_POINTER, offsetof(tile_arguments, ones)), lead);
    tile_start_sums(t, first);
    add_products(t, first, segment_number(t, offsetof(segment, length)), place);
    if (adds_heads_last(t))
        add_heads(t, first);
    if (entries_are_offset(&t->gemm->numerics, GEMM_A))
        correct_by_columns(t, number);
    if (t->rows > 0)
        finish_sums(t);
}

/* As many segments as share a group of codes. */
static void add_group(tile_emitter *t, operand first, operand count, int together)
{
    writer *w = t->w;
    int group = branch_begin(w, constant(w, integers(0, 1), 1));
    for (int place = 0; place < together; place++) {
        operand number = binary_with(w, "add", first, place);
        if (place > 0)
            branch_out_unless(w, compare(w, "slt", number, count), group);
        add_segment(t, number, place);
    }
    branch_else(w, group);
    branch_end(w, group);
}

/* Choosing among tables takes a register for each of sums. */
static int columns_in_registers(const cpu_target *target, const gemm_work *gemm)
{
    int step = cpu_target_step(target);
    if (gemm->blocking.tile_columns <= step)
        return gemm->blocking.tile_columns;
    return strips_have_selector(gemm->strips) ? step / 2 : step;
}

static void add_group_at(tile_emitter t, operand column, operand first, operand count, int together)
{
    writer *w = t.w;
    t.column = column;
    plane_reader_move(&t.planes, column);
    plane_reader_move(&t.strips.planes, column);
    for (int i = 0; i < t.gemm->strips->grid_count; i++)
        t.strips.grids[i] = advance(w, t.strips.grids[i], binary_with(w, "mul", column, 4));
    add_group(&t, first, count, together);
}

/* A tile's two strips take turns, so that memory has two streams. */
static void add_group_in_turns(const tile_emitter *t, operand first, operand count, int together)
{
    writer *w = t->w;
    loop each = loop_begin(w, t->column, constant(w, LLVM_I64, 2));
    for (int within = 0; within < PREPACKED_COLUMNS; within += t->row_type.lanes)
        add_group_at(
            *t, binary_with(w, "or", binary_with(w, "mul", each.index, PREPACKED_COLUMNS), within),
            first, count, together);
    loop_end(w, each, 1);
}

static void emit_tile_function(tile_emitter t, int function)
{
    writer *w = t.w;
    const gemm_work *gemm = t.gemm;
    function_begin(w, function, TILE_PARAMETERS);
    t.row_type = (llvm_type){columns_in_registers(t.target, gemm), gemm->numerics.sum_bits,
                             !gemm->numerics.dot};
    t.entry_bytes = gemm->numerics.sum_bits / 8;
    t.arguments = named(w, LLVM_POINTER, "%arguments");
    for (int row = 0; row < t.rows + t.sums_columns; row++)
        t.sums[row] = variable(w, t.row_type);
    if (gemm->blocking.feed == FEED_REGISTERS)
        t.strips = strip_reader_open(w, t.target, gemm, t.row_type.lanes);
    t.planes = plane_reader_open(w, t.target, gemm, t.row_type.lanes);
    t.pitch = ARGUMENT(&t, pitch);
    t.column = constant(w, LLVM_I64, 0);
    t.first_k = ARGUMENT(&t, first_k);
    t.segment = t.segments =
        field(&t, t.arguments, LLVM_POINTER, offsetof(tile_arguments, segments));
    t.first_of_a = segment_number(&t, offsetof(segment, a_first));

    operand count = ARGUMENT(&t, segment_count);
    int together = (int)max64(gemm->group_segments, 1);
    loop each = loop_begin(w, constant(w, LLVM_I64, 0), count);
    if (t.row_type.lanes < gemm->blocking.tile_columns)
        add_group_in_turns(&t, each.index, count, together);
    else
        add_group(&t, each.index, count, together);
    loop_end(w, each, together);
    function_end(w);
}

void emit_gemm_functions(writer *w, const cpu_target *target, const gemm_work *gemm)
{
    int rows = gemm->blocking.tile_rows;
    bool sums_columns = entries_are_offset(&gemm->numerics, GEMM_A);
    bool is_narrow = gemm->blocking.feed == FEED_REGISTERS;
    if (gemm->blocking.feed != FEED_ROWS)
        emit_tile_function((tile_emitter){w, target, gemm, rows, sums_columns && is_narrow},
                           gemm->function);
    if (sums_columns && !is_narrow)
        emit_tile_function((tile_emitter){w, target, gemm, 0, true}, gemm->summing_function);
    if (gemm->blocking.takes_bf16)
        emit_tile_function((tile_emitter){w, target, gemm, rows, .takes_bf16 = true},
                           gemm->bf16_function);
    if (gemm->strips && !gemm->strips->prepacked)
        emit_transposing_function(w, target, gemm->strips);
    if (gemm->blocking.feed == FEED_STRIPS)
        emit_decoding_function(w, target, gemm);
}
