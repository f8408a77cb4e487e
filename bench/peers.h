/* The libraries that products are held against. Each is opened at run time, from its path. */
#ifndef FPJIT_BENCH_PEERS_H
#define FPJIT_BENCH_PEERS_H

#include "bench.h"

/* These two end the run if they fail. */
void *peer_open(const char *path);
void library_find(void *library, const char *name, void *function);

typedef struct blas {
    const char *name;
    char version[200];
    void (*sgemm)(int order, int a_kind, int b_kind, int m, int n, int k, float alpha,
                  const float *a, int a_pitch, const float *b, int b_pitch, float beta, float *c,
                  int c_pitch);
    void (*sgemv)(int order, int kind, int rows, int columns, float alpha, const float *matrix,
                  int pitch, const float *x, int x_step, float beta, float *y, int y_step);
    void (*set_threads)(int threads);
} blas;

blas blas_open_openblas(const char *path);
blas blas_open_mkl(const char *path);
/* Of dense f32 tensors: by sgemv if a has one row, and else by sgemm. */
void blas_multiply(const blas *library, const fpjit_tensor *a, const fpjit_tensor *b,
                   const fpjit_tensor *c);

typedef struct ggml_product ggml_product;

/* Returns its version. */
const char *ggml_open(const char *path);
/* With so many copies of b's very codes and scales. a is f32, and ggml rounds it to 8 bits in each
 * run. NULL if ggml is not open or has no type like b's. */
ggml_product *ggml_product_create(const fpjit_tensor *a, const fpjit_tensor *b, int copies,
                                  int threads);
const char *ggml_product_name(const ggml_product *p);
/* Multiplies by each copy in turn. */
void ggml_product_run(void *product);
void ggml_product_read(const ggml_product *p, const fpjit_tensor *c);
void ggml_product_free(ggml_product *p);

enum { MOST_BLAS = 2 };

typedef struct peers {
    blas blas[MOST_BLAS];
    int blas_count;
} peers;

/* Without a schedule, each row gets the heuristic's. */
void bench_gemm(const peers *others, const char *schedule, int threads);

#endif
