/* fpjit quantize: casts a model's weights, and reports the error. */
#include "cli/plan_file.h"
#include "cli/rewrite.h"
#include "explore/loss.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { WIDEST_NAME_COLUMN = 56 };

static double bits_per_value(const fpjit_loss *o)
{
    return o->values ? 8 * (double)o->bytes / (double)o->values : 0;
}

static json_t *outcome_json(const fpjit_loss *o)
{
    return json_pack("{s:I, s:f, s:o, s:o, s:o, s:I, s:I}", "values", (json_int_t)o->values,
                     "bits_per_value", bits_per_value(o), "sqnr_db", json_number(loss_sqnr(o)),
                     "rms_error", json_number(loss_rms(o)), "largest_error",
                     json_number(o->largest_error), "not_finite", (json_int_t)o->not_finite,
                     "became_not_finite", (json_int_t)o->became_not_finite);
}

static json_t *report_json(const rewrite *c, const fpjit_spec *spec, const fpjit_loss *outcomes,
                           const kept_tally *kept)
{
    json_t *tensors = json_array();
    for (size_t i = 0; i < c->count; i++) {
        const named_tensor *t = c->items[i].source;
        json_t *entry = json_pack("{s:s, s:o, s:b}", "name", t->name, "shape",
                                  shape_json(&t->shape), "quantized", c->items[i].is_cast);
        if (c->items[i].is_cast) {
            json_object_set_new(entry, "spec", json_string(fpjit_spec_name(c->results[i].spec)));
            json_object_update_new(entry, outcome_json(&outcomes[i]));
        }
        json_array_append_new(tensors, entry);
    }
    return json_pack("{s:s?, s:o, s:o, s:o, s:I, s:I}", "spec", spec ? fpjit_spec_text(spec) : NULL,
                     "tensors", tensors, "total", outcome_json(&outcomes[c->count]), "kept",
                     tally_json(kept), "bytes_in", (json_int_t)tensor_file_bytes(&c->input),
                     "bytes_out", (json_int_t)writer_bytes(&c->writer));
}

static void print_row(int name_width, const char *name, const char *shape_column,
                      const fpjit_loss *o, const fpjit_spec *own_spec)
{
    int printed = print_text(stdout, name);
    printf("%*s  %14s", printed < name_width ? name_width - printed : 0, "", shape_column);
    if (!o || !o->values) {
        printf("  %s\n", o ? "no values" : "copied unchanged");
        return;
    }
    printf("  %10.3f  %7.2f  %9.3g  %13.3g", bits_per_value(o), loss_sqnr(o), loss_rms(o),
           o->largest_error);
    if (own_spec)
        printf("  %s", fpjit_spec_name(own_spec));
    if (o->not_finite)
        printf("  (leaving out %" PRIu64 " that were NaN or infinite)", o->not_finite);
    if (o->became_not_finite)
        printf("  (%" PRIu64 " became NaN or infinite)", o->became_not_finite);
    putchar('\n');
}

/* In both reports, `spec` is NULL under a plan. */
static void print_report(const rewrite *c, const fpjit_spec *spec, const fpjit_loss *outcomes,
                         const kept_tally *kept)
{
    size_t width = strlen("tensor");
    for (size_t i = 0; i < c->count; i++)
        if (strlen(c->results[i].name) > width && strlen(c->results[i].name) <= WIDEST_NAME_COLUMN)
            width = strlen(c->results[i].name);
    printf("%-*s  %14s  bits/value  SQNR dB  RMS error  largest error\n", (int)width, "tensor",
           "shape");
    /* What the rule keeps is mostly small tensors by the hundred, so the last line sums it up. */
    for (size_t i = 0; i < c->count; i++)
        if (!c->items[i].is_kept_by_rule)
            print_row((int)width, c->results[i].name, shape_text(&c->results[i].shape).text,
                      c->items[i].is_cast ? &outcomes[i] : NULL,
                      spec && !c->items[i].is_fallback ? NULL : c->results[i].spec);
    print_row((int)width, "total", "", &outcomes[c->count], NULL);
    printf("%s: %zu bytes in, %zu bytes out\n", spec ? fpjit_spec_name(spec) : "the plan",
           tensor_file_bytes(&c->input), writer_bytes(&c->writer));
    if (kept->count)
        printf("%s; --also PATTERN rounds more\n", tally_line(kept).text);
}

