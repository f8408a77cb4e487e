/* ldmatrix, mma and wgmma. Which thread holds which element is written the way that CUTLASS's
 * tables have it (cute/atom/mma_traits_sm80.hpp, mma_traits_sm90_gmma.hpp and
 * copy_traits_sm75.hpp), not the way that the kernels work it out. */
#include "gpu/driver/machine.h"
#include "gpu/driver/tensor_core.h"

/* Digits of a number, lowest first, and what each is worth. */
typedef struct modes {
    int sizes[3], strides[3];
} modes;

/* A thread and one of its values give an index into a matrix, by columns. */
typedef struct fragment_layout {
    modes threads, values;
} fragment_layout;

static const fragment_layout a_of_halves = {{{4, 8}, {32, 1}}, {{2, 2, 2}, {16, 8, 128}}},
                             b_of_halves = {{{4, 8}, {16, 1}}, {{2, 2}, {8, 64}}},
                             a_of_bytes = {{{4, 8}, {64, 1}}, {{4, 2, 2}, {16, 8, 256}}},
                             b_of_bytes = {{{4, 8}, {32, 1}}, {{4, 2}, {8, 128}}},
                             c_of_warp = {{{4, 8}, {32, 1}}, {{2, 2}, {16, 8}}},
                             c_of_warpgroup = {{{4, 8, 4}, {128, 1, 16}},
                                               {{2, 2, 32}, {64, 8, 512}}};

/* These give a bit among the 32 rows of 128 that the threads point at. */
static const fragment_layout loaded = {{{32}, {32}}, {{32, 4}, {1, 1024}}},
                             loaded_transposed = {{{4, 8}, {256, 16}},
                                                  {{16, 2, 4}, {1, 128, 1024}}};

static inline int offset_of(const modes *m, int number)
{
    int offset = 0;
    for (int i = 0; i < 3 && m->sizes[i]; i++) {
        offset += (number & (m->sizes[i] - 1)) * m->strides[i];
        number >>= __builtin_ctz((unsigned)m->sizes[i]);
    }
    return offset;
}

static inline int index_of(const fragment_layout *layout, int thread, int value)
{
    return offset_of(&layout->threads, thread) + offset_of(&layout->values, value);
}

static void load_matrices(warp *w, const instruction *in, const fragment_layout *layout)
{
    uint16_t rows[LANES * 8];
    if (in->output_count != 4)
        fault(w, in, 0, "four matrices need four registers");
    for (size_t lane = 0; lane < LANES; lane++)
        memcpy(rows + 8 * lane,
               access_memory(w, in, (int)lane, FLAG(SHARED),
                             input(w, in, 0)[lane] + (uint64_t)in->offset, 16, READS),
               16);
    for (int r = 0; r < 4; r++)
        for (int lane = 0; lane < LANES; lane++)
            w->registers[in->outputs[r]].of[lane] =
                rows[index_of(layout, lane, 32 * r) / 16] |
                (uint32_t)rows[index_of(layout, lane, 32 * r + 16) / 16] << 16;
}

void run_ldmatrix(warp *w, const instruction *in)
{
    load_matrices(w, in, &loaded);
}

void run_ldmatrix_trans(warp *w, const instruction *in)
{
    load_matrices(w, in, &loaded_transposed);
}

static bool has_known_types(const instruction *in)
{
    const ptx_type *a = in->source_type, *b = in->second_source_type;
    bool is_float = a->class == FLOAT;
    return in->type->bits == 32 && in->type->class == (is_float ? FLOAT : SIGNED) &&
           in->k * a->bits == 8 * CORE_BYTES && (b->class == FLOAT) == is_float &&
           (a->bits == 8 ? b->bits == 8 : a->bits == 16 && is_float && a == b);
}

