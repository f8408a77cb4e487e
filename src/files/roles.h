/* Which tensors of a model are rounded by default, and how their blocks lie. docs/files.md states
 * the rule. */
#ifndef FPJIT_FILES_ROLES_H
#define FPJIT_FILES_ROLES_H

#include "files/tensor_file.h"

/* Gives each tensor its role, and its layer if that is unknown. It may read config.json. */
bool roles_assign(tensor_file *file, fpjit_error *error);

/* Whether it is the weight of GPT-2's linear layer, which has a row for each input. */
bool is_conv1d(const model_config *config, const char *name);

/* ---- The user's choice ---- */

/* Lists of shell patterns, each of which is NULL or ends in NULL. */
typedef struct selection {
    const char *const *only; /* In place of the weights. */
    const char *const *also; /* Beside them. */
    const char *const *skip;
} selection;

/* A pattern with a typo would otherwise choose other tensors than the user meant. */
bool selection_check(const selection *chosen, const tensor_file *file, fpjit_error *error);

typedef enum verdict { TAKEN, KEPT_BY_RULE, KEPT_BY_USER } verdict;
verdict selection_verdict(const selection *chosen, const named_tensor *t);
/* Such as "an embedding". */
const char *role_name(fpjit_role role);

typedef struct kept_tally {
    size_t counts[ROLE_COUNT], count; /* Of the tensors that the rule keeps. */
    uint64_t values, all_values;      /* In those, and in all that hold real numbers. */
} kept_tally;

typedef struct kept_line {
    char text[400];
} kept_line;

void tally_add(kept_tally *tally, const named_tensor *t, bool is_kept_by_rule);
json_t *tally_json(const kept_tally *tally);
kept_line tally_line(const kept_tally *tally);

/* ---- Blocks along the inputs ---- */

/* Makes a convolution's view a matrix with a row for each output. One that is quantized already
 * stays the matrix that it is. */
bool fold_kernel(named_tensor *t, fpjit_error *error);
/* The spec that lies on the stored matrix as `spec` would on one with a row for each output. The
 * caller frees it, even if this fails. */
bool spec_along_inputs(const fpjit_spec *spec, fpjit_layer layer, const shape *s, fpjit_spec **laid,
                       fpjit_error *error);

/* Whether a row of the stored matrix belongs to an input. */
static inline bool layer_is_turned(fpjit_layer layer)
{
    return layer == FPJIT_LAYER_TRANSPOSED || layer == FPJIT_LAYER_TRANSPOSED_CONVOLUTION;
}

#endif
