/* Prints the struct P of the tensor-core skeletons: a product's layout as constants, and its flows
 * as functions. */
#include "codegen/cuda/emit.h"
#include "codegen/cuda/mma.h"

#include "base/numbers.h"

#include <inttypes.h>
#include <math.h>

typedef struct side_printer {
    printer *out;
    const cuda_step *step;
    const mma_side *numerics;
    const mma_supply *supply;
    const mma_flows *flows;
} side_printer;

static const char *pairs_of(const side_printer *p)
{
    return text_format(p->out->code.memory, "%s_pairs", mma_types[p->numerics->type].word);
}

static void print_pair_decoder(const side_printer *p)
{
    const pair_decoder *d = &p->flows->pairs;
    const char **stores =
        ARENA_NEW(p->out->code.memory, const char *, (size_t)d->body->store_count);
    for (int i = 0; i < d->body->store_count; i++)
        stores[i] = lane_expression(d->body, d->body->stores[i].value, p->out->code.memory);
    print_line(p->out,
               "static INLINE u32 decode_pair(u32 codes, u32 fold, u32 minus_zero, u32 &doubts) {");
    print_statements(
        p->out, d->body,
        (const char *[]){
            [PAIR_CODES] = "codes", [PAIR_FOLD] = "fold", [PAIR_MINUS_ZERO] = "minus_zero"});
    print_line(p->out, "doubts |= %s;", stores[PAIR_DOUBTS]);
    if (d->by_values)
        print_line(p->out, "u32 pair = %s::of(%s, %s);", pairs_of(p), stores[PAIR_FIRST],
                   stores[PAIR_SECOND]);
    else
        print_line(p->out, "u32 pair = %s%s(%s);", d->native ? "pair_from_" : "",
                   d->native ? d->native : "", stores[PAIR_FIRST]);
    for (int i = PAIR_STEPS; i < d->body->store_count; i += 2)
        print_line(p->out, "pair = %s::fma(pair, %s, %s);", pairs_of(p), stores[i], stores[i + 1]);
    print_line(p->out, "return pair;");
    print_line(p->out, "}");
}

/* Of the panel's results at w and w + 1. */
static const char *pair_of_results(const side_printer *p, int result)
{
    int last = p->flows->panel.flow->op_count - 1;
    return text_format(p->out->code.memory, "%s::of(c%d_%d.at(h, w), c%d_%d.at(h, w + 1))",
                       pairs_of(p), last, result, last, result);
}

static const char *tile_word(const side_printer *p)
{
    arena *memory = p->out->code.memory;
    const flow_op *first = &p->flows->panel.flow->ops[0];
    int last = p->flows->panel.flow->op_count - 1;
    if (mma_types[p->numerics->type].bits == 8)
        return text_format(memory, "four_bytes(c%d_0, h, w)", last);
    if (!p->flows->pairs.body)
        return pair_of_results(p, 0);
    const char *codes =
        p->supply->source && p->flows->panel.accesses[0].in_runs && !first->use.crosses_memory
            ? text_format(memory, "neighbours_in<%d>(c0_0.words[h], w)", first->use.bits)
            : text_format(memory, "c%d_0.at(h, w) | c%d_0.at(h, w + 1) << 16", last, last);
    return text_format(memory, "decode_pair(%s, %s, %s, doubts)", codes,
                       pair_of_results(p, PAIR_FOLD), pair_of_results(p, PAIR_MINUS_ZERO));
}

static void print_panel(const side_printer *p)
{
    const cuda_flow *f = &p->flows->panel;
    int bits = mma_types[p->numerics->type].bits;
    bool is_copied = p->supply->route != ROUTE_REGISTERS;
    print_source_loads(p->out, p->step, f, "panel", p->supply->patch, is_copied);
    if (is_copied) {
        print_line(p->out, "typedef decltype(c0_0) copied;");
        print_line(p->out, "INLINE copied &codes() { return c0_0; }");
    }
    if (p->supply->route != ROUTE_DIRECT) {
        print_line(p->out, "template <class WORDS> INLINE void decode(const arguments &a, const "
                           "patch &at, WORDS &words, u32 &doubts) {");
        print_source_work(p->out, p->step, f, p->supply->patch);
        print_line(p->out, "FOR_WORDS(L, %d, h, w) words[h][w / %d] = %s;", bits, 32 / bits,
                   tile_word(p));
        if (p->numerics->safe_scale > 0 && !p->flows->pairs.body)
            print_line(p->out,
                       "FOR_CELLS(decltype(c%d_0), h, w) doubts |= c%d_0.at(h, w) & 0xffff;",
                       f->flow->op_count - 1, f->flow->op_count - 1);
        print_line(p->out, "}");
    }
    print_line(p->out, "};");
}

/* It leaves the struct open. */
static void print_entries(const side_printer *p, const cuda_flow *f, const char *name, bool as_pair)
{
    print_source_loads(p->out, p->step, f, name, one_by_one, false);
    print_line(p->out, "INLINE u32 decode(const arguments &a, const patch &at) {");
    print_source_work(p->out, p->step, f, one_by_one);
    print_line(p->out, "u32 word = c%d_0.at(0, 0);", f->flow->op_count - 1);
    if (as_pair)
        print_line(p->out, "word = %s::of(word, word);", pairs_of(p));
    print_line(p->out, "return word;");
    print_line(p->out, "}");
}

