/* IR text: one statement a line, with comments after '#'. */
#include "ir/graph.h"

#include "base/numbers.h"
#include "base/utf8.h"
#include "ir/number_text.h"
#include "ir/spec_words.h"

typedef struct span {
    const char *start;
    size_t length;
} span;

typedef struct type_alias {
    span name;
    spec type;
} type_alias;

typedef struct parser {
    span source;
    fpjit_graph *graph;
    arena memory;
    type_alias *aliases;
    const value_table **tables; /* That it must release. */
    int alias_count, table_count;
    int line;
    const char *line_start, *line_end; /* The end is before any comment. */
    const char *at;
    const char *token; /* Where the next error points. */
    fpjit_error *error;
} parser;

#define PARSE_FAIL(p, ...) FAIL((p)->error, FPJIT_ERROR_GRAPH, __VA_ARGS__)
#define SHOWN(word) (int)min64((int64_t)(word).length, 60), (word).start

static bool is_name_letter(char c)
{
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

static bool span_is(span word, const char *spelling)
{
    return strlen(spelling) == word.length && memcmp(word.start, spelling, word.length) == 0;
}

/* The length of the space at `at`. Text copied from a web page has no-break spaces. */
static int space_length(const parser *p, const char *at)
{
    if (at < p->line_end && (*at == ' ' || *at == '\t'))
        return 1;
    return p->line_end - at >= 2 && memcmp(at, "\xc2\xa0", 2) == 0 ? 2 : 0;
}

static bool at_end(parser *p)
{
    while (space_length(p, p->at))
        p->at += space_length(p, p->at);
    p->token = p->at;
    return p->at == p->line_end;
}

static bool take(parser *p, char c)
{
    if (at_end(p) || *p->at != c)
        return false;
    p->at++;
    return true;
}

static span take_letters(parser *p)
{
    span word = {p->at, 0};
    for (; p->at < p->line_end && is_name_letter(*p->at); p->at++)
        word.length++;
    return word;
}

static span take_word(parser *p)
{
    at_end(p);
    return take_letters(p);
}

static bool take_keyword(parser *p, const char *keyword)
{
    span word = take_word(p);
    if (!span_is(word, keyword))
        p->at = word.start;
    return span_is(word, keyword);
}

static fpjit_status expected(parser *p, const char *what)
{
    if (at_end(p))
        return PARSE_FAIL(p, "expected %s before the end of the line", what);
    span rest = {p->at, 0};
    while (p->at + rest.length < p->line_end && p->at[rest.length] > ' ' &&
           p->at[rest.length] <= '~')
        rest.length++;
    if (rest.length == 0)
        return PARSE_FAIL(p, "expected %s, not the byte 0x%02x", what, (unsigned char)*p->at);
    return PARSE_FAIL(p, "expected %s, not '%.*s'", what, SHOWN(rest));
}

static const char *span_string(parser *p, span word)
{
    return memcpy(ARENA_NEW(&p->memory, char, word.length + 1), word.start, word.length);
}

static fpjit_status add(parser *p, node n, const char *name, fpjit_value *value)
{
    n.line = (uint32_t)p->line;
    *value = graph_add_with_parts(p->graph, n, name);
    if (!*value)
        *p->error = p->graph->error;
    return p->graph->error.status;
}

/* The text up to a comma, a space or the end of the line. */
static const char *take_item(parser *p)
{
    at_end(p);
    while (p->at < p->line_end && *p->at && *p->at != ',' && !space_length(p, p->at))
        p->at++;
    return span_string(p, (span){p->token, (size_t)(p->at - p->token)});
}

static fpjit_status parse_constant(parser *p, const char *what, node *n)
{
    double number = 0;
    float narrow = 0;
    if (!wide_number_parse(take_item(p), &number, &narrow)) {
        p->at = p->token;
        return expected(p, what);
    }
    n->number = bits_of_float(narrow);
    n->wide_number = bits_of_double(number);
    return FPJIT_OK;
}

static fpjit_status parse_operand(parser *p, fpjit_value *value)
{
    if (!take(p, '%')) {
        node constant = {.op = OP_CONSTANT};
        TRY(parse_constant(p, "a value such as %x, or a number in f64's range", &constant));
        return add(p, constant, NULL, value);
    }
    span name = take_letters(p);
    *value = name.length ? graph_find(p->graph, span_string(p, name), false) : 0;
    if (!*value)
        return PARSE_FAIL(p, "%%%.*s is not defined", SHOWN(name));
    while (p->line_end - p->at >= 2 && memcmp(p->at, ".T", 2) == 0) {
        p->at += 2;
        TRY(add(p, (node){.op = OP_TRANSPOSE, .operands = {*value}}, NULL, value));
    }
    return FPJIT_OK;
}

/* The place comes before the table, since making it may jump out. */
static const value_table **place_for_table(parser *p)
{
    const value_table **place = ARENA_APPEND(&p->memory, p->tables, p->table_count);
    *place = NULL;
    return place;
}

static fpjit_status read_accumulator(parser *p, span written, accumulator *model)
{
    const value_table **held = place_for_table(p);
    TRY(accumulator_parse(written.start, written.length, model, p->error));
    *held = model->format.table;
    return FPJIT_OK;
}

/* A spec may hold spaces, so it runs to the word "with" or the end of the line. */
static fpjit_status parse_type(parser *p, spec *type)
{
    if (at_end(p))
        return expected(p, "a spec or a type's name");
    span written = {p->at, 0};
    while (!at_end(p)) {
        const char *start = p->at;
        span word = take_letters(p);
        if (span_is(word, "with") && start != written.start) {
            p->at = start;
            break;
        }
        p->at += word.length == 0;
        written.length = (size_t)(p->at - written.start);
    }
    p->token = written.start;
    for (int i = 0; i < p->alias_count; i++) {
        span name = p->aliases[i].name;
        if (name.length == written.length && memcmp(name.start, written.start, name.length) == 0) {
            *type = p->aliases[i].type;
            return FPJIT_OK;
        }
    }
    const value_table **held = place_for_table(p);
    TRY(spec_parse(written.start, written.length, type, p->error));
    *held = type->element.table;
    return FPJIT_OK;
}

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
            return expected(p, "a value such as %s, or zeros= or tensor_scale= and a value");
        part which = take_keyword(p, part_words[PART_ZEROS])          ? PART_ZEROS
                     : take_keyword(p, part_words[PART_TENSOR_SCALE]) ? PART_TENSOR_SCALE
                                                                      : PART_SCALES;
        if (n->operands[which])
            return PARSE_FAIL(p, "it already has its %s", part_names[which]);
        if (which != PART_SCALES && !take(p, '='))
            return expected(p, "'='");
        TRY(parse_operand(p, &n->operands[which]));
    } while (take(p, ','));
    return FPJIT_OK;
}

