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
    bool needs_seed;
    size_t code_bytes;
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

/* One kernel on its way from a graph to code. */
typedef struct compilation {
    fpjit_context *context;
    const fpjit_graph *graph;
    plan_request request;
    fpjit_kernel *kernel;
    arena scratch;

    const cpu_target *cpu;
    cuda_target cuda;
    const char *target_name;
    text source;
    const char *symbol;
    struct gpu *gpu; /* NULL if the code is only to be shown. */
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
} workspace_needs;

struct bound_run;

struct back_end {
    /* Gets the kernel's device ready, and sets the target. */
    fpjit_status (*open_device)(compilation *job, fpjit_error *error);
    fpjit_status (*open_compiler)(compilation *job, fpjit_error *error);
    /* These two allocate under an arena guard. The first makes the plan, program and source. */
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

/* Checks the graph and the options. Hints that only a GPU takes are left out for the CPU. */
fpjit_status request_read(const fpjit_graph *graph, const fpjit_prepare_options *options,
                          bool for_gpu, plan_request *request, fpjit_error *error);

#endif
