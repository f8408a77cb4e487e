/* Quantizes weights to a format that no hardware has, and multiplies by them. */
#include <fpjit.h>
#include <stdio.h>

int main(void)
{
    float w[2][4] = {{0.1F, 0.2F, 0.3F, 0.4F}, {-8, 6, -4, 2}}, x[4] = {1, 1, 1, 1}, y[2] = {0};
    fpjit_context *context = NULL;
    fpjit_spec *f32 = NULL, *novel = NULL;
    fpjit_tensor q = {0};
    fpjit_error error;
    /* FPJIT_OK is 0, so each chain stops at its first error. */
    bool failed = fpjit_context_create(NULL, &context, &error) ||
                  fpjit_spec_parse("f32", &f32, &error) ||
                  fpjit_spec_parse("e3m1:bias=5,block=32,scale=e8m0", &novel, &error) ||
                  fpjit_tensor_allocate(&q, sizeof q, novel, 2, 4, &error);
    fpjit_tensor weights = {sizeof weights, f32, .rows = 2, .columns = 4, .codes = {w, sizeof w}};
    fpjit_tensor input = {sizeof input, f32, .rows = 1, .columns = 4, .codes = {x, sizeof x}};
    fpjit_tensor output = {sizeof output, f32, .rows = 1, .columns = 2, .codes = {y, sizeof y}};

    failed = failed || fpjit_quantize(context, &weights, &q, NULL, &error);
    q.transposed = true;
    failed = failed || fpjit_matmul(context, &input, &q, &output, NULL, &error);
    failed ? fprintf(stderr, "%s\n", error.message) : printf("%g %g\n", (double)y[0], (double)y[1]);
    fpjit_tensor_free(&q);
    fpjit_spec_free(novel);
    fpjit_spec_free(f32);
    fpjit_context_free(context);
    return failed;
}
