#include "runtime/tuning.h"

#include "base/numbers.h"
#include "base/utf8.h"
#include "ir/definition.h"
#include "os/process.h"
#include "runtime/back_end.h"
#include "runtime/context.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define HEADING "fpjit-tuning"
#define SCHEDULE_FIELD " schedule="

enum { FORMAT_VERSION = 1 };

static const char *const field_names[] = {"target",  "model", "threads", "a",     "a_along", "b",
                                          "b_along", "acc",   "promote", "shape", "schedule"};

struct tuning_entry {
    struct tuning_entry *next;
    char line[];
};

/* How values were rounded and scales chosen has no bearing on the speed of reading them. */
static format as_stored(format f, bool scaled)
{
    f.round = format_default_rounding(&f);
    f.random_bits = f.flushes_subnormals = 0;
    f.overflow = format_default_overflow(&f, scaled);
    return f;
}

static void append_operand(text *key, const gemm_case *product, int side)
{
    fpjit_value operand = product->node->operands[side];
    const spec *type = &product->passes->graph->nodes[operand].type;
    spec stored = {as_stored(type->element, type->scaled)};
    if (type->scaled)
        stored = (spec){stored.element, as_stored(type->scale, false),
                        type->block,    format_default_rule(&type->scale),
                        true,           type->has_zeros};
    bool along_k =
        pass_reads_across(product->passes, product->pass_index, operand) == (side == GEMM_B);
    fpjit_value codes = pass_find_codes(product->passes, product->pass_index, operand).value;
    bool is_prepacked =
        codes && product->passes->storages[product->passes->storage_of[codes]].layout.prepacked;
    const definition *written =
        product->passes->graph->nodes[graph_peel(product->passes->graph, operand).value]
            .target.written;
    text_append(key, " %c=", "ab"[side]);
    /* A name alone may stand for another definition tomorrow. */
    if (written)
        text_append(key, "%s@%.12s", written->name,
                    digest_spell(digest_extend_string((digest){0}, written->text)).digits);
    else
        text_append(key, "%s", spec_spell(&stored).text);
    text_append(key, " %c_along=%c%s", "ab"[side], along_k ? 'k' : "mn"[side],
                is_prepacked ? ",prepacked" : "");
}

const char *tuning_key(compilation *job, const gemm_case *product)
{
    text key = {.memory = &job->scratch};
    text_append(&key, "target=%s model=", job->target_name);
    for (const char *at = job->device_model ? job->device_model : "none"; *at; at++)
        text_append(&key, "%c", *at > ' ' && *at <= '~' && *at != '#' ? *at : '_');
    text_append(&key, " threads=%d", job->kernel->back_end->streams ? 0 : product->threads);
    append_operand(&key, product, GEMM_A);
    append_operand(&key, product, GEMM_B);
    const accumulator *model = &product->node->accumulator;
    text_append(&key, " acc=%s promote=%d shape=%" PRId64 "x%" PRId64 "x%" PRId64,
                accumulator_spell(model).text, model->promote, product->rows, product->columns,
                product->depth);
    return key.data;
}

/* ---- Lines, whose fields have one space between them ---- */

static size_t key_length(const char *line)
{
    const char *end = strstr(line, SCHEDULE_FIELD);
    return end ? (size_t)(end - line) : strlen(line);
}

static bool same_key(const char *a, const char *b)
{
    return key_length(a) == key_length(b) && memcmp(a, b, key_length(a)) == 0;
}

static digest digest_of_key(const char *line)
{
    return digest_extend((digest){0}, line, key_length(line));
}

static void take_schedule(const char *line, schedule_text *found)
{
    snprintf(found->text, sizeof found->text, "%s",
             line + key_length(line) + strlen(SCHEDULE_FIELD));
}

typedef struct table {
    fpjit_context *context;
    arena memory;
    const char *source;
    size_t length;
    const char **lines;
    size_t count;
    char **exported;
} table;

static const char *const spaces = " \t";

static fpjit_status read_heading(char *line, fpjit_error *error)
{
    char *rest = NULL, *end = NULL;
    const char *word = strtok_r(line, spaces, &rest), *number = strtok_r(NULL, spaces, &rest);
    long version = number ? strtol(number, &end, 10) : 0;
    if (strcmp(word, HEADING) != 0 || version < 1 || *end)
        return FAIL_ARGUMENT(error, "expected '" HEADING " %d', which starts a tuning table",
                             FORMAT_VERSION);
    if (version > FORMAT_VERSION)
        return FAIL(error, FPJIT_ERROR_UNSUPPORTED,
                    "its format is version %ld, which needs a newer fpjit", version);
    return FPJIT_OK;
}

