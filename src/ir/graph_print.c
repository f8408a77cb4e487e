/* The graph as IR text. Transposes and constants that have no name are written in place. */
#include "ir/graph.h"

#include "base/numbers.h"
#include "ir/definition.h"
#include "ir/number_text.h"

const char **graph_labels(const fpjit_graph *graph, arena *memory)
{
    const char **labels = ARENA_NEW(memory, const char *, graph->count);
    unsigned number = 0;
    for (fpjit_value v = 0; v < graph->count; v++) {
        const node *n = &graph->nodes[v];
        labels[v] = n->name;
        if (n->name[0] || n->op == OP_TRANSPOSE || n->op == OP_CONSTANT)
            continue;
        do
            labels[v] = text_format(memory, "%u", number++);
        while (graph_find(graph, labels[v], false));
    }
    return labels;
}

typedef struct printer {
    const fpjit_graph *graph;
    const char **labels;
    text *out;
} printer;

static number_text spell_constant(const node *n)
{
    return wide_number_spell(double_of_bits(n->wide_number));
}

static void print_operand(const printer *p, const char *before, fpjit_value value)
{
    text_append(p->out, "%s", before);
    int transposes = 0;
    for (; !p->labels[value][0] && p->graph->nodes[value].op == OP_TRANSPOSE; transposes++)
        value = p->graph->nodes[value].operands[0];
    if (p->labels[value][0])
        text_append(p->out, "%%%s", p->labels[value]);
    else
        text_append(p->out, "%s", spell_constant(&p->graph->nodes[value]).text);
    for (; transposes > 0; transposes--)
        text_append(p->out, ".T");
}

static void print_gemm(const printer *p, const node *n)
{
    for (int i = GEMM_ALPHA; i < GEMM_OPERANDS; i++) {
        if (!n->operands[i])
            continue;
        text_append(p->out, ", %s", gemm_operand_words[i]);
        print_operand(p, "=", n->operands[i]);
    }
    spec_text model = accumulator_spell(&n->accumulator);
    if (n->accumulator.kind != ACCUMULATE_DEFAULT)
        text_append(p->out, strchr(model.text, ':') ? ", acc=(%s)" : ", acc=%s", model.text);
    if (n->accumulator.promote)
        text_append(p->out, ", promote=%d", n->accumulator.promote);
    if (!spec_equal(&n->type, &spec_f32))
        text_append(p->out, " to %s", spec_spell(&n->type).text);
}

static void print_for_spec(const printer *p, const node *n)
{
    text_append(p->out, " %s %s", n->op == OP_CAST ? "to" : "for",
                spec_spell(n->op == OP_CAST ? &n->type : &n->target).text);
    const char *before = " with ";
    for (int which = PART_SCALES; which < CAST_OPERANDS; which++) {
        if (!n->operands[which])
            continue;
        text_append(p->out, "%s%s", before, part_words[which] ? part_words[which] : "");
        print_operand(p, part_words[which] ? "=" : "", n->operands[which]);
        before = ", ";
    }
}

static void print_node(const printer *p, const node *n, const char *label)
{
    if (n->op != OP_OUTPUT)
        text_append(p->out, "%%%s = ", label);
    text_append(p->out, "%s", graph_ops[n->op].word);
    for (int i = 0; i < graph_ops[n->op].operands; i++)
        print_operand(p, i ? ", " : " ", n->operands[i]);
    if (n->like)
        print_operand(p, n->operands[0] ? ", " : " ", n->like);

    switch (node_class(n)) {
    case CLASS_TRANSPOSE:
    case CLASS_MADE:
        break;
    case CLASS_INPUT:
        text_append(p->out, " %s", spec_spell(&n->type).text);
        if (n->target.block.rows)
            text_append(p->out, " per %s", block_spell(n->target.block).text);
        break;
    case CLASS_OUTPUT:
        if (strcmp(label, p->labels[n->operands[0]]) != 0)
            text_append(p->out, " as %s", label);
        break;
    case CLASS_SCALAR:
        if (n->op == OP_CONSTANT)
            text_append(p->out, " %s", spell_constant(n).text);
        break;
    case CLASS_CAST:
        print_for_spec(p, n);
        break;
    case CLASS_ELEMENTWISE:
        if (n->op == OP_BITS)
            text_append(p->out, " to %s", spec_spell(&n->type).text);
        break;
    case CLASS_SPREAD:
    case CLASS_REDUCTION:
        if (node_chooses_part(n))
            print_for_spec(p, n);
        else
            text_append(p->out, " over %s", block_spell(n->target.block).text);
        break;
    case CLASS_GEMM:
        print_gemm(p, n);
        break;
    }
    text_append(p->out, "\n");
}

/* A name means the last format that was defined with it, or else the one that ships. */
static void print_definition(const printer *p, const node *n)
{
    const definition *own = n->type.written;
    if (!own || (n->op != OP_INPUT && n->op != OP_CAST))
        return;
    for (const node *earlier = n - 1; earlier > p->graph->nodes; earlier--) {
        const definition *known =
            earlier->op == OP_INPUT || earlier->op == OP_CAST ? earlier->type.written : NULL;
        if (known && strcmp(known->name, own->name) == 0) {
            text_append(p->out, "%s%s", known == own ? "" : own->text, known == own ? "" : "\n");
            return;
        }
    }
    if (!own->is_shipped)
        text_append(p->out, "%s\n", own->text);
}

void graph_print(const fpjit_graph *graph, text *out)
{
    printer p = {graph, graph_labels(graph, out->memory), out};
    for (fpjit_value v = 1; v < graph->count; v++) {
        print_definition(&p, &graph->nodes[v]);
        if (p.labels[v][0])
            print_node(&p, &graph->nodes[v], p.labels[v]);
    }
}

typedef struct print_job {
    const fpjit_graph *graph;
    arena memory;
    char **result;
} print_job;

static fpjit_status print_guarded(void *argument, fpjit_error *error)
{
    print_job *job = argument;
    text out = {.memory = &job->memory};
    graph_print(job->graph, &out);
    return text_export(out.data, out.length, job->result, error);
}

fpjit_status fpjit_graph_print(const fpjit_graph *graph, char **text_out, fpjit_error *error)
{
    REQUIRE(text_out, error);
    *text_out = NULL;
    TRY(fpjit_graph_check(graph, error));
    print_job job = {.graph = graph, .result = text_out};
    fpjit_status status = arena_guard(print_guarded, &job, error);
    arena_free(&job.memory);
    return status;
}
