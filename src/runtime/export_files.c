/* fpjit_export: a bundle, an object that holds one, or their header. */
#include "runtime/export.h"

#include "base/float_mode.h"
#include "os/process.h"
#include "runtime/back_end.h"
#include "runtime/context.h"

#include <stdlib.h>

typedef struct export_writer {
    compilation job; /* For its scratch memory, and to compile an object. */
    const char *name;
    fpjit_export_kind kind;
    exporter all; /* As it was at the start. */
    size_t program_count;
    object_code made;
} export_writer;

/* ---- Bundles ---- */

static int by_request(const void *a, const void *b)
{
    const bundle_entry *x = &(*(const exported_kernel *const *)a)->entry,
                       *y = &(*(const exported_kernel *const *)b)->entry;
    return memcmp(x, y, sizeof *x);
}

static bool repeats_request(const bundle_entry *a, const bundle_entry *b)
{
    size_t hints = offsetof(bundle_entry, log2_shapes);
    /* With no graph, only the code tells one from another. */
    return (!digest_equal(a->graph, (digest){0}) || digest_equal(a->code, b->code)) &&
           a->target == b->target && digest_equal(a->graph, b->graph) &&
           digest_equal(a->layouts, b->layouts) &&
           memcmp((const char *)a + hints, (const char *)b + hints, sizeof *a - hints) == 0;
}

/* Sorted, so that the bytes do not depend on the order in which threads prepared them. */
static const exported_kernel **list_kernels(export_writer *w, uint32_t *count)
{
    const exported_kernel **kept = NULL;
    *count = 0;
    for (const exported_kernel *k = w->all.kernels; k; k = k->next) {
        bool is_stale = false;
        for (uint32_t i = 0; i < *count && !is_stale; i++)
            is_stale = repeats_request(&kept[i]->entry, &k->entry);
        if (!is_stale)
            *ARENA_APPEND(&w->job.scratch, kept, *count) = k;
    }
    if (kept)
        qsort((void *)kept, *count, sizeof *kept, by_request);
    return kept;
}

static object_code write_bundle(export_writer *w)
{
    bundle_header header = {.target_count = w->all.target_count};
    const exported_kernel **kernels = list_kernels(w, &header.entry_count);
    size_t target_bytes = header.target_count * sizeof(bundle_target),
           room = sizeof header + target_bytes;
    for (uint32_t i = 0; i < header.entry_count; i++)
        room +=
            sizeof(bundle_entry) + kernels[i]->entry.schedule_bytes + kernels[i]->entry.code_bytes;
    char *data = ARENA_NEW(&w->job.scratch, char, room);
    char *at = mempcpy(data + sizeof header, w->all.targets, target_bytes);
    for (uint32_t i = 0; i < header.entry_count; i++) {
        bundle_entry entry = kernels[i]->entry;
        for (uint32_t k = 0; k < i; k++)
            if (digest_equal(kernels[k]->entry.code, entry.code))
                entry.code_bytes = 0;
        at = mempcpy(at, &entry, sizeof entry);
        at = mempcpy(at, kernels[i]->rest, entry.schedule_bytes + entry.code_bytes);
    }
    size_t start = offsetof(bundle_header, target_count);
    memcpy(header.magic, BUNDLE_MAGIC, sizeof header.magic);
    memcpy(header.fingerprint, source_fingerprint, sizeof header.fingerprint);
    header.bytes = (size_t)(at - data);
    memcpy(data, &header, sizeof header);
    header.checksum = digest_extend((digest){0}, data + start, header.bytes - start);
    memcpy(data, &header, sizeof header);
    return (object_code){data, header.bytes};
}

/* ---- Objects ---- */

static fpjit_status write_object(export_writer *w, fpjit_error *error)
{
    compilation *job = &w->job;
    const back_end *cpu = back_end_of((fpjit_device){FPJIT_CPU});
    const char *architecture = NULL;
    TRY(compilation_begin(job, cpu, error));
    TRY(cpu->open_target(job, job->context->target_name, error));
    for (const bundle_target *t = w->all.targets; t < w->all.targets + w->all.target_count; t++) {
        if (back_end_of_target(t->name) != cpu)
            continue;
        TRY(cpu->open_target(job, t->name, error));
        if (architecture && strcmp(architecture, job->architecture) != 0)
            return FAIL_ARGUMENT(error, "an object is for one architecture, but these targets have "
                                        "two; write a bundle instead");
        architecture = job->architecture;
    }
    cpu->write_data(job, text_format(&job->scratch, "%s_bundle", w->name), write_bundle(w));
    return cpu->compile(job, false, &w->made, error);
}

