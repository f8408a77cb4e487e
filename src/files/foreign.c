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

bool is_named_like_scales(const char *name)
{
    return strcasestr(name, "scale") || strcasestr(name, "scaling") || strcasestr(name, "absmax") ||
           strcasestr(name, "quant_map");
}

/* GPTQ and AWQ pack codes into words, under names such as qweight and weight_packed. */
static bool may_hold_codes(const named_tensor *t)
{
    if (t->is_quantized || !t->dtype || strcmp(t->dtype->name, "BOOL") == 0)
        return false;
    return t->dtype->bits <= 8 || (!t->dtype->is_float && t->dtype->bits <= 32 &&
                                   strcasestr(t->name + module_length(t->name), "weight"));
}

bool are_foreign_scales(const named_tensor *scales, const named_tensor *owner)
{
    if (scales == owner || scales->is_quantized || !may_hold_codes(owner))
        return false;
    const char *name = scales->name;
    size_t length = strlen(owner->name), module = module_length(owner->name);
    if (strncmp(name, owner->name, length) == 0 && is_named_like_scales(name + length))
        return true;
    /* Bytes are often not codes at all, so they claim only what is in their very own module. */
    return strncmp(name, owner->name, module) == 0 && is_named_like_scales(name + module) &&
           (owner->dtype->is_float || (module > 0 && module == module_length(name)));
}

const named_tensor *foreign_codes_of(const tensor_file *file, const named_tensor *scales)
{
    for (size_t i = 0; is_named_like_scales(scales->name) && i < file->count; i++)
        if (are_foreign_scales(scales, &file->tensors[i]))
            return &file->tensors[i];
    return NULL;
}

const named_tensor *foreign_scales_of(const tensor_file *file, const named_tensor *t)
{
    bool is_bare = !t->is_quantized && t->dtype && t->dtype->is_float && t->dtype->bits <= 8;
    for (size_t i = 0; is_bare && i < file->count; i++)
        if (are_foreign_scales(&file->tensors[i], t))
            return &file->tensors[i];
    return NULL;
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