static fpjit_status parse_for_spec(parser *p, node *n)
{
    TRY(n->op == OP_CAST ? parse_type_after(p, "to", &n->type)
                         : parse_type_after(p, "for", &n->target));
    return parse_parts(p, n);
}

static fpjit_status parse_second_operand(parser *p, node *n)
{
    if (!take(p, ','))
        return expected(p, "a comma and a second operand");
    return parse_operand(p, &n->operands[1]);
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
        if (p->at == p->line_end)
            return expected(p, "')'");
        depth += (*p->at == '(') - (*p->at == ')');
    }
    return read_accumulator(p, (span){start, (size_t)(p->at - 1 - start)}, model);
}

static fpjit_status parse_promotion(parser *p, accumulator *model)
{
    int64_t count = 0;
    if (!word_matches(take_item(p), "#", &count) || count < 1 || count > LARGEST_BLOCK) {
        p->at = p->token;
        return expected(p, "a positive number of products");
    }
    model->promote = (int)count;
    return FPJIT_OK;
}

static fpjit_status parse_gemm(parser *p, node *n)
{
    enum { ACCUMULATOR = MOST_OPERANDS, PROMOTION, KEYWORDS };
    const char *keywords[KEYWORDS] = {[ACCUMULATOR] = "acc", [PROMOTION] = "promote"};
    memcpy(keywords, gemm_operand_words, sizeof gemm_operand_words);
    bool is_given[KEYWORDS] = {false};
    TRY(parse_second_operand(p, n));
    while (take(p, ',')) {
        int role = GEMM_ALPHA;
        while (role < KEYWORDS && !take_keyword(p, keywords[role]))
            role++;
        if (role == KEYWORDS)
            return expected(p, "acc=, promote=, alpha=, beta=, c= or bias=");
        if (is_given[role])
            return PARSE_FAIL(p, "%s is given twice", keywords[role]);
        is_given[role] = true;
        if (!take(p, '='))
            return expected(p, "'='");
        TRY(role == ACCUMULATOR ? parse_accumulator(p, &n->accumulator)
            : role == PROMOTION ? parse_promotion(p, &n->accumulator)
                                : parse_operand(p, &n->operands[role]));
    }
    n->type = spec_f32;
    return take_keyword(p, "to") ? parse_type(p, &n->type) : FPJIT_OK;
}

static fpjit_status parse_reduction(parser *p, node *n)
{
    if (node_chooses_part(n))
        return parse_for_spec(p, n);
    if (!take_keyword(p, "over"))
        return expected(p, "'over' and a block");
    return block_parse(take_item(p), &n->target.block, p->error);
}

static fpjit_status parse_operands(parser *p, node *n)
{
    op_class class = node_class(n);
    if (class != CLASS_INPUT && class != CLASS_SCALAR)
        TRY(parse_operand(p, &n->operands[0]));
    switch (class) {
    case CLASS_OUTPUT:
    case CLASS_TRANSPOSE:
    case CLASS_UNARY:
    case CLASS_FORMULA:
    case CLASS_ROTATION:
        break;
    case CLASS_INPUT:
        return parse_type(p, &n->type);
    case CLASS_SCALAR:
        return n->op == OP_CONSTANT ? parse_constant(p, "a number in f64's range", n) : FPJIT_OK;
    case CLASS_CAST:
        return parse_for_spec(p, n);
    case CLASS_BINARY:
        return parse_second_operand(p, n);
    case CLASS_REDUCTION:
        return parse_reduction(p, n);
    case CLASS_GEMM:
        return parse_gemm(p, n);
    }
    return FPJIT_OK;
}

