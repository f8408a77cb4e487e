/* A format's definition: its planes, its decoder and its encoder. */
#include "ir/parser.h"

#include "base/numbers.h"
#include "ir/compose.h"
#include "ir/spec_words.h"

#include <stdlib.h>
#include <strings.h>

enum { MOST_REPEATS = 64, MOST_STEPS = 16 * LONGEST_DEFINITION, DEEPEST_REPEAT = 4 };

void definition_destroy(void *self)
{
    definition *d = self;
    for (int i = 0; i < d->plane_count; i++)
        interned_release(d->planes[i].format.table);
    spec_drop(&d->form.found);
    fpjit_graph_free(d->decoder);
    fpjit_graph_free(d->encoder);
    free(d->text);
    free(d);
}

/* ---- Planes ---- */

static fpjit_status take_name(parser *p, const char *what, char *name)
{
    span word = take_word(p);
    if (!word.length)
        return expected(p, what);
    if (word.length >= NAME_BYTES)
        return PARSE_FAIL(p, "a name has up to %d letters, digits and underscores", NAME_BYTES - 1);
    memcpy(name, word.start, word.length);
    return FPJIT_OK;
}

static int find_plane(const definition *d, span name)
{
    for (int i = 0; i < d->plane_count; i++)
        if (span_is(name, d->planes[i].name))
            return i;
    return -1;
}

static fpjit_status parse_plane(parser *p, definition *d, const char **places)
{
    if (d->decoder || d->encoder)
        return PARSE_FAIL(p, "the planes come before decode and encode");
    if (d->plane_count == PARTS)
        return PARSE_FAIL(p, "a format has at most %d planes", PARTS);
    written_plane made = {.block = one_by_one, .entries = 1};
    spec type;
    TRY(take_name(p, "the plane's name", made.name));
    places[d->plane_count] = p->token;
    if (find_plane(d, (span){made.name, strlen(made.name)}) >= 0)
        return PARSE_FAIL(p, "there is already a plane named '%s'", made.name);
    TRY(expect(p, ':'));
    TRY(parse_type(p, &type));
    if (!spec_is_bare(&type) || format_is_wide(&type.element))
        return PARSE_FAIL(p, "a plane's spec has no block or rotation, and only f32's values");
    if (take(p, '[')) {
        TRY(parse_count(p, "a table's length, up to 32", LARGEST_PLANE_TABLE, &made.entries));
        TRY(expect(p, ']'));
    }
    if (take_keyword(p, "per"))
        TRY(parse_block(p, &made.block));
    if (made.entries > 1 && extent_equal(made.block, one_by_one))
        return expected(p, "'per' and the block that each table serves");
    made.format = type.element;
    interned_retain(made.format.table);
    d->planes[d->plane_count++] = made;
    return expect_end(p);
}

static fpjit_value add_grid(fpjit_graph *graph, const written_plane *plane)
{
    return graph_add(graph, (node){spec_f32, {.block = plane->block}, OP_GRID, .like = THE_TENSOR},
                     NULL);
}

static term read_plane(parser *p, const written_plane *plane, int index)
{
    fpjit_graph *graph = p->names.graph;
    node n = {spec_of_format(&plane->format),
              {.block = plane->block},
              OP_PLANE,
              .number = (uint32_t)index,
              .like = THE_TENSOR};
    if (plane->entries == 1)
        return single(p, graph_add(graph, n, NULL));
    n.entries[0] = 1;
    n.entries[1] = (uint16_t)plane->entries;
    fpjit_value table = graph_add(graph, n, NULL),
                *entries = ARENA_NEW(&p->memory, fpjit_value, (size_t)plane->entries);
    for (int i = 0; i < plane->entries; i++) {
        fpjit_value place =
            graph_spread_like(graph, graph_number(graph, i), add_grid(graph, plane));
        entries[i] = graph_add(
            graph, (node){spec_f32, {.block = one_by_one}, OP_LOOKUP, {table, place}}, NULL);
    }
    return (term){entries, plane->entries, true, table};
}

static fpjit_status assign_plane(parser *p, written_plane *plane, term *value)
{
    fpjit_graph *graph = p->names.graph;
    if (value->is_list ? value->count != plane->entries || value->count == 1 : plane->entries > 1)
        return PARSE_FAIL(p, "the plane %%%s takes %s%d value%s for each block, but this is %s%d",
                          plane->name, plane->entries > 1 ? "a list of " : "", plane->entries,
                          plane->entries > 1 ? "s" : "", value->is_list ? "a list of " : "",
                          value->count);
    fpjit_value *stored = ARENA_NEW(&p->memory, fpjit_value, (size_t)plane->entries);
    spec type = spec_of_format(&plane->format);
    for (int i = 0; i < plane->entries; i++) {
        extent grain = graph->nodes[value->values[i]].grain;
        if (grain.rows && !block_nests_in(plane->block, grain))
            return PARSE_FAIL(p,
                              "the blocks do not nest: the plane %%%s has an entry for each %s, "
                              "but the value has one for each %s",
                              plane->name, grain_spell(plane->block).text, grain_spell(grain).text);
        fpjit_value spread = graph_spread_like(graph, value->values[i], add_grid(graph, plane));
        plane->assigned[i] = stored[i] = graph_cast(graph, spread, &type);
        TRY(check_graph(p));
    }
    *value = (term){stored, plane->entries, value->is_list};
    return FPJIT_OK;
}

