/* A file's mappings: reading them safely, and giving their pages back to the system, so that a pass
 * over a model holds few at once. */
#include "files/tensor_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static bool read_at(int descriptor, size_t offset, size_t bytes, uint8_t *to, fpjit_error *error)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t count = pread(descriptor, to + done, bytes - done, (off_t)(offset + done));
        if (count == 0)
            return REFUSE_AS(error, FPJIT_ERROR_FILE, "the file was cut short while it was in use");
        if (count < 0 && errno != EINTR)
            return REFUSE_SYSTEM(error, errno, "cannot read the file");
        done += count > 0 ? (size_t)count : 0;
    }
    return true;
}

bool tensor_file_read(const tensor_file *file, const void *from, size_t bytes, void *to,
                      fpjit_error *error)
{
    for (size_t i = 0; i <= file->shard_count; i++) {
        const tensor_file *home = i < file->shard_count ? &file->shards[i] : file;
        uintptr_t offset = (uintptr_t)from - (uintptr_t)home->contents.data;
        if (offset < home->contents.bytes)
            return read_at(home->descriptor, offset, bytes, to, error);
    }
    if (bytes)
        memcpy(to, from, bytes);
    return true;
}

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

static int by_position(const void *left, const void *right)
{
    const fpjit_plane *a = &(*(const named_tensor *const *)left)->entry;
    const fpjit_plane *b = &(*(const named_tensor *const *)right)->entry;
    if (a->data != b->data)
        return a->data < b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

bool check_no_overlap(const tensor_file *file, fpjit_error *error)
{
    const named_tensor **sorted = (const named_tensor **)calloc(file->count + 1, sizeof *sorted);
    if (!sorted)
        return REFUSE_MEMORY(error);
    for (size_t i = 0; i < file->count; i++)
        sorted[i] = &file->tensors[i];
    qsort((void *)sorted, file->count, sizeof *sorted, by_position);
    bool apart = true;
    for (size_t i = 1; apart && i < file->count; i++) {
        const fpjit_plane *before = &sorted[i - 1]->entry;
        if ((uint8_t *)before->data + before->bytes > (uint8_t *)sorted[i]->entry.data)
            apart = REFUSE(error, "the offsets of '%.120s' and '%.120s' overlap",
                           sorted[i - 1]->name, sorted[i]->name);
    }
    free((void *)sorted);
    return apart;
}
