#include "runtime/tensor.h"

#include "base/numbers.h"
#include "ir/definition.h"
#include "runtime/back_end.h"
#include "runtime/device.h"

#include <inttypes.h>

fpjit_status tensors_check_count(const fpjit_graph *graph, fpjit_port port,
                                 const fpjit_tensor *array, size_t count, fpjit_error *error)
{
    if (count == graph->port_counts[port] && array)
        return FPJIT_OK;
    return FAIL_ARGUMENT(error, "the graph's %s number %u, but %zu were given",
                         port == FPJIT_PORT_INPUT ? "inputs" : "outputs", graph->port_counts[port],
                         array ? count : 0);
}

fpjit_status shape_check(extent shape, fpjit_error *error)
{
    int64_t rows = shape.rows, columns = shape.columns;
    if (min64(rows, columns) < 0 ||
        saturating_multiply(max64(rows, 1), max64(columns, 1)) > MOST_ELEMENTS)
        return FAIL(
            error, FPJIT_ERROR_SHAPE, "the shape %" PRId64 "x%" PRId64 " is %s", rows, columns,
            min64(rows, columns) < 0 ? "negative" : "too large: the limit is 2^53 elements");
    return FPJIT_OK;
}

fpjit_status tensors_read(const fpjit_tensor *array, size_t index, fpjit_tensor *tensor,
                          fpjit_error *error)
{
    const char *at = (const char *)array + index * array->size;
    TRY(sized_read(tensor, sizeof *tensor, at, "fpjit_tensor", error));
    return shape_check((extent){tensor->rows, tensor->columns}, error);
}

fpjit_status tensor_write(fpjit_tensor *theirs, size_t their_size, const fpjit_tensor *ours,
                          fpjit_error *error)
{
    if (their_size < offsetof(fpjit_tensor, allocation) + sizeof(void *))
        return FAIL_ARGUMENT(error, "the size is %zu, not sizeof(fpjit_tensor)", their_size);
    if (their_size < sizeof *ours && ours->spec &&
        spec_count_parts(&ours->spec->value) > BUILT_IN_PARTS)
        return FAIL_ARGUMENT(
            error, "this fpjit_tensor has room for %d planes only; build with a newer fpjit.h",
            BUILT_IN_PARTS);
    theirs->size = their_size;
    return sized_write(theirs, ours, sizeof *ours, "fpjit_tensor", error);
}

fpjit_status tensor_check_planes(const fpjit_tensor *tensor, fpjit_error *error)
{
    if (!tensor->spec)
        return FAIL_ARGUMENT(error, "its spec is NULL");
    const spec *type = &tensor->spec->value;
    for (int which = type->written ? spec_count_parts(type) : BUILT_IN_PARTS; which < PARTS;
         which++)
        if (fpjit_tensor_plane(tensor, (size_t)which)->data)
            return FAIL_ARGUMENT(error, "it has a plane at index %d, but its spec has none there",
                                 which);
    if (type->written)
        return FPJIT_OK;
    if (tensor->zeros.data && type->element.kind != FORMAT_INTEGER)
        return FAIL_ARGUMENT(error, "it has zero points, but only integers can");
    if (!type->scaled && (tensor->scales.data || tensor->zeros.data || tensor->tensor_scale.data))
        return FAIL_ARGUMENT(
            error,
            "it has a plane for the %s, but its spec has no block; for one scale, add "
            "block=tensor",
            part_names[tensor->scales.data  ? PART_SCALES
                       : tensor->zeros.data ? PART_ZEROS
                                            : PART_TENSOR_SCALE]);
    return FPJIT_OK;
}

extent tensor_shape(const fpjit_tensor *tensor)
{
    return extent_flipped((extent){tensor->rows, tensor->columns}, tensor->transposed);
}

spec tensor_type(const fpjit_tensor *tensor)
{
    spec type = tensor->transposed ? spec_transposed(&tensor->spec->value) : tensor->spec->value;
    return spec_with_supplied(type, tensor->zeros.data, tensor->tensor_scale.data);
}

fpjit_plane *fpjit_tensor_plane(const fpjit_tensor *tensor, size_t index)
{
    return tensor && index < PARTS ? tensor_plane((fpjit_tensor *)tensor, (part)index) : NULL;
}

