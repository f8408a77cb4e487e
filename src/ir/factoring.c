/* Finds the structure of a decoder, so that products can use the kernels of the built-in specs.
 *
 * The decoder's last steps are taken apart into an offset and a product. Factors that large blocks
 * share make the scale. The rest make the element, which is run on all that it could read. */
#include "ir/definition.h"

#include "base/numbers.h"
#include "ir/arithmetic.h"
#include "ir/compose.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* Integer kernels need runs of the first length. */
enum {
    SHARED_BLOCK = 16,
    SMALLEST_BLOCK = 2,
    MOST_CASES = 1 << 14,
    MOST_LEAVES = 14,
    MOST_FACTORS = 16
};

static const node *node_in(const definition *d, fpjit_value value)
{
    return &d->decoder->nodes[value];
}

static bool is_per_element(const node *n)
{
    return extent_equal(n->grain, one_by_one);
}

/* ---- All the values of a step ---- */

/* What a step reads. A leaf is a code, or a whole number that has fewer values than its sources. */
typedef struct enumeration {
    const definition *owner;
    lane_program *l;
    lane *codes;
    const double *cases;
    fpjit_value leaves[MOST_LEAVES];
    int leaf_count;
    double count;
} enumeration;

static double count_wholes(const node *n)
{
    bool stands_alone = n->op == OP_INDEX || (!is_per_element(n) && !node_is_number(n));
    return stands_alone && is_whole(n->whole) ? n->whole.most - n->whole.least + 1.0 : INFINITY;
}

/* The format whose codes a node may have any of, or NULL. */
static const format *stored_format(const definition *d, const node *n)
{
    n = n->op == OP_LOOKUP ? node_in(d, n->operands[0]) : n;
    return n->op == OP_PLANE ? &n->type.element : NULL;
}

static double count_sources(const definition *d, const double *cases, const node *n)
{
    if (stored_format(d, n))
        return ldexp(1, stored_format(d, n)->bits);
    double product =
        n->op == OP_CONSTANT || n->op == OP_SPREAD || node_is_pointwise(n) ? 1 : INFINITY;
    for (int i = 0; i < graph_ops[n->op].operands; i++)
        product = fmin(product * cases[n->operands[i]], 0x1p100);
    return n->op == OP_INDEX ? INFINITY : product;
}

static const double *count_cases(const definition *d, arena *memory)
{
    double *cases = ARENA_NEW(memory, double, d->decoder->count);
    for (fpjit_value v = 1; v < d->decoder->count; v++)
        cases[v] = fmin(count_sources(d, cases, node_in(d, v)), count_wholes(node_in(d, v)));
    return cases;
}

static bool is_read_as_whole(const enumeration *e, fpjit_value value)
{
    const node *n = node_in(e->owner, value);
    return count_wholes(n) <= count_sources(e->owner, e->cases, n) && count_wholes(n) < INFINITY &&
           (stored_format(e->owner, n) || count_wholes(n) < count_sources(e->owner, e->cases, n));
}

static lane read_leaf(enumeration *e, fpjit_value value)
{
    const node *n = node_in(e->owner, value);
    lane entry = lane_leaf(e->l, LANE_LOAD, TYPE_I32, (uint64_t)e->leaf_count % MOST_LEAVES);
    e->count *= e->leaf_count == MOST_LEAVES ? INFINITY : e->cases[value];
    if (e->leaf_count < MOST_LEAVES)
        e->leaves[e->leaf_count++] = value;
    if (is_read_as_whole(e, value))
        entry = lane_convert(e->l, lane_with(e->l, LANE_ADD, entry, n->whole.least), TYPE_F32);
    else if (n->op == OP_LOOKUP)
        entry = lane_decode(e->l, stored_format(e->owner, n), entry);
    else
        return lane_convert(e->l, entry, lane_integer_type(n->type.element.bits));
    return lane_encode(e->l, &n->type.element, (cast_input){.value = entry});
}

static lane known_code(void *argument, fpjit_value value)
{
    return ((const enumeration *)argument)->codes[value];
}

