/* A graph, one node at a time. Nothing is expanded or fused, and a written format's programs run as
 * they were written. */
#include "reference/matrix.h"

#include "base/numbers.h"
#include "ir/definition.h"

#include <math.h>

typedef struct interpreter {
    const fpjit_graph *graph;
    const matrix *values;
    uint64_t seed;
    arena *memory;
} interpreter;

static bool is_wide(const matrix *m)
{
    return format_is_wide(&m->type.element);
}

/* The values are the type's own, or those of an f32 operation before it rounds. */
static matrix holding(const interpreter *at, const spec *type, extent shape, const double *values)
{
    matrix m = matrix_allocate(type, shape, at->memory);
    matrix_encode_range(&m, &(cast_source){values}, false, 0, (int64_t)count_of(shape));
    return m;
}

static const double *values_of(const interpreter *at, fpjit_value value, bool in_f64)
{
    double *values = matrix_decode(&at->values[value], false, at->memory);
    if (in_f64 && at->graph->nodes[value].op == OP_CONSTANT)
        *values = double_of_bits(at->graph->nodes[value].wide_number);
    return values;
}

/* ---- Casts ---- */

/* A tensor of the spec, with the parts that the node is given. */
static matrix with_given_parts(const interpreter *at, const node *n, const spec *type)
{
    matrix m = matrix_allocate(type, at->values[n->operands[CAST_SOURCE]].shape, at->memory);
    for (part which = PART_SCALES; (int)which < BUILT_IN_PARTS; which++)
        if (n->operands[which])
            m.parts[which] = at->values[n->operands[which]].codes;
    return m;
}

static matrix choose_part(const interpreter *at, const node *n)
{
    const matrix *x = &at->values[n->operands[CAST_SOURCE]];
    part which = n->op == OP_SCALE   ? PART_SCALES
                 : n->op == OP_ZEROS ? PART_ZEROS
                                     : PART_TENSOR_SCALE;
    matrix whole = with_given_parts(at, n, &n->target);
    cast_source from = cast_source_of(matrix_decode(x, false, at->memory), x->shape, &n->target,
                                      is_wide(x), at->seed, at->memory);
    if (n->operands[CAST_IMPORTANCE])
        cast_source_weigh(&from, &at->values[n->operands[CAST_IMPORTANCE]], x->shape, &n->target,
                          at->memory);
    matrix_choose(&whole, which, &from);
    return (matrix){n->type, matrix_part_shape(&whole, which), .codes = whole.parts[which]};
}

/* From a spec that clamps, a finite value under twice a float's largest becomes that. */
static void end_round_trip(const interpreter *at, const matrix *x, const spec *to, double *source)
{
    const format *from = &x->type.element, *f = &to->element;
    bool is_plain_integer = from->kind == FORMAT_INTEGER && !from->bias && spec_is_bare(&x->type);
    if ((from->overflow == OVERFLOW_IEEE && !x->type.written) || is_plain_integer ||
        !spec_is_bare(to) || f->kind != FORMAT_FLOAT || f->overflow != OVERFLOW_IEEE ||
        !format_has_infinity(f) || f->bits == 64 ||
        (f->bits < 16 && !x->type.scaled && !x->type.written))
        return;
    const double largest = format_largest(f), *exact = matrix_decode(x, true, at->memory);
    for (size_t i = 0; i < count_of(x->shape); i++) {
        bool is_near = largest < 0x1p127 ? fabs(source[i]) < 2 * largest : isfinite(exact[i]);
        if (is_near && fabs(source[i]) > largest)
            source[i] = copysign(largest, source[i]);
    }
}

static matrix cast(const interpreter *at, const node *n)
{
    const matrix *x = &at->values[n->operands[CAST_SOURCE]];
    double *source = matrix_decode(x, n->type.element.bits == 64, at->memory);
    end_round_trip(at, x, &n->type, source);
    cast_source from = cast_source_of(source, x->shape, &n->type, is_wide(x), at->seed, at->memory);
    if (n->type.written)
        return interpret_encoder(&from, x->shape, &n->type, at->memory);
    matrix result = with_given_parts(at, n, &n->type);
    bool chose_scales =
        at->graph->nodes[graph_peel(at->graph, n->operands[PART_SCALES]).value].op == OP_SCALE;
    matrix_encode_range(&result, &from, chose_scales, 0, (int64_t)count_of(x->shape));
    return result;
}

