/* A prepared kernel, and what it asks of its back end. A kernel never changes, so any number of
 * threads may run it at once. */
#ifndef FPJIT_RUNTIME_KERNEL_H
#define FPJIT_RUNTIME_KERNEL_H

#include "codegen/cpu/program.h"
#include "codegen/cuda/program.h"
#include "runtime/pool.h"
#include "llvm/module.h"

#include <stdatomic.h>

typedef struct back_end back_end;

struct fpjit_kernel {
    atomic_int references;
    arena memory; /* Holds the graph, the plan and the program. */
    fpjit_graph graph;
    plan plan;
    bool needs_seed, holds_tables; /* Until it is built, it borrows the job's tables. */
    size_t code_bytes;
    schedule_text *schedules;
    size_t product_count;
    fpjit_device device;
    const back_end *back_end;

    struct {
        cpu_program program;
        pool *threads;
        const llvm_module *llvm;
        const cpu_function *functions;
    } cpu;
    struct {
        cuda_program program;
        struct gpu_module *module;
    } cuda;
};

static inline fpjit_kernel *kernel_retain(fpjit_kernel *kernel)
{
    kernel->references++;
    return kernel;
}

/* What only products take from prepare's options. */
typedef struct product_hints {
    extent input_shapes[MOST_PORTS]; /* Zero where there is no hint. */
    const char *schedule;
} product_hints;

/* One kernel on its way from a graph to code. */
typedef struct compilation {
    fpjit_context *context;
    const fpjit_graph *graph;
    plan_request request;
    product_hints hints;
    const gemm_schedule *candidate; /* The tuner's, for one product. */
    size_t tuned_product;
    fpjit_kernel *kernel;
    arena scratch;

    const cpu_target *cpu;
    cuda_target cuda;
    const char *target_name,
        *device_model; /* The second is NULL if the code is only to be shown. */
    text source;
    const char *symbol;
    struct gpu *gpu; /* NULL if the code is only to be shown. */
    bool is_probe;   /* Of a skeleton that has yet to pass on that GPU. */
    const struct nvrtc *nvrtc;
    const char *compiler, *compiler_options; /* With the source, these decide the code. */
} compilation;

/* From malloc. */
typedef struct object_code {
    char *data;
    size_t length;
} object_code;

typedef struct workspace_needs {
    int64_t bytes;
    int64_t thread_bytes; /* On the CPU: the part that each thread has to itself. */
    int threads;          /* On the CPU: how many are worth using. */
} workspace_needs;

struct bound_run;

struct back_end {
    /* Gets the kernel's device ready, and sets the target. */
    fpjit_status (*open_device)(compilation *job, fpjit_error *error);
    fpjit_status (*open_compiler)(compilation *job, fpjit_error *error);
    unit_limit (*limits)(const compilation *job);
    const schedule_space *schedules;
    /* These two allocate under an arena guard. The first makes the plan's program and source. */
    void (*generate)(compilation *job);
    void (*print_lanes)(const fpjit_kernel *kernel, text *out);
    fpjit_status (*compile)(const compilation *job, bool as_text, object_code *code,
                            fpjit_error *error);
    fpjit_status (*load)(const compilation *job, object_code code, fpjit_error *error);
    /* Also takes a kernel that was never loaded. */
    void (*unload)(fpjit_kernel *kernel);

    workspace_needs (*measure)(const fpjit_kernel *kernel, const extent *shapes);
    fpjit_status (*run)(const struct bound_run *run, fpjit_error *error);
};

extern const back_end cpu_back_end, cuda_back_end;

/* Checks the job's graph and the options. Hints that only a GPU takes are left out for the CPU. */
fpjit_status request_read(compilation *job, const fpjit_prepare_options *options, bool for_gpu,
                          fpjit_error *error);
/* The shape of each node, or zeros if the hints do not fit together. */
void hints_apply(const product_hints *hints, const fpjit_graph *graph, extent *shapes);

/* These three allocate under an arena guard, once the job's kernel has its back end and the job its
 * target. The first stops after fusion; the last takes a compilation, and goes on to the source. */
fpjit_status compilation_plan(compilation *job, fpjit_error *error);
/* Past the last product, the result has no node. */
gemm_case compilation_product(compilation *job, size_t product);
fpjit_status compilation_generate(void *job, fpjit_error *error);

/* Gives the job an empty kernel, for the caller to free, and opens its device. */
fpjit_status compilation_open(compilation *job, fpjit_device device, fpjit_error *error);
/* Takes a copy of a job that has its request, and goes by the disk cache but not the memory cache.
 */
fpjit_status kernel_build(compilation job, fpjit_device device, fpjit_kernel **kernel,
                          fpjit_error *error);

#endif
