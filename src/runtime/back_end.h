/* All that the rest of the library knows of a kind of device. Only registry.c names one. */
#ifndef FPJIT_RUNTIME_BACK_END_H
#define FPJIT_RUNTIME_BACK_END_H

#include "runtime/kernel.h"
#include "runtime/view.h"

/* The first argument is the device's index. A copy may have the host's memory at either end. */
typedef struct memory_calls {
    fpjit_status (*allocate)(int index, size_t bytes, void **memory, fpjit_error *error);
    void (*free)(int index, void *memory);
    fpjit_status (*copy)(int index, void *to, const void *from, size_t bytes, fpjit_stream stream,
                         fpjit_error *error);
    /* From the host's memory, which is free again as soon as this returns. */
    fpjit_status (*write)(int index, void *to, const void *from, size_t bytes, fpjit_stream stream,
                          fpjit_error *error);
    fpjit_status (*clear)(int index, void *memory, size_t bytes, fpjit_stream stream,
                          fpjit_error *error);
} memory_calls;

/* Learns of a stream's work without waiting for all of it: one f32 that it made, or its time. */
typedef struct stream_watch stream_watch;
typedef fpjit_status timed_work(void *argument, fpjit_error *error);

/* For a device whose work is queued. Close what was opened, whether that failed or not. */
typedef struct stream_calls {
    fpjit_status (*synchronize)(int index, fpjit_stream stream, fpjit_error *error);
    fpjit_status (*is_captured)(int index, fpjit_stream stream, bool *is_captured,
                                fpjit_error *error);

    /* `cache_bytes` gets the size of the device's last cache. */
    fpjit_status (*open_watch)(int index, stream_watch **watch, int64_t *cache_bytes,
                               fpjit_error *error);
    void (*close_watch)(stream_watch *watch);
    /* Receiving waits only for the work that came before the number was sent. */
    fpjit_status (*send)(const stream_watch *watch, const float *there, fpjit_stream stream,
                         fpjit_error *error);
    fpjit_status (*receive)(const stream_watch *watch, float *number, fpjit_error *error);
    /* Of what the work puts on the default stream. */
    fpjit_status (*time)(const stream_watch *watch, timed_work *work, void *argument,
                         double *seconds, fpjit_error *error);
} stream_calls;

/* Weights are prepacked with a line for each column of B. A kernel either writes that order itself,
 * or the host does in `rearrange`. A back end has one of those two calls. */
typedef struct prepack_calls {
    /* From address 0. Returns the plane's size in bytes, or -1 if it is never prepacked. */
    int64_t (*view)(const spec *type, part which, extent lines, view *plane);
    int lines_a_row; /* Of such a view. */
    /* Whether any plane of such lines is prepacked on the job's target. */
    bool (*applies)(const compilation *job, const spec *type);
    fpjit_status (*is_written)(int index, const spec *type, bool *is_written, fpjit_error *error);
    /* Gives `made` its planes, from rows in the host's memory. */
    fpjit_status (*rearrange)(fpjit_tensor *lines, fpjit_tensor *made, fpjit_error *error);
} prepack_calls;

struct bound_run;

struct back_end {
    const memory_calls *memory;
    const stream_calls *streams; /* NULL if the host's own threads do the work. */
    const prepack_calls *prepacking;
    const schedule_space *schedules;
    /* NULL if all schedules give the same bits. Otherwise the others are held against this one. */
    const char *reference_schedule;
    bool takes_access_hints;
    size_t state_bytes;

    /* Reads its options for a new context, and checks that the device can be used. */
    fpjit_status (*join_context)(fpjit_context *context, const fpjit_context_options *options,
                                 fpjit_error *error);
    /* A job starts with one of these two. The second is for code that is only to be shown or
     * exported. */
    fpjit_status (*open_device)(compilation *job, fpjit_error *error);
    fpjit_status (*open_target)(compilation *job, const char *name, fpjit_error *error);
    fpjit_status (*open_compiler)(compilation *job, fpjit_error *error);
    unit_limit (*limits)(const compilation *job);
    /* These two allocate under an arena guard. The first makes the program and source. */
    void (*generate)(compilation *job);
    void (*print_lanes)(const fpjit_kernel *kernel, text *out);
    fpjit_status (*compile)(const compilation *job, bool as_text, object_code *code,
                            fpjit_error *error);
    /* For the CPU: the source of an object that defines NAME as these bytes, and NAME_bytes. */
    void (*write_data)(compilation *job, const char *name, object_code data);
    fpjit_status (*load)(const compilation *job, object_code code, fpjit_error *error);
    /* If set, it may refuse a loaded kernel whose instructions this device gets wrong. */
    fpjit_status (*vet)(fpjit_context *context, const fpjit_kernel *kernel, fpjit_error *error);
    /* If set, it exports the kernels that vetting this job's would need. */
    fpjit_status (*export_vetting)(const compilation *job, fpjit_error *error);
    /* Also takes a kernel that was never loaded. */
    void (*unload)(fpjit_kernel *kernel);

    workspace_needs (*measure)(const fpjit_kernel *kernel, const extent *shapes, int64_t members);
    fpjit_status (*run)(const struct bound_run *run, fpjit_error *error);
    /* A run that finds its own workspace if it has none, and reaches the host's tensors. */
    fpjit_status (*call)(fpjit_context *context, struct bound_run *run, fpjit_error *error);
};

/* The device must have passed device_check. */
const back_end *back_end_of(fpjit_device device);
/* NULL if the name is meant for a device, as "cuda:1" is, and not for a target. */
const back_end *back_end_of_target(const char *name);

#endif
