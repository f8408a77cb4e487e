/* The job of quantize.c, with every tensor in a GPU's memory. */
#include <fpjit.h>

#include <stdio.h>

enum { OUTPUTS = 2, INPUTS = 4 };

static const fpjit_device host = {FPJIT_CPU}, gpu = {FPJIT_CUDA, 0};

static fpjit_status upload(fpjit_tensor *t, const fpjit_spec *f32, int64_t rows,
                           const float *values, fpjit_error *error)
{
    fpjit_status status = fpjit_tensor_allocate_on(gpu, t, sizeof *t, f32, rows, INPUTS, error);
    return status
               ? status
               : fpjit_memory_copy(gpu, t->codes.data, host, values, t->codes.bytes, NULL, error);
}

int main(void)
{
    float w[OUTPUTS * INPUTS] = {0.1F, 0.2F, 0.3F, 0.4F, -8, 6, -4, 2};
    float x[INPUTS] = {1, 1, 1, 1}, y[OUTPUTS] = {0};

    fpjit_context *context = NULL;
    fpjit_spec *f32 = NULL, *novel = NULL;
    fpjit_tensor weights = {0}, activations = {0}, product = {0}, q = {0};
    fpjit_error error;
    bool failed =
        fpjit_context_create(NULL, &context, &error) || fpjit_spec_parse("f32", &f32, &error) ||
        fpjit_spec_parse("e3m1:bias=5,block=32,scale=e8m0", &novel, &error) ||
        upload(&weights, f32, OUTPUTS, w, &error) || upload(&activations, f32, 1, x, &error) ||
        fpjit_tensor_allocate_on(gpu, &q, sizeof q, novel, OUTPUTS, INPUTS, &error) ||
        fpjit_tensor_allocate_on(gpu, &product, sizeof product, f32, 1, OUTPUTS, &error) ||
        fpjit_quantize(context, &weights, &q, NULL, &error);
    q.transposed = true;
    /* Both kernels are only queued. The copy waits for them. */
    failed = failed || fpjit_matmul(context, &activations, &q, &product, NULL, &error) ||
             fpjit_memory_copy(host, y, gpu, product.codes.data, sizeof y, NULL, &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        printf("%g %g\n", (double)y[0], (double)y[1]);

    fpjit_tensor *tensors[] = {&weights, &activations, &product, &q};
    for (int i = 0; i < 4; i++)
        fpjit_tensor_free(tensors[i]);
    fpjit_spec_free(novel);
    fpjit_spec_free(f32);
    fpjit_context_free(context);
    return failed;
}