static void read_fragment(const warp *w, const instruction *in, bool is_b, core_factors *to)
{
    const ptx_type *type = is_b ? in->second_source_type : in->source_type;
    const fragment_layout *layout =
        type->bits == 8 ? (is_b ? &b_of_bytes : &a_of_bytes) : (is_b ? &b_of_halves : &a_of_halves);
    int lines = is_b ? CORE_COLUMNS : CORE_ROWS;
    for (int r = 0; r < lines / 4; r++) {
        for (int lane = 0; lane < LANES; lane++) {
            int index = index_of(layout, lane, r * 32 / type->bits);
            core_factors_set(to, type, index % lines, index / lines,
                             (uint32_t)input(w, in, 4 * is_b + r)[lane]);
        }
    }
}

void run_mma(warp *w, const instruction *in)
{
    if (in->m != CORE_ROWS || in->n != CORE_COLUMNS || !has_known_types(in) ||
        (in->type->class == FLOAT && in->k != 16) || in->output_count != 4 || in->input_count != 10)
        fault(w, in, 0, "this product is not known");
    core_factors a, b;
    uint32_t sums[CORE_ROWS][CORE_COLUMNS], *places[4][LANES];
    read_fragment(w, in, false, &a);
    read_fragment(w, in, true, &b);
    for (int r = 0; r < 4; r++) {
        for (int lane = 0; lane < LANES; lane++) {
            int index = index_of(&c_of_warp, lane, r);
            places[r][lane] = &sums[index % CORE_ROWS][index / CORE_ROWS];
            *places[r][lane] = (uint32_t)input(w, in, 6 + r)[lane];
        }
    }
    core_multiply(w->block->module->capability, in->source_type, &a, &b, sums);
    for (int r = 0; r < 4; r++)
        for (int lane = 0; lane < LANES; lane++)
            w->registers[in->outputs[r]].of[lane] = *places[r][lane];
}

/* ---- wgmma. Each warp does its own 16 rows at once, but keeps them back until it has waited. ----
 */

enum { WARPGROUP_ROWS = 64, WARPGROUP_THREADS = 128 };

/* A descriptor, or a warp's fragment as mma has it. */
static int inputs_of_a(const instruction *in)
{
    return in->has_vector_input ? 4 : 1;
}

/* In units of 16 bytes the layout is ((8, n), 2) : ((8, stride), 1), and then swizzled. */
static void read_described(warp *w, const instruction *in, bool is_b, int first_line,
                           core_factors *to)
{
    const ptx_type *type = is_b ? in->second_source_type : in->source_type;
    int place = is_b ? inputs_of_a(in) : 0;
    uint64_t descriptor = input(w, in, place)[0];
    uint32_t start = descriptor & 0x3fff, stride = descriptor >> 32 & 0x3fff;
    for (int lane = 1; lane < LANES; lane++)
        if (input(w, in, place)[lane] != descriptor)
            fault(w, in, lane, "the lanes' descriptors differ");
    if (descriptor >> 46 != 1 << 16 || descriptor & 0xc000c000 || start % 64 > 6 ||
        stride % 64 != 0)
        fault(w, in, 0, "only descriptors of aligned tiles with the 128-byte swizzle are known");
    for (int line = 0; line < (is_b ? CORE_COLUMNS : CORE_ROWS); line++) {
        modes lines = {{8, 32}, {8, (int)stride}};
        for (int half = 0; half < 2; half++) {
            uint32_t words[4],
                unit = start + (uint32_t)(offset_of(&lines, first_line + line) + half);
            memcpy(words, access_pin(w, in, swizzled(16 * unit)), sizeof words);
            for (int i = 0; i < 4; i++)
                core_factors_set(to, type, line, (4 * half + i) * 32 / type->bits, words[i]);
        }
    }
}

