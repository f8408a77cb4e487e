/* Jansson passes over some failed allocations, and then drops characters, or blames the text. So
 * once one fails, the thread's later ones fail too, until json_had_memory has told of it. */
#include "files/tensor_file.h"

#include <stdlib.h>

static _Thread_local bool ran_out;

/* A shared Jansson may also be the host's, whose allocator is not ours to set. */
#ifdef FPJIT_OWNS_JANSSON
static void *allocate(size_t bytes)
{
    void *memory = ran_out ? NULL : malloc(bytes);
    ran_out = !memory;
    return memory;
}

__attribute__((constructor)) static void watch_allocations(void)
{
    json_set_alloc_funcs(allocate, free);
}
#endif

bool json_had_memory(bool done, fpjit_error *error)
{
    if (!ran_out)
        return done;
    ran_out = false;
    return REFUSE_MEMORY(error);
}
