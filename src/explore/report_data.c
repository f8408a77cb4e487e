/* A sweep for programs: JSON, CSV and the plan. Each is printed a row at a time, since a large
 * checkpoint has millions. */
#include "explore/sweep.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

static const char *spec_of(const summary *r, size_t candidate)
{
    return candidate == FPJIT_SWEEP_KEEP ? NULL : fpjit_spec_text(r->sweep->candidates[candidate]);
}

/* ---- JSON. Each function takes the references that it is given, and passes a NULL on. ---- */

static bool print_value(FILE *stream, const char *before, json_t *value)
{
    fputs(before, stream);
    /* The stream's owner reports the stream's own failures. */
    bool done = value && (json_dumpf(value, stream, JSON_ENSURE_ASCII | JSON_ENCODE_ANY) == 0 ||
                          ferror(stream));
    json_decref(value);
    return done;
}

static json_t *with_figures(json_t *object, const fpjit_loss *loss)
{
    figures f = figures_of(loss);
    for (int i = 0; i < FIGURE_COUNT; i++) {
        if (json_object_set_new(object, figure_keys[i], json_number(f.of[i])) != 0) {
            json_decref(object);
            return NULL;
        }
    }
    return object;
}

static bool print_candidates(FILE *stream, const summary *r)
{
    bool done = true;
    fputs(",\n\"candidates\": [", stream);
    for (const ranked *at = r->ranking; at < r->ranking + r->sweep->candidate_count; at++) {
        json_t *row = json_pack("{s:s, s:b, s:I}", "spec", spec_of(r, at->candidate), "on_front",
                                at->is_on_front, "kept_tensors", (json_int_t)at->kept_tensors);
        done &=
            print_value(stream, at == r->ranking ? "\n  " : ",\n  ", with_figures(row, &at->total));
    }
    fputs("\n]", stream);
    return done;
}

static bool print_omissions(FILE *stream, const fpjit_sweep *s)
{
    bool done = true;
    const char *before = "\n  ";
    fputs(",\n\"left_out\": [", stream);
    for (size_t i = 0; i < s->tensor_count + s->omission_count; i++) {
        bool was_read = i < s->tensor_count;
        if (was_read && tensor_is_finite(&s->tensors[i]))
            continue;
        short_text reason = was_read ? not_finite_reason(&s->tensors[i]) : (short_text){""};
        omission left = was_read ? (omission){s->tensors[i].name, reason.text}
                                 : s->omissions[i - s->tensor_count];
        done &= print_value(stream, before,
                            json_pack("{s:o, s:o}", "name", json_text(left.name), "reason",
                                      json_text(left.reason)));
        before = ",\n  ";
    }
    fputs("\n]", stream);
    return done;
}

static bool print_tensor(FILE *stream, const summary *r, const swept_tensor *t)
{
    bool done = print_value(stream, "{\"name\": ", json_text(t->name)) &&
                print_value(stream, ", \"shape\": ", shape_json(&t->shape));
    fprintf(stream, ", \"values\": %" PRIu64 ", \"not_finite\": %" PRIu64 ", \"results\": [",
            t->losses->values, t->losses->not_finite);
    for (size_t i = 0; i < r->sweep->candidate_count && tensor_is_finite(t); i++) {
        size_t candidate = r->ranking[i].candidate;
        json_t *row = json_pack("{s:s, s:b}", "spec", spec_of(r, candidate), "kept",
                                !candidate_fits(r->sweep, candidate, t));
        done &=
            print_value(stream, i ? ",\n    " : "\n    ", with_figures(row, &t->losses[candidate]));
    }
    fputs("]}", stream);
    return done;
}

static json_t *planned_spec(const summary *r, size_t tensor)
{
    if (r->choices[tensor] == FPJIT_SWEEP_KEEP)
        return json_null();
    return json_string(fpjit_spec_text(r->sweep->candidates[r->choices[tensor]]));
}

static bool print_plan_object(FILE *stream, const summary *r)
{
    const fpjit_sweep *s = r->sweep;
    fprintf(stream, "{\n\"" PLAN_VERSION_KEY "\": %d,\n\"sharded\": %s", PLAN_VERSION,
            s->file.shard_count > 1 ? "true" : "false");
    bool done = print_value(stream, ",\n\"budget\": ", json_real(r->options.budget)) &&
                print_value(stream, ",\n\"total\": ", with_figures(json_object(), &r->planned));
    fputs(",\n\"transposed\": [", stream);
    for (size_t i = 0, count = 0; i < s->tensor_count && done; i++)
        if (layer_is_turned(s->tensors[i].layer))
            done = print_value(stream, count++ ? ", " : "", json_text(s->tensors[i].name));
    fputs("],\n\"tensors\": {", stream);
    for (size_t i = 0; i < s->tensor_count && done; i++)
        done = print_value(stream, i ? ",\n  " : "\n  ", json_text(s->tensors[i].name)) &&
               print_value(stream, ": ", planned_spec(r, i));
    fputs("\n}\n}", stream);
    return done;
}

