/* One region of a loop nest: its phases, their tiles, and the call of each vector loop. */
#include "runtime/cpu/nest.h"

#include "base/numbers.h"
#include "runtime/cpu/sums.h"

/* Shorter pieces would leave too many cache lines half written. */
enum { SHORTEST_BYPASSING_ROW = 512 };
enum { LONGEST_GAPPED_ROW = 512, GAPPED_ROWS_AHEAD = 16 };

/* The blocks that a window touches. */
static inline window blocks_of(window scope, extent block, bool flipped)
{
    if (block.rows != 1 || block.columns != 1) {
        extent first = {divide_down(scope.first.rows, block.rows),
                        divide_down(scope.first.columns, block.columns)};
        scope.size.rows = divide_up(scope.first.rows + scope.size.rows, block.rows) - first.rows;
        scope.size.columns =
            divide_up(scope.first.columns + scope.size.columns, block.columns) - first.columns;
        scope.first = first;
    }
    return (window){extent_flipped(scope.first, flipped), extent_flipped(scope.size, flipped)};
}

static inline view plane_of(const walker *w, const slot *s)
{
    return view_flipped(s->plane < PLANE_STORAGES ? w->own_planes[s->plane]
                                                  : w->run->planes[s->plane],
                        s->plane_flipped);
}

static inline bool is_usable_in_place(const view *plane, const slot *s, window piece,
                                      extent granule)
{
    if (plane->has_slack)
        return true;
    return s->access != ACCESS_MERGE && plane->bits == s->bits &&
           plane->strides.columns == s->bits && piece.first.columns * s->bits % 8 == 0 &&
           ((piece.size.rows & (granule.rows - 1)) |
            (piece.size.columns & (granule.columns - 1))) == 0;
}

/* From a place in this region to the same place in the next. */
static int64_t prefetch_distance(const walker *w, const view *plane, const buffer *b)
{
    extent strides = extent_flipped(plane->strides, b->flipped);
    /* The hardware sees no stream in short rows with gaps, such as one head's in a cache. */
    if (w->area.columns * plane->bits <= 8L * LONGEST_GAPPED_ROW &&
        strides.rows > 2 * w->area.columns * plane->bits)
        return GAPPED_ROWS_AHEAD * strides.rows / 8;
    if (w->region.columns < w->area.columns)
        return divide_down(w->region.columns, b->block.columns) * strides.columns / 8;
    return divide_down(w->region.rows, b->block.rows) * strides.rows / 8;
}

static slot_argument bind_plane(walker *w, const slot *s, window scope)
{
    const buffer *b = &w->loop_nest->buffers[s->buffer];
    buffer_place *place = &w->places[s->buffer];
    window piece = blocks_of(scope, b->block, b->flipped);
    view plane = plane_of(w, s);
    if (!is_usable_in_place(&plane, s, piece, b->granule)) {
        place->is_staging = s->writes;
        if (!s->writes)
            view_gather(&plane, piece, (tile_buffer){place->data, place->pitch, s->bits});
        return (slot_argument){(uintptr_t)place->data, place->pitch, 0};
    }

    slot_argument direct = {view_address(&plane, piece.first), plane.strides.rows / 8, 0};
    if (s->prefetch_quarters)
        direct.hint = prefetch_distance(w, &plane, b);
    if (s->writes && plane.bypasses_cache &&
        piece.size.columns * s->bits / 8 >= SHORTEST_BYPASSING_ROW) {
        uintptr_t offsets = direct.address | (uintptr_t)direct.pitch;
        direct.hint = offsets % CACHE_LINE == 0 ? CACHE_LINE : offsets % 16 == 0 ? 16 : 0;
    }
    return direct;
}

static slot_argument bind_buffer(const walker *w, const slot *s, window region)
{
    const buffer *b = &w->loop_nest->buffers[s->buffer];
    const buffer_place *place = &w->places[s->buffer];
    slot_argument bound = {(uintptr_t)place->data, place->pitch, 0};
    if (s->access == ACCESS_SPREAD || s->access == ACCESS_REDUCE || s->access == ACCESS_TABLE) {
        extent first = blocks_of(region, b->block, false).first;
        bound.address -=
            (uintptr_t)(first.rows * place->pitch + first.columns * (b->entry_bits / 8));
    }
    return bound;
}

