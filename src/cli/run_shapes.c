/* A program sees matrices. An output gets back the leading dimensions of the inputs whose rows it
 * has: those that make its rows grow when theirs do. */
#include "cli/run.h"

enum { MOST_TRIED = 16 };

typedef struct shape_probe {
    const fpjit_kernel *kernel;
    const run_ports *inputs;
    fpjit_arguments arguments;
    size_t output;
    int64_t rows;
} shape_probe;

/* The set has a bit for each input with the output's rows. All past MOST_TRIED share the last. */
static const shape *grow_inputs(const shape_probe *p, uint32_t set, int64_t rows)
{
    const shape *deepest = NULL;
    for (size_t i = 0, bit = 0; i < p->inputs->count; i++) {
        const named_tensor *t = &p->inputs->ports[i].tensor;
        if (t->view.rows != p->rows)
            continue;
        if (set >> bit & 1) {
            p->inputs->views[i].rows = rows;
            deepest = deepest && deepest->rank >= t->shape.rank ? deepest : &t->shape;
        }
        bit += bit + 1 < MOST_TRIED;
    }
    return deepest;
}

/* NULL if its rows are no input's. The first set that works lies within every other. */
static const shape *source_of_rows(const shape_probe *p)
{
    /* Any rotation divides the second. */
    int64_t grown = p->rows ? 2 * p->rows : 8192;
    for (uint32_t set = 1; set < 1U << MOST_TRIED; set++) {
        const shape *deepest = grow_inputs(p, set, grown);
        int64_t rows = 0, columns = 0;
        fpjit_status status =
            fpjit_kernel_output_shape(p->kernel, &p->arguments, p->output, &rows, &columns, NULL);
        grow_inputs(p, set, p->rows);
        if (!deepest || (status == FPJIT_OK && rows == grown))
            return deepest;
    }
    return NULL;
}

bool outputs_shape(invocation *call, const fpjit_kernel *kernel, const run_ports *inputs,
                   run_ports *outputs)
{
    shape_probe p = {
        kernel, inputs, {sizeof p.arguments, inputs->views, .input_count = inputs->count}};
    for (; p.output < outputs->count; p.output++) {
        int64_t columns = 0;
        if (fpjit_kernel_output_shape(kernel, &p.arguments, p.output, &p.rows, &columns,
                                      &call->error) != FPJIT_OK)
            return false;
        const shape *source = source_of_rows(&p);
        shape *s = &outputs->ports[p.output].tensor.shape;
        *s = source && (source->rank > 0 || columns == 1) ? *source : (shape){2, {p.rows}};
        if (s->rank > 0)
            s->sizes[s->rank - 1] = columns;
    }
    return true;
}
