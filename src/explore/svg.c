#include "explore/svg.h"

#include "files/spell.h"

#include <math.h>
#include <string.h>

enum { MARGIN = 16 };

double ruler_place(const ruler *r, double value)
{
    double share = (fmin(fmax(value, r->least), r->most) - r->least) / (r->most - r->least);
    return r->start + share * (r->end - r->start);
}

void svg_escape(FILE *stream, const char *text, int most)
{
    const unsigned char *at = (const unsigned char *)text;
    for (int count = 0; *at && count < most; count++) {
        size_t length = harmless_length(at);
        if (!length)
            fprintf(stream, "\\x%02x", *at);
        else if (strchr("<>&\"'", *at))
            fprintf(stream, "&#%d;", *at);
        else
            fwrite(at, 1, length, stream);
        at += length ? length : 1;
    }
    if (*at)
        fputs("&#8230;", stream);
}

void svg_begin(FILE *stream, point size, const char *title, const char *subtitle)
{
    fprintf(stream,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%g\" height=\"%g\" "
            "viewBox=\"0 0 %g %g\" font-family=\"Helvetica, Arial, sans-serif\" font-size=\"12\">\n"
            "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n"
            "<text x=\"%d\" y=\"26\" font-size=\"15\" font-weight=\"bold\" fill=\"" INK "\">",
            size.x, size.y, size.x, size.y, MARGIN);
    svg_escape(stream, title, (int)(size.x / 9));
    fputs("</text>\n", stream);
    svg_text(stream, (point){MARGIN, 45}, ANCHOR_START, FAINT_INK, subtitle, (int)(size.x / 6.4));
}

void svg_end(FILE *stream)
{
    fputs("</svg>\n", stream);
}

void svg_text(FILE *stream, point at, anchor side, const char *colour, const char *text, int most)
{
    static const char *const anchors[] = {
        [ANCHOR_START] = "start", [ANCHOR_MIDDLE] = "middle", [ANCHOR_END] = "end"};
    fprintf(stream, "<text x=\"%.1f\" y=\"%.1f\" text-anchor=\"%s\" fill=\"%s\">", at.x, at.y,
            anchors[side], colour);
    svg_escape(stream, text, most);
    fputs("</text>\n", stream);
}

void svg_line(FILE *stream, point from, point to, const char *colour)
{
    fprintf(stream, "<path d=\"M%.1f %.1fL%.1f %.1f\" stroke=\"%s\"/>\n", from.x, from.y, to.x,
            to.y, colour);
}

point chart_place(const chart *c, double x, double y)
{
    return (point){ruler_place(&c->across, x), ruler_place(&c->up, y)};
}

void chart_mark_across(const chart *c, double value, const char *label)
{
    double x = ruler_place(&c->across, value);
    svg_line(c->stream, (point){x, c->up.start}, (point){x, c->up.end}, RULING);
    svg_text(c->stream, (point){x, c->up.start + 17}, ANCHOR_MIDDLE, FAINT_INK, label, INT32_MAX);
}

void chart_mark_ratios(const chart *c)
{
    double decades = c->up.most - c->up.least;
    int stride = 1 + (int)(decades / 10);
    for (int power = (int)floor(c->up.least); power <= (int)c->up.most; power += stride) {
        for (int digit = 1; digit < 10; digit++) {
            double ratio = digit * pow(10, power), height = log10(ratio);
            bool is_marked =
                digit == 1 || decades < 0.8 || (decades < 3.5 && (digit == 2 || digit == 5));
            if (!is_marked || height < c->up.least - 1e-9 || height > c->up.most + 1e-9)
                continue;
            char label[32];
            snprintf(label, sizeof label, "%g%%", 100 * ratio);
            double y = ruler_place(&c->up, height);
            svg_line(c->stream, (point){c->across.start, y}, (point){c->across.end, y}, RULING);
            svg_text(c->stream, (point){c->across.start - 6, y + 4}, ANCHOR_END, FAINT_INK, label,
                     INT32_MAX);
        }
    }
}

void chart_name_axes(const chart *c, const char *across, const char *up)
{
    point corner = {c->across.start, c->up.start};
    svg_line(c->stream, corner, (point){c->across.end, corner.y}, FAINT_INK);
    svg_line(c->stream, corner, (point){corner.x, c->up.end}, FAINT_INK);
    svg_text(c->stream, (point){(corner.x + c->across.end) / 2, corner.y + 38}, ANCHOR_MIDDLE, INK,
             across, INT32_MAX);
    fputs("<g transform=\"rotate(-90)\">", c->stream);
    svg_text(c->stream, (point){-(corner.y + c->up.end) / 2, MARGIN + 8}, ANCHOR_MIDDLE, INK, up,
             INT32_MAX);
    fputs("</g>\n", c->stream);
}
