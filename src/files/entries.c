/* Tensors that a caller describes. */
#include "files/tensor_file.h"

#include <stdlib.h>
#include <string.h>

static bool read_fields(const fpjit_file_entry *entry, named_tensor *t, fpjit_error *error)
{
    if (entry->rank < 0 || entry->rank > MOST_DIMENSIONS || (entry->rank && !entry->shape))
        return REFUSE(error, "its shape is not a list of up to %d sizes", MOST_DIMENSIONS);
    for (shape *out = &t->shape; out->rank < entry->rank; out->rank++) {
        out->sizes[out->rank] = entry->shape[out->rank];
        if (out->sizes[out->rank] < 0)
            return REFUSE(error, "size %d of its shape is negative", out->rank + 1);
    }
    if ((unsigned)entry->layer > FPJIT_LAYER_OTHER)
        return REFUSE(error, "%d is no kind of layer", (int)entry->layer);
    t->dtype = entry->dtype ? dtype_named(entry->dtype) : NULL;
    if (entry->dtype && !t->dtype)
        return REFUSE(error, "its dtype '%.40s' is unknown", entry->dtype);
    if (sized_read(&t->view, sizeof t->view, entry->tensor, "fpjit_tensor", error))
        return false;
    t->view.size = entry->tensor ? sizeof t->view : 0;
    return true;
}

bool tensor_of_entry(const fpjit_file_entry *entries, size_t index, named_tensor *t,
                     fpjit_error *error)
{
    fpjit_file_entry entry;
    if (sized_read(&entry, sizeof entry, (const char *)entries + index * entries->size,
                   "fpjit_file_entry", error))
        return false;
    if (!entry.name)
        return REFUSE(error, "entry %zu has no name", index);
    *t = (named_tensor){entry.name, .is_quantized = !entry.dtype, .layer = entry.layer};
    return read_fields(&entry, t, error) || REFUSE_IN(error, "tensor '%s'", entry.name);
}

bool check_names_differ(name_index sorted, fpjit_error *error)
{
    for (size_t i = 1; i < sorted.count; i++)
        if (strcmp(sorted.tensors[i - 1]->name, sorted.tensors[i]->name) == 0)
            return REFUSE(error, "two tensors are named '%.120s'", sorted.tensors[i]->name);
    return true;
}

bool tensor_file_of_entries(tensor_file *file, const fpjit_file_entry *entries, size_t count,
                            fpjit_error *error)
{
    *file = (tensor_file){.tensors = calloc(count + 1, sizeof *file->tensors)};
    bool done = file->tensors || REFUSE_MEMORY(error);
    for (; done && file->count < count; file->count++)
        done = tensor_of_entry(entries, file->count, &file->tensors[file->count], error);
    return done && tensor_file_index(file, error) && check_names_differ(file->by_name, error);
}
