/* Products of M x K activations and N x K weights, tuned, beside cuBLAS on bf16 or int8. Weights
 * for few rows are prepacked. */
#include "gpu_bench.h"

#include "cublas.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>

enum { CHECKED_ROWS = 4, MOST_NARROW_ROWS = 16, TUNING_SECONDS = 18 };

typedef struct gemm_row {
    const char *a, *b;
    int m, k, n;
    double target;
    const char *accumulator;
} gemm_row;

#define INT8_WITH_ZEROS "int8:block=row,rule=minmax"

static const gemm_row rows[] = {
    {"bf16", "mxfp4", 16, 8192, 28672, 3},
    {"bf16", "int4:block=128", 1, 8192, 28672, 3},
    {"bf16", "if4", 16, 8192, 28672, 0},
    {"bf16", "e3m2", 16, 8192, 28672, 2.1},
    {"bf16", "e4m3", 16, 8192, 28672, 1.6},
    {"bf16", "mxfp4", 2048, 8192, 8192, 0.85},
    {"bf16", "e3m1:bias=5", 2048, 8192, 8192, 0.85},
    {"bf16", "int4:block=128", 2048, 8192, 8192, 0.85},
    {"mxfp8", "mxfp4", 2048, 8192, 8192, 0.8},
    {"e4m3:block=128", "e4m3:block=128x128", 4096, 16384, 7168, 1.5, "fast"},
    {INT8_WITH_ZEROS, INT8_WITH_ZEROS, 4096, 8192, 8192, 0.8},
};

#define AS_MEMBER(name, ...) cublasStatus_t (*name)(__VA_ARGS__);

typedef struct cublas {
    CUBLAS_FUNCTIONS(AS_MEMBER)
    cublasHandle_t handle;
} cublas;

typedef struct product {
    const bench_rig *rig;
    const cublas *blas;
    fpjit_tensor a, b, c;
    fpjit_tensor taken_b; /* b, or its prepacked copy. */
    const char *accumulator;
} product;

/* With no handle, our own kernel takes its place. cuBLAS cannot start on the test driver. */
static cublas open_cublas(const bench_rig *rig)
{
    cublas blas = {0};
    Dl_info where;
    void *library = dlopen("libcublas.so.13", RTLD_NOW | RTLD_LOCAL);
    library = library ? library : dlopen("libcublas.so.12", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        printf("No cuBLAS: %s\n", dlerror());
        return blas;
    }
#define AS_LOOKUP(name, ...) *(void **)&blas.name = dlsym(library, #name);
    CUBLAS_FUNCTIONS(AS_LOOKUP)
    if (dladdr(*(void **)&blas.cublasCreate_v2, &where))
        printf("cuBLAS is %s\n", where.dli_fname);
    if (rig->shrinkage == 1 && blas.cublasCreate_v2(&blas.handle) != 0) {
        printf("No cuBLAS: it did not start\n");
        blas.handle = NULL;
    }
    return blas;
}

static void our_run(void *argument)
{
    const product *p = argument;
    fpjit_error error;
    fpjit_matmul_options options = {.size = sizeof options, .accumulator = p->accumulator};
    insist_ok(fpjit_matmul(p->rig->context, &p->a, &p->taken_b, &p->c, &options, &error), &error);
}

