#include "gpu/rig.h"

#include <dlfcn.h>
#include <stdlib.h>

job job_create(fpjit_device device, const char *written, int64_t rows, int64_t columns)
{
    job j = {.expected = tensor_new(written, rows, columns)};
    fpjit_error error;
    OK(fpjit_tensor_allocate_on(device, &j.x, sizeof j.x, spec_named("f32"), rows, columns,
                                &error));
    OK(fpjit_tensor_allocate_on(device, &j.q, sizeof j.q, j.expected.spec, rows, columns, &error));
    job_refill(&j, 1);
    return j;
}

void job_refill(job *j, uint64_t seed)
{
    dice d = {seed};
    fpjit_tensor x = tensor_normal(&d, j->x.rows, j->x.columns);
    fpjit_context *context = must_create_context("cpu", 1);
    fpjit_error error;
    OK(fpjit_quantize(context, &x, &j->expected, NULL, &error));
    OK(fpjit_memory_copy(j->x.device, j->x.codes.data, the_host, x.codes.data, x.codes.bytes, NULL,
                         &error));
    fpjit_context_free(context);
    fpjit_tensor_free(&x);
}

fpjit_status job_start(fpjit_context *context, const job *j, fpjit_stream stream,
                       fpjit_error *error)
{
    fpjit_cast_options options = {.size = sizeof options, .stream = stream};
    return fpjit_quantize(context, &j->x, &j->q, &options, error);
}

bool job_is_right(const job *j, fpjit_stream stream)
{
    fpjit_tensor q;
    fpjit_error error;
    OK(fpjit_tensor_clone(the_host, &q, sizeof q, &j->q, stream, &error));
    bool is_right =
        memcmp(q.codes.data, j->expected.codes.data, q.codes.bytes) == 0 &&
        (!q.scales.data || memcmp(q.scales.data, j->expected.scales.data, q.scales.bytes) == 0);
    fpjit_tensor_free(&q);
    return is_right;
}

void job_free(job *j)
{
    fpjit_tensor_free(&j->x);
    fpjit_tensor_free(&j->q);
    fpjit_tensor_free(&j->expected);
}

test_driver_controls *test_driver_open(void)
{
    const char *path = getenv("FPJIT_CUDA_DRIVER");
    void *library = path ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
    test_driver_controls *controls = library ? dlsym(library, TEST_DRIVER_CONTROLS) : NULL;
    cr_assert_not_null(controls, "FPJIT_CUDA_DRIVER must name the test driver, as ctest has it");
    return controls;
}

double loss_on_positive_fp8(fpjit_context *context, const char *model)
{
    enum { SIDE = 4, K = 4096 };
    static double values[SIDE * K];
    dice d = {1};
    for (int i = 0; i < SIDE * K; i++)
        values[i] = roll_uniform(&d);
    matrix a = matrix_quantize(values, (extent){SIDE, K}, &spec_named("e4m3")->value, 0);
    matrix b = matrix_transposed(&a), c = {0};
    pinned_product p = {&a, &b, "wgmma:tile=128x64", {false, true}, .accumulator = model};
    assert_passes(pinned_run(context, p, &c), "the product");
    double *x = matrix_values(&a, false), exact = 0, found = 0;
    for (int at = 0; at < SIDE * SIDE; at++) {
        found += float_of_bits((uint32_t)c.codes[at]);
        for (int k = 0; k < K; k++)
            exact += x[at / SIDE * K + k] * x[at % SIDE * K + k];
    }
    free(x);
    matrix_free(&a);
    matrix_free(&b);
    matrix_free(&c);
    return 1 - found / exact;
}