static lane known_value_as(void *argument, fpjit_value value, lane_type type)
{
    const enumeration *e = argument;
    const node *n = node_in(e->owner, value);
    if (n->op == OP_CONSTANT && type == TYPE_F64)
        return lane_real(e->l, type, double_of_bits(n->wide_number));
    return lane_convert(e->l, lane_decode(e->l, &n->type.element, e->codes[value]), type);
}

static bool is_leaf(const enumeration *e, fpjit_value value)
{
    const node *n = node_in(e->owner, value);
    return is_read_as_whole(e, value) ||
           !(n->op == OP_CONSTANT || n->op == OP_SPREAD || node_is_pointwise(n));
}

static lane compute(enumeration *e, const node *n)
{
    if (n->op == OP_CONSTANT)
        return lane_integer(e->l, TYPE_I32, n->number);
    if (node_class(n) == CLASS_ELEMENTWISE)
        return lane_operate(e->l, e->owner->decoder, n,
                            (operand_source){known_code, known_value_as, e});
    bool is_wide = format_is_wide(&node_in(e->owner, n->operands[0])->type.element);
    lane value = known_value_as(e, n->operands[0], is_wide ? TYPE_F64 : TYPE_F32);
    return lane_encode(e->l, &n->type.element, (cast_input){.value = value});
}

/* Its count is of all combinations of its leaves. */
static enumeration enumeration_of(const definition *d, const double *cases, fpjit_value root,
                                  arena *memory)
{
    enumeration e = {d, lanes_create(memory, (lane_traits){0}), ARENA_NEW(memory, lane, root + 1),
                     cases, .count = 1};
    bool *is_needed = ARENA_NEW(memory, bool, root + 1);
    is_needed[root] = true;
    for (fpjit_value v = root; v > 0; v--)
        for (int i = 0;
             is_needed[v] && !is_leaf(&e, v) && i < graph_ops[node_in(d, v)->op].operands; i++)
            is_needed[node_in(d, v)->operands[i]] = true;
    for (fpjit_value v = 1; v <= root; v++)
        if (is_needed[v])
            e.codes[v] = is_leaf(&e, v) ? read_leaf(&e, v) : compute(&e, node_in(d, v));
    lane_store_to(e.l, 0, known_value_as(&e, root, TYPE_F32));
    e.count = format_is_wide(&node_in(d, root)->type.element) ? INFINITY : e.count;
    return e;
}

/* The first leaf changes fastest. */
static float *list_values(const enumeration *e, arena *memory)
{
    float *values = ARENA_NEW(memory, float, (size_t)e->count);
    uint64_t *lanes = ARENA_NEW(memory, uint64_t, e->l->count), loads[MOST_LEAVES];
    for (int i = 0; i < (int)e->count; i++) {
        for (int leaf = 0, rest = i; leaf < e->leaf_count; rest /= (int)e->cases[e->leaves[leaf++]])
            loads[leaf] = (uint64_t)(rest % (int)e->cases[e->leaves[leaf]]);
        lanes_evaluate(e->l, loads, lanes);
        values[i] = float_of_bits((uint32_t)lanes[e->l->stores[0].value]);
        values[i] = isnan(values[i]) ? NAN : values[i];
    }
    return values;
}

/* Moves the distinct ones to the front, and repeats the last up to a power of two. Returns that
 * count, or 0 if no table could hold them. */
static int keep_distinct(const float *values, int count, float *distinct)
{
    int kept = 0;
    for (int i = 0; i < count; i++) {
        int known = 0;
        while (known < kept && bits_of_float(distinct[known]) != bits_of_float(values[i]))
            known++;
        if (known == LARGEST_TABLE)
            return 0;
        distinct[known] = values[i];
        kept += known == kept;
    }
    for (; kept == 1 || (kept & (kept - 1)); kept++)
        distinct[kept] = distinct[kept - 1];
    return kept;
}

/* A step that only reads a plane's codes in some format. */
static bool has_own_codes(const definition *d, fpjit_value value)
{
    const node *n = node_in(d, value);
    bool keeps_codes = n->op == OP_BITS || (n->op == OP_CAST && cast_keeps_codes(d->decoder, n));
    return keeps_codes ? has_own_codes(d, n->operands[0]) : value == d->form.nodes[FACTOR_CODES];
}

