/* Error against bits for every candidate. The front's labels stand in a column beside the chart, in
 * the front's own order, so that none can cover another or a point. */
#include "explore/svg.h"
#include "explore/sweep.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { LEFT = 84, RIGHT = 560, LABELS = 610, WIDTH = 1060, LONGEST_LABEL = 56 };
static const double top = 84, below = 56, least_height = 400, label_pitch = 17;

/* Bits, and the logarithm of the RMS error over the RMS value. */
static point position_of(const fpjit_loss *loss)
{
    figures f = figures_of(loss);
    return (point){f.of[BITS], -f.of[SQNR] / 20};
}

/* A lossless one is drawn on the floor. */
static bool is_drawn(point p)
{
    return isfinite(p.x) && p.y < INFINITY;
}

static void include(chart *c, point p)
{
    if (!is_drawn(p))
        return;
    c->across.least = fmin(c->across.least, p.x);
    c->across.most = fmax(c->across.most, p.x);
    c->up.least = isfinite(p.y) ? fmin(c->up.least, p.y) : c->up.least;
    c->up.most = fmax(c->up.most, p.y);
}

static void pad(ruler *r, double least_padding, double if_empty)
{
    if (r->least > r->most)
        r->least = r->most = if_empty;
    double padding = fmax(0.04 * (r->most - r->least), least_padding);
    r->least -= padding;
    r->most += padding;
}

static chart lay_out(FILE *stream, const summary *r)
{
    double height = fmax(least_height, label_pitch * (double)r->front_count);
    chart c = {
        stream, {INFINITY, -INFINITY, LEFT, RIGHT}, {INFINITY, -INFINITY, top + height, top}};
    for (size_t i = 0; i < r->sweep->candidate_count; i++)
        include(&c, position_of(&r->ranking[i].total));
    if (r->choices)
        include(&c, position_of(&r->planned));
    pad(&c.across, 0.15, 8);
    pad(&c.up, 0.12, -2);
    return c;
}

static void draw_axes(const chart *c)
{
    double stride = exp2(ceil(log2((c->across.most - c->across.least) / 10)));
    for (int i = (int)ceil(c->across.least / stride); i * stride <= c->across.most; i++)
        chart_mark_across(c, i * stride, number_text(i * stride, true).text);
    chart_mark_ratios(c);
    chart_name_axes(c, "bits per value, with scales and padding",
                    "RMS error, as a share of the RMS value");
}

static const char *colour_of(const fpjit_spec *spec)
{
    fpjit_spec_info info = spec_info(spec);
    return info.definition ? PURPLE : info.table_size ? GREEN : info.is_integer ? ORANGE : BLUE;
}

static void draw_dot(FILE *stream, point at, const char *colour, bool is_strong, const char *tip)
{
    fprintf(stream,
            "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"%s\" fill=\"%s\" fill-opacity=\"%s\"><title>",
            at.x, at.y, is_strong ? "4.5" : "3", colour, is_strong ? "1" : "0.35");
    svg_escape(stream, tip, INT32_MAX);
    fputs("</title></circle>\n", stream);
}

static void draw_plan_mark(FILE *stream, point at)
{
    fprintf(stream,
            "<path d=\"M%.1f %.1fm0 -7l7 7l-7 7l-7 -7z\" fill=\"" PURPLE "\" stroke=\"" INK
            "\"/>\n",
            at.x, at.y);
}

static void draw_legend(const chart *c, const summary *r)
{
    static const char *const kinds[][2] = {
        {BLUE, "float"}, {ORANGE, "integer"}, {GREEN, "table"}, {PURPLE, "written"}};
    point at = {LEFT + 6, top - 16};
    for (size_t k = 0; k < sizeof kinds / sizeof *kinds; k++) {
        bool occurs = false;
        for (size_t i = 0; i < r->sweep->candidate_count && !occurs; i++)
            occurs = strcmp(colour_of(r->sweep->candidates[i]), kinds[k][0]) == 0;
        if (!occurs)
            continue;
        draw_dot(c->stream, at, kinds[k][0], true, kinds[k][1]);
        svg_text(c->stream, (point){at.x + 10, at.y + 4}, ANCHOR_START, INK, kinds[k][1],
                 INT32_MAX);
        at.x += 72;
    }
    if (r->choices) {
        char label[96];
        figures f = figures_of(&r->planned);
        snprintf(label, sizeof label, "a spec for each tensor: %.3f bits, %.1f dB", f.of[BITS],
                 f.of[SQNR]);
        draw_plan_mark(c->stream, at);
        svg_text(c->stream, (point){at.x + 12, at.y + 4}, ANCHOR_START, INK, label, INT32_MAX);
    }
    svg_text(c->stream, (point){LABELS + 44, at.y + 4}, ANCHOR_END, FAINT_INK, "SQNR", INT32_MAX);
    svg_text(c->stream, (point){LABELS + 54, at.y + 4}, ANCHOR_START, FAINT_INK, "the Pareto front",
             INT32_MAX);
}

