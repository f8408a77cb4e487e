#include "codegen/cuda/mma_numerics.h"

#include "base/numbers.h"
#include "codegen/schedule.h"
#include "codegen/summation.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

#define AS_MMA_TYPE(name, ...) [name] = {__VA_ARGS__},
const mma_type_facts mma_types[] = {MMA_TYPES(AS_MMA_TYPE)};

enum {
    FAST_PROMOTION = 128,
    SHORTEST_FAST_RUN = 64, /* Settling more often than this costs more than the products. */
    /* A multiple of 2^-16 times any bf16 is a multiple of 2^-149, and so cannot underflow. */
    PROMOTED_UNIT = -16
};

/* Elements whose scale comes later must leave their products room in f32 at both ends. */
static const double widest_unscaled_span = 0x1p48;

/* Each value is a multiple of `unit`, and a power of two times an integer up to `significand`. */
typedef struct value_span {
    double significand, unit, least_normal, reach;
} value_span;

static value_span span_of_table(const value_table *table)
{
    value_span span = {1, INFINITY, INFINITY, 0};
    for (int i = 0; i < table->count; i++) {
        double magnitude = fabsf(table->values[i]), unit = exp2(logb(magnitude));
        if (magnitude == 0 || !isfinite(magnitude))
            continue;
        while (fmod(magnitude, unit) != 0)
            unit /= 2;
        span = (value_span){fmax(span.significand, magnitude / unit), fmin(span.unit, unit),
                            fmin(span.least_normal, magnitude), fmax(span.reach, magnitude)};
    }
    return span;
}

static value_span span_of(const spec *type)
{
    const format *f = &type->element;
    if (f->table)
        return span_of_table(f->table);
    if (f->kind == FORMAT_INTEGER) {
        integer_range range = integer_range_of(type);
        double steps = (double)max64(range.largest, -range.lowest);
        return (value_span){steps, range.unit, range.unit, steps * range.unit};
    }
    double unit = format_least_positive(f);
    return (value_span){(double)low_bits(f->mantissa_bits + 1), unit,
                        f->kind == FORMAT_POSIT ? unit : ldexp(unit, f->mantissa_bits),
                        format_largest(f)};
}

static value_span span_of_products(value_span a, value_span b)
{
    return (value_span){a.significand * b.significand, a.unit * b.unit,
                        a.least_normal * b.least_normal, a.reach * b.reach};
}

static bool has_digits_for(mma_type type, value_span span)
{
    return span.significand <= ldexp(2, mma_types[type].mantissa_bits);
}

/* A tensor core aligns a subnormal as if it were normal. The bound has room for one binade of that,
 * and bf16's subnormals are underflow. */
static bool holds(mma_type type, value_span span)
{
    return has_digits_for(type, span) && span.unit >= ldexp(1, mma_least_exponent(type)) &&
           (type == MMA_BF16 || (span.least_normal >= 0x1p-15 && span.reach < 0x1p16));
}

static bool is_narrow(value_span span)
{
    return span.reach / span.unit <= widest_unscaled_span && span.reach < 0x1p120;
}

static value_span span_of_scales(const spec *type)
{
    spec scale = spec_of_format(&type->scale);
    return span_of(&scale);
}

static bool can_fold(const spec *type, value_span elements)
{
    if (!type->scaled || !holds(MMA_BF16, span_of_scales(type)))
        return false;
    value_span products = span_of_products(elements, span_of_scales(type));
    return has_digits_for(MMA_BF16, products) && (!type->has_tensor_scale || is_narrow(products));
}

static void defer_scales(mma_side *side)
{
    side->defers_scales = side->stored->scaled;
    side->run = side->block.columns;
}

static bool take_as_f16(mma_side *side)
{
    side->type = MMA_F16;
    defer_scales(side);
    return holds(MMA_F16, span_of(side->stored));
}

static bool take_as_bf16(mma_side *side, value_span span)
{
    const spec *type = side->stored;
    bool is_held = holds(MMA_BF16, span);
    side->type = MMA_BF16;
    side->folds_scales = can_fold(type, span);
    if (side->folds_scales) {
        value_span products = span_of_products(span, span_of_scales(type));
        if (!type->has_tensor_scale && !holds(MMA_BF16, products))
            side->safe_scale =
                ldexp(1 / span.unit, mma_least_exponent(MMA_BF16) + type->scale.mantissa_bits);
        side->defers_scales = type->has_tensor_scale;
        span = products;
    } else {
        defer_scales(side);
    }
    side->reach = span.reach;
    if (!side->defers_scales)
        return is_held;
    side->shift = ilogb(span.unit) - PROMOTED_UNIT;
    side->gain = ldexp(1, side->shift);
    side->reach /= side->gain;
    /* The elements are shifted before their scales are folded in. */
    return is_held && is_narrow(span) &&
           ilogb(span_of(type).unit) - side->shift >= mma_least_exponent(MMA_BF16) &&
           ilogb(span_of(type).reach) - side->shift <= mma_types[MMA_BF16].bias;
}

