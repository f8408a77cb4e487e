#include "runtime/bundle.h"

#include "base/numbers.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

_Static_assert(sizeof(bundle_entry) == offsetof(bundle_entry, unused) + 6, "it has no padding");

#define DAMAGED(error, why) FAIL(error, FPJIT_ERROR_FILE, "the bundle is damaged: " why)
#define ANOTHER_VERSION(error)           \
    FAIL(error, FPJIT_ERROR_UNSUPPORTED, \
         "the bundle is from another version of fpjit; export it again")

/* The bytes may have any alignment, so an entry is copied. */
typedef struct cursor {
    size_t next;
    uint32_t seen;
    bundle_entry entry;
    const char *schedules, *code;
} cursor;

static cursor cursor_of(const bundle *b)
{
    return (cursor){sizeof b->header + b->header.target_count * sizeof(bundle_target)};
}

/* False past the last entry, and at one that does not fit. */
static bool advance(const bundle *b, cursor *at)
{
    bundle_entry *e = &at->entry;
    size_t left = b->header.bytes - at->next;
    if (at->seen == b->header.entry_count || left < sizeof *e)
        return false;
    memcpy(e, b->data + at->next, sizeof *e);
    left -= sizeof *e;
    if (e->schedule_bytes == 0 || e->schedule_bytes > left ||
        e->code_bytes > left - e->schedule_bytes)
        return false;
    at->schedules = b->data + at->next + sizeof *e;
    at->code = at->schedules + e->schedule_bytes;
    at->next += sizeof *e + e->schedule_bytes + e->code_bytes;
    at->seen++;
    return true;
}

/* ---- Opening ---- */

static bool is_alignment(uint8_t bytes)
{
    return bytes < WIDEST_ACCESS && (bytes & (bytes - 1)) == 0;
}

static bool is_sound(const bundle *b, const cursor *at)
{
    const bundle_entry *e = &at->entry;
    bool is = e->target < b->header.target_count && at->code[-1] == '\0';
    for (int i = 0; i < 2 * MOST_PORTS; i++)
        is = is && e->log2_shapes[i / 2][i % 2] < 63 &&
             is_alignment(e->accesses.ports[i].of_start) &&
             is_alignment(e->accesses.ports[i].of_rows);
    return is;
}

static fpjit_status check(bundle *b, size_t length, fpjit_error *error)
{
    bundle_header *h = &b->header;
    if (length < sizeof *h || memcmp(b->data, BUNDLE_MAGIC, sizeof h->magic - 1) != 0)
        return FAIL(error, FPJIT_ERROR_FILE, "this is not a bundle from fpjit_export");
    memcpy(h, b->data, sizeof *h);
    if (memcmp(h->magic, BUNDLE_MAGIC, sizeof h->magic) != 0)
        return ANOTHER_VERSION(error);
    if (h->bytes != length)
        return FAIL(error, FPJIT_ERROR_FILE, "the bundle should have %zu bytes, but it has %zu",
                    (size_t)h->bytes, length);
    size_t start = offsetof(bundle_header, target_count);
    if (!digest_equal(h->checksum, digest_extend((digest){0}, b->data + start, length - start)))
        return DAMAGED(error, "its checksum is wrong");
    if (memcmp(h->fingerprint, source_fingerprint, sizeof h->fingerprint) != 0)
        return ANOTHER_VERSION(error);
    if (h->target_count > MOST_BUNDLE_TARGETS || cursor_of(b).next > length)
        return DAMAGED(error, "its targets do not fit");
    memcpy(b->targets, b->data + sizeof *h, h->target_count * sizeof *b->targets);
    for (uint32_t i = 0; i < h->target_count; i++)
        if (!memchr(b->targets[i].name, '\0', sizeof b->targets[i].name))
            return DAMAGED(error, "a target's name has no end");
    cursor at = cursor_of(b);
    while (advance(b, &at))
        if (!is_sound(b, &at))
            return DAMAGED(error, "an entry makes no sense");
    return at.seen == h->entry_count && at.next == length
               ? FPJIT_OK
               : DAMAGED(error, "its entries do not fill it");
}

fpjit_status bundle_open(const void *data, size_t length, bundle **opened, fpjit_error *error)
{
    *opened = calloc(1, sizeof **opened);
    if (!*opened)
        return FAIL_MEMORY(error);
    (*opened)->data = data;
    return check(*opened, length, error);
}