/* Sets the elements of `found`, unless they are too many. */
static fpjit_status find_elements(definition *d, fpjit_value elements, arena *memory,
                                  bool *is_found, fpjit_error *error)
{
    factoring *form = &d->form;
    const node *n = node_in(d, elements);
    if (n->type.element.bits <= 16 && has_own_codes(d, elements)) {
        form->found = spec_of_format(&n->type.element);
        spec_hold(&form->found);
        *is_found = form->codes_are_elements = true;
        return FPJIT_OK;
    }
    enumeration e = enumeration_of(d, count_cases(d, memory), elements, memory);
    if (e.count > (double)MOST_CASES)
        return FPJIT_OK;
    float *values = list_values(&e, memory), distinct[LARGEST_TABLE] = {0};
    bool is_by_code = e.leaf_count == 1 && e.leaves[0] == form->nodes[FACTOR_CODES] &&
                      e.count <= (double)LARGEST_TABLE;
    int count = is_by_code ? (int)e.count : keep_distinct(values, (int)e.count, distinct);
    format table;
    if (count == 0)
        return FPJIT_OK;
    TRY(format_of_table(is_by_code ? values : distinct, count, &table, error));
    *is_found = table_check(table.table, NULL) == FPJIT_OK;
    form->codes_are_elements = *is_found && is_by_code;
    if (*is_found)
        form->found = spec_of_format(&table);
    else
        interned_release(table.table);
    return FPJIT_OK;
}

/* ---- The product ---- */

typedef struct product {
    definition *owner;
    int64_t shared_block;
    fpjit_value elements[MOST_FACTORS], scales[MOST_FACTORS + 1];
    graph_op scale_ops[MOST_FACTORS];
    int element_count, scale_count;
    int steps_left;
    fpjit_value choice,
        chosen[2]; /* If set, one more factor of the scale: the first where it holds. */
} product;

static fpjit_value unspread(const definition *d, fpjit_value value)
{
    while (node_in(d, value)->op == OP_SPREAD)
        value = node_in(d, value)->operands[0];
    return value;
}

static bool is_shared(const product *p, fpjit_value value)
{
    const node *n = node_in(p->owner, unspread(p->owner, value));
    return !format_is_wide(&n->type.element) &&
           (node_is_number(n) || max64(n->grain.rows, n->grain.columns) >= p->shared_block);
}

static void add_scale(product *p, graph_op op, fpjit_value value)
{
    p->scale_ops[p->scale_count] = op;
    p->scales[p->scale_count++] = unspread(p->owner, value);
}

/* A small float's magnitude is decoded in fewer steps if its code loses the sign first, and has the
 * bias of f16. The choice makes up for that bias. */
static bool collect_magnitude(product *p, node magnitude)
{
    enum { HALF_BIAS = 15 };
    const node plane = *node_in(p->owner, magnitude.operands[0]);
    spec type = plane.type, whole = spec_of_integers(type.element.bits, false);
    if (plane.op != OP_PLANE || type.element.kind != FORMAT_FLOAT || type.element.bits > 8 ||
        !format_has_negative_zero(&type.element) || !format_fits_half(&type.element) ||
        abs(type.element.bias) > HALF_BIAS)
        return false;
    fpjit_graph *g = p->owner->decoder;
    for (int i = 0; i < 2; i++)
        p->chosen[i] =
            graph_apply_with(g, OP_MUL, p->chosen[i], ldexp(1, HALF_BIAS - type.element.bias));
    type.element.bias = HALF_BIAS;
    fpjit_value code = graph_apply_with(g, OP_AND, graph_bits(g, magnitude.operands[0], &whole),
                                        (double)low_bits(type.element.bits - 1));
    add_scale(p, OP_MUL, graph_bits(g, graph_cast(g, code, &whole), &type));
    return true;
}

