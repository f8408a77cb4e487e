/* Seeded random definitions and expressions, as text, against the reference. */
#include "support/support.h"

#include "ir/definition.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { LONGEST_TEXT = 1 << 14, MOST_NAMES = 64 };

typedef struct author {
    dice d;
    char text[LONGEST_TEXT];
    char names[MOST_NAMES][16];
    int name_count;
    const char *const *blocks; /* They nest, from the finest up. */
    bool reduces;
} author;

#define PICK(a, list) ((list)[roll(&(a)->d, 0, (int)COUNT_OF(list) - 1)])

PRINTF_LIKE(2, 3) static void say(author *a, const char *pattern, ...)
{
    size_t length = strlen(a->text);
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(a->text + length, sizeof a->text - length, pattern, arguments);
    va_end(arguments);
}

static void learn(author *a, const char *name)
{
    snprintf(a->names[a->name_count++], sizeof *a->names, "%s", name);
}

enum { LEVELS = 4 };

static author *author_create(uint64_t seed)
{
    static const char *const ladders[][LEVELS] = {
        {"2", "16", "64", "tensor"},      {"4", "8", "32", "256"},
        {"16", "32", "row", "tensor"},    {"32", "128", "2x128", "tensor"},
        {"3", "12", "2x24", "6x48"},      {"8", "4x16", "8x64", "tensor"},
        {"2x1", "16x1", "col", "tensor"}, {"16", "48", "96", "row"}};
    author *a = must_allocate(1, sizeof *a);
    a->d.state = seed;
    a->blocks = PICK(a, ladders);
    return a;
}

static const char *const elements[] = {
    "uint4",  "int4",  "e2m1",        "uint3", "int2", "uint1",
    "int8",   "uint8", "e4m3",        "e3m2",  "int5", "int6",
    "posit6", "hif8",  "posit8:es=1", "int12", "bf16", "table:values=(3,-1,0,0.5)"};

static void say_value(author *a, int depth);

static void say_whole(author *a, int depth)
{
    static const char *const operators[] = {"&", "|", "^", "+", "*", "<<", ">>"};
    say(a, "(cast(");
    say_value(a, depth);
    say(a, ", %s) %s ", roll(&a->d, 0, 1) ? "int4" : "uint3", PICK(a, operators));
    if (roll(&a->d, 0, 1)) {
        say(a, "%d)", roll(&a->d, 0, 5));
        return;
    }
    say(a, "bits(cast(");
    say_value(a, depth);
    say(a, ", e1m1), uint3))");
}

static void say_call(author *a, const char *function, int count, int depth)
{
    say(a, "%s(", function);
    for (int i = 0; i < count; i++) {
        say(a, i ? ", " : "");
        say_value(a, depth);
    }
}

static void say_list(author *a, int count, int depth)
{
    say_call(a, "", count, depth);
    say(a, "), ");
}

static void say_value(author *a, int depth)
{
    static const char *const numbers[] = {"0", "1", "-2", "0.5", "3.25", "0.1", "7"};
    static const char *const operators[] = {"+", "-", "*", "*", "/", "<", "<=", "==", "!=", ">"};
    static const char *const unary[] = {"abs",  "floor", "sqrt",     "exp", "log2",
                                        "tanh", "erf",   "exponent", "-"};
    static const char *const binary[] = {"min", "max", "copysign", "ldexp"};
    static const char *const reductions[] = {"block_amax", "block_min", "block_max",
                                             "block_sum",  "block_sum", "block_extreme"};
    int kind = depth-- > 0 ? roll(&a->d, 1, a->reduces ? 15 : 11) : 0;
    if (kind <= 1) {
        bool is_number = roll(&a->d, 0, 5) == 0;
        say(a, "%s%s", is_number ? "" : "%",
            is_number ? PICK(a, numbers) : a->names[roll(&a->d, 0, a->name_count - 1)]);
        return;
    }
    if (kind <= 5) {
        say_call(a, "", 1, depth);
        say(a, " %s ", PICK(a, operators));
        say_value(a, depth);
    } else if (kind <= 8) {
        say_call(a,
                 kind == 6   ? PICK(a, unary)
                 : kind == 7 ? PICK(a, binary)
                             : "select",
                 kind - 5, depth);
    } else if (kind == 9) {
        say_call(a, "cast", 1, depth);
        say(a, ", (%s)", PICK(a, elements));
    } else if (kind == 10) {
        say(a, "(");
        say_whole(a, depth);
    } else if (kind == 11) {
        int choice = roll(&a->d, 0, 3);
        say(a, "%s(",
            choice == 0   ? "lookup"
            : choice == 1 ? "nearest"
            : choice == 2 ? "best"
                          : "index");
        if (choice == 3) {
            say(a, "%%%s, %s)", a->names[0], a->blocks[roll(&a->d, 0, 2)]);
            return;
        }
        say_list(a, 4, 0);
        say_call(a, choice == 0 ? "cast" : "", choice == 2 ? 4 : 1, choice == 2 ? 0 : depth);
        say(a, "%s)", choice == 0 ? ", uint2" : "");
    } else {
        say_call(a, PICK(a, reductions), 1, depth);
        say(a, ", %s", a->blocks[roll(&a->d, 0, LEVELS - 1)]);
    }
    say(a, ")");
}