/* ---- Headers ---- */

/* An octal escape ends after three digits, and a question mark could start a trigraph. */
static void write_literal(text *out, const exported_program *p)
{
    text_append(out, "\n    \"");
    for (size_t i = 0; i < p->length; i++) {
        unsigned char c = (unsigned char)p->text[i];
        if (c == '\n')
            text_append(out, i + 1 < p->length ? "\\n\"\n    \"" : "\\n");
        else
            text_append(out, c < ' ' || c > '~' ? "\\%03o" : strchr("\"\\?", c) ? "\\%c" : "%c", c);
    }
    text_append(out, "\"");
}

static object_code write_header(export_writer *w)
{
    text out = {.memory = &w->job.scratch};
    text_append(&out, "/* Kernels that fpjit %s exported for", FPJIT_VERSION);
    for (uint32_t i = 0; i < w->all.target_count; i++)
        text_append(&out, "%s %s", i ? "," : "", w->all.targets[i].name);
    text_append(
        &out,
        ". */\n#ifndef FPJIT_EXPORTED_%s\n#define FPJIT_EXPORTED_%s\n\n#include <stddef.h>\n\n"
        "#ifdef __cplusplus\nextern \"C\" {\n#endif\n\n"
        "/* For fpjit_context_options, if the object is linked in. */\n"
        "extern const unsigned char %s_bundle[];\nextern const size_t %s_bundle_bytes;\n",
        w->name, w->name, w->name, w->name);
    const exported_program *p = NULL;
    for (size_t i = 0; i < w->program_count; i++) {
        p = p ? p->next : w->all.programs;
        text_append(&out, "\nstatic const char %s_%s[] __attribute__((unused)) =", w->name,
                    p->name);
        write_literal(&out, p);
        text_append(&out, ";\n");
    }
    text_append(&out, "\n#ifdef __cplusplus\n}\n#endif\n\n#endif\n");
    return (object_code){out.data, out.length};
}

static fpjit_status write_file(void *argument, fpjit_error *error)
{
    export_writer *w = argument;
    if (w->kind == FPJIT_EXPORT_OBJECT)
        return write_object(w, error);
    if (w->kind != FPJIT_EXPORT_BUNDLE && w->kind != FPJIT_EXPORT_HEADER)
        return FAIL_ARGUMENT(error, "%d is not an fpjit_export_kind", (int)w->kind);
    object_code written = w->kind == FPJIT_EXPORT_BUNDLE ? write_bundle(w) : write_header(w);
    w->made.length = written.length;
    return text_export(written.data, written.length, &w->made.data, error);
}

fpjit_status fpjit_export(fpjit_context *context, const char *name, fpjit_export_kind kind,
                          char **output, size_t *length, fpjit_error *error)
{
    REQUIRE(output, error);
    *output = NULL;
    REQUIRE(length, error);
    TRY(exporter_require(context, name, error));
    if (*name >= '0' && *name <= '9')
        return FAIL_ARGUMENT(error, "the name '%s' starts with a digit, which no name in C may",
                             name);
    export_writer w = {{.context = context}, name, kind};
    process_lock();
    w.all = *context->exporter;
    for (const exported_program *p = w.all.programs; p; p = p->next)
        w.program_count++;
    process_unlock();
    if (!w.all.kernels)
        return FAIL_ARGUMENT(error, "the context has compiled nothing for its export targets");
    library_float_mode host = library_float_mode_enter();
    fpjit_status status = arena_guard(write_file, &w, error);
    library_float_mode_leave(&host);
    arena_free(&w.job.scratch);
    fpjit_kernel_free(w.job.kernel);
    *output = w.made.data;
    *length = w.made.length;
    return status;
}