static bool is_prepacked(const fpjit_tensor *tensor, const spec *type)
{
    for (size_t i = 1; type->written && i < PARTS; i++)
        if (fpjit_tensor_plane(tensor, i)->layout == FPJIT_LAYOUT_PREPACKED)
            return true;
    return tensor->codes.layout == FPJIT_LAYOUT_PREPACKED;
}

layout tensor_layout(const fpjit_tensor *tensor, const spec *type)
{
    const fpjit_plane *codes = &tensor->codes;
    const format *element = &type->element;
    bool strided = codes->layout == FPJIT_LAYOUT_STRIDED && !type->written;
    bool by_columns = strided && tensor->rows != 1 && codes->row_stride != 0 &&
                      magnitude_of(codes->row_stride) < magnitude_of(codes->column_stride);
    return (layout){.flipped = by_columns != tensor->transposed,
                    .unpacked = strided && element->bits != container_bits(element->bits),
                    .prepacked = is_prepacked(tensor, type)};
}

int64_t dense_view(extent shape, int bits, view *rows)
{
    int64_t row_bytes = divide_up(saturating_multiply(shape.columns, bits), 8);
    int64_t bytes = saturating_multiply(shape.rows, row_bytes);
    *rows = (view){.strides = {saturating_multiply(row_bytes, 8), bits}, .bits = bits};
    return bytes > LARGEST_PLANE_BYTES ? INT64_MAX : bytes;
}

static fpjit_status set_strides(const fpjit_plane *plane, bound_plane *bound, fpjit_error *error)
{
    extent *strides = &bound->view.strides;
    bool strided = plane->layout == FPJIT_LAYOUT_STRIDED;
    if (plane->layout == FPJIT_LAYOUT_DENSE) {
        if (plane->row_stride || plane->column_stride)
            return FAIL_ARGUMENT(error,
                                 "they have strides, so their layout must be FPJIT_LAYOUT_ROWS or "
                                 "FPJIT_LAYOUT_STRIDED");
        return FPJIT_OK;
    }
    if (!strided && plane->layout != FPJIT_LAYOUT_ROWS)
        return FAIL_ARGUMENT(error, "%d is not an fpjit_layout", (int)plane->layout);
    if (!strided && plane->column_stride)
        return FAIL_ARGUMENT(error, "a column stride needs FPJIT_LAYOUT_STRIDED");

    /* The stride of an axis with one entry means nothing, and libraries put anything there. */
    extent given = {bound->shape.rows > 1 ? plane->row_stride : 0,
                    bound->shape.columns > 1 ? plane->column_stride : bound->view.bits / 8};
    if (magnitude_of(given.rows) > (uint64_t)(LARGEST_PLANE_BYTES / bound->shape.rows) ||
        magnitude_of(given.columns) > (uint64_t)(LARGEST_PLANE_BYTES / bound->shape.columns))
        return FAIL(error, FPJIT_ERROR_BUFFER, "their strides reach past any buffer");
    *strides = (extent){8 * given.rows, strided ? 8 * given.columns : strides->columns};
    return FPJIT_OK;
}

static fpjit_status check_reach(const fpjit_plane *plane, bound_plane *bound, fpjit_error *error)
{
    int64_t down = (bound->shape.rows - 1) * bound->view.strides.rows;
    int64_t along = (bound->shape.columns - 1) * bound->view.strides.columns;
    uint64_t before = (uint64_t)-(min64(down, 0) + min64(along, 0)) / 8;
    uint64_t after = (uint64_t)divide_up(max64(down, 0) + max64(along, 0) + bound->view.bits, 8);
    if (!plane->data)
        return FAIL(error, FPJIT_ERROR_BUFFER, "their data is NULL");
    if (before > plane->offset)
        return FAIL(error, FPJIT_ERROR_BUFFER,
                    "their negative strides reach %" PRIu64 " bytes back, but the offset is %zu",
                    before, plane->offset);
    if (plane->offset > plane->bytes || after > plane->bytes - plane->offset)
        return FAIL(error, FPJIT_ERROR_BUFFER,
                    "the buffer is too small: %" PRId64 "x%" PRId64 " of them need %" PRIu64
                    " bytes, but it has %zu",
                    bound->shape.rows, bound->shape.columns, plane->offset + after, plane->bytes);
    bound->view.address = (uintptr_t)plane->data + plane->offset;
    bound->start = bound->view.address - before;
    bound->end = bound->view.address + after;
    return FPJIT_OK;
}

