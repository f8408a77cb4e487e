/* Tensors whose memory is the library's. The sanitizers' run shows that none leaks or dangles. */
#include "fixture.h"

TestSuite(ownership, .init = set_up, .fini = clean_up);

static const fpjit_device host = {FPJIT_CPU};

Test(ownership, a_tensor_keeps_its_spec_alive)
{
    fpjit_spec *type = NULL;
    fpjit_tensor q, copy;
    OK(fpjit_spec_parse("e2m1", &type, &error));
    OK(fpjit_tensor_allocate(&q, sizeof q, type, 1, 2, &error));
    fpjit_spec_free(type);
    fpjit_tensor x = tensor_on("f32", 1, 2, (float[]){1, -6}, NULL);
    OK(fpjit_quantize(context, &x, &q, NULL, &error));
    OK(fpjit_tensor_clone(host, &copy, sizeof copy, &q, NULL, &error));
    fpjit_tensor_free(&q);
    cr_expect_str_eq(fpjit_spec_text(copy.spec), "e2m1");
    cr_expect_eq(*(uint8_t *)copy.codes.data, 0xf2);
    fpjit_tensor_free(&copy);
}

Test(ownership, freeing_takes_only_what_was_allocated)
{
    float own[2] = {3, 4};
    fpjit_tensor borrowed = tensor_on("f32", 1, 2, own, NULL),
                 q = tensor_new("int8:block=row", 2, 8);
    fpjit_tensor_free(&borrowed);
    cr_expect_eq(borrowed.codes.data, own);

    q.codes.data = (char *)q.codes.data + 8;
    q.tensor_scale = (fpjit_plane){own, sizeof *own};
    q.device.kind = FPJIT_CUDA;
    fpjit_tensor_free(&q);
    cr_expect(!q.codes.data && !q.scales.data && !q.allocation && own[0] == 3);
    fpjit_tensor_free(&q);
    fpjit_tensor_free(NULL);
}

Test(ownership, a_prepacked_view_is_not_the_callers_to_free)
{
    float product = 0;
    fpjit_tensor w = tensor_on("f32", 1, 1, &(float){3}, NULL), b,
                 y = tensor_on("f32", 1, 1, &product, NULL);
    fpjit_prepacked *prepacked = NULL;
    OK(fpjit_prepack(context, &w, NULL, &prepacked, &error));
    OK(fpjit_prepacked_tensor(prepacked, &b, sizeof b, &error));
    fpjit_tensor_free(&b);
    OK(fpjit_matmul(context, &w, &b, &y, NULL, &error));
    cr_expect_eq(product, 9);
    fpjit_prepacked_free(prepacked);
}

Test(ownership, after_a_failure_the_tensor_is_empty)
{
    fpjit_tensor t, original = tensor_on("f32", 0, 1, NULL, NULL);
    memset(&t, 0xab, sizeof t);
    FAILS(fpjit_tensor_allocate(&t, sizeof t, spec_named("f32"), -1, 1, &error), FPJIT_ERROR_SHAPE,
          "negative");
    cr_expect(t.size == sizeof t && !t.codes.data && !t.allocation);
    memset(&t, 0xab, sizeof t);
    original.rows = -1;
    FAILS(fpjit_tensor_clone(host, &t, sizeof t, &original, NULL, &error), FPJIT_ERROR_SHAPE,
          "negative");
    cr_expect(t.size == sizeof t && !t.codes.data && !t.allocation);
}

Test(ownership, mistakes_that_would_lose_memory_are_refused)
{
    fpjit_tensor t = tensor_new("f32", 1, 1), other;
    FAILS(fpjit_tensor_clone(host, &t, sizeof t, &t, NULL, &error), FPJIT_ERROR_ARGUMENT,
          "replace its original");
    cr_expect_not_null(t.codes.data);
    FAILS(fpjit_tensor_clone(host, &other, sizeof(void *), &t, NULL, &error), FPJIT_ERROR_ARGUMENT,
          "sizeof(fpjit_tensor)");
    fpjit_tensor_free(&t);
}