/* ---- Statements ---- */

static fpjit_status parse_assignment(parser *p, definition *d)
{
    const char *start = p->token;
    span name = take_letters(p);
    term value;
    if (!name.length)
        return expected(p, "a name after '%'");
    TRY(expect(p, '='));
    TRY(parse_expression(p, &value));
    TRY(expect_end(p));
    p->token = start;
    int plane = find_plane(d, name);
    if (plane >= 0 && p->names.graph == d->decoder)
        return PARSE_FAIL(p, "decode cannot change the plane %%%.*s; use another name",
                          SHOWN(name));
    if (plane >= 0)
        TRY(assign_plane(p, &d->planes[plane], &value));
    if (p->names.value_count >= MOST_DEFINITION_NODES)
        return PARSE_FAIL(p, "a format has at most %d names", MOST_DEFINITION_NODES);
    bind_value(p, name, value);
    return FPJIT_OK;
}

static fpjit_status parse_steps(parser *p, definition *d, int depth);

/* The body is read once for each round. */
static fpjit_status parse_repeat(parser *p, definition *d, int depth)
{
    int rounds = 0;
    if (depth == DEEPEST_REPEAT)
        return PARSE_FAIL(p, "repeats nest at most %d deep", DEEPEST_REPEAT);
    TRY(parse_count(p, "a number of rounds, up to 64", MOST_REPEATS, &rounds));
    TRY(expect_end(p));
    const char *body = p->statement_end;
    for (int round = 0; round < rounds; round++) {
        p->statement_end = body;
        TRY(parse_steps(p, d, depth + 1));
        if (!take_keyword(p, "end"))
            return expected(p, "'%name = ...', 'repeat N' or the repeat's 'end'");
        TRY(expect_end(p));
    }
    return FPJIT_OK;
}

/* Stops at the start of the first statement that is no step. */
static fpjit_status parse_steps(parser *p, definition *d, int depth)
{
    while (next_statement(p)) {
        if (p->steps > MOST_STEPS)
            return PARSE_FAIL(p, "with its repeats written out, the format is too long");
        if (take(p, '%'))
            TRY(parse_assignment(p, d));
        else if (take_keyword(p, "repeat"))
            TRY(parse_repeat(p, d, depth));
        else
            break;
    }
    return FPJIT_OK;
}

/* ---- The two graphs ---- */

static fpjit_status begin_graph(parser *p, fpjit_graph **graph, const char *word)
{
    if (*graph)
        return PARSE_FAIL(p, "the format already has its %s", word);
    p->names.graph = *graph = fpjit_graph_create();
    if (!*graph)
        return FAIL_MEMORY(p->error);
    (*graph)->most_nodes = MOST_DEFINITION_NODES;
    (*graph)->shares_nodes = true;
    p->names.values = NULL;
    p->names.value_count = 0;
    graph_add(*graph, (node){spec_f32, .op = OP_INPUT}, NULL);
    return check_graph(p);
}

static span name_of(const written_plane *plane)
{
    return (span){plane->name, strlen(plane->name)};
}

/* Both end at the start of the next statement. */
static fpjit_status parse_decoder(parser *p, definition *d)
{
    TRY(begin_graph(p, &d->decoder, "decode"));
    TRY(expect_end(p));
    for (int i = 0; i < d->plane_count; i++)
        bind_value(p, name_of(&d->planes[i]), read_plane(p, &d->planes[i], i));
    TRY(check_graph(p));
    TRY(parse_steps(p, d, 0));
    if (!take_keyword(p, "return"))
        return expected(p, "'%name = ...', 'repeat N' or 'return VALUE'");
    fpjit_value value = 0;
    TRY(parse_value(p, &value));
    value = graph_spread_like(d->decoder, value, THE_TENSOR);
    if (format_is_wide(&d->decoder->nodes[value].type.element))
        value = graph_cast(d->decoder, value, &spec_f32);
    d->form.nodes[FACTOR_VALUES] = value;
    TRY(check_graph(p));
    TRY(expect_end(p));
    next_statement(p);
    return FPJIT_OK;
}

