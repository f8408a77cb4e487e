/* Decoding two codes at a time, in the halves of a word. A float's fields are moved to where the
 * tile's type has its own, and a multiplication mends the bias. An integer is put under a power of
 * two whose last place is 1, which a subtraction takes away again. Tests hold both to the reference
 * on every code. */
#include "codegen/cuda/mma.h"

#include "base/numbers.h"
#include "ir/native.h"

#include <math.h>

enum { SIGN = 0x8000, MAGNITUDE = 0x7fff };

typedef struct pair_builder {
    lane_program *l;
    const mma_side *side;
    const format *f;
    const mma_type_facts *to;
    lane codes;
    pair_decoder *made;
} pair_builder;

static lane both(const pair_builder *b, int64_t half)
{
    return lane_integer(b->l, TYPE_I32, half * 0x10001);
}

static lane with_both(const pair_builder *b, lane_op op, lane pair, int64_t half)
{
    return lane_binary(b->l, op, pair, both(b, half));
}

static bool has_power(const pair_builder *b, int exponent)
{
    return exponent >= mma_least_exponent(b->side->type) && exponent <= b->to->bias;
}

static int64_t power_code(const pair_builder *b, int exponent)
{
    int field = exponent + b->to->bias;
    return field > 0 ? (int64_t)field << b->to->mantissa_bits
                     : INT64_C(1) << (exponent - mma_least_exponent(b->side->type));
}

static void store(const pair_builder *b, lane value)
{
    lane_store_to(b->l, b->l->store_count, value);
}

/* Adding -0 changes nothing. */
static void multiply_by(const pair_builder *b, lane multiplier)
{
    if (multiplier == both(b, power_code(b, 0)))
        return;
    store(b, multiplier);
    store(b, both(b, SIGN));
}

static void add(const pair_builder *b, lane addend)
{
    store(b, both(b, power_code(b, 0)));
    store(b, addend);
}

/* `is_nonzero` has a bit set unless both elements are zero. */
static void start(const pair_builder *b, lane first, lane second, lane is_nonzero)
{
    lane_program *l = b->l;
    lane fold = lane_leaf(l, LANE_LOAD, TYPE_I32, PAIR_FOLD), none = both(b, 0);
    lane least = lane_binary(l, LANE_UMIN, lane_with(l, LANE_AND, fold, MAGNITUDE),
                             lane_with(l, LANE_AND, lane_with(l, LANE_SHR, fold, 16), MAGNITUDE));
    lane is_tiny = lane_with(l, LANE_LESS, least, bits_of_float((float)b->side->safe_scale) >> 16);
    store(b, first);
    store(b, second);
    store(b, b->side->safe_scale > 0 ? lane_binary(l, LANE_AND, is_nonzero,
                                                   lane_select(l, is_tiny, both(b, 0xffff), none))
                                     : none);
}

/* ---- Floats ---- */

typedef struct placed_pair {
    lane fields, signs;
    int low, top; /* Where the fields start, and the bit above them. */
} placed_pair;

/* The top bit of each half whose magnitude is at least this code. */
static lane at_least(const pair_builder *b, placed_pair p, uint64_t code)
{
    lane sum = with_both(b, LANE_ADD, p.fields, (INT64_C(1) << p.top) - (int64_t)(code << p.low));
    return with_both(b, LANE_AND, sum, INT64_C(1) << p.top);
}

static lane spread(const pair_builder *b, placed_pair p, lane tops, int64_t half)
{
    return lane_with(b->l, LANE_MUL, lane_with(b->l, LANE_SHR, tops, p.top), half);
}

static lane mend_special_codes(const pair_builder *b, placed_pair p)
{
    lane_program *l = b->l;
    const format *f = b->f;
    uint64_t first_special = format_largest_code(f) + 1;
    if (!format_has_nan(f) || p.top == 15)
        return p.fields;
    /* These have the top exponent, and a mantissa that already tells NaN from infinity. */
    if (f->nan == NAN_IEEE || (f->nan == NAN_FN && f->mantissa_bits > 0))
        return lane_binary(
            l, LANE_ADD, p.fields,
            lane_with(l, LANE_MUL, at_least(b, p, first_special), (int64_t)low_bits(15 - p.top)));

    lane fields = p.fields;
    if (format_has_infinity(f)) {
        int64_t infinity = MAGNITUDE & ~(int64_t)low_bits(b->to->mantissa_bits);
        fields = lane_binary(l, LANE_XOR, fields,
                             spread(b, p, at_least(b, p, first_special),
                                    infinity ^ (int64_t)(first_special << p.low)));
    }
    lane is_nan = f->is_signed && !format_has_negative_zero(f)
                      ? lane_binary(l, LANE_AND, lane_with(l, LANE_SHR, p.signs, 15 - p.top),
                                    with_both(b, LANE_XOR, at_least(b, p, 1), 0xffff))
                      : at_least(b, p, format_nan_code(f));
    return lane_binary(l, LANE_OR, fields, spread(b, p, is_nan, MAGNITUDE));
}

