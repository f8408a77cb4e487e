#include "base/arena.h"

#include <assert.h>
#include <setjmp.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>

struct arena_block {
    struct arena_block *previous;
    size_t capacity;
    alignas(16) char bytes[];
};

enum { FIRST_BLOCK = 8192, FIRST_ARRAY = 4 };

static _Thread_local jmp_buf *innermost_guard;

fpjit_status arena_guard(guarded_work *work, void *argument, fpjit_error *error)
{
    jmp_buf guard;
    jmp_buf *outer = innermost_guard;
    innermost_guard = &guard;
    if (setjmp(guard)) {
        innermost_guard = outer;
        return FAIL_MEMORY(error);
    }
    fpjit_status status = work(argument, error);
    innermost_guard = outer;
    return status;
}

void *arena_allocate(arena *memory, size_t count, size_t size)
{
    assert(innermost_guard);
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 4)
        longjmp(*innermost_guard, 1);
    bytes = (bytes + 15) & ~(size_t)15;

    if (!memory->block || memory->block->capacity - memory->used < bytes) {
        size_t capacity = memory->block ? 2 * memory->block->capacity : FIRST_BLOCK;
        if (capacity < bytes)
            capacity = bytes;
        struct arena_block *block = malloc(sizeof *block + capacity);
        if (!block)
            longjmp(*innermost_guard, 1);
        block->previous = memory->block;
        block->capacity = capacity;
        *memory = (arena){.block = block};
    }
    void *result = memory->block->bytes + memory->used;
    memory->used += bytes;
    return memset(result, 0, bytes);
}

void *arena_grow(arena *memory, void *items, size_t count, size_t size)
{
    /* Capacities are powers of two, so the count alone tells when an array is full. */
    bool full = count == 0 || (count >= FIRST_ARRAY && (count & (count - 1)) == 0);
    if (!full)
        return items;
    void *larger = arena_allocate(memory, count ? 2 * count : FIRST_ARRAY, size);
    return count ? memcpy(larger, items, count * size) : larger;
}

void arena_free(arena *memory)
{
    while (memory->block) {
        struct arena_block *previous = memory->block->previous;
        free(memory->block);
        memory->block = previous;
    }
}