static fpjit_status read_entry(table *t, char *line, fpjit_error *error)
{
    text clean = {.memory = &t->memory};
    char *rest = line;
    for (size_t i = 0; i < COUNT_OF(field_names); i++) {
        const char *field = strtok_r(NULL, spaces, &rest), *name = field_names[i];
        if (!field)
            return FAIL_ARGUMENT(error, "it ends before %s=", name);
        if (strncmp(field, name, strlen(name)) != 0 || field[strlen(name)] != '=' ||
            !field[strlen(name) + 1])
            return FAIL_ARGUMENT(error, "expected %s= and a value, not '%.40s'", name, field);
        text_append(&clean, "%s%s", i ? " " : "", field);
    }
    if (strtok_r(NULL, spaces, &rest))
        return FAIL_ARGUMENT(error, "there is more after the schedule");
    if (clean.length - key_length(clean.data) >= sizeof(schedule_text))
        return FAIL_ARGUMENT(error, "its schedule is too long");
    *ARENA_APPEND(&t->memory, t->lines, t->count) = clean.data;
    return FPJIT_OK;
}

/* Blanks the line's comment and its no-break spaces, and returns where the next line starts. */
static char *cut_line(char *line)
{
    char *end = line + strcspn(line, "\r\n"),
         *next = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
    *end = '\0';
    line[strcspn(line, "#")] = '\0';
    for (char *space = strstr(line, "\xc2\xa0"); space; space = strstr(space, "\xc2\xa0"))
        memset(space, ' ', 2);
    return next;
}

static fpjit_status read_line(table *t, char *line, bool *has_heading, fpjit_error *error)
{
    for (const char *at = line; *at; at++)
        if (*at != '\t' && (*at < ' ' || *at > '~'))
            return FAIL_ARGUMENT(error, "the byte 0x%02x is not printable ASCII",
                                 (unsigned char)*at);
    /* Tables may be joined end to end. */
    if (*has_heading && strncmp(line, HEADING, strlen(HEADING)) != 0)
        return read_entry(t, line, error);
    *has_heading = true;
    return read_heading(line, error);
}

/* Adds the source's entries to the table's. */
static fpjit_status read_table(void *argument, fpjit_error *error)
{
    table *t = argument;
    char *line = memcpy(ARENA_NEW(&t->memory, char, t->length + 1), t->source, t->length);
    TRY(utf8_check(line, t->length, FPJIT_ERROR_ARGUMENT, error));
    bool has_heading = false;
    for (int number = 1; *line; number++) {
        char *next = cut_line(line);
        /* Tables may have been joined. */
        line += utf8_mark_length(line, strlen(line));
        line += strspn(line, spaces);
        fpjit_status status = *line ? read_line(t, line, &has_heading, error) : FPJIT_OK;
        if (status != FPJIT_OK) {
            error_prefix(error, "line %d", number);
            return status;
        }
        line = next;
    }
    return has_heading ? FPJIT_OK : FAIL_ARGUMENT(error, "it is empty");
}

/* ---- The context's entries, and the directory's ---- */

static void read_file(void *argument, const char *source, size_t length)
{
    table *t = argument;
    fpjit_error reason;
    t->source = source;
    t->length = length;
    if (arena_guard(read_table, t, &reason) != FPJIT_OK)
        context_log(t->context, "passed over a tuning entry in the cache: %s", reason.message);
}

static bool find_text(fpjit_context *context, const char *key, schedule_text *found)
{
    found->text[0] = '\0';
    process_lock();
    for (const tuning_entry *at = context->tuned; at && !found->text[0]; at = at->next)
        if (same_key(at->line, key))
            take_schedule(at->line, found);
    process_unlock();
    table t = {context};
    digest name = digest_of_key(key);
    if (!found->text[0] && context->disk.directory)
        disk_notes_visit(&context->disk, &name, read_file, &t, NULL);
    if (t.count == 1 && same_key(t.lines[0], key))
        take_schedule(t.lines[0], found);
    arena_free(&t.memory);
    return found->text[0] != '\0';
}

/* What is exported is for other machines too, so an entry may have any model and threads. */
static bool find_for_any_machine(fpjit_context *context, const char *key, schedule_text *found)
{
    char *all = NULL, *rest = NULL;
    if (fpjit_tuning_export(context, &all, NULL) != FPJIT_OK)
        return false;
    for (const char *line = strtok_r(all, "\n", &rest); line && !found->text[0];
         line = strtok_r(NULL, "\n", &rest))
        if (strncmp(line, key, strcspn(key, " ") + 1) == 0 &&
            same_key(strstr(line, " a="), strstr(key, " a=")))
            take_schedule(line, found);
    free(all);
    return found->text[0] != '\0';
}

bool tuning_recall(compilation *job, const gemm_case *product, gemm_schedule *found)
{
    schedule_text tuned;
    fpjit_error reason;
    const char *key = tuning_key(job, product);
    if (!find_text(job->context, key, &tuned) &&
        !(job->is_exported && find_for_any_machine(job->context, key, &tuned)))
        return false;
    if (schedule_parse(job->kernel->back_end->schedules, product, tuned.text, found, &reason) ==
        FPJIT_OK)
        return true;
    context_log(job->context, "passed over the tuned %s: %s", tuned.text, reason.message);
    return false;
}

