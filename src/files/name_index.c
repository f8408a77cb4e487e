/* Tensors in the order of their names. A mixture of experts has 100,000, too many to scan for each
 * lookup. */
#include "files/tensor_file.h"

#include <stdlib.h>
#include <string.h>

static int by_name(const void *a, const void *b)
{
    return strcmp((*(const named_tensor *const *)a)->name, (*(const named_tensor *const *)b)->name);
}

bool tensor_file_index(tensor_file *file, fpjit_error *error)
{
    name_index *all = &file->by_name;
    free((void *)all->tensors);
    all->count = 0;
    all->tensors = (const named_tensor **)calloc(file->count + 1, sizeof *all->tensors);
    if (!all->tensors)
        return REFUSE_MEMORY(error);
    for (; all->count < file->count; all->count++)
        all->tensors[all->count] = &file->tensors[all->count];
    qsort((void *)all->tensors, all->count, sizeof *all->tensors, by_name);
    return foreign_layers_find(file, error);
}

/* How many names sort before those with the prefix, or up to the last of them. */
static size_t count_before(name_index index, const char *start, size_t length, const char *more,
                           bool with_matches)
{
    size_t low = 0, high = index.count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const char *name = index.tensors[middle]->name;
        int order = strncmp(name, start, length);
        order = order ? order : strncmp(name + length, more, strlen(more));
        if (order < 0 || (with_matches && order == 0))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

name_index names_starting_with(name_index index, const char *start, size_t length, const char *more)
{
    size_t first = count_before(index, start, length, more, false);
    return (name_index){index.tensors + first,
                        count_before(index, start, length, more, true) - first};
}

const named_tensor *tensor_file_find_in(const tensor_file *file, const char *start, size_t length,
                                        const char *rest)
{
    name_index found = names_starting_with(file->by_name, start, length, rest);
    return found.count && !found.tensors[0]->name[length + strlen(rest)] ? found.tensors[0] : NULL;
}

const named_tensor *tensor_file_find(const tensor_file *file, const char *name)
{
    return tensor_file_find_in(file, name, strlen(name), "");
}