/* Where two copies of a code do not meet, one multiplication moves both its fields and its sign. */
static lane spread_by_multiplying(const pair_builder *b, int low)
{
    lane_program *l = b->l;
    lane place = lane_leaf(l, LANE_LOAD, TYPE_I32, PAIR_PLACE);
    lane codes =
        lane_binary(l, LANE_AND, b->codes,
                    lane_binary(l, LANE_SHL, both(b, (int64_t)low_bits(b->f->bits)), place));
    lane moves = lane_integer(l, TYPE_I32, (1 << low) + (1 << (16 - b->f->bits)));
    b->made->highest_place = low;
    return lane_binary(l, LANE_MUL, codes, lane_binary(l, LANE_SHR, moves, place));
}

static bool decode_floats(const pair_builder *b)
{
    lane_program *l = b->l;
    const format *f = b->f;
    int low = b->to->mantissa_bits - f->mantissa_bits, top = low + f->bits - f->is_signed;
    int exponent = b->to->bias - f->bias - b->side->shift;
    if (f->kind != FORMAT_FLOAT || top > (f->nan == NAN_IEEE ? 15 : 14) || !has_power(b, exponent))
        return false;
    placed_pair p = {with_both(b, LANE_AND, lane_with(l, LANE_SHL, b->codes, low),
                               (int64_t)(low_bits(top) - low_bits(low))),
                     with_both(b, LANE_AND, lane_with(l, LANE_SHL, b->codes, 16 - f->bits),
                               f->is_signed ? SIGN : 0),
                     low, top};
    if (f->is_signed && !format_has_nan(f) && low + 2 * f->bits <= 16) {
        lane pair = with_both(b, LANE_AND, spread_by_multiplying(b, low),
                              SIGN | (int64_t)(low_bits(top) - low_bits(low)));
        start(b, pair, both(b, 0), with_both(b, LANE_AND, pair, MAGNITUDE));
    } else {
        start(b, lane_binary(l, LANE_OR, mend_special_codes(b, p), p.signs), both(b, 0), p.fields);
    }
    multiply_by(b, both(b, power_code(b, exponent)));
    /* Other scales are often large, since a tensor scale makes them fill their range. */
    b->made->merges_fold =
        b->side->folds_scales && b->side->stored->scale.kind == FORMAT_POWER && exponent > 0;
    if (b->made->merges_fold)
        b->made->end_fold = (uint32_t)power_code(b, b->to->bias + 1 - exponent);
    return true;
}

/* f16's own exponent needs no conversion. */
static const char *decode_natively(const pair_builder *b)
{
    const native_format *way =
        b->f->bits == 8 && b->f->exponent_bits < 5 ? native_twin(b->l->traits, b->f) : NULL;
    int exponent = (1 << (b->f->exponent_bits - 1)) - 1 - b->f->bias - b->side->shift;
    if (!way || b->side->type != MMA_F16 || !has_power(b, exponent))
        return NULL;
    start(b, b->codes, both(b, 0), both(b, 0));
    multiply_by(b, both(b, power_code(b, exponent)));
    return way->word;
}

/* ---- Integers ---- */