/* ---- Grids ---- */

static double combine(graph_op op, double kept, double next)
{
    if (op == OP_BLOCK_EXTREME)
        return isnan(next) || fabs(next) > fabs(kept) ? next : kept;
    return reference_extremum(kept, op == OP_BLOCK_AMAX ? fabs(next) : next, op != OP_BLOCK_MIN);
}

static matrix reduce(const interpreter *at, const node *n)
{
    extent shape = at->values[n->operands[0]].shape, block = n->target.block,
           grid = extent_grid(shape, block);
    const double *source = values_of(at, n->operands[0], false);
    double *terms = ARENA_NEW(at->memory, double, count_of(shape)),
           *results = ARENA_NEW(at->memory, double, count_of(grid));
    for (size_t i = 0; i < count_of(grid) && !extent_is_empty(shape); i++) {
        extent present = matrix_gather(source, shape, block, (int64_t)i, terms);
        results[i] = n->op == OP_BLOCK_SUM    ? reference_sum(terms, present, block.columns)
                     : n->op == OP_BLOCK_AMAX ? 0
                                              : terms[0];
        for (size_t k = 0; k < count_of(present) && n->op != OP_BLOCK_SUM; k++)
            results[i] = combine(n->op, results[i], terms[k]);
    }
    return holding(at, &n->type, grid, results);
}

static matrix spread(const interpreter *at, const node *n)
{
    extent shape = at->values[n->like].shape, block = n->target.block;
    const double *grid = n->op == OP_SPREAD ? values_of(at, n->operands[0], false) : NULL;
    double *results = ARENA_NEW(at->memory, double, count_of(shape));
    for (int64_t i = 0; i < (int64_t)count_of(shape); i++) {
        int64_t row = i / shape.columns % block.rows, column = i % shape.columns % block.columns;
        results[i] = !grid ? (double)((row ? row * block.columns : 0) + column)
                           : grid[node_is_number(&at->graph->nodes[n->operands[0]])
                                      ? 0
                                      : block_at(shape, block, i)];
    }
    return holding(at, &n->type, shape, results);
}

static matrix look_up(const interpreter *at, const node *n)
{
    extent shape = at->values[n->operands[1]].shape;
    const double *tables = values_of(at, n->operands[0], false),
                 *indexes = values_of(at, n->operands[1], false);
    double *results = ARENA_NEW(at->memory, double, count_of(shape));
    for (int64_t i = 0; i < (int64_t)count_of(shape); i++)
        results[i] = tables[block_at(shape, n->target.block, i) *
                                at->graph->nodes[n->operands[0]].entries[1] +
                            (int64_t)indexes[i]];
    return holding(at, &n->type, shape, results);
}

/* ---- Elementwise ops ---- */

static matrix reinterpret(const interpreter *at, const node *n)
{
    const matrix *x = &at->values[n->operands[0]];
    matrix result = matrix_allocate(&n->type, x->shape, at->memory);
    reference_format from = reference_format_of(&x->type.element);
    for (size_t i = 0; i < count_of(x->shape); i++)
        result.codes[i] =
            format_has_free_nans(&from.f) && isnan(reference_decode(&from, x->codes[i]))
                ? from.nan_code
                : x->codes[i];
    return result;
}

