/* The host's memory, as a back end offers it. */
#ifndef FPJIT_RUNTIME_CPU_MEMORY_H
#define FPJIT_RUNTIME_CPU_MEMORY_H

#include "runtime/back_end.h"

extern const memory_calls host_memory;

#endif
