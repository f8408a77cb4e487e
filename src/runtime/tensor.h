/* The caller's tensors: their checks, and their planes as views. */
#ifndef FPJIT_RUNTIME_TENSOR_H
#define FPJIT_RUNTIME_TENSOR_H

#include "codegen/passes.h"
#include "runtime/view.h"

/* Keeps every count of bits, and their sums, far inside 64 bits. */
#define LARGEST_PLANE_BYTES (8 * MOST_ELEMENTS)

/* The column stride that marks prepacked codes as all zero so far. Only those can be written. */
#define BLANK_CODES INT64_MIN

/* From one matrix of a batch to the next. Several may share a block, so the plane moves by `bytes`
 * only once in `every` steps. In between, a prepacked one moves by `lines`. */
typedef struct plane_step {
    int64_t bytes, every, lines;
} plane_step;

/* A checked plane, in the tensor's own orientation. */
typedef struct bound_plane {
    view view;
    extent shape;
    uintptr_t start, end; /* Of the bytes that it touches; equal if it is empty. */
    plane_step step;      /* In a batch, whose first matrix has that view and shape. */
} bound_plane;

typedef struct bound_tensor {
    bound_plane *planes; /* Empty for the parts that it lacks. */
    int count;
    bool is_on_host;
    const int32_t *indexes; /* These two count in a batch. */
    int32_t last_index;
} bound_tensor;

fpjit_status shape_check(extent shape, fpjit_error *error);
fpjit_status tensors_check_count(const fpjit_graph *graph, fpjit_port port,
                                 const fpjit_tensor *array, size_t count, fpjit_error *error);
/* The array's stride is its first tensor's size, which may be an older or newer version's. */
fpjit_status tensors_read(const fpjit_tensor *array, size_t index, fpjit_tensor *tensor,
                          fpjit_error *error);

fpjit_status tensor_write(fpjit_tensor *theirs, size_t their_size, const fpjit_tensor *ours,
                          fpjit_error *error);
/* That it has a spec, and no plane which that spec would pass over. */
fpjit_status tensor_check_planes(const fpjit_tensor *tensor, fpjit_error *error);

static inline fpjit_plane *tensor_plane(fpjit_tensor *tensor, part which)
{
    fpjit_plane *named[BUILT_IN_PARTS] = {&tensor->codes, &tensor->scales, &tensor->zeros,
                                          &tensor->tensor_scale};
    return (int)which < BUILT_IN_PARTS ? named[which]
                                       : &tensor->more_planes[which - BUILT_IN_PARTS];
}

/* Gives each plane its bytes on the tensor's device, for fpjit_tensor_free. A prepacked one in the
 * host's memory starts as zeros. */
fpjit_status tensor_allocate_planes(fpjit_tensor *tensor, fpjit_error *error);

/* These three see through `transposed`. */
extent tensor_shape(const fpjit_tensor *tensor);
spec tensor_type(const fpjit_tensor *tensor);
layout tensor_layout(const fpjit_tensor *tensor, const spec *type);

bool tensor_has_type(const fpjit_tensor *tensor, const spec *expected);
fpjit_status tensor_refuse_type(const fpjit_tensor *tensor, const spec *expected,
                                fpjit_error *error);

/* `bound` comes with room for its planes. */
fpjit_status tensor_bind(fpjit_tensor *tensor, const storage *expected, bool writes,
                         bound_tensor *bound, fpjit_error *error);

/* For a multiple of FPJIT_PREPACKED_LINES. */
int64_t prepacked_bytes_before(fpjit_device device, const view *plane, int64_t line);

/* Dense rows at address 0. Returns their size in bytes, or INT64_MAX if that is too large. */
int64_t dense_view(extent shape, int bits, view *rows);

static inline bool plane_is_empty(const bound_plane *plane)
{
    return plane->start == plane->end;
}

bool plane_overlaps_itself(const bound_plane *plane);
bool planes_overlap(const bound_plane *a, const bound_plane *b);
bool planes_coincide(const bound_plane *a, const bound_plane *b);

#endif
