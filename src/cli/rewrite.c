#include "cli/rewrite.h"

#include <stdlib.h>
#include <string.h>

static void print_notice(void *unused, const char *message)
{
    (void)unused;
    print_note("%s", message);
}

bool read_destination(invocation *call, const tensor_file *input, destination *to)
{
    const char *size = option_value(call, "shard-size"),
               *rounding = option_value(call, "activations");
    double megabytes = 0;
    if (size && !(parse_number(call, size, &megabytes) && megabytes >= 1e-6 && megabytes < 1e12))
        return MISUSE(call, "--shard-size takes a positive number of megabytes, not '%.80s'", size);
    if (rounding && strcmp(rounding, "none") != 0) {
        const fpjit_spec *spec = call_spec(call, rounding, NULL);
        if (!spec)
            return false;
        rounding = fpjit_spec_text(spec);
    }
    *to = (destination){call->operands[1],
                        option_value(call, "layout"),
                        input,
                        input->metadata,
                        rounding,
                        .shard_bytes = (uint64_t)(megabytes * 1e6),
                        .context = call_context(call),
                        print_notice};
    return to->context && destination_settle(to, &call->error);
}

static bool add_item(invocation *call, rewrite *c, named_tensor *t)
{
    if (destination_drops(&c->to, t))
        return true;
    if (t->foreign == FOREIGN_CODES && selection_verdict(&c->chosen, t) != KEPT_BY_USER) {
        if (!check_decodable(t, &call->error)) {
            error_advise(&call->error, ". --keep copies it unchanged");
            return REFUSE_IN(&call->error, "tensor '%s'", t->name);
        }
        c->foreign_codes = c->foreign_codes ? c->foreign_codes : t;
    }
    c->items[c->count] = (rewrite_item){t};
    c->results[c->count] = result_as_it_is(t);
    c->count++;
    c->values_total += (uint64_t)(t->view.rows * t->view.columns);
    return true;
}

bool rewrite_open(invocation *call, rewrite *c, output_kind kind, const char *only)
{
    c->chosen = (selection){option_values(call, "tensors"), option_values(call, "also"),
                            option_values(call, "keep")};
    if (!open_input(call, call->operands[0], call->operands[1], kind, &c->input))
        return false;
    if (!read_destination(call, &c->input, &c->to) ||
        ((kind == OUTPUT_QUANTIZED || c->to.container == INTO_FOLDER) &&
         !roles_assign(&c->input, &call->error)))
        return false;
    if (only && (c->to.container == INTO_FOLDER || c->to.container == INTO_GGUF))
        return MISUSE(call, "--tensor needs an output that ends in .npy or .safetensors");
    if (!selection_check(&c->chosen, &c->input, &call->error))
        return REFUSE_IN(&call->error, "%s", c->input.path);
    if (only && !tensor_file_find(&c->input, only))
        return REFUSE(&call->error, "%s has no tensor named '%.120s'", c->input.path, only);

    c->items = calloc(c->input.count + 1, sizeof *c->items);
    c->results = calloc(c->input.count + 1, sizeof *c->results);
    if (!c->items || !c->results)
        return REFUSE_MEMORY(&call->error);
    for (named_tensor *t = c->input.tensors; t < c->input.tensors + c->input.count; t++)
        if ((!only || strcmp(t->name, only) == 0) && !add_item(call, c, t))
            return false;
    return call_worker(call) != NULL;
}

void rewrite_cast(rewrite *c, size_t item, fpjit_spec *to, bool is_quantized)
{
    const named_tensor *t = c->items[item].source;
    if (!tensor_is_real(t) || t->foreign)
        return;
    if (!t->is_quantized && t->dtype && t->dtype->bits <= 8 && !c->has_noted_bare_codes) {
        print_note("'%.200s' is %s with no scales in this file, so it and any like it are read as "
                   "they are",
                   t->name, t->dtype->name);
        c->has_noted_bare_codes = true;
    }
    c->items[item].is_cast = true;
    c->results[item].spec = to;
    c->results[item].parts = 0;
    c->results[item].storage = NULL;
    c->results[item].columns = t->columns;
    c->results[item].is_quantized = is_quantized;
}

bool rewrite_check_foreign(invocation *call, const rewrite *c, bool has_other_work)
{
    const named_tensor *t = c->foreign_codes;
    if (t && !has_other_work)
        return REFUSE(&call->error,
                      "%.100s is quantized by another tool, and no config beside it says how: "
                      "'%.100s' holds %s codes beside '%.100s'. Give its model's folder",
                      c->input.path, t->name, t->dtype->name, t->partner);
    if (t)
        print_note("'%.200s' holds another tool's codes, so its layer is copied unchanged, as are "
                   "any like it",
                   t->name);
    return true;
}

bool rewrite_create(invocation *call, rewrite *c)
{
    if (c->to.container == INTO_NPY && c->count != 1)
        return REFUSE(&call->error,
                      "a .npy file holds one tensor, and %s has %zu; choose one with --tensor NAME",
                      c->input.path, c->count);
    return writer_open(&c->writer, &c->to, c->results, c->count, &call->error);
}

bool rewrite_write(invocation *call, rewrite *c, size_t item, const uint64_t *seed)
{
    rewrite_item *own = &c->items[item];
    if (!writer_begin(&c->writer, item, &call->error) ||
        (own->is_cast && !load_input(call, &c->input, own->source)))
        return false;
    if (!own->is_cast || own->keeps_codes)
        return writer_copy(&c->writer, item, &c->input, own->source, &call->error);
    fpjit_tensor scale = matrix_at(&own->tensor_scale, 1, 1, 32);
    scale.spec = c->f32;
    fpjit_cast_options options = {.size = sizeof options,
                                  .seed = seed,
                                  .tensor_scale = own->tensor_scale > 0 ? &scale : NULL};
    return fpjit_quantize(call->worker, &own->source->view, &c->results[item].view, &options,
                          &call->error) == FPJIT_OK ||
           REFUSE_IN(&call->error, "tensor '%s'", own->source->name);
}

bool rewrite_advance(invocation *call, rewrite *c, size_t item)
{
    named_tensor *source = c->items[item].source;
    c->values_done += (uint64_t)(source->view.rows * source->view.columns);
    show_progress(call->command->name, c->values_done, c->values_total);
    tensor_file_unload(&c->input, source);
    return writer_finish(&c->writer, item, &call->error);
}

void rewrite_close(rewrite *c)
{
    writer_close(&c->writer);
    tensor_file_close(&c->input);
    for (size_t i = 0; i < c->count; i++)
        fpjit_spec_free(c->items[i].own_spec);
    free(c->items);
    free(c->results);
}
