/* A two-layer MLP on weights of any spec: y = relu(x up^T) down^T. */
#ifndef MODEL_H
#define MODEL_H

#include <fpjit_files.h>

enum { X, UP, DOWN, INPUTS };

typedef struct model {
    fpjit_file *file;
    fpjit_spec *f32;
    fpjit_kernel *kernel;
    fpjit_tensor inputs[INPUTS], output; /* x and the output are the model's own memory. */
    fpjit_arguments arguments;
} model;

/* Maps the tensors "up" and "down", and prepares for so many rows of x. Free the model even if this
 * fails. */
fpjit_status model_load(model *m, fpjit_context *context, const char *path, int64_t rows,
                        fpjit_error *error);
/* It neither compiles nor allocates. */
fpjit_status model_run(const model *m, fpjit_error *error);
void model_free(model *m);

#endif