static fpjit_status read_stream(FILE *stream, size_t length, bundle **opened, fpjit_error *error)
{
    char *data = malloc(length + 1);
    if (!data)
        return FAIL_MEMORY(error);
    fpjit_status status = bundle_open(data, fread(data, 1, length, stream), opened, error);
    if (*opened)
        (*opened)->owned = data;
    else
        free(data);
    return status;
}

fpjit_status bundle_read(const char *path, bundle **opened, fpjit_error *error)
{
    FILE *stream = fopen(path, "rbe");
    struct stat facts;
    fpjit_status status = FPJIT_ERROR_SYSTEM;
    if (!stream || fstat(fileno(stream), &facts) != 0)
        error_of_system(error, errno, "cannot open the bundle");
    else
        status = read_stream(stream, (size_t)facts.st_size, opened, error);
    if (stream)
        fclose(stream);
    if (status != FPJIT_OK)
        error_prefix(error, "%.200s", path);
    return status;
}

void bundle_close(bundle *b)
{
    free(b ? b->owned : NULL);
    free(b);
}

/* ---- Targets ---- */

const bundle_target *bundle_find_target(const bundle *b, const char *name)
{
    for (const bundle_target *t = b->targets; t < b->targets + b->header.target_count; t++)
        if (strcmp(t->name, name) == 0)
            return t;
    return NULL;
}

fpjit_status bundle_refuse_target(const bundle *b, const char *wanted, fpjit_error *error)
{
    char names[300] = "";
    for (uint32_t i = 0; i < b->header.target_count; i++)
        snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s", i ? ", " : "",
                 b->targets[i].name);
    return FAIL(error, FPJIT_ERROR_NOT_FOUND,
                "the bundle has no target for %s, only %s; export it for that one too", wanted,
                names);
}

/* ---- Kernels ---- */

digest bundle_code_key(const compilation *job, const bundle_entry *entry)
{
    const fpjit_kernel *kernel = job->kernel;
    digest key = digest_extend(job->contract, entry, offsetof(bundle_entry, code));
    key = digest_extend_string(key, job->target_name);
    key = digest_extend(key, &job->accesses, sizeof job->accesses);
    key = DIGEST_EXTEND_BY(key, job->request.has_long_rows);
    for (size_t i = 0; i < kernel->product_count; i++)
        key = digest_extend_string(key, kernel->products[i].schedule.text);
    for (int i = 0; i < kernel->passes.storage_count; i++) {
        const storage *s = &kernel->passes.storages[i];
        key = DIGEST_EXTEND_BY(frame_digest(key, &s->frame), s->layout.flipped, s->holds_keys,
                               storage_code_bits(s));
    }
    return key;
}

typedef struct naming {
    const fpjit_graph *graph;
    arena memory;
    digest *key;
} naming;

/* Nodes hold addresses, so the key is of their text. No result depends on their names. */
static fpjit_status name_graph(void *argument, fpjit_error *error)
{
    (void)error;
    naming *n = argument;
    fpjit_graph bare = *n->graph;
    bare.nodes =
        memcpy(ARENA_NEW(&n->memory, node, bare.count), bare.nodes, bare.count * sizeof(node));
    for (fpjit_value v = 0; v < bare.count; v++)
        bare.nodes[v].name[0] = '\0';
    text printed = {.memory = &n->memory};
    graph_print(&bare, &printed);
    *n->key = digest_extend((digest){0}, printed.data, printed.length);
    return FPJIT_OK;
}

static uint8_t log2_of(int64_t size)
{
    return size ? (uint8_t)(1 + __builtin_ctzll((uint64_t)size_bucket(size))) : 0;
}

fpjit_status bundle_describe_job(const compilation *job, bundle_entry *entry, fpjit_error *error)
{
    fusion_request layouts = job->request;
    layouts.has_long_rows = false;
    *entry = (bundle_entry){.layouts = digest_extend((digest){0}, &layouts, sizeof layouts),
                            .accesses = job->accesses,
                            .has_long_rows = job->request.has_long_rows};
    if (job->hints.schedule)
        entry->layouts = digest_extend_string(entry->layouts, job->hints.schedule);
    for (int i = 0; i < MOST_PORTS; i++) {
        entry->log2_shapes[i][0] = log2_of(job->hints.input_shapes[i].rows);
        entry->log2_shapes[i][1] = log2_of(job->hints.input_shapes[i].columns);
    }
    naming n = {job->graph, .key = &entry->graph};
    fpjit_status status = job->graph ? arena_guard(name_graph, &n, error) : FPJIT_OK;
    arena_free(&n.memory);
    return status;
}