static void say_steps(author *a, int count)
{
    for (int i = 0; i < count; i++) {
        char name[16];
        snprintf(name, sizeof name, "v%d", a->name_count);
        say(a, "%%%s = ", name);
        say_value(a, roll(&a->d, 1, 3));
        say(a, "\n");
        learn(a, name);
    }
}

/* ---- Definitions ---- */

typedef struct plan {
    const char *codes, *scale, *block, *small;
    bool has_offset, has_table, has_second_codes, has_second_scale;
    int choice_bits;
} plan;

static void say_planes(author *a, const plan *p)
{
    static const char *const entries[] = {"e4m3", "bf16", "int6", "f32"};
    bool codes_come_first = roll(&a->d, 0, 4);
    for (int turn = 0; turn < 2; turn++) {
        if (turn == codes_come_first)
            say(a, "plane scale: %s per %s\n", p->scale, p->block);
        else
            say(a, "plane codes: %s\n", p->has_table ? "uint3" : p->codes);
    }
    if (p->has_offset)
        say(a, "plane offset: %s per %s\n", roll(&a->d, 0, 1) ? "f16" : "e4m3", p->block);
    if (p->choice_bits)
        say(a, "plane choice: uint%d per %s\n", p->choice_bits, p->small);
    if (p->has_table)
        say(a, "plane table: %s[8] per %s\n", PICK(a, entries),
            a->blocks[roll(&a->d, 1, LEVELS - 1)]);
    if (p->has_second_codes)
        say(a, "plane more: %s\n", PICK(a, elements));
    if (p->has_second_scale)
        say(a, "plane unit: f16 per %s\n", a->blocks[LEVELS - 1]);
}

/* Most have a form that the analysis finds, and some are anything at all. */
static void say_decoder(author *a, const plan *p)
{
    static const char *const choices[] = {"select(%choice, %e * 0.75, %e)", "%e * (1 << %choice)",
                                          "select(%choice, -abs(%e), %e + 1)",
                                          "ldexp(%e, -%choice)"};
    say(a, "decode\n%%e = %s\n",
        p->has_table        ? "lookup(%table, %codes)"
        : roll(&a->d, 0, 2) ? "%codes"
                            : "%codes - 2");
    if (p->choice_bits)
        say(a, "%%e = %s\n", PICK(a, choices));
    if (p->has_second_codes)
        say(a, "%%e = %%e + %%more / 16\n");
    learn(a, "e");
    if (roll(&a->d, 0, 3) == 0) {
        if (roll(&a->d, 0, 1))
            learn(a, "scale");
        say_steps(a, roll(&a->d, 1, 2));
        say(a, "%%e = %%e + cast(%%%s, e3m2)\n", a->names[a->name_count - 1]);
    }
    say(a, "return %%e %s %s%s\n", roll(&a->d, 0, 7) ? "*" : "/",
        p->has_second_scale ? "(%scale * %unit)" : "%scale",
        !p->has_offset      ? ""
        : roll(&a->d, 0, 1) ? " + %offset"
                            : " - %offset");
}

static void say_encoder(author *a, const plan *p)
{
    a->name_count = 0;
    a->reduces = true;
    learn(a, "x");
    say(a, "encode %%x\n");
    if (p->has_second_scale)
        say(a, "%%unit = block_amax(%%x, %s) + 0.5\n", a->blocks[LEVELS - 1]);
    if (p->has_offset)
        say(a, "%%offset = block_min(%%x, %s)\n", p->block);
    say(a, "%%scale = %s(%%x, %s) / 6\n", roll(&a->d, 0, 2) ? "block_amax" : "block_extreme",
        p->block);
    say(a, "%%y = (%%x - %s) / %%scale\n", p->has_offset ? "%offset" : "0");
    learn(a, "y");
    learn(a, "scale");
    say_steps(a, roll(&a->d, 0, 3));
    const char *last = a->names[a->name_count - 1];
    if (p->choice_bits)
        say(a, "%%choice = block_sum(%%y * %%%s, %s)\n", last, p->small);
    if (p->has_table)
        say(a, "%%table = (range(8) - 3.5) * block_max(%%y, %s) / 3\n", a->blocks[LEVELS - 1]);
    if (p->has_second_codes)
        say(a, "%%more = %%%s\n", last);
    say(a, "%%codes = %s\n", p->has_table ? "nearest(%table, %y)" : "%y");
}