static fpjit_status parse_op(parser *p, graph_op *op)
{
    text choices = {.memory = &p->memory};
    for (int i = 0; i < PUBLIC_OPS; i++) {
        *op = (graph_op)i;
        if (*op != OP_OUTPUT && take_keyword(p, graph_ops[i].word))
            return FPJIT_OK;
    }
    for (int i = 0; i < PUBLIC_OPS; i++)
        if (i != OP_OUTPUT)
            text_append(&choices, "%s%s", choices.length ? ", " : "an op (", graph_ops[i].word);
    text_append(&choices, ")");
    return expected(p, choices.data);
}

/* Errors of the checker point at the start of the statement. */
static fpjit_status finish_statement(parser *p, node n, const char *name, const char *start)
{
    if (!at_end(p))
        return expected(p, "the end of the line");
    p->token = start;
    fpjit_value value = 0;
    return add(p, n, name, &value);
}

static fpjit_status parse_definition(parser *p, const char *start)
{
    span name = take_letters(p);
    if (!name.length)
        return expected(p, "a name after '%'");
    if (!take(p, '='))
        return expected(p, "'='");
    node n = {0};
    TRY(parse_op(p, &n.op));
    TRY(parse_operands(p, &n));
    return finish_statement(p, n, span_string(p, name), start);
}

static fpjit_status parse_output(parser *p, const char *start)
{
    node n = {.op = OP_OUTPUT};
    TRY(parse_operands(p, &n));
    const char *name = take_keyword(p, "as") ? span_string(p, take_word(p)) : NULL;
    return finish_statement(p, n, name, start);
}

static fpjit_status parse_alias(parser *p)
{
    type_alias alias = {.name = take_word(p)};
    if (!alias.name.length)
        return expected(p, "the type's name");
    if (p->alias_count == MOST_NODES)
        return PARSE_FAIL(p, "a program holds at most %d types", MOST_NODES);
    for (int i = 0; i < p->alias_count; i++)
        if (span_is(p->aliases[i].name, span_string(p, alias.name)))
            return PARSE_FAIL(p, "there is already a type named '%.*s'", SHOWN(alias.name));
    if (!take(p, '='))
        return expected(p, "'='");
    TRY(parse_type(p, &alias.type));
    if (!at_end(p))
        return expected(p, "the end of the line");
    *ARENA_APPEND(&p->memory, p->aliases, p->alias_count) = alias;
    return FPJIT_OK;
}

static fpjit_status parse_statement(parser *p)
{
    if (at_end(p))
        return FPJIT_OK;
    const char *start = p->at;
    if (take(p, '%'))
        return parse_definition(p, start);
    if (take_keyword(p, "output"))
        return parse_output(p, start);
    if (take_keyword(p, "type"))
        return parse_alias(p);
    return expected(p, "'%name = ...', 'type name = ...' or 'output %name'");
}

static fpjit_status parse_lines(void *argument, fpjit_error *error)
{
    parser *p = argument;
    const char *next = p->source.start, *end = next + p->source.length;
    TRY(utf8_check(next, p->source.length, FPJIT_ERROR_GRAPH, error));
    next += utf8_mark_length(next, p->source.length);

    for (p->line = 1; next < end; p->line++) {
        p->at = p->line_start = next;
        while (next < end && *next != '\n' && *next != '\r')
            next++;
        const char *comment = memchr(p->at, '#', (size_t)(next - p->at));
        p->line_end = comment ? comment : next;
        if (next < end)
            next += end - next >= 2 && memcmp(next, "\r\n", 2) == 0 ? 2 : 1;

        fpjit_status status = parse_statement(p);
        if (status != FPJIT_OK) {
            error->line = p->line;
            error->column = (int)(p->token - p->line_start) + 1;
            error_prefix(error, "line %d, column %d", error->line, error->column);
            return status;
        }
    }
    return fpjit_graph_check(p->graph, error);
}

fpjit_status fpjit_graph_parse(const char *source, size_t length, fpjit_graph **graph,
                               fpjit_error *error)
{
    REQUIRE(graph, error);
    *graph = NULL;
    REQUIRE(source, error);
    if (length > INT32_MAX)
        return FAIL(error, FPJIT_ERROR_GRAPH, "the program is longer than 2 GiB");
    fpjit_error unread;
    parser p = {.source = {source, length}, .error = error ? error : &unread};
    p.graph = fpjit_graph_create();
    if (!p.graph)
        return FAIL_MEMORY(error);

    fpjit_status status = arena_guard(parse_lines, &p, p.error);
    for (int i = 0; i < p.table_count; i++)
        table_release(p.tables[i]);
    arena_free(&p.memory);
    if (status == FPJIT_OK)
        *graph = p.graph;
    else
        fpjit_graph_free(p.graph);
    return status;
}
