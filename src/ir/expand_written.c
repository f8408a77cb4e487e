/* Writes out a format's encoder and decoder where a graph uses them. */
#include "ir/expander.h"

static fpjit_value turned(fpjit_graph *graph, fpjit_value x, const spec *type)
{
    return type->is_turned ? fpjit_graph_transpose(graph, x) : x;
}

static fpjit_value look_up(fpjit_graph *graph, const written_tensor *t, int plane, node n)
{
    if (t->planes[plane])
        return graph_add(graph, n, NULL);
    whole_range index = graph->nodes[n.operands[1]].whole;
    fpjit_value entry =
        index.least == index.most && graph_is_open(graph)
            ? graph_spread_like(graph, t->entries[plane][index.least], n.operands[1])
            : graph_look_up(graph, t->entries[plane], t->format->planes[plane].entries,
                            n.operands[1]);
    return graph_cast(graph, entry, &spec_f32);
}

/* Returns what each of its nodes became. */
static fpjit_value *write_out(fpjit_graph *graph, const fpjit_graph *body, const written_tensor *t,
                              arena *memory)
{
    fpjit_value *made = ARENA_NEW(memory, fpjit_value, body->count);
    made[THE_TENSOR] = t->domain;
    for (fpjit_value v = THE_TENSOR + 1; v < body->count && graph_is_open(graph); v++) {
        const node *own = &body->nodes[v];
        node n = *own;
        n.like = made[n.like];
        for (int i = 0; i < MOST_OPERANDS; i++)
            n.operands[i] = made[n.operands[i]];
        made[v] = n.op == OP_PLANE ? t->planes[n.number]
                  : n.op == OP_LOOKUP
                      ? look_up(graph, t, (int)body->nodes[own->operands[0]].number, n)
                      : expand_plain(graph, n);
    }
    return made;
}

static written_tensor *begin(fpjit_graph *graph, fpjit_value x, const spec *type, arena *memory)
{
    written_tensor *t = ARENA_NEW(memory, written_tensor, 1);
    t->format = type->written;
    t->domain = turned(graph, x, type);
    return t;
}

static fpjit_value add_plane(fpjit_graph *graph, graph_op op, const spec *type, part which,
                             fpjit_value like)
{
    extent entries = spec_part_entries(type, which);
    node n = {{.element = spec_part_format(type, which)},
              {.block = spec_part_block(type, which)},
              op,
              .number = which,
              .entries = {(uint16_t)entries.rows, (uint16_t)entries.columns},
              .like = like};
    return graph_add(graph, n, NULL);
}

written_tensor *written_read(fpjit_graph *graph, fpjit_value input, const spec *type, arena *memory)
{
    written_tensor *t = begin(graph, input, type, memory);
    t->is_stored = true;
    for (part which = 0; (int)which < t->format->plane_count; which++)
        t->planes[which] = turned(graph, add_plane(graph, OP_PLANE, type, which, input), type);
    t->steps = write_out(graph, t->format->decoder, t, memory);
    return t;
}

written_tensor *written_encode(fpjit_graph *graph, fpjit_value x, const spec *type, arena *memory)
{
    written_tensor *t = begin(graph, graph_cast(graph, x, &spec_f32), type, memory);
    const fpjit_value *made = write_out(graph, t->format->encoder, t, memory);
    for (int i = 0; i < t->format->plane_count; i++) {
        const written_plane *plane = &t->format->planes[i];
        for (int k = 0; k < plane->entries; k++)
            t->entries[i][k] = made[plane->assigned[k]];
        t->planes[i] = plane->entries == 1 ? t->entries[i][0] : 0;
    }
    t->steps = write_out(graph, t->format->decoder, t, memory);
    return t;
}

fpjit_value written_values(fpjit_graph *graph, const written_tensor *t, const spec *type)
{
    node n = {spec_f32, .op = OP_CAST, .number = t->is_stored ? 0 : CAST_HAS_RULE};
    n.operands[0] = turned(graph, t->steps[t->format->form.nodes[FACTOR_VALUES]], type);
    n.type.rotation = type->rotation;
    n.type.rotates_down = type->rotates_down;
    return graph_add(graph, n, NULL);
}

