/* Quantizes weights to a format that no hardware has, and multiplies by them. */
#include <fpjit.h>

#include <stdio.h>

enum { OUTPUTS = 2, INPUTS = 4 };

int main(void)
{
    float w[OUTPUTS][INPUTS] = {{0.1F, 0.2F, 0.3F, 0.4F}, {-8, 6, -4, 2}};
    float x[INPUTS] = {1, 1, 1, 1}, y[OUTPUTS] = {0};

    fpjit_context *context = NULL;
    fpjit_spec *f32 = NULL, *novel = NULL;
    fpjit_tensor weights, activations, product, q = {0};
    fpjit_error error;
    /* FPJIT_OK is 0, so each chain stops at its first error. */
    bool failed = fpjit_context_create(NULL, &context, &error) ||
                  fpjit_spec_parse("f32", &f32, &error) ||
                  fpjit_spec_parse("e3m1:bias=5,block=32,scale=e8m0", &novel, &error) ||
                  fpjit_tensor_describe(&weights, sizeof weights, f32, OUTPUTS, INPUTS, &error) ||
                  fpjit_tensor_describe(&activations, sizeof activations, f32, 1, INPUTS, &error) ||
                  fpjit_tensor_describe(&product, sizeof product, f32, 1, OUTPUTS, &error) ||
                  fpjit_tensor_allocate(&q, sizeof q, novel, OUTPUTS, INPUTS, &error);
    weights.codes.data = w;
    activations.codes.data = x;
    product.codes.data = y;

    failed = failed || fpjit_quantize(context, &weights, &q, NULL, &error);
    q.transposed = true;
    failed = failed || fpjit_matmul(context, &activations, &q, &product, NULL, &error);
    if (failed)
        fprintf(stderr, "%s\n", error.message);
    else
        printf("%g %g\n", (double)y[0], (double)y[1]);

    fpjit_tensor_free(&q);
    fpjit_spec_free(novel);
    fpjit_spec_free(f32);
    fpjit_context_free(context);
    return failed;
}
