/* ggml's CPU back end, called as llama.cpp calls it: weights lie in a CPU_REPACK buffer wherever it
 * has kernels for them. All of its objects are opaque here, so this needs none of its headers. */
#include "peers.h"

#include <stdio.h>
#include <stdlib.h>

enum { GGML_F32 = 0, GGML_WARNING = 3, GGML_ERROR = 4, BLOCK = 32, GRAPH_BYTES = 1 << 20 };

typedef struct weight_type {
    const char *spec, *name, *repacked_name;
    int number;
    uint8_t flipped_bits; /* Of each 4-bit code, where ggml has an offset and we have a sign. */
} weight_type;

static const weight_type weight_types[] = {
    {"mxfp4", "ggml mxfp4", "ggml mxfp4 with CPU_REPACK", 39, 0},
    {"int4:block=32,scale=f16", "ggml q4_0", "ggml q4_0 with CPU_REPACK", 2, 8},
    {"int8:block=32,scale=f16", "ggml q8_0", "ggml q8_0 with CPU_REPACK", 8, 0}};

typedef struct arena_options {
    size_t bytes;
    void *memory;
    bool leaves_data_out;
} arena_options;

#define GGML_CALLS(X)                                                 \
    X(const char *, version, void)                                    \
    X(void, log_set, void (*)(int, const char *, void *), void *)     \
    X(void *, init, arena_options)                                    \
    X(void, free, void *)                                             \
    X(void *, new_tensor_2d, void *, int, int64_t, int64_t)           \
    X(void *, mul_mat, void *, void *, void *)                        \
    X(void *, new_graph, void *)                                      \
    X(void, build_forward_expand, void *, void *)                     \
    X(void *, backend_cpu_init, void)                                 \
    X(void, backend_cpu_set_n_threads, void *, int)                   \
    X(void *, backend_cpu_buffer_type, void)                          \
    X(void *, backend_cpu_reg, void)                                  \
    X(void *, backend_get_device, void *)                             \
    X(void *, backend_reg_get_proc_address, void *, const char *)     \
    X(const char *, backend_buft_name, void *)                        \
    X(void *, backend_alloc_ctx_tensors_from_buft, void *, void *)    \
    X(void, backend_buffer_free, void *)                              \
    X(bool, backend_supports_op, void *, void *)                      \
    X(void, backend_tensor_set, void *, const void *, size_t, size_t) \
    X(void, backend_tensor_get, void *, void *, size_t, size_t)       \
    X(int, backend_graph_compute, void *, void *)

static struct {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member. */
#define AS_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    GGML_CALLS(AS_MEMBER)
    void *back_end, *repacking;
} ggml;

struct ggml_product {
    const char *name;
    void *weight_arena, *weight_buffer, *other_arena, *other_buffer;
    void *activations;
    int count;
    struct {
        void *weights, *result, *graph;
    } copies[];
};

static void log_trouble(int level, const char *message, void *user)
{
    (void)user;
    if (level == GGML_WARNING || level == GGML_ERROR)
        fputs(message, stderr);
}

const char *ggml_open(const char *path)
{
    void *library = peer_open(path);
#define AS_SEARCH(result, name, ...) library_find(library, "ggml_" #name, &ggml.name);
    GGML_CALLS(AS_SEARCH)
    ggml.log_set(log_trouble, NULL);
    ggml.back_end = ggml.backend_cpu_init();
    void *address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(),
                                                      "ggml_backend_dev_get_extra_bufts");
    void **(*extra_buffer_types)(void *device) = NULL;
    memcpy(&extra_buffer_types, &address, sizeof address);
    for (void **at = extra_buffer_types(ggml.backend_get_device(ggml.back_end)); *at; at++)
        if (strcmp(ggml.backend_buft_name(*at), "CPU_REPACK") == 0)
            ggml.repacking = *at;
    return ggml.version();
}

