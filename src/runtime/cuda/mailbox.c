#include "runtime/cuda/mailbox.h"

static fpjit_status make_parts(mailbox *box, fpjit_error *error)
{
    const cuda_driver *driver = box->device->driver;
    TRY(DRIVER_CALL(driver, error, cuEventCreate, &box->arrival, 0));
    return DRIVER_CALL(driver, error, cuMemAllocHost, (void **)&box->number, sizeof *box->number);
}

fpjit_status mailbox_open(int index, mailbox *box, fpjit_error *error)
{
    *box = (mailbox){0};
    visit v;
    TRY(gpu_open(index, &box->device, error));
    TRY(visit_begin(box->device, &v, error));
    return visit_end(v, make_parts(box, error), error);
}

void mailbox_close(mailbox *box)
{
    visit v;
    if (box->arrival && visit_begin(box->device, &v, NULL) == FPJIT_OK) {
        const cuda_driver *driver = box->device->driver;
        /* A copy may still be on its way. */
        if (box->number && driver->cuCtxSynchronize() == CUDA_SUCCESS)
            driver->cuMemFreeHost(box->number);
        driver->cuEventDestroy(box->arrival);
        visit_end(v, FPJIT_OK, NULL);
    }
    *box = (mailbox){0};
}

fpjit_status mailbox_send(const mailbox *box, const float *there, CUstream stream,
                          fpjit_error *error)
{
    const cuda_driver *driver = box->device->driver;
    visit v;
    TRY(visit_begin(box->device, &v, error));
    fpjit_status status = DRIVER_CALL(driver, error, cuMemcpyAsync, (CUdeviceptr)box->number,
                                      (CUdeviceptr)there, sizeof *there, stream);
    if (status == FPJIT_OK)
        status = DRIVER_CALL(driver, error, cuEventRecord, box->arrival, stream);
    return visit_end(v, status, error);
}

fpjit_status mailbox_read(const mailbox *box, float *number, fpjit_error *error)
{
    visit v;
    TRY(visit_begin(box->device, &v, error));
    TRY(visit_end(v, DRIVER_CALL(box->device->driver, error, cuEventSynchronize, box->arrival),
                  error));
    *number = *box->number;
    return FPJIT_OK;
}
