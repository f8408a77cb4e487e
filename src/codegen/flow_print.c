/* Flows, for people to read. */
#include "codegen/flow.h"

static void print_plane(const pass_list *passes, plane_use use, text *out)
{
    if (use.plane < PLANE_STORAGES) {
        text_append(out, use.plane == PLANE_GEMM ? " totals or a panel" : " a panel's scales");
    } else {
        const storage *s = &passes->storages[storage_of_plane(use.plane)];
        text_append(out, " %s of %%%s",
                    s->holds_keys ? "keys" : spec_part_name(&s->type, part_of_plane(use.plane)),
                    graph_labels(passes->graph, out->memory)[s->value]);
    }
    text_append(out, ", %d bits%s,", use.bits, use.crosses_memory ? ", transposed" : "");
}

void flow_print(const flow *f, text *out)
{
    static const char *const words[] = {
        [FLOW_LOAD] = "load",    [FLOW_MAP] = "map",       [FLOW_REDUCE] = "reduce",
        [FLOW_MERGE] = "merge",  [FLOW_ROTATE] = "rotate", [FLOW_STORE] = "store",
        [FLOW_ADD_UP] = "add up"};
    if (!f)
        return;
    text_append(out, "flow %s\n", f->purpose);
    for (const flow_op *op = f->ops; op < f->ops + f->op_count; op++) {
        text_append(out, "  %d: %s", (int)(op - f->ops), words[op->kind]);
        if (flow_op_has_plane(op))
            print_plane(f->context->passes, op->use, out);
        if (op->combines == BY_PAIRS || op->entries.rows)
            text_append(out, op->entries.rows ? " as tables" : " by pairs");
        text_append(out, " in blocks of %s", block_spell(op->block).text);
        for (const flow_value *v = op->inputs; v && v < op->inputs + op->input_count; v++)
            text_append(out, v->result ? "%s %d.%d" : "%s %d", v == op->inputs ? ", from" : ",",
                        v->op, v->result);
        text_append(out, "\n");
        if (op->body)
            lanes_print(op->body, out);
    }
}

void flow_print_lanes(const char *purpose, const lane_program *body, text *out)
{
    if (!body)
        return;
    text_append(out, "lanes %s\n", purpose);
    lanes_print(body, out);
}
