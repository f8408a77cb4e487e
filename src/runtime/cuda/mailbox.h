/* One f32 on its way from a GPU to the host. Reading it waits only for the work that came before it
 * was sent, so a stream need not run dry. */
#ifndef FPJIT_RUNTIME_CUDA_MAILBOX_H
#define FPJIT_RUNTIME_CUDA_MAILBOX_H

#include "runtime/cuda/gpu.h"

/* All zeros is one that is closed. */
typedef struct mailbox {
    gpu *device;
    CUevent arrival;
    float *number; /* In pinned memory, since a copy to any other would wait. */
} mailbox;

/* Close it whether this fails or not. */
fpjit_status mailbox_open(int index, mailbox *box, fpjit_error *error);
void mailbox_close(mailbox *box);
fpjit_status mailbox_send(const mailbox *box, const float *there, CUstream stream,
                          fpjit_error *error);
fpjit_status mailbox_read(const mailbox *box, float *number, fpjit_error *error);

#endif
