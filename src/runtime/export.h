/* The kernels that a context has compiled for other targets, and the files that they become. */
#ifndef FPJIT_RUNTIME_EXPORT_H
#define FPJIT_RUNTIME_EXPORT_H

#include "runtime/bundle.h"

typedef struct exported_kernel {
    struct exported_kernel *next;
    bundle_entry entry;
    char rest[]; /* Its schedules and its code. */
} exported_kernel;

typedef struct exported_program {
    struct exported_program *next;
    char name[NAME_BYTES];
    size_t length;
    char text[];
} exported_program;

/* The process lock guards the lists, which only grow, and the compilers' numbers. */
typedef struct exporter {
    uint32_t target_count;
    bundle_target targets[MOST_BUNDLE_TARGETS];
    exported_kernel *kernels;
    exported_program *programs;
} exporter;

/* The names have commas between them. Free the result even after a failure. */
fpjit_status exporter_create(const char *targets, exporter **made, fpjit_error *error);
void exporter_free(exporter *e);
fpjit_status exporter_require(const fpjit_context *context, const char *name, fpjit_error *error);

/* These take a job that has its request. The first is for each of that back end's targets, and
 * does nothing unless the context exports. */
fpjit_status export_prepared(const compilation *job, const back_end *owner, fpjit_error *error);
fpjit_status export_job(compilation job, const char *target, fpjit_error *error);
/* What fpjit_prepack runs on dense lines, which are stored across if `flipped`. */
fpjit_status export_prepacking(fpjit_context *context, const char *target, const spec *lines,
                               bool flipped, bool is_prepacked, fpjit_error *error);

#endif
