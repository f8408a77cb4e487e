/* Times work on a GPU's default stream, by events, from a cold L2 cache. */
#ifndef FPJIT_RUNTIME_CUDA_STOPWATCH_H
#define FPJIT_RUNTIME_CUDA_STOPWATCH_H

#include "runtime/cuda/gpu.h"

typedef struct stopwatch {
    fpjit_context *context;
    gpu *device;
    CUevent start, end;
    fpjit_spec f32;
    fpjit_tensor evictor, largest;
} stopwatch;

typedef fpjit_status timed_work(void *argument, fpjit_error *error);

/* Close it whether this fails or not. It must stay where it is, and the context must outlast it. */
fpjit_status stopwatch_open(fpjit_context *context, int index, stopwatch *watch,
                            fpjit_error *error);
void stopwatch_close(stopwatch *watch);
/* The work is called with the GPU's context current. */
fpjit_status stopwatch_time(const stopwatch *watch, timed_work *work, void *argument,
                            double *seconds, fpjit_error *error);

#endif
