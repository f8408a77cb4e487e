/* Tensors whose memory is the library's. Each has a record of what it was given, so that the caller
 * may change the view, and still free it. */
#include "os/lasting.h"
#include "runtime/device.h"
#include "runtime/tensor.h"

#include <inttypes.h>
#include <stdlib.h>

struct fpjit_allocation {
    fpjit_spec *spec;
    fpjit_device device;
    void *planes[PARTS];
    bool is_lasting[PARTS];
};

static fpjit_status allocate_plane(struct fpjit_allocation *record, part which,
                                   const fpjit_plane *plane, fpjit_error *error)
{
    record->is_lasting[which] =
        plane->layout == FPJIT_LAYOUT_PREPACKED && record->device.kind == FPJIT_CPU;
    if (!record->is_lasting[which])
        return fpjit_memory_allocate(record->device, plane->bytes, &record->planes[which], error);
    record->planes[which] = lasting_allocate(plane->bytes);
    return record->planes[which]
               ? FPJIT_OK
               : FAIL(error, FPJIT_ERROR_MEMORY, "out of memory for %zu bytes", plane->bytes);
}

fpjit_status tensor_allocate_planes(fpjit_tensor *tensor, fpjit_error *error)
{
    struct fpjit_allocation *record = tensor->allocation = calloc(1, sizeof *record);
    if (!record)
        return FAIL_MEMORY(error);
    record->spec = fpjit_spec_retain(tensor->spec);
    record->device = tensor->device;
    fpjit_status status = FPJIT_OK;
    for (part which = PART_CODES; (int)which < PARTS && status == FPJIT_OK; which++) {
        fpjit_plane *plane = tensor_plane(tensor, which);
        status = allocate_plane(record, which, plane, error);
        plane->data = record->planes[which];
    }
    if (status == FPJIT_OK)
        return FPJIT_OK;
    fpjit_tensor_free(tensor);
    error_prefix(error, "a %" PRId64 "x%" PRId64 " tensor", tensor->rows, tensor->columns);
    return status;
}

/* After a failure, the caller's tensor is empty, and so safe to free. */
static fpjit_status hand_over(fpjit_status status, fpjit_tensor *made, fpjit_tensor *theirs,
                              size_t their_size, fpjit_error *error)
{
    if (status == FPJIT_OK)
        status = tensor_write(theirs, their_size, made, error);
    if (status != FPJIT_OK) {
        fpjit_tensor_free(made);
        tensor_write(theirs, their_size, &(fpjit_tensor){0}, NULL);
    }
    return status;
}

fpjit_status fpjit_tensor_allocate_on(fpjit_device device, fpjit_tensor *tensor, size_t tensor_size,
                                      const fpjit_spec *type, int64_t rows, int64_t columns,
                                      fpjit_error *error)
{
    REQUIRE(tensor, error);
    fpjit_tensor made = {0};
    fpjit_status status = device_check(device, error);
    if (status == FPJIT_OK)
        status = fpjit_tensor_describe(&made, sizeof made, type, rows, columns, error);
    made.device = device;
    if (status == FPJIT_OK)
        status = tensor_allocate_planes(&made, error);
    return hand_over(status, &made, tensor, tensor_size, error);
}

fpjit_status fpjit_tensor_allocate(fpjit_tensor *tensor, size_t tensor_size, const fpjit_spec *type,
                                   int64_t rows, int64_t columns, fpjit_error *error)
{
    return fpjit_tensor_allocate_on((fpjit_device){FPJIT_CPU}, tensor, tensor_size, type, rows,
                                    columns, error);
}

static fpjit_status copy_tensor(fpjit_device device, fpjit_tensor *made,
                                const fpjit_tensor *original, fpjit_stream stream,
                                fpjit_error *error)
{
    REQUIRE(original, error);
    fpjit_tensor from;
    TRY(device_check(device, error));
    TRY(tensors_read(original, 0, &from, error));
    *made = from;
    made->device = device;
    made->is_read_only = false;
    TRY(tensor_allocate_planes(made, error));
    for (part which = PART_CODES; (int)which < PARTS; which++)
        TRY(fpjit_memory_copy(device, tensor_plane(made, which)->data, from.device,
                              tensor_plane(&from, which)->data, tensor_plane(&from, which)->bytes,
                              stream, error));
    return FPJIT_OK;
}

fpjit_status fpjit_tensor_clone(fpjit_device device, fpjit_tensor *copy, size_t copy_size,
                                const fpjit_tensor *original, fpjit_stream stream,
                                fpjit_error *error)
{
    REQUIRE(copy, error);
    if (copy == original)
        return FAIL_ARGUMENT(error, "the copy would replace its original");
    fpjit_tensor made = {0};
    return hand_over(copy_tensor(device, &made, original, stream, error), &made, copy, copy_size,
                     error);
}

void fpjit_tensor_free(fpjit_tensor *tensor)
{
    struct fpjit_allocation *record = tensor ? tensor->allocation : NULL;
    if (!record)
        return;
    for (part which = PART_CODES; (int)which < PARTS; which++) {
        if (record->is_lasting[which])
            lasting_free(record->planes[which]);
        else
            fpjit_memory_free(record->device, record->planes[which]);
        tensor_plane(tensor, which)->data = NULL;
    }
    fpjit_spec_free(record->spec);
    free(record);
    tensor->allocation = NULL;
}
