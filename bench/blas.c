/* OpenBLAS and MKL, as PyPI has them. Left alone, their idle threads would spin for 0.1 s or more,
 * into the next contender's turn. Each is told to stop after about 10 ms. */
#include "peers.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROW_MAJOR = 101, AS_IT_IS = 111, TRANSPOSED = 112 };

void *peer_open(const char *path)
{
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    insist(library ? NULL : dlerror(), "fpjit-bench");
    return library;
}

void library_find(void *library, const char *name, void *function)
{
    void *address = dlsym(library, name);
    insist(address ? NULL : dlerror(), "fpjit-bench");
    memcpy(function, &address, sizeof address);
}

bool peers_keep_to_avx2(void)
{
    const char *target = getenv("FPJIT_CPU");
    return target && strncmp(target, "x86-64-v3", strlen("x86-64-v3")) == 0;
}

blas blas_open_openblas(const char *path)
{
    setenv("OPENBLAS_THREAD_TIMEOUT", "24", 1);
    /* Some machines set these for old builds, and they would slow this one. */
    unsetenv("OPENBLAS_CORETYPE");
    unsetenv("OPENBLAS_L2_SIZE");
    if (peers_keep_to_avx2())
        setenv("OPENBLAS_CORETYPE", "Haswell", 1);
    void *library = peer_open(path);
    blas made = {"OpenBLAS"};
    const char *(*describe)(void) = NULL;
    library_find(library, "scipy_cblas_sgemm", &made.sgemm);
    library_find(library, "scipy_cblas_dgemm", &made.dgemm);
    library_find(library, "scipy_cblas_sgemv", &made.sgemv);
    library_find(library, "scipy_openblas_set_num_threads", &made.set_threads);
    library_find(library, "scipy_openblas_get_config", &describe);
    snprintf(made.version, sizeof made.version, "%s", describe());
    return made;
}

blas blas_open_mkl(const char *path)
{
    setenv("KMP_BLOCKTIME", "10", 1);
    if (peers_keep_to_avx2())
        setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2", 1);
    void *library = peer_open(path);
    blas made = {"MKL"};
    void (*describe)(char *text, int bytes) = NULL;
    library_find(library, "cblas_sgemm", &made.sgemm);
    library_find(library, "cblas_dgemm", &made.dgemm);
    library_find(library, "cblas_sgemv", &made.sgemv);
    library_find(library, "MKL_Set_Num_Threads", &made.set_threads);
    library_find(library, "MKL_Get_Version_String", &describe);
    describe(made.version, sizeof made.version - 1);
    return made;
}

void blas_multiply(const blas *library, const fpjit_tensor *a, const fpjit_tensor *b,
                   const fpjit_tensor *c)
{
    if (c->spec->value.element.bits == 64) {
        library->dgemm(ROW_MAJOR, a->transposed ? TRANSPOSED : AS_IT_IS,
                       b->transposed ? TRANSPOSED : AS_IT_IS, (int)c->rows, (int)c->columns,
                       (int)tensor_shape(a).columns, 1, a->codes.data, (int)a->columns,
                       b->codes.data, (int)b->columns, 0, c->codes.data, (int)c->columns);
        return;
    }
    if (c->rows == 1) {
        library->sgemv(ROW_MAJOR, b->transposed ? AS_IT_IS : TRANSPOSED, (int)b->rows,
                       (int)b->columns, 1, b->codes.data, (int)b->columns, a->codes.data, 1, 0,
                       c->codes.data, 1);
        return;
    }
    library->sgemm(ROW_MAJOR, a->transposed ? TRANSPOSED : AS_IT_IS,
                   b->transposed ? TRANSPOSED : AS_IT_IS, (int)c->rows, (int)c->columns,
                   (int)tensor_shape(a).columns, 1, a->codes.data, (int)a->columns, b->codes.data,
                   (int)b->columns, 0, c->codes.data, (int)c->columns);
}
