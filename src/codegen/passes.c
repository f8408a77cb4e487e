/* Questions about the passes that fusion found. */
#include "codegen/passes.h"

#include "base/numbers.h"
#include "ir/definition.h"

int storage_code_bits(const storage *s)
{
    return storage_part_bits(s, PART_CODES);
}

int storage_part_bits(const storage *s, part which)
{
    int bits = spec_part_bits(&s->type, which);
    return s->layout.unpacked && which == PART_CODES ? container_bits(bits) : bits;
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
    if (p->storages[input].type.written || p->storages[written].type.written)
        return false;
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

peeled pass_find_codes(const pass_list *p, int pass_index, fpjit_value operand)
{
    peeled found = graph_peel(p->graph, operand);
    const node *n = &p->graph->nodes[found.value];
    if (n->op == OP_FACTORED) {
        peeled codes = graph_peel(p->graph, n->operands[FACTOR_CODES]);
        found = (peeled){codes.value, codes.flipped != found.flipped};
    }
    return pass_finds_stored(p, found.value, pass_index) ? found : (peeled){0};
}

bool pass_reads_across(const pass_list *p, int pass_index, fpjit_value operand)
{
    /* For each node: 0 if it reads no elements, and else 1 + whether it reads the first across. */
    uint8_t reads[MOST_EXPANDED_NODES];
    reads[0] = 0;
    for (fpjit_value v = 1; v <= operand; v++) {
        const node *n = &p->graph->nodes[v];
        reads[v] = pass_finds_stored(p, v, pass_index)
                       ? 1 + p->storages[p->storage_of[v]].layout.flipped
                       : 0;
        for (int i = n->op == OP_LOOKUP;
             i < graph_ops[n->op].operands && !reads[v] && n->op != OP_SPREAD; i++)
            reads[v] = reads[n->operands[i]];
        if (n->op == OP_FACTORED)
            reads[v] = reads[n->operands[FACTOR_VALUES]];
        if (n->op == OP_TRANSPOSE && reads[v] && !pass_finds_stored(p, v, pass_index))
            reads[v] = 3 - reads[v];
    }
    return reads[operand] == 2;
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
            const spec *type = &p->storages[at->results[r].storage].type;
            text_append(out, "%s ", r ? "," : " writes");
            if (type->written)
                text_append(out, "%s of ", spec_part_name(type, at->results[r].which));
            text_append(out, "%s%s%s", is_output ? "the output " : "%", labels[value],
                        is_output ? "" : " to the workspace");
        }
        text_append(out, "\n");
        if (at->gemm)
            text_append(out, "#   by the schedule %s\n", schedule_spell(&schedules[i]).text);
    }
}
