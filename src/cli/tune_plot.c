/* A chart for each search: every candidate's speed, over its skeleton and its tile. */
#include "cli/tune.h"
#include "explore/svg.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const double width = 860, heading_height = 60, chart_height = 340;
enum { MOST_TILES = 64, SKELETON_BYTES = 16 };

typedef struct tile {
    char skeleton[SKELETON_BYTES];
    long rows, columns;
} tile;

static tile tile_of(const json_t *candidate)
{
    const char *schedule = json_string_value(json_object_get(candidate, "schedule"));
    const char *size = strstr(schedule, "tile=");
    tile made = {0};
    snprintf(made.skeleton, sizeof made.skeleton, "%.*s", (int)strcspn(schedule, ":"), schedule);
    char *end = NULL;
    if (size) {
        made.rows = strtol(size + strlen("tile="), &end, 10);
        made.columns = strtol(end + 1, NULL, 10);
    }
    return made;
}

static int tile_order(const void *a, const void *b)
{
    const tile *x = a, *y = b;
    int by_name = strcmp(x->skeleton, y->skeleton);
    return by_name ? by_name
                   : (int)(x->columns != y->columns ? x->columns - y->columns : x->rows - y->rows);
}

static double number_in(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static size_t list_tiles(const json_t *candidates, tile *tiles)
{
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(candidates) && count < MOST_TILES; i++) {
        tiles[count] = tile_of(json_array_get(candidates, i));
        if (!bsearch(&tiles[count], tiles, count, sizeof *tiles, tile_order))
            qsort(tiles, ++count, sizeof *tiles, tile_order);
    }
    return count;
}

static void mark_speeds(const chart *c)
{
    double step = pow(10, floor(log10(c->up.most / 2)));
    step *= c->up.most / step > 10 ? 2 : 1;
    for (int i = 0; i * step <= c->up.most; i++) {
        char label[32];
        snprintf(label, sizeof label, "%g", i * step);
        double y = ruler_place(&c->up, i * step);
        svg_line(c->stream, (point){c->across.start, y}, (point){c->across.end, y}, RULING);
        svg_text(c->stream, (point){c->across.start - 6, y + 4}, ANCHOR_END, FAINT_INK, label,
                 INT32_MAX);
    }
}

static void mark_tiles(const chart *c, const tile *tiles, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        char label[48] = "";
        if (tiles[i].rows)
            snprintf(label, sizeof label, "%ldx%ld", tiles[i].rows, tiles[i].columns);
        chart_mark_across(c, (double)i, label);
        if (i == 0 || strcmp(tiles[i].skeleton, tiles[i - 1].skeleton) != 0)
            svg_text(c->stream, (point){ruler_place(&c->across, (double)i), c->up.start - 6},
                     ANCHOR_MIDDLE, INK, tiles[i].skeleton, INT32_MAX);
    }
}

static void draw_candidate(const chart *c, const json_t *candidate, double place)
{
    bool is_winner = json_is_true(json_object_get(candidate, "winner")),
         is_heuristic = json_is_true(json_object_get(candidate, "heuristic"));
    const char *colour = is_winner ? ORANGE : is_heuristic ? GREEN : BLUE;
    point at = chart_place(c, place, number_in(candidate, "gflops"));
    fprintf(c->stream,
            "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"%d\" fill=\"%s\" fill-opacity=\"%s\"><title>",
            at.x, at.y, is_winner || is_heuristic ? 5 : 3, colour,
            is_winner || is_heuristic ? "1" : "0.5");
    svg_escape(c->stream, json_string_value(json_object_get(candidate, "schedule")), INT32_MAX);
    fputs("</title></circle>\n", c->stream);
    if (is_winner || is_heuristic)
        svg_text(c->stream, (point){at.x + (is_winner ? 8 : -8), at.y - 6},
                 is_winner ? ANCHOR_START : ANCHOR_END, colour,
                 !is_heuristic ? "winner"
                 : is_winner   ? "heuristic, the winner"
                               : "heuristic",
                 INT32_MAX);
}

static void draw_search(FILE *stream, const json_t *search, double top)
{
    const json_t *candidates = json_object_get(search, "candidates"),
                 *sizes = json_object_get(search, "shape");
    tile tiles[MOST_TILES];
    size_t count = list_tiles(candidates, tiles);
    double fastest = number_in(json_array_get(candidates, 0), "gflops"),
           share = number_in(search, "share_of_limit");
    double limit = share > 0 ? fastest / share : 0;
    chart c = {stream,
               {-0.5, (double)count - 0.5, 80, width - 30},
               {0, 1.1 * fmax(fmax(fastest, limit), 1e-9), top + chart_height - 60, top + 10}};
    char across[200];
    snprintf(across, sizeof across, "Tiles for %lldx%lldx%lld on %.100s",
             json_integer_value(json_array_get(sizes, 0)),
             json_integer_value(json_array_get(sizes, 1)),
             json_integer_value(json_array_get(sizes, 2)),
             json_string_value(json_object_get(search, "b")));
    mark_speeds(&c);
    mark_tiles(&c, tiles, count);
    chart_name_axes(&c, across, "GFLOP/s");
    if (limit > 0) {
        point left = chart_place(&c, c.across.least, limit);
        svg_line(stream, left, chart_place(&c, c.across.most, limit), PURPLE);
        svg_text(stream, (point){left.x + 6, left.y - 5}, ANCHOR_START, PURPLE, "the limit",
                 INT32_MAX);
    }
    /* The fastest are drawn last, on top. */
    for (size_t i = json_array_size(candidates); i-- > 0;) {
        const json_t *candidate = json_array_get(candidates, i);
        tile own = tile_of(candidate);
        const tile *found = bsearch(&own, tiles, count, sizeof *tiles, tile_order);
        if (found && json_is_null(json_object_get(candidate, "failure")))
            draw_candidate(&c, candidate, (double)(found - tiles));
    }
}

bool print_tile_chart(FILE *stream, const void *searches, fpjit_error *error)
{
    (void)error;
    size_t count = json_array_size(searches);
    svg_begin(
        stream, (point){width, heading_height + chart_height * (double)count}, "Speed by tile size",
        "Each dot is a schedule that was timed. Those over one tile differ in their other knobs.");
    for (size_t i = 0; i < count; i++)
        draw_search(stream, json_array_get(searches, i), heading_height + chart_height * (double)i);
    svg_end(stream);
    return true;
}
