/* Statements, words, specs and errors. */
#include "ir/parser.h"

#include "base/float_mode.h"
#include "base/numbers.h"
#include "base/utf8.h"
#include "ir/number_text.h"
#include "ir/spec_words.h"

static bool ends_line(char c)
{
    return c == '\n' || c == '\r';
}

/* Text copied from a web page has no-break spaces. */
static void blank_out(char *copy, size_t length)
{
    memset(copy, ' ', utf8_mark_length(copy, length));
    bool in_comment = false;
    for (char *c = copy; c < copy + length; c++) {
        in_comment = *c == '#' || (in_comment && !ends_line(*c));
        if (c[0] == '\xc2' && c[1] == '\xa0')
            c[0] = c[1] = ' ';
        else if (in_comment || *c == '\t')
            *c = ' ';
    }
}

/* A bracket that is still open at the next assignment, or at the end, spans no lines. */
static char *find_statement_end(char *start)
{
    char *first_end = start + strcspn(start, ";\n\r"), *c = start;
    for (int depth = 0; depth > 0 || (*c && *c != ';' && !ends_line(*c)); c++) {
        if (!*c || (depth > 0 && *c == ';') ||
            (c > first_end && c[0] == ' ' && c[1] == '=' && c[2] == ' '))
            return first_end;
        depth += (*c == '(') - (*c == ')' && depth > 0);
    }
    return c;
}

static void cut_statements(char *copy)
{
    for (char *c = copy; *c; c++) {
        for (char *end = find_statement_end(c); c < end; c++)
            if (ends_line(*c))
                *c = ' ';
        if (!*c)
            return;
        *c = '\0';
    }
}

static void locate(const parser *p, const char *place, int *line, int *column)
{
    const char *end = p->source.start + (place - p->text);
    const char *line_start = p->source.start + utf8_mark_length(p->source.start, p->source.length);
    *line = 1;
    for (const char *c = line_start; c < end; c++) {
        *line += *c == '\n' || (*c == '\r' && (c + 1 == end || c[1] != '\n'));
        line_start = ends_line(*c) ? c + 1 : line_start;
    }
    *column = (int)(end - line_start) + 1;
}

int parser_line(const parser *p)
{
    int line = 0, column = 0;
    locate(p, p->at, &line, &column);
    return line;
}

typedef struct reading {
    parser *p;
    fpjit_status (*read)(parser *p);
} reading;

static fpjit_status read_guarded(void *argument, fpjit_error *error)
{
    const reading *job = argument;
    parser *p = job->p;
    size_t length = p->source.length;
    TRY(utf8_check(p->source.start, length, FPJIT_ERROR_GRAPH, error));
    p->text = memcpy(ARENA_NEW(&p->memory, char, length + 1), p->source.start, length);
    blank_out(p->text, length);
    cut_statements(p->text);
    fpjit_status status = job->read(p);
    if (status != FPJIT_OK && p->token) {
        locate(p, p->token, &error->line, &error->column);
        error_prefix(error, "line %d, column %d", error->line, error->column);
    }
    return status;
}

fpjit_status parser_run(parser *p, fpjit_status (*read)(parser *p), fpjit_error *error)
{
    fpjit_error unread;
    p->error = error ? error : &unread;
    library_float_mode host = library_float_mode_enter();
    fpjit_status status = arena_guard(read_guarded, &(reading){p, read}, p->error);
    library_float_mode_leave(&host);
    p->error = NULL;
    if (p->unfinished)
        definition_destroy(p->unfinished);
    for (int i = 0; i < p->held_count; i++)
        spec_drop(&p->held[i]);
    arena_free(&p->memory);
    return status;
}

bool next_statement(parser *p)
{
    const char *end = p->text + p->source.length;
    while (p->statement_end != end) {
        p->at = p->statement_end ? p->statement_end + 1 : p->text;
        p->statement_end = p->at + strlen(p->at);
        p->steps += p->statement_end - p->at + 1;
        if (!at_end(p))
            return true;
    }
    p->token = p->at = end;
    return false;
}

/* ---- Words ---- */

static bool is_name_letter(char c)
{
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}

bool span_is(span word, const char *spelling)
{
    return strlen(spelling) == word.length && memcmp(word.start, spelling, word.length) == 0;
}

const char *span_string(parser *p, span word)
{
    return memcpy(ARENA_NEW(&p->memory, char, word.length + 1), word.start, word.length);
}

bool at_end(parser *p)
{
    p->token = p->at += strspn(p->at, " ");
    return !*p->at;
}

bool take(parser *p, char c)
{
    if (at_end(p) || *p->at != c)
        return false;
    p->at++;
    return true;
}

span take_letters(parser *p)
{
    span word = {p->at, 0};
    for (; is_name_letter(*p->at); p->at++)
        word.length++;
    return word;
}

span take_word(parser *p)
{
    at_end(p);
    return take_letters(p);
}

bool take_keyword(parser *p, const char *keyword)
{
    span word = take_word(p);
    if (!span_is(word, keyword))
        p->at = word.start;
    return span_is(word, keyword);
}

const char *take_item(parser *p)
{
    at_end(p);
    p->at += strcspn(p->at, ", )]");
    return span_string(p, (span){p->token, (size_t)(p->at - p->token)});
}

