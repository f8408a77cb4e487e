#include "weights.h"

#include <stdlib.h>

void fill_seeded(const fpjit_tensor *t, float deviation, unsigned short seed)
{
    unsigned short state[3] = {1, 2, seed};
    float *values = t->codes.data;
    for (int64_t i = 0; i < t->rows * t->columns; i++) {
        double bell = 2 * (erand48(state) + erand48(state) + erand48(state)) - 3;
        values[i] = (float)(bell * deviation * (erand48(state) < 0.005 ? 6 : 1));
    }
}

static bool make_seeded(weights *w, const fpjit_spec *f32, fpjit_error *error)
{
    static const int64_t shapes[][2] = {{3072, 1024}, {1024, 1024}, {4096, 1024}, {1024, 4096}};
    size_t count = sizeof shapes / sizeof *shapes;
    w->matrices = calloc(count, sizeof *w->matrices);
    if (!w->matrices)
        return REFUSE_MEMORY(error);
    for (; w->count < count; w->count++) {
        fpjit_tensor *t = &w->matrices[w->count];
        if (fpjit_tensor_allocate(t, sizeof *t, f32, shapes[w->count][0], shapes[w->count][1],
                                  error) != FPJIT_OK)
            return false;
        fill_seeded(t, 0.05F, (unsigned short)w->count);
    }
    return true;
}

bool weights_open(weights *w, const char *path, const fpjit_spec *f32, fpjit_error *error)
{
    if (!path)
        return make_seeded(w, f32, error);
    if (!tensor_file_open(&w->file, path, NULL, error))
        return false;
    w->matrices = calloc(w->file.count + 1, sizeof *w->matrices);
    if (!w->matrices)
        return REFUSE_MEMORY(error);
    /* Biases, masks and the like are not multiplied by, so they are left out. */
    for (const named_tensor *t = w->file.tensors; t < w->file.tensors + w->file.count; t++) {
        if (!tensor_is_real(t) || t->shape.rank != 2 || t->view.rows == 0 || t->view.columns == 0)
            continue;
        if (t->storage)
            return REFUSE(error, "another tool has quantized %s; give a model of floats", path);
        if (!check_decodable(t, error))
            return REFUSE_IN(error, "tensor '%s'", t->name);
        w->matrices[w->count++] = t->view;
    }
    return w->count > 0 || REFUSE(error, "%s holds no matrix of floats", path);
}

void weights_close(weights *w)
{
    for (size_t i = 0; !w->file.path && i < w->count; i++)
        fpjit_tensor_free(&w->matrices[i]);
    free(w->matrices);
    tensor_file_close(&w->file);
}
