/* Bundles: compiled kernels for some targets, with what each was compiled for. docs/embedding.md
 * gives the format.
 *
 * A kernel is found in two steps. Its graph and layouts lead to an entry, whose hints and schedules
 * the job adopts. The job's contract then names the code, so that none is ever run beside loops
 * that expect another. Its source cannot, since the order of its lines depends on the C compiler
 * that built the library. */
#ifndef FPJIT_RUNTIME_BUNDLE_H
#define FPJIT_RUNTIME_BUNDLE_H

#include "runtime/kernel.h"

#define BUNDLE_MAGIC "fpjit-b1"

enum { MOST_BUNDLE_TARGETS = 32 };

/* Of the library's own source, which decides what a kernel's code must do. */
extern const char source_fingerprint[33];

/* These three have no padding. A bundle has the header, its targets, and then its entries. */
typedef struct bundle_header {
    char magic[8];
    uint64_t bytes;
    digest checksum; /* Of all that follows it. */
    uint32_t target_count, entry_count;
    char fingerprint[32];
} bundle_header;

typedef struct bundle_target {
    char name[28];
    int32_t compiler_number;
} bundle_target;

/* Its schedules follow it, as lines and a NUL, and then its code. */
typedef struct bundle_entry {
    digest graph, layouts, code; /* The second also covers a schedule that was pinned. */
    uint32_t target, schedule_bytes;
    uint64_t code_bytes;                /* 0 if an earlier entry has the same code. */
    uint8_t log2_shapes[MOST_PORTS][2]; /* Of its inputs' size buckets, plus 1; or 0 for no hint. */
    access_hints accesses;
    uint8_t has_long_rows, unused[6];
} bundle_entry;

typedef struct bundle {
    const char *data;
    char *owned; /* The same, if it was read from a file. */
    bundle_header header;
    bundle_target targets[MOST_BUNDLE_TARGETS];
} bundle;

/* Both check all of it. Close the result even after a failure. */
fpjit_status bundle_open(const void *data, size_t length, bundle **opened, fpjit_error *error);
fpjit_status bundle_read(const char *path, bundle **opened, fpjit_error *error);
void bundle_close(bundle *b);

/* NULL if it has none of that name. */
const bundle_target *bundle_find_target(const bundle *b, const char *name);
/* Says that it has none for this device, and which it has. */
fpjit_status bundle_refuse_target(const bundle *b, const char *wanted, fpjit_error *error);

/* For a job that has its source, and the entry that describes it. */
digest bundle_code_key(const compilation *job, const bundle_entry *entry);
/* Fills in all that an entry knows before there is a source, but its target. */
fpjit_status bundle_describe_job(const compilation *job, bundle_entry *entry, fpjit_error *error);
/* Generates the source of a job that has its target, and gives a copy of its code. */
fpjit_status bundle_find_code(const bundle *b, compilation *job, object_code *code,
                              fpjit_error *error);

#endif
