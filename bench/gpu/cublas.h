/* cuBLAS, opened at run time. These declarations stand in for cublas_v2.h. */
#ifndef FPJIT_BENCH_GPU_CUBLAS_H
#define FPJIT_BENCH_GPU_CUBLAS_H

#include "runtime/cuda/driver.h"

#define CUBLAS_CONSTANTS(X)   \
    X(CUBLAS_OP_N, 0)         \
    X(CUBLAS_OP_T, 1)         \
    X(CUDA_R_8I, 3)           \
    X(CUDA_R_32I, 10)         \
    X(CUDA_R_16BF, 14)        \
    X(CUBLAS_COMPUTE_32F, 68) \
    X(CUBLAS_COMPUTE_32I, 72) \
    X(CUBLAS_GEMM_DEFAULT, -1)

/* A test includes this after cublas_v2.h, to hold the one against the other. */
#ifndef CUBLAS_VERSION
typedef int cublasStatus_t, cublasOperation_t, cudaDataType, cublasComputeType_t, cublasGemmAlgo_t;
typedef struct cublasContext *cublasHandle_t;
enum { CUBLAS_CONSTANTS(AS_CONSTANT) };
#endif

#define CUBLAS_FUNCTIONS(X)                                                              \
    X(cublasCreate_v2, cublasHandle_t *)                                                 \
    X(cublasGemmEx, cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int, \
      const void *, const void *, cudaDataType, int, const void *, cudaDataType, int,    \
      const void *, void *, cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t)

#endif
