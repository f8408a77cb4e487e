/* Seeded random graphs, in random layouts, against the reference. */
#include "support/support.h"

#include <stdlib.h>

typedef struct maker {
    dice d;
    fpjit_graph *graph;
    extent shapes[MOST_NODES];
    matrix inputs[MOST_PORTS];
    float parameters[MOST_PORTS];
    int64_t sizes[3];
    bool with_specials, with_recipes;
} maker;

static spec roll_type(maker *m, int scaled_in_ten)
{
    static const char *const famous[] = {"f32",  "f32",  "bf16", "f16",   "e4m3", "e5m2",
                                         "e2m1", "int8", "int4", "uint8", "f64",  "int32"};
    dice *d = &m->d;
    bool is_scaled = roll(d, 0, 9) < scaled_in_ten;
    spec element =
        roll(d, 0, 1)
            ? must_parse(famous[roll(d, 0, (int)COUNT_OF(famous) - (is_scaled ? 3 : 1))])
            : roll_format(d, (format_wish){2, roll(d, 0, 3) ? 9 : 32, -1, -1, false, false});
    return is_scaled ? roll_scaled(d, &element) : element;
}

static spec roll_type_for(maker *m, extent shape, int scaled_in_ten)
{
    return m->with_recipes && roll(&m->d, 0, 9) < scaled_in_ten + 2 ? roll_recipe(&m->d, shape)
                                                                    : roll_type(m, scaled_in_ten);
}

static fpjit_value with_shape(maker *m, fpjit_value value, extent shape)
{
    m->shapes[value] = shape;
    return value;
}

static fpjit_value add_input(maker *m, spec type, extent shape)
{
    m->inputs[m->graph->port_counts[FPJIT_PORT_INPUT]] =
        matrix_random(&m->d, &type, shape, m->with_specials);
    return with_shape(m, fpjit_graph_input(m->graph, NULL, spec_handle(&type)), shape);
}

static fpjit_value add_transpose(maker *m, fpjit_value x)
{
    return with_shape(m, fpjit_graph_transpose(m->graph, x), extent_flipped(m->shapes[x], true));
}

static fpjit_value add_scalar(maker *m)
{
    float number = roll(&m->d, 0, 4) ? (float)roll_normal(&m->d) : 0;
    if (roll(&m->d, 0, 1))
        return fpjit_graph_constant(m->graph, number);
    m->parameters[m->graph->port_counts[FPJIT_PORT_PARAMETER]] = number;
    return fpjit_graph_parameter(m->graph, NULL);
}

static fpjit_value any_tensor(maker *m)
{
    for (;;) {
        int last = (int)m->graph->count - 1;
        fpjit_value v = (fpjit_value)(roll(&m->d, 0, 1) ? last : roll(&m->d, 1, last));
        op_class class = node_class(&m->graph->nodes[v]);
        if (class != CLASS_SCALAR && class != CLASS_OUTPUT)
            return v;
    }
}

/* An old value of that shape, perhaps transposed, or else a new input. */
static fpjit_value tensor_of_shape(maker *m, extent shape)
{
    for (int tries = 0; tries < 4; tries++) {
        fpjit_value v = any_tensor(m);
        if (extent_equal(m->shapes[v], extent_flipped(shape, true)) && roll(&m->d, 0, 1))
            return add_transpose(m, v);
        if (extent_equal(m->shapes[v], shape))
            return v;
    }
    bool flipped = roll(&m->d, 0, 2) == 0;
    fpjit_value input = add_input(m, roll_type_for(m, extent_flipped(shape, flipped), 4),
                                  extent_flipped(shape, flipped));
    return flipped ? add_transpose(m, input) : input;
}

/* Each part is supplied, chosen from another tensor, or chosen as usual; and may be used again. */
static fpjit_value add_recipe_cast(maker *m, fpjit_value x, spec type)
{
    static const part order[] = {PART_TENSOR_SCALE, PART_SCALES, PART_ZEROS};
    extent shape = m->shapes[x];
    const fpjit_spec *handle = spec_handle(&type);
    fpjit_cast_parts parts = {.size = sizeof parts};
    fpjit_value *values[] = {&parts.tensor_scale, &parts.scales, &parts.zeros};
    for (size_t i = 0; i < COUNT_OF(order); i++) {
        if (!spec_has_part(&type, order[i]))
            continue;
        extent grid_shape = extent_grid(shape, spec_part_block(&type, order[i]));
        int origin = roll(&m->d, 0, 9);
        fpjit_value measured = origin == 1 ? tensor_of_shape(m, shape) : x;
        fpjit_cast_parts needed = {
            sizeof needed, .scales = order[i] == PART_ZEROS ? parts.scales : 0,
            .tensor_scale = order[i] == PART_SCALES ? parts.tensor_scale : 0};
        fpjit_value chosen =
            origin == 0 ? add_input(m, (spec){spec_part_format(&type, order[i])}, grid_shape)
            : order[i] == PART_TENSOR_SCALE ? fpjit_graph_tensor_scale(m->graph, measured, handle)
            : order[i] == PART_SCALES ? fpjit_graph_scale_with(m->graph, measured, handle, &needed)
                                      : fpjit_graph_zeros(m->graph, measured, handle, &needed);
        *values[i] = with_shape(m, chosen, grid_shape);
    }
    return with_shape(m, fpjit_graph_cast_with(m->graph, x, handle, &parts), shape);
}

