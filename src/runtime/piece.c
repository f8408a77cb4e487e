#include "runtime/piece.h"

#include "base/numbers.h"
#include "ir/definition.h"
#include "runtime/back_end.h"

#include <inttypes.h>

/* Along one axis of the tensor as it is stored. */
typedef struct span {
    const char *name; /* As the caller sees the axis. */
    int64_t length, size;
    int64_t start; /* If it repeats, pieces start at each multiple of this. */
    bool repeats;
} span;

typedef struct piece {
    const fpjit_tensor *tensor;
    spec type;
    span spans[2]; /* Down, then along. */
} piece;

static int64_t side_of(extent e, int axis)
{
    return axis ? e.columns : e.rows;
}

static piece piece_of(const fpjit_tensor *t, extent start, extent size, bool repeats)
{
    piece p = {t, spec_with_supplied(t->spec->value, t->zeros.data, t->tensor_scale.data)};
    for (int axis = 0; axis < 2; axis++) {
        int seen = axis != t->transposed;
        p.spans[axis] = (span){seen ? "columns" : "rows", axis ? t->columns : t->rows,
                               side_of(size, seen), side_of(start, seen), repeats};
    }
    return p;
}

static bool is_multiple(int64_t a, int64_t unit)
{
    return round_down(a, unit) == a;
}

static bool ends_whole(const span *s, int64_t unit)
{
    return is_multiple(s->start + s->size, unit) ||
           (s->start + s->size == s->length && !(s->repeats && s->start));
}

static bool lies_in_one_block(const span *s, int64_t block)
{
    if (block == FPJIT_WHOLE)
        return true;
    return s->repeats ? block % s->start == 0 && s->size <= s->start
                      : s->start % block + s->size <= block;
}

/* In bits, from one block's entries to the next one's. Strides have not been checked yet. */
static uint64_t block_stride(const piece *p, part which, int axis)
{
    const fpjit_plane *plane = fpjit_tensor_plane(p->tensor, which);
    view dense;
    dense_view(spec_part_shape(&p->type, which, (extent){p->tensor->rows, p->tensor->columns}),
               spec_part_bits(&p->type, which), &dense);
    bool is_given =
        axis ? plane->layout == FPJIT_LAYOUT_STRIDED : plane->layout != FPJIT_LAYOUT_DENSE;
    uint64_t stride = is_given ? 8 * (uint64_t)(axis ? plane->column_stride : plane->row_stride)
                               : (uint64_t)side_of(dense.strides, axis);
    return stride * (uint64_t)side_of(spec_part_entries(&p->type, which), axis);
}

static uint64_t bits_before(const piece *p, part which, int axis, int64_t place)
{
    return (uint64_t)divide_down(place, side_of(spec_part_block(&p->type, which), axis)) *
           block_stride(p, which, axis);
}

static int64_t bytes_before(const piece *p, part which, int axis, int64_t place)
{
    return (int64_t)bits_before(p, which, axis, place) / 8;
}

/* ---- Checks ---- */

static fpjit_status refuse_cut(const span *s, int64_t unit, const char *what, fpjit_error *error)
{
    if (unit == FPJIT_WHOLE)
        return FAIL(error, FPJIT_ERROR_SHAPE, "its %s cannot be cut, since %s spans them all",
                    s->name, what);
    return FAIL(error, FPJIT_ERROR_SHAPE,
                "%" PRId64 " %s %s %" PRId64 " would cut %s, which has %" PRId64 " of them",
                s->size, s->name, s->repeats ? "in steps of" : "from", s->start, what, unit);
}

/* Where values depend on their neighbours or on their places, these must stay as they are. */
static fpjit_status check_decoding(const piece *p, int axis, fpjit_error *error)
{
    const span *s = &p->spans[axis];
    int64_t run = side_of(spec_rotated_run(&p->type), axis);
    if (!is_multiple(s->start, run) || !ends_whole(s, run))
        return refuse_cut(s, run, "a rotated run", error);
    const definition *d = p->type.written;
    if (!d)
        return FPJIT_OK;
    int own = axis != p->type.is_turned;
    if (!is_multiple(s->start, side_of(d->period, own)))
        return refuse_cut(s, side_of(d->period, own), "the decoder's period", error);
    for (const node *n = d->decoder->nodes + 1; n < d->decoder->nodes + d->decoder->count; n++) {
        int64_t block = side_of(n->grain, own);
        if (node_class(n) == CLASS_REDUCTION &&
            !(is_multiple(s->start, block) && ends_whole(s, block)))
            return refuse_cut(s, block, "a block that the decoder reduces", error);
    }
    return FPJIT_OK;
}

static bool is_prepacked(const piece *p, part which)
{
    return fpjit_tensor_plane(p->tensor, which)->layout == FPJIT_LAYOUT_PREPACKED;
}