static fpjit_status bind_plane(const fpjit_plane *plane, extent shape, int bits, bool writes,
                               bound_plane *bound, fpjit_error *error)
{
    bound->shape = shape;
    bound->start = bound->end = 0;
    if (shape.rows == 0 || shape.columns == 0) {
        bound->view = view_of_zeros(bits);
        return FPJIT_OK;
    }
    dense_view(shape, bits, &bound->view);
    TRY(set_strides(plane, bound, error));
    TRY(check_reach(plane, bound, error));
    if (writes && plane_overlaps_itself(bound))
        return FAIL(error, FPJIT_ERROR_BUFFER, "their strides make them overlap each other");
    return FPJIT_OK;
}

int64_t prepacked_bytes_before(fpjit_device device, const view *plane, int64_t line)
{
    return line / back_end_of(device)->prepacking->lines_a_row *
           ((plane->strides.rows + plane->strides.columns) / 8);
}

/* In a slice, the offset counts the lines before it, and the row stride all that there are. */
static fpjit_status bind_prepacked(fpjit_tensor *tensor, const storage *expected, part which,
                                   extent shape, bool writes, bound_plane *bound,
                                   fpjit_error *error)
{
    const fpjit_plane *plane = tensor_plane(tensor, which);
    const prepack_calls *prepacking = back_end_of(tensor->device)->prepacking;
    *bound = (bound_plane){.shape = shape,
                           .start = (uintptr_t)plane->data,
                           .end = (uintptr_t)plane->data + plane->bytes};
    spec lines = tensor->transposed ? spec_transposed(&expected->type) : expected->type;
    bool is_marked = plane->layout == FPJIT_LAYOUT_PREPACKED;
    bool is_slice =
        is_marked && plane->row_stride >= tensor->rows && plane->row_stride <= MOST_ELEMENTS;
    extent whole = {is_slice ? plane->row_stride : tensor->rows, tensor->columns};
    int64_t bytes = prepacking->view(&lines, which, whole, &bound->view);
    if (bytes < 0 && !is_marked)
        return bind_plane(plane, shape, storage_part_bits(expected, which), writes, bound, error);
    if (writes && plane->column_stride != BLANK_CODES)
        return FAIL_ARGUMENT(error, "they are prepacked, and so cannot be written");
    if (!is_marked || (writes && !prepacking->is_written) || plane->bytes != (size_t)bytes ||
        plane->offset > (size_t)(whole.rows - tensor->rows) ||
        plane->offset % FPJIT_PREPACKED_LINES != 0 || bound->start % 16 != 0 ||
        (bytes && !plane->data))
        return FAIL_ARGUMENT(error, "the tensor is marked as prepacked, but they are not as "
                                    "fpjit_prepacked_tensor gave them");
    bound->view.address += bound->start + (uintptr_t)prepacked_bytes_before(
                                              tensor->device, &bound->view, (int64_t)plane->offset);
    return FPJIT_OK;
}

static fpjit_status bind_part(fpjit_tensor *tensor, const storage *expected, part which,
                              bool writes, bound_plane *bound, fpjit_error *error)
{
    int bits = storage_part_bits(expected, which);
    const spec *type = &tensor->spec->value;
    const fpjit_plane *plane = tensor_plane(tensor, which);
    extent shape = {tensor->rows, tensor->columns};
    if (which != PART_CODES || type->written)
        shape = spec_part_shape(type, which, shape);
    fpjit_status status = FPJIT_OK;
    if (type->written && plane->layout == FPJIT_LAYOUT_STRIDED && bits != container_bits(bits))
        status = FAIL_ARGUMENT(error,
                               "a written format's entries of %d bits are packed, so only their "
                               "rows can have a stride",
                               bits);
    else if (expected->layout.prepacked)
        status = bind_prepacked(tensor, expected, which, shape, writes, bound, error);
    else
        status = bind_plane(plane, shape, bits, writes, bound, error);
    if (status != FPJIT_OK)
        error_prefix(error, "the %s%s", type->written ? "plane " : "", spec_part_name(type, which));
    bound->view.strides = extent_flipped(bound->view.strides, tensor->transposed);
    bound->shape = extent_flipped(bound->shape, tensor->transposed);
    return status;
}

