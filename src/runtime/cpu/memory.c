#include "runtime/cpu/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

static fpjit_status allocate(int index, size_t bytes, void **memory, fpjit_error *error)
{
    (void)index;
    if (bytes > 0 && posix_memalign(memory, 64, bytes) != 0)
        return FAIL(error, FPJIT_ERROR_MEMORY, "out of memory for %zu bytes", bytes);
    /* A stream through small pages waits for their translation. The advice may be refused. */
    size_t skipped = -(uintptr_t)*memory % HUGE_PAGE;
    if (bytes >= 2 * (size_t)HUGE_PAGE)
        madvise((char *)*memory + skipped, (bytes - skipped) & -(size_t)HUGE_PAGE, MADV_HUGEPAGE);
    return FPJIT_OK;
}

static void release(int index, void *memory)
{
    (void)index;
    free(memory);
}

static fpjit_status copy(int index, void *to, const void *from, size_t bytes, fpjit_stream stream,
                         fpjit_error *error)
{
    (void)index, (void)stream, (void)error;
    memmove(to, from, bytes);
    return FPJIT_OK;
}

static fpjit_status clear(int index, void *memory, size_t bytes, fpjit_stream stream,
                          fpjit_error *error)
{
    (void)index, (void)stream, (void)error;
    memset(memory, 0, bytes);
    return FPJIT_OK;
}

const memory_calls host_memory = {
    .allocate = allocate, .free = release, .copy = copy, .write = copy, .clear = clear};