static fpjit_status check_lines(const span *s, int axis, bool takes_parts, fpjit_error *error)
{
    if (axis)
        return refuse_cut(s, FPJIT_WHOLE, "a prepacked line", error);
    if (is_multiple(s->start, FPJIT_PREPACKED_LINES) ||
        (takes_parts && lies_in_one_block(s, FPJIT_PREPACKED_LINES)))
        return FPJIT_OK;
    return refuse_cut(s, FPJIT_PREPACKED_LINES, "a group of prepacked lines", error);
}

static fpjit_status check_plane(const piece *p, part which, int axis, bool *shares,
                                fpjit_error *error)
{
    const span *s = &p->spans[axis];
    int64_t block = side_of(spec_part_block(&p->type, which), axis);
    bool starts_block = is_multiple(s->start, block);
    if (!starts_block && !lies_in_one_block(s, block))
        return refuse_cut(s, block, "a block", error);
    int64_t first = s->repeats && !starts_block && block != FPJIT_WHOLE ? block : s->start;
    if (bits_before(p, which, axis, first) % 8 != 0)
        return FAIL(error, FPJIT_ERROR_SHAPE,
                    "%s %s %" PRId64 " would start inside a byte of the %s", s->name,
                    s->repeats ? "in steps of" : "from", s->start, spec_part_name(&p->type, which));
    bool ends_byte =
        bits_before(p, which, axis, s->start + s->size) % 8 == 0 || ends_whole(s, FPJIT_WHOLE);
    *shares = *shares || !starts_block || !ends_whole(s, block) || !ends_byte;
    return FPJIT_OK;
}

/* `shares` is set if writing the piece would change other values too. */
static fpjit_status check_piece(const piece *p, bool takes_parts_of_strips, bool *shares,
                                fpjit_error *error)
{
    for (int axis = 0; axis < 2; axis++) {
        const span *s = &p->spans[axis];
        if (s->start == 0 && s->size == s->length)
            continue;
        TRY(check_decoding(p, axis, error));
        for (part which = PART_CODES; (int)which < spec_count_parts(&p->type); which++) {
            if (!spec_has_part(&p->type, which))
                continue;
            TRY(is_prepacked(p, which) ? check_lines(s, axis, takes_parts_of_strips, error)
                                       : check_plane(p, which, axis, shares, error));
        }
    }
    return FPJIT_OK;
}

static fpjit_status check_inside(const span *s, int64_t first, fpjit_error *error)
{
    if (first >= 0 && s->size >= 0 && s->size <= s->length && first <= s->length - s->size)
        return FPJIT_OK;
    return FAIL(error, FPJIT_ERROR_SHAPE,
                "%" PRId64 " %s from %" PRId64 " do not lie within its %" PRId64, s->size, s->name,
                first, s->length);
}

/* ---- Slices ---- */

static void move_plane(const piece *p, part which, fpjit_plane *plane)
{
    if (plane->layout == FPJIT_LAYOUT_PREPACKED) {
        plane->row_stride = plane->row_stride ? plane->row_stride : p->tensor->rows;
        plane->offset += (size_t)p->spans[0].start;
        return;
    }
    for (int axis = 0; axis < 2; axis++)
        plane->offset += (size_t)bytes_before(p, which, axis, p->spans[axis].start);
    if (plane->layout != FPJIT_LAYOUT_DENSE || p->spans[1].size == p->tensor->columns)
        return;
    plane->layout = FPJIT_LAYOUT_ROWS;
    plane->row_stride =
        (int64_t)block_stride(p, which, 0) / spec_part_entries(&p->type, which).rows / 8;
}

fpjit_status fpjit_tensor_slice(const fpjit_tensor *tensor, int64_t first_row, int64_t rows,
                                int64_t first_column, int64_t columns, fpjit_tensor *view_out,
                                size_t view_size, fpjit_error *error)
{
    REQUIRE(tensor, error);
    REQUIRE(view_out, error);
    fpjit_tensor whole;
    TRY(tensors_read(tensor, 0, &whole, error));
    TRY(tensor_check_planes(&whole, error));
    piece p = piece_of(&whole, (extent){first_row, first_column}, (extent){rows, columns}, false);
    for (int axis = 0; axis < 2; axis++)
        TRY(check_inside(&p.spans[axis], p.spans[axis].start, error));
    bool shares = whole.is_read_only;
    TRY(check_piece(&p, false, &shares, error));
    if (shares && view_size < sizeof whole)
        return FAIL_ARGUMENT(error, "this fpjit_tensor cannot be read-only; use a newer fpjit.h");

    fpjit_tensor cut = whole;
    for (part which = PART_CODES; (int)which < spec_count_parts(&p.type); which++)
        if (spec_has_part(&p.type, which))
            move_plane(&p, which, tensor_plane(&cut, which));
    cut.rows = p.spans[0].size;
    cut.columns = p.spans[1].size;
    cut.is_read_only = shares;
    cut.allocation = view_out == tensor ? whole.allocation : NULL;
    return tensor_write(view_out, view_size, &cut, error);
}

/* ---- Batches ---- */

