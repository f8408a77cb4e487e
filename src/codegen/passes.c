/* Questions about the passes that fusion found. */
#include "codegen/passes.h"

#include "base/numbers.h"

int storage_code_bits(const storage *s)
{
    return s->layout.unpacked ? container_bits(s->type.element.bits) : s->type.element.bits;
}

int storage_part_bits(const storage *s, part which)
{
    return which == PART_CODES ? storage_code_bits(s)
                               : container_bits(spec_part_format(&s->type, which).bits);
}

int passes_count_trips(const pass_list *p)
{
    int count = 0;
    for (int i = 0; i < p->count; i++)
        count += !p->items[i].is_on_grid;
    return count;
}

bool passes_allow_in_place(const pass_list *p, int input, int output)
{
    fpjit_value read = p->storages[input].value;
    int written = p->input_count + output;
    int writer = p->pass_of[p->storages[written].value];
    for (int i = writer + 1; i < p->count; i++)
        if (p->items[i].seen[read])
            return false;

    /* Each element must be read for its own position alone, and the old scales for one result. */
    const pass *writing = &p->items[writer];
    uint8_t seen = writing->seen[read];
    if (seen && p->storages[input].type.scaled && writing->result_count > 1)
        return false;
    for (int i = 0; i < writing->result_count; i++)
        if (writing->results[i].storage == written)
            seen &= (uint8_t)~(writing->results[i].flipped ? SEEN_FLIPPED : SEEN_PLAIN);
    return seen == 0;
}

int passes_find_product(const pass_list *p, size_t product)
{
    for (fpjit_value v = 1; v < p->graph->count; v++)
        for (int i = 0; i < p->count; i++)
            if (p->items[i].gemm == v && product-- == 0)
                return i;
    return -1;
}

int64_t pass_packing_block(const pass_list *p, int pass_index)
{
    const node *nodes = p->graph->nodes;
    fpjit_value a = nodes[p->items[pass_index].gemm].operands[GEMM_A];
    if (nodes[a].op != OP_CAST || !nodes[a].type.scaled || pass_finds_stored(p, a, pass_index))
        return 1;
    for (int which = PART_SCALES; which <= PART_ZEROS; which++) {
        fpjit_value grid = graph_peel(p->graph, nodes[a].operands[which]).value;
        if (grid && !pass_finds_stored(p, grid, pass_index))
            return nodes[a].type.block.columns;
    }
    return 1;
}

bool pass_reads_across(const pass_list *p, int pass_index, fpjit_value operand)
{
    fpjit_value value = operand;
    bool flipped = false;
    while (!pass_finds_stored(p, value, pass_index)) {
        const node *n = &p->graph->nodes[value];
        flipped = flipped != (n->op == OP_TRANSPOSE);
        value = n->operands[node_class(&p->graph->nodes[n->operands[0]]) == CLASS_SCALAR];
    }
    return flipped != p->storages[p->storage_of[value]].layout.flipped;
}

void passes_print(const pass_list *p, const gemm_schedule *schedules, text *out)
{
    const char **labels = graph_labels(p->graph, out->memory);
    int number = 0;
    for (int i = 0; i < p->count; i++) {
        const pass *at = &p->items[i];
        if (at->is_on_grid)
            text_append(out, "# then, on a grid alone,");
        else
            text_append(out, "# pass %d", ++number);
        if (at->gemm)
            text_append(out, ", on the product %%%s,", labels[at->gemm]);
        for (int r = 0; r < at->result_count; r++) {
            fpjit_value value = p->storages[at->results[r].storage].value;
            bool is_output = p->graph->nodes[value].op == OP_OUTPUT;
            text_append(out, "%s %s%s%s", r ? "," : " writes", is_output ? "the output " : "%",
                        labels[value], is_output ? "" : " to the workspace");
        }
        text_append(out, "\n");
        if (at->gemm)
            text_append(out, "#   by the schedule %s\n", schedule_spell(&schedules[i]).text);
    }
}
