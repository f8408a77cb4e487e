/* Programs as IR text. A statement names one op with its operands, or an expression. */
#include "ir/parser.h"

#include "base/numbers.h"

static fpjit_status parse_type_after(parser *p, const char *keyword, spec *type)
{
    if (!take_keyword(p, keyword))
        return expected(p, text_format(&p->memory, "'%s' and a spec", keyword));
    return parse_type(p, type);
}

/* What follows "with": the scales, or any other part by its name, or several of those. */
static fpjit_status parse_parts(parser *p, node *n)
{
    if (!take_keyword(p, "with"))
        return FPJIT_OK;
    do {
        if (at_end(p))
            return expected(
                p, "a value such as %s, or zeros=, tensor_scale= or importance= and a value");
        int which = CAST_IMPORTANCE;
        while (which > PART_SCALES && !take_keyword(p, part_words[which]))
            which--;
        if (n->operands[which])
            return PARSE_FAIL(p, "it already has its %s",
                              which == CAST_IMPORTANCE ? part_words[which] : part_names[which]);
        if (which != PART_SCALES)
            TRY(expect(p, '='));
        TRY(parse_value(p, &n->operands[which]));
    } while (take(p, ','));
    return FPJIT_OK;
}

static fpjit_status parse_for_spec(parser *p, node *n)
{
    TRY(n->op == OP_CAST ? parse_type_after(p, "to", &n->type)
                         : parse_type_after(p, "for", &n->target));
    return parse_parts(p, n);
}

static fpjit_status read_accumulator(parser *p, span written, accumulator *model)
{
    spec *held = place_for_spec(p);
    TRY(accumulator_parse(written.start, written.length, model, p->error));
    held->element = model->format;
    return FPJIT_OK;
}

/* One word, or anything in brackets. */
static fpjit_status parse_accumulator(parser *p, accumulator *model)
{
    if (!take(p, '(')) {
        const char *word = take_item(p);
        if (strchr(word, ':'))
            return PARSE_FAIL(p, "an accumulator with keys needs brackets: acc=(%.40s...)", word);
        return read_accumulator(p, (span){word, strlen(word)}, model);
    }
    const char *start = p->at;
    for (int depth = 1; depth > 0; p->at++) {
        if (!*p->at)
            return expected(p, "')'");
        depth += (*p->at == '(') - (*p->at == ')');
    }
    return read_accumulator(p, (span){start, (size_t)(p->at - 1 - start)}, model);
}

static fpjit_status parse_gemm(parser *p, node *n)
{
    enum { ACCUMULATOR = GEMM_OPERANDS, PROMOTION, KEYWORDS };
    const char *keywords[KEYWORDS] = {[ACCUMULATOR] = "acc", [PROMOTION] = "promote"};
    memcpy(keywords, gemm_operand_words, sizeof gemm_operand_words);
    bool is_given[KEYWORDS] = {false};
    while (take(p, ',')) {
        int role = GEMM_ALPHA;
        while (role < KEYWORDS && !take_keyword(p, keywords[role]))
            role++;
        if (role == KEYWORDS)
            return expected(p, "acc=, promote=, alpha=, beta=, c= or bias=");
        if (is_given[role])
            return PARSE_FAIL(p, "%s is given twice", keywords[role]);
        is_given[role] = true;
        TRY(expect(p, '='));
        TRY(role == ACCUMULATOR ? parse_accumulator(p, &n->accumulator)
            : role == PROMOTION ? parse_count(p, "a positive number of products", LARGEST_BLOCK,
                                              &n->accumulator.promote)
                                : parse_value(p, &n->operands[role]));
    }
    n->type = spec_f32;
    return take_keyword(p, "to") ? parse_type(p, &n->type) : FPJIT_OK;
}

static fpjit_status parse_block_after(parser *p, const char *keyword, extent *block)
{
    if (!take_keyword(p, keyword))
        return expected(p, text_format(&p->memory, "'%s' and a block", keyword));
    return parse_block(p, block);
}

static fpjit_status parse_operands(parser *p, node *n)
{
    int count = graph_ops[n->op].operands;
    for (int i = 0; i < count + (node_class(n) == CLASS_SPREAD); i++) {
        if (i > 0 && !take(p, ','))
            return expected(p,
                            i > 1 ? "a comma and a third operand" : "a comma and a second operand");
        TRY(parse_value(p, i < count ? &n->operands[i] : &n->like));
    }
    switch (node_class(n)) {
    case CLASS_OUTPUT:
    case CLASS_TRANSPOSE:
    case CLASS_MADE:
        break;
    case CLASS_ELEMENTWISE:
        return n->op == OP_BITS ? parse_type_after(p, "to", &n->type) : FPJIT_OK;
    case CLASS_INPUT:
        TRY(parse_type(p, &n->type));
        return take_keyword(p, "per") ? parse_block(p, &n->target.block) : FPJIT_OK;
    case CLASS_SCALAR:
        return n->op == OP_CONSTANT ? parse_constant(p, "a number in f64's range", n) : FPJIT_OK;
    case CLASS_CAST:
        return parse_for_spec(p, n);
    case CLASS_SPREAD:
    case CLASS_REDUCTION:
        return node_chooses_part(n) ? parse_for_spec(p, n)
                                    : parse_block_after(p, "over", &n->target.block);
    case CLASS_GEMM:
        return parse_gemm(p, n);
    }
    return FPJIT_OK;
}

