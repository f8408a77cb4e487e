/* Expressions, with C's precedence. */
#include "ir/parser.h"

#include "base/numbers.h"
#include "ir/compose.h"

enum { DEEPEST_NESTING = 32, MOST_ARGUMENTS = 3 };

/* One op or function, and what it takes besides values. */
typedef struct call {
    const char *start;
    const struct function *function;
    graph_op op;
    term arguments[MOST_ARGUMENTS];
    int count;
    const spec *type;
    extent block;
} call;

typedef fpjit_value one_result(fpjit_graph *graph, const call *c, const fpjit_value *values);

static fpjit_value apply(fpjit_graph *graph, const call *c, const fpjit_value *values)
{
    return graph_apply_to(graph, c->op, values);
}

static fpjit_value transpose(fpjit_graph *graph, const call *c, const fpjit_value *values)
{
    (void)c;
    return fpjit_graph_transpose(graph, values[0]);
}

static fpjit_value multiply(fpjit_graph *graph, const call *c, const fpjit_value *values)
{
    (void)c;
    return fpjit_graph_gemm(graph, values[0], values[1], NULL);
}

static fpjit_value clamp(fpjit_graph *graph, const call *c, const fpjit_value *values)
{
    (void)c;
    return APPLY(graph, OP_MIN, APPLY(graph, OP_MAX, values[0], values[1]), values[2]);
}

static fpjit_value convert(fpjit_graph *graph, const call *c, const fpjit_value *values)
{
    return (c->op == OP_CAST ? graph_cast : graph_bits)(graph, values[0], c->type);
}

static fpjit_value by_blocks(fpjit_graph *graph, const call *c, const fpjit_value *values)
{
    extent block = graph_entries_in(graph, values[0], c->block);
    return c->op == OP_INDEX ? fpjit_graph_index(graph, values[0], block.rows, block.columns)
                             : graph_reduce(graph, c->op, values[0], block);
}

/* An index that is coarser than a plane's tables is spread to their grid. */
static fpjit_value look_up(fpjit_graph *graph, const call *c, const fpjit_value *values)
{
    term table = c->arguments[0];
    fpjit_value index = values[1];
    if (!table.table || graph->nodes[index].op == OP_CONSTANT)
        return graph_look_up(graph, table.values, table.count, index);
    if (!graph_check_index(graph, index, table.count))
        return 0;
    extent own = graph->nodes[table.table].grain, grain = graph->nodes[index].grain;
    if (!grain.rows || !block_nests_in(grain, own))
        index = graph_spread_like(graph, index, table.values[0]);
    node n = {spec_f32,
              {.block = index ? block_ratio(own, graph->nodes[index].grain) : own},
              OP_LOOKUP,
              {table.table, index}};
    return graph_add(graph, n, NULL);
}

static fpjit_value find_nearest(fpjit_graph *graph, const call *c, const fpjit_value *values)
{
    return graph_nearest(graph, c->arguments[0].values, c->arguments[0].count, values[1]);
}

static fpjit_value find_best(fpjit_graph *graph, const call *c, const fpjit_value *values)
{
    (void)values;
    const term *lists = c->arguments;
    if (lists[0].count != lists[1].count)
        return graph_refuse(graph, FPJIT_ERROR_GRAPH, "best: there are %d values, but %d costs",
                            lists[0].count, lists[1].count);
    return graph_best(graph, lists[0].values, lists[1].values, lists[0].count);
}

typedef enum last_argument { NO_MORE, A_SPEC, A_BLOCK } last_argument;

typedef struct function {
    const char *word;
    one_result *make;
    graph_op op;
    int values;
    int lists; /* So many of the first values are lists that it takes whole. */
    last_argument last;
} function;

static const function functions[] = {
    {"cast", convert, OP_CAST, .values = 1, .last = A_SPEC},
    {"bits", convert, OP_BITS, .values = 1, .last = A_SPEC},
    {"block_amax", by_blocks, OP_BLOCK_AMAX, .values = 1, .last = A_BLOCK},
    {"block_min", by_blocks, OP_BLOCK_MIN, .values = 1, .last = A_BLOCK},
    {"block_max", by_blocks, OP_BLOCK_MAX, .values = 1, .last = A_BLOCK},
    {"block_sum", by_blocks, OP_BLOCK_SUM, .values = 1, .last = A_BLOCK},
    {"block_extreme", by_blocks, OP_BLOCK_EXTREME, .values = 1, .last = A_BLOCK},
    {"index", by_blocks, OP_INDEX, .values = 1, .last = A_BLOCK},
    {"clamp", clamp, .values = 3},
    {"gemm", multiply, OP_GEMM, .values = 2},
    {"lookup", look_up, .values = 2, .lists = 1},
    {"nearest", find_nearest, .values = 2, .lists = 1},
    {"best", find_best, .values = 2, .lists = 2},
};

