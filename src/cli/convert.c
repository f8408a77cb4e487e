#include "cli/convert.h"

#include <stdlib.h>
#include <string.h>

static bool is_kept(const invocation *call, const char *name)
{
    for (int i = 0; i < call->option_count; i++)
        if (strcmp(call->options[i].name, "keep") == 0 &&
            name_matches(call->options[i].value, name))
            return true;
    return false;
}

/* A pattern with a typo would otherwise quantize what the user meant to keep. */
static bool check_patterns(invocation *call, const tensor_file *file)
{
    for (const given_option *o = call->options; o < call->options + call->option_count; o++)
        if (strcmp(o->name, "keep") == 0 && !tensor_file_has_match(file, o->value))
            return PROBLEM(&call->error, "--keep '%.120s' matches no tensor in %s", o->value,
                           file->path);
    return true;
}

/* Another tool's codes are copied as they are, and rounding their scales would spoil them. */
static void claim_scales_of_copies(const invocation *call, conversion *c)
{
    for (const named_tensor *t = c->input.tensors; t < c->input.tensors + c->input.count; t++)
        if (!tensor_is_real(t) || is_kept(call, t->name))
            claim_foreign_scales(&c->input, t, c->copied_owners);
}

bool conversion_open(invocation *call, conversion *c, const char *only)
{
    if (!open_input(call, call->operands[0], call->operands[1], &c->input) ||
        !check_patterns(call, &c->input))
        return false;
    if (only && !tensor_file_find(&c->input, only))
        return PROBLEM(&call->error, "%s has no tensor named '%.120s'", c->input.path, only);

    c->items = calloc(c->input.count + 1, sizeof *c->items);
    c->results = calloc(c->input.count + 1, sizeof *c->results);
    c->copied_owners = (const named_tensor **)calloc(c->input.count + 1, sizeof *c->copied_owners);
    if (!c->items || !c->results || !c->copied_owners)
        return NO_MEMORY(&call->error);
    claim_scales_of_copies(call, c);
    for (const named_tensor *t = c->input.tensors; t < c->input.tensors + c->input.count; t++) {
        if (only && strcmp(t->name, only) != 0)
            continue;
        c->items[c->count] = (conversion_item){t, false};
        c->results[c->count] = *t;
        if (!t->is_quantized && t->dtype)
            c->results[c->count].spec = NULL;
        c->count++;
        c->values_total += (uint64_t)(t->view.rows * t->view.columns);
    }
    return call_worker(call) != NULL;
}

bool conversion_choose(invocation *call, conversion *c, size_t item, fpjit_spec *to,
                       bool is_quantized)
{
    const named_tensor *t = c->items[item].source;
    if (!tensor_is_real(t) || is_kept(call, t->name))
        return true;
    if (c->copied_owners[t - c->input.tensors]) {
        if (!c->has_noted_copied_scales)
            print_note("'%.200s' looks like the scales of another tool's codes; both are copied "
                       "unchanged, as are any like them",
                       t->name);
        c->has_noted_copied_scales = true;
        return true;
    }
    if (!check_no_foreign_scales(&c->input, t, &call->error) ||
        !check_rotation_fits(to, t->view.rows, t->view.columns, &call->error)) {
        problem_advise(&call->error, ". --keep copies it unchanged");
        return problem_in(&call->error, "tensor '%s'", t->name);
    }
    /* A sharded checkpoint may keep them in another file. */
    if (!t->is_quantized && t->dtype && t->dtype->bits <= 8 && !c->has_noted_bare_codes) {
        print_note("'%.200s' is %s with no scales in this file, so it and any like it are read as "
                   "they are",
                   t->name, t->dtype->name);
        c->has_noted_bare_codes = true;
    }
    c->items[item].is_cast = true;
    c->results[item].spec = to;
    c->results[item].parts = 0;
    c->results[item].is_quantized = is_quantized;
    return true;
}

bool conversion_create(invocation *call, conversion *c)
{
    const char *path = call->operands[1];
    if (!path_is_npy(path))
        return safetensors_create(&c->output, path, c->results, c->count, c->input.metadata,
                                  &call->error);
    if (c->count != 1)
        return PROBLEM(
            &call->error,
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
               problem_in(&call->error, "tensor '%s'", source->name);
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
    free(c->items);
    free(c->results);
    free((void *)c->copied_owners);
}
