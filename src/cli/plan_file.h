/* The plan that `fpjit sweep` writes: a spec for each tensor. */
#ifndef FPJIT_CLI_PLAN_FILE_H
#define FPJIT_CLI_PLAN_FILE_H

#include "cli/cli.h"

typedef struct plan_file {
    json_t *contents;
    json_t *tensors;    /* Borrowed from the contents. */
    json_t *transposed; /* Likewise. It may be NULL. */
    fpjit_spec **specs; /* Each distinct one. */
    size_t spec_count;
    bool is_stochastic, is_sharded;
    bool lies_as_stored; /* In version 1. Later, blocks run along a layer's inputs. */
} plan_file;

/* Close it even if this fails. */
bool plan_file_open(plan_file *plan, const char *path, fpjit_error *error);
/* A name that the input lacks most likely means the plan of another model. */
bool plan_file_check_input(const plan_file *plan, const tensor_file *input, fpjit_error *error);
/* A sweep of a module knows of transposed layers that the file's names and shapes hide. */
void plan_file_mark_layers(const plan_file *plan, tensor_file *input);
/* False if the plan does not name the tensor. The spec is NULL if it keeps it. */
bool plan_file_find(const plan_file *plan, const char *name, fpjit_spec **spec);
void plan_file_close(plan_file *plan);

#endif
