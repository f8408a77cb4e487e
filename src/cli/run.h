/* fpjit run: a program's ports, bound to files and numbers. */
#ifndef FPJIT_CLI_RUN_H
#define FPJIT_CLI_RUN_H

#include "cli/cli.h"

typedef struct run_port {
    const char *name;
    const char *argument; /* What followed NAME=, or NULL. */
    fpjit_spec *spec;
    char *path;       /* Of an input, without the tensor's name. */
    tensor_file file; /* Of an input. */
    named_tensor tensor;
    output_file output;    /* Held by the first output that goes to a file. */
    fpjit_tensor computed; /* Allocated, where the file cannot take the codes themselves. */
} run_port;

typedef struct run_ports {
    run_port *ports;
    fpjit_tensor *views;
    size_t count;
} run_ports;

bool outputs_shape(invocation *call, const fpjit_kernel *kernel, const run_ports *inputs,
                   run_ports *outputs);
/* Then creates the files, and sets each view to where the kernel must write. */
bool outputs_create(invocation *call, run_ports *outputs);
/* Commits the files, and prints the outputs that have none. */
bool outputs_finish(invocation *call, run_ports *outputs);

#endif
