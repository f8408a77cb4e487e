/* A graph that the library builds for one call, with the tensors that it will run on. */
#ifndef FPJIT_OPS_ONE_LINE_H
#define FPJIT_OPS_ONE_LINE_H

#include "ir/compose.h"

enum { MOST_CALL_INPUTS = 7, MOST_CALL_OUTPUTS = 5, MOST_CALL_PARAMETERS = 2 };

typedef struct call {
    fpjit_graph *graph;
    fpjit_tensor inputs[MOST_CALL_INPUTS], outputs[MOST_CALL_OUTPUTS];
    double parameters[MOST_CALL_PARAMETERS];
    fpjit_arguments arguments;
    const char *schedule;
} call;

/* A spec for the library's own tensors. It has no text. */
#define BARE_SPEC(type) (&(const fpjit_spec){.value = (type)})

/* Its name goes before any error. */
fpjit_status tensor_read_named(const fpjit_tensor *given, const char *name, fpjit_tensor *ours,
                               fpjit_error *error);

/* For a call that takes only the seed and the stream. */
fpjit_status read_plain_options(const fpjit_cast_options *given, fpjit_cast_options *ours,
                                fpjit_error *error);

/* From here to call_finish, the graph keeps the first error. */
void call_begin(call *c, const uint64_t *seed, fpjit_stream stream);
fpjit_value call_input(call *c, const fpjit_tensor *given, const char *name);
fpjit_value call_parameter(call *c, double number, const char *name);
/* Chooses whatever parts the spec has. */
fpjit_value call_cast(call *c, fpjit_value x, spec type);
/* The f32 values that a cast of x to this spec would start from. */
fpjit_value rotated_for(fpjit_graph *graph, fpjit_value x, const spec *type);
/* Gives the spec of a tensor that the caller will make the graph's next output. */
spec call_result(call *c, const fpjit_tensor *given, const char *name);
/* Casts the value to the tensor's spec. */
void call_output(call *c, const fpjit_tensor *given, const char *name, fpjit_value value);
/* Prepares the kernel for its tensors' device, and frees the graph. */
fpjit_status call_prepare(call *c, fpjit_context *context, fpjit_kernel **kernel,
                          fpjit_error *error);
/* The same, and runs it once. */
fpjit_status call_finish(call *c, fpjit_context *context, fpjit_error *error);

/* Writes the largest magnitude in x, or 0 if it is empty. */
fpjit_status call_amax(fpjit_context *context, const fpjit_tensor *x, const fpjit_tensor *amax,
                       fpjit_stream stream, fpjit_error *error);

#endif