fpjit_value written_quotients(fpjit_graph *graph, const written_tensor *t, const spec *type)
{
    const factoring *form = &t->format->form;
    fpjit_value x = t->domain;
    if (form->offsets)
        x = APPLY(graph, OP_SUB, x, t->steps[form->offsets]);
    if (form->found.scaled)
        x = APPLY(graph, OP_DIV, x, t->steps[form->nodes[FACTOR_SCALES]]);
    return turned(graph, x, type);
}

static fpjit_value kept(fpjit_graph *graph, fpjit_value value, fpjit_value like)
{
    return graph_add(
        graph, (node){graph->nodes[value].type, .op = OP_KEEP, .operands = {value}, .like = like},
        NULL);
}

/* The entries wait in the workspace, and a pass on the plane itself puts them side by side. */
static fpjit_value join_tables(fpjit_graph *graph, const written_tensor *t, part which)
{
    spec upright = {.written = t->format};
    const written_plane *plane = &t->format->planes[which];
    fpjit_value like = add_plane(graph, OP_GRID, &upright, which, t->domain),
                entries[LARGEST_PLANE_TABLE];
    for (int k = 0; k < plane->entries; k++)
        entries[k] = graph_spread(graph, kept(graph, t->entries[which][k], t->domain), like,
                                  (extent){1, plane->entries});
    fpjit_value joined = graph_look_up(graph, entries, plane->entries,
                                       fpjit_graph_index(graph, like, 1, plane->entries));
    return graph_cast(graph, joined, &(spec){.element = plane->format});
}

fpjit_value written_operand(fpjit_graph *graph, const written_tensor *t, const spec *type,
                            const accumulator *model, arena *memory)
{
    const factoring *form = &t->format->form;
    const fpjit_value *steps = t->steps;
    if (!t->is_stored) {
        written_tensor stored = *t;
        for (part which = 0; (int)which < t->format->plane_count; which++) {
            fpjit_value plane = t->planes[which] ? t->planes[which] : join_tables(graph, t, which);
            stored.planes[which] = kept(graph, plane, t->planes[which] ? t->domain : plane);
        }
        steps = write_out(graph, t->format->decoder, &stored, memory);
    }
    bool is_factored = spec_equal(&form->type, &form->found) && !accumulator_is_defined(model);
    node n = {is_factored ? form->type : spec_f32,
              {.written = t->format},
              OP_FACTORED,
              .number = is_factored && form->codes_are_elements};
    for (factor i = is_factored ? 0 : FACTOR_VALUES; i < FACTORS; i++)
        n.operands[i] = steps[form->nodes[i]];
    if (!is_factored)
        n.operands[FACTOR_ELEMENTS] = n.operands[FACTOR_VALUES];
    return turned(graph, graph_add(graph, n, NULL), type);
}

/* Neighbouring blocks of a packed grid may belong to different threads, which must not share a
 * byte. So such a grid waits in the workspace for a pass of its own. */
void written_store(fpjit_graph *graph, const written_tensor *t, const spec *type, uint32_t output)
{
    for (part which = 0; (int)which < t->format->plane_count; which++) {
        const written_plane *plane = &t->format->planes[which];
        fpjit_value value = t->planes[which] ? t->planes[which] : join_tables(graph, t, which);
        bool is_grid =
            !t->is_stored && plane->entries == 1 && !extent_equal(plane->block, one_by_one);
        bool is_packed =
            plane->format.bits != 8 && plane->format.bits != 16 && plane->format.bits != 32;
        value = turned(graph, is_grid && is_packed ? kept(graph, value, t->domain) : value, type);
        node n = {graph->nodes[value].type, .op = OP_WRITE, .operands = {value},
                  .number = output * PARTS + which,
                  .like = is_grid && !is_packed ? turned(graph, t->domain, type) : value};
        graph_add(graph, n, NULL);
    }
}
