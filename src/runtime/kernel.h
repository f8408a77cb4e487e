/* A prepared kernel. It never changes, so any number of threads may run it at once. */
#ifndef FPJIT_RUNTIME_KERNEL_H
#define FPJIT_RUNTIME_KERNEL_H

#include "base/digest.h"
#include "codegen/hints.h"
#include "codegen/passes.h"
#include "os/pool.h"

#include <stdatomic.h>

typedef struct back_end back_end;

enum { MOST_PORT_PLANES = 2 * MOST_PORTS * BUILT_IN_PARTS, MOST_STORAGES = 2 * MOST_NODES };

struct fpjit_kernel {
    atomic_int references;
    arena memory; /* Holds the passes and the program. */
    fpjit_graph *graph,
        *expanded; /* A run follows shapes through the first, which is the caller's. */
    pass_list passes;
    bool needs_seed, takes_batches;
    int trips; /* Over the elements of its tensors. */
    size_t code_bytes;
    struct product_facts {
        frame a;
        int64_t run, longest_run; /* Between changes of scale; and that can be added exactly. */
        schedule_text schedule, arithmetic;
    } *products;
    size_t product_count;
    fpjit_device device;
    const back_end *back_end;
    pool *threads;       /* If the host runs it. */
    max_align_t state[]; /* The back end's own, which starts as zeros. */
};

static inline fpjit_kernel *kernel_retain(fpjit_kernel *kernel)
{
    kernel->references++;
    return kernel;
}

/* What only products take from prepare's options. */
typedef struct product_hints {
    extent input_shapes[MOST_PORTS]; /* Zero where there is no hint. */
    const char *schedule;
} product_hints;

static inline digest frame_digest(digest key, const frame *f)
{
    return DIGEST_EXTEND_BY(key, f->flipped, f->block.rows, f->block.columns, f->entries.rows,
                            f->entries.columns);
}

/* One kernel on its way from a graph to code. */
typedef struct compilation {
    fpjit_context *context;
    const fpjit_graph *graph;
    fusion_request request;
    access_hints accesses;
    product_hints hints;
    const gemm_schedule *candidate; /* The tuner's, for one product. */
    size_t tuned_product;
    const char *bundled_schedules; /* A line for each product. */
    bool is_exported, is_vetting;
    /* For code that comes from no graph: what makes its source, and from what. */
    guarded_work *generate;
    const void *subject;
    fpjit_kernel *kernel;
    arena scratch;
    gemm_schedule *schedules; /* For each pass. */

    const char *target_name,
        *device_model;        /* The second is NULL if the code is only to be shown. */
    const char *architecture; /* Of a CPU. */
    text source;
    digest contract; /* Of all that the runtime assumes when it calls the code. */
    const char *compiler, *compiler_options; /* With the source, these decide the code. */
    int compiler_number;                     /* Its version, if that limits the target. */
} compilation;

/* From malloc. */
typedef struct object_code {
    char *data;
    size_t length;
} object_code;

/* No shape's needs are less than those of a smaller one. */
typedef struct workspace_needs {
    int64_t bytes;
    /* The rest is for the CPU. */
    int64_t thread_bytes; /* The part that each thread has to itself. */
    int threads;          /* How many are worth using on one member of a batch. */
    int64_t member_bytes; /* If set, each of those threads takes whole members instead. */
} workspace_needs;

/* Checks the job's graph and the options. */
fpjit_status request_read(compilation *job, const fpjit_prepare_options *options,
                          const back_end *chosen, fpjit_error *error);
/* Fails if a prepacked example could not serve the graph, or only by a slow and mistaken route. */
fpjit_status request_check_prepacked(const compilation *job, const fpjit_prepare_options *options,
                                     fpjit_error *error);
/* Fails if all inputs have hints, and those do not fit together. */
fpjit_status request_check_shapes(const compilation *job, fpjit_error *error);
/* Whether some product has that input as its B, which is then `flipped` or not. */
bool graph_multiplies_by(const fpjit_graph *graph, size_t input, bool flipped);
/* The shape of each node, or zeros if the hints do not fit together. */
void hints_apply(const product_hints *hints, const fpjit_graph *graph, extent *shapes);

/* An arena guard, with a stack that is deep enough for the job's graph. */
fpjit_status compilation_guard(const compilation *job, guarded_work *work, void *argument,
                               fpjit_error *error);

/* These three allocate under that guard, once the job's kernel has its back end and the job its
 * target. The first stops after fusion; the last takes a compilation, and goes on to the source. */
fpjit_status compilation_fuse(compilation *job, fpjit_error *error);
/* Past the last product, the result has no node. */
gemm_case compilation_product(compilation *job, size_t product);
fpjit_status compilation_generate(void *job, fpjit_error *error);
/* The same under its own guard, and for a job with no graph too. */
fpjit_status compilation_write_source(compilation *job, fpjit_error *error);
/* Of that source, from the disk cache or the compiler. The caller frees it, even after a failure.
 */
fpjit_status compilation_make_code(compilation *job, object_code *code, fpjit_error *error);

/* These two give the job an empty kernel, for the caller to free. The second opens its device. */
fpjit_status compilation_begin(compilation *job, const back_end *chosen, fpjit_error *error);
fpjit_status compilation_open(compilation *job, fpjit_device device, fpjit_error *error);
/* These two take a copy of a job that has its request, and go by the disk cache but not the memory
 * cache. The second also lets the back end vet the kernel, which it may do with the first. */
fpjit_status kernel_compile(compilation job, fpjit_device device, fpjit_kernel **kernel,
                            fpjit_error *error);
fpjit_status kernel_build(compilation job, fpjit_device device, fpjit_kernel **kernel,
                          fpjit_error *error);
/* With the memory cache too, under this key. It also exports the kernel, if the context does. */
fpjit_status kernel_obtain(const compilation *job, fpjit_device device, digest key,
                           fpjit_kernel **kernel, fpjit_error *error);

#endif
