/* A context: the threads, the instruction set and both caches. */
#ifndef FPJIT_RUNTIME_CONTEXT_H
#define FPJIT_RUNTIME_CONTEXT_H

#include "os/disk_cache.h"
#include "os/pool.h"

/* Each loaded kernel takes a few memory mappings, of which a process has only so many. */
enum { REMEMBERED_KERNELS = 512 };

typedef struct remembered_kernel {
    digest key;
    fpjit_kernel *kernel;
    uint64_t last_use;
} remembered_kernel;

typedef struct spare_workspace {
    void *memory;
    size_t bytes;
} spare_workspace;

typedef struct tuning_entry tuning_entry;

struct fpjit_context {
    const struct cpu_target *target;
    const char *target_name;
    fpjit_device device; /* For calls whose tensors are all in the host's memory. */
    pool *threads;
    disk_cache disk;
    struct bundle *bundle;
    struct exporter *exporter;
    fpjit_log *log;
    void *user;
    _Atomic int64_t tuning_changes; /* Kernels from before one are not recalled. */

    /* The process lock guards the rest. */
    fpjit_context_info counts;
    spare_workspace spare; /* Saves the one-line calls a page fault for each page of scratch. */
    tuning_entry *tuned;
    uint64_t uses;
    int kernel_count;
    remembered_kernel kernels[REMEMBERED_KERNELS];
};

void context_log(const fpjit_context *context, const char *pattern, ...) PRINTF_LIKE(2, 3);

/* Returns a new reference, or NULL. */
fpjit_kernel *context_recall(fpjit_context *context, digest key);
void context_remember(fpjit_context *context, digest key, fpjit_kernel *kernel);

/* Its memory is NULL if there is none to be had. */
spare_workspace context_take_workspace(fpjit_context *context, size_t bytes);
void context_return_workspace(fpjit_context *context, spare_workspace workspace);

#endif
