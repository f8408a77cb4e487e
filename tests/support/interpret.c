/* A graph, one node at a time, on the reference's arithmetic. */
#include "support/support.h"

#include <math.h>
#include <stdlib.h>

static bool is_wide(const matrix *m)
{
    return m->type.element.bits == 64 ||
           (m->type.element.kind == FORMAT_INTEGER && m->type.element.bits == 32);
}

static matrix copy_of(const matrix *m)
{
    matrix once = matrix_transposed(m), twice = matrix_transposed(&once);
    matrix_free(&once);
    return twice;
}

/* A tensor of the spec, with the parts that the node is given. */
static matrix with_given_parts(const node *n, const spec *type, const matrix *values)
{
    matrix m = matrix_create(type, values[n->operands[CAST_SOURCE]].shape);
    for (part which = PART_SCALES; (int)which < PARTS; which++) {
        extent grid = n->operands[which] ? matrix_part_shape(&m, which) : (extent){0};
        for (int64_t i = 0; i < grid.rows * grid.columns; i++)
            m.parts[which][i] = values[n->operands[which]].codes[i];
    }
    return m;
}

/* `found` is the kernel's own choice, or NULL. */
static matrix interpret_choice(const trial *t, const node *n, const matrix *values,
                               const matrix *found)
{
    const matrix *x = &values[n->operands[CAST_SOURCE]];
    part which = n->op == OP_SCALE   ? PART_SCALES
                 : n->op == OP_ZEROS ? PART_ZEROS
                                     : PART_TENSOR_SCALE;
    matrix whole = with_given_parts(n, &n->target, values);
    double *source = matrix_values(x, false);
    cast_source from = source_create(source, x->shape, &n->target, is_wide(x), t->seed);
    matrix_choose(&whole, which, &from, found ? found->codes : NULL);
    matrix result = {n->type, matrix_part_shape(&whole, which), .codes = whole.parts[which]};
    whole.parts[which] = NULL;
    matrix_free(&whole);
    source_free(&from);
    free(source);
    return result;
}

/* From a spec that clamps, a finite value under twice a float's largest becomes that. */
static void end_round_trip(const matrix *x, const spec *to, double *source)
{
    const format *from = &x->type.element, *f = &to->element;
    bool is_plain_integer =
        from->kind == FORMAT_INTEGER && !from->bias && !x->type.scaled && !x->type.rotation;
    if (from->overflow == OVERFLOW_IEEE || is_plain_integer || to->scaled || to->rotation ||
        f->overflow != OVERFLOW_IEEE || !format_has_infinity(f) || f->bits == 64 ||
        (f->bits < 16 && !x->type.scaled))
        return;
    double largest = format_largest(f), *exact = matrix_values(x, true);
    for (int64_t i = 0; i < x->shape.rows * x->shape.columns; i++) {
        bool is_near = largest < 0x1p127 ? fabs(source[i]) < 2 * largest : isfinite(exact[i]);
        if (is_near && fabs(source[i]) > largest)
            source[i] = copysign(largest, source[i]);
    }
    free(exact);
}

static matrix interpret_cast(const trial *t, const node *n, const matrix *values)
{
    const matrix *x = &values[n->operands[CAST_SOURCE]];
    matrix result = with_given_parts(n, &n->type, values);
    fpjit_value grid = n->operands[PART_SCALES];
    while (t->graph->nodes[grid].op == OP_TRANSPOSE)
        grid = t->graph->nodes[grid].operands[0];
    double *source = matrix_values(x, n->type.element.bits == 64);
    end_round_trip(x, &n->type, source);
    matrix_encode(&result, source, is_wide(x), t->graph->nodes[grid].op == OP_SCALE, t->seed);
    free(source);
    return result;
}

static matrix interpret_reduction(const node *n, const matrix *x)
{
    matrix result = matrix_create(&n->type, extent_grid(x->shape, n->target.block));
    double *source = matrix_values(x, false);
    double *reduced = reduce_blocks(n->op, source, x->shape, n->target.block);
    matrix_encode(&result, reduced, false, false, 0);
    free(source);
    free(reduced);
    return result;
}

/* A double has over twice f32's precision, so rounding this to f32 gives the f32 operation. */
static double apply(graph_op op, double x, double y)
{
    if (op == OP_NEG || op == OP_ABS)
        return op == OP_NEG ? -x : fabs(x);
    if (op == OP_MIN || op == OP_MAX)
        return extreme_of(x, y, op == OP_MAX);
    if (op == OP_ADD || op == OP_SUB)
        return op == OP_ADD ? x + y : x - y;
    return op == OP_MUL ? x * y : x / y;
}

static matrix interpret_elementwise(const trial *t, const node *n, const matrix *values)
{
    fpjit_value first = n->operands[0], second = n->operands[1] ? n->operands[1] : first;
    bool x_is_scalar = node_class(&t->graph->nodes[first]) == CLASS_SCALAR;
    bool y_is_scalar = node_class(&t->graph->nodes[second]) == CLASS_SCALAR;
    matrix result = matrix_create(&n->type, values[x_is_scalar ? second : first].shape);
    double *x = matrix_values(&values[first], false), *y = matrix_values(&values[second], false);
    const node *scalar = &t->graph->nodes[x_is_scalar ? first : second];
    if (scalar->op == OP_CONSTANT && is_wide(&result))
        *(x_is_scalar ? x : y) = double_of_bits(scalar->wide_number);
    int64_t count = result.shape.rows * result.shape.columns;
    double *applied = must_allocate((size_t)count, sizeof *applied);
    for (int64_t i = 0; i < count; i++)
        applied[i] = apply(n->op, x[x_is_scalar ? 0 : i], y[y_is_scalar ? 0 : i]);
    matrix_encode(&result, applied, false, false, 0);
    free(x);
    free(y);
    free(applied);
    return result;
}

bool has_free_bits(const node *n)
{
    return n->op == OP_GEMM || (n->op == OP_SCALE && n->target.peak_count > 1);
}

verdict interpret(const trial *t, const matrix *products, matrix *values)
{
    for (fpjit_value v = 1; v < t->graph->count; v++) {
        const node *n = &t->graph->nodes[v];
        const matrix *first = &values[n->operands[0]];
        switch (node_class(n)) {
        case CLASS_INPUT:
            values[v] = copy_of(&t->inputs[n->number]);
            break;
        case CLASS_OUTPUT:
            values[v] = copy_of(first);
            break;
        case CLASS_SCALAR:
            values[v] = matrix_create(&spec_f32, (extent){1, 1});
            values[v].codes[0] =
                n->op == OP_CONSTANT ? n->number : bits_of_float(t->parameters[n->number]);
            break;
        case CLASS_TRANSPOSE:
            values[v] = matrix_transposed(first);
            break;
        case CLASS_CAST:
            values[v] = interpret_cast(t, n, values);
            break;
        case CLASS_UNARY:
        case CLASS_BINARY:
            values[v] = interpret_elementwise(t, n, values);
            break;
        case CLASS_REDUCTION:
            values[v] = node_chooses_part(n)
                            ? interpret_choice(t, n, values, has_free_bits(n) ? products++ : NULL)
                            : interpret_reduction(n, first);
            break;
        case CLASS_GEMM:
            CHECK((accumulator_is_defined(&n->accumulator)
                       ? check_modelled_product
                       : check_product)(n, values, products, t->seed));
            values[v] = copy_of(products++);
            break;
        case CLASS_FORMULA:
        case CLASS_ROTATION:
            return failure("only the library makes such a node");
        }
    }
    return NULL;
}
