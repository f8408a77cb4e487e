#include "cli/plan_file.h"

#include "explore/sweep.h"

#include <stdlib.h>

/* Replaces the entry's text by the index of its spec. `indexes` has those of the texts so far. */
static bool read_entry(plan_file *plan, void *entry, json_t *indexes, fpjit_error *error)
{
    const json_t *value = json_object_iter_value(entry);
    const char *text = json_string_value(value);
    if (!text)
        return json_is_null(value) || REFUSE(error, "it needs a spec, or null to keep it");
    if (!json_object_get(indexes, text)) {
        if (fpjit_spec_parse(text, &plan->specs[plan->spec_count], error) != FPJIT_OK)
            return false;
        plan->is_stochastic |= spec_info(plan->specs[plan->spec_count]).is_stochastic;
        if (json_object_set_new(indexes, text, json_integer((json_int_t)plan->spec_count++)) != 0)
            return REFUSE_MEMORY(error);
    }
    return json_object_iter_set(plan->tensors, entry, json_object_get(indexes, text)) == 0 ||
           REFUSE_MEMORY(error);
}

static bool read_plan(plan_file *plan, fpjit_error *error)
{
    /* A sweep's whole report holds its plan. */
    json_t *own = json_object_get(plan->contents, "plan");
    own = own ? own : plan->contents;
    double version = json_number_value(json_object_get(own, PLAN_VERSION_KEY));
    plan->tensors = json_object_get(own, "tensors");
    plan->transposed = json_object_get(own, "transposed");
    plan->is_sharded = json_is_true(json_object_get(own, "sharded"));
    plan->lies_as_stored = version < 2;
    if (version > (double)PLAN_VERSION)
        return REFUSE(error, "this plan is of version %g, and needs a newer fpjit", version);
    if (version < 1 || !json_is_object(plan->tensors))
        return REFUSE(error,
                      "it is not a plan, since it has no %s; `fpjit sweep --budget BITS --plan "
                      "FILE` writes one",
                      version < 1 ? "number under \"" PLAN_VERSION_KEY "\""
                                  : "object under \"tensors\"");
    bool has_names = !plan->transposed || json_is_array(plan->transposed);
    for (size_t i = 0; i < json_array_size(plan->transposed); i++)
        has_names &= json_is_string(json_array_get(plan->transposed, i));
    if (!has_names)
        return REFUSE(error, "\"transposed\" must be a list of tensors' names");
    plan->specs = (fpjit_spec **)calloc(json_object_size(plan->tensors) + 1, sizeof(fpjit_spec *));
    json_t *indexes = json_object();
    bool done = (plan->specs && indexes) || REFUSE_MEMORY(error);
    for (void *at = json_object_iter(plan->tensors); at && done;
         at = json_object_iter_next(plan->tensors, at))
        done = read_entry(plan, at, indexes, error) ||
               REFUSE_IN(error, "tensor '%s'", json_object_iter_key(at));
    json_decref(indexes);
    return done;
}

bool plan_file_open(plan_file *plan, const char *path, fpjit_error *error)
{
    *plan = (plan_file){json_file_read(path, error)};
    return (plan->contents && read_plan(plan, error)) || REFUSE_IN(error, "%s", path);
}

bool plan_file_check_input(const plan_file *plan, const tensor_file *input, fpjit_error *error)
{
    size_t found = 0;
    for (const named_tensor *t = input->tensors; t < input->tensors + input->count; t++) {
        const json_t *entry = json_object_get(plan->tensors, t->name);
        if (json_is_integer(entry) && !tensor_is_real(t))
            return REFUSE(error, "the plan has a spec for '%.120s', which is %s", t->name,
                          t->dtype->name);
        if (json_is_integer(entry) && t->foreign)
            return REFUSE(error, "the plan has a spec for '%.120s', which is %s", t->name,
                          role_name(FPJIT_ROLE_FOREIGN));
        found += entry != NULL;
    }
    if (found == json_object_size(plan->tensors))
        return true;
    if (plan->is_sharded && !input->shards) {
        print_note("this shard has %zu of the plan's %zu tensors", found,
                   json_object_size(plan->tensors));
        return true;
    }
    void *at = json_object_iter(plan->tensors);
    while (tensor_file_find(input, json_object_iter_key(at)))
        at = json_object_iter_next(plan->tensors, at);
    return REFUSE(error, "the plan names '%.120s', but %s has no such tensor",
                  json_object_iter_key(at), input->path);
}

void plan_file_mark_layers(const plan_file *plan, tensor_file *input)
{
    for (size_t i = 0; i < json_array_size(plan->transposed); i++) {
        const named_tensor *found =
            tensor_file_find(input, json_string_value(json_array_get(plan->transposed, i)));
        named_tensor *t = found ? &input->tensors[found - input->tensors] : NULL;
        if (t && t->layer == FPJIT_LAYER_LINEAR)
            t->layer = FPJIT_LAYER_TRANSPOSED;
        if (t && t->layer == FPJIT_LAYER_CONVOLUTION)
            t->layer = FPJIT_LAYER_TRANSPOSED_CONVOLUTION;
    }
}

bool plan_file_find(const plan_file *plan, const char *name, fpjit_spec **spec)
{
    const json_t *entry = json_object_get(plan->tensors, name);
    *spec = json_is_integer(entry) ? plan->specs[json_integer_value(entry)] : NULL;
    return entry != NULL;
}

void plan_file_close(plan_file *plan)
{
    for (size_t i = 0; i < plan->spec_count; i++)
        fpjit_spec_free(plan->specs[i]);
    free((void *)plan->specs);
    json_decref(plan->contents);
}