/* Any entry of the right graph and layouts is right. The nearest should be fastest. */
static int distance(const bundle_entry *a, const bundle_entry *b)
{
    enum { NO_HINT = 13 }; /* A large size. */
    int sum = (a->has_long_rows != b->has_long_rows) +
              (a->accesses.has_short_rows != b->accesses.has_short_rows);
    for (int i = 0; i < 2 * MOST_PORTS; i++) {
        int x = a->log2_shapes[i / 2][i % 2], y = b->log2_shapes[i / 2][i % 2];
        sum += abs((x ? x : NO_HINT) - (y ? y : NO_HINT)) +
               (memcmp(&a->accesses.ports[i], &b->accesses.ports[i], sizeof(port_alignment)) != 0);
    }
    return sum;
}

static fpjit_status refuse_graph(const compilation *job, bool has_graph, fpjit_error *error)
{
    char ports[280] = "";
    for (const node *n = job->graph->nodes + 1; n < job->graph->nodes + job->graph->count; n++) {
        if (n->op != OP_INPUT && n->op != OP_OUTPUT)
            continue;
        layout own =
            job->request
                .layouts[n->number +
                         (n->op == OP_OUTPUT ? job->graph->port_counts[FPJIT_PORT_INPUT] : 0)];
        snprintf(ports + strlen(ports), sizeof ports - strlen(ports), "%s%s %s is %s%s%s%s",
                 ports[0] ? "; " : "", graph_ops[n->op].word, n->name, spec_spell(&n->type).text,
                 own.flipped ? ", transposed" : "", own.unpacked ? ", unpacked" : "",
                 own.prepacked ? ", prepacked" : "");
    }
    return FAIL(error, FPJIT_ERROR_NOT_FOUND, "the bundle has %s on %s (%s%s); export that too",
                !has_graph            ? "no kernel for this program"
                : job->hints.schedule ? "this program, but not for this schedule and these layouts"
                                      : "this program, but not for these layouts",
                job->target_name, ports, job->request.is_batched ? "; in a batch" : "");
}

static fpjit_status adopt_nearest(const bundle *b, uint32_t target, compilation *job,
                                  const bundle_entry *wanted, fpjit_error *error)
{
    cursor best = {0};
    bool has_graph = false;
    for (cursor at = cursor_of(b); advance(b, &at);) {
        if (at.entry.target != target || !digest_equal(at.entry.graph, wanted->graph))
            continue;
        has_graph = true;
        if (digest_equal(at.entry.layouts, wanted->layouts) &&
            (!best.seen || distance(&at.entry, wanted) < distance(&best.entry, wanted)))
            best = at;
    }
    if (!best.seen)
        return refuse_graph(job, has_graph, error);
    job->request.has_long_rows = best.entry.has_long_rows;
    job->accesses = best.entry.accesses;
    job->bundled_schedules = best.schedules;
    return FPJIT_OK;
}

fpjit_status bundle_find_code(const bundle *b, compilation *job, object_code *code,
                              fpjit_error *error)
{
    const bundle_target *target = bundle_find_target(b, job->target_name);
    if (!target)
        return bundle_refuse_target(b, job->target_name, error);
    bundle_entry wanted;
    TRY(bundle_describe_job(job, &wanted, error));
    if (job->graph)
        TRY(adopt_nearest(b, (uint32_t)(target - b->targets), job, &wanted, error));
    TRY(compilation_write_source(job, error));
    digest key = bundle_code_key(job, &wanted);
    for (cursor at = cursor_of(b); advance(b, &at);) {
        if (at.entry.code_bytes && digest_equal(at.entry.code, key)) {
            code->length = at.entry.code_bytes;
            return text_export(at.code, code->length, &code->data, error);
        }
    }
    return FAIL(error, FPJIT_ERROR_NOT_FOUND, "the bundle has %s on %s; export it again",
                !job->graph      ? "no kernel for this order of bits"
                : job->candidate ? "this program, but not with this schedule"
                                 : "this program only as another build of fpjit lays it out",
                job->target_name);
}