static ggml_product *build(const weight_type *type, const fpjit_tensor *a, const fpjit_tensor *b,
                           int count, void *buffer_type)
{
    ggml_product *p = must_allocate(1, sizeof *p + (size_t)count * sizeof *p->copies);
    arena_options options = {(size_t)count * GRAPH_BYTES, NULL, true};
    *p = (ggml_product){buffer_type == ggml.repacking ? type->repacked_name : type->name,
                        .weight_arena = ggml.init(options), .other_arena = ggml.init(options),
                        .count = count};
    p->activations = ggml.new_tensor_2d(p->other_arena, GGML_F32, a->columns, a->rows);
    for (int i = 0; i < count; i++) {
        p->copies[i].weights =
            ggml.new_tensor_2d(p->weight_arena, type->number, b->columns, b->rows);
        p->copies[i].result = ggml.mul_mat(p->other_arena, p->copies[i].weights, p->activations);
        p->copies[i].graph = ggml.new_graph(p->other_arena);
        ggml.build_forward_expand(p->copies[i].graph, p->copies[i].result);
    }
    p->weight_buffer = ggml.backend_alloc_ctx_tensors_from_buft(p->weight_arena, buffer_type);
    p->other_buffer =
        ggml.backend_alloc_ctx_tensors_from_buft(p->other_arena, ggml.backend_cpu_buffer_type());
    insist(p->weight_buffer && p->other_buffer ? NULL : "out of memory", "ggml");
    return p;
}

static unsigned nibble_at(const uint8_t *codes, int index)
{
    return (codes[index / 2] >> (index % 2 * 4)) & 15U;
}

/* A block is its scale, then its codes. A byte of 4-bit codes holds one from each half. */
static void write_blocks(const weight_type *type, const fpjit_tensor *b, uint8_t *to)
{
    size_t blocks = (size_t)(b->rows * b->columns / BLOCK);
    size_t scale_bytes = b->scales.bytes / blocks, code_bytes = b->codes.bytes / blocks;
    for (size_t i = 0; i < blocks; i++, to += scale_bytes + code_bytes) {
        const uint8_t *codes = (const uint8_t *)b->codes.data + i * code_bytes;
        memcpy(to, (const uint8_t *)b->scales.data + i * scale_bytes, scale_bytes);
        memcpy(to + scale_bytes, codes, code_bytes);
        for (int k = 0; code_bytes < BLOCK && k < BLOCK / 2; k++)
            (to + scale_bytes)[k] =
                (uint8_t)((nibble_at(codes, k) | nibble_at(codes, k + BLOCK / 2) << 4) ^
                          type->flipped_bits * 0x11U);
    }
}

ggml_product *ggml_product_create(const fpjit_tensor *a, const fpjit_tensor *b, int copies,
                                  int threads)
{
    const weight_type *type = NULL;
    for (size_t i = 0; i < COUNT_OF(weight_types); i++)
        type = b->spec == spec_named(weight_types[i].spec) ? &weight_types[i] : type;
    if (!ggml.back_end || !type || !b->transposed)
        return NULL;
    ggml_product *p = ggml.repacking ? build(type, a, b, copies, ggml.repacking) : NULL;
    if (!p || !ggml.backend_supports_op(ggml.back_end, p->copies[0].result)) {
        ggml_product_free(p);
        p = build(type, a, b, copies, ggml.backend_cpu_buffer_type());
    }

    size_t bytes = b->codes.bytes + b->scales.bytes;
    uint8_t *blocks = must_allocate(bytes, 1);
    write_blocks(type, b, blocks);
    for (int i = 0; i < copies; i++)
        ggml.backend_tensor_set(p->copies[i].weights, blocks, 0, bytes);
    free(blocks);
    ggml.backend_tensor_set(p->activations, a->codes.data, 0, a->codes.bytes);
    ggml.backend_cpu_set_n_threads(ggml.back_end, threads);
    return p;
}

const char *ggml_product_name(const ggml_product *p)
{
    return p->name;
}

void ggml_product_run(void *product)
{
    const ggml_product *p = product;
    for (int i = 0; i < p->count; i++)
        if (ggml.backend_graph_compute(ggml.back_end, p->copies[i].graph) != 0)
            insist("the product failed", p->name);
}

void ggml_product_read(const ggml_product *p, const fpjit_tensor *c)
{
    ggml.backend_tensor_get(p->copies[p->count - 1].result, c->codes.data, 0, c->codes.bytes);
}

void ggml_product_free(ggml_product *p)
{
    if (!p)
        return;
    ggml.backend_buffer_free(p->weight_buffer);
    ggml.backend_buffer_free(p->other_buffer);
    ggml.free(p->weight_arena);
    ggml.free(p->other_arena);
    free(p);
}