static matrix operate(const interpreter *at, const node *n)
{
    const matrix *given[3] = {0};
    const double *operands[3] = {0};
    extent shape = one_by_one;
    for (int i = 0; i < 3; i++) {
        fpjit_value operand = n->operands[n->operands[i] ? i : 0];
        given[i] = &at->values[operand];
        operands[i] = values_of(at, operand,
                                n->op == OP_SELECT ? i && format_is_wide(&n->type.element)
                                                   : node_computes_in_f64(at->graph, n));
        shape = (extent){shape.rows == 1 ? given[i]->shape.rows : shape.rows,
                         shape.columns == 1 ? given[i]->shape.columns : shape.columns};
    }
    matrix result = matrix_allocate(&n->type, shape, at->memory);
    reference_format to = reference_format_of(&n->type.element);
    for (size_t i = 0; i < count_of(shape); i++) {
        double x = operands[0][place_in(given[0]->shape, shape, i)];
        int other = n->op == OP_SELECT && x == 0 ? 2 : 1;
        size_t place = place_in(given[other]->shape, shape, i);
        if (n->op == OP_SELECT && to.f.bits < 64 &&
            spec_same_storage(&given[other]->type, &n->type))
            result.codes[i] = given[other]->codes[place];
        else
            result.codes[i] = reference_encode(
                &to,
                n->op == OP_SELECT ? operands[other][place]
                                   : reference_operate(n->op, x, operands[1][place]),
                0);
    }
    return result;
}

matrix interpret_node(const fpjit_graph *graph, const node *n, const matrix *values, uint64_t seed,
                      arena *memory)
{
    const interpreter at = {graph, values, seed, memory};
    switch (node_class(n)) {
    case CLASS_SCALAR:
        return holding(&at, &n->type, one_by_one, &(double){float_of_bits(n->number)});
    case CLASS_TRANSPOSE:
        return matrix_turn(&values[n->operands[0]], memory);
    case CLASS_CAST:
        return cast(&at, n);
    case CLASS_ELEMENTWISE:
        return n->op == OP_BITS ? reinterpret(&at, n) : operate(&at, n);
    case CLASS_SPREAD:
        return spread(&at, n);
    case CLASS_REDUCTION:
        return node_chooses_part(n) ? choose_part(&at, n) : reduce(&at, n);
    case CLASS_MADE:
        return n->op == OP_LOOKUP
                   ? look_up(&at, n)
                   : (matrix){n->type, extent_grid(values[n->like].shape, n->target.block)};
    default:
        return values[n->operands[0]];
    }
}

/* ---- Written formats ---- */

double *interpret_decoder(const matrix *m, arena *memory)
{
    const fpjit_graph *graph = m->type.written->decoder;
    const matrix upright = m->type.is_turned ? matrix_turn(m, memory) : *m;
    fpjit_value last = m->type.written->form.nodes[FACTOR_VALUES];
    matrix *values = ARENA_NEW(memory, matrix, last + 1);
    values[THE_TENSOR].shape = upright.shape;
    for (fpjit_value v = THE_TENSOR + 1; v <= last; v++) {
        const node *n = &graph->nodes[v];
        values[v] = n->op == OP_PLANE
                        ? (matrix){n->type, matrix_part_shape(&upright, (part)n->number),
                                   .codes = upright.parts[n->number]}
                        : interpret_node(graph, n, values, 0, memory);
    }
    const matrix result = m->type.is_turned ? matrix_turn(&values[last], memory) : values[last];
    return matrix_decode(&result, false, memory);
}

matrix interpret_encoder(const cast_source *from, extent shape, const spec *type, arena *memory)
{
    const definition *d = type->written;
    matrix *values = ARENA_NEW(memory, matrix, d->encoder->count);
    values[THE_TENSOR] = holding(&(interpreter){.memory = memory}, &spec_f32, shape, from->values);
    if (type->is_turned)
        values[THE_TENSOR] = matrix_turn(&values[THE_TENSOR], memory);
    for (fpjit_value v = THE_TENSOR + 1; v < d->encoder->count; v++)
        values[v] = interpret_node(d->encoder, &d->encoder->nodes[v], values, from->seed, memory);

    spec upright = type->is_turned ? spec_transposed(type) : *type;
    matrix result = matrix_allocate(&upright, values[THE_TENSOR].shape, memory);
    for (part which = 0; (int)which < d->plane_count; which++) {
        size_t entries = (size_t)d->planes[which].entries;
        for (size_t i = 0; i < count_of(matrix_part_shape(&result, which)); i++)
            result.parts[which][i] =
                values[d->planes[which].assigned[i % entries]].codes[i / entries];
    }
    return type->is_turned ? matrix_turn(&result, memory) : result;
}