fpjit_status expected(parser *p, const char *what)
{
    if (at_end(p))
        return PARSE_FAIL(p, "expected %s before the end of the line", what);
    span rest = {p->at, 0};
    while (p->at[rest.length] > ' ' && p->at[rest.length] <= '~')
        rest.length++;
    if (rest.length == 0)
        return PARSE_FAIL(p, "expected %s, not the byte 0x%02x", what, (unsigned char)*p->at);
    return PARSE_FAIL(p, "expected %s, not '%.*s'", what, SHOWN(rest));
}

fpjit_status expect(parser *p, char c)
{
    return take(p, c) ? FPJIT_OK : expected(p, (const char[]){'\'', c, '\'', '\0'});
}

fpjit_status expect_end(parser *p)
{
    return at_end(p) ? FPJIT_OK : expected(p, "the end of the line");
}

fpjit_status check_graph(parser *p)
{
    return graph_is_open(p->names.graph) ? FPJIT_OK
                                         : error_hand_over(&p->names.graph->error, p->error);
}

/* ---- Names ---- */

spec *place_for_spec(parser *p)
{
    return ARENA_APPEND(&p->memory, p->held, p->held_count);
}

const binding *find_binding(const binding *list, int count, span name)
{
    for (int i = count - 1; i >= 0; i--)
        if (list[i].name.length == name.length &&
            memcmp(list[i].name.start, name.start, name.length) == 0)
            return &list[i];
    return NULL;
}

void bind_value(parser *p, span name, term meaning)
{
    binding *known = (binding *)find_binding(p->names.values, p->names.value_count, name);
    *(known ? known : ARENA_APPEND(&p->memory, p->names.values, p->names.value_count)) =
        (binding){name, meaning};
}

term single(parser *p, fpjit_value value)
{
    fpjit_value *kept = ARENA_NEW(&p->memory, fpjit_value, 1);
    *kept = value;
    return (term){kept, 1};
}

/* ---- Specs and numbers ---- */

static span take_spec_text(parser *p)
{
    span written = {p->at, 0};
    for (int depth = 0; !at_end(p) && *p->at != '[' && (*p->at != ')' || depth > 0);) {
        const char *start = p->at;
        span word = take_letters(p);
        if (depth == 0 && (span_is(word, "with") || span_is(word, "per")) &&
            start != written.start) {
            p->at = start;
            break;
        }
        depth += (*start == '(') - (*start == ')');
        p->at += word.length == 0;
        written.length = (size_t)(p->at - written.start);
    }
    p->token = written.start;
    return written;
}

fpjit_status parse_type(parser *p, spec *type)
{
    if (at_end(p) || *p->at == ')')
        return expected(p, "a spec or a type's name");
    span written = take_spec_text(p);
    if (written.length > 1 && *written.start == '(' && written.start[written.length - 1] == ')')
        written = (span){written.start + 1, written.length - 2};
    const char *keys = memchr(written.start, ':', written.length);
    span name = {written.start, keys ? (size_t)(keys - written.start) : written.length};
    const binding *alias = find_binding(p->names.types, p->names.type_count, name);
    if (alias && (!keys || alias->type.written)) {
        *type = alias->type;
        return keys ? spec_read_keys(span_string(p, name), written.start, written.length, type,
                                     p->error)
                    : FPJIT_OK;
    }
    if (spec_text_is_definition(written.start, written.length))
        return PARSE_FAIL(p, "a format is defined on lines of its own, and then used by its name");
    spec *held = place_for_spec(p);
    TRY(spec_parse(written.start, written.length, held, p->error));
    *type = *held;
    return FPJIT_OK;
}

fpjit_status parse_block(parser *p, extent *block)
{
    return block_parse(take_item(p), block, p->error);
}

fpjit_status parse_count(parser *p, const char *what, int most, int *count)
{
    int64_t number = 0;
    if (!word_matches(take_item(p), "#", &number) || number < 1 || number > most) {
        p->at = p->token;
        return expected(p, what);
    }
    *count = (int)number;
    return FPJIT_OK;
}

fpjit_status parse_alias(parser *p)
{
    binding alias = {.name = take_word(p)};
    if (!alias.name.length)
        return expected(p, "the type's name");
    if (p->names.type_count >= MOST_NODES)
        return PARSE_FAIL(p, "a program holds at most %d types", MOST_NODES);
    if (find_binding(p->names.types, p->names.type_count, alias.name))
        return PARSE_FAIL(p, "there is already a type named '%.*s'", SHOWN(alias.name));
    TRY(expect(p, '='));
    TRY(parse_type(p, &alias.type));
    *ARENA_APPEND(&p->memory, p->names.types, p->names.type_count) = alias;
    return expect_end(p);
}

/* A sign belongs to a number at its start, and after the letter of its exponent. */
static span take_number(parser *p)
{
    at_end(p);
    span word = {p->at, *p->at == '-' || *p->at == '+'};
    bool is_hex = p->at[word.length] == '0' && (p->at[word.length + 1] | ' ') == 'x';
    for (const char *c = p->at + word.length;; c++, word.length++)
        if (!is_name_letter(*c) && *c != '.' &&
            !((*c == '-' || *c == '+') && word.length && (c[-1] | ' ') == (is_hex ? 'p' : 'e')))
            break;
    p->at += word.length;
    return word;
}

fpjit_status parse_constant(parser *p, const char *what, node *n)
{
    double number = 0;
    float narrow = 0;
    if (!wide_number_parse(span_string(p, take_number(p)), &number, &narrow)) {
        p->at = p->token;
        return expected(p, what);
    }
    *n = (node){
        .op = OP_CONSTANT, .number = bits_of_float(narrow), .wide_number = bits_of_double(number)};
    return FPJIT_OK;
}