/* Whether their blocks all nest, and one of them is not a number. */
static bool can_combine(const definition *d, const fpjit_value *values, int count)
{
    bool has_tensor = false;
    for (int i = 0; i < count; i++) {
        const node *a = node_in(d, values[i]);
        has_tensor = has_tensor || !node_is_number(a);
        for (const fpjit_value *other = values; other < values + i && !node_is_number(a); other++) {
            const node *b = node_in(d, *other);
            if (!node_is_number(b) && !block_nests_in(a->grain, b->grain) &&
                !block_nests_in(b->grain, a->grain))
                return false;
        }
    }
    return has_tensor;
}

static fpjit_value multiply_elements(const product *p)
{
    fpjit_value elements = p->elements[0];
    for (int i = 1; i < p->element_count; i++)
        elements = APPLY(p->owner->decoder, OP_MUL, elements, p->elements[i]);
    return elements;
}

static bool is_whole_tensors(const product *p, fpjit_value value)
{
    const node *n = node_in(p->owner, value);
    return node_is_number(n) || block_is_tensor(n->grain);
}

static fpjit_value apply_scales(const product *p, fpjit_value scales, bool of_tensor,
                                bool of_blocks)
{
    fpjit_graph *g = p->owner->decoder;
    for (int i = 0; i < p->scale_count; i++)
        if (is_whole_tensors(p, p->scales[i]) ? of_tensor : of_blocks)
            scales =
                !scales && p->scale_ops[i] == OP_MUL
                    ? p->scales[i]
                    : APPLY(g, p->scale_ops[i], scales ? scales : graph_number(g, 1), p->scales[i]);
    return scales ? scales : graph_number(g, 1);
}

/* What the whole tensor shares goes into a choice, where it is worked out once. */
static fpjit_value multiply_scales(const product *p)
{
    if (!p->choice)
        return apply_scales(p, 0, true, true);
    fpjit_value first = apply_scales(p, p->chosen[0], true, false),
                second = apply_scales(p, p->chosen[1], true, false);
    return apply_scales(p, APPLY(p->owner->decoder, OP_SELECT, p->choice, first, second), false,
                        true);
}

static void collect(product *p, fpjit_value value);

/* Where a block chooses between products with constants, it can as well choose the constant for its
 * scale. What is left may be integers where the products were not. */
static bool collect_choice(product *p, node choice)
{
    fpjit_value condition = unspread(p->owner, choice.operands[0]);
    product sides[2];
    for (int i = 0; i < 2; i++) {
        product *side = &sides[i];
        *side = (product){p->owner, p->shared_block, .steps_left = p->steps_left - 1};
        collect(side, choice.operands[1 + i]);
        for (int k = 0; k < side->scale_count; k++)
            if (!node_is_number(node_in(p->owner, side->scales[k])))
                return false;
        if (side->choice || side->element_count != 1 ||
            !is_per_element(node_in(p->owner, side->elements[0])))
            return false;
    }
    if (sides[0].scale_count + sides[1].scale_count == 0)
        return false;
    fpjit_graph *g = p->owner->decoder;
    p->choice = condition;
    for (int i = 0; i < 2; i++)
        p->chosen[i] = multiply_scales(&sides[i]);
    p->elements[p->element_count++] =
        APPLY(g, OP_SELECT, condition, sides[0].elements[0], sides[1].elements[0]);
    return true;
}

/* Each step that it takes apart adds one factor, so the lists cannot fill. */
static void collect(product *p, fpjit_value value)
{
    value = unspread(p->owner, value);
    const node *n = node_in(p->owner, value);
    fpjit_value first = n->operands[0], second = n->operands[1];
    bool may_part = p->steps_left > 0 && !format_is_wide(&n->type.element);
    bool joins_choice =
        p->choice && may_part && n->op == OP_MUL && is_whole_tensors(p, unspread(p->owner, second));
    if (is_shared(p, value) && !joins_choice) {
        if (!(p->choice && n->op == OP_ABS && collect_magnitude(p, *n)))
            add_scale(p, OP_MUL, value);
    } else if (may_part && n->op == OP_MUL) {
        p->steps_left--;
        collect(p, first);
        collect(p, second);
    } else if (may_part && is_shared(p, second ? second : value) &&
               (n->op == OP_DIV ||
                (n->op == OP_LDEXP &&
                 is_whole_within(node_in(p->owner, second)->whole, -149, 127)))) {
        p->steps_left--;
        graph_op op = n->op;
        collect(p, first);
        add_scale(p, op, second);
    } else if (!(may_part && n->op == OP_SELECT && !p->choice && is_shared(p, first) &&
                 collect_choice(p, *n))) {
        p->elements[p->element_count++] = value;
    }
}