/* cuBLAS goes by columns, so it is asked for the transpose of C. */
static void their_run(void *argument)
{
    const product *p = argument;
    bool is_integer = p->a.spec->value.element.kind == FORMAT_INTEGER;
    const void *one = is_integer ? (const void *)&(int){1} : &(float){1}, *zero = &(int){0};
    int m = (int)p->c.rows, n = (int)p->c.columns, k = (int)p->a.columns;
    cudaDataType type = is_integer ? CUDA_R_8I : CUDA_R_16BF;
    cublasStatus_t status = p->blas->cublasGemmEx(
        p->blas->handle, CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, one, p->b.codes.data, type, k,
        p->a.codes.data, type, k, zero, p->c.codes.data, is_integer ? CUDA_R_32I : CUDA_R_16BF, n,
        is_integer ? CUBLAS_COMPUTE_32I : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    insist(status == 0 ? NULL : failure("status %d", status), "cublasGemmEx");
}

static product product_create(const bench_rig *rig, const gemm_row *row, const char *a,
                              const char *b, const char *c)
{
    int m = (int)max64(row->m / rig->shrinkage, 1), k = row->k / rig->shrinkage,
        n = row->n / rig->shrinkage;
    product p = {rig, NULL, gpu_random(rig, a, m, k), gpu_random(rig, b, n, k), gpu_blank(c, m, n)};
    p.b.transposed = true;
    p.taken_b = p.b;
    return p;
}

/* The first rows must be the CPU's, but for the rounding to bf16. Then it frees the tensors. */
static void product_finish(product *p, const char *label)
{
    product at_home = {p->rig, NULL, brought_home(&p->a), brought_home(&p->b)};
    at_home.taken_b = at_home.b;
    fpjit_tensor found = brought_home(&p->c);
    found.rows = at_home.a.rows = min64(found.rows, CHECKED_ROWS);
    at_home.c = blank_tensor("f64", found.rows, found.columns);
    our_run(&at_home);
    fpjit_tensor decoded = blank_tensor("f64", found.rows, found.columns);
    fpjit_error error;
    insist_ok(fpjit_dequantize(p->rig->context, &found, &decoded, NULL, &error), &error);
    double signal = 0, noise = 0;
    for (int64_t i = 0; i < found.rows * found.columns; i++) {
        double expected = ((double *)at_home.c.codes.data)[i];
        signal += expected * expected;
        noise += pow(((double *)decoded.codes.data)[i] - expected, 2);
    }
    insist(sqrt(noise / signal) < 0x1p-7 ? NULL : "the product is not the CPU's", label);
    fpjit_tensor *tensors[] = {&p->a,      &p->b,      &p->c,  &at_home.a,
                               &at_home.b, &at_home.c, &found, &decoded};
    for (size_t i = 0; i < COUNT_OF(tensors); i++)
        fpjit_tensor_free(tensors[i]);
}

typedef struct tuning_report {
    int tried, most, wrong;
    double usual_seconds;
    schedule_text winner;
} tuning_report;

/* A candidate that is wrong is a fault of ours, but the others are still worth their times. */
static bool hear_candidate(void *user, const fpjit_candidate *candidate)
{
    tuning_report *report = user;
    if (candidate->failure)
        printf("    FAILED %s: %s\n", candidate->schedule, candidate->failure);
    report->wrong += candidate->failure != NULL;
    if (candidate->is_winner)
        snprintf(report->winner.text, sizeof report->winner.text, "%s", candidate->schedule);
    else if (candidate->is_heuristic)
        report->usual_seconds = candidate->seconds;
    report->tried += !candidate->is_winner;
    return report->tried != report->most;
}

static tuning_report tune(const product *p)
{
    const fpjit_tensor inputs[] = {p->a, p->taken_b};
    fpjit_graph *graph = fpjit_graph_create();
    fpjit_value operands[2];
    for (int side = 0; side < 2; side++)
        operands[side] =
            graph_add(graph, (node){.op = OP_INPUT, .type = tensor_type(&inputs[side])}, NULL);
    fpjit_gemm_options sums = {sizeof sums, p->c.spec, .accumulator = p->accumulator};
    fpjit_graph_output(graph, NULL, fpjit_graph_gemm(graph, operands[0], operands[1], &sums));
    fpjit_prepare_options shapes = {sizeof shapes, the_gpu, inputs, &p->c, 2, 1};
    bool is_trial = p->rig->shrinkage > 1;
    tuning_report report = {.most = is_trial ? 2 : 0};
    fpjit_tune_options options = {sizeof options, &shapes, is_trial ? 1000 : TUNING_SECONDS,
                                  hear_candidate, &report};
    fpjit_error error;
    insist_ok(fpjit_tune(p->rig->context, graph, &options, &error), &error);
    fpjit_graph_free(graph);
    return report;
}

static bool measure(const bench_rig *rig, const gemm_row *row, const char *label)
{
    const cublas opened = open_cublas(rig), *blas = &opened;
    print_heading("GEMM, M x K x N", blas->handle ? "cuBLAS ms" : "again ms", false);
    product ours = product_create(rig, row, row->a, row->b, "bf16");
    fpjit_prepacked *prepacked = NULL;
    fpjit_error error;
    if (row->m <= MOST_NARROW_ROWS) {
        insist_ok(fpjit_prepack(rig->context, &ours.b, NULL, &prepacked, &error), &error);
        insist_ok(fpjit_prepacked_tensor(prepacked, &ours.taken_b, sizeof ours.taken_b, &error),
                  &error);
    }
    ours.accumulator = row->accumulator;
    tuning_report tuned = tune(&ours);
    bool is_integer = ours.a.spec->value.element.kind == FORMAT_INTEGER;
    const char *plain = is_integer ? "int8" : "bf16";
    product theirs = product_create(rig, row, plain, plain, is_integer ? "int32" : "bf16");
    theirs.blas = blas;
    contender pair[2] = {{our_run, &ours}, {blas->handle ? their_run : our_run, &theirs}};
    gpu_race(rig, pair, 2);
    product_finish(&ours, label);
    write_table(rig);
    product_finish(&theirs, "the yardstick");
    print_ratio(label, 0, pair[0].median_seconds, pair[1].median_seconds,
                blas->handle ? row->target : 0);
    printf("    by %s, the best of %d; the heuristic's took %.3f ms\n", tuned.winner.text,
           tuned.tried, 1e3 * tuned.usual_seconds);
    fpjit_prepacked_free(prepacked);
    return tuned.wrong == 0;
}

bool bench_gpu_gemm(const bench_rig *rig)
{
    for (const gemm_row *row = rows; row < rows + COUNT_OF(rows); row++) {
        char label[120];
        snprintf(label, sizeof label, "gemm %s x %s%s, %dx%dx%d", row->a, row->b,
                 row->accumulator ? ", fast" : "", row->m, row->k, row->n);
        if (!is_wanted(rig, label))
            continue;
        if (rig->task == TIME)
            return measure(rig, row, label);
        inspect_row(rig, &(inspected){row->a, row->b, NULL, row->accumulator, row->m, row->k,
                                      row->n, row->m <= MOST_NARROW_ROWS, false, row->target,
                                      bits_per_value(row->b, (extent){row->n, row->k})});
    }
    return true;
}