static fpjit_status parse_encoder(parser *p, definition *d)
{
    TRY(begin_graph(p, &d->encoder, "encode"));
    span name = take(p, '%') ? take_letters(p) : (span){0};
    if (!name.length)
        return expected(p, "a name for the tensor, as in 'encode %x',");
    if (find_plane(d, name) >= 0)
        return PARSE_FAIL(p, "%%%.*s is a plane, so the tensor needs another name", SHOWN(name));
    TRY(expect_end(p));
    bind_value(p, name, single(p, THE_TENSOR));
    for (int i = 0; i < d->plane_count; i++)
        bind_value(p, name_of(&d->planes[i]), (term){0});
    return parse_steps(p, d, 0);
}

static extent holding_both(extent a, extent b)
{
    return (extent){least_common_multiple(a.rows, b.rows),
                    least_common_multiple(a.columns, b.columns)};
}

/* The least block that holds whole ones of all that the graph has. */
static extent unit_of(const fpjit_graph *graph, extent unit, bool counts_tensor)
{
    for (const node *n = graph->nodes + 1; n < graph->nodes + graph->count; n++) {
        extent block = n->op == OP_INDEX ? extent_product(n->grain, n->target.block) : n->grain;
        if (block.rows && (counts_tensor || n->op == OP_INDEX || !block_is_tensor(block)))
            unit = holding_both(unit, block);
    }
    return unit;
}

static fpjit_status finish(parser *p, definition *d, const char *const *places)
{
    if (!d->plane_count || !d->decoder)
        return PARSE_FAIL(p, "the format %s has no %s", d->name,
                          d->plane_count ? "decode" : "plane");
    for (int i = 0; i < d->plane_count && d->encoder; i++) {
        if (d->planes[i].assigned[0])
            continue;
        p->token = places[i];
        return PARSE_FAIL(p, "encode never assigns the plane %%%s", d->planes[i].name);
    }
    d->period = one_by_one;
    for (const node *n = d->decoder->nodes; n < d->decoder->nodes + d->decoder->count; n++)
        d->period = n->op == OP_INDEX
                        ? holding_both(d->period, extent_product(n->grain, n->target.block))
                        : d->period;
    d->decoder_unit = unit_of(d->decoder, one_by_one, false);
    d->encoder_unit = d->encoder ? unit_of(d->encoder, d->decoder_unit, true) : d->decoder_unit;
    for (fpjit_value v = 1; d->encoder && v < d->encoder->count; v++)
        d->is_stochastic = d->is_stochastic || node_is_stochastic(&d->encoder->nodes[v]);
    return definition_factor(d, &p->memory, p->error);
}

static fpjit_status parse_name(parser *p, definition *d)
{
    TRY(take_name(p, "the format's name", d->name));
    if (spec_name_is_built_in(d->name))
        return PARSE_FAIL(p, "%s is a built-in spec, so the format needs another name", d->name);
    return expect_end(p);
}

static fpjit_status parse_parts(parser *p, definition *d)
{
    const char *places[PARTS] = {0};
    TRY(parse_name(p, d));
    for (next_statement(p); !take_keyword(p, "end");) {
        bool is_plane = take_keyword(p, "plane");
        if (is_plane || take_keyword(p, "type")) {
            TRY(is_plane ? parse_plane(p, d, places) : parse_alias(p));
            next_statement(p);
        } else if (take_keyword(p, "decode")) {
            TRY(parse_decoder(p, d));
        } else if (take_keyword(p, "encode")) {
            TRY(parse_encoder(p, d));
        } else if (p->at == p->text + p->source.length) {
            return PARSE_FAIL(p, "the format %s has no 'end'", d->name);
        } else {
            return expected(p, d->encoder
                                   ? "'%name = ...', 'repeat N', 'decode' or 'end'"
                                   : "'plane NAME: SPEC', 'type', 'decode', 'encode %x' or 'end'");
        }
    }
    return finish(p, d, places);
}

/* ---- The text, by which a definition is known ---- */

/* From the present statement to the format's "end", after which the parser then stands. */
static text take_canonical(parser *p)
{
    text out = {.memory = &p->memory};
    int depth = 0;
    do {
        const char *start = p->at;
        span word = take_word(p);
        depth += span_is(word, "format") + span_is(word, "repeat") - span_is(word, "end");
        const char *end = depth ? p->statement_end : p->at;
        for (const char *separator = out.length ? "; " : ""; start < end; separator = " ") {
            size_t length = (size_t)min64((int64_t)strcspn(start, " "), end - start);
            text_append(&out, "%s%.*s", separator, (int)length, start);
            start += length + strspn(start + length, " ");
        }
    } while (depth > 0 && out.length < LONGEST_DEFINITION && next_statement(p));
    return out;
}