/* With a bracket straight after it, an op's word starts an expression. */
static bool take_op(parser *p, graph_op *op)
{
    span word = take_word(p);
    for (int i = 0; i < PUBLIC_OPS && !(*p->at == '(' && is_function(word)); i++) {
        *op = (graph_op)i;
        if (*op != OP_OUTPUT && span_is(word, graph_ops[i].word))
            return true;
    }
    p->at = word.start;
    return false;
}

/* A word that neither a bracket nor an operator follows was meant for an op. */
static fpjit_status check_is_expression(parser *p)
{
    span word = take_word(p);
    bool has_operand = !at_end(p) && !strchr("(+-*/<>=!&|^.", *p->at);
    p->at = word.start;
    if (!word.length || *word.start <= '9' ||
        (!has_operand && (*p->token || span_is(word, "inf") || span_is(word, "nan"))))
        return FPJIT_OK;
    return expected(
        p, "an op (input, parameter, constant, scale, cast, gemm, add and so on) or an expression");
}

/* Errors of the checker point at the start of the statement. */
static fpjit_status add(parser *p, node n, const char *name, const char *start, fpjit_value *value)
{
    TRY(expect_end(p));
    p->token = start;
    *value = graph_add_with_parts(p->names.graph, n, name);
    return check_graph(p);
}

static fpjit_status parse_assignment(parser *p, const char *start)
{
    fpjit_graph *graph = p->names.graph;
    span name = take_letters(p);
    if (!name.length)
        return expected(p, "a name after '%'");
    TRY(expect(p, '='));
    node n = {0};
    term meaning;
    fpjit_value value = graph->count;
    bool is_op = take_op(p, &n.op);
    if (is_op) {
        TRY(parse_operands(p, &n));
        TRY(add(p, n, span_string(p, name), start, &value));
        meaning = single(p, value);
    } else {
        TRY(check_is_expression(p));
        TRY(parse_expression(p, &meaning));
        TRY(expect_end(p));
        p->token = start;
        /* A list, or a value that an earlier line made, keeps its name here alone. */
        bool is_new = !meaning.is_list && meaning.values[0] >= value;
        TRY(node_take_name(graph, is_new ? &graph->nodes[meaning.values[0]] : &n,
                           span_string(p, name), p->error));
    }
    if (find_binding(p->names.values, p->names.value_count, name))
        return PARSE_FAIL(p, "there is already a value named '%.*s'", SHOWN(name));
    if (p->names.value_count == MOST_NODES)
        return PARSE_FAIL(p, "a program holds at most %d names", MOST_NODES);
    bind_value(p, name, meaning);
    return FPJIT_OK;
}

static fpjit_status parse_output(parser *p, const char *start)
{
    node n = {.op = OP_OUTPUT};
    span given = take(p, '%') ? take_letters(p) : (span){0};
    bool is_name = given.length && at_end(p);
    p->at = start + strlen("output");
    TRY(parse_operands(p, &n));
    const char *name = take_keyword(p, "as") ? span_string(p, take_word(p)) : NULL;
    if (is_name && !span_is(given, p->names.graph->nodes[n.operands[0]].name))
        name = span_string(p, given);
    return add(p, n, name, start, &(fpjit_value){0});
}

static fpjit_status parse_format(parser *p, const char *start)
{
    binding made = {0};
    p->at = start;
    TRY(parse_definition(p, &made.type));
    made.name = (span){made.type.written->name, strlen(made.type.written->name)};
    if (p->names.type_count >= MOST_NODES)
        return PARSE_FAIL(p, "a program holds at most %d types", MOST_NODES);
    *ARENA_APPEND(&p->memory, p->names.types, p->names.type_count) = made;
    return expect_end(p);
}

static fpjit_status parse_statement(parser *p)
{
    const char *start = p->at;
    if (take_keyword(p, "type"))
        return parse_alias(p);
    if (take_keyword(p, "format"))
        return parse_format(p, start);
    p->names.graph->line = (uint32_t)parser_line(p);
    if (take(p, '%'))
        return parse_assignment(p, start);
    if (take_keyword(p, "output"))
        return parse_output(p, start);
    return expected(p, "'%name = ...', 'type name = ...', 'format name' or 'output %name'");
}

static fpjit_status parse_program(parser *p)
{
    while (next_statement(p))
        TRY(parse_statement(p));
    p->token = NULL;
    p->names.graph->line = 0;
    return fpjit_graph_check(p->names.graph, p->error);
}

fpjit_status fpjit_graph_parse(const char *source, size_t length, fpjit_graph **graph,
                               fpjit_error *error)
{
    REQUIRE(graph, error);
    *graph = NULL;
    REQUIRE(source, error);
    if (length > INT32_MAX)
        return FAIL(error, FPJIT_ERROR_GRAPH, "the program is longer than 2 GiB");
    fpjit_graph *made = fpjit_graph_create();
    if (!made)
        return FAIL_MEMORY(error);
    fpjit_status status =
        parser_run(&(parser){{source, length}, .names.graph = made}, parse_program, error);
    if (status == FPJIT_OK)
        *graph = made;
    else
        fpjit_graph_free(made);
    return status;
}
