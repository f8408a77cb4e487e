/* What the CPU keeps in a kernel. */
#ifndef FPJIT_RUNTIME_CPU_STATE_H
#define FPJIT_RUNTIME_CPU_STATE_H

#include "codegen/cpu/program.h"
#include "os/object.h"
#include "runtime/kernel.h"

typedef struct cpu_kernel {
    const cpu_target *target;
    cpu_program program;
    const char *symbol; /* In the job's scratch memory. */
    loaded_object object;
} cpu_kernel;

static inline cpu_kernel *cpu_state(const fpjit_kernel *kernel)
{
    return (cpu_kernel *)kernel->state;
}

static inline cpu_function cpu_function_at(const fpjit_kernel *kernel, int index)
{
    return ((const cpu_function *)cpu_state(kernel)->object.table)[index];
}

#endif
