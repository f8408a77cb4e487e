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

static void print_own_entry(const side_printer *p)
{
    const lane_program *l = p->flows->pairs.entry;
    const char *value = lane_expression(l, l->stores[0].value, p->out->code.memory);
    print_line(p->out, "static INLINE u32 own_entry() {");
    print_statements(p->out, l, (const char *[]){"threadIdx.x"});
    print_line(p->out, "return %s::of(%s, %s);", pairs_of(p), value, value);
    print_line(p->out, "}");
}

/* The stores are those of a step, and then of the fold's. */
static void print_merged_steps(const side_printer *p, const char *const *stores)
{
    const char *pairs = pairs_of(p);
    print_line(p->out, "if (IS_USUAL) return %s::fma(pair, %s::fma(fold, %s, %s), %s);", pairs,
               pairs, stores[0], stores[1], stores[3]);
}

static void print_pair_decoder(const side_printer *p)
{
    const pair_decoder *d = &p->flows->pairs;
    const char **stores =
        ARENA_NEW(p->out->code.memory, const char *, (size_t)d->body->store_count);
    for (int i = 0; i < d->body->store_count; i++)
        stores[i] = lane_expression(d->body, d->body->stores[i].value, p->out->code.memory);
    if (d->entry)
        print_own_entry(p);
    print_line(
        p->out,
        "template <bool IS_USUAL> static INLINE u32 decode_pair(u32 codes, u32 place, u32 fold, "
        "u32 minus_zero, u32 choice, u32 &doubts) {");
    if (d->entry && p->supply->tables[TABLE_CHOICES].slots)
        print_line(p->out, "codes = (codes & %#x) | choice;",
                   0x10001U * (unsigned)low_bits(mma_code_bits(p->numerics)));
    if (d->entry)
        print_line(p->out, "codes = look_up_pair(own_entry(), codes);");
    print_statements(p->out, d->body,
                     (const char *[]){[PAIR_CODES] = "codes",
                                      [PAIR_PLACE] = "place",
                                      [PAIR_FOLD] = "fold",
                                      [PAIR_MINUS_ZERO] = "minus_zero",
                                      [PAIR_CHOICE] = "choice"});
    print_line(p->out, "doubts |= IS_USUAL ? 0 : %s;", stores[PAIR_DOUBTS]);
    if (d->by_values)
        print_line(p->out, "u32 pair = %s::of(%s, %s);", pairs_of(p), stores[PAIR_FIRST],
                   stores[PAIR_SECOND]);
    else
        print_line(p->out, "u32 pair = %s%s(%s);", d->native ? "pair_from_" : "",
                   d->native ? d->native : "", stores[PAIR_FIRST]);
    for (int i = PAIR_STEPS; i < d->body->store_count; i += 2) {
        if (d->merges_fold && i + 4 == d->body->store_count)
            print_merged_steps(p, stores + i);
        print_line(p->out, "pair = %s::fma(pair, %s, %s);", pairs_of(p), stores[i], stores[i + 1]);
    }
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
    return text_format(memory, "decode_pair<false>(%s, 0, %s, %s, 0, doubts)", codes,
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
    if (p->supply->route != ROUTE_DIRECT && p->supply->route != ROUTE_HELD) {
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
                  (role == TABLE_ZEROS || role == TABLE_FOLDS) && route_is_held(p->supply->route));
    print_line(p->out, "static constexpr int lines = %d, sharing = %d, slots = %d, offset = %d;",
               t->lines, t->sharing, t->slots, t->offset);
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
    print_line(
        out,
        "static constexpr bool is_copied = %s, is_direct = %s, is_held = %s, is_along_k = %s, "
        "may_underflow = %s, may_overflow = %s;",
        boolean(s->route != ROUTE_REGISTERS), boolean(s->route == ROUTE_DIRECT),
        boolean(route_is_held(s->route)), boolean(s->is_along_k),
        boolean(p.numerics->safe_scale > 0), boolean(p.numerics->may_overflow));
    print_line(
        out,
        "static constexpr int lines = %d, tiles = %d, tile_bytes = %d, ring = %d, ring_bytes = %d;",
        s->lines, s->tiles, s->tile_bytes, s->ring, s->ring_bytes);
    print_line(out, "static constexpr i64 run = %" PRId64 ";", side_or_zero(p.numerics->run));
    print_line(out,
               "static constexpr int plane = %d, code_bits = %d, pitch = %d, highest_place = %d;",
               gemm->slots[side], s->source ? storage_code_bits(s->source) : 0, s->pitch,
               p.flows->pairs.highest_place);
    print_line(out, "static constexpr u32 is_signed = %d, least_fold = %#x, end_fold = %#x;",
               p.numerics->type != MMA_U8, p.flows->pairs.least_fold, p.flows->pairs.end_fold);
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

static void print_wgmma(printer *out, const mma_layout *made, const char *types, const char *kind)
{
    const mma_numerics *n = &made->numerics;
    bool has_fragments = mma_has_x_in_registers(made);
    int count = made->wave / 2;
    text places = {.memory = out->code.memory}, sums = places;
    for (int i = 0; i < count; i++) {
        text_append(&places, "%s%%%d", i ? ", " : "", i);
        text_append(&sums, "%s\"%s\"(sums[%d])", i ? ", " : "", kind, i);
    }
    const char *x = has_fragments ? text_format(sums.memory, "{%%%d, %%%d, %%%d, %%%d}", count + 2,
                                                count + 3, count + 4, count + 5)
                                  : text_format(sums.memory, "%%%d", count + 2);
    /* Floats have a sign for each factor, and 16-bit tiles may be transposed. */
    const char *options = n->sums_integers ? ""
                          : n->bits == 8   ? ", 1, 1"
                          : has_fragments  ? ", 1, 1, 0"
                                           : ", 1, 1, 0, 0";
    print_line(
        out,
        "static INLINE void multiply(sum *sums, const u32 *x, u64 x_tile, u64 y_tile, int adds) {");
    print_line(out, "asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %%%d, 0; \"", count + 1);
    print_line(out, "    \"wgmma.mma_async.sync.aligned.m64n%dk%d.%s {%s}, %s, %%%d, p%s; }\"",
               made->wave, 256 / n->bits, types, places.data, x, count, options);
    print_line(out, "    : %s", sums.data);
    print_line(out, "    : \"l\"(y_tile), \"r\"(adds), %s);",
               has_fragments ? "\"r\"(x[0]), \"r\"(x[1]), \"r\"(x[2]), \"r\"(x[3])"
                             : "\"l\"(x_tile)");
    print_line(out, "}");
}

static void print_instruction(printer *out, const mma_layout *made)
{
    const mma_numerics *n = &made->numerics;
    const char *sum = n->sums_integers ? "s32" : "f32", *kind = n->sums_integers ? "+r" : "+f";
    const char *types =
        text_format(out->code.memory, "%s.%s.%s", sum, mma_types[n->sides[made->x].type].word,
                    mma_types[n->sides[!made->x].type].word);
    if (made->shape.kind == MMA_WARPGROUPS)
        print_wgmma(out, made, types, kind);
    else
        print_line(out, "MMA(\"k%d.row.col.%s.%s\", \"%s\")", 256 / n->bits, types, sum, kind);
}

typedef struct constant {
    const char *name;
    int64_t value;
} constant;

static void print_constants(printer *out, const cuda_step *step)
{
    const mma_layout *made = &step->gemm->mma->layout;
    const mma_shape *shape = &made->shape;
    const mma_numerics *n = &made->numerics;
    const constant all[] = {{"region_rows", step->schedule.region.rows},
                            {"region_columns", step->schedule.region.columns},
                            {"slices", made->slices},
                            {"depth", made->depth},
                            {"bits", n->bits},
                            {"stages", shape->stages},
                            {"warps_down", shape->warps.rows},
                            {"warps_across", shape->warps.columns},
                            {"threads", shape->threads},
                            {"multipliers", made->multipliers},
                            {"feeders", shape->feeders},
                            {"multiplier_registers", made->multiplier_registers},
                            {"feeder_registers", made->feeder_registers},
                            {"interval", made->interval},
                            {"wave", made->wave},
                            {"pitch", made->pitch},
                            {"polls", made->polls},
                            {"last_poll", made->last_poll},
                            {"tally", made->tally},
                            {"mbarriers", made->mbarriers},
                            {"is_turned", made->x == GEMM_B},
                            {"promotes", mma_promotes_sums(n)},
                            {"takes_off_zeros", mma_takes_off_zeros(n)},
                            {"parks_totals", made->parks_totals},
                            {"keeps_last_sums", made->keeps_last_sums},
                            {"checks_scales", made->checks_scales},
                            {"polls_scales", made->polls_scales}};
    for (const constant *c = all; c < all + COUNT_OF(all); c++)
        print_line(out, "static constexpr int %s = %" PRId64 ";", c->name, c->value);
    print_line(out, "static constexpr i64 most_terms = %" PRId64 ";", side_or_zero(n->most_terms));
}

void print_mma_factors(printer *out, const cuda_step *step)
{
    const mma_layout *made = &step->gemm->mma->layout;
    print_line(out, "struct factors {");
    print_line(out, "typedef %s sum;", made->numerics.sums_integers ? "i32" : "f32");
    print_line(out, "typedef f%d total;", made->numerics.total_bits);
    print_line(out, "typedef %stotal kept;", made->parks_totals ? "volatile " : "");
    print_constants(out, step);
    print_line(out, "static INLINE void meet() { %s(); }",
               made->multipliers < made->shape.threads ? "meet_among<multipliers>"
                                                       : "__syncthreads");
    print_instruction(out, made);
    for (int side = GEMM_A; side <= GEMM_B; side++)
        print_side(out, step, side);
    print_line(out, "typedef %c x;", "ab"[made->x]);
    print_line(out, "typedef %c y;", "ab"[!made->x]);
    print_line(out, "};");
}