bool tensor_has_type(const fpjit_tensor *tensor, const spec *expected)
{
    /* The common case is spared the copy, which shows in the time of a small launch. */
    if (spec_is_bare(expected))
        return spec_same_storage(&tensor->spec->value, expected);
    spec type = tensor_type(tensor);
    /* An empty grid has no data to show whether there are zero points. */
    if (type.scaled && (tensor->rows == 0 || tensor->columns == 0) && !block_is_tensor(type.block))
        type.has_zeros = expected->has_zeros;
    return spec_same_storage(&type, expected);
}

fpjit_status tensor_refuse_type(const fpjit_tensor *tensor, const spec *expected,
                                fpjit_error *error)
{
    spec type = tensor_type(tensor);
    bool is_namesake = type.written && expected->written && type.written != expected->written &&
                       strcmp(type.written->name, expected->written->name) == 0;
    return FAIL_ARGUMENT(error, "it is %.200s, but the graph has %s%.200s", spec_spell(&type).text,
                         is_namesake ? "another definition of " : "", spec_spell(expected).text);
}

fpjit_status tensor_bind(fpjit_tensor *tensor, const storage *expected, bool writes,
                         bound_tensor *bound, fpjit_error *error)
{
    TRY(device_check(tensor->device, error));
    bound->is_on_host = tensor->device.kind == FPJIT_CPU;
    TRY(tensor_check_planes(tensor, error));
    const spec *type = &expected->type;
    if (!tensor_has_type(tensor, type))
        return tensor_refuse_type(tensor, type, error);
    if (writes && tensor->is_read_only)
        return FAIL_ARGUMENT(error, "it is read-only, as a slice is that shares a scale or a byte "
                                    "with the rest of its tensor");

    /* Whole bytes can be gathered from any layout, but a bit stream only along its length. */
    layout found = tensor_layout(tensor, type);
    int bits = storage_code_bits(expected);
    bool is_packed_alike = found.unpacked == expected->layout.unpacked &&
                           found.prepacked == expected->layout.prepacked;
    if (!is_packed_alike || ((bits % 8 != 0 || found.prepacked || type->written) &&
                             found.flipped != expected->layout.flipped))
        return FAIL_ARGUMENT(
            error,
            "it is %s differently from the tensor that the kernel was prepared for; pass "
            "one like it to fpjit_prepare",
            is_packed_alike ? "transposed" : "packed");

    bound->count = spec_is_bare(type) ? 1 : spec_count_parts(type);
    for (part which = PART_CODES; (int)which < bound->count; which++) {
        bound_plane *plane = &bound->planes[which];
        plane->start = plane->end = 0;
        if (which == PART_CODES || spec_has_part(type, which))
            TRY(bind_part(tensor, expected, which, writes, plane, error));
    }
    return FPJIT_OK;
}

fpjit_status fpjit_tensor_describe(fpjit_tensor *tensor, size_t tensor_size, const fpjit_spec *type,
                                   int64_t rows, int64_t columns, fpjit_error *error)
{
    REQUIRE(tensor, error);
    if (!type)
        return FAIL_ARGUMENT(error, "spec is NULL");
    TRY(shape_check((extent){rows, columns}, error));
    const spec *value = &type->value;
    extent shape = {rows, columns};
    view unused;
    fpjit_tensor ours = {.spec = type, .rows = rows, .columns = columns};
    for (part which = PART_CODES; (int)which < PARTS; which++)
        if (spec_has_part(value, which))
            tensor_plane(&ours, which)->bytes = (size_t)dense_view(
                spec_part_shape(value, which, shape), spec_part_bits(value, which), &unused);
    return tensor_write(tensor, tensor_size, &ours, error);
}