/* Some texts are not legal, such as a sum over less than a value's own block. */
spec roll_definition(uint64_t seed)
{
    static const char *const scales[] = {"f16", "bf16",  "e8m0",  "e4m3",
                                         "f32", "ue3m3", "uint6", "e5m4"};
    for (uint64_t attempt = 0;; attempt++) {
        author *a = author_create(1000 * seed + attempt);
        dice *d = &a->d;
        plan p = {roll(d, 0, 9) ? PICK(a, elements) : "int4:round=stochastic"};
        p.scale = PICK(a, scales);
        p.block = a->blocks[roll(d, 0, 2)];
        p.small = a->blocks[roll(d, 0, 1)];
        p.has_offset = roll(d, 0, 3) == 0;
        p.has_table = roll(d, 0, 5) == 0;
        p.has_second_codes = roll(d, 0, 9) == 0;
        p.has_second_scale = roll(d, 0, 3) == 0;
        p.choice_bits = (int)max64(roll(d, -2, 2), 0);
        say(a, "format random\n");
        say_planes(a, &p);
        say_decoder(a, &p);
        say_encoder(a, &p);
        say(a, "end");
        spec type = {0};
        fpjit_status status = spec_define(a->text, strlen(a->text), &type, NULL);
        free(a);
        if (status == FPJIT_OK)
            return type;
    }
}

static int64_t roll_side(dice *d, int64_t most)
{
    static const int usual[] = {0, 1, 2, 8, 16, 32, 64, 96, 128, 256};
    return roll(d, 0, 1) ? min64(usual[roll(d, 0, (int)COUNT_OF(usual) - 1)], most)
                         : roll(d, 1, (int)most);
}

static verdict check_casts(fpjit_context *context, const spec *type, dice *d)
{
    static const char *const plain[] = {"f32", "f32", "bf16", "f16", "mxfp8"};
    spec source = must_parse(plain[roll(d, 0, 4)]), wide = must_parse(plain[roll(d, 0, 4)]);
    extent shape = {roll_side(d, 40), roll_side(d, roll(d, 0, 5) ? 300 : 1200)};
    shape = extent_flipped(shape, roll(d, 0, 3) == 0);
    matrix inputs[2] = {matrix_random(d, &source, shape, roll(d, 0, 3) == 0),
                        matrix_random(d, type, shape, roll(d, 0, 3) == 0)};
    fpjit_graph *g = fpjit_graph_create();
    fpjit_value x = fpjit_graph_input(g, NULL, spec_handle(&source)),
                stored = fpjit_graph_input(g, NULL, spec_handle(type));
    fpjit_value q = fpjit_graph_cast(g, x, spec_handle(type), 0);
    int kind = roll(d, 0, 4);
    fpjit_graph_output(g, NULL,
                       kind == 0   ? fpjit_graph_cast(g, q, spec_handle(&wide), 0)
                       : kind == 1 ? fpjit_graph_transpose(g, q)
                                   : q);
    kind = roll(d, 0, 4);
    stored = roll(d, 0, 3) ? stored : fpjit_graph_transpose(g, stored);
    fpjit_graph_output(g, NULL, kind ? fpjit_graph_cast(g, stored, spec_handle(&wide), 0) : stored);
    verdict result =
        trial_check(context, &(trial){g, inputs, .seed = roll_bits(d)}, roll(d, 0, 3) ? d : NULL);
    matrix_free(&inputs[0]);
    matrix_free(&inputs[1]);
    fpjit_graph_free(g);
    return result;
}

