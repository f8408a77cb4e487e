/* The public call that tells what a model's tensors are. */
#include "files/roles.h"

fpjit_status fpjit_classify(const fpjit_file_entry *entries, size_t count, fpjit_role *roles,
                            fpjit_layer *layers, fpjit_error *error)
{
    if (count == 0)
        return FPJIT_OK;
    REQUIRE(entries, error);
    REQUIRE(roles, error);
    REQUIRE(layers, error);
    tensor_file model;
    fpjit_error cause;
    bool done =
        tensor_file_of_entries(&model, entries, count, &cause) && roles_assign(&model, &cause);
    done = json_had_memory(done, &cause);
    for (size_t i = 0; done && i < count; i++) {
        roles[i] = model.tensors[i].role;
        layers[i] = model.tensors[i].layer;
    }
    tensor_file_close(&model);
    return done ? FPJIT_OK : error_hand_over(&cause, error);
}