fpjit_status batch_read(const fpjit_batch *given, fpjit_batch *ours, fpjit_error *error)
{
    TRY(sized_read(ours, sizeof *ours, given, "fpjit_batch", error));
    if (ours->count < 0 || ours->count > INT32_MAX)
        return FAIL_ARGUMENT(error, "a batch has from 0 to 2^31 - 1 members, not %" PRId64,
                             ours->count);
    if (!ours->inputs || !ours->outputs)
        return FAIL_ARGUMENT(error, "a batch needs a window for each input and each output");
    return FPJIT_OK;
}

extent window_shape(const fpjit_window *window, const fpjit_tensor *tensor)
{
    extent whole = tensor_shape(tensor);
    return (extent){window->rows ? window->rows : whole.rows,
                    window->columns ? window->columns : whole.columns};
}

static piece piece_of_window(const fpjit_window *window, const fpjit_tensor *tensor)
{
    return piece_of(tensor, (extent){window->row_step, window->column_step},
                    window_shape(window, tensor), true);
}

int64_t window_code_step(const fpjit_window *window, const fpjit_tensor *tensor)
{
    piece p = piece_of_window(window, tensor);
    return bytes_before(&p, PART_CODES, 0, p.spans[0].start) +
           bytes_before(&p, PART_CODES, 1, p.spans[1].start);
}

static fpjit_status check_reach(const piece *p, const fpjit_window *window, int64_t count,
                                bound_tensor *bound, fpjit_error *error)
{
    if (window->row_step < 0 || window->column_step < 0)
        return FAIL_ARGUMENT(error, "its window's steps are negative");
    bound->indexes = window->indexes;
    bound->last_index = INT32_MAX;
    for (const span *s = p->spans; s < p->spans + 2; s++) {
        int64_t steps = window->indexes ? 0 : count - 1;
        if (count > 0)
            TRY(check_inside(s, saturating_multiply(steps, s->start), error));
        if (s->start)
            bound->last_index = (int32_t)min64(bound->last_index, (s->length - s->size) / s->start);
    }
    for (int64_t i = 0; window->indexes && bound->is_on_host && i < count; i++)
        if (window->indexes[i] < 0 || window->indexes[i] > bound->last_index)
            return FAIL(error, FPJIT_ERROR_SHAPE,
                        "index %" PRId64 " is %d, but must be from 0 to %d", i, window->indexes[i],
                        bound->last_index);
    return FPJIT_OK;
}

static fpjit_status check_written(const piece *p, const fpjit_window *window, int64_t count,
                                  bool shares, fpjit_error *error)
{
    if (window->indexes)
        return FAIL_ARGUMENT(error, "only an input can have indexes");
    if (count > 1 && p->spans[0].start < p->spans[0].size && p->spans[1].start < p->spans[1].size)
        return FAIL(error, FPJIT_ERROR_BUFFER, "the batch's members would write over each other");
    if (shares)
        return FAIL(
            error, FPJIT_ERROR_SHAPE,
            "its windows share scales or bytes with their neighbours, and so cannot be written");
    return FPJIT_OK;
}

static fpjit_status find_step(const piece *p, part which, const view *first, plane_step *step,
                              fpjit_error *error)
{
    *step = (plane_step){.every = 1};
    for (int axis = 0; axis < 2; axis++) {
        int64_t start = p->spans[axis].start;
        int64_t block = is_prepacked(p, which) ? FPJIT_PREPACKED_LINES
                                               : side_of(spec_part_block(&p->type, which), axis);
        if (start == 0 || block == FPJIT_WHOLE)
            continue;
        int64_t every = divide_up(block, start), place = every * start;
        if (step->bytes && every != step->every)
            return FAIL(error, FPJIT_ERROR_SHAPE,
                        "a window that moves both ways must move by whole blocks");
        step->every = every;
        step->lines = is_prepacked(p, which) ? start % block : 0;
        step->bytes += is_prepacked(p, which)
                           ? prepacked_bytes_before(p->tensor->device, first, place)
                           : bytes_before(p, which, axis, place);
    }
    return FPJIT_OK;
}

fpjit_status window_bind(const fpjit_window *window, const fpjit_tensor *tensor, int64_t count,
                         bool writes, bool in_product, bound_tensor *bound, fpjit_error *error)
{
    piece p = piece_of_window(window, tensor);
    TRY(check_reach(&p, window, count, bound, error));
    /* A step that is never taken may be anything. */
    for (int axis = 0; axis < 2 && (window->indexes ? bound->last_index == 0 : count <= 1); axis++)
        p.spans[axis].start = 0;
    bool shares = false;
    TRY(check_piece(&p, !in_product, &shares, error));
    if (writes)
        TRY(check_written(&p, window, count, shares, error));
    for (part which = PART_CODES; (int)which < bound->count; which++) {
        bound_plane *plane = &bound->planes[which];
        plane->step = (plane_step){.every = 1};
        if (!spec_has_part(&p.type, which) || plane_is_empty(plane))
            continue;
        extent size = {p.spans[0].size, p.spans[1].size};
        plane->shape = extent_flipped(spec_part_shape(&p.type, which, size), tensor->transposed);
        TRY(find_step(&p, which, &plane->view, &plane->step, error));
    }
    return FPJIT_OK;
}
