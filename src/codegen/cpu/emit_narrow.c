/* The narrow kernel's loops, which decode strips in registers.
 *
 * A fast loop takes short cuts that change no bit while all numbers are of ordinary size. Whatever
 * is not leaves an infinity or a NaN in a sum, and an exact loop then does the segment again. That
 * one also takes the end of K. */
#include "codegen/cpu/emit_tile.h"

/* With A within RESCALING_BINADES of 1, and weights from 2^-24 to 2^17, these keep every sum a
 * multiple of 2^-149 and below 2^128, whether it is rescaled or not. */
enum { LEAST_SCALE = -32, END_OF_SCALES = 12, LEAST_SUM = -95, END_OF_SUMS = 93 };

/* Floats stop exactly at the end of K: a product with a padding of zero could still be NaN. */
static void add_turns(tile_emitter *t, operand first, operand end, int codes, bool is_fast)
{
    writer *w = t->w;
    const strip_work *strips = t->gemm->strips;
    int entries = codes / t->gemm->entry_codes;
    loop depth = loop_begin(w, first, end);
    strip_seek(&t->strips, depth.index, codes, is_fast ? strips->fast_body : strips->body);
    operand left = binary(w, "sub", end, depth.index);
    int whole = branch_begin(w, constant(w, integers(0, 1), 1));
    for (int k = 0; k < entries; k++) {
        if (k > 0 && !is_fast && !t->gemm->numerics.dot)
            branch_out_unless(w, compare(w, "sgt", left, constant(w, LLVM_I64, k)), whole);
        tile_add_outer_product(t, depth.index, k, entries,
                               convert(w, "bitcast", strip_read(&t->strips, k), t->row_type),
                               is_fast && strips->grid_count == 0 ? strips->rebias : 0);
    }
    branch_else(w, whole);
    branch_end(w, whole);
    loop_end(w, depth, entries);
}

static int64_t power_bits(int exponent)
{
    return (int64_t)(127 + exponent) << 23;
}

static operand is_outside(writer *w, operand bits, int least, int end)
{
    return compare(w, "uge", binary_with(w, "sub", bits, power_bits(least)),
                   constant(w, bits.type, power_bits(end) - power_bits(least)));
}

static operand nan_if(const tile_emitter *t, operand condition, operand bits)
{
    return convert(t->w, "bitcast", choose(t->w, condition, constant(t->w, bits.type, -1), bits),
                   t->row_type);
}

static operand magnitudes_of(const tile_emitter *t, int row)
{
    return binary_with(t->w, "and", regroup(t->w, load(t->w, t->row_type, t->sums[row]), 32),
                       INT32_MAX);
}

static void multiply_sums(const tile_emitter *t, operand by)
{
    for (int row = 0; row < t->rows; row++)
        store(t->w, binary(t->w, "fmul", load(t->w, t->row_type, t->sums[row]), by), t->sums[row]);
}

static void add_rescaled(tile_emitter *t, operand first, operand end)
{
    writer *w = t->w;
    const strip_work *strips = t->gemm->strips;
    for (int row = 0; row < t->rows; row++) {
        operand size = magnitudes_of(t, row);
        operand is_extreme = binary(w, "and", is_outside(w, size, LEAST_SUM, END_OF_SUMS),
                                    compare(w, "ne", size, constant(w, size.type, 0)));
        store(w, nan_if(t, is_extreme, regroup(w, load(w, t->row_type, t->sums[row]), 32)),
              t->sums[row]);
    }
    loop runs = loop_begin(w, first, end);
    operand scale = strip_read_scales(&t->strips, runs.index);
    operand rebiased_scale = binary_with(w, "add", scale, (int64_t)strips->rebias << 23);
    multiply_sums(
        t, nan_if(t, is_outside(w, scale, LEAST_SCALE, END_OF_SCALES),
                  binary(w, "sub", constant(w, scale.type, 2 * power_bits(0)), rebiased_scale)));
    add_turns(t, runs.index, binary_with(w, "add", runs.index, MOST_GROUP_CODES), strips->turn,
              true);
    multiply_sums(t, convert(w, "bitcast", rebiased_scale, t->row_type));
    loop_end(w, runs, MOST_GROUP_CODES);
}

static operand has_special_sum(const tile_emitter *t)
{
    writer *w = t->w;
    operand largest = magnitudes_of(t, 0);
    for (int row = 1; row < t->rows; row++)
        largest = intrinsic(w, "umax", (operand[]){largest, magnitudes_of(t, row)}, 2);
    return any_lane(w, compare(w, "sge", largest, constant(w, largest.type, power_bits(128))));
}

/* Returns the entry from which the exact loop must go on. */
static operand add_fast(tile_emitter *t, operand first, operand length)
{
    writer *w = t->w;
    const strip_work *strips = t->gemm->strips;
    operand end = binary(
        w, "add", first,
        binary_with(w, "and", length, -(strips->rescales ? MOST_GROUP_CODES : strips->turn)));
    end = choose(w, tile_needs_exact(t), first, end);
    if (strips->rescales)
        add_rescaled(t, first, end);
    else
        add_turns(t, first, end, strips->turn, true);
    if (!strips->rebias && !strips->rescales)
        return end;
    operand fails = has_special_sum(t);
    int again = branch_begin(w, fails);
    tile_start_sums(t, first);
    branch_else(w, again);
    branch_end(w, again);
    return choose(w, fails, first, end);
}

static void add_short_segment(tile_emitter *t, operand first, int place)
{
    const gemm_work *gemm = t->gemm;
    int entries = gemm->alignment / gemm->entry_codes;
    if (place == 0)
        strip_seek(&t->strips, first, gemm->group_segments * gemm->alignment, gemm->strips->body);
    for (int k = 0; k < entries; k++)
        tile_add_outer_product(t, first, k, entries, strip_read(&t->strips, place * entries + k),
                               0);
}

void tile_add_in_registers(tile_emitter *t, operand first, operand length, int place)
{
    if (t->gemm->group_segments) {
        add_short_segment(t, first, place);
        return;
    }
    const strip_work *strips = t->gemm->strips;
    operand end = binary(t->w, "add", first, length);
    add_turns(t, strips->fast_body ? add_fast(t, first, length) : first, end,
              t->gemm->numerics.dot ? t->gemm->alignment : strips->group, false);
}
