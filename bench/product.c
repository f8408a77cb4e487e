#include "product.h"

#include "ir/definition.h"

#include <stdio.h>
#include <stdlib.h>

enum { COLD_BYTES = 256 << 20 };
const uint64_t product_seed = 7;

copies copies_create(fpjit_tensor tensor, bool is_cold)
{
    copies all = {.count = is_cold ? (int)divide_up(COLD_BYTES, (int64_t)tensor.codes.bytes) : 1};
    all.tensors = must_allocate((size_t)all.count, sizeof *all.tensors);
    all.tensors[0] = tensor;
    fpjit_error error;
    for (int i = 1; i < all.count; i++)
        insist_ok(fpjit_tensor_clone(tensor.device, &all.tensors[i], sizeof all.tensors[i], &tensor,
                                     NULL, &error),
                  &error);
    return all;
}

void copies_free(copies *all)
{
    for (int i = 0; i < all->count; i++)
        fpjit_tensor_free(&all->tensors[i]);
    free(all->tensors);
}

static fpjit_tensor make_operand(fpjit_context *context, const char *written, extent shape)
{
    const char *suffix = strstr(written, ".T");
    char *bare = strndup(written, suffix ? (size_t)(suffix - written) : strlen(written));
    shape = extent_flipped(shape, suffix);
    fpjit_tensor made = random_tensor(context, bare, shape.rows, shape.columns);
    made.transposed = suffix;
    free(bare);
    return made;
}

static fpjit_graph *make_graph(const product_kind *kind, const fpjit_tensor inputs[2])
{
    spec a = tensor_type(&inputs[0]), b = tensor_type(&inputs[1]);
    char cast[100] = "", program[3 * SPEC_TEXT_BYTES];
    if (kind->quantized_a)
        snprintf(cast, sizeof cast, "%%q = cast %%a to %s\n", kind->quantized_a);
    snprintf(program, sizeof program,
             "%s\n%%a = input %s\n%%b = input %s\n%s%%c = gemm %s, %%b%s%s\noutput %%c",
             b.written && !b.written->is_shipped ? b.written->text : "", spec_spell(&a).text,
             spec_spell(&b).text, cast, kind->quantized_a ? "%q" : "%a", kind->keys ? ", " : "",
             kind->keys ? kind->keys : "");
    return must_parse_graph(program);
}

product product_create(fpjit_context *context, const product_kind *kind, product_size size)
{
    product p = {context, .c = blank_tensor("f32", size.m, size.n)};
    p.inputs[0] = make_operand(context, kind->a, (extent){size.m, size.k});
    p.inputs[1] = make_operand(context, kind->b, (extent){size.k, size.n});
    p.b = copies_create(p.inputs[1], size.is_cold);
    p.graph = make_graph(kind, p.inputs);
    return p;
}

product product_prepack(const product *p, bool is_cold)
{
    product made = *p;
    fpjit_prepacked *prepacked = NULL;
    fpjit_tensor seen;
    fpjit_error error;
    insist_ok(fpjit_prepack(p->context, &p->inputs[1], NULL, &prepacked, &error), &error);
    insist_ok(fpjit_prepacked_tensor(prepacked, &seen, sizeof seen, &error), &error);
    insist_ok(fpjit_tensor_clone(seen.device, &made.inputs[1], sizeof made.inputs[1], &seen, NULL,
                                 &error),
              &error);
    made.inputs[1].spec = spec_handle(&seen.spec->value);
    fpjit_prepacked_free(prepacked);
    made.b = copies_create(made.inputs[1], is_cold);
    made.c = blank_tensor("f32", p->c.rows, p->c.columns);
    return made;
}

void product_free_prepacked(product *p)
{
    fpjit_tensor_free(&p->c);
    copies_free(&p->b);
}

void product_free(product *p)
{
    fpjit_graph_free(p->graph);
    fpjit_tensor_free(&p->inputs[0]);
    fpjit_tensor_free(&p->c);
    copies_free(&p->b);
}

fpjit_prepare_options product_options(const product *p)
{
    return (fpjit_prepare_options){.size = sizeof(fpjit_prepare_options),
                                   .inputs = p->inputs,
                                   .outputs = &p->c,
                                   .input_count = 2,
                                   .output_count = 1};
}

product_entry product_prepare(const product *p, const char *schedule)
{
    product_entry entry = {p};
    fpjit_prepare_options options = product_options(p);
    options.schedule = schedule;
    fpjit_error error;
    insist_ok(fpjit_prepare(p->context, p->graph, &options, &entry.kernel, &error), &error);
    return entry;
}

void product_run(void *entry)
{
    const product_entry *e = entry;
    const product *p = e->work;
    fpjit_error error;
    for (int i = 0; i < p->b.count; i++) {
        fpjit_tensor inputs[] = {p->inputs[0], p->b.tensors[i]};
        fpjit_arguments arguments = {sizeof arguments, inputs, &p->c, 2, 1, .seed = &product_seed};
        insist_ok(fpjit_call(p->context, e->kernel, &arguments, &error), &error);
    }
}

void product_check(const product *p, const fpjit_tensor *c, const char *label)
{
    placed parts[] = {{p->inputs[0]}, {p->inputs[1]}, {*c}};
    parts[0].tensor.rows = parts[2].tensor.rows = 1;
    parts[1].tensor.rows = parts[2].tensor.columns = 64;
    matrix values[] = {
        [1] = placed_read(&parts[0]), placed_read(&parts[1]), placed_read(&parts[2])};
    const node *cast = &p->graph->nodes[p->graph->nodes[p->graph->count - 2].operands[GEMM_A]];
    if (cast->op == OP_CAST) {
        double *row = matrix_values(&values[1], false);
        matrix_free(&values[1]);
        values[1] = matrix_quantize(row, values[1].shape, &cast->type, 0);
        free(row);
    }
    insist(
        check_product(&(node){spec_f32, .op = OP_GEMM, .operands = {1, 2}}, values, &values[3], 0),
        label);
    for (size_t i = 0; i < COUNT_OF(values); i++)
        matrix_free(&values[i]);
}
