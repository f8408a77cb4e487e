#include "cli/convert.h"

#include <stdlib.h>
#include <string.h>

static bool add_item(invocation *call, conversion *c, named_tensor *t)
{
    if (t->foreign == FOREIGN_CODES && selection_verdict(&c->chosen, t) != KEPT_BY_USER) {
        if (!check_no_foreign_scales(&c->input, t, &call->error)) {
            error_advise(&call->error, ". --keep copies it unchanged");
            return REFUSE_IN(&call->error, "tensor '%s'", t->name);
        }
        c->foreign_codes = c->foreign_codes ? c->foreign_codes : t;
    }
    c->items[c->count] = (conversion_item){t};
    c->results[c->count] = *t;
    if (!t->is_quantized && t->dtype)
        c->results[c->count].spec = NULL;
    c->count++;
    c->values_total += (uint64_t)(t->view.rows * t->view.columns);
    return true;
}

bool conversion_open(invocation *call, conversion *c, output_kind kind, const char *only)
{
    c->chosen = (selection){option_values(call, "tensors"), option_values(call, "also"),
                            option_values(call, "keep")};
    if (!open_input(call, call->operands[0], call->operands[1], kind, &c->input))
        return false;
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

void conversion_cast(conversion *c, size_t item, fpjit_spec *to, bool is_quantized)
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
    c->results[item].columns = t->columns;
    c->results[item].is_quantized = is_quantized;
}

bool conversion_check_foreign(invocation *call, const conversion *c, bool has_other_work)
{
    const named_tensor *t = c->foreign_codes;
    if (t && !has_other_work)
        return REFUSE(&call->error,
                      "%.100s is quantized by another tool, in a layout that fpjit cannot read: "
                      "'%.100s' holds %s codes beside '%.100s'. Start from the unquantized model",
                      c->input.path, t->name, t->dtype->name, t->partner);
    if (t)
        print_note("'%.200s' holds another tool's codes, so its layer is copied unchanged, as are "
                   "any like it",
                   t->name);
    return true;
}

bool conversion_create(invocation *call, conversion *c)
{
    const char *path = call->operands[1];
    if (!path_is_npy(path))
        return safetensors_create(&c->output, path, c->results, c->count, c->input.metadata,
                                  &call->error);
    if (c->count != 1)
        return REFUSE(&call->error,
                      "a .npy file holds one tensor, and %s has %zu; choose one with --tensor NAME",
                      c->input.path, c->count);
    return npy_create(&c->output, path, c->results, &call->error);
}

static void copy_plane(const fpjit_plane *from, const fpjit_plane *to)
{
    if (to->bytes)
        memcpy(to->data, from->data, to->bytes);
}

bool conversion_write(invocation *call, conversion *c, size_t item, const uint64_t *seed)
{
    const named_tensor *source = c->items[item].source;
    const fpjit_tensor *result = &c->results[item].view;
    /* The raw bytes of a .npy file are packed by a cast, even if they keep their format. */
    if (c->items[item].is_cast || !source->dtype) {
        fpjit_cast_options options = {.size = sizeof options, .seed = seed};
        return fpjit_quantize(call->worker, &source->view, result, &options, &call->error) ==
                   FPJIT_OK ||
               REFUSE_IN(&call->error, "tensor '%s'", source->name);
    }
    copy_plane(&source->entry, &result->codes);
    for (part p = PART_SCALES; p < PART_COUNT; p++)
        copy_plane(part_plane(&source->view, p), part_plane(result, p));
    return true;
}

void conversion_advance(invocation *call, conversion *c, size_t item)
{
    const fpjit_tensor *view = &c->items[item].source->view;
    c->values_done += (uint64_t)(view->rows * view->columns);
    show_progress(call->command->name, c->values_done, c->values_total);
    tensor_file_release(&c->input, view);
    mapping_release(c->output.contents, &c->results[item].view);
}

void conversion_close(conversion *c)
{
    output_close(&c->output);
    tensor_file_close(&c->input);
    for (size_t i = 0; i < c->count; i++)
        fpjit_spec_free(c->items[i].own_spec);
    free(c->items);
    free(c->results);
}
