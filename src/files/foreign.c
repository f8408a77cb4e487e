/* Other tools store scales as tensors of their own, with no record of how they apply. They are
 * told by their names: weight_scale, weight_scale_inv, weight.scales, scale_weight, absmax... */
#include "files/tensor_file.h"

#include <string.h>

/* The length of a name up to and with its last dot: the module that a parameter belongs to. */
static size_t module_length(const char *name)
{
    const char *dot = strrchr(name, '.');
    return dot ? (size_t)(dot - name) + 1 : 0;
}

static bool is_named_like_scales(const char *name)
{
    return strcasestr(name, "scale") || strcasestr(name, "scaling") || strcasestr(name, "absmax") ||
           strcasestr(name, "quant_map");
}

bool may_be_foreign_scales(const named_tensor *t)
{
    return !t->is_quantized && is_named_like_scales(t->name);
}

/* GPTQ and AWQ pack codes into words, under names such as qweight and weight_packed. */
static bool may_hold_codes(const named_tensor *t)
{
    if (t->is_quantized || !t->dtype || strcmp(t->dtype->name, "BOOL") == 0)
        return false;
    return t->dtype->bits <= 8 || (!t->dtype->is_float && t->dtype->bits <= 32 &&
                                   strcasestr(t->name + module_length(t->name), "weight"));
}

/* The scales of some codes start with the codes' own name, or else with their module's. */
typedef enum kinship { SAME_NAME, SAME_MODULE, KINSHIP_COUNT } kinship;

static size_t shared_length(const named_tensor *codes, kinship kin)
{
    return kin == SAME_NAME ? strlen(codes->name) : module_length(codes->name);
}

static name_index relatives_of(const tensor_file *file, const named_tensor *codes, kinship kin)
{
    size_t length = shared_length(codes, kin);
    /* Bytes that are in no module share one with nothing. */
    if (!may_hold_codes(codes) || (kin == SAME_MODULE && length == 0 && !codes->dtype->is_float))
        return (name_index){0};
    return names_starting_with(file->scales_by_name, codes->name, length);
}

static bool are_scales_of(const named_tensor *relative, const named_tensor *codes, kinship kin)
{
    size_t length = shared_length(codes, kin);
    /* Bytes are often not codes at all, so they claim only what is in their very own module. */
    return relative != codes && is_named_like_scales(relative->name + length) &&
           (kin == SAME_NAME || codes->dtype->is_float || length == module_length(relative->name));
}

const named_tensor *foreign_scales_of(const tensor_file *file, const named_tensor *t)
{
    for (kinship kin = 0; t->dtype && t->dtype->is_float && kin < KINSHIP_COUNT; kin++) {
        name_index relatives = relatives_of(file, t, kin);
        for (size_t i = 0; i < relatives.count; i++)
            if (are_scales_of(relatives.tensors[i], t, kin))
                return relatives.tensors[i];
    }
    return NULL;
}

void claim_foreign_scales(const tensor_file *file, const named_tensor *codes,
                          const named_tensor **owners)
{
    for (kinship kin = 0; kin < KINSHIP_COUNT; kin++) {
        name_index relatives = relatives_of(file, codes, kin);
        for (size_t i = 0; i < relatives.count; i++) {
            const named_tensor **owner = &owners[relatives.tensors[i] - file->tensors];
            if (!*owner && are_scales_of(relatives.tensors[i], codes, kin))
                *owner = codes;
        }
    }
}

bool check_no_foreign_scales(const tensor_file *file, const named_tensor *t, fpjit_error *error)
{
    const named_tensor *scales = foreign_scales_of(file, t);
    if (!scales)
        return true;
    return PROBLEM(error,
                   "it is %s, and '%.100s' looks like its scales. fpjit does not know how another "
                   "tool applies them, and will not read the codes without them",
                   t->dtype->name, scales->name);
}
