/* What the CPU keeps in a kernel. */
#ifndef FPJIT_RUNTIME_CPU_STATE_H
#define FPJIT_RUNTIME_CPU_STATE_H

#include "codegen/cpu/program.h"
#include "runtime/kernel.h"
#include "llvm/module.h"

typedef struct cpu_kernel {
    const cpu_target *target;
    const llvm_module *llvm;
    cpu_program program;
    const char *symbol; /* In the job's scratch memory. */
    const cpu_function *functions;
} cpu_kernel;

static inline cpu_kernel *cpu_state(const fpjit_kernel *kernel)
{
    return (cpu_kernel *)kernel->state;
}

#endif