/* Integer sums multiply each scale by the elements' unit, which a choice can take in for nothing.
 */
static fpjit_status move_unit_into_choice(product *p, fpjit_value *elements, arena *memory,
                                          fpjit_error *error)
{
    definition *d = p->owner;
    bool is_found = false;
    TRY(find_elements(d, graph_spread_like(d->decoder, *elements, THE_TENSOR), memory, &is_found,
                      error));
    double unit = is_found ? integer_range_of(&d->form.found).unit : 0;
    spec_drop(&d->form.found);
    d->form.found = spec_f32;
    if (unit == 0 || unit == 1)
        return FPJIT_OK;
    *elements = graph_apply_with(d->decoder, OP_DIV, *elements, unit);
    for (int i = 0; i < 2; i++)
        p->chosen[i] = graph_apply_with(d->decoder, OP_MUL, p->chosen[i], unit);
    return FPJIT_OK;
}

/* Sets the elements and the scales, or returns false. */
static bool take_apart(definition *d, fpjit_value value, int64_t shared_block, arena *memory)
{
    product p = {d, shared_block, .steps_left = MOST_FACTORS - 1};
    fpjit_graph *g = d->decoder;
    collect(&p, value);
    p.scales[p.scale_count] = p.choice;
    if (!can_combine(d, p.scales, p.scale_count + (p.choice != 0)) ||
        !can_combine(d, p.elements, p.element_count))
        return false;
    fpjit_value elements = multiply_elements(&p);
    if (p.choice && graph_is_open(g) &&
        move_unit_into_choice(&p, &elements, memory, &g->error) != FPJIT_OK)
        return false;
    d->form.nodes[FACTOR_ELEMENTS] = graph_spread_like(g, elements, THE_TENSOR);
    d->form.nodes[FACTOR_SCALES] = multiply_scales(&p);
    return graph_is_open(g);
}

/* The same, after an offset has been taken off if there is one. */
static bool take_apart_with_offset(definition *d, int64_t shared_block, arena *memory)
{
    factoring *form = &d->form;
    fpjit_graph *g = d->decoder;
    const node last = *node_in(d, form->nodes[FACTOR_VALUES]);
    product p = {d, shared_block};
    form->offsets = 0;
    if (last.op != OP_ADD && last.op != OP_SUB)
        return take_apart(d, form->nodes[FACTOR_VALUES], shared_block, memory);
    int side = is_shared(&p, last.operands[1]);
    if (!is_shared(&p, last.operands[side]) ||
        !take_apart(d, last.operands[!side], shared_block, memory))
        return false;
    fpjit_value both[2] = {form->nodes[FACTOR_SCALES], unspread(d, last.operands[side])};
    if (!can_combine(d, both, 2))
        return false;
    if (last.op == OP_SUB)
        both[side] = APPLY(g, OP_NEG, both[side]);
    extent grain = node_in(d, both[1])->grain;
    bool is_finer = grain.rows && block_nests_in(grain, node_in(d, both[0])->grain);
    form->nodes[FACTOR_SCALES] = is_finer ? graph_spread_like(g, both[0], both[1]) : both[0];
    form->offsets = both[1];
    return graph_is_open(g);
}

/* ---- Offsets ---- */

/* Of its significand, at most. */
static int count_digits(const definition *d, fpjit_value value, int depth)
{
    const node *n = node_in(d, unspread(d, value));
    const format *f = &n->type.element;
    if (n->op == OP_CONSTANT)
        return 24 - __builtin_ctz(n->number | 1U << 23);
    if (is_whole(n->whole))
        return 32 - __builtin_clz((unsigned)max64(max64(n->whole.most, -n->whole.least), 1));
    if (depth > 0 && (n->op == OP_NEG || n->op == OP_LDEXP || n->op == OP_MUL))
        return count_digits(d, n->operands[0], depth - 1) +
               (n->op == OP_MUL ? count_digits(d, n->operands[1], depth - 1) : 0);
    return f->table ? 24 : f->kind == FORMAT_INTEGER ? f->bits : f->mantissa_bits + 1;
}

