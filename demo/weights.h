/* The matrices that the demo works on: a file's, or seeded ones. */
#ifndef FPJIT_DEMO_WEIGHTS_H
#define FPJIT_DEMO_WEIGHTS_H

#include "files/tensor_file.h"

typedef struct weights {
    tensor_file file;
    fpjit_tensor *matrices;
    size_t count;
} weights;

/* With a NULL path, makes the layers of a small transformer block. */
bool weights_open(weights *w, const char *path, const fpjit_spec *f32, fpjit_error *error);
void weights_close(weights *w);

/* Bell-shaped f32 values with this deviation, of which a few are outliers, as in trained models. */
void fill_seeded(const fpjit_tensor *t, float deviation, unsigned short seed);

#endif
