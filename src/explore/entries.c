#include "explore/entries.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

static bool read_entry(const fpjit_file_entry *entries, size_t index, named_tensor *t,
                       fpjit_error *error)
{
    fpjit_file_entry entry;
    if (sized_read(&entry, sizeof entry, (const char *)entries + index * entries->size,
                   "fpjit_file_entry", error))
        return false;
    if (!entry.name || entry.rank < 0 || entry.rank > MOST_DIMENSIONS ||
        (entry.rank && !entry.shape))
        return REFUSE(error, "entry %zu needs a name and a shape of rank 0 to %d", index,
                      MOST_DIMENSIONS);
    *t = (named_tensor){entry.name, {entry.rank}, entry.dtype ? dtype_named(entry.dtype) : NULL};
    t->is_quantized = !entry.dtype;
    t->layer = entry.layer;
    if ((unsigned)entry.layer > FPJIT_LAYER_OTHER)
        return REFUSE(error, "%d is no kind of layer", (int)entry.layer);
    if (entry.dtype && !t->dtype)
        return REFUSE(error, "'%.80s' is no dtype of safetensors", entry.dtype);
    for (int i = 0; i < entry.rank; i++)
        t->shape.sizes[i] = entry.shape[i];
    if (!entry.tensor)
        return true;
    if (sized_read(&t->view, sizeof t->view, entry.tensor, "fpjit_tensor", error))
        return false;
    t->view.size = sizeof t->view;
    return true;
}

static bool check_names_differ(name_index sorted, fpjit_error *error)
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
        done = read_entry(entries, file->count, &file->tensors[file->count], error);
    return done && tensor_file_index(file, error) && check_names_differ(file->by_name, error);
}
