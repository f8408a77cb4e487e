/* GEMM 2048^3 with decoding included, beside OpenBLAS's sgemm on the decoded operands. */
#include "bench.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>

enum { SIDE = 2048, ROUNDS = 11, ROW_MAJOR = 101, AS_IT_IS = 111, TRANSPOSED = 112 };

typedef struct openblas {
    void (*sgemm)(int order, int a_kind, int b_kind, int m, int n, int k, float alpha,
                  const float *a, int a_pitch, const float *b, int b_pitch, float beta, float *c,
                  int c_pitch);
    void (*set_threads)(int threads);
    const char *(*describe)(void);
} openblas;

typedef struct product {
    fpjit_context *context;
    openblas blas;
    fpjit_tensor a, b, c;
} product;

/* The build on PyPI puts a prefix on every name. */
static void find(void *library, const char *name, void *function)
{
    char prefixed[64];
    snprintf(prefixed, sizeof prefixed, "scipy_%s", name);
    void *address = dlsym(library, prefixed);
    address = address ? address : dlsym(library, name);
    insist(address ? NULL : "OpenBLAS lacks it", name);
    memcpy(function, &address, sizeof address);
}

static openblas openblas_open(const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    insist(library ? NULL : dlerror(), "OpenBLAS");
    openblas blas;
    find(library, "cblas_sgemm", &blas.sgemm);
    find(library, "openblas_set_num_threads", &blas.set_threads);
    find(library, "openblas_get_config", &blas.describe);
    return blas;
}

static void run_ours(void *argument)
{
    const product *p = argument;
    fpjit_error error;
    insist_ok(fpjit_matmul(p->context, &p->a, &p->b, &p->c, NULL, &error), &error);
}

static void run_theirs(void *argument)
{
    const product *p = argument;
    p->blas.sgemm(ROW_MAJOR, p->a.transposed ? TRANSPOSED : AS_IT_IS,
                  p->b.transposed ? TRANSPOSED : AS_IT_IS, SIDE, SIDE, SIDE, 1, p->a.codes.data,
                  SIDE, p->b.codes.data, SIDE, 0, p->c.codes.data, SIDE);
}

static void make_operand(fpjit_context *context, const char *written, bool transposed,
                         fpjit_tensor *ours, fpjit_tensor *theirs)
{
    *ours = random_tensor(context, written, SIDE, SIDE);
    *theirs = blank_tensor("f32", SIDE, SIDE);
    fpjit_error error;
    insist_ok(fpjit_dequantize(context, ours, theirs, NULL, &error), &error);
    ours->transposed = theirs->transposed = transposed;
}

static verdict compare_results(const float *ours, const float *theirs)
{
    double signal = 0, noise = 0;
    for (int i = 0; i < SIDE * SIDE; i++) {
        signal += (double)theirs[i] * theirs[i];
        noise += ((double)ours[i] - theirs[i]) * ((double)ours[i] - theirs[i]);
    }
    return sqrt(noise / signal) < 1e-5
               ? NULL
               : failure("the relative RMS error is %g", sqrt(noise / signal));
}

void bench_gemm(const char *openblas_path, int threads)
{
    static const struct {
        const char *a, *b;
        bool a_transposed, b_transposed;
    } pairs[] = {{"f32", "f32", false, false},
                 {"f32", "f32", false, true},
                 {"bf16", "mxfp4", false, true},
                 {"e4m3", "e5m2", true, false},
                 {"mxfp4", "mxfp4", false, true},
                 {"e3m1:bias=5,block=16,scale=e4m3", "mxfp6", false, true},
                 {"int8:block=row", "int8:block=row", false, true},
                 {"mxint8", "mxint8", false, true},
                 {"int8:block=32", "int8:block=32", false, true},
                 {"int8:block=33", "int8:block=33", false, true},
                 {"int16", "int16", false, true},
                 {"f64", "f64", false, false}};
    product ours = {must_create_context(NULL, threads), openblas_open(openblas_path)},
            theirs = ours;
    ours.blas.set_threads(threads);
    print_heading("GEMM 2048^3", "sgemm ms", true);
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        char label[100];
        snprintf(label, sizeof label, "gemm %s%s x %s%s", pairs[i].a,
                 pairs[i].a_transposed ? ".T" : "", pairs[i].b, pairs[i].b_transposed ? ".T" : "");
        if (!is_selected(label))
            continue;
        make_operand(ours.context, pairs[i].a, pairs[i].a_transposed, &ours.a, &theirs.a);
        make_operand(ours.context, pairs[i].b, pairs[i].b_transposed, &ours.b, &theirs.b);
        ours.c = blank_tensor("f32", SIDE, SIDE);
        theirs.c = blank_tensor("f32", SIDE, SIDE);

        contender contenders[] = {{run_ours, &ours}, {run_theirs, &theirs, threads > 1 ? 0.15 : 0}};
        race(contenders, 2, ROUNDS);
        insist(compare_results(ours.c.codes.data, theirs.c.codes.data), label);
        print_ratio(label, threads, contenders[0].median_seconds, contenders[1].median_seconds,
                    0.9);

        fpjit_tensor *tensors[] = {&ours.a, &ours.b, &ours.c, &theirs.a, &theirs.b, &theirs.c};
        for (size_t k = 0; k < COUNT_OF(tensors); k++)
            fpjit_tensor_free(tensors[k]);
    }
    printf("(sgemm is %s)\n", ours.blas.describe());
    fpjit_context_free(ours.context);
}