/* An offset that cancels a product would leave that product's rounding errors in a sum whose bound
 * has no room for them. So the nearest zero point takes all that it can of the offset, exactly. */
static bool split_offsets(definition *d)
{
    factoring *form = &d->form;
    fpjit_graph *g = d->decoder;
    fpjit_value scales = form->nodes[FACTOR_SCALES];
    integer_range range = integer_range_of(&form->found);
    int64_t reach = max64(range.largest, -range.lowest);
    if (range.unit == 0 || 64 - __builtin_clzll((uint64_t)reach) + count_digits(d, scales, 4) > 24)
        return false;
    spec counts = spec_of_integers(16, true);
    fpjit_value step = graph_apply_with(g, OP_MUL, scales, range.unit);
    fpjit_value zeros =
        graph_cast(g, APPLY(g, OP_DIV, APPLY(g, OP_NEG, form->offsets), step), &counts);
    zeros = graph_apply_with(g, OP_MAX, zeros, (double)range.lowest);
    form->nodes[FACTOR_ZEROS] = zeros = graph_apply_with(g, OP_MIN, zeros, (double)range.largest);
    form->nodes[FACTOR_REMAINDERS] = APPLY(g, OP_ADD, APPLY(g, OP_MUL, zeros, step), form->offsets);
    return true;
}

/* ---- Tables for the strips ---- */

/* The one plane with an entry for each element that the values read, not counting through `cut`.
 * `count` gets how many there are. */
static fpjit_value find_codes(const definition *d, fpjit_value cut, int *count, arena *memory)
{
    bool *is_read = ARENA_NEW(memory, bool, d->decoder->count);
    is_read[d->form.nodes[FACTOR_VALUES]] = true;
    graph_mark_cone(d->decoder, is_read, cut);
    fpjit_value found = 0;
    *count = 0;
    for (fpjit_value v = 1; v < d->decoder->count; v++) {
        const node *n = node_in(d, v);
        if (is_read[v] && v != cut && n->op == OP_PLANE && is_per_element(n)) {
            found = n->entries[0] ? 0 : v;
            ++*count;
        }
    }
    return *count == 1 ? found : 0;
}

/* A table for each value of the selector, if the step follows from that and the codes. */
static int fill_tables(const definition *d, const double *cases, fpjit_value step,
                       fpjit_value *selector, code_tables tables, arena *memory)
{
    fpjit_value codes = d->form.nodes[FACTOR_CODES];
    enumeration e = enumeration_of(d, cases, step, memory);
    int place = e.leaves[0] != codes, width = (int)cases[codes];
    *selector = e.leaves[!place];
    if (e.leaf_count > 2 || e.leaves[place] != codes || e.count > MOST_SELECTED_TABLES * width ||
        (*selector && (is_per_element(node_in(d, *selector)) || !is_read_as_whole(&e, *selector))))
        return 0;
    const float *values = list_values(&e, memory);
    int count = (int)e.count / width;
    for (int i = 0; i < (int)e.count; i++)
        tables[place ? i % count : i / width][place ? i / count : i % width] = values[i];
    return count;
}

static void tabulate_elements(definition *d, arena *memory)
{
    factoring *form = &d->form;
    fpjit_value selector = 0;
    form->has_element_tables = fill_tables(d, count_cases(d, memory), form->nodes[FACTOR_ELEMENTS],
                                           &selector, form->element_tables, memory) &&
                               selector == form->nodes[FACTOR_SELECTOR];
}

