/* Whether planes share bytes. Where that is hard to tell, the answer is yes. */
#include "runtime/tensor.h"

#include "base/numbers.h"

/* Each entry has bytes of its own if the axis with the longer stride steps over the other. */
bool plane_overlaps_itself(const bound_plane *plane)
{
    uint64_t down = magnitude_of(plane->view.strides.rows);
    uint64_t along = magnitude_of(plane->view.strides.columns);
    uint64_t bits = (uint64_t)plane->view.bits;
    uint64_t row_span = (uint64_t)(plane->shape.columns - 1) * along + bits;
    uint64_t column_span = (uint64_t)(plane->shape.rows - 1) * down + bits;
    bool one_row = plane->shape.rows == 1, one_column = plane->shape.columns == 1;
    return !((one_column || along >= bits) && (one_row || down >= row_span)) &&
           !((one_row || down >= bits) && (one_column || along >= column_span));
}

/* Slices of one matrix share a longer stride, and may still use different parts of each period. */
static bool are_interleaved(const bound_plane *a, const bound_plane *b)
{
    uint64_t periods[2], widths[2];
    for (int i = 0; i < 2; i++) {
        const bound_plane *p = i ? b : a;
        bool by_columns =
            magnitude_of(p->view.strides.rows) < magnitude_of(p->view.strides.columns);
        extent strides = extent_flipped(p->view.strides, by_columns);
        uint64_t length = (uint64_t)extent_flipped(p->shape, by_columns).columns;
        periods[i] = magnitude_of(strides.rows) / 8;
        widths[i] = ((length - 1) * magnitude_of(strides.columns) + (uint64_t)p->view.bits + 7) / 8;
    }
    if (periods[0] != periods[1] || periods[0] == 0)
        return false;
    uint64_t distance = (b->start % periods[0] + periods[0] - a->start % periods[0]) % periods[0];
    return distance >= widths[0] && distance + widths[1] <= periods[0];
}

bool planes_overlap(const bound_plane *a, const bound_plane *b)
{
    return a->start < b->end && b->start < a->end && !are_interleaved(a, b);
}

bool planes_coincide(const bound_plane *a, const bound_plane *b)
{
    return a->view.address == b->view.address && a->view.bits == b->view.bits &&
           extent_equal(a->shape, b->shape) && extent_equal(a->view.strides, b->view.strides);
}