static fpjit_value add_cast(maker *m, fpjit_value x, spec type)
{
    if (m->with_recipes)
        return add_recipe_cast(m, x, type);
    extent shape = m->shapes[x];
    fpjit_value scales = 0;
    if (type.scaled) {
        extent grid_shape = extent_grid(shape, type.block);
        spec scale = spec_of_format(&type.scale), across = spec_transposed(&type);
        int origin = roll(&m->d, 0, 7);
        if (origin == 0) {
            scales = add_input(m, scale, grid_shape);
        } else if (origin == 1) {
            fpjit_value flipped =
                fpjit_graph_scale(m->graph, add_transpose(m, x), spec_handle(&across));
            scales = add_transpose(m, with_shape(m, flipped, extent_flipped(grid_shape, true)));
        } else {
            fpjit_value measured = origin == 2 ? tensor_of_shape(m, shape) : x;
            scales = with_shape(m, fpjit_graph_scale(m->graph, measured, spec_handle(&type)),
                                grid_shape);
        }
    }
    return with_shape(m, fpjit_graph_cast(m->graph, x, spec_handle(&type), scales), shape);
}

/* Sums with an int32 operand could pass 2^53, which the library refuses. */
static fpjit_value without_int32(maker *m, fpjit_value x)
{
    const format *f = &m->graph->nodes[x].type.element;
    return f->kind == FORMAT_INTEGER && f->bits == 32 ? add_cast(m, x, spec_f64) : x;
}

static fpjit_value add_gemm(maker *m, fpjit_value a, fpjit_value b)
{
    extent shape = {m->shapes[a].rows, m->shapes[b].columns};
    spec to = roll(&m->d, 0, 1) ? spec_f32 : roll_type(m, 0);
    fpjit_gemm_options options = {.size = sizeof options, .to = spec_handle(&to)};
    options.alpha_value = roll(&m->d, 0, 2) ? 0 : add_scalar(m);
    options.c = roll(&m->d, 0, 2) ? 0 : tensor_of_shape(m, shape);
    options.beta_value = options.c && roll(&m->d, 0, 3) ? add_scalar(m) : 0;
    options.bias = roll(&m->d, 0, 2) ? 0 : tensor_of_shape(m, (extent){1, shape.columns});
    a = without_int32(m, a);
    b = without_int32(m, b);
    return with_shape(m, fpjit_graph_gemm(m->graph, a, b, &options), shape);
}

static fpjit_value add_binary(maker *m, fpjit_value x)
{
    fpjit_value y = roll(&m->d, 0, 2) ? tensor_of_shape(m, m->shapes[x]) : add_scalar(m);
    bool swapped = roll(&m->d, 0, 1);
    fpjit_binary_op op = (fpjit_binary_op)roll(&m->d, FPJIT_ADD, FPJIT_MAX);
    return with_shape(m, fpjit_graph_binary(m->graph, op, swapped ? y : x, swapped ? x : y),
                      m->shapes[x]);
}

static fpjit_value add_random_op(maker *m)
{
    fpjit_value x = any_tensor(m);
    extent shape = m->shapes[x];
    int kind = roll(&m->d, 0, 11);
    if (kind < 5)
        return add_cast(m, x, roll_type_for(m, shape, 7));
    if (kind < 7)
        return add_gemm(m, x,
                        tensor_of_shape(m, (extent){shape.columns, m->sizes[roll(&m->d, 0, 2)]}));
    if (kind < 9)
        return add_binary(m, x);
    if (kind == 9)
        return add_transpose(m, x);
    if (kind == 10 && roll(&m->d, 0, 1))
        return with_shape(m, fpjit_graph_unary(m->graph, (fpjit_unary_op)roll(&m->d, 0, 1), x),
                          shape);
    extent block = roll_block(&m->d);
    fpjit_reduce_op op = (fpjit_reduce_op)roll(&m->d, 0, 2);
    return with_shape(m, fpjit_graph_reduce(m->graph, op, x, block.rows, block.columns),
                      extent_grid(shape, block));
}

