/* Brings a tensor's planes into memory, wherever and however its file has them. */
#include "files/gguf/gguf.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { ALIGNMENT = 64 };

size_t planes_place(fpjit_tensor *view, uint8_t *memory)
{
    size_t used = -(uintptr_t)memory % ALIGNMENT;
    for (part p = 0; p < PART_COUNT; p++) {
        fpjit_plane *plane = part_plane(view, p);
        if (memory && plane->bytes)
            plane->data = memory + used;
        used += (plane->bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    return used + ALIGNMENT;
}

/* One call maps new pages in a fraction of the time that a fault for each takes. It is only a hint.
 */
static void map_ahead(const fpjit_tensor *view)
{
    enum { POPULATE_WRITE = 23, PAGE = 4096, FEWEST_BYTES = 16 * PAGE };
    for (part p = 0; p < PART_COUNT; p++) {
        const fpjit_plane *plane = part_plane(view, p);
        size_t before = (uintptr_t)plane->data % PAGE;
        if (plane->bytes >= FEWEST_BYTES)
            madvise((uint8_t *)plane->data - before, plane->bytes + before, POPULATE_WRITE);
    }
}

bool tensor_file_copy(const tensor_file *file, const named_tensor *t, fpjit_context *context,
                      const fpjit_tensor *to, fpjit_error *error)
{
    bool done = true, has_blocks = t->storage && t->storage->blocks && t->spec;
    map_ahead(to);
    if (has_blocks)
        done = ggml_gather(file, t, context, to, error);
    for (part p = 0; done && !has_blocks && p < PART_COUNT; p++) {
        const fpjit_plane *plane = part_plane(&t->view, p);
        uint8_t *target = part_plane(to, p)->data;
        if (plane->bytes)
            done = tensor_is_scattered(t)
                       ? plane_gather(file, t, p, context, target, error)
                       : tensor_file_read(file, plane->data, plane->bytes, target, error);
    }
    return done || REFUSE_IN(error, "tensor '%s'", t->name);
}

bool tensor_file_load(const tensor_file *file, named_tensor *t, fpjit_context *context,
                      fpjit_error *error)
{
    if (!tensor_is_scattered(t) || t->storage->loaded)
        return true;
    fpjit_tensor view = t->view;
    uint8_t *memory = malloc(planes_place(&view, NULL));
    planes_place(&view, memory);
    if (!(memory ? tensor_file_copy(file, t, context, &view, error) : REFUSE_MEMORY(error))) {
        free(memory);
        return false;
    }
    t->storage->loaded = memory;
    t->view = view;
    return true;
}

void tensor_file_unload(const tensor_file *file, named_tensor *t)
{
    tensor_file_release(file, &t->view);
    if (!tensor_is_scattered(t))
        return;
    free(t->storage->loaded);
    t->storage->loaded = NULL;
    for (part p = 0; p < PART_COUNT; p++)
        part_plane(&t->view, p)->data = NULL;
}

size_t tensor_stored_bytes(const named_tensor *t)
{
    return t->storage                                       ? t->storage->stored_bytes
           : t->dtype && !t->is_quantized && t->entry.bytes ? t->entry.bytes
                                                            : tensor_bytes(&t->view);
}
