/* The planes of a tensor, each of which a file stores as a tensor of its own. */
#include "files/tensor_file.h"

fpjit_plane_info plane_info(const fpjit_spec *spec, part p)
{
    static const char *const usual[PART_COUNT] = {"codes", "scales", "zeros", "tensor_scale"};
    fpjit_plane_info info = {.size = sizeof info};
    fpjit_spec_plane(spec, p, &info, NULL);
    if (!spec || !spec_info(spec).definition)
        info.name = usual[p];
    return info;
}

fpjit_plane *part_plane(const fpjit_tensor *tensor, part p)
{
    return fpjit_tensor_plane(tensor, p);
}

part_set parts_allowed(const fpjit_spec *spec)
{
    part_set allowed = 0;
    for (part p = 0; p < PART_COUNT; p++) {
        fpjit_plane_info info = {.size = sizeof info};
        fpjit_spec_plane(spec, p, &info, NULL);
        allowed |= info.bits ? PART_BIT(p) : 0;
    }
    return allowed;
}

part_set parts_needed(const fpjit_spec *spec)
{
    fpjit_spec_info info = spec_info(spec);
    part_set optional = (info.has_zeros ? 0 : PART_BIT(PART_ZEROS)) |
                        (info.has_tensor_scale ? 0 : PART_BIT(PART_TENSOR_SCALE));
    return parts_allowed(spec) & ~(info.definition ? 0 : optional);
}

part_set parts_carried(const fpjit_tensor *tensor)
{
    part_set carried = parts_needed(tensor->spec);
    for (part p = 0; p < PART_COUNT; p++)
        carried |= part_plane(tensor, p)->data ? PART_BIT(p) : 0;
    return carried & parts_allowed(tensor->spec);
}

static int64_t blocks_in(int64_t length, int64_t block)
{
    return length ? (length - 1) / block + 1 : 0;
}

part_grid part_grid_of(const named_tensor *t, part p)
{
    int64_t rows = t->view.rows, columns = t->view.columns;
    if (!t->spec)
        return p == PART_CODES ? (part_grid){rows, columns, t->dtype->bits} : (part_grid){0};
    if (!((parts_needed(t->spec) | t->parts) & PART_BIT(p)))
        return (part_grid){0};
    fpjit_plane_info plane = plane_info(t->spec, p);
    /* A whole tensor is one block, even if it is empty. */
    if (plane.block_rows == FPJIT_WHOLE && plane.block_columns == FPJIT_WHOLE)
        rows = columns = 1;
    return (part_grid){blocks_in(rows, plane.block_rows) * plane.table_rows,
                       blocks_in(columns, plane.block_columns) * plane.table_columns,
                       (int)plane.bits};
}

size_t tensor_bytes(const fpjit_tensor *tensor)
{
    size_t bytes = 0;
    for (part p = 0; p < PART_COUNT; p++)
        bytes += part_plane(tensor, p)->bytes;
    return bytes;
}
