/* Just enough SVG for a chart. It has no style sheet, script, id or link, so that many pictures can
 * share one page. */
#ifndef FPJIT_EXPLORE_SVG_H
#define FPJIT_EXPLORE_SVG_H

#include <stdbool.h>
#include <stdio.h>

#define INK "#1f2328"
#define FAINT_INK "#656d76"
#define RULING "#e3e6ea"
/* These stay apart under colour blindness. */
#define BLUE "#0072b2"
#define ORANGE "#d55e00"
#define GREEN "#009e73"
#define PURPLE "#cc79a7"

typedef struct point {
    double x, y;
} point;

/* A linear map from data to pixels. */
typedef struct ruler {
    double least, most, start, end;
} ruler;

/* It stays within the ruler. */
double ruler_place(const ruler *r, double value);

typedef struct chart {
    FILE *stream;
    ruler across, up;
} chart;

typedef enum anchor { ANCHOR_START, ANCHOR_MIDDLE, ANCHOR_END } anchor;

/* Any bytes at all stay text. After `most` characters comes an ellipsis. */
void svg_escape(FILE *stream, const char *text, int most);
void svg_begin(FILE *stream, point size, const char *title, const char *subtitle);
void svg_end(FILE *stream);
void svg_text(FILE *stream, point at, anchor side, const char *colour, const char *text, int most);
void svg_line(FILE *stream, point from, point to, const char *colour);

point chart_place(const chart *c, double x, double y);
void chart_mark_across(const chart *c, double value, const char *label);
/* For a vertical ruler that holds the logarithms of ratios, which it marks in percent. */
void chart_mark_ratios(const chart *c);
void chart_name_axes(const chart *c, const char *across, const char *up);

#endif
