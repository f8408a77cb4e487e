/* A prepared kernel. It never changes, so any number of threads may run it at once. */
#ifndef FPJIT_RUNTIME_KERNEL_H
#define FPJIT_RUNTIME_KERNEL_H

#include "codegen/cpu/program.h"
#include "runtime/pool.h"
#include "llvm/module.h"

#include <stdatomic.h>

struct fpjit_kernel {
    atomic_int references;
    arena memory; /* Holds the graph, the plan and the program. */
    fpjit_graph graph;
    plan plan;
    cpu_program program;
    bool needs_seed;

    pool *threads;
    const llvm_module *llvm;
    const cpu_function *functions;
    size_t code_bytes;
};

static inline fpjit_kernel *kernel_retain(fpjit_kernel *kernel)
{
    kernel->references++;
    return kernel;
}

/* All that prepare's options decide. It has no padding, and is hashed as bytes. */
typedef struct kernel_request {
    layout layouts[2 * MOST_PORTS];
    uint8_t has_long_rows;
} kernel_request;

fpjit_status kernel_request_read(const fpjit_graph *graph, const fpjit_prepare_options *options,
                                 kernel_request *request, fpjit_error *error);

#endif