/* Underflow would be silent, so elements are shifted clear of it. An overflow shows in the total.
 */
static void mark_overflows(mma_numerics *n)
{
    for (int i = GEMM_A; i <= GEMM_B; i++) {
        mma_side *own = &n->sides[i];
        const mma_side *other = &n->sides[!i];
        own->may_overflow = own->type == MMA_BF16 && other->defers_scales &&
                            fmin(own->reach, FLT_MAX) * other->reach * (double)other->run > FLT_MAX;
    }
}

static bool gains_by_folding(const mma_side *side)
{
    return side->block.columns != FPJIT_WHOLE && can_fold(side->stored, span_of(side->stored));
}

static bool take_both(mma_numerics *n, mma_type type)
{
    mma_numerics made = *n;
    for (mma_side *side = made.sides; side < made.sides + 2; side++)
        if (!(type == MMA_F16 ? take_as_f16(side) : take_as_bf16(side, span_of(side->stored))))
            return false;
    *n = made;
    return true;
}

/* f16 has conversions from FP8 and sums that cannot overflow, but no range to fold scales into. */
static bool take_exactly(mma_numerics *n)
{
    bool folds = gains_by_folding(&n->sides[GEMM_A]) || gains_by_folding(&n->sides[GEMM_B]);
    return take_both(n, folds ? MMA_BF16 : MMA_F16) || take_both(n, folds ? MMA_F16 : MMA_BF16);
}

/* ---- acc=fast ---- */

static bool is_multiple(int64_t run, int64_t of)
{
    return run == FPJIT_WHOLE || run % of == 0;
}

static bool has_codes_of(const format *f, mma_type type)
{
    const mma_type_facts *t = &mma_types[type];
    return f->kind == FORMAT_FLOAT && f->is_signed && f->bits == t->bits &&
           f->mantissa_bits == t->mantissa_bits && f->bias == t->bias &&
           f->nan == (type == MMA_E4M3 ? NAN_FN : NAN_IEEE);
}

/* Another bias is only another gain. */
static bool take_as_fp8(mma_numerics *n)
{
    mma_numerics made = *n;
    for (mma_side *side = made.sides; side < made.sides + 2; side++) {
        format f = side->stored->element;
        side->type = f.mantissa_bits == 3 ? MMA_E4M3 : MMA_E5M2;
        side->shift = mma_types[side->type].bias - f.bias;
        side->gain = ldexp(1, side->shift);
        f.bias += side->shift;
        defer_scales(side);
        if (!has_codes_of(&f, side->type) || !is_multiple(side->run, FAST_PROMOTION))
            return false;
    }
    made.bits = 8;
    made.most_terms = FAST_PROMOTION;
    *n = made;
    return true;
}

/* The narrow skeleton has no f32 values of B, so there a table's own values are rounded. */
static bool take_rounded(mma_side *side, bool has_only_codes)
{
    mma_side exact = *side;
    value_span span = span_of(side->stored);
    if (has_only_codes && side->stored->element.table && !has_digits_for(MMA_BF16, span))
        span = (value_span){256, exp2(logb(span.least_normal) - 7), span.least_normal, span.reach};
    if (take_as_bf16(&exact, span) &&
        (has_only_codes || is_multiple(exact.run, SHORTEST_FAST_RUN))) {
        *side = exact;
        return true;
    }
    side->type = MMA_BF16;
    side->rounds_values = true;
    side->reach = FLT_MAX;
    return !has_only_codes;
}

static bool take_fast(mma_numerics *n, mma_skeleton kind)
{
    if (kind == MMA_WARPGROUPS && take_as_fp8(n))
        return true;
    mma_numerics exact = *n;
    if (take_exactly(&exact) &&
        (kind == MMA_NARROW || (is_multiple(exact.sides[GEMM_A].run, SHORTEST_FAST_RUN) &&
                                is_multiple(exact.sides[GEMM_B].run, SHORTEST_FAST_RUN))))
        *n = exact;
    else if (!take_rounded(&n->sides[GEMM_A], false) ||
             !take_rounded(&n->sides[GEMM_B], kind == MMA_NARROW))
        return false;
    n->sides[GEMM_A].safe_scale = n->sides[GEMM_B].safe_scale = 0;
    return true;
}

