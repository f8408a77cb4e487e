/* The structure of PTX text: declarations, scopes, labels and operands. */
#include "gpu/driver/ptx.h"

#include "base/numbers.h"

#include <ctype.h>
#include <stdlib.h>

typedef struct symbol {
    const char *name;
    int count; /* Of a family such as %r<10>, or 0. */
    int first_register;
    uint64_t address; /* If it is no register. */
    bool is_predicate;
} symbol;

typedef struct label {
    const char *name;
    int instruction;
} label;

typedef struct parser {
    const char *next, *token;
    ptx_module *module;
    trap *trap;
    symbol *symbols;
    label *labels;
    int symbol_count, label_count;
    bool saw_predicate; /* As the last operand. */
} parser;

/* ---- Tokens ---- */

static bool is_word_character(char c)
{
    return isalnum((unsigned char)c) || (c && strchr("_$%.", c));
}

static const char *copy_of(const parser *p, const char *start, size_t length)
{
    return memcpy(ARENA_NEW(&p->module->memory, char, length + 1), start, length);
}

/* Returns the token that was current. */
static const char *advance(parser *p)
{
    const char *taken = p->token;
    for (p->next += strspn(p->next, " \t\r\n"); p->next[0] == '/' && p->next[1] == '/';) {
        p->next += strcspn(p->next, "\n");
        p->next += strspn(p->next, " \t\r\n");
    }
    size_t length = *p->next != '\0';
    while (is_word_character(*p->next) &&
           (is_word_character(p->next[length]) || strncmp(p->next + length, "::", 2) == 0))
        length += p->next[length] == ':' ? 2 : 1;
    if (taken && !*taken)
        trap_spring(p->trap, "the PTX ends too soon");
    p->token = copy_of(p, p->next, length);
    p->next += length;
    return taken;
}

static bool accept(parser *p, const char *token)
{
    return strcmp(p->token, token) == 0 && advance(p);
}

static void expect(parser *p, const char *token)
{
    if (!accept(p, token))
        trap_spring(p->trap, "expected '%s', not '%s', before: %.60s", token, p->token, p->next);
}

static uint64_t number(parser *p)
{
    bool is_negative = accept(p, "-");
    const char *digits = advance(p);
    bool is_float = digits[0] == '0' && digits[1] && strchr("fFdD", digits[1]);
    char *end = NULL;
    uint64_t value = strtoull(digits + (is_float ? 2 : 0), &end, is_float ? 16 : 0);
    if (!isdigit((unsigned char)*digits) || end[*end == 'U'])
        trap_spring(p->trap, "'%s' is not a number", digits);
    return is_negative ? -value : value;
}

static void skip_statement(parser *p)
{
    while (!accept(p, ";"))
        advance(p);
}

/* ---- Symbols ---- */

static void add_symbol(parser *p, symbol made)
{
    *ARENA_APPEND(&p->module->memory, p->symbols, p->symbol_count) = made;
}

static const symbol *find_symbol(const parser *p, const char *name, int *member)
{
    for (int i = p->symbol_count - 1; i >= 0; i--) {
        const symbol *s = &p->symbols[i];
        size_t length = strlen(s->name);
        if (strncmp(s->name, name, length) != 0)
            continue;
        char *end = NULL;
        *member = (int)strtol(name + length, &end, 10);
        if (s->count ? isdigit((unsigned char)name[length]) && !*end && *member < s->count
                     : !name[length])
            return s;
    }
    trap_spring(p->trap, "unknown name '%s'", name);
}

static void declare_registers(parser *p)
{
    bool is_predicate = strcmp(advance(p), ".pred") == 0;
    do {
        symbol made = {advance(p), 0, p->module->register_count, .is_predicate = is_predicate};
        if (accept(p, "<")) {
            made.count = (int)number(p);
            expect(p, ">");
        }
        p->module->register_count += made.count ? made.count : 1;
        add_symbol(p, made);
    } while (accept(p, ","));
    expect(p, ";");
}

/* Takes its room from `used`. Its address is `base` past its offset. */
static variable declare_variable(parser *p, int *used, uint64_t base)
{
    int alignment = accept(p, ".align") ? (int)number(p) : 0;
    const char *word = advance(p);
    const ptx_type *type = type_named(word + 1, strlen(word + 1));
    if (!type)
        trap_spring(p->trap, "unknown type '%s'", word);
    const char *name = advance(p);
    variable made = {(int)round_up(*used, max64(alignment, type->bits / 8)), type->bits / 8};
    if (accept(p, "[")) {
        made.bytes *= strcmp(p->token, "]") == 0 ? 0 : (int)number(p);
        expect(p, "]");
    }
    *used = made.offset + made.bytes;
    add_symbol(p, (symbol){name, .address = base + (uint64_t)made.offset});
    return made;
}