static bool find_function(span word, function *found)
{
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        *found = functions[i];
        if (span_is(word, found->word))
            return true;
    }
    for (int op = 0; op < PUBLIC_OPS; op++) {
        *found = (function){graph_ops[op].word, apply, (graph_op)op, graph_ops[op].operands};
        if (graph_ops[op].class == CLASS_ELEMENTWISE && span_is(word, found->word))
            return true;
    }
    return false;
}

bool is_function(span word)
{
    return find_function(word, &(function){0});
}

/* Makes a result for each value of the lists among the arguments. */
static fpjit_status map(parser *p, const call *c, one_result *make, term *result)
{
    int first = c->function ? c->function->lists : 0;
    term made = {.count = 1};
    p->token = c->start;
    for (const term *t = c->arguments + first; t < c->arguments + c->count; t++) {
        if (t->is_list && made.is_list && t->count != made.count)
            return PARSE_FAIL(p, "the lists differ in length: %d and %d", made.count, t->count);
        made = t->is_list ? (term){.count = t->count, .is_list = true} : made;
    }
    fpjit_value *results = ARENA_NEW(&p->memory, fpjit_value, (size_t)made.count);
    for (int i = 0; i < made.count; i++) {
        fpjit_value values[MOST_ARGUMENTS] = {0};
        for (int k = first; k < c->count; k++)
            values[k] = c->arguments[k].values[c->arguments[k].is_list ? i : 0];
        results[i] = make(p->names.graph, c, values);
        TRY(check_graph(p));
    }
    made.values = results;
    *result = made;
    return FPJIT_OK;
}

/* ---- Functions ---- */

static fpjit_status check_fits_format(parser *p, const call *c)
{
    const definition *owner = p->names.format;
    if (!owner)
        return FPJIT_OK;
    bool decodes = p->names.graph == owner->decoder;
    if (c->op == OP_GEMM)
        return PARSE_FAIL(p, "a format has no products");
    if (decodes && graph_ops[c->op].class == CLASS_REDUCTION)
        return PARSE_FAIL(p, "decode has no reductions; store the result in a plane");
    if (c->type && !spec_is_bare(c->type))
        return PARSE_FAIL(
            p, "in a format, a spec has no block or rotation, and is not a written format");
    if (decodes && c->op == OP_CAST && c->type && c->type->element.round == ROUND_STOCHASTIC)
        return PARSE_FAIL(p, "decode cannot round stochastically");
    return FPJIT_OK;
}

static fpjit_status parse_arguments(parser *p, call *c)
{
    const function *f = c->function;
    /* In a format, an index needs no tensor. */
    bool has_no_value = f->op == OP_INDEX && p->names.format &&
                        !memchr(p->at, ',', strcspn(p->at, ")")) &&
                        !memchr(p->at, '(', strcspn(p->at, ")"));
    c->arguments[0] = single(p, THE_TENSOR);
    for (; c->count < f->values; c->count++) {
        if (c->count && !take(p, ','))
            return expected(p, text_format(&p->memory, "a comma, since %s takes %d values", f->word,
                                           f->values));
        if (!has_no_value)
            TRY(parse_expression(p, &c->arguments[c->count]));
    }
    if (f->last != NO_MORE && !has_no_value && !take(p, ','))
        return expected(p, f->last == A_SPEC ? "a comma and a spec" : "a comma and a block");
    if (f->last == A_BLOCK)
        TRY(parse_block(p, &c->block));
    if (f->last == A_SPEC) {
        spec *type = ARENA_NEW(&p->memory, spec, 1);
        TRY(parse_type(p, type));
        c->type = type;
    }
    return expect(p, ')');
}

static fpjit_status parse_range(parser *p, term *result)
{
    int count = 0;
    TRY(parse_count(p, "a length of 1 to 256", LONGEST_LIST, &count));
    fpjit_value *values = ARENA_NEW(&p->memory, fpjit_value, (size_t)count);
    for (int i = 0; i < count; i++)
        values[i] = graph_number(p->names.graph, i);
    *result = (term){values, count, true};
    TRY(check_graph(p));
    return expect(p, ')');
}

static fpjit_status refuse_word(parser *p, span word)
{
    text known = {.memory = &p->memory};
    for (int op = OP_NEG; op < OP_BITS; op++)
        if (graph_ops[op].operands != 2 || (op >= OP_MIN && op <= OP_COPYSIGN) || op == OP_LDEXP)
            text_append(&known, "%s, ", graph_ops[op].word);
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        text_append(&known, "%s, ", functions[i].word);
    p->token = word.start;
    return PARSE_FAIL(p, "there is no function '%.*s'; the choices are %srange", SHOWN(word),
                      known.data);
}

static fpjit_status parse_call(parser *p, span word, term *result)
{
    function f;
    if (span_is(word, "range"))
        return parse_range(p, result);
    if (!find_function(word, &f))
        return refuse_word(p, word);
    call c = {word.start, &f, f.op};
    TRY(parse_arguments(p, &c));
    p->token = word.start;
    TRY(check_fits_format(p, &c));
    return map(p, &c, f.make, result);
}