static void tabulate(definition *d, arena *memory)
{
    enum { MOST_TRIES = 64 };
    factoring *form = &d->form;
    fpjit_value codes = form->nodes[FACTOR_CODES];
    const double *cases = count_cases(d, memory);
    int tries = 0, readers = 0;
    for (fpjit_value v = form->nodes[FACTOR_VALUES]; v >= codes && tries < MOST_TRIES; v--) {
        const node *n = node_in(d, v);
        /* A table gives values, and a later step may want their codes. */
        if (!is_per_element(n) || n->op == OP_SPREAD ||
            (n->type.element.bits < 32 && !format_values_have_one_code(&n->type.element) &&
             v != form->nodes[FACTOR_VALUES]))
            continue;
        tries++;
        find_codes(d, v, &readers, memory);
        fpjit_value selector = 0;
        form->table_count = readers ? 0 : fill_tables(d, cases, v, &selector, form->tables, memory);
        if (!form->table_count)
            continue;
        form->nodes[FACTOR_TABULATED] = v;
        form->nodes[FACTOR_SELECTOR] = selector;
        return;
    }
}

static fpjit_status find_product(definition *d, arena *memory, fpjit_error *error)
{
    static const int64_t shared_blocks[] = {SHARED_BLOCK, SMALLEST_BLOCK};
    factoring *form = &d->form;
    bool is_found = false;
    for (size_t i = 0; i < COUNT_OF(shared_blocks) && !is_found; i++)
        if (take_apart_with_offset(d, shared_blocks[i], memory))
            TRY(find_elements(d, form->nodes[FACTOR_ELEMENTS], memory, &is_found, error));
    if (!is_found) {
        form->nodes[FACTOR_ELEMENTS] = form->nodes[FACTOR_VALUES];
        form->nodes[FACTOR_SCALES] = form->offsets = 0;
        return find_elements(d, form->nodes[FACTOR_VALUES], memory, &is_found, error);
    }
    const node *scales = node_in(d, form->nodes[FACTOR_SCALES]);
    bool is_float =
        scales->type.element.kind == FORMAT_FLOAT || scales->type.element.kind == FORMAT_POWER;
    form->found.scaled = true;
    form->found.block = scales->grain;
    form->found.scale = is_float ? scales->type.element : spec_f32.element;
    form->found.rule = format_default_rule(&form->found.scale);
    if (!is_float)
        form->nodes[FACTOR_SCALES] = graph_cast(d->decoder, form->nodes[FACTOR_SCALES], &spec_f32);
    return FPJIT_OK;
}

fpjit_status definition_factor(definition *d, arena *memory, fpjit_error *error)
{
    factoring *form = &d->form;
    int count = 0;
    form->found = spec_f32;
    fpjit_value codes = form->nodes[FACTOR_CODES] = find_codes(d, 0, &count, memory);
    if (codes && node_in(d, codes)->type.element.bits <= WIDEST_TABULATED_CODE)
        tabulate(d, memory);
    TRY(find_product(d, memory, error));
    if (form->table_count && graph_is_open(d->decoder))
        tabulate_elements(d, memory);
    form->type = !form->offsets || split_offsets(d) ? form->found : spec_f32;
    return graph_is_open(d->decoder) ? FPJIT_OK : error_hand_over(&d->decoder->error, error);
}

spec_text definition_describe(const definition *d)
{
    const factoring *form = &d->form;
    const format *f = &form->found.element;
    char elements[80] = "", scale[80] = "";
    if (f->kind != FORMAT_TABLE)
        snprintf(elements, sizeof elements, "%.60s", spec_spell(&(spec){.element = *f}).text);
    else if (form->table_count > 1 && form->has_element_tables)
        snprintf(elements, sizeof elements, "one of %d tables", form->table_count);
    else
        snprintf(elements, sizeof elements, "one of %d numbers", f->table->ranks);
    if (form->found.scaled)
        snprintf(scale, sizeof scale, ", times a scale for each %.30s%s",
                 block_spell(form->found.block).text, form->offsets ? ", plus an offset" : "");

    spec_text out;
    bool has_integers = integer_range_of(&form->type).unit != 0;
    snprintf(out.text, sizeof out.text, "%s%s%s. Products %s%s.",
             f->bits == 32 ? "No table was found in the decoder" : "Each value is ",
             f->bits == 32 ? "" : elements, scale,
             !form->nodes[FACTOR_CODES]      ? "decode it as they pack it"
             : form->nodes[FACTOR_TABULATED] ? "look its codes up in registers"
                                             : "decode it in registers",
             has_integers ? ", and can sum it by integers" : "");
    return out;
}