/* An array is given in bytes. A scalar is a constant that the compiler left behind unused. */
static void declare_data(parser *p)
{
    ptx_module *m = p->module;
    int end = m->data_bytes;
    variable place = declare_variable(p, &end, (uint64_t)DATA_WINDOW << WINDOW_SHIFT);
    while (m->data_bytes < end)
        *ARENA_APPEND(&m->memory, m->data, m->data_bytes) = 0;
    if (accept(p, "=") && accept(p, "{")) {
        for (int i = 0; i < place.bytes && (i == 0 || accept(p, ",")); i++)
            m->data[place.offset + i] = (uint8_t)number(p);
        expect(p, "}");
    } else if (strcmp(p->symbols[p->symbol_count - 1].name, "fpjit_zeros") == 0) {
        m->zeros = p->symbols[p->symbol_count - 1].address;
    } else {
        p->symbol_count--;
    }
    skip_statement(p);
}

/* ---- Instructions ---- */

static int constant(const parser *p, uint64_t value)
{
    ptx_module *m = p->module;
    for (int i = m->constant_count - 1; i >= 0; i--)
        if (m->constants[i] == value)
            return -1 - i;
    *ARENA_APPEND(&m->memory, m->constants, m->constant_count) = value;
    return -m->constant_count;
}

static int operand(parser *p)
{
    p->saw_predicate = false;
    if (isdigit((unsigned char)*p->token) || *p->token == '-')
        return constant(p, number(p));
    if (accept(p, "_"))
        return SINK;
    int member = 0;
    const symbol *s = find_symbol(p, advance(p), &member);
    p->saw_predicate = s->is_predicate;
    return s->first_register ? s->first_register + member : constant(p, s->address);
}

static void add_operand(const parser *p, instruction *in, bool is_output, int value)
{
    int most_outputs = in->m ? MOST_OUTPUTS : USUAL_OUTPUTS;
    if (is_output ? in->output_count == most_outputs || value < 0 : in->input_count == MOST_INPUTS)
        trap_spring(p->trap, "bad operands in: %s", in->text);
    if (is_output)
        in->outputs[in->output_count++] = value;
    else
        in->inputs[in->input_count++] = value;
}

/* A tensor map's coordinates follow it as inputs. */
static void parse_address(parser *p, instruction *in)
{
    int64_t *offset = in->input_count ? &in->second_offset : &in->offset;
    bool is_third = in->input_count > 1;
    add_operand(p, in, false, operand(p));
    if (!is_third && accept(p, "+"))
        *offset = (int64_t)number(p);
    if (accept(p, ",")) {
        expect(p, "{");
        do
            add_operand(p, in, false, operand(p));
        while (accept(p, ","));
        expect(p, "}");
    }
    expect(p, "]");
}

static void parse_operands(parser *p, instruction *in, bool is_output)
{
    do {
        if (accept(p, "[")) {
            parse_address(p, in);
        } else {
            bool is_vector = accept(p, "{");
            in->has_vector_input = in->has_vector_input || (is_vector && !is_output);
            do
                add_operand(p, in, is_output, operand(p));
            while (accept(p, is_vector ? "," : "|"));
            if (is_vector)
                expect(p, "}");
        }
        is_output = false;
    } while (accept(p, ","));
}

/* The inputs are the addresses of the arguments, and the offset that of the result. */
static void parse_call(parser *p, instruction *in)
{
    int unused = 0;
    if (accept(p, "(")) {
        in->offset = (int64_t)find_symbol(p, advance(p), &unused)->address;
        expect(p, ")");
        expect(p, ",");
    }
    in->target_name = advance(p);
    expect(p, ",");
    expect(p, "(");
    parse_operands(p, in, false);
    expect(p, ")");
}

static void parse_instruction(parser *p)
{
    instruction in = {0};
    const char *start = p->next - strlen(p->token);
    in.text = copy_of(p, start, strcspn(start, ";"));
    if (accept(p, "@")) {
        in.is_negated = accept(p, "!");
        in.guard = operand(p);
    }
    const form *f = instruction_decode(advance(p), p->module->capability, &in, p->trap);
    in.outputs = ARENA_NEW(&p->module->memory, int, in.m ? MOST_OUTPUTS : USUAL_OUTPUTS);
    if (f->control == BRANCH)
        in.target_name = advance(p);
    else if (f->control == CALL)
        parse_call(p, &in);
    else if (f->control == RETURN)
        in.target = p->module->function_count;
    else if (*p->token != ';')
        parse_operands(p, &in, !f->has_no_output);
    in.ends_with_predicate = p->saw_predicate;
    expect(p, ";");
    *ARENA_APPEND(&p->module->memory, p->module->code, p->module->instruction_count) = in;
}

/* ---- Functions ---- */