static void print_table(const side_printer *p, table_role role)
{
    const mma_table *t = &p->supply->tables[role];
    if (!t->slots) {
        print_line(p->out, "typedef no_table %s;", mma_table_names[role]);
        return;
    }
    print_entries(p, &p->flows->tables[role], mma_table_names[role],
                  role != TABLE_SCALES && p->supply->route == ROUTE_SLABS);
    print_line(p->out, "static constexpr int lines = %d, slots = %d, offset = %d;", t->lines,
               t->slots, t->offset);
    print_line(p->out, "static constexpr i64 run = %" PRId64 ";", side_or_zero(t->run));
    print_line(p->out, "static constexpr u32 neutral = %#x;",
               role == TABLE_SCALES ? bits_of_float(1) : 0);
    print_line(p->out, "};");
}

static void print_side(printer *out, const cuda_step *step, int side)
{
    const mma_gemm *gemm = step->gemm->mma;
    side_printer p = {out, step, &gemm->layout.numerics.sides[side], &gemm->layout.supplies[side],
                      &gemm->flows[side]};
    const mma_supply *s = p.supply;
    print_line(out, "struct %c {", "ab"[side]);
    print_line(out,
               "static constexpr bool is_copied = %s, is_direct = %s, is_along_k = %s, "
               "may_underflow = %s, may_overflow = %s;",
               boolean(s->route != ROUTE_REGISTERS), boolean(s->route == ROUTE_DIRECT),
               boolean(s->is_along_k), boolean(p.numerics->safe_scale > 0),
               boolean(p.numerics->may_overflow));
    print_line(
        out,
        "static constexpr int lines = %d, tiles = %d, tile_bytes = %d, ring = %d, ring_bytes = %d;",
        s->lines, s->tiles, s->tile_bytes, s->ring, s->ring_bytes);
    print_line(out, "static constexpr i64 run = %" PRId64 ";", side_or_zero(p.numerics->run));
    print_line(out, "static constexpr int plane = %d, code_bits = %d;", gemm->slots[side],
               p.numerics->stored->element.bits);
    print_line(out, "static constexpr f32 gain = 0x1p%df;", ilogb(p.numerics->gain));
    if (p.flows->pairs.body)
        print_pair_decoder(&p);
    if (s->route != ROUTE_SLABS)
        print_panel(&p);
    for (table_role role = TABLE_SCALES; (int)role < TABLE_ROLES; role++)
        print_table(&p, role);
    if (p.flows->values.flow) {
        print_entries(&p, &p.flows->values, "values", false);
        print_line(out, "};");
    }
    print_line(out, "};");
}

static void print_instruction(printer *out, const mma_layout *made)
{
    const mma_numerics *n = &made->numerics;
    const char *a = mma_types[n->sides[GEMM_A].type].word,
               *b = mma_types[n->sides[GEMM_B].type].word;
    const char *sum = n->sums_integers ? "s32" : "f32", *kind = n->sums_integers ? "+r" : "+f";
    /* Floats have a sign for each factor, and 16-bit ones may be transposed. */
    const char *options = n->sums_integers ? "" : n->bits == 8 ? ", 1, 1" : ", 1, 1, 0, 0";
    if (made->shape.kind == MMA_WARPGROUPS)
        print_line(out, "WGMMA_%" PRId64 "(\"k%d.%s.%s.%s\", \"%s\", \"%s\")",
                   made->shape.tile.columns, 256 / n->bits, sum, a, b, kind, options);
    else
        print_line(out, "MMA(\"k%d.row.col.%s.%s.%s.%s\", \"%s\")", 256 / n->bits, sum, a, b, sum,
                   kind);
}

void print_mma_factors(printer *out, const cuda_step *step)
{
    const mma_layout *made = &step->gemm->mma->layout;
    const mma_shape *shape = &made->shape;
    const mma_numerics *n = &made->numerics;
    print_line(out, "struct factors {");
    print_line(out, "typedef %s sum;", n->sums_integers ? "i32" : "f32");
    print_line(out, "typedef f%d total;", n->total_bits);
    print_line(out, "typedef %stotal kept;", made->parks_totals ? "volatile " : "");
    print_line(out,
               "static constexpr int rows = %" PRId64 ", columns = %" PRId64
               ", depth = %d, bits = %d, stages = %d;",
               shape->tile.rows, shape->tile.columns, made->depth, n->bits, shape->stages);
    print_line(out,
               "static constexpr int warps_down = %" PRId64 ", warps_across = %" PRId64
               ", split = %d, threads = %d, feeders = %d;",
               shape->warps.rows, shape->warps.columns, shape->split, shape->threads,
               shape->feeders);
    print_line(out,
               "static constexpr int interval = %d, pitch = %d, polls = %d, last_poll = %d, "
               "mbarriers = %d;",
               made->interval, made->pitch, made->polls, made->last_poll, made->mbarriers);
    print_line(out, "static constexpr i64 most_terms = %" PRId64 ";", side_or_zero(n->most_terms));
    print_line(out, "static constexpr bool is_narrow = %s, promotes = %s, takes_off_zeros = %s;",
               boolean(shape->kind == MMA_NARROW), boolean(mma_promotes_sums(n)),
               boolean(n->sides[GEMM_A].defers_zeros || n->sides[GEMM_B].defers_zeros));
    print_line(out, "static constexpr bool parks_totals = %s, checks_scales = %s;",
               boolean(made->parks_totals), boolean(made->checks_scales));
    print_instruction(out, made);
    for (int side = GEMM_A; side <= GEMM_B; side++)
        print_side(out, step, side);
    print_line(out, "};");
}
