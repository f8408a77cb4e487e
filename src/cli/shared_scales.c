/* Tensor scales for compressed-tensors. Servers fuse layers such as q, k and v, which must then
 * have one. It is a power of two, so that dividing by its reciprocal gives the very same values. */
#include "cli/rewrite.h"

#include <math.h>

static json_t *group_of(const named_tensor *t)
{
    json_t *fused = fused_layer_of(t->name);
    return fused ? fused : json_string(t->name);
}

static bool own_tensor_scale(invocation *call, rewrite *c, size_t item, float *scale)
{
    named_tensor *t = c->items[item].source;
    fpjit_graph *graph = fpjit_graph_create();
    fpjit_value x = fpjit_graph_input(graph, "x", t->view.spec);
    fpjit_graph_output(graph, "t", fpjit_graph_tensor_scale(graph, x, c->results[item].spec));
    fpjit_tensor y = matrix_at(scale, 1, 1, 32);
    y.spec = c->f32;
    fpjit_kernel *kernel = NULL;
    fpjit_prepare_options hints = {sizeof hints, .inputs = &t->view, .input_count = 1};
    fpjit_arguments arguments = {sizeof arguments, &t->view, &y, 1, 1};
    bool done = load_input(call, &c->input, t) &&
                !fpjit_prepare(call->context, graph, &hints, &kernel, &call->error) &&
                !fpjit_call(call->context, kernel, &arguments, &call->error);
    tensor_file_unload(&c->input, t);
    fpjit_kernel_free(kernel);
    fpjit_graph_free(graph);
    return done || REFUSE_IN(&call->error, "tensor '%s'", t->name);
}

/* A group's entry is its largest scale, or the one that all its weights have already. */
static bool add_to_group(invocation *call, rewrite *c, size_t item, json_t *largest, json_t *kept)
{
    named_tensor *t = c->items[item].source;
    json_t *key = group_of(t);
    float scale = 0, held = 0;
    bool is_alike = t->is_quantized && tensor_decodes_like(t, c->results[item].spec);
    bool done = (key || REFUSE_MEMORY(&call->error)) && own_tensor_scale(call, c, item, &scale) &&
                (!is_alike || (load_input(call, &c->input, t) &&
                               memcpy(&held, t->view.tensor_scale.data, sizeof held)));
    tensor_file_unload(&c->input, t);
    const char *name = json_string_value(key);
    if (done) {
        const json_t *before = json_object_get(kept, name);
        bool agrees = is_alike && isnormal(held) && (!before || json_real_value(before) == held);
        json_object_set_new(kept, name, agrees ? json_real(held) : json_null());
        json_object_set_new(
            largest, name, json_real(fmax(scale, json_real_value(json_object_get(largest, name)))));
    }
    json_decref(key);
    return done;
}

bool share_tensor_scales(invocation *call, rewrite *c)
{
    json_t *largest = json_object(), *kept = json_object();
    bool done = (c->f32 = call_spec(call, "f32", NULL));
    for (size_t i = 0; done && i < c->count; i++)
        if (c->items[i].is_cast && shares_tensor_scale(&c->to, c->results[i].spec))
            done = add_to_group(call, c, i, largest, kept);
    for (size_t i = 0; done && i < c->count; i++) {
        rewrite_item *item = &c->items[i];
        if (!item->is_cast || !shares_tensor_scale(&c->to, c->results[i].spec))
            continue;
        json_t *key = group_of(item->source);
        const char *name = key ? json_string_value(key) : "";
        int exponent = 0;
        double fraction = frexp(json_real_value(json_object_get(largest, name)), &exponent);
        item->tensor_scale = (float)ldexp(fraction > 0.5 ? 1 : 0.5, exponent);
        item->keeps_codes = json_is_real(json_object_get(kept, name));
        json_decref(key);
    }
    json_decref(largest);
    json_decref(kept);
    return json_had_memory(done, &call->error);
}
