/* The planes of a tensor, each of which a file stores as a tensor of its own. */
#include "files/tensor_file.h"

#include <stddef.h>

static const struct {
    const char *name;
    size_t offset;
} parts[PART_COUNT] = {
    [PART_CODES] = {"codes", offsetof(fpjit_tensor, codes)},
    [PART_SCALES] = {"scales", offsetof(fpjit_tensor, scales)},
    [PART_ZEROS] = {"zeros", offsetof(fpjit_tensor, zeros)},
    [PART_TENSOR_SCALE] = {"tensor_scale", offsetof(fpjit_tensor, tensor_scale)},
};

const char *part_name(part p)
{
    return parts[p].name;
}

fpjit_plane *part_plane(const fpjit_tensor *tensor, part p)
{
    return (fpjit_plane *)((const char *)tensor + parts[p].offset);
}

part_set parts_allowed(const fpjit_spec *spec)
{
    fpjit_spec_info info = spec_info(spec);
    return PART_BIT(PART_CODES) | (info.zero ? PART_BIT(PART_ZEROS) : 0) |
           (info.scale ? PART_BIT(PART_SCALES) | PART_BIT(PART_TENSOR_SCALE) : 0);
}

part_set parts_needed(const fpjit_spec *spec)
{
    fpjit_spec_info info = spec_info(spec);
    return PART_BIT(PART_CODES) | (info.scale ? PART_BIT(PART_SCALES) : 0) |
           (info.has_zeros ? PART_BIT(PART_ZEROS) : 0) |
           (info.has_tensor_scale ? PART_BIT(PART_TENSOR_SCALE) : 0);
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
    fpjit_spec_info info = spec_info(t->spec);
    if (!((parts_needed(t->spec) | t->parts) & PART_BIT(p)))
        return (part_grid){0};
    /* A whole tensor is one block, even if it is empty. */
    if (p != PART_CODES && info.block_rows == FPJIT_WHOLE && info.block_columns == FPJIT_WHOLE)
        rows = columns = 1;
    switch (p) {
    case PART_CODES:
        return (part_grid){rows, columns, info.bits};
    case PART_SCALES:
    case PART_ZEROS:
        return (part_grid){blocks_in(rows, info.block_rows), blocks_in(columns, info.block_columns),
                           8 * (p == PART_ZEROS ? info.zero_bytes : info.scale_bytes)};
    case PART_TENSOR_SCALE:
        return (part_grid){1, 1, 32};
    case PART_COUNT:
        break;
    }
    return (part_grid){0};
}

size_t tensor_bytes(const fpjit_tensor *tensor)
{
    size_t bytes = 0;
    for (part p = 0; p < PART_COUNT; p++)
        bytes += part_plane(tensor, p)->bytes;
    return bytes;
}