static void parse_scope(parser *p)
{
    ptx_module *m = p->module;
    int outer_symbols = p->symbol_count;
    while (!accept(p, "}")) {
        if (accept(p, "{")) {
            parse_scope(p);
        } else if (accept(p, ".reg")) {
            declare_registers(p);
        } else if (accept(p, ".local")) {
            declare_variable(p, &m->local_bytes, 0);
            expect(p, ";");
        } else if (accept(p, ".param")) {
            declare_variable(p, &m->local_bytes, CALL_PARAMETERS);
            expect(p, ";");
        } else if (accept(p, ".global")) {
            declare_data(p);
        } else if (accept(p, ".pragma")) {
            skip_statement(p);
        } else if (*p->next == ':') {
            *ARENA_APPEND(&m->memory, p->labels, p->label_count) =
                (label){advance(p), m->instruction_count};
            expect(p, ":");
        } else {
            parse_instruction(p);
        }
    }
    p->symbol_count = outer_symbols;
}

static void resolve_branches(const parser *p, int first)
{
    for (instruction *in = p->module->code + first;
         in < p->module->code + p->module->instruction_count; in++) {
        if (in->control != BRANCH)
            continue;
        const label *found = p->labels;
        while (found < p->labels + p->label_count && strcmp(found->name, in->target_name) != 0)
            found++;
        if (found == p->labels + p->label_count)
            trap_spring(p->trap, "unknown label in: %s", in->text);
        in->target = found->instruction;
    }
}

static void parse_parameters(parser *p, ptx_function *f)
{
    int entry_bytes = 0;
    expect(p, "(");
    while (accept(p, ".param") && f->parameter_count < MOST_INPUTS) {
        f->parameters[f->parameter_count++] =
            f->is_entry ? declare_variable(p, &entry_bytes, 0)
                        : declare_variable(p, &p->module->local_bytes, CALL_PARAMETERS);
        accept(p, ",");
    }
    expect(p, ")");
}

static void parse_function(parser *p, bool is_entry)
{
    ptx_module *m = p->module;
    int outer_symbols = p->symbol_count;
    ptx_function f = {
        .is_entry = is_entry, .start = m->instruction_count, .most_threads = 1024, .module = m};
    if (accept(p, "(")) {
        expect(p, ".param");
        f.result = declare_variable(p, &m->local_bytes, CALL_PARAMETERS);
        expect(p, ")");
    }
    f.name = advance(p);
    parse_parameters(p, &f);
    if (accept(p, ".maxntid"))
        for (f.most_threads = (int)number(p); accept(p, ",");)
            f.most_threads *= (int)number(p);
    if (accept(p, ".minnctapersm"))
        number(p);
    if (!accept(p, ";")) {
        expect(p, "{");
        f.first_register = m->register_count++;
        p->label_count = 0;
        parse_scope(p);
        resolve_branches(p, f.start);
        f.end_register = m->register_count;
        *ARENA_APPEND(&m->memory, m->functions, m->function_count) = f;
    }
    p->symbol_count = outer_symbols;
}

static void resolve_calls(const parser *p)
{
    const ptx_module *m = p->module;
    for (instruction *in = m->code; in < m->code + m->instruction_count; in++) {
        if (in->control != CALL)
            continue;
        while (in->target < m->function_count &&
               strcmp(m->functions[in->target].name, in->target_name) != 0)
            in->target++;
        if (in->target == m->function_count ||
            m->functions[in->target].parameter_count != in->input_count)
            trap_spring(p->trap, "no such function: %s", in->text);
    }
}

static void parse_module(parser *p)
{
    static const char *const specials[] = {
        [THREAD_X] = "%tid.x",  [BLOCK_X] = "%ctaid.x", [BLOCK_Y] = "%ctaid.y",
        [BLOCK_Z] = "%ctaid.z", [GRID_X] = "%nctaid.x", [GRID_Y] = "%nctaid.y",
        [GRID_Z] = "%nctaid.z"};
    for (int i = THREAD_X; i < SPECIAL_REGISTERS; i++)
        add_symbol(p, (symbol){specials[i], 0, i});
    p->module->register_count = SPECIAL_REGISTERS;

    for (advance(p); *p->token;) {
        accept(p, ".visible");
        if (accept(p, ".version") || accept(p, ".address_size")) {
            advance(p);
        } else if (accept(p, ".target")) {
            p->module->capability = (int)strtol(advance(p) + strlen("sm_"), NULL, 10);
        } else if (accept(p, ".global")) {
            declare_data(p);
        } else if (accept(p, ".extern")) {
            expect(p, ".shared");
            declare_variable(p, &(int){0}, 0);
            expect(p, ";");
        } else if (accept(p, ".entry")) {
            parse_function(p, true);
        } else {
            expect(p, ".func");
            parse_function(p, false);
        }
    }
    resolve_calls(p);
}

static fpjit_status parse_guarded(void *argument, fpjit_error *error)
{
    (void)error;
    parser *p = argument;
    if (setjmp(p->trap->exit))
        return FPJIT_ERROR_ARGUMENT;
    parse_module(p);
    return FPJIT_OK;
}

bool ptx_parse(const char *source, ptx_module *module, trap *t)
{
    parser p = {.next = source, .module = module, .trap = t};
    return arena_guard(parse_guarded, &p, NULL) == FPJIT_OK;
}
