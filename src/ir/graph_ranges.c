/* Which values are sure to be whole numbers, and between what limits. That keeps an index inside
 * its table, and lets the lowering use integers. */
#include "ir/graph.h"

#include "base/float_mode.h"
#include "base/numbers.h"

#include <math.h>

static const whole_range unknown = {INT32_MIN, INT32_MAX};

static whole_range between(int64_t least, int64_t most)
{
    return least < -LARGEST_WHOLE || most > LARGEST_WHOLE
               ? unknown
               : (whole_range){(int32_t)least, (int32_t)most};
}

static whole_range joined(whole_range a, whole_range b)
{
    return between(min64(a.least, b.least), max64(a.most, b.most));
}

static whole_range of_number(double number)
{
    float_mode host = float_mode_enter();
    bool fits = fabs(number) <= (double)LARGEST_WHOLE && number == floor(number);
    whole_range range = fits ? between((int64_t)number, (int64_t)number) : unknown;
    float_mode_leave(host);
    return range;
}

static whole_range of_type(const spec *type)
{
    const format *f = &type->element;
    if (!spec_is_bare(type))
        return unknown;
    if (f->kind == FORMAT_INTEGER && f->bias == 0) {
        int64_t largest = (int64_t)format_largest_code(f);
        return between(f->is_signed ? -largest - 1 : 0, largest);
    }
    if (!f->table || f->table->count != 1 << f->bits)
        return unknown;
    whole_range all = of_number(float_widened(f->table->values[0]));
    for (int code = 1; code < f->table->count && is_whole(all); code++)
        all = joined(all, of_number(float_widened(f->table->values[code])));
    return all;
}

static whole_range of_corners(int64_t a, int64_t b, int64_t c, int64_t d)
{
    return between(min64(min64(a, b), min64(c, d)), max64(max64(a, b), max64(c, d)));
}

static whole_range of_product(whole_range x, int64_t least, int64_t most)
{
    return of_corners(x.least * least, x.least * most, x.most * least, x.most * most);
}

static whole_range of_bit_operation(graph_op op, whole_range x, whole_range y)
{
    if (op == OP_AND && (x.least >= 0 || y.least >= 0))
        return between(0, x.least < 0 ? y.most : y.least < 0 ? x.most : min64(x.most, y.most));
    whole_range both = joined(x, y);
    int64_t end = 1;
    while (end <= both.most || -end > both.least)
        end *= 2;
    return between(both.least < 0 ? -end : 0, end - 1);
}

static whole_range of_two(graph_op op, whole_range x, whole_range y)
{
    bool is_shift = is_whole_within(y, 0, 24);
    switch (op) {
    case OP_ADD:
        return between((int64_t)x.least + y.least, (int64_t)x.most + y.most);
    case OP_SUB:
        return between((int64_t)x.least - y.most, (int64_t)x.most - y.least);
    case OP_MUL:
        return of_product(x, y.least, y.most);
    case OP_MIN:
        return between(min64(x.least, y.least), min64(x.most, y.most));
    case OP_MAX:
        return between(max64(x.least, y.least), max64(x.most, y.most));
    case OP_AND:
    case OP_OR:
    case OP_XOR:
        return of_bit_operation(op, x, y);
    case OP_LDEXP:
    case OP_SHIFT_LEFT:
        return is_shift ? of_product(x, INT64_C(1) << y.least, INT64_C(1) << y.most) : unknown;
    case OP_SHIFT_RIGHT:
        return is_shift ? of_corners(x.least >> y.least, x.least >> y.most, x.most >> y.least,
                                     x.most >> y.most)
                        : unknown;
    default:
        return unknown;
    }
}

static whole_range of_one(const node *n, whole_range x)
{
    int64_t area = saturating_multiply(n->target.block.rows, n->target.block.columns);
    /* An empty tensor's result is 0. */
    whole_range reduced = block_is_tensor(n->target.block) ? joined(x, between(0, 0)) : x;
    switch (n->op) {
    case OP_NEG:
        return between(-(int64_t)x.most, -(int64_t)x.least);
    case OP_ABS:
    case OP_BLOCK_AMAX:
        return between(0, max64(x.most, -(int64_t)x.least));
    case OP_BLOCK_MIN:
    case OP_BLOCK_MAX:
    case OP_BLOCK_EXTREME:
        return reduced;
    case OP_BLOCK_SUM:
        return area <= LARGEST_WHOLE ? of_product(x, 0, area) : unknown;
    case OP_FLOOR:
    case OP_SPREAD:
    case OP_TRANSPOSE:
    case OP_KEEP:
        return x;
    default:
        return unknown;
    }
}

whole_range whole_range_of(const fpjit_graph *graph, const node *n)
{
    whole_range x = graph->nodes[n->operands[0]].whole, y = graph->nodes[n->operands[1]].whole;
    whole_range own = of_type(&n->type);
    if (n->op == OP_CONSTANT)
        return of_number(double_of_bits(n->wide_number));
    if (n->op >= OP_LESS && n->op <= OP_NOT_EQUAL)
        return between(0, 1);
    if (n->op == OP_INDEX)
        return between(0, saturating_multiply(n->target.block.rows, n->target.block.columns) - 1);
    if (n->op == OP_SELECT)
        return joined(y, graph->nodes[n->operands[2]].whole);
    if (n->op == OP_LOOKUP)
        return x;
    if (n->op == OP_CAST) {
        const format *f = &n->type.element;
        bool is_exact = spec_is_bare(&n->type) && f->kind == FORMAT_INTEGER
                            ? is_whole(own) && is_whole_within(x, own.least, own.most)
                            : spec_same_storage(&n->type, &spec_f32);
        return is_exact ? x : own;
    }
    if (graph_ops[n->op].operands == 0 || n->op == OP_BITS || !is_whole(x))
        return own;
    if (graph_ops[n->op].operands == 1)
        return of_one(n, x);
    return is_whole(y) ? of_two(n->op, x, y) : unknown;
}
