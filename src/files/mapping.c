/* Gives a mapped file's pages back to the system, so that a pass over a model holds few at once. */
#include "files/tensor_file.h"

#include <sys/mman.h>

/* A fault maps its neighbours too, up to an aligned huge page. */
enum { FAULT_REACH = 2 << 20 };

static void release_plane(mapping whole, const fpjit_plane *plane)
{
    uintptr_t base = (uintptr_t)whole.data, start = (uintptr_t)plane->data;
    if (start < base || start >= base + whole.bytes)
        return;
    uintptr_t first = start / FAULT_REACH * FAULT_REACH;
    uintptr_t last = (start + plane->bytes) / FAULT_REACH * FAULT_REACH + FAULT_REACH;
    size_t from = first > base ? first - base : 0;
    size_t to = last - base < whole.bytes ? last - base : whole.bytes;
    madvise(whole.data + from, to - from, MADV_DONTNEED);
}

/* Releasing the whole file each time would walk all its page tables for each tensor. */
void mapping_release(mapping whole, const fpjit_tensor *tensor)
{
    for (part p = 0; p < PART_COUNT; p++)
        release_plane(whole, part_plane(tensor, p));
}

void tensor_file_release(const tensor_file *file, const fpjit_tensor *tensor)
{
    mapping_release(file->contents, tensor);
    for (size_t i = 0; i < file->shard_count; i++)
        mapping_release(file->shards[i].contents, tensor);
}