bool print_plan_json(FILE *stream, const summary *r)
{
    bool done = print_plan_object(stream, r);
    fputc('\n', stream);
    return done;
}

bool print_sweep_json(FILE *stream, const summary *r)
{
    const fpjit_sweep *s = r->sweep;
    bool done = print_value(stream, "{\n\"source\": ", json_text(s->source));
    fprintf(stream, ",\n\"values\": %" PRIu64, r->ranking->total.values);
    done = done && print_value(stream, ",\n\"kept\": ", tally_json(&s->kept)) &&
           print_candidates(stream, r) && print_omissions(stream, s);
    if (r->choices) {
        fputs(",\n\"plan\": ", stream);
        done = done && print_plan_object(stream, r);
    }
    if (r->options.kind == FPJIT_REPORT_JSON) {
        fputs(",\n\"tensors\": [", stream);
        for (size_t i = 0; i < s->tensor_count && done; i++) {
            fputs(i ? ",\n  " : "\n  ", stream);
            done = print_tensor(stream, r, &s->tensors[i]);
        }
        fputs("\n]", stream);
    }
    fputs("\n}\n", stream);
    return done;
}

/* ---- CSV ---- */

/* A spreadsheet would run a name that starts like a formula, and turn one like 1.10 or 2-3 into a
 * number or a date. An apostrophe keeps them text; one that starts with that gets a second. */
static void print_cell(FILE *stream, const char *text)
{
    bool is_risky = text[0] && (strchr("=+-@'\t\r\n ", text[0]) ||
                                text[strspn(text, "0123456789.,:/eE+-% ")] == '\0');
    fputs(is_risky ? ",\"'" : ",\"", stream);
    for (const char *at = text; *at; at++) {
        if (*at == '"')
            fputc('"', stream);
        fputc(*at, stream);
    }
    fputc('"', stream);
}

static void print_row(FILE *stream, const char *kind, const char *name, const char *spec,
                      const fpjit_loss *loss, const char *note)
{
    fputs(kind, stream);
    print_cell(stream, name);
    print_cell(stream, spec ? spec : "");
    fprintf(stream, ",%" PRIu64, loss->values);
    figures f = figures_of(loss);
    for (int i = 0; i < FIGURE_COUNT; i++)
        if (isnan(f.of[i]) || !spec)
            fputc(',', stream);
        else
            fprintf(stream, ",%.10g", f.of[i]);
    print_cell(stream, note);
    fputs("\r\n", stream);
}

static void print_tensor_rows(FILE *stream, const summary *r, const swept_tensor *t)
{
    if (!tensor_is_finite(t)) {
        print_row(stream, "left_out", t->name, NULL, t->losses, not_finite_reason(t).text);
        return;
    }
    for (const ranked *at = r->ranking; at < r->ranking + r->sweep->candidate_count; at++)
        print_row(stream, "tensor", t->name, spec_of(r, at->candidate), &t->losses[at->candidate],
                  candidate_fits(r->sweep, at->candidate, t) ? "" : "kept");
}

void print_csv(FILE *stream, const summary *r)
{
    const fpjit_sweep *s = r->sweep;
    fputs("row,tensor,spec,values", stream);
    for (int i = 0; i < FIGURE_COUNT; i++)
        fprintf(stream, ",%s", figure_keys[i]);
    fputs(",note\r\n", stream);
    for (const ranked *at = r->ranking; at < r->ranking + s->candidate_count; at++)
        print_row(stream, "total", "", spec_of(r, at->candidate), &at->total,
                  at->is_on_front ? "front" : "");
    for (size_t i = 0; i < s->tensor_count && r->choices; i++) {
        fpjit_loss loss = planned_loss(r, i);
        const char *spec = spec_of(r, r->choices[i]);
        if (tensor_is_finite(&s->tensors[i]))
            print_row(stream, "plan", s->tensors[i].name, spec ? spec : "", &loss,
                      spec ? "" : "kept");
    }
    for (size_t i = 0; i < s->tensor_count; i++)
        print_tensor_rows(stream, r, &s->tensors[i]);
    for (const omission *o = s->omissions; o < s->omissions + s->omission_count; o++)
        print_row(stream, "left_out", o->name, NULL, &(fpjit_loss){0}, o->reason);
}