static maker *maker_create(uint64_t seed)
{
    static const int small[] = {0, 1, 1, 2, 7, 8, 16, 31, 32, 33, 64, 65, 96, 97, 128};
    maker *m = must_allocate(1, sizeof *m);
    m->d.state = seed;
    m->graph = fpjit_graph_create();
    m->with_specials = roll(&m->d, 0, 2) == 0;
    /* Some are large enough for many regions, several threads and more than one panel of K. */
    bool is_large = roll(&m->d, 0, 7) == 0;
    for (int i = 0; i < 3; i++)
        m->sizes[i] = is_large            ? roll(&m->d, 260, 560)
                      : roll(&m->d, 0, 1) ? small[roll(&m->d, 0, (int)COUNT_OF(small) - 1)]
                                          : roll(&m->d, 1, 150);
    return m;
}

verdict graph_reparse(const fpjit_graph *graph, fpjit_graph **parsed)
{
    char *first = NULL, *second = NULL;
    fpjit_error error;
    verdict result = NULL;
    if (fpjit_graph_print(graph, &first, &error) != FPJIT_OK ||
        fpjit_graph_parse(first, strlen(first), parsed, &error) != FPJIT_OK ||
        fpjit_graph_print(*parsed, &second, &error) != FPJIT_OK)
        result = failure("%s\n%s", error.message, first ? first : "");
    else if (strcmp(first, second) != 0)
        result = failure("the text does not round-trip:\n%s\n%s", first, second);
    fpjit_free(first);
    fpjit_free(second);
    return result;
}

/* The text must mean what the builder meant, so the two graphs take turns at being run. */
static verdict maker_finish(maker *m, fpjit_context *context, uint64_t seed)
{
    fpjit_graph *parsed = NULL;
    verdict result = graph_reparse(m->graph, &parsed);
    if (!result)
        result = trial_check(context,
                             &(trial){seed % 2 ? parsed : m->graph, m->inputs, m->parameters, seed},
                             seed % 5 ? &m->d : NULL);
    for (int i = 0; i < MOST_PORTS; i++)
        matrix_free(&m->inputs[i]);
    fpjit_graph_free(parsed);
    fpjit_graph_free(m->graph);
    free(m);
    return result;
}

verdict check_random_graph(fpjit_context *context, uint64_t seed)
{
    maker *m = maker_create(seed);
    fpjit_value last = add_input(m, roll_type(m, 3), (extent){m->sizes[0], m->sizes[1]});
    for (int ops = roll(&m->d, 1, 5); ops > 0; ops--)
        last = add_random_op(m);
    fpjit_graph_output(m->graph, NULL, last);
    for (int more = roll(&m->d, 0, 2); more > 0; more--)
        fpjit_graph_output(m->graph, NULL, any_tensor(m));
    return maker_finish(m, context, seed);
}

verdict check_random_recipe(fpjit_context *context, uint64_t seed)
{
    maker *m = maker_create(seed);
    m->with_recipes = true;
    /* Most sizes get factors of two, for rotations. */
    for (int i = 0; i < 3; i++)
        m->sizes[i] = round_up(m->sizes[i], INT64_C(1) << roll(&m->d, 0, 7));
    extent shape = {m->sizes[0], m->sizes[1]};
    fpjit_value last = add_input(m, roll_type_for(m, shape, 1), shape);
    last = add_cast(m, last, roll_recipe(&m->d, shape));
    for (int ops = roll(&m->d, 0, 2); ops > 0; ops--)
        last = add_random_op(m);
    fpjit_graph_output(m->graph, NULL, last);
    if (roll(&m->d, 0, 1))
        fpjit_graph_output(m->graph, NULL, any_tensor(m));
    return maker_finish(m, context, seed);
}

static fpjit_value add_operand(maker *m, extent shape, bool is_integer)
{
    static const char *const integers[] = {"int8",        "uint8", "int4",
                                           "int8:bias=6", "int12", "uint16"};
    spec type = roll_type(m, 5);
    if (is_integer) {
        type = must_parse(integers[roll(&m->d, 0, (int)COUNT_OF(integers) - 1)]);
        type = roll(&m->d, 0, 3) ? roll_scaled(&m->d, &type) : type;
    }
    bool flipped = roll(&m->d, 0, 1);
    fpjit_value input = add_input(m, type, extent_flipped(shape, flipped));
    return flipped ? add_transpose(m, input) : input;
}

verdict check_random_gemm(fpjit_context *context, uint64_t seed)
{
    maker *m = maker_create(seed);
    /* One size passes a thread's tile, or several panels. */
    if (m->sizes[0] < 260 && roll(&m->d, 0, 2) == 0)
        m->sizes[roll(&m->d, 0, 2)] = roll(&m->d, 1000, 2300);
    bool is_integer = roll(&m->d, 0, 2) == 0;
    fpjit_value a = add_operand(m, (extent){m->sizes[0], m->sizes[1]}, is_integer);
    fpjit_value b = add_operand(m, (extent){m->sizes[1], m->sizes[2]}, is_integer);
    fpjit_value product = add_gemm(m, a, b);
    fpjit_graph_output(m->graph, NULL,
                       roll(&m->d, 0, 1) ? product : add_cast(m, product, roll_type(m, 8)));
    return maker_finish(m, context, seed);
}
