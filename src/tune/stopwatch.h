/* Times work on a device's default stream, from a cold cache. */
#ifndef FPJIT_TUNE_STOPWATCH_H
#define FPJIT_TUNE_STOPWATCH_H

#include "runtime/back_end.h"

typedef struct stopwatch {
    fpjit_context *context;
    const stream_calls *streams;
    stream_watch *timer;
    fpjit_spec f32;
    fpjit_tensor evictor, largest;
} stopwatch;

/* Close it whether this fails or not. It must stay where it is, and the context must outlast it. */
fpjit_status stopwatch_open(fpjit_context *context, fpjit_device device, stopwatch *watch,
                            fpjit_error *error);
void stopwatch_close(stopwatch *watch);
fpjit_status stopwatch_time(const stopwatch *watch, timed_work *work, void *argument,
                            double *seconds, fpjit_error *error);

#endif
