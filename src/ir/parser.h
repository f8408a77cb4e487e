/* What the readers of programs, expressions and definitions share. They run under an arena guard.
 */
#ifndef FPJIT_IR_PARSER_H
#define FPJIT_IR_PARSER_H

#include "ir/definition.h"

typedef struct span {
    const char *start;
    size_t length;
} span;

/* A value, or a list of them. Ops apply to each value of a list. */
typedef struct term {
    const fpjit_value *values;
    int count;
    bool is_list;
    fpjit_value table; /* The plane that holds the list, if one does. */
} term;

typedef struct binding {
    span name;
    term meaning;
    spec type;
} binding;

/* The names of a program, or of one part of a definition. Later ones hide earlier ones. */
typedef struct scope {
    fpjit_graph *graph;
    binding *values, *types;
    int value_count, type_count;
    const definition *format; /* That is being read. */
} scope;

typedef struct parser {
    span source;
    arena memory;
    /* The source, with spaces for comments and a zero after each statement. Those end at a line's
     * end or a semicolon, outside brackets. */
    char *text;
    const char *at, *statement_end;
    const char *token; /* Where the next error points. */
    int64_t steps;     /* Bytes read so far, which repeats add to. */
    int depth;
    scope names;
    spec *held; /* That it must drop. */
    int held_count;
    definition *unfinished;
    void *result; /* For `read`. */
    fpjit_error *error;
} parser;

#define PARSE_FAIL(p, ...) FAIL((p)->error, FPJIT_ERROR_GRAPH, __VA_ARGS__)
#define SHOWN(word) (int)((word).length < 60 ? (word).length : 60), (word).start

/* Runs `read` on the parser, puts the place before any error, and frees what the parser has. */
fpjit_status parser_run(parser *p, fpjit_status (*read)(parser *p), fpjit_error *error);
/* Goes to the next statement that is not empty. False at the end of the text. */
bool next_statement(parser *p);
int parser_line(const parser *p);

bool span_is(span word, const char *spelling);
const char *span_string(parser *p, span word);
/* These all pass over spaces first, except take_letters. */
bool at_end(parser *p);
bool take(parser *p, char c);
span take_letters(parser *p);
span take_word(parser *p);
bool take_keyword(parser *p, const char *keyword);
/* The text up to a comma, a space, a closing bracket or the statement's end. */
const char *take_item(parser *p);
fpjit_status expected(parser *p, const char *what);
fpjit_status expect(parser *p, char c);
fpjit_status expect_end(parser *p);
/* Hands over the graph's error, if it has one. */
fpjit_status check_graph(parser *p);

/* A place for a spec that is dropped at the end. It comes first, since making it may jump out. */
spec *place_for_spec(parser *p);
const binding *find_binding(const binding *list, int count, span name);
void bind_value(parser *p, span name, term meaning);
term single(parser *p, fpjit_value value);

/* A spec or a type's name, which may have spaces. It ends at "with", "per", '[' or ')'. */
fpjit_status parse_type(parser *p, spec *type);
fpjit_status parse_block(parser *p, extent *block);
fpjit_status parse_count(parser *p, const char *what, int most, int *count);
/* After the word "type". */
fpjit_status parse_alias(parser *p);
fpjit_status parse_constant(parser *p, const char *what, node *n);

fpjit_status parse_expression(parser *p, term *result);
/* One that is not a list. */
fpjit_status parse_value(parser *p, fpjit_value *value);
bool is_function(span word);

/* From the word "format" to its "end". The spec lasts as long as the parser. */
fpjit_status parse_definition(parser *p, spec *written);
void definition_destroy(void *self);

#endif