/* ---- Two integer operands, whose sums must be exact ---- */

/* A slab's fragments have 16-bit elements. Their f32 sums are exact over one slab. */
static fpjit_status take_integers(mma_numerics *n, const gemm_numerics *general, mma_skeleton kind,
                                  fpjit_error *error)
{
    double product = 1;
    bool has_runs = general->summation != SUM_INTEGERS, ends_with_slabs = !has_runs;
    for (mma_side *side = n->sides; side < n->sides + 2; side++) {
        const format *f = &side->stored->element;
        if (f->bits > 8)
            return FAIL_ARGUMENT(
                error, "tensor cores add integers exactly only up to 8 bits, not %d", f->bits);
        side->type = kind == MMA_NARROW ? MMA_F16 : f->is_signed ? MMA_S8 : MMA_U8;
        side->shift = -f->bias;
        side->defers_zeros = side->stored->has_zeros && kind != MMA_NARROW;
        if (has_runs) {
            defer_scales(side);
            side->gain = ldexp(1, side->shift);
        }
        product *= span_of(side->stored).significand;
        ends_with_slabs = ends_with_slabs || SLAB_TERMS % side->run == 0;
    }
    int64_t exact_terms =
        kind == MMA_NARROW ? SLAB_TERMS : round_down((int64_t)(INT32_MAX / product), SLAB_TERMS);
    int64_t run = min64(n->sides[GEMM_A].run, n->sides[GEMM_B].run);
    if (kind == MMA_NARROW ? !ends_with_slabs : has_runs && run > exact_terms)
        return FAIL_ARGUMENT(
            error, "runs of %" PRId64 " integers would not add exactly; they must %s %" PRId64, run,
            kind == MMA_NARROW ? "divide" : "be at most", exact_terms);
    n->sums_integers = kind != MMA_NARROW;
    n->bits = n->sums_integers ? 8 : 16;
    n->most_terms = has_runs ? FPJIT_WHOLE : exact_terms;
    return FPJIT_OK;
}

fpjit_status mma_numerics_of(const fpjit_graph *graph, const node *gemm, const cuda_target *target,
                             mma_skeleton kind, mma_numerics *numerics, fpjit_error *error)
{
    gemm_numerics general = gemm_numerics_of(graph, gemm, target->traits);
    *numerics =
        (mma_numerics){.bits = 16, .total_bits = general.total_bits, .most_terms = FPJIT_WHOLE};
    for (int i = GEMM_A; i <= GEMM_B; i++) {
        peeled operand = graph_peel(graph, gemm->operands[i]);
        const node *source = &graph->nodes[operand.value];
        const spec *type = operand_has_remainders(graph, gemm->operands[i])
                               ? &spec_f32
                               : &graph->nodes[gemm->operands[i]].type;
        extent block = type->scaled ? type->block : (extent){FPJIT_WHOLE, FPJIT_WHOLE};
        numerics->sides[i] =
            (mma_side){type, source->op != OP_FACTORED || (source->number && type != &spec_f32),
                       .gain = 1, .block = extent_flipped(block, i == GEMM_B), .run = FPJIT_WHOLE};
        if (!numerics->sides[i].has_codes && type != &spec_f32 &&
            source->target.written->form.has_element_tables) {
            numerics->sides[i].tabulated = source->target.written;
            numerics->sides[i].choice_block = extent_flipped(
                definition_choice_block(source->target.written), operand.flipped != (i == GEMM_B));
        }
    }
    if (general.summation == SUM_MODELLED)
        return FAIL_ARGUMENT(error, "a bit-defined accumulator cannot use the tensor cores");
    if (general.summation != SUM_VALUES)
        return take_integers(numerics, &general, kind, error);
    bool is_fast = gemm->accumulator.kind == ACCUMULATE_FAST;
    if (general.total_bits == 32 &&
        (is_fast ? take_fast(numerics, kind) : take_exactly(numerics))) {
        mark_overflows(numerics);
        return FPJIT_OK;
    }
    return FAIL_ARGUMENT(
        error, "neither f16 nor bf16 holds the elements of both %.150s and %.150s%s",
        spec_spell(numerics->sides[GEMM_A].stored).text,
        spec_spell(numerics->sides[GEMM_B].stored).text,
        is_fast || general.total_bits != 32 ? "" : "; acc=fast would round them to bf16");
}

bool mma_side_keeps_codes(const mma_side *side)
{
    const format *f = &side->stored->element;
    if (!side->has_codes)
        return false;
    if (mma_types[side->type].bits == 8)
        return f->bits == 8;
    return has_codes_of(f, side->type) && !side->shift && !side->folds_scales &&
           !side->rounds_values;
}