static bool cast_item(rewrite *c, size_t index, fpjit_spec *to, bool lies_as_stored,
                      fpjit_error *error)
{
    rewrite_item *item = &c->items[index];
    named_tensor *t = item->source;
    if (!tensor_is_real(t) || t->foreign)
        return true;
    if (!lies_as_stored && layer_is_turned(t->layer)) {
        if (!spec_along_inputs(to, t->layer, &t->shape, &item->own_spec, error))
            return false;
        to = item->own_spec;
    }
    bool minds_rows = !spec_is_plain(to) || spec_info(to).bits % 8;
    if (minds_rows && !fold_kernel(t, error))
        return false;
    rewrite_cast(c, index, to, true);
    item->keeps_codes = t->storage && t->is_quantized && tensor_decodes_like(t, to);
    return check_rotation_fits(to, t->view.rows, t->view.columns, error) ||
           REFUSE_WITH_ADVICE(error, ". --keep copies it unchanged");
}

/* What the layout cannot hold gets the fallback, if there is one. */
static bool check_held(invocation *call, rewrite *c, size_t index, fpjit_spec *fallback)
{
    rewrite_item *item = &c->items[index];
    named_tensor *result = &c->results[index];
    result->layer = item->source->layer;
    if (tensor_measure(result, &call->error) && destination_holds(&c->to, result, &call->error))
        return true;
    bool has_nearest = strstr(call->error.message, "the nearest that");
    if (!item->is_cast)
        return result->is_quantized && has_nearest &&
               REFUSE_WITH_ADVICE(&call->error, ". --also rounds it again");
    if (!has_nearest)
        return REFUSE_WITH_ADVICE(&call->error, ". --keep copies it unchanged");
    if (!fallback)
        return REFUSE_WITH_ADVICE(&call->error, ". --fallback SPEC is for tensors like it");
    item->is_fallback = true;
    fpjit_spec_free(item->own_spec);
    item->own_spec = NULL;
    return cast_item(c, index, fallback, false, &call->error) &&
           tensor_measure(result, &call->error) && destination_holds(&c->to, result, &call->error);
}

static bool choose_specs(invocation *call, rewrite *c, const plan_file *plan, fpjit_spec *usual,
                         fpjit_spec *fallback, kept_tally *kept)
{
    bool has_work = false;
    plan_file_mark_layers(plan, &c->input);
    for (size_t i = 0; i < c->count; i++) {
        const named_tensor *t = c->items[i].source;
        verdict found = selection_verdict(&c->chosen, t);
        fpjit_spec *to = NULL;
        bool is_planned = plan_file_find(plan, t->name, &to);
        if (!is_planned && found == TAKEN)
            to = usual;
        bool lies_as_stored = is_planned && plan->lies_as_stored;
        if ((to && found != KEPT_BY_USER && !cast_item(c, i, to, lies_as_stored, &call->error)) ||
            !check_held(call, c, i, fallback))
            return REFUSE_IN(&call->error, "tensor '%s'", t->name);
        c->items[i].is_kept_by_rule = !is_planned && found == KEPT_BY_RULE;
        tally_add(kept, t, c->items[i].is_kept_by_rule);
        has_work |= c->items[i].is_cast;
    }
    if (!rewrite_check_foreign(call, c, has_work))
        return false;
    /* A shard may hold only a head, and a user may keep all. */
    if (has_work || kept->count == 0 || c->input.is_one_shard || !usual || *c->chosen.skip)
        return true;
    return REFUSE(&call->error,
                  "%.100s holds no weight of a layer: the rule %s. --also '*' rounds all",
                  c->input.path, tally_line(kept).text);
}

