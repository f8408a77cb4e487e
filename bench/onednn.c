/* oneDNN's matmul primitive on 8-bit integers. Its objects are opaque, so this needs no header. */
#include "peers.h"

#include <stdio.h>
#include <stdlib.h>

enum { CPU_ENGINE = 1, IN_ORDER = 1, S32 = 4, S8 = 5, U8 = 6, MOST_AXES = 12 };
enum { SOURCE = 1, DESTINATION = 17, WEIGHTS = 33 };

typedef struct argument {
    int role;
    void *memory;
} argument;

#define ONEDNN_CALLS(X)                                                                           \
    X(const int *, version, void)                                                                 \
    X(int, engine_create, void **, int, size_t)                                                   \
    X(int, stream_create, void **, void *, unsigned)                                              \
    X(int, stream_wait, void *)                                                                   \
    X(int, memory_desc_create_with_strides, void **, int, const int64_t *, int, const int64_t *)  \
    X(int, memory_desc_destroy, void *)                                                           \
    X(int, memory_create, void **, void *, void *, void *)                                        \
    X(int, memory_destroy, void *)                                                                \
    X(int, matmul_primitive_desc_create, void **, void *, void *, void *, void *, void *, void *) \
    X(int, primitive_desc_destroy, void *)                                                        \
    X(int, primitive_create, void **, void *)                                                     \
    X(int, primitive_execute, void *, void *, int, const argument *)                              \
    X(int, primitive_destroy, void *)

static struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member. */
#define AS_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    ONEDNN_CALLS(AS_MEMBER)
    void (*set_threads)(int threads);
    void *engine, *stream;
} dnnl;

struct onednn_product {
    fpjit_tensor tensors[3];
    argument arguments[3];
    void *primitive;
};

static void must(int status)
{
    insist(status ? failure("a call gave status %d", status) : NULL, "oneDNN");
}

void onednn_open(const char *path)
{
    /* Without VNNI its sums saturate, so that is the least that it may have. */
    if (peers_keep_to_avx2())
        setenv("ONEDNN_MAX_CPU_ISA", "AVX2_VNNI", 1);
    void *library = peer_open(path);
#define AS_SEARCH(result, name, ...) library_find(library, "dnnl_" #name, &dnnl.name);
    ONEDNN_CALLS(AS_SEARCH)
    library_find(library, "omp_set_num_threads", &dnnl.set_threads);
    must(dnnl.engine_create(&dnnl.engine, CPU_ENGINE, 0));
    must(dnnl.stream_create(&dnnl.stream, dnnl.engine, IN_ORDER));
    printf("oneDNN %d.%d.%d\n", dnnl.version()[0], dnnl.version()[1], dnnl.version()[2]);
}

onednn_product *onednn_product_create(fpjit_context *context, int64_t m, int64_t n, int64_t k,
                                      bool b_is_transposed, int threads)
{
    static const int types[] = {U8, S8, S32}, roles[] = {SOURCE, WEIGHTS, DESTINATION};
    if (!dnnl.engine)
        return NULL;
    dnnl.set_threads(threads);
    onednn_product *p = must_allocate(1, sizeof *p);
    /* Seven bits cannot saturate on any CPU, and take the same time. */
    p->tensors[0] = blank_tensor("uint8", m, k);
    for (int64_t i = 0; i < m * k; i++)
        ((uint8_t *)p->tensors[0].codes.data)[i] = (uint8_t)(i * 37 % 127);
    p->tensors[1] =
        random_tensor(context, "int8", b_is_transposed ? n : k, b_is_transposed ? k : n);
    p->tensors[1].transposed = b_is_transposed;
    p->tensors[2] = blank_tensor("int32", m, n);
    void *descriptions[3] = {0}, *plan = NULL;
    for (int i = 0; i < 3; i++) {
        const fpjit_tensor *t = &p->tensors[i];
        extent shape = tensor_shape(t),
               strides = extent_flipped((extent){t->columns, 1}, t->transposed);
        must(dnnl.memory_desc_create_with_strides(
            &descriptions[i], 2, (int64_t[MOST_AXES]){shape.rows, shape.columns}, types[i],
            (int64_t[MOST_AXES]){strides.rows, strides.columns}));
        p->arguments[i].role = roles[i];
        must(dnnl.memory_create(&p->arguments[i].memory, descriptions[i], dnnl.engine,
                                t->codes.data));
    }
    must(dnnl.matmul_primitive_desc_create(&plan, dnnl.engine, descriptions[0], descriptions[1],
                                           NULL, descriptions[2], NULL));
    must(dnnl.primitive_create(&p->primitive, plan));
    must(dnnl.primitive_desc_destroy(plan));
    for (int i = 0; i < 3; i++)
        must(dnnl.memory_desc_destroy(descriptions[i]));
    return p;
}

void onednn_product_run(void *product)
{
    const onednn_product *p = product;
    must(dnnl.primitive_execute(p->primitive, dnnl.stream, 3, p->arguments));
    must(dnnl.stream_wait(dnnl.stream));
}

void onednn_product_free(onednn_product *p)
{
    if (!p)
        return;
    const fpjit_tensor *a = &p->tensors[0], *b = &p->tensors[1];
    int32_t first = 0;
    for (int64_t k = 0; k < a->columns; k++)
        first += ((const uint8_t *)a->codes.data)[k] *
                 ((const int8_t *)b->codes.data)[b->transposed ? k : k * b->columns];
    insist(first == *(const int32_t *)p->tensors[2].codes.data ? NULL : "its result is wrong",
           "oneDNN");
    must(dnnl.primitive_destroy(p->primitive));
    for (int i = 0; i < 3; i++) {
        must(dnnl.memory_destroy(p->arguments[i].memory));
        fpjit_tensor_free(&p->tensors[i]);
    }
    free(p);
}