/* B is written, as weights are. A is plain, quantized, written too, or cast on its way in. */
static verdict check_products(fpjit_context *context, const spec *type, dice *d)
{
    static const char *const lefts[] = {"f32",           "bf16", "int8:block=32", "int8:block=row",
                                        "int8:block=16", "mxfp8"};
    int kind = roll(d, 0, 7);
    spec left = kind == 6 ? *type : must_parse(lefts[kind % 6]),
         right = roll(d, 0, 4) ? spec_transposed(type) : *type;
    int64_t rows = roll(d, 0, 1) ? roll(d, 1, 4) : roll_side(d, 70), depth = roll_side(d, 600),
            columns = roll_side(d, 100);
    bool with_specials = roll(d, 0, 7) == 0, casts = kind == 7 || roll(d, 0, 5) == 0;
    matrix inputs[2] = {
        matrix_random(d, casts ? &spec_f32 : &left, (extent){rows, depth}, with_specials),
        matrix_random(d, &right, (extent){depth, columns}, with_specials)};
    fpjit_graph *g = fpjit_graph_create();
    fpjit_value a = fpjit_graph_input(g, NULL, spec_handle(&inputs[0].type)),
                b = fpjit_graph_input(g, NULL, spec_handle(&right));
    a = casts ? fpjit_graph_cast(g, a, spec_handle(kind == 7 ? type : &left), 0) : a;
    fpjit_value product = fpjit_graph_gemm(g, a, b, NULL);
    fpjit_graph_output(
        g, NULL, roll(d, 0, 5) ? product : fpjit_graph_cast(g, product, spec_handle(type), 0));
    trial t = {g, inputs, .seed = roll_bits(d), .prepacks = roll(d, 0, 1)};
    verdict result = trial_check(context, &t, roll(d, 0, 2) ? d : NULL);
    matrix_free(&inputs[0]);
    matrix_free(&inputs[1]);
    fpjit_graph_free(g);
    return result ? failure("%dx%dx%d%s: %s", (int)rows, (int)depth, (int)columns,
                            t.prepacks ? ", prepacked" : "", result)
                  : NULL;
}

static verdict check_written_format(fpjit_context *context, const spec *type, uint64_t seed)
{
    dice d = {seed};
    CHECK(check_casts(context, type, &d));
    return check_products(context, type, &d);
}

verdict check_shipped_format(fpjit_context *context, uint64_t number)
{
    size_t count = 1;
    while (fpjit_format_name(count, NULL))
        count++;
    return check_written_format(
        context, &spec_named(fpjit_format_name(number % count, NULL))->value, number);
}

verdict check_random_definition(fpjit_context *context, uint64_t seed)
{
    spec type = roll_definition(seed);
    verdict result = check_written_format(context, &type, seed);
    spec_drop(&type);
    return result;
}

/* ---- Expressions ---- */

static fpjit_graph *roll_program(uint64_t seed, bool has_product)
{
    static const char *const types[] = {"f32", "f32", "bf16", "mxfp4", "f64", "int8"};
    for (uint64_t attempt = 0;; attempt++) {
        author *a = author_create(1000 * seed + attempt);
        a->reduces = true;
        say(a, "%%x = input %s\n", PICK(a, types));
        say(a, "%%y = input f32\n%%line = input bf16\n%%p = parameter\n%%z = %%y * %%line + %%p\n");
        learn(a, "x");
        learn(a, "z");
        say_steps(a, roll(&a->d, 1, 3));
        if (has_product) {
            say(a, "%%w = input bf16\n%%g = gemm(cast(%%x + %%%s, e5m2), %%w)\n",
                a->names[a->name_count - 1]);
            a->name_count = 0;
            learn(a, "g");
            say_steps(a, roll(&a->d, 1, 2));
        }
        say(a, "output %%%s\n", a->names[a->name_count - 1]);
        if (roll(&a->d, 0, 1))
            say(a, "%%t = cast(%%%s, mxfp8)\noutput %%t.T as t\n",
                a->names[roll(&a->d, 0, a->name_count - 1)]);
        fpjit_graph *graph = NULL;
        fpjit_graph_parse(a->text, strlen(a->text), &graph, NULL);
        free(a);
        if (graph)
            return graph;
    }
}

verdict check_random_expression(fpjit_context *context, uint64_t seed)
{
    dice d = {seed};
    fpjit_graph *made = roll_program(seed, seed % 4 == 0), *parsed = NULL;
    extent shape =
        extent_flipped((extent){roll_side(&d, 40), roll_side(&d, roll(&d, 0, 5) ? 300 : 3000)},
                       roll(&d, 0, 3) == 0);
    extent line = roll(&d, 0, 1) ? (extent){1, shape.columns} : (extent){shape.rows, 1};
    extent shapes[] = {shape, shape, line, {shape.columns, roll_side(&d, 70)}};
    matrix inputs[COUNT_OF(shapes)] = {0};
    for (size_t i = 0; i < made->port_counts[FPJIT_PORT_INPUT]; i++)
        inputs[i] = matrix_random(&d, &made->nodes[graph_port(made, FPJIT_PORT_INPUT, i)].type,
                                  shapes[i], seed % 3 == 0);
    verdict result = graph_reparse(made, &parsed);
    if (!result)
        result =
            trial_check(context, &(trial){seed % 2 ? parsed : made, inputs, &(float){0.25F}, seed},
                        seed % 5 ? &d : NULL);
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        matrix_free(&inputs[i]);
    fpjit_graph_free(made);
    fpjit_graph_free(parsed);
    return result ? failure("%dx%d: %s", (int)shape.rows, (int)shape.columns, result) : NULL;
}