/* Each label is as near its point's height as those before and after it leave room for. */
static void draw_front(const chart *c, const summary *r)
{
    point last = {0};
    double label_y = top - label_pitch;
    size_t left = r->front_count;
    for (const ranked *at = r->ranking; left; at++) {
        if (!at->is_on_front)
            continue;
        point data = position_of(&at->total), p = chart_place(c, data.x, data.y);
        if (left-- < r->front_count)
            svg_line(c->stream, last, p, INK);
        last = p;
        label_y = fmin(fmax(p.y, label_y + label_pitch), c->up.start - label_pitch * (double)left);
        fprintf(c->stream,
                "<path d=\"M%.1f %.1fH%dL%d %.1f\" fill=\"none\" stroke=\"#aab1b9\" "
                "stroke-dasharray=\"2 3\"/>\n",
                p.x, p.y, RIGHT, LABELS - 6, label_y);
        char quality[32];
        snprintf(quality, sizeof quality, isinf(data.y) ? "exact" : "%.1f dB", -20 * data.y);
        const fpjit_spec *spec = r->sweep->candidates[at->candidate];
        svg_text(c->stream, (point){LABELS + 44, label_y + 4}, ANCHOR_END, INK, quality, INT32_MAX);
        svg_text(c->stream, (point){LABELS + 54, label_y + 4}, ANCHOR_START, colour_of(spec),
                 label_of(spec).text, LONGEST_LABEL);
    }
}

static void draw_title(FILE *stream, const summary *r, double height)
{
    const fpjit_sweep *s = r->sweep;
    size_t overflowing = 0, left_out = s->omission_count;
    for (size_t i = 0; i < s->candidate_count; i++)
        overflowing += isinf(r->ranking[i].total.noise) != 0;
    for (size_t i = 0; i < s->tensor_count; i++)
        left_out += !tensor_is_finite(&s->tensors[i]);
    const char *name = s->source ? s->source : s->tensor_count == 1 ? s->tensors->name : NULL;
    char title[512], subtitle[200];
    snprintf(title, sizeof title, "Error against bits%s%s", name ? ": " : "", name ? name : "");
    int length = snprintf(subtitle, sizeof subtitle, "Candidates: %zu. Values: %" PRIu64 ".",
                          s->candidate_count, r->ranking->total.values);
    if (left_out)
        length += snprintf(subtitle + length, sizeof subtitle - (size_t)length,
                           " Tensors left out: %zu.", left_out);
    if (overflowing)
        snprintf(subtitle + length, sizeof subtitle - (size_t)length,
                 " Candidates that overflow, and are not drawn: %zu.", overflowing);
    svg_begin(stream, (point){WIDTH, height}, title, subtitle);
}

void print_front_picture(FILE *stream, const summary *r)
{
    chart c = lay_out(stream, r);
    draw_title(stream, r, c.up.start + below);
    draw_axes(&c);
    draw_legend(&c, r);
    draw_front(&c, r);
    for (int on_front = 0; on_front <= 1; on_front++) {
        for (const ranked *at = r->ranking; at < r->ranking + r->sweep->candidate_count; at++) {
            point data = position_of(&at->total);
            const fpjit_spec *spec = r->sweep->candidates[at->candidate];
            if (at->is_on_front == on_front && is_drawn(data))
                draw_dot(stream, chart_place(&c, data.x, data.y), colour_of(spec), on_front,
                         fpjit_spec_name(spec));
        }
    }
    if (r->choices) {
        point data = position_of(&r->planned);
        draw_plan_mark(stream, chart_place(&c, data.x, data.y));
    }
    svg_end(stream);
}