/* The last outcome is the total. */
static bool write_all(invocation *call, rewrite *c, const uint64_t *seed, fpjit_loss *outcomes)
{
    for (size_t i = 0; i < c->count; i++) {
        const fpjit_tensor *result = &c->results[i].view;
        if (!rewrite_write(call, c, i, seed))
            return false;
        if (c->items[i].is_cast) {
            outcomes[i].size = sizeof *outcomes;
            if (fpjit_compare(call->context, &c->items[i].source->view, result, NULL, &outcomes[i],
                              &call->error) != FPJIT_OK)
                return false;
            loss_add(&outcomes[c->count], &outcomes[i]);
        }
        if (!rewrite_advance(call, c, i))
            return false;
    }
    return writer_commit(&c->writer, &call->error);
}

static bool quantize(invocation *call, rewrite *c, plan_file *plan)
{
    const char *to = option_value(call, "to"), *plan_path = option_value(call, "plan");
    if (!to && !plan_path)
        return MISUSE(call, "quantize needs --to SPEC, such as --to mxfp4, or --plan FILE");
    if (!to && option_value(call, "also"))
        return MISUSE(call, "--also needs --to SPEC");
    if (path_is_npy(call->operands[1]))
        return MISUSE(call,
                      "a .npy file cannot hold a spec and scales; name the output .safetensors");
    fpjit_spec_info info = {0};
    fpjit_spec *usual = to ? call_spec(call, to, &info) : NULL;
    const char *second = option_value(call, "fallback");
    fpjit_spec *fallback = second && (usual || !to) ? call_spec(call, second, NULL) : NULL;
    info.is_stochastic |= fallback && spec_info(fallback).is_stochastic;
    if ((to && !usual) || (second && !fallback) ||
        (plan_path && !(check_not_same_file(call->operands[1], plan_path, &call->error) &&
                        plan_file_open(plan, plan_path, &call->error))))
        return false;
    uint64_t seed_value = 0;
    const uint64_t *seed = NULL;
    kept_tally kept = {0};
    if (!option_seed(call, info.is_stochastic || plan->is_stochastic, &seed_value, &seed) ||
        !rewrite_open(call, c, OUTPUT_QUANTIZED, NULL) ||
        !plan_file_check_input(plan, &c->input, &call->error) ||
        !choose_specs(call, c, plan, usual, fallback, &kept) || !share_tensor_scales(call, c))
        return false;
    c->to.may_invert = true;

    const fpjit_spec *spec = plan_path ? NULL : usual;
    fpjit_loss *outcomes = calloc(c->count + 1, sizeof *outcomes);
    if (!outcomes)
        return REFUSE_MEMORY(&call->error);
    bool done = rewrite_create(call, c) && write_all(call, c, seed, outcomes);
    if (done && option_value(call, "json"))
        done = print_json(call, report_json(c, spec, outcomes, &kept));
    else if (done)
        print_report(c, spec, outcomes, &kept);
    free(outcomes);
    return done;
}

static bool run_quantize(invocation *call)
{
    rewrite c = {0};
    plan_file plan = {0};
    bool done = quantize(call, &c, &plan);
    rewrite_close(&c);
    plan_file_close(&plan);
    return done;
}

const command quantize_command = {
    "quantize",
    "IN OUT --to SPEC",
    "round a model's weights or an array, and print the error",
    2,
    2,
    {{"to", "SPEC", "the spec for the layers' weights, or for those that a plan lacks"},
     {"plan", "FILE", "a spec for each tensor, from `fpjit sweep --plan`"},
     {"fallback", "SPEC", "the spec for tensors that the layout cannot hold in their own"},
     LAYOUT_OPTION,
     ACTIVATIONS_OPTION,
     SHARD_OPTION,
     ALSO_OPTION,
     TENSORS_OPTION,
     KEEP_OPTION,
     FROM_OPTION,
     DEVICE_OPTION,
     SEED_OPTION,
     JSON_OPTION},
    run_quantize};