static const shipped_format *find_shipped(span name)
{
    for (const shipped_format *at = shipped_formats; at->name; at++)
        if (strlen(at->name) == name.length && strncasecmp(at->name, name.start, name.length) == 0)
            return at;
    return NULL;
}

static fpjit_status compare_with_shipped(parser *p)
{
    definition *d = p->result;
    d->is_shipped = next_statement(p) && strcmp(take_canonical(p).data, d->text) == 0;
    return FPJIT_OK;
}

static fpjit_status read_new(parser *p, text canonical)
{
    definition *d = p->unfinished = calloc(1, sizeof *d);
    if (d)
        d->text = strdup(canonical.data);
    if (!d || !d->text)
        return FAIL_MEMORY(p->error);
    d->shared = (interned){d->text, canonical.length, definition_destroy};
    scope outer = p->names;
    p->names = (scope){.format = d};
    p->steps = 0;
    take_word(p);
    TRY(parse_parts(p, d));
    p->names = outer;

    const shipped_format *twin = find_shipped((span){d->name, strlen(d->name)});
    if (!twin)
        return FPJIT_OK;
    parser other = {{twin->source, strlen(twin->source)}, .result = d};
    return parser_run(&other, compare_with_shipped, p->error);
}

fpjit_status parse_definition(parser *p, spec *written)
{
    const char *start = p->at, *first_end = p->statement_end;
    text canonical = take_canonical(p);
    if (canonical.length >= LONGEST_DEFINITION) {
        p->token = start;
        return PARSE_FAIL(p, "a format takes at most %d bytes, not counting comments and indents",
                          LONGEST_DEFINITION - 1);
    }
    spec *held = place_for_spec(p);
    *held = spec_f32;
    held->written = interned_find(canonical.data, canonical.length, definition_destroy);
    if (!held->written) {
        p->at = start;
        p->statement_end = first_end;
        TRY(read_new(p, canonical));
        held = place_for_spec(p);
        *held = spec_f32;
        held->written = intern(&p->unfinished->shared);
        p->unfinished = NULL;
    }
    *written = *held;
    return FPJIT_OK;
}

/* ---- As a spec ---- */

/* Past spaces and comments. */
static span first_word(const char *source, size_t length)
{
    const char *c = source, *end = source + length;
    for (bool in_comment = false; c < end; c++) {
        in_comment = *c == '#' || (in_comment && *c != '\n' && *c != '\r');
        if (!in_comment && (unsigned char)*c > ' ' && (unsigned char)*c < 0x80)
            break;
    }
    span word = {c, 0};
    for (; c < end && *c > ' ' && *c != ':' && *c != '#'; c++)
        word.length++;
    return word;
}

bool spec_text_is_definition(const char *source, size_t length)
{
    return span_is(first_word(source, length), "format");
}

bool spec_text_is_written(const char *source, size_t length)
{
    return spec_text_is_definition(source, length) || find_shipped(first_word(source, length));
}

static fpjit_status read_spec(parser *p)
{
    if (!next_statement(p) || !take_keyword(p, "format"))
        return expected(p, "'format' and a name");
    p->at = p->token;
    spec found;
    TRY(parse_definition(p, &found));
    const char *keys = p->at - strlen("end");
    if (take(p, ':'))
        TRY(spec_read_keys("end", keys, strlen(keys), &found, p->error));
    else
        TRY(expect_end(p));
    if (next_statement(p))
        return PARSE_FAIL(p, "a spec is one format, but more follows its 'end'");
    spec_hold(&found);
    *(spec *)p->result = found;
    return FPJIT_OK;
}

fpjit_status spec_define(const char *source, size_t length, spec *out, fpjit_error *error)
{
    fpjit_status status = parser_run(&(parser){{source, length}, .result = out}, read_spec, error);
    if (status == FPJIT_ERROR_GRAPH && error)
        error->status = FPJIT_ERROR_SPEC;
    return status == FPJIT_ERROR_GRAPH ? FPJIT_ERROR_SPEC : status;
}

fpjit_status spec_parse_written(const char *source, size_t length, spec *out, fpjit_error *error)
{
    span word = first_word(source, length);
    const shipped_format *shipped = find_shipped(word);
    if (!shipped)
        return spec_define(source, length, out, error);
    TRY(spec_define(shipped->source, strlen(shipped->source), out, error));
    return spec_read_keys(shipped->name, word.start, length - (size_t)(word.start - source), out,
                          error);
}

const char *fpjit_format_name(size_t index, const char **source)
{
    const shipped_format *at = shipped_formats;
    for (; at->name && index > 0; index--)
        at++;
    if (source)
        *source = at->source;
    return at->name;
}
