/* Device memory. An address holds its allocation's number above its offset, so that one just
 * outside an allocation, or in a freed one, belongs to none. */
#include "gpu/driver/state.h"

#include <stdlib.h>

/* Above all of the host's addresses, and below the machine's windows. */
#define FIRST_ADDRESS (UINT64_C(1) << 52)

enum { OFFSET_BITS = 34, MOST_ALLOCATIONS = 1 << 16 };

typedef struct allocation {
    uint8_t *data;
    size_t bytes;
    int gpu;
    bool is_in_graph;
} allocation;

static allocation allocations[MOST_ALLOCATIONS];
static size_t next_number;

static allocation *allocation_at(uint64_t address)
{
    uint64_t number = (address - FIRST_ADDRESS) >> OFFSET_BITS;
    return number < MOST_ALLOCATIONS && allocations[number].data ? &allocations[number] : NULL;
}

static uint64_t offset_of(uint64_t address)
{
    return address & ((UINT64_C(1) << OFFSET_BITS) - 1);
}

uint8_t *device_bytes(int gpu, uint64_t address, size_t bytes)
{
    if (test_driver.reaches_host && address < FIRST_ADDRESS)
        return (uint8_t *)address;
    const allocation *a = allocation_at(address);
    return a && a->gpu == gpu && offset_of(address) + bytes <= a->bytes
               ? a->data + offset_of(address)
               : NULL;
}

static CUresult allocate(CUdeviceptr *address, size_t bytes, bool is_in_graph)
{
    if (bytes == 0)
        return CUDA_ERROR_INVALID_VALUE;
    uint8_t *data = bytes <= GPU_MEMORY_BYTES && test_driver.allocations < MOST_ALLOCATIONS
                        ? malloc(bytes)
                        : NULL;
    if (!data)
        return refuse(CUDA_ERROR_OUT_OF_MEMORY, "out of memory");
    do
        next_number = (next_number + 1) % MOST_ALLOCATIONS;
    while (allocations[next_number].data);
    allocations[next_number] =
        (allocation){memset(data, POISON_BYTE, bytes), bytes, current_context()->gpu, is_in_graph};
    test_driver.allocations++;
    *address = FIRST_ADDRESS + (next_number << OFFSET_BITS);
    return CUDA_SUCCESS;
}

static bool release(uint64_t address)
{
    allocation *a = allocation_at(address);
    if (!a || offset_of(address) != 0)
        return false;
    free(a->data);
    a->data = NULL;
    test_driver.allocations--;
    return true;
}

/* A copy reaches the host and every GPU. */
static uint8_t *any_bytes(uint64_t address, size_t bytes)
{
    const allocation *a = allocation_at(address);
    return address < FIRST_ADDRESS ? (uint8_t *)address
           : a                     ? device_bytes(a->gpu, address, bytes)
                                   : NULL;
}

bool memory_work(int gpu, const work *item)
{
    if (item->kind == RELEASE)
        return item->is_in_graph || release(item->to);
    if (item->kind == FILL) {
        uint8_t *to = device_bytes(gpu, item->to, item->bytes);
        return to && memset(to, (int)item->from, item->bytes);
    }
    uint8_t *to = any_bytes(item->to, item->bytes), *from = any_bytes(item->from, item->bytes);
    return to && from && memcpy(to, from, item->bytes);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
{
    BEGIN(NEEDS_NO_CAPTURE);
    return allocate(address, bytes, false);
}

CUresult cuMemFree(CUdeviceptr address)
{
    BEGIN(NEEDS_NO_CAPTURE);
    CUresult finished = context_finish(current_context());
    return release(address) ? finished : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocHost(void **memory, size_t bytes)
{
    BEGIN(NEEDS_NO_CAPTURE);
    *memory = malloc(bytes);
    return *memory && memset(*memory, POISON_BYTE, bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFreeHost(void *memory)
{
    BEGIN(NEEDS_NO_CAPTURE);
    free(memory);
    return CUDA_SUCCESS;
}

/* One for each GPU, whose allocations are taken to follow each other. */
static struct CUmemPoolHandle_st {
    uint64_t threshold, mapped;
} pools[MOST_GPUS];

void pool_trim(int gpu)
{
    if (pools[gpu].mapped > pools[gpu].threshold)
        pools[gpu].mapped = 0;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties)
{
    BEGIN(NEEDS_INIT);
    if (getenv("TEST_DRIVER_NO_POOLS"))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
        properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return CUDA_ERROR_INVALID_VALUE;
    *pool = &pools[properties->location.id];
    return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
    BEGIN(NEEDS_INIT);
    pool->threshold = *(uint64_t *)value;
    return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t bytes, CUmemoryPool pool,
                                 CUstream stream)
{
    BEGIN(NEEDS_CONTEXT);
    if (!stream_of(stream) || pool != &pools[current_context()->gpu])
        return CUDA_ERROR_INVALID_HANDLE;
    if (bytes > pool->mapped) {
        pool->mapped = bytes;
        test_driver.pool_mappings++;
    }
    return allocate(address, bytes, stream_of(stream)->recording != NULL);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
    BEGIN(NEEDS_CONTEXT);
    return stream_add(stream, (work){RELEASE, .to = address});
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream)
{
    BEGIN(NEEDS_CONTEXT);
    if (!any_bytes(to, bytes) || !any_bytes(from, bytes))
        return refuse(CUDA_ERROR_INVALID_VALUE, "the copy leaves its allocation");
    return stream_add(stream, (work){COPY, .to = to, .from = from, .bytes = bytes});
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream)
{
    BEGIN(NEEDS_CONTEXT);
    return stream_add(stream, (work){FILL, .to = to, .from = byte, .bytes = bytes});
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
    BEGIN(NEEDS_CONTEXT);
    if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER ||
        !device_bytes(current_context()->gpu, address, 1) ||
        (allocation_at(address) && allocation_at(address)->is_in_graph))
        return CUDA_ERROR_INVALID_VALUE;
    *(CUdeviceptr *)value = address;
    return CUDA_SUCCESS;
}
