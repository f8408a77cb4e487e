/* Which tensors a sweep measures, and why it leaves the others out. */
#include "explore/sweep.h"

#include <stdlib.h>

enum { SAMPLE_SIDE = 1024 };

static bool cannot_be_measured(const named_tensor *t, fpjit_error *reason)
{
    if (t->foreign && t->storage)
        return !check_decodable(t, reason);
    if (t->foreign == FOREIGN_CODES && t->partner)
        return !REFUSE(reason,
                       "it is another tool's %s codes, and no config says how '%.200s' applies",
                       t->dtype->name, t->partner);
    if (t->foreign == FOREIGN_CODES)
        return !REFUSE(reason, "it is %s, and any scales of it may be in another shard",
                       t->dtype->name);
    if (t->foreign)
        return !REFUSE(reason, "it goes with another tool's codes, '%.200s'", t->partner);
    if (!tensor_is_real(t) || !t->view.spec)
        return !REFUSE(reason, "it is %s, not real numbers", t->dtype ? t->dtype->name : "untyped");
    return (t->view.rows == 0 || t->view.columns == 0) && !REFUSE(reason, "it is empty");
}

static bool add_tensor(fpjit_sweep *s, named_tensor *t, fpjit_error *error)
{
    const fpjit_tensor *view = &t->view;
    fpjit_tensor dense;
    if (!fold_kernel(t, error) ||
        fpjit_tensor_describe(&dense, sizeof dense, view->spec, view->rows, view->columns, error))
        return REFUSE_IN(error, "tensor '%s'", t->name);
    bool is_turned = view->transposed != layer_is_turned(t->layer);
    swept_tensor *added = &s->tensors[s->tensor_count++];
    *added = (swept_tensor){.name = strdup(t->name),
                            .shape = t->shape,
                            .view = *view,
                            .in_file = s->file.path ? t : NULL,
                            .layer = t->layer,
                            .rows = is_turned ? view->columns : view->rows,
                            .columns = is_turned ? view->rows : view->columns,
                            .own_bytes = t->storage ? tensor_stored_bytes(t) : tensor_bytes(&dense),
                            .losses = calloc(s->candidate_count, sizeof *added->losses)};
    return (added->name && added->losses) || REFUSE_MEMORY(error);
}

static bool add_or_omit(fpjit_sweep *s, named_tensor *t, verdict found, fpjit_error *error)
{
    tally_add(&s->kept, t, found == KEPT_BY_RULE);
    if (found == KEPT_BY_USER)
        return true;
    fpjit_error reason;
    bool is_by_rule = !cannot_be_measured(t, &reason);
    if (is_by_rule && found == TAKEN)
        return add_tensor(s, t, error);
    if (is_by_rule)
        error_write(&reason, FPJIT_OK, "it is %s, and so is kept by default", role_name(t->role));
    omission *added = &s->omissions[s->omission_count++];
    *added = (omission){strdup(t->name), strdup(reason.message), is_by_rule};
    return (added->name && added->reason) || REFUSE_MEMORY(error);
}

static bool choose_tensors(fpjit_sweep *s, tensor_file *file, const fpjit_sweep_options *o,
                           fpjit_error *error)
{
    if (file->count == 0)
        return REFUSE(error, "there is no tensor to measure");
    selection chosen = {o->tensors, o->also, o->skip};
    if (!selection_check(&chosen, file, error) || !roles_assign(file, error))
        return false;
    s->tensors = calloc(file->count, sizeof *s->tensors);
    s->omissions = calloc(file->count, sizeof *s->omissions);
    if (!s->tensors || !s->omissions)
        return REFUSE_MEMORY(error);
    for (named_tensor *t = file->tensors; t < file->tensors + file->count; t++)
        if (!add_or_omit(s, t, selection_verdict(&chosen, t), error))
            return false;
    if (s->tensor_count)
        return true;
    if (s->omission_count == 0)
        return REFUSE(error, "the patterns leave no tensor to measure");
    const omission *first = s->omissions;
    while (first + 1 < s->omissions + s->omission_count && first->is_by_rule)
        first++;
    return REFUSE(error, "there is no tensor to measure. '%.120s' is left out: %s%s", first->name,
                  first->reason, first->is_by_rule ? ". Name more with --also or also=" : "");
}

static bool choose_entries(fpjit_sweep *s, const fpjit_sweep_options *o, fpjit_error *error)
{
    tensor_file given;
    bool done = tensor_file_of_entries(&given, o->entries, o->entry_count, error);
    for (const named_tensor *t = given.tensors; done && t < given.tensors + given.count; t++)
        if (!t->view.size || (!t->view.spec && tensor_is_real(t)))
            done = REFUSE(error, "the entry '%.120s' has no tensor with a spec", t->name);
    done = done && choose_tensors(s, &given, o, error);
    tensor_file_close(&given);
    return done;
}

static bool choose_samples(fpjit_sweep *s, const fpjit_sweep_options *o, fpjit_error *error)
{
    if (fpjit_spec_parse("f32", &s->sample_spec, error) ||
        fpjit_tensor_allocate(&s->samples, sizeof s->samples, s->sample_spec, SAMPLE_SIDE,
                              SAMPLE_SIDE, error) ||
        !distribution_fill(s->source, s->samples.codes.data, (size_t)SAMPLE_SIDE * SAMPLE_SIDE,
                           error))
        return false;
    named_tensor drawn = {s->source, {2, {SAMPLE_SIDE, SAMPLE_SIDE}}, .view = s->samples};
    return choose_tensors(s, &(tensor_file){.tensors = &drawn, .count = 1}, o, error);
}

bool sweep_list_tensors(fpjit_sweep *s, const fpjit_sweep_options *options, fpjit_error *error)
{
    const fpjit_sweep_options *o = options;
    if (!!o->path + !!o->distribution + !!o->entries != 1)
        return REFUSE(error, "a sweep needs exactly one of a path, a distribution and entries");
    if (o->entries)
        return choose_entries(s, o, error);
    s->source = strdup(o->path ? o->path : o->distribution);
    if (!s->source)
        return REFUSE_MEMORY(error);
    if (o->distribution)
        return choose_samples(s, o, error);
    if (!tensor_file_open(&s->file, s->source, o->raw_spec ? fpjit_spec_text(o->raw_spec) : NULL,
                          error))
        return s->file.lacks_raw_spec && REFUSE_WITH_ADVICE(error, ", with --from or raw_spec");
    return choose_tensors(s, &s->file, o, error) || REFUSE_IN(error, "%s", s->source);
}
