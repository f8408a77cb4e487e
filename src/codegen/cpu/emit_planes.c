/* Prepacked planes, read where they lie. */
#include "codegen/cpu/emit.h"

#include "base/numbers.h"

#include <stddef.h>

static int64_t row_bytes_of(const prepacked_plane *plane)
{
    return (int64_t)PREPACKED_COLUMNS * order_word_bytes(plane->order);
}

plane_reader plane_reader_open(writer *w, const cpu_target *target, const gemm_work *gemm,
                               int columns)
{
    plane_reader r = {w, target, gemm, columns};
    if (!gemm->strips || !gemm->strips->prepacked)
        return r;
    operand column = argument_at(w, LLVM_I64, offsetof(tile_arguments, first.columns));
    operand pair = binary_with(w, "udiv", column, 2 * (int64_t)PREPACKED_COLUMNS);
    operand is_odd = binary_with(w, "and", binary_with(w, "udiv", column, PREPACKED_COLUMNS), 1);
    for (size_t i = 0; i < PARTS; i++) {
        const prepacked_plane *plane = &gemm->strips->planes[i];
        if (!plane->bits)
            continue;
        size_t place = i * sizeof(tile_arguments){0}.planes[0];
        operand address =
            argument_at(w, LLVM_POINTER, offsetof(tile_arguments, planes[0].address) + place);
        if (!plane->order) {
            operand entry = load(w, integers(0, (int)round_up(plane->bits, 8)), address);
            entry = binary_with(w, "and", resize(w, entry, 32), (int64_t)low_bits(plane->bits));
            r.shared[i] = broadcast(w, entry, columns);
            continue;
        }
        operand strip_bytes =
            argument_at(w, LLVM_I64, offsetof(tile_arguments, planes[0].strip_bytes) + place);
        operand odd_strips =
            argument_at(w, LLVM_I64, offsetof(tile_arguments, planes[0].odd_strips) + place);
        operand within = binary_with(w, "urem", column, PREPACKED_COLUMNS);
        address = advance(w, advance(w, address, binary(w, "mul", pair, strip_bytes)),
                          binary_with(w, "mul", within, order_word_bytes(plane->order)));
        r.starts[i][0] = advance(w, address, binary(w, "mul", is_odd, odd_strips));
        r.starts[i][1] = advance(w, address, odd_strips);
    }
    return r;
}

void plane_reader_move(plane_reader *r, operand column)
{
    writer *w = r->w;
    operand is_second = compare(w, "ne", binary_with(w, "and", column, PREPACKED_COLUMNS),
                                constant(w, LLVM_I64, 0));
    operand within = binary_with(w, "urem", column, PREPACKED_COLUMNS);
    for (int i = 0; i < PARTS; i++)
        if (r->starts[i][0].name)
            r->starts[i][0] = advance(
                w, choose(w, is_second, r->starts[i][1], r->starts[i][0]),
                binary_with(w, "mul", within, order_word_bytes(r->gemm->strips->planes[i].order)));
}

static int count_strips(const plane_reader *r)
{
    return (int)divide_up(r->columns, PREPACKED_COLUMNS);
}

operand plane_words(const plane_reader *r, part which, operand offset)
{
    llvm_type type = integers(r->columns / count_strips(r),
                              8 * order_word_bytes(r->gemm->strips->planes[which].order));
    operand parts[MOST_VECTORS] = {0};
    for (int i = 0; i < count_strips(r); i++)
        parts[i] = load(r->w, type, advance(r->w, r->starts[which][i], offset));
    return concatenate(r->w, parts, count_strips(r));
}

static operand plane_entries(const plane_reader *r, part which, operand k, int code, int turn)
{
    writer *w = r->w;
    const prepacked_plane *plane = &r->gemm->strips->planes[which];
    if (!plane->order)
        return r->shared[which];
    /* Where a turn's entries share a word, so that they also share a shift. */
    bool share_word = turn % plane->run == 0 && 32 % (turn / plane->run * plane->bits) == 0;
    bool is_whole_word = plane->bits == 8 * order_word_bytes(plane->order);
    int later = share_word && !is_whole_word ? (int)(code / plane->run) : 0;
    operand index =
        block_index(w, binary_with(w, "add", k, later ? code % plane->run : code), plane->run);
    if (is_whole_word)
        return plane_words(r, which, binary_with(w, "mul", index, row_bytes_of(plane)));

    operand bit = binary_with(w, "mul", index, plane->bits);
    operand offset = binary_with(w, "mul", binary_with(w, "udiv", bit, 32), row_bytes_of(plane));
    operand shift = broadcast(w, resize(w, binary_with(w, "urem", bit, 32), 32), r->columns);
    operand word = plane_words(r, which, offset);
    if (32 % plane->bits == 0) {
        word = binary_with(w, "lshr", binary(w, "lshr", word, shift), (int64_t)later * plane->bits);
    } else {
        operand next = plane_words(r, which, binary_with(w, "add", offset, row_bytes_of(plane)));
        word = intrinsic(w, "fshr", (operand[]){next, word, shift}, 3);
    }
    return binary_with(w, "and", word, (int64_t)low_bits(plane->bits));
}

operand plane_grid(const plane_reader *r, const grid_panel *g, operand k, int code, int turn)
{
    operand inputs[PARTS] = {0};
    for (const lane_instruction *at = g->body->code + 1; at < g->body->code + g->body->count; at++)
        if (at->op == LANE_LOAD)
            inputs[at->immediate] = plane_entries(r, (part)at->immediate, k, code, turn);
    step_emitter e = {.w = r->w,
                      .lanes = r->target->lanes,
                      .vectors = r->columns / r->target->lanes,
                      .target = r->target,
                      .gemm = r->gemm};
    return regroup(r->w, emit_function_of(&e, g->body, inputs), 32);
}

/* The narrow kernel fetches a little ahead. The wide one fetches the slice that it decodes next. */
void planes_prefetch(const plane_reader *r, operand k, int codes)
{
    int64_t lead_bytes = r->target->register_bits == 512 ? 3072 : 1024;
    writer *w = r->w;
    bool is_narrow = r->gemm->blocking.feed == FEED_REGISTERS;
    int64_t lead = is_narrow ? 8 * lead_bytes / PREPACKED_COLUMNS / r->gemm->strips->code_bits
                             : r->gemm->blocking.slice;
    for (part which = 0; (int)which < PARTS; which++) {
        const prepacked_plane *plane = &r->gemm->strips->planes[which];
        if (!plane->order)
            continue;
        int64_t row_bytes = row_bytes_of(plane), word_bits = 8 * row_bytes / PREPACKED_COLUMNS;
        operand bit = binary_with(w, "mul", block_index(w, k, plane->run), plane->bits);
        operand offset =
            plane->run == 1
                ? binary_with(w, "mul", k, PREPACKED_COLUMNS * plane->bits / 8)
                : binary_with(w, "mul", binary_with(w, "udiv", bit, word_bits), row_bytes);
        int64_t ahead = divide_up(divide_up(lead, plane->run) * plane->bits, word_bits) * row_bytes;
        int64_t bytes =
            divide_up(divide_up(codes, plane->run) * plane->bits, word_bits) * row_bytes;
        int64_t own = row_bytes * r->columns / count_strips(r) / PREPACKED_COLUMNS;
        for (int64_t line = 0; line < bytes; line += CACHE_LINE)
            for (int i = 0; i < count_strips(r) && line % row_bytes < own; i++)
                prefetch(w, advance_by(w, advance(w, r->starts[which][i], offset), ahead + line),
                         is_narrow);
    }
}