static void remember(fpjit_context *context, tuning_entry *made)
{
    process_lock();
    tuning_entry **place = &context->tuned;
    while (*place && !same_key((*place)->line, made->line))
        place = &(*place)->next;
    tuning_entry *old = *place;
    made->next = old ? old->next : NULL;
    *place = made;
    context->tuning_changes++;
    process_unlock();
    free(old);
}

static fpjit_status record_line(fpjit_context *context, const char *line, fpjit_error *error)
{
    char *file = NULL;
    tuning_entry *made = malloc(sizeof *made + strlen(line) + 1);
    if (!made || asprintf(&file, HEADING " %d\n%s\n", FORMAT_VERSION, line) < 0) {
        free(made);
        return FAIL_MEMORY(error);
    }
    memcpy(made->line, line, strlen(line) + 1);
    remember(context, made);
    fpjit_status status = context->disk.directory
                              ? disk_note_write(&context->disk, digest_of_key(line), file, error)
                              : FPJIT_OK;
    if (status != FPJIT_OK)
        error_prefix(error, "only this context will know the schedule");
    free(file);
    return status;
}

fpjit_status tuning_record(fpjit_context *context, const char *key, const char *schedule,
                           fpjit_error *error)
{
    char *line = NULL;
    if (asprintf(&line, "%s" SCHEDULE_FIELD "%s", key, schedule) < 0)
        return FAIL_MEMORY(error);
    fpjit_status status = record_line(context, line, error);
    free(line);
    return status;
}

void tuning_forget(fpjit_context *context)
{
    process_lock();
    tuning_entry *at = context->tuned;
    context->tuned = NULL;
    context->tuning_changes++;
    process_unlock();
    for (tuning_entry *next = NULL; at; at = next) {
        next = at->next;
        free(at);
    }
}

fpjit_status fpjit_tuning_clear(fpjit_context *context, fpjit_error *error)
{
    REQUIRE(context, error);
    tuning_forget(context);
    return context->disk.directory ? disk_notes_clear(&context->disk, error) : FPJIT_OK;
}

fpjit_status fpjit_tuning_import(fpjit_context *context, const char *source, size_t length,
                                 size_t *entries, fpjit_error *error)
{
    REQUIRE(context, error);
    REQUIRE(source, error);
    table t = {context, .source = source, .length = length};
    fpjit_status status = arena_guard(read_table, &t, error);
    if (status != FPJIT_OK)
        error_prefix(error, "the tuning table");
    /* If the directory refuses one entry, the context still learns them all. */
    size_t count = status == FPJIT_OK ? t.count : 0;
    for (size_t i = 0; i < count; i++) {
        fpjit_status recorded = record_line(context, t.lines[i], error);
        status = recorded == FPJIT_OK ? status : recorded;
    }
    if (entries)
        *entries = status == FPJIT_OK ? t.count : 0;
    arena_free(&t.memory);
    return status;
}

/* Under the process lock, which a failure to allocate must not jump past. */
static fpjit_status copy_remembered(void *argument, fpjit_error *error)
{
    (void)error;
    table *t = argument;
    for (const tuning_entry *at = t->context->tuned; at; at = at->next) {
        size_t place = 0;
        while (place < t->count && !same_key(t->lines[place], at->line))
            place++;
        if (place == t->count)
            (void)ARENA_APPEND(&t->memory, t->lines, t->count);
        t->lines[place] = text_format(&t->memory, "%s", at->line);
    }
    return FPJIT_OK;
}

static int alphabetically(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static fpjit_status write_table(void *argument, fpjit_error *error)
{
    table *t = argument;
    if (t->count)
        qsort((void *)t->lines, t->count, sizeof *t->lines, alphabetically);
    text out = {.memory = &t->memory};
    text_append(&out, HEADING " %d\n", FORMAT_VERSION);
    for (size_t i = 0; i < t->count; i++)
        text_append(&out, "%s\n", t->lines[i]);
    return text_export(out.data, out.length, t->exported, error);
}

/* A directory that cannot be used serves no winner, and must not keep the context's from being
 * saved elsewhere. */
static fpjit_status read_directory(table *t, fpjit_error *error)
{
    const disk_cache *disk = &t->context->disk;
    fpjit_error reason;
    if (!disk->directory || disk_notes_visit(disk, NULL, read_file, t, &reason) == FPJIT_OK)
        return FPJIT_OK;
    if (reason.status == FPJIT_ERROR_MEMORY)
        return FAIL_MEMORY(error);
    context_log(t->context, "passed over the cache's tuning entries: %s", reason.message);
    return FPJIT_OK;
}

fpjit_status fpjit_tuning_export(fpjit_context *context, char **exported, fpjit_error *error)
{
    REQUIRE(exported, error);
    *exported = NULL;
    REQUIRE(context, error);
    table t = {context, .exported = exported};
    fpjit_status status = read_directory(&t, error);
    if (status == FPJIT_OK) {
        process_lock();
        status = arena_guard(copy_remembered, &t, error);
        process_unlock();
    }
    if (status == FPJIT_OK)
        status = arena_guard(write_table, &t, error);
    arena_free(&t.memory);
    return status;
}