/* ---- Operands ---- */

static fpjit_status parse_brackets(parser *p, term *result)
{
    TRY(parse_expression(p, result));
    fpjit_value *values = NULL;
    int count = 0;
    for (term item = *result; count > 0 || (!at_end(p) && *p->at == ',');) {
        if (item.is_list || count == LONGEST_LIST)
            return PARSE_FAIL(p, "a list has up to %d values, none of which is a list",
                              LONGEST_LIST);
        *ARENA_APPEND(&p->memory, values, count) = item.values[0];
        *result = (term){values, count, true};
        if (!take(p, ','))
            break;
        TRY(parse_expression(p, &item));
    }
    return expect(p, ')');
}

static fpjit_status parse_name(parser *p, term *result)
{
    span name = take_letters(p);
    const binding *known = find_binding(p->names.values, p->names.value_count, name);
    if (!known)
        return PARSE_FAIL(p, "%%%.*s is not defined", SHOWN(name));
    if (!known->meaning.count)
        return PARSE_FAIL(p, "the plane %%%.*s is read before it is assigned", SHOWN(name));
    *result = known->meaning;
    return FPJIT_OK;
}

/* Not inlined, so that its node stays off the stack of nested brackets. */
__attribute__((noinline)) static fpjit_status parse_number(parser *p, term *result)
{
    node constant;
    TRY(parse_constant(p, "a value such as %x, or a number in f64's range", &constant));
    *result = single(p, graph_add(p->names.graph, constant, NULL));
    return check_graph(p);
}

static fpjit_status parse_primary(parser *p, term *result)
{
    if (take(p, '%'))
        return parse_name(p, result);
    if (take(p, '('))
        return parse_brackets(p, result);
    span word = take_word(p);
    if (word.length && (*word.start < '0' || *word.start > '9') && take(p, '('))
        return parse_call(p, word, result);
    p->at = word.start;
    return parse_number(p, result);
}

static fpjit_status parse_unary(parser *p, term *result)
{
    at_end(p);
    call c = {p->at, .op = OP_NEG, .count = 1};
    bool negates = false;
    while (take(p, '-') || take(p, '+'))
        negates = negates != (p->at[-1] == '-');
    TRY(parse_primary(p, c.arguments));
    for (; strncmp(p->at, ".T", 2) == 0; p->at += 2) {
        p->token = p->at;
        if (p->names.format)
            return PARSE_FAIL(p, "a format has no transposes");
        TRY(map(p, &c, transpose, c.arguments));
    }
    *result = c.arguments[0];
    return negates ? map(p, &c, apply, result) : FPJIT_OK;
}

/* ---- Operators ---- */

/* Longer spellings come first. */
static const struct infix {
    const char *spelling;
    int precedence;
    graph_op op;
    bool swaps;
} infixes[] = {{"==", 4, OP_EQUAL},      {"!=", 4, OP_NOT_EQUAL},
               {"<=", 5, OP_LESS_EQUAL}, {">=", 5, OP_LESS_EQUAL, true},
               {"<<", 6, OP_SHIFT_LEFT}, {">>", 6, OP_SHIFT_RIGHT},
               {"<", 5, OP_LESS},        {">", 5, OP_LESS, true},
               {"|", 1, OP_OR},          {"^", 2, OP_XOR},
               {"&", 3, OP_AND},         {"+", 7, OP_ADD},
               {"-", 7, OP_SUB},         {"*", 8, OP_MUL},
               {"/", 8, OP_DIV}};

static const struct infix *next_infix(parser *p)
{
    for (size_t i = 0; i < COUNT_OF(infixes) && !at_end(p); i++)
        if (strncmp(p->at, infixes[i].spelling, strlen(infixes[i].spelling)) == 0)
            return &infixes[i];
    return NULL;
}

/* Takes the operators that bind tighter than this. */
static fpjit_status parse_above(parser *p, int precedence, term *result)
{
    if (++p->depth > DEEPEST_NESTING)
        return PARSE_FAIL(p, "the expression is nested too deeply; name a part of it");
    TRY(parse_unary(p, result));
    for (const struct infix *next; (next = next_infix(p)) && next->precedence > precedence;) {
        call c = {p->at, .op = next->op, .count = 2};
        p->at += strlen(next->spelling);
        c.arguments[next->swaps] = *result;
        TRY(parse_above(p, next->precedence, &c.arguments[!next->swaps]));
        TRY(map(p, &c, apply, result));
    }
    p->depth--;
    return FPJIT_OK;
}

fpjit_status parse_expression(parser *p, term *result)
{
    return parse_above(p, 0, result);
}

fpjit_status parse_value(parser *p, fpjit_value *value)
{
    at_end(p);
    const char *start = p->at;
    term found;
    TRY(parse_expression(p, &found));
    *value = found.values[0];
    p->token = start;
    return found.is_list
               ? PARSE_FAIL(p, "one value is needed here, but this is a list of %d", found.count)
               : FPJIT_OK;
}