/* bf16's mantissa has no room for an eighth bit, so that one chooses what is taken away. */
static void decode_integers(const pair_builder *b)
{
    lane_program *l = b->l;
    const format *f = b->f;
    int64_t power = power_code(b, b->to->mantissa_bits), top_bit = INT64_C(1) << (f->bits - 1);
    bool fits = f->bits <= b->to->mantissa_bits;
    int64_t offset = fits && f->is_signed ? top_bit : 0;
    lane kept = with_both(b, LANE_AND, b->codes, fits ? 2 * top_bit - 1 : top_bit - 1);
    lane addend = both(b, SIGN | power | offset), tops = with_both(b, LANE_AND, b->codes, top_bit);
    if (!fits && f->is_signed)
        addend = lane_binary(l, LANE_OR, addend, tops);
    else if (!fits)
        addend = lane_with(
            l, LANE_MUL, lane_with(l, LANE_SHR, with_both(b, LANE_XOR, tops, top_bit), f->bits - 1),
            SIGN | power);
    start(b, with_both(b, LANE_XOR, kept, power | offset), both(b, 0), both(b, 1));
    int exponent = -f->bias - b->side->shift, top = b->to->mantissa_bits + exponent;
    /* A constant addend can be scaled beforehand. */
    if (fits && !b->side->stored->has_zeros && top > -b->to->bias && top <= b->to->bias) {
        store(b, both(b, power_code(b, exponent)));
        store(b, both(b, SIGN | power_code(b, top) | offset));
        return;
    }
    add(b, addend);
    if (b->side->stored->has_zeros)
        add(b, lane_leaf(l, LANE_LOAD, TYPE_I32, PAIR_MINUS_ZERO));
    multiply_by(b, both(b, power_code(b, exponent)));
}

/* ---- All other formats, a value at a time ---- */

int mma_code_bits(const mma_side *side)
{
    return side->tabulated ? side->tabulated->planes[PART_CODES].format.bits
                           : side->stored->element.bits;
}

/* The number of a chosen table lies above the code. */
static int index_bits(const mma_side *side)
{
    int tables = side->tabulated ? side->tabulated->form.table_count : 1;
    return mma_code_bits(side) + (tables > 2 ? 2 : tables - 1);
}

static lane element_at(lane_program *l, const mma_side *side, lane index)
{
    index = lane_with(l, LANE_AND, index, (int64_t)low_bits(index_bits(side)));
    if (!side->tabulated)
        return lane_bits(
            l, mma_shifted(l, lane_decode(l, &side->stored->element, index), side->shift));
    uint64_t entries[MOST_SELECTED_TABLES << WIDEST_TABULATED_CODE];
    int count = 1 << index_bits(side), codes = 1 << mma_code_bits(side);
    for (int i = 0; i < count; i++)
        entries[i] = bits_of_float(
            ldexpf(side->tabulated->form.element_tables[i / codes][i % codes], -side->shift));
    return lane_lookup(l, TYPE_I32, entries, count, index);
}

static void decode_values(const pair_builder *b)
{
    lane_program *l = b->l;
    lane indexes = lane_binary(
        l, LANE_OR, with_both(b, LANE_AND, b->codes, (int64_t)low_bits(mma_code_bits(b->side))),
        lane_leaf(l, LANE_LOAD, TYPE_I32, PAIR_CHOICE));
    lane values[] = {element_at(l, b->side, indexes),
                     element_at(l, b->side, lane_with(l, LANE_SHR, indexes, 16))};
    start(b, values[0], values[1],
          lane_with(l, LANE_SHL, lane_binary(l, LANE_OR, values[0], values[1]), 1));
    b->made->by_values = true;
}

/* The body then gets the pair itself in place of the codes. */
static void decode_by_shuffles(const pair_builder *b)
{
    lane_program *l = b->made->entry = lanes_create(b->l->memory, b->l->traits);
    lane_store_to(l, 0, element_at(l, b->side, lane_leaf(l, LANE_LOAD, TYPE_I32, 0)));
    start(b, b->codes, both(b, 0), with_both(b, LANE_AND, b->codes, MAGNITUDE));
}

static bool decode_by_fields(const pair_builder *b)
{
    if (b->side->tabulated)
        return false;
    if (b->f->kind == FORMAT_INTEGER)
        decode_integers(b);
    else if (b->f->kind == FORMAT_FLOAT)
        b->made->native = decode_natively(b);
    return b->l->store_count || decode_floats(b);
}

pair_decoder pair_decoder_build(const mma_side *side, bool is_held, lane_traits traits,
                                arena *memory)
{
    lane_program *l = lanes_create(memory, traits);
    pair_decoder made = {l, .least_fold = bits_of_float((float)side->safe_scale) >> 16,
                         .end_fold = SIGN};
    pair_builder b = {l,
                      side,
                      &side->stored->element,
                      &mma_types[side->type],
                      lane_leaf(l, LANE_LOAD, TYPE_I32, PAIR_CODES),
                      &made};
    if (!decode_by_fields(&b))
        (is_held && 1 << index_bits(side) <= WARP_LANES ? decode_by_shuffles : decode_values)(&b);
    if (side->folds_scales)
        multiply_by(&b, lane_leaf(l, LANE_LOAD, TYPE_I32, PAIR_FOLD));
    return made;
}