/* Returns where the first of the instruction's accumulators is held. */
static held_register *hold_accumulators(warp *w, const instruction *in)
{
    size_t first = 0, count = w->queues->accumulators.count;
    while (first < count && w->queues->accumulators.items[first].number != in->outputs[0])
        first++;
    for (int r = 0; r < in->output_count && first == count; r++) {
        held_register *held = LIST_ADD(w->queues->accumulators);
        held->number = in->outputs[r];
        for (int lane = 0; lane < LANES; lane++)
            held->of[lane] = (uint32_t)w->registers[held->number].of[lane];
        memset(&w->registers[held->number], 0xff, sizeof(lanes));
    }
    for (size_t r = 0; r < (size_t)in->output_count; r++)
        if (first + r >= w->queues->accumulators.count ||
            w->queues->accumulators.items[first + r].number != in->outputs[r])
            fault(w, in, 0, "its accumulators are partly those of a wgmma under way");
    return w->queues->accumulators.items + first;
}

/* Floats have a sign for each factor, and 16-bit tiles may be transposed. */
static bool has_plain_factors(const warp *w, const instruction *in)
{
    int first = inputs_of_a(in) + 2;
    int count = in->type->class != FLOAT     ? 0
                : in->source_type->bits == 8 ? 2
                                             : 4 - in->has_vector_input;
    bool is_plain = in->input_count == first + count;
    for (int i = 0; i < count && is_plain; i++)
        is_plain = (uint32_t)input(w, in, first + i)[0] == (i < 2);
    return is_plain;
}

void run_wgmma(warp *w, const instruction *in)
{
    if (in->m != WARPGROUP_ROWS || in->n % 16 != 0 || in->output_count != in->n / 2 ||
        !has_known_types(in) || !has_plain_factors(w, in))
        fault(w, in, 0, "this product is not known");
    if (!w->may_start_wgmma || w->block->launch->threads % WARPGROUP_THREADS != 0)
        fault(w, in, 0, "it needs a wgmma.fence before it, and whole warpgroups");
    int thread = w->first_thread % WARPGROUP_THREADS;
    held_register *held = hold_accumulators(w, in);
    core_factors a, b;
    if (in->has_vector_input)
        read_fragment(w, in, false, &a);
    else
        read_described(w, in, false, thread / LANES * CORE_ROWS, &a);
    for (int r = 0; r < in->output_count; r += 4) {
        uint32_t sums[CORE_ROWS][CORE_COLUMNS], *places[4 * LANES];
        read_described(w, in, true, index_of(&c_of_warpgroup, 0, r) / WARPGROUP_ROWS, &b);
        for (int i = 0; i < 4 * LANES; i++) {
            int index = index_of(&c_of_warpgroup, thread + i % LANES, r + i / LANES);
            places[i] = &sums[index % CORE_ROWS][index / WARPGROUP_ROWS % CORE_COLUMNS];
            *places[i] =
                input(w, in, inputs_of_a(in) + 1)[0] & 1 ? held[r + i / LANES].of[i % LANES] : 0;
        }
        core_multiply(w->block->module->capability, in->source_type, &a, &b, sums);
        for (int i = 0; i < 4 * LANES; i++)
            held[r + i / LANES].of[i % LANES] = *places[i];
    }
    w->has_open_wgmma = true;
}

void run_wgmma_fence(warp *w, const instruction *in)
{
    (void)in;
    w->may_start_wgmma = true;
}

void run_wgmma_commit(warp *w, const instruction *in)
{
    (void)in;
    w->has_open_wgmma = false;
}

void run_wgmma_wait(warp *w, const instruction *in)
{
    warp_queues *q = w->queues;
    if ((uint32_t)input(w, in, 0)[0] != 0 || w->has_open_wgmma)
        fault(w, in, 0, "only a wait for all is known, and all must be committed");
    for (size_t i = 0; i < q->accumulators.count; i++)
        for (int lane = 0; lane < LANES; lane++)
            w->registers[q->accumulators.items[i].number].of[lane] =
                q->accumulators.items[i].of[lane];
    for (size_t i = 0; i < 4 * q->pinned.count; i++)
        w->block->shadows[q->pinned.items[i / 4] / 4 + i % 4].pins--;
    q->accumulators.count = q->pinned.count = 0;
    w->may_start_wgmma = false;
}
