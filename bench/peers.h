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
    void (*dgemm)(int order, int a_kind, int b_kind, int m, int n, int k, double alpha,
                  const double *a, int a_pitch, const double *b, int b_pitch, double beta,
                  double *c, int c_pitch);
    void (*set_threads)(int threads);
} blas;

blas blas_open_openblas(const char *path);
blas blas_open_mkl(const char *path);
/* Of dense tensors: by dgemm for f64, by sgemv if a has one row, and else by sgemm. */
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

typedef struct onednn_product onednn_product;

/* It prints its version. */
void onednn_open(const char *path);
/* Of uint8 by int8 into int32, with b stored as it says. NULL if oneDNN is not open. */
onednn_product *onednn_product_create(fpjit_context *context, int64_t m, int64_t n, int64_t k,
                                      bool b_is_transposed, int threads);
void onednn_product_run(void *product);
/* It also checks the last result. */
void onednn_product_free(onednn_product *p);

/* Whether FPJIT_CPU keeps us to AVX2, so that the peers should be kept to it too. */
bool peers_keep_to_avx2(void);

enum { MOST_BLAS = 2 };

typedef struct peers {
    blas blas[MOST_BLAS];
    int blas_count;
} peers;

/* Without a schedule, each row gets the heuristic's. */
void bench_gemm(const peers *others, const char *schedule, int threads);
void bench_shapes(const peers *others, const char *schedule, int threads);
void bench_random_formats(int threads);

#endif