/* A region's buffer as a plane, with the loop nest's own places. */
static view view_of_buffer(const walker *w, int index, window region)
{
    const buffer_place *place = &w->places[index];
    view own = {.strides = {8 * place->pitch, 32}, .bits = 32};
    own.address =
        (uintptr_t)place->data -
        view_address(&own, blocks_of(region, w->loop_nest->buffers[index].block, false).first);
    return own;
}

static slot_argument bind_slot(walker *w, const slot *s, window scope, window region)
{
    if (s->access != ACCESS_SUM && s->access != ACCESS_TABLE)
        return s->plane == NO_PLANE ? bind_buffer(w, s, region) : bind_plane(w, s, scope);
    view from = s->plane == NO_PLANE ? view_of_buffer(w, s->terms, region) : plane_of(w, s);
    window piece = blocks_of(scope, w->loop_nest->buffers[s->buffer].block, false);
    tile_buffer to = {w->places[s->buffer].data, w->places[s->buffer].pitch, s->bits};
    if (s->access == ACCESS_TABLE)
        view_gather_tables(&from, piece, s->entries, to);
    else
        view_add_up(&from, frame_shape(&s->summed.terms, w->run->shapes), &s->summed, piece, to);
    return bind_buffer(w, s, scope);
}

static void write_back(walker *w, const slot *s, window scope)
{
    const buffer *b = &w->loop_nest->buffers[s->buffer];
    buffer_place *place = &w->places[s->buffer];
    view plane = plane_of(w, s);
    window piece = blocks_of(scope, b->block, b->flipped);
    tile_buffer staged = {place->data, place->pitch, s->bits};
    if (s->access == ACCESS_MERGE)
        view_merge(&plane, piece, staged, s->combines == BY_TOTAL);
    else
        view_scatter(&plane, piece, staged);
    place->is_staging = false;
}

static void run_phase(walker *w, const phase *p, window scope, window region)
{
    loop_arguments *arguments = w->arguments;
    for (int k = 0; k < p->loop_count; k++) {
        const vector_loop *at = p->vector_loops[k];
        window piece = blocks_of(scope, at->block, at->flipped);
        arguments->first = piece.first;
        arguments->size = piece.size;
        for (int i = 0; i < at->slot_count; i++)
            arguments->slots[i] = bind_slot(w, &at->slots[i], scope, region);
        cpu_function_at(w->run->kernel, at->function).vector_loop(arguments);
        for (int i = 0; i < at->slot_count; i++)
            if (w->places[at->slots[i].buffer].is_staging)
                write_back(w, &at->slots[i], scope);
    }
}

/* The ragged end is a tile of its own, so that only it is copied through a buffer. */
static int64_t next_length(int64_t left, int64_t most, int64_t step)
{
    return left >= most ? most : left < step ? left : left & -step;
}

static void run_tiles(walker *w, const phase *p, window region)
{
    int64_t step = w->loop_nest->step;
    window tile = region;
    for (int64_t row = 0; row < region.size.rows; row += tile.size.rows) {
        tile.first.rows = region.first.rows + row;
        tile.size.rows =
            next_length(region.size.rows - row, w->tile.rows, w->loop_nest->transposes ? step : 1);
        for (int64_t column = 0; column < region.size.columns; column += tile.size.columns) {
            tile.first.columns = region.first.columns + column;
            tile.size.columns = next_length(region.size.columns - column, w->tile.columns, step);
            run_phase(w, p, tile, region);
        }
    }
}

void walker_run_region(walker *w, window region)
{
    const loop_nest *s = w->loop_nest;
    w->arguments->whole = w->whole;
    w->arguments->words = w->run->words;
    for (int i = 0; i < s->buffer_count; i++)
        if (s->buffers[i].needs_clearing)
            memset(w->places[i].data, 0, (size_t)w->places[i].bytes);
    for (int i = 0; i < s->phase_count; i++) {
        if (s->phases[i]->tiled)
            run_tiles(w, s->phases[i], region);
        else
            run_phase(w, s->phases[i], region, region);
    }
}

void walker_cover(walker *w, window area)
{
    for (int64_t row = 0; row < area.size.rows; row += w->region.rows)
        for (int64_t column = 0; column < area.size.columns; column += w->region.columns)
            walker_run_region(w, (window){{area.first.rows + row, area.first.columns + column},
                                          {min64(w->region.rows, area.size.rows - row),
                                           min64(w->region.columns, area.size.columns - column)}});
}

void finish_stores(void)
{
#if defined(__x86_64__)
    __builtin_ia32_sfence();
#endif
}
