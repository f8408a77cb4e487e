/* Memory that is freed all at once.
 *
 * A failed allocation jumps out to arena_guard, so code that runs under the guard checks nothing.
 * In return, it must own nothing but arena memory while it allocates. */
#ifndef FPJIT_BASE_ARENA_H
#define FPJIT_BASE_ARENA_H

#include "base/error.h"

typedef struct arena {
    struct arena_block *block;
    size_t used;
} arena;

typedef fpjit_status guarded_work(void *argument, fpjit_error *error);

fpjit_status arena_guard(guarded_work *work, void *argument, fpjit_error *error);

/* The memory is zeroed. */
void *arena_allocate(arena *memory, size_t count, size_t size) __attribute__((returns_nonnull));
void arena_free(arena *memory);

#define ARENA_NEW(memory, type, count) ((type *)arena_allocate(memory, count, sizeof(type)))

/* Makes room for one more item in an array that only this function has grown. */
void *arena_grow(arena *memory, void *items, size_t count, size_t size)
    __attribute__((returns_nonnull));

/* Appends a zeroed item and gives its address, which holds until the next append. */
#define ARENA_APPEND(memory, items, count) \
    ((items) = arena_grow(memory, items, (size_t)(count), sizeof *(items)), &(items)[(count)++])

#endif
