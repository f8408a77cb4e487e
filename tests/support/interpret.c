/* A whole graph on the reference. */
#include "support/support.h"

typedef struct step {
    const trial *t;
    matrix *values;
    fpjit_value value;
} step;

static void take_step(void *argument, arena *memory)
{
    const step *s = argument;
    node n = s->t->graph->nodes[s->value];
    if (n.op == OP_PARAMETER)
        n.number = bits_of_float(s->t->parameters[n.number]);
    matrix made = n.op == OP_INPUT ? s->t->inputs[n.number]
                                   : interpret_node(s->t->graph, &n, s->values, s->t->seed, memory);
    s->values[s->value] = matrix_copy(&made);
}

verdict interpret(const trial *t, const matrix *products, matrix *values)
{
    for (fpjit_value v = 1; v < t->graph->count; v++) {
        const node *n = &t->graph->nodes[v];
        if (n->op != OP_GEMM) {
            with_arena(take_step, &(step){t, values, v});
            continue;
        }
        CHECK((accumulator_is_defined(&n->accumulator) ? check_modelled_product : check_product)(
            n, values, products, t->seed));
        values[v] = matrix_copy(products++);
    }
    return NULL;
}
